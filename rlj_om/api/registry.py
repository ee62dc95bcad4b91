"""Finding a model by its name, as `foreign_key="Client.id"` and `Rel[list["Order"]]` need."""

import inspect
from abc import ABC
from typing import Any

from rlj_om.errors import SchemaError
from rlj_om.schema.tables.table import Table

_scopes: dict[str, "ModelScope"] = {}  # by module and enclosing function; only the latest of each
_SCOPES_BACK = 8


class ModelScope:
    """The models defined together in a module, or in one call of a function.

    Defining a name again starts a new scope, so a function that makes models can be called twice.
    """

    def __init__(self, place: str, earlier: list[dict[str, Table]]) -> None:
        self.place = place
        self.own: dict[str, Table] = {}
        self.earlier = earlier
        self.line = 0  # of the latest definition

    @classmethod
    def for_model(cls, module: str, qualname: str, line: int) -> "ModelScope":
        outer, _, name = qualname.rpartition(".")
        place = f"{module}:{outer}"
        scope = _scopes.get(place)
        again = scope and line < scope.line and any(name in tables for tables in scope.earlier)
        if scope is None or name in scope.own or again:
            scope = _scopes[place] = cls(place, [scope.own, *scope.earlier][:_SCOPES_BACK] if scope else [])
        scope.line = line
        return scope

    def find(self, name: str) -> Table:
        module, _, bare = name.rpartition(".")
        for tables in () if module else (self.own, *self.earlier):
            if bare in tables:
                return tables[bare]
        found = [t for t in every_table() if t.name == bare and module in ("", t.model.__module__)]
        # Of several, the one with our global key prefix, whose module's name has most in common with ours.
        prefixes, here = {t.meta.global_key_prefix for t in self.own.values()}, self.place.partition(":")[0]
        closeness = [(t.meta.global_key_prefix in prefixes, _shared(t.model.__module__, here)) for t in found]
        found = [t for t, close in zip(found, closeness, strict=True) if close == max(closeness)]
        if len(found) == 1:
            return found[0]
        if found:
            choices = " or ".join(f"'{t.model.__module__}.{bare}'" for t in found)
            raise SchemaError(f"Several models are named {bare}. Refer to the class itself, or to {choices}.")
        raise SchemaError(f"There is no model named {name}. Check the spelling, and import its module.")

    def tables(self) -> list[Table]:
        others = (
            table for scope in list(_scopes.values()) if scope.place != self.place for table in scope.own.values()
        )
        return [*self.own.values(), *others]


def _shared(a: str, b: str) -> int:
    pairs = list(zip(a.split("."), b.split("."), strict=False))
    return next((number for number, (x, y) in enumerate(pairs) if x != y), len(pairs))


def every_table() -> list[Table]:
    """The latest model of each name in each scope."""
    latest: dict[tuple[str, str], Table] = {}
    for scope in list(_scopes.values()):
        for tables in (scope.own, *scope.earlier):
            for name, table in tables.items():
                latest.setdefault((scope.place, name), table)
    return list(latest.values())


def is_base(model: Any) -> bool:
    """Says whether a model looks like one that only holds what others share. It has a table only if it is used."""
    is_inherited = bool(model.__subclasses__()) or ABC in model.__bases__ or inspect.isabstract(model)
    return is_inherited and not model.model_config.get("index")


def all_models(*, bases: bool = False) -> list[Any]:
    """Lists the models that are defined so far, but for embedded ones.

    A class that has subclasses or is abstract, and lacks `index=True`, is listed only with `bases`.
    """
    return [table.model for table in every_table() if bases or not is_base(table.model)]
