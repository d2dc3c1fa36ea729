"""Measures what a long conversation costs, through HTTP.

    python -m tools.bench.depth link|restart MODEL [--tokens N...] [flags of strata-serve]

link     the time of cold prompts, and the bytes that they send over the link
restart  the next turn of a conversation after the server has been stopped and started. Files are
         written past the page cache, so it comes from the drive
"""

import argparse
import random
import tempfile
from pathlib import Path

from tools.bench.served import serving

_TURN_TOKENS, _STEPS = 100, 16
_SAMPLING = {"temperature": 1, "seed": 0}


def _link(model: Path, lengths: list[int], flags: list[str]) -> None:
    with serving(model, *flags) as server:
        plan = server.monitor()["memory"]
        print("{expert_slots:,} of {experts:,} experts on the card; chunks of {prefill:,}".format(**plan))
        for length in lengths:
            before = server.traffic
            seconds = server.time(random.choices(range(server.vocabulary), k=length), 0).first_token
            sent = (server.traffic - before)["link_bytes"] / 1e9
            print(f"{length:,} tokens: {seconds:.1f} s, and {sent:.1f} GB over the link", flush=True)


def _restart(model: Path, lengths: list[int], flags: list[str]) -> None:
    for length in lengths:
        # Beside the model, since the temporary folder may lie in RAM.
        with tempfile.TemporaryDirectory(dir=model.parent) as folder:
            with serving(model, *flags, STRATA_CONVERSATIONS=folder) as server:
                text = random.choices(range(server.vocabulary), k=length)
                cold = server.time(text, _STEPS, **_SAMPLING)
                longer = [*text, *cold.output, *random.choices(range(server.vocabulary), k=_TURN_TOKENS)]
                # Under another salt, the same two turns show what would have come without a restart.
                server.time(text, _STEPS, **_SAMPLING, cache_salt="unbroken")
                unbroken = server.time(longer, _STEPS, **_SAMPLING, cache_salt="unbroken")
            size = min(path.stat().st_size for path in Path(folder).iterdir())
            with serving(model, *flags, STRATA_CONVERSATIONS=folder) as server:
                again = server.time(longer, _STEPS, **_SAMPLING)
        share, is_same = again.first_token / cold.first_token, again.output == unbroken.output
        print(
            f"{length:,} tokens: {cold.first_token:.2f} s cold, {unbroken.first_token:.2f} s from RAM, and "
            f"{again.first_token:.2f} s after a restart, or {share:.1%}, from a file of {size / 1e9:.2f} GB. "
            f"The tokens are {'the same' if is_same else 'DIFFERENT'}"
        )


_TESTS = {"link": _link, "restart": _restart}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("test", choices=_TESTS)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", type=int, nargs="+", default=[100_000])
    options, flags = parser.parse_known_args()
    random.seed(0)
    _TESTS[options.test](options.model, options.tokens, flags)


if __name__ == "__main__":
    main()
