"""Cases for the convolution and the delta rule over several windows, against the plain recurrence."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from strata.ops.attention import AttentionMetadata
from strata.ops.builder import Activations, ProgramBuilder, given
from strata.ops.cases.case import Case, given_rows, given_vector, row_records, side_by_side, with_halves
from strata.ops.cases.formulas import Array, rms, sigmoid, swish
from strata.ops.cases.verdict import Measure, error
from strata.ops.convolution import Convolution
from strata.ops.delta import Decay, DeltaHeads, DeltaRule, GatedNorm
from strata.ops.ngrams import admit
from strata.ops.program import Storage
from strata.ops.records import JOB_ROWS

FLOAT32 = 2e-5
FP16 = 2e-3  # for a prompt whose inputs are fp16, as its operands then are
ENTRIES = 5  # of a sequence's page table
LENGTH = 90

# Its shape's rows, whether it is a prompt, and its (sequence, start, count) segments.
Window = tuple[int, bool, list[tuple[int, int, int]]]
WINDOWS: list[Window] = [
    (40, True, [(1, 0, 37)]),
    (1, False, [(0, 0, 1)]),
    (40, True, [(1, 37, 2)]),
    (8, False, [(0, 1, 3), (1, 39, 4)]),
    (40, True, [(1, 43, 40)]),
    (8, False, [(1, 83, 7), (0, 4, 1)]),
]


class Drafted(NamedTuple):
    """One sequence's rows in a window with drafts. They start where the sequence has got to."""

    sequence: int
    drafts: int
    accepted: int
    sure: int = 1  # before the drafts


DRAFTED: list[list[Drafted]] = [
    *([Drafted(accepted % 2, JOB_ROWS - 1, accepted)] for accepted in reversed(range(JOB_ROWS))),
    [Drafted(0, 3, 2), Drafted(1, 3, 3)],
    [Drafted(1, 2, 1), Drafted(0, 4, 0)],
    [Drafted(0, 4, 4), Drafted(1, 2, 2)],
    [Drafted(0, 5, 3), Drafted(1, 1, 1)],
    [Drafted(1, 6, 4), Drafted(0, 0, 0)],
    [Drafted(0, 0, 0), Drafted(1, 2, 1, sure=3)],
    [Drafted(0, 0, 0)],
    [Drafted(1, 0, 0)],
]


class Layer(Protocol):
    """A layer with state, and its reference. Inputs and results are [sequence][position][width]."""

    inputs: Array

    def __call__(
        self, builder: ProgramBuilder, metadata: AttentionMetadata, values: Array
    ) -> Activations: ...

    def expected(self) -> Array: ...


class Net:
    """A delta net with random weights and inputs. With `halves`, it is given the inputs in fp16 too."""

    def __init__(
        self,
        rng: np.random.Generator,
        heads: DeltaHeads,
        silu: bool,
        *,
        halves: bool = False,
        length: int = LENGTH,
    ) -> None:
        self._heads, self._silu = heads, silu
        self._given = with_halves if halves else given_rows
        self._widths = [heads.qkv_width, heads.width, heads.count, heads.count]
        self.inputs = rng.normal(0, 1.5, (2, length, sum(self._widths) + -sum(self._widths) % 16))
        self._taps, self._weights = rng.normal(0, 0.5, (4, heads.qkv_width)), rng.normal(1, 0.2, heads.size)
        # From heads that forget nothing to heads that forget everything.
        self._rates = -np.geomspace(1e-3, 60, heads.count)
        self._biases = rng.permutation(np.linspace(-9, 3, heads.count))
        convolution = Convolution(given_vector(self._taps), 4, 1, 2, ENTRIES)
        decay = Decay(given_vector(self._rates), given_vector(self._biases))
        self.rule = DeltaRule(
            heads, convolution, decay, GatedNorm(given_vector(self._weights), 1e-6, silu), 2
        )
        _poison(convolution.ring)
        _poison(self.rule.state)

    def __call__(self, builder: ProgramBuilder, metadata: AttentionMetadata, values: Array) -> Activations:
        heads, (qkv, gate, beta, alpha) = self._heads, side_by_side(self._given(values), self._widths)
        if heads.grouped:
            alpha = beta.columns(heads.count // heads.key_count, heads.count)
        return self.rule(builder, metadata, qkv, gate, beta, alpha)

    def expected(self) -> Array:
        heads, length = self._heads, self.inputs.shape[1]
        qkv, gate, beta, alpha, _ = np.split(self.inputs, np.cumsum(self._widths), axis=2)
        by_head = _convolved(qkv, self._taps, 1).reshape(2, length, -1, heads.size)
        q, k, v = np.split(by_head, [heads.key_count, 2 * heads.key_count], axis=2)
        shared = np.arange(heads.count) % heads.key_count
        if heads.grouped:
            both = np.dstack([beta, alpha]).reshape(2, length, heads.key_count, 2, -1)
            shared, (beta, alpha) = np.sort(shared), np.moveaxis(both, 3, 0).reshape(2, *beta.shape)
        q, k = ((x / np.sqrt(np.sum(x**2, axis=3, keepdims=True) + 1e-6))[:, :, shared] for x in (q, k))
        decay = np.exp(self._rates * np.logaddexp(0, alpha + self._biases))
        state, read = np.zeros((2, heads.count, heads.size, heads.size)), np.zeros_like(v)
        for at in range(length):
            state *= decay[:, at, :, None, None]
            change = sigmoid(beta[:, at, :, None]) * (v[:, at] - np.einsum("shkv,shk->shv", state, k[:, at]))
            state += k[:, at, :, :, None] * change[:, :, None]
            read[:, at] = np.einsum("shkv,shk->shv", state, q[:, at]) / np.sqrt(heads.size)
        return np.asarray(
            rms(read, self._weights).reshape(gate.shape) * (swish if self._silu else sigmoid)(gate)
        )


class NgramGate:
    """The gate of the n-gram embedding, and the dilated convolution after it."""

    def __init__(self, rng: np.random.Generator, width: int, streams: int, taps: int, dilation: int) -> None:
        self._width, self._wide, self._dilation = width, streams * width, dilation
        self.inputs = rng.normal(size=(2, LENGTH, 2 * self._wide + width))
        self._norms, self._taps = rng.normal(1, 0.2, (3, self._wide)), rng.normal(0, 0.5, (taps, self._wide))
        self._convolution = Convolution(given_vector(self._taps), taps, dilation, 2, ENTRIES)
        _poison(self._convolution.ring)

    def __call__(self, builder: ProgramBuilder, metadata: AttentionMetadata, values: Array) -> Activations:
        residual = given_rows(values[:, : self._wide])
        _, key, value = side_by_side(given_rows(values), [self._wide, self._wide, self._width])
        admitted = admit(builder, residual, key, value, [*map(given_vector, self._norms)], 1e-6)
        self._convolution.add(builder, metadata, residual, admitted)
        return residual

    def expected(self) -> Array:
        width, wide = self._width, self._wide
        parts = np.split(self.inputs, [wide, 2 * wide], axis=2)
        residual, key, value = (x.reshape(2, LENGTH, -1, width) for x in parts)
        key_norm, query_norm, output_norm = self._norms.reshape(3, -1, width)
        agreement = np.sum(rms(key, key_norm) * rms(residual, query_norm), axis=3, keepdims=True) / np.sqrt(
            width
        )
        taken = sigmoid(np.sign(agreement) * np.sqrt(np.maximum(np.abs(agreement), 1e-6))) * value
        history = _convolved(rms(taken, output_norm).reshape(2, LENGTH, wide), self._taps, self._dilation)
        return np.asarray((residual + taken).reshape(history.shape) + history)


def through_windows(
    layer: Layer, windows: Sequence[Window], new_builder: Callable[[int, int, bool], ProgramBuilder]
) -> Iterator[tuple[ProgramBuilder, Activations, Array]]:
    """Yields each window's builder and results, and the (sequence, position) of each row in use."""
    for rows, prompt, segments in windows:
        live = [(sequence, at) for sequence, start, count in segments for at in range(start, start + count)]
        builder = new_builder(rows, len(live), prompt)
        yield builder, layer(builder, *_window(layer, rows, live)), np.array(live)


def through_drafts(
    net: Net, windows: Sequence[Sequence[Drafted]], new_builder: Callable[[int, int, bool], ProgramBuilder]
) -> Iterator[tuple[ProgramBuilder, Activations, Array]]:
    """Each window's step and results, and the (row, sequence, position) of each row that stands.

    As in a worker, a sequence's drafts are settled only when its next window comes.
    """
    reached, unsettled = [0, 0], np.zeros((2, 2), "<u4")
    for segments in windows:
        live: list[tuple[int, int]] = []
        standing: list[int] = []
        due, drafted = np.zeros_like(unsettled), 0
        for sequence, drafts, accepted, sure in segments:
            start = reached[sequence]
            standing += range(len(live), len(live) + sure + accepted)
            drafted |= ((1 << drafts) - 1) << (len(live) + sure)
            live += [(sequence, at) for at in range(start, start + sure + drafts)]
            due[sequence] = unsettled[sequence]
            unsettled[sequence] = start + sure, accepted
            reached[sequence] += sure + accepted
        builder = new_builder(JOB_ROWS if len(live) > 1 else 1, len(live), False)
        metadata, values = _window(net, builder.rows, live)
        values[np.setdiff1d(range(len(live)), standing)] *= -1  # a rejected draft is another token
        net.rule.settle(builder, given(due))
        found = net(
            builder,
            replace(metadata, drafted=given([drafted], "<u4")) if builder.rows > 1 else metadata,
            values,
        )
        yield builder, found, np.array([(row, *live[row]) for row in standing])


def rule(case: Case, size: int = 128, key_run: int = 0, *, halves: bool = False) -> None:
    """Checks prompt chunks and decode windows that share the states of two sequences."""
    net = Net(
        case.rng, DeltaHeads(2, 2 * (key_run or 3), size, grouped=key_run > 0), silu=False, halves=halves
    )
    expect_windows(case, net, WINDOWS, FP16 if halves else FLOAT32)


def drafts(case: Case, size: int = 128, key_run: int = 0) -> None:
    """Checks windows with drafts, of which any number stand."""
    net = Net(case.rng, DeltaHeads(2, 2 * (key_run or 3), size, grouped=key_run > 0), silu=False)
    expected = net.expected()

    def measure(standing: Array, found: Array) -> list[Measure]:
        rows, sequences, positions = standing.T
        return [Measure(error(found[rows], expected[sequences, positions]), FLOAT32)]

    for _, rows, standing in through_drafts(net, DRAFTED, case.builder):
        case.judge(partial(measure, standing), rows)


def ngram_gate(case: Case) -> None:
    """Checks the n-gram gate and its dilated convolution."""
    expect_windows(case, NgramGate(case.rng, 96, 4, 4, 3), WINDOWS, FLOAT32)


def expect_windows(case: Case, layer: Layer, windows: Sequence[Window], tolerance: float) -> None:
    """Runs the layer over the windows, and expects its reference in each."""
    expected = layer.expected()
    for _, rows, live in through_windows(layer, windows, case.builder):
        case.expect(rows, expected[*live.T], tolerance)


def _window(layer: Layer, rows: int, live: Sequence[tuple[int, int]]) -> tuple[AttentionMetadata, Array]:
    """Returns the metadata of these (sequence, position), and their inputs, padded to `rows`."""
    values = np.full((rows, layer.inputs.shape[-1]), np.nan)
    values[: len(live)] = [layer.inputs[place] for place in live]
    records = row_records([at for _, at in live], tables=[sequence * ENTRIES for sequence, _ in live])
    return AttentionMetadata(given(records), given([0], "<u4")), values


def _convolved(x: Array, weights: Array, dilation: int) -> Array:
    """Returns silu of the convolution of x [sequence][position][channel] by weights [tap][channel]."""
    padded = np.pad(x, [(0, 0), ((len(weights) - 1) * dilation, 0), (0, 0)])
    terms = [tap * padded[:, index * dilation :][:, : x.shape[1]] for index, tap in enumerate(weights)]
    return swish(np.sum(terms, axis=0))


def _poison(storage: Storage) -> None:
    storage.contents = b"\xff" * storage.nbytes
