"""Decides where an editor's suggestion ends. No I/O."""


class InfillLimits:
    """Follows a suggestion's text, and applies llama.cpp's `n_indent` and `t_max_predict_ms`. 0 is no limit.

    It ends where a later line leaves the block, or at the first end of a line after the time is up.
    """

    def __init__(self, least_indent: int, most_seconds: float) -> None:
        self._least_indent = least_indent
        self._most_seconds = most_seconds
        self._began: float | None = None
        self._indent: int | None = None  # of the current line, while that is all it has. Not of the first

    def cut(self, piece: str, now: float) -> int | None:
        """Takes the next piece, and returns how many of its characters to keep if it is the last."""
        if self._began is None:
            self._began = now
        is_late = 0 < self._most_seconds < now - self._began
        for at, character in enumerate(piece):
            if self._indent is not None:
                if character in " \t":
                    self._indent += 1
                    continue
                if self._indent < self._least_indent:
                    return at
            self._indent = 0 if character == "\n" else None
            if is_late and character == "\n":
                return at + 1
        return None
