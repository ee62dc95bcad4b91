"""Creating, awaiting and dropping RediSearch indexes, and finding the rows that they cannot hold."""

import os

from rlj_om.backends.search import SearchStore
from rlj_om.backends.store import Shard
from rlj_om.engine.calls import direct, run_commands
from rlj_om.engine.scans import scan_rows
from rlj_om.errors import SchemaError, ServerError
from rlj_om.schema.document import Doc
from rlj_om.wire.effects import Op, Sleep
from rlj_om.wire.server import Server

_NOT_A_VERDICT = ("OOM", "READONLY", "BUSY", "LOADING", "MASTERDOWN")


def probe(server: Server, prefix: str) -> Op[str | None]:
    """Why the search backend cannot be used, or None. Versions and module lists mislead, so it is tried."""
    if server.cluster or server.seed.db:
        return "search needs database 0 of a server that is not a cluster"
    name = f"{prefix}rlj:probe:{os.urandom(4).hex()}"
    schema = ("SCHEMA", "$.a", "AS", "a", "TAG", "CASESENSITIVE", "INDEXEMPTY", "INDEXMISSING")
    made = yield from direct(server, "FT.CREATE", name, "ON", "JSON", "PREFIX", 1, name, "SKIPINITIALSCAN", *schema)
    if made.error:
        if getattr(made.error, "status_code", None) in _NOT_A_VERDICT:
            raise server.explain(server.seed, made.error, prefix, unsure=False)
        return str(made.error).partition(", with args")[0]
    query = (
        "FT.AGGREGATE",
        name,
        "ismissing(@a)",
        "LOAD",
        1,
        "@__key",
        "WITHCURSOR",
        "TIMEOUT",
        0,
        "DIALECT",
        2,
    )
    try:
        yield from run_commands(server, prefix, [query, ("FT.INFO", name), ("JSON.MGET", name, ".")])
    except ServerError as error:
        return str(error)
    finally:
        yield from drop(server, name)
    return None


def create(store: SearchStore, name: str) -> Op[None]:
    """Creates the index if it is missing, and waits until it holds the rows that were there before."""
    made = yield from direct(store.server, *store.creation(name))
    if made.error and "already exists" not in str(made.error):
        raise store.server.explain(store.server.seed, made.error, store.home, unsure=False)
    pause = 0.001
    while (yield from figure(store, name, b"indexing")):
        yield Sleep(pause := min(pause * 1.5, 0.1))


def figure(store: SearchStore, name: str, which: bytes) -> Op[int]:
    [info] = yield from run_commands(store.server, store.home, [("FT.INFO", name)])
    return int(info[info.index(which) + 1])


def exists(store: SearchStore) -> Op[bool]:
    return (yield from direct(store.server, "FT.INFO", store.record.search)).error is None


def drop(server: Server, name: str) -> Op[None]:
    """The rows stay. An index that is gone already is no error."""
    yield from direct(server, "FT.DROPINDEX", name)


def refuse_dropped_rows(store: SearchStore) -> Op[None]:
    def inspect(shard: Shard, rows: dict[str, Doc]) -> Op[None]:
        for key, doc in rows.items():
            if path := store.unindexable(doc.text):
                raise SchemaError(
                    f"The row at {store.location(shard, key)} holds a value of the wrong type in "
                    f"{store.name}.{path}, so RediSearch leaves it out of every query. Save it again, delete "
                    "it, or run rlj_om.check(repair=True)."
                )
        yield from ()

    yield from scan_rows(store, inspect)
