"""Removes tables, with all their keys. One that is half removed is refused to readers and writers."""

from collections.abc import Sequence

from rlj_om.backends import keys
from rlj_om.backends.commands import chunks
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog import moved, nesting, rewrite_history, search_index
from rlj_om.catalog.row_counts import has_rows
from rlj_om.catalog.scans import ITEMS_PER_STEP, run_on_shard, scan_keys, scan_row_keys
from rlj_om.catalog.tables import Catalog
from rlj_om.errors import ForeignKeyError
from rlj_om.maintenance import feeds
from rlj_om.maintenance.steps import indexing
from rlj_om.maintenance.steps.jobs import Progress, ProgressCounter, log, refuse_converting
from rlj_om.schema.tables.table import Table
from rlj_om.wire.effects import Op


def drop(catalog: Catalog, tables: Sequence[Table], progress: Progress | None) -> Op[None]:
    """Close all the tables, and then remove each one's keys. Nothing is changed if any of them is refused."""
    prefixes = {table.prefix for table in tables}

    def attempt() -> Op[None]:
        """Check that every table may go, close them all to other programs, and only then remove their keys."""
        catalog.forget()
        for table in tables:
            if store := (yield from catalog.load_if_in_use(table)):
                yield from _refuse(catalog, store, prefixes)
        for table in tables:
            if (yield from moved.unregister(catalog.server, table)) and not (yield from catalog.load(table.prefix)):
                yield from catalog.load_or_set_up(table)  # it was evicted, and a record leads to any keys that are left
                yield from moved.unregister(catalog.server, table)
        for prefix in prefixes:
            while (store := (yield from catalog.load(prefix))) and store.record.closed_for != "drop":
                yield from catalog.change_record(
                    store, breaks_reads=True, closed_for="drop", rules=(), unproven_rules=()
                )
        for table in tables:
            if store := (yield from catalog.load(table.prefix)):
                yield from remove(catalog, store, ProgressCounter(progress, f"Dropping {table.name}"))
                yield from nesting.unregister_from_outer_tables(catalog.server, table)
                if catalog.tenant:  # it may have been one of the samples
                    yield from rewrite_history.sample_tenants(catalog.server, table)
                log.info("Dropped %s", table.name)

    return catalog.with_retries(attempt)


def _refuse(catalog: Catalog, store: Store, together: set[str]) -> Op[None]:
    """Raise if the table is being converted, the user may not drop it, or a table outside `together` refers to it."""
    record = store.record
    refuse_converting(store)
    # Only a table on the search backend has an `all_rows_index`.
    if store.all_rows_index:  # there is no such index, but a user who may not drop one is refused
        yield from search_index.drop(store.server, f"{record.prefix}rlj:search")
    for prefix in set(record.children) - together:
        child = yield from catalog.load(prefix)
        if child is None:
            continue
        for rule in child.record.rules:
            if rule.parent == record.prefix and (yield from has_rows(child)):
                raise ForeignKeyError(
                    f"{store.name} cannot be dropped: {child.name}.{rule.fields} refers to it, and {child.name} has "
                    "rows. Drop them together, or remove that foreign key with migrate(drop=True)."
                )


def remove(catalog: Catalog, store: Store, counter: ProgressCounter) -> Op[None]:
    """Remove a closed table. Its record goes last, so that this can be run again."""
    record = store.record
    for name in filter(None, (record.search_index_name, *record.unused_search_indexes)):
        yield from search_index.drop(store.server, name)

    def remove_rows(shard: Shard, row_keys: list[str]) -> Op[None]:
        for chunk in chunks(row_keys, ITEMS_PER_STEP):
            yield from run_on_shard(shard, [("UNLINK", *(store.location(shard, key) for key in chunk))], write=True)
            counter.add(len(chunk))

    if store.shares_rows:  # each row is a key of its own, as on the search backend
        yield from scan_row_keys(store, remove_rows)
    yield from indexing.remove(store, (*record.indexes, *record.dropped_indexes))
    for shard in store.shards:
        yield from _remove_own_keys(shard)
    if record.feed_lifetime_ms:
        yield from feeds.remove(store)
    # Each partition's `META` hash has the record's version. The home shard's has the record itself.
    for shard in (*(shard for shard in store.shards if shard.prefix != store.home_prefix), store.home_shard):
        yield from run_on_shard(shard, [("UNLINK", shard.prefix + keys.META)], write=True)
    catalog.forget()


def _remove_own_keys(shard: Shard) -> Op[None]:
    """Remove the shard's keys that start with `rlj:`, except the one that holds the record."""
    meta = (shard.prefix + keys.META).encode()

    def unlink(names: list[bytes]) -> Op[None]:
        if unwanted := [name for name in names if name != meta]:
            yield from run_on_shard(shard, [("UNLINK", *unwanted)], write=True)

    return scan_keys(shard, shard.prefix + "rlj:", kind=None, take=unlink)
