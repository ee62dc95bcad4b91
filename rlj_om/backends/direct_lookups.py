"""Gives the plain Redis commands that read the few rows with one value in a field, where no script is needed.

A `Store` is a table as Redis holds it, with its indexes, and a `Shard` is one partition of that.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from rlj_om.backends.store import EqualityCommandBuilder, Shard, Store
from rlj_om.schema.records.record import Path
from rlj_om.schema.values import kinds
from rlj_om.scripts import sources
from rlj_om.scripts.constants import ROWS, SEARCH_OPTIONS

MOST_ROWS = 250  # that one command may return

Command = tuple[Any, ...]
_SEARCH_ARGUMENTS = tuple(map(str.encode, ("LOAD", "1", "$", "LIMIT", "0", str(MOST_ROWS + 1), *SEARCH_OPTIONS)))


class DirectLookup(NamedTuple):
    """How to ask for one value's rows, and how to take them from the reply."""

    command: Callable[[Shard, Any], Command | None]  # None for a value that needs a script's care
    documents: Callable[[Any], list[bytes] | None]  # None unless the reply has them all
    may_be_large: bool = False  # it can return several rows, of any size
    search_index: str = ""  # the RediSearch index that it asks, if any


def direct_lookup(store: Store, path: Path) -> DirectLookup | None:
    """Return the direct lookup of a field, or None if it has none. It does what the store's `prefetch_part` names."""
    part = store.prefetch_part(path) or {}
    if part.get("op") == "get":
        return _by_key(store)
    if part.get("op") == "bucket" and store.max_copy_bytes < math.inf:
        return _in_bucket(part["bucket"], kinds.KINDS[path.kind])
    has_own_set = part.get("op") == "equal" and store.index("order", path)  # and not one that the field only leads
    if has_own_set and (range_command := store.equality_command_builder(path)):
        return _in_sorted_set(range_command)
    if part.get("op") == "match" and path.kind in ("int", "text"):
        return _through_search(store.record.search_index_name, part["field"], is_text=path.kind == "text")
    return None


def _by_key(store: Store) -> DirectLookup | None:
    def command(shard: Shard, key: Any) -> Command:
        return store.read_row_command(shard, store.key_text(key))

    needs_script = store.read_row_command(store.shards[0], "")[0] == "ROW"  # a command that only our scripts know
    return None if needs_script else DirectLookup(command, lambda text: [text] if text else [])


def _in_bucket(name: str, kind: kinds.Kind) -> DirectLookup:
    """Read a parent's bucket, which is a hash with a copy of each small child, and an empty value for a large one."""
    count = str(MOST_ROWS + 1)

    def command(shard: Shard, value: Any) -> Command:
        # It gives a whole hash that has no more fields than that, and unlike HVALS it has a limit.
        return (b"HRANDFIELD", shard.prefix + name + kind.text(value), count, b"WITHVALUES")

    def documents(keys_and_copies: list[bytes]) -> list[bytes] | None:
        copies = keys_and_copies[1::2]
        return copies if len(copies) <= MOST_ROWS and all(copies) else None

    return DirectLookup(command, documents)


def _in_sorted_set(range_command: EqualityCommandBuilder) -> DirectLookup:
    """Read the rows that a ZRANGEBYLEX names. No command can do both, so it takes a script of two lines."""
    source, limit = sources.LISTED_ROWS.source.encode(), str(MOST_ROWS + 1)

    def command(shard: Shard, value: Any) -> Command:
        _, index, *bounds, _ = range_command(shard, value) or ()
        return (b"EVAL_RO", source, b"2", shard.prefix + ROWS, index, *bounds, limit)

    def documents(texts: list[bytes]) -> list[bytes] | None:
        return texts if len(texts) <= MOST_ROWS and all(texts) else None

    return DirectLookup(command, documents, may_be_large=True)


def _through_search(index: str, field: str, is_text: bool) -> DirectLookup:
    """Ask RediSearch for the documents. FT.AGGREGATE stops at its limit, where FT.SEARCH would count every match."""
    by_tag = (b"FT.AGGREGATE", index, f"@{field}:{{$v}}", *_SEARCH_ARGUMENTS, b"PARAMS", b"2", b"v")

    def of_text(_: Shard, text: str) -> Command | None:
        return None if "\\" in text or "\0" in text else (*by_tag, text)

    def of_number(_: Shard, number: Any) -> Command | None:
        is_exact = number.__class__ is int and abs(number) < 2**53  # as a double
        return (b"FT.AGGREGATE", index, f"@{field}:[{number} {number}]", *_SEARCH_ARGUMENTS) if is_exact else None

    def documents(reply: list[Any]) -> list[bytes] | None:
        # A count comes first. An expired key gives no row, or an empty one.
        return [row[1] for row in reply[1:] if row] if len(reply) <= MOST_ROWS + 1 else None

    return DirectLookup(of_text if is_text else of_number, documents, may_be_large=True, search_index=index)
