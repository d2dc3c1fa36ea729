"""Made-up conversations of a split with two stages, whose every byte follows from a seed.

As a program, given a folder and a seed, it writes ever longer turns of one, and prints their lengths.
"""

import itertools
import os
import random
import sys
from pathlib import Path

from strata.engine.conversations.folder import Folder, read_parts
from strata.engine.conversations.header import DamagedError, Header
from strata.engine.conversations.memory import CacheMemory
from strata.engine.scheduling.prefix_cache import Checkpoint, SavedPage, pages_for
from strata.engine.scheduling.prompt import Tokens
from strata.linux.memory import memfd_create

MODEL = b"model"
_RECORDS, _STATE_UNITS = [(0, 20_000), (16_384, 10_000)], 2


class Shelf:
    def __init__(self, path, most_bytes=1 << 30):
        self.folder = Folder(Path(path), most_bytes)
        descriptors = [memfd_create("cache") for _ in _RECORDS]
        self._memory = CacheMemory(descriptors, _RECORDS, _STATE_UNITS)
        for descriptor in descriptors:
            os.close(descriptor)

    def write(self, seed, tokens, is_wanted=lambda: True):
        parts, rng = self._parts(tokens), random.Random(seed)
        for descriptor, offset, nbytes in self._pieces(parts):
            os.pwrite(descriptor, rng.randbytes(nbytes), offset)
        ids = Tokens([seed] * tokens).packed
        header = Header(MODEL, "layout", b"", ids, (), tokens, [tokens], bytes(4 * len(parts)))
        self.folder.write(header, parts, self._memory, is_wanted)

    def stored(self):
        return self.folder.stored(MODEL, "layout", b"")

    def seed_of(self, stored):
        return stored.header.tokens.between(0, 1)[0]

    def is_whole(self, stored):
        """Whether it can be read. If so, it must have the right bytes."""
        parts, rng = self._parts(len(stored.header.tokens), first_unit=7), random.Random(self.seed_of(stored))
        try:
            read_parts(stored, list(enumerate(parts)), self._memory)
        except DamagedError:
            return False
        for descriptor, offset, nbytes in self._pieces(parts):
            assert os.pread(descriptor, nbytes, offset) == rng.randbytes(nbytes)
        return True

    def _parts(self, tokens, first_unit=0):
        pages = [SavedPage([first_unit + _STATE_UNITS + at]) for at in reversed(range(pages_for(tokens)))]
        return [*pages, Checkpoint([first_unit + 1, first_unit], tokens)]

    def _pieces(self, parts):
        return [piece for part in parts for piece in self._memory.pieces(part)]


if __name__ == "__main__":
    shelf = Shelf(sys.argv[1])
    for length in itertools.islice(itertools.count(2000, 10), 2000):
        shelf.write(int(sys.argv[2]), length)
        print(length, flush=True)
