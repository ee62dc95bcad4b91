"""Nearest-neighbour search as the root of a query.

An `Op[T]` is a generator that yields its I/O for a sync or async driver to do, and returns a T. An `Execution` is one
run of a plan. A row is a tuple, with an item for each table joined so far.

The root is the step that reads the first table. `plan.search` has the `column`, the reference `vector`, the number `k`
of rows wanted, and the attribute (`score`) in which to put each one's distance.
"""

from __future__ import annotations

import heapq
import math
from array import array
from collections.abc import Sequence
from operator import itemgetter, mul
from typing import Any

from rlj_om.backends.lookups import Part
from rlj_om.errors import QueryError
from rlj_om.expr.compile import column_getter
from rlj_om.expr.nodes import Param
from rlj_om.plan import access
from rlj_om.plan.plans import VectorSearchPlan
from rlj_om.read.execution import Execution, Row
from rlj_om.schema.records.record import Index
from rlj_om.schema.records.vectors import is_measurable, typecode
from rlj_om.wire.effects import Op

_MOST_NEIGHBOURS = 10_000  # Redis Stack's cap on results
_MOST_WITH_AN_INDEX = 500  # a filter that so many neighbours do not meet is better read through its own index


def _distance(metric: str, a: Sequence[float], b: Sequence[float]) -> float:
    """Return the distance between two vectors, as RediSearch defines the metric."""
    if metric == "L2":
        distance = math.dist(a, b)
        return distance * distance
    product: float = sum(map(mul, a, b))
    return 1 - (product if metric == "IP" else product / (math.hypot(*a) * math.hypot(*b) or 1))


def _vectors(value: Any) -> list[Sequence[float]]:
    """Return a field's vectors as a list. It may hold none, one, or a list of them."""
    if value and isinstance(value[0], int | float):
        return [value]
    return [vector for vector in value or () if vector]


def nearest(execution: Execution, plan: VectorSearchPlan) -> Op[list[Row]]:
    """Return the root's rows with the nearest vectors, nearest first.

    The vector index is asked for more and more until enough rows meet the conditions. If it cannot give
    enough, every row that meets them is read and measured.
    """
    wanted, steps, root = plan.search, plan.filters, plan.root
    store, column, options = root.store, wanted.column, wanted.column.options.vector_options
    index = Index("vector", (column.path,), options.schema)
    assert isinstance(wanted.vector, Param)
    packed: bytes = execution.params[wanted.vector.number]
    target = array(typecode(options), packed).tolist()
    if not is_measurable(index, target):
        raise QueryError(f"The reference vector for {column} must be finite, and for COSINE not all zero.")
    metric, value_of = options.distance_metric.name, column_getter(column)
    best: list[tuple[tuple[float, Any], Row]] = []
    matches, trusted = 0, True

    def measure(rows: list[Row]) -> Op[None]:
        """Keep the k nearest rows so far. A row with several vectors counts by its nearest."""
        nonlocal matches
        for row in rows:
            if vectors := [vector for vector in _vectors(value_of(row[0])) if len(vector) == len(target)]:
                distance = min(_distance(metric, vector, target) for vector in vectors)
                best.append(((distance, root.key(row[0])), row))
                matches += 1
        best[:] = heapq.nsmallest(wanted.k, best, key=itemgetter(0))
        yield from ()

    def take(rows: list[Any], _last: bool) -> Op[None]:
        nonlocal trusted  # other libraries store vectors that we refuse
        trusted &= all(is_measurable(index, vector) for row in rows for vector in _vectors(value_of(row)))
        return execution.begin(root, steps, root.filter_rows(execution.params, rows), measure)

    def read(parts: list[Part]) -> Op[None]:
        return execution.read(root, parts, take, execution.seen_keys(root))

    filters = access.access_paths(store, root.conditions)
    most = min(_MOST_NEIGHBOURS, max(wanted.k, _MOST_WITH_AN_INDEX)) if filters else _MOST_NEIGHBOURS
    count, enough = wanted.k, False
    built = store.index("vector", column.path)  # a HashModel has none
    while built and count <= most and not enough:
        yield from read(store.nearest(built, packed, count))
        # Rows that have changed since the instant come from the log, however far away they are.
        enough = matches >= wanted.k + len(execution.old_versions(root))
        if execution.lookups.docs < count:  # the index has no more, or some have expired
            break
        count *= 4
    if not (enough and trusted):
        yield from read((filters[0] if filters else access.full_scan(store)).parts(execution.params))

    if wanted.score:
        for (distance, _), row in best:
            row[0].__dict__[wanted.score] = distance
    return [row for _, row in best]
