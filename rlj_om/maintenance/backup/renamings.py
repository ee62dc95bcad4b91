"""Refuses to restore into a model that may have renamed a field without `was`, which would read as its default.

Such a model lacks a dumped field, and has one that the dump lacks. The caller names, as `Model.field`, the fields
that were `removed` and not renamed.
"""

from collections.abc import Collection

from rlj_om.errors import QueryError, SchemaError
from rlj_om.schema.evolution.fit import RemovedField, SchemaComparison
from rlj_om.schema.evolution.reused_names import added_inner_fields, class_of_inner_field
from rlj_om.schema.evolution.stored_fields import widens
from rlj_om.schema.records.record import TableRecord
from rlj_om.schema.tables.table import Table


def require_list(removed: Collection[str]) -> None:
    """Raise QueryError if `removed` is a single name, in which any part of a name would be found."""
    if isinstance(removed, str):
        raise QueryError(f"`removed` takes a list of names, such as [{removed!r}].")


def refuse_for_dump(table: Table, dumped: TableRecord, removed: Collection[str]) -> None:
    """Raise SchemaError if a new field may hold what a dumped one did. A dump may be many releases old."""
    comparison = SchemaComparison(table, dumped)
    unread = [field for field in _unexplained(comparison, removed) if _has_likely_successor(comparison, field)]
    if names := [f"{table.name}.{field}" for field in unread]:
        raise SchemaError(
            f"The model lacks the dump's {', '.join(names)}, and the dump lacks {', '.join(comparison.added)}. Nothing "
            "was changed. If a field was renamed, give it its old name with Field(was=...). If it was removed, or a "
            f"rewrite is to move its values, pass removed={names!r}, or --removed with each name to `rlj restore`."
        )


def _unexplained(comparison: SchemaComparison, removed: Collection[str]) -> list[RemovedField]:
    """List the fields that the model lacks, and that neither the caller nor an earlier migration calls removed."""
    unmarked = [field for field in comparison.lacked if not (field.marks.is_removed or field.marks.is_left_out)]
    return [field for field in unmarked if f"{comparison.table.name}.{field}" not in removed]


def _has_likely_successor(comparison: SchemaComparison, lacked: RemovedField) -> bool:
    """Tell whether the model has a new field beside a lacked one, of the same type or a wider one if that is known."""
    old = lacked.stored
    if lacked.inner:  # the `Class.field` of a model in a dict or a union, of which the record has no types
        added = added_inner_fields(comparison.declared[old.names], old)
        return class_of_inner_field(lacked.inner) in map(class_of_inner_field, added)
    # `names` is the path through any embedded models, and a field that the dump lacks is not among the `recorded`.
    return any(
        new.names[:-1] == old.names[:-1] and (new.type == old.type or widens(old.type, new.type))
        for declared, new in comparison.field_pairs
        if new not in comparison.recorded and not declared.computed  # a validator may make it from the old field
    )
