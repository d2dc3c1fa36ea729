"""Turns a checkpoint's tokenizer files into GGUF keys."""

import re
from pathlib import Path
from typing import Any

import gguf
import msgspec
from gguf import TokenType

from strata._errors import ModelError
from strata.weights.conversion.checkpoint import read_json, read_text
from strata.weights.conversion.config import Config
from strata.weights.gguf_files.pre_tokenizers import DIGIT, GPT2, PRE_TOKENIZERS

_TOKENIZER_FILE = "tokenizer.json"
_SETTINGS_FILE = "tokenizer_config.json"
_TEMPLATE_FILE = "chat_template.jinja"
_PROCESSOR_TEMPLATE_FILE = "chat_template.json"  # where a model with a vision tower keeps it
_OTHER_FORMATS = ("tokenizer.model", "vocab.json", "tekken.json")
USUAL_TOKENIZER_FILES = (_TOKENIZER_FILE, _SETTINGS_FILE)
TOKENIZER_FILES = (_TOKENIZER_FILE, _SETTINGS_FILE, _TEMPLATE_FILE, _PROCESSOR_TEMPLATE_FILE, *_OTHER_FORMATS)

# Some tokenizers forget to mark these as special.
_LOOKS_LIKE_CONTROL = re.compile(r"<\|.*\|>|<｜.*｜>|<unused.*>|<pad>|<mask>")
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


class _Added(msgspec.Struct):
    content: str
    id: int = -1  # tokenizer_config.json keeps it in the key instead
    special: bool = False


class _Step(msgspec.Struct):
    """A normaliser, pre-tokenizer or post-processor, or a sequence of them."""

    type: str
    normalizers: list["_Step"] = []
    pretokenizers: list["_Step"] = []
    processors: list["_Step"] = []
    pattern: dict[str, str] = {}
    behavior: str = ""
    invert: bool = False
    use_regex: bool = True
    add_prefix_space: bool = False
    individual_digits: bool = False
    single: list[dict[str, dict[str, Any]]] = []


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[Any]
    type: str = "BPE"
    merges: list[str | tuple[str, str]] = []
    byte_fallback: bool = False


class _Tokenizer(msgspec.Struct):
    model: _Model
    added_tokens: list[_Added] = []
    normalizer: _Step | None = None
    pre_tokenizer: _Step | None = None
    post_processor: _Step | None = None


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Settings(msgspec.Struct):
    added_tokens_decoder: dict[str, _Added] = {}
    bos_token: str | _Added | None = None
    eos_token: str | _Added | None = None
    unk_token: str | _Added | None = None
    pad_token: str | _Added | None = None
    add_bos_token: bool | None = None
    add_prefix_space: bool | None = None
    clean_up_tokenization_spaces: bool | None = None
    chat_template: str | list[_NamedTemplate] | None = None


class _UnsupportedError(Exception):
    pass


def add_vocabulary(writer: gguf.GGUFWriter, folder: Path, config: Config, label: str) -> None:
    """Add the tokenizer and chat template. A checkpoint without one gives a model that takes ids."""
    if not (folder / _TOKENIZER_FILE).exists():
        if other := [name for name in _OTHER_FORMATS if (folder / name).exists()]:
            raise ModelError(
                f"{label} has {other[0]} but no {_TOKENIZER_FILE}; "
                "save its tokenizer again with transformers, or use a GGUF of the model"
            )
        writer.add_tokenizer_model("none")
        return

    tokenizer = read_json(folder / _TOKENIZER_FILE, _Tokenizer)
    has_settings = (folder / _SETTINGS_FILE).exists()
    settings = read_json(folder / _SETTINGS_FILE, _Settings) if has_settings else _Settings()
    try:
        tokens = _add_tokens(writer, tokenizer, settings, config.vocab_size)
    except _UnsupportedError as error:
        raise ModelError(f"{label} has a tokenizer with {error}; use a GGUF of the model") from None
    _add_special_ids(writer, tokenizer, settings, config, tokens)
    if settings.clean_up_tokenization_spaces is not None:  # for llama.cpp; we never alter decoded text
        writer.add_bool("tokenizer.ggml.clean_spaces", settings.clean_up_tokenization_spaces)

    if (folder / _PROCESSOR_TEMPLATE_FILE).exists():
        settings = read_json(folder / _PROCESSOR_TEMPLATE_FILE, _Settings)
    if (folder / _TEMPLATE_FILE).exists():
        writer.add_chat_template(read_text(folder / _TEMPLATE_FILE))
    elif settings.chat_template:
        writer.add_chat_template(msgspec.to_builtins(settings.chat_template))


def _add_tokens(writer: gguf.GGUFWriter, tokenizer: _Tokenizer, settings: _Settings, size: int) -> list[str]:
    """Adds the tokens, padded to `size`, with their types and merges, and returns their texts."""
    model = tokenizer.model
    if model.type != "BPE" or not isinstance(model.vocab, dict):
        raise _UnsupportedError(f"the unsupported model {model.type!r}")
    entries = {
        index: (token, TokenType.BYTE if model.byte_fallback and _BYTE.fullmatch(token) else TokenType.NORMAL)
        for token, index in model.vocab.items()
    }
    added = {int(key): token for key, token in settings.added_tokens_decoder.items() if key.isdecimal()}
    added |= {token.id: token for token in tokenizer.added_tokens}
    for index, token in added.items():
        if token.special or _LOOKS_LIKE_CONTROL.fullmatch(token.content):
            entries[index] = (token.content, TokenType.CONTROL)
        else:
            entries[index] = (token.content.replace("▁", " "), TokenType.USER_DEFINED)
    if outside := [index for index in entries if not 0 <= index < size]:
        raise _UnsupportedError(f"the id {outside[0]}, outside the model's vocabulary of {size}")

    padded = [entries.get(index) or (f"[PAD{index}]", TokenType.UNUSED) for index in range(size)]
    tokens = [token for token, _ in padded]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model.merges]
    if model.byte_fallback:
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_token_scores(_scores(tokens, merges))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer_name(tokenizer))
        writer.add_token_merges(merges)
    writer.add_token_list(tokens)
    writer.add_token_types([kind for _, kind in padded])
    return tokens


def _scores(tokens: list[str], merges: list[str]) -> list[float]:
    """Returns each token's score.

    SentencePiece merges the best-scored token first, so a merge's rank serves as the score.
    """
    ranks: dict[str, int] = {}
    for merge in merges:
        ranks.setdefault(merge.replace(" ", "", 1), len(ranks))
    return [-float(ranks.get(token, len(ranks))) for token in tokens]


def _pre_tokenizer_name(tokenizer: _Tokenizer) -> str:
    """Returns llama.cpp's name for the way in which this tokenizer cuts text into words."""
    for step in _steps(tokenizer.normalizer):
        # A GGUF does not record NFC, which leaves nearly all typed text as it is.
        if step.type != "NFC":
            raise _UnsupportedError(f"the unsupported normaliser {step.type!r}")

    steps = _steps(tokenizer.pre_tokenizer)
    if not any(step.type == "ByteLevel" for step in steps):
        raise _UnsupportedError("neither byte-level tokens nor byte fallback")
    patterns = []
    for step in steps:
        if step.type == "ByteLevel" and not step.add_prefix_space:
            patterns += [GPT2] if step.use_regex else []
        elif step.type == "Digits" and step.individual_digits:
            patterns.append(DIGIT)
        elif step.type == "Split" and step.behavior == "Isolated" and not step.invert:
            patterns.append(step.pattern.get("Regex", ""))
        else:
            raise _UnsupportedError(f"the unsupported pre-tokenizer {step.type!r}")

    # Granite has StarCoder's vocabulary without its digit step. llama.cpp still calls it refact,
    # and our file must give the same ids as the published GGUFs.
    if patterns == [GPT2] and any(token.content == "<fim_prefix>" for token in tokenizer.added_tokens):
        return "refact"
    for name, known in PRE_TOKENIZERS.items():
        if tuple(patterns) == known.patterns:
            return name
    raise _UnsupportedError(f"a split pattern that is none of {', '.join(PRE_TOKENIZERS)}")


def _add_special_ids(
    writer: gguf.GGUFWriter, tokenizer: _Tokenizer, settings: _Settings, config: Config, tokens: list[str]
) -> None:
    def find(named: str | _Added | None, configured: int | list[int] | None) -> int | None:
        text = named.content if isinstance(named, _Added) else named
        if text is not None and text in tokens:
            return tokens.index(text)
        candidates = [configured] if isinstance(configured, int) else configured or []
        return next((index for index in candidates if 0 <= index < len(tokens)), None)

    bos = find(settings.bos_token, config.bos_token_id)
    for add, index in (
        (writer.add_bos_token_id, bos),
        (writer.add_eos_token_id, find(settings.eos_token, config.eos_token_id)),
        (writer.add_unk_token_id, find(settings.unk_token, None)),
        (writer.add_pad_token_id, find(settings.pad_token, config.pad_token_id)),
    ):
        if index is not None:
            add(index)

    add_bos = settings.add_bos_token
    if add_bos is None:
        add_bos = any(
            "SpecialToken" in step.single[0] for step in _steps(tokenizer.post_processor) if step.single
        )
    writer.add_add_bos_token(add_bos and bos is not None)
    writer.add_add_eos_token(False)  # a prompt is to be continued
    if settings.add_prefix_space is not None:
        writer.add_add_space_prefix(settings.add_prefix_space)


def _steps(step: _Step | None) -> list[_Step]:
    """Flattens nested sequences of a tokenizer's steps."""
    if step is None:
        return []
    if step.type != "Sequence":
        return [step]
    return [
        inner for child in step.normalizers + step.pretokenizers + step.processors for inner in _steps(child)
    ]
