"""`strata-serve` opens the port, loads the model, and answers until it is told to stop."""

import argparse
import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import strata
from strata._deadlines import move_on_after
from strata._options import SERVERS_MAX_WAITING, EngineOptions
from strata._tasks import alongside, in_thread
from strata.cli.console import say, times_in_log, warn_unless_thinking
from strata.cli.flags import engine_options, reply_options
from strata.cli.progress import open_engine
from strata.cli.signals import Interrupted, run_until_signal
from strata.server.http.access import Access
from strata.server.http.listen import listening
from strata.server.monitoring.prompt_log import log_long_prompts
from strata.server.service import Service
from strata.server.switching import Switcher

_log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> None:
    for other in args.others:  # a slip in its settings should not wait for the first request
        try:
            EngineOptions(other.model, **engine_options(other))
        except strata.OptionError as error:
            raise strata.OptionError(f"for the model {other.alias}, {error}") from None
    service = Service()
    with suppress(Interrupted), times_in_log():  # a signal is how a server is meant to end
        run_until_signal(partial(_serve, args, service), partial(_drain, service, args.drain_timeout))


async def _drain(service: Service, seconds: float) -> None:
    """Waits up to `seconds` for the open requests to end, and takes no new ones."""
    if service.open_requests:
        say(f"stopping once the open requests have ended, or in {seconds:g} s")
    with move_on_after(seconds):
        await service.drain()


async def _serve(args: argparse.Namespace, service: Service) -> None:
    """Listens first, so that `/health` answers while the model loads, and then serves until cancelled."""
    asyncio.get_running_loop().set_exception_handler(_unless_cancelled)
    access = Access(
        keys=tuple(args.api_key), allowed_hosts=tuple(args.allowed_host), cors_origins=tuple(args.cors_origin)
    )
    # A model without an alias has no name until its file has been read, and is listed as it was given.
    models = {each.alias or each.model: each for each in (args, *args.others)}
    async with listening(service, args.host, args.port, access) as url:
        most_waiting = args.max_waiting or SERVERS_MAX_WAITING
        service.switcher = Switcher(
            list(models), lambda name: _opened(models[name], service, url), most_waiting
        )
        await service.switcher.run()


@asynccontextmanager
async def _opened(args: argparse.Namespace, service: Service, url: str) -> AsyncIterator[strata.Engine]:
    """Loads one model, and makes it the service's."""

    def advance(progress: strata.LoadProgress) -> None:
        if not progress.total:
            return
        # Said no earlier, so that a model that cannot be loaded gets its one line and nothing else.
        if service.progress is None and service.engine is None:
            say(f"listening on {url} while the model loads")
        service.progress = progress

    service.progress, options = None, {"max_waiting": SERVERS_MAX_WAITING} | engine_options(args)
    async with (
        open_engine(args.model, options, advance) as engine,
        alongside(partial(log_long_prompts, engine)),
    ):
        warn_unless_thinking(engine.info, reply_options(args))
        if engine.info.memory.experts_on_disk:
            await in_thread(partial(_warn_of_disk, engine.info, args.ple_gguf))
        service.engine, service.defaults = engine, reply_options(args)
        for line in service.describe_sampling():
            say(line)
        say(f"ready: serving {engine.info.name} at {url}/v1")
        yield engine


def _warn_of_disk(info: strata.ModelInfo, ple_gguf: str | None) -> None:
    from strata.cli.plan import workload_of
    from strata.estimate.verdict import verdict
    from strata.weights.gguf_files.model_file import open_model
    from strata.weights.hub.resolve import local_path

    with suppress(strata.ModelError):  # the file has just been replaced, which the engine will report
        work = workload_of(open_model(info.path, ple_gguf and local_path(ple_gguf)))
        _log.warning("some experts are read from disk. %s", " ".join(verdict(info.memory, work)))


def _unless_cancelled(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Logs a loop's error, unless it is only a connection that was cut off at shutdown."""
    if not isinstance(context.get("exception"), asyncio.CancelledError):
        loop.default_exception_handler(context)
