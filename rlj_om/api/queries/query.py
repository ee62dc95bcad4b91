"""The classes of queries, and the methods that build one query from another. running.py has those that run it."""

from collections.abc import Sequence
from typing import Any, Generic, Self, TypeAlias, TypeVarTuple, overload

from typing_extensions import TypeVar

from rlj_om.api.expressions.relation_paths import joined_along
from rlj_om.api.expressions.relations import Rel, Related, with_includes
from rlj_om.api.expressions.sorting import checked_count, field_term, sort_keys
from rlj_om.api.expressions.sources import Alias, join_conditions, source_of
from rlj_om.api.expressions.terms import Condition, Expr, node_of
from rlj_om.api.queries import claims, searching, shapes, trees
from rlj_om.api.queries.running import RunnableQuery
from rlj_om.api.rows import Row
from rlj_om.errors import QueryError
from rlj_om.expr.nodes import JoinClause, Scalar, Subquery, ValueSet
from rlj_om.plan.subqueries import subquery
from rlj_om.schema.tables.table import Source
from rlj_om.wire.drivers import arun, run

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


class Rows(RunnableQuery[R]):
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
        return self._copy_as(type(self), {"_limit": checked_count(count, "limit")}, has_limit_or_offset=True)

    def offset(self, count: int) -> Self:
        """Skip this many results."""
        return self._copy_as(type(self), {"_offset": checked_count(count, "offset")}, has_limit_or_offset=True)

    def copy(self, *, offset: int | None = None, limit: int | None = None, sort_fields: Sequence[Any] = ()) -> Self:
        """Apply `sort_by`, `offset` and `limit` in one call, as redis-om's programs do to take a page."""
        query = self.sort_by(*sort_fields)
        query = query if offset is None else query.offset(offset)
        return query if limit is None else query.limit(limit)

    def after(self, row: R | None) -> Self:
        """Keep the rows that sort after one that this query returned. None stands for the start."""
        return self._copy_as(type(self), {"_after": None if row is None else (row,)}, has_limit_or_offset=True)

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


class Query(Rows[M]):
    """A query on one model."""

    def descendants(self, parent_field: Any) -> "Query[M]":
        """Return a query of the rows below these: their children by the field, those rows' children, and so on.

        Each is given once, and a cycle ends the search. One of these rows is among them only if it is below one.
        For a composite key, give a tuple of fields, or any one field of the table's foreign key to itself.
        """
        return Query(trees.relatives(self.select("pk")._subquery(ValueSet), parent_field, downwards=True))

    def ancestors(self, parent_field: Any) -> "Query[M]":
        """Return a query of the rows above these: their parents by the field, those rows' parents, and so on."""
        return Query(trees.relatives(self.select("pk")._subquery(ValueSet), parent_field, downwards=False))

    def claim(self, /, **fields: Any) -> list[M]:
        """Update the matching rows and return them. No two callers get the same row, so it serves a queue."""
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
