"""Confirms that the rows behind a count or a sum have not expired; see lua/search/unread_rows.lua.

An `Op[T]` is a generator that yields its I/O for a sync or async driver to do, and returns a T.
"""

from rlj_om.backends.store import Shard
from rlj_om.scripts import sources
from rlj_om.scripts.calls import run_script
from rlj_om.scripts.read_protocol import ConfirmArguments, ConfirmReply, encode
from rlj_om.wire.effects import Op
from rlj_om.wire.server import ScriptCall


def are_there(shard: Shard, unconfirmed: bytes | None) -> Op[bool]:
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
