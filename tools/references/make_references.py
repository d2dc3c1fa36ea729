"""Records what transformers answers, in float32, for the tiny models of `reference_models`.

    $LLAMA_CPP_PYTHON -m tools.references.make_references [NAME ...]

Prompts are random, and are redrawn where a choice is so close that rounding could decide it: among
the logits, the experts or the indexer's blocks.
"""

import argparse
import copy
import json
import random
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import safetensors.numpy
import torch
import transformers
from transformers.models.qwen4_exp import modeling_qwen4_exp

from tools.references.reference_models import (
    ANSWERS,
    END_OF_TEXT,
    MUTATED,
    MUTATIONS,
    RECIPES,
    VOCABULARY,
    Recipe,
    checkpoint,
)

_LOGIT_LEAD = 0.05  # of the best over the next, in deviations of the logits
# Between the last taken and the first left, in deviations of the scores. fp16 keys move them by 0.0003.
CUT_GAP = 0.002
# A long prompt has too many close choices to avoid, and those before its end barely reach the answer.
_CHECKED_TOKENS = 8
_LONG = 1000
ATTEMPTS = 5000


class Reference:
    """A model that notes the positions at which a router or an indexer chose narrowly."""

    def __init__(self, loader: Any, config: dict[str, Any], tensors: dict[str, Any], cut_gap: float) -> None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            safetensors.numpy.save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
            self._model, report = loader.from_pretrained(
                folder, dtype=torch.float32, output_loading_info=True
            )
        if report["missing_keys"] or any(not key.startswith("mtp.") for key in report["unexpected_keys"]):
            raise SystemExit(f"the checkpoint does not suit transformers: {report}")
        self._cut_gap = cut_gap
        self._start = 0
        self.narrow: set[int] = set()

    def run(self, ids: list[int], start: int = 0, cache: Any = None, **images: Any) -> tuple[Any, Any]:
        """Returns the last logits and the cache, which holds the tokens before `start`."""
        select, topk = modeling_qwen4_exp.select_topk_indices, torch.topk

        def watched(scores: Any, budget: int) -> Any:
            self._note(scores[0], budget)
            return select(scores, budget)

        def routed(scores: Any, k: int, *others: Any, **options: Any) -> Any:
            """Every router calls this on [positions, experts], which may be probabilities."""
            if scores.dim() == 2:
                self._note(scores.log() if torch.allclose(scores.sum(1), torch.ones(1)) else scores, k)
            return topk(scores, k, *others, **options)

        self._start = start
        modeling_qwen4_exp.select_topk_indices, torch.topk = watched, routed
        try:
            output = self._model(torch.tensor([ids]), cache=cache, use_cache=True, logits_to_keep=1, **images)
        finally:
            modeling_qwen4_exp.select_topk_indices, torch.topk = select, topk
        return output.logits[0, -1], output.cache

    def answer(self, prompt: list[int], **images: Any) -> dict[str, Any]:
        logits, cache = self.run(prompt, **images)
        last_logits, greedy, logprobs = logits, [], []
        for position in range(len(prompt), len(prompt) + _new_tokens(len(prompt))):
            greedy.append(int(logits.argmax()))
            logprobs.append(float(logits.log_softmax(0).max()))
            logits, cache = self.run(greedy[-1:], position, cache)
        return {
            "greedy": greedy,
            "logprobs": _rounded(logprobs),
            "last_logits": _rounded(last_logits.tolist()),
        }

    def _note(self, scores: Any, taken: int) -> None:
        """Notes the positions at which a choice was narrow.

        `scores` is [positions, candidates], with -inf for those out of sight.
        """
        for row, values in enumerate(scores):
            values = values[values.isfinite()].sort(descending=True).values
            if len(values) > taken and values[taken - 1] - values[taken] <= self._cut_gap * values.std():
                self.narrow.add(self._start + row)


def _text_reference(recipe: Recipe) -> Reference:
    return Reference(transformers.AutoModelForCausalLM, recipe.config, checkpoint(recipe), CUT_GAP)


def _new_tokens(prompt_length: int) -> int:
    """Returns how many tokens a case generates.

    Among hundreds of blocks, two steps in five have a narrow cut.
    """
    return 6 if prompt_length > _LONG else 10


def _rounded(values: list[float]) -> list[float]:
    return [round(value, 4) for value in values]


def _clear_prompt(reference: Reference, length: int) -> list[int]:
    chance = random.Random(length)
    prompt = chance.choices(range(VOCABULARY), k=length)
    if length > 10:
        prompt[-10] = prompt[-6] = prompt[-5] = END_OF_TEXT
    start = length - _CHECKED_TOKENS if length > _LONG else 0
    settled = reference.run(prompt[:start])[1] if start else None
    for _ in range(ATTEMPTS):
        reference.narrow.clear()
        logits, cache = reference.run(prompt[start:], start, copy.deepcopy(settled))
        if reference.narrow:
            first = min(reference.narrow)
            while prompt[first] == END_OF_TEXT and first > start:
                first -= 1
            prompt[first] = chance.randrange(END_OF_TEXT)
        elif goes_on_clearly(reference, logits, length, cache):
            return prompt
        else:
            prompt[chance.randrange(max(length - 3, 0), length)] = chance.randrange(END_OF_TEXT)
    raise SystemExit(f"no prompt of {length} tokens has a clear answer; change the recipe")


def goes_on_clearly(reference: Reference, logits: Any, start: int, cache: Any) -> bool:
    """Says whether a case has no narrow choice, and where prompts are plenty, no mere repetition."""
    greedy = []
    for position in range(start, start + _new_tokens(start)):
        (best, second), (token, _) = logits.topk(2)
        if reference.narrow or best - second < _LOGIT_LEAD * logits.std():
            return False
        greedy.append(int(token))
        logits, cache = reference.run(greedy[-1:], position, cache)
    return start == 1 or len(set(greedy)) > len(greedy) // 2


def clear_case(reference: Reference, length: int) -> dict[str, Any]:
    prompt = _clear_prompt(reference, length)
    return {"prompt": prompt, **reference.answer(prompt)}


def _record(name: str) -> None:
    """The cases, and then each mutant's answer to the last one's prompt."""
    recipe = RECIPES[name]
    reference = _text_reference(recipe)
    cases: list[dict[str, Any]] = [
        {"mutation": None, **clear_case(reference, length)} for length in recipe.prompts
    ]
    prompt = cases[-1]["prompt"]
    if recipe.architecture == "qwen4exp":
        for mutation, changes in MUTATIONS.items():
            mutant = _text_reference(recipe.but(**changes))
            own = {"own": clear_case(mutant, len(prompt))} if name == MUTATED else {}
            cases.append({"mutation": mutation, **mutant.answer(prompt), **own})
    write_answers(name, cases)


def write_answers(name: str, cases: list[dict[str, Any]], **others: Any) -> None:
    """Writes a line for each case, and for each of the `others`."""
    more = "".join(f'"{key}":{json.dumps(value, separators=(",", ":"))},\n' for key, value in others.items())
    lines = ",\n".join(json.dumps(case, separators=(",", ":")) for case in cases)
    text = f'{{"transformers":"{transformers.__version__}",{more}"cases":[\n{lines}\n]}}\n'
    (ANSWERS / f"{name}.json").write_text(text)
    print(f"recorded {name}", flush=True)


def record_all(recipes: Collection[str], record: Callable[[str], None]) -> None:
    """Records the recipes that the command line names."""
    parser = argparse.ArgumentParser(description="Record transformers' answers for the tiny references.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {' '.join(recipes)}")
    names = parser.parse_args().names or list(recipes)
    if unknown := [name for name in names if name not in recipes]:
        parser.error(f"there is no recipe {unknown[0]}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        for name in names:
            record(name)


if __name__ == "__main__":
    record_all(RECIPES, _record)
