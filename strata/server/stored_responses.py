"""Keeps the latest responses in RAM, for `previous_response_id` and `item_reference`. No I/O."""

import reprlib
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

import strata

MOST_BYTES = 256 << 20
_ENTRY_BYTES = 512  # what an entry counts for beyond its JSON, so that small ones are bounded too

_Item = dict[str, Any]
_Key = tuple[str, str]  # the owner of an API key, and a response's id


class _Entry(NamedTuple):
    """One response."""

    previous: str | None
    given: bytes  # the JSON of the items that its request added
    output: dict[str, bytes]  # that of each item of its own, by id

    @property
    def nbytes(self) -> int:
        return len(self.given) + sum(map(len, self.output.values())) + _ENTRY_BYTES


class StoredResponses:
    """Forgets those that were used least recently. Each is private to its owner. Threads may share it."""

    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self._most_bytes = most_bytes
        self._entries: OrderedDict[_Key, _Entry] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def keep(
        self, owner: str, previous: str | None, given: bytes, response_id: str, output: Sequence[_Item]
    ) -> None:
        entry = _Entry(previous, given, {item["id"]: msgspec.json.encode(item) for item in output})
        with self._lock:
            if entry.nbytes > self._most_bytes:
                return
            self._entries[owner, response_id] = entry
            self._bytes += entry.nbytes
            list(self._chain(owner, response_id))  # it is of no use without those before it
            while self._bytes > self._most_bytes:
                self._bytes -= self._entries.popitem(last=False)[1].nbytes

    def conversation(self, owner: str, response_id: str) -> list[_Item]:
        """All items up to the end of a response. Raises RequestError if any is not kept."""
        with self._lock:
            chain = list(self._chain(owner, response_id))
        if not chain or chain[-1].previous:
            raise _not_kept(f"`previous_response_id` {reprlib.repr(response_id)}")
        return [
            item
            for entry in reversed(chain)
            for item in (*msgspec.json.decode(entry.given), *map(msgspec.json.decode, entry.output.values()))
        ]

    def resolved(self, owner: str, items: Sequence[_Item]) -> list[_Item]:
        """`items`, with each reference replaced by what it names. Raises RequestError."""
        resolved, nbytes = list(items), 0
        for index, item in enumerate(items):
            if item.get("type") != "item_reference" and item.keys() != {"id"}:
                continue
            item_id = str(item.get("id"))  # as `ResponseWriter` makes them: a kind, the response, a number
            with self._lock:
                entry = self._used((owner, "resp_" + item_id.partition("_")[2].partition("_")[0]))
            if entry is None or item_id not in entry.output:
                raise _not_kept(f"`input[{index}]`")
            if (nbytes := nbytes + len(entry.output[item_id])) > self._most_bytes // 8:
                raise strata.RequestError("the items that `input` refers to are too large; send fewer")
            resolved[index] = msgspec.json.decode(entry.output[item_id])
        return resolved

    def _chain(self, owner: str, response_id: str | None) -> Iterator[_Entry]:
        """A response and those before it, as far as they are kept. The first will be forgotten last."""
        while response_id and (entry := self._used((owner, response_id))):
            yield entry
            response_id = entry.previous

    def _used(self, key: _Key) -> _Entry | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)


def _not_kept(what: str) -> strata.RequestError:
    return strata.RequestError(
        f"{what} names a response that this server does not keep, or no longer; send the conversation in full"
    )
