"""Puts four layers of Flash-Next on a device, with noise for weights, so that their kernels can be timed.

The programs are the worker's own. The noise has the spread of trained weights, so that activations stay
finite, tokens choose different experts, and look-ups reach all of a codebook.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from strata.models import flash_next
from strata.models.architecture import Architecture
from strata.models.registry import describe
from strata.ops.binding import Binding
from strata.ops.cases.blocks import meaning, random_bytes
from strata.ops.catalogue import Target
from strata.ops.kernels import Kernels
from strata.ops.layout import MemoryLayout
from strata.ops.matmul import pack_kernel, pack_shape
from strata.ops.program import Command, Copy, Kind, Launch, Region, Storage, kernels_of, storages
from strata.ops.records import PAGE, TILE
from strata.ops.weights import Experts, Slab, Vector
from strata.weights.gguf_files.model_file import ModelFile, header_only
from strata.worker.planning.cache_manager import CacheConfig, DeviceCacheManager
from strata.worker.planning.programs import Programs
from strata.ze.device import Device

LAYERS = 4  # three with a delta net, and one with sparse attention

# The commonest types of the published IQ3_S file, by layer. Any other matrix is BF16, as it is there.
_TYPES = {
    "token_embd": ("IQ4_XS",),
    "output": ("Q6_K",),
    "attn_qkv": ("Q6_K", "Q5_K", "Q6_K"),
    "attn_gate": ("Q6_K", "Q4_K", "IQ4_XS"),
    "ssm_out|attn_(q|k|v|output)": ("Q6_K",) * LAYERS,
    "ffn_(gate|up)_shexp": ("Q6_K", "Q4_K", "IQ4_XS", "Q4_K"),
    "ffn_down_shexp": ("IQ4_NL",) * LAYERS,
    "ffn_(gate|up)_exps": ("IQ3_XXS", "IQ2_S", "IQ3_S", "IQ4_XS"),
    "ffn_down_exps": ("IQ4_NL", "Q2_0", "IQ4_NL", "IQ4_NL"),
    "ssm_conv1d": ("F32",) * LAYERS,
}
_SAMPLE_BYTES = 3 << 20  # of noise that a matrix repeats. A router's rows all differ
_EMBEDDING_DEVIATION = 16.0  # outweighs what layers add, so that equal tokens choose the same experts
_ARENA_BYTES = 1 << 30


class Sizes(NamedTuple):
    """How large the model is made. Its other sizes are always Flash-Next's."""

    experts: int
    vocabulary: int
    prompt: int  # rows of a chunk
    context: int


class NoiseModel:
    """The model's programs and memory for one window, of `rows` rows of which `samples` are sampled.

    Making one touches no device. `load` does.
    """

    def __init__(self, target: Target, sizes: Sizes, *, prompt: bool, rows: int, samples: int) -> None:
        model = describe(_header(sizes))
        config = CacheConfig(sizes.context, sizes.context // PAGE, sequences=1, kv="fp16", kv_resident=None)
        caches = DeviceCacheManager(model, config)
        self.programs = programs = Programs(model, caches, target, sizes.prompt, verifies=True, parks=False)
        self.body = programs.shape_for("prompt" if prompt else "decode", rows)
        self.head = programs.shape_for("head", samples)
        self._running = [*programs.by_shape[self.body], *programs.by_shape[self.head]]

        # For each layer, the slots of all its experts, and the host memory that their addresses come from.
        self._pools = {
            experts: Storage("expert slots", experts.count * experts.slot_bytes, Kind.CONSTANT)
            for experts in model.description.experts
        }
        self._addresses = {experts: _source(bytes(experts.slots.nbytes)) for experts in self._pools}
        self._filling: list[Command] = [
            *(Copy(experts.slots.at(), addresses) for experts, addresses in self._addresses.items()),
            *_contents(programs, self._running),
            *_weights(target, model, self._pools),
        ]
        self.layout = MemoryLayout([self._running, self._filling], [], _ARENA_BYTES)

    async def load(self, device: Device, kernels: Kernels, timeout: float) -> Binding:
        """Builds the kernels, and allocates and fills the memory, which the caller frees."""
        await kernels.build(kernels_of([*self._filling, *self._running]))
        binding = Binding(device, kernels, self.layout, temporary=True)
        zeroing = device.compute.new_list("zeros")
        for storage in self.layout.locations:
            if storage.kind is Kind.HOST:
                binding.view(storage.at())[:] = storage.contents or bytes(storage.nbytes)
            elif storage.kind is Kind.STATE:
                zeroing.fill(binding.buffer(storage.at()))
        zeroing.close()
        for experts, pool in self._pools.items():
            first = binding.buffer(pool.at()).address
            addresses = first + experts.slot_bytes * np.arange(experts.count, dtype="<u8")
            binding.view(self._addresses[experts])[:] = addresses.tobytes()
        for commands in zeroing, binding.record("noise", self._filling):
            await device.compute.submit([commands]).wait(timeout)
            commands.destroy()
        return binding


def _header(sizes: Sizes) -> ModelFile:
    """Returns the model's header. It has no n-gram layer, whose time is mostly the disk's."""
    keys = {
        key: value for key, value in flash_next.settings(LAYERS, sizes.experts).items() if "ple." not in key
    }
    tensors = []
    for name, shape in flash_next.shapes(LAYERS, sizes.experts):
        layer = int(name.split(".")[1]) if name.startswith("blk.") else 0
        role = role_of(name)
        if role.startswith(("ple_", "per_layer_")):
            continue
        by_layer = next((types for pattern, types in _TYPES.items() if re.fullmatch(pattern, role)), None)
        type_name = by_layer[layer] if by_layer else "F32" if len(shape) == 1 else "BF16"
        if role == "ffn_gate_inp_shexp":
            type_name = "BF16"  # a vector in the file, and a row of the router's matrix here
        is_vocabulary = role in ("token_embd", "output")
        tensors.append((name, (shape[0], sizes.vocabulary) if is_vocabulary else shape, type_name))
    return header_only("qwen4exp", keys, tensors)


def role_of(name: str) -> str:
    """Returns the name of a tensor or a matrix without its layer, such as `attn_output`."""
    return re.sub(r"^blk\.\d+\.|\.weight$", "", name)


def _contents(programs: Programs, running: Sequence[Command]) -> Iterator[Copy]:
    """Yields the copies that fill all but the matrices: the programs' tables, the vectors and the caches."""
    rng = np.random.default_rng(0)
    for storage in storages(running):
        if storage.contents and storage.kind is not Kind.HOST:
            yield Copy(storage.at(), _source(storage.contents))
    for vector in programs.model.description.vectors:
        yield Copy(vector.storage.at(), _source(_vector(rng, vector)))
    # Any two or four of these bytes are a normal float below 1, so they suit a cache of either type.
    count = _SAMPLE_BYTES // 2
    cached = _source((rng.choice([-1, 1], count) * rng.uniform(0.25, 1, count)).astype("<f2").tobytes())
    for storage in (*programs.caches.paged, *programs.caches.recurrent):
        yield from _repeated(storage.at(), cached)


def _vector(rng: np.random.Generator, vector: Vector) -> bytes:
    values = rng.normal(0, 0.5, vector.storage.nbytes // 4)
    role = role_of(vector.storage.name)
    if role.endswith("norm"):
        values = np.ones_like(values)
    elif role == "ssm_a":  # a state that grew with each token would overflow
        values = -np.abs(values)
    return values.astype("<f4").tobytes()


def _weights(target: Target, model: Architecture, pools: dict[Experts, Storage]) -> Iterator[Launch | Copy]:
    """Yields the commands that fill each matrix, and each pool of a layer's experts, with packed noise."""
    packed: dict[tuple[str, int, float], Region] = {}

    def fill(memory: Storage, offset: int, slab: Slab, deviation: float) -> Iterator[Launch | Copy]:
        key = slab.type.name, slab.columns, deviation
        if key not in packed:
            sample = slab.cut(0, _SAMPLE_BYTES // (TILE * slab.row_bytes) * TILE)
            packed[key] = Storage("packed noise", sample.nbytes, Kind.STATE).at()
            raw = Storage("noise", sample.nbytes, Kind.STATE).at()
            yield Copy(raw, _source(_noise(*key, sample.rows)))
            arguments = pack_shape(target, sample)._asdict() | {"packed": packed[key], "source": raw}
            yield Launch.of(pack_kernel(target), [sample.tiles, 1], arguments)
        yield from _repeated(memory.at(offset, slab.packed_bytes), packed[key])

    for matrix in model.description.matrices:
        for slab, offset in zip(matrix.slabs, matrix.offsets, strict=True):
            deviation = _EMBEDDING_DEVIATION if matrix is model.embedding else slab.columns**-0.5
            yield from fill(matrix.storage, offset, slab, deviation)
    for experts, pool in pools.items():
        for slab, offset in experts.slabs:
            yield from fill(pool, offset, slab, slab.columns**-0.5)
        yield from _doubled(pool.at(), experts.slot_bytes)


@cache
def _noise(type_name: str, columns: int, deviation: float, rows: int) -> bytes:
    """Returns rows of random weights as a file would hold them, with about this standard deviation."""
    rng = np.random.default_rng(0)
    usual = meaning(random_bytes(rng, type_name, TILE, columns), type_name).std()
    return random_bytes(rng, type_name, rows, columns, deviation / usual).tobytes()


def _source(data: bytes) -> Region:
    """Returns host memory that `NoiseModel.load` gives these contents."""
    return Storage("source", len(data), Kind.HOST, data).at()


def _repeated(target: Region, source: Region) -> Iterator[Copy]:
    """Yields the copies that fill `target` with `source`, over and over."""
    nbytes = min(target.nbytes, source.nbytes)
    yield Copy(target.storage.at(target.offset, nbytes), source.storage.at(source.offset, nbytes))
    yield from _doubled(target, nbytes)


def _doubled(region: Region, filled: int) -> Iterator[Copy]:
    """Yields the copies that repeat a region's first `filled` bytes to its end."""
    while nbytes := min(filled, region.nbytes - filled):
        yield Copy(
            region.storage.at(region.offset + filled, nbytes), region.storage.at(region.offset, nbytes)
        )
        filled += nbytes
