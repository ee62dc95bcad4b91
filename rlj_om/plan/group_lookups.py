"""Other ways to ask for the rows that a subquery picks in each group, as `at == (select max(at) ...)` does.

Such a condition equates a column with a subquery on other columns of the same row, which make the row's group. As it is
written, every row has to be read to be tested. The forms here work the subquery out first, and then look the rows up.

A `Spec` is a query's clauses. A `Source` is a table or an alias as a query names it. A `Scalar` is a subquery that
gives one value, and a `ValueSet` one that lists the values of a column. A `many` column is, or is inside, a list, and
one whose path has `fold` compares regardless of case. `source.counterpart(column)` is the same field under another
alias of its table. `rejects_null` tells whether a condition cannot hold where a column is NULL.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeGuard

from rlj_om.expr import aggregates
from rlj_om.expr.logic import conjuncts, rejects_null
from rlj_om.expr.nodes import (
    Aggregate,
    Compare,
    Exists,
    InQuery,
    IsNull,
    JoinClause,
    Not,
    Predicate,
    Scalar,
    SortKey,
    Spec,
    Term,
    ValueSet,
    columns_in,
    replace_items,
    sources_in,
    walk,
)
from rlj_om.plan.resolve import renamed
from rlj_om.plan.restrictions import restrictions
from rlj_om.plan.rules import local_conditions
from rlj_om.plan.seeks import join_comparisons
from rlj_om.schema.tables.table import Column, Source
from rlj_om.schema.values import kinds

_EXTREME_WITH_NONE_BEYOND = {">": aggregates.MAX, "<": aggregates.MIN}
_KINDS_WITH_ONE_SPELLING = (kinds.INT, kinds.TEXT, kinds.BOOL, kinds.DATE)


class GroupListing(NamedTuple):
    """A form of a query that first lists the keys of the rows which a subquery picks in each group."""

    spec: Spec
    keys: ValueSet  # the subquery of `spec` that lists them
    groups: Spec  # a page of the groups, by which to tell whether they are few


def _picked_by_subquery(condition: Predicate) -> tuple[Column, Scalar] | None:
    """Return the column and the subquery of `column == (select ...)`, or None for any other condition.

    The subquery must be correlated with the column's own row, and with no other outer row.
    """
    match condition:
        case Compare("==", Column() as column, Scalar() as query) | Compare(
            "==", Scalar() as query, Column() as column
        ):
            if sources_in(query) == {column.source} and not column.many:
                return column, query
    return None


def _has_one_spelling(column: Column | Source) -> bool:
    """Tell whether a column's equal values are always identical, so that any one of them can stand for the others.

    That is not so of 1.0 and 1.00, or of texts that differ only in case, which a function could tell apart.
    """
    if not isinstance(column, Column) or column.many:
        return False
    return column.kind in _KINDS_WITH_ONE_SPELLING and not column.path.fold


def _required_conditions(spec: Spec) -> list[Predicate]:
    """List the conditions that each of a query's joined rows meets."""
    return conjuncts([*spec.where, *(test for join in spec.joins if not join.outer for test in join.on)])


def _with_conditions(spec: Spec, change: Callable[[Predicate], Predicate | None]) -> Spec:
    """Return the query with each of its `_required_conditions` replaced by what `change` gives for it, if anything."""

    def changed(conditions: Sequence[Predicate]) -> tuple[Predicate, ...]:
        return tuple(change(condition) or condition for condition in conjuncts(conditions))

    joins = tuple(join if join.outer else join._replace(on=changed(join.on)) for join in spec.joins)
    return spec._replace(joins=joins, where=changed(spec.where))


def _is_never_null(column: Column, spec: Spec) -> bool:
    """Tell whether a column has a value in each of a query's joined rows."""
    is_padded = any(join.outer and join.source is column.source for join in spec.joins)
    return not (column.nullable or is_padded) or any(rejects_null(test, column) for test in _required_conditions(spec))


def with_extremes(spec: Spec) -> Spec:
    """Rewrite `not exists` a later row of the same group as `at == (select max(at) ...)`, and likewise for `min`.

    A left join to the later rows, of which only the padded results are kept, says the same.
    """

    def changed(condition: Predicate) -> Predicate | None:
        """Return the equality for a `not exists` on one table with no grouping or paging, if it has one."""
        match condition:
            case Not(Exists(others)) if others.plain and not others.joins:
                return _as_equal_to_extreme(others, spec)
        return None

    for join in spec.joins:
        spec = _without_join_to_later_rows(spec, join) or spec
    return _with_conditions(spec, changed)


def _without_join_to_later_rows(spec: Spec, join: JoinClause) -> Spec | None:
    """Return the query with an equality in place of a left join that only shows a row to have no later one."""
    if not (join.outer and spec.select):
        return None
    where = conjuncts(spec.where)
    # A required field is NULL just where the join has found no row.
    tests_of_padding = [
        test
        for test in where
        if isinstance(test, IsNull) and _is_field_of(test.term, join.source) and not test.term.nullable
    ]
    rest = spec._replace(
        joins=tuple(other for other in spec.joins if other is not join),
        where=tuple(test for test in where if test not in tests_of_padding),
        order=tuple(key for key in spec.order if not _is_field_of(key.term, join.source)),
    )
    if not tests_of_padding or join.source in _sources_named(rest):
        return None
    equality = _as_equal_to_extreme(Spec(join.source, where=join.on), rest)
    return rest._replace(where=(*rest.where, equality)) if equality else None


def _is_field_of(term: Term, source: Source) -> TypeGuard[Column]:
    return isinstance(term, Column) and term.source is source and len(term.path.steps) == 1


def _sources_named(spec: Spec) -> set[Source]:
    """Return the tables that any clause of a query names, in its subqueries too."""
    return {
        item.source if isinstance(item, Column) else item for item in walk(spec) if isinstance(item, Column | Source)
    }


def _as_equal_to_extreme(others: Spec, spec: Spec) -> Predicate | None:
    """Return `row.at == (select max(at) ...)` in place of `not exists(others)`, or None if they might differ.

    `others` must read the outer row's own table, with only equalities of like fields, which make the group, and one
    strict comparison, such as `other.at > row.at`. With `<` the result has `min`. `spec` is the outer query.
    """
    where, outer = conjuncts(others.where), sources_in(others.where) - {others.root}
    links = join_comparisons(others.root, where)
    beyond = [link for link in links if link.op != "=="]
    if not (len(outer) == len(beyond) == 1 and 1 < len(links) == len(where)):
        return None
    [source], [(comparison, op, own, other)] = outer, beyond
    if source.table is not others.root.table or op not in _EXTREME_WITH_NONE_BEYOND:
        return None
    # The row must be one of its own group, and have a place in that group's order.
    for _, _, inner, column in links:
        if not (isinstance(inner, Column) and source.counterpart(inner) is column and _is_never_null(column, spec)):
            return None
        if column.many or column.kind is kinds.FLOAT or not column.kind.token:  # with no token, it has no index
            return None
    assert isinstance(own, Column)
    same_group = tuple(test for test in where if test is not comparison)
    extreme = Spec(others.root, where=same_group, select=(Aggregate(_EXTREME_WITH_NONE_BEYOND[op], own, own.kind),))
    return Compare("==", other, Scalar(extreme, offset=0, limit=1))


def with_subqueries_on_parents(spec: Spec) -> Spec:
    """Make each subquery that picks a joined table's rows name their parent's key, and not their foreign key.

    It can then be worked out before those rows are read, so that the join looks up just the ones that it picks.
    """

    def changed(conditions: Sequence[Predicate], known: Sequence[Predicate]) -> tuple[Predicate, ...]:
        return tuple(_on_parents(condition, known) or condition for condition in conditions)

    joins = tuple(join._replace(on=changed(join.on, conjuncts(join.on))) for join in spec.joins)
    return spec._replace(joins=joins, where=changed(spec.where, _required_conditions(spec)))


def _on_parents(condition: Predicate, known: Sequence[Predicate]) -> Predicate | None:
    """Return `column == (select ...)` with its subquery naming parents' primary keys in place of the row's columns.

    The `known` conditions say which are equal, as `order.client == client.id` does. Return None for any other kind of
    condition, or if the subquery would still name the column's own row.
    """
    if not (picked := _picked_by_subquery(condition)):
        return None
    column, query = picked
    keys = {
        own: other
        for _, op, own, other in join_comparisons(column.source, known)
        if op == "==" and isinstance(own, Column) and isinstance(other, Column) and other is other.source.key
        if own.kind is other.kind and _has_one_spelling(own) and _has_one_spelling(other)
    }
    query = replace_items(query, lambda item: keys.get(item) if isinstance(item, Column) else None)
    return None if column.source in sources_in(query) else Compare("==", column, query)


def with_listed_picks(spec: Spec) -> Iterator[GroupListing]:
    """Yield forms of the query in which `at == (select max(at) ...)`, or the like, becomes `key in (select ...)`.

    The new subquery goes through the groups, and lists the primary keys of the rows picked in each. The groups are by
    the columns that the old one names. A first form also groups by those that the query holds to given values, since
    an index may begin with them.
    """
    required = _required_conditions(spec)
    for condition in required:
        if not (picked := _picked_by_subquery(condition)):
            continue
        column, query = picked
        named = [item for item in dict.fromkeys(columns_in(query)) if isinstance(item, Column)]
        local = local_conditions(column.source, required)
        fixed = [test.column for test in restrictions(local, "==", "in") if test.column not in (column, *named)]
        # A NULL equals nothing, so its group's rows would not be found.
        is_null_left_out = all(_is_never_null(item, spec) or _is_null_without(query, item) for item in named)
        if not (is_null_left_out and all(map(_has_one_spelling, columns_in(query)))):
            continue
        for group in dict.fromkeys([(*dict.fromkeys(filter(_has_one_spelling, fixed)), *named), tuple(named)]):
            filters = tuple(test for test in local if set(columns_in(test)) <= set(group))
            keys = _keys_picked(column, query, group, filters)
            listed = _with_conditions(spec, {condition: InQuery(column.source.key, keys)}.get)
            page = Spec(column.source, where=filters, group=group, select=group, order=tuple(map(SortKey, group)))
            yield GroupListing(listed, keys, page._replace(has_limit_or_offset=True))


def _is_null_without(query: Scalar, column: Column) -> bool:
    """Tell whether a subquery gives NULL wherever an outer column is NULL, because it then has no rows.

    Of no rows, a plain column, MIN and MAX give NULL. Another aggregate may not, as COUNT gives 0.
    """
    result = query.spec.column
    is_extreme = isinstance(result, Aggregate) and result.function in (aggregates.MIN, aggregates.MAX)
    return (is_extreme or not query.spec.grouped) and any(rejects_null(test, column) for test in query.spec.where)


def _keys_picked(column: Column, query: Scalar, group: Sequence[Column], filters: tuple[Predicate, ...]) -> ValueSet:
    """Return the subquery that goes from each group that passes the filters to the keys of the rows picked in it.

    It joins the table to itself: `select distinct rows.key from groups join rows on <same group> and rows.column ==
    <query>`. Of `groups` it reads only the group's columns, so an index's distinct values can stand for those rows.
    """
    source = column.source
    groups, rows = Source(source.table, f"groups of {source.name}"), Source(source.table, source.name)
    same_group = [Compare("==", rows.counterpart(item), groups.counterpart(item)) for item in group]
    is_picked = Compare("==", rows.counterpart(column), renamed(query, source, groups))
    join = JoinClause(rows, outer=False, on=(*same_group, is_picked))
    keys = Spec(groups, (join,), renamed(filters, source, groups), select=(rows.key,), distinct=True)
    return ValueSet(keys, offset=0, limit=None)
