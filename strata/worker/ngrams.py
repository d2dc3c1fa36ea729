"""Brings the n-gram table's rows from disk, while the device works."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

import anyio
import numpy as np

from strata.ops.ngrams import NgramTable
from strata.weights.direct import DirectReader
from strata.weights.row_cache import Bytes, Numbers, RowCache
from strata.worker.messages import Span

_CACHE_BYTES = 98 << 20  # 1,048,576 rows of Flash-Next's table
_BATCH = 4096  # rows between signs of progress


class NgramFeed:
    def __init__(self, table: NgramTable, reader: DirectReader, cache_bytes: int = _CACHE_BYTES) -> None:
        self._table = table
        self._reader = reader
        self._cache = RowCache(table.rows.row_bytes, cache_bytes)

    @asynccontextmanager
    async def filling(
        self, spans: Sequence[Span], count: memoryview, target: memoryview, progress: Callable[[], None]
    ) -> AsyncIterator[anyio.Event]:
        """Writes the spans' rows and their count, and sets the event. Then it reads ahead for the prompt's
        next chunk. Both run beside the block, which ends when they have.
        """
        numbers = np.concatenate([self._table.rows_for(span.earlier, span.tokens) for span in spans]).ravel()
        rows = np.frombuffer(target, np.uint8).reshape(-1, self._table.rows.row_bytes)[: len(numbers)]
        count.cast("I")[0] = len(numbers)
        rows[:] = self._cache.get(numbers)
        absent, filled = self._cache.absent(numbers), anyio.Event()

        async def work() -> None:
            if absent.any():
                rows[absent] = await self._read(numbers[absent], progress)
                filled.set()
            for span in spans:
                if span.upcoming:
                    ahead = self._table.rows_for([*span.earlier, *span.tokens], span.upcoming).ravel()
                    await self._read(ahead[self._cache.absent(ahead)], progress)

        if not absent.any():
            filled.set()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(work)
            yield filled

    async def _read(self, numbers: Numbers, progress: Callable[[], None]) -> Bytes:
        slab = self._table.rows
        distinct, places = np.unique(numbers, return_inverse=True)
        rows = np.empty((len(distinct), slab.row_bytes), np.uint8)
        for first in range(0, len(distinct), _BATCH):
            offsets = slab.offset + distinct[first : first + _BATCH] * slab.row_bytes
            rows[first : first + _BATCH] = await self._reader.gather(slab.path, offsets, slab.row_bytes)
            progress()
        self._cache.put(distinct, rows)
        return rows[places]
