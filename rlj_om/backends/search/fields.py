"""Says how a table's fields appear in its RediSearch index, and which values that index accepts."""

from collections.abc import Collection
from typing import Any

from rlj_om.schema.records.record import (
    EACH,
    Data,
    Index,
    Path,
    follow_leniently,
    stored_index_name,
)
from rlj_om.schema.records.vectors import option
from rlj_om.schema.values import kinds


def search_fields_of(indexes: Collection[Index]) -> list[Index]:
    """Return those of the indexes that are fields of the RediSearch index, in the order of their names."""
    return sorted((index for index in indexes if index.form in ("search", "vector")), key=stored_index_name)


def indexed_steps(index: Index) -> tuple[str, ...]:
    """Return the path to what RediSearch takes. A list of numbers is one vector, and a list of lists many."""
    path = index.paths[0]
    return path.steps[:-1] if index.form == "vector" and path.many and not is_tag(path) else path.steps


def json_path(steps: tuple[str, ...]) -> str:
    """Spell a path as JSONPath."""
    return "$" + "".join("[*]" if step == EACH else f'["{step}"]' for step in steps)


def indexed_values(index: Index, data: Data) -> list[Any]:
    """Return the values that RediSearch finds in a document for this field."""
    return follow_leniently(data, indexed_steps(index), lone=False)


def accepts_value(index: Index, value: Any) -> bool:
    """Tell whether RediSearch can index this value. If it cannot, it leaves out the whole row."""
    if index.form == "search":
        return type(value) in ((str, bool) if is_tag(index.paths[0]) else (int, float))
    sized = isinstance(value, list | tuple) and len(value) == int(option(index, "DIM"))
    return sized and {int, float}.issuperset(map(type, value))


def searchable(path: Path) -> bool:
    """Tell whether RediSearch, over the field as redis-om stores it, can miss no match."""
    kind = kinds.KINDS[path.kind]
    if kind is kinds.TEXT:
        return not path.fold
    if path.many:
        return kind in kinds.NUMBERS
    return kind is kinds.BOOL or kind.score is not None


def is_tag(path: Path) -> bool:
    """Tell whether RediSearch indexes the field as a TAG, and not as a number."""
    return kinds.KINDS[path.kind].score is None
