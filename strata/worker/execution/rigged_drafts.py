"""Makes a stand-in accept its draft layer's guesses at a given rate, so that a benchmark can time drafts.

It forces tokens that the model did not choose, so it is refused for any model that can write text.
"""

import os
import random
import re

from msgspec.structs import replace

from strata._errors import OptionError
from strata.weights.gguf_files.model_file import ModelFile
from strata.worker.messages import Guesses, SampledToken, SampleRequest, Window

_VARIABLE = "STRATA_BENCH_ACCEPT"
_COINS = 1009


class DraftRig:
    """Forces the token at a position to be the one that was guessed for it, with one of these probabilities.

    A request's seed chooses among them, so that one load serves several.
    """

    def __init__(self, rates: list[float]) -> None:
        self._rates = rates
        # One for each position, from 0 to 1.
        self._coins = [each / _COINS for each in random.Random(0).sample(range(_COINS), _COINS)]
        self._guessed: dict[tuple[int, int], int] = {}  # by sequence and position

    def __str__(self) -> str:
        return f"its drafts rigged to be accepted at a rate of {' or '.join(map(str, self._rates))}"

    def samples(self, window: Window) -> list[SampleRequest]:
        """Returns the samples to run in place of the window's own."""
        if window.prompt:
            return window.samples
        places = []  # of the token after each row
        for segment in window.segments:
            places += [(segment.sequence, segment.start + 1 + at) for at in range(len(segment.tokens))]
            self._note(segment.sequence, segment.first_draft, segment.drafts)
        return [
            replace(sample, forced=self._guessed.get(place)) if self._accepts(place, sample) else sample
            for sample, place in ((sample, places[sample.row]) for sample in window.samples)
        ]

    def observe(self, window: Window, sampled: list[SampledToken], guesses: Guesses) -> None:
        """Notes the guesses that followed a window, since those that get no row are judged too."""
        self._guessed = {}
        for segment, own, chain in zip(window.segments, window.accepted(sampled), guesses, strict=False):
            self._note(segment.sequence, segment.first_draft + len(own), [token for token, _ in chain])

    def _note(self, sequence: int, start: int, tokens: list[int]) -> None:
        self._guessed |= {(sequence, position): token for position, token in enumerate(tokens, start)}

    def _accepts(self, place: tuple[int, int], sample: SampleRequest) -> bool:
        return self._coins[place[1] % _COINS] < self._rates[sample.sampler.seed % len(self._rates)]


def draft_rig(model: ModelFile) -> DraftRig | None:
    """Returns the rig that the environment asks for, if any. Raises OptionError."""
    if not (text := os.environ.get(_VARIABLE, "").strip()):
        return None
    if model.text("tokenizer.ggml.model", "none") != "none":
        raise OptionError(f"{_VARIABLE} gives wrong answers, and is for stand-ins alone; unset it")
    if not all(re.fullmatch(r"1(\.0*)?|0?\.[0-9]+|0", rate) for rate in text.split(",")):
        raise OptionError(f"{_VARIABLE} must be rates from 0 to 1, with commas, not {text[:40]!r}")
    return DraftRig([float(rate) for rate in text.split(",")])
