"""The descriptors that make a field an expression on its model's class, as in `Order.total > 20`."""

from contextvars import ContextVar
from functools import cached_property
from inspect import getattr_static
from typing import Any

from rlj_om.api.expressions.terms import Expr, field_of
from rlj_om.compat.pydantic_classes import on_assignment
from rlj_om.schema.tables.table import Table
from rlj_om.schema.values import kinds
from rlj_om.schema.values.types import describe
from rlj_om.transactions import reruns

declaring = ContextVar("declaring", default=False)  # pydantic must not take a column for a default


class _ColumnAttribute:
    """Gives a field's expression on the class. An instance's value is in its `__dict__`, which comes first."""

    def __init__(self, table: Table, name: str) -> None:
        self.table = table
        self.name = name

    @cached_property
    def expression(self) -> Expr:
        return field_of(self.table.source.column(self.name))

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is not None or declaring.get():
            raise AttributeError(self.name)
        return self.expression


class _ComputedAttribute(_ColumnAttribute):
    """Gives a computed field's expression on the class, and its property's value on an instance."""

    def __init__(self, table: Table, name: str) -> None:
        super().__init__(table, name)
        found = getattr_static(table.model, name)
        self.property: Any = found.property if isinstance(found, _ComputedAttribute) else found
        assign = getattr(self.property, "__set__", self._cache)
        on_assignment(table.model, name, assign)

    def _cache(self, row: Any, value: Any) -> None:
        row.__dict__[self.name] = value

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is not None or declaring.get():
            return self.property.__get__(instance, owner)
        return self.expression


class MutableAttribute:
    """Wraps the descriptor of a field or a relation whose value can be changed in place, as a list can.

    Such a change calls no code of ours, so a running @atomic function is told whenever the value is taken.
    """

    def __init__(self, name: str, descriptor: Any) -> None:
        self.name = name
        self.descriptor = descriptor  # answers on the class, and for an instance that has no value

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None or self.name not in instance.__dict__:
            return self.descriptor.__get__(instance, owner)
        value = instance.__dict__[self.name]
        if model_changes := reruns.running.get():
            model_changes.note_access(instance, self.name, value)
        return value

    # With these, Python asks the descriptor before it looks in the instance.

    def __set__(self, instance: object, value: Any) -> None:
        instance.__dict__[self.name] = value

    def __delete__(self, instance: object) -> None:
        if self.name not in instance.__dict__:
            raise AttributeError(self.name)
        del instance.__dict__[self.name]


class _KeyAttribute:
    """Provides `pk` on a model whose primary key has another name."""

    def __init__(self, table: Table) -> None:
        self.table = table

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is not None:
            return self.table.key.of(instance)
        if declaring.get():
            raise AttributeError("pk")
        return Expr(self.table.source.key)


class NoKey:
    """Provides `pk`, as None, on an embedded model."""

    def __get__(self, instance: object, owner: type) -> None:
        if declaring.get():
            raise AttributeError("pk")


def install_columns(table: Table) -> None:
    """Put a descriptor on the table's model for each field, and for `pk`."""
    model: Any = table.model
    if "pk" not in model.model_fields:
        model.pk = _KeyAttribute(table)
    for name, info in model.model_fields.items():
        column = _ColumnAttribute(table, name)
        may_be_mutable = describe(info.annotation).kind is kinds.ANY  # every other kind is a scalar
        setattr(model, name, MutableAttribute(name, column) if may_be_mutable else column)
    for name in model.model_computed_fields:
        setattr(model, name, _ComputedAttribute(table, name))
