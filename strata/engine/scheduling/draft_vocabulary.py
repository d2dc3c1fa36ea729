"""Chooses the tokens that a draft layer with a reduced head may guess, by the language in use. No I/O.

Tokens go in groups of one script and of nearby ids. A vocabulary lists common tokens first, and often one
language's together, so the groups that a text has used predict those that it will. Since no single token is
added for having been seen, one request cannot learn another's words from its drafts.
"""

from collections.abc import Iterable

import numpy as np
import numpy.typing as npt

from strata.engine.scheduling.prompt import Tokens

RECENT_TOKENS = 1024  # of a conversation, which tell its language
_BAND = 2048  # ids
_PRIOR_TOKENS = 100  # what Zipf's law over the ids counts for
_LEAST_GAIN = 0.01  # of the tokens to come, for which the head's rows are copied again
# For each first byte of a character in UTF-8, its script: ASCII; Latin; Greek; Cyrillic; Armenian and Hebrew;
# Arabic; India's and Thai; symbols; kana; Han; Hangul; and the rest.
_SCRIPTS = np.searchsorted(
    [0x80, 0xCE, 0xD0, 0xD4, 0xD8, 0xE0, 0xE1, 0xE3, 0xE4, 0xEA, 0xEE], range(256), "right"
)
_CONTROL = _SCRIPTS.max() + 1  # the script of a token without text

Groups = npt.NDArray[np.int64]


def token_groups(pieces: Iterable[bytes]) -> Groups:
    """Returns the group of each token, given its bytes."""
    # No byte of a character is larger than its first.
    largest = np.array([max(piece, default=-1) for piece in pieces])
    scripts = np.where(largest < 0, _CONTROL, _SCRIPTS[largest])
    groups: Groups = np.unique(
        np.arange(len(scripts)) // _BAND * (_CONTROL + 1) + scripts, return_inverse=True
    )[1]
    return groups


class DraftVocabulary:
    """The `size` tokens that the workers have. Fresh ones start with the first of the vocabulary."""

    def __init__(self, groups: Groups, size: int) -> None:
        self._groups = groups
        self._sizes = np.bincount(groups)
        self._members = np.split(np.argsort(groups, kind="stable").astype("<u4"), np.cumsum(self._sizes)[:-1])
        zipf = np.bincount(groups, 1 / np.arange(_BAND, _BAND + len(groups)))
        self._prior = _PRIOR_TOKENS * zipf / zipf.sum()
        self._size = size
        self._held = np.bincount(groups[:size], minlength=len(self._sizes))  # of each group

    def reset(self) -> None:
        self._held = np.bincount(self._groups[: self._size], minlength=len(self._sizes))

    def follow(self, texts: Iterable[Tokens]) -> bytes:
        """Returns the uint32 tokens that suit these texts, or nothing if the present ones will do."""
        recent = [token for text in texts for token in text.between(len(text) - RECENT_TOKENS, len(text))]
        seen = np.bincount(self._groups[recent], minlength=len(self._sizes))
        chances = (seen + self._prior) / (len(recent) + _PRIOR_TOKENS) / self._sizes  # of each token
        order = np.argsort(-chances, kind="stable")
        held = np.empty_like(self._held)
        held[order] = np.diff(np.minimum(np.cumsum(self._sizes[order]), self._size), prepend=0)
        if chances @ (held - self._held) < _LEAST_GAIN:
            return b""
        self._held = held
        return np.concatenate([self._members[group][: held[group]] for group in order]).tobytes()
