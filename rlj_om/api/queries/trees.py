"""Builds the conditions of `descendants()` and `ancestors()`."""

from typing import Any

from rlj_om.api.expressions.sorting import field_term
from rlj_om.errors import QueryError
from rlj_om.expr import wording
from rlj_om.expr.nodes import InQuery, Reachable, Spec, Term, ValueSet
from rlj_om.schema.tables.table import Column, CompositeKey, Source


def relatives(start: ValueSet, parent_field: Any, downwards: bool) -> Spec:
    """Return the query of the rows below, or else above, those whose keys `start` selects."""
    source = start.spec.root
    key, parent = source.key, _parent_column(source, parent_field)
    options, is_foreign_key = parent.options, any(link.column.names == parent.names for link in source.table.references)
    origin, destination = (parent, key) if downwards else (key, parent)
    is_indexed = not downwards or bool(is_foreign_key or options.index or options.unique)
    reachable = Reachable(start.spec, start.offset, start.limit, origin, destination, is_indexed)
    return Spec(source, where=(InQuery(key, reachable),))


def _parent_column(source: Source, field: Any) -> Column:
    """Return the source's column for the field or fields that hold the key of a row's parent, or raise QueryError."""
    table, key = source.table, source.key
    given = [_own_column(source, each) for each in (field if isinstance(field, tuple | list) else [field])]
    column = _composite_parent(source, given) if len(given) != 1 or isinstance(key, CompositeKey) else given[0]
    if column.names == key.names:
        raise _not_a_link(source, column)
    for reference in table.references:
        if reference.column.names == column.names and reference.parent.prefix != table.prefix:
            raise QueryError(f"{column} refers to {reference.parent.name}, so it makes no tree of {table.name} rows.")
    if _types(column) != _types(key):
        raise QueryError(f"{column} cannot hold a parent's key, since it does not have the type of {key}.")
    return column


def _types(column: Column) -> list[tuple[Any, ...]]:
    """Return, for each field of a column, all that decides how its values compare."""
    parts = column.parts if isinstance(column, CompositeKey) else [column]
    return [(part.kind, part.type.python, part.path.fold) for part in parts]


def _not_a_link(source: Source, term: Term) -> QueryError:
    name = source.table.name
    return QueryError(
        f"{wording.term(term)} cannot link {name} rows into a tree. "
        f"Give the field of {name} that holds the key of a row's parent."
    )


def _own_column(source: Source, field: Any) -> Column:
    """Return the source's column for a field of its table that has one value, or raise QueryError."""
    term = field_term(field, [source])
    if not (isinstance(term, Column) and term.source.table is source.table) or term.many:
        raise _not_a_link(source, term)
    return source.counterpart(term)


def _composite_parent(source: Source, given: list[Column]) -> Column:
    """Return the column of several fields that these name: all of them, or one of a foreign key to the same table."""
    table, names = source.table, tuple(column.names[0] for column in given)
    if len(names) == 1:
        to_itself = [link.column.fields for link in table.references if link.parent.prefix == table.prefix]
        holding = [fields for fields in to_itself if names[0] in fields]
        names = holding[0] if len(holding) == 1 else names
    are_plain_fields = all(len(column.names) == 1 and not isinstance(column, CompositeKey) for column in given)
    if len(names) != len(table.key.names) or not are_plain_fields or any(column.reshaped for column in given):
        raise QueryError(
            f"The key of {table.name} is ({', '.join(table.key.names)}). "
            "Give the field that holds each of those for a row's parent, in that order."
        )
    return source.column_of_fields(names)
