"""The summaries that count rows by the values of an index's leading fields.

A summary reads a table as groups of rows, where each summary row says how many rows it stands for. A `Scan` is a table
with the conditions on that table alone. A plan is cached without the query's constants. Each run supplies them as
`params`. A span is a stretch of a sorted index, given by its low and high ends. An `IndexMatch` is a sorted index
fitted to conditions: it `serves` some of them, and equalities hold its first `equality_count` fields.

A `TableUsage` is what the query needs of the table: the values of its `columns`, and the sums of the `summed`. With
`any_row` the number of rows does not matter, and with `page_order` only the first groups in that order are wanted.
A request is a dict for lua/read/summary.lua. Its `spans` are a flat list, with two ends for each span.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from rlj_om.backends.commands import KEYS_IN_A_PART
from rlj_om.backends.store import Store
from rlj_om.expr.compile import Params
from rlj_om.plan import access
from rlj_om.plan.logical import Scan
from rlj_om.plan.matching import IndexMatch, index_label, index_matches
from rlj_om.plan.restrictions import EQUALITIES, EXCLUSIONS, RANGES, restrictions
from rlj_om.plan.summaries.base import SampledSummary, SummaryRequest
from rlj_om.plan.table_usage import TableUsage, filtered_columns
from rlj_om.schema.values import kinds

_MOST_SPANS_IN_A_GROUP = 20
_MOST_UNWANTED_GROUPS = 200  # that are tried, where the query does not itself group by all the leading fields


class DistinctValuesSummary(SampledSummary):
    """A summary with one row for each value of an index's first `depth` fields, and how many rows share it."""

    usable = True

    def __init__(self, scan: Scan, usage: TableUsage, match: IndexMatch, depth: int, served: set[Any]) -> None:
        """Prepare the request, and work out whether the script can stop after the groups of one page.

        `served` has the conditions that all the counted rows meet. Any other is tested on each group's row.
        """
        columns, kept = match.columns[:depth], usage.columns | filtered_columns(scan)
        self._match = match
        self._request = {"index": match.index.name, "depth": match.index.tie_depth(depth), "any": usage.any_row}
        self._keep_fields(kept, usage)
        self._shared_columns = [column for column in columns if column in kept]
        # How many of the fields divide the query's own groups further.
        self.unwanted_fields = len(set(columns[match.equality_count :]) - usage.columns)
        order = match.order(usage.page_order)
        # The first groups in the index are the page's if they lie in one span, and none is later dropped or merged.
        is_one_run = served.issuperset(scan.conditions) and not match.has_several_spans
        is_in_page_order = is_one_run and order.agreeing_fields >= depth and not self.unwanted_fields
        self._page_direction = {"reverse": order.reverse} if usage.page_order and is_in_page_order else None
        self.description = f"counts in {index_label(match.index.store, match.index.index)}"

    def request(self, params: Params, keys: Sequence[Any], groups_wanted: int | None = None) -> SummaryRequest | None:
        """Ask for the groups in the spans, or a page's `most`. Return None if the constants make too many spans."""
        spans = self._match.spans(params)
        is_usable = len(spans) <= 2 * KEYS_IN_A_PART and self._match.has_exact_spans(params)
        page = {**self._page_direction, "most": groups_wanted} if groups_wanted and self._page_direction else {}
        return {**self._request, **page, "spans": spans} if is_usable else None


class SkipScanSummary(DistinctValuesSummary):
    """A summary that counts, for each value of an index's leading fields, the rows that pass tests on the next ones.

    `later` is the match of those next fields, whose spans hold in each group.
    """

    def __init__(self, scan: Scan, usage: TableUsage, match: IndexMatch, depth: int, later: IndexMatch) -> None:
        """Also find the `rival`: the best lookup by a condition that the leading fields do not serve, if any.

        The script measures it, and declines to count if reading its rows would cost less.
        """
        super().__init__(scan, usage, match, depth, {*match.serves, *later.serves})
        self._later = later
        paths = access.access_paths(match.index.store, scan.conditions)
        self._rival = next((path for path in paths if not set(path.serves) <= set(match.serves)), None)
        if self.unwanted_fields:
            self._request["most_groups"] = _MOST_UNWANTED_GROUPS

    def request(self, params: Params, keys: Sequence[Any], groups_wanted: int | None = None) -> SummaryRequest | None:
        """Ask for each group's count `within` the later fields' spans. Return None if the spans are too many."""
        request, within = super().request(params, keys, groups_wanted), self._later.spans(params)
        if not (request and self._later.has_exact_spans(params) and len(within) <= 2 * _MOST_SPANS_IN_A_GROUP):
            return None
        return request | {"within": within} | ({"rival": self._rival.parts(params)} if self._rival else {})


def distinct_values_summaries(store: Store, scan: Scan, usage: TableUsage) -> list[DistinctValuesSummary]:
    """Return the summaries by an index's leading fields that serve the query, those with fewest needless fields first.

    They only count, so there are none if the query needs a sum.
    """
    matches = [] if usage.summed else list(index_matches(store, scan.source, scan.conditions))
    found = [summary for match in matches for summary in _by_needed_fields(scan, usage, match)]
    found += [summary for match in matches for summary in _skip_scans(scan, usage, match)]
    return sorted(found, key=lambda summary: summary.unwanted_fields)


def _by_needed_fields(scan: Scan, usage: TableUsage, match: IndexMatch) -> Iterator[DistinctValuesSummary]:
    """Yield the summary by the columns that the query groups by or has yet to test, if the index has those next."""
    unserved = tuple(condition for condition in scan.conditions if condition not in match.serves)
    needed = usage.columns | filtered_columns(Scan(scan.source, unserved))
    # The leading fields must be just the needed ones and those that equalities hold, in any order.
    depth = len(needed.union(match.columns[: match.equality_count]))
    if usage.columns and _can_group_by(match, depth, needed):
        yield DistinctValuesSummary(scan, usage, match, depth, set(match.serves))


def _skip_scans(scan: Scan, usage: TableUsage, match: IndexMatch) -> Iterator[SkipScanSummary]:
    """Yield a summary for each of the index's fields that serves a condition, once those before it are skipped."""
    for depth in range(match.equality_count + 1, len(match.columns)):
        later = _match_of_later_fields(match, depth)
        unserved = tuple(condition for condition in scan.conditions if condition not in (*match.serves, *later.serves))
        # The other conditions are tested on one row of each group, so they must all be plain comparisons. A function
        # might tell apart values that share a group, as 1.0 and 1.00 do.
        tests = restrictions(unserved, *EQUALITIES, *RANGES, *EXCLUSIONS)
        needed = usage.columns | {test.column for test in tests}
        if later.serves and len(tests) == len(unserved) and _can_group_by(match, depth, needed):
            yield SkipScanSummary(scan, usage, match, depth, later)


def _match_of_later_fields(match: IndexMatch, depth: int) -> IndexMatch:
    """Fit the conditions to an index's fields after the first `depth`. Each span then lacks those fields' tokens."""
    index = copy.copy(match.index)
    index.fields = index.fields[depth:]
    return IndexMatch(index, match.columns[depth:], match.conditions, None)


def _can_group_by(match: IndexMatch, depth: int, needed: set[Any]) -> bool:
    """Tell whether the rows that agree in an index's first `depth` fields agree in all the needed columns."""
    columns = match.columns[:depth]
    return needed <= set(columns) and not any(column.kind is kinds.GEO for column in columns)
