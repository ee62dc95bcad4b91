"""Joins with no equality whose matches can still be found without trying every pair.

A band only nominates: the join's conditions are evaluated on each pair that it gives.

A `Store` is a table as Redis holds it, with its indexes, and a `Shard` is one partition of that. A lookup is a list of
parts, each a dict that tells the read script one way to find rows. A `reshaped` column's stored form may not be its
value, so no index serves it.

A band is a join on an interval or a distance. A left row is one of the rows joined so far, and its key is its side of
the condition. `kinds.nearest` converts a number to the kind that an index holds.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from rlj_om.backends.lookups import Interval, Part
from rlj_om.backends.store import Store
from rlj_om.expr.nodes import Predicate, Term, sources_in
from rlj_om.plan.access import circle_tests
from rlj_om.schema.records.record import Index, Path
from rlj_om.schema.tables.table import Column, Source
from rlj_om.schema.values import geo, intervals, kinds

RowsByKey = dict[Any, list[Any]]


class BandProbe(ABC):
    """A search for the matches of one batch of left rows. Its keys are distinct, and none is NULL."""

    @abstractmethod
    def __init__(self, keys: Collection[Any]) -> None: ...

    @abstractmethod
    def parts(self, store: Store, paths: tuple[Path, ...]) -> list[Part]:
        """Return the lookup for the rows that may match."""

    @abstractmethod
    def group(self, rows: list[Any], values: Iterable[Any]) -> RowsByKey:
        """Return, for each key, the rows that may match it. `values` are the rows' own sides of the join."""


class _PointProbe(BandProbe):
    """Each key is a point, and each row an interval."""

    def __init__(self, keys: Collection[Any]) -> None:
        self.points = sorted(keys)

    def parts(self, store: Store, paths: tuple[Path, ...]) -> list[Part]:
        kind = kinds.KINDS[paths[1].kind]
        return store.intervals_containing(paths, {kinds.nearest(kind, point) for point in self.points})

    def group(self, rows: list[Any], values: Iterable[Any]) -> RowsByKey:
        groups: RowsByKey = {}
        points = self.points
        for span, row in zip(values, rows, strict=True):
            if span:
                for point in points[bisect_left(points, span[0]) : bisect_right(points, span[1])]:
                    groups.setdefault(point, []).append(row)
        return groups


class _IntervalProbe(BandProbe):
    """Each key is an interval, and each row a point."""

    def __init__(self, keys: Collection[Any]) -> None:
        self.spans = [(key, key) for key in keys]  # each with the key that wants it

    def merged(self) -> list[Interval]:
        """Return the keys' intervals, with those that overlap made one."""
        return intervals.merged(span for span, _ in self.spans)

    def parts(self, store: Store, paths: tuple[Path, ...]) -> list[Part]:
        kind = kinds.KINDS[paths[0].kind]
        return store.within(paths[0], [(kinds.nearest(kind, a), kinds.nearest(kind, b)) for a, b in self.merged()])

    def group(self, rows: list[Any], values: Iterable[Any]) -> RowsByKey:
        placed = sorted((pair for pair in zip(values, rows, strict=True) if pair[0] is not None), key=itemgetter(0))
        places, ordered = [place for place, _ in placed], [row for _, row in placed]
        groups: RowsByKey = {}
        for (low, high), key in self.spans:
            if inside := ordered[bisect_left(places, low) : bisect_right(places, high)]:
                groups.setdefault(key, []).extend(inside)
        return groups


class _CircleProbe(_IntervalProbe):
    """Each key is a centre and a radius, which come to a few intervals on the curve of cells."""

    def __init__(self, keys: Collection[Any]) -> None:
        self.spans = [(cells, key) for key in keys for cells in geo.cover(*key)]

    def parts(self, store: Store, paths: tuple[Path, ...]) -> list[Part]:
        return store.in_cells(paths[0], self.merged())

    def group(self, rows: list[Any], values: Iterable[Any]) -> RowsByKey:
        return super().group(rows, [point and geo.token(point) for point in values])


@dataclass(frozen=True)
class Band:
    """A join on an interval or a distance: the terms on each side, and how to search by them."""

    probe: type[BandProbe]
    joined_columns: list[Term]  # columns of the table that is being joined
    left_terms: list[Term]  # they make a left row's key
    index: Index | None  # without one the table is read once


def find_band(
    store: Store, source: Source, conditions: Sequence[Predicate], compared: Sequence[tuple[Any, str, Term, Term]]
) -> Band | None:
    """Return the band that the conditions describe, preferring one with an index.

    `compared` has the conditions' comparisons of this table with others.

    Each comparison is (the condition, its operator, this table's term, the other term). Two columns round one value
    make each row an interval; one column between two values makes each row a point.
    """
    plain = [(op, own, other) for _, op, own, other in compared if isinstance(own, Column) and not own.reshaped]
    below = [(own, other) for op, own, other in plain if op in ("<", "<=")]
    above = [(own, other) for op, own, other in plain if op in (">", ">=")]
    found = []
    for start, high in below:
        for end, low in above:
            if high == low:
                found.append(Band(_PointProbe, [start, end], [low], store.index("interval", start.path, end.path)))
            elif start is end:
                found.append(Band(_IntervalProbe, [start], [low, high], store.range_index(start.path)))
    for node in conditions:
        for column, centre, radius in circle_tests(node):
            if column.source is source and not column.many and source not in sources_in((centre, radius)):
                found.append(Band(_CircleProbe, [column], [centre, radius], store.index("order", column.path)))
    return min(found, key=lambda band: band.index is None, default=None)
