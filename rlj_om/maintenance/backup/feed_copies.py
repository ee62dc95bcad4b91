"""Takes a table's feed and its consumers' positions into a dump, so that cursors stay valid.

A feed has one Redis stream for each of its `feed_shards`, and a cursor has a position in each stream.
`cursors.rank` turns a position or an entry's id into a pair of numbers that can be compared.
"""

from collections.abc import Callable, Sequence

import msgspec
from msgspec import Struct

from rlj_om.backends.store import Shard, Store
from rlj_om.catalog.scans import ITEMS_PER_STEP, StepSizer, expect_current_record, run_on_shard
from rlj_om.changes import cursors
from rlj_om.maintenance.feeds import positions_by_name
from rlj_om.plan.planner import shards_by_slot
from rlj_om.scripts.calls import Retryable, run_commands
from rlj_om.scripts.constants import CONSUMERS, FEED, FEED_TRIMMED, META
from rlj_om.wire.effects import Op


class FeedState(Struct):
    """A feed at the instant of a dump."""

    starts: list[str]  # for each stream, the id of the last entry that was trimmed away
    ends: list[str]  # and that of its last entry
    consumers: dict[str, str] = {}  # their cursors, by name
    entries: int = 0


class DumpedEntry(Struct):
    """A line of a dump that holds one entry of a feed."""

    stream: int
    id: str
    key: str
    rows: str


def page_number(table_number: int) -> int:
    """Return the number under which a dump has the pages of a table's feed. It is negative, and its own inverse."""
    return ~table_number


def read_states(stores: Sequence[Store]) -> Op[tuple[dict[Store, FeedState], dict[Shard, bytes]]]:
    """Return the state of each feed, and the position of every shard's change log at that same instant.

    One script for each cluster slot reads its logs' positions, its consumers, and the two ends of each of its streams.
    """
    states, positions = {}, {}
    asked: dict[int, list[tuple[Store, int, Shard]]] = {}
    for store in (store for store in stores if store.record.feed_lifetime_ms):
        unread = [cursors.START] * len(store.feed_shards)
        states[store] = FeedState(list(unread), list(unread))
        for stream, place in enumerate(store.feed_shards):
            asked.setdefault(place.slot, []).append((store, stream, place))
    if not states:
        return {}, {}
    # The consumers' slot goes first, so that no position is past the end of a stream that is read later.
    homes = {store.home_shard.slot: store.home_shard for store in states}
    shards = shards_by_slot(stores)
    for slot in dict.fromkeys([*homes, *shards]):
        consumed = [store for store in states if store.home_shard.slot == slot]
        logged, first = shards.get(slot, []), homes.get(slot) or shards[slot][0]
        commands = [expect_current_record(first), *(("HGET", shard.prefix + META, "log") for shard in logged)]
        commands += [("HGETALL", store.home_prefix + CONSUMERS) for store in consumed]
        for _, _, place in asked.get(slot, ()):
            commands.append(("HGET", place.prefix + META, FEED_TRIMMED))
            commands.append(("XREVRANGE", place.prefix + FEED, "+", "-", "COUNT", 1))
        # The first command only expects something, and gives no reply. The others' replies come in their order.
        replies = iter((yield from run_commands(first.store.server, first.prefix, commands)))
        positions.update({shard: next(replies) or b"0-0" for shard in logged})
        for store in consumed:
            states[store].consumers = positions_by_name(next(replies))
        for store, stream, _ in asked.get(slot, ()):
            start, last = (next(replies) or b"0-0").decode(), next(replies)
            states[store].starts[stream], states[store].ends[stream] = start, last[0][0].decode() if last else start
    return states, positions


def dump_entries(store: Store, state: FeedState, write: Callable[[list[bytes]], None]) -> Op[None]:
    """Write the entries that a feed had at the dump's instant, and count them in its state."""
    for stream, place in enumerate(store.feed_shards):
        reached, sizer, is_first = state.starts[stream], StepSizer(ITEMS_PER_STEP), True
        while cursors.rank(reached) < cursors.rank(state.ends[stream]):
            page = ("XRANGE", place.prefix + FEED, f"({reached}", state.ends[stream], "COUNT", sizer.size)
            trimmed, entries = yield from run_on_shard(place, [("HGET", place.prefix + META, FEED_TRIMMED), page])
            if trimmed and cursors.rank(trimmed.decode()) > cursors.rank(reached):  # their time has come meanwhile
                if not is_first:  # the dump would have a gap, so it starts over
                    raise Retryable("lost", place.prefix)
                reached = state.starts[stream] = trimmed.decode()
                continue
            if not entries:
                break
            lines = [
                msgspec.json.encode(DumpedEntry(stream, entry_id.decode(), *map(bytes.decode, fields)))
                for entry_id, fields in entries
            ]
            write(lines)
            sizer.observe(lines)
            reached, is_first, state.entries = entries[-1][0].decode(), False, state.entries + len(lines)
