"""Cases for routing, matmuls through a table of experts, and the kernels that bring what a card lacks."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from strata.ops.builder import Activations, ProgramBuilder, given
from strata.ops.cases import rowwise
from strata.ops.cases.case import Case, given_rows, given_vector
from strata.ops.cases.formulas import Array, gated_unit, rms, sigmoid, swish
from strata.ops.cases.matmul import EIGHT_BITS, FLOAT32, exact_in_8_bits, xmx_matmul
from strata.ops.cases.verdict import Measure, error, exactly
from strata.ops.fetch import HAS_HOME, IN_MIRROR, locating
from strata.ops.matmul import project_routed
from strata.ops.program import Copy, ExpertPass, Kind, Region, Storage
from strata.ops.routing import Scoring, route, run_experts
from strata.ops.rowwise import as_input
from strata.ops.weights import Activation, Experts

_COUNT, _CHOSEN, _WIDTH, _HIDDEN = 7, 3, 256, 96


def routed(logits: Array, chosen: int) -> tuple[Array, Array]:
    """Returns each row's best experts, of which ties go to the lowest, and their shares."""
    best = np.argsort(-logits, axis=1, kind="stable")[:, :chosen]
    weights = np.exp(np.take_along_axis(logits.astype(np.float64), best, axis=1))
    return best, weights / weights.sum(axis=1, keepdims=True)


def assigned(jobs: Array) -> list[tuple[int, int]]:
    """Returns each pair that Job records name, with its expert."""
    return sorted((pair, expert) for expert, size, *pairs in jobs.tolist() for pair in pairs[:size])


def through(values: Array, best: Array, gate: Array, up: Array, down: Array) -> Array:
    """Returns a result for each row and each of its experts. Weights are [experts][outputs][inputs]."""
    pairs = [(x, expert) for x, experts in zip(values, best, strict=False) for expert in experts]
    return np.array([down[expert] @ (swish(gate[expert] @ x) * (up[expert] @ x)) for x, expert in pairs])


def routing(case: Case) -> None:
    """Checks the chosen experts, their shares and the jobs, with ties among the logits."""

    def measure(best: Array, expected: Array, count: int, shares: Array, jobs: Array) -> list[Measure]:
        return [
            Measure(error(shares[: best.size].reshape(best.shape), expected), rowwise.FLOAT32),
            exactly(assigned(jobs.reshape(count, -1)) == list(enumerate(best.ravel().tolist()))),
        ]

    slab, _ = case.slab("F32", 1, 32)
    experts = Experts(0, 512, slab, slab, slab)
    for rows, live, prompt in [(1, 1, False), (8, 3, False), (77, 70, True)]:
        logits = case.rng.normal(0, 2, (rows, experts.count)).round(1).astype(np.float32)  # with ties
        found = route(case.builder(rows, live, prompt), given_rows(logits), experts, 10)
        best, shares = routed(logits[:live], 10)
        case.expect_exactly(found.ids, best.astype("<u4"))
        judge = partial(measure, best, shares, found.jobs.count)
        case.judge(judge, (found.shares, "<f4"), (found.jobs.records, "<u4"))


def scoring(case: Case) -> None:
    """Checks routers with biases and gains, by a softmax and by sigmoids."""
    slab, _ = case.slab("F32", 1, 32)
    experts, logits = Experts(0, 160, slab, slab, slab), case.rng.normal(0, 4, (1, 160))
    biases, gains = case.rng.normal([[0], [1]], 0.3, (2, 160))
    for sigmoids, normalises in (False, True), (True, True), (True, False):
        how = Scoring(given_vector(biases), sigmoids, normalises, 0.5, 2.5, given_vector(gains))
        found = route(case.builder(1), given_rows(logits), experts, 8, how)
        best, shares = routed((sigmoid(logits / 2) if sigmoids else logits / 2) + biases, 8)
        if sigmoids:
            shares = np.take_along_axis(sigmoid(logits / 2), best, axis=1)
            shares /= shares.sum(axis=1, keepdims=True) if normalises else 1
        case.expect_exactly(found.ids, best.astype("<u4"))
        case.expect(Activations(found.shares, 8, 8), 2.5 * shares * gains[best], rowwise.FLOAT32)


def biased(case: Case, *, prompt: bool = False) -> None:
    """Checks experts whose gate and up have biases, with each other activation."""
    experts, _, (gate, up, down) = _placed(case, ["F16"] * 3)
    biases = case.rng.normal(0, 2, (2, _COUNT, _HIDDEN))
    experts.biases = [*map(given_vector, biases)]
    activations: tuple[Activation, ...] = "GELU", "CLAMPED_SILU"
    for experts.activation, rows in zip(activations, (40, 24) if prompt else (1, 8), strict=True):
        builder, logits = case.builder(rows, prompt=prompt), _logits(case, rows)
        values = case.rng.normal(0, 4 / np.sqrt(_WIDTH), (rows, _WIDTH))
        chosen = route(builder, given_rows(logits), experts, _CHOSEN)
        y = run_experts(builder, as_input(builder, given_rows(values)), experts, chosen)
        best, _ = routed(logits, _CHOSEN)
        gates, ups = np.einsum("prehw,rw->preh", np.array([gate[best], up[best]]), values) + biases[:, best]
        expected = np.einsum("rewh,reh->rew", down[best], gated_unit(gates, ups, experts.activation))
        case.expect(y, expected.reshape(best.size, -1), FLOAT32)


def resident(case: Case) -> None:
    """Checks decode with every expert on the device."""
    experts, _, weights = _placed(case, ["Q4_K", "Q4_K", "Q8_0"])
    # Gated values have long tails, so 8 bits cost them more than they cost normal ones.
    for rows, live in [(1, 1), (8, 7)]:
        _decode(case, experts, weights, rows, live, 2 * EIGHT_BITS)


def fetched(case: Case) -> None:
    """Checks decode with every other expert in the mirror. An empty slot awaits the first."""
    experts, slots, weights = _placed(case, ["F16"] * 3)
    places = Storage("places", experts.slots.nbytes, Kind.STATE)
    del case.tables[experts.slots]
    for expert in range(0, _COUNT, 2):
        mirror = Storage("mirror", experts.slot_bytes, Kind.HOST)
        case.preparations.append(Copy(mirror.at(), slots[expert]))
        slots[expert] = mirror.at(IN_MIRROR)
    home, homes = (Storage("home", nbytes, Kind.STATE) for nbytes in (experts.slot_bytes, places.nbytes))
    slots[0] = slots[0].storage.at(IN_MIRROR | HAS_HOME)
    case.tables[places], case.tables[homes] = slots, [home.at()] * _COUNT
    live = _decode(case, experts, weights, 8, 7, FLOAT32)
    builder = ProgramBuilder(case.target, 8, live)
    case.commands[:] = [
        locating(builder, each, places.at(), homes.at(), experts.slot_bytes)
        if isinstance(each, ExpertPass)
        else each
        for each in case.commands
    ]


def shared_out(case: Case) -> None:
    """Checks that each distinct expert goes to the card, the link, the CPU or nobody, and is counted."""
    builder, experts, chosen = case.builder(8, 7), 64, 40  # more pairs than a work-group has work-items
    ids = np.array([case.rng.permutation(experts)[:chosen] for _ in range(8)]).ravel()
    places = case.rng.integers(0, 3, experts)  # absent, in the mirror, or on the device
    bare = np.where(places == 0, 0, 256 * np.arange(1, experts + 1))
    home_bits = np.where((places == 1) & (np.arange(experts) % 5 == 0), HAS_HOME, 0)
    written: dict[str, Any] = {
        "hits": given(np.zeros(experts), "<u8"),
        "sources": given(np.zeros(ids.size), "<u8"),
        "cpu_addresses": given(np.zeros(experts), "<u8"),
        "on_cpu": given(np.zeros(ids.size), "<u4"),
        "counts": given(np.zeros(4), "<u4"),
        "told_ids": given(np.zeros(ids.size), "<u4"),
    }
    builder.launch(
        case.target.kernel("fetch", "locate"),
        [1],
        **written,
        addresses=given(np.where(places == 1, bare | IN_MIRROR | home_bits, bare), "<u8"),
        link_counts=given(np.arange(ids.size + 1) // 3, "<u4"),
        ids=given(ids, "<u4"),
        live=builder.live,
        chosen=chosen,
    )
    in_use = np.arange(ids.size) < 7 * chosen
    distinct = np.array(list(dict.fromkeys(ids[in_use])))
    absent, mirrored, hits = (distinct[places[distinct] == place] for place in range(3))
    awaited_first = mirrored[np.argsort(-home_bits[mirrored], kind="stable")]
    fetched, for_cpu = np.split(awaited_first, [len(mirrored) // 3])
    is_first = np.isin(np.arange(ids.size), np.unique(ids, return_index=True)[1])
    sources = np.where(is_first, np.where(np.isin(ids, fetched), (bare | home_bits)[ids], 0), 1)
    expected = {
        "hits": np.where(np.isin(np.arange(experts), hits), bare, 0).astype("<u8"),
        "sources": np.where(in_use, sources, 0).astype("<u8"),
        "cpu_addresses": np.where(np.isin(np.arange(experts), for_cpu), bare, 0).astype("<u8"),
        "on_cpu": (in_use & np.isin(ids, for_cpu)).astype("<u4"),
        "counts": np.array([len(hits), len(fetched), len(for_cpu), len(absent)], "<u4"),
        "told_ids": np.where(in_use, ids, 0).astype("<u4"),
    }
    for name, region in written.items():
        case.expect_exactly(region, expected[name])


def grouped(case: Case) -> None:
    """Checks a prompt's experts on the matrix engines."""
    experts, _, (*_, down) = _placed(case, ["Q8_0"] * 3)
    builder, values = (
        case.builder(150, 141, prompt=True),
        case.rng.standard_normal((150, _HIDDEN), np.float32),
    )
    logits = _logits(case, builder.rows)
    jobs = route(builder, given_rows(logits), experts, _CHOSEN).jobs
    (y,) = project_routed(builder, as_input(builder, given_rows(values)), experts.down, jobs)
    by_expert = np.stack([xmx_matmul(values, weights, "Q8_0") for weights in down], axis=1)
    best, _ = routed(logits[:141], _CHOSEN)
    case.expect(y, by_expert[np.arange(141)[:, None], best].reshape(best.size, -1), FLOAT32)


def collected(case: Case) -> None:
    """Checks that the CPU's results replace the card's, in the pairs in use that the CPU has had."""
    builder, pairs = case.builder(8, 7), 8 * _CHOSEN
    own, others = case.rng.standard_normal((2, pairs, 2560), np.float32)
    computed = np.arange(pairs) % 3 != 1
    results, on_host = given(own), [given(others), given(computed, "<u4")]
    for region in on_host:
        region.storage.kind = Kind.HOST
    kernel = case.target.kernel("fetch", "collect")
    builder.launch(
        kernel,
        [pairs],
        results=results,
        source=on_host[0],
        on_cpu=on_host[1],
        live=builder.live,
        chosen=_CHOSEN,
        row_bytes=own[0].nbytes,
    )
    taken = computed & (np.arange(pairs) < 7 * _CHOSEN)
    case.expect_exactly(results, np.where(taken[:, None], others, own))


def _placed(case: Case, names: Sequence[str]) -> tuple[Experts, list[Region], list[Array]]:
    """Returns experts on the device, each one's slot, and the values of gate, up and down."""
    shapes = [(_HIDDEN, _WIDTH), (_HIDDEN, _WIDTH), (_WIDTH, _HIDDEN)]
    made = [case.slab(name, *shape, _COUNT) for name, shape in zip(names, shapes, strict=True)]
    gate, up, down = (slab for slab, _ in made)
    experts = Experts(0, _COUNT, gate, up, down)
    arena = Storage("slots", _COUNT * experts.slot_bytes, Kind.CONSTANT)
    slots = [
        arena.at(int(at) * experts.slot_bytes, experts.slot_bytes) for at in case.rng.permutation(_COUNT)
    ]
    for slab, offset in experts.slabs:
        case.pack_experts(slab, [slot.skip(offset) for slot in slots])
    case.tables[experts.slots] = slots
    return experts, slots, [values.reshape(_COUNT, slab.rows, -1) for slab, values in made]


def _logits(case: Case, rows: int) -> Array:
    """Returns router logits by which expert 0 gets every row, and expert 1 none."""
    return np.asarray(case.rng.normal([9, -9, *[0] * (_COUNT - 2)], 1, (rows, _COUNT)), np.float32)


def _decode(
    case: Case, experts: Experts, weights: list[Array], rows: int, live: int, tolerance: float
) -> Region:
    """Routes a decode window through the experts. Returns where the count of rows in use lies."""
    builder, logits = case.builder(rows, live), _logits(case, rows)
    values = rms(exact_in_8_bits(case.rng, rows, _WIDTH))
    x = as_input(builder, given_rows(values))
    y = run_experts(builder, x, experts, route(builder, given_rows(logits), experts, _CHOSEN))
    case.expect(y, through(values, routed(logits[:live], _CHOSEN)[0], *weights), tolerance)
    return builder.live
