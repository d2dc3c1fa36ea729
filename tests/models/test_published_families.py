"""Weightless copies of each family's published files open, and get a plan on the cards that users have."""

import math
import re
from collections import Counter

import pytest

from strata._options import WorkerOptions
from strata.ops.catalogue import Target
from strata.weights.gguf_files.model_file import open_model
from strata.weights.gguf_files.types import BY_NAME
from strata.weights.gguf_files.writing import Output, write_gguf
from strata.worker.launch import PlanChoices, WorkerLaunch
from strata.worker.planning.context_length import choose, memory_plan
from strata.worker.planning.plan import MemoryBudget
from tools.bench.noise import constant
from tools.references.published_families import LAYOUTS


@pytest.mark.parametrize(
    ("name", "types", "gib", "billions"),
    [  # as llama.cpp's logs give them
        ("gpt-oss-120b", "F32 433, Q8_0 146, MXFP4 108", 59.02, 116.83),
        ("MiniMax-M2.7", "F32 373, Q6_K 250, IQ3_S 62, IQ2_S 124", 77.86, 228.69),
        ("Qwen3-Coder-Next", "F32 313, F16 48, Q4_K 391, Q6_K 55", 45.08, 79.67),
        ("gemma-4-26B-A4B", "F32 392, Q8_0 236, Q5_K 30", 19.68, 25.23),
        ("GLM-4.5-Air", "F32 331", None, 110.47),  # its logs are of other types
    ],
)
def test_a_layout_has_the_real_files_tensors(name, types, gib, billions):
    tensors = [(BY_NAME[kind], math.prod(shape)) for _, shape, kind in LAYOUTS[name].tensors()]
    listed = {kind: int(count) for kind, count in re.findall(r"(\w+) (\d+)", types)}
    assert listed.items() <= Counter(kind.name for kind, _ in tensors).items()
    assert round(sum(count for _, count in tensors) / 1e9, 2) == billions
    assert gib is None or round(sum(kind.bytes_of(count) for kind, count in tensors) / 2**30, 2) == gib


def hollow_shards(folder, layout):
    """Returns the first."""
    outputs = [
        Output(name, BY_NAME[kind], shape, constant(shape, 1.0) if "rope_freqs" in name else ())
        for name, shape, kind in layout.tensors()
    ]
    count, size = layout.shards, -(-len(outputs) // layout.shards)
    for number in reversed(range(count)):
        path = folder / (f"model-{number + 1:05}-of-{count:05}.gguf" if count > 1 else "model.gguf")
        labels = {"split.no": number, "split.count": count, "split.tensors.count": len(outputs)}
        keys, held = {} if number else layout.keys, outputs[number * size :][:size]
        write_gguf(path, layout.architecture, keys, held, lambda done, total: None, labels)
    return path


@pytest.mark.long
@pytest.mark.parametrize("gib", [12, pytest.param(32, marks=pytest.mark.verify)], ids=["B580", "B70"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_it_is_planned_with_default_settings_and_64_gb_of_ram(tmp_path, name, gib):
    file = open_model(hollow_shards(tmp_path, LAYOUTS[name]))
    budget = MemoryBudget(
        "card", (gib << 30) * 95 // 100 - (1536 << 20), gib << 30, 50 << 30, list_bytes=1280 << 10
    )
    choices = PlanChoices(max_context=LAYOUTS[name].keys["context_length"], auto_context=True, kv="auto")
    launch = WorkerLaunch(device="gpu", options=WorkerOptions(), choices=choices)
    planned = choose(file, launch, Target("gpu", 32, 16), budget)
    plan = memory_plan(planned.plan, planned.launch, budget)
    assert plan.expert_slots > 0
    # GLM's dense weights take 7 GiB, which leaves a B580 room only for short chunks and a short context.
    is_tight = (name, gib) == ("GLM-4.5-Air", 12)
    assert (plan.prefill == 256, plan.max_context >= 16_384) == (is_tight, not is_tight)
