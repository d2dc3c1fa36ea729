"""Debian's Chromium under Playwright, able to reach the loopback alone."""

import shutil


def launch_options():
    program = shutil.which("chromium")
    assert program, "install Debian's chromium"
    return {"executable_path": program, "args": ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]}
