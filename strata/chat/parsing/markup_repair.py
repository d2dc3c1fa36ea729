"""Decides what a call in markup means when its tags are out of place.

Values are not escaped, so such a tag is either a slip (dropped, doubled or misplaced) or part of a value that
quotes it. Every reading of the text has a cost: how much it must assume. The cheapest one is what the model
meant. If two are equally cheap, or the cheapest leaves the arguments open, the meaning is unknown.
"""

import heapq
import itertools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from strata.chat.parsing.calls import CallContext, NotACallError
from strata.chat.parsing.markups import BLOCK, FUNCTION, PARAMETER, Markup
from strata.chat.parsing.values import can_hold
from strata.chat.schemas import Schema

# The costs. tests/chat/test_slips.py holds the cases that fix their order.
_SLIP = 2  # a tag dropped or doubled, a parameter that is undeclared or repeated
_SWAP = 3  # another closing tag before a value's own
_MISPLACED = 1  # a real tag that shares its line with a value, or prose after a call
# A quoted tag is free if its partner is quoted too. Alone, it costs the more, the more it looks like a real
# one: by how many of its sides touch a line break or another tag.
_QUOTED = (0, 1, 4)
_QUOTED_MISSING_PARAMETER = 3  # for an opening tag that the call could really use

_CUT_TAG = re.compile(r"</?[a-z_:]*\Z")


class OpenCall(NamedTuple):
    """A call that was regular up to the opening tag of the parameter `key`."""

    markup: Markup
    schema: Schema
    earlier: Mapping[str, str]  # the parameters before that one
    key: str
    value_start: int  # just after its tag


class Reading(NamedTuple):
    """The meaning of the rest of a call."""

    texts: dict[str, str]  # of the open parameter and those after it
    end: int  # of the call


class _Tag(NamedTuple):
    """A tag in the text, and how it stands there."""

    kind: str
    closes: bool
    name: str | None
    foreign: bool
    start: int
    end: int
    starts_line: bool  # or follows another tag
    ends_line: bool  # or another tag follows
    joins_next: bool  # whether only space lies between it and the next tag

    @property
    def alone_on_line(self) -> bool:
        return self.starts_line and self.ends_line

    @property
    def can_close_block(self) -> bool:
        """Of an opening tag: whether a closing tag on a line of its own could be its partner."""
        return self.foreign or self.starts_line or self.ends_line


@dataclass(frozen=True)
class _Partial:
    """A reading up to the start of a value."""

    cost: int
    values: tuple[tuple[str, str], ...]
    key: str
    value_start: int
    next_tag: int  # the index of the first one after `value_start`
    doubtful: bool = False  # whether it leaves the arguments open, however it goes on
    orphans: tuple[str, ...] = ()  # text that may be a value whose opening tag was dropped
    suspects: tuple[str, ...] = ()  # parameters whose quoted opening tag looks real


class _Quotations:
    """The tags that one value quotes, and what it costs to assume that it does."""

    def __init__(self, compact: bool, missing: set[str]) -> None:
        """`missing` are the declared parameters that the call has not had yet."""
        self.settled_cost = 0
        self.open_cost = 0  # of the opening tags that have no partner yet
        self.has_stray_closer = False  # a value's closing tag that looks real
        self.orphans: tuple[str, ...] = ()
        self.suspects: tuple[str, ...] = ()
        self._compact, self._missing = compact, missing
        self._open: defaultdict[tuple[str, bool], list[int]] = defaultdict(list)  # their costs

    def add(self, tag: _Tag) -> bool:
        """Counts a tag as quoted, and says whether it is a closing tag without a partner."""
        cost = _quotation_cost(tag, self._compact)
        if tag.closes:
            inline = [] if tag.alone_on_line else self._open[tag.kind, False]
            if partners := inline or self._open[tag.kind, True]:
                self.open_cost -= partners.pop()
                return False
            self.settled_cost += cost
            return True
        if tag.kind == PARAMETER and tag.name in self._missing and not self._open[FUNCTION, True]:
            cost = max(cost, _QUOTED_MISSING_PARAMETER)
            if tag.alone_on_line:
                self.suspects += (tag.name,)
        self._open[tag.kind, tag.can_close_block].append(cost)
        self.open_cost += cost
        return False


def repair(text: str, call: OpenCall, context: CallContext, *, cut: bool) -> Reading | None:
    """What the rest of `call` means, or None if that cannot be known. `text` runs to the end of the reply."""
    return _Search(text, call, context, cut).run()


class _Search:
    """Tries the readings in order of cost, a value at a time."""

    def __init__(self, text: str, call: OpenCall, context: CallContext, cut: bool) -> None:
        self._text, self._call, self._context, self._cut = text, call, context, cut
        self._markup, self._declared = call.markup, call.schema.keys
        self._spend(1)
        self._tags = _find_tags(call.markup, text, call.value_start)
        self._spend(len(self._tags))
        self._rest_costs = _stray_closer_costs(self._tags, call.markup.shares_block)
        functions = [index for index, tag in enumerate(self._tags) if tag.kind == FUNCTION and tag.name]
        self._last_function = max(functions, default=-1)
        cut_tag = _CUT_TAG.search(
            text, max(len(text) - len(call.markup.block_end or call.markup.function_end), 0)
        )
        self._content_end = len(text[: cut_tag.start() if cut_tag else None].rstrip())
        self._waiting: list[tuple[int, int, _Partial]] = []
        self._order = itertools.count()
        self._least_cost = float("inf")
        self._best: Reading | None = None

    def run(self) -> Reading | None:
        self._queue(_Partial(0, (), self._call.key, self._call.value_start, 0))
        while self._waiting and self._waiting[0][0] <= self._least_cost:
            self._read_value(heapq.heappop(self._waiting)[2])
        return self._best

    def _read_value(self, partial: _Partial) -> None:
        """Tries each tag as the end of the value, with those before it quoted."""
        compact = self._is_compact(partial.value_start)
        quoted = _Quotations(compact, self._missing(partial.values) - {partial.key})
        for index in range(partial.next_tag, len(self._tags)):
            self._spend(1)
            tag = self._tags[index]
            is_own_opener = tag.kind == PARAMETER and tag.name == partial.key
            if is_own_opener and not self._text[partial.value_start : tag.start].strip():  # doubled
                self._queue(replace(partial, value_start=tag.end, next_tag=index + 1))
                return
            if (
                tag.kind == PARAMETER
                and tag.start == partial.value_start
                and not (tag.name or tag.closes or tag.foreign)
            ):
                # A tag without a key may be doubled too, or begin a quotation.
                self._queue(
                    replace(partial, cost=partial.cost + _SLIP, value_start=tag.end, next_tag=index + 1)
                )
            if not tag.foreign:
                self._end_value(partial, index, quoted)
            stray = quoted.add(tag)
            if stray and tag.kind == PARAMETER and (compact or tag.alone_on_line):
                quoted.has_stray_closer = True
                if orphan := self._text_after(index):
                    quoted.orphans += (orphan,)
            if partial.cost + quoted.settled_cost > self._least_cost:
                return
        # Or no tag ends it: the reply was cut, or the model stopped in the middle of the value.
        self._offer(partial.cost + quoted.settled_cost + (0 if self._cut else 2 * _SLIP), None)

    def _end_value(self, partial: _Partial, index: int, quoted: _Quotations) -> None:
        """Follows the reading in which the value ends before the tag at `index`."""
        first = self._tags[index]
        closers, following = self._closers_from(index)
        raw = self._text[partial.value_start : first.start]
        markup = self._markup
        ending = markup.padding if first.closes and first.kind == PARAMETER else markup.separator
        value = raw.removeprefix(markup.padding).removesuffix(ending)
        cost, doubtful = partial.cost + quoted.settled_cost + quoted.open_cost, partial.doubtful
        if value and not (first.starts_line or self._is_compact(partial.value_start)):
            cost += _MISPLACED
            doubtful = doubtful or not raw.rpartition("\n")[2].strip()  # the value may be indented as well

        own_closers = [tag for tag in closers if tag.kind == PARAMETER]
        if not own_closers:
            before = self._tags[index - 1] if index > partial.next_tag else None
            if before and before.closes and before.kind == PARAMETER and before.joins_next:
                return  # that one is the value's own, if the value ends here
            cost += _SLIP
            doubtful = doubtful or quoted.has_stray_closer or _has_unclear_end(raw, self._declared)
        if own_closers and first is not own_closers[0]:
            cost += _SWAP
        for one, other in itertools.pairwise(own_closers):  # an empty value may lie between them
            doubtful = doubtful or self._text.count("\n", one.end, other.start) > 1
            # Without padding, a value that ends by quoting the tag looks the same.
            doubtful = doubtful or (not markup.padding and one.end == other.start)
        ended = replace(
            partial,
            cost=cost,
            values=(*partial.values, (partial.key, value)),
            doubtful=doubtful,
            orphans=partial.orphans + quoted.orphans,
            suspects=partial.suspects + quoted.suspects,
        )
        if following and following.kind == PARAMETER and following.name:
            surplus = len(closers) - 1 if own_closers else len(closers)
            # Where a call could begin, the parameter may belong to one that lost its name.
            outer = (BLOCK,) if markup.block and not markup.shares_block else (BLOCK, FUNCTION)
            doubtful = doubtful or any(tag.kind in outer for tag in closers)
            ended = replace(ended, cost=cost + _SLIP * surplus, doubtful=doubtful)
            self._open_parameter(ended, index + len(closers))
        elif closers:
            self._end_call(ended, closers, following, index + len(closers))

    def _open_parameter(self, ended: _Partial, index: int) -> None:
        tag, cost = self._tags[index], ended.cost
        assert tag.name is not None
        if self._declared and tag.name not in self._missing(ended.values):  # undeclared, or repeated
            if not (tag.starts_line or tag.ends_line):
                return
            cost += _SLIP
        if self._is_compact(tag.end) and not self._is_compact(ended.value_start):
            cost += _MISPLACED
        self._queue(replace(ended, cost=cost, key=tag.name, value_start=tag.end, next_tag=index + 1))

    def _end_call(self, ended: _Partial, closers: Sequence[_Tag], following: _Tag | None, rest: int) -> None:
        kinds, last = [tag.kind for tag in closers], closers[-1]
        order, is_unclosed = list(self._markup.closers), set(kinds) == {PARAMETER}
        if self._markup.shares_block and following and following.kind == FUNCTION:
            order.remove(BLOCK)
        dropped = set(order[1:]) - set(kinds)
        cost = ended.cost + _SLIP * (len(dropped) + len(kinds) - len(set(kinds))) + self._rest_costs[rest]
        at_end = last.end >= self._content_end
        # A limit may have cut the value after tags that it quotes, unless a later call shows them to be real.
        if self._cut and rest > self._last_function and not (at_end and last.kind == order[-1]):
            return
        if not at_end and not following:  # prose follows
            if is_unclosed or not (last.ends_line or kinds == order):
                return
            cost += _MISPLACED
        # With nothing to say that the call is complete, a parameter that it lacks may have been due.
        unsure = is_unclosed and (not self._declared or bool(self._missing(ended.values)))
        texts = None if ended.doubtful or unsure else self._certain_texts(ended, repaired=cost > 0)
        self._offer(cost, None if texts is None else Reading(texts, len(self._text) if at_end else last.end))

    def _certain_texts(self, ended: _Partial, *, repaired: bool) -> dict[str, str] | None:
        """The new parameters of a whole reading, unless one has two values or may have been lost."""
        schema, given = self._call.schema, dict(self._call.earlier)
        if any(given.setdefault(key, value) != value for key, value in ended.values):
            return None
        if repaired and not any(set(variant.required) <= given.keys() for variant in schema.objects):
            return None
        for key in self._missing(ended.values):
            if key in ended.suspects or any(can_hold(schema, key, text) for text in ended.orphans):
                return None
        return {key: value for key, value in given.items() if key not in self._call.earlier}

    def _closers_from(self, index: int) -> tuple[list[_Tag], _Tag | None]:
        """The run of closing tags that begins at `index`, and the opening tag right after it, if any."""
        closers: list[_Tag] = []
        for tag in map(self._tags.__getitem__, range(index, len(self._tags))):
            if not tag.closes:
                return closers, None if tag.foreign else tag
            self._spend(1)
            closers.append(tag)
            if not tag.joins_next:
                break
        return closers, None

    def _missing(self, values: Sequence[tuple[str, str]]) -> set[str]:
        return self._declared - self._call.earlier.keys() - {key for key, _ in values}

    def _is_compact(self, value_start: int) -> bool:
        """Whether a value shares its line with its tags."""
        return not (self._markup.padding and self._text.startswith("\n", value_start))

    def _text_after(self, index: int) -> str:
        """The text between a tag and the next one of ours, without a misspelt tag at its start."""
        later = (self._tags[at] for at in range(index + 1, len(self._tags)))
        end = next((tag.start for tag in later if not tag.foreign), None)
        return self._text[self._tags[index].end : end].strip().rpartition(">\n")[2]

    def _queue(self, partial: _Partial) -> None:
        heapq.heappush(self._waiting, (partial.cost, next(self._order), partial))

    def _offer(self, cost: int, reading: Reading | None) -> None:
        if cost < self._least_cost:
            self._least_cost, self._best = cost, reading
        elif cost == self._least_cost and not (reading and self._best and reading.texts == self._best.texts):
            self._best = None

    def _spend(self, steps: int) -> None:
        self._context.repair_steps -= steps
        if self._context.repair_steps < 0:
            raise NotACallError


def _find_tags(markup: Markup, text: str, start: int) -> list[_Tag]:
    matches = list(markup.any_tag.finditer(text, start))
    edges = [start, *(edge for match in matches for edge in match.span()), len(text)]
    gaps = [text[left:right] for left, right in zip(edges[::2], edges[1::2], strict=True)]  # around the tags
    return [
        _Tag(
            *markup.meaning(match),
            start=match.start(),
            end=match.end(),
            starts_line=before.endswith("\n") or not before.strip(),
            ends_line=after.lstrip(" \t\r").startswith("\n") or not after.strip(),
            joins_next=not after.strip() and match is not matches[-1],
        )
        for match, (before, after) in zip(matches, itertools.pairwise(gaps), strict=True)
    ]


def _quotation_cost(tag: _Tag, compact: bool) -> int:
    if tag.foreign:
        return 0
    # In a compact call, real tags touch their values too.
    sides = [tag.starts_line or (compact and tag.closes), tag.ends_line or (compact and not tag.closes)]
    return _QUOTED[sides.count(True)]


def _stray_closer_costs(tags: Sequence[_Tag], shares_block: bool) -> list[int]:
    """For each index, the cost of the closing tags from there on that nothing from there on opens."""
    costs, unmatched = [0], defaultdict[tuple[str, bool], list[int]](list)
    for tag in reversed(tags):
        total = costs[-1]
        if tag.kind == BLOCK and shares_block:
            pass  # it may close the one that is open
        elif tag.closes:
            unmatched[tag.kind, tag.alone_on_line].append(cost := _quotation_cost(tag, compact=False))
            total += cost
        else:
            own_line = unmatched[tag.kind, True] if tag.can_close_block else []
            if partners := own_line or unmatched[tag.kind, False]:
                total -= partners.pop()
        costs.append(total)
    return costs[::-1]


def _has_unclear_end(raw: str, declared: set[str]) -> bool:
    """Whether the end of a value without its closing tag is in doubt. `raw` has its line breaks."""
    if raw == "\n":  # empty, or its opening tag is one too many
        return True
    if raw.endswith("\n\n") and "\n" not in raw.strip():  # the blank line may be where the tag was meant
        return True
    text = raw.rstrip()
    if text.endswith("}") and text.count("}") > text.count("{"):  # closed as if it were JSON
        return True
    # A closing tag that nothing in the value opens, or that names a parameter, is likely the misspelt one.
    closing = re.search(r"</\s*([\w.:-]*)[^<\n]*\Z|\n<\s*/?param[^\n]*\Z", text[-600:])
    return closing is not None and (not closing[1] or closing[1] in declared or f"<{closing[1]}" not in text)
