"""Estimates how many rows some queries would read, without reading any.

An `Op[T]` is a generator that yields its I/O for a sync or async driver to do, and returns a T. A plan has
`candidates`, each with a root, the step that reads its first table through an `access` path.
"""

from collections.abc import Sequence

from rlj_om.catalog.tables import Catalog
from rlj_om.plan.plans import PagedPlan
from rlj_om.read.answers import BoundQuery, cached_plan
from rlj_om.read.measuring import Measuring
from rlj_om.read.snapshot import Snapshot
from rlj_om.wire.effects import Op


def rows_at_start(catalog: Catalog, queries: Sequence[BoundQuery], snapshot: Snapshot) -> Op[list[float | None]]:
    """Estimate, in one round trip, the fewest rows that each query could read from the table that it starts with.

    It is None for a query whose first table is cached in memory, or that must run its subqueries before it has a plan.
    """
    measuring, asked = Measuring(snapshot), []
    for query in queries:
        plan = yield from cached_plan(catalog, query._replace(snapshot=snapshot))
        roots = [candidate.root for candidate in plan.candidates] if isinstance(plan, PagedPlan) else []
        asked.append([measuring.add_root(root, query.params) for root in roots if not root.store.is_in_memory])
    yield from measuring.run([])
    return [min((sum(map(measuring.size, numbers)) for numbers in roots), default=None) for roots in asked]
