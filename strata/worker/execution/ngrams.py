"""Brings the n-gram table's rows from disk or from a cache of them, while the device works."""

import asyncio
import operator
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import zip_longest
from typing import NoReturn

import anyio
import anyio.lowlevel
import numpy as np
import numpy.typing as npt

from strata._errors import ModelError
from strata.linux.aio import DEPTH
from strata.ops.ngrams import NgramTable
from strata.weights.direct import Burst, DirectReader
from strata.worker.messages import LOOK_BACK, MAX_DECODE_ROWS, Guesses, SampledToken, Segment, Window

Numbers = npt.NDArray[np.int64]
Bytes = npt.NDArray[np.uint8]

CACHE_BYTES = 98 << 20  # 1,048,576 rows of Flash-Next's table
_EXPECTED_ROWS = 1024  # that are read at once; a prompt waits for so many at most, if the guess was wrong


class RowCache:
    """A direct-mapped cache of rows, in `nbytes` of memory.

    A row has one place, by its number. The numbers are hashes, so rows seldom compete for it.
    """

    def __init__(self, row_bytes: int, nbytes: int) -> None:
        self._places = max(1, nbytes // (row_bytes + 8))
        # A place holds its row's number plus one. Rows cost no memory until they are written.
        self._owners = np.zeros(self._places, np.int64)
        self._rows = np.zeros((self._places, row_bytes), np.uint8)
        self._owners.fill(0)  # they are read at random, and a page fault takes as long as the disk
        self._owner_words = self._owners.data

    def find(self, number: int) -> bytes | None:
        """Returns one row, or None if it is not cached."""
        place = number % self._places
        return self._rows[place].tobytes() if self._owner_words[place] == number + 1 else None

    def absent(self, numbers: Numbers) -> npt.NDArray[np.bool_]:
        """Returns, for each of these rows, whether it is missing."""
        return np.not_equal(self._owners[numbers % self._places], numbers + 1)

    def get(self, numbers: Numbers) -> Bytes:
        """Returns these rows. What it gives for an absent one means nothing."""
        return self._rows[numbers % self._places]

    def put(self, numbers: Numbers, rows: Bytes) -> None:
        """Stores rows. Of several that compete for a place, the first gets it."""
        places, winners = np.unique(numbers % self._places, return_index=True)
        self._owners[places] = numbers[winners] + 1
        self._rows[places] = rows[winners]


@dataclass(slots=True)
class _Fetch:
    """The rows of a few tokens: those from the cache, and the others on their way."""

    texts: list[list[int]]  # each token, after those that precede it
    numbers: list[int]
    rows: list[bytes | None]
    missing: list[int]
    burst: Burst | None


class NgramFeed:
    """Gives each window the n-gram table's rows for its tokens, from RAM or from the disk.

    It has Linux keep the first `page_cached` bytes of the table, and goes to the disk for the rest.
    """

    def __init__(
        self,
        table: NgramTable,
        reader: DirectReader,
        cache_bytes: int = CACHE_BYTES,
        page_cached: int = 0,
    ) -> None:
        self._table = table
        self._reader = reader
        self._row_bytes = table.rows.row_bytes
        self._cache = RowCache(table.rows.row_bytes, cache_bytes)
        self._fetch: _Fetch | None = None
        self._reading = anyio.Lock(fast_acquire=True)  # of many rows
        self._expected: Numbers = np.empty(0, np.int64)  # rows, with the likeliest to be needed first
        self._expects = asyncio.Event()
        slab = table.rows
        self._in_ram = None
        if page_cached:
            self._in_ram = reader.cached_table(slab.path, slab.offset, page_cached, slab.row_bytes)
        self._is_partial = page_cached < slab.nbytes

    @property
    def needs_drive(self) -> bool:
        """Whether new rows come from the drive, so that their reads had better start before all else."""
        return self._is_partial or not (self._in_ram and self._in_ram.is_ready)

    def is_few(self, tokens: int) -> bool:
        """Says whether a window of so many tokens suits `fill`. Any window suits `filling`."""
        return tokens <= MAX_DECODE_ROWS and tokens * len(self._table.sizes) <= DEPTH

    def expect(self, tokens: list[int]) -> None:
        """Has `read_expected` read the rows of a prompt's last tokens, until its first chunk comes.

        Nobody knows yet where the new tokens begin, so the last go first.
        """
        self._expected = self._table.rows_for([], tokens).ravel()[::-1]
        self._expects.set()

    async def read_expected(self) -> NoReturn:
        """Brings expected rows into the cache. A read that fails is left to the window that needs it."""
        while True:
            await self._expects.wait()
            async with self._reading:
                absent = self._expected[self._cache.absent(self._expected)]
                numbers, self._expected = np.unique(absent[:_EXPECTED_ROWS]), absent[_EXPECTED_ROWS:]
                if not len(self._expected):
                    self._expects.clear()
                if len(numbers):
                    with suppress(ModelError):
                        self._cache.put(numbers, await self._read(numbers, lambda: None))

    async def begin(self, texts: list[list[int]], spin: bool = False) -> None:
        """Starts reading the rows of each text's last token, unless those are on their way already."""
        landed: dict[int, bytes] = {}  # not in the cache yet
        if (fetch := self._fetch) and not all(map(operator.eq, fetch.texts, texts)):
            landed = dict(zip(fetch.numbers, await self._land(spin), strict=True))
        # Guesses come one at a time, and a window may then take fewer than there are.
        self._fetch = fetch = self._fetch or _Fetch([], [], [], [], None)
        if not (further := texts[len(fetch.texts) :]):
            return
        numbers = [number for text in further for number in self._table.rows_of_last(text)]
        slab, size = self._table.rows, self._row_bytes
        rows: list[bytes | None] = [None] * len(numbers)
        if self._in_ram and self._in_ram.is_ready:
            rows = self._in_ram.find([slab.offset + number * size for number in numbers])
        if None in rows:
            pairs = zip(numbers, rows, strict=True)
            rows = [row or landed.get(number) or self._cache.find(number) for number, row in pairs]
        missing = [number for number, row in zip(numbers, rows, strict=True) if row is None]
        offsets = [slab.offset + number * size for number in missing]
        if missing and fetch.burst:
            fetch.burst = self._reader.extend_burst(fetch.burst, offsets)
        elif missing:
            fetch.burst = self._reader.start_burst(slab.path, offsets, size)
        fetch.texts += further
        fetch.numbers += numbers
        fetch.rows += rows
        fetch.missing += missing

    async def fill(
        self, segments: Sequence[Segment], count: memoryview, target: memoryview, spin: bool
    ) -> None:
        """Writes the segments' rows and their count."""
        await self.begin(texts := texts_of(segments), spin)
        data = b"".join((await self._land(spin))[: len(texts) * len(self._table.sizes)])
        count.cast("I")[0] = len(data) // self._row_bytes
        target[: len(data)] = data

    async def _land(self, spin: bool) -> list[bytes]:
        """Waits for the reads that `begin` started, and returns all the rows of its texts."""
        fetch, self._fetch = self._fetch, None
        assert fetch
        read = await self._reader.finish_burst(fetch.burst, spin) if fetch.burst else []
        if read:
            asyncio.get_running_loop().call_soon(self._keep, fetch.missing, read)  # once the device is busy
        arrivals = iter(read)
        return [row or next(arrivals) for row in fetch.rows]

    def _keep(self, numbers: list[int], rows: list[bytes]) -> None:
        self._cache.put(np.array(numbers), np.frombuffer(b"".join(rows), np.uint8).reshape(len(rows), -1))

    @asynccontextmanager
    async def filling(
        self, segments: Sequence[Segment], count: memoryview, target: memoryview, progress: Callable[[], None]
    ) -> AsyncIterator[anyio.Event]:
        """Writes the segments' rows and their count, and sets the event. Then it reads ahead for the prompt's
        next chunk. Both run beside the block, which ends when they have.
        """
        numbers = np.concatenate(
            [self._table.rows_for(segment.earlier, segment.tokens) for segment in segments]
        ).ravel()
        rows = np.frombuffer(target, np.uint8).reshape(-1, self._table.rows.row_bytes)[: len(numbers)]
        count.cast("I")[0] = len(numbers)
        self._expected, filled = self._expected[:0], anyio.Event()

        def take_cached(places: Numbers) -> Numbers:
            """Writes the rows that are cached, and returns the places of the others."""
            is_absent = self._cache.absent(numbers[places])
            rows[places[~is_absent]] = self._cache.get(numbers[places[~is_absent]])
            return places[is_absent]

        absent, was_reading = take_cached(np.arange(len(numbers))), self._reading.locked()

        async def work() -> None:
            if len(absent):
                async with self._reading:
                    places = take_cached(absent) if was_reading else absent
                    rows[places] = read = await self._read(numbers[places], progress)
                filled.set()
                await anyio.lowlevel.checkpoint()  # the device gets its work first
                if self.needs_drive:
                    self._cache.put(numbers[places], read)
            for segment in segments:
                if segment.upcoming:
                    earlier = [*segment.earlier, *segment.tokens]
                    ahead = self._table.rows_for(earlier, segment.upcoming).ravel()
                    async with self._reading:
                        ahead = np.unique(ahead[self._cache.absent(ahead)])
                        self._cache.put(ahead, await self._read(ahead, progress))

        if not len(absent):
            filled.set()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(work)
            yield filled

    async def _read(self, numbers: Numbers, progress: Callable[[], None]) -> Bytes:
        """Returns rows from the page cache, or else from the drive."""
        slab = self._table.rows
        offsets = slab.offset + numbers * slab.row_bytes
        rows, found = np.empty((len(numbers), slab.row_bytes), np.uint8), np.zeros(len(numbers), bool)
        if self._in_ram and self._in_ram.is_ready:
            rows, found = await self._in_ram.gather(offsets)
        if len(places := np.flatnonzero(~found)):
            places = places[np.argsort(offsets[places])]
            rows[places] = await self._reader.gather(slab.path, offsets[places], slab.row_bytes, progress)
        return rows


def texts_of(segments: Sequence[Segment]) -> list[list[int]]:
    """Returns each token of a window, after the LOOK_BACK tokens before it."""
    return [
        (segment.earlier + segment.tokens[:end])[-LOOK_BACK - 1 :]
        for segment in segments
        for end in range(1, len(segment.tokens) + 1)
    ]


def texts_after(window: Window, sampled: list[SampledToken], guesses: Guesses) -> list[list[int]]:
    """Returns, as `texts_of` does, the token that each segment goes on with, and the guesses after that."""
    if not window.samples or window.samples[-1].forced is not None:  # a stage before the last has none
        return []
    texts = []
    generated = [sampled[-1:]] if window.prompt else window.accepted(sampled)
    for segment, own, guessed in zip_longest(window.segments, generated, guesses):
        if own:
            known = segment.tokens[: len(segment.tokens) - segment.drafted]
            text = segment.earlier + known + [each.token for each in own]
            texts.append(text[-LOOK_BACK - 1 :])
            for token, _ in guessed or ():
                texts.append([*texts[-1], token][-LOOK_BACK - 1 :])
    return texts
