"""Files of conversations: what is kept, what gives way, and what damage, a kill or a full disk costs."""

import errno
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from strata.engine.conversations import folder, header
from strata.engine.conversations.folder import Folder
from tests.support import stored_conversations
from tests.support.stored_conversations import MODEL, Shelf

MIB = 1 << 20


@pytest.fixture
def shelf(kept_conversations):
    return Shelf(kept_conversations)


def test_a_conversation_comes_back_whole_and_only_its_owner_can_read_it(shelf):
    shelf.write(1, 200)
    (stored,) = shelf.stored()
    assert shelf.is_whole(stored) and len(stored.header.tokens) == 200
    assert [stat.S_IMODE(path.stat().st_mode) for path in (stored.path, stored.path.parent)] == [0o600, 0o700]


def test_it_is_found_only_by_its_own_model_layout_and_scope(shelf):
    shelf.write(1, 200)
    for identity in (b"other", "layout", b""), (MODEL, "other", b""), (MODEL, "layout", b"other"):
        assert Folder(shelf.folder.path, MIB).stored(*identity) == []
    assert len(shelf.stored()) == 1


def test_a_later_turn_replaces_an_earlier_one_and_the_same_is_not_written_twice(shelf):
    for seed, tokens in (1, 200), (2, 200), (1, 300):
        shelf.write(seed, tokens)
    paths = {each.path for each in shelf.stored()}
    assert sorted(len(each.header.tokens) for each in shelf.stored()) == [200, 300]
    shelf.write(1, 300)
    assert {each.path for each in shelf.stored()} == paths


def test_the_least_recently_used_give_way_to_the_cap_but_not_to_one_that_cannot_fit(kept_conversations):
    shelf = Shelf(kept_conversations, most_bytes=MIB)
    for seed in range(3):
        shelf.write(seed, 1000)  # 0.3 MiB
        (newest,) = (each for each in shelf.stored() if shelf.seed_of(each) == seed)
        os.utime(newest.path, (0, [3, 1, 2][seed]))
    shelf.write(3, 1000)
    with pytest.raises(OSError, match="more than conversation_disk_mib"):
        shelf.write(4, 9000)
    assert sorted(map(shelf.seed_of, shelf.stored())) == [0, 2, 3]


@pytest.mark.parametrize("seed", range(40))
def test_a_file_that_is_cut_or_has_any_bit_changed_is_never_taken_for_whole(shelf, seed):
    shelf.write(1, 200)
    (stored,), rng = shelf.stored(), random.Random(seed)
    data = bytearray(stored.path.read_bytes())
    at = rng.randrange(rng.choice([header.PREFIX.size, stored.start, len(data)]))
    data[at] ^= 1 << rng.randrange(8)
    stored.path.write_bytes(data[:at] if seed % 2 else data)
    fresh = Shelf(shelf.folder.path)
    assert not any(map(fresh.is_whole, fresh.stored()))


def test_a_later_releases_file_is_left_alone(shelf, monkeypatch):
    monkeypatch.setattr(header, "VERSION", header.VERSION + 1)
    shelf.write(1, 200)
    monkeypatch.undo()
    assert Shelf(shelf.folder.path).stored() == [] and len(list(shelf.folder.path.iterdir())) == 1


@pytest.mark.parametrize("foreseen", [False, True])
def test_a_full_disk_loses_only_the_conversation_being_written(shelf, monkeypatch, foreseen):
    def refuse(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    shelf.write(1, 200)
    before = set(shelf.folder.path.iterdir())
    if foreseen:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100 * MIB))
    else:
        monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(OSError, match="nearly full" if foreseen else "No space"):
        shelf.write(1, 300)
    assert set(shelf.folder.path.iterdir()) == before and all(map(shelf.is_whole, shelf.stored()))


def test_a_file_whose_memory_was_taken_back_meanwhile_is_not_kept(shelf):
    with pytest.raises(folder.AbandonedError):
        shelf.write(1, 200, is_wanted=iter([True, False]).__next__)
    assert not list(shelf.folder.path.iterdir())


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 8))])
def test_two_writers_that_are_killed_at_random_moments_lose_only_what_they_were_writing(shelf, seed):
    """Each makes one conversation longer and longer, and prints each length once it is kept."""
    command, rng = (
        [sys.executable, "-m", stored_conversations.__name__, shelf.folder.path],
        random.Random(seed),
    )
    writers = [subprocess.Popen([*command, str(own)], stdout=subprocess.PIPE) for own in (1, 2)]
    lines = [writer.stdout.readline() for writer in writers]
    kept = []
    for writer, first in zip(writers, lines, strict=True):
        time.sleep(rng.uniform(0, 0.1))
        writer.send_signal(signal.SIGKILL)
        kept.append(int((first + writer.communicate(timeout=60)[0]).split()[-1]))
    stored = shelf.stored()
    assert all(map(shelf.is_whole, stored))
    for own, length in enumerate(kept, 1):
        assert max(len(each.header.tokens) for each in stored if shelf.seed_of(each) == own) >= length
