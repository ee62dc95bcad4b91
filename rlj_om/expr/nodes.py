"""Expressions and queries as immutable, hashable trees."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import astuple

from rlj_om.errors import QueryError
from rlj_om.expr.aggregates import AggregateFunction
from rlj_om.expr.functions import AS_FLOAT, FOLD, WHOLE, Function
from rlj_om.schema.tables.table import Column, Source
from rlj_om.schema.values import kinds
from rlj_om.schema.values.kinds import Kind

SWAPPED_OPERATORS = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}


class Node(Struct, frozen=True, cache_hash=True):
    """A branch of a tree. Its fields are its children."""


# Terms, which have values. A schema's Column is one too.


class Value(Struct, frozen=True):
    """A value that the user gave. It is never None."""

    value: Any


class Param(Struct, frozen=True):
    """The place of a Value in a query. Queries that differ only in their values share one plan."""

    number: int


class Constant(Struct, frozen=True):
    """A value that is part of the query's shape: NULL, or an option such as a unit."""

    value: Any


class ScalarCall(Node, frozen=True):
    """A call of a scalar function, with the kind of its result."""

    function: Function
    args: tuple[Term, ...]
    kind: Kind


class Operation(Node, frozen=True):
    """An operator, its right operand, and the kind of its result."""

    op: str
    term: Term
    kind: Kind


class Arithmetic(Node, frozen=True):
    """Operations applied from left to right. A long sum is one node, not a deep tree."""

    first: Term
    steps: tuple[Operation, ...]

    @property
    def kind(self) -> Kind:
        return self.steps[-1].kind


class Case(Node, frozen=True):
    """SQL's CASE: the result of the first branch whose predicate is true, or else `otherwise`."""

    branches: tuple[tuple[Predicate, Term], ...]
    otherwise: Term
    kind: Kind


class Aggregate(Node, frozen=True):
    """A call of an aggregate function, such as a sum, over the rows of a group."""

    function: AggregateFunction
    term: Term | None  # None in count(*)
    kind: Kind


class Subquery(Node, frozen=True):
    """A query inside another. It is correlated if it names a source of one that encloses it."""

    spec: Spec
    offset: int
    limit: int | None


class Scalar(Subquery, frozen=True):
    """A subquery whose value is the one column of its first row, or NULL."""

    @property
    def kind(self) -> Kind:
        return single_value_kind(self.spec.column)


class ValueSet(Subquery, frozen=True):
    """A subquery whose value is the set of its one column's values."""


class Reachable(ValueSet, frozen=True):
    """The set of values to which one or more rows lead, from those of a subquery.

    Each row of the columns' table leads from its `origin` to its `destination`.
    """

    origin: Column
    destination: Column
    is_indexed: bool  # rows can be looked up by `origin`


# Predicates, which are true, false or unknown.


class Truth(Node, frozen=True):
    """A constant predicate. None is unknown."""

    value: bool | None


class Compare(Node, frozen=True):
    """A comparison. A given value is on the right, as is any other term that is compared with a list's items."""

    op: str
    left: Term
    right: Term


class In(Node, frozen=True):
    """A test that a term is among given values."""

    term: Term
    values: Value | Param  # a set of plain values


class InQuery(Node, frozen=True):
    """A test that a term is among the values of a subquery."""

    term: Term
    values: ValueSet


class IsNull(Node, frozen=True):
    term: Term


class Test(Node, frozen=True):
    """A call of a function that tests its first argument, such as `startswith`."""

    function: Function
    args: tuple[Term, ...]


class Exists(Subquery, frozen=True):
    """A test that a subquery has any row."""

    by_key: bool = False  # a foreign key is yet to be added to its conditions


class And(Node, frozen=True):
    parts: tuple[Predicate, ...]


class Or(Node, frozen=True):
    parts: tuple[Predicate, ...]


class Not(Node, frozen=True):
    """The negation of a predicate that has no opposite. `logic.negate` rewrites all the others."""

    part: Predicate


Term = Column | Value | Param | Constant | ScalarCall | Arithmetic | Case | Aggregate | Scalar
Predicate = Truth | Compare | In | InQuery | IsNull | Test | Exists | And | Or | Not
NULL = Constant(None)
TRUE, FALSE, UNKNOWN = Truth(True), Truth(False), Truth(None)


# A query as it was written. `plan.logical` makes a tree of operators of it.


class JoinClause(NamedTuple):
    """One join of a query, as it was written. An outer one is a left join."""

    source: Source
    outer: bool
    on: tuple[Predicate, ...]
    by_key: bool = False  # a foreign key is yet to be added to `on`


class SortKey(NamedTuple):
    """One term of ORDER BY."""

    term: Term
    descending: bool = False


class IncludeClause(NamedTuple):
    """A relation to load. Its first join starts from `parent`, which stands for a row of `owner`."""

    owner: Source
    name: str
    many: bool
    parent: Source
    joins: tuple[JoinClause, ...]
    order: tuple[SortKey, ...] = ()
    limit: int | None = None
    includes: tuple[IncludeClause, ...] = ()


class NearestClause(NamedTuple):
    """A vector search, which keeps the `k` root rows whose vectors are nearest, of those that meet `among`."""

    column: Column
    vector: Value | Param
    k: int
    score: str | None
    among: tuple[Predicate, ...]


class Spec(NamedTuple):
    """A whole query as it was written, with a member for each clause."""

    root: Source
    joins: tuple[JoinClause, ...] = ()
    where: tuple[Predicate, ...] = ()
    group: tuple[Term, ...] = ()
    having: tuple[Predicate, ...] = ()
    select: tuple[Term | Source, ...] = ()  # a source stands for its model; nothing, for all the models
    distinct: bool = False
    order: tuple[SortKey, ...] = ()
    has_limit_or_offset: bool = False  # it has a limit or an offset, so the order must be total
    includes: tuple[IncludeClause, ...] = ()
    nearest: NearestClause | None = None
    wants_only_count: bool = False  # only the number of rows is wanted
    links: tuple[Source, ...] = ()  # link tables that a relation has joined, whose rows are not returned

    @property
    def sources(self) -> list[Source]:
        return [self.root, *(join.source for join in self.joins)]

    @property
    def grouped(self) -> bool:
        return bool(self.group or self.having or aggregates_in((self.select, self.order)))

    @property
    def plain(self) -> bool:
        """Tell whether it has a result for each row that its joins and conditions give, or for each distinct one."""
        return not (self.grouped or self.has_limit_or_offset or self.nearest)

    @property
    def column(self) -> Term:
        """Return the one term that a subquery selects."""
        [term] = self.select
        assert not isinstance(term, Source)
        return term


# Walking


_BRANCHES = (tuple, list, Node)


def children(branch: Any) -> Any:
    """Return the items of a tuple or a list, or the fields of a node."""
    return branch if isinstance(branch, (tuple, list)) else astuple(branch)


def walk(tree: Any, stop: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    """Yield everything in the tree, parents first. Do not go below an item for which `stop` is true."""
    waiting = [tree]
    while waiting:
        item = waiting.pop()
        yield item
        if isinstance(item, _BRANCHES) and item and not (stop and stop(item)):
            waiting += children(item)[::-1]


def is_subquery(item: Any) -> bool:
    return isinstance(item, Subquery)


def replace_items(tree: Any, change: Callable[[Any], Any]) -> Any:
    """Return the tree with each item replaced by what `change` gives for it. Where that is None, look further down."""
    replacement = change(tree)
    if replacement is not None:
        return replacement
    has_children = tree and isinstance(tree, (tuple, Node))
    if not has_children:
        return tree
    items = [replace_items(item, change) for item in children(tree)]
    return tuple.__new__(tree.__class__, items) if isinstance(tree, tuple) else tree.__class__(*items)


_MAX_DEPTH = 160  # so that whatever walks a tree after `parametrize` may recurse
TOO_DEEP = "The query is nested too deeply. A chain of one operator, such as a long sum, has no limit."
_TUPLES = {tuple, JoinClause, SortKey, IncludeClause, NearestClause, Spec}


_LEAVES = frozenset((str, bool, Column, Source, Kind))


def parametrize(tree: Any, values: list[Any], shared: dict[Any, int] | None, depth: int = 0) -> Any:
    """Return the tree with a Param in place of each Value, and append the values to `values`.

    With `shared`, equal values get one Param, so that GROUP BY and SELECT can be seen to agree.
    Every run of a query calls this.
    """
    if depth > _MAX_DEPTH:
        raise QueryError(TOO_DEEP)
    is_tuple = tree.__class__ in _TUPLES
    if not is_tuple and shared is None and isinstance(tree, Subquery):
        shared = {}
    items = list(tree if is_tuple else astuple(tree))
    for position, item in enumerate(items):
        if not item:
            continue
        cls = item.__class__
        if cls in _LEAVES:
            continue
        if cls is Value:
            value, number = item.value, len(values)
            values.append(value)
            if shared is not None and isinstance(value, Hashable):
                number = shared.setdefault((type(value), value), number)
            items[position] = Param(number)
        elif cls is Compare and shared is None and item.left.__class__ is Column and item.right.__class__ is Value:
            items[position] = Compare(item.op, item.left, Param(len(values)))  # the usual condition, without a call
            values.append(item.right.value)
        elif cls in _TUPLES or isinstance(item, Node):
            items[position] = parametrize(item, values, shared, depth + 1)
    return tuple.__new__(tree.__class__, items) if is_tuple else tree.__class__(*items)


def aggregates_in(tree: Any) -> list[Aggregate]:
    """List the tree's aggregates, each once, without those that belong to a subquery."""
    return list(dict.fromkeys(item for item in walk(tree, is_subquery) if isinstance(item, Aggregate)))


def has_subquery(tree: Any) -> bool:
    return any(map(is_subquery, walk(tree)))


def columns_in(tree: Any) -> Iterator[Column | Source]:
    """Yield the columns and whole rows that the tree reads from the row that it is evaluated on."""
    for item in walk(tree, is_subquery):
        if isinstance(item, (Column, Source)):
            yield item
        elif isinstance(item, Subquery):
            own = item.spec.sources
            yield from (column for column in columns_in(item.spec) if source_in(column) not in own)


def source_in(item: Column | Source) -> Source:
    return item if isinstance(item, Source) else item.source


def sources_in(tree: Any) -> set[Source]:
    """Return the sources that must be in the row to evaluate the tree."""
    return set(map(source_in, columns_in(tree)))


# Types


def kind_of(term: Term) -> Kind:
    """Return the kind of a term's value or, for a list, of its items."""
    return kinds.ANY if isinstance(term, (Value, Param, Constant)) else term.kind


def is_list(term: Any) -> bool:
    """Tell whether it is a list field, or one whose items are converted for a comparison."""
    if isinstance(term, ScalarCall) and term.function in (FOLD, AS_FLOAT):
        term = term.args[0]
    return isinstance(term, Column) and term.many


def single_value_kind(term: Term) -> Kind:
    """Return the kind of a term's value, taking a list as one value."""
    return kinds.ANY if is_list(term) else kind_of(term)


def as_single_value(term: Term) -> Term:
    """Wrap a term so that it is compared as one value of any type, even if it is a list."""
    return ScalarCall(WHOLE, (term,), kinds.ANY)


def column_in(term: Term | None) -> Column | None:
    """Return the column whose values the term has, if there is one. The term then compares as that column does."""
    if isinstance(term, Aggregate) and term.function.returns_model_value:
        return column_in(term.term)
    if isinstance(term, Case):
        outcomes = (term.otherwise, *(result for _, result in term.branches))
        results = [result for result in outcomes if result != NULL]
        has_one_result = len(results) == 1 and not is_list(results[0])
        return column_in(results[0]) if has_one_result else None
    return term if isinstance(term, Column) else None
