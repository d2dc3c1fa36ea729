"""Says where the files of `models/OWNER/REPO` in the cache folder lie. No I/O.

A record holds the path of the file that a name last stood for, so that a second start needs no network.
"""

from pathlib import Path
from urllib.parse import quote, unquote

from strata._paths import cache_dir
from strata.weights.hub import names, published
from strata.weights.hub.hub_cache import IN_SNAPSHOT

SUFFIX = ".path"
MMPROJ = "mmproj"  # stands for the name of a repository's vision tower

_DEFAULT = "default"
_FILE = "FILE:"  # no QUANT has a colon


def models_dir() -> Path:
    return cache_dir().absolute() / "models"


def record_of(model: str) -> Path:
    """Returns the record of a model that is named in any way but by its path."""
    return _record(*names.parse(names.spelled_out(model)))


def file_record(repo: str, name: str) -> Path:
    """Returns the record of a file that goes with a model, such as its draft layer."""
    return _record(repo, _FILE + name)


def is_of_model(record: Path) -> bool:
    return not unquote(record.stem).startswith(_FILE)


def repo_of(record: Path) -> str:
    return f"{record.parent.parent.name}/{record.parent.name}"


def name_of(record: Path) -> str:
    """Returns the shortest name that has this record."""
    short = (f"{name}:{size}" for name, sizes in published.MODELS.items() for size in sizes)
    quant = "" if record.stem == _DEFAULT else f":{unquote(record.stem)}"
    return next(
        (name for name in short if record_of(name) == record), f"{names.PREFIX}{repo_of(record)}{quant}"
    )


def ref_of(record: Path, repository: Path) -> Path:
    """Returns the ref by which a record keeps its revision in the hub's cache."""
    return repository / "refs" / f"strata-{record.stem}"


def tower_conversion(folder: Path, repo: str) -> Path:
    return folder / f"mmproj-{Path(repo).name}.gguf"


def is_conversion(path: Path) -> bool:
    """Says whether a file that a name stands for is our own, rather than a download in the hub's cache."""
    return not IN_SNAPSHOT.fullmatch(str(path))


def _record(repo: str, quant: str | None) -> Path:
    return models_dir() / repo / (quote(quant.upper() if quant else _DEFAULT, safe="") + SUFFIX)
