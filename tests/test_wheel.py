import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support import commands

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[1]
ORIGINS = ("git", "sdist")


def succeed(*arguments, **options):
    result = commands.run([sys.executable], *arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """One that pip builds from a git URL, and one from the sdist, both of a copy of the checkout."""
    folder = tmp_path_factory.mktemp("wheels")
    source = folder / "source"
    for name in "strata", "spirv":
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("*.pyc"))
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, source)
    (source / "spirv" / "built" / "left-by-a-developer.ptx").touch()
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for step in ["init"], ["add", "."], ["commit", "-m", "Copy"]:
        subprocess.run([*git, *step], cwd=source, check=True, capture_output=True)
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    succeed("-m", "pip", "wheel", *offline, "--wheel-dir", folder / "git", f"git+{source.as_uri()}")
    succeed("-m", "build", "--no-isolation", "--outdir", folder / "sdist", source)
    return {origin: next((folder / origin).glob("*.whl")) for origin in ORIGINS}


@pytest.mark.parametrize("origin", ORIGINS)
def test_the_wheel_is_pure_python_with_the_spirv_and_no_ptx(wheels, origin):
    assert wheels[origin].name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheels[origin]) as wheel:
        packed = {name: wheel.read(name) for name in wheel.namelist() if ".dist-info/" not in name}
    built = [path for path in (ROOT / "spirv" / "built").iterdir() if path.suffix in (".spv", ".bc", ".json")]
    assert any(path.suffix == ".spv" for path in built)
    data = {f"strata/_spirv/{path.name}": path.read_bytes() for path in built} | {"strata/py.typed": b""}
    data |= {
        str(path.relative_to(ROOT)): path.read_bytes() for path in ROOT.glob("strata/server/page/files/*")
    }
    assert {name: content for name, content in packed.items() if not name.endswith(".py")} == data


def test_it_serves_from_outside_the_checkout(wheels, tiny_gguf, tmp_path):
    site = tmp_path / "site"
    succeed("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheels["git"])
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    found = succeed("-c", "import strata._paths as paths; print(paths.SPIRV_DIR.resolve())", **outside)
    assert Path(found.strip()) == site / "strata" / "_spirv"

    command = [str(site / "bin" / "strata-serve")]
    with (
        commands.start(command, tiny_gguf, "--device", "cpu", "--port", 0, **outside) as server,
        server.client() as client,
    ):
        reply = client.chat.completions.create(
            model="m", messages=[{"role": "user", "content": "Hi"}], max_tokens=3, logit_bias={ord("A"): 100}
        )
    assert reply.choices[0].message.content == "AAA"
