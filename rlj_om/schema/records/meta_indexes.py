"""The indexes that a model's `Meta.indexes` and `Meta.rollups` declare."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rlj_om.errors import SchemaError
from rlj_om.schema.records.record import Index, Path
from rlj_om.schema.values import kinds

PathOf = Callable[[str, str], Path]  # from a field's name and its role, for an error


@dataclass(frozen=True, kw_only=True)
class Rollup:
    """Declares, in `Meta.rollups`, a count and exact sums for each group of rows, which every write keeps up.

    `by` and `sum` take a field's name or a tuple of names. With `by=()` the whole table is one group.
    """

    by: str | tuple[str, ...] = ()
    sum: str | tuple[str, ...] = ()


def _are_names(names: Any) -> bool:
    return isinstance(names, tuple | list) and all(isinstance(name, str) for name in names)


def compound(paths: Sequence[Path], key: Path, descending: Sequence[bool] = ()) -> Index:
    """Define a compound index on these fields. The primary key settles ties, as it does in every sort."""
    paths = [key if path.steps == key.steps else path for path in paths]
    signs = "".join("-" if down else "+" for down in descending).ljust(len(paths), "+")
    if key in paths:
        return Index("compound", tuple(paths), options=signs)
    return Index("compound", (*paths, key), options=signs + "+")


def compounds(model: str, declared: Any, key: Path, path_of: PathOf) -> list[Index]:
    """Check a model's `Meta.indexes`, and return the compound indexes that it declares."""
    if not isinstance(declared, tuple | list) or not all(names and _are_names(names) for names in declared):
        raise SchemaError(f"{model}.Meta.indexes is a list of tuples of names, as in [('state', '-made')].")
    found = []
    for names in declared:
        paths = [path_of(name.removeprefix("-"), "in Meta.indexes") for name in names]
        if len(set(paths)) < len(paths):
            raise SchemaError(f"{model}.Meta.indexes names a field twice in {tuple(names)}.")
        for path in paths:
            if path.kind == kinds.GEO.name:
                raise SchemaError(f"{model}.{path} has no order, so it cannot be in Meta.indexes. Use index=True.")
        found.append(compound(paths, key, [name.startswith("-") for name in names]))
    return found


def rollups(model: str, declared: Any, path_of: PathOf) -> list[Index]:
    """Check a model's `Meta.rollups`, and return the indexes that keep them."""
    usage = f"{model}.Meta.rollups is a list such as [Rollup(by='state'), Rollup(by=('a', 'b'), sum='price')]."
    if not isinstance(declared, tuple | list) or not all(isinstance(rollup, Rollup) for rollup in declared):
        raise SchemaError(usage)
    found = []
    for rollup in declared:
        name_lists = [(names,) if isinstance(names, str) else names for names in (rollup.by, rollup.sum)]
        if not all(map(_are_names, name_lists)):
            raise SchemaError(usage)
        by, summed = ([path_of(name, "in a rollup") for name in dict.fromkeys(names)] for names in name_lists)
        for path in (*by, *summed):
            if len(path.steps) > 1:
                raise SchemaError(f"{model}.{path} is embedded, so it cannot be in a rollup. Move it to {model}.")
        for path in by:
            if kinds.KINDS[path.kind] not in kinds.GROUPABLE_KINDS or path.fold:
                raise SchemaError(
                    f"A rollup cannot group by {model}.{path}, whose equal values can be written in different ways. "
                    "Group by whole numbers, booleans, dates or case-sensitive text, or use Meta.indexes."
                )
        for path in summed:
            if kinds.KINDS[path.kind] not in kinds.NUMBERS:
                raise SchemaError(f"A rollup cannot sum {model}.{path}, which is not a number.")
        if by or summed:  # a bare count of all rows needs no index, since every table knows its size
            # The index has one list of fields, so its options say how many of the first it groups by.
            found.append(Index("rollup", (*by, *summed), options=str(len(by))))
    return found
