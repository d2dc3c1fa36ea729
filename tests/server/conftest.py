from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import httpx
import openai
import pytest

import strata
from strata.server.http.listen import listening
from strata.server.service import Service
from tests.support import scripted_worker
from tests.support.live_server import dictated_server


@pytest.fixture
def serve_nothing():
    """A live server on loopback whose model never finishes loading, with clients for it."""

    @asynccontextmanager
    async def serve_nothing():
        service = Service()
        async with AsyncExitStack() as stack:
            url = await stack.enter_async_context(listening(service, "127.0.0.1", 0))
            http = httpx.AsyncClient(base_url=url, timeout=60, trust_env=False)
            client = openai.AsyncOpenAI(
                base_url=f"{url}/v1",
                api_key="unused",
                max_retries=0,
                http_client=openai.DefaultAsyncHttpxClient(trust_env=False),
            )
            yield SimpleNamespace(
                service=service,
                port=http.base_url.port,
                http=await stack.enter_async_context(http),
                openai=await stack.enter_async_context(client),
            )

    return serve_nothing


@pytest.fixture
def serve(serve_nothing, tiny_gguf, monkeypatch, tmp_path):
    """The same with the real engine over scripted workers. Ids 0 to 255 are bytes."""

    @asynccontextmanager
    async def serve(*scripts, model=tiny_gguf, max_context=256, max_waiting=128, **options):
        workers = scripted_worker.install(monkeypatch, tmp_path, *scripts)
        async with (
            serve_nothing() as server,
            strata.Engine.open(model, max_context=max_context, max_waiting=max_waiting, **options) as engine,
        ):
            server.service.engine = server.engine = engine
            server.workers = workers
            yield server

    return serve


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with dictated_server(tmp_path_factory.mktemp("dictated")) as server:
        yield server


@pytest.fixture
def live(shared_server):
    """One server for a whole module, over a model with Flash-Next's markup that says what it is told."""
    shared_server.say("ok")
    shared_server.service.defaults = {}
    return shared_server
