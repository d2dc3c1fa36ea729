"""Loads one of the listed models at a time, as requests ask for them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import NoReturn

import strata
from strata._deadlines import move_on_after
from strata._options import SERVERS_MAX_WAITING
from strata._tasks import alongside
from strata.server.turns import Turns, Wish

_log = logging.getLogger(__name__)

WAIT_SECONDS = 1800.0

_Ticket = asyncio.Future[strata.StrataError | None]  # resolved when its request may go on, or is refused
Opener = Callable[[str], AbstractAsyncContextManager[strata.Engine]]


class Switcher:
    """Owns the engine, through `run`. `names` are the listed models, of which the first is loaded first."""

    def __init__(self, names: Sequence[str], opener: Opener, most_waiting: int = SERVERS_MAX_WAITING) -> None:
        self.names = list(names)
        self.loading: str | None = names[0]
        self.infos: dict[str, strata.ModelInfo] = {}  # of those that have been loaded
        self._opener = opener
        self._most_waiting = most_waiting
        self._turns = Turns[_Ticket](names[0])
        self._changed = asyncio.Event()

    @property
    def loaded(self) -> str | None:
        return self._turns.loaded

    @property
    def usual(self) -> str:
        """The model that a request gets if it names none that is listed."""
        return self._turns.usual

    def shown(self, name: str) -> str:
        """Returns the name by which clients know a model. One that was given by its path has another."""
        return self.infos[name].name if name in self.infos else name

    def listed(self, shown: object) -> str | None:
        """Returns the one of `names` that a client means, if any."""
        wanted = shown.lower() if isinstance(shown, str) else None
        return next((name for name in self.names if self.shown(name).lower() == wanted), None)

    @asynccontextmanager
    async def turn(self, wish: Wish) -> AsyncIterator[None]:
        """Waits until a wish is met. Within the block, a model that was wished for stays loaded."""
        if len(self._turns.waiting) >= self._most_waiting:
            raise strata.BusyError(f"{self._most_waiting} requests wait for another model; try again later")
        ticket: _Ticket = asyncio.get_running_loop().create_future()
        self._resolve(self._turns.arrive(ticket, wish))
        try:
            if not ticket.done():
                with move_on_after(WAIT_SECONDS):
                    await asyncio.wait([ticket])
            if not ticket.done():
                raise strata.DeviceError(
                    f"the model was not ready within {WAIT_SECONDS / 60:g} minutes; try again"
                )
            if error := ticket.result():
                raise strata.ModelError(str(error))
            yield
        finally:
            self._resolve(self._turns.leave(ticket))

    async def run(self) -> NoReturn:
        """Loads and unloads until it is cancelled. Raises if the first model fails, or if an engine dies."""
        name, is_first = self.names[0], True
        while True:
            has_loaded, self.loading = False, name
            try:
                async with self._opener(name) as engine, alongside(lambda: _raise_once_closed(engine)):
                    has_loaded, self.loading, self.infos[name] = True, None, engine.info
                    self._resolve(self._turns.switched(name))
                    await self._due()
                    _log.info("unloading %s", self.shown(name))
            except strata.StrataError as error:
                if has_loaded or is_first:
                    raise
                _log.error("cannot load %s: %s", name, error)
                self._resolve(
                    self._turns.failed(name), strata.ModelError(f"cannot load {self.shown(name)}: {error}")
                )
            is_first, self.loading = False, None
            self._resolve(self._turns.switched(None))
            name = str(await self._due())

    async def _due(self) -> Wish:
        while (wish := self._turns.begin_switch()) is None:
            self._changed.clear()
            await self._changed.wait()
        return wish

    def _resolve(self, tickets: Iterable[_Ticket], error: strata.StrataError | None = None) -> None:
        for ticket in tickets:
            ticket.set_result(error)
        self._changed.set()


async def _raise_once_closed(engine: strata.Engine) -> NoReturn:
    """Only a new process can serve again, so this ends ours, and whatever supervises it may start one."""
    await engine.wait_closed()
    raise strata.DeviceError(engine.status.reason or "the engine stopped")
