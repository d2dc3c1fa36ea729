"""A closed list, analysed once: the memory touched between each of its barriers and waits."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from strata.bridge.backend import Allocation, Barrier, Command, Copy, Fill, Launch, Span, Wait, ZeError


@dataclasses.dataclass(frozen=True)
class Access:
    span: Span
    write: bool
    command: Command
    label: str

    def __str__(self) -> str:
        return f"{self.label} {'writes' if self.write else 'reads'}"


class Phase:
    """Commands that nothing orders among themselves, and the barrier or wait that follows them."""

    def __init__(self) -> None:
        self.accesses: defaultdict[Allocation, list[Access]] = defaultdict(list)
        self.written: set[Allocation] = set()
        self.host_writes: list[Span] = []
        self.host_sources: list[Span] = []  # of copies
        self.resources: set[object] = set()  # all that must stay as it is until the phase has finished
        self.end: Barrier | Wait | None = None

    def add(self, access: Access) -> None:
        allocation = access.span.allocation
        self.accesses[allocation].append(access)
        self.resources.add(allocation)
        if access.write:
            self.written.add(allocation)
            if allocation.host:
                self.host_writes.append(access.span)
        elif allocation.host and isinstance(access.command, Copy):
            self.host_sources.append(access.span)

    def check_alone(self) -> None:
        for allocation in self.written:
            _check(self.accesses[allocation], "put a barrier between them")

    def check_beside(self, other: "Phase") -> None:
        """Raise if it cannot run at the same time as `other`."""
        for allocation in (self.written & other.accesses.keys()) | (other.written & self.accesses.keys()):
            remedy = "separate them with a barrier, an event or a fence that the host has seen"
            _check(other.accesses[allocation] + self.accesses[allocation], remedy)


def split(commands: Sequence[Command]) -> list[Phase]:
    """A list's phases, of which there is always a last. Raises on a hazard within one."""
    phases = [Phase()]
    for index, command in enumerate(commands):
        phase = phases[-1]
        if isinstance(command, Launch | Barrier) and command.timer:
            phase.resources.add(command.timer)
        match command:
            case Barrier(signal):
                phase.end = command
                if signal is not None:
                    phase.resources.add(signal)
                phases.append(Phase())
            case Wait(event):
                phase.end = command
                phases.append(Phase())
                phases[-1].resources.add(event)
            case _:
                for access in _accesses(command, index):
                    phase.add(access)
                if isinstance(command, Launch):
                    phase.resources.add(command.program)
    for phase in phases:
        phase.check_alone()
    return phases


def overlap(first: Span, second: Span) -> bool:
    return first.address < second.address + second.nbytes and second.address < first.address + first.nbytes


def _accesses(command: Launch | Copy | Fill, index: int) -> Iterator[Access]:
    if isinstance(command, Launch):
        name = command.kernel.name
        for position, argument in enumerate(command.arguments):
            if isinstance(argument, Span):
                label = f"kernel {name} (command {index}, argument {position})"
                yield Access(argument, command.program.writes[name][position], command, label)
    else:
        label = f"a {type(command).__name__.lower()} (command {index})"
        yield Access(command.dst, True, command, label)
        if isinstance(command, Copy):
            yield Access(command.src, False, command, label)


def _check(accesses: Iterable[Access], remedy: str) -> None:
    """A sweep in address order, since one list may hold thousands of copies into one allocation."""
    reaching: list[Access] = []
    for access in sorted(accesses, key=lambda access: access.span.address):
        reaching = [other for other in reaching if overlap(other.span, access.span)]
        for other in reaching:
            if (other.write or access.write) and other.command is not access.command:
                base = access.span.allocation.address
                place = f"{base:#x} at offset {access.span.address - base}"
                raise ZeError(f"hazard on {place}: {other} and {access}, in no order; {remedy}")
        reaching.append(access)
