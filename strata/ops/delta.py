"""The gated delta rule: a recurrence in decode, and groups of rows solved together in a prompt.

spirv/recurrent/delta.h has the equations.
"""

from dataclasses import dataclass

from strata.ops.attention import AttentionMetadata
from strata.ops.builder import Activations, ProgramBuilder
from strata.ops.convolution import Convolution
from strata.ops.manifest import Arguments, exported
from strata.ops.program import KernelId, Kind, Region, Storage
from strata.ops.records import JOB_ROWS, divide_up, round_up
from strata.ops.rowwise import work_groups_per_row
from strata.ops.weights import Vector

_STRIP = exported("delta", "STRIP")  # columns of a state that a work-group takes
_STEPS = exported("delta", "STEPS")  # rows of a prompt that are solved together
_STEPS_BYTES = exported("delta", "STEPS_BYTES")
_NOTE_TAIL = exported("delta", "NOTE_TAIL")
_MAX_FUSED_SIZE = exported("delta_fused", "MAX_FUSED_SIZE")
_MAX_TILED_SIZE = exported("delta_tiled", "MAX_TILED_SIZE")
# What delta_tiled's `prepare` leaves for a group of rows.
_KEY_KINDS = exported("delta_tiled", "KEY_KINDS")  # matrices of _STEPS x size, for a key head
_MIXER_KINDS = exported("delta_tiled", "MIXER_KINDS")  # matrices of _STEPS x _STEPS, for a value head
_FADE_KINDS = exported("delta_tiled", "FADE_KINDS")  # vectors of _STEPS floats, for a value head
_SETTLE_WORK_GROUPS = 4  # for one head on a GPU


@dataclass(frozen=True)
class DeltaHeads:
    """The shape of a delta net's heads."""

    key_count: int
    count: int  # of value heads
    size: int  # of both
    grouped: bool = False  # a key head's value heads are neighbours: see KEY_RUN in spirv/recurrent/delta.h

    @property
    def constants(self) -> dict[str, int]:
        """The specialisation constants of its kernels."""
        return {"SIZE": self.size, "KEY_RUN": self.count // self.key_count if self.grouped else 0}

    @property
    def width(self) -> int:
        return self.count * self.size

    @property
    def qkv_width(self) -> int:
        return (2 * self.key_count + self.count) * self.size


@dataclass(frozen=True)
class Decay:
    """The weights of each head's decay. A state is multiplied by exp(rates * softplus(alpha + biases))."""

    rates: Vector
    biases: Vector


@dataclass(frozen=True)
class GatedNorm:
    """The output's RMS norm of each head, which is multiplied by sigmoid(gate) or silu(gate)."""

    weights: Vector
    epsilon: float
    silu: bool


class DeltaRule:
    """One layer's recurrent states, with the convolution before them and the norm after."""

    def __init__(
        self, heads: DeltaHeads, convolution: Convolution, decay: Decay, norm: GatedNorm, sequences: int
    ) -> None:
        self._heads = heads
        self._convolution = convolution
        self._decay = decay
        self._norm = norm
        self._state_bytes = 4 * heads.width * heads.size
        self.state = Storage(
            f"state of {decay.rates.storage.name}", sequences * self._state_bytes, Kind.STATE
        )
        self._sequences = sequences
        notes = sequences * JOB_ROWS * heads.count
        self.journal = Storage(
            f"drafts of {self.state.name}", 4 * notes * (2 * heads.size + _NOTE_TAIL), Kind.STATE
        )

    def settle(self, builder: ProgramBuilder, accepted: Region) -> None:
        """Takes each sequence's state through the drafts that were accepted in its last window.

        `accepted` is uint32 [sequences][2]: the position of the first accepted draft, and their count.
        """
        builder.launch(
            self._kernel(builder, "settle"),
            [self._heads.count, 1 if builder.target.cpu else _SETTLE_WORK_GROUPS, self._sequences],
            state=self.state.at(),
            journal=self.journal.at(),
            accepted=accepted,
            moved=2 * self._state_bytes,
        )

    def __call__(
        self,
        builder: ProgramBuilder,
        metadata: AttentionMetadata,
        qkv: Activations,
        gate: Activations,
        beta: Activations,
        alpha: Activations,
    ) -> Activations:
        """Advances the states through the window's rows, and returns their normed and gated output.

        `beta` and `alpha` are logits, from one matmul and in that order.
        """
        heads = self._heads
        gates: Arguments = {
            "gates": beta.floats,
            "rates": self._decay.rates.storage.at(),
            "biases": self._decay.biases.storage.at(),
            "gate_stride": beta.stride,
            "gamma_start": (alpha.floats.offset - beta.floats.offset) // 4,
        }
        y = builder.new_input("gated", heads.width)
        if not builder.prompt and heads.size <= _MAX_FUSED_SIZE and builder.target.trusts("delta_fused"):
            self._advance_fused(builder, metadata, y, qkv, gate, gates)
            return y
        if builder.prompt and heads.size <= _MAX_TILED_SIZE and builder.target.trusts("delta_tiled"):
            y = builder.with_interleaved(y)
            self._scan_tiled(builder, metadata, y, qkv, gate, gates)
            return y

        padding = _STEPS if builder.prompt else 1
        qkv = self._convolution.heads(builder, metadata, qkv, heads.size, 2 * heads.key_count, padding)
        output = builder.scratch("delta output", 4 * round_up(builder.rows, padding) * heads.width)
        if builder.prompt:
            self._scan(builder, metadata, output, qkv, gates)
        else:
            self._recur(builder, metadata, output, qkv, gates)
        builder.launch(
            self._kernel(builder, "finish"),
            [builder.rows, work_groups_per_row(builder, y.subblocks)],
            **y.forms,
            input=output,
            gate=gate.floats,
            weights=self._norm.weights.storage.at(),
            live=builder.live,
            subblocks=y.subblocks,
            gate_stride=gate.stride,
            with_silu=self._norm.silu,
            epsilon=self._norm.epsilon,
        )
        return y

    def _advance_fused(
        self,
        builder: ProgramBuilder,
        metadata: AttentionMetadata,
        y: Activations,
        qkv: Activations,
        output_gate: Activations,
        gates: Arguments,
    ) -> None:
        """Launches a decode window's convolution, recurrence and norm as one kernel."""
        heads, convolution, norm = self._heads, self._convolution, self._norm
        builder.launch(
            builder.target.kernel("delta_fused", "advance", **heads.constants),
            [heads.count, builder.rows],
            **y.forms,
            **gates,
            **self._draft_arguments(builder, metadata),
            state=self.state.at(),
            ring=convolution.ring.at(),
            qkv=qkv.floats,
            tap_weights=convolution.weights.storage.at(),
            output_gate=output_gate.floats,
            norm_weights=norm.weights.storage.at(),
            rows=metadata.rows,
            live=builder.live,
            stride=qkv.stride,
            key_heads=heads.key_count,
            entries=convolution.entries,
            length=convolution.length,
            taps=convolution.taps,
            output_gate_stride=output_gate.stride,
            with_silu=norm.silu,
            epsilon=norm.epsilon,
            moved=2 * self._state_bytes,
        )

    def _recur(
        self,
        builder: ProgramBuilder,
        metadata: AttentionMetadata,
        output: Region,
        qkv: Activations,
        gates: Arguments,
    ) -> None:
        """Launches a decode window's recurrence, which takes each sequence's rows in turn."""
        heads = self._heads
        builder.launch(
            self._kernel(builder, "recur"),
            [heads.count, 1 if builder.target.cpu else heads.size // _STRIP, builder.rows],
            **gates,
            **self._draft_arguments(builder, metadata),
            output=output,
            state=self.state.at(),
            qkv=qkv.floats,
            rows=metadata.rows,
            live=builder.live,
            stride=qkv.stride,
            key_heads=heads.key_count,
            entries=self._convolution.entries,
            moved=2 * self._state_bytes,
        )

    def _scan(
        self,
        builder: ProgramBuilder,
        metadata: AttentionMetadata,
        output: Region,
        qkv: Activations,
        gates: Arguments,
    ) -> None:
        """Launches a prompt's scan: all groups of rows are prepared at once, and then meet the state."""
        heads, groups = self._heads, divide_up(builder.rows, _STEPS)
        steps = builder.scratch("delta steps", groups * heads.count * _STEPS_BYTES)
        builder.launch(
            self._kernel(builder, "prepare"),
            [heads.count, groups],
            **gates,
            steps=steps,
            qkv=qkv.floats,
            live=builder.live,
            stride=qkv.stride,
            key_heads=heads.key_count,
        )
        builder.launch(
            self._kernel(builder, "scan"),
            [heads.count, heads.size // _STRIP],
            output=output,
            state=self.state.at(),
            qkv=qkv.floats,
            steps=steps,
            rows=metadata.rows,
            live=builder.live,
            stride=qkv.stride,
            key_heads=heads.key_count,
            entries=self._convolution.entries,
        )

    def _scan_tiled(
        self,
        builder: ProgramBuilder,
        metadata: AttentionMetadata,
        y: Activations,
        qkv: Activations,
        output_gate: Activations,
        gates: Arguments,
    ) -> None:
        """Launches a prompt's convolution, scan and norm on matrix engines, from fp16 where there is any."""
        heads, convolution, norm = self._heads, self._convolution, self._norm
        halves = bool(qkv.halves and output_gate.halves)
        value_bytes, groups = 2 if halves else 4, divide_up(builder.rows, _STEPS)
        row_bytes = {
            "keys": value_bytes * heads.key_count * _KEY_KINDS * heads.size,
            "mixers": value_bytes * heads.count * _MIXER_KINDS * _STEPS,
            "fades": 4 * heads.count * _FADE_KINDS,
            "values": value_bytes * heads.width,
        }
        common: Arguments = {
            **{name: builder.scratch(f"delta {name}", groups * _STEPS * n) for name, n in row_bytes.items()},
            "rows": metadata.rows,
            "live": builder.live,
            "entries": convolution.entries,
        }
        prepared = sum(row_bytes.values())
        builder.launch(
            builder.target.kernel("delta_tiled", "prepare", **heads.constants, HALVES=halves),
            [heads.key_count, groups],
            **common,
            **gates,
            qkv=qkv.halves if halves else qkv.floats,
            ring=convolution.ring.at(),
            tap_weights=convolution.weights.storage.at(),
            stride=qkv.stride,
            heads=heads.count,
            length=convolution.length,
            taps=convolution.taps,
            moved=builder.rows * (value_bytes * heads.qkv_width + 8 * heads.count + prepared),
        )
        convolution.keep(builder, metadata, qkv, halves=halves)
        builder.launch(
            builder.target.kernel("delta_tiled", "scan", **heads.constants, HALVES=halves),
            [heads.count],
            **common,
            **y.forms,
            interleaved=y.interleaved_groups,
            state=self.state.at(),
            output_gate=output_gate.halves if halves else output_gate.floats,
            norm_weights=norm.weights.storage.at(),
            key_heads=heads.key_count,
            output_gate_stride=output_gate.stride,
            with_silu=norm.silu,
            epsilon=norm.epsilon,
            moved=builder.rows * (prepared + 2 * value_bytes * heads.width) + 2 * self._state_bytes,
        )

    def _draft_arguments(self, builder: ProgramBuilder, metadata: AttentionMetadata) -> Arguments:
        """Returns where a decode kernel keeps drafts apart from the state, if the window may have any."""
        if metadata.drafted is None:
            return {"draft_state": None, "journal": None, "drafted": None}
        # A sequence with drafts has two rows at least.
        states = builder.rows // 2 if self._sequences > 1 else 1
        return {
            "draft_state": builder.scratch("states after drafts", states * self._state_bytes),
            "journal": self.journal.at(),
            "drafted": metadata.drafted,
        }

    def _kernel(self, builder: ProgramBuilder, name: str) -> KernelId:
        return builder.target.kernel("delta", name, **self._heads.constants)
