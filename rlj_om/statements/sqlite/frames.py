"""Examines the frames of windows, for the exact sums and means that run over them."""

from dataclasses import replace

from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import (
    Expression,
    Window,
)


def _frame_word(part: str | Expression) -> str:
    """Return a keyword or a constant offset of a window's frame as text, and any other offset as nothing."""
    match part:
        case str(word) | nodes.LiteralValue(word) | nodes.BoundValue(word):
            return str(word)
    return ""


def may_be_empty(window: Window) -> bool:
    """Say whether a window's frame can lack the current row, and so have no rows at all."""
    words = [part for part in window.frame if isinstance(part, str)]
    if not words:
        return False
    middle = words.index("AND")
    return "FOLLOWING" in words[:middle] or "PRECEDING" in words[middle:] or words[-1].startswith("EXCLUDE")


def with_current_row(window: Window) -> Window | None:
    """Widen a frame of all earlier rows, or of all later ones, by the current row. Return None for any other."""
    words = " ".join(map(_frame_word, window.frame))
    wider = {
        "ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING": "ROWS UNBOUNDED PRECEDING",
        "ROWS BETWEEN 1 FOLLOWING AND UNBOUNDED FOLLOWING": "ROWS BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING",
    }
    return replace(window, frame=[wider[words]]) if words in wider else None
