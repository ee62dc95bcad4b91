"""Runs a query for `to_arrow()`, with each whole model in its results replaced by that model's fields."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from rlj_om.api.arrow_columns import ArrowBatch, require_pyarrow, table_of_batches, table_of_rows
from rlj_om.api.queries import reads, shapes
from rlj_om.api.queries.query_state import QueryState
from rlj_om.api.rows import UniqueNames
from rlj_om.errors import QueryError
from rlj_om.expr.nodes import Term, single_value_kind
from rlj_om.read import answers
from rlj_om.schema.records.options import is_stored
from rlj_om.schema.tables.table import Column, Source
from rlj_om.schema.values.types import FieldType
from rlj_om.transactions.block import current
from rlj_om.wire.effects import Compute, Op


def to_arrow(query: QueryState[Any]) -> Op[Any]:
    """Return a query's results as a `pyarrow.Table`."""
    require_pyarrow()
    catalog, bound_query = query._bound_query()
    spec = bound_query.spec
    if spec.includes:
        raise QueryError("A table has no place for included relations. Use join() or left_join() with to_arrow().")
    items = spec.select or spec.group or tuple(spec.sources)
    columns = [
        column for named in zip(_result_names(query, len(items)), items, strict=True) for column in _flat(*named)
    ]
    terms = tuple(term for _, _, term in columns)
    declared = list(map(_declared_type, terms))
    # Each page is converted while the server reads the next. A transaction must have the rows, to recheck them.
    shape = None if current() else lambda rows: [ArrowBatch(declared, rows)]
    flat_query = bound_query._replace(spec=spec._replace(select=terms), gives_single_items=False, shape=shape)
    results = yield from reads.answer_with(answers.rows, catalog, flat_query)

    # As in SQL, fields of several models that share a name get their model's before it.
    counts, make_unique = Counter(name for _, name, _ in columns), UniqueNames()
    names = [make_unique(f"{owner}.{name}" if owner and counts[name] > 1 else name) for owner, name, _ in columns]
    table = Compute(lambda: (table_of_batches if shape else table_of_rows)(names, declared, results))
    yield table
    return table.result


def _result_names(query: QueryState[Any], width: int) -> list[str]:
    """Return the names that the query's results have for their items, where they have any."""
    shape = query._shape
    if isinstance(shape, shapes.DictMaker):
        return shape.names
    if isinstance(shape, shapes.PartialMaker):
        return list(shape.columns)
    if shape is None or shape is shapes.model_dumps:
        return [""] * width
    [row] = shape([(None,) * width])
    return list(row._fields)


def _flat(name: str, item: Term | Source) -> Iterator[tuple[str, str, Term]]:
    """Yield the columns of one item of a result, each with the name of its model, if any, and its own."""
    if not isinstance(item, Source):
        yield "", name, item
        return
    for field, info in item.table.model.model_fields.items():
        if is_stored(info) and not info.exclude:
            yield (item.name if item.name.isidentifier() else item.table.name).lower(), field, item.column(field)


def _declared_type(term: Term) -> FieldType:
    if not isinstance(term, Column):
        return FieldType(single_value_kind(term))
    if len(term.names) == 1 and term.names[0] in term.source.table.codec.types:
        return term.source.table.codec.types[term.names[0]]
    return FieldType(single_value_kind(term)) if term.many else term.type
