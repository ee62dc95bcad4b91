"""Has the planner run the subqueries and the tests for a missing match that concern one table's rows.

The planner needs only a count or one match for each row, where SQLite would need the other table's rows. A step that
cannot be translated raises QueryError (see `require`), and that part is left to SQLite.

A core is one SELECT of a compound statement, and a read is the query that fetches a table's rows from Redis for SQLite.
A source is an item of FROM. `outer_sources` gives those that an expression refers to and does not itself hold.
"""

from contextlib import suppress
from typing import Any

from rlj_om.api.expressions.terms import Condition
from rlj_om.errors import QueryError
from rlj_om.statements import queries, types
from rlj_om.statements.inference import constant, has_affinity, is_field
from rlj_om.statements.pushdown.filters import equalities
from rlj_om.statements.pushdown.origins import has_simple_joins
from rlj_om.statements.pushdown.outer_joins import keeps_only_padded_rows
from rlj_om.statements.pushdown.split import RedisRead, all_of, is_faster_in_sqlite, models_in
from rlj_om.statements.pushdown.translate import QueryTranslator, picks_rows, require
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import Expression, FromSource, ResultColumn, Select, SelectCore, SourceColumn
from rlj_om.statements.syntax.tree import conjuncts, has_subquery, outer_sources, walk


def with_subqueries(core: SelectCore, source: FromSource) -> RedisRead:
    """Return a read of one of a core's tables that runs its correlated subqueries, and take those out of the core.

    A test that WHERE or ON requires becomes a condition of the read. If the core has no other table, any other subquery
    becomes one more column.
    """
    is_alone = core.sources == [source]
    require(source.table and has_simple_joins(core))
    require(not (is_alone and is_faster_in_sqlite(core, has_limit=False, order=[])))
    # A recursive step reads its table a level at a time, which needs the plain table.
    require(not any(other.common_table and other.common_table.recursive for other in core.sources))
    translator = QueryTranslator()
    query = translator.every_row(source)
    tests, unmatched = _tests_with_subqueries(core, source, translator), _missing_matches(core, source, translator)
    remaining = [node for node in conjuncts(core.where) if node not in tests]
    # If SQLite may drop most of the rows first, the keys of the others are the better way to the subqueries' rows.
    is_filtered_exactly = is_alone and all(translator.can_test(node) for node in remaining if not has_subquery(node))
    results = _subquery_results([core.results, remaining], source, translator) if is_filtered_exactly else {}
    require(tests or unmatched or results)
    query = query.where(*tests.values(), *unmatched.values())
    query = query.select(*results.values()) if results else query
    queries.check(query)
    models = models_in([source, *tests, *unmatched, *results])
    read = RedisRead(source, query, models, {}, filtered=bool(tests or unmatched))
    read.subquery_columns = [_as_column(subquery, source) for subquery in results]
    core.where, source.on = all_of(remaining), all_of([node for node in conjuncts(source.on) if node not in tests])
    for joined in unmatched:  # none of the rows that are read has a match, so SQLite needs no row of these tables
        joined.on = _met_by_no_row(joined)
    source.table = None  # its rows are no longer all those that another appearance of the table may need
    return read


def _tests_with_subqueries(
    core: SelectCore, source: FromSource, translator: QueryTranslator
) -> dict[Expression, Condition]:
    """Translate the conditions that look a row of the source up in a subquery, if Redis does that better."""
    # WHERE also tests the rows that a left join has padded, which no read has.
    required = [*conjuncts(source.on), *([] if source.join == "LEFT" else conjuncts(core.where))]
    # A subquery may name another table's column. If a join makes that equal to one of the source's, this stands in.
    translator.stand_ins = _equal_columns(required, source, core)
    tests = {}
    for node in required:
        match node:
            case nodes.LogicalNot(nodes.ExistsSubquery() | nodes.Membership(_, [nodes.SubqueryRows()])):
                is_better_in_redis = True
            case nodes.ExistsSubquery():  # in a join, the subquery's keys may be the way to all the other tables
                is_better_in_redis = len(core.sources) == 1
            case _:  # only a test like `at = (select max(at) ...)`, by whose value the rows can be looked up
                is_better_in_redis = picks_rows(node)
        if is_better_in_redis and source in outer_sources(node):
            with suppress(QueryError):
                tests[node] = translator.condition(node)
    return tests


def _equal_columns(
    conditions: list[Expression], source: FromSource, core: SelectCore
) -> dict[SourceColumn, SourceColumn]:
    """Map each column of a core's other tables to the source's column that the conditions equate it with.

    Only integers and plain text count, for which equal values are identical. Text that ignores case has a `type.key`.
    """
    pairs = [pair for node in conditions for sides in equalities(node) for pair in (sides, sides[::-1])]
    return {
        other: own
        for own, other in pairs
        if own.source is source and other.source in core.sources and other.table_column
        if own.type is other.type and own.type.kind in ("int", "text") and not own.type.key
    }


def _missing_matches(core: SelectCore, source: FromSource, translator: QueryTranslator) -> dict[FromSource, Condition]:
    """Map each table that is left-joined only to find the source's rows with no match to a NOT EXISTS that does so.

    An example is `b` in `a left join b on b.a = a.id where b.id is null`.
    """
    tests = {}
    for joined in core.sources if source.join != "LEFT" else ():
        if keeps_only_padded_rows(core, joined) and outer_sources(joined) == {source}:
            with suppress(QueryError):
                tests[joined] = translator.has_no_match(joined)
    return tests


def _met_by_no_row(source: FromSource) -> Expression:
    """Return `key IN ()` for a table. Unlike a plain FALSE, that becomes a condition of the table's read."""
    assert source.table
    key = next(column for column in source.columns if column.table_column in source.table.key)
    return nodes.Membership(key.node(), [], type=types.INT)


def _subquery_results(
    tree: Any, source: FromSource, translator: QueryTranslator
) -> dict[nodes.SubqueryExpression, Any]:
    """Translate those of a tree's outermost subqueries that depend on one row of the source, and on nothing else."""
    subqueries = {item for item in walk(tree) if isinstance(item, nodes.SubqueryExpression)}
    results = {}
    for item in walk(tree, subqueries):
        is_one_value = isinstance(item, nodes.ExistsSubquery | nodes.ScalarSubquery)
        if is_one_value and outer_sources(item) == {source} and not item.type.collation:
            with suppress(QueryError):
                is_test = isinstance(item, nodes.ExistsSubquery)
                results[item] = translator.condition(item) if is_test else translator.result(item)
    return results


def _as_column(subquery: nodes.SubqueryExpression, source: FromSource) -> SourceColumn:
    """Add a column for a subquery's result to the source, and change the subquery, in place, to read that."""
    result = subquery.select.cores[0].results[0].node
    column = SourceColumn(source, "", f"rlj subquery {len(source.columns)}", subquery.type)
    source.columns.append(column)
    value: Expression = column.node()
    if isinstance(subquery, nodes.ExistsSubquery):  # it becomes `exists (select column where column)`
        core = SelectCore([ResultColumn(column.node(), "")], where=value)
    else:
        column.is_field, column.has_affinity = is_field(result), has_affinity(result)
        if not column.has_affinity:  # a bare column would have SQLite convert what it is compared with; a call does not
            value = nodes.FunctionCall("coalesce", [value, constant(None)], type=column.type)
        core = SelectCore([ResultColumn(value, "")])
    subquery.select = Select([core], types=[column.type])
    return column
