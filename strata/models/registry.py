"""The architectures that Strata runs."""

from collections.abc import Callable

from strata._errors import ModelError
from strata.models import granitemoe, llama, qwen3moe
from strata.models.architecture import Architecture
from strata.models.settings import Settings
from strata.models.source import Source
from strata.weights.model_file import ModelFile

_BUILDERS: dict[str, Callable[[Source], Architecture]] = {
    "granitemoe": granitemoe.build,
    "llama": llama.build,
    "qwen3moe": qwen3moe.build,
}


def describe(file: ModelFile, settings: Settings | None = None) -> Architecture:
    """Checks every setting and tensor of the file. Loads no weights."""
    if file.architecture not in _BUILDERS:
        known = ", ".join(_BUILDERS)
        raise ModelError(f"{file.path} has the architecture {file.architecture!r}; use a model of {known}")
    source = Source(file, settings or Settings())
    architecture = _BUILDERS[file.architecture](source)
    source.check_all_claimed()
    return architecture
