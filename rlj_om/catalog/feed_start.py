"""Prepares a new feed to report the expiry of rows and fields that are older than it is."""

from rlj_om.backends import expiring_fields, feed, keys
from rlj_om.backends.commands import Commands, DocChange, chunks
from rlj_om.backends.search.json_rows import parse_expiry_member
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog.scans import fetch_rows, run_on_shard, scan_items, scan_rows, write_guarded
from rlj_om.schema.records.document import Doc
from rlj_om.scripts.calls import Retryable
from rlj_om.wire.effects import Op

_ROWS_PER_STEP = 100


def copy_older_expiring_rows(store: Store) -> Op[None]:
    """Give each row that will expire, or lose a field, the copy from which that change is made, unless that is done.

    Writers keep those copies from the moment that the record has a feed, so this comes after that moment.
    """
    if not (store.record.feed_lifetime_ms and (store.expires_natively or store.record.shape.hashes)):
        return
    home = store.home_shard

    def copy_listed(members: dict[str, bytes]) -> Op[None]:
        return _copy_rows(home, [parse_expiry_member(member)[0] for member in members])

    def copy_expiring(shard: Shard, rows: dict[str, Doc]) -> Op[None]:
        return _copy_rows(shard, [key for key, doc in rows.items() if doc.deadline or doc.field_deadlines])

    [is_done] = yield from run_on_shard(home, [("HGET", home.prefix + keys.META, feed.COPIES_ARE_WHOLE)])
    if is_done:
        return
    if store.record.shape.hashes:  # nothing lists the older rows whose fields expire
        yield from scan_rows(store, copy_expiring)
    else:
        yield from scan_items(home, "ZSCAN", store.expiry, copy_listed)
    yield from run_on_shard(home, [("HSET", home.prefix + keys.META, feed.COPIES_ARE_WHOLE, 1)], write=True)


def _copy_rows(shard: Shard, row_keys: list[str]) -> Op[None]:
    """Copy these rows as they are now."""
    store, waiting = shard.store, chunks(row_keys, _ROWS_PER_STEP)
    while waiting:
        rows = yield from fetch_rows(shard, list(waiting[-1]))
        changes, commands = [DocChange(key, None, doc) for key, doc in rows.items()], Commands()
        if store.expires_natively:
            feed.copy_expiring_rows(shard.prefix, changes, commands)
        feed.copy_rows_with_expiring_fields(store.feed_prefix(shard), changes, commands)
        expiring_fields.list_rows(shard, changes, commands)
        names = store.fetch_rows_command(shard, list(rows))[2:]  # by which a script knows these rows
        unchanged = [
            ("EXPECT", doc.text, "ROW", name, shard.packed) for name, doc in zip(names, rows.values(), strict=True)
        ]
        try:
            yield from write_guarded(shard, commands, *unchanged)
        except Retryable:  # a row has changed. If the record has, the next read raises this again
            continue
        waiting.pop()
