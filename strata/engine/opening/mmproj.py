"""Finds the mmproj file that gives a model its vision tower. All here blocks."""

import logging
from collections.abc import Callable
from pathlib import Path

from strata._errors import ModelError
from strata._options import EngineOptions
from strata.images.processors import TiledImages, WholeImages
from strata.models.reader import Settings
from strata.models.registry import describe
from strata.models.vision import PROJECTORS, QWEN
from strata.weights.gguf_files.model_file import ModelFile, open_model
from strata.weights.hub import choice
from strata.weights.hub.resolve import is_on_hub, local_path, resolve_mmproj

logger = logging.getLogger(__name__)


def find_mmproj(
    options: EngineOptions, model: ModelFile, progress: Callable[[str, int, int], None], hollow: Path | None
) -> ModelFile | None:
    """Returns the file that was named, or else the model's own if that can be had."""
    if not isinstance(options.mmproj, bool):
        if not (path := local_path(options.mmproj).absolute()).is_file():
            raise ModelError(f"{path} is not a file; give the path of the model's mmproj GGUF")
        return open_model(path)
    is_wanted = options.mmproj and (is_on_hub(options.model) if options.vision is None else options.vision)
    try:
        if is_wanted and _may_see(model) and (own := _own_mmproj(options, model, progress, hollow)):
            file = open_model(own.absolute())
            describe(model, Settings(mmproj=file))  # nobody has named it, so it must not stop the model
            return file
    except ModelError as error:
        logger.warning("images will be left out: %s", error)
        return None
    if options.vision or options.image_min_tokens or options.image_max_tokens:
        logger.warning(
            "this model has no mmproj file in use, so images will be left out; name one to see them"
        )
    return None


def _may_see(model: ModelFile) -> bool:
    """Says whether a model could have a tower, which spares the others a look at the hub."""
    if model.architecture not in PROJECTORS or "tokenizer.ggml.tokens" not in model.metadata:
        return False
    token = WholeImages.placeholder if PROJECTORS[model.architecture] == QWEN else TiledImages.border
    return token in model.strings("tokenizer.ggml.tokens")


def _own_mmproj(
    options: EngineOptions, model: ModelFile, progress: Callable[[str, int, int], None], hollow: Path | None
) -> Path | None:
    """Returns the mmproj of a hub name's repository, or one beside a file, or a folder above it."""
    if is_on_hub(options.model):
        return resolve_mmproj(str(options.model), progress, hollow)
    for folder in model.path.parents[:2]:
        if name := choice.choose_mmproj([path.name for path in folder.glob("*.gguf")], str(folder)):
            return folder / name
    return None
