"""Renders a conversation with the model's own chat template, as transformers would, and loses none of it."""

import json
import logging
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, NoReturn, Self

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from strata._errors import RequestError
from strata._types import Tool
from strata.chat import history, probing
from strata.chat.formats.registry import Unrecognised, format_of
from strata.chat.history import Spellings
from strata.chat.parsing.values import to_json
from strata.chat.shield import Shield
from strata.chat.tokenizer import Tokenizer
from strata.chat.turns import IMAGE, IMAGE_SIGN, Fit, Turn, Verbatim, image_numbers, image_text
from strata.images.processors import ImageProcessor
from strata.weights.gguf_files.model_file import ModelFile

_log = logging.getLogger(__name__)

_TOKEN_VARIABLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_MAX_REASON = 300  # characters; a template's error may quote the conversation

# If a template refuses a history or drops a part of it, these are added in turn. The last leaves only
# alternating user and assistant turns, which every chat template takes.
_FALLBACKS = (
    Fit(known_roles=True),
    Fit(system_as_text=True),
    Fit(tools_as_text=True),
    Fit(calls_as_text=True, results_as_text=True, alternate=True),
)


class ChatTemplate:
    """A model's template, with its chat format and what probing has shown it to need."""

    def __init__(self, source: str, tokenizer: Tokenizer, images: ImageProcessor | None = None) -> None:
        self.source = source
        self._images = images
        self.spellings = Spellings()
        self.has_thinking_switch = "enable_thinking" in source
        # The name of its highest level of effort, if it has levels.
        self.top_effort = ("xhigh" if "xhigh" in source else "high") if "reasoning_effort" in source else None
        self._tokenizer = tokenizer
        self._defaults: dict[str, Any] = {"add_generation_prompt": True, "tools": None, "documents": None}
        for role, variable in _TOKEN_VARIABLES.items():
            self._defaults[variable] = tokenizer.role_spellings.get(role, "")

        # The template, or why there is none. Raw completions must work even so.
        self._template: jinja2.Template | str
        try:
            self._template = _environment().from_string(source)
        except Exception as error:  # Jinja also runs its constant parts, and Python's compiler
            self._template = f"the model's chat template does not compile ({_reason(error)})"
            _log.warning("%s; only raw completions will work", self._template)

        self._needs_parts = False  # whether it shows a content only if that is a list, as SmolVLM's first did
        if images and probing.first_dropped(
            probing.TOOL_TURN[:1], self._try(probing.TOOL_TURN[:1], {"tools": []})
        ):
            self._needs_parts = True
        if not self._try(probing.TOOL_TURN[:1], {}):  # some loop over the tools without looking
            self._defaults["tools"] = []
        self.format = format_of(source, self._try(probing.TOOL_TURN, {"tools": probing.TOOLS}))
        probe_render = partial(self._try, variables={"tools": probing.TOOLS})
        self._fit = probing.probe(lambda turns: self.format.render(turns, probe_render), self.format.fit)
        plain = self._try(probing.TOOL_TURN[:1], {}).rstrip()
        # Whether its prompt closes the thinking unless a request asks for that.
        self.closes_thinking = self.format.closes_thinking(plain)
        self._shows_messages = probing.first_dropped(probing.TOOL_TURN[:1], plain) is None
        self._explained = not isinstance(self.format, Unrecognised)

        tags = [*self.format.tags, *(self.format.thinking[:2] if self.format.thinking else ())]
        self._shield = Shield({*tokenizer.tags, *tags, history.RESULT, history.RESULT_END, IMAGE_SIGN})
        self._spelled = {tokenizer.controls[tag]: tag.encode() for tag in tags if tag in tokenizer.controls}

    @classmethod
    def from_model(
        cls,
        model: ModelFile,
        tokenizer: Tokenizer,
        images: ImageProcessor | None = None,
        source: str | None = None,
    ) -> Self | None:
        """Loads `source`, or else a file's template. Returns None if there is neither."""
        source = source or model.text("tokenizer.chat_template", "")
        return cls(source, tokenizer, images) if source else None

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        tools: Sequence[Tool] = (),
        schema: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt for the next reply, in which users' text is still shielded. It has all of that text.

        `schema` is the one that the answer must match. Each image's placeholder is followed by its
        `image_text`.
        """
        if "messages" in variables:
            raise RequestError("a template variable cannot be named 'messages'")
        if tools and not self._explained:
            self._explained = True
            _log.warning(
                "the model's chat template is of no known family, so the prompt declares the tools "
                "and asks for calls as JSON in <tool_call>"
            )
        turns = history.read_messages(messages, self.format, self._shield, self.spellings)
        if schema is not None:
            turns = history.with_schema(turns, self._shield.hide(to_json(schema)))
        declared, variables = self._shield.hide(history.declarations(tools)), self._shield.hide(variables)

        problems = []
        for fit in self._fits():
            given = {"tools": declared, **variables} if declared and not fit.tools_as_text else variables
            fitted = history.fitted(turns, declared, self.format, fit)
            try:
                prompt = self._with_images(fitted, given)
            except _TemplateFailedError as error:
                problems.append(f"rejects this conversation: {_reason(self._shield.restore(str(error)))}")
                continue
            dropped = probing.first_dropped(fitted, prompt) if self._shows_messages else None
            if dropped is None:
                return prompt
            shown = reprlib.repr(self._shield.restore(dropped.content))
            problems.append(f"leaves out a part of the conversation, in the turn {shown}")
        raise RequestError(f"the model's chat template {problems[0]}; change it, or send a raw completion")

    def tokenize(self, rendered: str, reply_start: str = "") -> list[int]:
        """Tokenises what `render` gave. Only the template's own text can yield a control token or a tag."""
        ids: list[int] = []
        for part in self._tokenizer.split(
            IMAGE.sub("", rendered) + self._shield.hide(reply_start), special=True
        ):
            if isinstance(part, int):
                ids.append(part)
            else:
                ids += self._tokenizer.encode_quoted(self._shield.restore(part))
        return self._tokenizer.with_bos(ids)

    def quoted(self, text: str) -> str:
        """Users' text, shielded so that it can be added to what `render` gave."""
        return str(self._shield.hide(text))

    def spell(self, token: int) -> bytes:
        """A token's bytes for the reply's parser, to which a control token that is a tag has its spelling."""
        return self._spelled.get(token) or self._tokenizer.piece(token)

    def _fits(self) -> Iterator[Fit]:
        """The template's own needs, then each fallback alone, then all of them."""
        yield self._fit
        every = self._fit
        for fallback in _FALLBACKS:
            every |= fallback
            if self._fit | fallback != self._fit:
                yield self._fit | fallback
        yield every

    def _with_images(self, turns: list[Turn], variables: Mapping[str, Any]) -> str:
        """Renders turns. If the template would lose an image that is a part, its markup goes in the text."""
        numbers = [number for turn in turns for number in image_numbers(turn.content)]
        run = partial(self._run, variables=variables)
        if not (numbers and self._images):
            return self.format.render(turns, run)
        placeholder, markup = self._images.placeholder, self._images.markup
        with suppress(_TemplateFailedError):
            first, *rest = self.format.render(turns, partial(run, image_parts=True)).split(placeholder)
            if len(rest) == len(numbers):
                pairs = zip(numbers, rest, strict=True)
                return first + "".join(placeholder + image_text(number) + text for number, text in pairs)
        prompt = self.format.render(turns, run)
        if sorted(image_numbers(prompt)) != sorted(numbers):
            raise _TemplateFailedError("it leaves out or repeats an image")
        return IMAGE.sub(lambda image: markup.replace(placeholder, placeholder + image[0]), prompt)

    def _try(self, turns: list[Turn], variables: Mapping[str, Any]) -> str:
        try:
            return self._run(turns, variables)
        except (_TemplateFailedError, RequestError):
            return ""

    def _run(self, turns: list[Turn], variables: Mapping[str, Any], *, image_parts: bool = False) -> str:
        if isinstance(self._template, str):
            raise RequestError(f"{self._template}; send a raw completion instead")
        messages = history.as_messages(turns, image_parts=image_parts, always_parts=self._needs_parts)
        try:
            return self._template.render({**self._defaults, **variables, "messages": messages})
        except Exception as error:  # a template is a program, and can fail in any way
            raise _TemplateFailedError(str(error) or type(error).__name__) from None


class _TemplateFailedError(Exception):
    """A template raised an error, whose text may quote the shielded conversation."""


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _environment() -> jinja2.Environment:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    return environment


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Stands in for Jinja's `tojson`, and unlike it neither sorts keys nor escapes HTML."""
    if isinstance(value, Verbatim):
        return value.spelling
    if isinstance(value, Iterator):  # what `map` and `select` give, which llama.cpp's Jinja makes a list
        value = list(value)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _reason(error: object) -> str:
    """One printable line."""
    return "".join(char if char.isprintable() else " " for char in str(error)[:_MAX_REASON])
