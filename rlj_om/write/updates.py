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
from rlj_om.write.carried_over import with_carried_over
from rlj_om.write.draft import Draft
from rlj_om.write.intents import Intent, RowNoLongerMatches, before_save, differences
from rlj_om.write.origins import origin_of

Assignments = Mapping[Column, Callable[[Any], Any]]  # each new value, from the row as it is


class Update(Intent):
    """The intent to set some fields of a row. It fails if a `watched` column is no longer as it was read."""

    last_written: Doc | None = None  # the row as this process last wrote it, if that is the better guess
    _computed_from: tuple[Store, bytes] | None = None  # the row from which `changes` and `_made` were made
    _is_computed_ahead = False  # `changes` and `_own_document` have been made from the model, and not used yet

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
        self._own_document: Doc  # the new row, before it is given the stored one's deadlines and unknown fields

    @property
    def replaced_text(self) -> bytes | None:
        """The stored row from which the new one was last computed."""
        return self._computed_from[1] if self._computed_from else None

    def belief(self) -> Doc | None:
        return self.last_written or Intent.belief(self)

    def apply(self, draft: Draft) -> None:
        """Compute the new row from the draft's, and put it into the draft."""
        current = draft.get(self.store, self.key)
        origin = draft.rows_seen_by_models.get((id(self.model), self.key), self.origin)
        column = self._differing_column(origin, current, self.watched) if self.watched and current and origin else None
        if self.by_query and (column or not current):
            raise RowNoLongerMatches
        if not current:
            raise self._not_found_error()
        self._check_is_same_row(draft)
        if column:
            raise self._conflict_error(
                column, f"Read it again, or compute it in place, as in {column.path}={column} + 1."
            )
        if self.watched and not self.by_query:
            self._check_has_not_lapsed(draft, current)
        if (self.store, current.text) != self._computed_from:  # another try computes only the rows that changed
            self._compute(current)
        self.doc = self._with_field_ttls(draft, self._made) if self.table.triggers.field_ttls else self._made
        if self.codec.guards_writes:
            self.codec.refuse_unaccepted(self.doc, current)
        draft.put(self.store, self.key, self.doc)
        self.remember(draft, origin, current)
        self.result = self.model

    def remember(self, draft: Draft, origin: Doc | None, current: Doc) -> None:
        """Work out the row that the model is to remember."""
        seen = self.doc if origin else None
        if origin and origin.text != current.text and not self.by_query:
            [(_, seen)] = self._as_seen([(self, origin)])
        self.remembered = draft.rows_seen_by_models[id(self.model), self.key] = seen

    def _as_seen(self, updates: Sequence[tuple["Update", Doc]]) -> list[tuple[Any, Doc]]:
        """Return each model with the row that it read plus only its own changes, so that save() notices others'."""
        read = {id(update.model): (update.model, origin) for update, origin in updates}
        rows = dict(zip(read, models_of(self.store, self.codec, [doc for _, doc in read.values()]), strict=True))
        for update, _ in updates:
            rows[id(update.model)].__dict__.update(update.changes)
        docs = self.codec.encode(list(rows.values()), self.store.document_form) if rows else []
        return [
            (model, with_carried_over(self.codec, doc, origin, unknown=False))
            for (model, origin), doc in zip(read.values(), docs, strict=True)
        ]

    def _compute(self, current: Doc) -> None:
        """Compute the updated document from the current one.

        If only the row's deadlines have changed since the last time, as at a commit, `before_save` is not run again.
        """
        is_models_row = self.as_read and current.text is origin_of(self.model)
        can_reuse_result, self._is_computed_ahead = self._is_computed_ahead and is_models_row, False
        if self.table.triggers.before_save and (basis := self._computed_from) and basis[0] is self.store:
            can_reuse_result = not self._differing_column(Doc(basis[1]), current, self.table.fields)
        if not can_reuse_result:
            row = self.model if is_models_row else self._parse(current)
            [self._own_document] = self.codec.encode([self.changed(row)], self.store.document_form)
        self._made = with_carried_over(self.codec, self._own_document, current, unknown=True)
        self._computed_from = (self.store, current.text)

    @staticmethod
    def compute_ahead(updates: Sequence["Update"]) -> int:
        """Compute bound updates of one table from their models, all at once. Return the bytes of the new rows.

        If any is refused, each is left to be computed when it is applied, which raises the error in its turn.
        """
        codec, form = updates[0].codec, updates[0].store.document_form
        try:
            rows = codec.check([update._assigned(update.model) for update in updates])
            docs = codec.encode(rows, form)
            for update, row, doc in zip(updates, rows, docs, strict=True):
                update._computed_from = None
                update._note_changes(update.model, row)
                update._own_document, update._is_computed_ahead = doc, True
        except Exception:
            return sum([update.size for update in updates])
        return sum([len(doc.text) for doc in docs])

    def changed(self, row: Any) -> Any:
        """Return the row after the update, and note the `changes`."""
        return self._updated(row) if self.context is None else self.context.copy().run(self._updated, row)

    def _updated(self, row: Any) -> Any:
        """Return the validated row after the assignments and `before_save`, and note the `changes`."""
        values = self._assigned(row)
        if self.table.triggers.before_save:  # it may change a list that the two rows share
            values = deepcopy(values)
        [updated] = before_save(self.table, self.codec.check([values]))
        self._note_changes(row, updated)
        return updated

    def _assigned(self, row: Any) -> dict[str, Any]:
        """Return the row's values after the assignments, still to be validated."""
        values = dict(self.codec.values(row))
        for column, compute in self.assignments.items():
            name, *inner = column.names
            values[name] = assigned_in(values.get(name), inner, compute(row)) if inner else compute(row)
        return values

    def _note_changes(self, row: Any, updated: Any) -> None:
        """Set `changes` to the values that were assigned or that differ. Raise QueryError if the key does."""
        self.changes = changes = differences(row.__dict__, updated)
        if not changes.keys().isdisjoint(self.table.key.names):
            raise QueryError(f"An update cannot change the primary key of {self.table.name} {self.key}.")
        for column in self.assignments:
            changes[column.names[0]] = updated.__dict__[column.names[0]]

    def settle(self) -> None:
        self.show()
        if self.remembered:
            self.table.codec.remember(self.model, self.remembered.text, self.store.identity)


def assigned_in(owner: Any, names: Sequence[str], value: Any) -> Any:
    """Return an embedded model's values, still to be validated, with the field at the path `names` set."""
    if not names:
        return value
    fields = dict(owner) if isinstance(owner, BaseModel | dict) else {}
    return {**fields, names[0]: assigned_in(fields.get(names[0]), names[1:], value)}
