"""Talks to the hub, as the only user of huggingface_hub.

`client` runs this module in a child process, and explains why.

Its argument is a request in JSON. Each line that it sends back is a JSON object holding `done` (bytes so
far), `result` or `error`. It stops when its parent hangs up.

The library downloads, retries and waits out rate limits. But it throws an unfinished file away when
its process ends, and weights can take hours. So their bytes are appended to a file of ours, which is kept.
"""

import contextlib
import functools
import hashlib
import io
import json
import os
import re
import shutil
import socket
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import are_symlinks_supported, repo_folder_name
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_backoff,
    http_stream_backoff,
)
from tqdm import tqdm  # type: ignore[import-untyped]

from strata.linux.child import connect_to_parent
from strata.linux.files import try_lock
from strata.weights.hub.headers import parts_to_plan_with

_MIB = 1 << 20
_API_TIMEOUT = 30.0
_READ_TIMEOUT = max(_API_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT)  # which users of slow mirrors raise
_RANGE_BYTES = 1 << 30  # the hub does not send more than 50 GB in one answer
_ATTEMPTS = 8  # of a connection that breaks, since its last byte
_FIRST_PAUSE = 0.25  # seconds, doubled at each failure
_SERVER_ERROR_ATTEMPTS = 4
_PARTIAL = ".partial"
_WEIGHTS = (".gguf", ".safetensors")

_sending = threading.Lock()  # the library reports progress from threads of its own


class _RefusalError(Exception):
    """A download cannot go on. Its message reads on from the repository's name."""


@functools.cache
def _parent() -> socket.socket:
    return connect_to_parent(clean_up=True)


def _send(**message: Any) -> None:
    with _sending:
        _parent().sendall(json.dumps(message).encode() + b"\n")


def _list(repo: str) -> dict[str, Any]:
    """Returns the files of the main branch, or those in the cache if the hub cannot tell."""
    try:
        url = f"{constants.ENDPOINT}/api/models/{repo}"
        revision = _ask(url).json()["sha"]
        if not re.fullmatch("[0-9a-f]{40}", revision):  # it becomes a folder's name
            raise ValueError("the answer names no commit")
        sizes: dict[str, int] = {}
        page = f"{url}/tree/{revision}?recursive=true"
        while page:
            response = _ask(page)
            sizes |= {entry["path"]: entry["size"] for entry in response.json() if entry["type"] == "file"}
            page = response.links.get("next", {}).get("url")
    except Exception as error:
        if not (snapshots := _cached_snapshots(repo)):
            raise
        return {"failure": _explain(error, repo), "snapshots": snapshots}
    return {"revision": revision, "sizes": sizes, "snapshot": str(_folder(repo) / "snapshots" / revision)}


def _ask(url: str) -> Any:
    """Calls the hub's API.

    Waits for a busy hub, as `HfApi` would not, but not for one that is out of reach.
    """
    headers = build_hf_headers()
    response = http_backoff(
        "GET", url, headers=headers, timeout=_API_TIMEOUT, follow_redirects=True, retry_on_exceptions=()
    )
    hf_raise_for_status(response)
    return response


def _cached_snapshots(repo: str) -> dict[str, dict[str, int]]:
    """Returns the sizes of the files in each cached revision, by its folder.

    Main is first, and then the newest.
    """
    ref = _folder(repo) / "refs" / "main"
    main = ref.read_text().strip() if ref.is_file() else None
    folders = sorted(
        _folder(repo).glob("snapshots/*"), key=lambda folder: (folder.name != main, -folder.stat().st_mtime)
    )
    return {
        str(folder): {
            str(file.relative_to(folder)): file.stat().st_size for file in folder.rglob("*") if file.is_file()
        }
        for folder in folders
    }


def _download(repo: str, revision: str, sizes: dict[str, int]) -> str:
    """Downloads the files that the cache lacks, and returns the folder that holds them all."""
    snapshot = _folder(repo) / "snapshots" / revision
    absent = [name for name, size in sizes.items() if _size(snapshot / name) != size]
    urls = {name: huggingface_hub.hf_hub_url(repo, name, revision=revision) for name in absent}
    blobs = {name: _blob(repo, urls[name]) for name in absent if name.endswith(_WEIGHTS)}
    _check_room(sum(sizes[name] - _stored(blobs.get(name)) for name in absent))
    finished = 0
    for name, size in sizes.items():
        if name in absent:
            if blob := blobs.get(name):
                _fetch_weights(urls[name], blob, snapshot / name, size, finished)
            _library_download(repo, revision, name, size, finished)
        finished += size
        _send(done=finished)
    _note_main(repo, revision)
    return str(snapshot)


def _copy_hollow(repo: str, revision: str, sizes: dict[str, int], hollow: str) -> str:
    """Copies the files into a folder, with holes in place of their weights."""
    for name, size in sizes.items():
        if not (path := Path(hollow, name)).resolve().is_relative_to(Path(hollow).resolve()):
            raise _RefusalError(f"has a file called {name!r}; use another repository")
        url = huggingface_hub.hf_hub_url(repo, name, revision=revision)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            for start, data in parts_to_plan_with(name, size, functools.partial(_bytes_at, url)):
                os.pwrite(file.fileno(), data, start)
            file.truncate(size)
    return hollow


def _bytes_at(url: str, start: int, end: int) -> bytes:
    data = bytearray()
    while start + len(data) < end:
        for chunk in _range(url, start + len(data), end):
            data += chunk
            if start + len(data) >= end:  # a mirror may be sending the whole file
                break
    return bytes(data[: end - start])


def _library_download(repo: str, revision: str, name: str, size: int, finished: int) -> None:
    """Downloads a small file. For weights that `_fetch_weights` has brought, it only makes their link."""
    is_damaged = _size(_folder(repo) / "snapshots" / revision / name) not in (None, size)
    for attempt in range(1, _SERVER_ERROR_ATTEMPTS + 1):
        try:
            huggingface_hub.hf_hub_download(
                repo,
                name,
                revision=revision,
                force_download=is_damaged,
                tqdm_class=_bar_class(finished, size),
            )
            return
        except errors.HfHubHTTPError as error:  # the library survives a 5xx for its HEAD, but not for its GET
            if error.response.status_code < 500 or attempt == _SERVER_ERROR_ATTEMPTS:
                raise
            time.sleep(2**attempt)


def _note_main(repo: str, revision: str) -> None:
    """Writes the ref by which other tools find the files offline. The library does not, given a commit."""
    ref = _folder(repo) / "refs" / "main"
    with contextlib.suppress(OSError):  # a cache that already holds the files may be read-only
        ref.parent.mkdir(exist_ok=True)
        if not ref.exists() or ref.read_text() != revision:
            ref.write_text(revision)


def _folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"))


def _blob(repo: str, url: str) -> Path | None:
    """Returns where the cache keeps a file's bytes, if its tag is a plain name."""
    tag = huggingface_hub.get_hf_file_metadata(url, timeout=_READ_TIMEOUT, retry_on_errors=True).etag
    if not tag or not re.fullmatch(r"[\w-]{1,128}", tag):
        return None
    return _folder(repo) / "blobs" / tag


def _size(path: Path) -> int | None:
    return path.stat().st_size if path.is_file() else None


def _stored(blob: Path | None) -> int:
    """Returns how many bytes of a file an earlier run has left."""
    return 0 if blob is None else _size(blob) or _size(blob.with_suffix(_PARTIAL)) or 0


def _check_room(needed: int) -> None:
    cache = Path(constants.HF_HUB_CACHE)
    cache.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(cache).free
    if needed > free:
        raise _RefusalError(
            f"needs {needed / 1e6:,.0f} MB, but {cache} has {free / 1e6:,.0f} MB free; "
            "make room, or set HF_HOME"
        )


def _fetch_weights(url: str, blob: Path, named: Path, size: int, finished: int) -> None:
    """Brings a file to `blob`, or to `named` in a cache without links, where the library would copy it."""
    named.unlink(missing_ok=True)  # it has the wrong size, if it is there
    if _size(blob) == size:
        return
    blob.unlink(missing_ok=True)
    _resume(url, blob, size, finished)
    if not are_symlinks_supported(blob.parent):
        named.parent.mkdir(parents=True, exist_ok=True)
        blob.replace(named)


def _resume(url: str, blob: Path, size: int, finished: int) -> None:
    """Goes on from what an earlier run left, and checks the result."""
    partial = blob.with_suffix(_PARTIAL)
    partial.parent.mkdir(parents=True, exist_ok=True)
    digest, done = hashlib.sha256(), 0
    with partial.open("a+b") as file:
        if not try_lock(file.fileno()):
            raise _RefusalError("is being downloaded by another process; start again when it ends")
        file.seek(0)
        for chunk in _contents(file, url, size):
            digest.update(chunk)
            if done == 0 or done // _MIB != (done + len(chunk)) // _MIB:
                _send(done=finished + done + len(chunk))
            done += len(chunk)
        # The hub tags a large file with its SHA-256.
        if done != size or (re.fullmatch("[0-9a-f]{64}", blob.name) and digest.hexdigest() != blob.name):
            partial.unlink()
            raise _RefusalError("arrived damaged; start again")
        os.fsync(file.fileno())
        partial.replace(blob)


def _contents(file: BinaryIO, url: str, size: int) -> Iterator[bytes]:
    """Yields the bytes that `file` has, then the rest as they are downloaded and appended to it."""
    yield from iter(lambda: file.read(_MIB), b"")
    failures = 0  # since the last byte
    while file.tell() < size:
        try:
            for chunk in _range(url, file.tell(), size):
                file.write(chunk)
                file.flush()
                failures = 0
                yield chunk
        except (errors.HfHubHTTPError, OSError):  # the hub's last word, or a fault here such as a full disk
            raise
        except Exception:  # the network's errors, whose types differ between the library's versions
            failures += 1
            if failures == _ATTEMPTS:
                raise
            time.sleep(_FIRST_PAUSE * 2**failures)


def _range(url: str, start: int, size: int) -> Iterator[bytes]:
    """Downloads at least one byte from `start` on."""
    span = f"bytes={start}-{min(start + _RANGE_BYTES, size) - 1}"
    headers = build_hf_headers() | {"Range": span, "Accept-Encoding": "identity"}
    with http_stream_backoff(
        "GET", url, headers=headers, follow_redirects=True, timeout=_READ_TIMEOUT, retry_on_exceptions=()
    ) as response:
        hf_raise_for_status(response)
        position = start if response.status_code == 206 else 0  # a mirror may send the whole file
        for chunk in response.iter_bytes():
            if wanted := chunk[max(start - position, 0) :]:
                yield wanted
            position += len(chunk)
    if position <= start:
        raise EOFError("the file ends early")


def _bar_class(finished: int, size: int) -> Any:
    """Returns a progress bar for the library, which reports one file's bytes on top of those `finished`."""

    class Bar(tqdm):  # type: ignore[misc]
        """Reports instead of drawing."""

        def __init__(self, **options: Any) -> None:
            super().__init__(file=io.StringIO(), **options | {"disable": False})

        def display(self, *_: Any, **__: Any) -> None:
            _send(done=finished + min(int(self.n), size))

    return Bar


def _explain(error: Exception, repo: str) -> str:
    """Returns an error's cause and remedy in one line."""
    name = f"hf:{repo}"
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__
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
    if isinstance(error, _RefusalError):
        return f"{name} {error}"
    if isinstance(error, OSError) and error.strerror:
        return f"cannot store {name} in {constants.HF_HUB_CACHE}: {error.strerror}; set HF_HOME"
    detail = str(error).partition("\n")[0] or type(error).__name__
    return f"cannot download {name} from {constants.ENDPOINT} ({detail}); check the connection"


def _main() -> None:
    _parent()
    request = json.loads(sys.argv[-2])
    try:
        job: Any = _copy_hollow if "hollow" in request else _download if "sizes" in request else _list
        _send(result=job(**request))
    except Exception as error:
        _send(error=_explain(error, request["repo"]))


if __name__ == "__main__":
    _main()
