"""A request as the scheduler sees it: what was asked for, its phase, and how far it has come."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, NamedTuple, Protocol

from strata.engine.scheduling.prompt import Prompt, Tokens
from strata.worker.draft_policy import Chain
from strata.worker.messages import SampledToken, Sampler, Timing

FinishReason = Literal["stop", "length"]


class RequestPhase(Enum):
    """Where a request is in its life. It holds a sequence and pages in the three middle phases.

    A request cannot give those up at once, since the device may still be working on it, and what it has
    computed is worth saving. PREEMPTING and FINISHING last until both are done.
    """

    WAITING = auto()
    RUNNING = auto()
    PREEMPTING = auto()
    FINISHING = auto()
    FINISHED = auto()


# For each phase, those that may follow it.
TRANSITIONS = {
    RequestPhase.WAITING: {
        RequestPhase.RUNNING,  # admitted
        RequestPhase.FINISHED,  # cancelled
    },
    RequestPhase.RUNNING: {
        RequestPhase.PREEMPTING,  # older requests need its pages
        RequestPhase.FINISHING,  # complete or cancelled
        RequestPhase.WAITING,  # the device's state was lost
    },
    RequestPhase.PREEMPTING: {
        RequestPhase.WAITING,  # its pages are released
        RequestPhase.FINISHING,  # cancelled, or completed by a window that was in flight
    },
    RequestPhase.FINISHING: {
        RequestPhase.FINISHED,  # its pages are released
    },
    RequestPhase.FINISHED: set(),
}


class Span(NamedTuple):
    """Positions of a prompt that were computed as one chunk, or else by an earlier turn's decode steps."""

    start: int
    end: int
    is_chunk: bool = True


class GrammarMatcher(Protocol):
    """Follows a request's output and says which tokens may come next. See `strata.chat.grammars.masker`."""

    @property
    def is_spent(self) -> bool:
        """Whether it will never forbid a token again."""

    def masks(self, drafts: Sequence[int]) -> list[bytes | None]:
        """Returns a mask for the next token, and one for the token after each draft that is allowed."""

    def advance(self, tokens: Sequence[int]) -> None:
        """Takes note of tokens that were added to the output."""


@dataclass(eq=False, kw_only=True)
class RequestState:
    """A validated request with its phase and its progress, which change only through its methods.

    Its pages and its cache entry belong to the `CacheManager`, and its faults to the `RetryPolicy`.
    """

    prompt: Prompt
    max_tokens: int  # fits in the context
    sampler: Sampler
    mask: bytes | None = None  # the tokens that it may generate, where no grammar says otherwise
    grammar: GrammarMatcher | None = None  # has followed all of the output
    stop_ids: frozenset[int] = frozenset()
    score_prompt: bool = False
    timing: Timing = None
    turns: list[int] = field(default_factory=list)  # the positions in the prompt at which a turn begins
    cache_prompt: bool = True  # whether it uses the prefix cache at all
    cache_salt: bytes = b""  # it shares cached prefixes only with requests that have the same salt

    phase: RequestPhase = field(default=RequestPhase.WAITING, init=False)
    tokens: Tokens = field(init=False)  # the prompt, then the committed output
    grammar_error: BaseException | None = field(default=None, init=False)  # fails this request alone

    # Progress, in tokens. `computed` and `scheduled` go back when it is admitted again.
    cached: int = field(default=0, init=False)  # found in the prefix cache at its first admission
    computed: int = field(default=0, init=False)  # whose keys and values the device has
    scheduled: int = field(default=0, init=False)  # those, and the tokens in flight that are not drafts
    furthest: int = field(default=0, init=False)  # the most that `computed` has been
    scored: int = field(default=0, init=False)  # of the prompt, whose log-probabilities have been reported
    steps_in_flight: int = field(default=0, init=False)  # chunks and decode steps that await their answer
    # How its prompt has been computed, rising. What a fault undoes is repeated so, and gets the same bits.
    spans: list[Span] = field(default_factory=list, init=False)

    # Speculation. `Drafts` keeps `chains` up to date: each drafter's guesses at what follows `tokens`.
    chains: list[Chain] = field(default_factory=list, init=False)
    proposed: int = field(default=0, init=False)
    accepted: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        self.tokens = Tokens(self.prompt.ids, self.prompt.media)

    @property
    def output(self) -> list[int]:
        return self.tokens.between(len(self.prompt), len(self.tokens))

    @property
    def remaining(self) -> int:
        """The number of tokens that it may still generate."""
        return len(self.prompt) + self.max_tokens - len(self.tokens)

    @property
    def most_cached(self) -> int:
        """How much of its prompt may come from a cache. The last token is needed for its logits."""
        return 0 if self.score_prompt else len(self.prompt) - 1

    @property
    def ended(self) -> bool:
        """Whether it is complete or cancelled. It may still hold its pages."""
        return self.phase in (RequestPhase.FINISHING, RequestPhase.FINISHED)

    @property
    def needs_chunk(self) -> bool:
        """Whether its next positions are computed as a chunk, rather than by decode steps."""
        if self.scheduled >= len(self.prompt):
            return False
        span = self.span_at(self.scheduled)
        return span is None or span.is_chunk

    def span_at(self, position: int) -> Span | None:
        return next((span for span in self.spans if span.start <= position < span.end), None)

    def note_chunk(self, start: int, end: int) -> None:
        """Adds a chunk to `spans`, unless it is being computed again."""
        if not self.spans or start >= self.spans[-1].end:
            self.spans.append(Span(start, end))

    def inherit(self, earlier: "RequestState", saved: int) -> None:
        """Takes all that an earlier turn has computed as cached, of which so many tokens are `saved` yet."""
        end = earlier.scheduled
        spans = [*earlier.spans, Span(len(earlier.prompt), end, is_chunk=False)]
        clipped = (span._replace(end=min(span.end, end)) for span in spans)
        self.spans = [span for span in clipped if span.end > max(span.start, saved)]
        self.credit_cached(end)

    def move_to(self, phase: RequestPhase) -> None:
        """Changes its phase along one of the `TRANSITIONS`."""
        assert phase in TRANSITIONS[self.phase], f"a request cannot go from {self.phase} to {phase}"
        self.phase = phase

    def credit_cached(self, count: int) -> None:
        """Notes that its first `count` tokens come from the prefix cache."""
        self.cached = count
        self.furthest = max(self.furthest, count)

    def admit(self, position: int) -> None:
        """Starts it running on a device that has its first `position` tokens."""
        self.move_to(RequestPhase.RUNNING)
        self.computed = self.scheduled = position
        self.steps_in_flight = 0

    def schedule(self, count: int) -> None:
        """Notes a step that is to compute its next `count` tokens, drafts aside."""
        self.scheduled += count
        self.steps_in_flight += 1

    def commit(self, count: int, ids: list[int], *, scored: int, drafted: int) -> FinishReason | None:
        """Takes the answer to its oldest step in flight, and returns why it is complete, if it is.

        The step was scheduled with `count` tokens and generated `ids`, of which only the last may be a stop
        token. All but that last one were drafts that stood.
        """
        accepted = max(len(ids) - 1, 0)
        self.steps_in_flight -= 1
        self.computed += count + accepted
        self.scheduled += accepted
        self.furthest = max(self.furthest, self.computed)
        self.scored += scored
        self.proposed += drafted
        self.accepted += accepted
        self.tokens.extend(ids)
        if ids and ids[-1] in self.stop_ids:
            return "stop"
        if self.computed >= len(self.prompt) and not self.remaining:
            return "length"
        if ids:
            self.advance_grammar(ids)
        return None

    def masks(self, drafts: Sequence[int] = ()) -> list[bytes | None]:
        """Returns a mask for the next token, and one for the token after each draft that is allowed."""
        masks: list[bytes | None] = [None] * (1 + len(drafts))
        if self.grammar:
            with self._containing_grammar():
                masks = self.grammar.masks(drafts)
        return [mask or self.mask for mask in masks]

    def advance_grammar(self, tokens: Sequence[int]) -> None:
        """Tells its grammar of new output, and drops a grammar that forbids nothing any more."""
        if self.grammar:
            with self._containing_grammar():
                self.grammar.advance(tokens)
                if self.grammar.is_spent:
                    self.grammar = None

    @contextmanager
    def _containing_grammar(self) -> Iterator[None]:
        """Keeps what its grammar raises for this request, since the scheduler serves all the others too."""
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in llguidance's Rust is no Exception
            self.grammar, self.grammar_error = None, error


@dataclass(frozen=True, slots=True)
class RequestUpdate:
    """What one prompt chunk or decode step did for one request."""

    request: RequestState
    prompt: bool  # whether it was a prompt chunk
    scored: list[SampledToken]  # the next tokens of the prompt, with their log-probabilities
    generated: list[SampledToken]
    finish_reason: FinishReason | None
