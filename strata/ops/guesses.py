"""The rows of a draft layer's guesses, which the device writes itself. See spirv/sampling/guesses.cl."""

import numpy as np

from strata.ops.attention import AttentionMetadata
from strata.ops.builder import ProgramBuilder, given
from strata.ops.manifest import Arguments
from strata.ops.program import Kind, Mailbox, Region, Storage
from strata.ops.records import CHAIN, CHOICE, JOB_ROWS, NO_TOKEN, PICK, ROW, SCORED

REACH = 32_768  # positions that a guess attends to, so that it stays cheap in a long context


def greedy_picks() -> np.ndarray[tuple[int], np.dtype[np.void]]:
    """Returns Pick records that take each row's best token."""
    picks = np.zeros(JOB_ROWS, PICK)
    picks["forced"], picks["top_p"], picks["repetition"] = NO_TOKEN, 1, 1
    return picks


class GuessChains:
    """The state of a chain of guesses for each segment that asks for one, and the launches that advance it.

    The host writes `mailbox` before the window runs, and reads each round's `guesses` after its fence.
    """

    def __init__(self, pages: Region, table_entries: int) -> None:
        self.mailbox = Mailbox("chains of guesses", live=4, chains=JOB_ROWS * CHAIN.itemsize)
        self.live = self.mailbox.device("live")
        self.picks = given(greedy_picks())
        self.choices = Storage("draft layer's choices", JOB_ROWS * CHOICE.itemsize, Kind.HOST).at()
        self.guesses = Storage("guesses", JOB_ROWS * JOB_ROWS * SCORED.itemsize, Kind.HOST).at()
        rows, seen = (Storage("rows of guesses", JOB_ROWS * ROW.itemsize, Kind.STATE).at() for _ in range(2))
        self.rows = AttentionMetadata(rows, pages)
        self.seen = AttentionMetadata(seen, pages)  # the same rows, without the pages that are out of reach
        self.made = Storage("guesses made", 4 * JOB_ROWS, Kind.STATE).at()  # by each chain
        self._common: Arguments = {
            "rows": rows,
            "seen": seen,
            "made": self.made,
            "pages": pages,
            "live": self.live,
            "entries": table_entries,
            "reach": REACH,
        }

    def begin(self, builder: ProgramBuilder, window: Region, choices: Region, vocabulary: int) -> None:
        """Finds how many drafts of the `window`'s rows agree with its `choices`, and starts after them."""
        builder.commands.append(self.mailbox.copy())
        builder.launch(
            builder.target.kernel("guesses", "begin"),
            [1],
            **self._common,
            chains=self.mailbox.device("chains"),
            window=window,
            choices=choices,
            vocabulary=vocabulary,
        )

    def advance(self, builder: ProgramBuilder, ids: Region | None, vocabulary: int) -> None:
        """Notes the layer's choices among so many logits, which may stand for `ids`, and goes on."""
        builder.launch(
            builder.target.kernel("guesses", "advance"),
            [1],
            **self._common,
            guesses=self.guesses,
            choices=self.choices,
            ids=ids,
            vocabulary=vocabulary,
        )
