"""The summary that counts rows by the values of an index's leading fields.

A summary reads a table as groups of rows, where each summary row says how many rows it stands for. A `Scan` is a table
with the conditions on that table alone. A plan is cached without the query's constants. Each run supplies them as
`params`. A span is a stretch of a sorted index, given by its low and high ends. An `IndexMatch` is a sorted index
fitted to conditions: it `serves` some of them, and equalities hold its first `equality_count` fields.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rlj_om.backends.commands import KEYS_IN_A_PART
from rlj_om.backends.store import Store
from rlj_om.expr.compile import Params
from rlj_om.plan.logical import Scan
from rlj_om.plan.matching import index_label, index_matches
from rlj_om.plan.summaries.base import (
    SampledSummary,
    SummaryRequest,
)
from rlj_om.plan.table_usage import TableUsage, filtered_columns
from rlj_om.schema.values import kinds


class DistinctValuesSummary(SampledSummary):
    """A summary with one row for each value of an index's leading fields, and the number of rows that share it."""

    def __init__(self, store: Store, scan: Scan, usage: TableUsage) -> None:
        self.usable = False
        if usage.summed or not usage.columns:
            return
        for match in index_matches(store, scan.source, scan.conditions):
            needed = usage.columns | filtered_columns(
                Scan(scan.source, tuple(set(scan.conditions) - set(match.serves)))
            )
            columns = match.columns[
                : max(match.equality_count, len(needed | set(match.columns[: match.equality_count])))
            ]
            if needed <= set(columns) and not any(column.kind is kinds.GEO for column in columns):
                self.usable, self._match = True, match
                depth = match.index.tie_depth(len(columns))
                self._request = {"index": match.index.name, "depth": depth, "any": usage.any_row}
                self._keep_fields([*needed, *filtered_columns(scan)], usage)
                self._shared_columns = [column for column in columns if not column.many]  # lists share only an item
                order = match.order(usage.page_order)
                is_one_run = match.serves_all_conditions and not match.has_several_spans
                is_in_page_order = (
                    is_one_run
                    and order.agreeing_fields >= len(columns)
                    and needed >= set(columns[match.equality_count :])
                )
                self._page_direction = {"reverse": order.reverse} if usage.page_order and is_in_page_order else None
                self.description = f"counts in {index_label(store, match.index.index)}"
                break

    def request(self, params: Params, keys: Sequence[Any], groups_wanted: int | None = None) -> SummaryRequest | None:
        spans = self._match.spans(params)
        is_usable = len(spans) <= 2 * KEYS_IN_A_PART and self._match.has_exact_spans(params)
        page = {**self._page_direction, "most": groups_wanted} if groups_wanted and self._page_direction else {}
        return {**self._request, **page, "spans": spans} if is_usable else None
