"""Queries. Each method returns a new query, or runs this one."""

from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from typing import Any, Generic, NoReturn, Self, TypeAlias, TypeVarTuple, overload

from typing_extensions import TypeVar

from rlj_om.api.expressions.relation_paths import joined_along
from rlj_om.api.expressions.relations import Rel, Related, with_includes
from rlj_om.api.expressions.sorting import checked_count, field_term, sort_keys
from rlj_om.api.expressions.sources import Alias, join_conditions, source_of
from rlj_om.api.expressions.terms import Condition, Expr, node_of
from rlj_om.api.queries import by_query, claims, facets, reads, searching, shapes, trees
from rlj_om.api.queries.arrow import to_arrow
from rlj_om.api.queries.pagination import Page, paginate
from rlj_om.api.queries.query_state import QueryState
from rlj_om.api.queries.watching import watcher_of
from rlj_om.api.rows import Row
from rlj_om.changes.waiting import async_items_of, items_of
from rlj_om.errors import NotFoundError, QueryError
from rlj_om.expr.nodes import JoinClause, Scalar, Subquery, ValueSet
from rlj_om.plan.subqueries import subquery
from rlj_om.schema.tables.table import Source
from rlj_om.wire.drivers import aiterate, arun, iterate, run
from rlj_om.wire.effects import Op

R = TypeVar("R")
M = TypeVar("M")
J = TypeVar("J")
Ts = TypeVarTuple("Ts")
S = TypeVar("S", bound=Subquery)
A = TypeVar("A", default=Any)
B = TypeVar("B", default=Any)
C = TypeVar("C", default=Any)
D = TypeVar("D", default=Any)
E = TypeVar("E", default=Any)
F = TypeVar("F", default=Any)
AnyCondition: TypeAlias = Condition | bool  # to a type checker, a comparison of fields is a bool
Item: TypeAlias = type[A] | Expr | A  # what selects a value of type A: a model, an untyped expression, or a field


def _checked_use_transaction(use_transaction: object) -> bool:
    """Return the flag as a bool. Refuse a condition or a dict in its place, which would be dropped in silence."""
    if not isinstance(use_transaction, int):
        raise QueryError(
            f"use_transaction is True or False, not a {type(use_transaction).__name__}. "
            "Give conditions to find(), and fields as keywords."
        )
    return bool(use_transaction)


class Rows(QueryState[R]):
    """A query whose results are of type R."""

    def _joined(self, model: Any, conditions: tuple[Any, ...], on: Any, outer: bool) -> Any:
        """Return this query with one more table joined."""
        if isinstance(model, Related):
            if on is not None:
                raise QueryError("A relation says how its tables are linked, so it takes no on=. Give a condition.")
            spec = joined_along(self._spec, model._include, join_conditions(conditions, None), outer)
            return self._copy_as(Joined, {"_spec": spec})
        join = JoinClause(source_of(model), outer, join_conditions(conditions, on), by_key=on is None)
        return self._copy_as(Joined, joins=(*self._spec.joins, join))

    # Building

    def where(self, *conditions: Condition | bool) -> Self:
        """Keep the rows that meet every condition, after the joins."""
        return self._copy_as(type(self), where=(*self._spec.where, *map(node_of, conditions)))

    def search(self, text: str, *, prefix: bool = False, fuzzy: bool = False) -> Self:
        """Keep the rows whose full-text fields match what someone typed in a search box, the most relevant first.

        The text may have words, "a phrase", -unwanted words and `or`. Case, accents and endings do not matter.
        `prefix` completes the last word, and `fuzzy` allows one typo in each word of five letters or more.
        `sort_by` replaces the order.
        """
        condition = searching.search_condition(self._spec.root, text, prefix, fuzzy)
        return self._copy_as(type(self), where=(*self._spec.where, condition))

    def sort_by(self, *fields: Any) -> Self:
        """Sort by fields, by `desc(field)`, or by names such as "-total". This replaces any earlier order."""
        return self._copy_as(type(self), order=sort_keys(fields, self._spec.sources, self._labels)) if fields else self

    def limit(self, count: int) -> Self:
        """Keep at most this many results."""
        return self._copy_as(type(self), {"_limit": checked_count(count, "limit")}, paged=True)

    def offset(self, count: int) -> Self:
        """Skip this many results."""
        return self._copy_as(type(self), {"_offset": checked_count(count, "offset")}, paged=True)

    def copy(self, *, offset: int | None = None, limit: int | None = None, sort_fields: Sequence[Any] = ()) -> Self:
        """Apply `sort_by`, `offset` and `limit` in one call, as redis-om's programs do to take a page."""
        query = self.sort_by(*sort_fields)
        query = query if offset is None else query.offset(offset)
        return query if limit is None else query.limit(limit)

    def after(self, row: R | None) -> Self:
        """Keep the rows that sort after one that this query returned. None stands for the start."""
        return self._copy_as(type(self), {"_after": None if row is None else (row,)}, paged=True)

    def include(self, *relations: Related) -> Self:
        """Load these relations of each row, as in `include(Client.orders)`."""
        return self._copy_as(type(self), includes=with_includes(self._spec.includes, relations))

    def group_by(self, *fields: Any) -> Self:
        """Give one result for each combination of these values. A model stands for its primary key."""
        terms = [item.key if isinstance(item, Source) else item for item in self._items(fields)]
        state, group = self._state_with_labels(fields), (*self._spec.group, *terms)
        if not self._spec.select:  # the results are then its keys
            names = {id(term): name for name, term in state.get("_labels", self._labels).items()}
            state["_shape"] = shapes.named_tuple_maker([names.get(id(term)) for term in group], group)
        return self._copy_as(type(self), state, group=group)

    def having(self, *conditions: Condition | bool) -> Self:
        """Keep the groups that meet every condition."""
        return self._copy_as(type(self), having=(*self._spec.having, *map(node_of, conditions)))

    def distinct(self) -> Self:
        """Leave out the results that repeat an earlier one."""
        return self._copy_as(type(self), distinct=True)

    def _items(self, fields: tuple[Any, ...]) -> tuple[Any, ...]:
        """Convert fields, names and labels to terms, and models to sources."""
        if not fields:
            raise QueryError("Name at least one field, as in Order.total.")
        sources, labels = self._spec.sources, self._labels
        return tuple(source_of(f) if isinstance(f, type | Alias) else field_term(f, sources, labels) for f in fields)

    def _label(self, field: Any) -> str | None:
        """Return the label that a field has, or that it names, if any."""
        if isinstance(field, str):
            return field if field in self._labels else None
        return field._label if isinstance(field, Expr) else None

    def _state_with_labels(self, fields: tuple[Any, ...], **state: Any) -> dict[str, Any]:
        """Return the attributes for a copy of this query: `state`, and the labels that these fields add."""
        labels = {field._label: field._term for field in fields if isinstance(field, Expr) and field._label}
        return {**state, "_labels": self._labels | labels} if labels else state

    @overload
    def select(self, a: Item[A], /) -> "Rows[Row[A]]": ...
    @overload
    def select(self, a: Item[A], b: Item[B], /) -> "Rows[Row[A, B]]": ...
    @overload
    def select(self, a: Item[A], b: Item[B], c: Item[C], /) -> "Rows[Row[A, B, C]]": ...
    @overload
    def select(self, a: Item[A], b: Item[B], c: Item[C], d: Item[D], /) -> "Rows[Row[A, B, C, D]]": ...
    @overload
    def select(self, a: Item[A], b: Item[B], c: Item[C], d: Item[D], e: Item[E], /) -> "Rows[Row[A, B, C, D, E]]": ...
    @overload
    def select(
        self, a: Item[A], b: Item[B], c: Item[C], d: Item[D], e: Item[E], f: Item[F], /
    ) -> "Rows[Row[A, B, C, D, E, F]]": ...
    @overload
    def select(
        self, a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any, /, *more: Any
    ) -> "Rows[Row[*tuple[Any, ...]]]": ...
    def select(self, *fields: Any) -> "Rows[Any]":
        """Give named tuples of fields, expressions, aggregates or whole models."""
        items = self._items(fields)
        shape = shapes.named_tuple_maker(list(map(self._label, fields)), items)
        return self._copy_as(Rows, self._state_with_labels(fields, _shape=shape), select=items)

    def values(self, *fields: Any) -> "Rows[dict[str, Any]]":
        """Give dicts, keyed by the names given. With no fields, give each row's `model_dump()`."""
        if not fields:
            return self._copy_as(Rows, {"_shape": shapes.model_dumps}, select=(self._spec.root,))
        names = [field if isinstance(field, str) else self._label(field) or repr(field) for field in fields]
        return self._copy_as(
            Rows, self._state_with_labels(fields, _shape=shapes.DictMaker(names)), select=self._items(fields)
        )

    def only(self, *fields: str) -> "Rows[Any]":
        """Give objects with just these fields and the primary key. They can be updated, but not saved."""
        table = self._spec.root.table
        self._items(fields)
        names = tuple(dict.fromkeys(name.replace(".", "__") for name in (*fields, *table.key.names)))
        columns = self._items(names)
        return self._copy_as(
            Rows, {"_shape": shapes.PartialMaker(table, dict(zip(names, columns, strict=True)))}, select=columns
        )

    # As part of another query

    def scalar(self) -> Any:
        """Use the one column of the first result, or NULL, as a value in another query, whose fields it may name."""
        return Expr(self._subquery(Scalar))

    def _subquery(self, kind: type[S]) -> S:
        """Return this query as a subquery node of the given class."""
        if self._after:
            raise QueryError("A subquery cannot use after(). Compare its sort key in where().")
        return subquery(kind, self._spec, self._offset, self._limit)

    # Running

    def _count(self) -> Op[int]:
        return reads.count(*self._bound_query(counting=True))

    def _slice(self, start: int, count: int | None) -> Self:
        """Return a query for `count` of this query's results, or for all of them, from position `start` on."""
        start = checked_count(start, "offset")
        limit = None if count is None else checked_count(count, "limit")
        if self._limit is not None:
            remaining = max(0, self._limit - start)
            limit = remaining if limit is None else min(limit, remaining)
        return self._copy_as(type(self), {"_offset": self._offset + start, "_limit": limit}, paged=True)

    def _first(self) -> Op[R]:
        rows = yield from self._slice(0, 1)._all()
        if not rows:
            raise NotFoundError(f"No {self._spec.root.name} matches the query. Use all() where there may be none.")
        return rows[0]

    def _exists(self) -> Op[bool]:
        return bool((yield from self._slice(0, 1)._count()))

    def _one_or_none(self) -> Op[R | None]:
        rows = yield from self._slice(0, 2)._all()
        if len(rows) > 1:
            raise QueryError(f"More than one {self._spec.root.name} matches the query. Use first() or all().")
        return rows[0] if rows else None

    def _one(self) -> Op[R]:
        row = yield from self._one_or_none()
        if row is None:
            raise NotFoundError(
                f"No {self._spec.root.name} matches the query. Use one_or_none() where there may be none."
            )
        return row

    def _item(self, index: int) -> Op[R]:
        if index < 0:
            index += yield from self._count()
        if index >= 0:
            rows = yield from self._slice(index, 1)._all()
            if rows:
                return rows[0]
        raise IndexError("The query has too few rows for that index.")

    def all(self, batch_size: int | None = None) -> list[R]:
        """Return every result, from one instant. redis-om's `batch_size` is accepted, and has no effect."""
        return run(self._all())

    async def aall(self, batch_size: int | None = None) -> list[R]:
        """Do as `all` does, without blocking the event loop."""
        return await arun(self._all())

    def execute(self) -> list[R]:
        """Return every result. This is redis-om's other name for `all()`."""
        return self.all()

    async def aexecute(self) -> list[R]:
        """Do as `execute` does, without blocking the event loop."""
        return await self.aall()

    def stream(self) -> Generator[R, None, None]:
        """Yield the results as they come, from one instant. An unsorted query takes constant memory."""
        return iterate(reads.stream(*self._bound_query()))

    def astream(self) -> AsyncGenerator[R, None]:
        """Do as `stream` does, without blocking the event loop."""
        return aiterate(reads.stream(*self._bound_query()))

    def watch(self) -> Generator[list[R], None, None]:
        """Yield the results as a list, and again whenever a commit or an expiry has changed them. It never ends.

        Each list is from one instant. A slow reader gets the latest, and none of those in between.
        """
        return items_of(watcher_of(self._bound_query))

    def awatch(self) -> AsyncGenerator[list[R], None]:
        """Do as `watch` does, without blocking the event loop."""
        return async_items_of(watcher_of(self._bound_query))

    def to_arrow(self) -> Any:
        """Return every result as a `pyarrow.Table`, in which a model is a column for each field. It needs pyarrow."""
        return run(to_arrow(self))

    async def ato_arrow(self) -> Any:
        """Do as `to_arrow` does, without blocking the event loop."""
        return await arun(to_arrow(self))

    def first(self) -> R:
        """Return the first result. Raise NotFoundError if there is none."""
        return run(self._first())

    async def afirst(self) -> R:
        """Do as `first` does, without blocking the event loop."""
        return await arun(self._first())

    def one(self) -> R:
        """Return the only result. Raise NotFoundError if there is none, and QueryError if there are more."""
        return run(self._one())

    async def aone(self) -> R:
        """Do as `one` does, without blocking the event loop."""
        return await arun(self._one())

    def one_or_none(self) -> R | None:
        """Return the only result, or None if there is none. Raise QueryError if there are more."""
        return run(self._one_or_none())

    async def aone_or_none(self) -> R | None:
        """Do as `one_or_none` does, without blocking the event loop."""
        return await arun(self._one_or_none())

    def exists(self) -> bool:
        """Say whether there is any result."""
        return run(self._exists())

    async def aexists(self) -> bool:
        """Do as `exists` does, without blocking the event loop."""
        return await arun(self._exists())

    def count(self) -> int:
        """Return how many results `all()` would give."""
        return run(self._count())

    async def acount(self) -> int:
        """Do as `count` does, without blocking the event loop."""
        return await arun(self._count())

    def facets(self, *fields: Any) -> dict[str, dict[Any, int]]:
        """Count the matching rows by each field's values, the commonest first, as in `{"state": {"open": 12}}`.

        A list field counts a row under each of its items. The query's limit and offset play no part.
        """
        return run(facets.count_values(self, fields))

    async def afacets(self, *fields: Any) -> dict[str, dict[Any, int]]:
        """Do as `facets` does, without blocking the event loop."""
        return await arun(facets.count_values(self, fields))

    def page(self, offset: int = 0, limit: int = 10) -> list[R]:
        """Return `limit` results, from position `offset` on."""
        return self._slice(offset, limit).all()

    async def apage(self, offset: int = 0, limit: int = 10) -> list[R]:
        """Do as `page` does, without blocking the event loop."""
        return await self._slice(offset, limit).aall()

    def paginate(self, size: int, cursor: str | None = None) -> Page[R]:
        """Return a page of at most `size` results, with the cursors of the pages before and after it.

        With no cursor it is the first page. A cursor that is damaged, or is another query's, raises QueryError.
        """
        return run(paginate(self, size, cursor))

    async def apaginate(self, size: int, cursor: str | None = None) -> Page[R]:
        """Do as `paginate` does, without blocking the event loop."""
        return await arun(paginate(self, size, cursor))

    def get_item(self, item: int) -> R:
        """Return the result at this position, as `query[item]` does. A negative one counts from the end."""
        return run(self._item(item))

    async def aget_item(self, item: int) -> R:
        """Do as `get_item` does, without blocking the event loop."""
        return await arun(self._item(item))

    def explain(self, analyze: bool = False) -> str:
        """Describe the plan, with each index and each scan, in words. `analyze` runs it, and adds rows and times."""
        return run(reads.explain_plan(*self._bound_query(), analyze))

    async def aexplain(self, analyze: bool = False) -> str:
        """Do as `explain` does, without blocking the event loop."""
        return await arun(reads.explain_plan(*self._bound_query(), analyze))

    @overload
    def __getitem__(self, item: int) -> R: ...
    @overload
    def __getitem__(self, item: slice) -> list[R]: ...
    def __getitem__(self, item: int | slice) -> R | list[R]:
        if not isinstance(item, slice):
            return self.get_item(item)
        start, stop = item.start or 0, item.stop
        if start < 0 or (stop or 0) < 0 or item.step:
            return self._slice(0, None).all()[item]
        return self._slice(start, None if stop is None else max(0, stop - start)).all()

    def __bool__(self) -> NoReturn:
        raise QueryError("A query has no truth value, since it has not been run. Use .exists(), or `is not None`.")

    def __iter__(self) -> Iterator[R]:
        """Read every result, and then iterate over them. To take them as they come, use `stream()`."""
        return iter(self.all())

    def __aiter__(self) -> AsyncGenerator[R, None]:
        """Yield the results as they come. To read them all first, use `aall()`."""
        return self.astream()

    def update(self, use_transaction: bool = True, **fields: Any) -> int:
        """Set fields of the root model's matching rows, atomically, and return their number.

        With `use_transaction=False` it works in batches, each atomic, and has no limit on rows.
        """
        return run(by_query.update(self, fields, _checked_use_transaction(use_transaction)))

    async def aupdate(self, use_transaction: bool = True, **fields: Any) -> int:
        """Do as `update` does, without blocking the event loop."""
        return await arun(by_query.update(self, fields, _checked_use_transaction(use_transaction)))

    def delete(self, use_transaction: bool = True) -> int:
        """Delete the root model's matching rows, as `update` changes them."""
        return run(by_query.delete(self, _checked_use_transaction(use_transaction)))

    async def adelete(self, use_transaction: bool = True) -> int:
        """Do as `delete` does, without blocking the event loop."""
        return await arun(by_query.delete(self, _checked_use_transaction(use_transaction)))


class Query(Rows[M]):
    """A query on one model."""

    def descendants(self, parent_field: Any) -> "Query[M]":
        """Return a query of the rows below these: their children by the field, those rows' children, and so on.

        Each is given once, and a cycle ends the search. One of these rows is among them only if it is below one.
        """
        return Query(trees.relatives(self.select("pk")._subquery(ValueSet), parent_field, downwards=True))

    def ancestors(self, parent_field: Any) -> "Query[M]":
        """Return a query of the rows above these: their parents by the field, those rows' parents, and so on."""
        return Query(trees.relatives(self.select("pk")._subquery(ValueSet), parent_field, downwards=False))

    def claim(self, /, **fields: Any) -> list[M]:
        """Update the matching rows and returns them. No two callers get the same row, so it serves a queue."""
        return run(claims.claim(self, fields))

    async def aclaim(self, /, **fields: Any) -> list[M]:
        """Do as `claim` does, without blocking the event loop."""
        return await arun(claims.claim(self, fields))

    @overload
    def join(
        self, model: type[J] | Rel[list[J]], *conditions: AnyCondition, on: AnyCondition | None = None
    ) -> "Joined[M, J]": ...
    @overload
    def join(
        self, model: Rel[J | None], *conditions: AnyCondition, on: AnyCondition | None = None
    ) -> "Joined[M, J]": ...
    @overload
    def join(self, model: Rel[J], *conditions: AnyCondition, on: AnyCondition | None = None) -> "Joined[M, J]": ...
    def join(self, model: Any, *conditions: AnyCondition, on: AnyCondition | None = None) -> Any:
        """Add an inner join, on the foreign key and the conditions. With no foreign key, those must link the tables.

        A relation, as in `join(Issue.labels)`, joins its rows, through a link table if it has one.
        With `on`, that condition alone links them, and `on=True` pairs every row with every row.
        """
        return self._joined(model, conditions, on, outer=False)

    @overload
    def left_join(
        self, model: type[J] | Rel[list[J]], *conditions: AnyCondition, on: AnyCondition | None = None
    ) -> "Joined[M, J | None]": ...
    @overload
    def left_join(
        self, model: Rel[J | None], *conditions: AnyCondition, on: AnyCondition | None = None
    ) -> "Joined[M, J | None]": ...
    @overload
    def left_join(
        self, model: Rel[J], *conditions: AnyCondition, on: AnyCondition | None = None
    ) -> "Joined[M, J | None]": ...
    def left_join(self, model: Any, *conditions: AnyCondition, on: AnyCondition | None = None) -> Any:
        """Join as `join` does, but keep a row that has no match, beside None. The conditions are the ON clause."""
        return self._joined(model, conditions, on, outer=True)


class Joined(Rows[tuple[*Ts]], Generic[*Ts]):
    """A query whose results are tuples of models."""

    @overload
    def join(
        self, model: type[J] | Rel[list[J]], *conditions: AnyCondition, on: AnyCondition | None = None
    ) -> "Joined[*Ts, J]": ...
    @overload
    def join(
        self, model: Rel[J | None], *conditions: AnyCondition, on: AnyCondition | None = None
    ) -> "Joined[*Ts, J]": ...
    @overload
    def join(self, model: Rel[J], *conditions: AnyCondition, on: AnyCondition | None = None) -> "Joined[*Ts, J]": ...
    def join(self, model: Any, *conditions: AnyCondition, on: AnyCondition | None = None) -> Any:
        """Add another inner join, as `Query.join` does."""
        return self._joined(model, conditions, on, outer=False)

    @overload
    def left_join(
        self, model: type[J] | Rel[list[J]], *conditions: AnyCondition, on: AnyCondition | None = None
    ) -> "Joined[*Ts, J | None]": ...
    @overload
    def left_join(
        self, model: Rel[J | None], *conditions: AnyCondition, on: AnyCondition | None = None
    ) -> "Joined[*Ts, J | None]": ...
    @overload
    def left_join(
        self, model: Rel[J], *conditions: AnyCondition, on: AnyCondition | None = None
    ) -> "Joined[*Ts, J | None]": ...
    def left_join(self, model: Any, *conditions: AnyCondition, on: AnyCondition | None = None) -> Any:
        """Add another left join, as `Query.left_join` does."""
        return self._joined(model, conditions, on, outer=True)
