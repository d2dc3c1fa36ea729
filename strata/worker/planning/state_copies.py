"""Writes the programs that copy or advance a sequence's state between its windows. No I/O."""

import hashlib
from collections.abc import Sequence

import msgspec

from strata.ops.builder import ProgramBuilder, given
from strata.ops.catalogue import Target
from strata.ops.parking import Record, clear
from strata.ops.program import Command, Kind, Mailbox, Storage
from strata.worker.planning.cache_manager import DeviceCacheManager

SETTLE = "accepted drafts"  # the name of the program that takes delta nets through the drafts that stood
DUPLICATE = "copied state"  # and of the one that copies a recurrent state to another sequence
# Saved pages and states outlive the process on disk. Raise this with any change to what their bytes mean
# that leaves their names and sizes as they are.
_LAYOUT = 1
BATCH_BYTES = 32 << 20  # of pages that one program saves or restores


class StateCopyPrograms:
    """The programs that save, restore and copy pages and recurrent states, and the one that settles drafts.

    `history` has each cell's token, and only the last stage keeps it. `verifies` says whether windows may
    hold drafts, and `parks` whether sequences are saved at all.
    """

    def __init__(
        self,
        caches: DeviceCacheManager,
        target: Target,
        history: Storage | None,
        *,
        verifies: bool,
        parks: bool,
    ) -> None:
        sequences, pages = caches.config.sequences, caches.config.pages
        self._target = target
        self.programs: dict[str, list[Command]] = {}

        self.accepted = Mailbox("accepted drafts", runs=8 * sequences)
        if verifies and caches.delta_rules:
            builder = ProgramBuilder(target, sequences, self.accepted.device("runs"))
            for rule in caches.delta_rules.values():
                rule.settle(builder, self.accepted.device("runs"))
            self.programs[SETTLE] = [self.accepted.copy(), *builder.commands]

        self.page = Record([*caches.paged, history] if history else caches.paged, pages)
        self.state = Record(caches.recurrent, sequences)
        ropes = [(spec.rope.inverse_frequencies.contents, spec.rope.gain) for spec in caches.kv]
        meaning = (_LAYOUT, target.shape, caches.config.kv, self.page.parts, self.state.parts, ropes)
        self.layout = hashlib.sha256(msgspec.msgpack.encode(meaning)).hexdigest()

        self.copied = Mailbox("copied state", sequences=8)  # from, and to
        if self.state.nbytes and sequences > 1 and (parks or verifies):
            builder, places = ProgramBuilder(target, 1, given([1], "<u4")), self.copied.device("sequences")
            journals = [rule.journal for rule in caches.delta_rules.values()] if verifies else []
            Record([*caches.recurrent, *journals], sequences).duplicate(builder, places.skip(4), places)
            self.programs[DUPLICATE] = [self.copied.copy(), *builder.commands]

        batch_bytes = max(BATCH_BYTES, self.state.nbytes)
        self.batch = max(1, min(pages, batch_bytes // max(self.page.nbytes, 1)))  # pages
        self.carried = Mailbox("carried records", count=4, places=4 * self.batch)
        nbytes = max(self.batch * self.page.nbytes, self.state.nbytes)
        self.records = Storage("records on their way", nbytes, Kind.HOST)
        if parks and self.page.nbytes:
            self._add_copy(self.page, self.batch, back=False)
            # The device may hold copies of what the restored pages replace on the host.
            self._add_copy(self.page, self.batch, back=True, clearing=caches.directories)
        if parks and self.state.nbytes:
            self._add_copy(self.state, 1, back=False)
            self._add_copy(self.state, 1, back=True)

    def name(self, record: Record, back: bool) -> str:
        """Returns the name of the program that saves such records, or puts them `back`."""
        return f"{'restored' if back else 'saved'} {'pages' if record is self.page else 'state'}"

    def _add_copy(self, record: Record, most: int, *, back: bool, clearing: Sequence[Storage] = ()) -> None:
        builder = ProgramBuilder(self._target, most, self.carried.device("count"))
        record.carry(builder, self.records.at(), self.carried.device("places"), back=back)
        for storage in clearing:
            clear(builder, storage)
        self.programs[self.name(record, back)] = [self.carried.copy(), *builder.commands]
