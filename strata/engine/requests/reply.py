"""Turns the steps of one request into its events, on their way from the supervisor to the caller."""

import asyncio
import logging
from collections import deque
from typing import Literal

from strata._activity import WindowTiming
from strata._errors import StrataError
from strata._types import Candidate, Done, Event, ExpertTraffic, PromptToken, Token
from strata.chat.parsing.calls import Piece
from strata.chat.parsing.stream import TextStream
from strata.engine.scheduling.request_state import RequestState, RequestUpdate
from strata.engine.workers.sums import sum_traffic
from strata.worker.messages import SampledToken, StepOutput

logger = logging.getLogger(__name__)

MOST_REPEATS = 256  # of one token in a row, after which a model is taken to be stuck


class Reply:
    """Turns one request's tokens into its events.

    The supervisor hands it tokens, the request's own task parses them, and the caller reads the events. So
    whatever goes wrong in a parser fails this request alone. Neither queue makes its writer wait: each holds
    at most a few entries for each token of the request.
    """

    def __init__(self, request: RequestState, prompt_text: TextStream, output: TextStream) -> None:
        self.request = request
        self.timings: list[WindowTiming] = []
        self._prompt_text = prompt_text
        self._output = output
        self._steps: asyncio.Queue[tuple[RequestUpdate, float, StepOutput] | BaseException] = asyncio.Queue()
        self._events: asyncio.Queue[Event | StrataError] = asyncio.Queue()
        self._pieces: deque[Piece] = deque()  # that no event has taken yet
        self._scored = self._generated = self._reasoned = 0
        self._last_token, self._repeats = -1, 0
        self._prompt_seconds = 0.0
        self._decode_seconds = 0.0
        self._kv_fetches = 0
        self._prompt_traffic = self._decode_traffic = ExpertTraffic()

    async def read(self) -> Event:
        """Returns the next event, or raises the error that ended the request."""
        event = await self._events.get()
        if isinstance(event, StrataError):
            raise event
        return event

    def fail(self, error: StrataError) -> None:
        """Ends the reply with an error, after the events of the tokens that it already has."""
        self._steps.put_nowait(error)

    def advance(self, step: RequestUpdate, seconds: float, step_output: StepOutput) -> bool:
        """Queues a step that took so long, and says whether the request has no more to do."""
        self._steps.put_nowait(self.request.grammar_error or (step, seconds, step_output))
        return self.request.grammar_error is not None or step.finish_reason is not None

    async def parse(self) -> None:
        """Makes events of the steps as they come. Returns after the last event, or after an error."""
        try:
            while not isinstance(queued := await self._steps.get(), BaseException):
                if self._add_step(*queued):
                    return
            self._events.put_nowait(_reported(queued))
        except Exception as error:
            self._events.put_nowait(_reported(error))

    def _add_step(self, step: RequestUpdate, seconds: float, step_output: StepOutput) -> bool:
        """Adds the events of a step, and says whether they were the last."""
        self._kv_fetches += step_output.kv_fetches
        if step_output.timing:
            self.timings.append(step_output.timing)
        if step.prompt:
            self._prompt_seconds += seconds
            self._prompt_traffic = sum_traffic(self._prompt_traffic, step_output.traffic)
        else:
            self._decode_seconds += seconds
            self._decode_traffic = sum_traffic(self._decode_traffic, step_output.traffic)

        if self.request.score_prompt and self._scored == 0:
            self._add_prompt_token(None, ())
        for sampled in step.scored:
            self._add_prompt_token(sampled.logprob, _candidates(sampled))
        reason = step.finish_reason
        for sampled in step.generated:
            self._add_token(sampled)
            if self._output.stopped or (self.request.stop_ids and self._repeats >= MOST_REPEATS):
                reason = "length"
                break
        if reason:
            self._finish(reason)
        return reason is not None

    def _add_token(self, sampled: SampledToken) -> None:
        self._generated += 1
        if self._output.parser.thinking:
            self._reasoned += 1
        self._repeats = self._repeats + 1 if sampled.token == self._last_token else 1
        self._last_token = sampled.token
        if sampled.token not in self.request.stop_ids:
            self._pieces += self._output.push(sampled.token)
        text = self._take_content()
        self._events.put_nowait(
            Token(id=sampled.token, text=text, logprob=sampled.logprob, top_logprobs=_candidates(sampled))
        )
        self._pass_events()

    def _finish(self, reason: Literal["stop", "length", "tool_calls"]) -> None:
        """Adds the events for what the parser still held back, and then `Done`."""
        output, text = self._output, ""
        self._pieces += output.flush(cut=reason == "length")
        while self._pieces:
            text += self._take_content()
        if output.is_cut_off:
            reason = "length"
        elif reason == "stop" and output.parser.unfinished and not output.stopped:
            reason = "length"  # the model ended its turn in the middle of a call
        elif reason == "stop" or output.stopped:
            reason = "tool_calls" if output.calls else "stop"
        done = Done(
            finish_reason=reason,
            stop_string=output.stop_string,
            text=text,
            prompt_tokens=len(self.request.prompt),
            completion_tokens=self._generated,
            reasoning_tokens=self._reasoned,
            prompt_seconds=self._prompt_seconds,
            decode_seconds=self._decode_seconds,
            traffic=sum_traffic(self._prompt_traffic, self._decode_traffic),
            decode_traffic=self._decode_traffic,
            kv_fetches=self._kv_fetches,
            cached_tokens=self.request.cached,
            drafts_proposed=self.request.proposed,
            drafts_accepted=self.request.accepted,
        )
        self._events.put_nowait(done)

    def _pass_events(self) -> None:
        """Passes on the parsed events that come before the next content."""
        while self._pieces and not isinstance(event := self._pieces[0], str):
            self._events.put_nowait(event)
            self._pieces.popleft()

    def _take_content(self) -> str:
        """Returns the next run of content, after passing on the events that come before it."""
        self._pass_events()
        text = ""
        while self._pieces and isinstance(piece := self._pieces[0], str):
            text += piece
            self._pieces.popleft()
        return text

    def _add_prompt_token(self, logprob: float | None, top: tuple[Candidate, ...]) -> None:
        token = self.request.prompt.ids[self._scored]
        self._scored += 1
        pieces = self._prompt_text.push(token)
        if self._scored == len(self.request.prompt):
            pieces += self._prompt_text.flush()
        text = "".join(map(str, pieces))
        self._events.put_nowait(PromptToken(id=token, text=text, logprob=logprob, top_logprobs=top))


def _reported(error: BaseException) -> StrataError:
    """Returns what the caller is told of an error. One not raised on purpose is a bug, and is logged."""
    if isinstance(error, StrataError):
        return error
    logger.error("a request failed on an internal error", exc_info=error)
    return StrataError(
        f"the request failed on an internal error ({type(error).__name__}); the log has the details"
    )


def _candidates(sampled: SampledToken) -> tuple[Candidate, ...]:
    return tuple(Candidate(id=token, logprob=logprob) for token, logprob in sampled.top)
