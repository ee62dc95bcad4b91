"""Finds the tables whose rows count only where they match a grouped subquery's keys and its `max` or `min`.

That is so in `(meter, at) in (select meter, max(at) ... group by meter)`, and in a join to such a subquery. Either
implies `at = (select max(at) ... where meter = reading.meter)`, by which the planner looks the rows up. Each column's
values alone would let through every row of a group whose `at` is the latest of some other group.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from rlj_om.errors import QueryError
from rlj_om.statements import queries
from rlj_om.statements.pushdown.computed import listed_columns
from rlj_om.statements.pushdown.filters import Pushdown, equalities, source_conditions
from rlj_om.statements.pushdown.origins import select_of
from rlj_om.statements.pushdown.split import RowsAtExtremes
from rlj_om.statements.pushdown.translate import QueryTranslator, require
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import FromSource, ResultColumn, Select, SelectCore, SourceColumn
from rlj_om.statements.syntax.tree import column_of, conjuncts, outer_sources, walk

_ColumnsByPosition = dict[int, SourceColumn]  # a table's columns, by the subquery's results that they equal


class ExtremeMatch(NamedTuple):
    """A table, the grouped SELECT that its rows must match, and the query for the rows that can."""

    source: FromSource
    grouped: SelectCore
    query: Any
    compared: SourceColumn  # with each group's extreme


def find(select: Select) -> list[ExtremeMatch]:
    """List a statement's matches with extremes. This comes before its grouped SELECTs are replaced by reads."""
    found = []
    for core in (item for item in walk(select) if isinstance(item, SelectCore)):
        for (source, subquery), columns in _equated_with_results(core).items():
            with suppress(QueryError):
                found.append(_match(source, subquery, columns))
    return found


def add_to_reads(matches: list[ExtremeMatch], pushdown: Pushdown) -> None:
    """Give each table's read its narrower query, if the planner makes the groups."""
    for source, grouped, query, compared in matches:
        [groups] = grouped.sources
        if source.table and {source, groups} <= pushdown.reads.keys() and not grouped.grouped:
            pushdown.reads[source].at_extremes = RowsAtExtremes(query, groups, compared)


def _equated_with_results(core: SelectCore) -> dict[tuple[FromSource, Select], _ColumnsByPosition]:
    """Return, for each of a core's tables and each subquery, the columns that must equal results of one of its rows."""
    # Two sources may read one table that WITH defines, and be at different rows of it.
    found: dict[tuple[FromSource, Select, Any], _ColumnsByPosition] = {}
    for condition in source_conditions(core):
        for column, subquery, position, reader in _equal_results(condition.node):
            if column.source in condition.sources and column.source.table:
                found.setdefault((column.source, subquery, reader), {})[position] = column
    return {(source, subquery): columns for (source, subquery, _), columns in found.items()}


def _equal_results(node: nodes.Expression) -> Iterator[tuple[SourceColumn, Select, int, Any]]:
    """Yield each column that a condition equates with a subquery's result, that result's place, and what reads it."""
    match node:
        case nodes.Membership(subject, [nodes.SubqueryRows(select)]):
            yield from ((column, select, position, node) for position, column in listed_columns(subject, select))
    for pair in equalities(node):
        for column, result in (pair, pair[::-1]):
            if subquery := select_of(result.source):
                yield column, subquery, result.source.columns.index(result), result.source


def _match(source: FromSource, subquery: Select, columns: _ColumnsByPosition) -> ExtremeMatch:
    """Return the match of a table with a subquery's extremes. Both tables need an index in each group's order."""
    core = subquery.cores[0]
    require(core.group and len(core.sources) == 1 and not (subquery.operators or outer_sources(subquery)))
    equal = [(core.results[position].node, column) for position, column in columns.items()]
    require(all(result.type is column.type for result, column in equal))
    keys = {key: column for result, column in equal if (key := column_of(result))}
    require(set(keys) == set(map(column_of, core.group)) and not any(key.type.key for key in keys))
    extremes = [(result, column) for result, column in equal if result in core.aggregates]
    require(extremes)
    call, compared = extremes[0]
    assert isinstance(call, nodes.FunctionCall)
    require(call.name in ("min", "max") and not call.filter)
    require(_is_indexed_in_order([*keys, column_of(call.arguments[0])]))
    require(_is_indexed_in_order([*keys.values(), compared]))

    same_group = [nodes.ComparisonOperation("=", key.node(), column.node()) for key, column in keys.items()]
    where = nodes.Conjunction([*conjuncts(core.where), *same_group])
    of_group = SelectCore([ResultColumn(call, "")], sources=core.sources, where=where, aggregates=[call])
    test = nodes.ComparisonOperation("=", compared.node(), nodes.ScalarSubquery(Select([of_group])))
    translator = QueryTranslator()
    query = translator.every_row(source).where(translator.condition(test))
    queries.check(query)
    return ExtremeMatch(source, core, query, compared)


def _is_indexed_in_order(columns: list[SourceColumn | None]) -> bool:
    """Say whether the columns are fields, and an index has the rows by the last within each value of the others."""
    fields = [column.table_column for column in columns if column and column.table_column]
    return len(fields) == len(columns) and fields[0].table.has_index_in_order(fields)
