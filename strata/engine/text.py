"""A model's tokenizer and chat template, either of which it may lack. Encoding blocks."""

from collections.abc import Mapping, Sequence
from typing import Any

from strata._errors import RequestError
from strata.chat.stream import TextStream
from strata.chat.template import ChatTemplate
from strata.chat.tokenizer import Tokenizer
from strata.engine.checks import Checks
from strata.engine.reply import Decoder
from strata.engine.rules import too_long
from strata.weights.model_file import ModelFile

_ALWAYS_COUNTED = 1 << 18  # characters, which take a fraction of a second

_check = Checks(RequestError)


class _NoText:
    stopped = False

    def push(self, token: int, /) -> str:
        return ""

    def flush(self) -> str:
        return ""


class Text:
    def __init__(self, file: ModelFile) -> None:
        self._tokenizer = Tokenizer.from_model(file)
        self.has_tokenizer = self._tokenizer is not None
        if self._tokenizer is None:
            self._template = None
            end = "tokenizer.ggml.eos_token_id"
            self.stop_ids = frozenset([file.integer(end)] if end in file.metadata else [])
        else:
            self._template = ChatTemplate.from_model(file, self._tokenizer)
            self.stop_ids = frozenset(self._tokenizer.stop_ids)

    def encode(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise _check.refusal("the text", "a string", text)
        return self._require_tokenizer("give the prompt as token ids").encode(text, special=True)

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None
    ) -> list[int]:
        self._require_tokenizer("give the prompt as token ids")
        if self._template is None:
            raise RequestError("this model has no chat template; ask it to continue a plain prompt")
        variables = {} if variables is None else variables
        if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
            raise _check.refusal("template_variables", "a mapping from names to values", variables)
        return self._template.encode(messages, **variables)

    def refuse_hopeless(self, text: str, max_context: int) -> None:
        """Raise if the start of `text` is already far too long, in time that depends on the context alone."""
        size = _ALWAYS_COUNTED
        while size < len(text):
            # A cut changes only the tokens near it, for which a factor of two leaves ample room.
            if (count := len(self.encode(text[:size]))) > 2 * max_context:
                raise too_long(f"{count} tokens in its first {size} characters alone", max_context)
            size *= 2

    def refuse_hopeless_chat(self, messages: object, max_context: int) -> None:
        """The same for what messages say. What is malformed is left for the template to report."""
        if not isinstance(messages, list | tuple):
            return
        if len(messages) > max_context:
            raise too_long(f"{len(messages)} messages", max_context)
        self.refuse_hopeless("\n".join(text for message in messages for text in _said(message)), max_context)

    def decode(self, ids: list[int]) -> str:
        return "" if self._tokenizer is None else self._tokenizer.decode(ids)

    def piece(self, token: int) -> bytes:
        return b"" if self._tokenizer is None else self._tokenizer.piece(token)

    def decoder(self, stop: list[str]) -> Decoder:
        if self._tokenizer is None and not stop:
            return _NoText()
        return TextStream(self._require_tokenizer("leave out the stop strings"), stop)

    def _require_tokenizer(self, remedy: str) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(f"this model file has no tokenizer; {remedy}")
        return self._tokenizer


def _said(message: object) -> list[str]:
    content = message.get("content") if isinstance(message, Mapping) else None
    parts = content if isinstance(content, list | tuple) else [content]
    texts = (part.get("text") if isinstance(part, Mapping) else part for part in parts)
    return [text for text in texts if isinstance(text, str)]
