"""Upstream's two reported command lines start and answer, with small files in place of theirs."""

import re
import signal
import subprocess
import sys

import pytest

from strata.engine.profiles.ranking import Ranking
from strata.linux.machine import available_bytes
from tests.support import commands, narrow_model
from tests.support.launch_lines import ONE_A770, TWO_B70S
from tools.bench import standin

pytestmark = pytest.mark.long

needs_ram = pytest.mark.skipif(
    available_bytes() < 10 << 30, reason="the lines' contexts and headroom are planned in 10 GiB of RAM"
)


def files(folder, model, draft, experts):
    ranking = Ranking(48, experts, tuple(reversed(range(48 * experts))))
    (folder / "profile.bin").write_bytes(ranking.to_file())
    return {"model": model, "mtp": draft, "pack": folder / "pack", "profile": folder / "profile.bin"}


def not_needed(log):
    return set(re.findall(r"(\S+) is not needed: ", log))


@needs_ram
def test_the_line_that_serves_on_two_b70s_answers(tmp_path):
    written = narrow_model.write_with_draft(tmp_path)
    arguments = TWO_B70S.arguments(**files(tmp_path, written.model, written.directory, 4))
    with (
        commands.start(commands.STRATA, *arguments, "--port", 0, env=TWO_B70S.environment()) as server,
        server.client() as client,
    ):
        chat = {"messages": [{"role": "user", "content": "Hi"}], "extra_body": {"ignore_eos": True}}
        reply = client.chat.completions.create(model="m", max_tokens=4, temperature=0, **chat)
        assert reply.usage.completion_tokens == 4
        assert client.models.list().data[0].meta["n_ctx"] == 524_288
        assert server.stop(signal.SIGTERM) == 0
        log = server.output
    assert re.findall(r"memory plan for layers (\d+) to (\d+)", log) == [("0", "25"), ("26", "47")]
    unneeded = {"--pack", "STRATA_STAGE_TRIM", "STRATA_VERIFY_NO_HOST", "STRATA_VERIFY_DEVICE_PLAN"}
    assert not_needed(log) == unneeded


@needs_ram
@pytest.mark.parametrize(
    "device", [[], pytest.param(["--device", "sim:a770"], marks=pytest.mark.verify)], ids=["auto", "sim:a770"]
)
@pytest.mark.timeout(900)
def test_the_line_that_runs_once_on_an_a770_prints_its_ids(tmp_path, device):
    written = narrow_model.write_with_draft(tmp_path)
    (prompt := tmp_path / "prompt").write_text("5 6 7 8 5 6")
    arguments = ONE_A770.arguments(**files(tmp_path, written.model, written.directory, 4), prompt=prompt)
    result = commands.run(commands.STRATA, *arguments, *device, env=ONE_A770.environment())
    assert result.returncode == 0, result.stderr
    output = [*map(int, re.match(r"output  : (.*)\n", result.stdout)[1].split())]
    plain = commands.run(commands.STRATA, *arguments, *device, "--spec", 0, "--max-new", 16)
    assert (len(output), output[:16]) == (256, [*map(int, plain.stdout.splitlines()[0].split()[2:])])
    assert "decode  : 255 tokens in" in result.stdout
    unneeded = {"--pack", "STRATA_VERIFY_STEPPED", "UR_L0_ENABLE_RELAXED_ALLOCATION_LIMITS"}
    assert not_needed(result.stderr) == unneeded


@needs_ram
@pytest.mark.parametrize("ram_mib", [32_000, 14_000], ids=["ample", "the conversation cache must yield"])
def test_the_line_for_two_b70s_keeps_every_expert_on_the_cards(tmp_path, ram_mib):
    model, draft = tmp_path / "model.gguf", tmp_path / "draft.gguf"
    standin.write(model, mix="iq3_s", hollow=True)
    subprocess.run([sys.executable, "-m", "tools.bench.standin_draft", model, draft, "--hollow"], check=True)
    arguments = TWO_B70S.arguments(**files(tmp_path, model, draft, 512))
    machine = ["--device", "sim:b70,sim:b70", "--ram-mib", ram_mib]
    result = commands.run(commands.STRATA, *arguments, *machine, "--plan", env=TWO_B70S.environment())
    assert result.returncode == 0, result.stderr
    print(result.stdout)
    assert re.findall(r"([\d,]+) of \1 experts\n", result.stdout) == [f"{26 * 512:,}", f"{23 * 512:,}"]
    assert result.stdout.count("32,768 of 524,288 tokens, int8") == 2
    assert result.stdout.count("prompt chunks of 4,096 tokens") == 2
