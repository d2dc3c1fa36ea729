"""KV offload: copies pages and recurrent states between the device and the prefix cache's memory."""

import asyncio
import math
import os
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from strata._deadlines import Countdown, move_on_after
from strata._errors import DeviceError, WindowTimeoutError
from strata.ops.parking import Record
from strata.ops.program import Region
from strata.worker.execution.replay import Hooks, Replayer
from strata.worker.execution.settling import Settler
from strata.worker.messages import StateCopy, Transfer, unit_bytes
from strata.worker.planning.programs import Shape
from strata.worker.planning.state_copies import StateCopyPrograms

_Pieces = list[tuple[memoryview, int]]  # of the buffer, each with its offset in the prefix cache's memory
_Call = Callable[[int, list[memoryview], int], int]  # preadv or pwritev

_THREADS = 4  # one alone fills memory at a tenth of its rate
_LEAST_SHARED_BYTES = 4 << 20


class _Batch(NamedTuple):
    """As many pages, or one state, as go through the buffer at once."""

    record: Record
    places: Sequence[int]  # the device's pages, or the sequence whose state it is
    offsets: Sequence[int]  # of each piece, in the prefix cache's memory
    piece_bytes: int


class KvOffload:
    """Carries out transfers, by a kernel to or from a host buffer, and from there by system calls.

    The prefix cache's memory is never mapped, so a failing card cannot write to it, nor need it be pinned.
    Filling it is far slower than the card's copy to the buffer, so threads do that while later windows run.
    A sequence's pages only grow, and can wait for the buffer. So can a state that has a sequence to lie in,
    until that sequence goes on. Any other must leave at once.
    """

    def __init__(
        self,
        descriptor: int,
        state_copies: StateCopyPrograms,
        view: Callable[[Region], memoryview],
        replayer: Replayer,
        settler: Settler,
        timeout: float,
    ) -> None:
        self._descriptor = descriptor
        self._state_copies = state_copies
        self._view = view
        self._replayer = replayer
        self._settler = settler
        self._timeout = timeout
        self._unsent: deque[_Batch | int] = deque()  # still on the device; each save's id follows its batches
        self._threads = ThreadPoolExecutor(_THREADS, "strata conversations")
        self._writing: asyncio.Future[Any] | None = None  # the threads' work, which has the buffer
        self._countdown = Countdown(timeout)  # of that work
        self._ended: list[int] = []

    @property
    def saving(self) -> bool:
        """Whether a save is under way, and needs calls of `advance` to end."""
        return bool(self._unsent)

    def take_ended(self) -> list[int]:
        """Returns the ids of the transfers that have ended since the last call."""
        ended, self._ended = self._ended, []
        return ended

    async def start(self, transfer: Transfer, hooks: Hooks) -> None:
        """Does the whole of a restore, or as much of a save as cannot wait."""
        state, pages = self._batches(transfer)
        if transfer.restore:
            self._settler.forget(transfer.sequence)
            for batch in [*(state if transfer.state_in is None else ()), *pages]:
                await self._free_buffer(math.inf)
                self._copy(os.preadv, batch)
                await self._free_buffer(math.inf)
                await self._move(batch, hooks, back=True)
            self._ended.append(transfer.id)
            return
        shapes = self._settler.up_to({transfer.sequence: transfer.position})
        if transfer.state_in not in (None, transfer.sequence):
            shapes += self._settler.copying(StateCopy(transfer.sequence, transfer.state_in))
        if shapes:
            await self._replayer.run(shapes, 1, None, hooks)
        if state and transfer.state_in is None:
            await self._free_buffer(math.inf)
            await self._send(state.pop(), hooks)
        self._unsent += [*state, *pages, transfer.id]

    async def vacate(self, sequences: Collection[int], hooks: Hooks) -> None:
        """Sends off the states that wait in these sequences, which are about to go on."""
        for batch in [each for each in self._unsent if isinstance(each, _Batch)]:
            if batch.record is self._state_copies.state and batch.places[0] in sequences:
                await self._free_buffer(math.inf)
                self._unsent.remove(batch)
                await self._send(batch, hooks)

    async def advance(self, hooks: Hooks, patience: float = 0.0) -> None:
        """Ends saves and sends the next batch, if the buffer comes free in `patience` seconds."""
        if not self._unsent or not await self._free_buffer(patience):
            return
        while self._unsent:
            if isinstance(following := self._unsent.popleft(), _Batch):
                await self._send(following, hooks)
                return
            self._ended.append(following)

    async def finish(self, hooks: Hooks) -> None:
        """Waits for the end of the saves that are under way."""
        while self.saving:
            await self.advance(hooks, math.inf)

    async def _send(self, batch: _Batch, hooks: Hooks) -> None:
        await self._move(batch, hooks, back=False)
        self._copy(os.pwritev, batch)

    async def _free_buffer(self, patience: float) -> bool:
        """Says whether the buffer came free in `patience` seconds. The threads' deadline ends any wait."""
        if writing := self._writing:
            if patience:
                with move_on_after(self._countdown):
                    await asyncio.wait([writing], timeout=None if patience == math.inf else patience)
            if writing.done():
                writing.result()  # raises what the thread raised
                self._writing = None
            elif not self._countdown.left():
                raise WindowTimeoutError(
                    f"saving a conversation took more than {self._timeout:g} s; if the machine is swapping, "
                    "make the conversation cache smaller"
                )
        return self._writing is None

    def _batches(self, transfer: Transfer) -> tuple[list[_Batch], list[_Batch]]:
        """Returns the batch of a transfer's state, if this stage has one, and those of its pages."""
        page, state, most = self._state_copies.page, self._state_copies.state, self._state_copies.batch
        unit = unit_bytes(page.nbytes, state.nbytes, len(transfer.state_units))
        parts = [at * unit for at in transfer.state_units]
        offsets = [at * unit for at in transfer.page_units]
        pages = [
            _Batch(page, transfer.pages[first : first + most], offsets[first : first + most], page.nbytes)
            for first in range(0, len(offsets) if page.nbytes else 0, most)
        ]
        sequence = transfer.sequence if transfer.state_in is None else transfer.state_in
        return [_Batch(state, [sequence], parts, unit)] if state.nbytes else [], pages

    async def _move(self, batch: _Batch, hooks: Hooks, *, back: bool) -> None:
        """Copies a batch from the device to the buffer, or `back`."""
        state_copies, count = self._state_copies, len(batch.places)
        self._view(state_copies.carried.host("count")).cast("I")[0] = count
        np.frombuffer(self._view(state_copies.carried.host("places")), "<u4")[:count] = batch.places
        await self._replayer.run([Shape(state_copies.name(batch.record, back), 1)], count, None, hooks)
        hooks.progress()

    def _copy(self, call: _Call, batch: _Batch) -> None:
        """Gives the buffer to the threads, which read or write its pieces with `call`."""
        data = self._view(self._state_copies.records.at(0, len(batch.places) * batch.record.nbytes))
        size, shares = batch.piece_bytes, _THREADS if data.nbytes >= _LEAST_SHARED_BYTES else 1
        pieces = [(data[at * size : (at + 1) * size], offset) for at, offset in enumerate(batch.offsets)]
        loop, self._countdown = asyncio.get_running_loop(), Countdown(self._timeout)
        self._writing = asyncio.gather(
            *(
                loop.run_in_executor(self._threads, _copy, call, self._descriptor, pieces[share::shares])
                for share in range(shares)
            )
        )


def _copy(call: _Call, descriptor: int, pieces: _Pieces) -> None:
    try:
        whole = all(call(descriptor, [piece], offset) == len(piece) for piece, offset in pieces)
    except OSError:
        whole = False
    if not whole:
        raise DeviceError("the system has no memory for the conversation cache; make the cache smaller")
