"""The draft layer's reduced vocabulary follows the language of the texts."""

import random

import numpy as np
import pytest

from strata.engine.scheduling.draft_vocabulary import DraftVocabulary, token_groups
from strata.engine.scheduling.prompt import Tokens
from strata.engine.scheduling.scheduler import Scheduler
from tests.engine.scheduling.model_device import Bench, ready, request

SIZE, COMMON, TOKENS = 16_384, 20_000, 60_000
# After the common tokens, four languages are mingled. Control tokens come last.
LANGUAGES = ["ist", "это", "これ", "这是"]
PIECES = [b"the"] * COMMON + [LANGUAGES[at % 4].encode() for at in range(COMMON, TOKENS - 10)] + [b""] * 10
GROUPS = token_groups(PIECES)


def text(language, seed=0):
    own = range(COMMON + language, TOKENS - 10, 4)
    return Tokens([*random.Random(seed).choices(own, k=700), *range(300), TOKENS - 3])


@pytest.mark.parametrize("language", range(4))
def test_it_takes_a_languages_unseen_tokens_and_then_rests(language):
    vocabulary = DraftVocabulary(GROUPS, SIZE)
    ids = np.frombuffer(vocabulary.follow([text(language)]), "<u4")
    assert len(set(ids)) == len(ids) == SIZE
    later = text(language, seed=1)
    assert np.isin(later.between(0, len(later)), ids).mean() > 0.99
    assert vocabulary.follow([later]) == b"" != vocabulary.follow([text((language + 1) % 4)])


def test_fresh_workers_are_told_again():
    vocabulary = DraftVocabulary(GROUPS, SIZE)
    bench = Bench(prefill=1000, pages=40, spec=4, has_draft_layer=True, runs_ahead=True)
    bench.scheduler = Scheduler(ready(1000, 40), 4, bench.scheduler._drafts, vocabulary=vocabulary)
    talker = bench.submit(request(text(1).between(0, 1000), 20))
    for _ in range(5):
        bench.step()
    bench.fault()
    bench.drain()
    bench.check(talker)
    assert sum(bool(window.vocabulary) for window in bench.planned) == 2
