"""The three routes of the Hugging Face hub that a download uses, served on the loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_REVISION = "1" * 40
_ROUTE = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(tree|resolve)/\w+/?(.*))?")


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # name -> file name -> bytes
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
        match = _ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        if hub.refusal or not match or match[1] not in hub.repositories:
            status, code = hub.refusal or (404, "RepoNotFound")
            self._head(status, 0, {"X-Error-Code": code})
            return
        repo, route, name = match.groups()
        files = hub.repositories[repo]
        if route == "resolve":
            self._file(name, files[name])
        elif route == "tree":
            sizes = {key: hub.claimed_size or len(data) for key, data in files.items()}
            self._json([{"type": "file", "path": key, "size": sizes[key], "oid": "0"} for key in files])
        else:
            self._json({"id": repo, "sha": _REVISION})

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def _file(self, name, data):
        hub = self.server
        status, headers = 200, {"ETag": hashlib.sha256(data).hexdigest(), "X-Repo-Commit": _REVISION}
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

    def _json(self, value):
        body = json.dumps(value).encode()
        self._head(200, len(body), {"Content-Type": "application/json"})
        self.wfile.write(body)

    def _head(self, status, length, headers):
        self.send_response(status)
        for key, value in {"Content-Length": length, **headers}.items():
            self.send_header(key, value)
        self.end_headers()
