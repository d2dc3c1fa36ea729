"""A request's prompt, and the packed text that the prefix cache and the drafts compare and search."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

_ID_BYTES = 4


@dataclass(frozen=True, slots=True)
class MediaItem:
    """Content other than text, such as an image, for which a prompt has only placeholder ids.

    Two items of one size have equal ids, so the digest must cover all else that the model sees of the item.
    """

    start: int  # the position of its first placeholder
    length: int  # in positions
    digest: bytes


@dataclass(frozen=True, slots=True)
class PromptImage:
    """An image of a prompt, with what is needed to encode it again."""

    data: bytes = field(repr=False)  # its file
    key: bytes  # images with one key may share their rows
    cells: Sequence[int] = field(repr=False)  # the position of each of its rows, rising
    columns: int = (
        0  # of rows in a line, if rope has axes for images. All its rows then have one rope position
    )

    @property
    def saved_positions(self) -> int:
        """How many rope positions it takes fewer than it has rows."""
        return len(self.cells) - max(self.columns, len(self.cells) // self.columns) if self.columns else 0


@dataclass(frozen=True, slots=True)
class Prompt:
    """What the model reads before it generates: an id for each position, and the media behind some ids."""

    ids: list[int]
    media: tuple[MediaItem, ...] = ()  # in order of position
    images: tuple[PromptImage, ...] = ()  # likewise

    def __post_init__(self) -> None:
        end = 0
        for item in self.media:
            if item.start < end or item.length < 1 or item.start + item.length > len(self.ids):
                raise ValueError("media items must lie inside the prompt, in order, without overlapping")
            end = item.start + item.length

    def __len__(self) -> int:
        return len(self.ids)

    def images_between(self, start: int, end: int) -> list[PromptImage]:
        """Returns the images that reach into these positions."""
        return [image for image in self.images if image.cells[0] < end and start <= image.cells[-1]]

    def rope_lag(self, position: int) -> int:
        """Returns the rope positions that the images which end before this position have saved."""
        return sum(image.saved_positions for image in self.images if image.cells[-1] < position)


class Tokens:
    """A growing text and its media items, which together are the prefix cache's key.

    The ids are packed as bytes, so that a long text is compared and searched at the speed of C.
    """

    def __init__(self, ids: Sequence[int] = (), media: tuple[MediaItem, ...] = ()) -> None:
        self._data = bytearray()
        self.media = media
        self.extend(ids)

    def __len__(self) -> int:
        return len(self._data) // _ID_BYTES

    @property
    def packed(self) -> bytes:
        """The ids, as uint32."""
        return bytes(self._data)

    def extend(self, ids: Sequence[int]) -> None:
        self._data += struct.pack(f"{len(ids)}I", *ids)

    def between(self, start: int, end: int) -> list[int]:
        """Returns the ids from `start` up to `end`, leaving out positions that do not exist."""
        return memoryview(self._data[_ID_BYTES * max(start, 0) : _ID_BYTES * end]).cast("I").tolist()

    def text_length(self, start: int, most: int) -> int:
        """Returns how many positions from `start` on come before any media item, up to `most`."""
        following = next((item for item in self.media if item.start + item.length > start), None)
        return min(most, max(following.start - start, 0)) if following else most

    def first(self, count: int) -> "Tokens":
        """Returns a copy of the first `count` positions, with the media items that begin among them."""
        prefix = Tokens(media=tuple(item for item in self.media if item.start < count))
        prefix._data = self._data[: _ID_BYTES * count]
        return prefix

    def shared(self, other: "Tokens") -> int:
        """Returns the length of the common prefix, which ends at the first id or media item that differs."""
        low, high = 0, min(len(self), len(other))
        for mine, theirs in zip_longest(self.media, other.media):
            if mine != theirs:
                high = min(high, *(item.start for item in (mine, theirs) if item))
                break
        while low < high:
            middle = (low + high + 1) // 2
            if self._data.startswith(other._data[_ID_BYTES * low : _ID_BYTES * middle], _ID_BYTES * low):
                low = middle
            else:
                high = middle - 1
        return low

    def find_ending(self, length: int, latest: int) -> int | None:
        """Returns the last position up to `latest` that follows a repeat of the last `length` ids."""
        if length > latest:
            return None
        ending, limit = self._data[-_ID_BYTES * length :], _ID_BYTES * latest
        while (start := self._data.rfind(ending, 0, limit)) >= 0:
            if start % _ID_BYTES == 0:
                return start // _ID_BYTES + length
            limit = start + len(ending) - 1  # the bytes matched across the borders of ids
        return None
