"""Nearest-neighbour search as the root of a query."""

import math
from array import array
from collections.abc import Sequence
from operator import mul
from typing import Any

from rlj_om.backends.search import SearchStore
from rlj_om.engine.flow import Flow, Row, collector
from rlj_om.planner.evaluate import getter
from rlj_om.planner.steps import Plan
from rlj_om.schema.expressions import Param
from rlj_om.wire.effects import Op

_MOST_NEIGHBOURS = 10_000  # Redis Stack's cap on results; past it, every row is read


def _distance(metric: str, a: Sequence[float], b: Sequence[float]) -> float:
    """As RediSearch defines them."""
    if metric == "L2":
        return math.dist(a, b) ** 2
    product: float = sum(map(mul, a, b))
    return 1 - (product if metric == "IP" else product / (math.hypot(*a) * math.hypot(*b) or 1))


def nearest(flow: Flow, plan: Plan) -> Op[list[Row]]:
    """The root rows, nearest first. The index is asked for more and more until enough meet the conditions."""
    assert plan.nearest
    (wanted, steps), root = plan.nearest, plan.root
    store, options = root.store, wanted.column.options.vector_options
    index = store.index("vector", wanted.column.path)
    assert isinstance(store, SearchStore) and isinstance(wanted.vector, Param) and index
    packed: bytes = flow.params[wanted.vector.number]
    found: list[Row] = []

    def take(rows: list[Any], _last: bool) -> Op[None]:
        return flow.push(steps, list(zip(flow.kept(root, rows))), collector(found))

    count = wanted.k
    while True:
        parts = store.nearest(index, packed, count) if count <= _MOST_NEIGHBOURS else store.everything()
        tasks = flow.tasks(root, parts)
        yield from flow.lookups.read(root, tasks, lambda: flow.images(root), take, flow.ledger(root))
        if count > _MOST_NEIGHBOURS or flow.lookups.docs < count or len(found) >= wanted.k + len(flow.images(root)):
            break
        count *= 4

    target, vector_of = array("f" if options.type.name == "FLOAT32" else "d", packed), getter(wanted.column)
    metric = options.distance_metric.name
    scored = [
        (_distance(metric, vector, target), root.key(row[0]), row) for row in found if (vector := vector_of(row[0]))
    ]
    best = sorted(scored, key=lambda item: item[:2])[: wanted.k]
    for score, _, row in best if wanted.score else ():
        row[0].__dict__[wanted.score] = score
    return [row for *_, row in best]
