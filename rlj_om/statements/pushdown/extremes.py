"""Finds the tables whose rows count only where they match a grouped subquery's keys and its `max` or `min`.

That is so in `(meter, at) in (select meter, max(at) ... group by meter)`, and in a join to such a subquery. Either
implies `at = (select max(at) ... where meter = reading.meter)`, by which the planner looks the rows up. Each column's
values alone would let through every row of a group whose `at` is the latest of some other group.

A core is one SELECT of a compound statement, and a read is the query that fetches a table's rows from Redis for SQLite.
Where a match is not safe or not worth using, `require` raises a QueryError, and the table's read stays as it is.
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
    """List the tables of a statement whose rows must match a grouped subquery's keys and its `max` or `min`.

    Call this before the grouped SELECTs are replaced by reads, which takes their GROUP BY and aggregates away.
    """
    found = []
    for core in (item for item in walk(select) if isinstance(item, SelectCore)):
        for (source, subquery), columns in _equated_with_results(core).items():
            with suppress(QueryError):
                found.append(_match(source, subquery, columns))
    return found


def add_to_reads(matches: list[ExtremeMatch], pushdown: Pushdown) -> None:
    """Attach each match's narrower query to its table's read. The loader uses it if the groups prove to be few."""
    for source, grouped, query, compared in matches:
        [groups] = grouped.sources
        # The subquery then just selects from a read of the groups, whose number of rows tells how many they are.
        planner_makes_groups = groups in pushdown.reads and not grouped.grouped
        if source.table and source in pushdown.reads and planner_makes_groups:
            pushdown.reads[source].at_extremes = RowsAtExtremes(query, groups, compared)


def _equated_with_results(core: SelectCore) -> dict[tuple[FromSource, Select], _ColumnsByPosition]:
    """Return, for each of a core's tables and each subquery, the columns that must equal results of one of its rows."""
    # Two sources may read one table that WITH defines, and be at different rows of it.
    found: dict[tuple[FromSource, Select, Any], _ColumnsByPosition] = {}
    for condition in source_conditions(core):
        for column, subquery, position, reader in _equal_results(condition.node):
            is_filtered_by_it = column.source in condition.sources  # not so for the left side of a LEFT JOIN's ON
            if is_filtered_by_it and column.source.table:
                found.setdefault((column.source, subquery, reader), {})[position] = column
    return {(source, subquery): columns for (source, subquery, _), columns in found.items()}


def _equal_results(node: nodes.Expression) -> Iterator[tuple[SourceColumn, Select, int, Any]]:
    """Yield (column, subquery, position, reader) for each column that a condition equates with a subquery's result.

    `position` is that result's. `reader` is the IN or the item of FROM through which the subquery is used.
    """
    match node:
        case nodes.Membership(subject, [nodes.SubqueryRows(select)]):
            yield from ((column, select, position, node) for position, column in listed_columns(subject, select))
    for pair in equalities(node):
        for column, result in (pair, pair[::-1]):
            if subquery := select_of(result.source):
                yield column, subquery, result.source.columns.index(result), result.source


def _match(source: FromSource, subquery: Select, columns: _ColumnsByPosition) -> ExtremeMatch:
    """Build the query for a table's rows that have their group's `max` or `min` in a subquery, or raise QueryError.

    `columns` must equal all of the subquery's group keys and one such aggregate. Both tables need an index on the keys
    and then the compared field, so that each group takes one seek.
    """
    core = subquery.cores[0]
    require(core.group and len(core.sources) == 1 and not (subquery.operators or outer_sources(subquery)))
    equal = [(core.results[position].node, column) for position, column in columns.items()]
    require(all(result.type is column.type for result, column in equal))
    keys = {key: column for result, column in equal if (key := column_of(result))}
    require(set(keys) == set(map(column_of, core.group)))
    require(not any(key.type.key for key in keys))  # such a type has equal values that are spelt apart, as 1.0 and 1.00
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
