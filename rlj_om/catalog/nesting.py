"""Tables whose key prefixes nest, as `trip:` and `trip:leg:` do. The outer one's record lists what is not its own.

An inner table leaves a note for each prefix that encloses it, and then looks for tables there. An outer one stores its
record, and then reads its note. So if both are set up at once, at least one finds the other.
"""

from typing import Any, Protocol

from rlj_om.backends import choice
from rlj_om.backends.store import Store
from rlj_om.catalog import search_index
from rlj_om.catalog.scans import run_on_shard, run_unless_refused, unless_refused
from rlj_om.errors import SchemaError
from rlj_om.schema.records.record import prefix_for_hashes
from rlj_om.schema.tables.table import Table
from rlj_om.schema.values import kinds
from rlj_om.wire.effects import Op
from rlj_om.wire.server import Server


class RecordKeeper(Protocol):
    """The methods of `Catalog` that this module needs. It cannot import the class, which imports it."""

    server: Server

    def load(self, prefix: str) -> Op[Store | None]: ...
    def forget(self, prefix: str = "") -> None: ...
    def change_record(self, store: Store, breaks_reads: bool = False, **fields: Any) -> Op[Store | None]: ...


def _inner_prefixes_key(prefix: str) -> str:
    """Return the key of the set of prefixes inside this one. It lies beside the prefix, to outlast the table."""
    return prefix.removesuffix(":") + ".rlj-nested"


def _outer_prefixes(server: Server, table: Table) -> list[str]:
    """List the prefixes at which a table could enclose this one. On a cluster no index goes by prefix."""
    parts = [] if server.cluster else table.rows_prefix.split(":")[:-1]
    return [":".join(parts[:count]) + ":" for count in range(2, len(parts)) if parts[count - 1]]


def inner_prefixes(server: Server, table: Table) -> Op[tuple[str, ...]]:
    """Return the prefixes of the tables inside this one's: those set up, and those that only have a class here."""
    own = table.rows_prefix
    found = {prefix for other in table.others.tables() if other.rows_prefix != own for prefix in other.prefixes}
    noted = (
        None if server.cluster else (yield from run_unless_refused(server, own, ("SMEMBERS", _inner_prefixes_key(own))))
    )
    found.update(prefix.decode() for prefix in noted or ())
    return tuple(sorted(prefix for prefix in found if prefix.startswith(own)))


def exclude_from_outer_tables(records: RecordKeeper, table: Table) -> Op[None]:
    """Takes the table's keys out of every table that encloses it. This comes before its first row."""
    for outer in _outer_prefixes(records.server, table):
        yield from run_unless_refused(
            records.server, outer, ("SADD", _inner_prefixes_key(outer), *table.prefixes), write=True
        )
        for prefix in (outer, prefix_for_hashes(outer)):
            if (yield from unless_refused(records.load(prefix))):
                yield from _exclude(records, prefix, table.prefixes)


def exclude_inner_tables(records: RecordKeeper, table: Table) -> Op[None]:
    """Takes the inner tables' keys out of a table that has its record."""
    yield from _exclude(records, table.prefix, (yield from inner_prefixes(records.server, table)))


def unregister_from_outer_tables(server: Server, table: Table) -> Op[None]:
    """Remove the table's prefixes from the set kept for each prefix that encloses it."""
    for outer in _outer_prefixes(server, table):
        yield from run_unless_refused(server, outer, ("SREM", _inner_prefixes_key(outer), *table.prefixes), write=True)


def _exclude(records: RecordKeeper, prefix: str, inner: tuple[str, ...]) -> Op[None]:
    """Add the inner prefixes to the record of the table at `prefix`, and replace its RediSearch index to match."""
    while inner:
        store = yield from records.load(prefix)
        if not store or set(inner) <= set(store.record.nested_prefixes):
            return
        record = choice.revised(store.record, nested_prefixes=tuple(sorted({*store.record.nested_prefixes, *inner})))
        if not store.shares_rows:  # its rows are not keys of their own, so it has no RediSearch index
            yield from records.change_record(store, nested_prefixes=record.nested_prefixes)
            continue
        yield from _refuse_shared_keys(store, inner)
        old, name = store.record.search_index_name, record.search_index_name
        yield from search_index.create(choice.store_of(record, records.server), name)
        others = [search for search in record.unused_search_indexes if search != name]
        changed = {
            "nested_prefixes": record.nested_prefixes,
            "search_index_name": name,
            "unused_search_indexes": (*others, old),
        }
        if switched := (yield from records.change_record(store, breaks_reads=True, **changed)):
            yield from search_index.drop(records.server, old)
            yield from records.change_record(switched, unused_search_indexes=tuple(others))


def _refuse_shared_keys(store: Store, inner: tuple[str, ...]) -> Op[None]:
    """Raise SchemaError if the table has rows whose keys start with one of the inner prefixes."""
    [shard], by_key = store.shards, store.index("order", store.key_path)
    head = store.record.row_affixes[0]  # what comes before the primary key in a row's Redis key
    for prefix in inner:
        clash = head.startswith(prefix)
        if by_key and store.key_kind is kinds.TEXT and prefix.startswith(head) and not clash:
            # Count the primary keys that start with the rest of the prefix. That ends in ":", and ";" sorts next.
            start = kinds.text_token(prefix.removeprefix(head))
            count = ("ZLEXCOUNT", shard.prefix + store.set_name(by_key), f"[{start}", f"({start[:-1]};")
            [clash] = yield from run_on_shard(shard, [count])
        if clash:
            raise SchemaError(
                f"{store.name} has rows whose keys start with {prefix}, so no other table can have that prefix. "
                "Give the other model another Meta.model_key_prefix."
            )
