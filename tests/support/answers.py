"""Whole answers from an engine."""

import strata


async def answer(engine, prompt, count, **sampling):
    """The Token events, and the Done."""
    events = [event async for event in engine.generate(prompt, max_tokens=count, ignore_eos=True, **sampling)]
    return [event for event in events if isinstance(event, strata.Token)], events[-1]


async def greedy(engine, prompt, count, **sampling):
    return await answer(engine, prompt, count, temperature=0, **sampling)


async def prompt_logprobs(engine, prompt):
    """Of every token but the first."""
    events = engine.generate(prompt, max_tokens=0, prompt_logprobs=True)
    return [event.logprob async for event in events if isinstance(event, strata.PromptToken)][1:]


async def assert_repeats_agree(engine, prompt, count):
    """Log-probabilities are float32, so a race that moved any bit on the way would show."""
    first, *others = [await answer(engine, prompt, count, seed=5, top_logprobs=20) for _ in range(100)]
    assert all(tokens == first[0] for tokens, _ in others)
