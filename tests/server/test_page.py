"""The page in headless Chromium. Screenshots are left in each test's temporary folder."""

import random
from contextlib import asynccontextmanager

import pytest
from prometheus_client.parser import text_string_to_metric_families

import strata
from strata.server.http.access import Access
from strata.server.http.listen import listening
from strata.server.service import Service
from tests.support import chat_models, scripted_worker
from tests.support.browser import launch_options
from tests.support.real_models import real_model
from tests.support.scripted_worker import Script

pytestmark = pytest.mark.verify

HTML = '<img src=x onerror="document.title=1"><script>document.title=2</script><b>bold</b>'
CODE = 'print("</code></pre><h1>x</h1>")\n\nprint(2)'
WIDE, NARROW = {"width": 1360, "height": 900}, {"width": 360, "height": 740}

# The share of the canvas that has the colour of each entry of the legend.
SHARES = """() => {
  const canvas = document.getElementById("map");
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const counts = {};
  for (let at = 0; at < data.length; at += 4) {
    const colour = `rgb(${data[at]}, ${data[at + 1]}, ${data[at + 2]})`;
    if (data[at + 3]) counts[colour] = (counts[colour] ?? 0) + 1;
  }
  const all = Object.values(counts).reduce((a, b) => a + b);
  const keys = [...document.querySelectorAll("#map-legend i")];
  return keys.map((key) => (counts[getComputedStyle(key).backgroundColor] ?? 0) / all);
}"""


@pytest.fixture
def expect():
    from playwright.async_api import expect  # not at the top: only the `verify` extra has it

    expect.set_options(timeout=120_000)
    return expect


@pytest.fixture
def browse(tmp_path):
    """Serves `service` and opens its page, which must raise no error and ask no other server."""
    from playwright.async_api import async_playwright

    @asynccontextmanager
    async def browse(service, access=None):
        async with listening(service, "127.0.0.1", 0, access) as url, async_playwright() as playwright:
            browser = await playwright.chromium.launch(**launch_options())
            page = await browser.new_page(viewport=WIDE)
            errors, said, requests = [], [], []
            page.on("pageerror", lambda error: errors.append(error))
            page.on("console", lambda message: said.append(message.text))
            page.on("request", lambda request: requests.append(request))
            page.chats = lambda: [each.post_data_json for each in requests if each.method == "POST"]

            async def shoot(name):
                for size, viewport in ("narrow", NARROW), ("wide", WIDE):
                    await page.set_viewport_size(viewport)
                    for scheme in "dark", "light":
                        await page.emulate_media(color_scheme=scheme)
                        await page.screenshot(path=tmp_path / f"{name}-{size}-{scheme}.png", full_page=True)
                    assert await page.evaluate("document.documentElement.scrollWidth") == viewport["width"]

            page.shoot = shoot
            await page.goto(url)
            yield page
            await browser.close()
        assert errors == []
        assert [text for text in said if not text.startswith("Failed to load resource")] == []
        assert all(request.url.startswith(f"{url}/") for request in requests)

    return browse


async def say(page, text):
    await page.keyboard.insert_text(text)
    await page.keyboard.press("Enter")


async def test_a_conversation_by_keyboard_in_which_html_stays_text(browse, expect, monkeypatch, tmp_path):
    reply = f"Is {HTML} safe?</think>Here is {HTML} and é.\n```python\n{CODE}\n```\nThat is all."
    fault = Script(fault="DeviceLostError", message=HTML)
    scripted_worker.install(monkeypatch, tmp_path, fault, Script(tokens=[*reply.encode(), chat_models.END]))
    service = Service(progress=strata.LoadProgress(stage="weights", done=1, total=4))
    async with browse(service, Access(keys=("right",))) as page:
        await expect(page.locator("#key")).to_be_focused()
        await say(page, "wrong")
        await expect(page.get_by_text("That key was refused")).to_be_visible()
        await page.shoot("key")
        await say(page, "right")
        await expect(page.locator("#state")).to_have_text("loading: weights 25%")
        await say(page, HTML)
        await expect(page.get_by_role("alert")).to_contain_text("the model is loading")
        await expect(page.locator("#prompt")).to_have_value(HTML)

        async with strata.Engine.open(chat_models.write(tmp_path), max_context=2048) as service.engine:
            await page.get_by_label("Effort").select_option("low")
            await page.locator("#prompt").press("Enter")
            answer = page.locator(".answer").last
            await expect(answer).to_contain_text(f"{len(reply.encode()) + 1} out")
            paragraphs = await answer.locator(".content > p").all_text_contents()
            assert paragraphs == [f"Here is {HTML} and é.", "That is all."]
            assert await answer.locator("pre > code").text_content() == CODE
            await expect(answer.locator("details p")).to_be_hidden()
            await answer.locator("summary").press("Enter")
            assert await answer.locator("details p").inner_text() == f"Is {HTML} safe?"
            await expect(page.locator("#incidents")).to_contain_text(HTML)
            await expect(page.locator("#recent td").first).to_have_text("stop")
            assert await page.locator("#turns, #incidents").locator("img, script, b, h1").count() == 0
            assert await page.title() == "Strata"
            await page.shoot("chat")

            await page.locator("#prompt").focus()
            await say(page, "Again")
            await expect(page.get_by_text("tokens in")).to_have_count(2)
            await page.keyboard.press("Tab")
            await page.keyboard.press("Enter")  # New chat
            await expect(page.locator("#turns")).to_be_empty()
            await say(page, "Anew")
            await expect(page.get_by_text("tokens in")).to_have_count(1)
        _, first, second, third = page.chats()
    assert first["reasoning_effort"] == "low"
    assert [message["content"] for message in second["messages"]] == [
        HTML,
        reply.partition("</think>")[2],
        "Again",
    ]
    assert third["messages"] == [{"role": "user", "content": "Anew"}]


async def test_stopping_and_an_error_in_mid_stream(browse, expect, monkeypatch, tmp_path, tiny_gguf):
    scripted_worker.install(monkeypatch, tmp_path, Script(tokens=list(b"on and "), delay=0.05))
    service = Service()
    async with browse(service) as page:
        async with strata.Engine.open(tiny_gguf, max_context=4096, spec=0) as service.engine:
            for stop in (lambda: page.keyboard.press("Escape")), page.locator("#stop").click:
                await say(page, "Go")
                await expect(page.locator("[aria-busy=true]")).to_contain_text("on and on")
                await expect(page.locator("#running")).to_contain_text("written")
                await expect(page.locator("#writing")).not_to_have_text("0.0")
                await stop()
                await expect(page.locator(".answer").last).to_contain_text("Stopped")
                await expect(page.locator("#running")).to_be_empty()
            assert [timeline.ending for timeline in service.recent] == ["cancelled"] * 2
            await say(page, "Go")
            await expect(page.locator("[aria-busy=true]")).to_contain_text("on and on")
        await expect(page.get_by_role("alert")).to_contain_text("the engine was closed")


async def test_the_largest_map_and_a_split_plan(browse, expect, monkeypatch, tmp_path, tiny_gguf):
    scripted_worker.install(monkeypatch, tmp_path)
    dice = random.Random(0)
    places = ["".join(dice.choices("vrd", (layer + 8, 40, 20), k=512)) for layer in range(48)]

    async def enlarge(route):
        view = await (await route.fetch()).json()
        view["activity"]["expert_places"] = places
        stage = view["memory"] | {"host_free_bytes": 2**21, "device_free_bytes": 200}
        view["memory"]["stages"] = [stage | {"layers": [first, first + 24]} for first in (0, 24)]
        await route.fulfill(json=view)

    async with strata.Engine.open(tiny_gguf) as engine, browse(Service(engine=engine)) as page:
        await page.route("**/monitor", enlarge)
        await expect(page.locator("#map-shape")).to_have_text("48 layers down, 512 experts across")
        await expect(page.locator("#memory")).to_contain_text("VRAM, layers 24 to 47")
        shares = ["".join(places).count(letter) / (48 * 512) for letter in "vrd"]
        assert await page.evaluate(SHARES) == pytest.approx(shares)
        await page.shoot("large")
        await page.unroute_all(behavior="wait")


async def test_an_impersonated_card_shows_its_mirror(browse, expect, tiny_gguf):
    async with strata.Engine.open(tiny_gguf, device="sim:a770", expert_cache=4) as engine:
        service = Service(engine=engine)
        async with browse(service) as page:
            await expect(page.locator("#map-legend b")).to_have_text(["4", "12", "0"])
            assert await page.evaluate(SHARES) == [4 / 16, 12 / 16, 0]
            await expect(page.locator("#memory")).to_contain_text("Mirror")
            await page.shoot("card")
        families = text_string_to_metric_families(service.metrics.text().decode())
    (experts,) = [family.samples for family in families if family.name == "strata:experts"]
    assert {each.labels["tier"]: each.value for each in experts} == {"vram": 4, "ram": 12, "disk": 0}


async def test_granite_answers_while_its_experts_move(browse, expect):
    opening = strata.Engine.open(
        real_model("granite", "Q8_0"), device="cpu", max_context=1024, expert_cache=480
    )
    defaults = {"temperature": 0, "max_tokens": 44}
    async with opening as engine, browse(Service(engine=engine, defaults=defaults)) as page:
        await expect(page.locator("#map-shape")).to_have_text("24 layers down, 32 experts across")
        picture = "document.getElementById('map').toDataURL()"
        before = await page.evaluate(picture)
        await say(page, "Write a Python function that adds two numbers. Only the code, in a ```python block.")
        await expect(page.locator(".answer code").first).to_contain_text("return")
        await expect(page.locator("#recent td").first).to_have_text("length")
        places = "".join(engine.activity.expert_places)
        assert len(set(places)) > 1
        assert await page.evaluate(SHARES) == pytest.approx([places.count(each) / 768 for each in "vrd"])
        assert await page.evaluate(picture) != before
        await page.shoot("granite")
