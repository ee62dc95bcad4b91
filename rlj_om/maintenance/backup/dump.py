"""Reads whole tables as they are stored, from one instant. It needs no model, trusts no index, and writes nothing."""

import sys
import time
from collections.abc import Collection, Sequence
from contextlib import closing
from functools import partial
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from rlj_om.backends import keys
from rlj_om.backends.pages import without_expired
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog import set_up
from rlj_om.catalog.scans import scan_rows, unless_refused
from rlj_om.catalog.tables import Catalog, why_closed
from rlj_om.errors import SchemaError
from rlj_om.maintenance.backup import feed_copies
from rlj_om.maintenance.steps.jobs import KEYS_IN_MEMORY, Progress, ProgressCounter, decode_together
from rlj_om.plan.planner import shards_by_slot
from rlj_om.read.seen import SeenKeys
from rlj_om.read.snapshot import PageRequest, Snapshot
from rlj_om.schema.evolution.fit import SchemaComparison
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import TableRecord
from rlj_om.schema.tables.table import Table
from rlj_om.scripts.calls import read_server_time, run_commands
from rlj_om.wire.effects import Op
from rlj_om.write.expiry import sweep_shard

_CACHE_KILOBYTES = 40_000  # of the file that holds the other keys, which come in no order
_LOG_POLL_SECONDS = 1.0  # seconds between looks at the logs of the slots that are not being read


class TableTotals(Struct):
    """What a dump records about a table after its last row."""

    rows: int = 0
    sequence: int = 0  # the highest automatic key that has been given out
    instants: int = 1  # one for each slot of a cluster. With several, a row's parent may be missing
    feed: feed_copies.FeedState | None = None


class DumpOutput(Protocol):
    """The place that a dump is written to."""

    def begin(self, records: list[TableRecord]) -> None:
        """Start the dump, or start it over."""

    def add(self, table: int, rows: list[bytes]) -> None: ...

    def is_final(self) -> bool:
        """Return whether it is too late to start over."""


def dump(
    catalog: Catalog, tables: Sequence[Table], output: DumpOutput, progress: Progress | None
) -> Op[list[TableTotals]]:
    """Write the tables' records and rows to `output`, and return each table's totals."""

    def attempt() -> Op[list[TableTotals]]:
        """Dump all the tables from the start. A table that was never set up is dumped as an empty one."""
        catalog.forget()
        found, unused = {}, {}
        for table in tables:  # setting one up may change another's record
            yield from catalog.load_if_in_use(table)
        for table in tables:
            if store := (yield from catalog.load(table.prefix)):
                found[store] = _record_for_dump(table, store.record)
            else:  # it is empty, and can be named to `restore` like any other
                unused[table.prefix] = replace(set_up.new_record(table, "buckets"), secret="")
        for store in found:
            if store.record.feed_lifetime_ms and not store.record.converting_to:
                for shard in store.shards:  # expired rows are not dumped, so the feed must have their deletes
                    yield from unless_refused(sweep_shard(catalog, shard, batches=sys.maxsize))
        output.begin([*found.values(), *unused.values()])
        with closing(SeenKeys(KEYS_IN_MEMORY, _CACHE_KILOBYTES)) as seen:
            totals = yield from _SnapshotDump(catalog, list(found), output, seen, progress).run()
        return totals + [TableTotals() for _ in unused]

    return catalog.with_retries(attempt, output.is_final)


def last_key(store: Store) -> Op[int]:
    """Return the highest automatic key that the table has given out."""
    [last] = yield from run_commands(
        store.server, store.home_prefix, [("HGET", store.home_prefix + keys.META, "sequence")]
    )
    return int(last or 0)


def _record_for_dump(table: Table, record: TableRecord) -> TableRecord:
    """Return the table's record with all that is needed to read its rows, and refuse a table that is half changed."""
    if reason := why_closed(table, record):
        raise SchemaError(reason)
    # These mark an unfinished rewrite, change of type and renaming.
    if record.rewriting_call_id or any(field.changing_to_type or field.rename_stage for field in record.fields):
        job = "rewrite" if record.rewriting_call_id else "migrate"
        raise SchemaError(f"{table.name} is half changed. Wait for rlj_om.{job}(), or run it again if it was stopped.")
    fields = tuple(
        replace(field, missing_from_some_rows=field.may_lack, is_being_filled=False)
        for field in SchemaComparison(table, record).recorded
    )
    record = replace(record, secret="")  # a restored table gets a new key, so a backup need not hold the live one
    return replace(
        record, model=table.name, fields=fields, has_unverified_fields=record.has_unverified_fields or not record.fields
    )


class _SnapshotDump:
    """Scans tables beside live writers, and writes each row as it was when the snapshot began.

    After each page is read, the change log is asked which rows have changed. The page is held until the answer comes.
    Then its unchanged rows are written, and the changed ones are written from their old versions in the log.
    """

    def __init__(
        self, catalog: Catalog, stores: list[Store], output: DumpOutput, seen: SeenKeys, progress: Progress | None
    ) -> None:
        self.stores = stores
        self.output = output
        self.seen = seen  # the keys of the rows that have been written
        self.progress = progress
        # A backup must have other libraries' rows too, even where the model promises that there are none.
        self.snapshot = Snapshot(catalog.server, shards_by_slot(stores), distrusts_exclusive_tables=True)
        self.totals = [TableTotals(instants=len(self.snapshot.slots)) for _ in stores]
        self.held_page: tuple[Shard, dict[str, bytes]] | None = None  # read, but not yet written
        self.requests: list[PageRequest] = []  # questions to the change logs that await their answers
        self.all_logs_read_at = 0.0
        self.began = 0  # by the server's clock; rows that had expired by then are left out

    def run(self) -> Op[list[TableTotals]]:
        """Dump every table, and return their totals."""
        feeds, log_positions = yield from feed_copies.read_states(self.stores)
        yield from self._request_changes(self.snapshot.slots)
        yield from self._receive_changes_and_write()  # the first answers fix the snapshot's instant
        self.snapshot.positions.update(log_positions)  # go back to the instant at which any feeds were read
        for store in self.stores:
            self.began = self.began or (yield from read_server_time(store.server, store.home_prefix))
            self.counter = ProgressCounter(self.progress, f"Dumping {store.name}")
            yield from scan_rows(store, self._hold_page, timed=True)
        yield from self._request_changes(self.snapshot.slots)
        yield from self._receive_changes_and_write()
        for number, (store, totals) in enumerate(zip(self.stores, self.totals, strict=True)):
            totals.sequence, totals.feed = (yield from last_key(store)), feeds.get(store)
            if totals.feed:
                write = partial(self.output.add, feed_copies.page_number(number))
                yield from feed_copies.dump_entries(store, totals.feed, write)
        return self.totals

    def _hold_page(self, shard: Shard, rows: dict[str, Doc]) -> Op[None]:
        """Hold a page of scanned rows until the change log has said which of them have changed."""
        store = shard.store
        decode_together(rows)
        for key, doc in rows.items():
            if store.key_of(doc.data) != key or b"\n" in doc.text:
                raise SchemaError(
                    f"{store.location(shard, key)} does not hold a row of {store.name} under its own primary key, "
                    "so it could not be restored. Replace or delete it; rlj_om.check() lists all such rows."
                )
        alive = {key: doc.text for key, doc in rows.items() if without_expired(store, doc.text, self.began)}
        yield from self._request_changes(
            self.snapshot.slots if time.monotonic() > self.all_logs_read_at + _LOG_POLL_SECONDS else [shard.slot]
        )
        self.held_page = (shard, alive)
        self.counter.add(len(rows))

    def _request_changes(self, slots: Collection[int]) -> Op[None]:
        """Ask these slots' change logs which rows have changed, without waiting for the answers."""
        yield from self._receive_changes_and_write()
        for slot in slots:
            self.requests.append((yield from self.snapshot.send(slot, [], ahead=True)))
        if len(slots) == len(self.snapshot.slots):
            self.all_logs_read_at = time.monotonic()

    def _receive_changes_and_write(self) -> Op[None]:
        """Wait for the logs' answers, and write the changed rows' old versions and the rest of the held page."""
        snapshot = self.snapshot
        while self.requests:
            yield from snapshot.receive(self.requests.pop())
        # `old_versions` has the changed rows as they were at the snapshot's instant, and `changed` has their keys.
        for store in list(snapshot.old_versions):
            docs = map(Doc, snapshot.old_versions.pop(store))
            self._write(store, {key: doc.text for doc in docs if (key := store.key_of(doc.data)) is not None})
        if self.held_page:
            (shard, rows), self.held_page = self.held_page, None
            changed = snapshot.changed.get(shard, ())
            self._write(shard.store, {key: text for key, text in rows.items() if key not in changed})

    def _write(self, store: Store, rows: dict[str, bytes]) -> None:
        """Write those of the rows that have not been written yet."""
        number = self.stores.index(store)
        if texts := self.seen.only_new(list(rows.values()), [f"{number} {key}" for key in rows]):
            self.output.add(number, texts)
            self.totals[number].rows += len(texts)
