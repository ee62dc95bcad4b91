"""Answers a query for a few rows from fresh copies. They are taken in one moment, so it needs no snapshot."""

from typing import Any

from rlj_om.backends.lookups import Part
from rlj_om.backends.pages import parse_page
from rlj_om.cache import mirror
from rlj_om.cache.memory_store import ModelParser
from rlj_om.cache.mirror import Mirror
from rlj_om.cache.shared_rows import SharedRow, documents_of
from rlj_om.plan.plans import ParentAndChildrenPlan, SinglePagePlan
from rlj_om.plan.steps import ReadStep
from rlj_om.read import one_trip
from rlj_om.read.answers import BoundQuery
from rlj_om.schema.records.document import join_page
from rlj_om.schema.values import kinds
from rlj_om.wire.effects import Op

_MOST_ROWS = 1000  # of one lookup. More are better read in pages, between which an event loop can run


def _look_up(held: Mirror, step: ReadStep, parts: list[Part]) -> list[SharedRow] | None:
    """Return the rows that a lookup names, or None if they are many or the copy is not fresh. The lock must be held."""
    copy = held.fresh_copy(step.source.table, step.store.record.version)
    if copy is None:
        return None
    rows: list[SharedRow] = []
    for shard in copy.shards:
        keys = shard.keys(parts)
        if keys is None or len(rows) + len(keys) > _MOST_ROWS:
            return None
        if shard.shared_rows is None:
            rows += [SharedRow(shard.texts[key], rlj_is_whole_model=False) for key in keys]
        else:
            rows += map(shard.shared_rows.__getitem__, keys)
    return rows


def _own_rows(step: ReadStep, rows: list[SharedRow]) -> list[Any]:
    """Return the rows as the step wants them: as models, or with only the fields that it uses."""
    if isinstance(step.parse, ModelParser):
        return step.parse.from_shared(rows)
    return parse_page(step.store, join_page(documents_of(rows)), step.parse)


def results(held: Mirror, plan: SinglePagePlan, query: BoundQuery) -> Op[list[Any] | None]:
    """Return the query's results, or None if it must be run in the general way."""
    root, params = plan.candidates[0].root, query.params
    join = plan.join if isinstance(plan, ParentAndChildrenPlan) else None
    children: list[SharedRow] | None = []
    with mirror.lock:
        rows = _look_up(held, root, root.access.parts(params))
        if rows and join:
            assert isinstance(plan, ParentAndChildrenPlan)
            key = kinds.nearest(root.store.key_kind, params[plan.key_parameter])
            children = _look_up(held, join, join.store.equal(join.paths[0], [key]))
    if rows is None or children is None:
        return None
    joined = _own_rows(join, children) if join and children else []
    rows = yield from one_trip.run_steps(plan, params, _own_rows(root, rows), joined, query.limit, query.offset)
    return query.shape(rows) if query.shape and rows else rows
