"""Writes conversations that leave the prefix cache to disk, and brings them back when they are wanted.

No answer depends on it. Whatever goes wrong here costs a request the time to read its prompt again.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
import anyio.lowlevel

from strata._deadlines import move_on_after
from strata._tasks import in_thread
from strata.engine.conversations import folder
from strata.engine.conversations.folder import AbandonedError, Folder, Stored
from strata.engine.conversations.header import CHECKSUM, DamagedError, Header
from strata.engine.conversations.memory import CacheMemory, Part
from strata.engine.scheduling.prefix_cache import CacheEntry, PrefixCache, SavedPage, pages_for
from strata.engine.scheduling.prompt import Tokens
from strata.engine.scheduling.request_state import RequestState

logger = logging.getLogger(__name__)

LEAST_TOKENS = 1024  # that a file must spare a prompt. Most side requests are shorter, and never written
DISK_SECONDS = 60.0  # for one conversation's way in either direction, and for all at a shutdown
_LOOK_SECONDS = 2.0  # for the search of the folder
_MOST_JOBS = 64
_READ_THREADS = 8  # for pages; checksums and page faults take longer than the drive


class Archive:
    """Stands behind a prefix cache. `model` returns the fingerprint of the files in use.

    `on_room` is called whenever it has let go of some of the cache's memory. Its owner must close it.
    """

    def __init__(
        self,
        cache: PrefixCache,
        memory: CacheMemory,
        store: Folder,
        model: Callable[[], bytes],
        layout: str,
        on_room: Callable[[], None],
    ) -> None:
        self._cache = cache
        self._memory: CacheMemory | None = memory  # until it is closed
        self._folder = store
        self._model = model
        self._layout = layout
        self._on_room = on_room
        self._jobs: set[asyncio.Task[None]] = set()
        self._writing, self._reading = anyio.Lock(), anyio.Lock()  # a job waits for those before it
        self._has_stalled = False  # if so, the disk is left alone from then on
        self._complaints: set[str] = set()
        cache.on_leave, cache.on_distrust = self.keep, self._forget

    def wants(self, tokens: Tokens) -> bool:
        """Says whether a conversation of these tokens would be written."""
        return len(tokens) >= LEAST_TOKENS and self._takes_jobs

    def keep(self, entry: CacheEntry) -> None:
        """Starts to write a conversation, if it is worth that. Its memory is held meanwhile."""
        if self.wants(entry.tokens):
            self._start(self._write(self._cache.hold(entry), self._model()))

    def keep_all(self) -> None:
        """Starts to write all that the cache has, the most recently used first."""
        for entry in self._cache.entries:
            self.keep(entry)

    async def recall(self, request: RequestState) -> None:
        """Brings a file into the cache, if one has far more of the request's prompt than that does."""
        if not request.cache_prompt or not (most := request.most_cached) or not self._takes_jobs:
            return
        self._cache.retain(request.tokens, most, request.cache_salt, LEAST_TOKENS)
        if most - self._cache.reusable(request.tokens, most, request.cache_salt) < LEAST_TOKENS:
            return
        with move_on_after(_LOOK_SECONDS) as looking:
            found = await in_thread(
                partial(self._find, request.tokens, most, request.cache_salt, self._model())
            )
        if not looking.cancelled_caught and found and self._takes_jobs:
            # The job goes on without a request that is cancelled, since threads are writing to its memory.
            job = self._start(self._read(*found, request))
            with move_on_after(DISK_SECONDS):
                await asyncio.wait([job])

    async def aclose(self) -> None:
        """Waits for the writes that have been started, for as long as a shutdown may take."""
        try:
            if self._jobs:
                with move_on_after(DISK_SECONDS):
                    await asyncio.wait(self._jobs)
        finally:
            for job in self._jobs:
                job.cancel()
            self._memory = None

    @property
    def _takes_jobs(self) -> bool:
        return self._memory is not None and not self._has_stalled and len(self._jobs) < _MOST_JOBS

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        job = asyncio.create_task(work, name="strata conversations")
        self._jobs.add(job)
        job.add_done_callback(self._jobs.discard)
        return job

    async def _write(self, held: CacheEntry, model: bytes) -> None:
        def is_wanted() -> bool:
            return len(held.tokens) > 0  # it is emptied when it is distrusted, or let go

        try:
            async with self._writing:
                if self._memory and is_wanted() and not self._has_stalled:
                    began, (header, parts) = time.monotonic(), self._describe(held, model)
                    with move_on_after(DISK_SECONDS) as writing:
                        await in_thread(partial(self._folder.write, header, parts, self._memory, is_wanted))
                        seconds = time.monotonic() - began
                        logger.info(
                            "kept a conversation of %d tokens on disk in %.1f s", len(header.tokens), seconds
                        )
                    if writing.cancelled_caught:
                        self._give_up()
        except AbandonedError:
            pass
        except OSError as error:
            self._complain(f"a conversation cannot be kept in {self._folder.path}: {error.strerror}")
        finally:
            self._cache.let_go(held)
            self._on_room()

    def _describe(self, entry: CacheEntry, model: bytes) -> tuple[Header, list[Part]]:
        """Returns an entry's header, without checksums, and its parts.

        Of its checkpoints, the first may end a system prompt, and the next turn goes on from one of the last
        two.
        """
        checkpoints = list(dict.fromkeys([*entry.checkpoints[:1], *entry.checkpoints[-2:]]))
        parts: list[Part] = [*entry.pages, *checkpoints]
        header = Header(
            model=model,
            layout=self._layout,
            scope=entry.salt,
            ids=entry.tokens.packed,
            media=entry.tokens.media,
            replaced_at=entry.replaced_at,
            checkpoints=[checkpoint.position for checkpoint in checkpoints],
            checksums=bytes(CHECKSUM.size * len(parts)),
        )
        return header, parts

    def _find(self, prompt: Tokens, most: int, scope: bytes, model: bytes) -> tuple[Stored, int] | None:
        """Returns the file that has the most of a prompt, and how much. It blocks."""
        try:
            stored = self._folder.stored(model, self._layout, scope)
        except OSError:
            return None
        found = ((each, each.header.reusable(prompt, most)) for each in stored)
        return max(
            (pair for pair in found if pair[1] >= LEAST_TOKENS), key=lambda pair: pair[1], default=None
        )

    async def _read(self, stored: Stored, length: int, request: RequestState) -> None:
        """Parks the first `length` tokens of a file in the cache."""
        header = stored.header
        positions = [at for at in header.checkpoints if at <= length]
        async with self._reading:
            if length - self._cache.reusable(request.tokens, length, header.scope) < LEAST_TOKENS:
                return
            while not (entry := self._cache.hold_empty(length, positions, header.scope)):
                if not self._cache.awaits_room:
                    return
                async with self._writing:  # a conversation is being written, to make room
                    await anyio.lowlevel.checkpoint()
            began = time.monotonic()
            try:
                numbers = [*range(pages_for(length)), *range(header.pages, header.pages + len(positions))]
                await self._fill(stored, list(zip(numbers, entry.parts, strict=True)))
                if header.model == self._model():  # or its files have been touched meanwhile
                    self._cache.park(entry, header.tokens.first(length))
                    logger.info(
                        "read a conversation of %d tokens from disk in %.1f s",
                        length,
                        time.monotonic() - began,
                    )
            except DamagedError:
                logger.warning(
                    "%s is damaged, so it is removed, and its conversation is read again", stored.path
                )
                self._start(self._remove(lambda: [stored]))
            except FileNotFoundError:
                pass  # another server has made room
            except OSError as error:
                self._complain(f"a conversation cannot be read from {self._folder.path}: {error.strerror}")
            finally:
                self._cache.let_go(entry)
                self._on_room()

    async def _fill(self, stored: Stored, parts: list[tuple[int, Part]]) -> None:
        """Reads parts into the cache's memory. Unless cancelled, it returns once no thread writes."""
        assert self._memory
        pages = [each for each in parts if isinstance(each[1], SavedPage)]
        length = math.ceil(len(pages) / _READ_THREADS)
        shares = [pages[first : first + length] for first in range(0, len(pages), length)]
        shares += [[state] for state in parts[len(pages) :]]  # each is as large as many pages
        jobs = [partial(folder.read_parts, stored, share, self._memory) for share in shares]
        reading = asyncio.gather(
            *map(in_thread, [*jobs, partial(folder.touch, stored)]), return_exceptions=True
        )
        with move_on_after(DISK_SECONDS):
            await asyncio.wait([reading])
        if not reading.done():
            self._give_up()
        for result in await reading:
            if isinstance(result, BaseException):
                raise result

    def _forget(self, entry: CacheEntry) -> None:
        """Removes the files from which an entry that is suspected of failing the device could have come."""
        tokens, model = entry.tokens, self._model()

        def suspects() -> list[Stored]:
            stored = self._folder.stored(model, self._layout, entry.salt)
            return [each for each in stored if each.header.reusable(tokens, len(tokens)) >= LEAST_TOKENS]

        if self.wants(tokens):
            self._start(self._remove(suspects))

    async def _remove(self, files: Callable[[], list[Stored]]) -> None:
        with move_on_after(_LOOK_SECONDS), suppress(OSError):
            await in_thread(lambda: [*map(folder.remove, files())])

    def _give_up(self) -> None:
        self._has_stalled = True
        self._cache.waits_for_held = False
        self._on_room()
        self._complain(f"{self._folder.path} took over {DISK_SECONDS:g} s, so conversations now stay in RAM")

    def _complain(self, text: str) -> None:
        if text not in self._complaints and len(self._complaints) < _MOST_JOBS:
            self._complaints.add(text)
            logger.warning("%s", text)
