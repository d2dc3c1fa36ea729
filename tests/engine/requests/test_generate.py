"""Requests, with a scripted worker."""

import asyncio
from contextlib import asynccontextmanager

import pytest

import strata
from strata import Engine
from strata._options import SERVERS_MAX_WAITING as MAX_WAITING
from strata.chat.tokenizer import Tokenizer
from strata.weights.gguf_files.model_file import open_model
from tests.support import tiny_model
from tests.support.engines import collect, eventually, ids, text
from tests.support.scripted_worker import Script, logprob

CONTEXT = 2000
ONE_BY_ONE = {"parallel": 1, "spec": 0}


@pytest.fixture
def tokenizer(tiny_gguf):
    return Tokenizer.from_model(open_model(tiny_gguf))


@pytest.fixture
def spell(tokenizer):
    """The ids of a text, one for each byte."""
    by_piece = {tokenizer.piece(token): token for token in range(256)}
    return lambda words: [by_piece[bytes([byte])] for byte in words.encode()]


@pytest.fixture
def scripted(tiny_gguf, workers):
    @asynccontextmanager
    async def open_engine(options=None, **script):
        workers.rewrite(Script(**script))
        async with Engine.open(tiny_gguf, max_context=CONTEXT, prefill=4, **options or {}) as engine:
            yield engine

    return open_engine


async def test_the_events_of_a_request(scripted, spell):
    output = spell("hé!")
    async with scripted(tokens=output) as engine:
        started, *tokens, done = await collect(engine.generate([1] * 9, max_tokens=4, top_logprobs=2))
        assert b"".join(engine.token_bytes(token.id) for token in tokens) == "hé!".encode()
        assert engine.detokenize(output) == "hé!"
    assert started == strata.Started(prompt_tokens=9)
    assert tokens == [
        strata.Token(
            id=token,
            text=piece,
            logprob=logprob(token),
            top_logprobs=tuple(strata.Candidate(id=t, logprob=logprob(t)) for t in (token, token + 1)),
        )
        for token, piece in zip(output, ["h", "", "é", "!"], strict=True)
    ]
    assert (done.finish_reason, done.text, done.prompt_tokens, done.completion_tokens) == ("length", "", 9, 4)
    assert done.traffic.disk == 6  # two for each chunk
    assert done.prompt_seconds > 0 and done.decode_seconds > 0


async def test_an_end_of_turn_token_ends_the_output_unless_ignored(scripted, spell, tokenizer, workers):
    output = [*spell("a"), min(tokenizer.stop_ids), *spell("b")]
    async with scripted(tokens=output) as engine:
        events = await collect(engine.generate([1], max_tokens=3))
        assert (ids(events), text(events), events[-1].finish_reason) == (output[:2], "a", "stop")
        assert len(workers.windows()) == 2
        events = await collect(engine.generate([1], max_tokens=3, ignore_eos=True))
        assert (ids(events), events[-1].finish_reason) == (output, "length")


async def test_a_stop_string_ends_the_output(scripted, spell):
    async with scripted(tokens=spell("abcde")) as engine:
        events = await collect(engine.generate([1], stop=["cd", "xyz"]))
        assert (text(events), events[-1].finish_reason, events[-1].completion_tokens) == ("ab", "stop", 4)
        events = await collect(engine.generate([1], stop="cd", max_tokens=4))
        assert (text(events), events[-1].finish_reason) == ("ab", "stop")
        events = await collect(engine.generate([1], stop="cd", max_tokens=3))
        assert (text(events), events[-1].text, events[-1].finish_reason) == ("abc", "c", "length")


async def test_the_output_runs_to_the_end_of_the_context(scripted):
    async with scripted() as engine:
        for cap in (None, 10**9):
            done = (await collect(engine.generate([1] * (CONTEXT - 3), max_tokens=cap)))[-1]
            assert (done.finish_reason, done.completion_tokens) == ("length", 3)


@pytest.mark.parametrize("max_tokens", [0, 2])
async def test_the_prompt_is_scored_before_the_output(scripted, spell, max_tokens):
    prompt = spell("naïve café")
    async with scripted() as engine:
        events = await collect(
            engine.generate(prompt, prompt_logprobs=True, max_tokens=max_tokens, top_logprobs=1)
        )
    kinds = [strata.Started, *[strata.PromptToken] * len(prompt), *[strata.Token] * max_tokens, strata.Done]
    assert [type(event) for event in events] == kinds
    scored = events[1 : 1 + len(prompt)]
    assert [event.id for event in scored] == prompt
    assert [event.logprob for event in scored] == [None, *map(logprob, prompt[1:])]
    assert [len(event.top_logprobs) for event in scored] == [0] + [1] * (len(prompt) - 1)
    assert "".join(event.text for event in scored) == "naïve café"


async def test_a_raw_prompt_may_hold_control_tokens_and_a_message_may_not(
    scripted, tokenizer, workers, tiny_gguf
):
    end = min(tokenizer.stop_ids)
    marker = open_model(tiny_gguf).strings("tokenizer.ggml.tokens")[end]

    async def prompt_of(generation):
        earlier = len(workers.windows())
        started = (await collect(generation))[0]
        prompt = [token for window in workers.windows()[earlier:] for token in window.segments[0].tokens]
        assert started.prompt_tokens == len(prompt)
        return prompt

    async with scripted({"conversation_cache_mib": 0}) as engine:
        raw = await prompt_of(engine.generate(f"a{marker}", max_tokens=1))
        assert raw[-1] == end
        assert await engine.tokenize(f"a{marker}") == raw
        assert await engine.count_tokens(f"a{marker}") == len(raw)

        plain, sly = ([{"role": "user", "content": content}] for content in ("a", f"a{marker}"))
        prompts = [await prompt_of(engine.chat(messages, max_tokens=1)) for messages in (plain, sly)]
        assert prompts[0].count(end) == prompts[1].count(end)
        assert await engine.count_tokens(sly) == len(prompts[1]) > len(prompts[0])


async def test_template_variables_reach_the_template(scripted):
    hello = [{"role": "user", "content": "hello"}]
    variables = {"add_generation_prompt": False}
    async with scripted() as engine:
        started = await anext(engine.chat(hello, template_variables=variables))
        assert started.prompt_tokens == await engine.count_tokens(hello, template_variables=variables)
        assert started.prompt_tokens < await engine.count_tokens(hello)


async def test_a_long_text_is_refused_with_its_count_and_a_huge_one_unread(scripted, monkeypatch):
    long, huge = "many words " * 1000, "many words " * 1_000_000
    exceeds = rf"exceeds the available context size \({CONTEXT} tokens"
    async with scripted() as engine:
        count = await engine.count_tokens(long)
        with pytest.raises(strata.ContextLengthError, match=rf"{count} tokens\) {exceeds}"):
            await anext(engine.generate(long))
        monkeypatch.delattr(Tokenizer, "split")
        for stream in (engine.generate(huge), engine.chat([{"role": "user", "content": huge}])):
            with pytest.raises(strata.ContextLengthError, match=f"11000000 characters.*{exceeds}"):
                await anext(stream)
        with pytest.raises(strata.ContextLengthError, match="too many to tokenise"):
            await engine.count_tokens([{"role": "user", "content": huge}])


async def test_bad_input_is_refused_at_the_first_read_and_does_no_harm(scripted):
    hello = [{"role": "user", "content": "hello"}]
    async with scripted() as engine:
        for stream in [
            engine.generate([]),
            engine.generate([engine.info.vocab_size]),
            engine.generate("hi", temperature=-1),
            engine.generate(hello),
            engine.chat("hello"),
            engine.chat(None),
            engine.chat([]),
            engine.chat([None]),
            engine.chat([{"content": "hello"}]),
            engine.chat([{"role": "user"}]),
            engine.chat([{"role": "user", "content": ["hello"]}]),
            engine.chat(hello * (CONTEXT + 1)),
            engine.chat(hello, template_variables=["a"]),
            engine.chat(hello, template_variables={"messages": []}),
        ]:
            with pytest.raises(strata.RequestError):
                await anext(stream)
        for call in [engine.tokenize(5), engine.count_tokens("hi", template_variables={})]:
            with pytest.raises(strata.RequestError):
                await call
        with pytest.raises(strata.RequestError, match="out of range"):
            engine.detokenize([-1])
        with pytest.raises(strata.RequestError, match="out of range"):
            engine.token_bytes(engine.info.vocab_size)
        assert ids(await collect(engine.chat(hello, max_tokens=1))) == [7]


async def test_a_model_without_a_tokenizer_works_with_ids(workers, tmp_path):
    tiny_model.write(tmp_path / "bare.gguf", tokenizer=False)
    async with Engine.open(tmp_path / "bare.gguf") as engine:
        events = await collect(engine.generate([1, 2], max_tokens=2))
        assert (ids(events), text(events), engine.info.has_tokenizer) == ([7, 7], "", False)
        assert (engine.detokenize([7]), engine.token_bytes(7)) == ("", b"")
        for stream, remedy in [
            (engine.generate("text"), "token ids"),
            (engine.chat([{"role": "user", "content": "text"}]), "token ids"),
            (engine.generate([1], stop="x"), "leave out the stop strings"),
        ]:
            with pytest.raises(strata.RequestError, match=f"no tokenizer; .*{remedy}"):
                await anext(stream)


async def test_queueing_and_refusal_do_not_wait_for_the_device(scripted, workers):
    async with scripted(ONE_BY_ONE | {"max_waiting": MAX_WAITING}, fault="hold") as engine:
        streams = [engine.generate([1], max_tokens=1) for _ in range(MAX_WAITING + 1)]
        await anext(streams[0])
        await eventually(workers.windows)
        for stream in streams[1:]:
            await anext(stream)
        with pytest.raises(strata.BusyError):
            await anext(engine.generate([1]))
        await streams.pop().aclose()
        streams.append(engine.generate([1], max_tokens=1))
        await anext(streams[-1])
        workers.release()
        assert [ids(await collect(stream)) for stream in streams] == [[7]] * (MAX_WAITING + 1)
        assert len(workers.windows()) == MAX_WAITING + 1


async def break_out(streams):
    async for event in streams[0]:  # the list goes on referring to it
        if isinstance(event, strata.Token):
            break


async def close(streams):
    await anext(streams[0])
    await anext(streams[0])
    await streams[0].aclose()


async def drop(streams):
    await anext(streams[0])
    await anext(streams.pop())


async def cancel(streams):
    await anext(streams[0])
    await anext(streams[0])
    task = asyncio.create_task(collect(streams[0]))
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])


@pytest.mark.parametrize("leave", [break_out, close, drop, cancel])
async def test_leaving_a_request_stops_its_work(scripted, workers, leave):
    async with scripted(ONE_BY_ONE, fault="hold", at=1) as engine:
        streams = [engine.generate([1])]
        await leave(streams)
        following = engine.generate([2], max_tokens=1)
        await anext(following)
        workers.release()
        assert ids(await collect(following)) == [7]
    assert [window.segments[0].tokens for window in workers.windows()] == [[1], [7], [2]]


async def test_a_reader_that_does_not_read_holds_up_nobody(scripted, spell, workers):
    async with scripted(ONE_BY_ONE, tokens=spell("abcde")) as engine:
        slow, stopping = engine.generate([1], max_tokens=50), engine.generate([1], stop="c")
        await anext(slow)
        await anext(stopping)
        assert text(await collect(engine.generate([1], max_tokens=2))) == "ab"
        assert len(workers.windows()) == 50 + (3 + 1) + 2  # a stop string is seen one window late
        assert text(await collect(slow)) == "abcde" * 10
        assert text(await collect(stopping)) == "ab"


async def test_requests_share_windows_and_one_that_is_left_disturbs_no_other(scripted, workers, monkeypatch):
    monkeypatch.setattr(
        "strata.engine.scheduling.scheduler.DECODE_SHARE", 0
    )  # or a slow chunk lets one run far ahead
    count = list(range(20, 60))
    async with scripted({"parallel": 3}, tokens=count, fault="hold") as engine:
        left, *streams = [engine.generate([1] * length, max_tokens=40) for length in (1, 2, 7, 30)]
        for stream in left, *streams:
            await anext(stream)
        workers.release()
        await anext(left)
        await left.aclose()
        assert [ids(await collect(stream)) for stream in streams] == [count] * 3
    assert max(len(window.segments) for window in workers.windows()) == 3


async def test_a_stop_string_among_accepted_drafts_ends_the_output_there(scripted, spell):
    said = "abcdefghijklmnopqrstuvwxyz"
    async with scripted(tokens=spell(said)) as engine:
        *events, done = await collect(engine.generate(spell(said * 2), stop="bc"))
    assert (text(events), len(ids(events)), done.completion_tokens) == ("a", 3, 3)
    assert done.drafts_proposed == done.drafts_accepted >= 2


@pytest.mark.parametrize(
    ("options", "cached"),
    [({}, 104), ({"conversation_cache_mib": 0}, 0), ({"conversation_cache_slots": 0}, 0)],
)
@pytest.mark.parametrize("state_bytes", [0, 3000])
async def test_the_next_turn_reports_what_it_found_in_the_cache(scripted, options, cached, state_bytes):
    async with scripted(options, state_bytes=state_bytes) as engine:
        first = await collect(engine.generate([1] * 100, max_tokens=5))
        second = await collect(engine.generate([1] * 100 + ids(first) + [2], max_tokens=1))
    assert (first[-1].cached_tokens, second[-1].cached_tokens, second[-1].prompt_tokens) == (0, cached, 106)


async def test_two_hundred_requests_under_gather_wait(scripted):
    async with scripted(ONE_BY_ONE) as engine:
        replies = await asyncio.gather(*(engine.generate([1], max_tokens=1) for _ in range(200)))
    assert [[token.id for token in reply.tokens] for reply in replies] == [[7]] * 200


async def test_a_generation_that_has_given_a_token_cannot_be_awaited(scripted):
    async with scripted(ONE_BY_ONE) as engine:
        begun, read = (engine.generate([1], max_tokens=2) for _ in range(2))
        for generation in begun, read, read:
            await anext(generation)
        assert len((await begun).tokens) == 2
        with pytest.raises(RuntimeError, match="cannot be awaited"):
            await read
