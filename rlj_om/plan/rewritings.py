"""Other ways to ask a query, for when no index serves it as it was written. Each gives the same results.

A `Spec` is a query's clauses. It is `plain` if it has no grouping, paging or vector search. A `Source` is a table or an
alias as a query names it. A condition is local to a source if a row of that source alone decides it. A left join pads a
row that has no match with NULLs. A `ValueSet` is a subquery that lists the values of one column.

A listing is a test `x in (select y ...)` whose subquery names no outer row, and so is run once, before the query. The
target is the table whose rows it finds. An `IndexMatch` is a sorted index fitted to conditions: it `serves` some of
them, and equalities hold its first `equality_count` fields. An order's `agreeing_fields` counts those too, so the index
helps with the order only if there are more. A column whose path has `fold` compares regardless of case.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, product
from typing import NamedTuple

from rlj_om.backends.store import Store
from rlj_om.expr import functions
from rlj_om.expr.logic import combine, common_conjuncts, conjuncts, hide_from_planner, rejects_null
from rlj_om.expr.nodes import (
    And,
    Exists,
    In,
    InQuery,
    IsNull,
    JoinClause,
    Not,
    Or,
    Param,
    Predicate,
    ScalarCall,
    SortKey,
    Spec,
    Term,
    Truth,
    ValueSet,
    has_subquery,
    sources_in,
)
from rlj_om.plan import access
from rlj_om.plan.matching import IndexMatch, index_matches
from rlj_om.plan.pipeline import lookup_rank
from rlj_om.plan.resolve import renamed
from rlj_om.plan.restrictions import EXCLUSIONS, restrictions
from rlj_om.plan.rules import is_same_condition, local_conditions
from rlj_om.plan.seeks import join_comparisons
from rlj_om.schema.tables.table import Column, CompositeKey, Source, Table

Stores = Mapping[Table, Store]
_MOST_BRANCHES = 8  # of an OR, each of which may cost a round trip


class _Link(NamedTuple):
    """An equality of a column of one table with a column of another, which compare just as they are stored."""

    condition: Predicate
    own: Column
    other: Column


def _is_one_field(column: Column) -> bool:
    return not (column.many or isinstance(column, CompositeKey))


def _is_left_joined(source: Source, spec: Spec) -> bool:
    return any(join.outer and join.source is source for join in spec.joins)


def _links(source: Source, conditions: Sequence[Predicate]) -> Iterator[_Link]:
    """Yield the equalities among the conditions that link the source to another table."""
    for condition, op, own, other in join_comparisons(source, conditions):
        if op != "==" or not (isinstance(own, Column) and isinstance(other, Column)):
            continue
        if own.kind is other.kind and all(_is_one_field(side) and not side.path.fold for side in (own, other)):
            yield _Link(condition, own, other)


def sort_keys_on(source: Source, keys: Sequence[SortKey], conditions: Sequence[Predicate]) -> list[SortKey]:
    """Return the sort keys with each column replaced by the source's own, where a condition makes the two equal.

    Rows that meet the conditions have the same order by either.
    """
    own_columns: dict[Term, Column] = {link.other: link.own for link in _links(source, conditions)}
    return [SortKey(own_columns.get(key.term, key.term), key.descending) for key in keys]


# Listing the rows that a condition on another table leads to


class ListedForm(NamedTuple):
    """A form of a query that has new uncorrelated subqueries."""

    spec: Spec
    subqueries: list[ValueSet]
    other_lookups: list[Spec]  # the rows that it reads besides those to which the subqueries lead
    is_worth_a_scan: bool = False  # the subqueries need no index, since the form may spare far more rows


def with_listed_branches(spec: Spec, stores: Stores) -> Iterator[ListedForm]:
    """Yield forms of the query in which indexes of one table serve an OR across several.

    So `order.ref == x or client.email == y` gains `order.ref == x or order.client in (select id from client where
    email == y)`. Once the subquery has run, that is a union of two lookups.
    """
    where = conjuncts(spec.where)
    for node in where:
        if not (isinstance(node, Or) and _is_across_tables(node)):
            continue
        unions = [union for target in _inner_sources(spec) if (union := _union_on(target, node, spec, stores))]
        # Those that list the target's own primary keys go last. Such a key is a parent's, and leads to all of its
        # children, of which the branch may have wanted few.
        unions.sort(key=lambda union: sum(test.term is union.target.key for test in union.listed))
        for union in unions:
            others = [condition for condition in where if condition is not node]
            # A union that lets other rows through only finds candidates, so the OR as written is still tested.
            original = [] if union.is_exact else [hide_from_planner(node)]
            yield ListedForm(
                spec._replace(where=(*others, union.condition, *original)),
                [test.values for test in union.listed],
                [Spec(union.target, where=(test,), select=(union.target.key,)) for test in union.unlisted],
            )


def _is_across_tables(node: Or) -> bool:
    """Tell whether a short OR needs several tables. What all its branches share must stay in the planner's sight."""
    needs_several_tables = has_subquery(node) or len(sources_in(node)) > 1
    return needs_several_tables and len(node.parts) <= _MOST_BRANCHES and not common_conjuncts(node, is_same_condition)


class _Union(NamedTuple):
    """An OR on one table, with an index for each branch, that holds wherever an OR across tables does."""

    target: Source
    condition: Predicate
    listed: list[InQuery]  # its tests against subqueries
    unlisted: list[Predicate]  # the branches that have none
    is_exact: bool  # it holds nowhere else


def _union_on(target: Source, node: Or, spec: Spec, stores: Stores) -> _Union | None:
    """Return the OR as one on the target alone, or None if some branch leads to the target's rows by no index.

    Each branch keeps its tests of the target. If no index serves those, it gains a listing on an indexed column, made
    from its exists() or from its tests of a joined table. The result is also None if no branch needs a listing.
    """
    store, branches, listed, is_exact = stores[target.table], [], [], True
    for branch in (part for part in node.parts if not isinstance(part, Truth) or part.value):
        tests = conjuncts([branch])
        own = list(local_conditions(target, tests))
        others = [test for test in tests if test not in own]
        if not access.access_paths(store, own):
            from_exists = [listing for test in others for listing in _exists_as_listing(target, test)]
            listings = [*from_exists, *_joined_as_listings(target, others, spec, stores)]
            listing = next((test for test in listings if lookup_rank(store, test.term) < access.ALL), None)
            if not listing:
                return None
            own.append(listing)
            listed.append(listing)
            is_exact &= listing in from_exists and len(others) == 1
        else:
            is_exact &= not others
        branches.append(combine(And, own))
    unlisted = [branch for branch in branches if not has_subquery(branch)]
    return _Union(target, combine(Or, branches), listed, unlisted, is_exact) if listed else None


def _listing(column: Column, values: Column, rows: Spec) -> InQuery:
    """Return the test `column in (select values from rows)`, whose list leaves out NULL."""
    # One NULL in the list would keep `not in` from holding for any row.
    present = [Not(IsNull(values))] if values.nullable or _is_left_joined(values.source, rows) else []
    selected = rows._replace(where=(*rows.where, *present), select=(values,), order=(), distinct=False)
    return InQuery(column, ValueSet(selected, offset=0, limit=None))


def _exists_as_listing(target: Source, test: Predicate) -> Iterator[InQuery]:
    """Yield `x in (select y)` if the test is `exists(y == x)`, for an x of the target, and names no other outer row."""
    if isinstance(test, Exists) and test.spec.plain and sources_in(test) == {target}:
        where = conjuncts(test.spec.where)
        for link in _links(target, where):
            rows = test.spec._replace(where=tuple(condition for condition in where if condition is not link.condition))
            if not sources_in(listing := _listing(link.own, link.other, rows).values):
                yield InQuery(link.own, listing)


def _joined_as_listings(target: Source, tests: Sequence[Predicate], spec: Spec, stores: Stores) -> Iterator[InQuery]:
    """Yield listings that find the target's rows from another table, on which an index serves some of the tests.

    From each such table it follows the query's equalities, breadth first, until one leads to the target. The tables on
    the way are joined in the subquery, as in `order.client in (select id from client where email == y)`.
    """
    always = conjuncts([*spec.where, *(test for join in spec.joins if not join.outer for test in join.on)])
    if_matched = {join.source: conjuncts(join.on) for join in spec.joins if join.outer}
    for first in spec.sources:
        # A padded row meets none of these, so each table that an equality then leads to has a real row too.
        own = [test for test in local_conditions(first, tests) if first not in if_matched or rejects_null(test, first)]
        paths = [Spec(first, where=tuple(own))] if access.access_paths(stores[first.table], own) else []
        for path in paths:  # which grows, a table at a time
            last = path.sources[-1]
            for link in _links(last, [*always, *if_matched.get(last, ())]):
                if link.other.source is target:
                    yield _listing(link.other, link.own, path)
                elif all(link.other.source not in known.sources for known in paths):
                    join = JoinClause(link.other.source, outer=False, on=(link.condition,))
                    paths.append(path._replace(joins=(*path.joins, join)))


def with_listed_ranges(spec: Spec, stores: Stores) -> Iterator[ListedForm]:
    """Yield a page with `x in (select y)` for an `exists(y == x)`, if an index has each x's rows in the page's order.

    Once the subquery has run, the index's ranges for its values are merged, and only the first rows are read.
    """
    if not (spec.has_limit_or_offset and spec.order) or spec.grouped or spec.distinct:
        return
    where = conjuncts(spec.where)
    for node, target in product(where, _inner_sources(spec)):
        store, own = stores[target.table], local_conditions(target, where)
        for test in _exists_as_listing(target, node):
            assert isinstance(test.term, Column)
            matches = index_matches(store, target, own, key=test.term)
            if any(match.order(spec.order[:1]).agreeing_fields > match.equality_count for match in matches):
                changed = tuple(test if condition is node else condition for condition in where)
                yield ListedForm(spec._replace(where=changed), [test.values], other_lookups=[])


def with_listed_values(spec: Spec, stores: Stores) -> Iterator[ListedForm]:
    """Yield the query with `x in (select distinct x)` for its tests of an x, if an index then serves its next field.

    With an index on (state, made), `state != 'new'` leaves the rows of each other state in a range of their own. The
    index lists those states. Their ranges can then be narrowed by a test of `made`, or merged in its order.
    """
    if spec.grouped or spec.distinct or spec.wants_only_count:
        return
    where, page_order = conjuncts(spec.where), spec.order if spec.has_limit_or_offset else ()
    for target in _inner_sources(spec):
        store, own = stores[target.table], local_conditions(target, where)
        for match in index_matches(store, target, own):
            if match.equality_count + 1 >= len(match.columns):
                continue
            column = match.columns[match.equality_count]
            tests = [test.condition for test in restrictions(own, *EXCLUSIONS, on=column)]
            others = [condition for condition in where if condition not in tests]
            # The match as it will be once the subquery has run. Any parameter will do.
            listed = IndexMatch(match.index, match.columns, (In(column, Param(0)), *others), None)
            gains_order = listed.order_across_spans(page_order).agreeing_fields > listed.equality_count
            gains_test = any(test.column is not column for test in restrictions(set(listed.serves) - set(match.serves)))
            if tests and (gains_order or gains_test):
                rows = Spec(
                    target, where=tuple(dict.fromkeys((*match.serves, *tests))), select=(column,), distinct=True
                )
                test = InQuery(column, ValueSet(rows, offset=0, limit=None))
                yield ListedForm(spec._replace(where=(test, *others)), [test.values], [], is_worth_a_scan=True)


def with_listed_totals(spec: Spec, needs_no_rows: Callable[[Spec, Source], bool]) -> Iterator[ListedForm]:
    """Yield counts or sums with `x in (select y)` for each `exists(y == x)` of a table, if its indexes then give them.

    `needs_no_rows` tells whether a query can be answered without reading that table's rows.
    """
    counts_every_row = spec.wants_only_count and not spec.has_limit_or_offset
    if not (spec.grouped or counts_every_row):
        return
    where = conjuncts(spec.where)
    for target in _inner_sources(spec):
        listings = {node: test for node in where for test in islice(_exists_as_listing(target, node), 1)}
        others, tests = [node for node in where if node not in listings], listings.values()
        # The query as it will be once the subqueries have run. It is only planned, so any parameters will do.
        with_values = spec._replace(where=(*others, *(In(test.term, Param(n)) for n, test in enumerate(tests))))
        if listings and needs_no_rows(with_values, target):
            subqueries = list(dict.fromkeys(test.values for test in tests))
            yield ListedForm(spec._replace(where=(*others, *tests)), subqueries, other_lookups=[], is_worth_a_scan=True)


def with_listed_exclusions(spec: Spec) -> Iterator[ListedForm]:
    """Yield the query with `x not in (select y)` for a `not exists(y == x)`."""
    where = conjuncts(spec.where)
    for node in where:
        if isinstance(node, Not) and isinstance(node.part, Exists):
            for target in _inner_sources(spec):
                for test in _exists_as_listing(target, node.part):
                    if isinstance(test.term, Column) and not test.term.nullable:  # NULL is in no list, nor out of it
                        changed = tuple(Not(test) if condition is node else condition for condition in where)
                        yield ListedForm(spec._replace(where=changed), [test.values], other_lookups=[])


def _inner_sources(spec: Spec) -> list[Source]:
    return [spec.root, *(join.source for join in spec.joins if not join.outer)]


# Left joins


class Segments(NamedTuple):
    """A sorted query as two, whose results follow each other: those with a NULL sort key, and those with a value."""

    with_null: Spec
    with_value: Spec
    are_nulls_first: bool

    def in_order(self) -> tuple[Spec, Spec]:
        """Return the two queries in the order of their results."""
        return (self.with_null, self.with_value) if self.are_nulls_first else (self.with_value, self.with_null)


def split_at_padding(spec: Spec) -> Segments | None:
    """Split a page that is sorted first by a left-joined column into a query for its NULLs, and one for its values.

    In the second the join is an inner one, so it can start from the column's index. Return None for any other query.
    """
    if not spec.has_limit_or_offset or spec.grouped or spec.distinct:
        return None
    match spec.order:
        # NULLS FIRST or NULLS LAST comes as a sort by `column is null`, and then by the column.
        case (SortKey(ScalarCall(functions.IS_NULL, (moved,)), are_nulls_first), SortKey(Column() as column), *_):
            keys = spec.order[1:] if moved is column else ()
        case (SortKey(Column() as column, descending), *_):
            keys, are_nulls_first = spec.order, not descending
        case _:
            return None
    is_padded = _is_left_joined(column.source, spec)
    if not (keys and is_padded and _is_one_field(column)) or any(rejects_null(test, column) for test in spec.where):
        return None
    # Where a required field is NULL, so are all the others of its table, so the NULL segment need not sort by them.
    own_keys = [key for key in keys if isinstance(key.term, Column) and key.term.source is column.source]
    later_keys = [key for key in keys[1:] if column.nullable or key not in own_keys]
    return Segments(
        spec._replace(where=(*spec.where, IsNull(column)), order=tuple(later_keys)),
        spec._replace(where=(*spec.where, Not(IsNull(column))), order=keys),
        are_nulls_first,
    )


def with_absent_children(spec: Spec) -> Spec:
    """Add `not exists(child)` to a query for childless parents, written as `left join child where child.id is null`.

    A parent is then dropped at its first child, where the join would have read them all.
    """
    null = [test.term for test in conjuncts(spec.where) if isinstance(test, IsNull)]
    tests = []
    for join in spec.joins:
        own = [term for term in null if isinstance(term, Column) and term.source is join.source and _is_one_field(term)]
        # The column has a value in every matching child, so its NULL can only mean that there is none.
        is_absent = any(not column.nullable or rejects_null(And(join.on), column) for column in own)
        is_by_parent_key = any(link.other is link.other.source.key for link in _links(join.source, conjuncts(join.on)))
        if join.outer and is_absent and is_by_parent_key and not has_subquery(join.on):
            child = Source(join.source.table, join.source.name)
            children = Spec(child, where=renamed(join.on, join.source, child))
            tests.append(Not(Exists(children, offset=0, limit=None)))
    return spec._replace(where=(*spec.where, *tests))
