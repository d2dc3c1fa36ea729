"""Helpers for tests that drive `strata.Engine`."""

import contextlib
import os
from pathlib import Path

import anyio

import strata


async def collect(generation):
    return [event async for event in generation]


def ids(events):
    return [event.id for event in events if isinstance(event, strata.Token)]


def text(events):
    return "".join(event.text for event in events if isinstance(event, strata.Token | strata.Done))


async def eventually(condition, seconds=60):
    """Wait until `condition()` is true, and return its value."""
    with anyio.fail_after(seconds):
        while not (value := condition()):  # noqa: ASYNC110
            await anyio.sleep(0.01)
    return value


def _processes():
    """(pid, state, parent) of every process."""
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, parent = path.read_text().rpartition(")")[2].split()[:2]
            yield int(path.parent.name), state, int(parent)


def children(of=None):
    """Child processes, unreaped ones included."""
    return {pid for pid, _, parent in _processes() if parent == (of or os.getpid())}


def is_running(process):
    return any(pid == process and state != "Z" for pid, state, _ in _processes())


def open_descriptors():
    return len(list(Path("/proc/self/fd").iterdir()))
