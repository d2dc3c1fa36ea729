"""The cost model of a prompt's chunks, and the choice of their lengths. No I/O.

Chunks fix the order of a prompt's sums. So their lengths follow from the plan and from nominal rates, never
from a timing, and a prompt that is computed again gets the same chunks and the same bits.
"""

import math
from collections.abc import Iterator, Sequence

import msgspec

_ATTENTION_SECONDS = 5.0  # of a chunk, which other requests and a cancellation wait for
_WORTHWHILE = 0.97  # of the time of the longest chunks, that others must come below
_LEAD_INS = (2, 3, 4, 6, 8, 12)  # a first chunk may be this part of a whole one
_HORIZON = 4  # chunks; what lies further ahead changes nothing about the next


class ChunkCosts(msgspec.Struct, frozen=True):
    """What a chunk is estimated to cost, in seconds."""

    most_rows: int
    short_rows: int = 0  # a chunk of up to so many waits for its experts; a longer one computes meanwhile
    per_row: float = 0.0
    per_pair: float = 0.0  # of a token and a position before it
    dense: float = 0.0  # to read the dense weights once
    chosen_share: float = 1.0  # of a layer's experts, by one token
    # For a chunk that chooses every expert:
    experts: float = 0.0  # to read them on the device
    link: float = 0.0  # to send those that it lacks
    disk: float = 0.0  # to read those that RAM lacks too
    ngram_row: float = 0.0  # to read one token's rows of the n-gram table
    ngram_table: float = 0.0  # to read all of it, which is what very many reads merge into
    as_asked: bool = False  # the user has chosen their length, so no other division is weighed

    def plus(self, other: "ChunkCosts") -> "ChunkCosts":
        """Returns the costs of two stages of a split together."""
        ours, theirs = msgspec.structs.asdict(self), msgspec.structs.asdict(other)
        least = ("most_rows", "short_rows", "chosen_share", "as_asked")
        return ChunkCosts(
            **{
                name: min(each, theirs[name]) if name in least else each + theirs[name]
                for name, each in ours.items()
            }
        )

    def next_length(self, start: int, stop: int, *, first: bool) -> int:
        """Returns the length of the chunk at `start`, for tokens that end at `stop`.

        Nothing has read ahead the n-gram rows of a prompt's `first` chunk.
        """
        longest = self._longest(start)
        if self.as_asked:
            return min(longest, stop - start)
        if stop - start > _HORIZON * longest:
            stop = start + _HORIZON * longest
        usual, *others = self._divisions(stop - start, longest, first)
        best = min(others, key=lambda lengths: self.seconds(start, lengths, first=first))
        gains = self.seconds(start, best, first=first) < _WORTHWHILE * self.seconds(start, usual, first=first)
        return best[0] if gains else usual[0]

    def seconds(self, start: int, lengths: Sequence[int], *, first: bool = True) -> float:
        """Returns the time of consecutive chunks. Each one's n-gram rows are read during the one before."""
        total = self._ngram_seconds(lengths[0]) if first else 0.0
        for rows, following in zip(lengths, [*lengths[1:], 0], strict=True):
            total += max(self._chunk_seconds(start, rows), self._ngram_seconds(following))
            start += rows
        return total

    def _chunk_seconds(self, start: int, rows: int) -> float:
        touched = 1 - (1 - self.chosen_share) ** rows  # the share of the experts that some row chooses
        attention = self.per_pair * rows * (start + rows / 2)
        computing = self.dense + touched * self.experts + rows * self.per_row + attention
        bringing = touched * max(self.link, self.disk)
        return computing + bringing if rows <= self.short_rows else max(computing, bringing)

    def _ngram_seconds(self, rows: int) -> float:
        return min(rows * self.ngram_row, self.ngram_table)

    def _longest(self, start: int) -> int:
        """Returns the most tokens of a chunk. One that has experts to bring is never made shorter."""
        if self.link or self.disk or not self.per_pair:
            return self.most_rows
        fitting = math.sqrt(start * start + 2 * _ATTENTION_SECONDS / self.per_pair) - start
        return max(1, min(self.most_rows, int(fitting)))

    def _divisions(self, tokens: int, longest: int, first: bool) -> Iterator[list[int]]:
        """Yields ways to divide tokens: the longest chunks, equal ones, and those after a short lead-in.

        What the longest chunks leave over makes a lead-in that costs no further chunk.
        """
        whole, rest = divmod(tokens, longest)
        yield [longest] * whole + [rest] * bool(rest)
        yield _evenly(tokens, longest)
        if first and whole and rest:
            yield [rest] + [longest] * whole
        for part in _LEAD_INS if first else ():
            if lead_in := min(tokens, longest) // part:
                yield [lead_in, *_evenly(tokens - lead_in, longest)]


def _evenly(tokens: int, longest: int) -> list[int]:
    count = math.ceil(tokens / longest)
    return [(tokens + later) // count for later in reversed(range(count))]
