"""The state that a query holds, and its conversion to the bound query that `read` runs."""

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
from rlj_om.wire import horizon
from rlj_om.wire.effects import Op

R = TypeVar("R")
Q = TypeVar("Q", bound="QueryState[Any]")


@cached_on_owner()
def _resolved(spec: Spec) -> tuple[Spec, list[Table]]:
    """Return the query with its joins and names resolved, and the tables that it reads."""
    resolved = resolve(spec)
    return resolved, tables_in(resolved)


class QueryState(Generic[R]):
    """The immutable state of a query: its clauses, its paging, its labels and the shape of its results."""

    _offset = 0
    _limit: int | None = None
    _after: tuple[Any] | None = None
    _shape: Callable[[list[Any]], list[Any]] | None = None
    _labels: dict[str, Term] = {}

    def __init__(self, spec: Spec) -> None:
        self._spec = spec

    def _copy_as(self, cls: type[Q], state: dict[str, Any] | None = None, **parts: Any) -> Q:
        """Return a copy of this query as a `cls`, with these attributes and these clauses replaced."""
        query = object.__new__(cls)
        query.__dict__.update(self.__dict__, **(state or {}))
        if parts:
            query._spec = self._spec._replace(**parts)
        return query

    def _bound_query(self, matches_terms: bool = False, **parts: Any) -> tuple[Catalog, BoundQuery]:
        """Return the catalog to ask, and the query with its names resolved and its constants taken out as parameters.

        `parts` replace those parts of the query first. `matches_terms` is for a caller that will look for the sort
        terms among the selected ones.
        """
        given = self._spec._replace(**parts) if parts else self._spec
        shape = self._shape
        if given.includes and isinstance(shape, shapes.PartialMaker):
            # Relations are loaded into whole models, so only() selects the model too, and takes them from it.
            relations = [include.name for include in given.includes if include.owner is given.root]
            shape = shapes.PartialMaker(shape.table, shape.columns, relations)
            given = given._replace(select=(*given.select, given.root))

        counts_after_row = given.wants_only_count and self._after
        # after() needs the order, which a query for a count drops.
        ordered = given._replace(wants_only_count=False) if counts_after_row else given
        # Where the planner matches terms with each other, equal constants must become the same parameter.
        shares_parameters = given.group or given.distinct or ((self._after or matches_terms) and given.select)
        params: list[Any] = []
        spec, tables = _resolved(parametrize(ordered, params, {} if shares_parameters else None))
        returns_models = not (given.select or given.joins or spec.group)
        if self._after:
            spec = sorting.after(spec, params, *self._last_row(spec, self._after[0]))
        if counts_after_row:
            spec = spec._replace(wants_only_count=True, order=(), includes=())
        return shared_catalog(tables), BoundQuery(spec, params, returns_models, self._offset, self._limit, shape)

    def _last_row(self, spec: Spec, row: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Return the terms or sources that the row given to `after()` holds, and its value for each."""
        if isinstance(row, dict) and isinstance(self._shape, shapes.DictMaker):
            if row.keys() >= set(self._shape.names):
                return spec.select, tuple(row[name] for name in self._shape.names)
        elif isinstance(row, dict):
            with suppress(StorageError):  # then it is refused, as is anything else that is not a row
                [row] = spec.root.table.codec.check([row])
        return (spec.select, row) if isinstance(row, tuple) else ((spec.root,), (row,))

    def _all_without_lag(self) -> Op[list[R]]:
        """Return the results that a write is to act on, for which a cached table must catch up first."""
        horizon.advance()
        return self._all()

    def _all(self) -> Op[list[R]]:
        return reads.answer_with(answers.rows, *self._bound_query())
