"""`strata convert` writes a safetensors checkpoint as a GGUF file."""

import argparse
import os
from pathlib import Path

from strata import OptionError
from strata.cli.console import say
from strata.cli.progress import showing_progress
from strata.weights.conversion.config import has_tower
from strata.weights.conversion.convert import DEFAULT_QUANT, check_quant, convert
from strata.weights.conversion.towers import convert_tower
from strata.weights.hub import names
from strata.weights.hub.resolve import borrowed_checkpoint, is_on_hub


def run(args: argparse.Namespace) -> None:
    # Both are checked first, so that a slip does not cost a download.
    quant = check_quant(DEFAULT_QUANT if args.quant is None else args.quant)
    repository = names.of_hub_model(args.source) if is_on_hub(args.source) else None
    name = Path(repository).name if repository else Path(args.source).resolve().name
    target = _target(args.output, f"{name}-{quant}.gguf")

    with showing_progress() as report, borrowed_checkpoint(args.source, report) as source:
        convert(source, target, quant, progress=report, name=repository)
        if mmproj := has_tower(source) and target.with_name(f"mmproj-{target.name}"):
            convert_tower(source, mmproj, report)
    if mmproj:
        say(f"its vision tower is {mmproj}; give that as --mmproj")
    print(target)


def _target(output: str, default_name: str) -> Path:
    """Returns the file to write for OUTPUT, which may name a folder. Refuses one that cannot be written."""
    is_folder = output.endswith("/") or os.path.isdir(output)  # noqa: PTH112 (Path's own can raise)
    target = Path(output, default_name) if is_folder else Path(output)
    if not os.access(target.parent, os.W_OK):
        raise OptionError(f"cannot write {target}: the folder {target.parent} is missing or read-only")
    return target
