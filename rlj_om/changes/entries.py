"""Turns the documents in a feed's entries into changes to models, which may have changed since those were written."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from rlj_om.backends.store import Store
from rlj_om.schema.documents.codec import UnreadableDocument
from rlj_om.schema.evolution.stored_fields import conversion_to, objects_at
from rlj_om.schema.records import document
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import WRONG_TYPE_ERRORS, Data, Names, StoredField
from rlj_om.schema.tables.table import Table
from rlj_om.write.row_changes import Change, change_between

_EPOCH = datetime.fromtimestamp(0, UTC)


class EntryReader:
    """Reads the rows of a feed's entry, which was committed at a server's time in milliseconds."""

    def __init__(self, table: Table, store: Store, committed_at: int) -> None:
        self._table = table
        self._store = store
        self._codec = store.codec(table).with_factory_defaults
        self._committed_at = committed_at
        self.at = _EPOCH + timedelta(milliseconds=committed_at)

    def change(self, old_text: bytes, new_text: bytes, cursor: str) -> Change[Any] | None:
        """Return the change between two documents of either backend, or None if no field differs.

        Raise UnreadableDocument if the new one no longer fits the model, or the old one of a delete.
        """
        old_data, new_data = self._brought_up_to_date(old_text), self._brought_up_to_date(new_text)
        new = self._model(new_data) if new_text else None
        unreadable: list[str] = []
        try:
            old = self._model(old_data) if old_text else None
        except UnreadableDocument:
            if new is None:
                raise
            old, unreadable = self._model_of_what_fits(old_data, new_data)
        return change_between(self._table, old, new, self.at, cursor, unreadable)

    def _brought_up_to_date(self, text: bytes) -> Data:
        """Return a document's values as the migrations since would have left them: renamed, filled in and converted."""
        data = Doc(text).data if text else {}
        self._give_up_retired_names(data)
        for field in sorted(self._store.record.fields, key=lambda field: len(field.names)) if data else ():
            name, convert = field.names[-1], conversion_to(field.type) if field.was_retyped_by_rewrite else None
            if not (field.earlier_names or field.earlier_defaults or convert):
                continue
            default = field.default_at(self._committed_at) if field.earlier_defaults else ""
            earlier_names = self._own_earlier_names(field) if field.earlier_names else []
            for holder in objects_at(data, field.names[:-1]):
                for earlier in earlier_names:
                    if earlier in holder:
                        holder.setdefault(name, holder[earlier])
                if default and name not in holder:
                    holder[name] = document.loads(default)
                if convert and name in holder:
                    with suppress(*WRONG_TYPE_ERRORS):  # the model will say what is wrong with it
                        holder[name] = convert(holder[name])
        return data

    def _give_up_retired_names(self, data: Data) -> None:
        """Repeat on a document, in order, the renamings and removals that have been finished since it was written."""
        for retired in self._store.record.retired_names:
            if self._committed_at > retired.until or (not retired.successor and self._is_old_readers(retired.names)):
                continue
            for holder in objects_at(data, retired.names[:-1]):
                if retired.names[-1] in holder:
                    value = holder.pop(retired.names[-1])
                    if retired.successor:
                        holder.setdefault(retired.successor, value)

    def _is_old_readers(self, names: Names) -> bool:
        """Tell whether a removed field is listed again only because an old model, which requires it, is reading.

        A new field with no default comes into use through a migration, which marks it as required.
        """
        return any(
            field.names == names and not (field.default or field.has_default_factory or field.required)
            for field in self._store.record.fields
        )

    def _own_earlier_names(self, field: StoredField) -> list[str]:
        """List, latest first, the earlier names of a field that can mean no other field."""
        if field.rename_stage:
            return [field.earlier_names[-1]]
        parent = field.names[:-1]
        others = [other for other in self._store.record.fields if other is not field and other.names[:-1] == parent]
        taken = {name for other in others for name in (other.names[-1], *other.earlier_names)}
        taken |= {retired.names[-1] for retired in self._store.record.retired_names if retired.names[:-1] == parent}
        return [name for name in reversed(field.earlier_names) if name not in taken]

    def _model(self, data: Data) -> Any:
        """Return the model for some values. It counts as read from them, so writing it loses no later change."""
        record, text = self._store.record, document.dumps(data)
        try:
            [model] = self._codec.parse(text, self._store.document_form)
        except UnreadableDocument:
            if not self._replace_forbidden_nones(data):
                raise
            return self._model(data)
        self._codec.remember(model, text, self._store.identity)
        for field in record.fields:  # a factory would invent a value that the row never had
            name = field.names[0]
            if field.has_default_factory and len(field.names) == 1 and name not in data and name in vars(model):
                vars(model)[name] = None
        return model

    def _replace_forbidden_nones(self, data: Data) -> bool:
        """Put the default in place of each None that a migration has since replaced. Return whether there was any."""
        has_replaced = False
        for field in self._store.record.fields:
            name = field.names[-1]
            for holder in objects_at(data, field.names[:-1]) if field.replaces_none else ():
                if name in holder and holder[name] is None:
                    del holder[name]
                    since = [default for until, default in field.earlier_defaults if self._committed_at <= until]
                    if defaults := [default for default in (*since, field.default) if default not in ("", "null")]:
                        holder[name] = document.loads(defaults[0])
                    has_replaced = True
        return has_replaced

    def _model_of_what_fits(self, old: Data, new: Data) -> tuple[Any, list[str]]:
        """Return the model for an update's old row, with None in each field that does not fit, and those fields.

        A rewrite leaves such updates, which neither the model from before it nor the one from after can read whole.
        """
        fitting, misfits = new, set()
        for member in [
            member for member in old | new if member not in old or member not in new or old[member] != new[member]
        ]:
            trial = {name: value for name, value in fitting.items() if name != member}
            if member in old:
                trial[member] = old[member]
            try:
                self._model(trial)
                fitting = trial
            except UnreadableDocument:
                misfits.add(member)
        model = self._model(fitting)
        unreadable = [
            name for name in self._codec.values(model) if misfits.intersection(self._codec.stored_names(name))
        ]
        vars(model).update(dict.fromkeys(unreadable))
        return model, unreadable
