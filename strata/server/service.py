"""Holds what all routes share: the engine once it has loaded, the server's defaults, and its metrics."""

import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import anyio
from starlette.exceptions import HTTPException
from starlette.requests import Request

import strata
from strata.server.http.streams import while_connected
from strata.server.monitoring.metrics import Metrics
from strata.server.monitoring.timing import Timeline, timed
from strata.server.page.renderer import Renderer
from strata.server.stored_responses import StoredResponses
from strata.server.switching import Switcher
from strata.server.turns import Special

HOLDS = "strata.holds"  # where a request's scope has the exit stack of what it holds until it ends

_KEPT_TIMELINES = 8
_NO_EFFORT = ("none", "minimal")


@dataclass
class Service:
    """A server's state, through which every route reaches the engine.

    The port opens before the model loads. Whoever loads it fills in `progress`, then `engine`. Where a
    `switcher` has unloaded that, it stays here, closed, until the next has loaded.
    """

    engine: strata.Engine | None = None
    switcher: Switcher | None = None
    progress: strata.LoadProgress | None = None
    started_at: int = field(default_factory=lambda: int(time.time()))
    defaults: strata.Chat = field(default_factory=strata.Chat)  # for what a request leaves open
    stored_responses: StoredResponses = field(default_factory=StoredResponses)
    renderer: Renderer = field(default_factory=Renderer)  # which `listening` closes
    open_requests: int = 0
    recent: deque[Timeline] = field(default_factory=lambda: deque(maxlen=_KEPT_TIMELINES))  # oldest first
    _drained: anyio.Event | None = None  # once it is stopping

    def __post_init__(self) -> None:
        self.metrics = Metrics(lambda: self.state()[0], lambda: self.engine)

    def reads_images(self) -> bool:
        """Says whether a request might be for a model that reads images."""
        return self.engine is not None and (self.engine.info.vision or len(self.model_names()) > 1)

    def model_names(self) -> list[str]:
        """The names of the listed models. The first is that which any other name gets."""
        if (switcher := self.switcher) is None or self.engine is None:
            return [self.require_engine().info.name]
        return [switcher.shown(name) for name in dict.fromkeys([switcher.usual, *switcher.names])]

    async def take_turn(self, request: Request, model: object, *, generates: bool = True) -> strata.Engine:
        """Returns the engine of the model that a request names, which stays loaded until the request ends.

        Its body must have been read. One that only needs a tokenizer does not load the usual model again.
        """
        self.require_engine()
        if (switcher := self.switcher) is not None:
            wish = switcher.listed(model) or Special.ANY
            if generates or wish not in (Special.ANY, switcher.usual):
                holds: AsyncExitStack = request.scope[HOLDS]
                async with while_connected(request.receive):
                    await holds.enter_async_context(switcher.turn(wish))
        assert self.engine
        return self.engine

    @contextmanager
    def answering(self) -> Iterator[None]:
        """Counts a request as open for the length of the block."""
        self.open_requests += 1
        try:
            yield
        finally:
            self.open_requests -= 1
            if self._drained and not self.open_requests:
                self._drained.set()

    async def drain(self) -> None:
        """Refuses new requests from now on, and returns when none is open."""
        self._drained = anyio.Event()
        if self.open_requests:
            await self._drained.wait()

    def state(self) -> tuple[str, str]:
        """Returns `loading`, `stopping` or one of the engine's states, and the reason for it."""
        if self._drained:
            return "stopping", "open requests are being finished"
        if self.engine is not None and self.switcher and self.switcher.loaded is None:
            if name := self.switcher.loading:
                return "unloaded", f"loading {self.switcher.shown(name)}: {self._loaded_so_far()}"
            return "unloaded", "the next request loads a model"
        if self.engine is not None:
            status = self.engine.status
            if status.state == "unloaded":
                wanted = self.engine.activity.waiting
                return status.state, "loading again" if wanted else "idle; the next request loads the model"
            return status.state, status.reason
        return "loading", self._loaded_so_far()

    def _loaded_so_far(self) -> str:
        if self.progress is None or not self.progress.total:
            return "starting"
        return f"{self.progress.stage} {self.progress.done / self.progress.total:.0%}"

    def chat(
        self, messages: Sequence[Mapping[str, Any]], options: strata.Chat, *, owner: str
    ) -> strata.Generation:
        """Starts a timed chat, with the server's defaults for what `options` leave open.

        `owner` stands for the request's API key, to which its cached conversation is private.
        """
        filled = _private(owner, self._filled(options, strata.Chat))
        return self._timed(self.require_engine().chat(messages, **filled))

    def generate(
        self, prompt: str | Sequence[int], sampling: strata.Sampling, *, owner: str
    ) -> strata.Generation:
        """Starts a timed text completion, with the server's defaults for what the request leaves open."""
        filled = _private(owner, self._filled(sampling, strata.Sampling))
        return self._timed(self.require_engine().generate(prompt, **filled))

    async def tokenize_chat(
        self, messages: Sequence[Mapping[str, Any]], options: strata.Chat, *, owner: str
    ) -> list[int]:
        """Returns the ids of the prompt that `chat` would read."""
        filled = _private(owner, self._filled(options, strata.Chat))
        return await self.require_engine().tokenize_chat(messages, **filled)

    def sampling(self, *, thinks: bool | None = None) -> dict[str, float]:
        """The sampling of a chat that sets none: the flags' values, and otherwise the model's.

        Without `thinks`, it is that of a chat that also leaves the thinking to the flags and the template.
        """
        info = self.require_engine().info
        effort, budget = self.defaults.get("reasoning_effort"), self.defaults.get("reasoning_budget")
        if thinks is None and (effort is not None or budget is not None):
            thinks = effort not in _NO_EFFORT and budget != 0
        if thinks is None or not info.thinks:
            own = info.sampling
        else:
            own = info.sampling_with_thinking if thinks else info.sampling_without_thinking
        flags: Mapping[str, Any] = self.defaults
        return {name: flags.get(name, value) for name, value in asdict(own).items()}

    def describe_sampling(self) -> list[str]:
        """The sampling that is in force, as lines for the log."""
        with_thinking, without = (
            " ".join(f"{name}={value:g}" for name, value in self.sampling(thinks=thinks).items())
            for thinks in (True, False)
        )
        if with_thinking == without:
            return [f"sampling: {without}"]
        return [f"sampling with thinking: {with_thinking}", f"sampling without thinking: {without}"]

    def _filled(self, options: Mapping[str, Any], kind: type) -> dict[str, Any]:
        defaults = {name: value for name, value in self.defaults.items() if name in kind.__annotations__}
        asked = {name: value for name, value in options.items() if value is not None}
        # Either option can turn thinking off, whatever the other says.
        if "reasoning_effort" in asked and defaults.get("reasoning_budget") == 0:
            del defaults["reasoning_budget"]
        if "reasoning_budget" in asked and defaults.get("reasoning_effort") in _NO_EFFORT:
            del defaults["reasoning_effort"]
        return defaults | asked

    def _timed(self, generation: strata.Generation) -> strata.Generation:
        requests = self.metrics.requests(self.require_engine())

        def end(timeline: Timeline) -> None:
            requests.end(timeline)
            self.recent.append(timeline)

        return timed(generation, requests.gap, end)

    def require_engine(self) -> strata.Engine:
        """Returns the engine, or raises a 503 while the model loads or the server stops."""
        if self._drained:
            raise HTTPException(503, "the server is stopping; try again once it is back")
        if self.engine is None:
            _, reason = self.state()
            raise HTTPException(503, f"the model is loading ({reason}); try again once it has loaded")
        return self.engine


def _private(owner: str, options: dict[str, Any]) -> dict[str, Any]:
    """Salts the cache with the request's key. An owner has no colon, so no salt can pass for one."""
    return options | {"cache_salt": f"{owner}:{options.get('cache_salt', '')}"}
