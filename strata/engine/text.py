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

_ALWAYS_COUNTED = 1 << 20  # characters, which take a fraction of a second
_MAX_CHARACTERS_PER_TOKEN = 32  # on average, in a longer prompt; prose and code have about 4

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

    def encode(self, text: str, max_context: int | None = None) -> list[int]:
        """With `max_context`, a text that is far too long for it is refused unread."""
        if not isinstance(text, str):
            raise _check.refusal("the text", "a string", text)
        tokenizer = self._require_tokenizer("give the prompt as token ids")
        if max_context is not None:
            _refuse_huge(len(text), max_context)
        return tokenizer.encode(text, special=True, add_bos=True)

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any] | None,
        max_context: int | None = None,
    ) -> list[int]:
        self._require_tokenizer("give the prompt as token ids")
        if self._template is None:
            raise RequestError("this model has no chat template; ask it to continue a plain prompt")
        variables = {} if variables is None else variables
        if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
            raise _check.refusal("template_variables", "a mapping from names to values", variables)
        contents = _contents(messages)
        if max_context is not None:
            if len(messages) > max_context:
                raise too_long(f"{len(messages)} messages", max_context)
            _refuse_huge(sum(map(len, contents)), max_context)
        return self._template.encode(messages, **variables)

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


def _contents(messages: object) -> list[str]:
    """Checks what a template would render without complaint, but wrongly."""
    if not isinstance(messages, list | tuple) or not messages:
        raise _check.refusal("messages", "a list of at least one message", messages)
    contents = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise _check.refusal(f"messages[{index}]", 'a mapping with a "role"', message)
        content = message.get("content")
        if isinstance(content, str):
            contents.append(content)
        elif content is not None or not message.get("tool_calls"):
            raise _check.refusal(f'the "content" of messages[{index}]', "a string", content)
    return contents


def _refuse_huge(characters: int, max_context: int) -> None:
    if characters > max(_ALWAYS_COUNTED, _MAX_CHARACTERS_PER_TOKEN * max_context):
        raise too_long(f"{characters} characters, too many to tokenise", max_context)
