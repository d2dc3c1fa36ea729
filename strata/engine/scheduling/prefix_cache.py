"""The prefix cache, which the manual calls the conversation cache: what is saved in RAM, and what gives way.

That memory is counted in units. A page of the KV cache takes one, and a recurrent state several. Neither
changes once it is saved. Entries share them only by descent, never because their tokens are equal, so a
request that is restored after a fault gets back the very bits that it had.

Entries with different salts are never compared, so nothing that a request can observe depends on how much of
its prompt is in another salt's entry.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from heapq import heappop, heappush

from strata.engine.scheduling.prompt import Tokens
from strata.worker.messages import PAGE_TOKENS, Ready, unit_bytes

LEAST_TOKENS = 32  # fewer are computed again sooner than they are restored
MOST_CHECKPOINTS = 8  # of one entry
_MOST_STATE_UNITS = 4096  # where every layer has a sliding window, a page holds next to nothing


@dataclass(eq=False, slots=True)
class SavedPage:
    """A page of the KV cache that is saved in RAM."""

    units: list[int]  # always one
    holders: int = 1  # the entries that share it
    page: int | None = None  # the page of the device that has the same contents, if any


@dataclass(eq=False, slots=True)
class Checkpoint:
    """A recurrent state that is saved in RAM."""

    units: list[int]
    position: int  # the tokens that it has read
    holders: int = 1  # the entries that share it


@dataclass(eq=False)
class CacheEntry:
    """What is saved of one conversation. It is open while its request lives, and parked afterwards."""

    tokens: Tokens = field(default_factory=Tokens)  # those that are saved
    pages: list[SavedPage] = field(default_factory=list)
    checkpoints: list[Checkpoint] = field(default_factory=list)  # the last is at the end of `tokens`
    replaced_at: int = 0  # an entry that shares so many tokens with this one is its next turn
    salt: bytes = b""
    cuts: list[int] = field(default_factory=list)  # where its prompt's chunks end for a checkpoint, rising
    replaces: "CacheEntry | None" = None  # while it is open, the parked one whose next turn it is

    @property
    def parts(self) -> list[SavedPage | Checkpoint]:
        return [*self.pages, *self.checkpoints]


@dataclass(frozen=True)
class Reservation:
    """The units set aside for one save, which an entry gains once the workers have filled them."""

    entry: CacheEntry
    position: int  # the tokens that the entry will then have
    first_page: int  # `pages` replace the entry's from this one on
    pages: list[SavedPage]
    checkpoints: list[Checkpoint]  # one if the model is recurrent, or else none


class PrefixCache:
    """Finds the longest saved prefix of a prompt, and evicts the least recently used entries for new ones."""

    def __init__(self, units: int, state_units: int, most_parked: int) -> None:
        self.units = units
        self.state_units = state_units  # of a checkpoint; 0 for a model with attention alone
        self.parked: list[CacheEntry] = []  # the least recently used first
        self.on_free: Callable[[SavedPage], None] = lambda page: None
        # These are told of an entry just before it goes: for lack of room, or because it may be wrong.
        self.on_leave: Callable[[CacheEntry], None] = lambda entry: None
        self.on_distrust: Callable[[CacheEntry], None] = lambda entry: None
        self.waits_for_held = True  # whether those are expected to be let go soon
        self._held: list[CacheEntry] = []  # on their way to or from the disk
        self._most_parked = most_parked
        self._open: list[CacheEntry] = []
        self._untouched = 0  # the first unit never used. The system has given memory only for those before it
        self._free: list[int] = []  # a heap, so that low units are used again first

    @property
    def free_units(self) -> int:
        return self.units - self._untouched + len(self._free)

    @property
    def entries(self) -> list[CacheEntry]:
        """Each conversation's latest entry, the most recently used first."""
        return [*self._open, *(each for each in reversed(self.parked) if not self._is_replaced(each))]

    @property
    def awaits_room(self) -> bool:
        """Whether memory that could not be had is about to come free."""
        return self.waits_for_held and bool(self._held)

    def reusable(self, prompt: Tokens, most: int, salt: bytes) -> int:
        """Returns how many of a prompt's tokens `open` would find."""
        return self._longest(prompt, most, salt)[1]

    def open(self, prompt: Tokens, replaced_at: int, most: int, salt: bytes) -> CacheEntry:
        """Returns a request's new entry, with up to `most` tokens of its prompt that another has saved."""
        parent, length = self._longest(prompt, most, salt)
        child = CacheEntry(replaced_at=replaced_at, salt=salt)
        if parent and length >= LEAST_TOKENS:
            if parent.tokens.shared(prompt) >= min(parent.replaced_at, len(parent.tokens)):
                child.replaces = parent
            child.tokens = prompt.first(length)
            child.pages = parent.pages[: pages_for(length)]
            child.checkpoints = [each for each in parent.checkpoints if each.position <= length]
            for part in child.parts:
                part.holders += 1
            self._touch(parent)
        self._open.append(child)
        return child

    def reserve(self, entry: CacheEntry, start: int, end: int) -> Reservation | None:
        """Sets units aside for the tokens from `start` to `end`, or returns None if they cannot be had."""
        first = start // PAGE_TOKENS
        count = pages_for(end) - first
        if not self._make_room(count + self.state_units, entry):
            return None
        checkpoints = [Checkpoint(self._take(self.state_units), end)] if self.state_units else []
        return Reservation(entry, end, first, [SavedPage(self._take(1)) for _ in range(count)], checkpoints)

    def expect(self, entry: CacheEntry, tokens: int) -> None:
        """Starts to make room for an entry that will save so many tokens, since the disk takes a while."""
        self._make_room(pages_for(tokens) - len(entry.pages) + self.state_units, CacheEntry())

    def confirm(self, reservation: Reservation, tokens: Tokens) -> None:
        """Adds a finished save to its entry. `tokens` are its request's."""
        entry = reservation.entry
        self._release(entry.pages[reservation.first_page :])
        entry.pages[reservation.first_page :] = reservation.pages
        entry.tokens = tokens.first(reservation.position)
        entry.checkpoints += reservation.checkpoints
        if len(entry.checkpoints) > MOST_CHECKPOINTS:
            self._thin(entry)

    def abandon(self, reservation: Reservation) -> None:
        """Frees the units of a save that will never finish."""
        self._release([*reservation.pages, *reservation.checkpoints])

    def close(self, entry: CacheEntry) -> None:
        """Parks the entry of a finished request in place of its earlier turns, unless it adds nothing."""
        self._open.remove(entry)
        entry.replaces = None
        others = [other for other in self.parked if other.salt == entry.salt]
        shared = {other: other.tokens.shared(entry.tokens) for other in others}
        positions = {checkpoint.position for checkpoint in entry.checkpoints}
        is_contained = any(
            length == len(entry.tokens) and positions <= {each.position for each in other.checkpoints}
            for other, length in shared.items()
        )
        if is_contained or not entry.pages:
            self._release(entry.parts)
            return
        for other, length in shared.items():
            if length >= min(other.replaced_at, len(other.tokens)):
                self._evict(other)
        self.parked.append(entry)
        if len(self.parked) > self._most_parked:
            self._retire(self.parked[0])

    def hold(self, entry: CacheEntry) -> CacheEntry:
        """Returns a copy of an entry, whose memory stays as it is until `let_go`."""
        held = CacheEntry(
            entry.tokens, entry.pages.copy(), entry.checkpoints.copy(), entry.replaced_at, entry.salt
        )
        for part in held.parts:
            part.holders += 1
        self._held.append(held)
        return held

    def hold_empty(self, length: int, checkpoints: list[int], salt: bytes) -> CacheEntry | None:
        """Returns an entry that has memory for so many tokens until `let_go`, or None for lack of room."""
        entry = CacheEntry(replaced_at=length, salt=salt)
        if not self._make_room(pages_for(length) + len(checkpoints) * self.state_units, entry):
            return None
        entry.pages = [SavedPage(self._take(1)) for _ in range(pages_for(length))]
        entry.checkpoints = [Checkpoint(self._take(self.state_units), at) for at in checkpoints]
        self._held.append(entry)
        return entry

    def park(self, held: CacheEntry, tokens: Tokens) -> None:
        """Parks a conversation whose memory, from `hold_empty`, has been filled for these tokens."""
        entry = self.hold(held)
        entry.tokens = tokens
        self._open.append(self._held.pop())
        self.close(entry)

    def retain(self, prompt: Tokens, most: int, salt: bytes, least: int) -> None:
        """Parks again a conversation that is leaving, if it has `least` more of a prompt than any that stays.

        Otherwise it might be let go before the prompt's request is admitted.
        """
        leaving, length = self._longest_among(self._held, prompt, most, salt)
        if leaving and length >= least:
            _, staying = self._longest_among([*self._open, *self.parked], prompt, most, salt)
            if length - staying >= least:
                self.park(leaving, leaving.tokens)

    def let_go(self, held: CacheEntry) -> None:
        self._held.remove(held)
        held.tokens = Tokens()
        self._release(held.parts)

    def distrust(self, entry: CacheEntry) -> None:
        """Empties an open entry, and evicts every parked one that shares a part with it."""
        self.on_distrust(entry)
        parts = set(entry.parts)
        for held in self._held:
            if not parts.isdisjoint(held.parts):
                held.tokens = Tokens()
        for other in [other for other in self.parked if not parts.isdisjoint(other.parts)]:
            self._evict(other)
        self._release(parts)
        entry.tokens, entry.pages, entry.checkpoints = Tokens(), [], []

    def clear(self) -> None:
        """Forgets everything that is saved."""
        for entry in self._open:
            self.distrust(entry)
        while self.parked:
            self._evict(self.parked[0])
        for held in self._held:
            held.tokens = Tokens()

    def _longest(self, prompt: Tokens, most: int, salt: bytes) -> tuple[CacheEntry | None, int]:
        """Returns the entry that can restore the most of a prompt, and how much."""
        return self._longest_among([*self._open, *reversed(self.parked), *self._held], prompt, most, salt)

    def _longest_among(
        self, entries: list[CacheEntry], prompt: Tokens, most: int, salt: bytes
    ) -> tuple[CacheEntry | None, int]:
        found = ((each, self._reusable(each, prompt, most)) for each in entries if each.salt == salt)
        return max(found, key=lambda pair: pair[1], default=(None, 0))

    def _reusable(self, entry: CacheEntry, prompt: Tokens, most: int) -> int:
        """Returns how many of the prompt's tokens the entry can restore. A state needs a checkpoint."""
        length = min(entry.tokens.shared(prompt), most)
        if not self.state_units:
            return length
        return max((each.position for each in entry.checkpoints if each.position <= length), default=0)

    def _make_room(self, units: int, own: CacheEntry) -> bool:
        """Evicts until `units` are free and says whether they are. It evicts nothing for a hopeless wish.

        It stops at an entry that is held for the disk, and the caller may then wait, as `awaits_room` says.
        """
        if units > self.free_units:
            needed = {part for each in self._open for part in each.parts} - set(own.checkpoints[:-1])
            if units > self.units - sum(len(part.units) for part in needed):
                return False
        while units > self.free_units and self.parked and not self.awaits_room:
            self._retire(self.parked[0])
        while units > self.free_units and len(own.checkpoints) > 1 and not self.awaits_room:
            self._thin(own)
        return units <= self.free_units

    def _thin(self, entry: CacheEntry) -> None:
        """Drops the checkpoint whose loss costs least, so that they lie further apart the older they are.

        The first goes last: it is likely to end a system prompt.
        """
        at = [checkpoint.position for checkpoint in entry.checkpoints]
        inner = range(1, len(at) - 1)
        index = min(inner, key=lambda i: (at[i + 1] - at[i - 1]) / (at[-1] - at[i]), default=0)
        self._release([entry.checkpoints.pop(index)])

    def _touch(self, entry: CacheEntry) -> None:
        if entry in self.parked:
            self.parked.remove(entry)
            self.parked.append(entry)

    def _is_replaced(self, entry: CacheEntry) -> bool:
        return any(each.replaces is entry for each in self._open)

    def _retire(self, entry: CacheEntry) -> None:
        if not self._is_replaced(entry):
            self.on_leave(entry)
        self._evict(entry)

    def _evict(self, entry: CacheEntry) -> None:
        self.parked.remove(entry)
        self._release(entry.parts)

    def _take(self, count: int) -> list[int]:
        reused = [heappop(self._free) for _ in range(min(count, len(self._free)))]
        start = self._untouched
        self._untouched += count - len(reused)
        return [*reused, *range(start, self._untouched)]

    def _release(self, parts: Iterable[SavedPage | Checkpoint]) -> None:
        for part in parts:
            part.holders -= 1
            if not part.holders:
                for unit in part.units:
                    heappush(self._free, unit)
                if isinstance(part, SavedPage):
                    self.on_free(part)


def prefix_cache_for(ready: Ready, most_parked: int) -> PrefixCache | None:
    """Returns an empty prefix cache of the size that the workers planned, or None if they planned none."""
    if not ready.memory.conversation_bytes:
        return None
    page_bytes = sum(page for page, _ in ready.records)
    state_bytes = sum(state for _, state in ready.records)
    state_units = min(math.ceil(state_bytes / page_bytes), _MOST_STATE_UNITS)
    unit = sum(unit_bytes(page, state, state_units) for page, state in ready.records)
    return PrefixCache(ready.memory.conversation_bytes // unit, state_units, most_parked)


def pages_for(tokens: int) -> int:
    """Returns the number of pages that hold so many tokens."""
    return math.ceil(tokens / PAGE_TOKENS)
