"""Turns generated tokens into text as they arrive, and finds stop strings. No I/O."""

import codecs
from collections.abc import Sequence

from strata.chat.tokenizer import Tokenizer


class TextStream:
    """Joined, the texts returned are the decoded tokens up to the stop string that is complete first.

    That holds however the tokens cut the text. Of stop strings that end together the longest counts,
    and an empty one never matches.
    """

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._stops = [text for text in stop if text]
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        """The text that is now certain: no part of a character, and nothing that may begin a stop string."""
        return self._advance(self._tokenizer.piece(token), final=False)

    def flush(self) -> str:
        """What was held back, once no more tokens will come. An unfinished character becomes U+FFFD."""
        return self._advance(b"", final=True)

    def _advance(self, piece: bytes, *, final: bool) -> str:
        if self.stopped:
            return ""
        text = self._held + self._decoder.decode(piece, final)
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            self.stopped = True
            return text[: min(matches)[1]]
        certain = len(text) if final else self._possible_stop(text)
        self._held = text[certain:]
        return text[:certain]

    def _possible_stop(self, text: str) -> int:
        """Where the longest ending of `text` that begins a stop string starts."""
        for start in range(len(text)):
            ending = text[start:]
            if any(stop.startswith(ending) for stop in self._stops):
                return start
        return len(text)
