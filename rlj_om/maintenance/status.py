"""What a table holds and what it costs, found without changing anything."""

from dataclasses import dataclass, field
from typing import Any

from rlj_om.backends import keys
from rlj_om.backends.store import Store
from rlj_om.catalog import search_index, set_up
from rlj_om.catalog.row_counts import count_rows
from rlj_om.catalog.scans import primary_key_set, run_on_shard, unless_refused
from rlj_om.catalog.tables import Catalog, why_behind_on_rewrites
from rlj_om.errors import SchemaError
from rlj_om.maintenance import feeds
from rlj_om.maintenance.migrating.breaking import NEEDS_DROP
from rlj_om.maintenance.migrating.pending import pending
from rlj_om.schema import tenants
from rlj_om.schema.records.entries import key_in
from rlj_om.schema.tables.table import Table
from rlj_om.wire.effects import Op

_SAMPLE = 20  # rows, where each is a key
_FIELD_BYTES = 50  # about what a field of a hash takes, besides its value
_UNREPORTED_ROW_BYTES = 60  # of a row that is a key: its places in the hash tables of Redis and RediSearch, as measured


@dataclass
class TableStatus:
    """What `status` reports of one table: its size, its indexes and constraints, and any migration it needs."""

    model: str
    """The model's name."""
    prefix: str
    """The prefix of the table's keys."""
    exists: bool
    """Whether the table has been set up, or redis-om has stored rows for it."""
    backend: str | None = None
    """The backend that stores it: "search" or "buckets"."""
    partitions: int = 1
    """The number of partitions that it is stored in."""
    rows: int = 0
    """The number of its rows."""
    memory: int | None = None
    """An estimate in bytes, with its indexes. It is None where `MEMORY USAGE` is not allowed."""
    indexes: list[str] = field(default_factory=list)
    """Its indexes, in words."""
    constraints: list[str] = field(default_factory=list)
    """Its constraints, in words."""
    steps: list[str] = field(default_factory=list)
    """What `migrate` would do, including the changes that would break running programs."""
    problem: str | None = None
    """Why `migrate` would refuse, or which rewrites a restored table still needs. It is None if all is well."""
    tenant: str = field(default_factory=tenants.current.get)
    """The tenant whose table it is. It is empty outside any tenant."""
    feed: int | None = None
    """The number of writes in its feed, of which a large one counts as several. It is None if it keeps no feed."""
    consumers: dict[str, float] = field(default_factory=dict)
    """For each consumer's name, the seconds that its oldest unacknowledged change has waited, or else 0."""


def status(catalog: Catalog, table: Table) -> Op[TableStatus]:
    """Describe a table's contents and the migration that it needs, without changing anything."""

    def attempt() -> Op[TableStatus]:
        catalog.forget(table.prefix)
        found = TableStatus(table.name, table.prefix, exists=True)
        if store := (yield from catalog.load(table.prefix)):
            record = store.record
            found.backend, found.partitions = record.backend, len(store.shards)
            found.rows = yield from count_rows(store)
            found.memory = yield from unless_refused(_memory(store, found.rows))
            found.indexes = [
                f"{index} (being built)" if index in record.indexes_being_built else str(index)
                for index in record.indexes
            ]
            found.constraints = [
                f"{rule} (unproven)" if rule in record.unproven_rules else str(rule) for rule in record.rules
            ]
            if record.feed_lifetime_ms:
                found.feed = yield from feeds.count_entries(store)
                found.consumers = yield from feeds.consumer_lags(store)
            if record.rewriting_call_id:  # a rewrite has rows left to do
                found.problem = f"A rewrite of {table.name} is unfinished."
        else:
            found.exists = yield from set_up.has_unrecorded_rows(catalog.server, table)
        try:
            # `pending` starts each step with the model's name and a colon.
            found.steps = [step.partition(": ")[2] for step in (yield from pending(catalog, table, drop=False))]
            if any(step.endswith(NEEDS_DROP) for step in found.steps):
                found.problem = "The migration would break running programs, so it needs drop=True."
        except SchemaError as refusal:
            found.problem = str(refusal)
        if store and (reason := why_behind_on_rewrites(store.record)):
            found.problem = reason
        return found

    return catalog.with_retries(attempt)


def _memory(store: Store, rows: int) -> Op[int]:
    """Estimate the bytes that a table and its indexes take on the server."""
    record, total, hashed_bytes = store.record, 0.0, 0
    names = [store.expiry, keys.META, keys.LOG, *(name for i in record.indexes for name in store.index_keys(i))]
    # An index with a `copy_prefix` is a set of hashes (buckets), which together list every row once more.
    buckets = sum(bool(store.copy_prefix(index)) for index in record.indexes)
    for shard in store.shards:
        hashed, *sizes = yield from run_on_shard(
            shard, [("MEMORY", "USAGE", shard.prefix + n) for n in (keys.ROWS, *names)]
        )
        hashed_bytes += hashed or 0
        total += sum(filter(None, sizes))
    # A bucket holds a copy of a small row, but only the key of a large one. The mean size decides here.
    has_copies = hashed_bytes <= rows * (store.max_copy_bytes + _FIELD_BYTES)
    total += hashed_bytes + buckets * (hashed_bytes if has_copies else rows * _FIELD_BYTES)
    if store.shares_rows:  # each row is a key of its own, and RediSearch indexes them
        total += rows * ((yield from _row_size(store)) + _UNREPORTED_ROW_BYTES) + (yield from _search_size(store))
    if record.feed_lifetime_ms:
        total += yield from feeds.memory(store)
    return round(total)


def _row_size(store: Store) -> Op[float]:
    """Return the mean size in bytes of a random sample of rows, for a table that has a key for each row."""
    [shard] = store.shards
    [members] = yield from run_on_shard(shard, [("ZRANDMEMBER", shard.prefix + primary_key_set(store), _SAMPLE)])
    names = [store.location(shard, key_in(member.decode())) for member in members]
    if not names:  # the rows that other libraries wrote are listed only by RediSearch
        first_rows = ("FT.SEARCH", store.all_rows_index, "*", "NOCONTENT", "LIMIT", 0, _SAMPLE)
        [found] = (yield from unless_refused(run_on_shard(shard, [first_rows]))) or [[]]
        names = found[1:]
    sizes: list[Any] = list(
        filter(None, (yield from run_on_shard(shard, [("MEMORY", "USAGE", name) for name in names])))
    )
    return sum(sizes) / len(sizes) if sizes else 0.0


def _search_size(store: Store) -> Op[float]:
    """Return the bytes that RediSearch reports for the table's index."""
    figures = (yield from search_index.index_info(store.server, store.all_rows_index)) or {}
    parts = (
        b"inverted_sz_mb",
        b"vector_index_sz_mb",
        b"doc_table_size_mb",
        b"key_table_size_mb",
        b"tag_overhead_sz_mb",
    )
    sizes = (float(figures.get(name, 0)) * 2**20 for name in parts)
    return sum(size for size in sizes if size < 2**63)  # RediSearch's unsigned counts can fall below zero
