"""A summary for MIN and MAX: the row at one end of each group in a sorted index, beside any counts and sums.

A summary is a way to read a table as groups of rows, where each summary row says how many rows it stands for. An end
row stands for none, since the counts and sums include it already. It is there only for its least or greatest value.

A `Scan` is a table with the conditions on that table alone. A span is a stretch of a sorted index, given by its low and
high ends. An `IndexMatch` is a sorted index fitted to conditions: it `serves` some of them, and equalities hold its
first `equality_count` fields. `key` is the column by which a join looks the table up, if one does.

A `TableUsage` is what the query needs of the table: the values of its `columns`, and its `extremes`, which map each MIN
or MAX to its column. With `page_order`, only the first groups in that order are wanted. A plan is cached without the
query's constants, which each run supplies as `params`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rlj_om.backends.commands import KEYS_IN_A_PART
from rlj_om.backends.store import Store
from rlj_om.expr import aggregates
from rlj_om.expr.compile import CodeBuilder, Params
from rlj_om.expr.nodes import Aggregate
from rlj_om.plan.logical import Scan
from rlj_om.plan.matching import IndexMatch, index_label, index_matches
from rlj_om.plan.summaries.base import ROW_COUNT, Parse, Summary, SummaryRequest, Weights, row_type
from rlj_om.plan.table_usage import TableUsage, filtered_columns
from rlj_om.schema.tables.table import Column
from rlj_om.schema.values import kinds

_KEYS_IN_A_REQUEST = 500  # of a join. One script must be able to fetch a row for each
_MOST_SPANS = KEYS_IN_A_PART


class _End:
    """Where an index has each group's row with the least or the greatest value of its field at `position`."""

    def __init__(self, match: IndexMatch, position: int, item: Aggregate, usage: TableUsage) -> None:
        """Prepare the request for the MIN or MAX `item`. A group is the rows that agree in the fields before it."""
        self.match = match
        field, is_greatest = match.index.fields[position], item.function is aggregates.MAX
        # Equalities give each group a span, unless further fields come before this one.
        self.has_groups_within_spans = position > match.equality_count
        self._request = {"index": match.index.name, "depth": position, "at_high_end": is_greatest != field.descending}
        self._request["has_groups_within_spans"] = self.has_groups_within_spans
        # NULL sorts lowest but MIN ignores it, so the script is told how it is spelt, to pass over those entries.
        if match.columns[position].nullable and not is_greatest:
            self._request["null"] = field.token(None) + field.end
        order = match.order(usage.page_order)
        # The script can stop after a page's groups if they lie in one span, in the page's order, and none is dropped.
        is_one_run = match.serves_all_conditions and not match.has_several_spans
        is_in_page_order = is_one_run and self.has_groups_within_spans and order.agreeing_fields >= position
        self._page_direction = {"reverse": order.reverse} if is_in_page_order else None

    def request(self, params: Params, keys: Sequence[Any], groups_wanted: int | None) -> SummaryRequest | None:
        """Return what to ask the script for, or None if the constants make too many spans.

        `keys` are the values that a join looks up, or [None]. With `groups_wanted`, so many of the first will do.
        """
        if not self.match.has_exact_spans(params):
            return None
        spans = [end for key in keys for end in self.match.spans(params, key)]
        page = {**self._page_direction, "most": groups_wanted} if groups_wanted and self._page_direction else {}
        return {**self._request, **page, "spans": spans} if len(spans) <= 2 * _MOST_SPANS else None


def _find_end(store: Store, scan: Scan, usage: TableUsage, key: Column | None, item: Aggregate) -> _End | None:
    """Find an index in which an aggregate's column follows all those by which the rows are grouped or filtered.

    An index in which each group has a span of its own is preferred, since its groups need not be sought.
    """
    column, found = usage.extremes[item], []
    for match in index_matches(store, scan.source, scan.conditions, key):
        if column not in match.columns[match.equality_count :]:
            continue
        position = match.columns.index(column)
        unserved = tuple(condition for condition in scan.conditions if condition not in match.serves)
        needed = usage.columns | filtered_columns(Scan(scan.source, unserved))
        # One row speaks for its group, which it could not if the index took different values for the same. It does
        # that for text whose case it ignores (`fold`), and for places, of which it has only the cell.
        is_told_apart = not any(other.path.fold or other.kind is kinds.GEO for other in needed)
        has_no_needless_field = set(match.columns[match.equality_count : position]) <= needed | filtered_columns(scan)
        is_grouped_alike = needed <= set(match.columns[:position]) and has_no_needless_field and is_told_apart
        if is_grouped_alike and match.index.fields[position].ordered:
            found.append(_End(match, position, item, usage))
    return min(found, key=lambda end: end.has_groups_within_spans, default=None)


class SummaryWithEnds(Summary):
    """A summary with an end row of each group for each MIN or MAX, after the `totals` if the query also needs those."""

    def __init__(self, store: Store, scan: Scan, usage: TableUsage, key: Column | None, totals: Summary | None) -> None:
        """Be `usable` if an index has the ends for every MIN and MAX. `totals` is the summary of counts and sums."""
        found = [_find_end(store, scan, usage, key, item) for item in usage.extremes]
        self.usable = all(found)
        if not self.usable:
            return
        self._ends, self._totals, self._extremes = [end for end in found if end], totals, usage.extremes
        self.keyed, self.batch = key is not None, min(_KEYS_IN_A_REQUEST, totals.batch if totals else KEYS_IN_A_PART)
        self.needs_filtering = bool(totals and totals.needs_filtering)
        self.sums = totals.sums if totals else ()
        self._names = list({name for column in (*usage.columns, *usage.extremes.values()) for name in column.fields})
        self._row = row_type([(name, Any) for name in (*self._names, ROW_COUNT)], usage)
        indexes = " and ".join(dict.fromkeys(index_label(store, end.match.index.index) for end in self._ends))
        self.description = f"{f'{totals.description}, with ' if totals else ''}the ends of each group in {indexes}"

    def request(self, params: Params, keys: Sequence[Any], groups_wanted: int | None = None) -> SummaryRequest | None:
        totals = self._totals.request(params, keys, groups_wanted) if self._totals else {"only_ends": True}
        ends = [end.request(params, keys if self.keyed else [None], groups_wanted) for end in self._ends]
        return None if totals is None or None in ends else {**totals, "ends": ends}

    def rows(self, docs: bytes, counts: list[int], keys: Sequence[Any], parse: Parse) -> list[Any]:
        return self._totals.rows(docs, counts, keys, parse) if self._totals else []

    def end_rows(self, rows: list[Any]) -> list[Any]:
        """Turn the table's rows from the groups' ends into summary rows with a ROW_COUNT of 0."""
        return [self._row(*[getattr(row, name) for name in self._names], 0) for row in rows]

    def without(self, groups: list[Any], rows: list[Any]) -> list[Any] | None:
        """Take rows that the query must not count out of the totals. Return None if those prove to be damaged.

        The end rows, whose ROW_COUNT is 0, all stay, since the script passes over changed rows when it picks them.
        """
        ends = [group for group in groups if getattr(group, ROW_COUNT, None) == 0]
        totals = [group for group in groups if getattr(group, ROW_COUNT, None) != 0]
        left = self._totals.without(totals, rows) if self._totals else totals
        return None if left is None else left + ends

    def weights(self, code: CodeBuilder, place: str, aggregate: Aggregate | None) -> Weights:
        """Return Python source for how an aggregate takes in a row. `place` is the source that gives the row.

        MIN and MAX pass over the totals, which stand for many rows. Counts and sums pass over the end rows, whose
        ROW_COUNT is 0. An ordinary row has no ROW_COUNT, and goes to both. `applies` is the test for taking a row in.
        """
        weights = super().weights(code, place, aggregate)
        if aggregate in self._extremes:
            is_not_a_total = f"not getattr({place}, {ROW_COUNT!r}, 0)"
            return weights._replace(applies=is_not_a_total)
        if aggregate and not aggregate.function.ignores_repeats:
            is_not_an_end_row = f"getattr({place}, {ROW_COUNT!r}, 1)"
            return weights._replace(applies=is_not_an_end_row)
        return weights
