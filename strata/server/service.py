"""What the routes share: the engine, once it has loaded."""

import time
from dataclasses import dataclass, field

from starlette.exceptions import HTTPException

import strata


@dataclass
class Service:
    """The port opens before the model loads. Whoever loads it fills in `progress`, then `engine`."""

    engine: strata.Engine | None = None
    progress: strata.LoadProgress | None = None
    started_at: int = field(default_factory=lambda: int(time.time()))

    def state(self) -> tuple[str, str]:
        """`loading` or one of the engine's states, and the reason for it."""
        if self.engine is not None:
            return self.engine.status.state, self.engine.status.reason
        if self.progress is None or not self.progress.total:
            return "loading", "starting"
        return "loading", f"{self.progress.stage} {self.progress.done / self.progress.total:.0%}"

    def require_engine(self) -> strata.Engine:
        if self.engine is None:
            _, reason = self.state()
            raise HTTPException(503, f"the model is loading ({reason}); try again when /health gives 200")
        return self.engine
