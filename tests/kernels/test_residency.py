"""Whatever windows came before, attention is given the bytes that the host's cache has now."""

import numpy as np
import pytest

from strata.ops.attention import AttentionMetadata, Heads, Selection
from strata.ops.builder import ProgramBuilder
from strata.ops.cases.residency import bytes_of
from strata.ops.program import Copy, Kind, Storage
from strata.ops.records import JOB_ROWS, PAGE, ROW
from strata.ops.residency import FetchTally, Residency, fetch_counter, least_positions

CHUNK = 300  # more rows than a work-group has members


def on_host(nbytes):
    return Storage("test", nbytes, Kind.HOST).at()


class Bench:
    """Replays a prompt's and a decode window's programs. The host stands in for `rotate` and the indexer."""

    def __init__(self, rig, rng, heads, kv, ratio, kept, entries, spare=0):
        self.rig, self.rng, self.heads, self.ratio, self.kept = rig, rng, heads, ratio, kept
        self.kv, self.entries, self.counter = kv, entries, fetch_counter()
        positions = least_positions(ratio, kept) + spare
        self.residency = Residency(0, heads, 2 * entries, kv, positions, ratio, self.counter)
        self.live, self.selected = on_host(4), on_host(4 * JOB_ROWS * (kept + 1))
        self.metadata = AttentionMetadata(on_host(CHUNK * ROW.itemsize), on_host(8 * entries))

    async def bind(self):
        programs, self.results = {}, {}
        for prompt, rows in ((True, CHUNK), (False, JOB_ROWS)):
            builder = ProgramBuilder(self.rig.target, rows, self.live, prompt=prompt)
            self.residency.forget(builder, self.metadata)
            selection = Selection(self.selected, self.ratio, self.kept)
            cache, placed = self.residency.bring(builder, self.metadata, selection)
            copies = [Copy(on_host(r.nbytes), r) for r in (cache.keys.at(), cache.values.at(), placed.cells)]
            programs[prompt], self.results[prompt] = builder.commands + copies, [c.target for c in copies]
        self.binding = await self.rig.bind(programs[True] + programs[False])
        self.lists = {prompt: self.binding.record("test", program) for prompt, program in programs.items()}
        whole = self.residency.whole
        self.whole = [self.array(storage.at(), "u1") for storage in (whole.keys, whole.values)]
        for data in self.whole:
            data[:] = self.rng.integers(256, size=len(data), dtype="u1")
        self.tables = self.array(self.metadata.pages).reshape(2, -1)
        self.deal_pages()
        self.array(self.counter.at())[0] = 2**32 - 5
        self.tally = FetchTally(self.counter, self.binding.view)
        return self

    def array(self, region, dtype="<u4"):
        return np.frombuffer(self.binding.view(region), dtype)

    def deal_pages(self):
        self.tables[:] = self.rng.permutation(2 * self.entries).reshape(2, -1)

    def cells(self, sequence, positions):
        return self.tables[sequence, positions // PAGE].astype(int) * PAGE + positions % PAGE

    def bytes_of(self, part, cells):
        return bytes_of(self.heads, self.kv, part, cells)

    def any_blocks(self, at):
        return np.sort(self.rng.permutation((at + 1) // self.ratio)[: self.kept])

    async def run(self, rows, blocks=None, prompt=False):
        """Writes the rows, (sequence, position), and checks what each sees. Returns the blocks fetched."""
        written = np.array([self.cells(sequence, at) for sequence, at in rows])
        records = [
            (0, at, s * self.entries, cell, at, 0) for (s, at), cell in zip(rows, written, strict=True)
        ]
        self.array(self.metadata.rows, ROW)[: len(rows)], self.array(self.live)[0] = records, len(rows)
        for part, data in enumerate(self.whole):
            where = self.bytes_of(part, written)
            data[where] = self.rng.integers(256, size=where.shape, dtype="u1")
        selected = self.array(self.selected).reshape(JOB_ROWS, -1)
        selected[:] = 0xFFFFFFFF
        if not prompt:
            blocks = blocks or [self.any_blocks(at) for _, at in rows]
            for own, (sequence, at), chosen in zip(selected, rows, blocks, strict=False):
                own[: len(chosen) + 1] = self.cells(sequence, np.r_[chosen, at // self.ratio] * self.ratio)

        await self.rig.submit(self.lists[prompt])
        if prompt:
            wanted = found = self.cells(rows[-1][0], np.arange(rows[-1][1] + 1))
        else:
            listed = selected.ravel() != 0xFFFFFFFF
            wanted, found = (
                (firsts[listed, None].astype(int) + np.arange(self.ratio)).ravel()
                for firsts in (selected.ravel(), self.array(self.results[False][2]))
            )
        for part, data in enumerate(self.whole):
            brought = self.array(self.results[prompt][part], "u1")
            assert np.array_equal(brought[self.bytes_of(part, found)], data[self.bytes_of(part, wanted)])
        return self.tally.take()


@pytest.mark.parametrize(
    ("heads", "kv", "ratio", "kept", "entries", "spare"),
    [(Heads(2, 2, 256, 1), "k8v4", 4, 6, 8, 7), (Heads(1, 1, 32, 1), "fp16", 2, 270, 80, 0)],
    ids=["fewer slots than members", "more blocks than members"],
)
async def test_no_copy_is_stale(rig, rng, heads, kv, ratio, kept, entries, spare):
    bench = await Bench(rig, rng, heads, kv, ratio, kept, entries, spare).bind()
    for start in (0, entries * PAGE - 100, entries * PAGE - 100):
        ends = [start, start // 2]
        for _ in range(8):
            counts = rng.integers(1, 5, 2)
            await bench.run([(s, ends[s] + i) for s in (0, 1) for i in range(counts[s])])
            ends += rng.integers(1, counts + 1)  # the other rows are rejected, and written again
        # Another request gets the pages, and its prompt overwrites blocks that are resident.
        bench.deal_pages()
        for sequence in (0, 1):
            for first in range(0, entries * PAGE - 100, CHUNK):
                chunk = range(first, min(first + CHUNK, entries * PAGE - 100))
                assert await bench.run([(sequence, at) for at in chunk], prompt=True) == 0


async def test_the_fewest_frames_hold_rows_that_share_nothing_and_only_absent_blocks_are_fetched(rig, rng):
    bench = await Bench(rig, rng, Heads(2, 2, 256, 1), "k8v4", 4, 6, 8).bind()
    rows = [(0, 400 + 4 * row) for row in range(JOB_ROWS)]
    first, second = (list(np.arange(start, start + 48).reshape(JOB_ROWS, 6)) for start in (0, 48))
    assert await bench.run(rows, first) == 56
    assert await bench.run(rows, first) == JOB_ROWS  # those written to
    assert await bench.run(rows, second) == 56
    assert await bench.run(rows, [first[0]] * JOB_ROWS) == 6 + JOB_ROWS
    # The row finishes block 100, and chooses it too.
    assert await bench.run([(0, 403)], [np.r_[:5, 100]]) == 1


async def test_blocks_in_frequent_use_outlast_a_stream_of_others(rig, rng):
    bench = await Bench(rig, rng, Heads(2, 2, 256, 1), "k8v4", 4, 6, 8).bind()
    fetched = []
    for turn in range(40):
        await bench.run([(1, 500)], [np.arange(6 * turn, 6 * turn + 6) % 120])
        fetched.append(await bench.run([(0, 500)], [np.arange(6)]))
    # The hand goes round six times. Without second chances each would cost all six blocks.
    assert fetched[0] == 7 and sum(fetched[1:]) <= 39 + 6
