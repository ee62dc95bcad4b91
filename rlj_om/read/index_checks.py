"""Checks a shared table's RediSearch index beside a script, which saves the server half of a small read's time.

An `Op[T]` is a generator that yields its I/O for a sync or async driver to do, and returns a T. A `Shard` is one
partition of a table, and its `wire` is what a script is told of it.

A script that asks for FT.INFO itself must turn that long reply into Lua's tables. So it is told to assume the usual
case: the index is whole, and has as many rows as the sorted set of primary keys. The commands that prove this go in
the same MULTI. If they do not, the script is run again, and makes its own checks.
"""

from collections.abc import Callable

from rlj_om.backends.store import Shard
from rlj_om.catalog import direct_reads, search_index
from rlj_om.scripts.read_protocol import ShardWire
from rlj_om.wire.effects import Op
from rlj_om.wire.server import ScriptCall

_CALLS_AFTER_FAILURE = 50  # that make their own checks, since a wrong assumption wastes a whole script


def call_for(shard: Shard, make_call: Callable[[ShardWire], ScriptCall], check_eviction: bool) -> Op[ScriptCall]:
    """Return the call that `make_call` makes from the shard's wire. If it could be checked thus, it has its reply."""
    wire, server = shard.wire_for_one_script(check_eviction), shard.store.server
    is_plain_shared_table = wire.get("exclusive") is False and not ("hash_layout" in wire or "failures" in wire)
    if not is_plain_shared_table or check_eviction or not server.allows_multi:
        return make_call(wire)
    if shard.calls_before_index_is_assumed:
        shard.calls_before_index_is_assumed = max(shard.calls_before_index_is_assumed - 1, 0)
        return make_call(wire)
    assumes_answers = server.is_empty_search_sure
    call = make_call({**wire, "index_is_whole": True, "search_always_answers": assumes_answers})
    commands = [
        (b"FT.INFO", wire["search_index"]),
        (b"ZLEXCOUNT", shard.prefix + wire["key_set"], b"-", b"+"),
        call.command(eviction_state=server.eviction.state),
    ]
    exchange = yield from direct_reads.at_one_instant(shard, commands)
    if not exchange.error:
        info, listed_rows, reply = exchange.reply
        if isinstance(reply, Exception) or reply[0] != b"ok":  # which running it alone will explain or mend
            return make_call(wire)
        is_whole = search_index.rows_if_whole(server, info) == listed_rows
        if is_whole and (server.is_empty_search_sure or not assumes_answers):
            call.exchange, exchange.reply = exchange, reply
            return call
    shard.calls_before_index_is_assumed = _CALLS_AFTER_FAILURE
    return make_call(wire)
