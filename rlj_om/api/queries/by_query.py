"""Updating and deleting the rows that a query picks."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from rlj_om.api.blocks.atomic import atomically
from rlj_om.api.connection import catalog_of
from rlj_om.api.expressions.terms import Expr, node_of
from rlj_om.api.queries.query_state import QueryState
from rlj_om.api.queries.reads import identity_of, is_hashable
from rlj_om.api.writes.changes import assignments_of, telling_written
from rlj_om.backends.commands import chunks
from rlj_om.errors import ConflictError, QueryError
from rlj_om.expr.nodes import Spec, sources_in, walk
from rlj_om.plan.resolve import tables_in
from rlj_om.read import answers
from rlj_om.read.snapshot import Snapshot
from rlj_om.schema.tables.table import Column
from rlj_om.transactions.block import current
from rlj_om.wire import collector
from rlj_om.wire.effects import YIELD_TO_LOOP, Op
from rlj_om.wire.server import MAX_WAIT_SECONDS
from rlj_om.write import batches, hot_rows, limits
from rlj_om.write.intents import Delete, Intent, RowNoLongerMatches, origin_of
from rlj_om.write.reservations import RowReservation
from rlj_om.write.updates import Assignments, Update

# Makes a row's intent, which must find these columns as they were read. None: a transaction sees to that.
Change = Callable[[Any, list[Column] | None], Intent]


def update(query: QueryState[Any], fields: dict[str, Any], atomic: bool) -> Op[int]:
    table = query._spec.root.table
    if not fields:
        raise QueryError("update() needs at least one field, as in update(name='Bike').")
    assignments, given = assignments_of(table, fields)
    key = (catalog_of(table), query._spec, query._offset, query._limit)
    if atomic and not (given or current() or query._after or query._spec.joins) and is_hashable(key):
        return hot_rows.write_merged(table, key, (assignments, copy_context()), partial(_update, query, atomic))
    return _update(query, atomic, [(assignments, None)])


def _update(query: QueryState[Any], atomic: bool, callers: list[tuple[Assignments, Context | None]]) -> Op[int]:
    """Makes each caller's assignments in turn. For several, none may change which rows the query picks."""
    table = query._spec.root.table
    if len(callers) > 1:
        watched = watched_columns(query._bound_query(select=(query._spec.root,), includes=())[1].spec)
        deciding = {name for column in watched or () for name in column.fields}.difference(table.key.names)
        assigned = {column.fields[0] for assignments, _ in callers for column in assignments}
        if watched is None or deciding & assigned or (deciding and table.triggers.before_save):
            raise hot_rows.CannotMerge

    def intent(row: Any, watched: list[Column] | None) -> Intent:
        as_read = bool(watched) and not query._spec.nearest  # which gives each model its score
        updates = [
            Update(table, row, assignments, watched or (), bool(watched), as_read, context)
            for assignments, context in callers
        ]
        return hot_rows.chain_updates(updates)

    return _change(query, intent, atomic)


def delete(query: QueryState[Any], atomic: bool) -> Op[int]:
    table = query._spec.root.table
    return _change(query, lambda row, watched: Delete(table, row.pk, watched and row, watched), atomic)


def _change(query: QueryState[Any], intent: Change, atomic: bool) -> Op[int]:
    spec: Spec = query._spec
    if spec.grouped or spec.distinct:
        raise QueryError("update() and delete() need rows, not groups. Select the keys first, then use <<.")
    for other in sources_in(spec.select) - {spec.root}:
        raise QueryError(
            f"update() and delete() change {spec.root.name} rows, but the query selects {other.name}. "
            f"Start it from the model to change, as in {other.table.name}.find().join({spec.root.name})."
        )
    if block := current():
        return len((yield from _change_in(block, query, intent, limits.MOST_BYTES)))
    if atomic:
        return len((yield from _change_at_once(query, intent, limits.MOST_BYTES)))
    table = spec.root.table
    catalog, bound_query = query._bound_query(select=(spec.root.key, table.partition_key), includes=())
    store = yield from catalog.with_retries(lambda: catalog.bind(table))
    places: dict[Any, dict[Any, None]] = {}
    for rows in chunks((yield from answers.rows(catalog, bound_query._replace(shape=None)))):
        for key, value in rows:
            places.setdefault(batches.shard_for_partition_value(store, table, value), {})[key] = None
        yield YIELD_TO_LOOP
    whole = query._as(type(query), {"_offset": 0, "_limit": None, "_after": None}, paged=False, order=(), nearest=None)
    done: list[Any] = []

    def change(keys: Sequence[Any], most_bytes: int) -> Op[None]:
        part = whole._as(type(whole), where=(*spec.where, node_of(Expr(spec.root.key) << keys)))
        done.extend((yield from _change_at_once(part, intent, most_bytes)))

    with telling_written(done), collector.fewer_collections():
        for keys in places.values():
            yield from batches.AdaptiveBatchWriter().write(list(keys), change)
    return len(done)


def watched_columns(spec: Spec) -> list[Column] | None:
    """The columns that decide whether the query picks a row. None if other rows have a say in that."""
    items = list(walk(spec._replace(includes=())))
    if spec.joins or sum(isinstance(item, Spec) for item in items) > 1:
        return None
    return list({spec.root.key, *(item for item in items if isinstance(item, Column))})


class _Picked:
    """The rows that a query picks, by key. It stops the query as soon as they are too many for one write."""

    def __init__(self, most_bytes: int, exits: ExitStack) -> None:
        self.rows: dict[Any, Any] = {}
        self._room = most_bytes
        self._exits = exits
        self._many = False

    def take(self, rows: list[Any]) -> list[Any]:
        keys = []
        for (row,) in rows:
            keys.append(key := row.pk)
            if key not in self.rows:
                if self._room < 0:
                    raise limits.too_many_bytes()
                self._room -= len(origin_of(row) or b"")
            self.rows[key] = row
        limits.check_size(len(self.rows))
        if len(self.rows) > batches.BATCH and not self._many:
            self._many = True
            self._exits.enter_context(collector.fewer_collections())
        return keys


def _change_in(block: Any, query: QueryState[Any], intent: Change, most_bytes: int) -> Op[list[Any]]:
    """In a transaction, whose commit sees to it that the query still picks the same rows."""
    catalog, bound_query = query._bound_query(select=(query._spec.root,), includes=())

    def read(snapshot: Snapshot) -> Op[dict[Any, Any]]:
        with ExitStack() as exits:
            picked = _Picked(most_bytes, exits)
            yield from answers.rows(catalog, bound_query._replace(shape=picked.take, snapshot=snapshot))
        return picked.rows

    rows = yield from block.query(catalog, tables_in(bound_query.spec), read, set, identity_of(bound_query))
    intents = yield from _intents(intent, list(rows.values()), None)
    if intents and block.is_implicit:
        block.queue(catalog, intents)
    elif intents:
        yield from block.write(catalog, intents, picked=True)
    return list(rows)


def _intents(intent: Change, rows: list[Any], watched: list[Column] | None) -> Op[list[Intent]]:
    intents: list[Intent] = []
    for some in chunks(rows):
        intents += [intent(row, watched) for row in some]
        yield from [YIELD_TO_LOOP] if len(rows) > len(some) else ()
    return intents


def _change_at_once(query: QueryState[Any], intent: Change, most_bytes: int) -> Op[list[Any]]:
    """Reads the rows, then changes them if nothing that made the query pick them has changed. Returns their keys."""
    root = query._spec.root
    catalog, bound_query = query._bound_query(select=(root,), includes=())
    watched = watched_columns(bound_query.spec)
    if watched is None:
        return (yield from atomically(lambda: _change_in(current(), query, intent, most_bytes)))
    deadline, turn, keys = time.monotonic() + MAX_WAIT_SECONDS, RowReservation(), list[Any]()
    while time.monotonic() < deadline:
        with suppress(RowNoLongerMatches), ExitStack() as exits:
            picked, earlier = _Picked(most_bytes, exits), keys
            keys = list(dict.fromkeys((yield from answers.rows(catalog, bound_query._replace(shape=picked.take)))))
            if earlier and set(earlier).isdisjoint(keys):  # it has no more use for the rows that it lost
                turn.wanted.clear()
            intents = yield from _intents(intent, list(map(picked.rows.pop, keys)), watched)
            yield from batches.write_atomically(catalog, intents, reservation=turn, most_bytes=most_bytes)
            if len(intents) > batches.BATCH:
                yield from batches.free_in_chunks(intents)
            return keys
    raise ConflictError(
        f"Other writers kept changing which {root.name} rows match, so nothing was written. "
        "Pass use_transaction=False to work in batches."
    )
