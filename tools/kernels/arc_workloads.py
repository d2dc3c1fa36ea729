"""The kernels and constants that Strata asks of a card, found by planning real models' shapes for it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from strata._options import WorkerOptions
from strata.devices import open_device
from strata.models import flash_next
from strata.models.description import DeltaNetSpec
from strata.models.reader import Settings
from strata.models.registry import describe
from strata.models.vision import VisionTower
from strata.ops.attention import KV_BITS
from strata.ops.cases.listing import cases, prepare
from strata.ops.catalogue import WEIGHT_TYPES, Target
from strata.ops.kernels import Kernels
from strata.ops.matmul import pack_kernel
from strata.ops.program import Command, KernelId, Launch, transfers
from strata.weights.gguf_files.model_file import ModelFile, header_only
from strata.worker.launch import PlanChoices, WorkerLaunch
from strata.worker.planning.plan import MemoryBudget, make_plan
from strata.worker.planning.tower import TowerProgram
from strata.ze.adapter import DeviceInfo
from tools.bench import standin_tower
from tools.references.published_families import LAYOUTS
from tools.references.published_files import draft_header, published

# The impersonated card with the same limits on a kernel, and so the same plans.
TWINS = {"a770": "a770", "b580": "b70", "b70": "b70"}

_CONTEXT = 32_768
_SEQUENCES = 4

# By a kernel and the size of its work-groups, the most of those that a launch has.
Launched = dict[tuple[KernelId, int], int]


@dataclass(frozen=True)
class Sizes:
    """The sizes of a real model that decide its kernels' constants."""

    architecture: str
    vocabulary: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    hidden: int  # of an expert
    experts: int
    chosen: int


# From each model's config.json.
MODELS = {
    "granite-3.1-1b-a400m": Sizes("granitemoe", 49_155, 1024, 16, 8, 64, 512, 32, 8),
    "Qwen3-30B-A3B": Sizes("qwen3moe", 151_936, 2048, 32, 4, 128, 768, 128, 8),
}


def simulated(card: str) -> tuple[Target, DeviceInfo]:
    """Describes an impersonated card, as a worker would see it."""
    device = open_device(f"sim:{card}")
    try:
        return Kernels(device).target, device.info
    finally:
        device.close()


def launched_kernels(card: str) -> Launched:
    """Returns what real models launch in each window shape, with every weight type and KV type."""
    target, info = simulated(card)
    budget = MemoryBudget(info.name, info.memory_bytes, info.max_alloc_bytes)
    at_load = [
        pack_kernel(target, many=True),
        target.kernel("memory", "stamp"),
        target.kernel("memory", "recognise"),
    ]
    launched = {(kernel, kernel.work_group_size()): 1 for kernel in at_load}
    options = WorkerOptions(parallel=_SEQUENCES, spec=8, kv_resident=_CONTEXT - 1)
    for file, kv, draft in _workloads():
        choices = PlanChoices(max_context=_CONTEXT, kv=kv, parking_bytes=None)
        launch = WorkerLaunch(device=card, options=options, choices=choices)
        model = describe(file, Settings(draft=draft))
        has_delta_net = any(isinstance(spec, DeltaNetSpec) for spec in model.description.caches)
        # A delta net's plain kernels run on every card, in the self-test of its tiled one.
        for way in (target, target.without("delta_fused")) if has_delta_net else (target,):
            for program in make_plan(model, launch, way, budget).programs.by_shape.values():
                _note(launched, program)
    for weights in ("BF16", "F16", "Q8_0"):
        mmproj = standin_tower.header(weights, layers=1)
        tower = VisionTower(mmproj, published("q2_0", layers=4), standin_tower.OUT_WIDTH, Settings())
        _note(launched, TowerProgram(tower, target).commands)
    return launched


def doctors_kernels(card: str) -> Launched:
    """Returns what the doctor's cases launch."""
    target, _ = simulated(card)
    launched: Launched = {}
    for name in cases(target):
        case = prepare(target, name)
        _note(launched, [*case.preparations, *case.commands])
    return launched


def _note(launched: Launched, commands: Iterable[Command]) -> None:
    for part in transfers(commands):
        if isinstance(part, Launch):
            key = part.kernel, part.work_group_size
            launched[key] = max(launched.get(key, 0), math.prod(part.grid))


def _workloads() -> Iterator[tuple[ModelFile, str, ModelFile | None]]:
    """Each model with a KV type, and perhaps a draft layer."""
    for sizes in MODELS.values():
        yield from ((_one_layer(sizes, weights), "fp16", None) for weights in WEIGHT_TYPES)
        yield from ((_one_layer(sizes, "Q8_0"), kv, None) for kv in KV_BITS)
    for layout in LAYOUTS.values():
        yield from ((layout.header(layers=6), kv, None) for kv in KV_BITS)
    four_layers = published("iq3_s", layers=4)
    draft = draft_header(four_layers)
    yield from ((four_layers, kv, draft) for kv in KV_BITS)
    # Some files have quantised hyper-connections.
    yield _of_one_type("qwen4exp", flash_next.settings(4), flash_next.shapes(4), "Q8_0"), "fp16", None


def _one_layer(sizes: Sizes, weights: str) -> ModelFile:
    settings = {
        "block_count": 1,
        "context_length": _CONTEXT,
        "embedding_length": sizes.width,
        "feed_forward_length": sizes.hidden,
        "expert_feed_forward_length": sizes.hidden,
        "expert_count": sizes.experts,
        "expert_used_count": sizes.chosen,
        "attention.head_count": sizes.heads,
        "attention.head_count_kv": sizes.kv_heads,
        "attention.key_length": sizes.head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    shapes = ((f"{stem}.weight", shape) for stem, shape in _shapes(sizes))
    return _of_one_type(sizes.architecture, settings, shapes, weights)


def _of_one_type(
    architecture: str,
    settings: Mapping[str, object],
    shapes: Iterable[tuple[str, tuple[int, ...]]],
    weights: str,
) -> ModelFile:
    tensors = (
        (name, shape, "F32" if len(shape) == 1 or "gate_inp" in name or "conv1d" in name else weights)
        for name, shape in shapes
    )
    return header_only(architecture, settings, tensors)


def _shapes(sizes: Sizes) -> Iterator[tuple[str, tuple[int, ...]]]:
    """In GGUF order: the length of a row comes first."""
    width, inner, kv = sizes.width, sizes.heads * sizes.head_size, sizes.kv_heads * sizes.head_size
    yield "token_embd", (width, sizes.vocabulary)
    yield "output_norm", (width,)
    layer = {
        "attn_norm": (width,),
        "attn_q": (width, inner),
        "attn_k": (width, kv),
        "attn_v": (width, kv),
        "attn_output": (inner, width),
        "ffn_norm": (width,),
        "ffn_gate_inp": (width, sizes.experts),
        "ffn_gate_exps": (width, sizes.hidden, sizes.experts),
        "ffn_up_exps": (width, sizes.hidden, sizes.experts),
        "ffn_down_exps": (sizes.hidden, width, sizes.experts),
    }
    if sizes.architecture == "qwen3moe":
        yield "output", (width, sizes.vocabulary)
        layer |= {"attn_q_norm": (sizes.head_size,), "attn_k_norm": (sizes.head_size,)}
    yield from ((f"blk.0.{name}", shape) for name, shape in layer.items())
