"""The list in a to-many relation."""

from typing import Any


class Members(list[Any]):
    """The rows of a to-many relation. It remembers those that are stored, so that a save can tell what changed."""

    __slots__ = ("stored",)

    stored: list[Any]


def stored_members(rows: list[Any]) -> Members:
    """Return the list of a relation whose rows have just been read or saved."""
    members = Members(rows)
    members.stored = rows
    return members


def members_after_assignment(old: list[Any] | None, rows: list[Any]) -> list[Any]:
    """Return the list that assigning `rows` to a relation leaves. It is a plain one if the stored rows are unknown."""
    if not isinstance(old, Members):
        return rows
    members = Members(rows)
    members.stored = old.stored
    return members


def added_to(rows: list[Any]) -> list[Any]:
    """List the rows that have been put into a relation since it was read or saved."""
    stored = set(map(id, rows.stored)) if isinstance(rows, Members) else ()
    return [row for row in rows if id(row) not in stored]


def removed_from(rows: Members) -> list[Any]:
    """List the rows that have been taken out of a relation since it was read or saved."""
    kept = set(map(id, rows))
    return [row for row in rows.stored if id(row) not in kept]
