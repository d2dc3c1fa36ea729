"""Cases for a draft layer: its input, over a prompt, decode windows and guesses, and the rows of those."""

import numpy as np

from strata.ops.attention import AttentionMetadata
from strata.ops.builder import Activations, ProgramBuilder, given
from strata.ops.cases.case import Case, given_rows, given_vector, row_records
from strata.ops.cases.delta import ENTRIES, LENGTH, Window, expect_windows
from strata.ops.cases.formulas import Array, rms
from strata.ops.cases.matmul import EIGHT_BITS, FLOAT32
from strata.ops.draft import MtpProjection
from strata.ops.guesses import REACH, GuessChains
from strata.ops.program import Copy
from strata.ops.records import CHAIN, CHOICE, JOB_ROWS, NO_TOKEN, PAGE, SCORED

_WIDTH = 1056  # more sub-blocks than a work-group takes at once
_MOST_GUESSES = 2  # a shape of so few rows has one for each sequence, and no hidden states of its own
_WINDOWS: list[Window] = [
    (24, True, [(1, 0, 21)]),
    (8, False, [(1, 21, 4), (0, 0, 3)]),
    (2, False, [(0, 3, 1), (1, 25, 1)]),
    (1, False, [(1, 26, 1)]),
    (8, False, [(0, 2, 7), (1, 23, 1)]),  # both go back, as after rejected drafts
    (24, True, [(0, 9, 2)]),
]


class _Joined:
    """An MTP projection and its reference. A row's input is its embedding, then its own hidden state."""

    def __init__(self, case: Case, streams: int, weights: str, *, apart: bool) -> None:
        rng, self._streams, self._apart = case.rng, streams, apart
        spreads = np.repeat(np.geomspace(0.1, 10, 1 + streams), _WIDTH)  # so that the two norms differ
        self.inputs = rng.normal(0, spreads, (2, LENGTH, len(spreads)))
        self._norms = rng.normal(1, 0.3, _WIDTH), rng.normal(1, 0.3, streams * _WIDTH)
        slab, self._matrix = case.slab(weights, 48, 2 * _WIDTH)
        norms = given_vector(self._norms[0]), given_vector(self._norms[1])
        self._projection = MtpProjection(case.matrix(slab), norms, 1e-6, 2, ENTRIES, apart=apart)

    def __call__(self, builder: ProgramBuilder, metadata: AttentionMetadata, values: Array) -> Activations:
        embedded, hidden = map(given_rows, np.split(values, [_WIDTH], axis=1))
        joined = self._projection(
            builder, metadata, embedded, hidden if builder.rows > _MOST_GUESSES else None
        )
        self._projection.keep(builder, metadata, hidden)
        return joined

    def expected(self) -> Array:
        embedded, hidden = np.split(self.inputs, [_WIDTH], axis=2)
        before = np.pad(hidden[:, :-1], [(0, 0), (1, 0), (0, 0)])
        normed = rms(before.reshape(2, LENGTH, self._streams if self._apart else 1, -1)).reshape(before.shape)
        states = (normed * self._norms[1]).reshape(2, LENGTH, self._streams, _WIDTH)
        tokens = np.broadcast_to(rms(embedded, self._norms[0])[:, :, None], states.shape)
        return np.reshape(np.concatenate([tokens, states], axis=3) @ self._matrix.T, (2, LENGTH, -1))


def one_norm(case: Case) -> None:
    expect_windows(case, _Joined(case, 4, "F32", apart=False), _WINDOWS, FLOAT32)


def norms_apart(case: Case) -> None:
    expect_windows(case, _Joined(case, 4, "F32", apart=True), _WINDOWS, FLOAT32)


def one_stream_quantised(case: Case) -> None:
    expect_windows(case, _Joined(case, 1, "Q8_0", apart=False), _WINDOWS, EIGHT_BITS)


def chains(case: Case) -> None:
    """Checks that guesses start after the drafts that stood, and go on across a page's end."""
    entries, far = 600, REACH + 3 * PAGE - 4
    pages = case.rng.permutation(3 * entries)
    guessing, builder = GuessChains(given(pages, "<u4"), entries), case.builder(1)

    def choices(tokens: list[int]) -> Array:
        records = np.zeros(len(tokens), CHOICE)
        records["chosen"]["token"], records["chosen"]["value"] = tokens, -np.arange(len(tokens))
        return records

    def expect_rows(tokens: list[int], positions: Array) -> None:
        tables, hidden = entries * np.arange(3), np.maximum(positions - REACH, 0) // PAGE
        cells = pages[tables + positions // PAGE] * PAGE + positions % PAGE
        case.expect_exactly(
            guessing.rows.rows, row_records(positions, tokens=tokens, tables=tables, cells=cells)
        )
        seen = row_records(
            positions - hidden * PAGE, tokens=tokens, tables=tables + hidden, rope_positions=positions
        )
        case.expect_exactly(guessing.seen.rows, seen)

    # Of three segments' drafts, one of three stands, both of two, and the last has none.
    positions = [61, 62, 63, 64, far, far + 1, far + 2, 0]
    window = row_records(positions, tokens=range(10, 18), tables=entries * np.repeat([0, 1, 2], [4, 3, 1]))
    case.commands += [
        *(
            Copy(region, given(np.zeros(region.nbytes, np.uint8)))
            for region in (guessing.rows.rows, guessing.made)
        ),
        Copy(guessing.mailbox.host("live"), given([3], "<u4")),
        Copy(guessing.mailbox.host("chains"), given(np.array([(0, 0, 3), (4, 4, 2), (7, 7, 0)], CHAIN))),
    ]
    guessing.begin(builder, given(window), given(choices([11, 40, 13, 41, 15, 16, 42, 999])), 50)
    expect_rows([40, 42, 49], starts := np.array([63, far + 3, 1]))

    case.commands.append(Copy(guessing.choices, given(choices([2, 0, 3]))))
    for _ in range(2):
        guessing.advance(builder, given([20, 21, 22], "<u4"), 3)
    expect_rows([22, 20, 22], starts + 2)
    for chain, guess in enumerate([(22, 0), (20, -1), (NO_TOKEN, -2)]):
        case.expect_exactly(
            guessing.guesses.skip(chain * JOB_ROWS * SCORED.itemsize), np.array([guess] * 2, SCORED)
        )
