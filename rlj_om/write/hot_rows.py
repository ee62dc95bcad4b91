"""Computed updates that a process makes to the same rows at once become one write, so they are not each other's rivals.

Rivals in other processes take turns; see turns.py.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeVar

from rlj_om.backends.store import Store
from rlj_om.errors import ServerError
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import members_read
from rlj_om.schema.tables.table import Table
from rlj_om.wire.effects import Merge, Op
from rlj_om.write.draft import Draft
from rlj_om.write.updates import Update

T = TypeVar("T")
Errors = tuple[type[Exception], ...]


class CannotMerge(Exception):
    """These callers' writes could not be told apart in one, and are to be made one after another."""


class _Caller:
    __slots__ = ("error", "part", "result")

    def __init__(self, part: Any) -> None:
        self.part = part
        self.result: Any = None
        self.error: Exception | None = None


def write_merged(
    table: Table, key: Hashable, part: Any, write: Callable[[list[Any]], Op[T]], shared: Errors = (ServerError,)
) -> Op[T]:
    """The result of `write` for some parts with an equal key, this one among them.

    After an error each is written alone, to find whose it is. A `shared` one is everybody's.
    """
    caller = _Caller(part)
    yield Merge(key, caller, partial(_serve, write, shared), across_threads=not table.triggers.before_save)
    if caller.error:
        raise caller.error
    result: T = caller.result
    return result


def _serve(write: Callable[[list[Any]], Op[Any]], shared: Errors, callers: list[_Caller]) -> Op[None]:
    outage: Exception | None = None
    for group in [callers, *([caller] for caller in callers if len(callers) > 1)]:
        result, error = None, outage
        try:
            result = None if outage else (yield from write([caller.part for caller in group]))
        except shared as failure:  # it may have been applied, and the rest would wait as long again
            error = outage = failure
        except Exception as refusal:
            error = refusal
        for caller in group:
            caller.result, caller.error = result, error
        if group is callers and not error:
            return


class UpdateChain(Update):
    """Updates of one row, each computed from the result of the one before."""

    __slots__ = ("_remembered", "updates")

    def __init__(self, updates: Sequence[Update]) -> None:
        first = updates[0]
        super().__init__(first.table, first.model, {}, first.watched, first.by_query, first.as_read)
        self.updates = updates
        self._remembered: list[tuple[Any, Doc]] = []

    def bind(self, store: Store) -> None:
        super().bind(store)
        ruled = members_read([path for rule in store.record.rules for path in rule.paths])
        for update in self.updates:
            if ruled and not ruled.isdisjoint([column.names[0] for column in update.assignments]):
                raise CannotMerge  # a constraint must hold after each
            update.codec, update.key = self.codec, self.key
            if not self.by_query:
                update.bind(store)
                if update.read_key not in (None, self.key):
                    raise CannotMerge  # its model's key has been changed, for which it alone is to be refused

    def changed(self, row: Any) -> Any:
        for update in self.updates:
            row = update.changed(row)
        return row

    def remember(self, draft: Draft, origin: Doc | None, current: Doc) -> None:
        if not self.by_query:
            self._remembered = self._as_seen([(update, update.origin) for update in self.updates if update.origin])

    def settle(self) -> None:
        for update in () if self.by_query else self.updates:
            update.show()
            update.result = update.model
        for model, doc in self._remembered:
            self.table.codec.remember(model, doc.text, self.store.record.birth)


def chain_updates(updates: Sequence[Update]) -> Update:
    return updates[0] if len(updates) == 1 else UpdateChain(updates)
