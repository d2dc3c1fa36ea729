"""Fetch the tools that check Strata without an Arc card into .tools. Nothing is installed.

    python -m tools.toolchain

Intel's offline compiler and Level Zero's header come from Debian sid, through the mirror that apt
already uses. The validating loader comes from conda-forge, because sid's needs a newer C library
than the Python that must load it.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent / ".tools"
_SID = ROOT / "sid"
_CONDA = ROOT / "level-zero"

HEADER = _SID / "usr/include/level_zero/ze_api.h"
LOADER = _CONDA / "lib/libze_loader.so.1"

_SID_PACKAGES = "intel-ocloc libigc2 libigdfcl2 libze-dev libc6 libstdc++6 libgcc-s1 zlib1g libzstd1"
_LOADER_PACKAGE = "level-zero=1.33.1"
_TIMEOUT = 600  # seconds for one command


def ocloc_command() -> list[str]:
    """Intel's offline compiler, run by sid's own dynamic linker. Append its arguments."""
    programs = sorted(_SID.glob("usr/bin/ocloc*"))
    if not programs:
        raise FileNotFoundError(f"{_SID} has no ocloc: run `python -m tools.toolchain`")
    libraries = _SID / "usr/lib/x86_64-linux-gnu"
    return [str(libraries / "ld-linux-x86-64.so.2"), "--library-path", str(libraries), str(programs[-1])]


def _run(*command: str | Path, cwd: Path | None = None) -> str:
    try:
        result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=_TIMEOUT)
    except FileNotFoundError:
        sys.exit(f"{command[0]} is missing: the tools are fetched with apt, dpkg and micromamba")
    except subprocess.TimeoutExpired:
        sys.exit(f"{command[0]} did not finish in {_TIMEOUT} s: check the network and try again")
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stderr or result.stdout}")
    return result.stdout


def _debian_mirror() -> str:
    mirrors = _run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
    if not mirrors:
        sys.exit("apt knows no Debian mirror: use a Debian machine and run `apt-get update` first")
    return mirrors[0]


def _fetch_sid(target: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "lists").mkdir()
        (scratch / "sid.list").write_text(f"deb {_debian_mirror()} sid main\n")
        # The machine's own lists and packages never learn of sid.
        apt = [
            "apt-get",
            f"-oDir::Etc::SourceList={scratch}/sid.list",
            "-oDir::Etc::SourceParts=/nonexistent",
            f"-oDir::State::Lists={scratch}/lists",
            "-oDir::State::status=/dev/null",
            f"-oDir::Cache={scratch}",
        ]
        _run(*apt, "update", "--error-on=any")
        _run(*apt, "download", *_SID_PACKAGES.split(), cwd=scratch)
        for package in scratch.glob("*.deb"):
            _run("dpkg", "-x", package, target)


def _fetch_loader(target: Path) -> None:
    _run("micromamba", "create", "--yes", "--prefix", target, "--channel", "conda-forge", _LOADER_PACKAGE)


def _ensure(target: Path, packages: str, fetch: Callable[[Path], None]) -> None:
    """The stamp is written last, so an interrupted fetch starts again."""
    stamp = target / "fetched"
    if stamp.exists() and stamp.read_text() == packages:
        return
    print(f"fetching {packages}", flush=True)
    shutil.rmtree(target, ignore_errors=True)
    fetch(target)
    stamp.write_text(packages)


def main() -> None:
    ROOT.mkdir(exist_ok=True)
    _ensure(_SID, _SID_PACKAGES, _fetch_sid)
    _ensure(_CONDA, _LOADER_PACKAGE, _fetch_loader)
    print(f"the tools are in {ROOT}")


if __name__ == "__main__":
    main()
