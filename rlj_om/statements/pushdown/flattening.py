"""Merges each subquery of FROM that only joins, filters and picks columns into the SELECT that reads it.

So `with paid as (select * from sale where state = 'paid') select count(*) from paid` counts in an index, as it would
without the WITH. A table that WITH defines is merged only if it is used once.

A core is one SELECT of a compound statement, whose `operators` are UNION and its kin. A source is an item of FROM.
Simple joins are inner or left ones, with no brackets.
"""

from rlj_om.statements.inference import has_volatile_call
from rlj_om.statements.pushdown.origins import has_simple_joins, result_column, unshared_select_of
from rlj_om.statements.pushdown.paging import has_a_result_for_each_row
from rlj_om.statements.pushdown.split import all_of
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import FromSource, Select, SelectCore
from rlj_om.statements.syntax.tree import conjuncts, outer_sources, walk

_MOST_TABLES = 16  # in a merged join. SQLite allows 64


def flatten_subqueries(statement: Select) -> None:
    """Merge each plain subquery of FROM into the SELECT that reads it, in place, the innermost first."""
    for core in reversed([item for item in walk(statement) if isinstance(item, SelectCore)]):
        # A table that WITH defines may be merged before one that it reads, whose turn then comes here.
        while source := next((each for each in core.sources if _can_merge(each, core)), None):
            _merge(source, core, statement)


def _can_merge(source: FromSource, core: SelectCore) -> bool:
    """Say whether a source is a subquery whose tables and conditions can take its place in a core."""
    select = unshared_select_of(source)
    if not select or select.operators or select.order or select.limit or select.common_tables:
        return False
    [inner] = select.cores
    if not (inner.sources and has_a_result_for_each_row(inner, []) and all(map(has_simple_joins, (core, inner)))):
        return False
    # A join can only be opened at the start of another. Later, its outer joins would pad other rows.
    has_room = len(inner.sources) == 1 or (
        source is core.sources[0] and len(core.sources + inner.sources) <= _MOST_TABLES
    )
    has_only_tables = all(each.table or unshared_select_of(each) for each in inner.sources)
    if not (has_room and has_only_tables) or has_volatile_call(select) or outer_sources(select):
        return False
    # Each result must be a plain column, since references to it are simply pointed at that column.
    return all(result_column(inner, position) for position in range(len(inner.results)))


def _merge(source: FromSource, core: SelectCore, statement: Select) -> None:
    """Put a subquery's tables and conditions in its place in a core."""
    select = unshared_select_of(source)
    assert select
    [inner] = select.cores
    for node in walk(statement):
        if isinstance(node, nodes.ColumnReference) and node.column.source is source:
            node.column = result_column(inner, source.columns.index(node.column)) or node.column
    first, filters = inner.sources[0], conjuncts(inner.where)
    first.join, first.on = source.join, source.on
    if source.join == "LEFT":  # in WHERE, they would drop the padded rows
        first.on = all_of([*conjuncts(source.on), *filters])
    else:
        core.where = all_of([*filters, *conjuncts(core.where)])
    place = core.sources.index(source)
    core.sources[place : place + 1] = inner.sources
    for owner in (item for item in walk(statement) if isinstance(item, Select)):
        owner.common_tables = [table for table in owner.common_tables if table is not source.common_table]
