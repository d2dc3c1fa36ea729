"""Tiny random checkpoints with a vision tower, and the pictures and prompts that are shown to them.

Their towers have sizes that no kernel likes. As in `reference_models`, all follows from hashes.
"""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import Image

from tools.references.reference_models import END_OF_TEXT, RECIPES, Recipe, checkpoint, noise

LEAST_TOKENS, MOST_TOKENS = 4, 16  # of an image of Qwen's
MEAN, DEVIATION = (0.5, 0.375, 0.25), (0.5, 0.25, 0.375)
QWEN_TOKENS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>")
SMOLVLM_TOKENS = (
    "<fake_token_around_image>",
    "<image>",
    "<global-img>",
    *(f"<row_{line}_col_{column}>" for line in (1, 2) for column in (1, 2)),
)

# A text of capitals, each of which is the token of its byte; or a picture's width, height and seed.
Part = str | tuple[int, int, int] | list[int]
_Shapes = Iterator[tuple[str, tuple[int, ...]]]


@dataclass(frozen=True)
class VisionRecipe:
    """A language model of `reference_models` with a tower."""

    name: str  # of transformers' class, without ForConditionalGeneration
    kind: str  # its model_type
    text: Recipe
    tower: dict[str, Any]  # the vision_config
    # For each case, its parts: so many tokens of text, or a picture's width and height.
    prompts: tuple[tuple[int | tuple[int, int], ...], ...]

    @property
    def is_qwen(self) -> bool:
        return self.kind != "idefics3"

    @property
    def tokens(self) -> dict[str, int]:
        """The ids of its special tokens, which come just before the language model's own."""
        names = QWEN_TOKENS if self.is_qwen else SMOLVLM_TOKENS
        return {name: END_OF_TEXT - len(names) + at for at, name in enumerate(names)}

    @property
    def config(self) -> dict[str, Any]:
        text = {key: value for key, value in self.text.config.items() if key != "architectures"}
        config = {
            "architectures": [f"{self.name}ForConditionalGeneration"],
            "model_type": self.kind,
            "text_config": text,
            "tie_word_embeddings": text["tie_word_embeddings"],
        }
        if not self.is_qwen:
            own = {"vision_config": self.tower, "image_token_id": self.tokens["<image>"], "scale_factor": 3}
            return config | own | {"pad_token_id": 0}
        ids = zip(("vision_start", "vision_end", "image"), self.tokens.values(), strict=True)
        tower = self.tower | {"out_hidden_size": text["hidden_size"], "spatial_merge_size": 2}
        return config | {"vision_config": tower} | {f"{name}_token_id": token for name, token in ids}

    @property
    def processor(self) -> dict[str, Any]:
        """Its preprocessor_config.json."""
        colours = {"image_mean": MEAN, "image_std": DEVIATION}
        if not self.is_qwen:
            side = self.tower["image_size"]
            return colours | {"size": {"longest_edge": 2 * side}, "max_image_size": {"longest_edge": side}}
        area = (2 * self.tower["patch_size"]) ** 2
        size = {"shortest_edge": LEAST_TOKENS * area, "longest_edge": MOST_TOKENS * area}
        return colours | {"size": size, "patch_size": self.tower["patch_size"]}


def _qwen(width: int, heads: int, hidden: int, patch: int, table_side: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "num_heads": heads, "intermediate_size": hidden, "patch_size": patch}
    return sizes | {"depth": 2, "num_position_embeddings": table_side**2}


# A wide and a tall picture, whose sides are rounded; then one that is scaled down, beside one that is scaled
# up.
_QWEN_PROMPTS = ((5, (130, 80), 2, (70, 150), 19), ((500, 330), (20, 31), 26))

VISION_RECIPES = {
    "qwen4exp": VisionRecipe(
        "Qwen4Exp", "qwen4_exp", RECIPES["qwen4exp-merged"], _qwen(144, 2, 208, 16, 7), _QWEN_PROMPTS
    ),
    "qwen35": VisionRecipe("Qwen3_5", "qwen3_5", RECIPES["qwen35"], _qwen(60, 3, 101, 14, 3), _QWEN_PROMPTS),
    "qwen35moe": VisionRecipe(
        "Qwen3_5Moe", "qwen3_5_moe", RECIPES["qwen35moe"], _qwen(128, 2, 160, 16, 12), _QWEN_PROMPTS
    ),
    "smolvlm": VisionRecipe(
        "Idefics3",
        "idefics3",
        RECIPES["llama"],
        {"hidden_size": 42, "num_attention_heads": 2, "intermediate_size": 75, "num_hidden_layers": 2}
        | {"patch_size": 8, "image_size": 48},
        ((3, (100, 70), 2, (30, 95), 7),),
    ),
}


def picture(width: int, height: int, seed: int) -> Image.Image:
    """Returns a picture of coloured squares, which scaling does not blur to grey, under fine noise."""
    squares = -(-height // 12), -(-width // 12), 3
    data = hashlib.shake_128(f"{width} {height} {seed}".encode()).digest(
        math.prod(squares) + 3 * width * height
    )
    coarse, fine = np.split(np.frombuffer(data, np.uint8), [math.prod(squares)])
    coarse = coarse.reshape(squares).repeat(12, 0).repeat(12, 1)[:height, :width]
    return Image.fromarray(coarse // 4 * 3 + fine.reshape(height, width, 3) // 4)


def vision_checkpoint(recipe: VisionRecipe) -> dict[str, npt.NDArray[Any]]:
    """The tensors of the whole model, as transformers saves them."""
    prefix = "model.language_model." if recipe.is_qwen else "model.text_model."
    text = {name.replace("model.", prefix, 1): values for name, values in checkpoint(recipe.text).items()}
    return text | tower_checkpoint(recipe)


def tower_checkpoint(recipe: VisionRecipe) -> dict[str, npt.NDArray[Any]]:
    """The tower's part of `vision_checkpoint`."""
    shapes = _qwen_shapes(recipe) if recipe.is_qwen else _smolvlm_shapes(recipe)
    return {name: noise(name, shape, *_spread(name, shape)) for name, shape in shapes}


def _spread(name: str, shape: tuple[int, ...]) -> tuple[float, float]:
    """The mean and the deviation of a tensor's values."""
    if len(shape) == 1:
        return float(name.endswith(".weight")), 0.2
    if "pos_embed" in name or "position_embedding" in name:
        return 0.0, 1.0
    # The last matrix gives rows of about a token's size, and the others an attention that is not flat.
    gain = 0.4 if "merger.linear_fc2" in name or "connector" in name else 1.5
    return 0.0, gain * math.prod(shape[1:]) ** -0.5


def _biased(name: str, *shape: int) -> _Shapes:
    yield f"{name}.weight", shape
    yield f"{name}.bias", shape[:1]


def _qwen_shapes(recipe: VisionRecipe) -> _Shapes:
    width, hidden, patch = (recipe.tower[key] for key in ("hidden_size", "intermediate_size", "patch_size"))
    yield from _biased("model.visual.patch_embed.proj", width, 3, 2, patch, patch)
    yield "model.visual.pos_embed.weight", (recipe.tower["num_position_embeddings"], width)
    block = {
        "norm1": (width,),
        "attn.qkv": (3 * width, width),
        "attn.proj": (width, width),
        "norm2": (width,),
        "mlp.linear_fc1": (hidden, width),
        "mlp.linear_fc2": (width, hidden),
    }
    for layer in range(recipe.tower["depth"]):
        for name, shape in block.items():
            yield from _biased(f"model.visual.blocks.{layer}.{name}", *shape)
    yield from _biased("model.visual.merger.norm", width)
    yield from _biased("model.visual.merger.linear_fc1", 4 * width, 4 * width)
    yield from _biased("model.visual.merger.linear_fc2", recipe.text.config["hidden_size"], 4 * width)


def _smolvlm_shapes(recipe: VisionRecipe) -> _Shapes:
    width, hidden, patch = (recipe.tower[key] for key in ("hidden_size", "intermediate_size", "patch_size"))
    tower = "model.vision_model"
    yield from _biased(f"{tower}.embeddings.patch_embedding", width, 3, patch, patch)
    yield f"{tower}.embeddings.position_embedding.weight", ((recipe.tower["image_size"] // patch) ** 2, width)
    block = {
        "layer_norm1": (width,),
        **{f"self_attn.{part}_proj": (width, width) for part in ("q", "k", "v", "out")},
        "layer_norm2": (width,),
        "mlp.fc1": (hidden, width),
        "mlp.fc2": (width, hidden),
    }
    for layer in range(recipe.tower["num_hidden_layers"]):
        for name, shape in block.items():
            yield from _biased(f"{tower}.encoder.layers.{layer}.{name}", *shape)
    yield from _biased(f"{tower}.post_layernorm", width)
    joined = recipe.config["scale_factor"] ** 2 * width
    yield "model.connector.modality_projection.proj.weight", (recipe.text.config["hidden_size"], joined)
