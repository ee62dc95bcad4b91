"""The summary that a cached table gives, from the counts and sums that it keeps in this process.

A summary reads a table as groups of rows, where each summary row says how many rows it stands for. A `Scan` is a table
with the conditions on that table alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, cast

from rlj_om.backends.store import Store
from rlj_om.expr.compile import Params
from rlj_om.plan import access
from rlj_om.plan.logical import Scan
from rlj_om.plan.summaries.base import (
    Parse,
    Summary,
    SummaryRequest,
    attribute_type,
)
from rlj_om.plan.table_usage import TableUsage, filtered_columns


class _CachedTable(Protocol):
    """A store that `is_in_memory`."""

    shareable: set[str]  # the fields that it keeps parsed


class KeptGroupsSummary(Summary):
    """A summary from the counts and sums that a cached table keeps by group, once a query has asked for them."""

    description = "the groups that are kept in this process"

    def __init__(self, store: Store, scan: Scan, usage: TableUsage) -> None:
        """Be `usable` if the cache can group by all the columns that the query reads or tests, and sum the others.

        All must be top-level fields that it keeps parsed. Groups by the primary key would be no fewer than the rows.
        A summed value must need no conversion (`native`), and have no serializer of the user's (`reshaped`).
        """
        by = usage.columns | filtered_columns(scan)
        self.sums, parsed = usage.summed - by, cast(_CachedTable, store).shareable
        self.usable = (
            all(parsed.issuperset(column.fields) and len(column.path.steps) == 1 for column in (*by, *self.sums))
            and all(attribute_type(column) and not store.is_key(column.path) for column in by)
            and all(column.type.native and not column.reshaped for column in self.sums)
            and not access.access_paths(store, scan.conditions)  # an index names fewer rows than there are groups
        )
        # Each summary row is a whole group, unless several partitions (`shards`) each give a row for it.
        self._groups = by if len(store.shards) == 1 else ()
        self._request = {
            "by": tuple(sorted(column.names[0] for column in by)),
            "summed": tuple(sorted(column.names[0] for column in self.sums)),
            "counted": frozenset(name for column in usage.counted for name in column.fields),
        }

    def request(self, params: Params, keys: Sequence[Any], groups_wanted: int | None = None) -> SummaryRequest | None:
        return self._request

    def rows(self, docs: bytes, counts: list[int], keys: Sequence[Any], parse: Parse) -> list[Any]:
        raise NotImplementedError("No script is asked. The snapshot of the cached table gives the rows.")
