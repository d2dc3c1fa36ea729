"""The size that an image is given, its rope positions, and where its rows are kept."""

import random

import pytest
from PIL import Image

from strata.engine.scheduling.drafts import look_up
from strata.engine.scheduling.images import ImageCache
from strata.engine.scheduling.prompt import MediaItem, Prompt, PromptImage, Tokens
from strata.images.decoding import UnusableImageError
from strata.images.processors import TiledImages, WholeImages


@pytest.mark.parametrize(
    ("size", "most", "scaled"),
    [
        ((640, 480), 16_384, (640, 480)),
        ((1920, 1080), 16_384, (1920, 1088)),
        ((1920, 1080), 1024, (1344, 768)),
        ((100, 60), 1024, (352, 224)),
        ((720, 400), 1024, (704, 384)),  # halves round to even
    ],
)
def test_qwens_sizes_are_transformers(size, most, scaled):
    (tile,) = WholeImages(32, 64, most).tiles(Image.new("RGB", size))
    assert tile.size == scaled


def test_any_size_gives_as_many_rows_as_placeholders_and_no_more_than_the_most():
    chance = random.Random(1)
    for _ in range(200):
        size, least = [round(2 ** chance.uniform(0, 7.6)) for _ in range(2)], chance.randint(1, 20)
        for processor in WholeImages(4, least, least + chance.randrange(9)), TiledImages(8, 4, 4 * least):
            pixels = sum(tile.width * tile.height for tile in processor.tiles(Image.new("RGB", size)))
            assert 0 < pixels / 16 == processor.layout(*size).text.count(processor.placeholder)
            assert pixels / 16 <= processor.image_tokens
    with pytest.raises(UnusableImageError, match="over 200 times"):
        WholeImages(32, 64, 1024).layout(1, 201)


def test_chunks_of_any_size_have_the_positions_of_a_counter():
    chance = random.Random(2)
    for _ in range(100):
        expected, images, counter = [], [], 0
        for key in range(4):
            for _ in range(chance.randint(1, 3)):
                expected.append((counter,) * 3)
                counter += 1
            lines, columns, first = chance.randint(1, 4), chance.randint(1, 4), len(expected)
            expected += [(counter, counter + i, counter + j) for i in range(lines) for j in range(columns)]
            images.append(PromptImage(b"", bytes([key]), range(first, len(expected)), columns))
            counter += max(lines, columns)
        expected += [(counter + at,) * 3 for at in range(3)]
        prompt, cache, found = Prompt([0] * len(expected), images=tuple(images)), ImageCache(64), []
        for image in images:
            cache.admit(image)
        while (start := len(found)) < len(prompt):
            end = min(start + chance.randint(1, 20), len(prompt))
            chunk = cache.rows_of(prompt, start, end)
            base = (
                chunk.rope_positions if chunk else [at - prompt.rope_lag(start) for at in range(start, end)]
            )
            found += [(at,) * 3 for at in base]
            for each in chunk.rows if chunk else ():
                at = base[each.row]
                found[start + each.row] = at, at + each.line, at + each.column
        assert found == expected


def test_kept_images_never_share_a_place_and_the_latest_stay():
    chance, cache, owners, last = random.Random(3), ImageCache(40), {}, []
    images = [PromptImage(b"", bytes([key]), range(chance.randint(1, 10))) for key in range(20)]
    for _ in range(500):
        wanted = chance.sample(images, 2)
        while image := cache.first_absent(wanted):
            owners |= {place: (image.key, row) for row, place in enumerate(cache.admit(image))}
        for image in (*last, *wanted):
            rows = cache.rows_of(Prompt([0] * 10, images=(image,)), 0, 10).rows
            assert [owners[row.place] for row in rows] == [(image.key, row) for row in image.cells]
        last = wanted
    assert owners.keys() == set(range(40))


def test_a_draft_from_repeated_text_stops_before_an_image():
    ids = [*range(10, 20), 5, 5, 5, *range(10, 18)]
    assert look_up(Tokens(ids), 4)[0] == [18, 19, 5, 5]
    assert look_up(Tokens(ids, (MediaItem(10, 3, b"x"),)), 4)[0] == [18, 19]
