"""A case for the operations on whole rows."""

import numpy as np

from strata.ops.builder import given
from strata.ops.cases.case import Case, given_rows, given_vector
from strata.ops.cases.formulas import branched, gated_unit, mixed_streams, rms, swish
from strata.ops.rowwise import (
    Branch,
    Gating,
    add,
    add_normed,
    gather,
    mix_rows,
    mix_streams,
    norm,
    set_normed,
    soft_cap,
    sum_splits,
    swiglu,
)

FLOAT32 = 2e-6


def rows(case: Case) -> None:
    """Checks each operation, on rows with more sub-blocks than a work-group takes at once."""
    rng, builder, streams, width = (
        case.rng,
        case.builder(5, 4),
        4,
        1056,
    )
    x, gates = rng.normal(0, 3, (2, 4, streams, width))
    flat, logits = x.reshape(4, -1), rng.normal(0, 3, (4, 16))
    terms, shares, shared = rng.normal(size=(4, 3, width)), rng.random((4, 3)), rng.normal(size=(4, width))
    weights = rng.normal(1, 0.3, (streams, width))

    branch = Branch(
        given_rows(terms, fan_out=3),
        given(shares, np.float32),
        shared=given_rows(shared),
        shared_gate=given_rows(logits).columns(7, 1),
        inject=given_rows(logits).columns(9, streams),
    )
    total = x + branched(terms, shares, shared, logits[:, 7:8], logits[:, 9:13])
    added, residual = given_rows(flat), given_rows(flat)
    add(builder, added, branch)
    normed = norm(builder, residual, given_vector(weights), 1e-6, branch, streams)
    for found, expected in [(added, total), (residual, total), (normed, rms(total, weights))]:
        case.expect(found, expected.reshape(4, -1), FLOAT32)

    values, others = given_rows(flat), given_rows(gates.reshape(4, -1))
    case.expect(swiglu(builder, others, values), swish(gates).reshape(4, -1) * flat, FLOAT32)
    case.expect(mix_streams(builder, values, others, streams), mixed_streams(x, gates), FLOAT32)
    summed = builder.new_rows("summed", width)
    sum_splits(builder, summed, values)
    case.expect(summed, x.sum(axis=1), FLOAT32)
    chosen = [3, 0, 3, 1]
    case.expect_exactly(gather(builder, values, given(chosen, "<u4")).floats, flat[chosen].astype("<f4"))


def after_branches(case: Case) -> None:
    """Checks the norm of a branch, each other activation, the mixing of a table's rows, and the soft cap."""
    rng, builder, width = case.rng, case.builder(5, 4), 1056
    x, shared, up = rng.normal(0, 4, (3, 4, width))
    terms, shares, weights = rng.normal(size=(4, 3, width)), rng.random((4, 3)), rng.normal(1, 0.3, width)
    branch = Branch(given_rows(terms, fan_out=3), given(shares, "<f4"), shared=given_rows(shared))
    added, own = given_rows(x), given_rows(np.hstack([up, x])).columns(width, width)
    add_normed(builder, added, branch, given_vector(weights), 1e-6, given_vector(np.array([0.7])))
    case.expect(added, 0.7 * (x + rms(np.einsum("rt,rtw->rw", shares, terms) + shared, weights)), FLOAT32)
    set_normed(builder, own, Branch(own), given_vector(weights), 1e-6)
    case.expect(own, rms(x, weights), FLOAT32)

    for gating in Gating("GELU"), Gating("CLAMPED_SILU"):
        found = swiglu(builder, given_rows(x), given_rows(up), gating)
        case.expect(found, gated_unit(x, up, gating.activation), FLOAT32)
    ids = rng.integers(0, 4, shares.shape)
    mixed = mix_rows(builder, given_vector(x), width, given(ids, "<u4"), given(shares, "<f4"), 3)
    case.expect(mixed, np.einsum("rt,rtw->rw", shares, x[ids]), FLOAT32)
    soft_cap(builder, capped := given_rows(x**3), 30)
    case.expect(capped, 30 * np.tanh(x**3 / 30), FLOAT32)
