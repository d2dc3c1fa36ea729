"""Submits command lists to a queue, and waits for them without ever blocking."""

import ctypes
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

from strata._deadlines import Countdown
from strata._errors import DeviceError, DeviceLostError, WindowTimeoutError
from strata.ze import bindings as ze
from strata.ze.adapter import Adapter
from strata.ze.api import new
from strata.ze.commands import CommandList
from strata.ze.events import Event
from strata.ze.extensions import SUBMIT, ShortcutAddresses
from strata.ze.polling import LONGEST_NAP, next_delay, poll, take_turn, turn_is_due
from strata.ze.trace import Trace

_MAX_IN_FLIGHT = 64
_BRIEF_SECONDS = 2e-3
_STATUS_INTERVAL = 0.1  # seconds; zeDeviceGetStatus makes system calls


class Queue:
    """Runs command lists on one engine of a device. Use it from the event loop's thread."""

    def __init__(
        self, adapter: Adapter, context: int, trace: Trace, name: str, engine: tuple[int, int]
    ) -> None:
        self.name = name
        self.in_order = False  # whether its lists are in-order ones, unless `new_list` is told otherwise
        self._trace = trace
        self._latest: Submission | None = None
        # On the CPU each look at a fence takes a core from the kernels, so that driver nudges us instead.
        self.nudges = adapter.info.kind == "cpu"
        self._adapter = adapter
        self._api = api = adapter.api
        self._context = context
        ordinal, index = engine  # its queue group, and its place in that
        self._ordinal = ordinal
        mode = ze.ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS
        desc = new(ze.ze_command_queue_desc_t, ordinal=ordinal, index=index, mode=mode)
        self._handle = api.create(api.zeCommandQueueCreate, context, adapter.handle, desc)
        self._lists: set[CommandList] = set()
        self._free_fences: list[int] = []
        self._in_flight: dict[Submission, int] = {}  # each one's fence
        self._shortcuts: list[Shortcut] = []

    def new_list(self, name: str, in_order: bool | None = None) -> CommandList:
        """Returns an empty list for this queue. Errors and incident reports call it by its `name`.

        In an `in_order` list each command waits for the one before, and Intel's driver drops the barriers.
        """
        api = self._api
        desc = new(ze.ze_command_list_desc_t, commandQueueGroupOrdinal=self._ordinal)
        if self.in_order if in_order is None else in_order:
            desc.flags = ze.ZE_COMMAND_LIST_FLAG_IN_ORDER
        handle = api.create(api.zeCommandListCreate, self._context, self._adapter.handle, desc)
        commands = CommandList(api, handle, name, self._lists.remove)
        self._lists.add(commands)
        return commands

    def submit(self, lists: Sequence[CommandList]) -> "Submission":
        """Start closed lists. Only a barrier or an event orders one list after another."""
        self._api.raise_if_lost()
        fence = self._take_fence()
        submission = Submission(self, tuple(lists))
        handles = (ctypes.c_void_p * len(lists))(*[commands.handle for commands in lists])
        self._latest = submission
        self._trace.running(self.name, ", ".join([commands.name for commands in lists]))
        try:
            self._api.zeCommandQueueExecuteCommandLists(self._handle, len(lists), handles, fence)
        except DeviceError as error:
            self._free_fences.append(fence)
            raise type(error)(f"{submission}: {error}") from None
        self._in_flight[submission] = fence
        return submission

    def shortcut(self, commands: CommandList) -> "Shortcut":
        """Returns a quicker way to submit a closed list again and again. Only the CPU device has any."""
        addresses = ShortcutAddresses()
        self._api.zexCommandQueueGetShortcut(self._handle, commands.handle, addresses)
        self._shortcuts.append(Shortcut(self, commands, addresses))
        return self._shortcuts[-1]

    def stay_awake(self, seconds: float) -> None:
        """Keeps the CPU device's idle threads spinning for so long from now, so that lists start at once.

        Each call replaces the last, and zero lets them sleep. A host that also spins needs a core of its own.
        """
        self._api.zexCommandQueueStayAwake(self._handle, round(seconds * 1e9))

    def idle(self) -> bool:
        """Returns whether everything submitted has finished."""
        for submission in list(self._in_flight):
            self.finished(submission)
        return not self._in_flight and all(shortcut.done() for shortcut in self._shortcuts)

    def destroy(self) -> None:
        for shortcut in self._shortcuts:
            shortcut.close()
        for commands in list(self._lists):
            commands.destroy()
        for fence in self._free_fences:
            self._api.zeFenceDestroy(fence)
        self._api.zeCommandQueueDestroy(self._handle)

    def _take_fence(self) -> int:
        if len(self._in_flight) == _MAX_IN_FLIGHT:
            self.idle()  # takes back the fences of submissions that nobody waited for
        if self._free_fences:
            return self._free_fences.pop()
        if len(self._in_flight) == _MAX_IN_FLIGHT:
            raise DeviceError(f"the {self.name} queue has {_MAX_IN_FLIGHT} submissions running: wait for one")
        return self._api.create(self._api.zeFenceCreate, self._handle, new(ze.ze_fence_desc_t))

    def finished(self, submission: "Submission") -> bool:
        """Looks at a submission's fence, and takes the fence back once it is signalled."""
        fence = self._in_flight.get(submission)
        if fence is None:
            return True
        self._api.raise_if_lost()
        if not self._api.zeFenceQueryStatus(fence):
            return False
        self._api.zeFenceReset(fence)
        self._free_fences.append(self._in_flight.pop(submission))
        if submission is self._latest:
            self._trace.running(self.name, "")
        return True

    def check_status(self) -> None:
        """Raises DeviceLostError for a lost device.

        Fences stay silent on a dead device; only this call tells.
        """
        self._api.zeDeviceGetStatus(self._adapter.handle)


class Submission:
    """Lists in flight. Whatever they use must be kept until `wait` returns; cancelling stops nothing."""

    def __init__(self, queue: Queue, lists: Sequence[CommandList]) -> None:
        self._queue = queue
        self.lists = lists
        self._submitted = time.monotonic()

    def done(self) -> bool:
        """Looks once at the fence. The caller keeps the deadline."""
        return self._queue.finished(self)

    async def wait_briefly(
        self,
        timeout: float,
        *,
        spin: bool,
        until: Event | None = None,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> None:
        """Waits as `wait` does, for work that should take well under a millisecond.

        With `spin` it first looks as often as it can, and calls `meanwhile` between looks.
        """
        if spin:
            if turn_is_due():
                await take_turn()
            is_over, give_up = until.signalled if until else self.done, time.monotonic() + _BRIEF_SECONDS
            while time.monotonic() < give_up:
                if is_over():
                    return
                meanwhile()
        await self.wait(timeout, until=until)

    async def wait(
        self,
        timeout: float,
        *,
        until: Event | None = None,
        progress: Sequence[Event] = (),
        on_progress: Callable[[int], None] | None = None,
        expected: float | None = None,
        longest_nap: float = LONGEST_NAP,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> None:
        """Polls until the lists have finished or signalled `until`, or `timeout` passes without progress.

        Each event of `progress`, as it is signalled in order, restarts the deadline and has its index
        passed to `on_progress`. `expected` is the likely duration in seconds since the submit.
        `longest_nap` bounds how late the end may be noticed. `meanwhile` is called between looks.
        """
        if not 0 < timeout < math.inf:
            raise ValueError(f"a wait needs a positive, finite timeout, not {timeout}")
        queue = self._queue
        countdown = Countdown(timeout)
        status_due = time.monotonic() + _STATUS_INTERVAL
        reached = 0

        def note_progress() -> None:
            nonlocal reached
            while reached < len(progress) and progress[reached].signalled():
                if on_progress:
                    on_progress(reached)
                reached += 1
                countdown.restart()

        def step() -> float | None:
            nonlocal status_due
            now, left = time.monotonic(), countdown.left()
            finished = until.signalled() if until else self.done()
            if on_progress:
                note_progress()
            if finished:
                return None
            meanwhile()
            if now >= status_due or not left:
                status_due = now + _STATUS_INTERVAL
                queue.check_status()
                note_progress()
                if not (left := countdown.left()):
                    where = _position(reached, len(progress))
                    raise self.timeout_error(timeout, where)
            delay = LONGEST_NAP if queue.nudges else next_delay(now - self._submitted, expected)
            return min(delay, longest_nap, left, countdown.longest_gap)

        try:
            await poll(step)
        except DeviceLostError as error:
            raise DeviceLostError(f"{self} was lost{_position(reached, len(progress))}: {error}") from None

    def timeout_error(self, seconds: float, where: str = "") -> WindowTimeoutError:
        """Returns the error for lists that have made no progress for so long, which names their queue."""
        return WindowTimeoutError(f"{self} made no progress for {seconds:g} s{where}", queue=self._queue.name)

    def __str__(self) -> str:
        names = ", ".join(repr(commands.name) for commands in self.lists)
        return f"list {names} on the {self._queue.name} queue"


class Shortcut(Submission):
    """One list that the CPU device's threads are handed directly, with no fence and no call of the driver.

    It takes its turn with the queue's other lists. `done` and the waits are about its latest start.
    """

    def __init__(self, queue: Queue, commands: CommandList, addresses: ShortcutAddresses) -> None:
        super().__init__(queue, (commands,))
        self._submit: Callable[[], int] = partial(
            SUBMIT(addresses.submit), addresses.pool, addresses.steps, True
        )
        self._completed = ctypes.c_uint64.from_address(addresses.completed)
        self._number = 0

    def start(self) -> Self:
        if not (number := self._submit()):
            raise DeviceError(f"{self} cannot start: the queue is closed, or full of lists that do not end")
        self._number, self._submitted = number, time.monotonic()
        return self

    def done(self) -> bool:
        return self._completed.value >= self._number

    def close(self) -> None:
        """Lets go of the driver's memory, before its idle queue is destroyed."""
        self._submit, self._completed = lambda: 0, ctypes.c_uint64(self._number)


def _position(reached: int, count: int) -> str:
    """Says, for a message, how far a submission got through its progress events."""
    if not count:
        return ""
    if not reached:
        return f" before the first of its {count} events"
    return f" after event {reached - 1} (of 0 to {count - 1})"
