"""The upkeep of a table's feed: measuring it for `status`, and changing or removing it in a migration or a drop."""

from datetime import timedelta

from msgspec.structs import replace

from rlj_om.backends import feed
from rlj_om.backends.store import Store
from rlj_om.catalog.scans import run_on_shard
from rlj_om.changes import cursors
from rlj_om.schema.records.record import RetiredName, StoredField, TableRecord
from rlj_om.schema.tables.table import Table
from rlj_om.scripts.calls import read_server_time
from rlj_om.scripts.constants import CONSUMERS, FEED, FEED_TRIMMED, META, POSITION_OF
from rlj_om.wire.effects import Op, Sleep

_OVER_A_MILLISECOND = 0.002


def wanted_lifetime(table: Table, record: TableRecord, drop: bool) -> int:
    """Return the milliseconds for which a migration is to keep changes. Only `drop` may lose any."""
    # `table.feed` is the lifetime that the model asks for. 0 means no feed.
    return table.feed if drop else max(table.feed, record.feed_lifetime_ms)


def describe_steps(table: Table, record: TableRecord, drop: bool) -> list[str]:
    """Describe what a migration would do to the feed."""
    lifetime = wanted_lifetime(table, record, drop)
    if lifetime == record.feed_lifetime_ms:
        return []
    return [f"keep a feed of changes for {timedelta(milliseconds=lifetime)}" if lifetime else "drop the feed"]


def with_earlier_defaults(store: Store, fields: tuple[StoredField, ...]) -> Op[tuple[StoredField, ...]]:
    """Return a table's new fields, with a note of each default that they replace and the feed's rows may rely on."""
    before = {field.names: field.default for field in store.record.fields if field.default}
    replaced = {field.names for field in fields if before.get(field.names, field.default) != field.default}
    if not (store.record.feed_lifetime_ms and replaced):
        return fields
    now = yield from read_server_time(store.server, store.home_prefix)
    return tuple(
        replace(field, earlier_defaults=(*field.earlier_defaults, (now, before[field.names])))
        if field.names in replaced
        else field
        for field in fields
    )


def retired_names(store: Store, fields: tuple[StoredField, ...]) -> Op[tuple[RetiredName, ...]]:
    """Return a table's retired names, with those that it gives up by changing to these fields."""
    record, after = store.record, {field.names: field for field in fields}
    renamed = [old for old in record.fields if old.rename_stage and not after.get(old.names, old).rename_stage]
    # A name also leaves the list when a renaming starts, but then the list does not get shorter.
    forgotten = [old for old in record.fields if old.names not in after] if len(fields) < len(record.fields) else []
    if not (record.feed_lifetime_ms and (renamed or forgotten)):
        return record.retired_names
    now = yield from read_server_time(store.server, store.home_prefix)
    yield Sleep(_OVER_A_MILLISECOND)  # so that no entry with the name's next field has this time
    renamed.sort(key=lambda old: len(old.names))  # the path to an embedded field has its holder's new name
    return (
        *record.retired_names,
        *(RetiredName(now, (*old.names[:-1], old.earlier_names[-1]), old.names[-1]) for old in renamed),
        *(RetiredName(now, old.names) for old in forgotten),
    )


def remove(store: Store) -> Op[None]:
    """Remove the feed's entries, and its consumers' positions."""
    for place in dict.fromkeys([*store.feed_shards, store.home_shard]):
        unlink = ("UNLINK", *(place.prefix + name for name in feed.KEYS))
        forget = ("HDEL", place.prefix + META, FEED_TRIMMED, feed.COPIES_ARE_WHOLE)
        yield from run_on_shard(place, [unlink, forget], write=True)


def count_entries(store: Store) -> Op[int]:
    """Return the number of the feed's entries, each of which has a write's changes or a part of them."""
    total = 0
    for place in store.feed_shards:
        total += (yield from run_on_shard(place, [("XLEN", place.prefix + FEED)]))[0]
    return total


def memory(store: Store) -> Op[int]:
    """Estimate the bytes that the feed takes."""
    total = 0
    for place in store.feed_shards:
        sizes = yield from run_on_shard(place, [("MEMORY", "USAGE", place.prefix + name) for name in feed.KEYS])
        total += sum(filter(None, sizes))
    return total


def positions_by_name(hash_items: list[bytes]) -> dict[str, str]:
    """Return each consumer's cursor, from the fields and values of the hash of consumers."""
    pairs = zip(map(bytes.decode, hash_items[::2]), map(bytes.decode, hash_items[1::2]), strict=True)
    return {field.removeprefix(POSITION_OF): cursor for field, cursor in pairs if field.startswith(POSITION_OF)}


def consumer_lags(store: Store) -> Op[dict[str, float]]:
    """Return, for each consumer, the age in seconds of the oldest change that it has not acknowledged, or else 0."""
    [items] = yield from run_on_shard(store.home_shard, [("HGETALL", store.home_prefix + CONSUMERS)])
    lags = {}
    for name, cursor in sorted(positions_by_name(items).items()):
        # A cursor has a position in each of the feed's streams. An entry's id starts with its time in milliseconds.
        waiting = []
        for place, position in zip(store.feed_shards, cursors.positions_in(cursor), strict=False):
            first = ("XRANGE", place.prefix + FEED, cursors.range_start(position), "+", "COUNT", 1)
            [entries] = yield from run_on_shard(place, [first])
            waiting += [cursors.rank(entry_id.decode())[0] for entry_id, _ in entries]
        now = yield from read_server_time(store.server, store.home_prefix)
        lags[name] = max(now - min(waiting), 1) / 1000 if waiting else 0.0
    return lags
