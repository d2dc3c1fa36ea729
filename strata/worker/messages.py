"""What the engine and a worker say to each other.

The engine sends `WorkerLaunch`, and gets `Planned`, any number of `Loading`, and `Ready`.
Then it sends one `Window` at a time, and gets any number of `Beat` and a `StepOutput`. A window with a lease
gets further answers, for as long as each says `continues`; a `Recall` ends them early, and under a grammar
each of them is answered with `Masks`. The stages of a split pass a lease's steps round as a `Relay`. The
worker takes an `Expect` at any time, and does not answer it. It exits after `Failed`, which may come at any
time, and after `Planned` or `Surveyed` if that was the goal.
"""

import math
from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec.structs import replace

from strata._activity import WindowTiming
from strata._errors import Causes
from strata._model import MemoryPlan
from strata._types import ExpertTraffic
from strata.worker.chunks import ChunkCosts
from strata.worker.draft_policy import Chain, DraftPolicy
from strata.worker.launch import WorkerLaunch

PAGE_TOKENS = 64
MAX_DECODE_ROWS = 8
MAX_TOP_LOGPROBS = 20
MAX_BIASES = 300
LOOK_BACK = 7  # enough for the longest n-gram
MAX_EXPECTED = 1024  # tokens; a drive needs longer for their rows than a request takes to prepare
LEAST_AUTO_CONTEXT = 4096  # tokens; a worker chooses fewer only for a model that has no more

Timing = Literal["window", "kernels"] | None  # how finely a window is timed
Guesses = list[list[tuple[int, float]]]  # for each segment, the draft layer's tokens and their probabilities


class ImageRow(msgspec.Struct, array_like=True, frozen=True):
    """A row of a segment whose embedding is an image's."""

    row: int
    line: int  # this and the next are 0 if the model's rope has one axis
    column: int
    place: int  # in the memory for images' rows


class ImageRows(msgspec.Struct, array_like=True, frozen=True):
    """What a chunk with images has besides its tokens."""

    rope_positions: list[int]  # of all its rows
    rows: list[ImageRow]


class Encoding(msgspec.Struct, array_like=True, frozen=True):
    """Has the first stage's vision tower encode an image file, which the engine has found usable."""

    data: bytes
    places: list[int]  # for its rows, each below Ready.image_rows
    position: int  # of its first, for reports


class Segment(msgspec.Struct, array_like=True, frozen=True):
    """Consecutive tokens of one sequence."""

    sequence: int  # below WorkerLaunch.sequences
    start: int  # position of tokens[0]
    tokens: list[int]
    first_page: int  # the sequence's page table changes from this entry on...
    pages: list[int]  # ...to these pages, each below Ready.pages. Usually empty
    earlier: list[int] = []  # the last LOOK_BACK tokens before these, or all of them
    upcoming: list[int] = []  # the prompt's tokens that are likely to come next, to read ahead for
    drafted: int = 0  # how many of the last tokens are drafts. They and the token before them are sampled
    ahead: int = 0  # the guesses that the draft layer is to make afterwards. Their pages are in the table
    rope_lag: int = 0  # by which rope positions lie below positions, since an image takes fewer of them
    images: ImageRows | None = None  # in a prompt chunk, which has no other segment

    @property
    def first_draft(self) -> int:
        """The position of its first draft, or without drafts the position after its last token."""
        return self.start + len(self.tokens) - self.drafted

    @property
    def drafts(self) -> list[int]:
        return self.tokens[len(self.tokens) - self.drafted :]


class Sampler(msgspec.Struct, array_like=True, frozen=True):
    """How to choose a token. The defaults take the best one."""

    temperature: float = 0.0
    top_k: int = 0  # 0: all
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # 64 bits, unsigned
    repetition_penalty: float = 1.0  # on the prompt and the output
    presence_penalty: float = 0.0  # on the output
    frequency_penalty: float = 0.0  # on the output
    prompt_length: int = 0  # where the output starts
    biases: list[tuple[int, float]] = []  # (token, added to its logit); distinct tokens
    top_logprobs: int = 0


class SampleRequest(msgspec.Struct, array_like=True, frozen=True):
    """Asks for the token that follows one row of a window."""

    row: int  # counted through all segments
    sampler: Sampler
    forced: int | None = None  # score this token instead of choosing one
    mask: bytes | None = None  # bit t % 8 of byte t // 8 is set if token t is allowed


class SampledToken(msgspec.Struct, array_like=True, frozen=True):
    """The answer to a `SampleRequest`."""

    token: int
    logprob: float  # of the model's own distribution, before penalties and temperature
    top: list[tuple[int, float]]  # the likeliest tokens, with their log-probabilities


class Transfer(msgspec.Struct, array_like=True, frozen=True):
    """Saves part of a sequence to units of the prefix cache's memory, or restores it from them.

    A restore ends before its window runs. A save may go on beside later windows.
    """

    id: int  # which the first answer after its end acknowledges
    restore: bool
    sequence: int
    position: int  # the tokens that the sequence has read
    pages: list[int]
    page_units: list[int]  # one for each of `pages`
    state_units: list[int]  # for its recurrent state, if the model has one. Their count fixes a unit's size
    # A sequence in which the state lies until the transfer ends, or a window uses that sequence. A save
    # copies it there and takes its time, and a restore, for which that is `sequence`, has no state to bring.
    state_in: int | None = None


class StateCopy(msgspec.Struct, array_like=True, frozen=True):
    """Copies one sequence's recurrent state to another, on the device."""

    source: int
    target: int


def unit_bytes(page_bytes: int, state_bytes: int, state_units: int) -> int:
    """Returns what one stage keeps in a unit of the prefix cache: a page, or one part of a state."""
    return max(page_bytes, math.ceil(state_bytes / max(state_units, 1)))


class Lease(msgspec.Struct, frozen=True):
    """The right to run further decode steps unasked, each on the tokens just sampled and on new drafts.

    A stop token or a `Recall` ends it, and a worker may give it up after any step. Its lists have an entry
    for each segment.
    """

    steps: int
    ends: list[int]  # the position that no row may reach. The table has pages up to it, and for guesses
    ahead: list[int]  # as in Segment
    repeats: list[Chain]  # what repeated text predicts after the window's first token
    policy: DraftPolicy = DraftPolicy()
    masked: bool = False  # whether each step's head waits for `Masks`
    overlaps: bool = False  # whether a split's earlier stages may begin a provisional step
    spare: int | None = None  # the sequence that keeps a recurrent state from before such a step

    def repeats_after(self, accepted: Sequence[list[int]]) -> list[Chain]:
        """Returns what is left of the repeats once these tokens have come. One that they contradict ends."""
        return [
            repeat[len(own) :] if [guess.token for guess in repeat[: len(own)]] == own else []
            for repeat, own in zip(self.repeats, accepted, strict=True)
        ]


class Window(msgspec.Struct, tag=True, frozen=True):
    """One pass through the model: a chunk of one prompt, or a decode step of up to MAX_DECODE_ROWS rows.

    Its transfers come first, and may be all that it has. One with nothing at all waits a little for a save.
    An image is encoded in a window without segments.

    A decode step of one token and perhaps drafts for each sequence may come with a lease.
    """

    prompt: bool
    segments: list[Segment]
    samples: list[SampleRequest]
    timing: Timing = None
    lease: Lease | None = None
    stop_ids: frozenset[int] = frozenset()  # of all its requests
    closing: bool = False  # whether a request may reach its length in it, or in the last step of its lease
    transfers: list[Transfer] = []
    vocabulary: bytes = b""  # uint32, the tokens that the draft layer is to choose among from now on
    image: Encoding | None = None

    @property
    def kind(self) -> Literal["prompt", "decode", "image", "transfer"]:
        if not self.segments:
            return "image" if self.image else "transfer"
        return "prompt" if self.prompt else "decode"

    @property
    def position(self) -> int:
        """For reports: where its first segment or its image starts, or its first transfer ends."""
        if self.image:
            return self.image.position
        if self.segments:
            return self.segments[0].start
        return self.transfers[0].position if self.transfers else 0

    def stops_at(self, sampled: list[SampledToken]) -> bool:
        """Says whether any of these tokens may end a request."""
        return any(each.token in self.stop_ids for each in sampled)

    def next_step(self, accepted: Sequence[list[int]], drafts: Sequence[list[int]]) -> "Window":
        """Returns the next step of its lease, after the tokens that each segment has `accepted`."""
        assert self.lease
        segments: list[Segment] = []
        samples: list[SampleRequest] = []
        first = 0  # row
        for segment, own, new, ahead in zip(self.segments, accepted, drafts, self.lease.ahead, strict=True):
            sample, first = self.samples[first], first + len(segment.tokens)
            samples += [replace(sample, row=len(samples) + at) for at in range(1 + len(new))]
            segments.append(
                Segment(
                    sequence=segment.sequence,
                    start=segment.start + len(own),
                    tokens=[own[-1], *new],
                    first_page=segment.first_page + len(segment.pages),
                    pages=[],
                    earlier=(segment.earlier + segment.tokens[: len(own)])[-LOOK_BACK:],
                    drafted=len(new),
                    ahead=ahead,
                    rope_lag=segment.rope_lag,
                )
            )
        lease = replace(self.lease, steps=self.lease.steps - 1, repeats=self.lease.repeats_after(accepted))
        return replace(self, segments=segments, samples=samples, lease=lease, transfers=[], vocabulary=b"")

    def accepted(self, sampled: list[SampledToken]) -> list[list[SampledToken]]:
        """Returns, for each segment of a decode step, the tokens that agree with its drafts, and one more.

        A sampled token depends on the tokens before it, the seed and the position. So these are the very
        tokens that one step for each would have sampled, at any temperature.
        """
        by_row = {sample.row: each for sample, each in zip(self.samples, sampled, strict=True)}
        accepted, end = [], 0
        for segment in self.segments:
            end += len(segment.tokens)
            own = [by_row[row] for row in range(end - 1 - segment.drafted, end) if row in by_row]
            drafts = segment.drafts
            agreeing = next((at for at, draft in enumerate(drafts) if draft != own[at].token), len(drafts))
            accepted.append(own[: agreeing + 1])
        return accepted

    def accepted_ids(self, sampled: list[SampledToken]) -> list[list[int]]:
        return [[each.token for each in own] for own in self.accepted(sampled)]


class Masks(msgspec.Struct, tag=True, frozen=True):
    """A mask for each sample of the step of a lease that the last answer announced."""

    masks: list[bytes | None]


class Recall(msgspec.Struct, tag=True, frozen=True):
    """Ends the latest window's lease with the step that is running. It is ignored if the lease is over."""


class Expect(msgspec.Struct, tag=True, frozen=True):
    """The likely end of a prompt that is being prepared, whose n-gram rows are worth reading already."""

    tokens: list[int]  # up to MAX_EXPECTED


class Loading(msgspec.Struct, tag=True, frozen=True):
    """How far a worker has come with loading its model."""

    phase: str  # "kernels" (a count) or "weights" (bytes)
    done: int
    total: int


class Note(msgspec.Struct, tag=True, frozen=True):
    """A line for the engine's log, at any time."""

    level: int  # of the logging module
    text: str


class Planned(msgspec.Struct, tag=True, frozen=True):
    """What a worker intends to allocate, before it has taken any memory."""

    memory: MemoryPlan
    driver: str = ""  # its version


class SurveyedDevice(msgspec.Struct, frozen=True):
    """A card, or the CPU, that a survey has found."""

    device: str  # as `--device` names it
    free_bytes: int  # 0 for the CPU
    pci_address: str = ""
    mask: str | None = None  # the ZE_AFFINITY_MASK that hides all others
    others_bytes: int = 0  # of its memory, that other programs hold now
    crowding_bytes: int = 0  # what those would cost a plan of `free_bytes`


class Surveyed(msgspec.Struct, tag=True, frozen=True):
    """What a model could have of this machine, were nothing else running."""

    # Those that `WorkerLaunch.device` lists, or for auto and gpu all the discrete ones.
    cards: list[SurveyedDevice]
    ram_bytes: int


class Ready(msgspec.Struct, tag=True, frozen=True):
    """The model is loaded. This is all that the scheduler needs to know of the worker."""

    memory: MemoryPlan
    pages: int  # in the KV cache's pool, which all sequences share. They hold at least one context
    chunks: ChunkCosts | None = None  # without them, chunks are as long as the prefill allows
    has_draft_layer: bool = False
    draft_vocabulary: int = 0  # the tokens of `Window.vocabulary`, if its draft layer takes one
    image_rows: int = 0  # the places that the memory for images' rows may have
    records: list[tuple[int, int]] = []  # each stage's bytes of a saved page, and of a recurrent state
    layout: str = ""  # a digest of all, besides the weights, that gives those bytes their meaning
    places: bytes = b""  # a letter for each expert, as in `Activity.expert_places`
    most_rss_bytes: int | None = None  # that the process has a use for


class Beat(msgspec.Struct, tag=True, frozen=True):
    """The window in flight has advanced. Sent at most four times per window_timeout, and every second."""


class StepOutput(msgspec.Struct, tag=True, frozen=True):
    """The answer to a window, or to one step of its lease."""

    sampled: list[SampledToken]  # one for each of the window's samples
    new_kernels: list[str] = []  # the names of those that ran for the first time
    timing: WindowTiming | None = None
    traffic: ExpertTraffic | None = None  # of this step, if the model has experts
    uses: bytes | None = None  # float32, each expert's recent use; now and then, and when a request ends
    places: bytes = b""  # as in Ready, whenever there are `uses`
    kv_fetches: int = 0  # blocks of the KV cache that the device fetched from the host
    guesses: Guesses = []  # if any were asked for
    draft_layer_failed: bool = False  # so it is of no use to ask for more guesses
    acknowledged: list[int] = []  # the ids of the transfers that have ended since the last answer
    next_drafts: list[list[int]] | None = None  # of each segment, if it has begun the next step of the lease
    seconds: float = 0.0  # that it took, without transfers. Answers can pile up, so the engine cannot tell
    miss_seconds: float = 0.0  # the part of those that is estimated to have gone to experts off the device
    earlier: list["StepOutput"] = []  # the other stages' answers, if the step went round their ring

    @property
    def continues(self) -> bool:
        return self.next_drafts is not None


class Relay(msgspec.Struct, tag=True, frozen=True):
    """A step of a lease on its way round the stages of a split, from the last to the last."""

    window: Window
    copy: StateCopy | None = None  # comes first, to keep a state or to put it back
    outputs: list[StepOutput] = []  # of the stages that it has passed


class Failed(msgspec.Struct, tag=True, frozen=True):
    """A worker's last message, from which the engine rebuilds its error."""

    error: str  # the name of a class in strata._errors
    message: str
    causes: Causes = {}  # the error's attributes


ToWorker = WorkerLaunch | Window | Recall | Masks | Relay | Expect
FromWorker = Loading | Note | Planned | Surveyed | Ready | Beat | StepOutput | Failed
