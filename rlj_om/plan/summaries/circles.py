"""The summary that counts the rows in a circle, from the cells of an index on a place.

A summary reads a table as groups of rows, where each summary row says how many rows it stands for. A `Scan` is a table
with the conditions on that table alone. A plan is cached without the query's constants. Each run supplies them as
`params`. A `Param` has the number of one. A span is a stretch of a sorted index, given by its low and high ends.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rlj_om.backends.store import Store
from rlj_om.expr.compile import Params
from rlj_om.expr.nodes import Param
from rlj_om.plan import access
from rlj_om.plan.logical import Scan
from rlj_om.plan.matching import index_label
from rlj_om.plan.summaries.base import (
    SampledSummary,
    SummaryRequest,
)
from rlj_om.plan.table_usage import TableUsage
from rlj_om.schema.values import geo


class CircleSummary(SampledSummary):
    """A summary of the rows in a circle: one group that is well inside, and each row that is near the edge."""

    def __init__(self, store: Store, scan: Scan, usage: TableUsage) -> None:
        """Be `usable` if the query only counts the rows within a given distance of a given point, in an indexed field.

        A `many` column is a list, whose index could count a row several times.
        """
        self.usable = False
        is_only_counted = len(scan.conditions) == 1 and not (usage.summed or usage.columns)
        for column, centre, radius in access.circle_tests(scan.conditions[0]) if is_only_counted else ():
            index = None if column.many else store.index("order", column.path)
            if index and isinstance(centre, Param) and isinstance(radius, Param):
                self.usable, self._index, self._centre, self._radius = True, store.set_name(index), centre, radius
                self._keep_fields([column], usage)
                self.description = f"the cells in {index_label(store, index)}"

    def request(self, params: Params, keys: Sequence[Any], groups_wanted: int | None = None) -> SummaryRequest | None:
        """Ask for the index's cells that cover the circle, whose centre and radius are sent in radians."""
        centre, metres = params[self._centre.number], params[self._radius.number]
        if not 0 < metres < geo.HALF_WAY_ROUND / 2:  # towards the far side, rounding blurs distances
            return None
        # Each range of cells includes its last. An entry has NUL after its cell, so \1 lies just past them all.
        spans = [end for first, last in geo.cover(centre, metres) for end in (first, f"{last}\1")]
        circle = [*map(math.radians, centre), float(metres) / geo.EARTH_RADIUS]
        return {"index": self._index, "spans": spans, "circle": circle}
