"""Finds a model by its name, as `foreign_key="Client.id"` and `Rel[list["Order"]]` need.

The registry refers to tables weakly, so a model class is freed once the program no longer refers to it.
"""

import inspect
from abc import ABC
from typing import Any
from weakref import WeakValueDictionary

from rlj_om.errors import SchemaError
from rlj_om.schema.tables.table import Table

TablesByName = WeakValueDictionary[str, Table]

_scopes: dict[str, "ModelScope"] = {}  # by module and enclosing function; only the latest of each
_EARLIER_SCOPES_KEPT = 8


class ModelScope:
    """The models defined together in a module, or in one call of a function.

    Defining a name again starts a new scope, so a function that makes models can be called twice.
    """

    def __init__(self, place: str, earlier: list[TablesByName]) -> None:
        self.place = place  # "module:enclosing function"
        self.own: TablesByName = WeakValueDictionary()
        self.earlier = earlier  # the tables of earlier scopes in the same place, latest first
        self.line = 0  # of the latest definition

    @classmethod
    def for_model(cls, module: str, qualname: str, line: int) -> "ModelScope":
        """Return the scope for a model that is being defined at this line."""
        outer, _, name = qualname.rpartition(".")
        place = f"{module}:{outer}"
        scope = _scopes.get(place)
        if scope is None:
            scope = _scopes[place] = cls(place, [])
        elif scope._is_redefinition(name, line):
            scope = _scopes[place] = cls(place, [scope.own, *scope.earlier][:_EARLIER_SCOPES_KEPT])
        scope.line = line
        return scope

    def _is_redefinition(self, name: str, line: int) -> bool:
        has_jumped_back = line < self.line  # as a second call of the enclosing function does
        return name in self.own or (has_jumped_back and any(name in tables for tables in self.earlier))

    def add(self, table: Table) -> None:
        """Register a table under its model's name.

        The models of one call of a function keep each other alive. The function may return just one of them, which
        refers to the others by name.
        """
        if "<locals>" in self.place:
            companions: list[Table] = next((vars(other)["_companions"] for other in _alive(self.own)), [])
            companions.append(table)
            vars(table)["_companions"] = companions
        self.own[table.model.__name__] = table

    def remove(self, table: Table) -> None:
        """Forget a table whose declaration has been refused."""
        del self.own[table.model.__name__]
        if "_companions" in vars(table):
            vars(table)["_companions"].remove(table)

    def find(self, name: str) -> Table:
        """Return the table that "Model" or "module.Model" means here. Raise SchemaError unless there is just one."""
        module, _, class_name = name.rpartition(".")
        if not module:
            for tables in (self.own, *self.earlier):
                if table := tables.get(class_name):
                    return table
        namesakes = [
            table for table in every_table() if table.name == class_name and module in ("", table.model.__module__)
        ]
        if not namesakes:
            raise SchemaError(f"There is no model named {name}. Check the spelling, and import its module.")
        closest = self._closest(namesakes)
        if len(closest) > 1:
            choices = " or ".join(f"'{table.model.__module__}.{class_name}'" for table in closest)
            raise SchemaError(f"Several models are named {class_name}. Refer to the class itself, or to {choices}.")
        return closest[0]

    def _closest(self, tables: list[Table]) -> list[Table]:
        """Prefer tables with our global key prefix, and then those whose module's name has most in common with ours."""
        prefixes = {table.meta.global_key_prefix for table in _alive(self.own)}
        module = self.place.partition(":")[0]

        def closeness(table: Table) -> tuple[bool, int]:
            return table.meta.global_key_prefix in prefixes, _common_packages(table.model.__module__, module)

        best = max(map(closeness, tables))
        return [table for table in tables if closeness(table) == best]

    def tables(self) -> list[Table]:
        """List the tables of this scope, and then those of the latest scope of every other place."""
        others = [scope for scope in list(_scopes.values()) if scope.place != self.place]
        return [table for scope in (self, *others) for table in _alive(scope.own)]


def _alive(tables: TablesByName) -> list[Table]:
    """List the tables. Unlike `values()`, this is safe while another thread defines a model."""
    return [table for reference in tables.valuerefs() if (table := reference())]


def _common_packages(first: str, second: str) -> int:
    """Count the leading parts that two dotted module names share."""
    pairs = list(zip(first.split("."), second.split("."), strict=False))
    return next((position for position, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))


def every_table() -> list[Table]:
    """List the table of the latest model of each name in each place."""
    latest: dict[tuple[str, str], Table] = {}
    for scope in list(_scopes.values()):
        for tables in (scope.own, *scope.earlier):
            for table in _alive(tables):
                latest.setdefault((scope.place, table.model.__name__), table)
    return list(latest.values())


def is_base(model: Any) -> bool:
    """Say whether a model looks like one that only holds what others share. It has a table only if it is used."""
    is_inherited = bool(model.__subclasses__()) or ABC in model.__bases__ or inspect.isabstract(model)
    return is_inherited and not model.model_config.get("index")


def all_models(*, bases: bool = False) -> list[Any]:
    """List the models that are defined so far, except embedded ones.

    A class that has subclasses or is abstract, and lacks `index=True`, is listed only with `bases`.
    """
    return [table.model for table in every_table() if bases or not is_base(table.model)]
