"""Runs our commands as processes, the way a user does."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import openai

STRATA = [str(Path(sys.executable).with_name("strata"))]
STRATA_SERVE = [str(Path(sys.executable).with_name("strata-serve"))]

_PATIENCE = 200  # seconds; a first start builds kernels


def scripted(workers, entry="serve_main"):
    """A command line whose engine starts the given scripted workers."""
    return [sys.executable, "-c", f"{workers.bootstrap}from strata.cli.main import {entry}; exit({entry}())"]


def run(command, *arguments, **options):
    line = [*command, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=_PATIENCE, **options)


def wait_until(condition):
    deadline = time.monotonic() + _PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


class Running:
    def __init__(self, process, log):
        self.process = process
        self._log = log

    @property
    def output(self):
        return os.pread(self._log.fileno(), 1 << 20, 0).decode()

    def wait_for(self, pattern):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not ended, self.output
            return match

        return wait_until(found)

    def client(self):
        """The official client, once the server says that it is ready."""
        url = self.wait_for(r"ready: .* at (http://127\.0\.0\.1:\d+/v1)\n")[1]
        http_client = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=url, api_key="unused", max_retries=0, http_client=http_client)

    def stop(self, signal_number):
        self.process.send_signal(signal_number)
        return self.process.wait(_PATIENCE)


@contextmanager
def start(command, *arguments, **options):
    """A process in the background, with stdout and stderr in `.output`."""
    line = [*command, *map(str, arguments)]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(line, stdout=log, stderr=log, **options) as process,
    ):
        try:
            yield Running(process, log)
        finally:
            process.kill()
