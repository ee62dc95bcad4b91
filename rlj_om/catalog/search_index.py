"""Creating, awaiting and dropping RediSearch indexes, and finding the rows that they cannot hold."""

from __future__ import annotations

import os
from typing import Any

from rlj_om.backends.search.hash_rows import companion_indexes
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog.scans import run_on_shard, scan_rows
from rlj_om.errors import SchemaError, ServerError, UnreachableError
from rlj_om.schema.records.document import Doc
from rlj_om.scripts.calls import run_commands
from rlj_om.scripts.constants import FOREIGN_QUERY, NO_INDEX, SEARCH_OPTIONS
from rlj_om.wire.effects import Op, Sleep
from rlj_om.wire.failures import mentions_code, safe_message
from rlj_om.wire.server import Server

_BUILD_STATUS = b"background indexing status"
_TEMPORARY_REFUSALS = ("OOM", "READONLY", "BUSY", "LOADING", "MASTERDOWN", "MISCONF", "NOREPLICAS")


class MayNotDrop(ServerError):
    """The user may not run FT.DROPINDEX."""


def _create(server: Server, *command: Any) -> Op[Exception | None]:
    """Run FT.CREATE, and return any error. An index that exists is none: another process or a resend made it."""
    error = (yield from server.direct(*command)).error
    return None if "already exists" in str(error) else error


def probe(server: Server, prefix: str) -> Op[str | None]:
    """Return why the search backend cannot be used, or None. Versions and module lists mislead, so this tries it."""
    if server.cluster or server.seed.db:
        return "search needs database 0 of a server that is not a cluster"
    name = f"{prefix}rlj:probe:{os.urandom(4).hex()}"
    schema = ("SCHEMA", "$.a", "AS", "a", "TAG", "CASESENSITIVE", "INDEXEMPTY", "INDEXMISSING")
    # It expires, since this user may not be allowed to drop it.
    creation = ("FT.CREATE", name, "ON", "JSON", "PREFIX", 1, name, "TEMPORARY", 60, "SKIPINITIALSCAN", *schema)
    if refusal := (yield from _create(server, *creation)):
        if mentions_code(refusal, *_TEMPORARY_REFUSALS):
            raise server.explain(server.seed, refusal, prefix, unsure=False)
        return safe_message(refusal)
    query = ("FT.AGGREGATE", name, "ismissing(@a)", "LOAD", 1, "@__key", "LIMIT", 0, 1, *SEARCH_OPTIONS)
    obstacle = None
    try:
        yield from run_commands(server, prefix, [("FT.INFO", name), ("JSON.MGET", name, "."), query])
    except UnreachableError:
        raise
    except ServerError as error:
        obstacle = str(error).rstrip(".")
    yield from server.direct("FT.DROPINDEX", name)
    return obstacle


def start_building(store: Store, name: str) -> Op[None]:
    """Creates the index if it is missing. RediSearch fills it in the background."""
    for command in store.create_index_commands(name):
        if error := (yield from _create(store.server, *command)):
            raise store.server.explain(store.server.seed, error, store.home_prefix, unsure=False)


def create(store: Store, name: str) -> Op[int]:
    """Creates the index if it is missing, and waits until it is built. Returns how often it has left a row out."""
    if not store.all_rows_index:
        return 0
    server, pause = store.server, 0.001
    for _ in range(2):  # the first may have been abandoned long ago
        yield from start_building(store, name)
        built = []
        for each in (name, *companion_indexes(name)):
            while (found := (yield from index_info(server, each))) and int(found[b"indexing"]):
                yield Sleep(pause := min(pause * 1.5, 0.05))
            built += [found] if found else []
        if not any(map(_is_abandoned, built)):
            return sum(int(found[b"hash_indexing_failures"]) for found in built)
        yield from drop(server, name)
    raise ServerError(
        f"RediSearch at {server} gave up building {name}, as it does when memory is short, so the index would miss "
        "rows. Raise maxmemory, and try again."
    )


def _is_abandoned(found: dict[bytes, Any]) -> bool:
    """Return whether FT.INFO says that building was given up. RediSearch 8 says `indexing 0` then too."""
    errors = found.get(b"Index Errors", [])
    return bool(dict(zip(errors[::2], errors[1::2], strict=False)).get(_BUILD_STATUS, b"OK") != b"OK")


def _figures_in(server: Server, info: list[Any]) -> dict[bytes, Any]:
    """Return a reply to FT.INFO as a dict, and note from it whether an empty answer can be believed.

    From Redis 8.4 a full server answers queries with nothing. An engine that cannot give up a build is older than that.
    """
    found = dict(zip(info[::2], info[1::2], strict=False))
    server.is_empty_search_sure = _BUILD_STATUS not in found.get(b"Index Errors", ())
    return found


def rows_if_whole(server: Server, info: Any) -> int | None:
    """Return an index's number of rows from a reply to FT.INFO, or None if it may have left some out."""
    if isinstance(info, Exception):
        return None
    found = _figures_in(server, info)
    if int(found[b"indexing"]) or int(found[b"hash_indexing_failures"]) or _is_abandoned(found):
        return None
    return int(found[b"num_docs"])


def _is_missing(error: Exception) -> bool:
    # `NO_INDEX` has the wordings with which RediSearch says that there is no such index.
    return any(words in str(error).lower() for words in NO_INDEX.split("|"))


def index_info(server: Server, name: str) -> Op[dict[bytes, Any] | None]:
    """Return what FT.INFO says, or None if there is no such index."""
    info = yield from server.direct("FT.INFO", name)
    if not info.error:
        return _figures_in(server, info.reply)
    if _is_missing(info.error):
        return None
    raise server.explain(server.seed, info.error, name, unsure=False)


def drop(server: Server, name: str) -> Op[None]:
    """Drop the index and its companions, and keep the rows. An index that is gone already is no error."""
    for each in (name, *companion_indexes(name)):
        if (error := (yield from server.direct("FT.DROPINDEX", each)).error) and not _is_missing(error):
            if not mentions_code(error, "NOPERM"):
                raise server.explain(server.seed, error, each, unsure=False)
            raise MayNotDrop(
                f"Redis at {server} does not let this user drop RediSearch indexes, such as {each}. Allow it "
                "FT.DROPINDEX (+ft.dropindex), which -@dangerous takes away, or do this as another user."
            )


def replacement_name(store: Store) -> str | None:
    """Return the name of the index that the record calls for, if queries use another."""
    return name if (name := store.index_name(store.record)) != store.record.search_index_name else None


def _count_command(name: str, query: str) -> tuple[Any, ...]:
    return ("FT.SEARCH", name, query, "LIMIT", 0, 0, *SEARCH_OPTIONS)


def count_foreign_rows(store: Store) -> Op[int | None]:
    """Return how many rows other libraries have written, or None if the RediSearch index is gone."""
    # Only the search backend keeps rows where other libraries can write them.
    if not store.shares_rows:
        return 0
    if not (yield from index_info(store.server, store.record.search_index_name)):
        yield from run_on_shard(store.shards[0], [])  # another migration may have replaced it
        return None
    [[count]] = yield from run_on_shard(
        store.shards[0], [_count_command(store.record.search_index_name, FOREIGN_QUERY)]
    )
    return int(count)


def has_our_rows(store: Store) -> Op[bool]:
    """Return whether this library wrote any of the rows. The table need not have its record yet."""
    # `FOREIGN_QUERY` matches the rows that other libraries wrote.
    counts = [_count_command(store.all_rows_index, "*"), _count_command(store.record.search_index_name, FOREIGN_QUERY)]
    [rows], [foreign] = yield from run_commands(store.server, store.home_prefix, counts)
    return bool(rows > foreign)


def may_have_foreign_rows(store: Store) -> Op[bool]:
    """Return whether other libraries may have written rows, even ones that RediSearch has not indexed."""
    return (yield from count_foreign_rows(store)) != 0 or (yield from may_leave_rows_out(store))


def may_leave_rows_out(store: Store) -> Op[bool]:
    """Return whether RediSearch has refused a row, or has an index of the table that is yet to see them all."""
    found = (yield from index_info(store.server, store.record.search_index_name)) if store.all_rows_index else None
    if found is None or replacement_name(store):
        return bool(store.all_rows_index)
    return bool(int(found[b"hash_indexing_failures"]) or int(found[b"indexing"]) or _is_abandoned(found))


def refuse_dropped_rows(store: Store) -> Op[None]:
    """Read every row, and raise SchemaError at the first that RediSearch cannot index."""

    def inspect(shard: Shard, rows: dict[str, Doc]) -> Op[None]:
        for key, doc in rows.items():
            if path := store.unindexable_field(doc.text):
                raise SchemaError(
                    f"The row at {store.location(shard, key)} holds a value of the wrong type in "
                    f"{store.name}.{path}, so RediSearch leaves it out of every query. Save it again, delete "
                    "it, or run rlj_om.check(repair=True)."
                )
        yield from ()

    yield from scan_rows(store, inspect)
