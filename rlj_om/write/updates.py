"""The intent to set some fields of a row, to given values or to ones computed from it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import Context
from copy import deepcopy
from typing import Any

from pydantic import BaseModel

from rlj_om.backends.pages import models_of
from rlj_om.backends.store import Store
from rlj_om.errors import QueryError
from rlj_om.schema.records.document import Doc
from rlj_om.schema.tables.table import Column, Table
from rlj_om.write.draft import Draft
from rlj_om.write.intents import Intent, RowNoLongerMatches, before_save, differences, origin_of, with_carried_over

Assignments = Mapping[Column, Callable[[Any], Any]]  # each new value, from the row as it is


class Update(Intent):
    """Sets some fields. It fails if one of `watched` is no longer as it was read."""

    __slots__ = (
        "_bare",
        "_basis",
        "_made",
        "as_read",
        "assignments",
        "by_query",
        "context",
        "doc",
        "latest",
        "remembered",
        "watched",
    )

    def __init__(
        self,
        table: Table,
        model: Any,
        assignments: Assignments,
        watched: Collection[Column],
        by_query: bool = False,
        as_read: bool = False,
        context: Context | None = None,
    ) -> None:
        Intent.__init__(self, table, table.key.of(model), model)
        self.assignments = assignments
        self.watched = watched
        self.by_query = by_query
        self.as_read = as_read  # the model holds just its stored values, so they need not be parsed again
        self.context = context  # its caller's, for hooks and validators, where another caller may be sending the write
        self.doc: Doc
        self._bare: Doc  # the new row, before it is given the stored one's deadlines and unknown fields
        self.latest: Doc | None = None  # the row as this process last wrote it, if that is the better guess
        self._basis: tuple[Store, bytes] | None = None  # the row from which `changes` and `_made` were made

    def belief(self) -> Doc | None:
        return self.latest or Intent.belief(self)

    def apply(self, draft: Draft) -> None:
        current = draft.get(self.store, self.key)
        origin = draft.seen.get((id(self.model), self.key), self.origin)
        column = self._differ(origin, current, self.watched) if self.watched and current and origin else None
        if self.by_query and (column or not current):
            raise RowNoLongerMatches
        if not current:
            raise self._missing()
        self._check_is_same_row(draft)
        if column:
            raise self._conflict(column, f"Read it again, or compute it in place, as in {column.path}={column} + 1.")
        if (self.store, current.text) != self._basis:  # a write that is tried again computes only the rows that changed
            self._compute(current)
        self.doc = self._timed(draft, self._made) if self.table.triggers.lifetimes else self._made
        if self.codec.guards_writes:
            self.codec.refuse_unaccepted(self.doc, current)
        draft.put(self.store, self.key, self.doc)
        self.remember(draft, origin, current)
        self.result = self.model

    def remember(self, draft: Draft, origin: Doc | None, current: Doc) -> None:
        """Works out the row that the model is to remember."""
        seen = origin and self.doc
        if origin and origin.text != current.text and not self.by_query:
            [(_, seen)] = self._as_seen([(self, origin)])
        self.remembered = draft.seen[id(self.model), self.key] = seen

    def _as_seen(self, updates: Sequence[tuple["Update", Doc]]) -> list[tuple[Any, Doc]]:
        """Each model, and the row that it read with only its own changes, so that a later save() notices the others."""
        read = {id(update.model): (update.model, origin) for update, origin in updates}
        rows = dict(zip(read, models_of(self.store, self.codec, [doc for _, doc in read.values()]), strict=True))
        for update, _ in updates:
            rows[id(update.model)].__dict__.update(update.changes)
        docs = self.codec.encode(list(rows.values()), self.store.document_form) if rows else []
        return [(model, doc) for (model, _), doc in zip(read.values(), docs, strict=True)]

    def _compute(self, current: Doc) -> None:
        """If only the row's deadlines have changed, `before_save` is not run again: a commit's are not the block's."""
        basis = self._basis if self.table.triggers.before_save else None
        if not basis or basis[0] is not self.store or self._differ(Doc(basis[1]), current, self.table.fields):
            row = self.model if self.as_read and current.text is origin_of(self.model) else self._parse(current)
            [self._bare] = self.codec.encode([self.changed(row)], self.store.document_form)
        self._made, self._basis = (
            with_carried_over(self.codec, self._bare, current, unknown=True),
            (self.store, current.text),
        )

    def changed(self, row: Any) -> Any:
        """Return the row after the update, and note the `changes`."""
        return self.context.copy().run(self._updated, row) if self.context else self._updated(row)

    def _updated(self, row: Any) -> Any:
        table, values = self.table, dict(self.codec.values(row))
        for column, compute in self.assignments.items():
            name, *inner = column.names
            values[name] = assigned_in(values.get(name), inner, compute(row)) if inner else compute(row)
        if table.triggers.before_save:  # it may change a list that the two rows share
            values = deepcopy(values)
        [updated] = before_save(table, self.codec.check([values]))
        self.changes = changes = differences(row.__dict__, updated)
        if not changes.keys().isdisjoint(table.key.names):
            raise QueryError(f"An update cannot change the primary key of {table.name} {self.key}.")
        for column in self.assignments:
            changes[column.names[0]] = updated.__dict__[column.names[0]]
        return updated

    def settle(self) -> None:
        self.show()
        if self.remembered:
            self.table.codec.remember(self.model, self.remembered.text, self.store.record.birth)


def assigned_in(owner: Any, names: Sequence[str], value: Any) -> Any:
    """What an embedded model becomes when a field in it is set, as values still to be validated."""
    if not names:
        return value
    fields = dict(owner) if isinstance(owner, BaseModel | dict) else {}
    return {**fields, names[0]: assigned_in(fields.get(names[0]), names[1:], value)}
