"""Finds the rows that their model cannot read, or reads otherwise than their indexes do.

On the search backend, a row shares its form with redis-om, which rounds some values, such as Decimals. Such a value is
stored twice: rounded under its own name, and as an exact copy. Another library changes only the first.
"""

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from rlj_om.backends.store import Shard, Store
from rlj_om.errors import SchemaError
from rlj_om.expr.compile import column_getter, item_converter
from rlj_om.maintenance.steps.jobs import belongs_in_shard
from rlj_om.schema.documents.codec import UnreadableDocument
from rlj_om.schema.evolution.fit import SchemaComparison
from rlj_om.schema.records import document
from rlj_om.schema.records.defaults import as_data
from rlj_om.schema.records.document import COPY_MARK, Doc, page_of
from rlj_om.schema.records.record import Path, column, plain_converter
from rlj_om.schema.tables.table import Column, Table
from rlj_om.schema.values import kinds
from rlj_om.write.carried_over import with_carried_over

Fault = tuple[str, bool]  # what is wrong, and whether storing the row again would mend it


def _nearly_equal(a: Any, b: Any) -> bool:
    """Return whether two JSON values are equal, apart from rounding, the order of lists, and fields that one lacks."""
    if isinstance(a, dict) and isinstance(b, dict):
        # An older or newer embedded model has other fields.
        return all(_nearly_equal(a[name], b[name]) for name in a.keys() & b.keys())
    if isinstance(a, list) and isinstance(b, list):  # a set's order is its own
        return len(a) == len(b) and (
            all(map(_nearly_equal, a, b)) or all(any(_nearly_equal(x, y) for y in b) for x in a)
        )
    numbers = isinstance(a, int | float) and isinstance(b, int | float)
    return math.isclose(a, b, rel_tol=1e-14) if numbers else bool(a == b)


def _plain_values_in_models(field: Column, models: Sequence[Any]) -> list[Any]:
    """Return a field's value in each model, in the plain form that queries compare.

    For a field that holds many values, each model gives a list of them, without its NULLs.
    """
    get = column_getter(field) if len(field.names) > 1 else attrgetter(*field.names)
    values, convert = list(map(get, models)), plain_converter(field.path)
    is_already_plain = not field.many and item_converter(field) is None
    if is_already_plain:
        return values
    if field.many:
        return [[convert(item) for item in items or () if item is not None] for items in values]
    return [None if value is None else convert(value) for value in values]


def _same_in_index(path: Path, a: Any, b: Any) -> bool:
    """Return whether two values of a field would have the same index entries."""
    # A token is a value as an index spells it. A list (`many`) has an entry for each distinct item.
    token = kinds.KINDS[path.kind].token
    assert token
    return set(map(token, a or ())) == set(map(token, b)) if path.many else bool(a == b)


class RowChecks:
    """Checks pages of one table's stored rows against its model."""

    def __init__(self, table: Table, store: Store) -> None:
        self.store = store
        self.codec = store.codec(table).with_factory_defaults
        self.form = store.document_form
        paths = {path for index in store.record.indexes if index.form != "vector" for path in index.paths}
        self.indexed = [field for field in table.columns if field.path in paths and field.path != store.key_path]
        comparison = SchemaComparison(table, store.record)
        self.retyped = bool(comparison.retyped)
        varying = (
            stored for field, stored in comparison.field_pairs if field.has_default_factory and not stored.default
        )
        self.varying = [stored.names[0] for stored in varying if len(stored.names) == 1 and not stored.rename_stage]

    def faults(self, shard: Shard, rows: dict[str, Doc], may_have_unindexed_rows: bool) -> dict[str, Fault]:
        """Return the fault of each row that has one, by key.

        `may_have_unindexed_rows` says whether RediSearch has ever left a row out.
        """
        store = self.store
        try:
            models = self.codec.parse(page_of(rows.values()), self.form)
            if len(models) != len(rows):
                raise UnreadableDocument(b"", "it is not one JSON object")
        except UnreadableDocument as error:
            if len(rows) == 1:
                return dict.fromkeys(rows, (f"does not fit the model ({error})", False))
            singly: dict[str, Fault] = {}  # check the rows one by one, to find which cannot be read
            for key, doc in rows.items():
                singly |= self.faults(shard, {key: doc}, may_have_unindexed_rows)
            return singly
        found: dict[str, Fault] = {}
        values = [doc.data for doc in rows.values()]
        for field in self.indexed:
            stored, read = column(field.path, values), _plain_values_in_models(field, models)
            if stored == read:
                continue
            for key, stored_value, read_value in zip(rows, stored, read, strict=True):
                if not _same_in_index(field.path, stored_value, read_value):
                    found[key] = (f"is indexed under another {field.path} than the model reads", True)
        for name in self.varying:
            lacking = (key for key, data in zip(rows, values, strict=True) if name not in data)
            found |= dict.fromkeys(lacking, (f"lacks {name}, whose default differs at each read", True))
        if store.shares_rows:
            found |= self._foreign_write_faults(rows, models, may_have_unindexed_rows)
        text, partitioned = store.key_text, len(store.shards) > 1
        for (key, doc), value in zip(rows.items(), column(store.key_path, values), strict=True):
            if value is None or text(value) != key or (partitioned and not belongs_in_shard(shard, doc)):
                found[key] = ("is not where its primary or partition key says", False)
        return found

    def _foreign_write_faults(
        self, rows: dict[str, Doc], models: list[Any], may_have_unindexed_rows: bool
    ) -> dict[str, Fault]:
        """Return the faults that another library's writes leave: stale exact copies, and wrong types."""
        found = {}
        copied = [
            (key, doc, model) for (key, doc), model in zip(rows.items(), models, strict=True) if COPY_MARK in doc.text
        ]
        raws = document.loads(b"[%b]" % b",".join([doc.text for _, doc, _ in copied]))
        for (key, doc, model), raw in zip(copied, raws, strict=True):
            if not _copies_round_to_shared_values(raw, model) and (stale := self._stale_copies(doc)):
                found[key] = (f"had {', '.join(stale)} changed by another writer, but not its exact copy", True)
        if not may_have_unindexed_rows:
            return found
        for key, doc in rows.items():
            if path := self.store.unindexable_field(doc.text):
                found[key] = (f"holds a value of the wrong type in {path}, so RediSearch leaves it out", True)
        return found

    def _stale_copies(self, doc: Doc) -> list[str]:
        """Return the fields whose shared value another writer changed, without changing the exact copy."""
        if COPY_MARK not in doc.text:
            return []
        codec, raw = self.codec, document.loads(doc.text)
        try:
            ours = document.loads(codec.encode(codec.parse(doc.text, self.form), self.form)[0].text)
        except SchemaError:  # this model could not have written it, so there is nothing to compare with
            return []
        copied = [name for name in codec.types if name in ours and document.has_copy(raw, name)]
        return [name for name in copied if not _nearly_equal(raw.get(name), ours[name])]

    def repaired_document(self, _: str, doc: Doc) -> Doc:
        """Return the row as its model reads it, with the values that another writer meant."""
        raw, codec = document.loads(doc.text), self.codec
        meant = self.store.edited(doc, {name: raw.get(name) for name in self._stale_copies(doc)})
        encoded = codec.encode(codec.parse(meant.text, self.form), self.form)[0]
        return with_carried_over(codec, encoded, doc, unknown=True)  # keeps its deadlines and unknown fields


def _copies_round_to_shared_values(raw: dict[str, Any], model: Any) -> bool:
    """Return whether each value that has an exact copy is just what that copy rounds to.

    This quick test spares encoding the row.
    """
    # A value that redis-om's form rounds is stored twice: rounded under its name, and exact under that and `COPY`.
    names = [member.rstrip(document.COPY) for member in raw if member[-1:] == document.COPY]
    rounded = document.shared_form({name: as_data(model.__dict__.get(name)) for name in names}, names)
    return all(rounded[name] == raw.get(name) for name in names)
