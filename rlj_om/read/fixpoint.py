"""The fixpoint operator, which follows a table's links from some rows until they lead to no new one.

It serves `descendants()`, `ancestors()` and SQL's recursive tables.

An `Op[T]` is a generator that yields its I/O for a sync or async driver to do, and returns a T.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from rlj_om.expr.compile import value_converter
from rlj_om.expr.nodes import In, Param, Reachable, Spec
from rlj_om.read.execution import group_by_key
from rlj_om.wire.effects import Op

Link = tuple[Any, Any]  # a row's value that it is found by, and its value that leads on to other rows

_ROWS_PER_LEVEL = 50  # that a scan reads in the time of one more round trip
_LEVELS_BEFORE_COUNTING = 16


def reach(
    start: Iterable[Any],
    links_from: Callable[[frozenset[Any] | None], Op[Collection[Link]]],
    count_rows: Callable[[], Op[float]],
    is_indexed: bool = True,
    most_levels: int | None = None,
) -> Op[set[Any]]:
    """Return the values to which one or more links lead from `start`. Each is followed once, so a cycle ends.

    `links_from` reads the links of one level's values, or all the table's links if it is given None. The table is read
    whole if there is no index, or once a long chain has cost as much as that would.
    """
    frontier = frozenset(start) - {None}
    followed, reached = set(frontier), set[Any]()
    all_links: dict[Any, list[Any]] | None = None
    levels, table_rows = 0, None
    while frontier and levels != most_levels:
        levels += 1
        if levels == _LEVELS_BEFORE_COUNTING:
            table_rows = yield from count_rows()
        scan_is_cheaper = not is_indexed or (table_rows is not None and levels * _ROWS_PER_LEVEL > table_rows)
        if all_links is None and scan_is_cheaper:
            links = yield from links_from(None)
            all_links = group_by_key([end for _, end in links], [origin for origin, _ in links], {})
        if all_links is None:
            ends = {end for _, end in (yield from links_from(frontier))}
        else:
            ends = {end for origin in frontier for end in all_links.get(origin, ())}
        ends.discard(None)
        reached |= ends
        frontier = frozenset(ends - followed)
        followed |= frontier
    return reached


def reachable_values(
    query: Reachable,
    start: list[Any],
    rows_of: Callable[[Spec, list[Any]], Op[list[Any]]],
    count_of: Callable[[Spec], Op[int]],
) -> Op[list[Any]]:
    """Return the values of a `Reachable`, given those of its own query. `rows_of` runs a query with parameters.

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

    def links_from(values: frozenset[Any] | None) -> Op[list[Link]]:
        links = yield from (rows_of(all_links, []) if values is None else rows_of(some_links, [values]))
        as_stored.update((comparable(end), end) for _, end in links)
        return [(comparable(found_by), comparable(end)) for found_by, end in links]

    def count_rows() -> Op[int]:
        return count_of(Spec(origin.source, select=(origin.source,), counting=True))

    reached = yield from reach(map(comparable, start), links_from, count_rows, query.is_indexed)
    return [as_stored[value] for value in reached]
