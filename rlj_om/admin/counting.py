"""Counts rows without keeping a page waiting. Where other libraries may write, a count may visit every key."""

import asyncio
from contextlib import suppress
from typing import Any, NamedTuple

from rlj_om import Query, RljError, current_tenant

USUAL_BOUND = 1000
_PATIENCE_SECONDS = 0.025
_COUNTS_TO_PREPARE = 2  # the first shows the library that watching the table pays, and the second surveys it
_SECONDS_BETWEEN_PREPARATIONS = 30  # they do not help on a server that allows no watch

_preparing: dict[tuple[asyncio.AbstractEventLoop, str, Any], asyncio.Task[None]] = {}  # by loop, tenant and model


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


def prepare_counts(model: Any) -> None:
    """Count a table with no page waiting. The library then learns when its rows expire, and later counts are quick."""
    loop = asyncio.get_running_loop()
    place = (loop, current_tenant(), model)

    async def count_until_prepared() -> None:
        with suppress(RljError):  # the pages meet the same error, and show it
            for _ in range(_COUNTS_TO_PREPARE):
                await model.find().acount()
        await asyncio.sleep(_SECONDS_BETWEEN_PREPARATIONS)

    if place not in _preparing:
        _preparing[place] = loop.create_task(count_until_prepared())
        _preparing[place].add_done_callback(lambda _: _preparing.pop(place))
