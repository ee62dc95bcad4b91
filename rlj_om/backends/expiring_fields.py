"""Keeps track of a HashModel's fields that will expire, so that a sweep can clear them away and tell the feed."""

from rlj_om.backends import feed
from rlj_om.backends.buckets import BucketStore
from rlj_om.backends.commands import Commands, DocChange
from rlj_om.backends.store import Shard, Store


def set_name(store: Store) -> str:
    """Return the name of the sorted set that lists rows by the first deadline of their fields."""
    return store.expiry + ":fields"


def are_swept(store: Store) -> bool:
    """Tell whether an expired field leaves work for a sweep: a value to remove, or a change to put in the feed."""
    return bool(store.record.shape.hashes and (store.record.feed_lifetime_ms or not store.expires_natively))


def list_rows(shard: Shard, changes: list[DocChange], commands: Commands) -> None:
    """Add the commands that keep the sorted set of the fields' deadlines."""
    for key, old, new in changes:
        if new and (deadlines := new.field_deadlines):
            commands.add("ZADD", shard.prefix + set_name(shard.store)).extend((str(min(deadlines.values())), key))
        elif old and old.field_deadlines:
            commands.add("ZREM", shard.prefix + set_name(shard.store)).append(key)


def track(shard: Shard, changes: list[DocChange], commands: Commands) -> None:
    """Add all that these changes need for their fields' deadlines. Call it before adding the feed's own entries."""
    store, record = shard.store, shard.store.record
    if not are_swept(store):
        return
    list_rows(shard, changes, commands)
    if record.feed_lifetime_ms and not record.converting_to:  # both backends use the same copies
        if not record.closed_for:  # rows that a restore writes are no changes
            feed.add_updates_of_expired_fields(store.feed_prefix(shard), changes, commands)
        feed.copy_rows_with_expiring_fields(store.feed_prefix(shard), changes, commands)


class BucketStoreWithExpiringFields(BucketStore):
    """A HashModel's table on `buckets`."""

    def write(self, shard: Shard, changes: list[DocChange], commands: Commands) -> None:
        """Add all the commands for these changes, after those for their fields' deadlines."""
        track(shard, changes, commands)
        super().write(shard, changes, commands)
