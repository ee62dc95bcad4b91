"""Checks that a table's RediSearch index exists, and has as many rows as the table."""

from contextlib import closing
from typing import NamedTuple

from rlj_om.backends import keys
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog import search_index
from rlj_om.catalog.scans import (
    run_on_shard,
    scan_row_keys,
)
from rlj_om.maintenance.steps.jobs import (
    ProgressCounter,
)
from rlj_om.read.seen import SeenKeys
from rlj_om.wire.effects import Op


class SearchState(NamedTuple):
    """The number of rows in a RediSearch index, with figures that any write to the table would change."""

    rows: int
    highest_document_id: int
    is_indexing: int
    log_position: bytes | None  # where the table's change log stands


def read_state(store: Store) -> Op[SearchState | None]:
    """Return the state of the RediSearch index, or None if the table has none or it is gone."""
    if not store.all_rows_index:  # the name of the RediSearch index of every row, which is empty on plain Redis
        return None
    info = yield from search_index.index_info(store.server, store.all_rows_index)
    [position] = yield from run_on_shard(store.shards[0], [("HGET", store.home_prefix + keys.META, "log")])
    if not info:
        return None
    return SearchState(int(info[b"num_docs"]), int(info[b"max_doc_id"]), int(info[b"indexing"]), position)


def fault(store: Store, before: SearchState | None, scanned: int | None) -> Op[str | None]:
    """Say what is wrong with the index, or return None.

    `before` is its state before a scan that met `scanned` rows. If that is None, the counts are not compared.
    """
    if not store.all_rows_index:
        return None
    after = yield from read_state(store)
    if after is None:
        return "is missing"
    if after != before or after.is_indexing or scanned is None:  # the counts may then rightly differ
        return None
    count = scanned if scanned == after.rows else (yield from _count_rows(store))  # a scan may repeat some rows
    return None if count == after.rows else f"has {after.rows:,} rows, but there are {count:,}"


def _count_rows(store: Store) -> Op[int]:
    """Return the number of rows, counting each once however often a scan gives it."""
    with closing(SeenKeys(in_memory=0)) as seen:  # it keeps the keys in a temporary file
        counter = ProgressCounter(None, "")

        def count(shard: Shard, row_keys: list[str]) -> Op[None]:
            counter.add(len(seen.only_new(row_keys, row_keys)))
            yield from ()

        yield from scan_row_keys(store, count)
    return counter.count
