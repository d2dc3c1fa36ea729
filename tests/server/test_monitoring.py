import logging
import re
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest
from prometheus_client.parser import text_string_to_metric_families

import strata
from strata.server.service import Service
from tests.support.scripted_worker import PROMPT_TRAFFIC, STEP_TRAFFIC, Script

SECRET = "what the user wrote " * 3
CHAT = {"messages": [{"role": "user", "content": SECRET}]}
POISON = 250


@pytest.fixture
def log(caplog):
    """`await log(pattern)` waits for the one line that matches: it is written after the answer has gone."""
    caplog.set_level(logging.DEBUG, "strata.server.monitoring.request_log")

    def records():
        return [record for record in caplog.records if record.name == "strata.server.monitoring.request_log"]

    async def line(pattern):
        def found():
            return [
                record for record in records() if re.fullmatch(f"{pattern}( reason=.+)?", record.getMessage())
            ]

        await until(found, lambda: [record.getMessage() for record in records()])
        (record,) = found()
        return record

    line.records = records
    return line


async def until(condition, explain=str):
    deadline = anyio.current_time() + 30
    while not condition():
        assert anyio.current_time() < deadline, explain()
        await anyio.sleep(0.01)


async def scrape(server):
    """`value(name, **labels)` is that of the one sample that has those labels."""
    response = await server.http.get("/metrics")
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    families = list(text_string_to_metric_families(response.text))
    samples = [sample for family in families for sample in family.samples]

    def value(name, **labels):
        (sample,) = [each for each in samples if each.name == name and labels.items() <= each.labels.items()]
        return sample.value

    value.families, value.samples = families, samples
    return value


async def test_finished_requests_are_counted_logged_and_shown(serve, log):
    async with serve(Script(tokens=list(b"abc"))) as server:
        model = {"model_name": server.engine.info.name, "engine": "0"}
        assert (await scrape(server))("vllm:request_success_total", finished_reason="stop", **model) == 0
        first = await server.http.post("/v1/chat/completions?key=hidden", json=CHAT | {"max_tokens": 40})
        await server.http.post("/v1/chat/completions", json=CHAT | {"stop": "c", "stream": True})
        refused = await server.http.post("/v1/completions", json={"prompt": SECRET * 20})
        prompt = first.json()["usage"]["prompt_tokens"]
        speed = r"ttft=\d+\.\d{3}s tok/s=\d+\.\d"
        start = rf"POST /v1/chat/completions 200 \d+\.\d{{3}}s prompt={prompt}"
        line = await log(rf"{start} cached=0 output=40 {speed} drafts=\d+/\d+ end=length")
        await log(rf"{start} cached={prompt - 1} output=3 {speed} drafts=\d+/\d+ end=stop")
        await log(rf"POST /v1/completions {refused.status_code} \S+ end=ContextLengthError")
        value, view = await scrape(server), await server.http.get("/monitor")
        activity = server.engine.activity

    assert line.levelno == logging.INFO
    assert int(re.search(r"drafts=(\d+)", line.getMessage())[1]) == activity.drafts_accepted > 0
    expected = {
        "prompt_tokens_total": 2 * prompt,
        "prefix_cache_queries_total": 2 * prompt,
        "prefix_cache_hits_total": prompt - 1,
        "spec_decode_num_draft_tokens_total": activity.drafts_proposed,
        "spec_decode_num_accepted_tokens_total": activity.drafts_accepted,
        "generation_tokens_total": activity.completion_tokens,
        "num_requests_running": 0,
        "request_prompt_tokens_sum": 2 * prompt,
        "request_generation_tokens_sum": 40 + 3,
        "inter_token_latency_seconds_count": 39 + 2,
        "time_to_first_token_seconds_count": 2,
        "request_time_per_output_token_seconds_count": 2,
        "request_queue_time_seconds_count": 2,
    }
    assert {name: value(f"vllm:{name}", **model) for name in expected} == expected
    reasons = ("stop", "length", "abort", "error")
    assert [value("vllm:request_success_total", finished_reason=name) for name in reasons] == [1, 1, 0, 0]
    stages = ("request_prefill_time", "time_to_first_token", "e2e_request_latency")
    seconds = [value(f"vllm:{name}_seconds_sum") for name in stages]
    assert 0 < seconds[1] < seconds[2]
    assert 0 < seconds[0] < value("vllm:request_inference_time_seconds_sum")
    assert value("strata:http_responses_total", status="400") == 1
    assert value("strata:planned_bytes", part="slot") == 40

    assert [(each["ending"], each["output_tokens"]) for each in view.json()["recent"]] == [
        ("length", 40),
        ("stop", 3),
    ]
    assert not re.search("user wrote|hidden", view.text + str([each.getMessage() for each in log.records()]))

    page = (Path(__file__).parents[2] / "docs" / "monitoring.md").read_text()
    names = {family.name + "_total" * (family.type == "counter") for family in value.families}
    documented = set(re.findall(r"`((?:vllm|strata):\w+)", page))
    assert {name for name in names if not name.endswith("_created")} == documented


async def test_requests_that_run_wait_and_are_left(serve, log):
    async with serve(Script(fault="hold", at=2), parallel=1, spec=0) as server:
        request = {"prompt": [1, 2, 3], "max_tokens": 50}
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: server.http.post("/v1/completions", json=request | {"stream": True}))
            await until(lambda: server.engine.activity.completion_tokens == 2)
            tasks.start_soon(lambda: server.http.post("/v1/completions", json=request))
            await until(lambda: server.engine.activity.waiting)
            value, view = await scrape(server), (await server.http.get("/monitor")).json()
            tasks.cancel_scope.cancel()
        await log(r"POST /v1/completions 200 \S+ prompt=3 output=2 ttft=\S+ tok/s=\S+ end=disconnect")
        await log(r"POST /v1/completions 499 \S+ prompt=3 output=0 end=disconnect")
        after = await scrape(server)
        server.workers.release()
    assert (value("vllm:num_requests_running"), value("vllm:num_requests_waiting")) == (1, 1)
    assert 0 < value("vllm:kv_cache_usage_perc") <= 1
    for tier in ("vram", "ram", "disk"):
        uses = getattr(PROMPT_TRAFFIC, tier) + getattr(STEP_TRAFFIC, tier)
        assert value("strata:expert_uses_total", tier=tier) == uses
    assert value("strata:expert_bytes_total", path="disk") == PROMPT_TRAFFIC.disk_bytes
    assert value("strata:expert_stall_seconds_total") == STEP_TRAFFIC.stalled_seconds
    assert view["activity"]["running"] == [
        {"slot": 0, "prompt_tokens": 3, "read_tokens": 3, "completion_tokens": 2}
    ]
    assert (after("vllm:num_requests_running"), after("vllm:num_requests_waiting")) == (0, 0)
    assert after("vllm:request_success_total", finished_reason="abort") == 2


async def test_a_timed_generation_ends_in_all_the_ways_of_any_other(serve):
    async def leave_the_loop(generations):
        async for _ in generations[0]:
            break

    async def cancel_a_read(generations):
        with anyio.move_on_after(0.01):
            await anext(generations[0])

    async def close(generations):
        await generations[0].aclose()

    async def drop(generations):
        generations.clear()

    async with serve(Script(fault="hold", at=1), spec=0) as server:
        engine, service = server.engine, server.service
        await service.generate([1], {}, owner="").aclose()  # never read, so never queued
        held = service.generate([1], {}, owner="")
        await anext(held)
        await anext(held)
        await held.aclose()
        for end in cancel_a_read, close, drop:
            generations = [service.generate([1], {}, owner="")]
            assert await anext(generations[0]) == strata.Started(prompt_tokens=1)
            assert engine.activity.waiting == 1
            await end(generations)
            await until(lambda: not engine.activity.waiting)
        generations = [service.generate([1], {}, owner="")]
        await leave_the_loop(generations)
        await until(lambda: len(service.recent) == 5 and not engine.activity.waiting)
        assert {timeline.ending for timeline in service.recent} == {"cancelled"}
        server.workers.release()


async def test_faults_and_unloading_are_shown(serve, log):
    faulty = Script(fault="DeviceLostError", poison=POISON, message="the card is gone")
    async with serve(faulty, idle_unload=0.05) as server:
        await until(lambda: server.service.state()[0] == "unloaded")
        asleep, view = await scrape(server), (await server.http.get("/monitor")).json()
        assert (view["state"], view["reason"]) == ("unloaded", "idle; the next request loads the model")
        waking = server.service.generate([1], {}, owner="")
        await anext(waking)
        assert server.service.state() == ("unloaded", "loading again")
        await waking.aclose()

        await server.http.post("/v1/completions", json={"prompt": [POISON]})
        await log(r"POST /v1/completions 503 \S+ prompt=1 output=0 end=DeviceLostError")
        value, view = await scrape(server), (await server.http.get("/monitor")).json()
    assert asleep("strata:state", state="unloaded") == 1
    assert asleep("vllm:engine_sleep_state", sleep_state="awake") == 0
    assert value("vllm:request_success_total", finished_reason="error") == 1
    assert value("strata:recoveries_total") >= 1
    assert "the card is gone" in view["activity"]["incidents"][0]["message"]


async def test_everything_answers_while_the_model_loads(serve_nothing):
    async with serve_nothing() as server:
        server.service.progress = strata.LoadProgress(stage="weights", done=1, total=4)
        value, view = await scrape(server), (await server.http.get("/monitor")).json()
        page = await server.http.get("/")
        links = re.findall(r'(?:src|href)="([^"#]+)"', page.text)
        files = [await server.http.get(f"/{link}") for link in links]
        outside = await server.http.get("/static/..%2Fabout.py")
        missing = await server.http.get("/static/about.py")
    assert [each.labels for each in value.samples if each.name == "strata:state" and each.value] == [
        {"state": "loading"}
    ]
    assert (view["state"], view["reason"]) == ("loading", "weights 25%")
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    kinds = {(file.status_code, file.headers["content-type"].partition(";")[0]) for file in files}
    assert kinds == {(200, "text/css"), (200, "text/javascript"), (200, "image/svg+xml")}
    assert (outside.status_code, missing.status_code) == (404, 404)


async def test_polls_are_quiet_and_paths_stay_on_their_line(serve_nothing, log):
    async with serve_nothing() as server:
        for path in "/metrics", "/monitor", "/health", "/a%0AGET%20%1B[31m?key=hidden", "/" + "x" * 5000:
            await server.http.get(path, headers={"authorization": "Bearer hidden"})
        assert (await log(r"GET /metrics 200 \S+")).levelno == logging.DEBUG
        assert (await log(r"GET /monitor 200 \S+")).levelno == logging.DEBUG
        assert (await log(r"GET /health 503 \S+")).levelno == logging.INFO
        await log(r"GET /a%0AGET%20%1B%5B31m 404 [\d.]+s")
        await log(r"GET /x{99}\.\.\. 404 [\d.]+s")
    assert len(log.records()) == 5


@pytest.mark.parametrize(
    ("defaults", "asked", "effort", "budget"),
    [
        ({"reasoning_budget": 0}, {"reasoning_effort": "high"}, "high", None),
        ({"reasoning_effort": "none"}, {"reasoning_budget": 9}, None, 9),
        ({"reasoning_effort": "minimal", "reasoning_budget": 0}, {"reasoning_budget": 9}, None, 9),
        ({"reasoning_budget": 5}, {"reasoning_effort": "high"}, "high", 5),
        ({"reasoning_effort": "low"}, {"reasoning_budget": 9}, "low", 9),
        ({"reasoning_effort": "none"}, {"reasoning_budget": None}, "none", None),
        ({"reasoning_budget": 0}, {}, None, 0),
    ],
)
async def test_a_default_does_not_turn_off_the_thinking_that_is_asked_for(defaults, asked, effort, budget):
    async def tokenize_chat(messages, reasoning_effort=None, reasoning_budget=None, cache_salt=None):
        return reasoning_effort, reasoning_budget

    service = Service(engine=SimpleNamespace(tokenize_chat=tokenize_chat), defaults=dict(defaults))
    assert await service.tokenize_chat([], asked, owner="") == (effort, budget)
    assert service.defaults == defaults
