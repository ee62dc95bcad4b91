"""Builds the conditions of `descendants()` and `ancestors()`."""

from typing import Any

from rlj_om.api.expressions.sorting import field_term
from rlj_om.errors import QueryError
from rlj_om.expr import wording
from rlj_om.expr.nodes import InQuery, Reachable, Spec, ValueSet
from rlj_om.schema.tables.table import Column, Source


def relatives(start: ValueSet, parent_field: Any, downwards: bool) -> Spec:
    """Return the query of the rows below, or else above, those whose keys `start` selects."""
    source = start.spec.root
    key, parent = source.key, _parent_column(source, parent_field)
    options = parent.options
    origin, destination = (parent, key) if downwards else (key, parent)
    is_indexed = not downwards or bool(options.foreign_key is not None or options.index or options.unique)
    reachable = Reachable(start.spec, start.offset, start.limit, origin, destination, is_indexed)
    return Spec(source, where=(InQuery(key, reachable),))


def _parent_column(source: Source, field: Any) -> Column:
    """Return the source's column for a field that holds the key of a row's parent, or raise QueryError."""
    term, table, key = field_term(field, [source]), source.table, source.key
    if not (isinstance(term, Column) and term.source.table is table) or term.many or term.names == key.names:
        raise QueryError(
            f"{wording.term(term)} cannot link {table.name} rows into a tree. "
            f"Give the field of {table.name} that holds the key of a row's parent."
        )
    column = source.column(*term.names)
    for reference in table.references:
        if reference.column.names == column.names and reference.parent.prefix != table.prefix:
            raise QueryError(f"{column} refers to {reference.parent.name}, so it makes no tree of {table.name} rows.")
    if (column.kind, column.type.python, column.path.fold) != (key.kind, key.type.python, key.path.fold):
        raise QueryError(f"{column} cannot hold a parent's key, since it does not have the type of {key}.")
    return column
