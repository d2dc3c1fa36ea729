import errno
import itertools
import os
import random

import anyio
import numpy as np
import pytest

from strata import ModelChangedError, ModelError
from strata._errors import first_error
from strata._tasks import alongside
from strata.linux import aio, scattered
from strata.ops.ngrams import MAX_NGRAM, NgramTable
from strata.ops.weights import Slab
from strata.weights import cached_table
from strata.weights.direct import DirectReader
from strata.weights.gguf_files.fingerprint import Stamp
from strata.weights.gguf_files.types import BY_NAME
from strata.worker.execution.ngrams import NgramFeed, texts_after, texts_of
from strata.worker.messages import LOOK_BACK, SampledToken, Sampler, SampleRequest, Segment, Window

ROW_BYTES, START, END_OF_TEXT = 90, (5 << 30) + 192, 248044
MULTIPLIERS = [23703573157769, 20109073645365, 8052911324071]


def table_of(sizes, path=None):
    rows = Slab(path, START, BY_NAME["IQ4_NL"], 160, sum(sizes))
    return NgramTable(rows, MULTIPLIERS, [0, *itertools.accumulate(sizes[:-1])], sizes, END_OF_TEXT)


@pytest.fixture
def stored(tmp_path):
    """A table beyond 4 GiB, in a file that ends with its last row."""
    table = table_of([1009, 1013, 1019, 1021], tmp_path / "table")
    data = np.random.default_rng(0).integers(0, 256, (table.rows.rows, ROW_BYTES), np.uint8)
    with table.rows.path.open("wb") as file:
        file.seek(START)
        file.write(data.tobytes())
    return table, data


async def fill(feed, segments):
    count, target = memoryview(bytearray(4)), memoryview(bytearray(4 * ROW_BYTES * 2000))
    async with feed.filling(segments, count, target, lambda: None) as filled:
        at_once = filled.is_set()
        with anyio.fail_after(20):
            await filled.wait()
        rows = np.array(target).reshape(-1, ROW_BYTES)[: count.cast("I")[0]]
    return rows, at_once


def test_the_published_hash():
    extras = [3, 23, 33, 47, 59, 63, 69, 77, 81, 93, 107, 147, 153, 159, 161, 171]
    rows = table_of([20_000_000 + extra for extra in extras]).rows_for([], [248045, 846, 198])
    assert rows[:, [0, 15]].tolist() == [[13981229, 312970430], [4908448, 308659387], [4582007, 317942745]]


@pytest.mark.parametrize("seed", range(10))
def test_rows_depend_on_no_cut_and_on_nothing_before_an_end_of_text(seed):
    rng, table = random.Random(seed), table_of([10**7 + 19, 10**7 + 79])
    tokens = [END_OF_TEXT if rng.random() < 0.2 else rng.randrange(248_320) for _ in range(40)]
    whole = table.rows_for([], tokens)
    assert [table.rows_of_last(tokens[: end + 1]) for end in range(40)] == whole.tolist()
    assert LOOK_BACK >= MAX_NGRAM - 1
    for cut in range(1, 40):
        assert np.array_equal(table.rows_for(tokens[:cut][-LOOK_BACK:], tokens[cut:]), whole[cut:])
        fresh = np.array_equal(table.rows_for([], tokens[cut:]), whole[cut:])
        assert fresh == (tokens[cut - 1] == END_OF_TEXT)


@pytest.mark.parametrize("cache_bytes", [0, 5000, 1 << 20])
async def test_any_cache_gives_the_stored_rows(stored, cache_bytes):
    table, data = stored
    rng = random.Random(cache_bytes)
    with DirectReader() as reader:
        feed = NgramFeed(table, reader, cache_bytes)
        for length in (1, 900, 3, 70, 1):
            texts = [rng.choices(range(30), k=length + 9) for _ in range(2)]
            segments = [Segment(0, 2, text[2:-7], 0, [], text[:2], text[-7:]) for text in texts]
            numbers = np.concatenate([table.rows_for([], text)[2:-7] for text in texts])
            assert np.array_equal((await fill(feed, segments))[0], data[numbers.ravel()])


async def test_the_next_chunk_is_read_ahead(stored):
    table, data = stored
    text = list(range(200))
    with DirectReader() as reader:
        feed = NgramFeed(table, reader)
        _, first_at_once = await fill(feed, [Segment(0, 0, text[:100], 0, [], [], text[100:])])
        os.truncate(table.rows.path, 0)
        rows, at_once = await fill(feed, [Segment(0, 100, text[100:], 0, [], text[93:100])])
    assert (first_at_once, at_once) == (False, True)
    assert np.array_equal(rows, data[table.rows_for([], text)[100:].ravel()])


@pytest.mark.parametrize("turns", [0, 1, 3, 10, 40])
@pytest.mark.parametrize("guess", ["right", "wrong"])
async def test_no_row_is_read_twice_whenever_the_expected_prompt_comes(stored, monkeypatch, turns, guess):
    table, data = stored
    text, asked, gather = list(range(500)), [], DirectReader.gather
    monkeypatch.setattr(DirectReader, "gather", lambda *given: asked.append(set(given[2])) or gather(*given))
    with DirectReader() as reader:
        feed = NgramFeed(table, reader)
        async with alongside(feed.read_expected):
            feed.expect(text if guess == "right" else text[::-1])
            for _ in range(turns):
                await anyio.lowlevel.checkpoint()
            rows, _ = await fill(feed, [Segment(0, 0, text, 0, [])])
    assert np.array_equal(rows, data[table.rows_for([], text).ravel()])
    assert sum(map(len, asked)) == len(set.union(*asked))


async def test_a_failed_read_of_expected_rows_is_left_to_the_window_that_needs_them(stored):
    table, _ = stored
    os.truncate(table.rows.path, 0)
    with DirectReader() as reader, anyio.fail_after(20):
        feed = NgramFeed(table, reader)
        async with alongside(feed.read_expected):
            feed.expect([1, 2, 3])
            while feed._expects.is_set() or feed._reading.locked():  # noqa: ASYNC110
                await anyio.sleep(0.001)
        with pytest.raises(Exception) as raised:
            await fill(feed, [Segment(0, 0, [1, 2, 3], 0, [])])
    assert "ends before byte" in str(first_error(raised.value))


async def test_the_last_row_is_read_and_a_cut_file_is_named(stored):
    table, data = stored
    path, last = table.rows.path, np.array([START + data.nbytes - ROW_BYTES])
    with DirectReader() as reader:
        assert np.array_equal(await reader.gather(path, last, ROW_BYTES), data[-1:])
        os.truncate(path, START + data.nbytes - 1)
        with pytest.raises(ModelError, match=f"{path} ends before byte {START + data.nbytes:,}"):
            await reader.gather(path, last, ROW_BYTES)


@pytest.mark.parametrize("burst", [False, True])
async def test_a_read_error_is_named(stored, monkeypatch, burst):
    path, offsets = stored[0].rows.path, START + np.arange(5)
    wait = scattered.Scatterer.wait

    def failing(self, seconds):
        ended = wait(self, seconds)
        self._events["result"][0] = -errno.EIO
        return ended

    monkeypatch.setattr(scattered.Scatterer, "wait", failing)
    with (
        DirectReader() as reader,
        pytest.raises(ModelError, match=r"cannot read .*table: Input/output error"),
    ):
        if burst:
            await reader.finish_burst(reader.start_burst(path, offsets.tolist(), ROW_BYTES), spin=True)
        else:
            await reader.gather(path, offsets, ROW_BYTES)


@pytest.mark.parametrize(("code", "remedy"), [(errno.EAGAIN, "fs.aio-max-nr"), (errno.EPERM, "container")])
async def test_rows_are_read_on_threads_where_io_setup_is_refused(stored, monkeypatch, caplog, code, remedy):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(aio, "io_setup", refuse)
    table, data = stored
    path, few = table.rows.path, [len(data) - 1, 7, 3000, 7]
    with DirectReader() as reader:
        every_row = START + ROW_BYTES * np.arange(len(data))
        assert np.array_equal(await reader.gather(path, every_row, ROW_BYTES), data)
        burst = reader.start_burst(path, every_row[few].tolist(), ROW_BYTES)
        assert await reader.finish_burst(burst, spin=True) == [data[row].tobytes() for row in few]
        os.truncate(path, START + data.nbytes - 1)
        with pytest.raises(ModelError, match="ends before byte"):
            await reader.gather(path, every_row[-1:], ROW_BYTES)
    (warning,) = caplog.messages
    assert f"io_setup: {os.strerror(code)}" in warning and remedy in warning
    assert str(path) not in warning


async def test_a_burst_that_never_lands_ends_at_the_deadline(stored, monkeypatch):
    monkeypatch.setattr(scattered.Scatterer, "wait", lambda *_: False)
    with DirectReader(deadline=0.05) as reader, pytest.raises(ModelError, match=r"more than 0\.05 s"):
        await reader.finish_burst(reader.start_burst(stored[0].rows.path, [START], 8), spin=True)


@pytest.mark.parametrize("count", [1, 300, 700, 9000])
async def test_sparse_and_dense_rows_are_gathered_in_few_reads(tmp_path, monkeypatch, count):
    rng, path = np.random.default_rng(count), tmp_path / "table"
    data = rng.integers(0, 256, (200_000, ROW_BYTES), np.uint8)
    path.write_bytes(data.tobytes())
    numbers, reads, submit = (
        np.sort(rng.choice(len(data), count, replace=False)),
        [],
        scattered.Scatterer._read_batch,
    )
    monkeypatch.setattr(
        scattered.Scatterer, "_read_batch", lambda *args: reads.extend(args[1]) or submit(*args)
    )
    with DirectReader() as reader:
        assert np.array_equal(await reader.gather(path, numbers * ROW_BYTES, ROW_BYTES), data[numbers])
    assert len(reads) <= min(count, 500)


@pytest.mark.parametrize("cache_bytes", [0, 1 << 20])
@pytest.mark.parametrize("spin", [False, True])
async def test_a_few_tokens_get_their_rows_whatever_was_begun_before(stored, cache_bytes, spin):
    table, data = stored
    rng = random.Random(0)
    count, target = memoryview(bytearray(4)), memoryview(bytearray(4 * ROW_BYTES * 8))
    with DirectReader() as reader:
        feed = NgramFeed(table, reader, cache_bytes)
        for _ in range(60):
            earlier, tokens = (
                rng.choices([1, 2, END_OF_TEXT], k=rng.randrange(least, 8)) for least in (0, 1)
            )
            segments = [Segment(0, len(earlier), tokens, 0, [], earlier)]
            for _ in range(rng.randrange(4)):  # some of its tokens, all of them, or others besides
                guessed = [[5, 6, rng.randrange(99)]] * rng.randrange(2)
                await feed.begin(texts_of(segments)[: rng.randrange(9)] + guessed)
            await feed.fill(segments, count, target, spin)
            await anyio.lowlevel.checkpoint()
            rows = np.array(target).reshape(-1, ROW_BYTES)[: count.cast("I")[0]]
            assert np.array_equal(rows, data[table.rows_for(earlier, tokens).ravel()])


async def in_page_cache(table, reader, share=1.0):
    feed = NgramFeed(table, reader, 0, page_cached=int(share * table.rows.nbytes))
    with anyio.fail_after(20):
        await anyio.to_thread.run_sync(feed._in_ram._filler.join)
    if not feed._in_ram.is_ready:
        pytest.skip("this file system cannot read without waiting")
    return feed


def drop_from_page_cache(table, share=1.0):
    with table.rows.path.open("rb") as file:
        os.fsync(file)
        os.posix_fadvise(
            file.fileno(), 0, START + int(share * table.rows.nbytes) + 8192, os.POSIX_FADV_DONTNEED
        )


async def check_rows(feed, table, data, length):
    tokens = random.Random(length).choices(range(10_000), k=length)
    segments = [Segment(0, 0, tokens, 0, [])]
    if feed.is_few(length):
        count, target = memoryview(bytearray(4)), memoryview(bytearray(4 * ROW_BYTES * length))
        await feed.fill(segments, count, target, False)
        rows = np.array(target).reshape(-1, ROW_BYTES)
    else:
        rows, _ = await fill(feed, segments)
    assert np.array_equal(rows, data[table.rows_for([], tokens).ravel()])


@pytest.mark.parametrize("length", [1, 8, 32, 300, 1500])
async def test_no_window_waits_for_the_drive_once_the_page_cache_has_the_table(stored, monkeypatch, length):
    table, data = stored
    drop_from_page_cache(table)
    with DirectReader() as reader:
        feed = await in_page_cache(table, reader)
        for name in ("gather", "start_burst"):
            monkeypatch.delattr(DirectReader, name)
        await check_rows(feed, table, data, length)


@pytest.mark.parametrize("length", [3, 300, 1500])
async def test_rows_that_linux_has_dropped_come_from_the_drive(stored, length):
    table, data = stored
    with DirectReader() as reader:
        feed = await in_page_cache(table, reader)
        drop_from_page_cache(table, 0.4)
        await check_rows(feed, table, data, length)


@pytest.mark.parametrize("length", [3, 1500])
async def test_the_drive_is_asked_only_for_the_part_that_ram_has_no_room_for(stored, monkeypatch, length):
    table, data = stored
    asked = []
    for name in ("gather", "start_burst"):

        def noting(reader, path, offsets, *rest, read=getattr(DirectReader, name)):  # noqa: B008
            asked.extend(offsets)
            return read(reader, path, offsets, *rest)

        monkeypatch.setattr(DirectReader, name, noting)
    with DirectReader() as reader:
        feed = await in_page_cache(table, reader, 0.6)
        await check_rows(feed, table, data, length)
        assert feed.needs_drive and feed._in_ram.is_ready
    assert min(asked) + ROW_BYTES > START + 0.6 * data.nbytes


async def test_the_page_cache_is_given_up_once_it_lacks_most_rows(stored, monkeypatch):
    table, data = stored
    with DirectReader() as reader:
        feed = await in_page_cache(table, reader)
        monkeypatch.setattr(cached_table, "read_cached", lambda *given: np.zeros(len(given[-1]), bool))
        await check_rows(feed, table, data, 1500)
        assert feed.needs_drive


@pytest.mark.parametrize("length", [1, 300])
async def test_a_table_that_changes_in_the_page_cache_gives_no_rows(stored, length):
    table, data = stored
    path = table.rows.path
    with DirectReader(stamps={path: Stamp.of(path.stat())}) as reader:
        feed = await in_page_cache(table, reader)
        os.truncate(path, START + data.nbytes + 1)
        with pytest.raises(Exception) as raised:
            await check_rows(feed, table, data, length)
    assert isinstance(first_error(raised.value), ModelChangedError)


def choosing(*tokens):
    return [SampledToken(token, 0.0, []) for token in tokens]


def test_each_span_is_expected_to_go_on_after_the_drafts_that_stood():
    earlier = list(range(100, 100 + LOOK_BACK))
    segments = [
        Segment(0, 50, [1, 2, 3], 0, [], earlier, drafted=2),
        Segment(1, 0, [4], 0, []),
        Segment(2, 0, [5], 0, []),
    ]
    window = Window(False, segments, [SampleRequest(row, Sampler()) for row in (0, 1, 2, 4)])
    assert texts_after(window, choosing(2, 9, 8, 7), []) == [[*earlier[2:], 1, 2, 9], [5, 7]]
    guesses = [[], [], [(6, 0.5), (4, 0.5)]]
    assert texts_after(window, choosing(2, 9, 8, 7), guesses)[1:] == [[5, 7], [5, 7, 6], [5, 7, 6, 4]]
    assert texts_after(Window(False, segments, []), [], []) == []


@pytest.mark.parametrize(("forced", "expected"), [(None, [[1, 2, 3]]), (3, [])])
def test_a_prompt_is_expected_to_go_on_once_it_has_chosen(forced, expected):
    window = Window(True, [Segment(0, 0, [1, 2], 0, [])], [SampleRequest(1, Sampler(), forced=forced)])
    assert texts_after(window, choosing(3), []) == expected
