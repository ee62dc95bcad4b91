"""Updates and deletes the rows that a query picks."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from contextvars import Context
from functools import partial
from typing import Any

from rlj_om.api.blocks.atomic import atomically
from rlj_om.api.connection import catalog_of
from rlj_om.api.expressions.terms import Expr, node_of
from rlj_om.api.queries.query_state import QueryState
from rlj_om.api.queries.reads import identity_of, is_hashable
from rlj_om.api.writes.changes import assignments_of, reporting_written_rows
from rlj_om.backends.commands import chunks
from rlj_om.errors import ConflictError, QueryError
from rlj_om.expr.nodes import Spec, sources_in, walk
from rlj_om.plan.resolve import tables_in
from rlj_om.read import answers, descendants
from rlj_om.read.snapshot import Snapshot
from rlj_om.schema.tables.table import Column
from rlj_om.transactions.block import current
from rlj_om.wire import collector
from rlj_om.wire.effects import YIELD_TO_LOOP, Op
from rlj_om.wire.generator_blocks import context_of_call
from rlj_om.wire.server import MAX_WAIT_SECONDS
from rlj_om.write import batches, cascade_steps, hot_rows, limits
from rlj_om.write.intents import Delete, Intent, RowNoLongerMatches
from rlj_om.write.origins import origin_of
from rlj_om.write.reservations import RowReservation
from rlj_om.write.updates import Assignments, Update

# Makes a row's intent, which must find these columns as they were read. None: a transaction sees to that.
IntentMaker = Callable[[Any, list[Column] | None], Intent]
Caller = tuple[Assignments, Context | None]  # one call of update(), with the context in which its hooks run


def update(query: QueryState[Any], fields: dict[str, Any], atomic: bool) -> Op[int]:
    """Return the operation that sets these fields in the query's rows, and gives the number of rows."""
    table = query._spec.root.table
    if not fields:
        raise QueryError("update() needs at least one field, as in update(name='Bike').")
    assignments, given = assignments_of(table, fields)
    key = (catalog_of(table), query._spec, query._offset, query._limit)
    is_simple_query = not (query._after or query._spec.joins)
    can_share_a_write = atomic and not given and is_simple_query and not current() and is_hashable(key)
    # Threads or tasks that compute from the same rows would keep conflicting. But a hook must hear of each write.
    if can_share_a_write and not table.triggers.on_write:
        return hot_rows.write_merged(table, key, (assignments, context_of_call()), partial(_update, query, atomic))
    return _update(query, atomic, [(assignments, None)])


def _update(query: QueryState[Any], atomic: bool, callers: list[Caller]) -> Op[int]:
    """Apply each caller's assignments in turn to the rows that the query picks, and return the number of rows."""
    table = query._spec.root.table
    if len(callers) > 1 and _may_change_which_rows_match(query, callers):
        raise hot_rows.CannotMerge
    merged_keys = set()

    def make_intent(row: Any, watched: list[Column] | None) -> Intent:
        as_read = bool(watched) and not query._spec.nearest  # a vector search adds a score to each model
        updates = [
            Update(table, row, assignments, watched or (), bool(watched), as_read, context)
            for assignments, context in callers
        ]
        if len(callers) > 1:
            merged_keys.add(row.pk)
        return hot_rows.chain_updates(updates, follows_other_rows=len(merged_keys) > 1)

    return _change_rows(query, make_intent, atomic)


def _may_change_which_rows_match(query: QueryState[Any], callers: list[Caller]) -> bool:
    """Say whether one caller's update could change the rows that the query picks for the next caller."""
    root = query._spec.root
    _, bound_query = query._bound_query(select=(root,), includes=())
    watched = watched_columns(bound_query.spec)
    if watched is None:
        return True
    tested = {name for column in watched for name in column.fields}.difference(root.table.key.names)
    if root.table.triggers.before_save:  # the hook may assign any field
        return bool(tested)
    assigned = {column.fields[0] for assignments, _ in callers for column in assignments}
    return not tested.isdisjoint(assigned)


def delete(query: QueryState[Any], atomic: bool) -> Op[int]:
    """Return the operation that deletes the query's rows, and gives their number."""
    table = query._spec.root.table
    return _change_rows(
        query, lambda row, watched: Delete(table, row.pk, watched and row, watched), atomic, cascades=True
    )


def _change_rows(query: QueryState[Any], intent: IntentMaker, atomic: bool, cascades: bool = False) -> Op[int]:
    """Write an intent for each row that the query picks, and return the number of rows. A delete `cascades`."""
    spec: Spec = query._spec
    if spec.grouped or spec.distinct:
        raise QueryError("update() and delete() need rows, not groups. Select the keys first, then use <<.")
    if other_sources := sources_in(spec.select) - {spec.root}:
        other = next(iter(other_sources))
        raise QueryError(
            f"update() and delete() change {spec.root.name} rows, but the query selects {other.name}. "
            f"Start it from the model to change, as in {other.table.name}.find().join({spec.root.name})."
        )
    if block := current():
        keys = yield from _change_in_transaction(block, query, intent, limits.MOST_BYTES)
    elif atomic:
        keys = yield from _change_atomically(query, intent, limits.MOST_BYTES)
    else:
        keys = yield from _change_in_batches(query, intent, cascades)
    return len(keys)


def _change_in_batches(query: QueryState[Any], intent: IntentMaker, cascades: bool) -> Op[list[Any]]:
    """Read the keys that match now, and change those that still match in atomic batches. Return the keys changed."""
    spec = query._spec
    keys_by_shard = yield from _matching_keys_by_shard(query)
    no_paging = {"_offset": 0, "_limit": None, "_after": None}
    unpaged = query._copy_as(type(query), no_paging, has_limit_or_offset=False, order=(), nearest=None)
    done: list[Any] = []

    def change_batch(keys: Sequence[Any], most_bytes: int) -> Op[None]:
        batch_query = unpaged._copy_as(type(unpaged), where=(*spec.where, node_of(Expr(spec.root.key) << keys)))
        if cascades and (emptied := (yield from _cascade_in_steps(batch_query))):
            # They go even if they have ceased to match, as they may have done by losing their children.
            by_key = Spec(spec.root, where=(node_of(Expr(spec.root.key) << emptied),))
            batch_query = unpaged._copy_as(type(unpaged), {"_spec": by_key})
        done.extend((yield from _change_atomically(batch_query, intent, most_bytes)))

    with reporting_written_rows(done), collector.fewer_collections():
        for keys in keys_by_shard:
            yield from batches.AdaptiveBatchWriter().write(keys, change_batch)
    return done


def _cascade_in_steps(query: QueryState[Any]) -> Op[list[Any]]:
    """Apply `on_delete` below the query's rows in short steps, children first, and return those rows' keys.

    If the whole cascade fits in one batch, change nothing and return no keys: it is then best left atomic.
    """
    root = query._spec.root
    catalog, bound_query = query._bound_query(select=(root.key,), includes=())
    related = yield from catalog.with_retries(partial(catalog.related, root.table))
    if not related[root.table.prefix].record.children:
        return []
    keys = list(dict.fromkeys(key for (key,) in (yield from answers.rows(catalog, bound_query._replace(shape=None)))))
    links = yield from catalog.with_retries(partial(descendants.children_first, catalog, root.table, keys))
    if len(links) <= batches.BATCH:
        return []
    yield from cascade_steps.write_steps(catalog, root.table, keys[0], links)
    return keys


def _matching_keys_by_shard(query: QueryState[Any]) -> Op[list[list[Any]]]:
    """Return the distinct keys of the query's rows, in one list for each shard."""
    root = query._spec.root
    table = root.table
    catalog, bound_query = query._bound_query(select=(root.key, table.partition_key), includes=())
    store = yield from catalog.with_retries(lambda: catalog.bind(table))
    by_shard: dict[Any, dict[Any, None]] = {}
    for rows in chunks((yield from answers.rows(catalog, bound_query._replace(shape=None)))):
        for key, partition_value in rows:
            by_shard.setdefault(batches.shard_for_partition_value(store, table, partition_value), {})[key] = None
        yield YIELD_TO_LOOP
    return [list(keys) for keys in by_shard.values()]


def watched_columns(spec: Spec) -> list[Column] | None:
    """Return the columns that decide whether the query picks a row, or None if other rows have a say in that."""
    items = list(walk(spec._replace(includes=())))
    if spec.joins or sum(isinstance(item, Spec) for item in items) > 1:
        return None
    return list({spec.root.key, *(item for item in items if isinstance(item, Column))})


class _MatchedRows:
    """Collects the rows that a query picks, by key, and stops the query once they are too many for one write."""

    def __init__(self, most_bytes: int, exits: ExitStack) -> None:
        self.rows: dict[Any, Any] = {}
        self._bytes_left = most_bytes
        self._exits = exits
        self._has_slowed_collector = False

    def take(self, rows: list[Any]) -> list[Any]:
        """Keep a batch of result rows, and return their keys. Raise LimitError beyond one write's rows or bytes."""
        keys = []
        for (row,) in rows:
            key = row.pk
            keys.append(key)
            if key not in self.rows:
                if self._bytes_left < 0:
                    raise limits.too_many_bytes()
                self._bytes_left -= len(origin_of(row) or b"")
            self.rows[key] = row
        limits.check_size(len(self.rows))
        if len(self.rows) > batches.BATCH and not self._has_slowed_collector:
            self._has_slowed_collector = True
            self._exits.enter_context(collector.fewer_collections())
        return keys


def _change_in_transaction(block: Any, query: QueryState[Any], intent: IntentMaker, most_bytes: int) -> Op[list[Any]]:
    """Change the query's rows in a transaction, and return their keys.

    The commit checks that the query still picks the same rows.
    """
    catalog, bound_query = query._bound_query(select=(query._spec.root,), includes=())

    def read(snapshot: Snapshot) -> Op[dict[Any, Any]]:
        with ExitStack() as exits:
            picked = _MatchedRows(most_bytes, exits)
            yield from answers.rows(catalog, bound_query._replace(shape=picked.take, snapshot=snapshot))
        return picked.rows

    rows = yield from block.query(catalog, tables_in(bound_query.spec), read, set, identity_of(bound_query))
    intents = yield from _intents(intent, list(rows.values()), None)
    if intents and block.is_implicit:
        block.queue(catalog, intents)
    elif intents:
        yield from block.write(catalog, intents, picked=True)
    return list(rows)


def _intents(intent: IntentMaker, rows: list[Any], watched: list[Column] | None) -> Op[list[Intent]]:
    """Make an intent for each row, and let the event loop run between chunks."""
    intents: list[Intent] = []
    for chunk in chunks(rows):
        intents += [intent(row, watched) for row in chunk]
        if len(rows) > len(chunk):
            yield YIELD_TO_LOOP
    return intents


def _change_atomically(query: QueryState[Any], intent: IntentMaker, most_bytes: int) -> Op[list[Any]]:
    """Read the rows, then change them if nothing that made the query pick them has changed. Return their keys."""
    root = query._spec.root
    catalog, bound_query = query._bound_query(select=(root,), includes=())
    watched = watched_columns(bound_query.spec)
    if watched is None:
        return (yield from atomically(lambda: _change_in_transaction(current(), query, intent, most_bytes)))
    deadline = time.monotonic() + MAX_WAIT_SECONDS
    reservation = RowReservation()
    keys: list[Any] = []
    while time.monotonic() < deadline:
        with suppress(RowNoLongerMatches), ExitStack() as exits:
            picked, earlier = _MatchedRows(most_bytes, exits), keys
            keys = list(dict.fromkeys((yield from answers.rows(catalog, bound_query._replace(shape=picked.take)))))
            if earlier and set(earlier).isdisjoint(keys):  # it has no more use for the rows that it lost
                reservation.wanted.clear()
            intents = yield from _intents(intent, list(map(picked.rows.pop, keys)), watched)
            yield from batches.write_atomically(catalog, intents, reservation=reservation, most_bytes=most_bytes)
            if len(intents) > batches.BATCH:
                yield from batches.free_in_chunks(intents)
            return keys
    raise ConflictError(
        f"Other writers kept changing which {root.name} rows match, so nothing was written. "
        "Pass use_transaction=False to work in batches."
    )
