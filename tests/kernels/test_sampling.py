"""The filters and penalties follow transformers' logits processors and OpenAI's published formula."""

import numpy as np
import pytest

from strata.ops.attention import Places
from strata.ops.records import CHOICE, JOB_ROWS, NO_TOKEN, PAGE, PICK, ROW
from strata.ops.sampling import Picks, Sampling
from tests.support.rig import given, given_rows

DEFAULTS = {"forced": NO_TOKEN, "top_p": 1, "repetition": 1}
TABLE = [2, 0, 1]


async def choose(rig, logits, picks, *, gain=1.0, history=(0,), allowed=None):
    """Answers any number of picks on one row of logits, after the tokens of `history`."""
    sampling, vocabulary = Sampling(len(logits), len(TABLE)), len(logits)
    records = np.zeros(-(-len(picks) // JOB_ROWS) * JOB_ROWS, PICK)
    for record, pick in zip(records, picks, strict=False):
        for key, value in (DEFAULTS | {"position": len(history) - 1} | pick).items():
            if key == "biases":
                record["biases"][: len(value)], record["bias_count"] = value, len(value)
            else:
                record[key] = value
    mask = np.packbits(np.isin(np.arange(8 * sampling.mask_bytes), allowed or []), bitorder="little")
    padded = np.pad(logits, (0, -vocabulary % 16), constant_values=99)
    rows = given_rows(np.tile(padded, (JOB_ROWS, 1))).columns(0, vocabulary)
    tokens = [(token, at, 0, TABLE[at // PAGE] * PAGE + at % PAGE) for at, token in enumerate(history)]
    places = Places(given(np.array(tokens, ROW)), given(TABLE, np.uint32))

    earlier, step = rig.step(len(history)), rig.step(JOB_ROWS)
    sampling.remember(earlier, places)
    step.commands += earlier.commands
    asked, masks, choices = (
        given(records),
        given(np.tile(mask, JOB_ROWS)),
        given(np.zeros(len(records), CHOICE)),
    )
    for first in range(0, len(records), JOB_ROWS):
        window = Picks(asked.skip(first * PICK.itemsize), masks, choices.skip(first * CHOICE.itemsize))
        sampling.choose(step, rows, gain, window, places.pages)
    (answers,) = await rig.run(step, (choices, CHOICE))
    return answers[: len(picks)]


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def distribution(logits, temperature, top_k=0, top_p=1, min_p=0):
    p = np.exp(log_softmax(logits / temperature))
    order = np.argsort(-p)
    if top_k:
        p[order[top_k:]] = 0
    p[order[np.cumsum(p[order]) - p[order] >= top_p * p.sum()]] = 0
    p[p < min_p * p.max()] = 0
    return p / p.sum()


@pytest.mark.parametrize("vocabulary", [21, 257, 49_155])
async def test_greedy_forced_and_top_logprobs(rig, rng, vocabulary):
    logits = rng.normal(0, 9, vocabulary).astype(np.float32)
    logits[[vocabulary - 1, 7]] = logits.max() + 1  # a tie goes to the lowest id
    greedy, forced = await choose(rig, logits, [{"top_count": 20}, {"forced": 11}], gain=0.25)
    expected, order = log_softmax(logits / 4), np.argsort(-logits, kind="stable")[:20]
    assert (greedy["chosen"]["token"], forced["chosen"]["token"]) == (7, 11)
    assert greedy["top"]["token"].tolist() == order.tolist()
    assert np.allclose(greedy["top"]["value"], expected[order], rtol=0, atol=1e-5)
    assert np.allclose(
        [greedy["chosen"]["value"], forced["chosen"]["value"]], expected[[7, 11]], rtol=0, atol=1e-5
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.8},
        {"temperature": 3, "top_k": 5},
        {"temperature": 1, "top_p": 0.7},
        {"temperature": 1, "min_p": 0.2},
        {"temperature": 1.5, "top_k": 9, "top_p": 0.8, "min_p": 0.05},
    ],
    ids=lambda settings: "-".join(settings),
)
async def test_draws_follow_the_filtered_distribution(rig, rng, settings):
    logits, draws = rng.normal(-7, 1, 700).astype(np.float32), 1200
    logits[rng.choice(700, 12, replace=False)] = np.linspace(3, 0, 12)
    picks = [settings | {"seed": index // 40 << 31, "position": index % 40} for index in range(draws)]
    counts = np.bincount((await choose(rig, logits, picks))["chosen"]["token"], minlength=700)

    expected = draws * distribution(logits, **settings)
    assert not counts[expected == 0].any()
    common = expected >= 10
    assert counts[common].all()
    assert (np.abs(counts - expected)[common] < 4 * np.sqrt(expected[common])).all()
    assert abs(counts[~common].sum() - expected[~common].sum()) <= 4 * np.sqrt(expected[~common].sum())


def race(logits, seed, position, **settings):
    """The largest probability / exponential noise, where the noise is lowbias32 of the seed and token."""

    def scramble(x):
        x = x & 0xFFFFFFFF
        x = (x ^ x >> 16) * 0x7FEB352D & 0xFFFFFFFF
        x = (x ^ x >> 15) * 0x846CA68B & 0xFFFFFFFF
        return x ^ x >> 16

    mixed = scramble(seed + scramble(position + 0x9E3779B9))
    other = scramble((seed >> 32) + scramble(mixed + position))
    uniform = (scramble(scramble(np.arange(len(logits), dtype=np.uint64) ^ mixed) + other) + 0.5) / 2**32
    return np.argmax(distribution(logits, **settings) / -np.log1p(-uniform))


async def test_the_winner_of_the_race_in_a_large_vocabulary(rig, rng):
    """The filters leave from a few tokens, which are listed, to most, which are not."""
    logits = rng.normal(0, 2, 300_000).astype(np.float32)
    filters = [{}, {"top_k": 20, "top_p": 0.9}, {"top_k": 200}, {"top_k": 3000}, {"top_p": 0.6}]
    filters += [{"min_p": 0.05}, {"min_p": 0.002}, {"top_k": 50, "min_p": 0.3}]
    picks = [
        {"temperature": temperature, "seed": int(rng.integers(1 << 60)), "position": 5, **settings}
        for temperature in (0.35, 0.6, 1, 1.4)
        for settings in filters
    ]
    tokens = (await choose(rig, logits, picks))["chosen"]["token"]
    assert tokens.tolist() == [race(logits, **pick) for pick in picks]


async def test_filters_among_the_few_tokens_that_a_mask_leaves(rig, rng):
    logits, allowed = rng.normal(size=3000).astype(np.float32), [5, 6, 7, 1000, 2998, 2999]
    picks = [
        {"temperature": 2, "seed": seed, "position": 0, **settings}
        for seed in range(8)
        for settings in ({}, {"top_p": 0.6}, {"top_k": 20})
    ]
    answers = await choose(rig, logits, [pick | {"masked": 1} for pick in picks], allowed=allowed)
    left = np.where(np.isin(np.arange(3000), allowed), logits, -np.inf)
    assert answers["chosen"]["token"].tolist() == [race(left, **pick) for pick in picks]


async def test_a_draw_depends_on_seed_and_position_alone(rig, rng):
    picks = [
        {"temperature": 100, "seed": seed, "position": at} for seed in (1, 2, 1 << 32 | 1) for at in (3, 4)
    ]
    tokens = (await choose(rig, rng.normal(size=30_000), picks + picks[::-1]))["chosen"]["token"].tolist()
    assert tokens == tokens[::-1]
    assert len(set(tokens)) == len(picks)


async def test_penalties_biases_and_masks(rig, rng):
    logits = rng.normal(0, 0.5, 300).astype(np.float32)
    favourites = np.argsort(-logits)[:12]
    history, allowed = rng.choice(favourites, 150), [*favourites[3:9].tolist(), 299, 31, 32]
    picks, expected = [], []
    for _ in range(64):
        position = int(rng.integers(0, 150) if rng.random() < 0.3 else rng.integers(0, 12))
        prompt_length, masked = int(rng.integers(0, position + 2)), rng.random() < 0.3
        repetition, presence, frequency = (
            rng.choice([1, 0.7, 1.3]),
            rng.choice([0, 0.4]),
            rng.choice([0, -0.1, 0.2]),
        )
        biases = [(int(token), rng.normal()) for token in rng.choice(300, rng.choice([0, 5]), replace=False)]
        picks.append(
            {"position": position, "prompt_length": prompt_length, "masked": masked, "biases": biases}
            | {"repetition": repetition, "presence": presence, "frequency": frequency}
        )
        x = logits.astype(np.float64)
        for token, value in biases:
            x[token] += value
        seen = np.unique(history[: position + 1])
        x[seen] = np.where(x[seen] > 0, x[seen] / repetition, x[seen] * repetition)
        counts = np.bincount(history[prompt_length : position + 1], minlength=300)
        x -= counts * frequency + (counts > 0) * presence
        expected.append(max(allowed if masked else range(300), key=x.__getitem__))

    chosen = (await choose(rig, logits, picks, history=history.tolist(), allowed=allowed))["chosen"]
    assert chosen["token"].tolist() == expected
    assert len(set(expected)) > 5
    assert np.allclose(chosen["value"], log_softmax(logits)[expected], rtol=0, atol=1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
async def test_a_logit_that_is_not_finite_shows_in_the_logprob(rig, rng, bad):
    logits = rng.normal(size=1000)
    logits[600] = bad
    chosen = (await choose(rig, logits, [{}, {"temperature": 1, "top_k": 4, "top_p": 0.5}]))["chosen"]
    assert np.isnan(chosen["value"]).all()
    assert chosen["token"].max() < 1024
