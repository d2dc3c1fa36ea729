"""Defines `strata.Engine`, the library's entry point."""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Concatenate, Never, ParamSpec, TypeVar, Unpack

from strata._activity import Activity, Status, WindowTiming
from strata._errors import RequestError
from strata._model import MemoryPlan, ModelInfo
from strata._options import EngineOptions
from strata._tasks import in_thread, together
from strata._types import Chat, Done, Event, Generation, Sampling, Started
from strata.engine.opening import preparing
from strata.engine.opening.loading import ResolvedModel, build_draft_vocabulary, build_text
from strata.engine.requests.validation import RequestValidator, id_sequence, token_id
from strata.engine.workers.supervisor import Supervisor
from strata.worker.messages import Timing

if TYPE_CHECKING:
    from strata.engine.requests.reply import Reply
    from strata.engine.requests.text import TextProcessor

logger = logging.getLogger(__name__)

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _takes_arguments_of(
    declaration: Callable[_Arguments, object],
) -> Callable[[Callable[..., _Result]], Callable[Concatenate[Any, _Arguments], _Result]]:
    """Shows type checkers and `help` a class method with the arguments of the dataclass `declaration`."""

    def decorate(method: Callable[..., _Result]) -> Callable[Concatenate[Any, _Arguments], _Result]:
        method.__wrapped__ = declaration.__init__  # type: ignore[attr-defined]
        return method

    return decorate


class Engine:
    """A model on a device. Get one from `Engine.open`, and use it on the loop that opened it."""

    _model: ResolvedModel
    _text: "TextProcessor"
    _validator: RequestValidator
    _supervisor: Supervisor

    def __init__(self, *_: Never, **__: Never) -> None:
        raise TypeError("an Engine has no constructor; use `async with Engine.open(model) as engine`")

    @classmethod
    @_takes_arguments_of(EngineOptions)
    @asynccontextmanager
    async def open(cls, model: str | os.PathLike[str], **keywords: Any) -> AsyncIterator["Engine"]:
        """Load `model`, a GGUF path, `hf:owner/repo[:quant]` or `flash-next[:size]`, for an `async with`.

        Raises OptionError, ModelError or DeviceError. `on_progress` is called on the caller's loop.
        """
        options = EngineOptions(model, **keywords)
        resolved, launcher, learner = await preparing.prepare(options)
        async with aclosing(launcher):
            ready, text = await together(
                partial(launcher.start_first, options.on_progress), partial(build_text, resolved)
            )
            device, context = ready.memory.device, ready.memory.max_context
            validator = RequestValidator.of_model(
                resolved.file.metadata,
                vocab_size=resolved.vocab_size,
                max_context=context,
                stop_ids=text.stop_ids,
                thinks_by_default=text.thinks_by_default,
                turn_ends=text.turn_ends,
            )
            logger.info("loaded %s on %s with a context of %d", resolved.file.path, device, context)
            vocabulary = await build_draft_vocabulary(resolved, text, ready.draft_vocabulary)
            supervisor = Supervisor(launcher, ready, learner, options, resolved.expert_shape[1], vocabulary)
            engine = cls.__new__(cls)
            engine._model = resolved
            engine._text = text
            engine._validator = validator
            engine._supervisor = supervisor
            async with learner.saving(), supervisor.running():
                yield engine

    @classmethod
    async def plan(cls, model: str | os.PathLike[str], **options: Any) -> MemoryPlan:
        """Return what `open` would allocate now, given the same arguments. Raises what it would.

        No weight is loaded or downloaded: of a model that is not cached, only the headers are fetched.
        """
        _, plan = await preparing.plan(EngineOptions(model, **options))
        return plan

    @property
    def info(self) -> ModelInfo:
        """The model and its layout on the device."""
        memory, template = self._supervisor.ready.memory, self._text.template
        return ModelInfo(
            name=self._model.name,
            path=self._model.file.path,
            architecture=self._model.file.architecture,
            vocab_size=self._validator.vocab_size,
            max_context=self._validator.max_context,
            device=memory.device,
            has_tokenizer=self._text.has_tokenizer,
            chat_template=template.source if template else "",
            thinks=bool(template and template.format.thinking),
            vision=self._model.image_processor is not None,
            sampling=self._validator.sampling(),
            sampling_with_thinking=self._validator.sampling(thinks=True),
            sampling_without_thinking=self._validator.sampling(thinks=False),
            memory=memory,
            kernels=tuple(sorted(self._supervisor.kernels)),
        )

    @property
    def status(self) -> Status:
        """Whether the engine can serve now, and if not, why."""
        return self._supervisor.status

    @property
    def activity(self) -> Activity:
        """What the engine is doing and has done, for a monitor."""
        return self._supervisor.activity

    async def wait_closed(self) -> None:
        """Return once `status.state` is `closed`. Inside the block, only an internal error causes that."""
        await self._supervisor.wait_closed()

    def generate(self, prompt: str | Sequence[int], **sampling: Unpack[Sampling]) -> Generation:
        """Continue token ids, or a text in which control tokens are recognised.

        The first read gives `Started`, or raises RequestError or BusyError. Then come `PromptToken`s
        if asked for, `Token`s and one `Done`. A fault of the device is a pause between two events; any read
        raises DeviceError if it cannot be got round.
        """
        prepare = partial(self._text.plain_reply, self._validator, prompt, sampling)
        return Generation(self._events(prompt, prepare))

    async def profile(
        self, prompt: str | Sequence[int], *, by_kernel: bool = False, **sampling: Unpack[Sampling]
    ) -> list[WindowTiming]:
        """Run what `generate` would, and return the timing of each window instead of the tokens.

        `by_kernel` times every launch too. Launches then run one at a time, so the windows are slower.
        """
        timings: list[WindowTiming] = []
        prepare = partial(self._text.plain_reply, self._validator, prompt, sampling)
        async for _ in Generation(
            self._events(prompt, prepare, "kernels" if by_kernel else "window", timings)
        ):
            pass
        return timings

    def chat(self, messages: Sequence[Mapping[str, Any]], **options: Unpack[Chat]) -> Generation:
        """Answer messages through the model's template. What they say is never taken for a control token.

        A content is a string, or a list of `{"type": "text", "text": str}` and `{"type": "image", "image":
        bytes}`. The events are `generate`'s, with `Reasoning` and those of tool calls among the `Token`s.
        """
        prepare = partial(self._text.chat_reply, self._validator, messages, options)
        return Generation(self._events(messages, prepare), options.get("json_schema"))

    async def tokenize(self, text: str, *, special: bool = True, add_bos: bool = True) -> list[int]:
        """The ids that `generate(text)` would read. Without `special`, none is a control token."""
        return await in_thread(
            lambda: self._text.encode(text, self._validator.max_context, special=special, add_bos=add_bos)
        )

    async def tokenize_chat(
        self, messages: Sequence[Mapping[str, Any]], **options: Unpack[Chat]
    ) -> list[int]:
        """The ids that `chat` would read."""
        return await in_thread(lambda: self._text.encode_chat(messages, options, self._validator.max_context))

    async def tokenize_infill(
        self, prefix: str, suffix: str, files: Sequence[tuple[str, str]] = ()
    ) -> list[int]:
        """The ids from which `generate` writes what lies between two texts. `files` have names and texts."""
        return await in_thread(
            lambda: self._text.encode_infill(prefix, suffix, files, self._validator.max_context)
        )

    async def count_tokens(self, prompt: str | Sequence[Mapping[str, Any]], **options: Unpack[Chat]) -> int:
        """How many tokens `generate` would read for a text, or `chat` for messages and its options."""
        if not isinstance(prompt, str):
            return len(await self.tokenize_chat(prompt, **options))
        if given := [name for name, value in options.items() if value is not None]:
            raise RequestError(f"{given[0]} can apply only to messages; leave it out for a text")
        return len(await self.tokenize(prompt))

    def detokenize(self, ids: Sequence[int], *, special: bool = False) -> str:
        """The text of token ids, if the model has a tokenizer. With `special`, control tokens have theirs."""
        vocab_size = self._validator.vocab_size
        return self._text.decode(
            [token_id("ids", token, vocab_size) for token in id_sequence("ids", ids)], special=special
        )

    def token_bytes(self, id: int) -> bytes:
        """The bytes of one token, which may be part of a character; empty without a tokenizer."""
        return self._text.piece(token_id("token_bytes", id, self._validator.vocab_size))

    async def _events(
        self,
        prompt: object,
        prepare: Callable[[], "Reply"],
        timing: Timing = None,
        timings: list[WindowTiming] | None = None,
    ) -> AsyncGenerator[Event, None]:
        """Prepares a request on a thread, submits it, and yields its events. Leaving withdraws it."""
        if self._supervisor.reads_ngrams_from_disk:
            self._supervisor.expect(await in_thread(partial(self._text.likely_ending, prompt)))
        reply = await in_thread(prepare)
        reply.request.timing = timing
        await self._supervisor.recall(reply.request)
        self._supervisor.submit(reply)
        # A task of its own, so that a stop string ends the request however slowly the caller reads.
        parsing = asyncio.create_task(self._parse(reply), name="strata reply")
        try:
            event: Event = Started(prompt_tokens=len(reply.request.prompt))
            while not isinstance(event, Done):
                yield event
                event = await reply.read()
            if timings is not None:
                timings += reply.timings
            yield event
        finally:
            parsing.cancel()
            self._supervisor.withdraw(reply.request)

    async def _parse(self, reply: "Reply") -> None:
        """Turns the request's tokens into events, and withdraws it as soon as the last has been made."""
        await reply.parse()
        self._supervisor.withdraw(reply.request)
