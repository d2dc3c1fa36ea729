"""One worker process: starting it, talking to it under deadlines, and ending it."""

import asyncio
import logging
import os
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, Self, TypeVar

import anyio

from strata import _errors
from strata._errors import DeviceError, StrataError, WindowTimeoutError, WorkerDiedError
from strata._types import LoadProgress
from strata.worker.channel import EngineChannel, ProtocolError
from strata.worker.messages import Beat, Failed, FromWorker, Load, Loading, Note, Picked, Ready, Window

logger = logging.getLogger(__name__)

_PROGRAM = ("-m", "strata.worker")
_STARTUP_SECONDS = 300.0  # without progress; a driver may take minutes over one module
_GRACE_SECONDS = 2.0  # lets the worker report its own timeout, about which it knows more
_EXIT_SECONDS = 1.0  # for a worker that has hung up to leave its status and last words
_REAP_SECONDS = 5.0
_LINE_BYTES = 4096
_QUOTED_LINES = 3
_QUOTED_CHARACTERS = 400

_HUNG_UP = (EOFError, ConnectionError)

_Answer = TypeVar("_Answer")


class _Output(asyncio.SubprocessProtocol):
    """Logs what the process prints."""

    def __init__(self) -> None:
        self.last_lines: deque[str] = deque(maxlen=_QUOTED_LINES)
        self.ended = asyncio.Event()  # it has been reaped and its output read
        self._partial = b""

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        *lines, partial = (self._partial + data).split(b"\n")
        self._partial = partial[:_LINE_BYTES]
        for line in lines:
            self._log(line[:_LINE_BYTES])

    def connection_lost(self, exc: Exception | None) -> None:
        self._log(self._partial)
        self.ended.set()

    def _log(self, line: bytes) -> None:
        if text := " ".join(line.decode(errors="replace").split()):
            logger.warning("worker: %s", text)
            self.last_lines.append(text)


class Worker:
    """A running process. After any error it is only good for `aclose`, which its owner must call."""

    def __init__(
        self, load: Load, transport: asyncio.SubprocessTransport, output: _Output, connection: socket.socket
    ) -> None:
        self.load = load
        self._transport = transport
        self._output = output
        self._socket = connection
        self._channel = EngineChannel(connection)

    @classmethod
    async def spawn(cls, load: Load) -> Self:
        """Start a process that loads the model while the caller does something else."""
        try:
            with anyio.CancelScope(shield=True):
                worker = await cls._spawn(load)
        except OSError as error:
            raise DeviceError(f"cannot start a worker process: {error}") from error
        try:
            # Only now, since a long ranking does not fit in the socket until someone reads it.
            with suppress(ConnectionError, TimeoutError):  # the wait for its answer finds out why
                await worker._channel.send(load, _STARTUP_SECONDS)
        except BaseException:
            await worker.aclose()
            raise
        return worker

    @classmethod
    async def _spawn(cls, load: Load) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                for end in (ours, theirs):
                    end.setblocking(True)  # whatever socket.setdefaulttimeout says
                transport, output = await asyncio.get_running_loop().subprocess_exec(
                    _Output,
                    *(sys.executable, "-P", *_PROGRAM, str(theirs.fileno())),
                    stdin=subprocess.DEVNULL,
                    stderr=subprocess.STDOUT,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | {"PYTHONPATH": _import_path()},
                    start_new_session=True,  # Ctrl-C is for the parent alone
                )
            except BaseException:
                ours.close()
                raise
        logger.debug("started worker %d", transport.get_pid())
        return cls(load, transport, output, ours)

    async def ready(self, on_progress: Callable[[LoadProgress], object] | None = None) -> Ready:
        """Wait until the model is loaded."""
        return await self.answer(Ready, on_progress)

    async def answer(
        self, kind: type[_Answer], on_progress: Callable[[LoadProgress], object] | None = None
    ) -> _Answer:
        """Wait for what the `Load` asked for."""
        seconds = max(_STARTUP_SECONDS, self.load.window_timeout)
        stage = "starting"
        while True:
            match await self._receive_within(seconds):
                case answer if isinstance(answer, kind):
                    return answer
                case Loading() as loading:
                    stage = f"loading {loading.stage}"
                    if on_progress is not None:
                        on_progress(LoadProgress(stage=loading.stage, done=loading.done, total=loading.total))
                case None:
                    raise WindowTimeoutError(
                        f"the worker made no progress for {seconds:g} s while {stage}; "
                        "check the driver and the disk"
                    )
                case other:
                    raise _unexpected(other)

    async def send(self, window: Window) -> None:
        """Set a window going. `result` comes next."""
        try:
            await self._channel.send(window, self.load.window_timeout)
        except ConnectionError:
            pass  # `result` finds out why
        except TimeoutError:
            raise self._stalled(window) from None

    async def result(self, window: Window) -> Picked:
        """Wait for the answer to the window just sent."""
        while True:
            match await self._receive_within(self.load.window_timeout):
                case Picked() as picked if len(picked.choices) == len(window.picks):
                    return picked
                case Beat():
                    pass
                case None:
                    raise self._stalled(window)
                case other:
                    raise _unexpected(other)

    async def watch(self, until: anyio.CancelScope) -> None:
        """Wait, with nothing in flight, for `until` to be cancelled. Raises if the worker fails first."""
        try:
            with until:
                while isinstance(message := await self._receive(), Beat):
                    pass  # of a step that it began unasked
                raise _unexpected(message)
        except _HUNG_UP:
            await self._report_death()

    async def aclose(self) -> None:
        """Kill and reap the process, even when cancelled. May be called again."""
        if self._socket.fileno() < 0:
            return
        self._channel.detach()
        self._socket.close()
        pid = self._transport.get_pid()
        if self._transport.get_returncode() is None:
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
        try:
            with anyio.move_on_after(_REAP_SECONDS, shield=True) as deadline:
                await self._output.ended.wait()
            if deadline.cancelled_caught:
                logger.error("worker %d was killed but has not ended; it may be stuck in the driver", pid)
        finally:
            self._transport.close()

    async def _receive(self, deadline: float | None = None) -> FromWorker:
        """The next message that is neither for the log nor an error."""
        while True:
            try:
                message = await self._channel.receive(deadline=deadline)
            except ProtocolError as error:
                raise DeviceError(f"the worker broke the protocol: {error}") from error
            if isinstance(message, Failed):
                raise _error_class(message.error)(message.message)
            if not isinstance(message, Note):
                return message
            logger.log(message.level, "%s", message.text)

    async def _receive_within(self, seconds: float) -> FromWorker | None:
        try:
            # The grace is counted afresh, so the worker is not blamed for time that we spent suspended.
            for limit in (seconds, _GRACE_SECONDS):
                with suppress(TimeoutError):
                    return await self._receive(asyncio.get_running_loop().time() + limit)
        except _HUNG_UP:
            await self._report_death()
        return None

    async def _report_death(self) -> NoReturn:
        with anyio.move_on_after(_EXIT_SECONDS):
            await self._output.ended.wait()
        message = f"the worker {_describe_exit(self._transport.get_returncode())}"
        if self._output.last_lines:
            message += f"; its last output: {' | '.join(self._output.last_lines)[-_QUOTED_CHARACTERS:]}"
        raise WorkerDiedError(message) from None

    def _stalled(self, window: Window) -> WindowTimeoutError:
        kind = "prompt chunk" if window.prompt else "decode window"
        return WindowTimeoutError(
            f"no progress for {self.load.window_timeout:g} s in the {kind} at position "
            f"{window.spans[0].start}; if the device is only slow, raise the window timeout"
        )


def _import_path() -> str:
    """Our own import path, so that a worker runs the same code whatever the working directory holds."""
    entries = [entry for entry in sys.path if isinstance(entry, str) and Path(entry).is_absolute()]
    root = str(Path(_errors.__file__).parents[1])
    return os.pathsep.join(entries if root in entries else [root, *entries])


def _error_class(name: str) -> type[StrataError]:
    found = getattr(_errors, name, None)
    return found if isinstance(found, type) and issubclass(found, StrataError) else DeviceError


def _unexpected(message: FromWorker) -> DeviceError:
    return DeviceError(f"the worker broke the protocol with an unexpected {type(message).__name__}")


def _describe_exit(status: int | None) -> str:
    if status is None:
        return "closed its connection"
    if status >= 0:
        return f"exited with status {status}"
    hint = ", perhaps for lack of memory" if -status == signal.SIGKILL else ""
    return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"
