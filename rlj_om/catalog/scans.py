"""Walks what is physically stored, trusting no index. A walk is no snapshot, and may repeat an item.

Each step confirms the table's record, so a job stops once another process has migrated or converted the table.
"""

from __future__ import annotations

import math
import re
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from rlj_om.backends import keys
from rlj_om.backends.commands import Commands, chunks
from rlj_om.backends.store import Shard, Store
from rlj_om.errors import ServerError, UnreachableError
from rlj_om.schema.records.document import EXPIRES, Doc
from rlj_om.schema.records.record import Index
from rlj_om.scripts import sources
from rlj_om.scripts.calls import flatten_commands, run_commands, run_script
from rlj_om.wire.effects import Op, PackedArguments
from rlj_om.wire.server import ScriptCall, Server

T = TypeVar("T")
ITEMS_PER_STEP = 500
Command = Sequence[Any]

_STEP_BYTES = 200_000
_NO_KEY = -2  # as PEXPIRETIME says it


def rows_that_fit(count: int, size: int, most: int, room: int = _STEP_BYTES) -> int:
    """Return how many rows, up to `most`, fit in `room` bytes, if `count` of them took `size` bytes."""
    return max(1, min(most, room * count // (size + 1)))


class StepSizer:
    """Chooses how many rows to take in the next step, so that it is short however large they are."""

    def __init__(self, most: int, first: int = 4) -> None:
        self.most = most
        self.size = min(most, first)

    def observe(self, texts: Sequence[bytes | None]) -> None:
        """Set the next step's size from the items that the last one gave."""
        self.size = rows_that_fit(len(texts) or 1, sum(map(len, filter(None, texts))), min(self.most, 16 * self.size))


def expect_current_record(shard: Shard) -> Command:
    """Return the command that stops a script if the shard's record has changed."""
    return ("EXPECT", *shard.version_expectation)


def run_on_shard(shard: Shard, commands: Iterable[Command], write: bool = False) -> Op[list[Any]]:
    """Run the commands in one script, if the shard's record is current, and return their replies."""
    return run_commands(shard.store.server, shard.prefix, [expect_current_record(shard), *commands], write)


def unless_refused(op: Op[T]) -> Op[T | None]:
    """Run an optional operation. Return None if the server refuses it, as for a user with limited rights."""
    try:
        return (yield from op)
    except UnreachableError:
        raise
    except ServerError:
        return None


def run_unless_refused(server: Server, home: str, command: Command, write: bool = False) -> Op[Any]:
    """Return one command's reply, or None if the server refuses it."""
    return ((yield from unless_refused(run_commands(server, home, [command], write))) or [None])[0]


def guarded_write_call(shard: Shard, commands: Commands, *conditions: Command) -> ScriptCall:
    """Return the call that runs a store's commands, if the record is current and each EXPECT condition holds."""
    return ScriptCall(
        sources.COPY,
        shard.prefix,
        [*flatten_commands([expect_current_record(shard), *conditions]), PackedArguments.of(commands.flat())],
    )


def write_guarded(shard: Shard, commands: Commands, *conditions: Command) -> Op[None]:
    """Run a store's commands, if the record is current and each EXPECT condition holds."""
    yield from run_script(shard.store.server, guarded_write_call(shard, commands, *conditions))


def start_on_shard(shard: Shard, commands: Iterable[Command]) -> Op[Op[list[Any]]]:
    """Send read commands as `run_on_shard` does, and return the operation that waits for their replies."""
    server = shard.store.server
    call = ScriptCall(
        sources.INSPECT, shard.prefix, flatten_commands([expect_current_record(shard), *commands]), brief=False
    )

    def replies() -> Op[list[Any]]:
        found: list[Any] = (yield from run_script(server, call))[1]
        return found

    yield from server.start(call)
    return replies()


class PendingCalls:
    """A queue of calls that have been sent and not yet finished. The server works on them while we make the next."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._rests: deque[Op[Any]] = deque()

    def __bool__(self) -> bool:
        return bool(self._rests)

    def add(self, rest: Op[Any]) -> Op[None]:
        """Queue the rest of a call, and finish the oldest ones if there are too many."""
        self._rests.append(rest)
        return self.finish(but=self._most)

    def finish(self, but: int = 0) -> Op[None]:
        """Finish the calls, oldest first, until only `but` are left."""
        while len(self._rests) > but:
            yield from self._rests.popleft()


def _walk(shard: Shard, step: Callable[[bytes], Command], take: Callable[..., Op[Any]]) -> Op[None]:
    """Follow a cursor to its end, one step ahead. `step` makes each command, and `take` gets the rest of its reply."""
    # PROCESS is our script's own command. It gives an id that changes when the server restarts.
    cursor, issuer = b"0", None
    asked: Op[list[Any]] | None = yield from start_on_shard(shard, [("PROCESS",), step(cursor)])
    while asked:
        process, (following, items, *more) = yield from asked
        restarted = cursor != b"0" and process != issuer  # after a restart or a failover, a cursor would skip items
        cursor, issuer = b"0" if restarted else following, process
        asked = (
            (yield from start_on_shard(shard, [("PROCESS",), step(cursor)])) if restarted or cursor != b"0" else None
        )
        if items and not restarted:
            yield from take(items, *more)


def prefix_pattern(start: str) -> str:
    """Return the SCAN pattern for the keys that begin with this text."""
    return re.sub(r"([\\*?\[\]])", r"\\\1", start) + "*"


def _scan_command(cursor: bytes, pattern: str, kind: str | None, count: int = ITEMS_PER_STEP) -> Command:
    return ("SCAN", cursor, "COUNT", count, "MATCH", pattern, *(("TYPE", kind) if kind else ()))


def find_keys(
    server: Server, home: str, pattern: str, kind: str, unless: tuple[str, ...] = (), among: float = math.inf
) -> Op[list[str]]:
    """Find keys of one type by pattern on the node that has `home`, leaving out those that start with any of `unless`.

    With `among`, return all the matches among about so many of the node's keys. Otherwise return the first found.
    """
    cursor, found, examined = b"0", list[str](), 0
    page_size, wants_only_first = 4 * ITEMS_PER_STEP, among == math.inf
    while True:
        [(cursor, names)] = yield from run_commands(server, home, [_scan_command(cursor, pattern, kind, page_size)])
        decoded = (name.decode(errors="replace") for name in names)
        found += [key for key in decoded if not key.startswith(unless)]
        examined += page_size
        if cursor == b"0" or examined >= among or (found and wants_only_first):
            return found


def scan_keys(shard: Shard, start: str, kind: str | None, take: Callable[[list[bytes]], Op[Any]]) -> Op[None]:
    """Give `take` the keys, of one type or of any, that begin with `start`. This walks all of the node's keys."""
    return _walk(shard, lambda cursor: _scan_command(cursor, prefix_pattern(start), kind), take)


def scan_items(shard: Shard, command: str, name: str, take: Callable[[dict[str, bytes]], Op[Any]]) -> Op[None]:
    """Give `take` a hash's fields and values with HSCAN, or a sorted set's members and scores with ZSCAN."""
    pace = StepSizer(ITEMS_PER_STEP)

    def page(items: list[bytes]) -> Op[Any]:
        pace.observe(items)
        return take(pairs_to_dict(items))

    return _walk(shard, lambda cursor: (command, shard.prefix + name, cursor, "COUNT", pace.size), page)


def scan_members(
    shard: Shard, name: str, span: tuple[bytes, bytes], pace: StepSizer, take: Callable[..., Op[Any]], *beside: Command
) -> Op[None]:
    """Walk a span of a sorted set whose scores are all 0, in order. This is quicker than ZSCAN.

    `take` gets each page, and the replies to `beside` from the same instant.
    """

    def ask_from(start: bytes) -> Op[Op[list[Any]]]:
        return start_on_shard(
            shard, [("ZRANGEBYLEX", shard.prefix + name, start, span[1], "LIMIT", 0, pace.size), *beside]
        )

    asked: Op[list[Any]] | None = yield from ask_from(span[0])
    while asked:
        members, *others = yield from asked
        more = len(members) == pace.size
        pace.observe(members)
        asked = (yield from ask_from(b"(" + members[-1])) if more else None
        yield from take(members, *others)


def pairs_to_dict(items: list[bytes]) -> dict[str, bytes]:
    """Turn a reply in which names and values alternate into a dict, with the names decoded."""
    return dict(zip(map(bytes.decode, items[::2]), items[1::2], strict=True))


def primary_key_set(store: Store) -> str:
    """Return the name of the sorted set of the table's primary keys."""
    return store.set_name(Index("order", (store.key_path,)))


def deadline_commands(shard: Shard, row_keys: Sequence[str]) -> list[Command]:
    """Return any command needed to read the rows' keys' deadlines, which another library can set or clear."""
    store = shard.store
    # DEADLINES is our script's own command, which gives each key's PEXPIRETIME. It is needed only where each row
    # is a key that Redis expires itself.
    return [("DEADLINES", *[store.location(shard, key) for key in row_keys])] if store.expires_natively else []


def deadline_of(doc: Doc, told: int = _NO_KEY) -> int | None:
    """Return when a row expires, whoever set that. `told` is its reply from `deadline_commands`, if any."""
    if told == _NO_KEY:  # the key says nothing, so the deadline stored in the document counts
        return doc.deadline
    return told if told > 0 else None


def _fetch(shard: Shard, row_keys: Sequence[str], timed: bool) -> Op[list[Any]]:
    """Return the rows' texts and, if `timed`, their keys' deadlines."""
    return run_on_shard(
        shard, [shard.store.fetch_rows_command(shard, row_keys), *(deadline_commands(shard, row_keys) if timed else ())]
    )


def fetch_with_deadlines(shard: Shard, row_keys: Sequence[str], timed: bool = True) -> Op[dict[str, tuple[Doc, int]]]:
    """Return the rows that exist, each with its deadline or -1. Without `timed`, that is the document's own."""
    rows = {}
    for chunk in chunks(row_keys, ITEMS_PER_STEP):
        for key, text, *told in zip(chunk, *(yield from _fetch(shard, chunk, timed)), strict=True):
            if text:
                doc = Doc(text)
                rows[key] = (doc, deadline_of(doc, *told) or -1)
    return rows


def fetch_rows(shard: Shard, row_keys: Sequence[str]) -> Op[dict[str, Doc]]:
    """Return the documents of the rows that exist, by key."""
    return {key: doc for key, (doc, _) in (yield from fetch_with_deadlines(shard, row_keys, timed=False)).items()}


def _row_keys(store: Store, names: list[bytes]) -> list[str | None]:
    """Return the primary key in each Redis key, or None for one that is not a row of this table."""
    # The record's `nested_prefixes` are those of other tables whose keys start with this one's prefix.
    start, end, nested = len(store.row_key_prefix), -len(store.row_key_suffix) or None, store.record.nested_prefixes
    texts = [name.decode(errors="replace") for name in names]
    return [
        text[start:end] if text.endswith(store.row_key_suffix) and not text.startswith(nested) else None
        for text in texts
    ]


def scan_row_keys(store: Store, take: Callable[[Shard, list[str]], Op[Any]]) -> Op[None]:
    """Give `take` the primary keys of all the table's rows, a page at a time."""
    if not store.row_type:  # the rows are the fields of a hash, not keys of their own
        return scan_rows(store, lambda shard, rows: take(shard, list(rows)))

    def named(names: list[bytes]) -> Op[Any]:
        if own := [key for key in _row_keys(store, names) if key is not None]:
            yield from take(store.shards[0], own)

    return scan_keys(store.shards[0], store.row_key_prefix, store.row_type, named)


def scan_rows(store: Store, take: Callable[[Shard, dict[str, Doc]], Op[Any]], timed: bool = False) -> Op[None]:
    """Give `take` all the table's rows, a page at a time. With `timed`, each document gets its key's deadline."""

    def in_hash(shard: Shard) -> Op[None]:
        return scan_items(shard, "HSCAN", keys.ROWS, lambda rows: take(shard, {k: Doc(v) for k, v in rows.items()}))

    for shard in store.shards:
        yield from _scan_keyed_rows(shard, take, timed) if store.row_type else in_hash(shard)


def _scan_keyed_rows(shard: Shard, take: Callable[[Shard, dict[str, Doc]], Op[Any]], timed: bool) -> Op[None]:
    """Walk a table whose rows are keys. The script that finds some keys also reads as many as fit in a step."""
    store, pace = shard.store, StepSizer(2 * ITEMS_PER_STEP)

    def step(cursor: bytes) -> Command:
        scanning = _scan_command(cursor, prefix_pattern(store.row_key_prefix), store.row_type)
        # Our script's own command runs the SCAN. It gives the cursor, the names, the documents of the first
        # `pace.size` names and, if `timed`, their deadlines.
        return ("SCANROWS", shard.packed, pace.size, int(timed), *scanning)

    def hand_on(row_keys: Sequence[str | None], texts: list[bytes | None], times: Sequence[int] = ()) -> Op[None]:
        """Give `take` the rows that exist, with the deadline in each document set to that of its key."""
        pace.observe(texts)
        rows = {key: Doc(text) for key, text in zip(row_keys, texts, strict=False) if text and key is not None}
        for key, told in zip(row_keys, times, strict=False):
            if key not in rows:
                continue
            doc = rows[key]
            deadline = deadline_of(doc, told)
            if deadline != doc.deadline and doc.data:
                rows[key] = store.edited(doc, {EXPIRES: deadline} if deadline else {}, without=EXPIRES)
        yield from take(shard, rows)

    def page(names: list[bytes], texts: list[bytes | None], times: list[int]) -> Op[None]:
        """Hand on the rows that came with a page of keys, and then fetch and hand on the page's other rows."""
        row_keys = _row_keys(store, names)
        yield from hand_on(row_keys, texts, times)
        rest = [key for key in row_keys[len(texts) :] if key is not None]
        while rest:
            chunk, rest = rest[: pace.size], rest[pace.size :]
            yield from hand_on(chunk, *(yield from _fetch(shard, chunk, timed)))

    return _walk(shard, step, page)


def remove_keys(shard: Shard, start: str, kind: str | None) -> Op[None]:
    """Removes the shard's keys, of one type or of any, whose names go on with `start`."""
    return scan_keys(
        shard, shard.prefix + start, kind, lambda names: run_on_shard(shard, [("UNLINK", *names)], write=True)
    )
