"""Walks what is physically stored, trusting no index. A walk is no snapshot, and may repeat an item.

Each step confirms the table's record, so a job stops once another process has migrated or converted the table.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from rlj_om.backends import keys
from rlj_om.backends.commands import Commands, chunks
from rlj_om.backends.store import Shard, Store
from rlj_om.errors import ServerError, UnreachableError
from rlj_om.schema.document import EXPIRES, Doc
from rlj_om.scripts import sources
from rlj_om.scripts.calls import ask, flattened, run_commands
from rlj_om.wire.effects import Op, Packed
from rlj_om.wire.server import Call, Server

T = TypeVar("T")
STEP = 500
Command = Sequence[Any]

_STEP_BYTES = 200_000


class Pace:
    """How many rows to take in the next step, so that it is short however large they are."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.size = min(most, 4)

    def saw(self, texts: Sequence[bytes | None]) -> None:
        fitting = _STEP_BYTES * (len(texts) or 1) // (sum(map(len, filter(None, texts))) + 1)
        self.size = max(1, min(self.most, 16 * self.size, fitting))


def current(shard: Shard) -> Command:
    """The command that stops a script if the shard's record has changed."""
    return ("EXPECT", shard.store.record.version or "", "HGET", shard.prefix + keys.META, "version")


def run_on(shard: Shard, commands: Iterable[Command], write: bool = False) -> Op[list[Any]]:
    return run_commands(shard.store.server, shard.prefix, [current(shard), *commands], write)


def where_allowed(op: Op[T]) -> Op[T | None]:
    """For keys outside a table's own. None for a user whose rights end there."""
    try:
        return (yield from op)
    except UnreachableError:
        raise
    except ServerError:
        return None


def run_where_allowed(server: Server, home: str, command: Command, write: bool = False) -> Op[Any]:
    return ((yield from where_allowed(run_commands(server, home, [command], write))) or [None])[0]


def applying(shard: Shard, commands: Commands, *conditions: Command) -> Call:
    """The call that runs a store's commands, if the record is current and each EXPECT of `conditions` holds."""
    return Call(sources.COPY, shard.prefix, [*flattened([current(shard), *conditions]), Packed.of(commands.flat())])


def apply(shard: Shard, commands: Commands, *conditions: Command) -> Op[None]:
    yield from ask(shard.store.server, applying(shard, commands, *conditions))


def _send_ahead(shard: Shard, *commands: Command) -> Op[Call]:
    """As `run_on`, without waiting, so that the server reads the next page while we work on this one."""
    args = flattened([current(shard), *commands])
    yield from shard.store.server.start(call := Call(sources.INSPECT, shard.prefix, args, brief=False))
    return call


def _walk(shard: Shard, command: Command, options: Command, take: Callable[[list[bytes]], Op[Any]]) -> Op[None]:
    cursor, issuer, pace = b"0", None, Pace(STEP)

    def send() -> Op[Call]:
        count = STEP if command[0] == "SCAN" else pace.size
        return _send_ahead(shard, ("PROCESS",), (*command, cursor, "COUNT", count, *options))

    call: Call | None = yield from send()
    while call:
        process, (following, items) = (yield from ask(shard.store.server, call))[1]
        restarted = cursor != b"0" and process != issuer  # after a restart or a failover, a cursor would skip items
        cursor, issuer = b"0" if restarted else following, process
        pace.saw(items)
        call = (yield from send()) if restarted or cursor != b"0" else None
        if items and not restarted:
            yield from take(items)


def starting_with(start: str) -> str:
    """The pattern for SCAN."""
    return re.sub(r"([\\*?\[\]])", r"\\\1", start) + "*"


def scan_keys(shard: Shard, start: str, kind: str | None, take: Callable[[list[bytes]], Op[Any]]) -> Op[None]:
    """The keys, of one type or of any, that begin with `start`. It walks all of the node's keys."""
    return _walk(shard, ("SCAN",), ("MATCH", starting_with(start), *(("TYPE", kind) if kind else ())), take)


def scan_items(shard: Shard, command: str, name: str, take: Callable[[dict[str, bytes]], Op[Any]]) -> Op[None]:
    """A hash's fields and values with HSCAN, or a sorted set's members and scores with ZSCAN."""
    return _walk(shard, (command, shard.prefix + name), (), lambda items: take(paired(items)))


def paired(items: list[bytes]) -> dict[str, bytes]:
    return dict(zip(map(bytes.decode, items[::2]), items[1::2], strict=True))


def fetch_rows(shard: Shard, row_keys: Sequence[str]) -> Op[dict[str, Doc]]:
    """Those of the rows that exist."""
    rows: dict[str, Doc] = {}
    for chunk in chunks(row_keys, STEP):
        [texts] = yield from run_on(shard, [shard.store.fetching(shard, chunk)])
        rows |= {key: Doc(text) for key, text in zip(chunk, texts, strict=True) if text}
    return rows


def timing(shard: Shard, row_keys: Sequence[str]) -> list[Command]:
    """Where a row is a key, another library can set or clear its time to live without saying so in the row."""
    store = shard.store
    return [("DEADLINES", *[store.head + key + store.tail for key in row_keys])] if store.expires_natively else []


def fetch_timed(shard: Shard, row_keys: Sequence[str]) -> Op[dict[str, tuple[Doc, int]]]:
    """As `fetch_rows`, each with the time at which it expires, whoever set that, or -1."""
    rows = {}
    for chunk in chunks(row_keys, STEP):
        texts, *times = yield from run_on(shard, [shard.store.fetching(shard, chunk), *timing(shard, chunk)])
        for number, (key, doc) in enumerate(zip(chunk, map(Doc, texts), strict=True)):
            if doc.text:
                rows[key] = (doc, times[0][number] if times else doc.deadline or -1)
    return rows


def scan_row_keys(store: Store, take: Callable[[Shard, list[str]], Op[Any]]) -> Op[None]:
    if not store.row_type:
        return scan_rows(store, lambda shard, rows: take(shard, list(rows)))

    def named(found: list[bytes]) -> Op[Any]:
        names = [name.decode(errors="replace") for name in found]
        if own := [name.removeprefix(store.head) for name in names if not name.startswith(store.record.nested)]:
            yield from take(store.shards[0], [name.removesuffix(store.tail) for name in own])

    return scan_keys(store.shards[0], store.head, store.row_type, named)


def scan_rows(store: Store, take: Callable[[Shard, dict[str, Doc]], Op[Any]], timed: bool = False) -> Op[None]:
    """With `timed`, each document is given the deadline that its key has, whoever set that."""
    pace, asked = Pace(STEP), list[tuple[list[str], Call]]()

    def receive() -> Op[None]:
        row_keys, call = asked.pop(0)
        texts, *times = (yield from ask(store.server, call))[1]
        pace.saw(texts)
        rows = {key: Doc(text) for key, text in zip(row_keys, texts, strict=True) if text}
        for key, deadline in zip(row_keys, *times, strict=True) if times else ():
            if (doc := rows.get(key)) and deadline not in (-2, doc.deadline or -1) and doc.data:
                rows[key] = store.edited(doc, {EXPIRES: deadline} if deadline > 0 else {}, EXPIRES)
        yield from take(store.shards[0], rows)

    def fetch(shard: Shard, row_keys: list[str]) -> Op[None]:
        while row_keys:
            chunk, row_keys = row_keys[: pace.size], row_keys[pace.size :]
            times = timing(shard, chunk) if timed else []
            asked.append((chunk, (yield from _send_ahead(shard, store.fetching(shard, chunk), *times))))
            if len(asked) > 1:
                yield from receive()

    def walk(shard: Shard) -> Op[None]:
        return scan_items(shard, "HSCAN", keys.ROWS, lambda rows: take(shard, {k: Doc(v) for k, v in rows.items()}))

    for shard in store.shards:
        yield from scan_row_keys(store, fetch) if store.row_type else walk(shard)
    if asked:
        yield from receive()


def remove_keys(shard: Shard, start: str, kind: str | None) -> Op[None]:
    """Removes the shard's keys, of one type or of any, whose names go on with `start`."""
    return scan_keys(shard, shard.prefix + start, kind, lambda names: run_on(shard, [("UNLINK", *names)], write=True))
