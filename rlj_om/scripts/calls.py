"""Runs scripts, and turns the status that one stops with into an error."""

import time
from collections.abc import Iterable, Sequence
from typing import Any

from rlj_om.errors import SchemaError, ServerError, SnapshotError
from rlj_om.scripts import sources
from rlj_om.wire import eviction
from rlj_om.wire.effects import Op, Sleep
from rlj_om.wire.failures import remedy
from rlj_om.wire.server import MAX_WAIT_SECONDS, ScriptCall, Server


class Retryable(Exception):
    """A script stopped for a reason that the catalog can mend, after which the operation starts again."""

    def __init__(self, status: str, prefix: str, detail: str = "") -> None:
        self.status = status
        self.prefix = prefix  # how the keys of the shard start
        self.detail = detail


def run_script(server: Server, call: ScriptCall) -> Op[list[Any]]:
    """Run a script and return its reply, whose status is `ok` or `stale`. Raise an error for any other status.

    The script is run again while RediSearch is not ready, and after the client has checked the eviction policy for it.
    """
    deadline = 0.0
    if server.eviction.state and (call.checks_eviction or call.script is sources.RECORD):
        yield from check_eviction_policy(server, call.home)
    while True:
        reply: list[Any] = yield from server.finish(call)
        if reply[0] == b"ok" or reply[0] == b"stale":
            if call.checks_eviction:
                server.note_eviction_check_passed(server.slot(call.home))
            return reply
        status, key, detail = (item.decode(errors="replace") for item in reply)
        if status == "policy hidden":
            yield from check_eviction_policy(server, call.home)
            call.exchange = None
            continue
        if status != "wait":
            raise _error(server, status, key, detail)
        deadline = deadline or time.monotonic() + MAX_WAIT_SECONDS
        if time.monotonic() > deadline:
            raise SnapshotError(f"The RediSearch index of {key}* {detail}. Try again later.")
        yield Sleep(0.02)
        call.exchange = None


def check_eviction_policy(server: Server, home: str) -> Op[None]:
    """Raise if the node that has `home` could evict any key. This serves a server whose scripts cannot tell."""
    try:
        yield from server.eviction.check(server.owner(home))
    except ServerError:
        server.forget_eviction_checks()
        raise


def _error(server: Server, status: str, key: str, detail: str) -> Exception:
    """Make the exception for the status, key and detail that a script has stopped with."""
    if status == "wrongtype":
        return SchemaError(
            f"The key {key} holds a {detail}, which is the wrong type for it, so something else wrote it. "
            "Remove or rename that key, or give the model another key prefix. Nothing was changed."
        )
    if status == "evicts":
        server.forget_eviction_checks()
        return eviction.refusal(server, detail)
    if status == "evicted":
        return ServerError(
            f"The table at {key}* has lost {detail}, so Redis at {server} may be evicting keys. It does not tell "
            "this user its policy. Set maxmemory-policy to noeviction or a volatile-* policy, and restore a backup. "
            "If another program deleted the rows, allow this user INFO (+info), or run rlj_om.check(repair=True)."
        )
    if status == "refused":
        return ServerError(f"Redis at {server} refused a command on {key}: {detail}{remedy(detail)}")
    return Retryable(status, key, detail)


def flatten_commands(commands: Iterable[Sequence[Any]]) -> list[Any]:
    """Return the commands as one list, each after its length, as lua/maintenance/commands.lua takes them."""
    return [item for command in commands for item in (len(command), *command)]


def run_commands(server: Server, prefix: str, commands: Iterable[Sequence[Any]], write: bool = False) -> Op[list[Any]]:
    """Run commands at one instant, where the keys that start with `prefix` live, and return their replies."""
    reply = yield from run_script(
        server, ScriptCall(sources.ALTER if write else sources.INSPECT, prefix, flatten_commands(commands))
    )
    replies: list[Any] = reply[1]
    return replies


def record_server_time(server: Server, reply: Sequence[bytes]) -> int:
    """Set our copy of the server's clock from a reply to TIME, and return that time in milliseconds."""
    now = int(reply[0]) * 1000 + int(reply[1]) // 1000
    server.set_clock(now)
    return now


def read_server_time(server: Server, prefix: str) -> Op[int]:
    """Return the server's time in milliseconds. It is asked each time, since a clock can be set."""
    return record_server_time(server, *(yield from run_commands(server, prefix, [("TIME",)])))
