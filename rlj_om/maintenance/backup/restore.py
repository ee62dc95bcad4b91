"""Fills new tables from a dump. They are closed to readers and writers until all of them are whole.

The rows keep the fields that the dump recorded. The models give the key prefixes, partitions, indexes and constraints.

A table's record is its stored schema, and its `rules` are its constraints. A `Store` knows where the rows and indexes
of one version of a record are. `catalog.change_record` stores a new version, or returns None if another process came
first.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from rlj_om.backends import choice, keys
from rlj_om.backends.commands import Commands, DocChange, chunks
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog import moved, rewrite_history, search_index, set_up
from rlj_om.catalog.row_counts import count_rows, has_rows
from rlj_om.catalog.scans import PendingCalls, fetch_rows, guarded_write_call, run_on_shard, unless_refused
from rlj_om.catalog.tables import Catalog
from rlj_om.errors import SchemaError
from rlj_om.maintenance import drop
from rlj_om.maintenance.backup import feed_copies, restore_marks
from rlj_om.maintenance.backup.dump import TableTotals, last_key
from rlj_om.maintenance.backup.feed_restore import FeedFiller
from rlj_om.maintenance.backup.presorting import Presorter
from rlj_om.maintenance.migrating.differences import without
from rlj_om.maintenance.migrating.pending import pending
from rlj_om.maintenance.steps.jobs import ROWS_PER_SCRIPT, Problem, Progress, ProgressCounter, decode_together
from rlj_om.maintenance.steps.row_transforms import assumed_present_with_default, give_defaults
from rlj_om.maintenance.steps.violations import broken_constraints
from rlj_om.schema.evolution.fit import SchemaComparison
from rlj_om.schema.evolution.indexed_fields import matches_fields
from rlj_om.schema.evolution.recorded_fields import with_sparse
from rlj_om.schema.evolution.stored_fields import decoder, lacks_field
from rlj_om.schema.records import document
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import WRONG_TYPE_ERRORS, Index, Rule, StoredField, TableRecord
from rlj_om.schema.tables.table import Table
from rlj_om.scripts.calls import read_server_time, run_commands, run_script
from rlj_om.scripts.constants import LARGE_ROW, WIDE_ROW
from rlj_om.wire.effects import Op

Pages = Callable[[], Iterator[tuple[int, list[bytes]]]]  # each a table's number in the dump, and some of its rows

_BATCHES_IN_FLIGHT = 2  # batches, so that the server has work while the next page is parsed


class DumpedTable(NamedTuple):
    """A table in a dump, and the model whose table it is to become."""

    number: int
    record: TableRecord
    totals: TableTotals
    table: Table
    mark: str  # names this table of this dump


class Restore:
    """Restores the tables of one tenant.

    The tables keep their restore marks, which the caller clears after the last tenant.
    """

    def __init__(
        self, catalog: Catalog, dumped: Sequence[DumpedTable], pages: Pages, progress: Progress | None
    ) -> None:
        self.catalog = catalog
        self.dumped = dumped
        self.pages = pages
        self.progress = progress
        self.prefixes = {item.table.prefix for item in dumped}
        self.new_prefixes = {item.record.prefix: item.table.prefix for item in dumped}
        self.stores: dict[int, Store] = {}
        self.kept: dict[int, Store] = {}  # the tables that an earlier run of this restore has filled and opened
        self.problems: list[Problem] = []  # the rows that break a constraint, which has then been left out
        self.missed_rewrites: dict[int, list[str]] = {}  # by table, those that the server has had since the dump
        self.sent = PendingCalls(_BATCHES_IN_FLIGHT)
        self.begun: dict[int, TableRecord] | None = None  # the records, while the new tables wait for their rows

    def begin(self) -> Op[None]:
        """Set up the tables, closed and empty. `run` does so itself if this has not been called."""
        self.begun = yield from self.catalog.with_retries(self._set_up)

    def abandon(self) -> Op[None]:
        """Remove the new tables that have not been opened, since half a table is of no use."""
        while self.sent:
            yield from unless_refused(self.sent.finish())
        tables = {item.number: item.table for item in self.dumped}
        for number, store in self.stores.items():
            self.catalog.forget(store.home_prefix)
            latest = yield from self.catalog.load(store.record.prefix)
            # The same `table_id` shows that it is still the table that this restore created.
            if latest and latest.record.closed_for and latest.record.table_id == store.record.table_id:
                yield from moved.unregister(self.catalog.server, tables[number])
                yield from drop.remove(self.catalog, latest, ProgressCounter(None, ""))

    def run(self) -> Op[list[int]]:
        """Fill and open the tables, and return the number of rows in each, not counting those that have expired."""
        return self.catalog.with_retries(self._attempt)

    def plan(self) -> Op[dict[int, TableRecord]]:
        """Return each table's new record, or refuse a table that is in the way. This changes nothing."""
        self.catalog.forget()
        records, self.kept = {}, {}
        for item in self.dumped:
            records[item.number] = yield from self._record_for(item)
        return records

    def _set_up(self) -> Op[dict[int, TableRecord]]:
        """Create each table that an earlier run has not restored, and return every table's new record."""
        self.stores = {}
        records = yield from self.plan()
        for item in self.dumped:
            if item.number not in self.kept:
                self.stores[item.number] = yield from self._create(item, records[item.number])
        return records

    def _attempt(self) -> Op[list[int]]:
        """Fill the tables, check their constraints, open them, and return their row counts."""
        self.problems, self.sent = [], PendingCalls(_BATCHES_IN_FLIGHT)
        records, self.begun = self.begun, None  # a second attempt starts over
        records = records or (yield from self._set_up())
        to_fill = [item for item in self.dumped if item.number not in self.kept]
        fillers = {item.number: _TableFiller(item, self.stores[item.number], self.progress) for item in to_fill}
        yield from self._fill(fillers)
        counts = {number: filler.counter.count for number, filler in fillers.items()}
        for number, store in self.kept.items():
            counts[number] = yield from count_rows(store)
            # The earlier run was stopped before it could report the constraints that it left out.
            yield from self._find_broken_rules(store, without(records[number].rules, store.record.rules))
        broken = {}
        for item in to_fill:
            broken[item.number] = yield from self._check_constraints(item)
        for item in to_fill:
            yield from self._open(item.table, broken[item.number], fillers[item.number].lacked)
        for item in self.dumped:
            if self.catalog.tenant and item.record.rewrites:  # for the tenants that are yet to be set up
                yield from rewrite_history.sample_tenants(self.catalog.server, item.table, item.record.rewrites)
        return [counts[item.number] for item in self.dumped]

    def _open(self, table: Table, broken: Sequence[Rule], lacked: set[StoredField]) -> Op[None]:
        """Open a filled table, without the constraints that its rows break, and noting the fields that some lack."""
        while (latest := (yield from self.catalog.load(table.prefix))) and latest.record.closed_for:
            rules = without(latest.record.rules, broken)
            fields = with_sparse(latest.record.fields, lacked)
            yield from self.catalog.change_record(
                latest, breaks_reads=True, closed_for="", unproven_rules=(), rules=rules, fields=fields
            )

    def overdue_rewrites(self) -> Op[dict[str, list[str]]]:
        """Return, by key prefix, the rewrites that a restored table needs before it can be used."""
        found = {}
        for prefix in sorted(self.prefixes):
            if (store := (yield from self.catalog.load(prefix))) and store.record.overdue_rewrites:
                found[prefix] = store.record.overdue_rewrites
        return found

    def needs_migration(self) -> Op[bool]:
        """Return whether a model differs from the table that was restored for it."""
        for item in self.dumped:
            try:
                if (yield from pending(self.catalog, item.table, drop=False)):
                    return True
            except SchemaError:  # `migrate` will say what to do instead
                return True
        return False

    def _record_for(self, item: DumpedTable) -> Op[TableRecord]:
        """Return the closed record that a dumped table starts with: the dump's fields, and the model's indexes."""
        catalog, table = self.catalog, item.table
        old = yield from catalog.load(table.prefix)
        yield from self._keep_or_refuse_existing(item, old)
        wanted = old.record.backend if old and catalog.backend() == "auto" else catalog.backend()
        record = set_up.new_record(table, (yield from set_up.choose_backend(catalog.server, table, wanted)))
        # Only what was indexed is known to have its type, so `migrate` adds the rest.
        if item.record.has_unverified_fields:
            known = {path for index in item.record.indexes for path in index.paths}
            indexes = tuple(index for index in record.indexes if known.issuperset(index.paths))
            record = replace(record, indexes=indexes, rules=tuple(r for r in record.rules if known.issuperset(r.paths)))
        record = self._with_older_rules(item, set_up.with_fields(record, table, item.record.fields))
        # This is no real index. It only asks whether the dumped rows have the key and partition fields of the model.
        placing = Index("order", tuple(filter(None, (table.shape.key, table.shape.partition_by))))
        if item.record.shape.key != table.shape.key or not SchemaComparison(table, record).usable([placing]):
            raise SchemaError(
                f"The dump's {table.name} has another primary key than the model, or another partition field. "
                "Restore it with the model that it was dumped with. Nothing was written."
            )
        children = [
            other.table.prefix for other in self.dumped if any(r.parent == table.prefix for r in other.table.rules)
        ]
        return replace(
            record,
            closed_for="restore",
            unproven_rules=record.rules,
            children=tuple(dict.fromkeys((*(old.record.children if old else ()), *children))),
            has_unverified_fields=item.record.has_unverified_fields,
            rewrites=item.record.rewrites,
            unsure_rewrites=item.record.unsure_rewrites,
            missed_rewrites=(*item.record.overdue_rewrites, *self.missed_rewrites.get(item.number, ())),
            retired_names=item.record.retired_names,
            feed_lifetime_ms=max(item.record.feed_lifetime_ms, table.feed),
            row_pass_id=set_up.new_version() if item.record.has_unverified_fields else 0,
        )

    def _keep_or_refuse_existing(self, item: DumpedTable, old: Store | None) -> Op[None]:
        """Add the existing table to `kept` if it was restored from this dump, and refuse it if it has other rows."""
        if old is None:
            if (yield from set_up.has_unrecorded_rows(self.catalog.server, item.table)):
                raise _table_has_rows_error(item.table)
        elif (yield from restore_marks.is_restored(old, item.mark)):
            self.kept[item.number] = old
        elif (yield from self._has_rows(old)):
            if not (yield from self._is_as_restored(item, old)):
                raise _table_has_rows_error(item.table)
            self.kept[item.number] = old

    def _is_as_restored(self, item: DumpedTable, store: Store) -> Op[bool]:
        """Return whether the table was restored from this dump, and still has exactly its rows.

        A restore that is stopped after its last write leaves it so, and its caller cannot know that it had ended.
        """
        if not (yield from restore_marks.came_from(store, item.mark)):
            return False
        if [field.type for field in store.record.fields] != [field.type for field in item.record.fields]:
            return False  # it has been migrated since
        filler, deadlines = _TableFiller(item, store, None), []
        for texts in (texts for number, texts in self.pages() if number == item.number):
            now = yield from read_server_time(store.server, store.home_prefix)
            for shard, rows in filler.rows(texts, now).items():
                stored = yield from fetch_rows(shard, [key for key, _ in rows])
                if any(key not in stored or stored[key].data != doc.data for key, doc in rows):
                    return False
                deadlines += [doc.deadline for _, doc in rows]
        now = yield from read_server_time(store.server, store.home_prefix)
        return (yield from count_rows(store)) == sum(not deadline or deadline > now for deadline in deadlines)

    def _with_older_rules(self, item: DumpedTable, record: TableRecord) -> TableRecord:
        """Return the record with the dump's constraints on fields that the model renames or retypes.

        Such a constraint holds as it was dumped, until `migrate`.
        """
        comparison = SchemaComparison(item.table, record)
        # These are the model's constraints that the dumped fields cannot have yet. A rule's role outlasts a renaming.
        waiting = {comparison.role(rule): rule for rule in without(item.table.rules, record.rules)}
        rules, indexes = list(record.rules), list(record.indexes)
        for rule in without(item.record.rules, item.record.unproven_rules):
            # A parent that is not being restored is the one that the model names.
            parents = (
                [self.new_prefixes[rule.parent]]
                if rule.parent in self.new_prefixes
                else [r.parent for r in waiting.values()]
            )
            for older in (replace(rule, parent=parent) for parent in dict.fromkeys(parents)):
                if comparison.role(older) in waiting and matches_fields(older, record.fields):
                    rules.append(older)
                    indexes += choice.guards_for(item.table, record.backend, waiting[comparison.role(older)], older)
        return choice.revised(record, rules=tuple(dict.fromkeys(rules)), indexes=tuple(dict.fromkeys(indexes)))

    def _has_rows(self, store: Store) -> Op[bool]:
        """Return whether the table has rows to protect. What a restore or a drop left half done does not count."""
        # A table that is closed for "migrate" has hashes from redis-om that are yet to be taken over.
        return store.record.closed_for == "migrate" or (not store.record.closed_for and (yield from has_rows(store)))

    def _create(self, item: DumpedTable, record: TableRecord) -> Op[Store]:
        """Create a closed table with this record, in place of any empty or half-made one, and mark it."""
        catalog, table, sequence = self.catalog, item.table, item.totals.sequence
        # `table_id` tells a table from another of the same name. `sequence` is the highest automatic key given out.
        while not (store := (yield from catalog.load(table.prefix))) or store.record.table_id != record.table_id:
            if store is None:
                yield from catalog.create(table, record)
            elif store.record.closed_for:
                sequence = max(sequence, (yield from last_key(store)))
                yield from drop.remove(catalog, store, ProgressCounter(None, ""))
            else:  # close it before looking, so that no row can arrive between the look and the removal
                closed = yield from catalog.change_record(store, breaks_reads=True, closed_for="restore")
                if closed and (yield from has_rows(closed)):
                    yield from catalog.change_record(closed, closed_for="")
                    raise _table_has_rows_error(table)
        yield from restore_marks.put(store, item.mark)
        if sequence:
            note = ("HSET", store.home_prefix + keys.META, "sequence", sequence)
            yield from run_commands(store.server, store.home_prefix, [note], write=True)
        yield from search_index.create(store, store.record.search_index_name)
        for reference in table.references:
            if reference.parent.prefix not in self.prefixes:
                yield from catalog.register_child(reference.parent, table)
        return store

    def _send(self, batches: Iterator[tuple[Shard, Commands]]) -> Op[None]:
        """Send batches of commands, without waiting for each reply before the next is prepared."""
        server = self.catalog.server
        for shard, commands in batches:
            call = guarded_write_call(shard, commands)
            yield from server.start(call)
            yield from self.sent.add(run_script(server, call))

    def _fill(self, fillers: dict[int, "_TableFiller"]) -> Op[None]:
        """Write the dump's rows and their index entries, and record the size of each table's widest row."""
        server, now = self.catalog.server, 0
        if not fillers:
            return
        feeds = {feed_copies.page_number(number): filler.feed for number, filler in fillers.items() if filler.feed}
        for number, texts in self.pages():
            if number in feeds:
                yield from self._send_in_order(feeds[number].batches(texts))
            elif filler := fillers.get(number):
                if any(document.EXPIRES_MARK in text for text in texts):
                    now = yield from read_server_time(server, filler.store.home_prefix)
                yield from self._send(filler.batches(texts, now))
        for feed in feeds.values():
            yield from self._send_in_order(feed.last_batches())
        for filler in fillers.values():
            yield from self._send(filler.entries.remaining_commands())
        yield from self.sent.finish()
        for filler in fillers.values():
            if filler.widest <= WIDE_ROW:
                continue
            for shard in filler.store.shards:
                yield from run_on_shard(
                    shard, [("HSET", shard.prefix + keys.META, "widest", filler.widest)], write=True
                )

    def _send_in_order(self, batches: Iterator[tuple[Shard, Commands]]) -> Op[None]:
        """Send batches one at a time, since a stream takes its entries only in order, even after a resend."""
        for batch in batches:
            yield from self._send(iter([batch]))
            yield from self.sent.finish()

    def _check_constraints(self, item: DumpedTable) -> Op[Sequence[Rule]]:
        """Return the constraints that a restored table's rows break.

        Those that the table had when it was dumped need no check, provided that all they involve is restored with it.
        """
        store = self.stores[item.number]
        had = without(item.record.rules, item.record.unproven_rules)
        # A cluster's slots are dumped at different instants, so a row's parent may be missing from such a dump.
        kinds = ("unique", "foreign_key") if item.totals.instants == 1 else ("unique",)
        trusted = [replace(r, parent=self.new_prefixes.get(r.parent, "")) for r in had if r.kind in kinds]
        in_use = {kept.record.prefix for kept in self.kept.values()}  # such a parent may have lost rows since
        trusted = [rule for rule in trusted if rule.parent not in in_use]
        return self._find_broken_rules(store, without(store.record.rules, trusted))

    def _find_broken_rules(self, store: Store, rules: Sequence[Rule]) -> Op[Sequence[Rule]]:
        """Return those of the constraints that the rows break, and add the rows to `problems`."""
        broken = []
        for rule in rules:
            counter = ProgressCounter(self.progress, f"Checking {store.name}")
            if problems := (yield from broken_constraints(self.catalog, store, [rule], counter)):
                self.problems += problems
                broken.append(rule)
        return broken


class _TableFiller:
    """Turns one table's dumped rows into the commands that store and index them."""

    def __init__(self, item: DumpedTable, store: Store, progress: Progress | None) -> None:
        self.store = store
        source = choice.class_of(item.record.backend, item.record.shape.hashes)
        self.as_stored = source.document_form == store.document_form
        self.decode = decoder(item.record.fields)
        self.counter = ProgressCounter(progress, f"Restoring {store.name}")
        self.entries = Presorter(store)
        self.feed = FeedFiller(store, item.totals.feed) if item.totals.feed else None
        self.widest = 0
        self.optional = assumed_present_with_default(item.record.fields) if source.shares_rows else []
        self.lacked: set[StoredField] = set()  # by other libraries' rows, and for a factory to give them

    def _document(self, doc: Doc) -> Doc:
        """Return a dumped row in the form that the new table stores."""
        if self.as_stored and self.store.is_indexed(doc):  # we wrote it, on a backend with the same form
            return doc
        if document.OURS not in doc.data:  # another library wrote it
            give_defaults(doc.data, self.optional)
            self.lacked.update(field for field in self.optional if not field.default and lacks_field(doc.data, field))
        doc.data.pop(document.OURS, None)
        return document.document_in_form(self.decode(doc.data), self.store.document_form)

    def rows(self, texts: list[bytes], now: int) -> dict[Shard, list[tuple[str, Doc]]]:
        """Return the key and the document of each row that has not expired, by the shard that it goes to."""
        store, docs = self.store, dict(enumerate(map(Doc, texts)))
        decode_together(docs)
        by_shard: dict[Shard, list[tuple[str, Doc]]] = defaultdict(list)
        for dumped in docs.values():
            is_alive = not dumped.has_expired(now)
            if not (is_alive or self.feed):
                continue
            doc = self._document(dumped)
            if (key := store.key_of(doc.data)) is None:
                raise ValueError("it has no primary key")
            if self.feed and doc.deadline:
                self.feed.note_row(key, doc, is_alive)
            if is_alive:
                by_shard[store.shard_of(doc.data)].append((key, doc))
        return by_shard

    def batches(self, texts: list[bytes], now: int) -> Iterator[tuple[Shard, Commands]]:
        """Yield the commands that write a page of dumped rows, in batches, each with its shard."""
        store = self.store
        self.widest = max([self.widest, *(size for size in map(len, texts) if size <= LARGE_ROW)])
        try:
            by_shard = self.rows(texts, now)
            for shard, rows in by_shard.items():
                for batch in chunks(rows, ROWS_PER_SCRIPT):
                    commands = Commands()
                    store.write(shard, [DocChange(key, None, doc) for key, doc in batch], commands)
                    self.entries.exchange(shard, commands)
                    yield shard, commands
        except WRONG_TYPE_ERRORS as error:
            raise SchemaError(
                f"A dumped {store.name} does not fit the model's indexes ({str(error).rstrip('.')}). "
                "Nothing was restored. Restore it with a model that lacks them, and see what rlj_om.check() says."
            ) from None
        self.counter.add(sum(map(len, by_shard.values())))


def _table_has_rows_error(table: Table) -> SchemaError:
    return SchemaError(
        f"{table.name} already has rows, at {table.prefix}*, so nothing was restored. Drop it first, or restore under "
        "another key prefix."
    )
