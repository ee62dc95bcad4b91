"""Takes a removed field out of its table's record once no row holds it, so that its name can be used again.

A table's record is its stored schema, and its `rules` are its constraints. A `RemovedField` is the recorded field
`stored`, unless it has `inner`. That is the `Class.field` of a model inside `stored`, which is then a dict or a union.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from rlj_om.backends.store import Shard, Store
from rlj_om.catalog.scans import scan_rows
from rlj_om.maintenance.migrating.differences import changes_to_remove
from rlj_om.schema.evolution.fit import RemovedField, SchemaComparison
from rlj_om.schema.evolution.indexed_fields import reads_field
from rlj_om.schema.evolution.stored_fields import objects_at
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.inner_models import holds_member
from rlj_om.schema.records.record import StoredField, TableRecord
from rlj_om.schema.tables.table import Table
from rlj_om.wire.effects import Op


class _AllAreHeld(Exception):
    """Ends a scan that has nothing more to learn."""


def _is_held(field: RemovedField, doc: Doc, comparison: SchemaComparison) -> bool:
    """Tell whether a row has a value for the field."""
    *parent, name = names = field.stored.names
    values = [holder[name] for holder in objects_at(doc.data, tuple(parent)) if name in holder]
    if field.inner:
        return any(holds_member(value, comparison.declared[names].annotated, field.inner) for value in values)
    return bool(values)


def _held_by_no_row(
    store: Store, comparison: SchemaComparison, fields: Sequence[RemovedField]
) -> Op[list[RemovedField]]:
    """Scan the table, and return those of the fields that no row holds and that are not being changed."""
    unseen = [field for field in fields if not (field.stored.rename_stage or field.stored.changing_to_type)]

    def inspect(shard: Shard, rows: dict[str, Doc]) -> Op[None]:
        """Strike from `unseen` each field that one of these rows holds, and end the walk once none is left."""
        for field in list(unseen):
            if any(_is_held(field, doc, comparison) for doc in rows.values()):
                unseen.remove(field)
        if not unseen:
            raise _AllAreHeld
        yield from ()

    if unseen:
        with suppress(_AllAreHeld):
            yield from scan_rows(store, inspect)
    return unseen


def displaced(store: Store, table: Table) -> Op[list[RemovedField]]:
    """Return the fields that no row holds, and whose names the model gives to other fields."""
    comparison = SchemaComparison(table, store.record)
    return _held_by_no_row(store, comparison, comparison.displaced if store.record.fields else [])


def rewritten_away(store: Store, comparison: SchemaComparison) -> Op[list[RemovedField]]:
    """Return the recorded fields that the model lacks and no row holds, which the record can forget after a rewrite.

    A field that an index reads is left out, since the record needs it until that index is dropped.
    """
    indexes = store.record.indexes
    unindexed = [f for f in comparison.lacked if f.inner or not any(reads_field(index, f.stored) for index in indexes)]
    return _held_by_no_row(store, comparison, unindexed)


def changes_to_forget(record: TableRecord, fields: Sequence[RemovedField]) -> dict[str, Any]:
    """Return the changes to a record that take out these fields, those inside them, their indexes and rules."""
    whole = [field.stored for field in fields if not field.inner]
    # A field's `names` are its path from the row, so those of a field inside another start with the other's.
    kept = [own for own in record.fields if not any(own.names[: len(gone.names)] == gone.names for gone in whole)]
    kept = [_without_inner(own, {gone.inner for gone in fields if gone.stored.names == own.names}) for own in kept]
    indexes = [index for index in record.indexes if any(reads_field(index, gone) for gone in whole)]
    rules = [rule for rule in record.rules if any(reads_field(rule, gone) for gone in whole)]
    return {"fields": tuple(kept), **changes_to_remove(record, indexes, rules)}


def _without_inner(stored: StoredField, names: set[str]) -> StoredField:
    """Return a stored field that knows nothing of these fields of the models in its dicts and unions."""
    return replace(
        stored,
        inner_fields=tuple(inner for inner in stored.inner_fields if inner.name not in names),
        inner_defaults=tuple((name, default) for name, default in stored.inner_defaults if name not in names),
    )
