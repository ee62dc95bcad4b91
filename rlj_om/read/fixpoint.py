"""The fixpoint operator, which follows a table's links from some rows until they lead to no new one.

It serves `descendants()`, `ancestors()` and SQL's recursive tables.

An `Op[T]` is a generator that yields its I/O for a sync or async driver to do, and returns a T.
"""

import math
from collections.abc import Callable, Collection, Iterable
from itertools import chain
from typing import Any

from rlj_om.expr.compile import value_converter
from rlj_om.expr.nodes import In, Param, Reachable, Spec
from rlj_om.plan.steps import FixpointStep, UnnestStep
from rlj_om.read.execution import Execution, Row, collector, group_by_key
from rlj_om.read.frontier import Frontier
from rlj_om.schema.tables.table import Column
from rlj_om.wire.effects import YIELD_TO_LOOP, Op

Link = tuple[Any, Any]  # a row's value that it is found by, and its value that leads on to other rows

_ROWS_PER_READ = 50  # that a scan reads in the time of one more round trip
_READS_BEFORE_COUNTING = 16


def reach(
    start: Iterable[Any],
    origin: Column,
    destination: Column,
    links_from: Callable[[Frontier | None], Op[Collection[Link]]],
    count_rows: Callable[[], Op[float]],
    is_indexed: bool = True,
    most_levels: int | None = None,
) -> Op[dict[Any, Any]]:
    """Return, for each value that can be reached from `start`, where its links lead. A cycle ends the search.

    `links_from` reads the links of a frontier's values, to which it may add those of later levels. Given None, it reads
    all the table's links. That is done if there is no index, or once a long chain has cost as much as that would.
    """
    level = set(start) - {None}
    followed = set(level)
    ends_of: dict[Any, Any] = {}
    has_all_links, levels, reads, table_rows = False, 0, 0, None
    while level and levels != most_levels:
        levels += 1
        if not has_all_links and (unread := [value for value in level if value not in ends_of]):
            reads += 1
            if reads == _READS_BEFORE_COUNTING:
                table_rows = yield from count_rows()
            has_all_links = not is_indexed or (table_rows is not None and reads * _ROWS_PER_READ > table_rows)
            frontier = Frontier(unread, origin, destination, most_levels and most_levels - levels)
            links = yield from links_from(None if has_all_links else frontier)
            ends_of.update(dict.fromkeys(frontier.values, ()))
            ends_of.update(group_by_key([end for _, end in links], [found_by for found_by, _ in links], {}))
        level = {end for value in level for end in ends_of.get(value, ())} - followed - {None}
        followed |= level
    return ends_of


class _Relatives:
    """Reads the links of a `Reachable`'s table from some values, and then tells where any of those values lead.

    A `Reachable` finds rows by their `origin` column, and goes on from each one's `destination` column. Values come and
    go as a model has them. In between they are in the form in which they are compared.
    """

    def __init__(self, query: Reachable) -> None:
        self._query = query
        self._convert = value_converter(query.origin)
        self._ends_of: dict[Any, Any] = {}
        self.as_given: dict[Any, Any] = {}  # each value so far, by its comparable form

    def _comparable(self, value: Any) -> Any:
        plain = self._convert(value) if self._convert and value is not None else value
        self.as_given[plain] = value
        return plain

    def read(
        self,
        start: Iterable[Any],
        rows_from: Callable[[Frontier | None], Op[list[Link]]],
        count_rows: Callable[[], Op[float]],
        is_indexed: bool,
    ) -> Op[None]:
        """Read every link that can be reached from `start`. The other arguments are as `reach` takes them."""

        def links_from(frontier: Frontier | None) -> Op[list[Link]]:
            rows = yield from rows_from(frontier)
            return [(self._comparable(found_by), self._comparable(end)) for found_by, end in rows]

        values, query = map(self._comparable, start), self._query
        self._ends_of = yield from reach(values, query.origin, query.destination, links_from, count_rows, is_indexed)

    def of(self, start: Iterable[Any]) -> dict[Any, Any]:
        """Return the values to which one or more links lead from these, by their comparable forms."""
        reached: dict[Any, Any] = {}
        waiting = list(map(self._comparable, start))
        while waiting:
            for end in self._ends_of.get(waiting.pop(), ()):
                if end is not None and end not in reached:
                    reached[end] = self.as_given[end]
                    waiting.append(end)
        return reached


def reachable_values(
    query: Reachable,
    start: list[Any],
    rows_of: Callable[[Spec, Frontier | None], Op[list[Any]]],
    count_of: Callable[[Spec], Op[int]],
) -> Op[list[Any]]:
    """Return the values of an uncorrelated `Reachable`, given those of its own query.

    `rows_of` runs a query whose parameter is a frontier's values, and `count_of` counts a query's rows.
    """
    origin, relatives = query.origin, _Relatives(query)
    all_links = Spec(origin.source, select=(origin, query.destination))
    some_links = all_links._replace(where=(In(origin, Param(0)),))

    def count_rows() -> Op[int]:
        return count_of(Spec(origin.source, select=(origin.source,), wants_only_count=True))

    yield from relatives.read(
        start, lambda frontier: rows_of(some_links if frontier else all_links, frontier), count_rows, query.is_indexed
    )
    return list(relatives.of(start).values())


def reach_from_each(execution: Execution, step: FixpointStep, rows: list[Row]) -> Op[list[Row]]:
    """Replace each row's starting values with those that they lead to. A level is read for all the rows at once."""
    relatives = _Relatives(step.reachable)

    def rows_from(frontier: Frontier | None) -> Op[list[Link]]:
        assert frontier
        links: list[Any] = []
        with execution.lookups.kept_rows.collecting():
            yield from execution.push(step.steps, [(relatives.as_given[v],) for v in frontier.values], collector(links))
        return links

    def count_rows() -> Op[float]:  # its join decides for itself when to read the table whole
        yield from ()
        return math.inf

    starts = {id(row[-1]): row[-1] for row in rows}  # rows that give the subquery the same values share one list
    yield from relatives.read(chain.from_iterable(starts.values()), rows_from, count_rows, is_indexed=True)
    reached = {}
    for identity, start in starts.items():
        reached[identity] = relatives.of(start)
        yield YIELD_TO_LOOP
    return [(*row[:-1], reached[id(row[-1])]) for row in rows]


def unnest(_execution: Execution, step: UnnestStep, rows: list[Row]) -> list[Row]:
    """Return each row with each of the values that have been reached from it."""
    return [(*row, value) for row in rows for value in row[step.position].values()]
