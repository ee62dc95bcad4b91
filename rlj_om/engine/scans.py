"""Walks what is physically stored, trusting no index. A walk is no snapshot, and may repeat an item."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from rlj_om.backends import keys
from rlj_om.backends.search import SearchStore
from rlj_om.backends.store import Shard, Store, chunks
from rlj_om.engine.calls import run_commands
from rlj_om.schema.document import Doc
from rlj_om.wire.effects import Op
from rlj_om.wire.server import Server

STEP = 500


def _walk(
    server: Server,
    at: str,
    command: tuple[str, ...],
    options: tuple[str, ...],
    take: Callable[[list[bytes]], Op[Any]],
) -> Op[None]:
    cursor = b"0"
    while True:
        [(cursor, items)] = yield from run_commands(server, at, [(*command, cursor, "COUNT", STEP, *options)])
        if items:
            yield from take(items)
        if cursor == b"0":
            return


def scan_keys(server: Server, at: str, start: str, kind: str, take: Callable[[list[bytes]], Op[Any]]) -> Op[None]:
    """The keys of one type that begin with `start`. It walks all of the node's keys."""
    pattern = re.sub(r"([\\*?\[\]])", r"\\\1", start) + "*"
    return _walk(server, at, ("SCAN",), ("MATCH", pattern, "TYPE", kind), take)


def scan_items(shard: Shard, command: str, name: str, take: Callable[[dict[str, bytes]], Op[Any]]) -> Op[None]:
    """A hash's fields and values with HSCAN, or a sorted set's members and scores with ZSCAN."""
    return _walk(shard.store.server, shard.at, (command, shard.at + name), (), lambda items: take(paired(items)))


def paired(items: list[bytes]) -> dict[str, bytes]:
    return {name.decode(): value for name, value in zip(items[::2], items[1::2], strict=True)}


def fetch_rows(shard: Shard, row_keys: Sequence[str]) -> Op[dict[str, Doc]]:
    """Those of the rows that exist."""
    rows: dict[str, Doc] = {}
    for chunk in chunks(row_keys, STEP):
        [texts] = yield from run_commands(shard.store.server, shard.at, [shard.store.fetching(shard, chunk)])
        rows |= {key: Doc(text) for key, text in zip(chunk, texts, strict=True) if text}
    return rows


def scan_rows(store: Store, take: Callable[[Shard, dict[str, Doc]], Op[Any]]) -> Op[None]:
    for shard in store.shards:
        yield from _scan_shard(shard, take)


def _scan_shard(shard: Shard, take: Callable[[Shard, dict[str, Doc]], Op[Any]]) -> Op[None]:
    store = shard.store
    if not isinstance(store, SearchStore):
        return scan_items(shard, "HSCAN", keys.ROWS, lambda rows: take(shard, {k: Doc(v) for k, v in rows.items()}))

    def fetch(names: list[bytes]) -> Op[None]:
        row_keys = [name.decode().removeprefix(store.head).removesuffix(store.tail) for name in names]
        yield from take(shard, (yield from fetch_rows(shard, row_keys)))

    return scan_keys(store.server, shard.at, store.head, "ReJSON-RL", fetch)


def remove_keys(shard: Shard, start: str, kind: str) -> Op[None]:
    """Removes the shard's keys of one type whose names go on with `start`."""
    server = shard.store.server
    return scan_keys(
        server,
        shard.at,
        shard.at + start,
        kind,
        lambda names: run_commands(server, shard.at, [("UNLINK", *names)], True),
    )
