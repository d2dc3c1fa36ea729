"""Writes the models of `tools.references.vision_models` and their mmproj files, and shows them pictures."""

import base64
import io
import json
import re
from typing import NamedTuple

import gguf
import numpy as np

import strata
from strata.weights.conversion.towers import convert_tower
from tests.support import reference_files
from tests.support.checkpoints import write_safetensors
from tools.references.vision_models import (
    DEVIATION,
    LEAST_TOKENS,
    MEAN,
    MOST_TOKENS,
    QWEN_TOKENS,
    VISION_RECIPES,
    picture,
    tower_checkpoint,
)

PAD = VISION_RECIPES["qwen4exp"].tokens["<|image_pad|>"]

_PARTS = (
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ 'MARKUP' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
)
# The first shows nothing but the contents, as the recorded prompts do.
BARE = "{% for message in messages %}" + _PARTS + "{% endfor %}"
CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
    + _PARTS
    + "{{ '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_NAMES = {
    "patch_embed.proj": "v.patch_embd",
    "pos_embed": "v.position_embd",
    "norm1": "ln1",
    "norm2": "ln2",
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
    "merger.norm": "v.post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
}


class VisionModel(NamedTuple):
    path: object
    options: dict  # with which it sees as transformers did

    def open(self, **options):
        return strata.Engine.open(self.path, **{"device": "cpu", "max_context": 512} | self.options | options)

    @property
    def flags(self):
        return [f"--{name.replace('_', '-')}={value}" for name, value in self.options.items()]


def write(folder, name, template=BARE, text=None, **tower):
    """`text` replaces the recipe's language model by another of its width."""
    recipe = VISION_RECIPES[name]
    markup = "".join(QWEN_TOKENS[at] for at in (0, 2, 1)) if recipe.is_qwen else "<image>"
    tokenizer = {"more_controls": tuple(recipe.tokens), "template": template.replace("MARKUP", markup)}
    path = reference_files.write(folder, text or recipe.text, **tokenizer)
    options = {"mmproj": write_mmproj(folder, recipe, **tower)}
    if recipe.is_qwen:
        options |= {"image_min_tokens": LEAST_TOKENS, "image_max_tokens": MOST_TOKENS}
    return VisionModel(path, options)


def write_mmproj(folder, recipe, edit=None, matrices="F16"):
    """Qwen's is written as llama.cpp's converter would, and SmolVLM's by ours.

    `edit(keys, tensors)` may change both dicts before a file of Qwen's is written.
    """
    path = folder / "mmproj-F16.gguf"
    if not recipe.is_qwen:
        write_settings(source := folder / "checkpoint", recipe)
        write_safetensors(source / "model.safetensors", tower_checkpoint(recipe), matrices)
        convert_tower(source, path, lambda *_: None)
        return path
    keys, tensors = _keys(recipe), _tensors(recipe)
    if edit:
        edit(keys, tensors)
    writer = gguf.GGUFWriter(path, "clip")
    reference_files.add_keys(writer, keys)
    for name, values in tensors.items():
        kind = "F32" if values.ndim == 1 or "position" in name else matrices
        if kind != "F32" and (values.ndim > 2 or (kind == "Q8_0" and values.shape[-1] % 32)):
            kind = "F32" if kind == "BF16" else "F16"
        raw = gguf.GGMLQuantizationType[kind]
        writer.add_tensor(name, gguf.quants.quantize(np.ascontiguousarray(values), raw), raw_dtype=raw)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_settings(folder, recipe):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(recipe.config))
    (folder / "preprocessor_config.json").write_text(json.dumps(recipe.processor))


def _keys(recipe):
    tower = recipe.config["vision_config"]
    return {
        "projector_type": "qwen3vl_merger",
        "has_vision_encoder": True,
        "use_gelu": True,
        "vision.block_count": tower["depth"],
        "vision.embedding_length": tower["hidden_size"],
        "vision.feed_forward_length": tower["intermediate_size"],
        "vision.attention.head_count": tower["num_heads"],
        "vision.attention.layer_norm_epsilon": 1e-6,
        "vision.patch_size": tower["patch_size"],
        "vision.spatial_merge_size": tower["spatial_merge_size"],
        "vision.image_size": round(tower["num_position_embeddings"] ** 0.5) * tower["patch_size"],
        "vision.projection_dim": tower["out_hidden_size"],
        "vision.image_mean": np.float32(MEAN),
        "vision.image_std": np.float32(DEVIATION),
        "vision.is_deepstack_layers": np.zeros(tower["depth"], bool),
    }


def _tensors(recipe):
    tensors = {}
    for name, values in tower_checkpoint(recipe).items():
        layer, stem, suffix = re.fullmatch(r"model\.visual\.(?:blocks\.(\d+)\.)?(.*)\.(\w+)", name).groups()
        name = f"{f'v.blk.{layer}.' if layer else ''}{_NAMES[stem]}.{suffix}"
        tensors |= (
            {name: values[:, :, 0], f"{name}.1": values[:, :, 1]} if values.ndim == 5 else {name: values}
        )
    return tensors


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def png(width=100, height=70, seed=0):
    return saved(picture(width, height, seed))


def user(*parts):
    """A message of texts, image files and the sizes and seeds of pictures."""
    files = [png(*part) if isinstance(part, list | tuple) else part for part in parts]
    content = [
        {"type": "text", "text": each} if isinstance(each, str) else {"type": "image", "image": each}
        for each in files
    ]
    return {"role": "user", "content": content}


async def seen(engine, messages, count=4, **options):
    """The greedy Token events of a chat, and its Done."""
    options = {"temperature": 0, "ignore_eos": True, "top_logprobs": 20} | options
    events = [event async for event in engine.chat(messages, max_tokens=count, **options)]
    return [event for event in events if isinstance(event, strata.Token)], events[-1]


def cases(name):
    """What transformers answered."""
    return reference_files.recorded(f"vision-{name}")[0]


def text_part(route, text):
    return {"type": "input_text" if route == "/v1/responses" else "text", "text": text}


def image_part(route, file, media_type="image/png"):
    data = base64.b64encode(file).decode()
    if route == "/v1/messages":
        return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}
    url = f"data:{media_type};base64,{data}"
    if route == "/v1/responses":
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    return {"type": "image_url", "image_url": {"url": url}}


def with_tool_result(route, fields, parts):
    """A request's fields, continued by a call and by a result of these parts."""
    call = {"name": "screenshot", "arguments": "{}"}
    if route == "/v1/responses":
        result = {"type": "function_call_output", "call_id": "1", "output": parts}
        fields["input"] += [{"type": "function_call", "call_id": "1", **call}, result]
    elif route == "/v1/messages":
        fields["messages"] += [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": call["name"], "input": {}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": parts}]},
        ]
    else:
        fields["messages"] += [
            {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": call}]},
            {"role": "tool", "tool_call_id": "1", "content": parts},
        ]
    return fields
