"""Turns text into token ids and back, as llama.cpp does it with the same file.

`Vocabulary` is a GGUF's tokens and their roles. `Tokenizer` finds the special ones in a text, and leaves the
plain text between them to a `Bpe`, which is set up in `tokenizers`.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Self

import numpy as np
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from strata._errors import ModelError, RequestError
from strata.weights.gguf_files.model_file import ModelFile
from strata.weights.gguf_files.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer

# Files name one end-of-text token at most, and often not the one that ends a turn, so these end
# generation whatever their type. The last line holds the ends of fill-in-the-middle.
_STOP_SPELLINGS = frozenset({
    "<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>",
    "<end_of_turn>", "<EOT>", "_<EOT>", "</s>", "<eos>", "<｜end▁of▁sentence｜>",
    "<|return|>", "<|call|>", "<turn|>", "<|tool_response>",
    "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>",
})  # fmt: skip
# Beside the first token the second ends nothing: in Harmony it parts messages, and for Gemma 4 it is HTML.
_NO_STOP_BESIDE = {"<|call|>": "<|end|>", "<|tool_response>": "</s>"}
_STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_ROLES = ("bos", "unknown", "padding", "fim_pre", "fim_suf", "fim_mid", *_STOP_ROLES)
_SENTENCEPIECE_DEFAULTS = {"unknown": 0, "bos": 1, "eos": 2}
_TAG = re.compile(r"<.+>|\[.+\]")
_MAX_TOKEN_CHARACTERS = 4096  # some work grows with its square, and `tokenizers` panics above 64 KiB

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SURROGATE = re.compile("[\ud800-\udfff]")

_SPACE = "▁"

# Byte-level tokens spell visible Latin-1 bytes as themselves, and the others from U+0100 upwards.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN1 = dict(zip(itertools.count(0x100), _INVISIBLE))


class TokenType(IntEnum):
    """The values of `tokenizer.ggml.token_type` that we act on."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4  # matched whole, like a control token, but visible in a reply
    BYTE = 6


@dataclass(frozen=True)
class Vocabulary:
    """A file's tokens, with their types and roles."""

    tokens: list[str]
    kinds: list[int]
    roles: dict[str, int]  # such as "bos", to its id
    stop_ids: frozenset[int]

    def ids_of(self, *kinds: TokenType) -> dict[str, int]:
        """Returns the ids of the tokens of these types, by their spelling."""
        return {
            token: index for index, token in enumerate(self.tokens) if token and self.kinds[index] in kinds
        }

    def mergeable(self, *kinds: TokenType) -> dict[str, int]:
        """The tokens that plain text may merge into: of these kinds, and neither control tokens nor tags."""
        return {token: index for token, index in self.ids_of(*kinds).items() if token not in self.tags}

    @cached_property
    def tags(self) -> frozenset[str]:
        """The user-defined tokens that mark something, such as `<think>`. Others are words or spaces."""
        return frozenset(filter(_TAG.fullmatch, self.ids_of(TokenType.USER_DEFINED)))


def read_vocabulary(model: ModelFile, *, sentencepiece: bool, stops: tuple[str, ...] = ()) -> Vocabulary:
    """Reads a file's tokens. `stops` replaces the usual guesses at the spellings that end generation."""
    tokens = model.strings("tokenizer.ggml.tokens")
    if (longest := max(map(len, tokens), default=0)) > _MAX_TOKEN_CHARACTERS:
        raise ModelError(
            f"{model.path} has a token of {longest:,} characters, "
            f"and Strata takes {_MAX_TOKEN_CHARACTERS:,}; convert it again"
        )
    kinds = [int(kind) for kind in per_token(model, "token_type", len(tokens), TokenType.NORMAL)]

    defaults = _SENTENCEPIECE_DEFAULTS if sentencepiece else {}
    named = {
        role: model.integer(f"tokenizer.ggml.{role}_token_id", defaults.get(role, -1)) for role in _ROLES
    }
    roles = {role: index for role, index in named.items() if 0 <= index < len(tokens)}

    spellings = stops or _STOP_SPELLINGS
    stop_ids = {index for index, token in enumerate(tokens) if token in spellings}
    found = {tokens[index] for index in stop_ids}
    no_stops = {other for token, other in _NO_STOP_BESIDE.items() if token in found}
    stop_ids = {index for index in stop_ids if tokens[index] not in no_stops}
    for index in stop_ids:
        kinds[index] = TokenType.CONTROL
    stop_ids.update(
        roles[role] for role in _STOP_ROLES if role in roles and tokens[roles[role]] not in no_stops
    )
    return Vocabulary(tokens, kinds, roles, frozenset(stop_ids))


def per_token(model: ModelFile, name: str, count: int, default: float) -> list[float]:
    """Reads a key that holds a number for each token."""
    key = f"tokenizer.ggml.{name}"
    values = model.metadata.get(key, np.full(count, default))
    if not isinstance(values, np.ndarray) or len(values) < count or not np.isfinite(values).all():
        raise ModelError(f"{model.path}: the key {key} must hold a number for each token; convert it again")
    return list(values[:count].tolist())


def any_of(spellings: Iterable[str]) -> str:
    """A regular expression for the longest of `spellings`. With none, it never matches."""
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"


def check_tokenizer(model: ModelFile) -> str | None:
    """The kind of the file's tokenizer, if any. Refuses an unknown one without reading the vocabulary."""
    kind = model.label("tokenizer.ggml.model", "none")
    if kind in ("none", "no_vocab"):
        return None
    if kind not in _BUILDERS:
        raise ModelError(f"{model.path} has the tokenizer {kind!r}; Strata knows {', '.join(_BUILDERS)}")
    if kind == "gpt2":
        pre_tokenizer(model)
    return kind


class Tokenizer:
    """A model's vocabulary with its encoder. It is immutable, so threads may share it."""

    def __init__(self, vocabulary: Vocabulary, merger: "Bpe", add_bos: bool) -> None:
        controls = vocabulary.ids_of(TokenType.CONTROL, TokenType.UNKNOWN)
        user_defined = vocabulary.ids_of(TokenType.USER_DEFINED)
        self._encoder = merger.encoder
        self._unspell = merger.unspell
        self._vocabulary = vocabulary
        self._whole = controls | user_defined
        self._any_whole = re.compile(f"({any_of(self._whole)})")
        self._any_user_defined = re.compile(f"({any_of(user_defined)})")
        self._any_untagged = re.compile(f"({any_of(user_defined.keys() - vocabulary.tags)})")

        self.size = len(vocabulary.tokens)
        self.stop_ids: frozenset[int] = vocabulary.stop_ids
        # Those after which a message of a conversation is over.
        self.turn_ends = self.stop_ids | {token for text, token in controls.items() if text == "<|end|>"}
        self.controls: Mapping[str, int] = controls  # by spelling
        self.tags = frozenset(controls.keys() | vocabulary.tags)  # the spellings that a message only quotes
        # The spelling of the token in each role that the file fills, such as "bos" and "eos".
        self.role_spellings = {role: vocabulary.tokens[index] for role, index in vocabulary.roles.items()}
        # The token that starts a prompt, if the file asks for one.
        self._leading_id = vocabulary.roles.get("bos") if add_bos else None

    @classmethod
    def from_model(cls, model: ModelFile) -> Self | None:
        """Loads a file's tokenizer, or returns None if it has none."""
        kind = check_tokenizer(model)
        if kind is None:
            return None
        stops = pre_tokenizer(model).stops if kind == "gpt2" else ()
        vocabulary = read_vocabulary(model, sentencepiece=kind == "llama", stops=stops)
        try:
            merger = _BUILDERS[kind](model, vocabulary)
        except ValueError as error:
            raise ModelError(f"{model.path} has an unusable vocabulary ({error}); convert it again") from None
        return cls(vocabulary, merger, model.flag("tokenizer.ggml.add_bos_token", merger.add_bos))

    def encode(self, text: str, *, special: bool, add_bos: bool) -> list[int]:
        """Tokenises text. With `special`, a control token's spelling becomes that token.

        With `add_bos`, the ids start with BOS if the file asks for it, and never with a second one.
        Lone surrogates become U+FFFD.
        """
        ids = self._encode(text, self._any_whole if special else self._any_user_defined)
        return self.with_bos(ids) if add_bos else ids

    def encode_quoted(self, text: str) -> list[int]:
        """The ids of a message's text, in which none of `tags` becomes its token."""
        return self._encode(text, self._any_untagged)

    def split(self, text: str, *, special: bool) -> list[int | str]:
        """The tokens that are matched whole, and the text between. Each text is encoded on its own."""
        return self._split(text, self._any_whole if special else self._any_user_defined)

    def with_bos(self, ids: list[int]) -> list[int]:
        """Puts BOS first if the file asks for it and `ids` lack it."""
        if self._leading_id is None or ids[:1] == [self._leading_id]:
            return ids
        return [self._leading_id, *ids]

    def piece(self, token: int) -> bytes:
        """A token's bytes, maybe part of a character. Control tokens and ids out of range have none."""
        if not 0 <= token < self.size:
            return b""
        spelling, kind = self._vocabulary.tokens[token], self._vocabulary.kinds[token]
        if kind == TokenType.NORMAL:
            return self._unspell(spelling)
        if kind == TokenType.BYTE and (match := _BYTE_TOKEN.fullmatch(spelling)):
            return bytes.fromhex(match[1])
        return spelling.encode() if kind == TokenType.USER_DEFINED else b""

    def decode(self, ids: Iterable[int], *, special: bool = False) -> str:
        """Returns the text of ids. With `special`, control tokens are spelled out."""
        spellings = {token: text.encode() for text, token in self.controls.items()} if special else {}
        return b"".join(spellings.get(token) or self.piece(token) for token in ids).decode(errors="replace")

    def _split(self, text: str, whole: re.Pattern[str]) -> list[int | str]:
        return [
            self._whole[part] if index % 2 else part for index, part in enumerate(whole.split(text)) if part
        ]

    def _encode(self, text: str, whole: re.Pattern[str]) -> list[int]:
        ids: list[int] = []
        for part in self._split(_SURROGATE.sub("\ufffd", text), whole):
            ids += [part] if isinstance(part, int) else self._merge(part)
        return ids

    def _merge(self, text: str) -> list[int]:
        try:
            return self._encoder.encode(text).ids
        except ValueError as error:  # a word of a million characters is too deep for some patterns
            raise RequestError(f"the text cannot be tokenised ({error}); break up its longest run") from None


@dataclass(frozen=True)
class Bpe:
    """A compiled encoder of plain text, and the way from its tokens back to bytes."""

    encoder: tokenizers.CompiledTokenizer
    unspell: Callable[[str], bytes]  # a normal token
    add_bos: bool  # unless the file says otherwise


def pre_tokenizer(model: ModelFile) -> PreTokenizer:
    """Returns the rules by which a file's text is cut into words, or refuses an unknown name."""
    name = model.label("tokenizer.ggml.pre", "default")
    if name not in PRE_TOKENIZERS:
        raise ModelError(
            f"{model.path} has the pre-tokenizer {name!r}; Strata knows {', '.join(PRE_TOKENIZERS)}"
        )
    return PRE_TOKENIZERS[name]


def byte_level(model: ModelFile, vocabulary: Vocabulary) -> Bpe:
    """Builds GPT-2's kind of BPE, whose tokens spell bytes."""
    rules = pre_tokenizer(model)

    ids = vocabulary.mergeable(TokenType.NORMAL, TokenType.USER_DEFINED)
    merges = _listed_merges(model, ids)
    builder = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=rules.whole_words, byte_level=True))
    builder.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(tokenizers.Regex(pattern)) for pattern in rules.patterns]
    )
    if rules.nfc:
        builder.normalizer = normalizers.NFC()
    return Bpe(
        builder.compile(),
        lambda token: token.translate(_TO_LATIN1).encode("latin-1", "replace"),
        rules.add_bos,
    )


def sentencepiece(model: ModelFile, vocabulary: Vocabulary) -> Bpe:
    """Builds SentencePiece's kind of BPE, whose merges follow from its tokens' scores."""
    ids = vocabulary.mergeable(TokenType.NORMAL, TokenType.USER_DEFINED, TokenType.BYTE)
    scores = per_token(model, "scores", len(vocabulary.tokens), 0.0)

    # Any two tokens may merge into a third, the best score first. Equal scores merge from the left,
    # which matters for runs of spaces: putting the longer left part first has the same effect.
    merges = [
        (token[:cut], token[cut:])
        for token in ids
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    merges.sort(key=lambda pair: (-scores[ids[pair[0] + pair[1]]], -len(pair[0])))

    builder = tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    prefix = [normalizers.Prepend(" ")] if model.flag("tokenizer.ggml.add_space_prefix", True) else []
    builder.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    return Bpe(builder.compile(), lambda token: token.replace(_SPACE, " ").encode(), add_bos=True)


def spaced_bpe(model: ModelFile, vocabulary: Vocabulary) -> Bpe:
    """Builds Gemma 4's kind of BPE: SentencePiece's tokens, with listed merges that stay within a line."""
    ids = vocabulary.mergeable(TokenType.NORMAL, TokenType.USER_DEFINED, TokenType.BYTE)
    builder = tokenizers.Tokenizer(models.BPE(ids, _listed_merges(model, ids), byte_fallback=True))
    builder.normalizer = normalizers.Replace(" ", _SPACE)
    builder.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(r"\n+"))
    return Bpe(builder.compile(), lambda token: token.replace(_SPACE, " ").encode(), add_bos=True)


def _listed_merges(model: ModelFile, ids: Mapping[str, int]) -> list[tuple[str, str]]:
    lines = model.strings("tokenizer.ggml.merges") if "tokenizer.ggml.merges" in model.metadata else []
    pairs = (line.partition(" ")[::2] for line in lines)
    return [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]


_BUILDERS = {"gpt2": byte_level, "llama": sentencepiece, "gemma4": spaced_bpe}
