"""Takes rows from a queue, so that no two callers get the same one."""

import time
from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any

from rlj_om.api.blocks.atomic import atomically
from rlj_om.api.queries import by_query
from rlj_om.api.queries.claims_in_blocks import claim_in_block
from rlj_om.api.queries.offers import Offers
from rlj_om.api.queries.query_state import QueryState
from rlj_om.api.queries.reads import is_hashable
from rlj_om.api.writes import changes
from rlj_om.backends.store import Store
from rlj_om.catalog.tables import Catalog
from rlj_om.errors import ConflictError, QueryError, ServerError
from rlj_om.expr.compile import column_getter
from rlj_om.expr.nodes import Spec, walk
from rlj_om.read import answers
from rlj_om.read.answers import BoundQuery
from rlj_om.schema.tables.table import Column
from rlj_om.transactions.block import current
from rlj_om.wire.effects import Op, backoff
from rlj_om.wire.generator_blocks import context_of_call
from rlj_om.wire.server import MAX_WAIT_SECONDS
from rlj_om.write import batches, hot_rows, limits
from rlj_om.write.intents import RowNoLongerMatches
from rlj_om.write.updates import Assignments, Update

_MOST_SHARED = 200  # rows that one caller may ask for, and still share a write with others


class _Claim:
    """One call of `claim`: what it assigns, how many rows it wants, and those that it has been given so far."""

    def __init__(self, assignments: Assignments, limit: int | None) -> None:
        self.assignments = assignments
        self.limit = limits.MOST_ROWS + 1 if limit is None else limit
        self.rows: list[Any] = []
        self.context = context_of_call()

    @property
    def wanted(self) -> int:
        return self.limit - len(self.rows)


def claim(query: QueryState[Any], fields: dict[str, Any]) -> Op[list[Any]]:
    """Update the query's rows and return them, such that no other caller gets the same rows."""
    spec = query._spec
    table = spec.root.table
    if spec.select or spec.joins or spec.grouped or spec.distinct:
        raise QueryError(f"claim() returns whole {table.name} rows. Leave out select() and join(), or use exists().")
    assignments, _ = changes.assignments_of(table, fields)
    tested = {item.names[0] for item in walk(spec.where) if isinstance(item, Column) and item.source is spec.root}
    if tested.isdisjoint(column.names[0] for column in assignments) and not table.triggers.before_save:
        raise QueryError(
            "claim() must change a field that the query tests, or the next caller would get the same rows. "
            "For example: find(Job.state == 'new').claim(state='running')."
        )
    catalog, bound_query = query._bound_query()
    watched = by_query.watched_columns(bound_query.spec)
    if current() or watched is None:
        return (yield from atomically(lambda: claim_in_block(query, assignments)))
    own = _Claim(assignments, bound_query.limit)
    take = partial(_take_rows, catalog, bound_query, watched)
    key = (catalog, bound_query.spec, tuple(bound_query.params))
    has_hook = table.triggers.before_save or table.triggers.on_write  # which must run in its own caller's context
    must_write_alone = own.limit > _MOST_SHARED or bound_query.offset or has_hook
    try:
        if must_write_alone or not is_hashable(key):
            yield from take([own])
        else:  # the threads or tasks that claim from this queue at the same moment share one read and one write
            yield from hot_rows.write_merged(table, key, own, take, (ServerError, ConflictError))
    except Exception:
        if not own.rows:  # rows that were taken must reach their caller
            raise
    return own.rows


def _take_rows(catalog: Catalog, bound_query: BoundQuery, watched: list[Column], claims: Sequence[_Claim]) -> Op[None]:
    """Give each claim its rows, trying again while rivals take them first. The claims share each read and write."""
    table = bound_query.spec.root.table
    deadline, losses = time.monotonic() + MAX_WAIT_SECONDS, 0
    while wanted := sum(request.wanted for request in claims):
        store = catalog.bound_stores.get(table) or (yield from catalog.with_retries(lambda: catalog.bind(table)))
        offers = Offers(catalog, store, bound_query)
        offered = yield from offers.take(wanted)
        limit = wanted if bound_query.limit else bound_query.limit
        rows = offered or (yield from answers.rows(catalog, bound_query._replace(limit=limit)))
        limits.check_size(len(rows))
        try:
            yield from _write_claims(catalog, store, bound_query.spec, watched, claims, rows)
        except RowNoLongerMatches:
            losses += 1
            offers.lost(rows)
            if time.monotonic() > deadline:
                message = f"Other callers kept taking the {table.name} rows first."
                raise ConflictError(message, model=table.model) from None
            yield backoff(0.001, losses)
        else:
            if not offered:  # else more rows may match than were on offer
                return


def _write_claims(
    catalog: Catalog, store: Store, spec: Spec, watched: list[Column], claims: Sequence[_Claim], rows: list[Any]
) -> Op[None]:
    """Share the rows out among the claims, and update them in one atomic write for each shard.

    Each claim receives the rows that were written, even if the write for a later shard fails.
    """
    table = spec.root.table
    partition_value_of = column_getter(table.partition_key)
    remaining = iter(rows)
    shares = [(request, row) for request in claims for row in islice(remaining, request.wanted)]
    updates_by_shard: dict[Any, list[Update]] = {}
    for request, row in shares:
        update = Update(
            table, row, request.assignments, watched, by_query=True, as_read=not spec.nearest, context=request.context
        )
        shard = batches.shard_for_partition_value(store, table, partition_value_of(row))
        updates_by_shard.setdefault(shard, []).append(update)
    written: set[int] = set()
    try:
        for updates in updates_by_shard.values():
            yield from batches.write_atomically(catalog, updates)
            written.update(id(update.model) for update in updates)
    finally:
        for request, row in shares:
            if id(row) in written:
                request.rows.append(row)
