"""The records of a server's tables: loading, caching and changing them, and retrying when they are stale."""

import logging
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from rlj_om.backends import choice, keys
from rlj_om.backends.buckets import BucketStore
from rlj_om.backends.store import Store
from rlj_om.catalog import feed_start, moved, nesting, search_index, set_up
from rlj_om.catalog.caches import DerivedCaches
from rlj_om.catalog.inherited_rewrites import with_inherited_rewrites
from rlj_om.catalog.scans import unless_refused
from rlj_om.errors import QueryError, SchemaError, ServerError, SnapshotError, UnreachableError
from rlj_om.owned_caches import OwnedCache
from rlj_om.schema import tenants
from rlj_om.schema.evolution.fit import SchemaComparison
from rlj_om.schema.records.record import FORMAT, Rule, Shape, StoredField, TableRecord, prefix_for_hashes
from rlj_om.schema.tables.table import Table
from rlj_om.scripts import sources
from rlj_om.scripts.calls import Retryable, run_commands, run_script
from rlj_om.scripts.write_protocol import DoneReply, RecordArguments
from rlj_om.wire.effects import Op, Sleep
from rlj_om.wire.server import MAX_WAIT_SECONDS, ScriptCall, Server

T = TypeVar("T")
RelatedStores = dict[str, Store]  # by key prefix: a table and all that a write to it may have to consult

MOST_CACHED = 1000
_RESTARTS = 3

log = logging.getLogger("rlj_om.catalog")


class Catalog:
    """The tables of one server and tenant: their cached records, and all that is derived from those."""

    def __init__(self, server: Server, backend: Callable[[], str], tenant: str = "") -> None:
        self.server = server
        self.tenant = tenant
        self.backend = backend  # for new tables: auto, search or buckets
        self.sweep_after = 0.0  # when expired rows may next be cleared away
        self.next_expiry_by_table: dict[str, float] = {}  # by key prefix: when a table is next likely to have some
        self._stores: dict[str, Store] = {}
        # All derived from the records, so all dropped when one of them changes.
        self.bound_stores: OwnedCache[Table, Store] = OwnedCache()
        self.related_cache: OwnedCache[Table, RelatedStores] = OwnedCache()
        self.caches = DerivedCaches()

    def forget(self, prefix: str = "") -> None:
        """Drop the cached record that covers this key prefix, or all records, and everything derived from any."""
        self._stores = {p: s for p, s in list(self._stores.items()) if prefix and not prefix.startswith(p)}
        self.bound_stores, self.related_cache, self.caches = OwnedCache(), OwnedCache(), DerivedCaches()

    def expect_expiry(self, store: Store, seconds: float) -> None:
        """Note that one of the table's rows expires in so many seconds, so that a later call clears it away."""
        prefix, when = store.record.prefix, time.monotonic() + seconds
        self.next_expiry_by_table[prefix] = min(self.next_expiry_by_table.get(prefix, when), when)

    def store_of(self, record: TableRecord) -> Store:
        """Make a store for a record on this catalog's server, without caching it."""
        return choice.store_of(record, self.server)

    def with_retries(self, attempt: Callable[[], Op[T]], must_not_retry: Callable[[], bool] = bool) -> Op[T]:
        """Run an operation, and start it again after a failure that can be mended, unless `must_not_retry()`."""
        deadline, failures, restarts = 0.0, 0, 0
        while True:
            try:
                return (yield from attempt())
            except Retryable as failure:
                failures += 1
                deadline = deadline or time.monotonic() + MAX_WAIT_SECONDS
                if failure.status == "lost":  # the snapshot is gone
                    restarts += 1
                yield from self._recover(failure)
                is_out_of_time = time.monotonic() > deadline and failures > 10
                if must_not_retry() or restarts > _RESTARTS or is_out_of_time:
                    raise SnapshotError(
                        f"The read of {failure.prefix}* cannot go on from the instant at which it began: it paused "
                        "for over a minute, too much was written meanwhile, or the table was migrated. "
                        "Run it again, and take the rows sooner, or use all()."
                    ) from None
                log.info("Starting a call on %s* again: %s", failure.prefix, failure.status)
                if failures > 2:
                    yield Sleep(0.02)
            except SnapshotError:
                restarts += 1
                if must_not_retry() or restarts > _RESTARTS:
                    raise

    def _recover(self, failure: Retryable) -> Op[None]:
        """Remove the cause of a failure that can be retried, such as a stale record or a missing RediSearch index."""
        store = next((s for s in list(self._stores.values()) if s.shards[0].prefix == failure.prefix), None)
        # "dropped" means that RediSearch has failed to index a row, "noindex" that its index is gone, and "lost" that
        # a snapshot is gone. For any other status the record is read again. Only search stores have `shares_rows`.
        if failure.status == "dropped" and store and store.shares_rows:
            # The count of failures never falls, so once no row is at fault, remember that it is old.
            try:
                yield from search_index.refuse_dropped_rows(store)
            except Retryable:
                self.forget(failure.prefix)
            else:
                store.shards[0].wire["failures"] = failure.detail
        elif failure.status == "noindex" and store and store.shares_rows:
            yield from search_index.create(store, store.record.search_index_name)
            self.forget(failure.prefix)  # its count of failures starts again
        elif failure.status != "lost":
            self.forget(failure.prefix)

    # Loading

    def load(self, prefix: str) -> Op[Store | None]:
        """Return the store of the table with this key prefix, or None if it has not been set up."""
        if prefix in self._stores:
            return self._stores[prefix]
        if not self.server.known:
            yield from self.server.open(prefix)
        home = keys.home(prefix, self.server.cluster)
        [text] = yield from run_commands(self.server, home, [("HGET", home + keys.META, "record")])
        if text is None:
            return None
        try:
            found = msgspec.json.decode(text)["format"]
            if found not in range(1, FORMAT + 1):
                raise SchemaError(
                    f"{home}{keys.META} has format {found}, and the latest known is {FORMAT}. Upgrade rlj-om."
                )
            record = msgspec.json.decode(text, type=TableRecord)
        except (msgspec.DecodeError, KeyError, TypeError) as error:
            raise SchemaError(f"{home}{keys.META} does not hold a table's record: {error}") from None
        return (yield from self._cache_record(record))

    def _cache_record(self, record: TableRecord) -> Op[Store]:
        """Bring every partition up to the record's version, and return the cached store for it."""
        store = self.store_of(record)
        # Whoever changed the record may not have told every partition, nor those that a conversion empties.
        partitioned = BucketStore(record, self.server) if record.converting_to or record.backend_to_remove else store
        for shard in partitioned.shards:
            if shard.prefix != store.home_prefix:
                [version] = yield from run_commands(
                    self.server, shard.prefix, [("HGET", shard.prefix + keys.META, "version")]
                )
                if int(version or 0) < record.version:
                    args = RecordArguments(shard.prefix, record.version, record.layout_version)
                    yield from run_script(self.server, ScriptCall(sources.RECORD, shard.prefix, args))
        if len(self._stores) > MOST_CACHED:
            self.forget()
        loaded = self._stores.get(record.prefix)  # by another thread or task, whose plans may hold it already
        store = self._stores[record.prefix] = loaded if loaded and loaded.record == record else store
        return store

    def bind(self, table: Table) -> Op[Store]:
        """Return the store to read a model from, setting its table up if need be."""
        if table in self.bound_stores:
            return self.bound_stores[table]
        try:
            store = yield from self.compatible_store(table, writing=False)
        except UnreachableError:
            raise
        except ServerError as refusal:
            # A table that was never set up is empty, also on a replica or for a user who may only read.
            if (
                not set_up.forbids_writing(refusal)
                or (yield from self.load(table.prefix))
                or (yield from set_up.has_unrecorded_rows(self.server, table))
            ):
                raise
            store = set_up.empty_store(self.server, table)
        if len(self.bound_stores) + self.caches.size() > MOST_CACHED:
            self.forget()
        store.note_reader(table)
        self.bound_stores[table] = store
        return store

    def bind_all(self, tables: Iterable[Table]) -> Op[dict[Table, Store]]:
        """Return the store to read each of these models from."""
        stores = {}
        for table in tables:
            stores[table] = yield from self.bind(table)
        return stores

    def ensure_table(self, table: Table) -> Op[Store]:
        """Return the model's store, set up now on its first use. Raise if it is closed or has another key layout."""
        if tenants.current.get() != self.tenant:  # another tenant's store would stay in our caches
            raise QueryError("The prefix changed in the middle of a call. Put the using() block around all of it.")
        cached = table.prefix in self._stores
        store = yield from self.load_or_set_up(table)
        if reason := why_closed(table, store.record) or _why_key_layout_differs(table, store.record):
            self._forget_or_refuse(store, reason, cached)
            return (yield from self.ensure_table(table))
        return store

    def _forget_or_refuse(self, store: Store, reason: str, cached: bool) -> None:
        """Raise SchemaError, unless the record was a cached one: another process may have changed it since."""
        self.forget(store.home_prefix)
        if not cached:
            raise SchemaError(reason)

    def load_or_set_up(self, table: Table) -> Op[Store]:
        """Return the model's store, set up now on its first use, even if it is closed or does not match the model."""
        while (store := (yield from self.load(table.prefix))) is None:
            yield from self._set_up(table)
        return store

    def load_if_in_use(self, table: Table) -> Op[Store | None]:
        """Return the model's store if it has a record or rows, and otherwise None, with nothing set up."""
        if (yield from self.load(table.prefix)) or (yield from set_up.has_unrecorded_rows(self.server, table)):
            return (yield from self.load_or_set_up(table))
        return None

    def compatible_store(self, table: Table, writing: bool) -> Op[Store]:
        """Return the store, with the model's new fields recorded. Raise if the model cannot read it, or write it."""
        cached = table.prefix in self._stores
        store = yield from self.ensure_table(table)
        comparison = SchemaComparison(table, store.record)
        if store.record.overdue_rewrites:
            refused = why_behind_on_rewrites(store.record)
        elif store.record.fields and (fields := comparison.fields_to_record(writing)) != store.record.fields:
            # A reused name shows only in the record that has not yet learnt from this model.
            refused = comparison.name_refusal()
            refused = refused or SchemaComparison(table, replace(store.record, fields=fields)).refusal(writing)
            if not refused and (yield from self._record_fields(store, fields, writing)):
                return (yield from self.compatible_store(table, writing))
        else:
            refused = comparison.refusal(writing)
        if refused:
            self._forget_or_refuse(store, refused, cached)
            return (yield from self.compatible_store(table, writing))
        return store

    def _record_fields(self, store: Store, fields: tuple[StoredField, ...], needed: bool) -> Op[bool]:
        """Store the fields in the record. Return False if writing is forbidden and they are not `needed`."""
        try:
            yield from self.change_record(store, fields=fields)
        except ServerError as refusal:
            if needed or not set_up.forbids_writing(refusal):
                raise
            return False
        return True

    def related(self, table: Table) -> Op[RelatedStores]:
        """Return the stores that a write to the model needs: its own, its parents' and its descendants'."""
        if table in self.related_cache:
            return self.related_cache[table]
        cache = self.related_cache
        store = yield from self.compatible_store(table, writing=True)
        if table.feed:
            yield from self._start_feed(table, store)
        descendants = _descendants(table)
        yield from self._register_descendants(table, store, descendants)
        yield from self.register_with_parents(table)
        related = yield from self._load_relatives(table)
        if table.prefix not in related or cache is not self.related_cache:  # something changed meanwhile
            return (yield from self.related(table))
        for known in (*descendants, table):
            if member := related.get(known.prefix):
                member.model, member.unenforced_foreign_keys = known.model, _unenforced_foreign_keys(known, member)
        cache[table] = related
        return related

    def _start_feed(self, table: Table, store: Store) -> Op[None]:
        """Have every writer keep changes for as long as the model asks. Only a migration makes that shorter."""
        store.require_exclusive(table, "Meta.feed")
        # `table.feed` is the milliseconds for which the model asks that changes be kept.
        if store.record.format < FORMAT:  # an older version may be writing, which would leave gaps
            log.warning("%s keeps no feed until rlj_om.migrate() has been run.", table.name)
        elif store.record.feed_lifetime_ms < table.feed:
            yield from self.change_record(store, feed_lifetime_ms=table.feed)
        yield from feed_start.copy_older_expiring_rows((yield from self.bind(table)))

    def _register_descendants(self, table: Table, store: Store, descendants: list[Table]) -> Op[None]:
        """Record in their parents the descendants that may have rows which no write has registered."""
        for child in descendants:
            if store.shares_rows:  # redis-om may have stored children that we have never read
                yield from self.register_with_parents(child)
                continue
            child_store = yield from unless_refused(self.load(child.prefix))
            if child_store and _unenforced_foreign_keys(child, child_store):
                for reference in child.references:
                    if reference.parent in (table, *descendants):
                        yield from self.register_child(reference.parent, child)

    def _load_relatives(self, table: Table) -> Op[RelatedStores]:
        """Load the stores of the table, of all its recorded descendants, and of its parents."""
        related: RelatedStores = {}
        queue = [table.prefix]
        for prefix in queue:
            if prefix not in related and (member := (yield from self.load(prefix))):
                related[prefix] = member
                queue += member.record.children
        if table.prefix in related:
            for prefix, parent in (yield from self.with_parents(related[table.prefix])).items():
                related.setdefault(prefix, parent)
        return related

    def with_parents(self, store: Store) -> Op[RelatedStores]:
        """Return the stores of a table and of those of its parents that have been set up."""
        related = {store.record.prefix: store}
        for rule in store.record.rules:
            if rule.parent and rule.parent not in related and (parent := (yield from self.load(rule.parent))):
                related[rule.parent] = parent
        return related

    def register_with_parents(self, table: Table) -> Op[None]:
        """Tells each parent of its child, so that any process that deletes a parent knows to look there."""
        yield from self.ensure_table(table)
        for reference in table.references:
            yield from self.register_child(reference.parent, table)

    def register_child(self, parent: Table, child: Table) -> Op[None]:
        """Add the child to the parent's record, trying again if another process changes that first."""
        while child.prefix not in (store := (yield from self.ensure_table(parent))).record.children:
            yield from self.change_record(store, children=(*store.record.children, child.prefix))

    # Changing

    def _set_up(self, table: Table) -> Op[None]:
        """Create the model's table, unless its rows seem to be under another module's name or in the other form."""
        yield from moved.refuse_if_lost(self.server, table, self.load)
        yield from moved.refuse_if_moved(self.server, table, self.load)
        other_form = table.rows_prefix if table.hashes else prefix_for_hashes(table.prefix)
        if (yield from unless_refused(self.load(other_form))):
            now, was = ("HashModel", "JsonModel") if table.hashes else ("JsonModel", "HashModel")
            raise SchemaError(
                f"{table.name} is a {now}, but the table at {table.rows_prefix}* is a {was}'s. `rlj export` its rows "
                "and `rlj drop` it with the old model, and then `rlj load` them with this one."
            )
        record = yield from set_up.first_record(self.server, table, self.backend)
        record = yield from with_inherited_rewrites(self.server, table, record)
        yield from self.create(table, record)
        if self.store_of(record).shares_rows:  # it may have rows from redis-om, though nothing was written here
            yield from self.register_with_parents(table)

    def create(self, table: Table, record: TableRecord) -> Op[None]:
        """Stores a table's first record, unless another process has."""
        yield from nesting.exclude_from_outer_tables(self, table)
        yield from self._write_record(record, expected="")
        yield from nesting.exclude_inner_tables(self, table)
        yield from moved.register(self.server, table)

    def _write_record(self, record: TableRecord, expected: int | str) -> Op[bool]:
        """Store the record if the stored version is `expected` ("" for none). Return whether it was stored."""
        home = keys.home(record.prefix, self.server.cluster)
        args = RecordArguments(home, record.version, record.layout_version, expected, msgspec.json.encode(record))
        reply = DoneReply._make((yield from run_script(self.server, ScriptCall(sources.RECORD, home, args))))
        self.forget(home)
        return bool(reply.done)

    def change_record(self, store: Store, breaks_reads: bool = False, **fields: Any) -> Op[Store | None]:
        """Change fields of the record and return the new store, or None if another process changed it first.

        With `breaks_reads`, reads that are under way must start again.
        """
        old = store.record
        version = set_up.new_version(old.version)
        # Every script compares `version`. A read that is under way goes on for as long as `layout_version` stays the
        # same.
        record = replace(old, version=version, layout_version=version if breaks_reads else old.layout_version, **fields)
        record = replace(record, secret=old.secret or set_up.new_secret())
        return (yield from self._cache_record(record)) if (yield from self._write_record(record, old.version)) else None


def why_closed(table: Table, record: TableRecord) -> str | None:
    """Return the error message for a table that a maintenance job has closed, or None if it is open."""
    if record.closed_for == "migrate":
        return f"{table.name} has redis-om's hashes at {table.rows_prefix}*. Run rlj_om.migrate() to take them over."
    if record.closed_for:
        job = f"rlj_om.{record.closed_for}()"
        return f"The table at {table.prefix}* is closed until {job} is done. If that was stopped, run it again."
    return None


def why_behind_on_rewrites(record: TableRecord) -> str | None:
    """Return the error message for a restored table that has yet to get the rewrites that it missed, or None."""
    if not record.overdue_rewrites:
        return None
    return (
        f"The table at {record.prefix}* was restored from a dump that lacks these rewrites, which the other tables of "
        f"{record.model} have had: {', '.join(map(repr, record.overdue_rewrites))}. Run rlj_om.rewrite() for this "
        "tenant with each. To keep the rows as they are, pass that name= and if_unsure='skip'."
    )


def _why_key_layout_differs(table: Table, record: TableRecord) -> str | None:
    """Return the error message for a model whose key or partitions are not the table's, or None."""
    if record.shape == table.shape or (record.fields and SchemaComparison(table, record).has_same_shape):
        return None
    remedy = (
        "`rlj dump` the table, `rlj drop` it, and `rlj restore` it with the new model"
        if record.shape.key == table.shape.key
        else "`rlj export` the rows with the old model, and `rlj load` them under another Meta.model_key_prefix"
    )
    return (
        f"{table.name} is stored at {table.prefix}* with {_describe(record.shape)}, but the model has "
        f"{_describe(table.shape)}. To change that, {remedy}."
    )


def _describe(shape: Shape) -> str:
    by = f" by {shape.partition_by}" if shape.partition_by else ""
    return f"key {shape.key} ({shape.key.kind}, as '{shape.pattern}') and {shape.partitions} partition(s){by}"


def _unenforced_foreign_keys(table: Table, store: Store) -> list[Rule]:
    """Return the model's foreign keys that the table lacks, or is still indexing."""
    if store.record.closed_for or not table.references:
        return []
    # A rule with a `parent` is a foreign key. It is served if the primary key or a complete index finds its rows.
    served = [r for r in store.record.rules if r.parent and (store.is_key(r.paths[0]) or store.equal_index(r.paths[0]))]
    return [rule for rule in SchemaComparison(table, store.record).rules_missing_from(served) if rule.parent]


def _descendants(table: Table) -> list[Table]:
    """Return the known models that refer to this one by foreign keys, directly or through others."""
    known, found = table.others.tables(), [table]
    for parent in found:
        for child in known:
            try:
                if child not in found and any(reference.parent is parent for reference in child.references):
                    found.append(child)
            except SchemaError:  # it will say so when it is used
                continue
    return found[1:]
