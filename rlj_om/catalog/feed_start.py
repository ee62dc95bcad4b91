"""Prepares a new feed to report the expiry of rows that are older than it is."""

from functools import partial

from rlj_om.backends import feed, keys
from rlj_om.backends.commands import Commands, DocChange
from rlj_om.backends.search.json_rows import SearchStore, parse_expiry_member
from rlj_om.backends.store import Store
from rlj_om.catalog.scans import fetch_rows, run_on_shard, scan_items, write_guarded
from rlj_om.scripts.calls import Retryable
from rlj_om.scripts.constants import FEED_EXPIRING
from rlj_om.wire.effects import Op

_ROWS_PER_STEP = 100


def copy_older_expiring_rows(store: Store) -> Op[None]:
    """Give each row that Redis will remove the copy from which its delete is made, unless that has been done.

    Writers keep those copies from the moment that the record has a feed, so this comes after that moment.
    """
    if not (store.record.feed and isinstance(store, SearchStore)):
        return
    [shard] = store.shards
    [is_done] = yield from run_on_shard(shard, [("HGET", shard.prefix + keys.META, feed.COPIES_ARE_WHOLE)])
    if not is_done:
        yield from scan_items(shard, "ZSCAN", store.expiry, partial(_copy_rows, store))
        yield from run_on_shard(shard, [("HSET", shard.prefix + keys.META, feed.COPIES_ARE_WHOLE, 1)], write=True)


def _copy_rows(store: SearchStore, members: dict[str, bytes]) -> Op[None]:
    """Copy the rows of these members of the set of deadlines, leaving out those that a writer has copied."""
    [shard] = store.shards
    # A member starts with its row's key. `FEED_EXPIRING` is the hash of copies, by row key.
    waiting = [parse_expiry_member(member)[0] for member in members]
    while row_keys := waiting[:_ROWS_PER_STEP]:
        [copies] = yield from run_on_shard(shard, [("HMGET", shard.prefix + FEED_EXPIRING, *row_keys)])
        rows = yield from fetch_rows(shard, [key for key, copy in zip(row_keys, copies, strict=True) if not copy])
        commands = Commands()
        feed.copy_expiring_rows(shard.prefix, [DocChange(key, None, doc) for key, doc in rows.items()], commands)
        unchanged = [store.expectation(shard, key, doc) for key, doc in rows.items()]
        try:
            yield from write_guarded(shard, commands, *unchanged)
        except Retryable:  # a row has changed. If the record has, the next read raises this again
            continue
        del waiting[:_ROWS_PER_STEP]
