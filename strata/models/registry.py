"""Lists the architectures that Strata runs, and finds the one of a file."""

from collections.abc import Callable, Mapping

from strata._errors import ModelError, OptionError
from strata.models import (
    gemma4,
    glm4moe,
    gpt_oss,
    granitemoe,
    llama,
    minimax_m2,
    qwen2,
    qwen3,
    qwen3next,
    qwen4exp,
    qwen35,
)
from strata.models.architecture import Architecture
from strata.models.description import ModelDescription
from strata.models.keys import check_all_read
from strata.models.reader import ModelReader, Settings
from strata.models.vision import VisionTower
from strata.weights.gguf_files.model_file import ModelFile

Builder = Callable[[ModelReader], Architecture]

# By the file's `general.architecture`.
BUILDERS: dict[str, Builder] = {
    "gemma4": gemma4.Gemma4,
    "glm4moe": glm4moe.build,
    "gpt-oss": gpt_oss.build,
    "granitemoe": granitemoe.build,
    "llama": llama.build,
    "minimax-m2": minimax_m2.build,
    "qwen2": qwen2.build,
    "qwen3": qwen3.build_dense,
    "qwen3moe": qwen3.build_routed,
    "qwen3next": qwen3next.build,
    "qwen35": qwen35.build_dense,
    "qwen35moe": qwen35.build_routed,
    "qwen4exp": qwen4exp.Qwen4Exp,
}
_DRAFTING = ("glm4moe", "qwen3next", "qwen35", "qwen35moe", "qwen4exp")  # those that can have a draft layer


def describe(
    file: ModelFile, settings: Settings | None = None, builders: Mapping[str, Builder] = BUILDERS
) -> Architecture:
    """Returns the file's model, having checked every key and tensor that it needs. Loads no weights."""
    if file.architecture not in builders:
        known = ", ".join(builders)
        raise ModelError(f"{file.path} has the architecture {file.architecture!r}; use a model of {known}")
    reader = ModelReader(file, settings or Settings(), ModelDescription())
    if reader.settings.draft and file.architecture not in _DRAFTING:
        raise OptionError(f"a {file.architecture} model can have no draft layer; leave it out")
    architecture = builders[file.architecture](reader)
    reader.check_all_claimed()
    check_all_read(reader)
    if mmproj := reader.settings.mmproj:
        architecture.tower = VisionTower(mmproj, file, architecture.width, reader.settings)
    return architecture


def has_draft_layer(file: ModelFile) -> bool:
    """Says whether the file has a draft layer of its own, of a kind that Strata runs."""
    return file.architecture in _DRAFTING and any(".nextn.eh_proj." in name for name in file.tensors)
