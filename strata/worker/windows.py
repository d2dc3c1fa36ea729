"""What follows from a window and its choices. The engine and the worker must agree on it. No I/O."""

from msgspec.structs import replace

from strata.worker.messages import LOOK_BACK, Choice, Span, Window


def successor(window: Window, choices: list[Choice]) -> Window | None:
    """The decode step that the engine has promised after this one, if any. It promises nothing itself."""
    if not window.more or any(choice.token in window.stop_ids for choice in choices):
        return None
    spans = [
        Span(
            *(span.sequence, span.start + 1, [choice.token], span.first_page + len(span.pages), []),
            earlier=(span.earlier + span.tokens)[-LOOK_BACK:],
        )
        for span, choice in zip(window.spans, choices, strict=True)
    ]
    return replace(window, spans=spans, more=False, transfers=[])


def verified(window: Window, choices: list[Choice]) -> list[list[Choice]]:
    """For each span of a decode window, the choices that agree with its drafts, and one more.

    A choice depends on the tokens before it, the seed and the position. So these are the very choices that
    one step for each would have made, at any temperature.
    """
    by_row, end, kept = {pick.row: choice for pick, choice in zip(window.picks, choices, strict=True)}, 0, []
    for span in window.spans:
        end += len(span.tokens)
        own = [by_row[row] for row in range(end - 1 - span.drafted, end) if row in by_row]
        drafts = span.tokens[len(span.tokens) - span.drafted :]
        agreeing = next((at for at, draft in enumerate(drafts) if draft != own[at].token), len(drafts))
        kept.append(own[: agreeing + 1])
    return kept


def outline(window: Window) -> tuple[str, int]:
    """For people: its kind, and its first position."""
    if not window.spans:
        return "transfer", window.transfers[0].position if window.transfers else 0
    return "prompt" if window.prompt else "decode", window.spans[0].start


def unit_bytes(page_bytes: int, state_bytes: int, state_units: int) -> int:
    """What one stage keeps in a unit of its parking memory: a page, or one part of a state."""
    return max(page_bytes, -(-state_bytes // max(state_units, 1)))
