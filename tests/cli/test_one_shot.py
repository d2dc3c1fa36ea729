import json
import signal
import subprocess
from pathlib import Path

import pytest

from strata.cli.main import main, serve_main
from strata.worker.messages import Sampler
from tests.support import commands, tiny_model
from tests.support.launches import launch_of
from tests.support.scripted_worker import Script


def test_it_prints_sixteen_greedy_ids(call, workers, tiny_gguf, tokens):
    workers.rewrite(Script(tokens=[8, 9]))
    status, out, err = call(serve_main, "--native", tiny_gguf, "--tokens-file", tokens, "--greedy")
    assert (status, out) == (0, "output  :" + " 8 9" * 8 + "\n")
    assert "loading weights" in err
    assert workers.windows()[0].segments[0].tokens == [1, 2, 3]
    assert {pick.sampler.temperature for window in workers.windows() for pick in window.samples} == {0}


def test_it_goes_on_past_end_of_turn(call, workers, tiny_gguf, tokens):
    end = tiny_model.VOCABULARY - 1
    workers.rewrite(Script(tokens=[end, 5]))
    _, out, _ = call(serve_main, tiny_gguf, "--tokens-file", tokens, "--max-new", 3)
    assert out == f"output  : {end} 5 {end}\n"


def test_it_needs_no_tokenizer(call, workers, tmp_path, tokens):
    tiny_model.write(tmp_path / "bare.gguf", tokenizer=False)
    _, out, _ = call(serve_main, tmp_path / "bare.gguf", "--tokens-file", tokens, "--max-new", 2)
    assert out == "output  : 7 7\n"


def test_engine_flags_reach_the_worker(call, workers, tiny_gguf, tokens):
    flags = "--device cpu --threads 3 --max-context 19 --prefill 8 --expert-cache 5 --window-timeout 77.5"
    flags += " --kv q4 --kv-resident 300 --rope-scaling yarn --rope-scale 2.5"
    flags += " --vram-mib 900 --ram-mib 800 --vram-reserve-mib 0 --adapt-every 0"
    flags += " --stream-experts --no-stream-experts --no-prefill-borrow --prefill-borrow"
    flags += " --spec 4 --spec-min-p 0.5 --parallel 2 --conversation-cache-mib 3"
    assert call(serve_main, tiny_gguf, "--tokens-file", tokens, *flags.split())[0] == 0
    long_context = {"kv": "q4_0", "kv_resident": 300, "rope_scaling": "yarn", "rope_scale": 2.5}
    memory = {"vram_mib": 900, "ram_mib": 800, "vram_reserve_mib": 0, "adapt_every": 0}
    memory |= {"stream_experts": False, "prefill_borrow": True}
    (launch,) = workers.loads()
    memory |= {"parking": launch.parking, "parking_bytes": 3 << 20}
    memory |= {"spec": 4, "spec_min_p": 0.5, "parallel": 2, "stamps": launch.files.stamps}
    engine = {"threads": 3, "prefill": 8, "expert_cache": 5, "window_timeout": 77.5}
    assert launch == launch_of(tiny_gguf, "cpu", 19, trace=launch.trace, **engine, **long_context, **memory)


@pytest.mark.parametrize(("chosen", "context"), [(4096, 5000), (8192, 8192)])
def test_a_long_prompt_gets_the_context_that_it_needs(call, workers, tiny_gguf, tokens, chosen, context):
    workers.rewrite(Script(context=chosen, prefill=4096))
    tokens.write_text("1 " * 4999)
    flags = ["--rope-scaling", "yarn", "--rope-scale", 64, "--max-new", 1]
    assert call(serve_main, tiny_gguf, "--tokens-file", tokens, *flags)[:2] == (0, "output  : 7\n")
    assert (workers.loads()[-1].choices.max_context, workers.loads()[-1].choices.auto_context) == (
        context,
        False,
    )


def test_stats_are_printed_and_written_as_json(call, workers, tiny_gguf, tokens, tmp_path):
    workers.rewrite(Script(tokens=[4, 5, 6, 7, 8]))
    path = tmp_path / "stats.json"
    path.write_text("an earlier run's, and longer" * 100)
    _, out, _ = call(
        serve_main, tiny_gguf, "--tokens-file", tokens, "--max-new", 5, "--stats", "--stats-json", path
    )
    stats = json.loads(path.read_text())
    assert (stats["prompt_tokens"], stats["output_tokens"], stats["decode_tokens"]) == (3, 5, 4)
    assert (stats["device"], stats["expert_loads"], stats["restarts"]) == ("scripted", 2, 0)
    assert stats["prompt_tokens_per_second"] == 3 / stats["prompt_seconds"]
    assert stats["decode_tokens_per_second"] == 4 / stats["decode_seconds"]
    assert stats["expert_reads"] == {"vram": 14, "ram": 8, "disk": 2}
    assert (stats["link_bytes"], stats["disk_bytes"], stats["stalled_seconds"]) == (10_000_000, 2_000_000, 1)
    assert out.endswith(
        "hits    : 14 on the device (58.3%), 8 in the mirror (33.3%), 2 on disk (8.3%)\n"
        "moved   : 10.0 MB over the link, 2.0 MB from disk\n"
        "stalled : 1.000 s waiting for experts\n"
    )
    assert out.startswith("output  : 4 5 6 7 8\n")
    assert (
        f"4 tokens in {stats['decode_seconds']:.3f} s, {stats['decode_tokens_per_second']:.1f} tokens/s"
        in out
    )


@pytest.mark.parametrize(("spec", "proposed", "accepted"), [(0, 0, 0), (4, 6, 4)])
def test_drafts_show_in_the_stats(call, workers, tiny_gguf, tokens, tmp_path, spec, proposed, accepted):
    passage, path = list(range(20, 60)), tmp_path / "stats.json"
    tokens.write_text(" ".join(map(str, passage * 2)))
    workers.rewrite(Script(tokens=(output := [*passage[:6], 1, 2, 3, 4])))
    flags = ["--max-new", 10, "--spec", spec, "--stats", "--stats-json", path]
    _, out, _ = call(serve_main, tiny_gguf, "--tokens-file", tokens, *flags)
    stats = json.loads(path.read_text())
    assert (stats["drafts_proposed"], stats["drafts_accepted"]) == (proposed, accepted)
    assert out.splitlines()[0].split()[2:] == list(map(str, output))
    assert (f"\ndrafts  : {accepted} of {proposed} accepted\n" in out) == bool(spec)


def test_a_fault_shows_in_the_stats_and_not_in_the_output(call, workers, tiny_gguf, tokens, tmp_path):
    workers.rewrite(Script(tokens=[4, 5, 6], fault="DeviceLostError", at=2), Script(tokens=[4, 5, 6]))
    path = tmp_path / "stats.json"
    status, out, _ = call(
        serve_main, tiny_gguf, "--tokens-file", tokens, "--max-new", 5, "--stats", "--stats-json", path
    )
    stats = json.loads(path.read_text())
    assert (status, stats["restarts"], stats["prompt_tokens"], stats["output_tokens"]) == (0, 1, 3, 5)
    assert out.startswith("output  : 4 5 6 4 5\n")
    assert "\nrestarts: 1\n" in out


def test_a_run_that_always_meets_a_fault_ends_with_its_cause(call, workers, tiny_gguf, tokens):
    workers.rewrite(Script(fault="DeviceLostError", at=1))
    status, out, err = call(serve_main, tiny_gguf, "--tokens-file", tokens)
    assert (status, out) == (1, "")
    assert err.splitlines()[-1] == (
        "strata-serve: error: the request failed 3 times, so it is given up: "
        "window 2, decode at position 3: scripted failure"
    )


@pytest.mark.parametrize("seed", [0, 2**64 - 1])
def test_a_seed_samples(call, workers, tiny_gguf, tokens, seed):
    assert call(serve_main, tiny_gguf, "--tokens-file", tokens, "--max-new", 2, "--seed", seed)[0] == 0
    samplers = [pick.sampler for window in workers.windows() for pick in window.samples]
    assert samplers == [Sampler(temperature=1, top_k=20, top_p=0.95, seed=seed, prompt_length=3)] * 2


def test_strata_itself_takes_the_flags_and_needs_no_pack(call, workers, tiny_gguf, tokens):
    flags = ["--pack", "absent", "--native", tiny_gguf, "--tokens-file", tokens, "--max-new", 1]
    status, out, err = call(main, *flags)
    assert (status, out) == (0, "output  : 7\n")
    assert err.count("--pack is not needed") == 1


def test_a_layer_split_gives_each_device_its_layers(call, workers, tiny_gguf, tokens):
    flags = ["--max-new", 2, "--layer-split", 1, "--device", "gpu:1,gpu:0"]
    assert call(serve_main, tiny_gguf, "--tokens-file", tokens, *flags)[:2] == (0, "output  : 7 7\n")
    stages = {
        launch.device: (launch.stage.first, launch.stage.end) for launch in workers.loads() if launch.stage
    }
    assert stages == {"gpu:1": (0, 1), "gpu:0": (1, 2)}


def test_one_token_has_no_decode_rate(call, workers, tiny_gguf, tokens, tmp_path):
    path = tmp_path / "stats.json"
    _, out, _ = call(
        serve_main, tiny_gguf, "--tokens-file", tokens, "--max-new", 1, "--stats", "--stats-json", path
    )
    assert json.loads(path.read_text())["decode_tokens_per_second"] is None
    assert "decode" not in out


def test_mistakes_are_caught_before_a_worker_starts(refused, workers, tiny_gguf, tokens, tmp_path):
    def complaint(*flags):
        return refused(serve_main, tiny_gguf, "--tokens-file", tokens, *flags)

    assert "give --max-context 19" in complaint("--max-context", 18)
    assert "give --max-context 40003" in complaint("--max-new", 40_000)
    assert "No such file" in complaint("--stats-json", tmp_path / "gone" / "stats.json")
    assert "Is a directory" in complaint("--stats-json", tmp_path)
    assert "would overwrite" in complaint("--stats-json", tiny_gguf)
    assert "would overwrite" in complaint("--stats-json", tokens)
    assert "tpu" in complaint("--device", "tpu")
    assert "not a count for each card: 24 puts layers 0 to 23" in complaint("--layer-split", "24,12")
    tokens.write_text(f"1\n2 {tiny_model.VOCABULARY}")
    assert f"{tokens}, line 2, column 3: token id {tiny_model.VOCABULARY} is out of range" in complaint()
    assert workers.pids() == []


def test_the_ids_for_a_downloaded_model_are_checked_before_it_loads(
    refused, workers, tiny_gguf, tokens, monkeypatch
):
    monkeypatch.setattr("strata.weights.hub.resolve.resolve", lambda model, **_: tiny_gguf)
    tokens.write_text(str(tiny_model.VOCABULARY))
    assert "out of range" in refused(serve_main, "hf:some/model", "--tokens-file", tokens)
    assert workers.pids() == []


def test_a_failed_run_leaves_stats_files_as_they_were(call, workers, tiny_gguf, tokens, tmp_path):
    workers.rewrite(Script(fault="ModelError"))
    (tmp_path / "old.json").write_text("{}")
    for name in "old.json", "new.json":
        status, out, err = call(
            serve_main, tiny_gguf, "--tokens-file", tokens, "--stats-json", tmp_path / name
        )
        assert (status, out) == (1, "")
        assert err.endswith("strata-serve: error: scripted failure\n")
    assert (tmp_path / "old.json").read_text() == "{}"
    assert not (tmp_path / "new.json").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_stalled_run(workers, tiny_gguf, tokens, number):
    workers.rewrite(Script(fault="stall"))
    with commands.start(commands.scripted(workers), tiny_gguf, "--tokens-file", tokens) as running:
        commands.wait_until(workers.windows)
        assert running.stop(number) == 128 + number
        assert "Traceback" not in running.output
    assert not Path(f"/proc/{workers.pids()[0]}").exists()


def test_a_closed_stdout_is_no_error_worth_printing(workers, tiny_gguf, tokens):
    line = [*commands.scripted(workers), tiny_gguf, "--tokens-file", tokens]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.close()
        assert "Error" not in process.stderr.read()
    assert process.returncode == 128 + signal.SIGPIPE
