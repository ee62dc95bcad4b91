"""Builds the query behind a list, and holds it back if no index spares it from reading many rows."""

import asyncio
import operator
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from starlette_admin.filters import FilterGroup

import rlj_om
from rlj_om import Condition, Query
from rlj_om.admin import filters
from rlj_om.admin.counting import RowCount, count_quickly
from rlj_om.admin.tables import AdminTable

MOST_ROWS_SCANNED_UNASKED = 5000
MOST_ROUND_TRIPS_UNASKED = 7  # for one page, beside those that each partition adds
_ROUND_TRIPS_PER_PARTITION = 3
_SECONDS_BETWEEN_LOOKS = 0.002


@dataclass
class Listing:
    """A list's query, with what the page has to say about its cost."""

    query: Query[Any]
    unindexed: list[str] = field(default_factory=list)  # descriptions of the work that no index serves
    rows_to_scan: RowCount | None = None
    is_held_back: bool = False  # the user must agree to the scan first
    most_round_trips: int | None = None  # for a page, unless the user has agreed to more
    searched_only: list[str] = field(default_factory=list)  # the fields, if the search kept to their indexes
    order: list[tuple[str, bool]] = field(default_factory=list)  # fields, and whether each descends
    is_ranked: bool = False  # it is a full-text search
    total: RowCount | None = None

    async def count(self) -> RowCount:
        """Return the number of rows, which is 0 while the list is held back."""
        if self.is_held_back:
            return RowCount(0)
        if self.total is None:
            self.total = RowCount(await self.query.acount()) if self.unindexed else await count_quickly(self.query)
        return self.total

    async def page(self, skip: int, limit: int) -> list[Any]:
        """Return a page of rows. One in the second half is read from the end, so the last is as quick as the first."""
        total = await self.count()
        if self.is_held_back:
            return []
        if not total.is_exact:
            rows = await self._read(self._sorted(backwards=False), skip, limit + 1)
            if len(rows) > limit:
                self.total = RowCount(max(total.number, skip + limit), is_exact=False)
            elif rows:
                self.total = RowCount(skip + len(rows))
            return rows[:limit]
        remaining = total.number - skip
        if remaining > skip or not (skip and self.order):
            return await self._read(self._sorted(backwards=False), skip, limit)
        if remaining <= 0:
            return []
        return (await self._read(self._sorted(backwards=True), max(0, remaining - limit), min(limit, remaining)))[::-1]

    async def _read(self, query: Query[Any], skip: int, limit: int) -> list[Any]:
        """Return some of a query's rows, or hold the list back if that takes more round trips than are allowed.

        Indexes do not settle every page: many rows may tie, or a filter and an order may have an index each. A round
        trip does a bounded amount of work, so their number measures a page's cost however busy the server is.
        """
        if self.most_round_trips is None:
            return await query.apage(skip, limit)
        with rlj_om.trace() as calls:
            reading = asyncio.create_task(query.apage(skip, limit))
        try:
            while sum(call.round_trips for call in calls) <= self.most_round_trips:
                if reading.done():
                    return reading.result()
                await asyncio.wait([reading], timeout=_SECONDS_BETWEEN_LOOKS)
        finally:
            reading.cancel()
        self.is_held_back = True
        return []

    def _sorted(self, backwards: bool) -> Query[Any]:
        return self.query.sort_by(*(f"-{name}" if descends != backwards else name for name, descends in self.order))


async def plan_listing(
    table: AdminTable, text: str, sorts: Sequence[tuple[str, str]], chosen: FilterGroup, may_scan: bool
) -> Listing:
    """Return the listing for a search text, an order and a filter. Raise ValueError if the filter is not valid."""
    sorts = [(name, direction) for name, direction in sorts if name in table.fields]
    listing = Listing(table.model.find(*filters.conditions_of(table, chosen)), filters.unindexed_in(table, chosen))
    if sorts and not table.fields[sorts[0][0]].description.indexed:
        listing.unindexed.append(f"sorting by {sorts[0][0]}")

    # What has no index is done on the rows that the indexed filters leave.
    required = chosen.rules if chosen.logic == "and" else [chosen]
    indexed = FilterGroup(rules=[rule for rule in required if not filters.unindexed_in(table, rule)])
    narrowed = table.model.find(*filters.conditions_of(table, indexed))
    if text and table.description.searchable and await narrowed.search(text, prefix=True).aexists():
        listing.is_ranked = True
        listing.query, narrowed = listing.query.search(text, prefix=True), narrowed.search(text, prefix=True)
    elif text:
        is_large = not may_scan and _are_many(await count_quickly(narrowed, MOST_ROWS_SCANNED_UNASKED))
        if is_large and (by_index := _indexed_matches(table, text)):
            listing.searched_only = list(by_index)
            narrowed = narrowed.where(_any_of(table, by_index.values()))
            listing.query = listing.query.where(_any_of(table, by_index.values()))
        else:
            listing.unindexed.append("searching all text")
            listing.query = listing.query.where(_any_of(table, _all_matches(table, text)))

    if listing.unindexed:
        listing.rows_to_scan = await count_quickly(narrowed, MOST_ROWS_SCANNED_UNASKED)
        listing.is_held_back = not may_scan and _are_many(listing.rows_to_scan)
    elif not (may_scan or listing.is_ranked):
        listing.most_round_trips = MOST_ROUND_TRIPS_UNASKED + _ROUND_TRIPS_PER_PARTITION * table.model.Meta.partitions
    if sorts or not listing.is_ranked:
        listing.order = [(name, direction == "desc") for name, direction in sorts]
        listing.order.append(("pk", bool(sorts) and listing.order[0][1]))  # an index has its ties in the same direction
    return listing


def _are_many(count: RowCount) -> bool:
    return count.number > MOST_ROWS_SCANNED_UNASKED or not count.is_exact


def _indexed_matches(table: AdminTable, text: str) -> dict[str, Condition]:
    """Return, by field, the indexed ways to match a search: the key is the text, or a text field starts with it."""
    matches = {}
    for shown in table.shown:
        if shown.is_text and shown.description.indexed:
            matches[shown.name] = table.column(shown.name).startswith(text)
        elif shown is table.key_fields[0]:
            with suppress(ValueError):
                matches[shown.name] = table.column(shown.name) == shown.parse(text)
    return matches


def _all_matches(table: AdminTable, text: str) -> list[Condition]:
    """List the ways to match a search when every row may be read: any text field has the text in it."""
    matches = [filters.contains(table.column(shown.name), text) for shown in table.shown if shown.is_text]
    for shown in table.shown:
        if shown.is_comparable and not shown.is_text and (shown in table.key_fields or shown.description.indexed):
            with suppress(ValueError):
                matches.append(table.column(shown.name) == shown.parse(text))
    return matches


def _any_of(table: AdminTable, conditions: Iterable[Condition]) -> Condition:
    """Return the condition that any of these holds. With none, no row meets it."""
    first, *others = list(conditions) or [table.column("pk").in_([])]
    return reduce(operator.or_, others, first)
