"""Reads one row with no script: the row and the version of its table's record, as two commands sent together."""

from weakref import WeakSet

from rlj_om.backends.store import Shard
from rlj_om.schema.records.document import Doc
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
    # A version only rises. If it is still ours after the row was read, it was ours at that moment too.
    wanted_version, *read_version = shard.version_expectation
    node = store.server.owner(shard.prefix)
    version = Exchange(node, TextCommand(read_version))
    # Yielding an Exchange sends its command, after the one in `preceded_by`, and fills in `reply` or `error`.
    row = version.preceded_by = Exchange(node, TextCommand(command))
    yield version
    if version.error and failures.is_connection_failure(version.error):
        # It counts as a call's first attempt, so that the caller waits no longer for the server than with a script.
        call = ScriptCall(sources.INSPECT, shard.prefix, flatten_commands([read_version]))
        call.exchange = version
        yield from store.server.finish(call)
        return None
    if row.error and failures.code_of(row.error) == "NOPERM":  # a reader need only be allowed JSON.MGET
        leave_to_scripts(shard)
    if row.error or version.error or (version.reply or b"").decode() != wanted_version:
        return None
    text: bytes | None = row.reply
    if not text:
        # Until it is known whether the server evicts keys, a missing row may be an evicted one.
        return None if store.server.eviction.state == POLICY_UNKNOWN else b""
    doc = Doc(text)
    lacks_its_key = not store.is_indexed(doc) and store.key_of(doc.data) is None  # as another library's row may
    return None if lacks_its_key else text
