import random
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

import strata
from strata.linux.machine import resident_bytes
from strata.server.service import Service
from tests.support import scripted_worker
from tests.support.real_models import real_model
from tests.support.scripted_worker import Script

pytestmark = pytest.mark.verify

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


async def test_a_slow_prompt_shows_its_progress_and_its_true_speed(chatting, expect):
    """Each chunk of 96 tokens takes 2 s, so that most polls find nothing new."""
    async with chatting("", delay=2.0, prefill=96) as page:
        await page.say("X" * 280)
        await expect(page.locator(".status")).to_contain_text(
            re.compile(r"Reading the conversation: 96 of \d+")
        )
        await expect(page.locator("progress")).to_be_visible()
        speeds = set()
        for _ in range(8):
            speeds.add(int(await page.locator("#reading").inner_text()))
            await page.wait_for_timeout(300)
        assert all(40 <= speed <= 48 for speed in speeds)
        await page.shoot("reading")


async def test_memory_in_use_stands_beside_the_plan(browse, expect, monkeypatch, tmp_path, tiny_gguf):
    workers = scripted_worker.install(monkeypatch, tmp_path)
    async with strata.Engine.open(tiny_gguf) as engine, browse(Service(engine=engine)) as page:
        await expect(page.locator("#memory")).to_contain_text("planned")
        amount, unit = (await page.locator("#held b").inner_text()).split()
        shown = float(amount.replace(",", "")) * {"MiB": 2**20, "GiB": 2**30}[unit]
        assert shown == pytest.approx(resident_bytes() + resident_bytes(workers.pids()[0]), rel=0.1)


async def test_an_incident_is_in_view_and_in_plain_words(browse, expect, monkeypatch, tmp_path, tiny_gguf):
    fault = Script(fault="DeviceLostError", message="window 20 <img src=x>")
    workers = scripted_worker.install(monkeypatch, tmp_path, fault, Script(fault="hold", at="load"))
    async with (
        strata.Engine.open(tiny_gguf) as engine,
        browse(Service(engine=engine, defaults={"max_tokens": 2})) as page,
    ):
        await page.say("Go")
        await expect(page.locator("#state")).to_have_text("Recovering from a fault")
        await expect(page.locator(".status")).to_have_text("Recovering from a fault")
        await page.set_viewport_size({"width": 320, "height": 640})
        await expect(page.locator("#alarm")).to_be_in_viewport(ratio=1)
        await page.shoot("incident")
        await expect(page.locator("#incidents")).to_contain_text("window 20 <img src=x>")
        workers.release()
        await expect(page.locator("#alarm")).to_contain_text("It has recovered")
        await page.locator("#alarm-seen").click()
        await expect(page.locator("#alarm")).to_be_hidden()


async def test_the_largest_map_and_a_split_plan(browse, expect, monkeypatch, tmp_path, tiny_gguf):
    scripted_worker.install(monkeypatch, tmp_path)
    dice = random.Random(0)
    places = ["".join(dice.choices("vrd", (layer + 8, 40, 20), k=512)) for layer in range(48)]

    async def enlarge(route):
        view = await (await route.fetch()).json()
        view["activity"]["expert_places"] = places
        view["memory"] |= {"host_free_bytes": 2**22, "mirror_slots": 1}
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
        await page.say("Write a Python function that adds two numbers. Only the code, in a ```python block.")
        await expect(page.locator(".answer code").first).to_contain_text("return")
        await expect(page.locator("#recent td").first).to_have_text("length")
        places = "".join(engine.activity.expert_places)
        assert len(set(places)) > 1
        assert await page.evaluate(SHARES) == pytest.approx([places.count(each) / 768 for each in "vd"])
        assert await page.evaluate(picture) != before
        await page.shoot("granite")
        assert not re.search("(?i)link|mirror|vram|card", await page.locator("#monitor").inner_text())
