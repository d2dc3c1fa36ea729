"""The three routes of the Hugging Face hub that a download uses, served on the loopback."""

import contextlib
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

_ROUTE = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(tree|resolve)/\w+/?(.*)|/revision/\w+)?")


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # name -> file name -> bytes, or a LargeFile
        self.revision = "1" * 40
        self.setbacks = {}  # (method, route) -> the statuses that its next requests get; "info" has no route
        self.retry_after = 0  # seconds, in the answers to those
        self.times = []  # of the requests, on the monotonic clock
        self.page_size = 1000  # of listings
        self.refusal = None  # a status and an X-Error-Code, to answer everything with
        self.stall = False  # send half of each file, then nothing
        self.drops = 0  # hang up half-way through this many downloads
        self.ranges = True  # or else ignore the Range header
        self.claimed_size = None  # of every file, in listings
        self.sent = 0  # bytes of files
        self.requests = []
        self.downloads = []
        self.stalled = threading.Event()
        self.closing = threading.Event()

    def add_folder(self, name, folder):
        self.repositories[name] = {path.name: path.read_bytes() for path in folder.iterdir()}


class LargeFile:
    """A sparse file that is too large to hold or to hash, of which only ranges can be had."""

    def __init__(self, path):
        self.path = path

    def __len__(self):
        return self.path.stat().st_size

    def __getitem__(self, span):
        assert span.stop - span.start < 100 << 20
        with self.path.open("rb") as file:
            file.seek(span.start)
            return file.read(span.stop - span.start)


@contextlib.contextmanager
def serving():
    with MockHub() as hub:
        thread = threading.Thread(target=hub.serve_forever, args=[0.01])
        thread.start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()
            thread.join()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        hub.times.append(time.monotonic())
        match = _ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        if hub.refusal or not match or match[1] not in hub.repositories:
            status, code = hub.refusal or (404, "RepoNotFound")
            self._head(status, 0, {"X-Error-Code": code})
            return
        repo, route, name = match.groups()
        files = hub.repositories[repo]
        if statuses := hub.setbacks.get((self.command, route or "info")):
            self._head(statuses.pop(0), 0, {"Retry-After": hub.retry_after})
        elif route == "resolve":
            self._file(name, files[name])
        elif route == "tree":
            self._tree(files)
        else:
            self._json({"id": repo, "sha": hub.revision})

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def _tree(self, files):
        hub, url = self.server, urlsplit(self.path)
        first = int(parse_qs(url.query).get("cursor", ["0"])[0])
        end = first + hub.page_size
        entries = [
            {"type": "file", "path": name, "size": hub.claimed_size or len(data), "oid": "0"}
            for name, data in list(files.items())[first:end]
        ]
        link = {"Link": f'<{hub.url}{url.path}?cursor={end}>; rel="next"'}
        self._json(entries, link if end < len(files) else {})

    def _file(self, name, data):
        hub = self.server
        tag = "large" if isinstance(data, LargeFile) else hashlib.sha256(data).hexdigest()
        status, headers = 200, {"ETag": tag, "X-Repo-Commit": hub.revision}
        if hub.ranges and (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            first, last = int(span[1]), int(span[2] or len(data) - 1)
            status, headers["Content-Range"] = 206, f"bytes {first}-{last}/{len(data)}"
            data = data[first : last + 1]
        self._head(status, len(data), headers)
        if self.command == "HEAD":
            return
        hub.downloads.append(name)
        stall = hub.stall
        if stall or hub.drops:
            data = data[: len(data) // 2]
            hub.drops -= not stall
        hub.sent += len(data)
        self.wfile.write(data)
        if stall:
            hub.stalled.set()
            hub.closing.wait(60)

    def _json(self, value, headers=None):
        body = json.dumps(value).encode()
        self._head(200, len(body), {"Content-Type": "application/json", **(headers or {})})
        self.wfile.write(body)

    def _head(self, status, length, headers):
        self.send_response(status)
        for key, value in {"Content-Length": length, **headers}.items():
            self.send_header(key, value)
        self.end_headers()
