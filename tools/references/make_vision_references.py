"""Records what transformers answers, in float32, for the tiny models of `vision_models`.

    $LLAMA_CPP_PYTHON -m tools.references.make_vision_references [NAME ...]

Pictures go through transformers' own processors. As in `make_references`, a token or a picture is redrawn
where a choice is so close that rounding could decide it.
"""

import random
import re
import string
import types
from typing import Any

import torch
import transformers
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tools.references.make_references import ATTEMPTS, Reference, goes_on_clearly, record_all, write_answers
from tools.references.vision_models import VISION_RECIPES, Part, VisionRecipe, picture, vision_checkpoint

_CUT_GAP = 0.005  # wider than for text, since a tower's attention has fp16 keys too


def _inputs(recipe: VisionRecipe, parts: list[Part]) -> tuple[list[list[int]], dict[str, Any]]:
    """Returns each part's ids, and what else the model's forward pass takes."""
    pictures, tokens = [picture(*part) for part in parts if not isinstance(part, str)], recipe.tokens
    if recipe.is_qwen:
        inputs = dict(Qwen2VLImageProcessorPil(**recipe.processor)(pictures, return_tensors="pt"))
        start, end, pad = tokens.values()
        shown = [[start, *[pad] * (int(grid.prod()) // 4), end] for grid in inputs["image_grid_thw"]]
    else:
        processor = Idefics3ImageProcessorPil(**recipe.processor)
        inputs = dict(processor([pictures], return_row_col_info=True, return_tensors="pt"))
        grids = {key: inputs.pop(key) for key in ("rows", "cols")}
        shown = [_smolvlm_ids(recipe, grids, at) for at in range(len(pictures))]
    ids = [list(part.encode()) if isinstance(part, str) else shown.pop(0) for part in parts]
    if recipe.is_qwen:
        inputs["mm_token_type_ids"] = torch.tensor([[token == pad for own in ids for token in own]]).int()
    return ids, inputs


def _smolvlm_ids(recipe: VisionRecipe, grids: dict[str, Any], index: int) -> list[int]:
    """Returns the ids of the text that SmolVLM's processor writes for a picture."""
    settings = types.SimpleNamespace(
        image_seq_len=(
            recipe.tower["image_size"] // recipe.tower["patch_size"] // recipe.config["scale_factor"]
        )
        ** 2,
        fake_image_token="<fake_token_around_image>",
        image_token="<image>",
        global_image_tag="<global-img>",
    )
    text = transformers.Idefics3Processor.replace_image_token(settings, grids, index)
    return [recipe.tokens.get(piece) or ord(piece) for piece in re.findall(r"<[^>]*>|\n", text)]


def _case(
    reference: Reference, recipe: VisionRecipe, outline: tuple[int | tuple[int, int], ...]
) -> dict[str, Any]:
    chance = random.Random(str(outline))

    def drawn(part: Part) -> Part:
        return (
            chance.choice(string.ascii_uppercase)
            if isinstance(part, str)
            else (part[0], part[1], chance.randrange(10**6))
        )

    # Each letter is a part of its own.
    parts = [drawn(each) for part in outline for each in ("A" * part if isinstance(part, int) else [[*part]])]
    for _ in range(ATTEMPTS):
        ids, inputs = _inputs(recipe, parts)
        prompt, owners = (
            [token for own in ids for token in own],
            [at for at, own in enumerate(ids) for _ in own],
        )
        reference.narrow.clear()
        logits, cache = reference.run(prompt, **inputs)
        if reference.narrow:
            culprit = owners[min(reference.narrow)]
            culprit = max(
                culprit - (chance.random() < 0.05), 0
            )  # an image's first marker follows from what precedes
        elif goes_on_clearly(reference, logits, len(prompt), cache):
            return {"parts": parts, "prompt": prompt, **reference.answer(prompt, **inputs)}
        else:
            culprit = len(parts) - chance.randint(1, 3)
        parts[culprit] = drawn(parts[culprit])
    raise SystemExit(f"no prompt of {outline} has a clear answer; change the recipe")


def _record(name: str) -> None:
    recipe = VISION_RECIPES[name]
    loader = getattr(transformers, recipe.config["architectures"][0])
    reference = Reference(loader, recipe.config, vision_checkpoint(recipe), _CUT_GAP)
    cases = [{"mutation": None, **_case(reference, recipe, outline)} for outline in recipe.prompts]
    write_answers(f"vision-{name}", cases)


if __name__ == "__main__":
    record_all(VISION_RECIPES, _record)
