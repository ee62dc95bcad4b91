"""Finds the table whose groups, from an index or a rollup, can be regrouped by the values that a SELECT computes.

In `select upper(state), count(*) from sale group by 1`, SQLite needs only the count for each `state`. In
`select distinct state from sale` or `select count(distinct state) from sale`, it needs only a row for each.

A rollup is a model's declared table of counts and sums by group, which writes keep up to date. A core is one SELECT of
a compound statement. Its keys are what it groups by, or its results if their repeats are dropped.
"""

from typing import Any

from rlj_om.statements.pushdown.paging import has_window
from rlj_om.statements.pushdown.split import is_lookup
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import FromSource, FunctionCall, OrderingTerm, SelectCore, SourceColumn
from rlj_om.statements.syntax.tree import column_of, columns_in, outer_sources, same_expression, walk
from rlj_om.statements.tables import TableColumn


def group_keys(core: SelectCore, order: list[OrderingTerm], *, compound_drops_repeats: bool) -> list[nodes.Expression]:
    """Return what a core groups by, or its results if DISTINCT or a compound such as UNION drops their repeats."""
    drops_repeats = core.distinct or (compound_drops_repeats and len(core.sources) == 1)
    # A window function sees every row before any is dropped.
    if drops_repeats and not (core.grouped or has_window([core.results, order])):
        return [result.node for result in core.results]
    return core.group


def distinct_aggregates(core: SelectCore) -> list[FunctionCall]:
    """Return the aggregates such as `count(distinct x)` of a core of one table, which need each value only once.

    One that lists the values, as `group_concat` does, is left out, since it would show that their order has changed.
    """
    calls = [call for call in core.aggregates if isinstance(call, FunctionCall) and len(core.sources) == 1]
    return [call for call in calls if call.distinct and call.name in ("count", "sum", "total", "avg", "min", "max")]


def table_to_regroup(core: SelectCore, order: list[OrderingTerm], keys: list[nodes.Expression]) -> FromSource | None:
    """Return the table whose stored totals can stand in for its rows, in a core with these `group_keys`.

    The core must group by computed values, or want the distinct values of one table. Return None if it does neither,
    or no table's indexes or rollups have what it needs.
    """
    has_computed_key = not all(map(column_of, keys))
    has_distinct_results = bool(keys) and not core.grouped and len(core.sources) == 1
    if not (has_computed_key or has_distinct_results or distinct_aggregates(core)):
        return None
    if _has_bare_column([core.results, core.having, order], keys, core.aggregates):
        return None
    aggregated = outer_sources(core.aggregates)
    tables = [source for source in core.sources if aggregated <= {source} and _has_stored_totals(source, core, keys)]
    # Of several, prefer one whose foreign key is used: a child has more rows than its parent, so grouping saves more.
    return max(tables, key=lambda source: any(field.parent for field in _fields_in(core, source)), default=None)


def may_have_few_values(column: SourceColumn, core: SelectCore, keys: list[nodes.Expression]) -> bool:
    """Say whether a column looks like a category. Groups of a row or two each would cost more than the rows do.

    It does if the core groups by it, or asks for its distinct values or for particular ones, or if its table's
    declaration suggests so. `keys` are the core's `group_keys`.
    """
    subjects = [item.base for item in walk(core) if isinstance(item, nodes.CaseExpression) and item.base]
    subjects += [operand for item in walk(core) if is_lookup(item) for operand in item.operands]
    subjects += [argument for call in distinct_aggregates(core) for argument in call.arguments]
    subjects += keys if all(map(column_of, keys)) else core.group
    is_used_as_category = column in map(column_of, subjects)
    return is_used_as_category or bool(column.table_column and column.table_column.is_declared_as_category)


def _has_bare_column(uses: Any, keys: list[nodes.Expression], aggregates: list[nodes.Expression]) -> bool:
    """Say whether a column is used outside the keys and the aggregates, and so has its value from just one row."""
    settled = {item for item in walk(uses) if any(same_expression(item, key) for key in keys)}.union(aggregates)
    return any(isinstance(item, nodes.ColumnReference) and item not in settled for item in walk(uses, settled))


def _fields_in(tree: Any, source: FromSource) -> set[TableColumn]:
    """Return those of a source's fields that a tree refers to."""
    return {column.table_column for column in columns_in(tree) if column.source is source and column.table_column}


def _has_stored_totals(source: FromSource, core: SelectCore, keys: list[nodes.Expression]) -> bool:
    """Say whether indexes or a rollup have a source's aggregates by all the fields that the core otherwise uses."""
    of_distinct_values = distinct_aggregates(core)

    def fields_under(*names: str) -> set[TableColumn]:
        calls = [call for call in core.aggregates if isinstance(call, FunctionCall) and call.name in names]
        return _fields_in([call for call in calls if call not in of_distinct_values], source)

    # The fields that the totals must be grouped by. If they identify a row, grouping saves nothing.
    shared = _fields_in([keys, of_distinct_values, core.where, [other.on for other in core.sources]], source)
    if not (source.table and shared) or source.table.is_identified_by(list(shared)):
        return False
    # A count of a field that is never NULL is just the group's size.
    summed = fields_under("sum", "avg") | {field for field in fields_under("count") if field.nullable}
    paths = {field.path for field in shared}
    # No rollup has a `min` or `max`. Each takes a seek in an index that has the field after those of the group.
    has_extremes = all(field.is_indexed_after(paths) for field in fields_under("min", "max") - shared)
    return has_extremes and source.table.has_totals(shared, summed)
