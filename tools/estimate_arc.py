"""Estimate a model's tokens a second on Arc cards, as a range, from the launches that Strata plans for them.

    python -m tools.estimate_arc MODEL --card b70 [--cards 2] [--link 20] [--hit-rate 0.76] [--kernels]

MODEL is a GGUF file, or iq3_s, coder or q2_0 for one of Flash-Next's published files, which needs no
download. Nothing is run. docs/arc-estimates.md has the method, and how far it misses measurements.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from strata._errors import StrataError
from strata._options import WorkerOptions
from strata.estimate.cards import CARDS, Card
from strata.estimate.counts import CountsFile, read_counts
from strata.estimate.speeds import Parts, Setup, decode_parts, prompt_parts
from strata.estimate.timing import Estimate, Range, estimate_programs
from strata.estimate.work import Filling
from strata.models.architecture import Architecture, trunk_experts
from strata.models.reader import Settings
from strata.models.registry import describe, has_draft_layer
from strata.ops.attention import KV_BITS
from strata.ops.program import Command, kernels_of
from strata.ops.records import JOB_ROWS, PAGE, round_up
from strata.weights.gguf_files.model_file import open_model
from strata.worker.launch import PlanChoices, WorkerLaunch
from strata.worker.planning.budget import Ram, find_budget
from strata.worker.planning.plan import MAX_PREFILL, make_plan
from strata.worker.planning.programs import FIRST_GUESS, Programs, Shape
from strata.worker.planning.state_copies import SETTLE
from tools.kernels.arc_counts import count_kernels, digest_of
from tools.kernels.arc_workloads import TWINS, simulated
from tools.references.published_files import RELEASES, draft_header, published

_PLENTY = 1 << 42  # bytes
_LEAST_PREFILL = 2048  # as a card has by default, so that a short prompt gets the shape that it would there
_MISSES_LEFT = 0.5  # of those that a blind placement would have, as the planner assumes

Step = list[tuple[list[Command], Filling]]  # programs that run one after another


def load(name: str, draft: Path | None = None) -> Architecture:
    """Describes a published file or a GGUF file, with its draft layer if it has one."""
    file = published(name) if name in RELEASES else open_model(Path(name))
    if draft:
        return describe(file, Settings(draft=open_model(draft)))
    own = file if has_draft_layer(file) else None
    return describe(file, Settings(draft=draft_header(file) if name in RELEASES else own))


def plan(model: Architecture, options: argparse.Namespace) -> tuple[Programs, float]:
    """Returns the programs for cards that hold every expert, and the share of experts that they do hold."""
    card = CARDS[options.card]
    target, info = simulated(TWINS[options.card])
    target = replace(target, units=card.cores)
    context = round_up(max(options.context, options.prompt, _LEAST_PREFILL) + JOB_ROWS, PAGE)
    launch = WorkerLaunch(
        device=options.card,
        options=WorkerOptions(parallel=1, spec=JOB_ROWS),
        choices=PlanChoices(max_context=context, kv=options.kv, prefill=max(options.prompt, _LEAST_PREFILL)),
    )
    memory = info.memory_bytes * card.memory_gib // CARDS[TWINS[options.card]].memory_gib
    budget = find_budget(replace(info, name=card.name, memory_bytes=memory), launch, Ram(_PLENTY, _PLENTY), 0)
    real = make_plan(model, launch, target, replace(budget, free_bytes=options.cards * budget.free_bytes))
    roomy = make_plan(model, launch, target, replace(budget, free_bytes=_PLENTY)) if real.streams else real
    return roomy.programs, real.slots / real.experts if real.streams else 1


def steps_of(programs: Programs, options: argparse.Namespace) -> dict[str, Step]:
    """Returns the launches of a decode step, a window with drafts, the making of those, and a prompt."""

    def filled(kind: str, rows: int, position: int) -> Step:
        shape = programs.shape_for(kind, rows)
        return [(programs.by_shape[shape], Filling(rows, shape.rows, position))]

    rows, context, tokens = options.rows, options.context, options.prompt
    drafting = filled(SETTLE, 1, context) if Shape(SETTLE, 1) in programs.by_shape else []
    if programs.model.draft:
        drafting += filled(FIRST_GUESS, 1, context) + filled("draft", 1, context) * (rows - 1)
    return {
        "decode": filled("decode", 1, context) + filled("head", 1, context),
        "window": filled("decode", rows, context) + filled("head", rows, context),
        "drafting": drafting,
        "prompt": filled("prompt", tokens, tokens) + filled("head", 1, tokens),
    }


def counts_for(steps: dict[str, Step], card: Card, *, compiling: bool) -> CountsFile:
    """Returns the shipped counts, with a warning if a kernel has changed since, or else fresh ones."""
    kernels = {kernel for step in steps.values() for commands, _ in step for kernel in kernels_of(commands)}
    if compiling:
        return count_kernels((kernel, card.chip) for kernel in kernels)
    counts = read_counts()
    used = {kernel.module for kernel in kernels} & counts.modules.keys()
    if stale := sorted(name for name in used if counts.modules[name].digest != digest_of(name)):
        print(f"warning: the counts of {', '.join(stale)} are out of date; try --compile", file=sys.stderr)
    return counts


def report(options: argparse.Namespace) -> Iterator[str]:
    """Yields the lines of the estimate."""
    card, model = CARDS[options.card], load(options.model, options.draft)
    programs, resident = plan(model, options)
    steps = steps_of(programs, options)
    counts = counts_for(steps, card, compiling=options.compile)
    found = {name: estimate_programs(step, card, counts) for name, step in steps.items()}

    hit_rate = 1 - _MISSES_LEFT * (1 - resident) if options.hit_rate is None else options.hit_rate
    ngrams = model.description.ngrams
    setup = Setup(
        layers=list(trunk_experts(model).values()),
        chosen=programs.most_chosen,
        card_count=options.cards,
        resident=resident,
        hit_rate=hit_rate,
        link_rate=options.link * 1e9,
        misses_on_cpu=options.misses == "cpu",
        ngram_reads=len(ngrams.sizes) if ngrams else 0,
    )
    yield f"{options.model} on {options.cards} x {card.name}: an estimate. Nothing has run on a card."
    if card.assumed:
        yield "This card's constants are assumed, and were checked against no measurement."
    if setup.layers:
        yield f"{resident:.0%} of the experts fit, and the hit rate is taken as {hit_rate:.0%}."
    if uncounted := sorted(frozenset().union(*(each.uncounted for each in found.values()))):
        yield f"Only the bytes count of {', '.join(uncounted)}; try --compile."

    rows, accepted, tokens = options.rows, options.tokens_a_round, options.prompt
    with_drafts = decode_parts(setup, found["window"].seconds, rows, found["drafting"].seconds)
    for title, made, parts, name in (
        ("Decode", 1, decode_parts(setup, found["decode"].seconds, 1), "decode"),
        (f"With drafts, {accepted:g} tokens from {rows} rows", accepted, with_drafts, "window"),
        (
            f"Prompt of {tokens:,} tokens",
            tokens,
            prompt_parts(setup, found["prompt"].seconds, tokens),
            "prompt",
        ),
    ):
        yield ""
        yield from _speed(title, made, parts, found[name])
        if options.kernels:
            yield from _by_kernel(found[name])


def _speed(title: str, tokens: float, parts: Parts, kernels: Estimate) -> Iterator[str]:
    total = Range().plus(*parts.values())
    yield f"{title}: {tokens / total.slow:,.0f} to {tokens / total.fast:,.0f} tokens/s"
    for name, seconds in parts.items():
        yield f"  {name:<44}{_milliseconds(seconds)}"
    for end, limits in zip(("fast", "slow"), kernels.by_unit, strict=True):
        ordered = sorted(limits.items(), key=lambda item: -item[1])
        shares = (f"{unit} {seconds / sum(limits.values()):.0%}" for unit, seconds in ordered)
        yield f"  at the {end} end, kernels wait for: {', '.join(shares)}"


def _by_kernel(estimate: Estimate) -> Iterator[str]:
    for label, share in sorted(estimate.kernels.items(), key=lambda item: -sum(item[1].seconds)):
        limits = " to ".join(share.limits)
        yield f"    {label:<42}{_milliseconds(share.seconds)} {share.launches:>5} x  {limits}"


def _milliseconds(seconds: Range) -> str:
    return f"{1e3 * seconds.fast:9,.2f} to {1e3 * seconds.slow:8,.2f} ms"


def _within(kind: type[int] | type[float], least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not between {least:,} and {most:,}")
        return value

    return number


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.estimate_arc", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("model", metavar="MODEL", help=f"a GGUF file, or one of {', '.join(RELEASES)}")
    add("--card", choices=CARDS, default="b70")
    add("--cards", type=_within(int, 1, 8), default=1, help="that share the layers")
    add("--link", type=_within(float, 0.1, 1000), default=20.0, help="GB/s from RAM to a card; default 20")
    add("--hit-rate", type=_within(float, 0, 1), help="default: half the misses of a blind placement")
    add("--misses", choices=("fetched", "cpu"), default="fetched", help="what becomes of experts in RAM")
    add("--rows", type=_within(int, 2, JOB_ROWS), default=4, help="of a window with drafts; default 4")
    add(
        "--tokens-a-round", type=_within(float, 1, JOB_ROWS), help="that it yields; default 0.75 for each row"
    )
    add("--context", type=_within(int, JOB_ROWS, 1 << 20), default=4096, help="tokens before a decode step")
    add(
        "--prompt", type=_within(int, 1, MAX_PREFILL), default=4096, help="tokens, in one chunk; default 4096"
    )
    add("--kv", choices=KV_BITS, default="int8")
    add("--draft", type=Path, help="the GGUF file of a draft layer")
    add("--kernels", action="store_true", help="list each kernel's time and limit")
    add("--compile", action="store_true", help="count with ocloc, rather than read the shipped counts")
    options = parser.parse_args(arguments)
    options.tokens_a_round = options.tokens_a_round or 0.75 * options.rows
    if options.tokens_a_round > options.rows:
        parser.error(f"a window of {options.rows} rows yields {options.rows} tokens at most; raise --rows")
    return options


def main() -> None:
    try:
        print(*report(parse()), sep="\n")
    except (StrataError, FileNotFoundError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
