"""Lists what the names in `tokenizer.ggml.pre` mean: how text is cut into words before BPE."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class PreTokenizer:
    """How one family of models cuts text into words, and what else goes with its name."""

    patterns: tuple[str, ...]  # applied in turn, each isolating its matches
    whole_words: bool = False  # a word that is a token skips the merges
    add_bos: bool = False  # unless the file says otherwise
    nfc: bool = False  # as in the model's training; no GGUF records it, and llama.cpp leaves it out
    stops: tuple[str, ...] = ()  # all the spellings that end generation, if we know them


# Spelled exactly as in the models' tokenizer.json, where the converter recognises them.
DIGIT = r"\p{N}"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|"
_SPACE = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = _SUFFIX + r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACE
_QWEN2 = _SUFFIX + r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACE
_QWEN35 = _SUFFIX + r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _SPACE
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACE
)
_O200K = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{_SUFFIX[:-1]}?"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{_SUFFIX[:-1]}?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACE
)

# Of names with the same patterns, the converter writes the first.
PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer((GPT2,)),
    "smollm": PreTokenizer((DIGIT, GPT2)),
    "refact": PreTokenizer((DIGIT, GPT2)),
    "starcoder": PreTokenizer((DIGIT, GPT2)),
    "qwen2": PreTokenizer((_QWEN2,)),
    "deepseek-r1-qwen": PreTokenizer((_QWEN2,)),
    "qwen35": PreTokenizer((_QWEN35,), nfc=True, stops=("<|endoftext|>", "<|im_end|>")),
    "llama-bpe": PreTokenizer((_LLAMA3,), whole_words=True, add_bos=True),
    "llama3": PreTokenizer((_LLAMA3,), whole_words=True, add_bos=True),
    "falcon3": PreTokenizer((_LLAMA3,), whole_words=True, add_bos=True),
    "smaug-bpe": PreTokenizer((_LLAMA3,)),
    "dbrx": PreTokenizer((_LLAMA3,)),
    "tekken": PreTokenizer((_TEKKEN,), whole_words=True, add_bos=True),
    "gpt-4o": PreTokenizer((_O200K,)),
    "minimax-m2": PreTokenizer((_O200K,)),
    "glm4": PreTokenizer(
        (_LLAMA3,), whole_words=True, stops=("<|endoftext|>", "<|user|>", "<|observation|>")
    ),
    # What llama.cpp does for a file that names none.
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", r"[0-9][0-9][0-9]")),
}
