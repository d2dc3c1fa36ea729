"""Which cases a device has, and which one tests a given fast kernel. No I/O."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from strata.ops.attention import KV_BITS, Heads
from strata.ops.cases import (
    attention,
    delta,
    draft,
    experts,
    hyper_connection,
    indexer,
    kv_types,
    matmul,
    residency,
    rowwise,
    sampling,
    sliding,
    vision,
)
from strata.ops.cases.case import Case
from strata.ops.catalogue import WEIGHT_TYPES, Target
from strata.ops.manifest import MANIFEST
from strata.ops.program import KernelId
from strata.ops.records import SUBBLOCK


class ListedCase(NamedTuple):
    """A function that writes a case, and the source that it is about. It uses no other fast source."""

    source: str
    detail: str  # tells the cases of one source apart
    write: Callable[[Case], None]

    @property
    def name(self) -> str:
        return f"{self.source} {self.detail}".strip()


def _listed() -> Iterator[ListedCase]:
    """Yields first what others build on, so that the first failure is the nearest to its cause."""
    yield ListedCase("rowwise", "", rowwise.rows)
    yield ListedCase("rowwise", "branches", rowwise.after_branches)
    yield ListedCase("pack", "", matmul.packing)
    yield ListedCase("interleave", "", matmul.interleaving)
    by_type: dict[str, Callable[..., None]] = {
        "embed": matmul.embedding,
        "matmul": matmul.plain,
        "matmul_fused": matmul.gated,
        "matmul_xmx": matmul.on_matrix_engines,
        "hyper_connection_fused": hyper_connection.of_type,
    }
    for source, write in by_type.items():
        for name in WEIGHT_TYPES:
            yield ListedCase(source, name.lower(), partial(write, name=name))
    yield ListedCase("rowwise", "hyper-connection", hyper_connection.several_rows)
    yield ListedCase("hyper_connection_fused", "rows", hyper_connection.several_rows)
    yield ListedCase("route", "", experts.routing)
    yield ListedCase("route", "scoring", experts.scoring)
    yield ListedCase("matmul", "experts", experts.resident)
    yield ListedCase("matmul_fused", "experts", experts.resident)
    yield ListedCase("matmul_xmx", "experts", experts.grouped)
    for source in ("matmul", "matmul_fused", "matmul_xmx"):
        yield ListedCase(source, "biases", partial(experts.biased, prompt=source == "matmul_xmx"))
    yield ListedCase("fetch", "experts", experts.fetched)
    yield ListedCase("fetch", "split", experts.shared_out)
    yield ListedCase("fetch", "results", experts.collected)
    yield ListedCase("rotary", "", attention.rotary)
    yield ListedCase("rotary_wide", "", partial(attention.rotary, heads=attention.GEMMA, norms_values=True))
    for source in ("attention", "attention_xmx"):
        yield ListedCase(source, "dense", attention.dense)
        yield ListedCase(source, "sliding", partial(attention.dense, heads=attention.GPT_OSS, window=45))
        for kv in KV_BITS:
            yield ListedCase(
                source, kv, attention.sparse if kv == "fp16" else partial(kv_types.quantised, kv=kv)
            )
    for source in ("attention_wide", "attention_wide_xmx"):
        yield ListedCase(source, "fp16", partial(attention.dense, heads=attention.GEMMA, window=150))
        yield ListedCase(
            source, "q4_0", partial(kv_types.quantised, kv="q4_0", heads=attention.GEMMA, ratio=0)
        )
    yield ListedCase("sliding", "", sliding.rings)
    yield ListedCase("indexer", "pooling", indexer.pooling)
    yield ListedCase("indexer", "selection", indexer.selection)
    for kv in KV_BITS:
        yield ListedCase("residency", kv, partial(residency.windows, kv=kv))
    yield ListedCase("convolution", "", delta.ngram_gate)
    for source in ("delta", "delta_fused", "delta_tiled"):
        yield ListedCase(source, "", delta.rule)
        yield ListedCase(source, "grouped", partial(delta.rule, key_run=2))
    yield ListedCase("delta_tiled", "fp16", partial(delta.rule, halves=True))
    for source in ("delta", "delta_fused"):
        yield ListedCase(source, "drafts", delta.drafts)
    yield ListedCase("draft", "", draft.one_norm)
    yield ListedCase("draft", "apart", draft.norms_apart)
    yield ListedCase("draft", "quantised", draft.one_stream_quantised)
    yield ListedCase("guesses", "", draft.chains)
    yield ListedCase("pack", "rows", matmul.picking)
    yield ListedCase("parking", "", residency.there_and_back)
    yield ListedCase("logits", "", sampling.penalties)
    yield ListedCase("sample", "", sampling.draws)
    yield ListedCase("vision", "patches", vision.embedding)
    yield ListedCase("vision", "rows", vision.rows)
    yield ListedCase("vision", "attention", vision.unmasked)
    yield ListedCase("vision_xmx", "", vision.unmasked)


CASES = {listed.name: listed for listed in _listed()}


def cases(target: Target) -> list[str]:
    """Returns the names of a device's cases, which together run every kernel that it can use."""
    return [name for name, listed in CASES.items() if target.trusts(listed.source)]


def prepare(target: Target, name: str) -> Case:
    """Writes the case of this name."""
    if name not in cases(target):
        raise ValueError(f"this device has no case {name!r}")
    case = _about(target, CASES[name].source)
    CASES[name].write(case)
    return case


def prepare_for(target: Target, kernel: KernelId) -> Case:
    """Writes a fast kernel's case with its weight type and constants, so that it runs that very module."""
    case = _about(target, kernel.source)
    constants, weights = kernel.named_constants, kernel.weights or ""
    match kernel.source:
        case "matmul_xmx":
            matmul.on_matrix_engines(case, weights)
        case "matmul_fused":
            matmul.gated(case, weights, constants["ROWS"])
        case "hyper_connection_fused":
            width = constants["SUBBLOCKS"] * SUBBLOCK
            hyper_connection.of_shape(
                case, weights, constants["ROWS"], width, constants["STREAMS"], constants["RANK"]
            )
        case "delta_fused":
            delta.drafts(case, constants["SIZE"], constants["KEY_RUN"])
        case "delta_tiled":
            delta.rule(case, constants["SIZE"], constants["KEY_RUN"], halves=bool(constants["HALVES"]))
        case "attention_xmx" | "attention_wide_xmx":
            heads = Heads(constants["GROUP"], 1, constants["SIZE"], constants["SIZE"] ** -0.5)
            bits = constants["KEY_BITS"], constants["VALUE_BITS"]
            kv = next(name for name, pair in KV_BITS.items() if pair == bits)
            if kv == "fp16":
                attention.prompt_of_shape(case, heads, constants["RATIO"], constants["WINDOW"])
            else:
                kv_types.quantised(case, kv, heads, constants["RATIO"], constants["WINDOW"])
        case "vision_xmx":
            vision.unmasked(case, constants["SIZE"])
        case _:
            raise NotImplementedError(f"the fast source {kernel.source} has no self-test")
    return case


def _about(target: Target, source: str) -> Case:
    """Returns an empty case in which every other fast source gives way to its fallback."""
    for name, other in MANIFEST.sources.items():
        if other.fallback and name != source:
            target = target.without(name)
    return Case(target)
