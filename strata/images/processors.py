"""Each family's image processor: the size that an image is given, and its place in a prompt. No I/O.

They follow transformers' processors, whose roundings decide how many tokens an image has.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from PIL import Image

from strata.images.decoding import UnusableImageError

_MAX_RATIO = 200  # of a Qwen image's longer side to its shorter


class ImageLayout(NamedTuple):
    """What takes the place of an image's placeholder in a prompt."""

    text: str  # has the placeholder once for each of the image's rows
    columns: int = 0  # if its rows have a line and a column for rope, the number in a line


class ImageProcessor(ABC):
    """Cuts an image into tiles, each of which passes through the tower alone."""

    placeholder: ClassVar[str]  # the token whose embedding a row of an image replaces
    markup: ClassVar[str]  # what the family's chat templates write for an image

    @property
    @abstractmethod
    def tile_tokens(self) -> int:
        """The most rows that one tile gives."""

    @property
    @abstractmethod
    def image_tokens(self) -> int:
        """The most rows that one image gives."""

    @abstractmethod
    def layout(self, width: int, height: int) -> ImageLayout:
        """Returns how an image of this size stands in a prompt. Raises UnusableImageError."""

    @abstractmethod
    def tiles(self, image: Image.Image) -> list[Image.Image]:
        """Returns an image's tiles, in the order of their rows."""


@dataclass(frozen=True)
class WholeImages(ImageProcessor):
    """Qwen's: an image is one tile, of about its own size, within a range of tokens."""

    token_side: int  # pixels
    least: int
    most: int

    placeholder = "<|image_pad|>"
    markup = "<|vision_start|><|image_pad|><|vision_end|>"

    @property
    def tile_tokens(self) -> int:
        return self.most

    @property
    def image_tokens(self) -> int:
        return self.most

    def layout(self, width: int, height: int) -> ImageLayout:
        columns, lines = self.grid(width, height)
        return ImageLayout(self.placeholder * (columns * lines), columns)

    def tiles(self, image: Image.Image) -> list[Image.Image]:
        columns, lines = self.grid(*image.size)
        return [image.resize((columns * self.token_side, lines * self.token_side), Image.Resampling.BICUBIC)]

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """Returns the columns and the lines of an image's tokens."""
        if max(width, height) > _MAX_RATIO * min(width, height):
            raise UnusableImageError(f"one side is over {_MAX_RATIO} times as long as the other")
        side, area = self.token_side, self.token_side**2
        columns, lines = round(width / side), round(height / side)
        if columns * lines > self.most:
            shrink = math.sqrt(height * width / (self.most * area))
            columns, lines = (max(1, math.floor(each / shrink / side)) for each in (width, height))
        elif columns * lines < self.least:
            grow = math.sqrt(self.least * area / (height * width))
            columns, lines = (math.ceil(each * grow / side) for each in (width, height))
        # With a narrow range or a thin image, rounding up can pass the most. transformers lets it.
        while columns * lines > self.most:
            columns, lines = (columns - 1, lines) if columns > lines else (columns, lines - 1)
        return columns, lines


@dataclass(frozen=True)
class TiledImages(ImageProcessor):
    """SmolVLM's: an image is stretched to whole square tiles, and one more shows all of it."""

    side: int  # of a tile, in pixels
    tokens: int  # of a tile
    longest: int  # the pixels that an image's longer side is given

    placeholder = markup = "<image>"
    border: ClassVar[str] = "<fake_token_around_image>"

    @property
    def tile_tokens(self) -> int:
        return self.tokens

    @property
    def image_tokens(self) -> int:
        tiles = math.ceil(self.longest / self.side) ** 2
        return self.tokens * (tiles + (tiles > 1))

    def layout(self, width: int, height: int) -> ImageLayout:
        columns, lines = self._grid(*self._scaled(width, height))
        rows, text = self.placeholder * self.tokens, ""
        if columns * lines > 1:
            for line in range(1, lines + 1):
                text += "".join(f"{self.border}<row_{line}_col_{at}>{rows}" for at in range(1, columns + 1))
                text += "\n"
            text += "\n"
        return ImageLayout(f"{text}{self.border}<global-img>{rows}{self.border}")

    def tiles(self, image: Image.Image) -> list[Image.Image]:
        side, method = self.side, Image.Resampling.LANCZOS
        image = image.resize(self._scaled(*image.size), method)
        columns, lines = self._grid(*image.size)
        image = image.resize((columns * side, lines * side), method)
        if columns * lines == 1:
            return [image]
        corners = [(column * side, line * side) for line in range(lines) for column in range(columns)]
        tiles = [image.crop((x, y, x + side, y + side)) for x, y in corners]
        return [*tiles, image.resize((side, side), method)]

    def _scaled(self, width: int, height: int) -> tuple[int, int]:
        """Returns the size whose longer side is `longest`, and whose shorter is even or 1."""
        shorter = _shorter_side(self.longest, width, height)
        shorter = max(shorter + shorter % 2, 1)
        return (self.longest, shorter) if width >= height else (shorter, self.longest)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Returns the columns and the lines of tiles for a scaled image."""
        longer = math.ceil(max(width, height) / self.side)
        shorter = max(math.ceil(_shorter_side(longer * self.side, width, height) / self.side), 1)
        return (longer, shorter) if width >= height else (shorter, longer)


def _shorter_side(longer: int, width: int, height: int) -> int:
    """Returns the shorter side of an image of this shape, given the longer."""
    ratio = width / height
    return int(longer / ratio if width >= height else longer * ratio)
