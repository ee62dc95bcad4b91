"""Why a value would not read back equal, in words that name the remedy. No value is quoted: it may be a secret."""

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping
from datetime import datetime
from decimal import Decimal
from typing import Any

from pydantic import BaseModel

from rlj_om.schema.records.options import is_ambiguously_excluded, is_stored
from rlj_om.schema.values import kinds

_SEQUENCES = (list, tuple, deque)


def same(a: Any, b: Any) -> bool:
    """Tell whether two values are equal, ignoring private attributes, unstored fields and a zone's repeated hour."""
    return bool(a == b) or difference(a, b, "") is None


def members(value: Any) -> Mapping[Any, Any] | None:
    """Return what a model or a container holds, by name or position. Return None for any other value."""
    if isinstance(value, BaseModel):
        fields = type(value).model_fields.items()
        # An excluded field counts unless its declaration says what is meant.
        names = [name for name, info in fields if is_stored(info) or is_ambiguously_excluded(info)]
        return {name: vars(value).get(name) for name in names} | (value.model_extra or {})
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, _SEQUENCES):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else None


@dataclasses.dataclass(frozen=True)
class Difference:
    """A place where a saved value would read back otherwise. `excluded` puts that down to `exclude=True`."""

    place: str  # as in `lines.0.price`
    saved: Any
    read: Any
    excluded: bool = False


def difference(saved: Any, read: Any, place: str) -> Difference | None:
    """Find the innermost place where a saved value differs from the value that was read back."""
    if saved == read:
        return None
    if isinstance(saved, datetime) and isinstance(read, datetime):
        are_equally_naive = (saved.tzinfo is None) == (read.tzinfo is None)
        if are_equally_naive and kinds.DATETIME.plain(saved) == kinds.DATETIME.plain(read):
            return None
    saved_members, read_members = members(saved), members(read)
    if type(saved) is not type(read) or saved_members is None or read_members is None:
        return Difference(place, saved, read)
    if saved_members.keys() != read_members.keys():
        return Difference(place, saved, read)
    fields = type(saved).model_fields if isinstance(saved, BaseModel) else {}
    for name, item in saved_members.items():
        inner_place = f"{place}.{name}".lstrip(".")
        found = difference(item, read_members[name], inner_place)
        if not found:
            continue
        if name in fields and is_ambiguously_excluded(fields[name]):
            return Difference(inner_place, item, read_members[name], excluded=True)
        return found
    return None


def _leaves(value: Any, place: str) -> Iterator[tuple[str, Any]]:
    """Yield each simple value and each key inside a value, with its place."""
    inner = dict(enumerate(value)) if isinstance(value, set | frozenset) else members(value)
    if inner is None:
        yield place, kinds.unwrap(value)
    for name, item in (inner or {}).items():
        yield place, name
        yield from _leaves(item, f"{place}.{name}".lstrip("."))


def unstorable_value(row: Any) -> str | None:
    """Describe the first number or text in a row for which JSON has no form, if there is one."""
    for place, value in _leaves(row, ""):
        if isinstance(value, float | Decimal) and not Decimal(value).is_finite():
            return f"{place} is {value}, and numbers must be finite. Use None in its place"
        if isinstance(value, str) and value != value.encode(errors="replace").decode():
            return f"{place} holds a lone surrogate, which UTF-8 has no form for. Use bytes, or clean the text"
    return None


def explain_difference(found: Difference) -> str:
    """Say why a value reads back differently, and how to declare its field so that it does not."""
    saved, read, start = found.saved, found.read, f"{found.place} would not read back equal"
    was, becomes = type(saved).__name__, type(read).__name__
    if found.excluded:
        return f"{start}, as it has exclude=True. Add stored=True to keep it, or stored=False to let it go"
    if isinstance(read, BaseModel) and isinstance(saved, type(read)) and was != becomes:
        return (
            f"{start}: it is a {was}, and its field declares only {becomes}. Declare a union of the classes, "
            "with a Literal field that tells them apart and Field(discriminator=...)"
        )
    if type(saved) is not type(read):
        return (
            f"{start}: its type would change from {was} to {becomes}. JSON does not record a type, so declare it "
            "on the field, in place of Any or of a union whose members are stored alike"
        )
    if isinstance(saved, Mapping | set | frozenset):
        return f"{start}: its keys or items would change. JSON does not record their type, so declare it on the field"
    return f"{start}: its stored form, which its type or serializer decides, loses a part of the {was}"


def explain_unstable_validator(found: Difference) -> str:
    """Say that a validator changes a value each time that it runs, and what to use instead."""
    remedy = "For a time stamp use Field(auto_now=True)" if isinstance(found.read, datetime) else "Use before_save()"
    return (
        f"{found.place} would not read back equal, as a validator changes it each time that it runs, "
        f"and validators run on reading too. {remedy}"
    )
