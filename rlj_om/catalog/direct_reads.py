"""Reads with no script: one row beside the version of its table's record, or any commands at one instant."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

from rlj_om.backends.store import Shard, Store
from rlj_om.schema.records.document import OURS_MARK, Doc
from rlj_om.scripts import sources
from rlj_om.scripts.calls import flatten_commands
from rlj_om.wire import failures
from rlj_om.wire.effects import Exchange, Op, TextCommand
from rlj_om.wire.eviction import POLICY_UNKNOWN
from rlj_om.wire.server import ScriptCall

_NEED_A_SCRIPT: WeakSet[Shard] = WeakSet()


def leave_to_scripts(shard: Shard) -> None:
    """Read no more of a shard's rows directly, since a script would have to follow."""
    _NEED_A_SCRIPT.add(shard)


def read_row(shard: Shard, key: str) -> Op[bytes | None]:
    """Return a row's stored text, or b"" if there is no row, or None if it takes a script to tell.

    The text may have expired. A refusal is not raised here, since the script will meet it too.
    """
    store = shard.store
    command = store.read_row_command(shard, key)
    # "ROW" is no Redis command, but one that only our scripts know.
    if command[0] == "ROW" or shard in _NEED_A_SCRIPT:
        return None
    row = yield from before_version(shard, command)
    if row is None or row.error:
        if row and row.error and failures.code_of(row.error) == "NOPERM":  # a reader need only be allowed JSON.MGET
            leave_to_scripts(shard)
        return None
    text: bytes | None = row.reply
    if not text:
        # Until it is known whether the server evicts keys, a missing row may be an evicted one.
        return None if store.server.eviction.state == POLICY_UNKNOWN else b""
    return text if have_their_keys(store, [text]) else None


def before_version(shard: Shard, command: Sequence[Any]) -> Op[Exchange | None]:
    """Run one command that reads, and return its exchange, or None if the table's record has changed."""
    # A version only rises. If it is still ours after the command has run, it was ours at that moment too.
    node = shard.store.server.owner(shard.prefix)
    read, version = Exchange(node, TextCommand(command)), Exchange(node, TextCommand(shard.version_command))
    version.send_after(read)
    yield version  # which sends both commands, and fills in each one's `reply` or `error`
    if version.error:
        yield from _wait_if_unreachable(shard, version)
        return None
    return read if (version.reply or b"") == shard.version_reply else None


def have_their_keys(store: Store, texts: list[bytes]) -> bool:
    """Tell whether each document holds its primary key. Another library's may lack it, and a script then adds it."""
    if store.shares_rows:
        for text in texts:
            if OURS_MARK not in text and store.key_of(Doc(text).data) is None:
                return False
    return True


def at_one_instant(shard: Shard, commands: Sequence[Any]) -> Op[Exchange]:
    """Run commands that only read in one MULTI, and return the exchange. A refusal is left in it."""
    server = shard.store.server
    yield (exchange := Exchange.transaction(server.owner(shard.prefix), commands))
    if exchange.error:
        yield from _wait_if_unreachable(shard, exchange)
        refusal = exchange.preceded_by[0].error
        if refusal and (failures.code_of(refusal) == "NOPERM" or "unknown command" in str(refusal)):
            server.allows_multi = False
    return exchange


def _wait_if_unreachable(shard: Shard, failed: Exchange) -> Op[None]:
    """After a broken connection, wait for the server or give up, as if a script's first attempt had failed."""
    if failed.error and failures.is_connection_failure(failed.error):
        call = ScriptCall(sources.INSPECT, shard.prefix, flatten_commands([shard.version_command]))
        call.exchange = failed
        yield from shard.store.server.finish(call)
