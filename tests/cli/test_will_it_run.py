"""`--plan` from the hub's headers, for machines that are only named, and its verdict."""

import re

import pytest

from strata import Engine
from strata.cli.main import main, serve_main
from strata.cli.plan import workload_of
from strata.weights.gguf_files.model_file import open_model
from tests.docs.manual import PAGES
from tests.support import commands, published_hub
from tests.support.checkpoints import write_checkpoint
from tools import estimate_arc

SPEEDS = r"It would write ([\d,.]+) to ([\d,.]+) tokens .* read prompts at ([\d,]+) to ([\d,]+)"


@pytest.fixture(scope="module")
def repositories(tmp_path_factory):
    return published_hub.write(tmp_path_factory.mktemp("published"))


@pytest.fixture
def plan(hub, repositories, call):
    hub.repositories |= repositories

    def plan(*arguments):
        status, out, err = call(serve_main, "--plan", *arguments)
        assert status == 0, err
        return out

    return plan


def speeds(text, pattern=SPEEDS):
    return [float(figure.replace(",", "")) for figure in re.search(pattern, text).groups()]


def on_disk(out):
    return int(re.search(r"on disk only +([\d,]+)", out)[1].replace(",", ""))


@pytest.mark.long
def test_flash_next_is_planned_from_headers(plan, hub, tmp_path, caplog):
    out = plan("flash-next:IQ3_S", "--card", "B580", "--ram", "32GB")
    assert 11e6 < hub.sent < 50e6
    assert {name.rpartition("/")[2][:4] for name in hub.downloads} == {"Qwen", "mtp-", "mmpr"}
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    assert "will be left out" not in caplog.text and "repeated text alone" not in caplog.text
    assert out.startswith("memory plan for Arc B580\n")
    assert "(an estimate, not a measurement)" in out and "The limit is the disk" in out


@pytest.mark.verify
def test_the_advised_ram_is_enough(plan):
    out = plan("flash-next:IQ3_S", "--card", "b580", "--ram", 32)
    more = int(re.search(r"(\d+) GB more RAM for Strata keeps every expert off the disk", out)[1])
    enough = plan("flash-next:IQ3_S", "--card", "b580", "--ram", 32 + more)
    assert (
        on_disk(out)
        > on_disk(enough)
        == 0
        < on_disk(plan("flash-next:IQ3_S", "--card", "b580", "--ram", 26 + more))
    )
    assert "The limit is the link" in enough
    assert speeds(enough)[0] > speeds(out)[0]


@pytest.mark.long
def test_the_range_holds_the_kernel_by_kernel_estimate(plan):
    out = plan("flash-next:IQ3_S", "--card", "b70,b70", "--ram", 64, "--max-context", 8192, "--no-mtp")
    assert on_disk(out) == 0 and "layers 0 to " in out
    finer = "\n".join(estimate_arc.report(estimate_arc.parse(["iq3_s", "--cards", "2"])))
    slow, fast, slow_prompt, fast_prompt = speeds(out)
    assert all(slow < each < fast for each in speeds(finer, r"Decode: (\d+) to (\d+)"))
    assert all(slow_prompt < each < fast_prompt for each in speeds(finer, r"tokens: ([\d,]+) to ([\d,]+)"))


@pytest.mark.verify
@pytest.mark.parametrize(
    "row",
    re.findall(r"(?m)^\| (\w+), \d+ GB \| (\d+) GB \| (\w+), .*?\| (.*?) \| (.*?) \|$", PAGES["README.md"]),
    ids=str,
)
def test_the_readme_s_table_is_what_the_command_says(plan, row, caplog):
    card, ram, size, written, limit = row
    out = plan("flash-next", "--card", card, "--ram", ram)
    assert f"using flash-next:{size}," in caplog.text
    assert f"It would write {written} tokens" in out and f"The limit is {limit.lower()}" in out


async def test_a_checkpoint_is_planned_as_its_conversion_would_be(hub, tmp_path):
    write_checkpoint(tmp_path / "source", "granitemoe")
    hub.add_folder("owner/tiny", tmp_path / "source")
    options = {"device": "cpu", "ram_mib": 1000}
    hollow = await Engine.plan("hf:owner/tiny", **options)
    assert not (tmp_path / "hf/hub").exists()
    assert not list((tmp_path / "cache").rglob("*.gguf"))
    async with Engine.open("hf:owner/tiny", **options) as engine:
        assert engine.info.memory == hollow


def test_a_mirror_that_ignores_ranges_and_a_page_in_place_of_a_model(hub, tiny_gguf, call, refused):
    hub.ranges, hub.repositories["o/m"] = (
        False,
        {"m-Q4_K_M.gguf": tiny_gguf.read_bytes(), "m-Q8_0.gguf": b"<html>"},
    )
    assert re.search(r"file +m-Q4_K_M.gguf, not downloaded", call(main, "show", "hf.co/o/m")[1])
    assert "is a web page" in refused(serve_main, "hf:o/m:Q8_0", "--plan", status=1)


def test_a_server_warns_of_experts_on_disk(tiny_gguf):
    with commands.start(
        commands.STRATA_SERVE, tiny_gguf, "--device=cpu", "--expert-cache=4", "--port=0"
    ) as server:
        server.wait_for("warning: some experts are read from disk. It would write .* raise --expert-cache")


def test_a_cap_above_the_free_ram_is_not_taken_for_a_machine(tiny_gguf, call, caplog):
    status, out, _ = call(serve_main, tiny_gguf, "--plan", "--device", "cpu", "--ram-mib", 4_000_000)
    assert status == 0 and "The limit is the speed of the RAM and the CPU." in out
    assert re.search("RAM cap of 4,000,000 MiB is above .* give --card and --ram", caplog.text)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--card b580", "describes a PC for --plan"),
        ("--plan --ram 64", "name its --card"),
        ("--plan --card rtx4090", "expected cpu, or some of b580"),
        ("--plan --card b70 --device cpu", "either --card or --device"),
        ("--plan --card cpu --link 5", "has no link"),
        ("--plan --card b70 --ram 64000", "from 0.5 to 4096"),
    ],
)
def test_a_machine_that_makes_no_sense_is_refused(refused, flags, words):
    assert words in refused(serve_main, "model.gguf", *flags.split())


def test_a_token_s_work_is_that_of_the_model_s_card(repositories):
    """Qwen gives 6 billion active weights, with the output matrix of 0.6."""
    first = next(file for name, file in next(iter(repositories.values())).items() if "IQ3_S-00001" in name)
    work = workload_of(open_model(first.path))
    assert (work.layers, work.chosen_share) == (48, 10 / 512)
    assert 5e9 < work.multiply_adds < 6.5e9
