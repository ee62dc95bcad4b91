"""Reads what has been committed to some shards since given positions in their change logs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from rlj_om.backends.store import Shard
from rlj_om.scripts import sources
from rlj_om.scripts.calls import run_script
from rlj_om.wire.effects import Op
from rlj_om.wire.server import ScriptCall, Server

Position = bytes  # the id of an entry in a shard's change log, as in `Snapshot.positions`


class ShardChanges(NamedTuple):
    """What some commits have done to one shard.

    The documents are as stored. On `buckets` one may have expired, and a row's expiry is no commit until it is swept.
    """

    shard: Shard
    position: Position  # that of the last of those commits
    old_rows: Sequence[tuple[str, bytes]] = ()  # each changed key and its document before, or b"", in commit order
    rows: Mapping[str, bytes | None] = {}  # for each of those keys its document now, or None if there is none
    is_current: bool = True  # False if more commits are waiting, so `rows` are newer than `position`
    has_gap: bool = False  # some commits are unknown or were undone, so anything may have changed
    has_new_record: bool = False  # it also has a gap, and this shard will tell nothing more
    clock: int = 0  # the server's time, in milliseconds
    index_version: int | None = None  # of a cached table on `search`. It rises whenever anyone stores a row


def _wire(shard: Shard, since: Position | None) -> dict[str, Any]:
    """Return what the script is told of a shard. A cached one is also audited, since other libraries log nothing."""
    wire = shard.wire
    if shard.store.has_copy and shard.store.shares_rows:
        wire = shard.wire_for_reading() | {"exclusive": True}
    return wire | {"after": since.decode()} if since else wire


def _parse(shard: Shard, since: Position | None, result: list[Any], clock: int) -> ShardChanges:
    """Turn the script's result for one shard into its changes."""
    if result[0] == b"outdated":
        return ShardChanges(shard, since or b"", has_gap=True, has_new_record=True)
    if result[0] == b"lost":
        return ShardChanges(shard, result[1], has_gap=True)
    _, position, is_current, items, health, is_index_damaged, index_version, keys, docs = result
    shard.remember_index_health(health)
    if is_index_damaged:
        shard.note_unlogged_writes()
    old_rows = list(zip(map(bytes.decode, items[::2]), items[1::2], strict=True))
    rows = dict(zip(map(bytes.decode, keys), docs, strict=True))
    return ShardChanges(shard, position, old_rows, rows, bool(is_current), clock=clock, index_version=index_version)


def read_changes(
    server: Server, wanted: Sequence[tuple[Shard, Position | None]], distrust_resends: bool = False
) -> Op[list[ShardChanges]]:
    """Return each shard's changes since its position, in the order given. With None, only its position is told.

    It takes one round trip, and the shards of one slot are read at one instant. With `distrust_resends`, a call
    that had to be sent again counts as a gap, since a failover may have undone writes that were seen meanwhile.
    """
    by_slot: dict[int, list[int]] = defaultdict(list)
    for number, (shard, _) in enumerate(wanted):
        by_slot[shard.slot].append(number)
    calls = []
    for numbers in by_slot.values():
        asked = [wanted[number] for number in numbers]
        wires = [_wire(shard, since) for shard, since in asked]
        calls.append(ScriptCall(sources.FOLLOW, asked[0][0].prefix, [msgspec.json.encode(wires)]))
    for call in calls:
        yield from server.start(call)
    found = {}
    for numbers, call in zip(by_slot.values(), calls, strict=True):
        first_sending = call.exchange
        _, clock, results = yield from run_script(server, call)
        server.set_clock(clock)
        for number, result in zip(numbers, results, strict=True):
            found[number] = _parse(*wanted[number], result, clock)
            if distrust_resends and call.exchange is not first_sending:
                found[number] = found[number]._replace(has_gap=True)
    return [found[number] for number in range(len(wanted))]
