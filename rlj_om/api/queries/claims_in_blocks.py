"""Claims rows in a transaction, where each claim goes on from the last one of the same query.

The server's indexes list the claimed rows until the commit, so starting from the front would make a loop quadratic.
Skipping them is safe. The commit confirms that the earlier claim would still take the same rows, and so that no other
stored row sorts before its last one. The block's own rows are looked at each time.
"""

from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from rlj_om.api.queries import reads
from rlj_om.api.queries.query_state import QueryState
from rlj_om.api.writes import changes
from rlj_om.catalog.tables import Catalog
from rlj_om.plan.plans import PagedPlan
from rlj_om.read import answers
from rlj_om.read.answers import BoundQuery
from rlj_om.schema.tables.table import Column
from rlj_om.transactions.block import Block, current
from rlj_om.transactions.footprints import Footprint
from rlj_om.transactions.history import WriteHistory
from rlj_om.transactions.own_rows import SortedLimit
from rlj_om.wire.effects import Op
from rlj_om.write.updates import Assignments, Update


class _Bookmark(NamedTuple):
    """How far a claim has come in its query's order."""

    rest: BoundQuery  # of the rows that sort after the last one that it took
    writes: WriteHistory  # the block's, up to and including the claim's


_bookmarks: WeakKeyDictionary[Block, dict[Hashable, list[_Bookmark]]] = WeakKeyDictionary()  # by query, oldest first


def claim_in_block(query: QueryState[Any], assignments: Assignments) -> Op[list[Any]]:
    """Claim rows inside a transaction, whose commit fails if a rival has taken them."""
    block, (catalog, whole) = current(), query._bound_query()
    assert block
    bookmarks = _bookmarks_of(block, catalog, whole)
    while bookmarks and not block.all_writes.starts_with(bookmarks[-1].writes):  # a savepoint has dropped that claim
        bookmarks.pop()
    answer = partial(_rows_going_on_with, bookmarks[-1].rest) if bookmarks else answers.rows
    rows: list[Any] = yield from reads.answer_with(answer, catalog, whole)
    if not rows:
        return rows
    rest = None if bookmarks is None else query._copy_as(type(query), {"_after": (rows[-1],)})._bound_query()[1]
    yield from changes.write_intents(*(Update(whole.spec.root.table, row, assignments, ()) for row in rows))
    if bookmarks is not None and rest:
        bookmarks.append(_Bookmark(rest, block.all_writes))
    return rows


def _bookmarks_of(block: Block, catalog: Catalog, query: BoundQuery) -> list[_Bookmark] | None:
    """Return the list of a query's bookmarks, or None for a query that cannot go on from a row."""
    identity = reads.identity_of(query)
    has_plain_order = all(isinstance(key.term, Column) for key in query.spec.order)
    if not (identity and has_plain_order and SortedLimit.of(query.spec, 0, query.limit)) or query.offset or query.shape:
        return None
    return _bookmarks.setdefault(block, {}).setdefault((catalog, identity), [])


def _rows_going_on_with(rest: BoundQuery, catalog: Catalog, whole: BoundQuery) -> Op[list[Any]]:
    """Answer the whole query by the rest of it, unless the block has put a row of its own before the bookmark."""
    footprint, rest = whole.snapshot, rest._replace(snapshot=whole.snapshot)
    whole_plan = yield from answers.cached_plan(catalog, whole)
    rest_plan = yield from answers.cached_plan(catalog, rest)
    assert isinstance(footprint, Footprint) and isinstance(whole_plan, PagedPlan) and isinstance(rest_plan, PagedPlan)
    whole_step, rest_step = whole_plan.candidates[0].root, rest_plan.candidates[0].root
    own = whole_step.filter_rows(whole.params, footprint.own_rows(whole_step, whole.params, None))
    if len(rest_step.filter_rows(rest.params, own)) < len(own):
        return (yield from answers.rows(catalog, whole))
    footprint.wider_step = (whole_step, whole.params)
    return (yield from answers.rows(catalog, rest))
