"""Finding a row by some of its fields, and creating it if there is none, as one transaction."""

from __future__ import annotations

from typing import Any

from rlj_om.api import changes, operands, saving
from rlj_om.api.assigning import argument_for
from rlj_om.api.expressions import Expr
from rlj_om.api.sources import table_of
from rlj_om.api.transaction import atomically
from rlj_om.errors import QueryError
from rlj_om.wire.effects import Op
from rlj_om.write.updates import assigned_in


def upsert(model: Any, fields: dict[str, Any], defaults: dict[str, Any] | None, update: bool) -> Op[tuple[Any, bool]]:
    """The row, and whether it was created. With `update`, one that is found is given the defaults."""
    if not fields:
        raise QueryError(f"Name the fields that identify the {model.__name__}, as in get_or_create(email=...).")
    query = model.find(*(_equal(model, name, value) for name, value in _by_field(model, fields).items()))
    values = _arguments(model, _by_field(model, fields) | (defaults or {}))

    def attempt() -> Op[tuple[Any, bool]]:
        row = yield from query._one_or_none()
        if row is None:
            return (yield from saving.save(model(**values), True, False, False, None, insist=True)), True
        if update and defaults:
            yield from changes.result_of(changes.update(row, defaults))
        return row, False

    return atomically(attempt)


def _by_field(model: Any, values: dict[str, Any]) -> dict[str, Any]:
    """The same, with fields in place of `pk` and of relations."""
    key, fields = table_of(model).key, dict[str, Any]()
    for name, value in values.items():
        if name in model.__relations__:
            name, value = model.__relations__[name].assignment(value)
        if name == "pk" and key.composite:
            fields |= dict(zip(key.names, operands.key_value(table_of(model), value), strict=True))
        else:
            fields[key.names[0] if name == "pk" else name] = value
    return fields


def _equal(model: Any, name: str, value: Any) -> Any:
    column = table_of(model).source.column(*name.split("__"))
    if column.many:
        raise QueryError(f"{column} is a list, so it cannot identify a row. Put it in defaults.")
    return Expr(column) == value


def _arguments(model: Any, values: dict[str, Any]) -> dict[str, Any]:
    """For the constructor. A name that is no field would be dropped there, in silence."""
    arguments: dict[str, Any] = {}
    for name, value in values.items():
        if name in model.__relations__:
            arguments[name] = value
            continue
        first, *inner = table_of(model).source.column(*name.split("__")).names
        argument = argument_for(model, first)
        arguments[argument] = assigned_in(arguments.get(argument), tuple(inner), value)
    return arguments
