"""Reads the ways in which people name a model, and chooses the name to show for one. No I/O."""

import re
from pathlib import PurePath
from urllib.parse import parse_qs, unquote

from strata._errors import ModelError
from strata.weights.hub import published

PREFIX = "hf:"

_HUB_NAME = re.compile(r"hf:(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?::([\w./+-]{1,200}))?", re.ASCII)
_ADDRESS = re.compile(
    r"(?i:(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co)/(?P<repo>[^/:?#]+/[^/:?#]+)"
    r"(?::(?P<quant>[^?#]+)|/(?:blob|resolve|tree)/(?P<revision>[^/?#]+)(?:/(?P<file>[^?#]+?))?)?"
    r"/?(?:\?(?P<query>[^#]*))?(?:#.*)?"
)
_SHARD = re.compile(r"-\d{5}(-of-\d{5})(?=\.gguf$)")
# llama.cpp's converter names a model after its folder, which is often a commit's hash or says nothing.
_SAYS_NOTHING = re.compile(
    r".*[0-9a-f]{16}.*|[\W_]*(?:(?:hf|gguf|models?|merged|checkpoint|output|snapshots?|tmp|src)[\W\d_]*)*",
    re.I,
)


def spelled_out(model: str) -> str:
    """Returns the hub name that a short name or an address stands for. Anything else is returned as it is."""
    if address := _ADDRESS.fullmatch(model.strip()):
        if address["revision"] not in (None, "main"):
            raise ModelError(f"only the main branch is fetched; write hf:{address['repo']}, or download it")
        shown = parse_qs(address["query"] or "").get("show_file_info", [""])[0]
        chosen = _SHARD.sub(r"-00001\1", unquote(address["quant"] or address["file"] or shown))
        return f"{PREFIX}{address['repo']}" + (f":{chosen}" if chosen not in ("", "latest") else "")
    if re.match(r"https?://", model):
        raise ModelError("only the hub's addresses are fetched; write hf:OWNER/REPO[:QUANT], or download it")
    return published.hub_name(model) or model


def is_remote(model: str) -> bool:
    """Says whether a model is named by anything but a path."""
    return (
        model.startswith((PREFIX, "http://", "https://"))
        or bool(_ADDRESS.fullmatch(model))
        or published.has_draft(model)
    )


def parse(model: str) -> tuple[str, str | None]:
    """Returns a hub name's repository, and its quantisation or file if it has one."""
    match = _HUB_NAME.fullmatch(model.strip())
    if match is None:
        raise ModelError(f"{model!r} is not a model's name; write hf:OWNER/REPO or hf:OWNER/REPO:QUANT")
    return match[1], match[2]


def of_hub_model(model: str) -> str:
    """Returns the name to show for a model that the user has named in any way but by its path."""
    return model if published.has_draft(model) else spelled_out(model).strip().removeprefix(PREFIX)


def of_file(path: PurePath, own_name: str) -> str:
    """Returns the name to show for a file: its `general.name`, unless nobody would recognise that."""
    stem = re.sub(r"-\d{5}-of-\d{5}$", "", path.stem)
    telling = (name for name in (own_name, stem, path.parent.name) if not _SAYS_NOTHING.fullmatch(name[:256]))
    return next(telling, stem)
