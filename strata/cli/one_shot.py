"""`strata-serve --tokens-file` continues token ids once, and prints the new ones.

The file holds decimal token ids, separated by commas, semicolons or white space.
"""

import argparse
import json
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import strata
from strata import RequestError
from strata._options import EngineOptions
from strata._upstream import SEEDED_SAMPLING
from strata.cli.console import without_warnings
from strata.cli.flags import text_engine_options
from strata.cli.progress import for_engine, open_engine, plan_engine, showing_progress
from strata.cli.signals import run_until_signal
from strata.cli.traffic import traffic_lines, traffic_stats
from strata.engine.opening.loading import resolve_model
from strata.engine.opening.sizing import with_size
from strata.worker.messages import LEAST_AUTO_CONTEXT

MAX_FILE_BYTES = 32 * 2**20  # four million ids or more
_MAX_ID = 2**31 - 1
_ID = re.compile(r'("?) *([0-9]{1,10}) *\1')
_PLAIN = r"[^\s\[\],;]+"
_SEPARATORS = ",; \t\r\n"


@dataclass(frozen=True)
class TokensFile:
    """The ids of a tokens file, with its text, so that a refusal can say where an id stands."""

    name: str
    text: str
    ids: list[int]

    @classmethod
    def read(cls, path: Path) -> "TokensFile":
        try:
            with path.open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise RequestError(f"cannot read the tokens file {path}: {error.strerror}") from None
        if len(data) > MAX_FILE_BYTES:
            raise RequestError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB, too large for a tokens file")
        try:
            return cls.parse(str(path), data.decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise RequestError(
                f"{path} is not UTF-8 text; save the token ids as plain text in UTF-8"
            ) from None

    @classmethod
    def parse(cls, name: str, text: str) -> "TokensFile":
        ids = []
        for word in _words(text):
            number = _ID.fullmatch(word[0])
            if number is None or int(number[2]) > _MAX_ID:
                raise RequestError(
                    f"{_place(name, word)}: {word[0][:24]!r} is not a token id; "
                    f"write whole numbers from 0 to {_MAX_ID}, separated by commas or spaces"
                )
            ids.append(int(number[2]))
        if not ids:
            raise RequestError(f"{name} holds no token ids; write at least one")
        return cls(name, text, ids)

    def check_range(self, vocabulary: int) -> None:
        """Refuses the first id that a model with `vocabulary` tokens does not have."""
        for index, token in enumerate(self.ids):
            if token >= vocabulary:
                word = next(islice(_words(self.text), index, None))
                raise RequestError(
                    f"{_place(self.name, word)}: token id {token} is out of range; "
                    f"this model's ids run from 0 to {vocabulary - 1}"
                )


def _words(text: str) -> Iterator[re.Match[str]]:
    """Finds each word that should be an id. Brackets are skipped, for a printed list.

    A comma in quotes or among semicolons is kept in its word, so that a spreadsheet's decimal is refused.
    """
    decimals = rf"(?:,{_PLAIN})?" if ";" in text.strip(_SEPARATORS) else ""
    return re.finditer(rf'"[^"]+"|{_PLAIN}{decimals}', text)


def _place(name: str, word: re.Match[str]) -> str:
    """Says in which file, line and column a word stands."""
    lines = word.string[: word.start() + 1].splitlines()
    return f"{name}, line {len(lines)}, column {len(lines[-1])}"


def run(args: argparse.Namespace) -> None:
    prompt = TokensFile.read(args.tokens_file)
    if args.stats_json is not None:
        _check_writable(args.stats_json, args.tokens_file)

    output, stats = run_until_signal(partial(_generate, args, prompt))

    print("output  :", *output)
    if args.stats:
        print(_for_people(stats))
    if args.stats_json is not None:
        try:
            args.stats_json.write_text(json.dumps(stats, indent=2) + "\n")
        except OSError as error:
            raise strata.StrataError(f"cannot write {args.stats_json}: {error.strerror}") from None


def _check_writable(path: Path, tokens_file: Path) -> None:
    """Refuses a path that `--stats-json` cannot or must not write. A file there is left as it is."""
    try:
        existed = path.exists()
        # `--stats-json model.gguf` is an easy slip for someone who takes the flag for a switch.
        if existed and (path.suffix.lower() == ".gguf" or path.samefile(tokens_file)):
            raise strata.OptionError(f"--stats-json would overwrite {path}; give it a file of its own")
        path.open("a").close()
        if not existed:
            path.resolve().unlink()
    except OSError as error:
        raise strata.OptionError(f"--stats-json cannot write {path}: {error.strerror}") from None


async def fitting_arguments(
    args: argparse.Namespace, prompt: TokensFile, hollow: Path | None = None
) -> tuple[str, dict[str, Any]]:
    """Returns the model's path, and options under which the run fits in the context.

    The prompt is checked against the model's header, since an engine can tell only after loading the weights.
    """
    options: dict[str, Any] = {"parallel": 1} | text_engine_options(args)
    with showing_progress() as report:
        checked = EngineOptions(args.model, on_progress=for_engine(report), **options)
        source = await resolve_model(await with_size(checked), hollow)
    path, needed = str(source.file.path), len(prompt.ids) + args.max_new
    if source.draft_path:  # a bare path would not bring the published one
        options["mtp"] = source.draft_path
    if source.mmproj_path:
        options["mmproj"] = source.mmproj_path
    prompt.check_range(source.vocab_size)
    _check_fit(prompt, args.max_new, args.max_context or source.trained_context)
    if args.max_context is None and needed > LEAST_AUTO_CONTEXT:  # the worker might choose too little
        with without_warnings():  # the run itself will give them
            options["max_context"] = max(needed, (await plan_engine(path, options)).max_context)
    return path, options


def _check_fit(prompt: TokensFile, max_new: int, max_context: int) -> None:
    if (needed := len(prompt.ids) + max_new) > max_context:
        raise strata.ContextLengthError(
            f"the {len(prompt.ids)} ids in {prompt.name} and {max_new} new ones exceed the context of "
            f"{max_context} tokens; lower --max-new or give --max-context {needed}"
        )


async def _generate(args: argparse.Namespace, prompt: TokensFile) -> tuple[list[int], dict[str, Any]]:
    """Runs the model on the prompt, and returns the new ids and the statistics."""
    path, options = await fitting_arguments(args, prompt)
    # Each of these is given, so that what the model's file recommends has no say.
    sampling: dict[str, Any] = {"max_tokens": args.max_new, "ignore_eos": True, "repetition_penalty": 1}
    if args.seed is None:
        sampling["temperature"] = 0
    else:
        sampling |= {**SEEDED_SAMPLING, "seed": args.seed}
    began = time.perf_counter()
    async with open_engine(path, options) as engine:
        load_seconds = time.perf_counter() - began
        events = [event async for event in engine.generate(prompt.ids, **sampling)]
        assert isinstance(events[-1], strata.Done)
        output = [event.id for event in events if isinstance(event, strata.Token)]
        return output, _stats(engine.info, events[-1], load_seconds, engine.status.restarts)


def _stats(info: strata.ModelInfo, done: strata.Done, load_seconds: float, restarts: int) -> dict[str, Any]:
    """Returns the object that `--stats-json` writes."""
    decoded = done.completion_tokens - 1  # reading the prompt yields the first
    return {
        "model": info.name,
        "device": info.device,
        "max_context": info.max_context,
        "kv": info.memory.kv,
        "prefill": info.memory.prefill,
        "load_seconds": load_seconds,
        "prompt_tokens": done.prompt_tokens,
        "prompt_seconds": done.prompt_seconds,
        "prompt_tokens_per_second": done.prompt_tokens / done.prompt_seconds,
        "output_tokens": done.completion_tokens,
        "decode_tokens": decoded,
        "decode_seconds": done.decode_seconds,
        "decode_tokens_per_second": decoded / done.decode_seconds if decoded else None,
        "experts": info.memory.experts,
        "expert_slots": info.memory.expert_slots,
        "expert_loads": done.traffic.disk,
        **traffic_stats([done.traffic], done.prompt_seconds + done.decode_seconds),
        "kv_fetches": done.kv_fetches,
        "drafts_proposed": done.drafts_proposed,
        "drafts_accepted": done.drafts_accepted,
        "restarts": restarts,
        "kernels": list(info.kernels),
    }


def _for_people(stats: dict[str, Any]) -> str:
    """Returns the lines that `--stats` prints."""
    lines = [f"device  : {stats['device']}", f"load    : {stats['load_seconds']:.2f} s"]
    # Scripts written for upstream take a line labelled `prompt` for ids.
    for label, phase in [("prefill", "prompt"), ("decode", "decode")]:
        if rate := stats[f"{phase}_tokens_per_second"]:
            tokens, seconds = stats[f"{phase}_tokens"], stats[f"{phase}_seconds"]
            lines.append(f"{label:8}: {tokens} tokens in {seconds:.3f} s, {rate:.1f} tokens/s")
    lines.append(
        "experts : {expert_slots} slots for {experts}, {expert_loads} read from disk".format(**stats)
    )
    if stats["kv_fetches"]:
        lines.append(f"kv      : {stats['kv_fetches']} blocks fetched from RAM")
    if stats["drafts_proposed"]:
        lines.append("drafts  : {drafts_accepted} of {drafts_proposed} accepted".format(**stats))
    if stats["restarts"]:
        lines.append(f"restarts: {stats['restarts']}")
    return "\n".join(lines + traffic_lines(stats))
