"""Picks one model's files from the GGUFs of a repository, by their names. No I/O."""

import re
from collections.abc import Iterable

from strata._errors import ModelError
from strata.weights.gguf_files.model_file import shard_names

# The default is the first of these that the repository has.
_PREFERRED = (
    "Q4_K_M",
    "Q4_K_XL",
    "Q4_K_S",
    "Q4_K",
    "Q4_0",
    "Q4_1",
    "Q5_K_M",
    "Q5_K_S",
    "Q5_0",
    "Q6_K",
    "Q8_0",
    "Q3_K_M",
    "Q2_K",
    "BF16",
    "F16",
    "FP16",
    "F32",
)
# A tower is small, and BF16 is what it was trained in. F16 costs matrix engines a second pass.
_PREFERRED_MMPROJ = ("BF16", "F16", "FP16", "Q8_0", "F32")
_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})+|(?:BF|FP?|MXFP|NVFP)\d+)(?![A-Z0-9])"
)
# Vision projectors, draft layers and importance matrices are GGUFs too, but not models.
_NOT_A_MODEL = re.compile(r"mmproj|(^|/)(mtp[-/]|imatrix)", re.IGNORECASE)


def gguf_models(files: Iterable[str]) -> list[str]:
    """Returns the first file of each model."""
    return sorted({shard_names(name)[0] for name in files if name.endswith(".gguf") and _is_model(name)})


def quant_of(name: str) -> str | None:
    """Returns the quantisation that a file's name or folder states, in capitals."""
    found: list[str] = _QUANT.findall(name.upper())
    return found[-1] if found else None


def choose(models: list[str], quant: str | None, repo: str) -> str:
    """Returns the model that `quant` means: a quantisation, a file's name, or None for the default."""
    if quant is None:
        preferred = (matches for name in _PREFERRED if (matches := matching(models, name)))
        matches = next(preferred, models)
    else:
        matches = matching(models, quant)
    # Some repositories hold the same model both whole and split.
    matches = [name for name in matches if _unsplit(name) == name or _unsplit(name) not in matches]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise ModelError(f"hf:{repo} has several models; choose with hf:{repo}:NAME from {_options(matches)}")
    raise ModelError(f"hf:{repo} has no {quant}; choose with hf:{repo}:NAME from {_options(models)}")


def choose_mmproj(files: Iterable[str], where: str) -> str | None:
    """Returns the mmproj file of the best type, if there is any. Those of several models are refused."""
    names = sorted(name for name in files if name.endswith(".gguf") and "mmproj" in name.lower())
    best = next((matches for kind in _PREFERRED_MMPROJ if (matches := matching(names, kind))), names)
    if len(best) > 1:
        raise ModelError(f"{where} has several mmproj files, {', '.join(best)}; name the one to use")
    return best[0] if best else None


def matching(models: list[str], quant: str) -> list[str]:
    """Returns the models that have this quantisation or name, or failing that its `UD-` variant."""
    wanted = quant.upper()
    exact = [name for name in models if wanted in (quant_of(name), name.upper())]
    return exact or [name for name in models if quant_of(name) == f"UD-{wanted}"]


def _is_model(name: str) -> bool:
    return not _NOT_A_MODEL.search(name) and (quant_of(name) is not None or "imatrix" not in name.lower())


def _unsplit(name: str) -> str:
    return re.sub(r"-00001-of-\d{5}\.gguf$", ".gguf", name)


def _options(models: list[str]) -> str:
    """Lists each model by its quantisation where that tells it apart, else by its file's name."""
    quants = [quant_of(name) for name in models]
    return ", ".join(
        quant if quant and quants.count(quant) == 1 else name
        for name, quant in zip(models, quants, strict=True)
    )
