"""Files whose converter wrote zeros for `attention.compress_ratios`, which would mean dense attention."""

from dataclasses import replace

import numpy as np
import pytest

from strata import ModelError
from strata.models.registry import describe
from strata.weights.gguf_files.model_file import open_model
from strata.worker.planning.cache_manager import CacheConfig, DeviceCacheManager, pair_work
from tests.support import hollow_files, reference_files
from tests.support.launches import launch_of
from tools.references.reference_models import RECIPES

RATIOS = "qwen4exp.attention.compress_ratios"


def with_ratios(file, ratios):
    """None leaves the key out."""
    metadata = {key: file.metadata[key] for key in file.metadata if key != RATIOS}
    return replace(file, metadata=metadata if ratios is None else metadata | {RATIOS: np.int32(ratios)})


@pytest.mark.parametrize("ratios", [[0] * 48, [0] * 48 + [4], None], ids=["zeros", "draft layer", "no key"])
def test_flash_next_gets_its_published_ratio(tmp_path, ratios):
    published = open_model(hollow_files.write(tmp_path, hollow_files.RELEASES["Coder"])[0])
    file = with_ratios(published, ratios)

    ours, right = describe(file), describe(published)
    ratios = {spec.layer: spec.index.ratio for spec in ours.trunk_attention}
    assert [ratios.get(layer, 0) for layer in range(48)] == list(published.metadata[RATIOS])
    assert list(map(pair_work, ours.trunk_attention)) == list(map(pair_work, right.trunk_attention))
    config = CacheConfig.of(launch_of())
    our_sizes, right_sizes = (
        [storage.nbytes for storage in DeviceCacheManager(model, config).on_device] for model in (ours, right)
    )
    assert our_sizes == right_sizes


@pytest.mark.parametrize("ratios", [[0] * 5, [0, 0, 4, 0, 0], None])
def test_another_model_is_refused_since_its_ratio_cannot_be_known(tmp_path, ratios):
    file = open_model(reference_files.write(tmp_path, RECIPES["qwen4exp-separate"]))
    with pytest.raises(ModelError, match="compress_ratios gives it no ratio; use a file in which"):
        describe(with_ratios(file, ratios))
