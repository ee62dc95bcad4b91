"""Goes through the SELECTs of a statement that SQLite is to finish, and hands the planner what it can do of each.

A core is one SELECT of a compound statement, and a read is the query that fetches a table's rows from Redis for SQLite.
"""

from contextlib import suppress

from rlj_om.errors import QueryError
from rlj_om.statements.pushdown import origins, partial_totals, per_row, split, stored_groups, value_sets
from rlj_om.statements.pushdown.paging import WantedRows, is_in_index_order
from rlj_om.statements.pushdown.split import RedisRead
from rlj_om.statements.pushdown.translate import require
from rlj_om.statements.syntax.nodes import CommonTable, FromSource, Select, SelectCore
from rlj_om.statements.syntax.tree import column_of, outer_sources, walk


def push_down_selects(select: Select, wanted: dict[SelectCore, WantedRows]) -> list[RedisRead]:
    """Replace each SELECT that the planner can group, limit or run subqueries for by one that reads its results.

    The tree is changed in place. Return the reads that give those results. `wanted` has the cores of which a LIMIT or
    an EXISTS needs only the first rows. Each way is tried in turn, and raises QueryError if it does not apply.
    """
    if any(isinstance(item, CommonTable) and outer_sources(item) for item in walk(select)):
        return []  # such a table names the columns of a SELECT that does not hold it, and would lose them
    reads, used_as_sets = [], value_sets.cores_used_as_sets(select)
    paged_table = _table_paged_by_index(select)
    for item in walk(select):  # the walk goes on into what is left of each changed SELECT
        if not isinstance(item, Select):
            continue
        for core in item.cores:
            order = [] if item.operators else item.order  # that of a compound belongs to none of its cores
            with suppress(QueryError):
                reads.append(split.push_down_core(core, order, wanted.get(core)))
            with suppress(QueryError):
                require(core.grouped or core not in wanted)  # a page of values is better read in order
                reads.append(split.distinct_values(core, order))
            with suppress(QueryError):
                require(core in used_as_sets)
                reads.append(value_sets.each_value_once(core))
            for source in core.sources:
                with suppress(QueryError):
                    reads.append(per_row.with_subqueries(core, source))
            with suppress(QueryError):
                # A page of a join, or of distinct values, is better read in order.
                reads_every_group = len(core.sources) == 1 or partial_totals.joins_recursive_table(core)
                require((reads_every_group and core.aggregates) or core not in wanted)
                wants_distinct_values = not core.grouped or stored_groups.distinct_aggregates(core)
                require(not (wants_distinct_values and core.sources == [paged_table]))
                drops_repeats = value_sets.drops_repeats_of(item, core)
                reads.append(partial_totals.totals_by_key(core, order, compound_drops_repeats=drops_repeats))
    return reads


def _table_paged_by_index(select: Select) -> FromSource | None:
    """Return the table whose index has the order of a statement with a LIMIT, so that its first rows may be enough."""
    if not (select.limit and select.order):
        return None
    core = select.cores[0]
    column = origins.sole_origin(column_of(select.order[0].node), core)
    return column.source if column and is_in_index_order(core, column) else None
