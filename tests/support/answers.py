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
