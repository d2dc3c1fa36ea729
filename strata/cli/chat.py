"""`strata chat` holds a conversation in the terminal, with a model that it loads or with a running server."""

import argparse
import os
import re
import shlex
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from typing import Any

import anyio

import strata
from strata import RequestError
from strata._tasks import in_thread
from strata.cli.console import harmless, say, warn_unless_thinking
from strata.cli.flags import engine_options, reply_options
from strata.cli.progress import open_engine
from strata.cli.remote import Messages, Piece, RemoteModel, connect
from strata.cli.signals import run_until_signal
from strata.cli.terminal import Keyboard, Pipe, Screen
from strata.images.decoding import MAX_BYTES, UnusableImageError, decode

_COMMANDS = {
    "/help": "shows this",
    "/clear": "starts a new conversation",
    "/image": "FILE: adds an image to your next message",
    "/bye": "ends the program, as Ctrl-D does",
}
_KEYS = "Ctrl-C ends a reply, Alt-Enter adds a line, and the up arrow and Ctrl-R bring earlier ones back."
_PROMPT_SHARE = 0.75  # of the context, that the history may take; the rest is for the reply


class _LocalModel:
    """An engine of our own, with the methods of a `RemoteModel`."""

    def __init__(self, engine: strata.Engine) -> None:
        self._engine = engine
        self.name, self.max_context, self.vision = (
            engine.info.name,
            engine.info.max_context,
            engine.info.vision,
        )

    async def count_tokens(self, messages: Messages, options: strata.Chat) -> int:
        return await self._engine.count_tokens(messages, **options)

    async def reply(self, messages: Messages, options: strata.Chat) -> AsyncGenerator[Piece, None]:
        async with aclosing(self._engine.chat(messages, **options)) as events:
            async for event in events:
                is_cut = isinstance(event, strata.Done) and event.finish_reason == "length"
                text = event.text if isinstance(event, strata.Reasoning | strata.Token | strata.Done) else ""
                yield Piece(text, isinstance(event, strata.Reasoning), is_cut)


_Model = _LocalModel | RemoteModel


@asynccontextmanager
async def _opened(args: argparse.Namespace) -> AsyncIterator[_Model]:
    if args.server:
        async with connect(args.url, args.key, args.model) as remote:
            yield remote
        return
    async with open_engine(args.model, {"parallel": 1} | engine_options(args)) as engine:
        if not engine.info.chat_template:
            raise strata.ModelError(f"{engine.info.path} has no chat template; choose an instruct model")
        warn_unless_thinking(engine.info, reply_options(args))
        yield _LocalModel(engine)


def _image_file(name: str) -> bytes:
    """Reads an image. A terminal quotes the path of a file that is dropped on it."""
    from strata.weights.hub.resolve import local_path

    try:
        with suppress(ValueError):  # an apostrophe of the name's own
            name = name if local_path(name).is_file() else " ".join(shlex.split(name))
        if not (path := local_path(name)).is_file():  # opening a pipe would wait for a writer
            raise RequestError(f"{name or 'that'} is not a file; give the path of an image")
        with path.open("rb") as file:
            decode(data := file.read(MAX_BYTES + 1))
    except OSError as error:
        raise RequestError(f"cannot read {name}: {error.strerror}") from None
    except UnusableImageError as error:
        raise RequestError(f"{name} cannot be used, since {error}; choose another") from None
    return data


def run(args: argparse.Namespace) -> None:
    chat = _Chat(args)
    run_until_signal(chat.converse, absorb=chat.interrupt)


class _Chat:
    """Reads the user's messages, shows the model's replies, and keeps the history of both."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._options = reply_options(args)
        self._screen = Screen()
        self._is_interactive = os.isatty(0) and args.prompt is None
        self._system = [{"role": "system", "content": args.system}] if args.system else []
        self._history: list[dict[str, Any]] = []  # the user's and the model's, in turn
        self._images: list[bytes] = []  # that go with the next message
        self._turn: anyio.CancelScope | None = None

    def interrupt(self) -> bool:
        """Handles Ctrl-C by ending a reply or a half-typed line. Returns False to end the program instead."""
        if self._turn is None or not self._is_interactive:
            return False
        self._turn.cancel()
        return True

    async def converse(self) -> None:
        """Opens the model, and answers the prompt, or else messages until the input ends."""
        prompt = None if self._args.prompt is None else await self._with_attachment(self._args.prompt)
        async with _opened(self._args) as model:
            if prompt is not None:
                return await self._answer(model, prompt)
            source: Keyboard | Pipe = Pipe()
            if self._is_interactive:
                source = Keyboard(list(_COMMANDS), remembers=self._args.conversation_disk_mib != 0)
                say(harmless(f"Talking to {model.name}. /help lists the commands."))
            while True:
                with anyio.CancelScope() as self._turn:
                    if (text := await source.read()) is None or text.strip() == "/bye":
                        return None
                    await self._take(model, text)

    async def _with_attachment(self, prompt: str) -> str:
        """Puts piped text before the prompt. A piped image goes with it."""
        data = b"" if os.isatty(0) else await Pipe().read_all()
        try:
            text = data.decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeDecodeError:
            try:
                await in_thread(partial(decode, data))
            except UnusableImageError:
                raise RequestError("the piped input is neither UTF-8 text nor an image; convert it") from None
            self._images.append(data)
            return prompt
        return f"{text.rstrip()}\n\n{prompt}" if text.strip() else prompt

    async def _take(self, model: _Model, text: str) -> None:
        """Acts on one line. At a terminal an error is shown, and the conversation goes on."""
        command, _, operand = text.strip().partition(" ")
        try:
            if command == "/image":
                self._require_vision(model)
                self._images.append(await in_thread(partial(_image_file, operand.strip())))
            elif text.strip() == "/clear":
                self._history, self._images = [], []
                say("The conversation is cleared.")
            elif text.strip() in ("/help", "/?"):
                say("\n".join([*(f"  {name:<8}{meaning}" for name, meaning in _COMMANDS.items()), _KEYS]))
            elif self._is_interactive and re.fullmatch(r"/[a-z]+", text.strip()):
                raise RequestError(f"there is no command {command}; see /help")
            elif command:
                await self._answer(model, text)
        except (strata.RequestError, strata.DeviceError) as error:
            if not self._is_interactive:
                raise
            say(f"error: {harmless(str(error))}")

    @staticmethod
    def _require_vision(model: _Model) -> None:
        if not model.vision:
            raise RequestError("this model reads only text; give it an mmproj file, or choose another")

    async def _answer(self, model: _Model, text: str) -> None:
        """Answers `text`, after halving the history until the reply has room.

        Nothing is forgotten for a message that is refused.
        """
        if self._images:
            self._require_vision(model)
        parts = [*({"type": "image", "image": data} for data in self._images), {"type": "text", "text": text}]
        kept, question, self._images = self._history, {"role": "user", "content": parts}, []
        most = _PROMPT_SHARE * model.max_context
        while kept and await model.count_tokens([*self._system, *kept, question], self._options) > most:
            exchanges = len(kept) // 2  # a question and its answer each
            kept = kept[len(kept) - 2 * (exchanges // 2) :]
        async with aclosing(model.reply([*self._system, *kept, question], self._options)) as reply:
            await anext(reply)
            if forgotten := len(self._history) - len(kept):
                say(f"the context is nearly full: forgetting the first {forgotten} messages")
            self._history = [*kept, question]
            await self._show(reply)

    async def _show(self, reply: AsyncIterator[Piece]) -> None:
        """Prints a reply as it comes. One that is cut short stays in the history as far as it was shown."""
        message, is_cut = {"role": "assistant", "content": "", "reasoning_content": ""}, False
        self._history.append(message)
        try:
            async for piece in reply:
                message["reasoning_content" if piece.is_thinking else "content"] += piece.text
                self._screen.write(piece.text, thinking=piece.is_thinking)
                is_cut |= piece.is_cut
        finally:
            self._screen.end_line()
        if is_cut:
            say("the reply was cut short: the context is full, or the model kept repeating a token")
