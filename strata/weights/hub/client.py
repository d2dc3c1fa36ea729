"""Lists and downloads a repository's files, through huggingface_hub in a child process.

In our own process that library could not be stopped while a connection stalls or its native
downloader runs, and it would print to the terminal.
"""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from strata._deadlines import Countdown
from strata._errors import ModelError
from strata.linux.child import Child
from strata.weights.hub.hub_cache import note_fetching

POLL_SECONDS = 0.1

_SCRIPT = "strata.weights.hub.script"
_EXIT_SECONDS = 2.0


class Repository:
    """The files of a repository's main branch as it is now, or those in the cache if the hub cannot be asked.

    `progress` is called every `POLL_SECONDS` at least, and may raise. Given the folder `hollow`, files are
    put there without their weights, and the cache is left alone.
    """

    def __init__(
        self, name: str, progress: Callable[[str, int, int], None], hollow: Path | None = None
    ) -> None:
        self.name = name
        self.hollow = hollow and hollow / name
        self.stall_seconds = 600.0  # without a new byte, after which a request fails
        self._progress = progress
        listing = self._call({}, total=0)
        self.failure: str | None = listing.get("failure")  # why the hub could not be asked
        self._revision: str | None = listing.get("revision")
        self._snapshot: str | None = listing.get("snapshot")  # the folder to which files are downloaded
        self._snapshots: dict[str, dict[str, int]] = listing.get("snapshots", {})  # the best first
        self.sizes: dict[str, int] = listing.get("sizes", {})
        for sizes in reversed(self._snapshots.values()):
            self.sizes |= sizes

    def download(self, files: list[str], note: Path | None = None) -> Path:
        """Brings the files into the Hugging Face cache, and returns the folder that holds them.

        Those that the cache lacks are first added to `note`.
        """
        if self.failure:
            for folder, sizes in self._snapshots.items():
                if all(name in sizes for name in files):
                    return Path(folder).absolute()
            raise ModelError(self.failure)
        if missing := [name for name in files if name not in self.sizes]:
            raise ModelError(f"hf:{self.name} lacks the file {missing[0]}; use another repository")
        sizes = {name: self.sizes[name] for name in files}
        request = {"revision": self._revision, "sizes": sizes}
        if self.hollow:
            return Path(self._call(request | {"hollow": str(self.hollow)}, total=0))
        if note and self._snapshot:
            note_fetching(note, (Path(self._snapshot, name).absolute() for name in files))
        return Path(self._call(request, sum(sizes.values()))).absolute()

    def _call(self, request: dict[str, Any], total: int) -> Any:
        """Has a child process carry out one request, and returns its result."""
        try:
            child = Child(_SCRIPT, [json.dumps({"repo": self.name, **request})])
        except OSError as error:
            raise ModelError(f"cannot start a process to download hf:{self.name}: {error.strerror}") from None
        with contextlib.closing(child):
            try:
                return self._follow(child, total)
            finally:
                child.socket.close()  # which lets it remove the library's temporary files, and end
                if child.wait(_EXIT_SECONDS) is None:
                    child.kill()
                    child.wait(_EXIT_SECONDS)

    def _follow(self, child: Child, total: int) -> Any:
        """Reports the child's progress until it gives a result, fails or stalls."""
        done = 0
        countdown = Countdown(self.stall_seconds)
        while True:
            try:
                line = child.receive_line(POLL_SECONDS)
            except EOFError:
                raise ModelError(
                    f"the download of hf:{self.name} ended early; check that `hf version` runs"
                ) from None
            message = json.loads(line) if line else {}
            if "result" in message:
                return message["result"]
            if "error" in message:
                raise ModelError(message["error"])
            if message.get("done", 0) > done:
                done = message["done"]
                countdown.restart()
            if not countdown.left():
                raise ModelError(
                    f"hf:{self.name} sent nothing for {self.stall_seconds:g} s; check the connection"
                )
            self._progress("download", done, total)
