"""Describes a table's indexes to lua/write/entries.lua, which can then take a row out of them without the client."""

from typing import Literal

import msgspec
from msgspec import Struct

from rlj_om.backends.store import Store
from rlj_om.schema.records import entries
from rlj_om.schema.records.record import EACH, Index, rollup_paths
from rlj_om.schema.values.kinds import KINDS

_KINDS = ("int", "float", "decimal", "bool", "text", "date", "datetime")


class _Field(Struct, omit_defaults=True):
    """One field of an index, as the script takes it."""

    steps: tuple[str, ...]
    kind: str
    fold: bool | str = False
    descending: bool = False


class _Index(Struct, omit_defaults=True):
    """One index, as the script takes it."""

    name: str  # of its sorted set, or how those of its buckets start
    remove: str  # the command that removes an entry
    fields: list[_Field]
    # `list` has an entry for each item, and `complete` has none for a row with a NULL.
    form: Literal["plain", "list", "complete", "bucket", "rollup"] = "plain"
    groups: int = -1  # how many of a rollup's fields it groups by


class _Recipe(Struct, omit_defaults=True):
    """All that the script needs in order to find a row's entries."""

    indexes: list[_Index | None]
    expiry: str = ""  # the sorted set of deadlines, for a write that ends or replaces the row's


def recipe(store: Store, deadline: bool) -> bytes:
    """Return the description of a table's indexes as JSON, or b"" if the script could not work out some entry.

    Without `deadline`, the script declines a row that has a time to live.
    """
    kept = [index for index in store.record.indexes if store.index_keys(index) or store.copy_prefix(index)]
    described = [_describe_index(store, index) for index in kept]
    if not all(map(_lua_can_make_tokens, described)):
        return b""
    return msgspec.json.encode(_Recipe(described, store.expiry if deadline else ""))


def _lua_can_make_tokens(index: _Index | None) -> bool:
    """Tell whether the script knows how to spell every field of an index."""
    return index is not None and all(field.kind in _KINDS and EACH not in field.steps for field in index.fields)


def _describe_index(store: Store, index: Index) -> _Index | None:
    """Describe one index for the script, or return None if its form is beyond the script."""
    name, fields = store.set_name(index), [_Field(path.steps, path.kind, path.fold) for path in index.paths]
    copies = store.copy_prefix(index)
    if copies:
        return _Index(copies, "HDEL", fields, "bucket")
    if index.form == "rollup":
        return _Index(name, "UNTALLY", fields, "rollup", len(rollup_paths(index)[0]))
    if index.form == "compound":
        for field, descending in zip(fields, entries.directions(index), strict=True):
            field.descending = descending
        return _Index(name, "ZREM", fields)
    if index.form != "order":
        return None
    path = index.paths[0]
    if path.composite:
        parts = zip(path.steps, KINDS[path.kind].parts, strict=True)
        return _Index(name, "ZREM", [_Field((step,), kind.name) for step, kind in parts])
    if path.steps[-1] == EACH:
        return _Index(name, "ZREM", [_Field(path.steps[:-1], path.kind, path.fold)], "list")
    return _Index(name, "ZREM", fields, "complete" if len(fields) > 1 else "plain")
