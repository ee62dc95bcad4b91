"""The value, as JSON, that a field has in the rows that lack it."""

from collections import deque
from decimal import Decimal
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from rlj_om.schema.records.document import dumps, is_serializable
from rlj_om.schema.records.record import StoredField

_EMPTY = (list, dict, set, frozenset, tuple, deque, str, bytes, int, float, bool, Decimal)


def constant_default(info: FieldInfo) -> str:
    """Return a field's default as JSON, or an empty text if it has none that is always the same."""
    if not _is_constant(info):
        return ""
    try:
        return dumps(as_data(info.get_default(call_default_factory=True))).decode()
    except (TypeError, ValueError):  # it cannot be stored either
        return ""


def _is_constant(info: FieldInfo) -> bool:
    """Tell whether a field has a default that is surely the same each time, even if a factory makes it."""
    factory: Any = info.default_factory
    if factory is None or factory in _EMPTY:
        return not info.is_required()
    if isinstance(factory, type) and issubclass(factory, BaseModel):
        return all(map(_is_constant, factory.model_fields.values()))
    code = getattr(factory, "__code__", None)  # a function that names nothing, such as `lambda: ["a"]`
    return code is not None and not (code.co_names or code.co_freevars or code.co_varnames)


def as_data(value: Any) -> Any:
    """Return a value with dicts in place of its embedded models."""
    if isinstance(value, BaseModel):
        return value.model_dump(by_alias=False)
    if isinstance(value, dict):
        return {name: as_data(item) for name, item in value.items()}
    return list(map(as_data, value)) if isinstance(value, list | tuple) else value


def path_default(info: FieldInfo) -> str:
    """Return, as JSON, the default that an index on the field uses for the rows that lack it.

    It is part of the names of stored indexes, so it leaves out what format 1 did: a factory's default, an empty one,
    and a collection of models. `fit.misses_older_rows` tells where that matters.
    """
    is_empty = info.default in ([], {}, ())
    if is_empty or not (isinstance(info.default, BaseModel) or is_serializable(info.default)):
        return "null"
    return constant_default(info) or "null"


def indexed_default(field: StoredField) -> str:
    """Return what an index must take a row that lacks the field to hold."""
    return "null" if field.default in ("", "[]", "{}") else field.default
