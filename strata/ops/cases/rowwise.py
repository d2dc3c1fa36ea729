"""A case for the operations on whole rows."""

import numpy as np

from strata.ops.builder import given
from strata.ops.cases.case import Case, given_rows, given_vector
from strata.ops.cases.formulas import branched, mixed_streams, rms, swish
from strata.ops.rowwise import Branch, add, gather, mix_streams, norm, sum_splits, swiglu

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
