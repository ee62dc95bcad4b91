"""Computed fields that keep their value, as `functools.cached_property` does."""

from functools import cached_property
from typing import Any

from pydantic import BaseModel


def cached_fields(model: type[BaseModel]) -> tuple[str, ...]:
    """Return the names of the computed fields that cache their values. Each model has them as `__cached_fields__`."""
    computed = model.model_computed_fields.items()
    return tuple(name for name, info in computed if isinstance(info.wrapped_property, cached_property))


def forget_computed(row: Any) -> None:
    """Drop the values that a model's computed fields have cached."""
    for name in row.__cached_fields__:
        row.__dict__.pop(name, None)
