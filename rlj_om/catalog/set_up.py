"""Makes a table's first record: chooses its backend, and notes what is known of rows that are there already."""

import logging
import re
import secrets
import time
from collections.abc import Callable

from msgspec.structs import replace

from rlj_om.backends import choice, keys
from rlj_om.backends.buckets import BucketStore
from rlj_om.backends.search.hash_rows import HashStore
from rlj_om.backends.search.json_rows import SearchStore
from rlj_om.catalog import nesting, search_index
from rlj_om.catalog.scans import find_keys, prefix_pattern
from rlj_om.errors import SchemaError, ServerError, UnreachableError
from rlj_om.schema import tenants
from rlj_om.schema.evolution.fit import SchemaComparison
from rlj_om.schema.evolution.recorded_fields import initial_fields
from rlj_om.schema.records.entries import SORTED_SETS
from rlj_om.schema.records.record import FORMAT, Backend, Fields, TableRecord
from rlj_om.schema.tables.table import Table
from rlj_om.scripts.calls import run_commands
from rlj_om.wire.effects import Op
from rlj_om.wire.failures import mentions_code
from rlj_om.wire.server import Server

log = logging.getLogger("rlj_om.catalog")


def new_version(after: int = 0) -> int:
    """Return a version above `after`. It is a time, to differ from those of a table deleted and made again."""
    return max(after + 1, time.time_ns() // 1000)


def new_secret() -> str:
    """Return a value for a record's `secret`."""
    return secrets.token_hex(32)


def on_backend(record: TableRecord, table: Table, backend: Backend) -> TableRecord:
    """Return the record with the indexes that the model has on this backend."""
    return choice.revised(record, backend=backend, indexes=choice.indexes_for(table, backend))


def with_fields(record: TableRecord, table: Table, fields: Fields) -> TableRecord:
    """Return the record for rows with these fields. What the model wants and they cannot have is left to `migrate`."""
    comparison = SchemaComparison(table, replace(record, fields=fields))
    return choice.revised(
        record,
        fields=comparison.fields,
        indexes=comparison.usable(record.indexes),
        rules=comparison.usable(record.rules),
    )


def new_record(table: Table, backend: Backend) -> TableRecord:
    """Return the record of an empty table for the model."""
    now = new_version()
    record = TableRecord(
        FORMAT, backend, table.name, table.prefix, table.shape, table_id=now, version=now, layout_version=now
    )
    record = replace(record, tenant=tenants.current.get(), secret=new_secret())
    record = replace(record, key_names=table.key_names, rules=table.rules, fields=initial_fields(table, has_rows=False))
    return on_backend(record, table, backend)


def empty_store(server: Server, table: Table) -> BucketStore:
    """Return a store with no rows, which is current for as long as the table has no record."""
    return BucketStore(replace(new_record(table, "buckets"), version=0, layout_version=0), server)


def first_record(server: Server, table: Table, wanted: Callable[[], str]) -> Op[TableRecord]:
    """Return a table's first record, allowing for any rows that exist. If it names a RediSearch index, build that."""
    has_rows = bool((yield from find_bucket_rows_key(server, table)))
    record = new_record(table, "buckets" if has_rows else (yield from choose_backend(server, table, wanted())))
    if nested := (yield from nesting.inner_prefixes(server, table)):
        record = choice.revised(record, nested_prefixes=nested)
    for_existing_rows = with_fields(record, table, initial_fields(table, has_rows=True))
    record = for_existing_rows if has_rows else record
    # With `shares_rows` (the search backend) redis-om's rows are read in place, and building the index finds them.
    if (store := choice.store_of(record, server)).shares_rows:
        failures = yield from search_index.create(store, record.search_index_name)
        rows = int(((yield from search_index.index_info(server, store.all_rows_index)) or {}).get(b"num_docs", 0))
        if failures or rows:
            if for_existing_rows.search_index_name != record.search_index_name:
                yield from search_index.drop(server, record.search_index_name)
                yield from search_index.create(
                    choice.store_of(for_existing_rows, server), for_existing_rows.search_index_name
                )
            record = for_existing_rows
        has_rows = yield from search_index.has_our_rows(choice.store_of(record, server))
    elif table.hashes and (key := (yield from find_redis_om_hash(server, record))):
        if server.cluster:
            raise SchemaError(
                f"{table.name} has hashes from redis-om, such as {key}, and on a cluster they cannot be taken over in "
                "place. Give the model another Meta.model_key_prefix, and add() the rows as redis-om reads them."
            )
        record = replace(for_existing_rows, closed_for="migrate", rules=())  # it adds them, once it has all the rows
    if has_rows:  # they were restored without their record, so nothing is known of their indexes
        # The first index is that of the primary key. A migration fills those in `building`, and checks the rows
        # against the constraints in `unproven_rules`.
        trusted = () if store.shares_rows else record.indexes[:1]
        building = [i for i in record.indexes if i.form in (*SORTED_SETS, "bucket") and i not in trusted]
        record = replace(record, indexes_being_built=tuple(building), unproven_rules=record.rules)
    return record


def forbids_writing(refusal: ServerError) -> bool:
    """Return whether the error says that the server is a replica or is full, or that the user may only read."""
    return mentions_code(refusal, "READONLY", "OOM", "NOPERM", "ACL")


def has_unrecorded_rows(server: Server, table: Table) -> Op[bool]:
    """Return whether a model with no table has rows: from redis-om, or ours that have lost their record."""
    return bool((yield from find_bucket_rows_key(server, table)) or (yield from _find_redis_om_row(server, table)))


def choose_backend(server: Server, table: Table, wanted: str) -> Op[Backend]:
    """Return the backend for a new table. Raise SchemaError if it would hide rows that redis-om stored."""
    if wanted == "buckets":
        return "buckets"
    if server.cluster and not table.hashes and (key := (yield from _find_redis_om_row(server, table))):
        raise SchemaError(
            f"{table.name} has rows from redis-om, such as {key}, and on a cluster or a sharded host they cannot be "
            "read in place. Give the model another Meta.model_key_prefix, and add() the rows as redis-om reads them."
        )
    obstacle = yield from search_index.probe(server, table.prefix)
    if obstacle is None:
        return "search"
    if wanted == "search":
        raise SchemaError(f"The search backend cannot be used at {server}: {obstacle}. Use 'auto'.")
    if not (table.hashes or server.cluster) and (key := (yield from _find_redis_om_row(server, table))):
        raise SchemaError(
            f"{table.name} has rows from redis-om, such as {key}, that the buckets backend would not see, "
            f"and the search backend cannot be used: {obstacle}. Use a server with RediSearch 2.10 or later."
        )
    if "search-workers" in obstacle:  # a setting keeps a server that has search from offering it
        log.warning("%s gets the buckets backend. %s.", table.name, obstacle)
    return "buckets"


def find_bucket_rows_key(server: Server, table: Table) -> Op[str | None]:
    """Return a key that holds rows of this model as `buckets` stores them, if there is one."""
    for shard in empty_store(server, table).shards:
        if (yield from run_commands(server, shard.prefix, [("EXISTS", shard.prefix + keys.ROWS)])) == [1]:
            return shard.prefix + keys.ROWS
    return None


def _first_key(server: Server, record: TableRecord, kind: str) -> Op[str | None]:
    """Returns a key of this type among those that redis-om would take for the table's rows, on any node."""
    pattern = prefix_pattern(record.row_affixes[0])
    # Unless we address a cluster's nodes ourselves, a proxy stands in front of it.
    if server.cluster and not server.routes_to_nodes:
        return (yield from _first_key_behind_proxy(server, record, pattern, kind))
    for home in server.key_on_each_node(record.prefix) if server.routes_to_nodes else [record.prefix]:
        if found := (yield from find_keys(server, home, pattern, kind, unless=record.nested_prefixes)):
            return found[0]
    return None


def _first_key_behind_proxy(server: Server, record: TableRecord, pattern: str, kind: str) -> Op[str | None]:
    """Find a matching key with the proxy's SCAN, which covers every shard. A script sees only its own."""
    cursor = b"0"
    while True:
        exchange = yield from server.direct("SCAN", cursor, "MATCH", pattern, "COUNT", 2000, "TYPE", kind)
        if exchange.error:
            raise server.explain(server.seed, exchange.error, record.prefix, unsure=False)
        cursor, names = exchange.reply
        found = (name.decode(errors="replace") for name in names)
        key = next((key for key in found if not key.startswith(record.nested_prefixes)), None)
        if key or cursor == b"0":
            return key


def find_redis_om_hash(server: Server, record: TableRecord) -> Op[str | None]:
    """Return the key of a hash that redis-om stored for this table, if there is one."""
    return _first_key(server, record, HashStore.row_type)


def find_redis_om_document(server: Server, record: TableRecord) -> Op[str | None]:
    """Returns the key of a JSON row that redis-om stored for this table, if there is one."""
    home = keys.home(record.prefix, server.cluster)
    try:
        yield from run_commands(server, home, [("JSON.TYPE", home + "rlj:a")])
    except UnreachableError:
        raise
    except ServerError as refusal:
        if re.search(r"unknown (redis )?command", str(refusal), re.IGNORECASE):  # the server has no RedisJSON
            return None
    return (yield from _first_key(server, record, SearchStore.row_type))


def _find_redis_om_row(server: Server, table: Table) -> Op[str | None]:
    """Return the key of a row that redis-om stored for this model, if there is one."""
    record = replace(new_record(table, "buckets"), nested_prefixes=(yield from nesting.inner_prefixes(server, table)))
    return (yield from (find_redis_om_hash if table.hashes else find_redis_om_document)(server, record))
