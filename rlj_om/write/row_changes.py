"""Defines `Change`, which tells an `on_write` hook or a reader of the feed what has happened to one row."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Generic, Literal, TypeVar

from rlj_om.errors import QueryError
from rlj_om.schema.documents.reasons import same
from rlj_om.schema.tables.table import Table
from rlj_om.wire.drivers import arun, run
from rlj_om.wire.effects import Op

M_co = TypeVar("M_co", covariant=True)


@dataclass(frozen=True)
class Change(Generic[M_co]):
    """What one commit did to one row. `on_write`, `feed` and `consume` give these."""

    kind: Literal["insert", "update", "delete"]
    """What happened to the row."""
    key: Any
    """The row's primary key."""
    old: M_co | None
    """The row before, or None for an insert."""
    new: M_co | None
    """The row after, or None for a delete."""
    fields: tuple[str, ...]
    """The names of the fields that differ. For an insert or a delete, that is all of them."""
    at: datetime
    """When it was committed, in UTC by the server's clock. In `on_write`, when the hook was called."""
    cursor: str = ""
    """The place in the feed just after this change, for `feed(since=)`. In `on_write` it is empty."""
    _acknowledge: Callable[[], Op[None]] | None = field(default=None, repr=False, compare=False)

    def _ack(self) -> Op[None]:
        if self._acknowledge is None:
            raise QueryError("Only a change from consume() can be acknowledged. Otherwise, keep its cursor yourself.")
        return self._acknowledge()

    def ack(self) -> None:
        """Move the consumer's position past this change. In a transaction, that is part of the commit.

        If another consumer of the same name has dealt with the change, this or the commit raises ConflictError.
        """
        run(self._ack())

    async def aack(self) -> None:
        """Do as `ack` does, without blocking the event loop."""
        await arun(self._ack())


def differing_values(old: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return the old and the new value of each field in which two rows differ."""
    pairs = {name: (old.get(name), new.get(name)) for name in old | new}
    return {name: pair for name, pair in pairs.items() if not same(*pair)}


def change_between(
    table: Table, old: Any, new: Any, at: datetime, cursor: str = "", unreadable: Collection[str] = ()
) -> Change[Any] | None:
    """Return the change from one model to another, either of which may be None. Return None if no field differs.

    The fields whose old values are `unreadable` differ, whatever the old model has in their place.
    """
    values = table.codec.values
    if old is not None and new is not None:
        fields = tuple(dict.fromkeys([*differing_values(values(old), values(new)), *unreadable]))
        return Change("update", new.pk, old, new, fields, at, cursor) if fields else None
    if new is not None:
        return Change("insert", new.pk, None, new, tuple(values(new)), at, cursor)
    return None if old is None else Change("delete", old.pk, old, None, tuple(values(old)), at, cursor)
