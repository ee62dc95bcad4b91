"""Notices a row that another library has changed in place, which leaves no entry in the change log.

RediSearch numbers a row anew whenever anyone stores it. So the highest number may rise only by as much as the logged
writes account for. A deleted row shows in the number of rows instead; see `scripts/lua/log/follow.lua`.
"""

from collections.abc import Iterator

from rlj_om.backends.search.hash_rows import HashStore
from rlj_om.follower.log import ShardChanges


def _logged_writes(changes: ShardChanges) -> Iterator[tuple[bytes, bytes]]:
    """Yield each logged write's document before and after, newest first. Where there was no row, it is empty.

    The log has only the document before, so the one after is what the row's next write found, or what it has now.
    """
    later = dict(changes.rows)
    for key, old in reversed(changes.old_rows):
        yield old, later[key] or b""
        later[key] = old


def _numbers_used(changes: ShardChanges) -> int:
    """Return how many times the logged writes have had RediSearch number a row.

    It must never be too high, or another library's write could hide in the difference. Too low only costs a reload.
    """
    store = changes.shard.store
    stored = [(old, new) for old, new in _logged_writes(changes) if new]
    if not isinstance(store, HashStore):
        return len(stored)
    # A hash is written by an HDEL and then an HSET. The HDEL counts only if it removes something.
    return len(stored) + sum(store.removes_members(old, new) for old, new in stored if old)


def has_unlogged_writes(index_version: int | None, changes: ShardChanges) -> bool:
    """Tell whether a shard's rows were stored more often than the log says, since its index had this version.

    An index's version is the highest number that it has given a row, or None on a backend with no RediSearch.
    """
    if index_version is None or changes.index_version is None:
        return False
    rise = changes.index_version - index_version  # negative if the index has been built anew
    return not 0 <= rise <= _numbers_used(changes)
