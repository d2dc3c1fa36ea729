"""Turns generated tokens into text and events as they arrive, and finds stop strings. No I/O."""

import codecs
from collections.abc import Callable, Sequence

from strata._types import ToolCall
from strata.chat.parsing.calls import Piece
from strata.chat.parsing.feed import Words
from strata.chat.parsing.reply import ReplyParser


class TextStream:
    """The decoder, parser and stop strings of one reply.

    Joined, the content is that of the decoded tokens up to the stop string that is complete first.

    That holds however the tokens cut the text. Of stop strings that end together the longest counts,
    and an empty one never matches.
    """

    def __init__(
        self,
        spell: Callable[[int], bytes],
        stop: Sequence[str] = (),
        parser: ReplyParser | None = None,
        *,
        one_call: bool = False,
        cut_off: Callable[[str], int | None] | None = None,
    ) -> None:
        self.parser = parser or ReplyParser()
        self.stopped = False  # by a stop string, by `cut_off`, or after the one call
        self.is_cut_off = False
        self.stop_string: str | None = None
        self.calls = 0  # finished ones
        self._spell = spell
        self._stops = [text for text in stop if text]
        self._stop_words = Words(self._stops)
        self._one_call = one_call
        self._cut_off = cut_off
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, token: int) -> list[Piece]:
        """Takes a token, and returns what is now certain: no part of a character, a stop string or a tag."""
        return self._advance(self._spell(token), final=False)

    def flush(self, *, cut: bool = False) -> list[Piece]:
        """What was held back, once no more tokens will come. An unfinished character becomes U+FFFD.

        `cut` says that a limit ended the reply, rather than the model.
        """
        return self._advance(b"", final=True, cut=cut)

    def _advance(self, data: bytes, *, final: bool, cut: bool = False) -> list[Piece]:
        pieces: list[Piece] = []
        for piece in self.parser.push(self._decoder.decode(data, final), final=final, cut=cut):
            if self.stopped:
                break
            if isinstance(piece, str):
                pieces.append(self._before_stop(piece))
            else:
                pieces += [self._release(), piece]
                if isinstance(piece, ToolCall):
                    self.calls += 1
                self.stopped = self._one_call and self.calls > 0
        return self._before_cut([piece for piece in [*pieces, self._release() if final else ""] if piece])

    def _before_cut(self, pieces: list[Piece]) -> list[Piece]:
        for at, piece in enumerate(pieces):
            if self._cut_off and isinstance(piece, str) and (kept := self._cut_off(piece)) is not None:
                self.stopped = self.is_cut_off = True
                self.stop_string, self._held = None, ""
                return [each for each in [*pieces[:at], piece[:kept]] if each]
        return pieces

    def _before_stop(self, text: str) -> str:
        text = self._release() + text
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            end, start = min(matches)
            self.stopped, self.stop_string = True, text[start:end]
            return text[:start]
        certain = self._stop_words.unfinished_from(text)
        self._held = text[certain:]
        return text[:certain]

    def _release(self) -> str:
        held, self._held = self._held, ""
        return held
