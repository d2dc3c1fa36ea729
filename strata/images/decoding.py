"""Turns an image file into the pixels that a person would see of it."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image, ImageOps, UnidentifiedImageError

MAX_BYTES = 32 << 20
MAX_PIXELS = 52_000_000  # a phone's 50 megapixels. Decoding takes up to 12 bytes for each

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_TOO_MANY_PIXELS = f"it has over {MAX_PIXELS // 10**6} megapixels"


class UnusableImageError(Exception):
    """An image cannot be shown to the model. The text says why, as a clause."""


def count_pixels(data: bytes) -> int:
    """Returns a file's pixels, by its header alone. Raises UnusableImageError."""
    with _opened(data) as image:
        return image.width * image.height


def decode(data: bytes) -> Image.Image:
    """Returns a file's first frame in 8-bit RGB: upright, and over white. Raises UnusableImageError."""
    with _opened(data) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "I;16":  # which `convert` would clip
            transparent = image.info.get("transparency")
            image = image.point(lambda value: value / 256).convert("L")
            image.info = {} if transparent is None else {"transparency": transparent >> 8}
        if image.has_transparency_data:
            image = image if image.mode == "RGBA" else image.convert("RGBA")
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        return image.convert("RGB")


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    """Gives an image whose header is within the limits. The format is told by the bytes."""
    if len(data) > MAX_BYTES:
        raise UnusableImageError(f"its file has over {MAX_BYTES >> 20} MiB")
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except UnidentifiedImageError:
        raise UnusableImageError("it is not a whole PNG, JPEG, WebP or GIF file") from None
    except Image.DecompressionBombError:
        raise UnusableImageError(_TOO_MANY_PIXELS) from None
    except MemoryError:
        raise
    except Exception:  # a decoder may fail in any way
        raise UnusableImageError("its file is cut short or damaged") from None
