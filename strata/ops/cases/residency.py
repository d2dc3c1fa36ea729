"""Cases for a KV cache's ways to and from host memory: resident pages, and parked conversations."""

from functools import partial

import numpy as np

from strata.ops.attention import Cache, Heads, Selection
from strata.ops.builder import given
from strata.ops.cases.attention import FLASH_NEXT, ShuffledPages, Where
from strata.ops.cases.case import Case
from strata.ops.cases.formulas import Array
from strata.ops.cases.verdict import Measure, exactly
from strata.ops.parking import Record, clear
from strata.ops.program import Copy, Kind, Storage
from strata.ops.records import JOB_ROWS, PAGE
from strata.ops.residency import Residency, fetch_counter, least_positions

_RATIO, _KEPT, _ENTRIES = 4, 6, 4

_PLACES = 4
# Bytes of one place: less than a work-group, unequal shares of several, and a cache on the host.
_PARTS = [(48, Kind.STATE), ((1 << 20) + 48, Kind.STATE), (4112, Kind.HOST)]


def bytes_of(heads: Heads, kv: str, part: int, cells: Array) -> Array:
    """Returns where these cells' codes and scales lie, in keys (0) or values (1)."""
    page = Cache(0, heads, 1, kv)
    codes = heads.size * page.bits[part] // 8
    entry = (page.keys, page.values)[part].nbytes // (PAGE * heads.kv_count)
    cells, each = cells[:, None, None], np.arange(heads.kv_count)[:, None]
    start, place = (cells // PAGE * heads.kv_count + each) * PAGE * entry, cells % PAGE
    scales = PAGE * codes + place * (entry - codes) + np.arange(entry - codes)
    return np.asarray(start + np.concatenate([place * codes + np.arange(codes), scales], axis=2))


def windows(case: Case, kv: str) -> None:
    """Checks a prompt, then decode windows that write to resident blocks and select more than fits."""
    rng, pages, where = case.rng, ShuffledPages(case.rng, _ENTRIES), partial(bytes_of, FLASH_NEXT, kv)
    positions = least_positions(_RATIO, _KEPT)
    residency = Residency(0, FLASH_NEXT, 2 * _ENTRIES, kv, positions, _RATIO, fetch_counter())
    on_host = residency.whole.keys, residency.whole.values
    whole = [rng.integers(256, size=storage.nbytes, dtype=np.uint8) for storage in on_host]

    def in_blocks(part: int, data: Array, firsts: Array) -> Array:
        cells = (firsts.reshape(-1, 1).astype(int) + np.arange(_RATIO)).ravel()
        return data.take(where(part, cells), mode="clip")  # a faulty kernel may name any cell

    def measure(part: int, wanted: Array, brought: Array, firsts: Array) -> list[Measure]:
        return [exactly(np.array_equal(in_blocks(part, brought, firsts), wanted))]

    def window(rows: Where, firsts: Array, *, prompt: bool) -> None:
        """`firsts` has the first cell of each block that must be brought."""
        for part, data in enumerate(whole):
            written = where(part, np.array([pages.cell(*row) for row in rows]))
            data[written] = rng.integers(256, size=written.shape, dtype=np.uint8)
            case.commands.append(Copy(on_host[part].at(), given(data)))
        builder, places = case.builder(len(rows), prompt=prompt), pages.metadata(rows)
        residency.forget(builder, places)
        cache, placed = residency.bring(builder, places, Selection(given(firsts, "<u4"), _RATIO, _KEPT))
        for part, storage in enumerate((cache.keys, cache.values)):
            wanted = in_blocks(part, whole[part], firsts)
            case.judge(partial(measure, part, wanted), (storage.at(), "u1"), (placed.cells, "<u4"))

    window([(1, at) for at in range(100, 200)], pages.cell(1, np.arange(0, 200, _RATIO)), prompt=True)
    for start in (201, 202, 205):
        rows = [(sequence, start + at) for sequence in (0, 1) for at in range(JOB_ROWS // 2)]
        blocks = [np.append(np.sort(rng.permutation(50)[:_KEPT]), at // _RATIO) for _, at in rows]
        firsts = [pages.cell(s, _RATIO * own) for (s, _), own in zip(rows, blocks, strict=True)]
        window(rows, np.array(firsts), prompt=False)


def there_and_back(case: Case) -> None:
    """Checks that records go to host memory and come back to other places, and nothing else changes."""
    parts = [case.rng.integers(256, size=(_PLACES, nbytes), dtype=np.uint8) for nbytes, _ in _PARTS]
    storages = [
        Storage("kept", part.nbytes, kind, part.tobytes())
        for part, (_, kind) in zip(parts, _PARTS, strict=True)
    ]
    record, builder = Record(storages, _PLACES), case.builder(3, 2)
    records = Storage("records", builder.rows * record.nbytes, Kind.HOST).at()

    record.carry(builder, records, given([3, 1, 0], "<u4"), back=False)
    untouched = np.full(record.nbytes, 0xFF, np.uint8)
    case.expect_exactly(records, np.vstack([np.hstack(parts)[[3, 1]], untouched]))

    record.carry(builder, records, given([2, 3, 0], "<u4"), back=True)
    for storage, part in zip(storages, parts, strict=True):
        case.expect_exactly(storage.at(), part[[0, 1, 3, 1]])

    record.duplicate(builder, given([1, 3, 0], "<u4"), given([2, 0, 3], "<u4"))
    for storage, part in zip(storages, parts, strict=True):
        case.expect_exactly(storage.at(), part[[0, 3, 3, 0]])

    clear(builder, storages[1])
    case.expect_exactly(storages[1].at(), np.zeros_like(parts[1]))
