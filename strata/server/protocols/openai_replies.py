"""What OpenAI's two completion protocols answer alike: the envelope, the stream, usage and errors."""

import time
from abc import abstractmethod
from collections.abc import Sequence

import strata
from strata.server.http.failures import Failure
from strata.server.http.streams import data_frame
from strata.server.protocols.fields import Json
from strata.server.protocols.openai_fields import SharedFields
from strata.server.protocols.replies import Writer, new_id

_END = b"data: [DONE]\n\n"


def error_body(failure: Failure) -> Json:
    kind = "server_error" if failure.status >= 500 else "invalid_request_error"
    if failure.status == 429:
        kind = "rate_limit_error"
    return {"error": {"message": failure.message, "type": kind, "param": None, "code": failure.code}}


def finish_reason(events: Sequence[strata.Event]) -> str | None:
    return events[-1].finish_reason if isinstance(events[-1], strata.Done) else None


def finite(logprob: float) -> float:
    """Bounds a log-probability from below.

    JSON has no infinity. OpenAI writes -9999 for a token that is all but impossible.
    """
    return max(logprob, -9999.0)


class ChoiceWriter(Writer):
    """Writes the envelope around the one choice of a completion."""

    def __init__(self, id_prefix: str, kind: str, engine: strata.Engine, fields: SharedFields) -> None:
        self._include_usage = bool(fields.stream_options.include_usage)
        self._head: Json = {
            "id": new_id(f"{id_prefix}-"),
            "object": kind,
            "created": int(time.time()),
            "model": engine.info.name,
        }
        if self._include_usage:
            self._head["usage"] = None

    @abstractmethod
    def choice(self, events: Sequence[strata.Event]) -> Json | None:
        """Writes the choice from all events of a reply, or one of a stream. None if they say nothing."""

    def whole(self, events: Sequence[strata.Event], done: strata.Done) -> Json:
        return self.enclosed([self.choice(events)], done)

    def frames(self, event: strata.Event) -> bytes:
        return self.chunks(self.choice([event]), event if isinstance(event, strata.Done) else None)

    def enclosed(self, choices: Sequence[Json | None], done: strata.Done) -> Json:
        """Writes an unstreamed reply of these choices."""
        return self._head | {"choices": choices, "usage": _usage(done), "timings": timings(done)}

    def chunks(self, choice: Json | None, done: strata.Done | None) -> bytes:
        """Writes a piece of a choice as a frame. `done` ends the stream."""
        chunks = [self._head | {"choices": [choice]}] if choice else []
        if done is None:
            return b"".join(map(data_frame, chunks))
        if self._include_usage:
            chunks.append(self._head | {"choices": [], "usage": _usage(done)})
        chunks[-1]["timings"] = timings(done)
        return b"".join(map(data_frame, chunks)) + _END

    def failed(self, failure: Failure) -> bytes:
        return data_frame(error_body(failure)) + _END


def _usage(done: strata.Done) -> Json:
    return {
        "prompt_tokens": done.prompt_tokens,
        "completion_tokens": done.completion_tokens,
        "total_tokens": done.prompt_tokens + done.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": done.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
    }


def timings(done: strata.Done) -> Json:
    """Writes a reply's timings under llama.cpp's names. Decode's rate leaves out the first token."""
    read = done.prompt_tokens - done.cached_tokens
    figures: Json = {"cache_n": done.cached_tokens, "prompt_n": read, "predicted_n": done.completion_tokens}
    for name, count, seconds in (
        ("prompt", read, done.prompt_seconds),
        ("predicted", max(done.completion_tokens - 1, 0), done.decode_seconds),
    ):
        figures[f"{name}_ms"] = 1000 * seconds
        figures[f"{name}_per_token_ms"] = 1000 * seconds / count if count else 0.0
        figures[f"{name}_per_second"] = count / seconds if seconds else 0.0
    return figures | {"draft_n": done.drafts_proposed, "draft_n_accepted": done.drafts_accepted}
