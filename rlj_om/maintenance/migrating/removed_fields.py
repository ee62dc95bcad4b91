"""Takes a removed field out of its table's record once no row holds it, so that its name can be used again."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from rlj_om.backends.store import Shard, Store
from rlj_om.catalog.scans import scan_rows
from rlj_om.maintenance.migrating.differences import changes_to_remove
from rlj_om.schema.evolution.fit import SchemaComparison, reads_field
from rlj_om.schema.evolution.stored_fields import objects_at
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import StoredField, TableRecord
from rlj_om.schema.tables.table import Table
from rlj_om.wire.effects import Op


class _AllAreHeld(Exception):
    """Ends a scan that has nothing more to learn."""


def _held_by_no_row(store: Store, fields: Sequence[StoredField]) -> Op[list[StoredField]]:
    """Scan the table, and return those of the fields that no row holds and that are not being changed."""
    unseen = [field for field in fields if not (field.rename_stage or field.changing_to_type)]

    def inspect(shard: Shard, rows: dict[str, Doc]) -> Op[None]:
        """Strike from `unseen` each field that one of these rows holds, and end the walk once none is left."""
        for field in list(unseen):
            if any(
                field.names[-1] in holder for doc in rows.values() for holder in objects_at(doc.data, field.names[:-1])
            ):
                unseen.remove(field)
        if not unseen:
            raise _AllAreHeld
        yield from ()

    if unseen:
        with suppress(_AllAreHeld):
            yield from scan_rows(store, inspect)
    return unseen


def displaced(store: Store, table: Table) -> Op[list[StoredField]]:
    """Return the fields that no row holds, and whose names the model gives to other fields."""
    return _held_by_no_row(store, SchemaComparison(table, store.record).displaced if store.record.fields else [])


def rewritten_away(store: Store, comparison: SchemaComparison) -> Op[list[StoredField]]:
    """Return the fields that neither the model nor any row has. An index keeps its field until it is dropped."""
    indexes = store.record.indexes
    return _held_by_no_row(
        store, [field for field in comparison.removed if not any(reads_field(i, field) for i in indexes)]
    )


def changes_to_forget(record: TableRecord, fields: Sequence[StoredField]) -> dict[str, Any]:
    """Return the changes to a record that take out these fields, those inside them, and their indexes."""
    # A field's `names` are its path from the row, so those of a field inside another start with the other's.
    kept = [own for own in record.fields if not any(own.names[: len(gone.names)] == gone.names for gone in fields)]
    indexes = [index for index in record.indexes if any(reads_field(index, gone) for gone in fields)]
    rules = [rule for rule in record.rules if any(reads_field(rule, gone) for gone in fields)]
    return {"fields": tuple(kept), **changes_to_remove(record, indexes, rules)}
