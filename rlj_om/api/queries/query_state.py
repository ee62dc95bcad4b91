"""What a query holds, and the question that it puts to `read`."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from rlj_om.api.connection import shared_catalog
from rlj_om.api.expressions import sorting
from rlj_om.api.queries import reads, shapes
from rlj_om.catalog.tables import Catalog
from rlj_om.errors import StorageError
from rlj_om.expr.nodes import Spec, Term, parametrize
from rlj_om.owned_caches import cached_on_owner
from rlj_om.plan.resolve import resolve, tables_in
from rlj_om.read import answers
from rlj_om.read.answers import BoundQuery
from rlj_om.schema.tables.table import Table
from rlj_om.wire.effects import Op

R = TypeVar("R")
Q = TypeVar("Q", bound="QueryState[Any]")


@cached_on_owner()
def _resolved(spec: Spec) -> tuple[Spec, list[Table]]:
    resolved = resolve(spec)
    return resolved, tables_in(resolved)


class QueryState(Generic[R]):
    _offset = 0
    _limit: int | None = None
    _after: tuple[Any] | None = None
    _shape: Callable[[list[Any]], list[Any]] | None = None
    _labels: dict[str, Term] = {}

    def __init__(self, spec: Spec) -> None:
        self._spec = spec

    def _as(self, cls: type[Q], state: dict[str, Any] | None = None, **parts: Any) -> Q:
        query = object.__new__(cls)
        query.__dict__.update(self.__dict__, **(state or {}))
        if parts:
            query._spec = self._spec._replace(**parts)
        return query

    def _bound_query(self, **parts: Any) -> tuple[Catalog, BoundQuery]:
        given = self._spec._replace(**parts) if parts else self._spec
        shape = self._shape
        if given.includes and isinstance(shape, shapes.Partials):
            shape = shapes.Partials(
                shape.table, shape.columns, [i.name for i in given.includes if i.owner is given.root]
            )
            given = given._replace(select=(*given.select, given.root))
        params: list[Any] = []
        counting = given.counting and self._after  # keyset paging needs the order, which counting drops
        shaped = given._replace(counting=False) if counting else given
        matching = given.group or given.distinct or (self._after and given.select)  # terms must be seen to agree
        spec, tables = _resolved(parametrize(shaped, params, {} if matching else None))
        bare = not (given.select or given.joins or spec.group)
        if self._after:
            spec = sorting.after(spec, params, *self._last_row(spec, self._after[0]))
            spec = spec._replace(counting=True, order=(), includes=()) if counting else spec
        return shared_catalog(tables), BoundQuery(spec, params, bare, self._offset, self._limit, shape)

    def _last_row(self, spec: Spec, row: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        if isinstance(row, dict) and isinstance(self._shape, shapes.Dicts):
            if row.keys() >= set(self._shape.names):
                return spec.select, tuple(row[name] for name in self._shape.names)
        elif isinstance(row, dict):
            with suppress(StorageError):  # then it is refused, as is anything else that is not a row
                [row] = spec.root.table.codec.check([row])
        return (spec.select, row) if isinstance(row, tuple) else ((spec.root,), (row,))

    def _all(self) -> Op[list[R]]:
        return reads.answered(answers.rows, *self._bound_query())
