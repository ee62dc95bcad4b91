"""Taking rows from a queue, so that no two callers get the same one."""

import time
from collections.abc import Sequence
from contextvars import copy_context
from functools import partial
from itertools import islice
from typing import Any

from rlj_om.api.blocks.atomic import atomically
from rlj_om.api.queries import by_query
from rlj_om.api.queries.offers import Offers
from rlj_om.api.queries.query_state import QueryState
from rlj_om.api.queries.reads import is_hashable
from rlj_om.api.writes import changes
from rlj_om.catalog.tables import Catalog
from rlj_om.errors import ConflictError, QueryError, ServerError
from rlj_om.expr.compile import column_getter
from rlj_om.expr.nodes import walk
from rlj_om.read import answers
from rlj_om.read.answers import BoundQuery
from rlj_om.schema.tables.table import Column
from rlj_om.transactions.block import current
from rlj_om.wire.effects import Op, backoff
from rlj_om.wire.server import MAX_WAIT_SECONDS
from rlj_om.write import batches, hot_rows, limits
from rlj_om.write.intents import RowNoLongerMatches
from rlj_om.write.updates import Assignments, Update

_MOST_SHARED = 200  # rows that one caller may ask for, and still share a write with others


class _Claim:
    """One call."""

    def __init__(self, assignments: Assignments, limit: int | None) -> None:
        self.assignments = assignments
        self.limit = limits.MOST_ROWS + 1 if limit is None else limit
        self.rows: list[Any] = []
        self.context = copy_context()

    @property
    def wanted(self) -> int:
        return self.limit - len(self.rows)


def claim(query: QueryState[Any], fields: dict[str, Any]) -> Op[list[Any]]:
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
        return (yield from atomically(lambda: _claim_in_block(query, assignments)))
    own = _Claim(assignments, bound_query.limit)
    take = partial(_take, catalog, bound_query, watched)
    key = (catalog, bound_query.spec, tuple(bound_query.params))
    shares = own.limit <= _MOST_SHARED and not (bound_query.offset or table.triggers.before_save) and is_hashable(key)
    try:
        yield from hot_rows.write_merged(table, key, own, take, (ServerError, ConflictError)) if shares else take([own])
    except Exception:
        if not own.rows:  # rows that were taken must reach their caller
            raise
    return own.rows


def _claim_in_block(query: QueryState[Any], assignments: Assignments) -> Op[list[Any]]:
    rows = yield from query._all()
    if rows:
        yield from changes.result_of(*(Update(query._spec.root.table, row, assignments, ()) for row in rows))
    return rows


def _take(catalog: Catalog, bound_query: BoundQuery, watched: list[Column], claims: Sequence[_Claim]) -> Op[None]:
    """Gives each claim its rows. Callers that come together take one read and one write."""
    table, deadline, losses = bound_query.spec.root.table, time.monotonic() + MAX_WAIT_SECONDS, 0
    partition = column_getter(table.partition_key)
    while wanted := sum(one.wanted for one in claims):
        store = catalog.bound.get(table) or (yield from catalog.with_retries(lambda: catalog.bind(table)))
        offers = Offers(catalog, store, bound_query)
        offered = yield from offers.take(wanted)
        rows = offered or (yield from answers.rows(catalog, bound_query._replace(limit=bound_query.limit and wanted)))
        limits.check_size(len(rows))
        left = iter(rows)
        places: dict[Any, list[tuple[_Claim, Update]]] = {}
        shares = [(one, row) for one in claims for row in islice(left, one.wanted)]
        for one, row in shares:
            update = Update(
                table,
                row,
                one.assignments,
                watched,
                by_query=True,
                as_read=not bound_query.spec.nearest,
                context=one.context,
            )
            places.setdefault(batches.shard_for_partition_value(store, table, partition(row)), []).append((one, update))
        taken: set[int] = set()
        try:
            for group in places.values():
                yield from batches.write_atomically(catalog, [update for _, update in group])
                taken.update(id(update.model) for _, update in group)
            if not offered:  # else there may be more than were on offer
                return
            continue
        except RowNoLongerMatches:
            losses += 1
            offers.lost(rows)
        finally:
            for one, row in shares:
                one.rows += [row] * (id(row) in taken)
        if time.monotonic() > deadline:
            raise ConflictError(f"Other callers kept taking the {table.name} rows first.", model=table.model)
        yield backoff(0.001, losses)
