"""Makes new documents for stored rows: as their model reads them, or as a function of the user's returns them.

`with_carried_over` gives a new document the old one's deadlines and, with `unknown`, the members that the model has no
field for. A codec's `own` has the names that it stores.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec

from rlj_om.backends.store import Store
from rlj_om.errors import QueryError, SchemaError, StorageError
from rlj_om.schema.documents import reasons
from rlj_om.schema.documents.codec import UnreadableDocument
from rlj_om.schema.evolution.adapted import AdaptedCodec
from rlj_om.schema.evolution.fit import SchemaComparison
from rlj_om.schema.evolution.stored_fields import decoder, objects_at
from rlj_om.schema.records import document
from rlj_om.schema.records.defaults import as_data
from rlj_om.schema.records.document import Doc, fields_in, page_of
from rlj_om.schema.records.record import Data, Names, StoredField, read_or_none
from rlj_om.write.carried_over import with_carried_over

RowFunction = Callable[[dict[str, Any]], Mapping[str, Any]]

_encode_sorted = msgspec.json.Encoder(order="sorted").encode  # as text, True is not 1


def give_defaults(data: Data, fields: Iterable[StoredField]) -> Data:
    """Give a row, in place, the recorded default of each of these fields that it lacks, and return the row."""
    for field in fields:
        if not field.default:
            continue
        # `names` is the field's path, so the holders are the row itself or the embedded objects that have the field.
        for holder in objects_at(data, field.names[:-1]):
            if field.names[-1] not in holder:
                holder[field.names[-1]] = document.loads(field.default)
    return data


def _has_other_values(new: Doc, old: Doc) -> bool:
    """Return whether two documents differ in more than their spelling and the order of their members."""
    return new.text != old.text and _encode_sorted(fields_in(new)) != _encode_sorted(fields_in(old))


def assumed_present_with_default(fields: Iterable[StoredField]) -> list[StoredField]:
    """Return the fields that have a default, and that the record says every row holds.

    Another library's rows may lack them all the same, and the record would not know.
    """
    return [field for field in fields if not field.may_lack and (field.default or field.has_default_factory)]


class RowUpgrader:
    """Gives rows the names, types and defaults that their record is being changed to."""

    def __init__(self, store: Store, comparison: SchemaComparison) -> None:
        self.store = store
        self.table = comparison.table
        self.comparison = comparison
        self.codec = AdaptedCodec(comparison, store.document_form, filling=True, migrating=True)
        self.form = store.document_form
        self.derived: set[Names] = set()  # the fields that validators gave another value than their default
        self._computed = [
            stored
            for field, stored in comparison.field_pairs
            if stored.may_lack and field.computed and not field.has_default_factory
        ]
        # A hash holds only text, which may read the same under a new type and yet have to be stored anew.
        self._stores_every_row = comparison.record.shape.hashes and any(
            stored.changing_to_type for stored in comparison.fields
        )
        # A row that 0.1.0 could not read must not stand in the way of raising the format.
        self._skips_unreadable_rows = comparison.record.has_unverified_fields and not any(
            f.changing_to_type or f.rename_stage for f in comparison.fields
        )

    def __call__(self, rows: dict[str, Doc]) -> dict[str, Doc]:
        """Return the new document of each row that has to change, by key."""
        if not rows:
            return {}
        try:
            models = self.codec.parse(page_of(rows.values()), self.form)
            encoded = self.codec.encode(models, self.form)
        except (UnreadableDocument, StorageError) as error:
            if len(rows) > 1:  # take them singly, to find the row at fault
                return {key: new for row in rows.items() for key, new in self(dict([row])).items()}
            if self._skips_unreadable_rows:
                return {}
            raise self._unreadable_row_error(next(iter(rows)), error) from None
        new_documents = {}
        for (key, old), new in zip(rows.items(), encoded, strict=True):
            doc = with_carried_over(self.codec, new, old, unknown=True)
            if self._stores_every_row or _has_other_values(doc, old):
                self._note_derived(old.data, doc.data)
                new_documents[key] = doc
        return new_documents

    def _unreadable_row_error(self, key: str, error: Exception) -> SchemaError:
        name = self.table.name
        return SchemaError(
            f"{name} {key} does not fit the new model: {str(error).rstrip('.')}. Widen the field, give it a default "
            f"for the rows that lack a value, or give the rows their values with rlj_om.rewrite({name}, function)."
        )

    def _note_derived(self, old: Data, new: Data) -> None:
        """Add to `derived` each field that the old row lacked, and that did not get its plain default."""
        for field in self._computed:
            parent, name = field.names[:-1], field.names[-1]
            for before, after in zip(objects_at(old, parent), objects_at(new, parent), strict=False):
                if name not in before and document.dumps(after.get(name)).decode() != field.default:
                    self.derived.add(field.names)


class RowRewriter(RowUpgrader):
    """Passes rows through the user's function. With `only_lacking`, rows that have the new fields skip it."""

    def __init__(self, store: Store, comparison: SchemaComparison, function: RowFunction, only_lacking: bool) -> None:
        super().__init__(store, comparison)
        self.function = function
        self._decode = decoder(comparison.fields)
        self._defaults = [stored for stored in comparison.recorded if stored.may_lack or store.shares_rows]
        # After the walk, a row that lacks a field which the function gave all the others is an older program's.
        self._new = {
            stored.names[0] for stored in comparison.fields if stored.is_being_filled and len(stored.names) == 1
        }
        self._only_lacking = only_lacking

    def __call__(self, rows: dict[str, Doc]) -> dict[str, Doc]:
        """Return the rows' new documents by key, and refuse one that the model or the row's place rules out."""
        due = {key: doc for key, doc in rows.items() if not (self._only_lacking and self._new <= doc.data.keys())}
        results = {key: self._call_function(key, doc) for key, doc in due.items()}
        new_documents = super().__call__({key: doc for key, doc in rows.items() if key not in due})
        if not results:
            return new_documents
        try:
            models = self.table.codec.parse(page_of(results.values()), "exact")
        except UnreadableDocument as error:
            key = next(key for key, doc in results.items() if doc.text == error.text)
            raise self._refusal(key, f"does not fit the model: {error}") from None
        for (key, result), new in zip(results.items(), self.codec.encode(models, self.form), strict=True):
            old = rows[key]
            old_shard = read_or_none(self.store.shard_of, old.data)
            if self.store.key_of(new.data) != key or self.store.shard_of(new.data) is not old_shard:
                raise self._refusal(key, "has another primary key or partition. Save a new row, and delete this one")
            # Keep the result's members that the model has no field for. Embedded models may have some too.
            if self.codec.fields_with_models or not result.data.keys() <= self.codec.own:
                new = self.codec.with_unknown(new, document.document_in_form(result.data, self.form))
            new_documents[key] = with_carried_over(self.codec, new, old, unknown=False)
        return new_documents

    def _call_function(self, key: str, doc: Doc) -> Doc:
        """Call the user's function with one row, and return its result as a document."""
        if not doc.data:
            raise SchemaError(f"{self.table.name} {key} is not a JSON object. Replace or delete it.")
        data = give_defaults(fields_in(doc), self._defaults)
        self.codec.give_inner_defaults(self.codec.rename(self._decode(data)))
        try:
            result = self.function(data)
        except Exception as error:
            error.add_note(f"While rewriting {self.table.name} {key}. Call rewrite() again to go on from there.")
            raise
        if not isinstance(result, Mapping):
            raise QueryError(f"The function given to rewrite() must return a dict, not {type(result).__name__}.")
        values = as_data(dict(result)) if self.codec.fields_with_models else dict(result)
        try:
            text = document.dumps(values)
        except (TypeError, ValueError):
            text = b""
        if (not text or b"null" in text) and (reason := reasons.unstorable_value(values)):  # JSON has null for NaN
            raise self._refusal(key, f"cannot be stored: {reason}")
        if not text:
            raise self._refusal(key, "holds a value that JSON has no form for")
        return Doc(text, values)

    def _refusal(self, key: str, problem: str) -> StorageError:
        return StorageError(
            f"What the function makes of {self.table.name} {key} {problem}. That row is as it was; "
            "call rewrite() again to go on from there."
        )
