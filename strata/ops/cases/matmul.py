"""Cases for each weight type's kernels, against what `gguf.quants` says that its bytes mean."""

from dataclasses import replace

import numpy as np

from strata.ops.builder import given
from strata.ops.cases.case import Case, given_rows, given_vector, row_records
from strata.ops.cases.formulas import Array, halved, mixed_streams, swish
from strata.ops.catalogue import Target, has_grid
from strata.ops.matmul import FLOAT32_RESULTS, embed, project, project_gated, project_mixing
from strata.ops.program import Copy, Kind, Storage
from strata.ops.records import GROUP_ROWS, SUBBLOCK, TILE
from strata.ops.rowwise import as_input, norm
from strata.ops.shortlist import Shortlist
from strata.ops.weights import Slab
from strata.weights.gguf_files.types import BY_NAME

DECODED = 1e-6
FLOAT32 = 1e-5  # what rounding in float32 explains
EIGHT_BITS = 0.015  # normal values, rounded to 8 bits in sub-blocks of 32, move by about 0.005


def width_of(name: str, blocks: int) -> int:
    return blocks * max(BY_NAME[name].block_weights, 32)


def exact_in_8_bits(rng: np.random.Generator, rows: int, width: int) -> Array:
    """Returns inputs that rounding to 8 bits leaves alone, so that a single wrong weight shows."""
    codes = rng.integers(-127, 128, (rows, width // 32, 32))
    np.put_along_axis(codes, rng.integers(0, 32, (rows, width // 32, 1)), 127, axis=2)
    return np.reshape(codes * rng.choice([-2, -1, 0.5, 1], (rows, width // 32, 1)), (rows, width))


def xmx_matmul(values: Array, weights: Array, name: str) -> Array:
    """Multiplies as matrix engines do: both operands are rounded to fp16, but for F16 and F32 weights."""
    x, w = (each.astype(np.float64) if name in ("F16", "F32") else halved(each) for each in (values, weights))
    return x @ w.T


def embedding(case: Case, name: str) -> None:
    """Checks the embedding look-up, with one row of an image."""
    slab, weights = case.slab(name, 37, width_of(name, 9))
    builder, tokens = case.builder(6), [36, 0, 17, 16, 15, 36]
    output = builder.new_rows("embedded", slab.columns)
    in_images, images = np.outer([0, 0, 0, 1, 0, 0], [2, 3]), case.rng.normal(size=(6, slab.columns))
    rows = given(row_records(range(6), tokens=tokens, in_images=in_images))
    embed(builder, rows, case.matrix(slab), output, 12.0, images=given(images, "<f4"))
    case.expect(output, np.where(in_images[:, :1], images, 12 * weights[tokens]), DECODED)


def plain(case: Case, name: str) -> None:
    """Checks the matmul for one row, a decode window and a prompt."""
    slab, weights = case.slab(name, 83, width_of(name, 5))
    matrix = case.matrix(slab)
    for rows, live, prompt in [(1, 1, False), (8, 5, False), (21, 19, True)]:
        builder, values = case.builder(rows, live, prompt), exact_in_8_bits(case.rng, rows, slab.columns)
        (y,) = project(builder, as_input(builder, given_rows(values)), matrix)
        case.expect(y, values[:live] @ weights.T, FLOAT32)


def gated(case: Case, name: str, rows: int = 1) -> None:
    """Checks the fused gate and up."""
    case.target = replace(case.target, units=1)  # or so few rows of a grid type would not be fused
    (first, gate), (second, up) = (case.slab(name, 96, 1280) for _ in range(2))
    builder, matrix, values = (
        case.builder(rows),
        case.matrix(first, second),
        exact_in_8_bits(case.rng, rows, 1280),
    )
    values /= np.std(values @ gate.T)  # so that the activation is curved where they fall
    y = project_gated(builder, as_input(builder, given_rows(values)), matrix, matrix.storage.at())
    case.expect(y, swish(values @ gate.T) * (values @ up.T), FLOAT32)


def on_matrix_engines(case: Case, name: str) -> None:
    """Checks a prompt's matmul with each length of job, split along its sums, and with gate and up joined."""
    slab, weights = case.slab(name, 149, width_of(name, 3))
    matrix, values = case.matrix(slab), case.rng.standard_normal((180, slab.columns), np.float32)
    expected = xmx_matmul(values, weights, name)
    # These get jobs of 128, 64 and 32 rows, and the last ones have every kind of remainder.
    for units, live in [(1, 171), (6, 117), (64, 37)]:
        case.target = replace(case.target, units=units)
        builder = case.builder(180, live, prompt=True)
        (y,) = project(builder, as_input(builder, given_rows(values)), matrix)
        case.expect(y, expected[:live], FLOAT32)

    # So few rows of so long a matrix are split along their sums, and the last split is shorter.
    long, long_weights = case.slab(name, 21, 1280 + width_of(name, 2))
    builder, inputs = (
        case.builder(24, 19, prompt=True),
        case.rng.standard_normal((24, long.columns), np.float32),
    )
    (y,) = project(builder, as_input(builder, given_rows(inputs)), case.matrix(long))
    case.expect(y, xmx_matmul(inputs, long_weights, name)[:19], FLOAT32)

    case.target = replace(case.target, units=0)  # so that no sum is split
    (first, gate), (second, up) = (case.slab(name, 96, slab.columns) for _ in range(2))
    builder, matrix, values = case.builder(24, 19, prompt=True), case.matrix(first, second), values[:24]
    values = values / np.float32(np.std(values @ gate.T))  # so that the activation is curved where they fall
    y = project_gated(builder, as_input(builder, given_rows(values)), matrix, matrix.storage.at())
    case.expect(y, (swish(xmx_matmul(values, gate, name)) * xmx_matmul(values, up, name))[:19], FLOAT32)

    if name not in FLOAT32_RESULTS:
        mixing(case, name)


def mixing(case: Case, name: str, streams: int = 4, width: int = 96) -> None:
    """Checks a prompt's matmul whose results are the gates of a hyper-connection's streams."""
    slab, weights = case.slab(name, streams * width, width_of(name, 1))
    builder, low = case.builder(48, 43, prompt=True), case.rng.standard_normal((48, slab.columns), np.float32)
    low /= np.std(low @ weights.T)
    # The norm of these signs is ±sizes, which fp16 holds exactly.
    signs = case.rng.choice([-2.0, 2.0], (48, streams * width))
    sizes = halved(case.rng.normal(size=streams * width))
    values = norm(builder, given_rows(signs), given_vector(sizes), 0.0, streams=streams)
    y = project_mixing(builder, as_input(builder, given_rows(low)), case.matrix(slab), values, streams)
    normed, gates = signs / 2 * sizes, xmx_matmul(low, weights, name)
    expected = mixed_streams(normed.reshape(48, streams, width), gates.reshape(48, streams, width))
    case.expect(y, expected[:43], FLOAT32)


def interleaving(case: Case) -> None:
    """Checks the copy of a prompt's rows into the form of spirv/common/interleaved.h."""
    rows, width = 5 * GROUP_ROWS, 11 * SUBBLOCK
    builder, values = case.builder(rows), case.rng.integers(0, 1 << 16, (rows, width), np.uint16)
    output = builder.scratch("interleaved", values.nbytes)
    builder.launch(
        case.target.kernel("interleave", "interleave"),
        [4, 2],
        output=output,
        input=given(values),
        live=builder.live,
        jobs=None,
        slots=None,
        first_groups=None,
        fan_out=1,
        subblocks=width // SUBBLOCK,
        split=False,
    )
    case.expect_exactly(output, values.reshape(-1, GROUP_ROWS, width // 16, 16).swapaxes(1, 2))


def packing(case: Case) -> None:
    """Checks the pack kernels, with types that have every form of block between them."""
    for name in ("F16", "Q8_0", "Q4_K", "Q6_K", "Q2_0", "IQ3_S", "MXFP4"):
        slab, _ = case.slab(name, 37, 768)
        case.expect_exactly(case.matrix(slab).storage.at(), _tiled(case.target, slab, case.data(slab)))
        slab, _ = case.slab(name, 21, 512, experts=2)
        places = [Storage("slot", slab.packed_bytes, Kind.CONSTANT).at() for _ in range(2)]
        case.pack_experts(slab, places)
        for place, data in zip(places, np.split(case.data(slab), 2), strict=True):
            case.expect_exactly(place, _tiled(case.target, slab, data))
    for name in ("BF16", "F32"):  # whose rows may end within a block
        slab, _ = case.slab(name, 21, 1075)
        case.pack_experts(slab, [place := Storage("matrix", slab.packed_bytes, Kind.CONSTANT).at()])
        whole = np.pad(case.data(slab), [(0, 0), (0, slab.packed_row_bytes - slab.row_bytes)])
        case.expect_exactly(place, _tiled(case.target, slab, whole))


def picking(case: Case) -> None:
    """Checks that a shortlist of a packed matrix's rows is what packing those rows would give."""
    for name in ("F16", "Q8_0", "Q4_K", "Q6_K", "Q2_0", "IQ3_S", "MXFP4"):
        slab, _ = case.slab(name, 75, 768)
        shortlist, ids = Shortlist(case.matrix(slab), 2 * TILE), case.rng.permutation(slab.rows)[: 2 * TILE]
        case.commands.append(Copy(shortlist.mailbox.host("ids"), given(ids, "<u4")))
        shortlist.fill(case.builder(1))
        (picked,) = shortlist.matrix.slabs
        case.expect_exactly(shortlist.matrix.storage.at(), _tiled(case.target, picked, case.data(slab)[ids]))


def _tiled(target: Target, slab: Slab, data: Array) -> Array:
    """Returns the bytes in the layout of spirv/matmul/weights.h."""
    name, tiles = slab.type.name, slab.tiles
    blocks = (
        np.pad(data, [(0, -slab.rows % TILE), (0, 0)]).reshape(tiles, TILE, slab.blocks, -1).swapaxes(1, 2)
    )
    lone = blocks.shape[3] % 4
    if name in ("Q3_K", "Q6_K"):  # whose lone field is last
        blocks = np.roll(blocks, lone, axis=3)
    lones, rest = np.split(blocks, [lone], axis=3)
    words = rest.reshape(tiles, slab.blocks, TILE, -1, 4)
    if name == "Q2_0":
        shifts = np.arange(0, 8, 2)
        words = ((words[..., None] >> shifts & 3).swapaxes(4, 5) << shifts).sum(axis=5).astype(np.uint8)
    wide = (target.card or not target.cpu) and not has_grid(name)
    fours = words.shape[3] // 4 if wide else 0
    edges = [*range(4, 4 * fours + 1, 4), *range(4 * fours + 1, words.shape[3])]
    groups = [group.reshape(tiles, slab.blocks, -1) for group in np.split(words, edges, axis=3)]
    return np.hstack([lones.reshape(tiles, -1), np.concatenate(groups, axis=2).reshape(tiles, -1)])
