"""Computed updates that a process makes to the same rows at once become one write, so they are not each other's rivals.

That write then joins the writes of other rows, as any does; see ordinary.py. It has a queue of its own because it may
have to wait for its turn, which must hold up no other row.
Rivals in other processes take turns; see reservations.py.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeVar

from rlj_om.backends.feed import MergedDoc
from rlj_om.backends.store import Store
from rlj_om.errors import ServerError
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import members_read
from rlj_om.schema.tables.table import Table
from rlj_om.wire.effects import Merge, Op
from rlj_om.write.carried_over import with_carried_over
from rlj_om.write.draft import Draft
from rlj_om.write.updates import Update

T = TypeVar("T")
Errors = tuple[type[Exception], ...]

_MOST_FEED_BYTES = 2**20  # of the versions of a row that one merged write may pass through


class CannotMerge(Exception):
    """These callers' writes could not be told apart in one, and are to be made one after another."""


class _Caller:
    """One caller's part of a merged write, and the outcome for that caller."""

    __slots__ = ("error", "part", "result")

    def __init__(self, part: Any) -> None:
        self.part = part
        self.result: Any = None
        self.error: Exception | None = None


def write_merged(
    table: Table, key: Hashable, part: Any, write: Callable[[list[Any]], Op[T]], shared: Errors = (ServerError,)
) -> Op[T]:
    """Call `write` with this part and those of concurrent callers with an equal key, and return its result.

    After an error each part is written alone, to find whose it is. An error of a `shared` type goes to every caller.
    """
    caller = _Caller(part)
    yield Merge(key, caller, partial(_write_for_callers, write, shared), across_threads=not table.triggers.before_save)
    if caller.error:
        raise caller.error
    result: T = caller.result
    return result


def _write_for_callers(write: Callable[[list[Any]], Op[Any]], shared: Errors, callers: list[_Caller]) -> Op[None]:
    """Write all callers' parts together, and leave the outcome on each. If that is refused, write each part alone."""
    error = yield from _write_group(write, callers)
    if error is None or len(callers) == 1:
        return
    for caller in callers:
        if isinstance(error, shared):  # it may have been applied, and the rest would wait as long again
            caller.error = error
        else:
            error = yield from _write_group(write, [caller])


def _write_group(write: Callable[[list[Any]], Op[Any]], group: list[_Caller]) -> Op[Exception | None]:
    """Write some callers' parts in one call, give each caller the result or the error, and return the error."""
    result, error = None, None
    try:
        result = yield from write([caller.part for caller in group])
    except Exception as failure:
        error = failure
    for caller in group:
        caller.result, caller.error = result, error
    return error


class UpdateChain(Update):
    """Updates of one row, each computed from the result of the one before.

    It `follows_other_rows` if the same callers' query has picked other rows before this one.
    """

    def __init__(self, updates: Sequence[Update], follows_other_rows: bool) -> None:
        first = updates[0]
        super().__init__(first.table, first.model, {}, first.watched, first.by_query, first.as_read)
        self.updates = updates
        self._follows_other_rows = follows_other_rows
        self._rows_between: list[Any] = []  # the result of each update but the last
        self._remembered: list[tuple[Any, Doc]] = []

    def bind(self, store: Store) -> None:
        """Bind every update to the store. Raise CannotMerge if one must be checked or reported on its own."""
        super().bind(store)
        if store.record.feed_lifetime_ms and self._follows_other_rows:
            raise CannotMerge  # the feed must have all of one caller's rows before any of the next caller's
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
        results = []
        for update in self.updates:
            row = update.changed(row)
            results.append(row)
        self._rows_between = results[:-1]
        return row

    def apply(self, draft: Draft) -> None:
        """Put the last update's result into the draft, with the earlier results if the table has a feed."""
        current = draft.get(self.store, self.key)
        super().apply(draft)
        if current and self.store.record.feed_lifetime_ms:
            draft.put(self.store, self.key, MergedDoc(self.doc, self._versions_between(current)))

    def _versions_between(self, current: Doc) -> list[bytes]:
        """Return the documents that all but the last update make. Raise CannotMerge if no entry can hold them."""
        store = self.store
        changes_partition = len(store.shards) > 1 and store.shard_of(current.data) is not store.shard_of(self.doc.data)
        if changes_partition or len(self.doc.text) * len(self.updates) > _MOST_FEED_BYTES:
            raise CannotMerge
        docs = self.codec.encode(self._rows_between, store.document_form)
        docs = [with_carried_over(self.codec, doc, current, unknown=True) for doc in docs]
        for doc in docs if self.codec.guards_writes else ():
            self.codec.refuse_unaccepted(doc, current)
        return [doc.text for doc in docs]

    def remember(self, draft: Draft, origin: Doc | None, current: Doc) -> None:
        if not self.by_query:
            self._remembered = self._as_seen([(update, update.origin) for update in self.updates if update.origin])

    def settle(self) -> None:
        if not self.by_query:
            for update in self.updates:
                update.show()
                update.result = update.model
        for model, doc in self._remembered:
            self.table.codec.remember(model, doc.text, self.store.identity)


def chain_updates(updates: Sequence[Update], follows_other_rows: bool = False) -> Update:
    """Return one update that has the effect of all these, in their order."""
    return updates[0] if len(updates) == 1 else UpdateChain(updates, follows_other_rows)
