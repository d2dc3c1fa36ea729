"""The only user of huggingface_hub. `hub_client` runs this file as a script, and explains why.

The one argument is a request in JSON. Each line of output is a JSON object holding `done` (bytes so
far), `result` or `error`. The script stops, and removes its unfinished file, when its input closes.
"""

import io
import json
import os
import shutil
import signal
import sys
import threading
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from tqdm import tqdm  # type: ignore[import-untyped]

_API_TIMEOUT = 30.0


class _NoRoomError(Exception):
    pass


def _send(**message: Any) -> None:
    sys.stdout.write(json.dumps(message) + "\n")
    sys.stdout.flush()


def _list(repo: str) -> dict[str, Any]:
    api = huggingface_hub.HfApi()
    revision = api.model_info(repo, timeout=_API_TIMEOUT).sha
    entries = api.list_repo_tree(repo, revision=revision, recursive=True)
    sizes = {entry.path: entry.size for entry in entries if isinstance(entry, huggingface_hub.RepoFile)}
    return {"revision": revision, "sizes": sizes}


def _download(repo: str, revision: str, sizes: dict[str, int]) -> str:
    """Returns the folder that holds the files."""
    _check_room(repo, revision, sizes)
    finished = 0
    for name, size in sizes.items():
        bar = _bar_class(finished, size)
        path = huggingface_hub.hf_hub_download(repo, name, revision=revision, tqdm_class=bar)
        finished += size
        _send(done=finished)
    return path.removesuffix(name)


def _check_room(repo: str, revision: str, sizes: dict[str, int]) -> None:
    needed = sum(
        size
        for name, size in sizes.items()
        if not isinstance(huggingface_hub.try_to_load_from_cache(repo, name, revision=revision), str)
    )
    cache = Path(constants.HF_HUB_CACHE)
    cache.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(cache).free
    if needed > free:
        raise _NoRoomError(f"needs {needed / 1e6:,.0f} MB, but {cache} has {free / 1e6:,.0f} MB free")


def _bar_class(finished: int, size: int) -> Any:
    class Bar(tqdm):  # type: ignore[misc]
        """Reports instead of drawing."""

        def __init__(self, **options: Any) -> None:
            super().__init__(file=io.StringIO(), **options | {"disable": False})

        def display(self, *_: Any, **__: Any) -> None:
            _send(done=finished + min(int(self.n), size))

    return Bar


def _explain(error: Exception, repo: str) -> str:
    name = f"hf:{repo}"
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated; accept its terms on its page, then set HF_TOKEN or run `hf auth login`"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"{name} was not found; check the name, and set HF_TOKEN if it is private"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{name} must be downloaded, but HF_HUB_OFFLINE is set; unset it, or give a local path"
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        remedy = "try again later" if status == 429 or status >= 500 else "check the name and HF_TOKEN"
        return f"{constants.ENDPOINT} answered HTTP {status} for {name}; {remedy}"
    if isinstance(error, _NoRoomError):
        return f"{name} {error}; make room, or set HF_HOME"
    if isinstance(error, OSError) and error.strerror:
        return f"cannot store {name} in {constants.HF_HUB_CACHE}: {error.strerror}; set HF_HOME"
    detail = str(error).partition("\n")[0] or type(error).__name__
    return f"cannot download {name} from {constants.ENDPOINT} ({detail}); check the connection"


def _interrupt_when_input_closes() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGINT)


def _main() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    threading.Thread(target=_interrupt_when_input_closes, daemon=True).start()
    request = json.loads(sys.argv[1])
    try:
        _send(result=_download(**request) if "sizes" in request else _list(**request))
    except Exception as error:
        _send(error=_explain(error, request["repo"]))


if __name__ == "__main__":
    _main()
