"""`strata-serve --plan` prints what the same command would allocate, and how fast that may be."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from strata import MemoryPlan
from strata._options import EngineOptions
from strata.cli.flags import engine_options
from strata.cli.one_shot import TokensFile, fitting_arguments
from strata.cli.progress import for_engine, showing_progress
from strata.cli.signals import run_until_signal
from strata.engine.opening import preparing
from strata.estimate.machines import NamedMachine
from strata.estimate.verdict import Workload, verdict
from strata.linux.machine import memory_bytes
from strata.weights.gguf_files.model_file import NGRAM_TABLE, ModelFile


def run(args: argparse.Namespace) -> None:
    prompt = None if args.tokens_file is None else TokensFile.read(args.tokens_file)
    plan, work = run_until_signal(partial(_plan, args, prompt))
    print(plan, "", *verdict(plan, work, args.link and args.link * 1e9), sep="\n")


async def _plan(args: argparse.Namespace, prompt: TokensFile | None) -> tuple[MemoryPlan, Workload]:
    with tempfile.TemporaryDirectory(prefix="strata-plan-", ignore_cleanup_errors=True) as hollow:
        model, options = args.model, engine_options(args)
        if prompt:
            model, options = await fitting_arguments(args, prompt, Path(hollow))
        machine = _machine(args)
        more: dict[str, Any] = {"device": machine.device} if machine else {}
        with showing_progress() as report:
            checked = EngineOptions(model, on_progress=for_engine(report), **options | more)
            resolved, plan = await preparing.plan(checked, machine)
    return plan, workload_of(resolved.file)


def _machine(args: argparse.Namespace) -> NamedMachine | None:
    if args.card is None:
        return None
    return NamedMachine(args.card, int(args.ram * 2**30) if args.ram else memory_bytes())


def workload_of(file: ModelFile) -> Workload:
    """Adds up what one token needs of a model's tensors."""

    def setting(key: str) -> int:
        return file.integer(f"{file.architecture}.{key}", 0)

    layers = setting("block_count") - setting("nextn_predict_layers")
    share = setting("expert_used_count") / max(setting("expert_count"), 1)
    looked_up = {NGRAM_TABLE, *(["token_embd.weight"] if "output.weight" in file.tensors else [])}
    nbytes, weights = {True: 0, False: 0}, 0.0  # the first by whether they are experts'
    for name, tensor in file.tensors.items():
        if name not in looked_up and not (name.startswith("blk.") and int(name.split(".")[1]) >= layers):
            nbytes["_exps." in name] += tensor.nbytes
            if name.startswith("blk."):  # a prompt needs the output matrix for one token only
                count = tensor.nbytes / tensor.type.block_bytes * tensor.type.block_weights
                weights += count * (share if "_exps." in name else 1)
    return Workload(layers, nbytes[False], nbytes[True], share, weights)
