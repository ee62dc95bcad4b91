"""Answers a query for a few rows from fresh copies. They are taken in one moment, so it needs no snapshot."""

from collections.abc import Sequence
from typing import Any

from rlj_om.backends.lookups import Part
from rlj_om.backends.pages import parse_page
from rlj_om.cache.mirror import TableCopy
from rlj_om.cache.shard_copy import CopyView
from rlj_om.expr.compile import Params
from rlj_om.plan.plans import ParentAndChildrenPlan, SinglePagePlan
from rlj_om.plan.steps import ReadStep
from rlj_om.read import one_trip
from rlj_om.read.answers import BoundQuery
from rlj_om.schema.records.document import join_page
from rlj_om.schema.values import kinds
from rlj_om.scripts.read_protocol import LookupReply
from rlj_om.wire.effects import Op

_MOST_ROWS = 200  # more are better read in pages, between which an event loop can run


def _texts(step: ReadStep, parts: list[Part], copies: Sequence[TableCopy]) -> list[bytes]:
    """Return the documents that a step's lookup names."""
    texts: list[bytes] = []
    for copy in copies:
        if copy.table is step.source.table:
            for shard in copy.shards:
                keys = CopyView(shard).keys(parts)
                texts += shard.texts.values() if keys is None else map(shard.texts.__getitem__, keys)
    return texts


def find(plan: SinglePagePlan, params: Params, copies: Sequence[TableCopy]) -> LookupReply | None:
    """Return the plan's documents as the server's script would, or None if they are many. The lock must be held."""
    root, children = plan.candidates[0].root, []
    texts = _texts(root, root.access.parts(params), copies)
    if isinstance(plan, ParentAndChildrenPlan):
        key = kinds.nearest(root.store.key_kind, params[plan.key_parameter])
        children = _texts(plan.join, plan.join.store.equal(plan.join.paths[0], [key]), copies)
    if len(texts) + len(children) > _MOST_ROWS:
        return None
    return LookupReply(b"ok", join_page(texts), 0, None, 0, None, None, children, None, None)


def results(plan: SinglePagePlan, query: BoundQuery, found: LookupReply) -> Op[list[Any]]:
    """Turn the documents that `find` has given into the query's results."""
    root = plan.candidates[0].root
    rows = parse_page(root.store, found.docs or b"", root.parse)
    rows = yield from one_trip.run_steps(plan, query.params, rows, found, query.limit, query.offset)
    return query.shape(rows) if query.shape and rows else rows
