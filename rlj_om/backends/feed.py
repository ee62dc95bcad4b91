"""Names the keys of a table's feed, and gives the commands that add a write's changes to it.

A feed is one stream. On a cluster each partition has its own, since a script reaches only one slot.
"""

from collections.abc import Iterable

from rlj_om.backends.commands import Change, Commands
from rlj_om.backends.store import Shard, Store
from rlj_om.scripts.constants import CONSUMERS, FEED, FEED_EXPIRING

KEYS = (FEED, FEED_EXPIRING, CONSUMERS)  # after the prefix of a shard in `places`, or of the table's home


def places(store: Store) -> list[Shard]:
    """Return the shards that hold the feed's streams."""
    return store.shards if store.server.cluster else [store.home_shard]


def prefix_for(shard: Shard) -> str:
    """Return how the keys of the stream start that gets a shard's changes."""
    return shard.prefix if shard.store.server.cluster else shard.store.home


def joins_partitions(store: Store) -> bool:
    """Tell whether a row can move between partitions that share a stream. The move must be one entry there."""
    return store.scattered and not store.server.cluster


def add_entries(shard: Shard, changes: Iterable[Change], commands: Commands) -> None:
    """Add the commands that append these changes to the feed, one entry for each."""
    stream = prefix_for(shard) + FEED
    for key, old, new in changes:
        old_text, new_text = old.text if old else b"", new.text if new else b""
        if old_text != new_text:
            commands.add("XADD", stream, "*", "key", key).extend(("old", old_text, "new", new_text))
