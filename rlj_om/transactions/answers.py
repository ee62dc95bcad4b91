"""Forms in which a transaction keeps what it was told, to compare it with what it would be told at the commit."""

from collections import Counter, deque
from dataclasses import is_dataclass
from typing import Any

from pydantic import BaseModel

from rlj_om.schema.values import kinds
from rlj_om.write import batches
from rlj_om.write.origins import origin_of

SCALARS = {int, str, float, bool, bytes, type(None)}


def comparable_copy(value: Any) -> Any:
    """Return an answer in a form that can be compared later, whatever the caller does to it meanwhile."""
    if value.__class__ in SCALARS:
        return value
    if isinstance(value, BaseModel) and (text := origin_of(value)):
        return text, *(comparable_copy(vars(value).get(name)) for name in value.__relations__)  # type: ignore[attr-defined]
    if isinstance(value, kinds.SECRETS):
        return comparable_copy(value.get_secret_value())
    if isinstance(value, set | frozenset):
        return frozenset(map(comparable_copy, value))
    if isinstance(value, list | tuple | deque):
        return tuple(map(comparable_copy, value))
    if isinstance(value, dict):
        return comparable_copy(list(value.items()))
    may_hold_lists = isinstance(value, BaseModel) or is_dataclass(value)  # even if it is frozen
    if value.__hash__ is not None and not may_hold_lists:
        return value
    return (
        comparable_copy([vars(value), getattr(value, "model_extra", None)])
        if hasattr(value, "__dict__")
        else repr(value)
    )


def is_long(answer: Any) -> bool:
    """Return whether an answer is too long for an event loop to copy or compare."""
    return isinstance(answer, list | tuple | dict) and len(answer) > 10 * batches.BATCH


def as_multiset(results: Any) -> Any:
    """Return a list of results in a form that compares equal in any order. Anything else is returned as it is."""
    return Counter(map(comparable_copy, results)) if isinstance(results, list) else results
