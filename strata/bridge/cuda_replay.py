"""Closed lists as CUDA graphs, and the streams that run them.

Events and fences are words of host memory that the card writes. So they can be reset, they show
progress within a graph, and polling them never enters the driver, where another thread may hold a lock.
"""

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any

from strata.bridge.backend import Barrier, Command, Copy, Fill, Launch, Span, Wait
from strata.bridge.cuda_api import Cuda

Word = ctypes.c_uint64

_AFTER_EARLIER_WRITES = 0  # CU_STREAM_WRITE_VALUE_DEFAULT
_AT_LEAST = 0  # CU_STREAM_WAIT_VALUE_GEQ


class CudaEvent:
    def __init__(self, word: Word, release: Callable[[Word], None]) -> None:
        self.address = ctypes.addressof(word)
        self._word = word
        self._release = release

    def signalled(self) -> bool:
        return bool(self._word.value)

    def reset(self) -> None:
        self._word.value = 0

    def close(self) -> None:
        self._release(self._word)


class CudaRecording:
    def __init__(self, cuda: Cuda, executable: Any) -> None:
        self._cuda = cuda
        self.executable = executable

    def close(self) -> None:
        self._cuda.call("cuGraphExecDestroy", self.executable)


class Recorder:
    """Captures commands into a graph that is one chain, so a barrier without an event needs no node."""

    def __init__(self, cuda: Cuda) -> None:
        self._cuda = cuda
        self._stream = cuda.new_stream()
        self._lock = threading.Lock()

    def record(self, commands: Sequence[Command]) -> CudaRecording:
        cuda = self._cuda
        # The other modes forbid allocating and loading code during a capture.
        mode = cuda.lib.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with self._lock:
            cuda.call("cuStreamBeginCapture", self._stream, mode)
            try:
                for command in commands:
                    self._append(command)
            except BaseException:
                cuda.attempt("cuStreamEndCapture", self._stream)
                raise
            graph = cuda.call("cuStreamEndCapture", self._stream)
        try:
            return CudaRecording(cuda, cuda.call("cuGraphInstantiate", graph, 0))
        finally:
            cuda.attempt("cuGraphDestroy", graph)

    def _append(self, command: Command) -> None:
        call, stream = self._cuda.call, self._stream
        match command:
            case Launch(program, kernel, groups, size, arguments):
                values = [ctypes.create_string_buffer(_bytes_of(argument)) for argument in arguments]
                pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
                function = program.function(kernel.name)
                call("cuLaunchKernel", function, *groups, *size, 0, stream, ctypes.addressof(pointers), 0)
            case Copy(dst, src):
                call("cuMemcpyAsync", dst.address, src.address, src.nbytes, stream)
            case Fill(dst, pattern):
                call("cuMemsetD8Async", dst.address, pattern[0], dst.nbytes, stream)
            case Barrier(event) if event:
                call("cuStreamWriteValue64", stream, event.address, 1, _AFTER_EARLIER_WRITES)
            case Wait(event):
                call("cuStreamWaitValue64", stream, event.address, 1, _AT_LEAST)


def _bytes_of(argument: Span | bytes | None) -> bytes:
    if isinstance(argument, bytes):
        return argument
    return (argument.address if argument else 0).to_bytes(8, "little")


class CudaJob:
    def __init__(self, finished: Word, number: int) -> None:
        self._finished = finished
        self._number = number

    def done(self) -> bool:
        return self._finished.value >= self._number

    def close(self) -> None:
        """A job holds nothing of the driver's."""


class CudaQueue:
    def __init__(self, cuda: Cuda, finished: Word, on_close: Callable[["CudaQueue"], None]) -> None:
        self._cuda = cuda
        self.stream = cuda.new_stream()
        self.finished = finished  # the number of the last job to end
        self._submitted = 0
        self._on_close = on_close
        self._lock = threading.Lock()

    def run(self, recordings: Sequence[CudaRecording]) -> CudaJob:
        call, address = self._cuda.call, ctypes.addressof(self.finished)
        with self._lock:
            for recording in recordings:
                call("cuGraphLaunch", recording.executable, self.stream)
            self._submitted += 1
            call("cuStreamWriteValue64", self.stream, address, self._submitted, _AFTER_EARLIER_WRITES)
            return CudaJob(self.finished, self._submitted)

    def close(self) -> None:
        self._on_close(self)
        self._cuda.call("cuStreamDestroy", self.stream)
