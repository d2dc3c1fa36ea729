"""`strata chat` holds a conversation in the terminal, through the library."""

import argparse
import os
import re
import select
import shlex
import sys
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

import anyio

import strata
from strata import RequestError
from strata._tasks import in_thread
from strata.cli.console import say, warn_unless_thinking
from strata.cli.flags import engine_options, reply_options
from strata.cli.progress import open_engine
from strata.cli.signals import run_until_signal
from strata.images.decoding import MAX_BYTES, UnusableImageError, decode
from strata.weights.hub.resolve import local_path

MAX_MESSAGE_BYTES = 32 * 2**20

# C0 without tab and newline, DEL, C1, and the marks that reverse the order of text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_STDIN = 0
_PASTE_GAP_SECONDS = 0.02  # lines that come closer together than this were not typed

_IMAGE_COMMAND = "/image "
_PROMPT_SHARE = 0.75  # of the context, that the history may take; the rest is for the reply


def harmless(text: str) -> str:
    """Spells control characters out. Each is judged alone, so it does not matter where a stream is cut."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r", ""))


class Screen:
    """Writes the answer to stdout and the thinking to stderr, so that a pipe gets the answer alone."""

    def __init__(self) -> None:
        self._thinking = False
        self._mid_line = False

    def write(self, text: str, *, thinking: bool = False) -> None:
        if not (text := harmless(text)):
            return
        if thinking != self._thinking:
            self.end_line()
        self._thinking, self._mid_line = thinking, not text.endswith("\n")
        self._put(text)

    def end_line(self) -> None:
        if self._mid_line:
            self._put("\n")
        self._mid_line = False

    def _put(self, text: str) -> None:
        stream = sys.stderr if self._thinking else sys.stdout
        if self._thinking and stream.isatty() and os.environ.get("TERM") != "dumb":
            text = f"\x1b[2m{text}\x1b[0m"
        stream.write(text.encode(stream.encoding, "replace").decode(stream.encoding))
        stream.flush()


class Keyboard:
    """Reads stdin without a thread, which nothing could cancel."""

    def __init__(self) -> None:
        self.is_terminal = os.isatty(_STDIN)
        self._pending = bytearray()

    async def read(self) -> str | None:
        """Returns the next line, or at a terminal all the lines of a paste, or None at the end."""
        while b"\n" not in self._pending or self._paste_goes_on():
            if not await self._read_more():
                break
        if not self._pending:
            return None
        if self.is_terminal:
            line, self._pending = self._pending, bytearray()
        else:
            line, _, self._pending = self._pending.partition(b"\n")
        return line.decode("utf-8-sig", "replace").rstrip("\r\n")

    def _paste_goes_on(self) -> bool:
        return self.is_terminal and bool(select.select([_STDIN], [], [], _PASTE_GAP_SECONDS)[0])

    async def _read_more(self) -> bool:
        """Waits for more input, and says whether there was any."""
        try:
            with suppress(PermissionError):  # a file cannot be polled, and need not be
                await anyio.wait_readable(_STDIN)
            chunk = os.read(_STDIN, 2**20)
        except OSError as error:
            raise RequestError(f"cannot read the standard input: {error.strerror}") from None
        self._pending += chunk
        if len(self._pending) > MAX_MESSAGE_BYTES:
            raise RequestError(f"a line of the input is over {MAX_MESSAGE_BYTES >> 20} MiB; shorten it")
        return bool(chunk)


def _image_file(info: strata.ModelInfo, command: str) -> bytes:
    """Reads the image that a command names. A terminal quotes the path of a file that is dropped on it."""
    if not info.vision:
        raise RequestError("this model reads only text; give it an mmproj file, or choose another")
    name = command.removeprefix(_IMAGE_COMMAND).strip()
    try:
        with suppress(ValueError):  # an apostrophe of the name's own
            name = name if local_path(name).is_file() else " ".join(shlex.split(name))
        if not (path := local_path(name)).is_file():  # opening a pipe would wait for a writer
            raise RequestError(f"{name} is not a file; give the path of an image")
        with path.open("rb") as file:
            decode(data := file.read(MAX_BYTES + 1))
    except OSError as error:
        raise RequestError(f"cannot read {name}: {error.strerror}") from None
    except UnusableImageError as error:
        raise RequestError(f"{name} cannot be used, since {error}; choose another") from None
    return data


def run(args: argparse.Namespace) -> None:
    session = _ChatSession(args)
    run_until_signal(session.converse, absorb=session.interrupt)


class _ChatSession:
    """Reads the user's messages, shows the model's replies, and keeps the history of both."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._options = reply_options(args)
        self._keyboard, self._screen = Keyboard(), Screen()
        self._history: list[dict[str, Any]] = []  # the user's and the model's, in turn
        self._images: list[bytes] = []  # that go with the next message
        self._turn: anyio.CancelScope | None = None

    def interrupt(self) -> bool:
        """Handles Ctrl-C by ending a reply or a half-typed line. Returns False to end the program instead."""
        if self._turn is None or not self._keyboard.is_terminal:
            return False
        self._turn.cancel()
        return True

    async def converse(self) -> None:
        """Opens the model, and answers messages until the input ends."""
        async with open_engine(self._args.model, {"parallel": 1} | engine_options(self._args)) as engine:
            if not engine.info.chat_template:
                raise strata.ModelError(f"{engine.info.path} has no chat template; choose an instruct model")
            warn_unless_thinking(engine.info, self._options)
            if self._keyboard.is_terminal:
                say("Ctrl-C ends a reply, and Ctrl-D the program.")
            if self._keyboard.is_terminal and engine.info.vision:
                say(f"{_IMAGE_COMMAND}FILE adds an image to your next message.")
            while True:
                with anyio.CancelScope() as self._turn:
                    if (text := await self._ask()) is None:
                        return
                    if text.strip():
                        await self._answer(engine, text)

    async def _ask(self) -> str | None:
        """Returns the user's next message, or None at the end of the input."""
        if not self._keyboard.is_terminal:
            return await self._keyboard.read()
        print("\n> ", end="", file=sys.stderr, flush=True)
        if (text := await self._keyboard.read()) is None:
            say("")
        return text

    async def _answer(self, engine: strata.Engine, text: str) -> None:
        """Answers one message. At a terminal an error is shown, and the conversation goes on."""
        try:
            if text.startswith(_IMAGE_COMMAND):
                self._images.append(await in_thread(partial(_image_file, engine.info, text)))
                return
            async with aclosing(await self._start(engine, text)) as reply:
                await self._show(reply)
        except (strata.RequestError, strata.DeviceError) as error:
            if not self._keyboard.is_terminal:
                raise
            say(f"error: {harmless(str(error))}")

    async def _start(self, engine: strata.Engine, text: str) -> strata.Generation:
        """Starts the reply to `text`, after halving the history until the reply has room.

        Nothing is forgotten for a message that is refused.
        """
        parts = [*({"type": "image", "image": data} for data in self._images), {"type": "text", "text": text}]
        kept, question, self._images = self._history, {"role": "user", "content": parts}, []
        most = _PROMPT_SHARE * engine.info.max_context
        while kept and await engine.count_tokens([*kept, question], **self._options) > most:
            exchanges = len(kept) // 2  # a question and its answer each
            kept = kept[len(kept) - 2 * (exchanges // 2) :]
        reply = engine.chat([*kept, question], **self._options)
        await anext(reply)
        if forgotten := len(self._history) - len(kept):
            say(f"the context is nearly full: forgetting the first {forgotten} messages")
        self._history = [*kept, question]
        return reply

    async def _show(self, reply: strata.Generation) -> None:
        """Prints a reply as it comes. One that is cut short stays in the history as far as it was shown."""
        message = {"role": "assistant", "content": "", "reasoning_content": ""}
        self._history.append(message)
        try:
            async for event in reply:
                if isinstance(event, strata.Reasoning | strata.Token | strata.Done):
                    thinking = isinstance(event, strata.Reasoning)
                    message["reasoning_content" if thinking else "content"] += event.text
                    self._screen.write(event.text, thinking=thinking)
        finally:
            self._screen.end_line()
        if isinstance(event, strata.Done) and event.finish_reason == "length":
            say("the reply was cut short: the context is full, or the model kept repeating a token")
