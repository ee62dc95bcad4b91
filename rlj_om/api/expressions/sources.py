"""The tables of a query: models, their aliases, and what links one to the others."""

from collections.abc import Iterable
from typing import Any, TypeVar, cast

from rlj_om.api.expressions.terms import Condition, field_of, node_of
from rlj_om.errors import QueryError
from rlj_om.expr import nodes
from rlj_om.expr.nodes import Predicate
from rlj_om.schema.tables.table import Source, Table

T = TypeVar("T")


class Alias:
    """A second name for a model in one query."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def find(self, *conditions: Condition | bool) -> Any:
        """Start a query of the alias's rows, for a subquery that also names the model's own."""
        query = self._source.table.model.find(*conditions)  # type: ignore[attr-defined]
        return query._copy_as(type(query), root=self._source)

    def __getattr__(self, name: str) -> Any:
        table = None if name.startswith("_") else self._source.table
        if table and (rel := vars(table.model)["__relations__"].get(name)):
            return rel.of(self._source)
        if not table or name not in ("pk", *table.model.model_fields, *table.model.model_computed_fields):
            raise AttributeError(f"{table.name if table else 'An alias'} has no field {name!r}")
        self.__dict__[name] = found = field_of(self._source.named(name))
        return found


def table_of(model: Any) -> Table:
    """Return a model's table. Raise QueryError for anything that is not a table's model."""
    table = getattr(model, "__table__", None) if isinstance(model, type) else None
    if not isinstance(table, Table):
        if isinstance(getattr(model, "target", None), Table):
            raise QueryError(f"{model} is a relation, and a model is needed here. Give {model.target.name}.")
        raise QueryError(f"{model!r} is not a table's model. Use a class that derives from rlj_om.JsonModel.")
    return table


def source_of(model: Any) -> Source:
    """Return the source by which a model or an alias appears in a query."""
    return model._source if isinstance(model, Alias) else table_of(model).source


def alias(model: type[T], name: str | None = None) -> type[T]:
    """Return the model under another name, so that a query can hold its table twice."""
    table = table_of(model)
    return cast(type[T], Alias(Source(table, name or f"alias({table.name})")))


def exists(model: Any, *conditions: Condition | bool, on: Condition | bool | None = None) -> Condition:
    """Test whether the model has a related row that meets the conditions. It is linked as `join` would link it.

    Given a query in place of a model, it is true where that has a result. Only its own conditions link it.
    """
    tests = join_conditions(conditions, on)
    if hasattr(model, "_subquery"):
        return Condition(model.where(*map(Condition, tests))._subquery(nodes.Exists))
    return Condition(nodes.Exists(nodes.Spec(source_of(model), where=tests), 0, None, by_key=on is None))


def join_conditions(conditions: Iterable[Any], on: Any) -> tuple[Predicate, ...]:
    """Return the predicates of a join or of `exists`, with that of `on` first."""
    return tuple(map(node_of, conditions if on is None or on is True else (on, *conditions)))
