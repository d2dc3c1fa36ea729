"""Follows a reply token by token, and gives the masks that bound its thinking and hold it to a grammar."""

import copy
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from llguidance import LLMatcher

from strata._errors import RequestError
from strata.chat.grammars.builder import first_line
from strata.chat.grammars.token_table import TokenTable
from strata.chat.parsing.reply import Thinking
from strata.chat.tokenizer import any_of

_log = logging.getLogger(__name__)


class Constraint(NamedTuple):
    """A grammar, and when it applies."""

    matcher: LLMatcher
    # None if it applies to the whole answer. Otherwise the answer is free until the model writes one of these
    # texts, which the grammar then reads as the text that it maps to.
    triggers: Mapping[str, str] | None
    binding: bool  # whether the request fails if the grammar does. If not, the reply goes on without it


class TokenMasker:
    """Leads a reply through up to three phases: thinking, free text until a trigger, and the grammar."""

    def __init__(
        self,
        token_table: TokenTable,
        spell: Callable[[int], bytes],
        constraint: Constraint | None,
        thinking: Thinking | None = None,
        budget: int | None = None,
        opening: str = "",
    ) -> None:
        """`thinking` is given if the prompt ends inside it. `budget` is the most tokens of that.

        `opening` is what an answer that has no constraint must begin with.
        """
        self._opening = tuple(token_table.encode(opening))  # the tokens of it that are still due
        self._in_grammar = False
        self._token_table = token_table
        self._spell = spell
        self._constraint = constraint
        self._thinking = thinking
        self._budget = budget
        self._closing = token_table.encode(thinking.closing) if thinking else []
        self._thinking_masks = self._masks_before_grammar(thinking) if thinking and constraint else {}
        triggers = (constraint.triggers if constraint else None) or {}
        self._openings = {trigger.encode(): opening for trigger, opening in triggers.items()}
        self._any_trigger = re.compile(any_of(triggers).encode())
        self._tail_length = max(map(len, [*self._openings, thinking.closer.encode() if thinking else b""]))
        self._tail = b"\n"  # the latest bytes. A reply begins as a line does
        self._length = 0  # tokens so far
        if not thinking:
            self._begin_answer(b"")

    @property
    def is_spent(self) -> bool:
        """Whether it will never forbid a token again."""
        return self._thinking is None and self._constraint is None and not self._opening

    def masks(self, drafts: Sequence[int]) -> list[bytes | None]:
        """Returns the masks for the next token, and for the one after each draft that is allowed."""
        masks, trial = [self._mask()], copy.copy(self)
        if drafts and self._constraint:
            # A copy, since llguidance's `rollback` keeps a cached mask, which a later position may get.
            trial._constraint = self._constraint._replace(matcher=self._constraint.matcher.deep_copy())
        for draft in drafts:
            mask = masks[-1]
            if draft in self._token_table.tokenizer.stop_ids or (
                mask and not mask[draft // 8] >> draft % 8 & 1
            ):
                break
            if not trial._step(draft):
                break
            masks.append(trial._mask())
        return masks

    def advance(self, tokens: Sequence[int]) -> None:
        """Follows tokens that were committed. Raises RequestError if a binding grammar refuses one."""
        for token in tokens:
            if not self._step(token):
                self._give_up("the model wrote a token that it forbids")

    def _mask(self) -> bytes | None:
        if self._thinking:
            return self._thinking_mask()
        if self._opening:
            return self._token_table.allowing_only(self._opening[:1])
        if self._constraint is None or not self._in_grammar:
            return None
        matcher = self._constraint.matcher
        mask = matcher.compute_bitmask()[: self._token_table.mask_bytes]
        if matcher.is_error():
            self._give_up(first_line(matcher.get_error()))
            return None
        return mask

    def _thinking_mask(self) -> bytes | None:
        if self._budget is not None and self._length >= self._budget:
            forced = self._closing[min(self._length - self._budget, len(self._closing) - 1)]
            return self._token_table.allowing_only([forced])
        return next(
            (mask for ending, mask in self._thinking_masks.items() if self._tail.endswith(ending)), None
        )

    def _masks_before_grammar(self, thinking: Thinking) -> dict[bytes, bytes]:
        """Masks for thinking that a grammar must follow, by how the text ends, the longest ending first.

        The model may not stop. If the closing tag takes several tokens, its last may not begin the answer.
        """
        if self._constraint is None or self._constraint.triggers is not None:
            return {}
        token_table, closer = self._token_table, thinking.closer.encode()
        stops = list(token_table.tokenizer.stop_ids)
        cuts = range(len(closer) - 1, 0, -1) if len(token_table.encode(thinking.closer)) > 1 else range(0)
        masks = {
            closer[:cut]: token_table.forbidding(stops + token_table.overshooting(closer[cut:]))
            for cut in cuts
        }
        return masks | {b"": token_table.forbidding(stops)}

    def _step(self, token: int) -> bool:
        """Follows one token, and returns False if the grammar refuses it."""
        self._length += 1
        if self._in_grammar:
            return self._consume([token])
        piece = self._spell(token)
        self._tail = self._tail[-self._tail_length :] + piece
        if self._thinking:
            _, closed, rest = self._tail.partition(self._thinking.closer.encode())
            return self._begin_answer(rest) if closed else True
        self._opening = self._opening[1:]
        self._look_for_trigger(len(piece))
        return True

    def _begin_answer(self, first_bytes: bytes) -> bool:
        self._thinking, self._tail = None, b"\n" + first_bytes
        if self._constraint is None or self._constraint.triggers is not None:
            return True
        self._in_grammar = True
        return self._consume(self._token_table(first_bytes))

    def _look_for_trigger(self, new_bytes: int) -> None:
        """Enters the grammar if a trigger has just ended, unless its last token goes on wrongly."""
        for match in self._any_trigger.finditer(self._tail):
            if match.end() > len(self._tail) - new_bytes:
                opening = self._token_table.encode(self._openings[match[0]])
                if self._consume(opening + self._token_table(self._tail[match.end() :])):
                    self._in_grammar = True
                    return

    def _consume(self, tokens: list[int]) -> bool:
        if not self._constraint or not tokens:
            return True
        matcher = self._constraint.matcher
        return matcher.validate_tokens(tokens) == len(tokens) and matcher.consume_tokens(tokens)

    def _give_up(self, reason: str) -> None:
        if self._constraint and self._constraint.binding:
            raise RequestError(f"the schema could not be enforced to the end: {reason}; simplify it")
        _log.debug("a reply goes on without its grammar: %s", reason)
        self._constraint = None
