"""Finds a field of a compound index that a query leaves free, and that keeps the index from serving the later ones.

With an index on (state, due), the rows with one `due` lie in a range for each state. Once the index has listed the
states, the query is asked again with the test `AMONG`, which gives it those ranges to narrow or merge.

A `Scan` is a table with the conditions on that table alone, and a `JoinGraph` has all of a query's scans. An
`IndexMatch` is a sorted index fitted to conditions: it `serves` some of them, and equalities hold its first
`equality_count` fields. A candidate is one of the plans among which a query chooses.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rlj_om.backends.store import Store
from rlj_om.expr.functions import AMONG
from rlj_om.expr.nodes import Param, Predicate, SortKey, Test
from rlj_om.plan import access, logical, ordering
from rlj_om.plan.logical import JoinGraph
from rlj_om.plan.matching import IndexMatch, index_matches, is_unique
from rlj_om.plan.plans import PhysicalPlan
from rlj_om.plan.restrictions import restrictions
from rlj_om.schema.tables.table import Column, Table
from rlj_om.schema.values import kinds


class FreeField(NamedTuple):
    """The field after a match's equalities, whose values are worth listing if they are few."""

    match: IndexMatch
    column: Column
    gains_order: bool  # with them the index has the order of a page, and not just a narrower range


def among_listed(column: Column, parameter: int) -> Predicate:
    """Return the test that gives an index all the values of a free field, which are in the parameter of that number."""
    return Test(AMONG, (column, Param(parameter)))


def free_fields(
    graph: JoinGraph, candidates: Sequence[PhysicalPlan], stores: Mapping[Table, Store]
) -> Iterator[FreeField]:
    """Yield the free fields past which an index would serve all that any candidate's index does, and more.

    So a query is never held up for an index that may prove worse than one which it has.
    """
    paths = [plan.root.access for plan in candidates]  # how each candidate finds its first table's rows
    served_already = {test for path in paths if path.rank != access.ALL for test in path.serves}
    order = _order_of_first_rows(graph)
    # An outer join's conditions do not hold for all the query's rows, so they cannot narrow a listing.
    for scan in (table.scan for table in graph.tables if not table.outer):
        store = stores[scan.source.table]
        if not store.reads_as_indexed(scan.source.table):  # the model may read other values than the index would list
            continue
        for match in index_matches(store, scan.source, scan.conditions):
            for skipping in _matches_past_free_fields(match):
                tests = {test for test in skipping.serves if test in scan.conditions}
                # The fields, after the equalities and the listed ones, in which the index has the query's order.
                ordered_fields = skipping.order_across_spans(order).agreeing_fields - skipping.equality_count
                has_order_already = any(path.sorted_by and tests <= set(path.serves) for path in paths)
                gains_order = ordered_fields > 0 and not has_order_already
                if tests >= served_already and (gains_order or tests > served_already):
                    yield FreeField(match, match.columns[match.equality_count], gains_order)


def _order_of_first_rows(graph: JoinGraph) -> Sequence[SortKey]:
    """Return the order in which a page, or MIN and MAX of one column, need only the first or last of the rows."""
    match graph.above[0]:  # the first operator after the joins
        case logical.LogicalSort(keys=keys, paged=True):
            return keys
        case logical.LogicalGroup(_, (), wanted):  # aggregates of all the rows, with no grouping
            # For a MIN or MAX, its column and the sort key that puts it first. For any other aggregate, None.
            extremes = [ordering.extreme_of([item]) for item in wanted]
            columns = {extreme and extreme[0] for extreme in extremes}
            if len(columns) == 1 and extremes[0]:
                return [extremes[0][1]]
    return ()


def _matches_past_free_fields(match: IndexMatch) -> Iterator[IndexMatch]:
    """Yield the match as it will be once its next free field has been listed, then the one after that, and so on."""
    while match.equality_count + 1 < len(match.columns):
        column = match.columns[match.equality_count]
        has_many_values = column.kind in (kinds.FLOAT, kinds.GEO) or is_unique(match.index.store, column.path)
        is_free = not restrictions(match.serves, on=column)
        if has_many_values or not is_free:
            return
        # It is only planned, so any parameter will do.
        match = IndexMatch(match.index, match.columns, (among_listed(column, 0), *match.conditions), key=None)
        yield match
