"""Decides where encoded images lie in the workers' memory, and what a chunk is told of its own. No I/O."""

from collections import OrderedDict
from collections.abc import Sequence

from strata.engine.scheduling.prompt import Prompt, PromptImage
from strata.worker.messages import ImageRow, ImageRows


class ImageCache:
    """The places of the latest images' rows, of which there are `capacity`. The least recently used give way.

    An image counts from the planning of its encoding, since windows run in order. Workers offer enough places
    that no image of a chunk in flight is ever the least recently used.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._unused = 0  # the first place that nothing has had yet
        self._free: list[int] = []
        self._places: OrderedDict[bytes, list[int]] = OrderedDict()

    def first_absent(self, images: Sequence[PromptImage]) -> PromptImage | None:
        """Counts these images as used, and returns the first that has yet to be encoded."""
        for image in images:
            if image.key in self._places:
                self._places.move_to_end(image.key)
        return next((image for image in images if image.key not in self._places), None)

    def admit(self, image: PromptImage) -> list[int]:
        """Returns the places for an image's rows."""
        count = len(image.cells)
        fresh = min(max(count - len(self._free), 0), self._capacity - self._unused)
        self._free += range(self._unused, self._unused + fresh)
        self._unused += fresh
        while len(self._free) < count:
            self._free += self._places.popitem(last=False)[1]
        self._places[image.key], self._free = self._free[:count], self._free[count:]
        return self._places[image.key]

    def rows_of(self, prompt: Prompt, start: int, end: int) -> ImageRows | None:
        """Describes a chunk that has images, all of which must be present."""
        if not (images := prompt.images_between(start, end)):
            return None
        lag, rope_positions, rows = prompt.rope_lag(start), list[int](), []
        for image in images:
            first = image.cells[0]
            rope_positions += range(start + len(rope_positions) - lag, first - lag)
            for index, (cell, place) in enumerate(zip(image.cells, self._places[image.key], strict=True)):
                if start <= cell < end:
                    line, column = divmod(index, image.columns) if image.columns else (0, 0)
                    rows.append(ImageRow(cell - start, line, column, place))
                    rope_positions += [first - lag] * bool(image.columns)
            lag += image.saved_positions
        rope_positions += range(start + len(rope_positions) - lag, end - lag)
        return ImageRows(rope_positions, rows)
