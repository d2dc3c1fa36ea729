"""A file that Strata cannot run exactly is refused by name, before any device is opened."""

import numpy as np
import pytest

import strata
from strata.models.registry import describe
from strata.weights.gguf_files.model_file import open_model
from tests.support import tiny_model
from tests.support.answers import greedy


def setting(key, value):
    def edit(writer, _):
        writer.kv_data[0].pop(f"qwen3moe.{key}", None)
        (writer.add_string if isinstance(value, str) else writer.add_uint32)(f"qwen3moe.{key}", value)

    return edit


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda _, weights: weights.pop("blk.1.attn_k.weight"), "blk.1.attn_k.weight is missing"),
        (lambda _, weights: weights.update({"blk.0.extra.weight": np.ones(4)}), "no use for .*blk.0.extra"),
        (lambda _, weights: weights.update({"output_norm.weight": np.ones(63)}), r"\[63\], not \[64\]"),
        (setting("block_count", 0), "block_count is 0"),
        (setting("block_count", 4_000_000_000), "blk.2.attn_norm.weight is missing"),
        (setting("expert_used_count", 9), "9 of 8 experts"),
        (setting("attention.head_count_kv", 3), "4 heads cannot share 3"),
        (setting("attention.key_length", 48), "multiple of 32"),
        (setting("rope.scaling.type", "longrope"), "longrope"),
    ],
)
def test_the_message_names_the_file_and_the_cause(tmp_path, edit, cause):
    path = tiny_model.write(tmp_path / "model.gguf", edit=edit)
    with pytest.raises(strata.ModelError, match=f"^{path}.*{cause}.*; use "):
        describe(open_model(path))


def test_an_unknown_architecture_lists_the_known_ones(tmp_path):
    with pytest.raises(strata.ModelError, match=r"'mamba'.*granitemoe"):
        describe(open_model(tiny_model.write(tmp_path / "model.gguf", "mamba")))


async def test_a_context_that_cannot_fit_is_refused_with_the_numbers(tiny_gguf):
    with pytest.raises(strata.OptionError, match=r"MiB free.*16000000 tokens of context.*lower the context"):
        async with strata.Engine.open(tiny_gguf, device="sim:a770", max_context=16_000_000, kv="fp16"):
            pass


async def test_damaged_weights_give_an_error_and_no_token(tmp_path):
    path = tiny_model.write(tmp_path / "model.gguf", edit=lambda _, w: w["output_norm.weight"].fill(np.nan))
    async with strata.Engine.open(path, device="cpu") as engine:
        with pytest.raises(strata.DeviceError, match="not finite"):
            await greedy(engine, [1, 2, 3], 1)
