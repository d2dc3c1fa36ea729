"""Keeps settings in a small file beside a cached conversion.

Conversions by Strata 0.1.0 lack their checkpoint's recommended sampling and its sliding window, and so may
one that was made offline. Their checkpoint may be deleted by now, and their disk too full for a second copy,
so the GGUF file is left as it is.
"""

import time
from collections import ChainMap
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, cast

import msgspec

from strata.linux.files import whole_file
from strata.weights.gguf_files.model_file import ModelFile

_SUFFIX = ".settings.json"
_RETRY_SECONDS = 24 * 3600  # so that a machine without a network does not wait for the hub at every start

Keys = dict[str, int | float | str]


class _Stored(msgspec.Struct):
    version: Literal[1]
    complete: bool  # whether the hub was asked, so that no file of the checkpoint was overlooked
    keys: Keys


def with_added_settings(model: ModelFile) -> ModelFile:
    """Returns the model with the keys that are kept beside it, where its own header lacks them."""
    stored = _read(model.path)
    if stored is None or not stored.keys:
        return model
    return replace(model, metadata=ChainMap(cast(dict[str, Any], model.metadata), stored.keys))


def is_due(conversion: Path) -> bool:
    """Returns whether it is time to ask the hub for the settings of a conversion."""
    stored = _read(conversion)
    if stored is None:
        return True
    return not stored.complete and time.time() - path_for(conversion).stat().st_mtime > _RETRY_SECONDS


def store(conversion: Path, keys: Keys, *, complete: bool) -> None:
    """Keeps `keys` for a conversion. Unless they are complete, those that were known before stay too."""
    earlier = None if complete else _read(conversion)
    stored = _Stored(1, complete, earlier.keys | keys if earlier else keys)
    with whole_file(path_for(conversion)) as path:
        path.write_bytes(msgspec.json.encode(stored))


def forget(conversion: Path) -> None:
    """Removes the settings of a conversion that is about to be made again."""
    path_for(conversion).unlink(missing_ok=True)


def _read(conversion: Path) -> _Stored | None:
    try:
        return msgspec.json.decode(path_for(conversion).read_bytes(), type=_Stored)
    except (OSError, msgspec.DecodeError):
        return None


def path_for(conversion: Path) -> Path:
    return conversion.with_name(conversion.name + _SUFFIX)
