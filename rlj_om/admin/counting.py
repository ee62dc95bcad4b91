"""Counts rows without keeping a page waiting. On a table that other libraries may write, a count visits every key."""

import asyncio
from typing import Any, NamedTuple

from rlj_om import Query

USUAL_BOUND = 1000
_PATIENCE_SECONDS = 0.025


class RowCount(NamedTuple):
    """A number of rows, or if it is not exact, a number that they exceed."""

    number: int
    is_exact: bool = True

    def __str__(self) -> str:
        return f"{self.number:,}" if self.is_exact else f"more than {self.number:,}"


async def count_quickly(query: Query[Any], bound: int = USUAL_BOUND) -> RowCount:
    """Count all of a query's rows if that is quick, and otherwise read their keys until they exceed a bound."""
    try:
        return RowCount(await asyncio.wait_for(query.acount(), _PATIENCE_SECONDS))
    except TimeoutError:
        number = len(await query.select("pk").limit(bound + 1).aall())
        return RowCount(min(number, bound), is_exact=number <= bound)
