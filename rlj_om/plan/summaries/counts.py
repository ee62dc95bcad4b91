"""The summaries that only count rows in an index: all that meet the conditions, or each left row's matches.

A summary reads a table as groups of rows, where each summary row says how many rows it stands for. A `Scan` is a table
with the conditions on that table alone. A plan is cached without the query's constants. Each run supplies them as
`params`. `key` is the column by which a join looks the table up, if one does.  A span is a stretch of a sorted index,
given by its low and high ends. A seek finds a left row's matches in a sorted index, between bounds made from that row's
values.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec

from rlj_om.backends.store import Store
from rlj_om.expr.compile import Params
from rlj_om.plan.counting import index_counter
from rlj_om.plan.logical import Scan
from rlj_om.plan.matching import index_label
from rlj_om.plan.seeks import Seek
from rlj_om.plan.summaries.base import (
    ROW_COUNT,
    Parse,
    Summary,
    SummaryRequest,
    attribute_type,
    row_type,
)
from rlj_om.plan.table_usage import TableUsage
from rlj_om.schema.tables.table import Column


class CountSummary(Summary):
    """A summary that counts in an index the rows that meet the conditions, in all or for each of a join's keys."""

    needs_filtering = False

    def __init__(self, store: Store, scan: Scan, usage: TableUsage, key: Column | None) -> None:
        """Be `usable` if an index can count the rows, and the query needs no sum and no column but the join's key.

        A summary row is the key, if there is one, and the count. With `any_row` the script need only find one row.
        """
        counter = index_counter(store, scan, key)
        self.usable = (
            bool(counter) and not usage.summed and usage.columns <= {key} and (not key or bool(attribute_type(key)))
        )
        if not (counter and self.usable):
            return
        self.keyed, self.batch, self.description = key is not None, counter.batch, counter.description
        self._counter, self._any, self._shared_columns = counter, usage.any_row, [key] if key else []
        fields = [(key.names[0], attribute_type(key))] if key else []
        self._rows = list[row_type([*fields, (ROW_COUNT, int)], usage)]  # type: ignore[misc]

    def request(self, params: Params, keys: Sequence[Any], groups_wanted: int | None = None) -> SummaryRequest | None:
        counted = self._counter.counted(params, keys if self.keyed else [None])
        return None if counted is None else {**counted, "any": self._any}

    def rows(self, docs: bytes, counts: list[int], keys: Sequence[Any], parse: Parse) -> list[Any]:
        groups = zip(keys, counts, strict=True) if self.keyed else zip(counts)
        rows: list[Any] = msgspec.convert([group for group in groups if group[-1]], self._rows)
        return rows


class SeekCountSummary(Summary):
    """A summary that counts the rows in each left row's spans. Its keys are the values that left rows give a seek."""

    needs_filtering = False
    keyed = True

    def __init__(self, seek: Seek, usage: TableUsage) -> None:
        """Be `usable` if a left row's spans hold just its matches (`is_exact`), and the query only counts those.

        A summary row is the values that a left row gave the seek, and the count.
        """
        self.usable = seek.is_exact and not (usage.columns or usage.summed or usage.extremes)
        if self.usable:
            self._seek, self._row = seek, row_type([("rlj_values", Any), (ROW_COUNT, int)], usage)
            self.description = f"counts in {index_label(seek.match.index.store, seek.match.index.index)}"

    def request(self, params: Params, keys: Sequence[Any], groups_wanted: int | None = None) -> SummaryRequest | None:
        if not self._seek.has_exact_spans(params):
            return None
        return self._seek.match.count_request([self._seek.spans(params, values) for values in keys])

    def rows(self, docs: bytes, counts: list[int], keys: Sequence[Any], parse: Parse) -> list[Any]:
        return [self._row(values, count) for values, count in zip(keys, counts, strict=True) if count]

    def merged(self, values: Any, groups: list[Any], more_rows: int) -> list[Any]:
        """Return one summary row for a left row's `groups` and so many rows more or fewer, or none if none is left."""
        count = sum(getattr(group, ROW_COUNT) for group in groups) + more_rows
        return [self._row(values, count)] if count > 0 else []
