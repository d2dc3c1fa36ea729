import math
import re
import statistics
import subprocess
from itertools import product
from pydoc_data.topics import topics

import pytest

import strata
from tests.support.answers import prompt_logprobs

pytestmark = [pytest.mark.verify, pytest.mark.timeout(1800)]

CONTEXT, CHUNKS = 512, 8
# Prose with some code, which every Python installation has.
TEXT = "\n".join(topics[name] for name in ("objects", "execmodel", "types", "compound"))[:40_000].strip()


@pytest.mark.parametrize(
    ("name", "quant"),
    [
        *product(["granite", "smollm2"], ["F16", "Q8_0", "Q4_K_M"]),
        ("granite", "IQ4_XS"),
        ("granite", "IQ3_S"),
    ],
)
async def test_perplexity_is_within_one_percent_of_llama_cpp(tmp_path, llama_cpp, real_model, name, quant):
    model = real_model(name, quant)
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    theirs = peer_perplexity(llama_cpp, model, tmp_path / "text")

    logprobs = []
    async with strata.Engine.open(model, max_context=2 * CONTEXT) as engine:
        ids = await engine.tokenize(TEXT)
        for start in range(0, CHUNKS * CONTEXT, CONTEXT):
            # llama-perplexity scores the second half of each chunk.
            logprobs += (await prompt_logprobs(engine, ids[start : start + CONTEXT]))[CONTEXT // 2 :]
    ours = math.exp(-statistics.mean(logprobs))
    print(f"\n{name} {quant}: perplexity {ours:.4f}, llama.cpp {theirs:.4f}")
    assert ours == pytest.approx(theirs, rel=0.01)


def peer_perplexity(folder, model, text):
    command = [folder / "llama-perplexity", "-m", model, "-f", text, "--no-escape"]
    command += ["-c", str(CONTEXT), "--chunks", str(CHUNKS)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True, timeout=1500)
    return float(re.search(r"PPL = ([\d.]+)", done.stdout + done.stderr)[1])
