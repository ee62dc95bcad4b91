"""Marks the tables of a restore that has not ended, so that it can be run again wherever it was stopped.

Tables are opened one by one. The mark tells one that this restore has filled and opened from one that is in its way.
"""

from collections import defaultdict
from collections.abc import Iterable

from rlj_om.backends import keys
from rlj_om.backends.store import Store
from rlj_om.scripts.calls import run_commands
from rlj_om.wire.effects import Op
from rlj_om.wire.server import Server

_FIELD = "restoring"  # of the hash that holds the table's record
_ORIGIN = "restored"  # has the same mark, and stays after the restore has ended


def put(store: Store, mark: str) -> Op[None]:
    """Mark the table as being restored from the dump that `mark` names."""
    marking = ("HSET", store.home_prefix + keys.META, _FIELD, mark, _ORIGIN, mark)
    yield from run_commands(store.server, store.home_prefix, [marking], write=True)


def is_restored(store: Store, mark: str) -> Op[bool]:
    """Return whether an unfinished restore with this mark has filled the table and opened it."""
    return _has_mark(store, _FIELD, mark)


def came_from(store: Store, mark: str) -> Op[bool]:
    """Return whether a restore with this mark filled and opened the table, even one that ended long ago."""
    return _has_mark(store, _ORIGIN, mark)


def _has_mark(store: Store, field: str, mark: str) -> Op[bool]:
    """Return whether the table is open, and has the mark in this field of its metadata hash."""
    if store.record.closed_for:
        return False
    [found] = yield from run_commands(store.server, store.home_prefix, [("HGET", store.home_prefix + keys.META, field)])
    return bool(found == mark.encode())


def clear(server: Server, prefixes: Iterable[str]) -> Op[None]:
    """End the restore, by removing the tables' marks.

    Records share a slot, unless their prefixes have hash tags, so this is one atomic step.
    """
    by_slot: dict[int, list[str]] = defaultdict(list)
    for home in (keys.home(prefix, server.cluster) for prefix in prefixes):
        by_slot[server.slot(home)].append(home)
    for homes in by_slot.values():
        yield from run_commands(server, homes[0], [("HDEL", home + keys.META, _FIELD) for home in homes], write=True)
