"""The screen and the keyboard of `strata chat`."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress

import anyio

from strata import RequestError
from strata.cli.console import harmless
from strata.cli.typed_history import add_typed, read_typed

MAX_MESSAGE_BYTES = 32 * 2**20

_STDIN = 0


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
    """Reads messages at a terminal, with line editing. If it `remembers`, a later run has its history too."""

    def __init__(self, commands: Sequence[str], *, remembers: bool) -> None:
        from prompt_toolkit import PromptSession
        from prompt_toolkit.completion import WordCompleter
        from prompt_toolkit.history import InMemoryHistory
        from prompt_toolkit.key_binding import KeyBindings
        from prompt_toolkit.output import create_output

        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        self._remembers = remembers
        self._session = PromptSession[str](
            history=InMemoryHistory(read_typed() if remembers else []),
            completer=WordCompleter(list(commands), sentence=True),
            complete_while_typing=False,
            reserve_space_for_menu=0,
            key_bindings=keys,
            output=create_output(sys.stderr),
        )

    async def read(self) -> str | None:
        """Returns the next message, which is empty after Ctrl-C, or None after Ctrl-D."""
        print(file=sys.stderr, flush=True)
        try:
            text = await self._session.prompt_async("> ", handle_sigint=False, set_exception_handler=False)
        except KeyboardInterrupt:
            return ""
        except EOFError:
            return None
        if self._remembers and text.strip():
            add_typed([text])
        return text.encode(errors="replace").decode()


class Pipe:
    """Reads stdin without a thread, which nothing could cancel."""

    def __init__(self) -> None:
        self._pending = bytearray()

    async def read(self) -> str | None:
        """Returns the next line, or None at the end."""
        while b"\n" not in self._pending and await self._read_more():
            pass
        if not self._pending:
            return None
        line, _, self._pending = self._pending.partition(b"\n")
        return line.decode("utf-8-sig", "replace").rstrip("\r\n")

    async def read_all(self) -> bytes:
        while await self._read_more():
            pass
        return bytes(self._pending)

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
            raise RequestError(f"a message in the input is over {MAX_MESSAGE_BYTES >> 20} MiB; shorten it")
        return bool(chunk)
