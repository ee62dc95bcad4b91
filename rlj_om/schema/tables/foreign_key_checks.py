"""Refuses a foreign key that could not be enforced.

The tables and columns that it is given are those of table.py, which imports this module.
"""

from typing import Any

from rlj_om.errors import SchemaError
from rlj_om.schema.records.record import OnDelete


def check_foreign_key_target(column: Any, parent: Any, field: str) -> None:
    """Check that a field refers to the parent's primary key, and that this is a single field."""
    if parent.key.composite:
        raise SchemaError(
            f"{column} cannot refer to {parent.name}, whose primary key has several fields. "
            f"Declare Meta.foreign_keys = [ForeignKey(..., to='{parent.name}')]."
        )
    if field not in (*parent.key.names, "pk"):
        raise SchemaError(
            f"{column} must refer to the primary key, '{parent.name}.{parent.key}'. "
            "To join on another field, give the equality in the query."
        )
    _check_not_embedded(column)


def _check_not_embedded(column: Any) -> None:
    if len(column.names) > 1:
        child = column.source.table
        raise SchemaError(f"{column} is embedded, so it cannot be a foreign key. Move it to {child.name}.")


def check_foreign_key_part(column: Any, wanted: Any, on_delete: OnDelete) -> None:
    """Check that the column has the type of the parent's key, and can be None if a delete would make it so."""
    _check_not_embedded(column)
    if column.kind is not wanted.kind or column.path.fold:
        raise SchemaError(f"{column} must have the same type as {wanted}, and compare exactly.")
    can_be_null = column.nullable and column.fields[0] not in column.source.table.key.names
    if on_delete == "set_null" and not can_be_null:
        raise SchemaError(f"{column} has on_delete='set_null', so its type must allow None.")


def check_foreign_key_partitions(column: Any, parent: Any) -> None:
    """Check that each row is in the same partition as its parent, where one script can see both."""
    child = column.source.table
    if child.shape.partitions == parent.shape.partitions == 1:
        return
    is_partitioned_with_parent = (
        child.shape.partitions == parent.shape.partitions
        and not parent.shape.partition_by
        and column is child.partition_key
    )
    if not is_partitioned_with_parent:
        raise SchemaError(
            f"The foreign key {column} would cross partitions, where it cannot be checked atomically. "
            f"Partition {parent.name} by its primary key and {child.name} by '{column.path}', with the same "
            f"count; or use index=True in place of foreign_key, and join on {column} == {parent.source.key}."
        )
    if column.options.on_delete == "set_null":
        raise SchemaError(
            f"{column} is the partition key, so set_null would move rows between partitions. "
            "Use on_delete='cascade' or 'restrict'."
        )
