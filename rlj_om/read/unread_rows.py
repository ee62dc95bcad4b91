"""Confirms that the rows behind a count or a sum have not expired; see lua/search/unread_rows.lua.

An `Op[T]` is a generator that yields its I/O for a sync or async driver to do, and returns a T.
"""

from typing import Any

from rlj_om.backends.store import Shard
from rlj_om.read import deadline_watch
from rlj_om.scripts import sources
from rlj_om.scripts.calls import run_script
from rlj_om.scripts.read_protocol import ConfirmArguments, ConfirmReply, UnreadRows, encode
from rlj_om.wire.effects import Op
from rlj_om.wire.server import ScriptCall


def are_there(shard: Shard, reported: list[Any] | None) -> Op[bool]:
    """Tell whether none of the rows that a script has `reported` as unread had expired when it ran.

    The table's deadline watch can say so at once of the rows that this library wrote. Asking it also keeps it up.
    """
    if not reported:
        return True
    unread = UnreadRows._make(reported)
    if unread.are_all_ours:
        is_sure = yield from deadline_watch.finds_every_row(shard, unread)
        return is_sure or (yield from _confirm(shard, unread.unconfirmed))
    # The watch comes second, since it makes Redis remove expired rows, which RediSearch would then no longer name.
    is_confirmed = yield from _confirm(shard, unread.unconfirmed)
    yield from deadline_watch.finds_every_row(shard, unread)
    return is_confirmed


def _confirm(shard: Shard, unconfirmed: bytes | None) -> Op[bool]:
    """Tell, in short steps, whether the rows that a script had no time to confirm are all there.

    A row that is there now had not expired when it was counted. One that we have deleted since is no longer listed.

    `unconfirmed` is the script's own JSON that names those rows. Each call checks some, and gives back the rest.
    """
    while unconfirmed:
        arguments = ConfirmArguments(encode(shard.wire), unconfirmed)
        call = ScriptCall(sources.CONFIRM, shard.prefix, arguments, brief=False)
        reply = ConfirmReply._make((yield from run_script(shard.store.server, call)))
        if not reply.are_there:
            return False
        unconfirmed = reply.unconfirmed
    return True
