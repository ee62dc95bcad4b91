"""Gives SQLite a table's totals for each value by which it is looked up, in place of that table's rows.

In `(select max(day) - min(day) from visit where patient = p.id)`, the planner groups Visit by `patient`, which an index
may do without reading a row. SQLite then picks the groups that each `p` has, and combines their totals. The same goes
for a grouped join. A step that cannot be translated raises QueryError (see `require`), and SQLite gets the rows.
"""

from rlj_om.statements import queries, types
from rlj_om.statements.inference import constant, is_volatile
from rlj_om.statements.pushdown import split
from rlj_om.statements.pushdown.filters import equalities
from rlj_om.statements.pushdown.origins import has_simple_joins
from rlj_om.statements.pushdown.split import RedisRead
from rlj_om.statements.pushdown.translate import QueryTranslator, require
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import Expression, FromSource, FunctionCall, OrderingTerm, SelectCore, SourceColumn
from rlj_om.statements.syntax.tree import (
    column_of,
    columns_in,
    conjuncts,
    has_subquery,
    outer_sources,
    same_expression,
    walk,
)


def totals_by_key(core: SelectCore, order: list[OrderingTerm]) -> RedisRead:
    """Return a read of the totals of the table that a core aggregates, and make the core combine those.

    The keys of the read's groups are all the columns that the core uses outside its aggregates. The rows of one group
    are therefore alike to every condition. The core is changed only once the query is known to be valid.
    """
    calls = [call for call in core.aggregates if isinstance(call, FunctionCall)]
    table = _aggregated_table(core, calls)
    is_left_joined = table.join == "LEFT"
    translator = QueryTranslator()
    candidates = conjuncts(table.on) if is_left_joined else [*conjuncts(table.on), *conjuncts(core.where)]
    query = translator.every_row(table)
    filters = [node for node in candidates if outer_sources(node) == {table} and not has_subquery(node)]
    filters = list(filter(translator.can_test, filters))
    uses = [
        node
        for node in walk([core, order], skip={*calls, *filters})
        if isinstance(node, nodes.ColumnReference) and node.column.source is table
    ]
    keys = columns_in(uses)
    _require_groups_worth_reading(core, keys, calls)

    source = FromSource(alias=table.alias, join=table.join)
    read = RedisRead(source, query, split.models_in(table), {}, filtered=bool(filters))
    columns = split.select_values(read, [*uses, *calls], translator)
    group = [translator.key(column.node()) for column in keys]
    query = query.where(*map(translator.condition, filters)).group_by(*group).sort_by(*group)
    read.query, read.subquery_columns = query.select(*read.fields.values()), list(read.fields)
    read.narrowable_columns = {columns[key]: key.table_column for key in keys if key.table_column}
    queries.check(read.query)

    split.refer_to_columns(uses, columns)
    source.columns = list(columns.values())
    source.on = split.all_of([node for node in conjuncts(table.on) if node not in filters])
    core.where = split.all_of([node for node in conjuncts(core.where) if node not in filters])
    core.sources = [source if other is table else other for other in core.sources]
    core.aggregates = [_combine(call, columns[call]) for call in calls]
    return read


def _aggregated_table(core: SelectCore, calls: list[FunctionCall]) -> FromSource:
    """Return the one table whose columns a core's aggregates take. For `count(*)` alone, that is its last table."""
    require(calls and has_simple_joins(core) and not has_subquery(calls))
    require(not any(isinstance(item, FunctionCall) and is_volatile(item) for item in walk(core)))
    tables = [source for source in core.sources if source.table]
    aggregated = outer_sources(calls) or set(tables[-1:])
    require(len(aggregated) == 1 and aggregated <= set(tables))
    [table] = aggregated
    # An inner join to another table may be best started from this one's rows.
    require(table.join == "LEFT" or tables == [table])
    if table.join == "LEFT":  # any other argument might have a value in a padded row, for which there is no total
        require(all(not call.filter and all(map(column_of, call.arguments)) for call in calls))
    return table


def _require_groups_worth_reading(core: SelectCore, keys: list[SourceColumn], calls: list[FunctionCall]) -> None:
    """Give up unless an index finds the groups by these keys, each may have many rows, and their totals can combine."""
    conditions = [*conjuncts(core.where), *(node for source in core.sources for node in conjuncts(source.on))]
    equated = [node for node in conditions if isinstance(node, nodes.ComparisonOperation) and node.operator == "="]
    looked_up = {column_of(operand) for node in equated for operand in node.operands}
    require(set(keys) <= looked_up | set(map(column_of, core.group)))
    fields = [key.table_column for key in keys if key.table_column]
    require(any(key in looked_up and key.table_column and key.table_column.leads_an_index for key in keys))
    require(not fields[0].table.is_identified_by(fields))
    # The planner puts 1.0 and 1.00, or 'a' and 'A' without case, in one group. The statement may tell them apart.
    require(not any(key.type.key or key.type.kind == "float" for key in keys))
    is_alone = len(core.sources) == 1
    is_lone_extreme = calls[0].name in ("min", "max") and all(same_expression(call, calls[0]) for call in calls)
    require(not (is_alone and is_lone_extreme))  # that is sought as the first row of each group
    if any(call.name == "avg" for call in calls):  # means do not combine, so each result must have just one group
        pairs = [pair for node in conditions for pair in equalities(node) if pair[0].type is pair[1].type]
        require(is_alone and set(keys) <= {column for pair in pairs for column in pair})


def _combine(call: FunctionCall, totals: SourceColumn) -> Expression:
    """Change an aggregate, in place, to combine the groups' totals in a column. Return the aggregate that does so."""
    argument: Expression = totals.node()
    if call.name == "count" and not call.arguments:  # a row that a left join has padded counts once
        argument = FunctionCall("coalesce", [argument, constant(1)], type=types.INT)
    name = {"count": "sum", "avg": "max"}.get(call.name, call.name)
    combined = FunctionCall(name, [argument], type=call.type)
    of_no_rows = constant(0 if call.name == "count" else None)
    call.name, call.arguments, call.filter = "coalesce", [combined, of_no_rows], None
    return combined
