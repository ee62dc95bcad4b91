"""Counts a table's rows from its stored figures, so that no model is needed."""

from rlj_om.backends import keys
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog import search_index
from rlj_om.catalog.scans import primary_key_set, run_on_shard, scan_row_keys
from rlj_om.scripts.calls import read_server_time
from rlj_om.wire.effects import Op


def count_rows(store: Store) -> Op[int]:
    """Return the number of the table's rows that have not expired."""
    if store.all_rows_index and (figures := (yield from search_index.index_info(store.server, store.all_rows_index))):
        return int(figures[b"num_docs"])
    total = 0
    for shard in store.shards:
        now = yield from read_server_time(store.server, shard.prefix)
        # With `shares_rows` each row is a key of its own. Otherwise the rows are the fields of one hash.
        size = (
            ("ZCARD", shard.prefix + primary_key_set(store))
            if store.shares_rows
            else ("HLEN", shard.prefix + keys.ROWS)
        )
        stored, expired = yield from run_on_shard(shard, [size, ("ZCOUNT", shard.prefix + store.expiry, "-inf", now)])
        total += max(0, stored - expired)
    return total


def has_rows(store: Store) -> Op[bool]:
    """Return whether the table has any row, even one that RediSearch has left out."""
    found = bool((yield from count_rows(store)))

    def note(shard: Shard, row_keys: list[str]) -> Op[None]:
        nonlocal found
        found = True
        yield from ()

    if not found and (yield from search_index.may_leave_rows_out(store)):
        yield from scan_row_keys(store, note)
    return found
