"""The list in a to-many relation."""

from typing import Any


class Members(list[Any]):
    """Related rows. It knows which are stored as such, so that a save can tell those that were added or removed."""

    __slots__ = ("stored",)

    stored: list[Any]


def stored_members(rows: list[Any]) -> Members:
    members = Members(rows)
    members.stored = rows
    return members


def members_after_assignment(old: list[Any] | None, rows: list[Any]) -> list[Any]:
    """The list that an assignment leaves. It is a plain one where the stored rows are not known."""
    if not isinstance(old, Members):
        return rows
    members = Members(rows)
    members.stored = old.stored
    return members


def added_to(rows: list[Any]) -> list[Any]:
    stored = set(map(id, rows.stored)) if isinstance(rows, Members) else ()
    return [row for row in rows if id(row) not in stored]


def removed_from(rows: Members) -> list[Any]:
    kept = set(map(id, rows))
    return [row for row in rows.stored if id(row) not in kept]
