"""Gives the caches that a model's layers declare their memory, and writes the launches that use them. No I/O.

Attention layers share one pool of pages: page n of the pool is page n of every layer's keys and values. Each
sequence has a table of its pages, which the engine chooses. Recurrent layers have one state for each
sequence instead, and a layer with a sliding window has a ring of pages, which is saved as such a state is.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import assert_never

from strata._errors import OptionError
from strata.models.architecture import Architecture
from strata.models.description import (
    AttentionSpec,
    CacheSpec,
    ConvolutionSpec,
    DeltaNetSpec,
    DraftInputSpec,
    FullAttentionSpec,
    SlidingAttentionSpec,
    SparseAttentionSpec,
)
from strata.ops.attention import (
    Angles,
    AttentionMetadata,
    Cache,
    RotaryEmbedding,
    Selection,
    angles,
    attend,
    rotate_and_store,
)
from strata.ops.builder import Activations, ProgramBuilder
from strata.ops.convolution import Convolution
from strata.ops.delta import DeltaRule
from strata.ops.draft import MtpProjection
from strata.ops.indexer import Index, pool_and_rotate, select
from strata.ops.program import Kind, Region, Storage
from strata.ops.records import PAGE, divide_up
from strata.ops.residency import Residency, fetch_counter, least_positions
from strata.ops.sliding import ChunkPages, Rings
from strata.ops.weights import Vector
from strata.worker.launch import WorkerLaunch


@dataclass(frozen=True)
class CacheConfig:
    """The sizes and the type that all of a model's caches are made for."""

    context: int  # tokens of one sequence at most
    pages: int  # in the pool that all sequences share
    sequences: int
    kv: str  # a key of KV_BITS
    kv_resident: int | None  # positions of a sparse layer that stay on the device. None: all

    @classmethod
    def of(cls, launch: WorkerLaunch) -> "CacheConfig":
        """Returns what a launch asks for. Its pool is one context, unless it says otherwise."""
        choices, options = launch.choices, launch.options
        context_pages = divide_up(choices.max_context, PAGE)
        return cls(
            context=choices.max_context,
            pages=choices.kv_pages or round(context_pages * (options.kv_contexts or 1)),
            sequences=options.parallel,
            kv=choices.kv,
            kv_resident=options.kv_resident or None,
        )

    @property
    def table_entries(self) -> int:
        """The pages of one sequence at most."""
        return divide_up(self.context, PAGE)

    @property
    def tokens(self) -> int:
        """The tokens of all sequences together at most."""
        return self.context if self.pages == self.table_entries else self.pages * PAGE


class DeviceCacheManager:
    """The memory of every cache that one stage's layers declare, and where each lies.

    With `kv_resident`, a sparse layer's keys and values lie on the host, and kernels bring what attention
    selects. A full layer reads all of its cache for every token, so that always stays on the device.
    """

    def __init__(self, model: Architecture, config: CacheConfig) -> None:
        self.config = config
        self.resident_positions = _resident_positions(model, config)  # None if all is on the device
        self.fetch_counter: Storage | None = None  # of blocks fetched from the host, if any layer lies there

        # The storages, by what a save or a plan needs to know of them.
        self.on_device: list[Storage] = []
        self.paged: list[Storage] = []  # with a part for each page, on the device or the host
        self.recurrent: list[Storage] = []  # with a part for each sequence, which cannot be rewound
        self.directories: list[Storage] = []  # of the device's copies of host pages; zeros drop the copies

        # What the launches use, by spec.
        self.kv: dict[AttentionSpec, Cache] = {}
        self.rings: dict[int, Rings] = {}  # by the size of a sliding window
        self.residencies: dict[AttentionSpec, Residency] = {}
        self.indexes: dict[SparseAttentionSpec, Index] = {}
        self.convolutions: dict[ConvolutionSpec, Convolution] = {}
        self.delta_rules: dict[DeltaNetSpec, DeltaRule] = {}
        self.draft_inputs: dict[DraftInputSpec, MtpProjection] = {}
        for spec in model.description.caches:
            self._add(spec)

    @property
    def device_bytes(self) -> int:
        return sum(storage.nbytes for storage in self.on_device)

    @property
    def table_bytes(self) -> int:
        """The size of all sequences' page tables, which are uint32 [sequences][table_entries]."""
        return 4 * self.config.sequences * self.config.table_entries

    def window_of(self, spec: AttentionSpec) -> int:
        """Returns a layer's sliding window, or 0 if it sees the whole context."""
        return (
            spec.window if isinstance(spec, SlidingAttentionSpec) and spec.window < self.config.context else 0
        )

    def _add(self, spec: CacheSpec) -> None:
        sequences, entries = self.config.sequences, self.config.table_entries
        match spec:
            case FullAttentionSpec():
                self._add_kv_on_device(spec)
            case SlidingAttentionSpec():
                self._add_sliding(spec)
            case SparseAttentionSpec():
                index = Index(spec.layer, spec.index, sequences, entries, self.config.pages)
                self.indexes[spec] = index
                self._keep_per_page(index.pooled)
                self._keep_per_sequence(index.recent)
                if self.resident_positions is None:
                    self._add_kv_on_device(spec)
                else:
                    self._add_kv_on_host(spec, self.resident_positions)
            case ConvolutionSpec():
                convolution = Convolution(spec.weights, spec.taps, spec.dilation, sequences, entries)
                self.convolutions[spec] = convolution
                self._keep_per_sequence(convolution.ring)
            case DeltaNetSpec():
                self._add(spec.convolution)
                rule = DeltaRule(
                    spec.heads, self.convolutions[spec.convolution], spec.decay, spec.norm, sequences
                )
                self.delta_rules[spec] = rule
                self._keep_per_sequence(rule.state)
            case DraftInputSpec():
                projection = MtpProjection(
                    spec.matrix, spec.norms, spec.epsilon, sequences, entries, apart=spec.norms_apart
                )
                self.draft_inputs[spec] = projection
                self._keep_per_sequence(projection.ring)
            case _:
                assert_never(spec)

    def _add_kv_on_device(self, spec: AttentionSpec) -> None:
        cache = Cache(spec.layer, spec.heads, self.config.pages, self.config.kv)
        self.kv[spec] = cache
        self._keep_per_page(cache.keys)
        self._keep_per_page(cache.values)

    def _add_sliding(self, spec: SlidingAttentionSpec) -> None:
        config = self.config
        if not self.window_of(spec):
            self._add_kv_on_device(spec)
            return
        rings = self.rings.setdefault(spec.window, Rings(spec.window, config.sequences, config.table_entries))
        cache = self.kv[spec] = Cache(spec.layer, spec.heads, rings.pages, config.kv)
        self._keep_per_sequence(cache.keys)
        self._keep_per_sequence(cache.values)

    def _add_kv_on_host(self, spec: SparseAttentionSpec, positions: int) -> None:
        config = self.config
        self.fetch_counter = self.fetch_counter or fetch_counter()
        residency = Residency(
            spec.layer, spec.heads, config.pages, config.kv, positions, spec.index.ratio, self.fetch_counter
        )
        self.residencies[spec] = residency
        self.kv[spec] = residency.whole
        self.on_device += residency.on_device
        self.paged += [residency.whole.keys, residency.whole.values]
        self.directories += residency.directory

    def _keep_per_page(self, storage: Storage) -> None:
        self.on_device.append(storage)
        self.paged.append(storage)

    def _keep_per_sequence(self, storage: Storage) -> None:
        self.on_device.append(storage)
        self.recurrent.append(storage)


class PagedForward:
    """The `ForwardContext` of one program, which appends the launches that use a manager's caches.

    `reach` is where the rows stand among the positions that they attend to, if those are not all.
    """

    def __init__(
        self,
        caches: DeviceCacheManager,
        builder: ProgramBuilder,
        metadata: AttentionMetadata,
        reach: AttentionMetadata | None = None,
    ) -> None:
        self._caches = caches
        self._builder = builder
        self._metadata = metadata
        self._reach = reach or metadata
        self._angles: dict[RotaryEmbedding, Angles] = {}  # layers with one rope share its table
        self._placed: dict[int, tuple[AttentionMetadata, ChunkPages | None]] = {}  # by sliding window
        self._chunk_caches: dict[AttentionSpec, Cache] = {}  # in which a prompt's sliding layers work

    @property
    def rows(self) -> Region:
        return self._metadata.rows

    @property
    def images(self) -> Region | None:
        return self._metadata.images

    def prepare_tables(self, layers: range) -> None:
        """Computes these layers' tables for rope and sliding windows now, not when each is first needed.

        A table outlives many layers. Made among them, it would hold on to one of their large scratch buffers.
        """
        for spec in self._caches.kv:
            if spec.layer in layers:
                self._angles_of(spec.rope)
                self._places_of(spec)

    def _places_of(self, spec: AttentionSpec) -> tuple[AttentionMetadata, ChunkPages | None]:
        """Returns where the rows lie in a layer's cache."""
        if not (window := self._caches.window_of(spec)):
            return self._metadata, None
        if window not in self._placed:
            self._placed[window] = self._caches.rings[window].place(self._builder, self._metadata)
        return self._placed[window]

    def _angles_of(self, rope: RotaryEmbedding) -> Angles:
        if rope not in self._angles:
            self._angles[rope] = angles(self._builder, self._metadata, rope)
        return self._angles[rope]

    def store_kv(
        self,
        spec: AttentionSpec,
        qkv: Sequence[Activations],
        norms: tuple[Vector, Vector] | None,
        epsilon: float,
        *,
        norms_values: bool,
    ) -> Activations:
        builder, (metadata, chunk) = self._builder, self._places_of(spec)
        table, cache = self._angles_of(spec.rope), self._caches.kv[spec]
        if chunk:
            cache = Cache(spec.layer, spec.heads, chunk.count, self._caches.config.kv, Kind.SCRATCH)
            self._chunk_caches[spec] = cache
            chunk.load(builder, cache, self._caches.kv[spec])
        queries = rotate_and_store(
            builder, metadata, qkv, spec.heads, table, cache, norms, epsilon, norms_values=norms_values
        )
        if chunk:
            chunk.store(builder, cache, self._caches.kv[spec])
        if residency := self._caches.residencies.get(spec):
            residency.forget(builder, metadata)
        return queries

    def select_blocks(
        self,
        spec: SparseAttentionSpec,
        q: Activations,
        k: Activations,
        norms: tuple[Vector, Vector],
        epsilon: float,
    ) -> Selection:
        index = self._caches.indexes[spec]
        queries = pool_and_rotate(self._builder, self._metadata, q, k, index, spec.rope, norms, epsilon)
        return select(self._builder, self._metadata, queries, index)

    def attend(
        self,
        spec: AttentionSpec,
        queries: Activations,
        selection: Selection | None,
        gates: Activations | None,
        sinks: Vector | None,
    ) -> Activations:
        cache = self._chunk_caches.pop(spec, None) or self._caches.kv[spec]
        if selection and (residency := self._caches.residencies.get(spec)):
            cache, selection = residency.bring(self._builder, self._metadata, selection)
        window = self._caches.window_of(spec)
        return attend(
            self._builder,
            self._places_of(spec)[0] if window else self._reach,
            queries,
            spec.heads,
            cache,
            selection,
            gates,
            context=self._caches.config.context,
            window=window,
            sinks=sinks,
        )

    def add_convolution(self, spec: ConvolutionSpec, target: Activations, x: Activations) -> None:
        self._caches.convolutions[spec].add(self._builder, self._metadata, target, x)

    def delta_rule(
        self, spec: DeltaNetSpec, qkv: Activations, gate: Activations, beta: Activations, alpha: Activations
    ) -> Activations:
        return self._caches.delta_rules[spec](self._builder, self._metadata, qkv, gate, beta, alpha)

    def draft_input(
        self, spec: DraftInputSpec, embedded: Activations, hidden: Activations | None
    ) -> Activations:
        return self._caches.draft_inputs[spec](self._builder, self._metadata, embedded, hidden)

    def keep_hidden(self, spec: DraftInputSpec, hidden: Activations) -> None:
        self._caches.draft_inputs[spec].keep(self._builder, self._metadata, hidden)


def pair_work(spec: AttentionSpec) -> int:
    """Returns the multiply-adds that a token costs a layer for each position before it."""
    if isinstance(spec, SparseAttentionSpec):  # only its scoring grows with the context
        return spec.index.pair_work
    return 0 if isinstance(spec, SlidingAttentionSpec) else 2 * spec.heads.count * spec.heads.size


def bounded_work(spec: AttentionSpec, context: int) -> int:
    """Returns the multiply-adds of a token's attention, if it sees only so many positions. Otherwise 0."""
    positions = 0
    if isinstance(spec, SparseAttentionSpec):
        positions = spec.index.kept * spec.index.ratio
    elif isinstance(spec, SlidingAttentionSpec):
        positions = min(spec.window, context)
    return 2 * spec.heads.count * spec.heads.size * positions


def _resident_positions(model: Architecture, config: CacheConfig) -> int | None:
    """Returns the positions of a sparse layer that the device keeps, or None if it keeps them all."""
    if not model.is_sparse or config.kv_resident is None or config.kv_resident >= config.tokens:
        return None
    least = max(
        least_positions(spec.index.ratio, spec.index.kept)
        for spec in model.trunk_attention
        if isinstance(spec, SparseAttentionSpec)
    )
    if config.kv_resident < least:
        raise OptionError(
            f"{config.kv_resident} resident positions of the KV cache cannot hold what one decode window "
            f"selects; use at least {min(least, config.tokens)}"
        )
    return config.kv_resident
