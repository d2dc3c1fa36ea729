"""Owns the device's KV pages, each request's entry in the prefix cache, and the transfers between the two."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from strata.engine.scheduling.prefix_cache import (
    LEAST_TOKENS,
    CacheEntry,
    PrefixCache,
    Reservation,
    SavedPage,
    pages_for,
)
from strata.engine.scheduling.request_state import RequestPhase, RequestState
from strata.engine.scheduling.sequences import SequencePool
from strata.worker.messages import PAGE_TOKENS, Transfer

_SYSTEM_TOKENS = 256  # a first turn this long is worth a checkpoint, for other conversations to start from


class SaveIntervals(NamedTuple):
    """The tokens between two saves of a request. After a fault, output is far slower to compute again."""

    prompt: int = 16_384
    decode: int = 2048


class PagePool:
    """Counts the users of each page of the device's KV cache.

    A page that has been saved may be shared if it is full, and keeps its contents until its room is needed.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._users = [0] * count
        self._free = list(reversed(range(count)))
        self._saved: dict[int, SavedPage] = {}  # the pages whose contents are in the prefix cache too
        self._idle: dict[int, None] = {}  # those of them without a user, in the order of their eviction

    @property
    def available(self) -> int:
        """The number of pages that `take` could give."""
        return len(self._free) + len(self._idle)

    def is_used(self, page: int | None) -> bool:
        return page is not None and self._users[page] > 0

    def take(self) -> int:
        """Returns a page to write to, evicting an idle one if none is free."""
        if not self._free:
            self.forget(self._saved[next(iter(self._idle))])
        page = self._free.pop()
        self._users[page] = 1
        return page

    def share(self, page: int) -> int:
        """Adds a user to a saved page, and returns the page."""
        self._users[page] += 1
        self._idle.pop(page, None)
        return page

    def give_back(self, pages: Sequence[int]) -> None:
        """Takes one user from each page of a sequence."""
        for page in reversed(pages):  # a text's start is the likeliest part to be wanted again
            self._users[page] -= 1
            if not self._users[page]:
                if page in self._saved:
                    self._idle[page] = None
                else:
                    self._free.append(page)

    def remember(self, page: int, saved: SavedPage) -> None:
        """Notes that a page in use has the contents of `saved`, and that nothing will write to it again."""
        self._saved[page] = saved
        saved.page = page

    def forget(self, saved: SavedPage) -> None:
        """Unties a saved page from its copy on the device, if it has one."""
        if (page := saved.page) is not None:
            del self._saved[page]
            saved.page = None
            if page in self._idle:
                del self._idle[page]
                self._free.append(page)

    def forget_all(self) -> None:
        for saved in list(self._saved.values()):
            self.forget(saved)


@dataclass(slots=True)
class _PageTable:
    """What an admitted request has on the device."""

    sequence: int
    pages: list[int]
    saved_to: int  # the tokens that are in the prefix cache, or on their way there
    save_tried_at: int  # the same, had the prefix cache always had room
    pages_sent: int = 0  # how many of `pages` the worker has been told of
    last_saved: tuple[int, SavedPage] | None = None  # the index of a page that was saved partly filled


class _PendingTransfer(NamedTuple):
    """A transfer that no answer has acknowledged yet."""

    request: RequestState
    reservation: Reservation | None  # of a save; None for a restore
    spare: int | None = None  # the sequence that it has taken for a copy of the state


class CacheManager:
    """Gives requests a sequence and pages, and saves and restores them through the prefix cache.

    The pool serves all requests together, and may hold more than one context. A transfer is pending from its
    planning until an answer acknowledges its id, and its request must keep its pages until then.
    """

    def __init__(
        self, sequences: int, pages: int, prefix_cache: PrefixCache | None, intervals: SaveIntervals
    ) -> None:
        self.pool = PagePool(pages)
        self.prefix_cache = prefix_cache
        self.sequences = SequencePool(sequences)
        self._intervals = intervals
        self._tables: dict[RequestState, _PageTable] = {}
        self._entries: dict[RequestState, CacheEntry] = {}  # an entry outlasts preemptions and faults
        self._pending: dict[int, _PendingTransfer] = {}  # by id
        self._outbox: list[Transfer] = []  # the pending transfers that no window has taken yet
        self._transfer_ids = count(1)
        if prefix_cache:
            prefix_cache.on_free = lambda saved: self.pool.forget(saved)

    # Sequences and pages

    @property
    def used_share(self) -> float:
        """The share of the pool that admitted requests hold."""
        return 1 - self.pool.available / self.pool.count

    @property
    def spare_tokens(self) -> int:
        """The positions of the pages that no admitted request holds."""
        return self.pool.available * PAGE_TOKENS

    def sequence_of(self, request: RequestState) -> int:
        return self._tables[request].sequence

    def pages_of(self, request: RequestState) -> list[int]:
        """Returns the request's pages in order of position: none, unless it is admitted."""
        return self._tables[request].pages if request in self._tables else []

    def capacity(self, request: RequestState) -> int:
        """Returns the number of positions that the request's pages hold."""
        return len(self._tables[request].pages) * PAGE_TOKENS

    def allocate(self, request: RequestState) -> int | None:
        """Gives a request a sequence and pages for its tokens, and restores what is saved of it.

        Returns the position from which it goes on, or None if the pool has too few pages.
        """
        entry = self._entries.get(request) or CacheEntry()
        length = len(entry.tokens)
        full = entry.pages[: length // PAGE_TOKENS]  # a partly filled page will be written to, so is private
        in_use = sum(self.pool.is_used(saved.page) for saved in full)
        if pages_for(len(request.tokens)) - in_use > self.pool.available:
            return None
        # The pages that are still on the device are claimed first, or taking the others might evict them.
        present = {at: self.pool.share(saved.page) for at, saved in enumerate(full) if saved.page is not None}
        # So is that one, if it has no user. Its cells will change, so it no longer stands for the saved page.
        for at, saved in enumerate(entry.pages[len(full) :], len(full)):
            if saved.page is not None and not self.pool.is_used(saved.page):
                present[at] = self.pool.share(saved.page)
                self.pool.forget(saved)
        pages = [present[at] if at in present else self.pool.take() for at in range(len(entry.pages))]
        absent = [at for at in range(len(pages)) if at not in present]
        for at in absent:
            if at < len(full):
                self.pool.remember(pages[at], full[at])
        checkpoint = entry.checkpoints[-1] if entry.checkpoints else None
        holder = self.sequences.holding(checkpoint)
        sequence = self.sequences.take(holder)
        self._tables[request] = _PageTable(sequence, pages, saved_to=length, save_tried_at=length)
        self.extend(request, len(request.tokens))
        if absent or (checkpoint and holder is None):
            self._start_transfer(
                request,
                None,
                position=length,
                pages=[pages[at] for at in absent],
                page_units=[entry.pages[at].units[0] for at in absent],
                state_units=checkpoint.units if checkpoint else [],
                state_in=holder,
            )
        return length

    def extend(self, request: RequestState, end: int) -> int:
        """Adds pages for the positions up to `end` while there are any, and returns how far they reach."""
        pages = self._tables[request].pages
        while len(pages) * PAGE_TOKENS < end and self.pool.available:
            pages.append(self.pool.take())
        return min(end, len(pages) * PAGE_TOKENS)

    def trim(self, request: RequestState) -> None:
        """Takes back the pages that a lease has left unused."""
        table, needed = self._tables[request], pages_for(len(request.tokens))
        self.pool.give_back(table.pages[needed:])
        del table.pages[needed:]
        table.pages_sent = min(table.pages_sent, needed)

    def take_table_update(self, request: RequestState) -> tuple[int, list[int]]:
        """Returns the first entry of the page table that the worker lacks, and the pages from there on."""
        table = self._tables[request]
        first, table.pages_sent = table.pages_sent, len(table.pages)
        return first, table.pages[first:]

    def release(self, request: RequestState) -> None:
        """Takes back the sequence and the pages of a request with nothing in flight."""
        table, entry = self._tables.pop(request), self._entries.get(request)
        if table.last_saved and table.last_saved[1].holders:
            at, saved = table.last_saved
            self.pool.remember(table.pages[at], saved)
        self.pool.give_back(table.pages)
        last = entry.checkpoints[-1] if entry and entry.checkpoints else None
        self.sequences.give_back(
            table.sequence, last if last and last.position == request.scheduled else None
        )
        assert self._tables or self.pool.available == self.pool.count, "a page was lost or freed twice"

    def lose_device(self) -> None:
        """Gives up every pending transfer and forgets what the pages hold, since the workers are gone."""
        for _, reservation, spare in self._pending.values():
            if reservation and self.prefix_cache:
                self.prefix_cache.abandon(reservation)
            if spare is not None:
                self.sequences.give_back(spare)
        self._pending, self._outbox = {}, []
        self.pool.forget_all()

    def resize(self, pages: int) -> None:
        """Starts an empty pool for fresh workers, which may have found more or less memory than the last."""
        assert not self._tables, "a request still has pages of the old pool"
        self.pool.forget_all()
        self.pool = PagePool(pages)
        self.sequences.forget_states()

    # Entries in the prefix cache

    def entry_of(self, request: RequestState) -> CacheEntry | None:
        return self._entries.get(request)

    def open_entry(self, request: RequestState) -> None:
        """Looks the prompt up in the prefix cache, unless the request has an entry or wants none.

        Its chunks are fixed from here on, so that after a fault it can be computed again to the bit.
        """
        if not self.prefix_cache or not request.cache_prompt or request in self._entries:
            return
        entry = self.prefix_cache.open(
            request.tokens, _replaced_at(request), request.most_cached, request.cache_salt
        )
        request.credit_cached(len(entry.tokens))
        self._give_entry(request, entry)

    def can_take_over(self, request: RequestState, earlier: RequestState) -> bool:
        """Says whether a new request's best start is all that an ended one still has on the device."""
        entry, end = self._entries.get(earlier), earlier.scheduled
        if not self.prefix_cache or entry is None or earlier.steps_in_flight or request in self._entries:
            return False
        most, lacking = request.most_cached, pages_for(len(request.tokens)) - len(self.pages_of(earlier))
        return (
            request.cache_prompt
            and request.cache_salt == entry.salt
            and LEAST_TOKENS <= end <= min(most, request.tokens.shared(earlier.tokens))
            and end >= self.prefix_cache.reusable(request.tokens, most, entry.salt)
            and lacking <= self.pool.available
        )

    def take_over(self, request: RequestState, earlier: RequestState) -> int:
        """Gives a request an ended one's sequence, pages, entry and saves, and returns where it goes on.

        So a conversation's next turn does not wait for the last save of the turn before.
        """
        self.save(earlier)
        table = self._tables[request] = self._tables.pop(earlier)
        for transfer_id, pending in self._pending.items():
            if pending.request is earlier:
                self._pending[transfer_id] = pending._replace(request=request)
        entry = self._entries.pop(earlier)
        entry.replaced_at = _replaced_at(request)
        request.inherit(earlier, saved=len(entry.tokens))
        self._give_entry(request, entry)
        self.trim(request)
        self.extend(request, len(request.tokens))
        table.save_tried_at = earlier.scheduled
        return earlier.scheduled

    def _give_entry(self, request: RequestState, entry: CacheEntry) -> None:
        """Makes an open entry a request's, and chooses where its chunks end for a checkpoint."""
        assert self.prefix_cache
        self._entries[request], turns = entry, request.turns
        self.prefix_cache.expect(entry, len(request.prompt))
        entry.cuts = []
        if self.prefix_cache.state_units and turns:
            wanted = {turns[0], turns[-1]} if turns[0] >= _SYSTEM_TOKENS else {turns[-1]}
            entry.cuts = sorted(at for at in wanted if at >= request.cached + LEAST_TOKENS)

    def close_entry(self, request: RequestState) -> None:
        """Leaves what is saved of a finished request in the prefix cache, for later requests."""
        if self.prefix_cache and (entry := self._entries.pop(request, None)):
            self.prefix_cache.close(entry)

    def distrust_entry(self, request: RequestState) -> None:
        """Drops all that is saved of a request, so that it starts from its first token."""
        if self.prefix_cache and (entry := self._entries.get(request)):
            self.prefix_cache.distrust(entry)

    def next_cut(self, request: RequestState, start: int) -> int:
        """Returns the position at which the request's chunk at `start` must end at the latest."""
        entry = self._entries.get(request)
        cuts = entry.cuts if entry else []
        return next((cut for cut in cuts if cut > start), len(request.prompt))

    def would_gain(self, request: RequestState, earlier: RequestState) -> bool:
        """Says whether `request` shares tokens with `earlier` that have yet to reach the prefix cache."""
        entry = self._entries.get(earlier)
        if entry is None or not request.cache_prompt or request.cache_salt != entry.salt:
            return False
        shared, saved = request.tokens.shared(earlier.tokens), max(len(entry.tokens), LEAST_TOKENS - 1)
        if not (self.prefix_cache and self.prefix_cache.state_units):
            return shared > saved
        saves = [
            each.reservation.position
            for each in self._pending.values()
            if each.request is earlier and each.reservation
        ]
        return any(saved < position <= shared for position in (*saves, earlier.scheduled))

    # Saves and restores

    @property
    def transferring(self) -> list[RequestState]:
        """The request of each pending transfer."""
        return [pending.request for pending in self._pending.values()]

    @property
    def has_unsent_transfers(self) -> bool:
        return bool(self._outbox)

    def is_save_due(self, request: RequestState) -> bool:
        """Says whether the request is to be saved as far as it is scheduled."""
        entry, table, position = self._entries.get(request), self._tables[request], request.scheduled
        if entry is None or position <= table.save_tried_at:
            return False
        if position == len(request.prompt):
            return position - table.saved_to >= LEAST_TOKENS
        interval = self._intervals.prompt if position < len(request.prompt) else self._intervals.decode
        return position in entry.cuts or position - table.save_tried_at >= interval

    def next_save(self, request: RequestState) -> int | None:
        """Returns the position at which a decoding request's next save is due, if it is saved at all."""
        return (
            self._tables[request].save_tried_at + self._intervals.decode if request in self._entries else None
        )

    def save(self, request: RequestState) -> bool:
        """Starts saving the request as far as it is scheduled, if that adds something and there is room.

        Returns False if that is to be tried again, once another conversation has reached the disk.
        """
        entry, table, end = self._entries.get(request), self._tables[request], request.scheduled
        if not self.prefix_cache or entry is None or end <= table.save_tried_at or end < LEAST_TOKENS:
            return True
        reservation = self.prefix_cache.reserve(entry, table.saved_to, end)
        if not reservation and self.prefix_cache.awaits_room:
            return False
        table.save_tried_at = end
        if reservation:
            table.saved_to = end
            # A state that rests on the device need not leave before the next window.
            is_idle, spare = request.phase is not RequestPhase.RUNNING, None
            if reservation.checkpoints and not is_idle and self.sequences.has_free:
                spare = self.sequences.take()
            self._start_transfer(
                request,
                reservation,
                position=end,
                pages=table.pages[reservation.first_page : pages_for(end)],
                page_units=[saved.units[0] for saved in reservation.pages],
                state_units=[unit for checkpoint in reservation.checkpoints for unit in checkpoint.units],
                state_in=table.sequence if is_idle else spare,
            )
        return True

    def is_at_cut(self, request: RequestState) -> bool:
        """Says whether the request's last chunk has ended where it has, for the sake of a checkpoint."""
        return request in self._entries and request.scheduled in self._entries[request].cuts

    def take_transfers(self) -> list[Transfer]:
        """Returns the transfers that must go with the next window."""
        transfers, self._outbox = self._outbox, []
        return transfers

    def acknowledge(self, transfer_id: int) -> None:
        """Ends a pending transfer. A save counts only from now on."""
        request, reservation, spare = self._pending.pop(transfer_id)
        if reservation and self.prefix_cache:
            self.prefix_cache.confirm(reservation, request.tokens)
            table, saved = self._tables[request], reservation.entry.pages
            full = reservation.position // PAGE_TOKENS
            for at in range(reservation.first_page, full):
                self.pool.remember(table.pages[at], saved[at])
            table.last_saved = (full, saved[full]) if len(saved) > full else None
            if spare is not None:
                self.sequences.give_back(spare, *reservation.checkpoints)

    def _start_transfer(
        self,
        request: RequestState,
        reservation: Reservation | None,
        *,
        position: int,
        pages: list[int],
        page_units: list[int],
        state_units: list[int],
        state_in: int | None,
    ) -> None:
        """Queues a save into `reservation`, or without one a restore."""
        transfer = Transfer(
            id=next(self._transfer_ids),
            restore=reservation is None,
            sequence=self.sequence_of(request),
            position=position,
            pages=pages,
            page_units=page_units,
            state_units=state_units,
            state_in=state_in,
        )
        spare = None if state_in == transfer.sequence else state_in
        self._pending[transfer.id] = _PendingTransfer(request, reservation, spare)
        self._outbox.append(transfer)


def _replaced_at(request: RequestState) -> int:
    """Returns how much of a request's prompt its next turn shares. The opening of the answer may change."""
    length = len(request.prompt)
    return max(request.turns[-1], length - LEAST_TOKENS) if request.turns else length
