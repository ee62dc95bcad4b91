"""Chooses the cheapest summary that serves a query.

A summary reads a table as groups of rows, where each summary row says how many rows it stands for. A `Scan` is a table
with the conditions on that table alone. A rollup is an index that stores counts and sums by group. `key` is the column
by which a join looks the table up, if one does.

A `TableUsage` is what the query needs of the table: its `extremes` are the MINs and MAXes, and with `any_row` the
number of rows does not matter. A summary is `usable` if it serves the query, and `keyed` if it gives only the groups of
a join's keys. A store `is_in_memory` if it is a cached table, and `reads_as_indexed` if the model reads the very values
that the indexes hold.
"""

from __future__ import annotations

from rlj_om.backends.store import Store
from rlj_om.plan.logical import Scan
from rlj_om.plan.summaries.base import (
    Summary,
)
from rlj_om.plan.summaries.circles import CircleSummary
from rlj_om.plan.summaries.counts import CountSummary
from rlj_om.plan.summaries.distinct_values import distinct_values_summaries
from rlj_om.plan.summaries.group_ends import SummaryWithEnds
from rlj_om.plan.summaries.kept_groups import KeptGroupsSummary
from rlj_om.plan.summaries.rollups import RollupSummary
from rlj_om.plan.table_usage import TableUsage
from rlj_om.schema.records.record import Index, rollup_paths
from rlj_om.schema.tables.table import Column


def best_summary(store: Store, scan: Scan, usage: TableUsage, key: Column | None, whole: bool) -> Summary | None:
    """Return the cheapest summary that serves the query, if there is one. With `whole`, reading every group will do.

    MIN and MAX come from the rows at the ends of each group in a sorted index, beside any counts and sums (the totals).
    Failing that, the rows are grouped by those columns too, so that the aggregates see each distinct value.
    """
    if usage.extremes and not store.is_in_memory and store.reads_as_indexed(scan.source.table):
        totals = None if usage.any_row else _best_totals(store, scan, usage, key, whole)
        # The ends must be those of the same groups as the totals: of a join's keys, or all.
        may_be_keyed = key is not None and (totals.keyed if totals else usage.any_row)
        may_be_whole = whole and (not totals.keyed if totals else usage.any_row)
        keys_to_try: list[Column | None] = [key] if may_be_keyed else []
        if may_be_whole:
            keys_to_try.append(None)
        for own_key in keys_to_try:
            if (summary := SummaryWithEnds(store, scan, usage, own_key, totals)).usable:
                return summary
    by_values = usage.with_every_value_for_extremes()
    return by_values and _best_totals(store, scan, by_values, key, whole)


def _best_totals(store: Store, scan: Scan, usage: TableUsage, key: Column | None, whole: bool) -> Summary | None:
    """Return the cheapest summary that has the query's groups, counts and sums, if there is one.

    `key` is the column by which a join looks the table up. With `whole`, reading every group will do.
    """
    if store.is_in_memory:
        kept = KeptGroupsSummary(store, scan, usage)
        return kept if whole and kept.usable else None
    if not store.reads_as_indexed(scan.source.table):
        return None
    coarsest_first = sorted(store.indexes("rollup"), key=_grouping_field_count)
    rollups = [RollupSummary(store, index, scan, usage, key) for index in coarsest_first]
    counts = CountSummary(store, scan, usage, key)
    if key:
        keyed = [rollup for rollup in rollups if rollup.usable and rollup.keyed]
        # Where equalities give all of a rollup's fields, each group is fetched by its name, which is cheapest.
        by_name = [rollup for rollup in keyed if rollup.names_whole_groups]
        # Seeking each key's several groups pays only where the join wants few of all the groups, and not just any row.
        for summary in (*by_name, counts, *(() if whole or usage.one_row else keyed)):
            if summary.usable and summary.keyed:
                return summary
        # Nothing serves the join's keys, so the rollups are tried for all their groups.
        rollups = [RollupSummary(store, index, scan, usage, None) for index in coarsest_first]
    elif counts.usable:
        return counts
    if not whole:
        return None
    of_whole_table = (*rollups, *distinct_values_summaries(store, scan, usage), CircleSummary(store, scan, usage))
    return next((summary for summary in of_whole_table if summary.usable), None)


def _grouping_field_count(rollup: Index) -> int:
    return len(rollup_paths(rollup)[0])
