import base64
import json
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

import strata
from strata._tasks import alongside
from strata.server.http.access import Access
from strata.server.service import Service
from strata.server.switching import Switcher
from tests.support import chat_models, scripted_worker, vision_files
from tests.support.engines import eventually
from tests.support.scripted_worker import Script

pytestmark = pytest.mark.verify

HTML = '<img src=x onerror="document.title=1"><script>document.title=2</script><b>bold</b>'
CODE = 'def add(a, b=2):  # sums\n\n    return print("</code></pre><h1>x</h1>")'
REPLY = f"""## Plan

1. **Read** the `file`
   - then *this*
2. See [the docs](https://example.org/a)

| Card | GB |
|---|--:|
| B580 | 12 |

```python
{CODE}
```

> {HTML}

[run](javascript:document.title=3) [data](data:text/html,x) [own](/metrics) ![far](https://example.org/x.png)
"""


def said(page):
    return [message["content"] for message in page.chats()[-1]["messages"]]


@pytest.fixture
def answered(expect):
    async def answered(page, count):
        await expect(page.locator(".answer[aria-busy=false]")).to_have_count(count)
        await expect(page.locator("#send")).to_be_visible()

    return answered


async def test_markdown_is_set_and_nothing_in_it_acts(chatting, expect, answered):
    async with chatting(REPLY, delay=0.003, prefill=256) as page:
        await page.say(HTML)
        await answered(page, 1)
        answer = page.locator(".answer .content")
        assert await answer.locator("td").all_text_contents() == ["B580", "12"]
        await expect(answer.locator("ol > li > ul > li > em")).to_have_text("this")
        assert await answer.locator(".keyword").all_text_contents() == ["def", "return"]
        await expect(answer.locator("blockquote")).to_have_text(HTML)
        assert [await link.get_attribute("href") for link in await answer.locator("a").all()] == [
            "https://example.org/a"
        ]
        assert await page.locator("#turns").locator("img, script, b, h1").count() == 0
        assert await page.title() == "Strata"
        await page.shoot("markdown")
        await answer.get_by_text("Copy").click()
        assert await page.evaluate("navigator.clipboard.readText()") == CODE


async def test_conversations_and_the_draft_outlive_a_reload_and_the_server(chatting, expect, answered):
    async with chatting("**ok**") as page:
        await page.say("First")
        await answered(page, 1)
        await page.locator("#new").click()
        await page.say("Second")
        await answered(page, 1)
        await page.keyboard.type("half a tho")
        await page.stop_server()
        await page.start_server(Service(engine=page.service.engine))
        await page.reload()
        await expect(page.locator("#prompt")).to_have_value("half a tho")
        await expect(page.locator(".answer strong")).to_have_text("ok")

        await page.locator("#show-list").click()
        await expect(page.locator("#list .title")).to_have_text(["Second", "First"])
        await page.shoot("list")
        first = page.locator("#list li").last
        for label in "Markdown", "JSON":
            async with page.expect_download() as download:
                await first.get_by_text(label).click()
            text = Path(await (await download.value).path()).read_text()  # noqa: ASYNC240
            assert "First" in text and "**ok**" in text
        assert json.loads(text)["version"] == 1
        await first.get_by_text("Delete").click()
        await expect(page.locator("#list .title")).to_have_text(["Second"])
        await page.get_by_text("Undo").click()
        await page.say("More")
        await answered(page, 2)
        assert said(page) == ["First", "**ok**", "More"]

        other = await page.context.new_page()
        await other.goto(page.url)
        await other.locator("#prompt").fill("From another tab")
        await other.keyboard.press("Enter")
        await answered(page, 3)


async def test_a_conversation_stored_in_version_1_opens(chatting, expect):
    messages = [
        {"role": "user", "content": "Q", "images": []},
        {"role": "assistant", "content": "A", "reasoning": "R", "ending": ""},
    ]
    stored = {"version": 1, "id": "1", "updated": 1, "model": "", "system": "S", "sampling": {"top_k": 3}}
    stored |= {"start": 0, "messages": messages, "images": []}
    put = """(all) => new Promise((done) => { indexedDB.open("strata").onsuccess = ({ target }) => {
      const change = target.result.transaction("conversations", "readwrite");
      for (const each of all) change.objectStore("conversations").put(each);
      change.oncomplete = () => done(localStorage.setItem("strata.1.open", "1"));
    }; })"""
    async with chatting() as page:
        await expect(page.locator("#prompt")).to_be_enabled()
        await page.evaluate(put, [stored, {"version": 2, "id": "later"}])
        await page.reload()
        await page.say("Next")
        await expect(page.get_by_text("tokens in")).to_be_visible()
        assert (said(page), page.chats()[-1]["top_k"]) == (["S", "Q", "A", "Next"], 3)


async def test_settings_edit_and_regenerate(chatting, expect, answered):
    async with chatting() as page:
        await page.locator("#show-settings").click()
        await page.get_by_label("System prompt").fill("Be brief.")
        await page.get_by_label("Temperature").fill("0")
        await page.shoot("settings")
        for count, text in enumerate(["One", "Two"], 1):
            await page.say(text)
            await answered(page, count)
        await page.get_by_text("Regenerate").last.click()
        await answered(page, 2)
        assert (len(page.chats()), page.chats()[-1]["temperature"]) == (3, 0)
        assert said(page) == ["Be brief.", "One", "ok", "Two"]
        await page.get_by_text("Edit").first.click()
        await page.get_by_label("Edited message").fill("Uno")
        await page.get_by_text("Send again").click()
        await answered(page, 1)
        assert said(page) == ["Be brief.", "Uno"]
        await page.get_by_text("Undo").click()
        await expect(page.locator(".bubble")).to_have_text(["One", "Two"])


async def test_pasted_and_dropped_images_reach_the_model(browse, expect, answered, tmp_path):
    give = """([kind, data]) => {
      const files = new DataTransfer();
      const bytes = Uint8Array.from(atob(data), (c) => c.charCodeAt(0));
      files.items.add(new File([bytes], "a.png", { type: "image/png" }));
      const options = { bubbles: true, cancelable: true, clipboardData: files, dataTransfer: files };
      const event = new (kind === "drop" ? DragEvent : ClipboardEvent)(kind, options);
      document.getElementById("prompt").dispatchEvent(event);
    }"""
    model, options = vision_files.write(tmp_path, "qwen4exp")
    async with (
        strata.Engine.open(model, device="cpu", **options) as engine,
        browse(Service(engine=engine, defaults={"max_tokens": 3})) as page,
    ):
        await expect(page.locator("#state")).to_have_text("Ready")
        for seed, kind in enumerate(["paste", "drop"]):
            await page.evaluate(give, [kind, base64.b64encode(vision_files.png(seed=seed)).decode()])
        await expect(page.locator("#attached img")).to_have_count(2)
        await page.shoot("images")
        await page.say("Look")
        await answered(page, 1)
        assert [part["type"] for part in said(page)[0]] == ["image_url", "image_url", "text"]
        parts = [vision_files.png(seed=0), vision_files.png(seed=1), "Look"]
        await expect(page.locator(".status")).to_contain_text(
            f"{await engine.count_tokens([vision_files.user(*parts)])} tokens in"
        )
        await page.reload()
        await expect(page.locator(".bubble img")).to_have_count(2)


async def test_a_question_waits_for_the_key_and_the_model_and_another_can_be_chosen(
    browse, expect, answered, monkeypatch, tmp_path
):
    reply = Script(tokens=[*b"hm</think>ok", chat_models.END], fault="hold", at="load")
    workers, model = scripted_worker.install(monkeypatch, tmp_path, reply), chat_models.write(tmp_path)
    service = Service(progress=strata.LoadProgress(stage="weights", done=1, total=4))

    @asynccontextmanager
    async def opened(name):
        async with strata.Engine.open(model, alias=name, max_context=2048) as service.engine:
            yield service.engine

    service.switcher = Switcher(["a", "b"], opened)
    async with alongside(service.switcher.run), browse(service, Access(keys=("right",))) as page:
        for key in "wrong", "right":
            await expect(page.locator("#key")).to_be_focused()
            await page.keyboard.type(f"{key}\n")
        await page.say("Early")
        await expect(page.locator(".status")).to_have_text("Loading the model, 25%")
        await page.shoot("loading")
        workers.release()
        await answered(page, 1)
        await expect(page.locator("details p")).to_have_text("hm")
        await page.get_by_label("Model").select_option("b")
        await page.say("Again")
        await answered(page, 2)
        await expect(page.locator("#model")).to_contain_text("b on")


async def test_tab_and_enter_and_double_clicks_lose_nothing(chatting, expect, answered):
    async with chatting("on and " * 999, delay=0.02) as page:
        await page.locator("#prompt").fill("Go")
        await page.locator("#send").dblclick(delay=60)
        await expect(page.locator("[aria-busy=true]")).to_contain_text("on and on and")
        await page.locator("#prompt").fill("Draft")
        await page.locator("#stop").dblclick(delay=60)
        await answered(page, 1)
        await expect(page.locator("#prompt")).to_have_value("Draft")
        await page.locator("#prompt").press("Tab")
        await page.keyboard.press("Enter")
        await expect(page.locator(".bubble")).to_have_text(["Go", "Draft"])
        await expect(page.locator("[aria-busy=true]")).to_contain_text("on")
        await page.keyboard.press("Escape")
        await expect(page.locator(".status")).to_have_text(["Stopped"] * 2)
        await eventually(lambda: [each.ending for each in page.service.recent] == ["cancelled"] * 2)


async def test_text_stays_selected_while_it_streams(chatting, expect):
    select = """() => { const text = document.querySelector(".content p").firstChild;
      getSelection().setBaseAndExtent(text, 0, text, 5); }"""
    async with chatting(
        "first " + "word " * 12 + "**bold** more\n\n- last\n" + "- on\n" * 99, delay=0.02
    ) as page:
        await page.say("Go")
        await expect(page.locator(".content")).to_contain_text("first word")
        await page.evaluate(select)
        await expect(page.locator(".content li").nth(2)).to_be_visible()
        await page.keyboard.press("Escape")
        await expect(page.get_by_text("Stopped")).to_be_visible()
        assert await page.evaluate("getSelection().toString()") == "first"


async def test_an_answer_that_the_server_left_is_kept_and_can_be_retried(chatting, expect, answered):
    async with chatting("on and " * 999, delay=0.02) as page:
        await page.say("Go")
        await expect(page.locator(".content")).to_contain_text("on and on")
        await page.stop_server()
        await expect(page.get_by_role("alert")).to_contain_text("connection to the server was lost")
        await expect(page.locator(".status")).to_contain_text("interrupted")
        await page.shoot("lost")
        shown = await page.locator(".content").inner_text()
        await page.start_server(Service(engine=page.service.engine, defaults={"max_tokens": 2}))
        await page.say("Next")
        await answered(page, 2)
        assert [text.strip() for text in said(page)] == ["Go", shown.strip(), "Next"]
        await page.get_by_role("button", name="Retry").click()
        await answered(page, 1)
        assert said(page) == ["Go"]


@pytest.mark.parametrize(("way", "sent"), [("Leave out older messages", 3), ("Go on in a new chat", 1)])
async def test_a_full_conversation_says_so_and_offers_a_way_on(chatting, expect, answered, way, sent):
    async with chatting(max_context=256) as page:
        await page.set_viewport_size({"width": 320, "height": 640})
        await page.say("LONG\n" * 300)
        await expect(page.get_by_role("alert")).to_contain_text("This message is too long")
        await expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
        await expect(page.locator("#prompt")).to_have_value("LONG\n" * 300)
        await page.shoot("long")
        for count in 1, 2:
            await page.say("X" * 98)
            await answered(page, count)
        await page.say("Hi")
        await expect(page.get_by_role("alert")).to_contain_text("This conversation is full")
        await page.shoot("full")
        await page.get_by_text(way).click()
        await expect(page.locator(".bubble").last).to_have_text("Hi")
        await expect(page.locator(".answer").last).to_contain_text("tokens in")
        assert len(said(page)) == sent


async def test_the_key_form_leaves_the_focus_to_a_sentence(chatting, expect):
    async with chatting() as page:
        await page.locator("#prompt").press_sequentially("Half a")
        await page.route("**/monitor", lambda route: route.fulfill(status=401))
        await expect(page.locator("#key")).to_be_visible()
        await page.keyboard.type(" sentence")
        await expect(page.locator("#prompt")).to_have_value("Half a sentence")
        await page.shoot("key")
