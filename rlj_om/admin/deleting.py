"""Works out what a delete will do to other rows, and carries it out."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import rlj_om
from rlj_om import ForeignKeyDescription
from rlj_om.admin.tables import AdminTable

_MOST_ROWS = 100_000  # as in one atomic write

Key = tuple[Any, ...]


class Consequence(NamedTuple):
    """What a delete means for some rows of one table. `on_delete` is that of the foreign key that reaches them."""

    on_delete: str
    table: str
    fields: str
    rows: int


async def consequences(table: AdminTable, rows: Sequence[Any]) -> list[Consequence]:
    """Follow the foreign keys from rows that are to be deleted. Raise LimitError if they reach too many."""
    deleted: dict[AdminTable, set[Key]] = defaultdict(set, {table: set(map(table.key_values, rows))})
    reached: dict[tuple[str, AdminTable, str], set[Key]] = defaultdict(set)
    waiting = [(table, set(deleted[table]))] if rows else []
    while waiting:
        parent, parent_keys = waiting.pop()
        for child, foreign_key in parent.children:
            keys = await _child_keys(child, foreign_key, parent_keys) - deleted[child]
            reached[foreign_key.on_delete, child, ", ".join(foreign_key.fields)] |= keys
            if keys and foreign_key.on_delete == "cascade":
                deleted[child] |= keys
                waiting.append((child, keys))
            if sum(map(len, reached.values())) > _MOST_ROWS:
                raise rlj_om.LimitError(f"More than {_MOST_ROWS:,} other rows depend on this. Nothing was deleted.")
    found = []
    for (on_delete, child, fields), keys in reached.items():
        affected = keys if on_delete == "cascade" else keys - deleted[child]
        if affected:
            found.append(Consequence(on_delete, child.name, fields, len(affected)))
    return sorted(found)


async def _child_keys(child: AdminTable, foreign_key: ForeignKeyDescription, parent_keys: set[Key]) -> set[Key]:
    """Return the keys of the rows that refer to any of these parents."""
    width = len(foreign_key.fields)
    columns = map(child.column, (*foreign_key.fields, *child.description.primary_key))
    query = child.model.find(*child.refers_to(foreign_key, parent_keys)).select(*columns)
    rows = await query.limit(_MOST_ROWS + 1).aall()
    # The conditions test each field alone, so with several fields they find other rows too.
    return {row[width:] for row in rows if width == 1 or row[:width] in parent_keys}


async def delete_rows(table: AdminTable, rows: Sequence[Any]) -> None:
    """Delete rows, through the model's own `adelete` or `delete` if it has one."""
    if _overrides(table.model, "adelete"):
        for row in rows:
            await row.adelete()
    elif _overrides(table.model, "delete"):
        for row in rows:
            await asyncio.to_thread(row.delete)
    else:
        await table.model.adelete_many(rows)


def _overrides(model: type, name: str) -> bool:
    own_classes = model.__mro__[: model.__mro__.index(rlj_om.RedisModel)]
    return name not in getattr(model, "model_fields", ()) and any(name in vars(cls) for cls in own_classes)
