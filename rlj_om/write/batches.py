"""The ways to run intents: all at once, or in batches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

from rlj_om.backends.store import Shard, Store
from rlj_om.catalog.caches import CacheKind
from rlj_om.catalog.tables import Catalog, RelatedStores
from rlj_om.errors import LimitError, UniqueError
from rlj_om.expr.compile import column_getter, item_converter
from rlj_om.schema.records.document import Doc
from rlj_om.schema.tables.table import Table
from rlj_om.scripts.calls import Retryable
from rlj_om.wire import collector
from rlj_om.wire.collector import run_in_thread
from rlj_om.wire.effects import Op, truncate_in_chunks
from rlj_om.wire.generator_blocks import context_of_call
from rlj_om.write import expiry, hooks, hot_rows, limits, ordinary
from rlj_om.write.commit import PipelineRunner, Write
from rlj_om.write.encoding import with_documents
from rlj_om.write.intents import Intent, Save
from rlj_om.write.origins import origin_of
from rlj_om.write.reservations import RowReservation
from rlj_om.write.updates import Update

T = TypeVar("T")

BATCH = 400  # rows in one script, which keeps it to a few milliseconds
_BATCH_BYTES = 300_000
_size_of = attrgetter("size")
FEW = 50  # rows that an event loop can wait for, before their size is known

_LAST_UPDATED = CacheKind[Table, tuple[Any, Doc | None]]()  # the key and document of each table's last updated row


def related_stores(catalog: Catalog, intents: Sequence[Intent]) -> Op[RelatedStores]:
    """Return the stores of the intents' tables, and of the tables that foreign keys tie to them."""
    tables = {intent.table: None for intent in intents}
    cached = catalog.related_cache.get(intents[0].table) if len(tables) == 1 else None
    if cached:
        return cached
    while True:
        cache, related = catalog.related_cache, RelatedStores()
        for table in tables:
            related |= cache.get(table) or (yield from catalog.related(table))
        if cache is catalog.related_cache:  # else setting one table up changed another's record
            return related


def write_atomically(
    catalog: Catalog,
    intents: Sequence[Intent],
    carrier: PipelineRunner | None = None,
    reservation: RowReservation | None = None,
    most_bytes: int = 0,
) -> Op[None]:
    """Apply intents all together or not at all. A lone intent tries its table's own script first."""
    if not intents:
        return
    first, is_alone = intents[0], len(intents) == 1
    related = catalog.related_cache.get(first.table) if is_alone else None
    related = related or (yield from catalog.with_retries(partial(related_stores, catalog, intents)))
    may_call_hook = not (is_alone and first.may_need_memory) or first.table.triggers.on_write
    if may_call_hook and hooks.hooked_tables(related, intents):
        return (yield from hooks.write_in_transaction(catalog, intents, carrier, reservation))
    if not is_alone or carrier or (reservation and reservation.losses):  # one that has lost a race takes its turn
        return (yield from write_many_rows(catalog, intents, {}, reservation, carrier, most_bytes))
    setback = yield from ordinary.write(catalog, related, first, reservation)
    if setback:
        yield from write_many_rows(catalog, intents, *setback, None, most_bytes)
    elif catalog.next_expiry_by_table:
        yield from expiry.sweep(catalog, [])


def write_with_guessed_key(catalog: Catalog, intent: Save) -> Op[bool]:
    """Insert a row if its key is the next of its table's sequence. Return False if it was not inserted."""
    if intent.table.triggers.on_write:
        return False
    intent.has_guessed_key, related = True, catalog.related_cache.get(intent.table)
    try:
        if not related or (yield from ordinary.write(catalog, related, intent, None)):
            return False
    except UniqueError:  # another program has stored that key
        return False
    if catalog.next_expiry_by_table:
        yield from expiry.sweep(catalog, [])
    return True


def write_many_rows(
    catalog: Catalog,
    intents: Sequence[Intent],
    known: Mapping[Store, dict[str, Doc | None]],
    reservation: RowReservation | None,
    carrier: PipelineRunner | None = None,
    most_bytes: int = 0,
) -> Op[None]:
    """Apply intents with the general write script, then clear away some expired rows.

    `known` has the stored rows that the table's own script found, if that was tried first.
    """
    due = yield from catalog.with_retries(partial(_write, catalog, intents, known, carrier, reservation, most_bytes))
    if due or catalog.next_expiry_by_table:
        yield from expiry.sweep(catalog, due)


def _write(
    catalog: Catalog,
    intents: Sequence[Intent],
    known: Mapping[Store, dict[str, Doc | None]],
    carrier: PipelineRunner | None,
    reservation: RowReservation | None,
    most_bytes: int,
) -> Op[list[Shard]]:
    """Run one `Write` of the intents, and return the shards in which it noticed expired rows."""
    related = yield from related_stores(catalog, intents)
    make = partial(Write, catalog, related, intents, reservation)
    write = (yield from run_in_thread(make)) if len(intents) > FEW else make()
    if len(intents) == 1:
        for store in known.keys() & related.values():
            write.known[store] |= known[store]
        write.reservation.defer_to_others()
    write.most_bytes = most_bytes or write.most_bytes
    yield from write.run(carrier=carrier)
    return write.shards_to_sweep


def write_update(catalog: Catalog, intent: Update) -> Op[None]:
    """Write one update. If it depends on nothing that was read, it joins others of its row."""
    if intent.watched or intent.table.triggers.on_write:
        return write_atomically(catalog, [intent])
    intent.context = context_of_call()
    return hot_rows.write_merged(
        intent.table, (catalog, intent.table, intent.primary_key), intent, partial(_write_chained_updates, catalog)
    )


def _write_chained_updates(catalog: Catalog, updates: list[Update]) -> Op[None]:
    """Write updates of one row as one, starting from the row as this process last wrote it if that is known."""
    update = hot_rows.chain_updates(updates)
    key, latest = catalog.caches.of(_LAST_UPDATED).get(update.table) or (None, None)
    if key == update.primary_key and (len(updates) > 1 or not origin_of(update.model)):
        update.last_written = latest
    yield from write_atomically(catalog, [update])
    catalog.caches.of(_LAST_UPDATED)[update.table] = (
        update.primary_key,
        update.doc if len(update.doc.text) < _BATCH_BYTES else None,
    )


class AdaptiveBatchWriter:
    """Writes batches in parts that are small enough, where the size of their rows shows only on trying."""

    def __init__(self) -> None:
        self.rows = BATCH  # that have fitted lately

    def write(self, batch: Sequence[T], write: Callable[[Sequence[T], int], Op[None]]) -> Op[None]:
        """Write a batch in parts, and make the parts smaller whenever one is too large.

        `write` takes a part, and the bytes of rows past which it is to raise LimitError.
        """
        while batch:
            part = batch[: self.rows]
            try:
                yield from write(part, limits.BATCH_BYTES if len(part) > 1 else limits.MOST_BYTES)
            except LimitError as refusal:
                self.rows = limits.smaller_batch_size(len(part), refusal)
            else:
                batch = batch[len(part) :]
                self.rows = min(self.rows + 1 + self.rows // 8, BATCH)  # try a little more next time


def free_in_chunks(held: list[Any]) -> Op[None]:
    """Empty a list a batch at a time, since freeing many rows at once would hold an event loop."""
    return truncate_in_chunks(held, 0, BATCH)


def shard_for_partition_value(store: Store, table: Table, value: Any) -> Shard | None:
    """Return the shard for a value of the partition key, or None if the server is not a cluster."""
    if not store.server.cluster:
        return None
    convert = item_converter(table.partition_key)
    return store.shard_for(convert(value) if convert and value is not None else value)


def split_into_batches(
    items: Iterable[T], weigh: Callable[[T], int], most_rows: int, most_bytes: int
) -> Iterator[list[T]]:
    """Yield lists of items. Each ends with the item that reaches either limit."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += weigh(item)
        if len(batch) >= most_rows or size >= most_bytes:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _split_intents(intents: Iterable[Intent], scale: int = 1) -> Iterator[list[Intent]]:
    """Split intents into batches of `scale` times the usual size."""
    return split_into_batches(intents, _size_of, BATCH * scale, _BATCH_BYTES * scale)


def _batches(store: Store, table: Table, intents: Iterable[Intent]) -> Iterator[list[Intent]]:
    """Encode the intents' rows, and yield batches that each fit one script and, on a cluster, one slot."""
    source, get = with_documents(store, table, intents), column_getter(table.partition_key)
    if not store.server.cluster or len(store.shards) == 1:
        yield from _split_intents(source)
        return
    for window in _split_intents(source, len(store.shards)):
        groups: dict[Any, list[Intent]] = {}
        for intent in window:
            row = intent.validated_copy if isinstance(intent, Save) else intent.model
            if row is not None:
                place: Any = shard_for_partition_value(store, table, get(row))
            else:  # only the primary key is known
                place = intent if store.partitions_ignore_key else store.shard_for(intent.primary_key)
            groups.setdefault(place, []).append(intent)
        for group in groups.values():
            yield from _split_intents(group)


def write_in_batches(
    catalog: Catalog, table: Table, intents: Iterable[Intent], done: Callable[[Sequence[Intent]], None]
) -> Op[None]:
    """Apply intents in atomic batches, and call `done` with each batch once it is written.

    The next batch is prepared while the server applies the one before.
    """
    store = (yield from catalog.with_retries(lambda: catalog.related(table)))[table.prefix]
    in_flight: Write | None = None
    batch_writer, models = AdaptiveBatchWriter(), set[int]()

    def write_part(part: Sequence[Intent], most_bytes: int) -> Op[None]:
        yield from write_atomically(catalog, part, most_bytes=most_bytes)
        done(part)

    def finish_in_flight() -> Op[None]:
        """Wait for the batch that is in flight, if any. If it was too large or outdated, write it in parts."""
        nonlocal in_flight
        if in_flight:
            write, in_flight = in_flight, None
            try:
                yield from write.run()
            except (Retryable, LimitError):
                return (yield from batch_writer.write(write.intents, write_part))
            done(write.intents)
            if write.shards_to_sweep or catalog.next_expiry_by_table:
                yield from expiry.sweep(catalog, write.shards_to_sweep)

    def prepared(batch: list[Intent]) -> Write | None:
        """Return a batch's write, ready to send, or None if the batch must be written in parts."""
        related = catalog.related_cache.get(table)
        if not related or len(batch) > batch_writer.rows or hooks.hooked_tables(related, batch):
            return None
        write = Write(catalog, related, batch, encoded=related[table.prefix] is store)
        write.most_bytes = limits.BATCH_BYTES
        with suppress(LimitError):  # its row is named when the rows before it are written
            write.prepare()
            return write
        return None

    with ExitStack() as exits:
        try:
            for number, batch in enumerate(_batches(store, table, intents)):
                if number == 1:
                    exits.enter_context(collector.fewer_collections())
                # A model that is in two batches must have been told of the first before the second is made.
                earlier, models = models, {id(intent.model) for intent in batch if intent.model is not None}
                if not earlier.isdisjoint(models):
                    yield from finish_in_flight()
                write, previous = prepared(batch), in_flight
                yield from finish_in_flight()
                if write:
                    yield from write.start()
                    in_flight = write
                    del previous  # only now, since freeing it takes a while
                else:
                    yield from batch_writer.write(batch, write_part)
        except Exception:
            yield from finish_in_flight()
            raise
    yield from finish_in_flight()
