"""What a user can ask of one row. An intent is applied to a draft as many times as it takes."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from rlj_om.backends.pages import models_of
from rlj_om.backends.store import Store
from rlj_om.errors import (
    ConflictError,
    DeletedError,
    NotFoundError,
    QueryError,
    SchemaError,
    StorageError,
    UniqueError,
)
from rlj_om.expr.compile import column_getter
from rlj_om.schema.documents.reasons import same
from rlj_om.schema.evolution.field_expiry import default_ttl
from rlj_om.schema.evolution.fit import SchemaComparison
from rlj_om.schema.evolution.remembered_rows import as_migrated
from rlj_om.schema.records import document
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.table_identity import NO_TABLE
from rlj_om.schema.tables.computed import forget_computed
from rlj_om.schema.tables.table import Column, Table
from rlj_om.schema.tables.triggers import now
from rlj_om.write.carried_over import deadlines_by_member, with_carried_over, with_unknown_as_read
from rlj_om.write.draft import Draft
from rlj_om.write.origins import lapsed_error, origin_of, refuse_other_server, refuse_other_tenant

_NONE: Mapping[str, float] = {}


class RowNoLongerMatches(Exception):
    """A row that a query picked has changed so that the query may no longer pick it."""


class Intent:  # not an ABC, which would make isinstance() slow
    """One requested change to one row. It is bound to a store, applied to each draft, and settled once written."""

    may_need_memory = True  # whether it may need more memory
    # Each of these starts as the class has it.
    result: Any = None
    changes: dict[str, Any] | None = None  # values that the model is to take once it is written
    model_has_changes = False  # it has taken them already, in a transaction
    has_guessed_key = False  # its key is thought to be the sequence's next, which the script must confirm

    @property
    def needs_row(self) -> bool:
        """Whether it does nothing where there is no row."""
        return False

    @property
    def may_copy_row(self) -> bool:
        """Whether the caller has asked for it in a way that also suits a model from another tenant or server."""
        return False

    @property
    def size(self) -> int:
        """The bytes of its row, as far as they are known."""
        return len(origin_of(self.model) or b"")

    def __init__(self, table: Table, value: Any, model: Any = None) -> None:
        if value is None:
            raise StorageError(
                f"This {table.name} has no {table.key}. Save it first, give it one, or have rows numbered as they "
                "are saved, with Field(primary_key=True, auto=True).",
                model=table.model,
                fields=table.key.names,
            )
        self.table = table
        self.primary_key = table.source.key.kind.plain(value)
        self.model = model

    def bind(self, store: Store) -> None:
        """Attach the intent to a store, and work out the row's key and the document from which its model was read."""
        self.store, self.codec = store, store.codec(self.table)
        self.key = store.key_text(self.primary_key)
        self.origin: Doc | None = None  # the row as the model was read
        self.read_key: str | None = None  # the key that the model had then
        self.is_from_other_table = False  # that was from another table, or from this one before it was made anew
        if text := origin_of(self.model):
            doc = Doc(text)
            self.read_key = store.key_of(data := doc.data)
            if self.read_key == self.key:
                birth, here = self.model._birth, store.identity
                if birth is not here:
                    self.is_from_other_table = birth.table_id != here.table_id or birth.prefix not in ("", here.prefix)
                    if not self.may_copy_row:
                        refuse_other_tenant(self.table, birth.prefix, here.prefix)
                        refuse_other_server(self.table, birth, here)
                    if self.is_from_other_table:
                        doc = Doc(document.dumps(data))  # any backend reads that
                    doc = as_migrated(doc, birth.defaults, store.record.fields)
                self.origin = doc

    def belief(self) -> Doc | None:
        """Return the row that is assumed to be stored, until the server says otherwise."""
        return None if self.is_from_other_table else self.origin

    @abstractmethod
    def apply(self, draft: Draft) -> None:
        """Make the change in a draft, or raise the error that refuses it."""

    def settle(self) -> None:
        """Bring the user's model up to date, once the write is done."""

    def show(self) -> None:
        """Give the model its new values, unless it has them already."""
        if self.changes and not self.model_has_changes:
            assign(self.model, self.changes)
        self.model_has_changes = True

    def about(self, *fields: str) -> dict[str, Any]:
        """Return the attributes of an error that concerns the row."""
        return {"model": self.table.model, "key": self.primary_key, "fields": fields}

    def _with_field_ttls(self, draft: Draft, doc: Doc, given: Mapping[str, float] = _NONE) -> Doc:
        """Return the document with the given times to live for its fields, and the declared one where there is none."""
        declared, asked = (
            deadlines_by_member(self.codec, {name: draft.deadline_in(seconds) for name, seconds in lifetimes.items()})
            for lifetimes in (self.table.triggers.field_ttls, given)
        )
        return document.with_field_deadlines(doc, declared | doc.field_deadlines | asked)

    def _parse(self, doc: Doc) -> Any:
        return models_of(self.store, self.codec.with_factory_defaults, [doc])[0]

    def _differing_column(self, a: Doc, b: Doc, columns: Collection[Column]) -> Column | None:
        """Return a column in which two documents differ, or None. Equal values can be spelt in different ways."""
        if a.text == b.text:
            return None
        adapted = self.codec.adapts_rows  # then a field may be stored under another name
        suspects = [c for c in columns if adapted or a.data.get(c.names[0]) != b.data.get(c.names[0])]
        old, new = (self._parse(a), self._parse(b)) if suspects else (None, None)
        return next((c for c in suspects if not same(column_getter(c)(old), column_getter(c)(new))), None)

    def _conflict_error(self, column: Column, remedy: str) -> ConflictError:
        message = f"{self.table.name} {self.key}: {column.path} has changed since it was read. {remedy}"
        return ConflictError(message, **self.about(str(column.path)), stale=True)

    def _former_key(self, draft: Draft) -> str | None:
        """Return the key under which the model was last read or saved, if it has been given another since."""
        known_as = draft.keys_saved.get(id(self.model), self.read_key)
        return None if known_as == self.key else known_as

    def _check_is_same_row(self, draft: Draft) -> None:
        """Raise if the model was read as another row than the one that now has its key here."""
        former_key = self._former_key(draft)
        if former_key is not None and draft.get(self.store, self.key):
            raise QueryError(
                f"This {self.table.name} was read as {former_key}, and its key has since been changed to {self.key}, "
                "which is another row's. Read that row to change or delete it.",
                **self.about(*self.table.key.names),
            )
        stored = draft.known[self.store][self.key] if self.is_from_other_table else None
        if stored and self.origin and (column := self._differing_column(self.origin, stored, self.table.fields)):
            raise self._conflict_error(column, "It was read from a table that has gone.")

    def _row_seen_by_model(self, draft: Draft) -> Doc | None:
        """Return the row as the model last saw it, which may have been in an earlier write of this draft."""
        return draft.rows_seen_by_models.get((id(self.model), self.key), self.origin)

    def _check_has_not_lapsed(self, draft: Draft, current: Doc | None) -> None:
        """Raise ConflictError if the row was due to expire by now, as the model read it, but has another deadline.

        The stored row may then be a new one with the same key. Even if its fields are all the same, that cannot be
        told from a row that was renewed. `current` is the row as the draft's earlier writes have left it.
        """
        seen = self._row_seen_by_model(draft)
        if not (current and seen and seen is not current and (deadline := seen.deadline)):
            return
        stored = draft.known[self.store][self.key]
        is_as_read = self.origin and self.origin.deadline == deadline  # and not as this draft has set it
        if is_as_read and stored and stored.deadline != deadline and draft.has_passed(deadline):
            raise lapsed_error(self.table, self.primary_key)

    def _not_found_error(self) -> NotFoundError:
        """Return the error for a row that is not there: DeletedError if the model was read from it."""
        if self.origin:
            return DeletedError(
                f"{self.table.name} {self.key} was deleted, or expired, after it was read. "
                "Use save(force=True) to store it again.",
                **self.about(),
                stale=True,
            )
        return NotFoundError(f"There is no {self.table.name} {self.key}. Save it first.", **self.about())


def assign(model: Any, values: Mapping[str, Any]) -> None:
    """Give a model values that are valid already, and unload the relations that they outdate."""
    state = model.__dict__
    state.update(values)
    if model.__cached_fields__:
        forget_computed(model)
    relations = model.__relations__
    if relations.keys().isdisjoint(state):
        model.__pydantic_fields_set__.update(values)
        return
    model.__pydantic_fields_set__.update(values.keys() - relations.keys())
    for name, relation in relations.items():
        foreign_key = relation.own_key if name in state and name not in values else None
        if foreign_key is None or values.keys().isdisjoint(foreign_key.names):
            continue
        if relation.key_for(state[name]) != foreign_key.of(model):
            del state[name]


def before_save(table: Table, rows: list[Any]) -> list[Any]:
    """Run the model's `before_save` hook, if any, on some rows, and return them validated again."""
    hook, codec = table.triggers.before_save, table.codec
    if hook is None:
        return rows
    for row in rows:
        hook(row)
    return codec.check(list(map(codec.values, rows)))


def differences(old: Mapping[str, Any], row: Any) -> dict[str, Any]:
    """Return the row's values that are not the same in `old`."""
    return {name: value for name, value in row.__dict__.items() if name not in old or old[name] != value}


class Save(Intent):
    """The intent to store a whole model. `nx` requires that there is no row yet, and `xx` that there is one."""

    nx = xx = force = False
    ttl: float | None = None
    field_ttls: Mapping[str, float] = _NONE
    raise_if_skipped = False  # whether it is an error for `nx` or `xx` to hold it back
    insert_time_fields: Sequence[str] = ()  # fields that hold the time of the insert, if it turns out to be one
    doc: Doc

    def __init__(self, table: Table, model: Any, checked: Any) -> None:
        Intent.__init__(self, table, table.key.of(checked), model)
        self.validated_copy = checked  # a validated copy of the model

    @property
    def needs_row(self) -> bool:
        return self.xx

    @property
    def may_copy_row(self) -> bool:
        return self.nx or self.force

    @property
    def size(self) -> int:
        return len(self.doc.text)

    def apply(self, draft: Draft) -> None:
        """Put the model's document into the draft. Raise if the row has changed or gone since the model was read."""
        store, key = self.store, self.key
        current = draft.get(store, key)
        if (self.nx and current) or (self.xx and not current):
            if self.raise_if_skipped:
                raise self._key_taken_error() if current else self._not_found_error()
            self.result = None
            return
        if current and not self.force and self._former_key(draft) is not None:
            raise self._key_taken_error()
        identity = (model_id := id(self.model), key)
        is_copy_to_new_table = self.is_from_other_table and not current
        origin = draft.rows_seen_by_models.get(identity, None if is_copy_to_new_table else self.origin)
        if origin and origin is not current and not (self.force or self.nx):
            if not current:
                raise self._not_found_error()
            if column := self._differing_column(origin, current, self.table.fields):
                raise self._conflict_error(column, "Read it again, update() just your fields, or save(force=True).")
            self._check_has_not_lapsed(draft, current)
        doc = self._with_insert_times(current) if self.insert_time_fields else self.doc
        if self.origin and not current:
            doc = with_unknown_as_read(store, self.codec, doc, self.origin)
        ttl = self.ttl
        if ttl is None and not current and self.table.meta.ttl is not None:
            ttl = default_ttl(self.table)
        if ttl is not None:
            doc = with_carried_over(self.codec, doc, current, unknown=bool(origin), deadline=draft.deadline_in(ttl))
            draft.end(store, doc)
        elif current:
            doc = with_carried_over(self.codec, doc, current, unknown=bool(origin))
        if self.field_ttls or self.table.triggers.field_ttls:
            doc = self._with_field_ttls(draft, doc, self.field_ttls)
        if self.codec.guards_writes:
            self.codec.refuse_unaccepted(doc, current)
        draft.put(store, key, doc)
        self.written = draft.rows_seen_by_models[identity] = doc
        draft.keys_saved[model_id] = key
        self.result = self.model

    def _key_taken_error(self) -> UniqueError:
        message = f"There is a {self.table.name} {self.key} already. Use another key, or change that row."
        return UniqueError(message, **self.about(*self.table.key.names), value=self.primary_key)

    def _with_insert_times(self, current: Doc | None) -> Doc:
        """Return the document with the insert times of the row that it replaces, and note them for the model."""
        row = self.validated_copy
        with suppress(SchemaError):  # a row that no longer fits can still be replaced
            stored = self._parse(current) if current else row
            row = row.model_copy(update={n: getattr(stored, n) or getattr(row, n) for n in self.insert_time_fields})
        self.changes = {**(self.changes or {}), **{name: getattr(row, name) for name in self.insert_time_fields}}
        return self.codec.encode([row], self.store.document_form)[0] if current else self.doc

    def settle(self) -> None:
        if self.result is not None:
            if self.changes:
                self.show()
            self.table.codec.remember(self.model, self.written.text, self.store.identity)


class Orphans:
    """Clears the foreign keys of the children that one deletion leaves behind, as an update of each would."""

    __slots__ = ("_made", "_moment")

    def __init__(self) -> None:
        # A deletion is applied again at each attempt and at the commit, and must give the same rows each time.
        self._moment: datetime | None = None
        self._made: dict[tuple[Store, bytes], Doc] = {}

    def cleared(self, store: Store, doc: Doc, members: Sequence[str]) -> Doc:
        """Return the child's document with None for this foreign key, after `auto_now` and `before_save`."""
        table: Table | None = getattr(store.model, "__table__", None)
        bare = store.edited(doc, dict.fromkeys(members))
        if table is None or not (table.triggers.at_write or table.triggers.before_save):
            return bare
        if (store, bare.text) not in self._made:
            self._made[store, bare.text] = self._updated(store, table, bare)
        return self._made[store, bare.text]

    def _updated(self, store: Store, table: Table, doc: Doc) -> Doc:
        """Return a child's document after its model's `auto_now` fields and `before_save` hook have acted."""
        codec = store.codec(table)
        if codec.adapts_rows and (reason := SchemaComparison(table, store.record).refusal(writing=True)):
            raise SchemaError(reason)
        self._moment = self._moment or now()
        [row] = models_of(store, codec.with_factory_defaults, [doc])
        key = table.key.of(row)
        values = codec.values(row) | dict.fromkeys(table.triggers.at_write, self._moment)
        [updated] = before_save(table, codec.check([values]))
        if table.key.of(updated) != key:
            raise QueryError(f"An update cannot change the primary key of {table.name} {key}.")
        [new] = codec.encode([updated], store.document_form)
        new = with_carried_over(codec, new, doc, unknown=True)
        if codec.guards_writes:
            codec.refuse_unaccepted(new, doc)
        return new


class Delete(Intent):
    """The intent to delete a row, and to apply `on_delete` to its children.

    `watched` has the columns by which a query picked the row.
    With `raise_if_changed`, the row must be as its model was read.
    """

    may_need_memory = False

    def __init__(self, table: Table, value: Any, model: Any = None, watched: Collection[Column] | None = None) -> None:
        super().__init__(table, value, model)
        self.watched = watched
        self.raise_if_changed = False
        self.orphans = Orphans()

    @property
    def needs_row(self) -> bool:
        return True

    def apply(self, draft: Draft) -> None:
        """Delete the row in the draft, and set `result` to the number of rows deleted, 0 or 1."""
        current = draft.get(self.store, self.key)
        if self.raise_if_changed and (origin := self._row_seen_by_model(draft)):
            self._check_unchanged(draft, origin, current)
        if self.watched is None:
            self._check_has_not_lapsed(draft, current)
        else:
            stored = draft.known[self.store][self.key]
            if not stored or (self.origin and self._differing_column(self.origin, stored, self.watched)):
                raise RowNoLongerMatches
        self._check_is_same_row(draft)
        draft.delete(self.store, self.key, self.orphans.cleared)
        draft.rows_seen_by_models[id(self.model), self.key] = None
        self.result = int(current is not None or self.watched is not None)

    def _check_unchanged(self, draft: Draft, origin: Doc, current: Doc | None) -> None:
        """Raise if the row has been changed or deleted by another writer since its model was read."""
        stored = draft.known[self.store][self.key]
        if not (current or stored):
            raise self._not_found_error()
        # It may differ from both, where this write has itself changed the row, or deleted it by a cascade.
        columns = [self._differing_column(origin, doc, self.table.fields) for doc in (current, stored) if doc]
        if all(columns) and columns[0]:
            raise self._conflict_error(columns[0], "Read it again, or delete it by its key.")

    def settle(self) -> None:
        if self.model is not None:  # it is now like a new one, and can be saved again
            self.table.codec.remember(self.model, None, NO_TABLE)


class Expire(Intent):
    """The intent to set a row's time to live, or with None to clear it."""

    may_need_memory = False  # it is a way to free memory
    _remembered: Doc | None = None  # the row as its model was read, but with the new deadline

    def __init__(self, table: Table, model: Any, seconds: float | None) -> None:
        super().__init__(table, table.key.of(model), model)
        self.seconds = seconds
        self.orphans = Orphans()

    def apply(self, draft: Draft) -> None:
        """Set or clear the row's deadline in the draft. A time that is not positive deletes the row."""
        current = draft.get(self.store, self.key)
        if not current:
            raise self._not_found_error()
        self._check_is_same_row(draft)
        if not current.data:
            raise SchemaError(f"{self.table.name} {self.key} is not a JSON object. Replace or delete it.")
        self._check_has_not_lapsed(draft, current)
        if self.seconds is not None and self.seconds <= 0:
            draft.delete(self.store, self.key, self.orphans.cleared)
            return
        deadline = None if self.seconds is None else draft.deadline_in(self.seconds)
        doc = self._with_deadline(current, deadline)
        if deadline is None:
            doc.clears_ttl = True
        else:
            draft.end(self.store, doc)
        draft.put(self.store, self.key, doc)
        # The model learns the new deadline alone, so that saving it still conflicts with other writers' changes.
        if seen := self._row_seen_by_model(draft):
            self._remembered = doc if seen is current else self._with_deadline(seen, deadline)
            draft.rows_seen_by_models[id(self.model), self.key] = self._remembered

    def _with_deadline(self, doc: Doc, deadline: int | None) -> Doc:
        if deadline is None:
            return self.store.edited(doc, {}, without=document.EXPIRES)
        return self.store.edited(doc, {document.EXPIRES: deadline})

    def settle(self) -> None:
        if self._remembered:
            self.table.codec.remember(self.model, self._remembered.text, self.store.identity)
