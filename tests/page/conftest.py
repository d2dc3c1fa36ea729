"""The page in headless Chromium. Screenshots are left in each test's temporary folder."""

from contextlib import AsyncExitStack, asynccontextmanager

import pytest

import strata
from strata.server.http.listen import listening
from strata.server.service import Service
from tests.support import chat_models, scripted_worker
from tests.support.browser import launch_options
from tests.support.scripted_worker import Script

WIDE, NARROW = {"width": 1360, "height": 900}, {"width": 320, "height": 640}


@pytest.fixture
def expect():
    from playwright.async_api import expect  # not at the top: only the `verify` extra has it

    expect.set_options(timeout=30_000)
    return expect


@pytest.fixture
def browse(tmp_path, expect):
    """Serves `service` and opens its page, which must raise no error and ask no other server."""
    from playwright.async_api import async_playwright

    @asynccontextmanager
    async def browse(service, access=None):
        async with AsyncExitStack() as server, async_playwright() as playwright:
            url = await server.enter_async_context(listening(service, "127.0.0.1", 0, access))
            browser = await playwright.chromium.launch(**launch_options())
            context = await browser.new_context(viewport=WIDE, permissions=["clipboard-read"])
            page = await context.new_page()
            errors, said, requests = [], [], []
            page.on("pageerror", lambda error: errors.append(error))
            page.on("console", lambda message: said.append(message.text))
            page.on("request", lambda request: requests.append(request))
            page.chats = lambda: [
                each.post_data_json for each in requests if each.url.endswith("/completions")
            ]

            async def shoot(name):
                for size, viewport in ("narrow", NARROW), ("wide", WIDE):
                    await page.set_viewport_size(viewport)
                    for scheme in "dark", "light":
                        await page.emulate_media(color_scheme=scheme)
                        await page.screenshot(path=tmp_path / f"{name}-{size}-{scheme}.png", full_page=True)
                    assert await page.evaluate("document.documentElement.scrollWidth") == viewport["width"]
                    await expect(page.locator("#send:visible, #stop:visible")).to_be_in_viewport(ratio=1)

            async def say(text):
                await page.locator("#prompt").fill(text)
                await page.keyboard.press("Enter")

            async def start_server(service):
                await server.enter_async_context(listening(service, "127.0.0.1", int(url.rpartition(":")[2])))

            page.shoot, page.say, page.stop_server, page.start_server = (
                shoot,
                say,
                server.aclose,
                start_server,
            )
            await page.goto(url)
            yield page
            await browser.close()
        assert errors == []
        assert [text for text in said if not text.startswith("Failed to load resource")] == []
        assert all(request.url.startswith((f"{url}/", "data:")) for request in requests)

    return browse


@pytest.fixture
def chatting(browse, monkeypatch, tmp_path):
    """The page over a model that always gives one reply."""

    @asynccontextmanager
    async def chatting(reply="ok", max_context=8192, **script):
        scripted_worker.install(
            monkeypatch, tmp_path, Script(tokens=[*reply.encode(), chat_models.END], **script)
        )
        model = chat_models.write(tmp_path, "plain")
        async with strata.Engine.open(model, max_context=max_context, spec=0) as engine:
            service = Service(engine=engine)
            async with browse(service) as page:
                page.service = service
                yield page

    return chatting
