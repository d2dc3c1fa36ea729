"""Decides which allocation each storage lies in. No I/O, so memory is known before any is taken."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from strata.ops.program import Command, Kind, Storage, storages, transfers
from strata.ops.records import round_up

_ALIGNMENT = 256


@dataclass(eq=False)
class Allocation:
    """One allocation that the driver will be asked for."""

    name: str
    kind: Kind
    nbytes: int = 0


class MemoryLayout:
    """The allocation and offset of every storage that some programs use.

    Constants lie end to end in arenas. What is written has an allocation to itself while it lives, so that
    the barriers between commands can be derived from their allocations alone.
    """

    def __init__(
        self,
        programs: Iterable[Sequence[Command]],
        others: Iterable[Storage],
        arena_bytes: int,
        apart: Iterable[Sequence[Command]] = (),
        *,
        in_turns: Sequence[Sequence[Storage]] = (),
    ) -> None:
        """`programs` run one at a time and so share their scratch. It packs best with the largest first.

        The programs `apart` share theirs among themselves only, and `self.apart` names all of it. The groups
        `in_turns` have one allocation, which the host fills for each.
        """
        self.allocations: list[Allocation] = []
        self.locations: dict[Storage, tuple[Allocation, int]] = {}  # with the offset
        self._arena: Allocation | None = None
        self._arena_bytes = arena_bytes
        self._scratch: list[Allocation] = []
        if in_turns:
            self._place_in_turns(in_turns)
        for program in apart:
            self._place_program(program)
        self.apart = [Storage("lent", allocation.nbytes, Kind.SCRATCH) for allocation in self._scratch]
        for storage, allocation in zip(self.apart, self._scratch, strict=True):
            self._put(storage, allocation, 0)
        self._scratch = []
        for program in programs:
            self._place_program(program)
        for storage in others:
            self._place_lasting(storage)

    def nbytes(self, *kinds: Kind) -> int:
        """Returns the total size of the allocations of these kinds."""
        return sum(allocation.nbytes for allocation in self.allocations if allocation.kind in kinds)

    def lodge(self, guest: "MemoryLayout") -> None:
        """Takes in the storages of a program that runs alone, and keeps no state between its runs.

        Its constants and host memory keep their allocations. All else lies in our scratch, as far as it fits.
        """
        free = {each: each.nbytes for each in self.allocations if each.kind is Kind.SCRATCH}
        places: dict[Allocation, tuple[Allocation, int]] = {}
        for allocation in sorted(guest.allocations, key=lambda each: -each.nbytes):
            hosts = [host for host, nbytes in free.items() if nbytes >= allocation.nbytes]
            if hosts and allocation.kind in (Kind.SCRATCH, Kind.STATE):
                host = min(hosts, key=free.__getitem__)
                free[host] -= allocation.nbytes
                places[allocation] = host, free[host]
            else:
                self.allocations.append(allocation)
                places[allocation] = allocation, 0
        for storage, (allocation, offset) in guest.locations.items():
            host, start = places[allocation]
            self.locations[storage] = host, start + offset

    def _place_in_turns(self, groups: Sequence[Sequence[Storage]]) -> None:
        shared = self._new("weights in turns", Kind.SCRATCH)
        for group in groups:
            offset = 0
            for storage in group:
                self._put(storage, shared, offset)
                offset = round_up(offset + storage.nbytes, _ALIGNMENT)

    def _place_program(self, program: Sequence[Command]) -> None:
        """Places a program's storages, and reuses each scratch allocation once its storage is dead."""
        # An expert pass may run several times, so it counts as one instant.
        instants = [storages([command]) for command in program]
        last_use = {storage: time for time, used in enumerate(instants) for storage in used}
        free = list(self._scratch)
        # Launches with no dependency may overlap, so what one has finished with waits for the next that has.
        finished: list[Allocation] = []
        written: set[Storage] = set()
        for time, used in enumerate(instants):
            if written.intersection(used):
                free, finished, written = free + finished, [], set()
            written |= {r.storage for part in transfers([program[time]]) for r in part.writes if r}
            for storage in sorted(used, key=lambda storage: -storage.nbytes):
                if storage.kind is not Kind.SCRATCH:
                    self._place_lasting(storage)
                elif storage not in self.locations:
                    self._put(storage, self._take(free, storage.nbytes), 0)
            finished += [self.locations[s][0] for s in used if s.kind is Kind.SCRATCH and last_use[s] == time]

    def _take(self, free: list[Allocation], nbytes: int) -> Allocation:
        """Takes the free allocation that has to grow least, and of those the smallest."""
        if not free:
            self._scratch.append(self._new("scratch", Kind.SCRATCH))
            return self._scratch[-1]
        best = min(free, key=lambda allocation: (max(nbytes - allocation.nbytes, 0), allocation.nbytes))
        free.remove(best)
        return best

    def _place_lasting(self, storage: Storage) -> None:
        if storage in self.locations:
            return
        if storage.kind is not Kind.CONSTANT:
            self._put(storage, self._new(storage.name, storage.kind), 0)
            return
        if self._arena is None or self._arena.nbytes + storage.nbytes > self._arena_bytes:
            self._arena = self._new(f"weights from {storage.name}", Kind.CONSTANT)
        self._put(storage, self._arena, self._arena.nbytes)

    def _new(self, name: str, kind: Kind) -> Allocation:
        self.allocations.append(Allocation(name, kind))
        return self.allocations[-1]

    def _put(self, storage: Storage, allocation: Allocation, offset: int) -> None:
        self.locations[storage] = allocation, offset
        allocation.nbytes = max(allocation.nbytes, round_up(offset + storage.nbytes, _ALIGNMENT))
