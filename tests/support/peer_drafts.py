"""Records what llama.cpp drafts for the tiny models of `draft_files`.

    python -m tests.support.peer_drafts [NAME ...]

It needs LLAMA_CPP_BIN, LLAMA_CPP_SOURCE and g++. Prompts are random, and are redrawn where a choice is
so close that rounding could decide it: among the logits, the experts or the indexer's blocks.
"""

import argparse
import contextlib
import json
import random
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tests.support import draft_files
from tests.support.real_models import llama_cpp_bin, llama_cpp_source
from tools.references.reference_models import END_OF_TEXT

PROMPT, STEPS, CHAIN, TOP = 101, 6, 3, 5

_PROGRAM = Path(__file__).parent.parent / "verify/peer_drafts.cpp"
# Between the last taken and the first left, in deviations of the scores.
_GAPS = {"logits": 0.04, "router": 0.002, "indexer": 0.002}
_ATTEMPTS = 5000


def build(folder):
    program, libraries = folder / "peer_drafts", llama_cpp_bin()
    includes = [f"-I{llama_cpp_source() / name}" for name in ("common", "include", "ggml/include", "vendor")]
    linking = [
        f"-L{libraries}",
        f"-Wl,-rpath,{libraries}",
        "-lllama-common",
        "-lllama",
        "-lggml",
        "-lggml-base",
    ]
    subprocess.run(
        ["g++", "-std=c++17", _PROGRAM, *includes, "-o", program, *linking], check=True, timeout=600
    )
    return program


@contextlib.contextmanager
def peer(program, files):
    """Yields a function from a prompt to the program's lines, each as a kind, a position and numbers."""
    command, pipe = [program, *filter(None, (files.model, files.draft))], subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True) as child,
    ):

        def run(prompt):
            print(STEPS, CHAIN, *prompt, file=child.stdin, flush=True)
            lines = []
            for kind, *numbers in map(str.split, child.stdout):
                if kind == "end":
                    return lines
                if kind.removeprefix("draft-") not in (*_GAPS, "chain"):  # an abort prints its stack here
                    break
                lines.append((kind, int(numbers[0]), np.array(numbers[1:], np.float64)))
            log.seek(0)
            raise RuntimeError(f"llama.cpp failed on {files.model}:\n{log.read()[-2000:]}")

        try:
            yield run
        finally:
            child.kill()


def answer(prompt, lines):
    """In the form of `draft_files.recorded`."""
    greedy, steps, chain, whole = [], [], [], []
    for kind, position, values in lines:
        if kind == "logits" and position >= len(prompt) - 1:
            greedy.append(int(values.argmax()))
        elif kind == "draft-logits":
            logprobs = values - np.logaddexp.reduce(values)
            top = [[int(token), round(float(logprobs[token]), 4)] for token in np.argsort(-values)[:TOP]]
            chain.append({"id": top[0][0], "logprob": top[0][1], "top": top})
            whole.append(logprobs.round(4).tolist())
        elif kind == "chain":
            assert [draft["id"] for draft in chain] == values.tolist() and len(chain) == CHAIN
            steps.append({"known": position + 1, "chain": chain})
            chain = []
    return {"prompt": prompt, "greedy": greedy, "steps": steps, "first_logprobs": whole[:CHAIN]}


def narrow_positions(config, lines):
    taken = {"logits": 1, "router": config.get("num_experts_per_tok")}
    taken["indexer"] = config.get("indexer_budget", 0) // config.get("indexer_compress_ratio", 1)
    for name, position, values in lines:
        kind = name.removeprefix("draft-")
        if kind == "chain" or (name == "logits" and position < PROMPT - 1):
            continue
        scores, count = np.sort(values[np.isfinite(values)])[::-1], taken[kind]
        if len(scores) > count and scores[count - 1] - scores[count] <= _GAPS[kind] * scores.std():
            yield position


def _clear_answer(run, config):
    chance = random.Random(PROMPT)
    prompt = chance.choices(range(END_OF_TEXT), k=PROMPT)
    for _ in range(_ATTEMPTS):
        lines = run(prompt)
        found, first = answer(prompt, lines), min(narrow_positions(config, lines), default=None)
        drafted = [draft["id"] for step in found["steps"] for draft in step["chain"]]
        # One token repeated shows little.
        if first is None and all(len(set(ids)) > len(ids) // 2 for ids in (found["greedy"], drafted)):
            return found
        late = first is None or first >= PROMPT - 1
        prompt[chance.randrange(PROMPT - 3, PROMPT) if late else first] = chance.randrange(END_OF_TEXT)
    raise SystemExit("no prompt has clear drafts; change the recipe")


def main():
    parser = argparse.ArgumentParser(description="Record llama.cpp's drafts for the tiny references.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {' '.join(draft_files.RECORDED)}")
    names = parser.parse_args().names or list(draft_files.RECORDED)
    if unknown := [name for name in names if name not in draft_files.RECORDED]:
        parser.error(f"there is no recipe {unknown[0]}")
    with tempfile.TemporaryDirectory() as folder:
        program = build(Path(folder))
        for name in names:
            with peer(program, draft_files.write_for_peer(Path(folder, name), name)) as run:
                found = _clear_answer(run, draft_files.RECORDED[name])
            text = re.sub('(?={"known"|"first_)', "\n", json.dumps(found, separators=(",", ":")))
            draft_files.answers_path(name).write_text(text + "\n")
            print(f"recorded {name}", flush=True)


if __name__ == "__main__":
    main()
