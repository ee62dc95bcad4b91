"""What a model has done to its rows whenever they are written: numbering, timestamps, expiry and hooks."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel

from rlj_om.errors import SchemaError
from rlj_om.schema.records.options import options_of
from rlj_om.schema.values import kinds
from rlj_om.schema.values.types import describe

_loading: ContextVar["Triggers | None"] = ContextVar("rlj_om.loading", default=None)  # see `keeping_given_times`


def now() -> datetime:
    return datetime.now(UTC)


class Triggers:
    """The automatic changes that a model declares for its rows: a numbered key, times, expiry and hooks."""

    def __init__(self, model: type[BaseModel]) -> None:
        self.auto_key = next(iter(_fields_with(model, "auto", kinds.INT, "an int")), None)
        self.at_insert = _fields_with(model, "auto_now_add", kinds.DATETIME, "a datetime")
        self.at_write = _fields_with(model, "auto_now", kinds.DATETIME, "a datetime")
        declared = ((name, options_of(info).expire) for name, info in model.model_fields.items())
        self.field_ttls = {name: seconds for name, seconds in declared if seconds}
        self.before_save: Callable[[Any], None] | None = _own_hook(model, "before_save")
        self.on_write: Callable[[Any, Any], None] | None = _own_hook(model, "on_write")
        self.change_rows = bool(self.at_insert or self.at_write or self.before_save)

    def to_stamp_at_insert(self, row: BaseModel) -> list[str]:
        """Name the `auto_now_add` fields to set to the present time. A time that the caller gave is kept."""
        if _loading.get() is self:
            return _not_given(row, self.at_insert)
        return [name for name in self.at_insert if name not in row.model_fields_set or getattr(row, name) is None]

    def to_stamp(self, row: BaseModel, is_new: bool) -> list[str]:
        """Return the `auto_now` fields that saving the row sets to the present time."""
        return _not_given(row, self.at_write) if is_new and _loading.get() is self else self.at_write

    @contextmanager
    def keeping_given_times(self) -> Iterator[None]:
        """Let the table's new models keep, in this block, the automatic times that a file gave them, even None."""
        token = _loading.set(self)
        try:
            yield
        finally:
            _loading.reset(token)


def _own_hook(model: type[BaseModel], name: str) -> Any:
    """Return the hook of this name that the model defines or inherits from a class of the user's, or None."""
    hook = getattr(model, name, None)
    if inspect.iscoroutinefunction(hook):
        raise SchemaError(f"{model.__name__}.{name} must be a plain method: nothing would await it.")
    return hook if inspect.isfunction(hook) and hook.__module__.partition(".")[0] != "rlj_om" else None


def _not_given(row: BaseModel, names: list[str]) -> list[str]:
    return [name for name in names if name not in row.model_fields_set]


def _fields_with(model: type[BaseModel], option: str, kind: kinds.Kind, wanted: str) -> list[str]:
    """Name the fields that have an option set, and raise SchemaError if one is not of the kind that it needs."""
    fields = {name: info for name, info in model.model_fields.items() if getattr(options_of(info), option)}
    for name, info in fields.items():
        if describe(info.annotation, info.metadata).kind is not kind:
            raise SchemaError(f"{model.__name__}.{name} has {option}=True, so it must be {wanted}.")
    return list(fields)
