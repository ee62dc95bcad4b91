"""Gives SQLite a table's totals for each value by which it is looked up or grouped, in place of that table's rows.

In `(select max(day) - min(day) from visit where patient = p.id)`, the planner groups Visit by `patient`, which an index
may do without reading a row. SQLite then picks the groups that each `p` has, and combines their totals. The same goes
for a grouped join, for a total under IN or EXISTS, for groups by a computed value, and for distinct values. A step that
cannot be translated raises QueryError (see `require`), and SQLite gets the rows.

A core is one SELECT of a compound statement, and a read is the query that fetches a table's rows from Redis for SQLite.
A row is padded if a left join has put NULLs in the place of a table.
"""

from dataclasses import replace
from itertools import chain

from rlj_om.statements import queries, types
from rlj_om.statements.inference import constant, has_volatile_call
from rlj_om.statements.pushdown import split, stored_groups
from rlj_om.statements.pushdown.origins import has_simple_joins
from rlj_om.statements.pushdown.split import RedisRead
from rlj_om.statements.pushdown.translate import QueryTranslator, require
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import Expression, FromSource, FunctionCall, OrderingTerm, SelectCore, SourceColumn
from rlj_om.statements.syntax.tree import (
    all_conditions,
    column_of,
    columns_in,
    conjuncts,
    has_subquery,
    outer_sources,
    same_expression,
    walk,
)


def totals_by_key(core: SelectCore, order: list[OrderingTerm], *, compound_drops_repeats: bool) -> RedisRead:
    """Return a read of the totals of the table that a core aggregates, and make the core combine those.

    The keys of the read's groups are all the columns that the core uses outside its aggregates, or inside those of
    distinct values. The rows of one group are therefore alike to every condition. The core is changed only once the
    query is known to be valid.
    """
    calls = [call for call in core.aggregates if isinstance(call, FunctionCall)]
    require(has_simple_joins(core) and not has_subquery(calls))
    require(not has_volatile_call(core))
    own_keys = stored_groups.group_keys(core, order, compound_drops_repeats=compound_drops_repeats)
    # Stored totals may serve computed keys, as in `group by upper(state)`, and distinct values.
    regrouped = stored_groups.table_to_regroup(core, order, own_keys)
    # These need no totals. They stay as they are, and SQLite works them out from the groups' keys.
    of_distinct_values = stored_groups.distinct_aggregates(core) if regrouped else []
    calls = [call for call in calls if call not in of_distinct_values]
    table = regrouped or _aggregated_table(core, calls)
    is_left_joined = table.join == "LEFT"
    if is_left_joined:  # any other argument might have a value in a padded row, for which there is no total
        require(all(not call.filter and all(map(column_of, call.arguments)) for call in calls))
    translator = QueryTranslator()
    candidates = conjuncts(table.on) if is_left_joined else [*conjuncts(table.on), *conjuncts(core.where)]
    query = translator.every_row(table)
    filters = [node for node in candidates if outer_sources(node) == {table} and not has_subquery(node)]
    filters = list(filter(translator.can_test, filters))
    # A filter's node may stand elsewhere too, as a result that WHERE names does, and must stay there.
    on = split.all_of([node for node in conjuncts(table.on) if node not in filters])
    where = split.all_of([node for node in conjuncts(core.where) if is_left_joined or node not in filters])
    other_sources = [other for other in core.sources if other is not table]
    uses = [
        node
        for node in walk([on, replace(core, sources=other_sources, where=where), order], skip=set(calls))
        if isinstance(node, nodes.ColumnReference) and node.column.source is table
    ]
    keys = columns_in(uses)
    # The planner puts 1.0 and 1.00, or 'a' and 'A' without case, in one group. The statement may tell them apart.
    require(keys and not any(key.type.key or key.type.kind == "float" for key in keys))
    if regrouped:
        require(all(stored_groups.may_have_few_values(key, core, own_keys) for key in keys))
    else:
        _require_groups_worth_reading(core, keys, calls)

    # Build the read, which has a row for each group, with its keys and its totals.
    source = FromSource(alias=table.alias, join=table.join)
    read = RedisRead(source, query, split.models_in(table), {}, filtered=bool(filters))
    totals = {call: _totals_for(call) for call in calls}
    columns = split.select_values(read, [*uses, *chain.from_iterable(totals.values())], translator)
    group = [translator.key(column.node()) for column in keys]
    query = query.where(*map(translator.condition, filters)).group_by(*group).sort_by(*group)
    read.query, read.subquery_columns = query.select(*read.fields.values()), list(read.fields)
    read.narrowable_columns = {columns[key]: key.table_column for key in keys if key.table_column}
    queries.check(read.query)
    if compound_drops_repeats and core.sources == [table] and not core.grouped:
        for key in keys:  # the cores of an EXCEPT or INTERSECT narrow each other only by columns that are fields
            columns[key].table_column = key.table_column

    # Put it in the table's place.
    split.refer_to_columns(uses, columns)
    source.columns = list(columns.values())
    source.on, core.where = on, where
    core.sources = [source if other is table else other for other in core.sources]
    core.aggregates = [each for call in calls for each in _combine(call, [columns[total] for total in totals[call]])]
    core.aggregates += of_distinct_values
    return read


def _aggregated_table(core: SelectCore, calls: list[FunctionCall]) -> FromSource:
    """Return the one table whose columns a core's aggregates take. For `count(*)` alone, that is its last table."""
    require(calls)
    tables = [source for source in core.sources if source.table]
    aggregated = outer_sources(calls) or set(tables[-1:])
    require(len(aggregated) == 1 and aggregated <= set(tables))
    [table] = aggregated
    # An inner join to another table may be best started from this one's rows, unless nothing but one join picks them.
    own_conditions = [node for node in all_conditions(core) if table in outer_sources(node)]
    is_only_joined = len(own_conditions) == 1 and len(outer_sources(own_conditions)) > 1
    require(table.join == "LEFT" or tables == [table] or is_only_joined or joins_recursive_table(core))
    return table


def joins_recursive_table(core: SelectCore) -> bool:
    """Say whether a core has a recursive table among its sources, from whose rows its joins will then start."""
    return any(source.common_table and source.common_table.recursive for source in core.sources)


def _looked_up_values(condition: Expression) -> list[Expression]:
    """Return the expressions that a condition holds to particular values, by `=`, by IN or inside an EXISTS."""
    match condition:
        case nodes.ComparisonOperation("="):
            return condition.operands
        case nodes.Membership(subject, [nodes.SubqueryRows()]):
            return [subject]
        case nodes.ExistsSubquery(nodes.Select([inner])):
            return [value for part in conjuncts(inner.where) for value in _looked_up_values(part)]
    return []


def _require_groups_worth_reading(core: SelectCore, keys: list[SourceColumn], calls: list[FunctionCall]) -> None:
    """Raise QueryError unless an index finds the groups by these keys, and each may have many rows."""
    looked_up = {column_of(value) for node in all_conditions(core) for value in _looked_up_values(node)}
    require(set(keys) <= looked_up | set(map(column_of, core.group)))
    fields = [key.table_column for key in keys if key.table_column]
    require(any(key in looked_up and key.table_column and key.table_column.leads_an_index for key in keys))
    require(not fields[0].table.is_identified_by(fields))  # each group would be one row
    is_for_each_outer_row = len(core.sources) == 1 and bool(outer_sources(core))
    is_lone_extreme = calls[0].name in ("min", "max") and all(same_expression(call, calls[0]) for call in calls)
    require(not (is_for_each_outer_row and is_lone_extreme))  # a seek for each group's first row is cheaper


def _totals_for(call: FunctionCall) -> list[FunctionCall]:
    """Return the aggregates to read for each group, so that a call can be worked out over several groups.

    That is the call itself, except that a mean needs a sum and a count.
    """
    if call.name in ("min", "max"):  # each group's result loses its collation, so SQLite would compare them with case
        require(not any(operand.type.collation for operand in call.arguments))
    if call.name != "avg":
        return [call]
    # As a Decimal, a sum of integers may pass 64 bits, as that behind a mean may.
    return [replace(call, name="sum", type=types.DECIMAL), replace(call, name="count", type=types.INT)]


def _combine(call: FunctionCall, totals: list[SourceColumn]) -> list[Expression]:
    """Change an aggregate, in place, to combine the columns with its `_totals_for`. Return the new aggregates."""
    arguments: list[Expression] = [total.node() for total in totals]
    if call.name == "count" and not call.arguments:  # a row that a left join has padded counts once
        arguments = [FunctionCall("coalesce", [*arguments, constant(1)], type=types.INT)]
    name = call.name if call.name in ("min", "max") else "sum"
    combined: list[Expression] = [FunctionCall(name, [argument], type=argument.type) for argument in arguments]
    value = combined[0]
    if call.name == "avg":
        if call.type is not types.DECIMAL:  # `total` is SQLite's sum as a float, so the division keeps its fraction
            combined[0] = FunctionCall("total", arguments[:1], type=types.FLOAT)
        value = nodes.ArithmeticOperation("/", combined[0], combined[1], type=call.type)
    # Other nodes hold the call, so it must stay one. It becomes `coalesce`, which also turns an empty count into 0.
    of_no_rows = constant(0 if call.name == "count" else None)
    call.name, call.arguments, call.filter = "coalesce", [value, of_no_rows], None
    return combined
