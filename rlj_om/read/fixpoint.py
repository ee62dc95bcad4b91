"""The fixpoint operator, which follows a table's links from some rows until they lead to no new one.

It serves `descendants()`, `ancestors()` and SQL's recursive tables.

An `Op[T]` is a generator that yields its I/O for a sync or async driver to do, and returns a T.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from rlj_om.expr.compile import value_converter
from rlj_om.expr.nodes import In, Param, Reachable, Spec
from rlj_om.read.execution import group_by_key
from rlj_om.read.frontier import Frontier
from rlj_om.schema.tables.table import Column
from rlj_om.wire.effects import Op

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
) -> Op[set[Any]]:
    """Return the values to which one or more links lead from `start`. Each is followed once, so a cycle ends.

    `links_from` reads the links of a frontier's values, to which it may add those of later levels. Given None, it reads
    all the table's links. That is done if there is no index, or once a long chain has cost as much as that would.
    """
    level = set(start) - {None}
    followed, reached = set(level), set[Any]()
    ends_of: dict[Any, Any] = {}  # the values whose links have been read, and not yet followed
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
        ends = {end for value in level for end in ends_of.pop(value, ())} - {None}
        reached |= ends
        level = ends - followed
        followed |= level
    return reached


def reachable_values(
    query: Reachable,
    start: list[Any],
    rows_of: Callable[[Spec, Frontier | None], Op[list[Any]]],
    count_of: Callable[[Spec], Op[int]],
) -> Op[list[Any]]:
    """Return the values of a `Reachable`, given those of its own query. `rows_of` runs a query of a frontier.

    A `Reachable` finds rows by their `origin` column, and goes on from each one's `destination` column. `start` has the
    values to begin from, and `count_of` counts a query's rows.
    """
    origin, destination = query.origin, query.destination
    all_links = Spec(origin.source, select=(origin, destination))
    some_links = all_links._replace(where=(In(origin, Param(0)),))
    convert = value_converter(origin)
    as_stored: dict[Any, Any] = {}  # each value that was reached, by its comparable form

    def comparable(value: Any) -> Any:
        return convert(value) if convert and value is not None else value

    def links_from(frontier: Frontier | None) -> Op[list[Link]]:
        links = yield from rows_of(some_links if frontier else all_links, frontier)
        as_stored.update((comparable(end), end) for _, end in links)
        return [(comparable(found_by), comparable(end)) for found_by, end in links]

    def count_rows() -> Op[int]:
        return count_of(Spec(origin.source, select=(origin.source,), counting=True))

    reached = yield from reach(map(comparable, start), origin, destination, links_from, count_rows, query.is_indexed)
    return [as_stored[value] for value in reached]
