"""Places in a feed. A cursor has a position for each of the feed's streams, joined by underscores.

A position is the id of the last entry that was read. Within an entry, a dot and the number of its changes that were
read follow that.
"""

import re

from rlj_om.errors import QueryError

START = "0-0"
_POSITION = r"[0-9]{1,19}-[0-9]{1,19}(\.[0-9]{1,9})?"
_CURSOR = re.compile(rf"{_POSITION}(_{_POSITION})*")


def positions_in(cursor: object) -> list[str]:
    """Return a cursor's positions. Raise QueryError if it is no cursor."""
    if not (isinstance(cursor, str) and _CURSOR.fullmatch(cursor)):
        raise QueryError(f"{cursor!r:.60} is not a cursor of a feed. Give the `cursor` of a change.")
    return cursor.split("_")


def cursor_of(positions: list[str]) -> str:
    return "_".join(positions)


def entry_id(position: str) -> str:
    return position.partition(".")[0]


def changes_read(position: str) -> int:
    """Return how many changes of its entry a position is past, if it is within that entry, and otherwise 0."""
    return int(position.partition(".")[2] or 0)


def rank(position: str) -> tuple[int, int]:
    """Return the time in milliseconds and the sequence number of a position's entry, by which entries are ordered."""
    milliseconds, _, number = entry_id(position).partition("-")
    return int(milliseconds), int(number)


def range_start(position: str) -> str:
    """Return where an XRANGE starts that gives what follows a position."""
    return entry_id(position) if "." in position else f"({position}"
