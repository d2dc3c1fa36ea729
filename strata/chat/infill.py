"""Makes the prompt for filling in the middle, in llama.cpp's layout. No I/O."""

from collections.abc import Sequence

from strata._errors import RequestError
from strata.chat.tokenizer import Tokenizer

# Few files name these tokens' ids, so they are found by their spellings in Qwen, StarCoder, Granite and GLM.
_SPELLINGS = {
    "fim_pre": ("<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<|code_prefix|>"),
    "fim_suf": ("<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>", "<|code_suffix|>"),
    "fim_mid": ("<|fim_middle|>", "<fim_middle>", "<fim-middle>", "<|code_middle|>"),
    "fim_rep": ("<|repo_name|>", "<|fim_repo|>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}


def infill_prompt(
    tokenizer: Tokenizer, prefix: str, suffix: str, files: Sequence[tuple[str, str]]
) -> list[int]:
    """Returns the ids for the text before and after a gap. `files` are the names and texts of other files."""
    before, after, middle, repository, separator = (_token(tokenizer, role) for role in _SPELLINGS)
    if not (before and after and middle):
        raise RequestError(
            "this model has no tokens for filling in the middle; use one that was trained for it"
        )
    plain = tokenizer.encode_quoted
    ids = repository + plain("myproject\n") if repository else []
    for name, text in files:
        ids += (separator + plain(f"{name}\n") if separator else plain("\n\n--- snippet ---\n\n")) + plain(
            text
        )
    if separator:
        ids += separator + plain("filename\n")
    return tokenizer.with_bos(ids + before + plain(prefix) + after + plain(suffix) + middle)


def _token(tokenizer: Tokenizer, role: str) -> list[int]:
    """Returns the token that has a role, in a list that is empty if there is none."""
    for spelling in filter(None, (tokenizer.role_spellings.get(role), *_SPELLINGS[role])):
        parts = tokenizer.split(spelling, special=True)
        if len(parts) == 1 and isinstance(parts[0], int):
            return [parts[0]]
    return []
