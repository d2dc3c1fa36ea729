"""Image files as people save them, and as nobody should."""

import random
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

from strata.images.decoding import MAX_BYTES, UnusableImageError, count_pixels, decode
from tests.support.vision_files import saved

RED, GREEN, BLUE, WHITE = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)
# Four flat quarters of whole JPEG blocks, in a picture that is wider than tall.
PIXELS = np.uint8([[RED, GREEN], [BLUE, WHITE]]).repeat(32, 0).repeat(48, 1)
PLAIN = Image.fromarray(PIXELS)
KINDS = ("PNG", "JPEG", "WEBP", "GIF")


def middles(image):
    assert (image.mode, image.size) == ("RGB", PLAIN.size)
    return np.asarray(image, int)[16::32, 24::48]


def with_clear_quarter(hidden=(0, 0, 0)):
    """The white quarter is transparent instead, over another colour."""
    pixels = np.dstack([PIXELS, np.full(PIXELS.shape[:2], 255, np.uint8)])
    pixels[32:, 48:] = (*hidden, 0)
    return Image.fromarray(pixels)


def turned(kind):
    """As a phone saves a photograph: on its side, with a tag that says so."""
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(PLAIN.transpose(Image.Transpose.ROTATE_90), kind, exif=exif)


def png_of(width, height, depth, colour_type, rows):
    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    packer = zlib.compressobj()
    data = b"".join(packer.compress(b"\0" + row) for row in rows) + packer.flush()
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b"")


FILES = {
    **{kind: saved(PLAIN, kind) for kind in KINDS},
    **{f"turned {kind}": turned(kind) for kind in KINDS[:3]},
    **{f"transparent {kind}": saved(with_clear_quarter(), kind) for kind in ("PNG", "WEBP", "GIF")},
    **{
        f"animated {kind}": saved(PLAIN, kind, save_all=True, append_images=[PLAIN.rotate(180)])
        for kind in ("PNG", "WEBP", "GIF", "MPO")
    },
    "palette": saved(PLAIN.quantize(4)),
    "transparent palette": saved(with_clear_quarter().quantize(4)),
    "colour key": saved(with_clear_quarter((1, 2, 3)).convert("RGB"), transparency=(1, 2, 3)),
    "16 bits": png_of(*PLAIN.size, 16, 2, (row.tobytes() for row in (PIXELS * np.uint16(257)).astype(">u2"))),
    "CMYK": saved(PLAIN.convert("CMYK"), "JPEG"),
    "progressive": saved(PLAIN, "JPEG", progressive=True),
    "with a tail": saved(PLAIN, "JPEG") + b"a motion photo's video",
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_what_a_person_sees(name):
    assert np.abs(middles(decode(FILES[name])) - middles(PLAIN)).max() <= 4
    assert count_pixels(FILES[name]) == PIXELS.size // 3


def test_greys_keep_their_shades():
    ramp = np.arange(256, dtype=np.uint8)[None]
    deep = Image.fromarray(ramp * np.uint16(257))
    for image in Image.fromarray(ramp), Image.fromarray(ramp).convert("LA"), deep:
        assert np.array_equal(decode(saved(image)), np.dstack([ramp] * 3))
    assert decode(saved(deep, transparency=257 * 9)).getpixel((9, 0)) == WHITE
    assert decode(saved(Image.new("RGBA", (1, 1), (0, 0, 0, 128)))).getpixel((0, 0)) == (127, 127, 127)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "not a whole PNG"),
        (b"<svg/>", "not a whole PNG"),
        (saved(PLAIN, "TIFF"), "not a whole PNG"),
        (FILES["PNG"][:-40], "cut short"),
        (FILES["JPEG"][:-40], "cut short"),
        (FILES["PNG"] + bytes(MAX_BYTES), "over 32 MiB"),
        (png_of(8000, 7000, 8, 2, []), "over 52 megapixels"),
        (png_of(10_000, 10_000, 8, 2, []), "over 52 megapixels"),
        (png_of(2**31 - 1, 2**31 - 1, 8, 2, []), "over 52 megapixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_file_says_why(data, reason):
    with pytest.raises(UnusableImageError, match=reason):
        decode(data)


@pytest.mark.parametrize("kind", KINDS)
def test_any_damage_gives_pixels_or_a_reason(kind):
    chance, outcomes = random.Random(kind), set()
    for _ in range(150):
        data = bytearray(FILES[kind][: chance.choice([None, chance.randrange(1, len(FILES[kind]))])])
        for _ in range(chance.randrange(3)):
            data[chance.randrange(len(data))] = chance.randrange(256)
        try:
            outcomes.add(decode(bytes(data)).mode)
        except UnusableImageError:
            outcomes.add("refused")
    assert outcomes == {"RGB", "refused"}


CAPPED = """
import resource, sys
from strata.images.decoding import UnusableImageError, decode

with open("/proc/self/statm") as file:
    most = int(file.read().split()[0]) * resource.getpagesize() + (64 << 20)
resource.setrlimit(resource.RLIMIT_AS, (most, most))
resource.setrlimit(resource.RLIMIT_CPU, (5, 5))
for path in sys.argv[1:]:
    try:
        decode(open(path, "rb").read())
    except UnusableImageError as error:
        print(error)
"""


def test_bombs_and_a_cut_file_take_little_memory_and_time(tmp_path):
    """The first is 100 kB, and would be 2.7 GB of pixels. The GIF's screen is small, and its frame is not."""
    gif = bytearray(saved(Image.new("P", (1, 1)), "GIF"))
    frame = gif.index(b",\0\0\0\0") + 5
    gif[frame : frame + 4] = struct.pack("<HH", 9000, 9000)
    webp = saved(Image.new("1", (7300, 7300)), "WEBP", lossless=True, method=0, quality=0)
    files = [png_of(30_000, 30_000, 1, 0, [bytes(3750)] * 30_000), gif, webp, FILES["PNG"][:-40]]
    for number, data in enumerate(files):
        (tmp_path / str(number)).write_bytes(data)
    command = [sys.executable, "-c", CAPPED, *sorted(tmp_path.glob("?"))]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    *bombs, _, cut = result.stdout.splitlines()  # libwebp cannot reserve its canvas under the cap
    assert (bombs, result.stderr) == (["it has over 52 megapixels"] * 2, "")
    with pytest.raises(UnusableImageError, match="megapixels"):
        count_pixels(webp)
    assert "cut short" in cut
