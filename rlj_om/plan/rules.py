"""Rewrite rules. Each is a function from a logical plan to one that gives the same rows with less work.

A `Spec` is a query's clauses. It is `plain` if it has no grouping, paging
or vector search. A `Source` is a table or an alias as a query names it.

A condition is local to a source if a row of that source alone decides it. `conjuncts` splits conditions at each AND.
"""

from collections.abc import Callable, Iterable
from functools import partial

from msgspec.structs import replace

from rlj_om.expr import nodes
from rlj_om.expr.logic import combine, common_conjuncts, conjuncts, implied_predicate, rejects_null
from rlj_om.expr.nodes import SWAPPED_OPERATORS, And, Compare, Exists, InQuery, Not, Or, Predicate, sources_in
from rlj_om.plan.logical import LogicalFilter, LogicalGroup, LogicalJoin, Operator, Scan, UnaryOperator
from rlj_om.plan.restrictions import EQUALITIES, RANGES, restrictions
from rlj_om.schema.tables.table import Column, Source

Conditions = tuple[Predicate, ...]


def _map_conditions(tree: Operator, change: Callable[[Predicate, Conditions], Iterable[Predicate]]) -> Operator:
    """Return the tree with each condition replaced by what `change` makes of it, given those beside it."""

    def changed(conditions: Conditions) -> Conditions:
        return tuple(dict.fromkeys(new for condition in conditions for new in change(condition, conditions)))

    if isinstance(tree, UnaryOperator):
        tree = replace(tree, input=_map_conditions(tree.input, change))
    if isinstance(tree, LogicalJoin):
        return replace(tree, on=changed(tree.on))
    return replace(tree, conditions=changed(tree.conditions)) if isinstance(tree, LogicalFilter) else tree


def local_conditions(source: Source, conditions: Iterable[Predicate]) -> Conditions:
    """Return the conditions that a row of the source alone decides."""
    return tuple(condition for condition in conditions if _if_local(source, condition))


def _if_local(source: Source, condition: Predicate) -> Predicate | None:
    """Return the condition if it names only this source and has no subquery, or else None."""
    return condition if sources_in(condition) == {source} and not nodes.has_subquery(condition) else None


def _if_testable(source: Source, condition: Predicate) -> Predicate | None:
    """Return the condition if the source alone decides it. One that is never true needs no table at all."""
    return condition if condition in (nodes.FALSE, nodes.UNKNOWN) else _if_local(source, condition)


def is_same_condition(a: Predicate, b: Predicate) -> bool:
    """Tell whether two conditions are equal, or are one comparison written both ways round."""
    return a == b or (isinstance(a, Compare) and Compare(SWAPPED_OPERATORS[a.op], a.right, a.left) == b)


def factor_or(tree: Operator) -> Operator:
    """Rewrite `(k and a) or (k and b)` as `k and (a or b)`, so that a join can see its key."""

    def factored(condition: Predicate, _: Conditions) -> list[Predicate]:
        if not (isinstance(condition, Or) and (common := common_conjuncts(condition, is_same_condition))):
            return [condition]
        rests = [
            [t for t in conjuncts([arm]) if not any(is_same_condition(t, c) for c in common)] for arm in condition.parts
        ]
        return [*common, combine(Or, [combine(And, rest) for rest in rests])] if all(rests) else common

    return _map_conditions(tree, factored)


def derive_filters_from_or(tree: Operator) -> Operator:
    """Add `a1 or a2` beside `(a1 and b1) or (a2 and b2)`, so that table a is filtered before it is joined."""

    def derived(condition: Predicate, _: Conditions) -> Iterable[Predicate]:
        yield condition
        sources = dict.fromkeys(map(nodes.source_in, nodes.columns_in(condition)))
        if not isinstance(condition, Or) or len(sources) < 2:
            return
        for source in sources:
            if own := implied_predicate(condition, partial(_if_testable, source)):
                yield own

    return _map_conditions(tree, derived)


def as_exists(test: InQuery) -> Exists | None:
    """Return `exists(y == x)` for `x in (select y)`, or None if the one might not be true just where the other is."""
    if nodes.is_list(test.term) or nodes.aggregates_in(test.term) or isinstance(test.values, nodes.Reachable):
        return None
    spec = test.values.spec
    if not spec.plain or nodes.is_list(spec.column):
        return None
    matching = spec._replace(where=(*spec.where, Compare("==", spec.column, test.term)))
    return Exists(matching, offset=0, limit=None)


def in_to_exists(tree: Operator) -> Operator:
    """Rewrite `x in (select y)` as `exists(y == x)`, if it is correlated or x is one row's, and so list no y."""

    def joined(condition: Predicate, others: Conditions) -> list[Predicate]:
        if not isinstance(condition, InQuery):
            return [condition]
        is_of_one_row = any(restrictions(others, "==", on=source.key) for source in sources_in(condition.term))
        test = as_exists(condition) if is_of_one_row or sources_in(condition.values) else None
        return [test or condition]

    return _map_conditions(tree, joined)


def _is_never_null(term: nodes.Term, spec: nodes.Spec) -> bool:
    """Tell whether a term is a required field of one of the query's tables that is not left-joined."""
    inner = [spec.root, *(join.source for join in spec.joins if not join.outer)]
    return isinstance(term, Column) and not term.nullable and term.source in inner


def without_value_sets(spec: nodes.Spec) -> nodes.Spec:
    """Return the query with exists() in the place of each `in (select ...)` of its WHERE that means the same."""

    def changed(condition: Predicate) -> Predicate:
        match condition:
            case And(parts) | Or(parts):
                return type(condition)(tuple(map(changed, parts)))
            case InQuery(term) if sources_in(term):
                return as_exists(condition) or condition
            case Not(InQuery(term, values) as test) if found := as_exists(test):
                # With a NULL on either side, NOT IN is unknown where NOT EXISTS is true.
                if _is_never_null(term, spec) and _is_never_null(values.spec.column, values.spec):
                    return Not(found)
        return condition

    return spec._replace(where=tuple(map(changed, spec.where)))


def flattened(outer: Exists, always: bool = False) -> Exists:
    """Turn the nested exists() that name an enclosing query's rows, or with `always` all of them, into joins."""
    spec = outer.spec
    if not spec.plain:
        return outer
    joins, where = list(spec.joins), list[Predicate]()
    for condition in dict.fromkeys(spec.where):
        inner = flattened(condition, always).spec if isinstance(condition, Exists) else None
        if inner and inner.plain and (always or sources_in(condition) - {*spec.sources}):
            joins += [nodes.JoinClause(inner.root, outer=False, on=()), *inner.joins]
            where += inner.where
        else:
            where.append(condition)
    return replace(outer, spec=spec._replace(joins=tuple(joins), where=tuple(where)))


def merge_nested_exists(tree: Operator) -> Operator:
    """Rewrite `exists(A, exists(B))` as `exists(A join B)`, whose join order is free. B may have the key."""

    def merge(item: object) -> object:
        if isinstance(item, Exists) and sources_in(item):
            return flattened(item)
        return item if nodes.is_subquery(item) else None

    return _map_conditions(tree, lambda condition, _: [nodes.replace_items(condition, merge)])


def having_to_where(tree: Operator) -> Operator:
    """Test a condition on a group's keys alone before the grouping, where an index can serve it."""
    match tree:
        case LogicalFilter(LogicalGroup(below, keys) as group, conditions):
            # Only the forms that an index serves: a function might tell apart values that share a group.
            tests = [test for test in restrictions(conditions, *EQUALITIES, *RANGES) if not test.column.many]
            early = tuple(test.condition for test in tests if test.column in keys)
            if early:
                rows, where = (below.input, below.conditions) if isinstance(below, LogicalFilter) else (below, ())
                below = LogicalFilter(rows, where + early)
                late = tuple(condition for condition in conditions if condition not in early)
                return LogicalFilter(replace(group, input=below), late) if late else replace(group, input=below)
        case UnaryOperator():
            return replace(tree, input=having_to_where(tree.input))
    return tree


def left_join_to_inner(tree: Operator, above: Conditions = ()) -> Operator:
    """Make a left join an inner one if a later condition refuses the NULLs that it adds.

    `above` has the conditions that are applied to the tree's rows later.
    """
    if isinstance(tree, LogicalJoin):
        outer = tree.outer and not any(rejects_null(condition, tree.right.source) for condition in above)
        return replace(tree, input=left_join_to_inner(tree.input, above + (() if outer else tree.on)), outer=outer)
    if isinstance(tree, UnaryOperator):
        below = above + tree.conditions if isinstance(tree, LogicalFilter) else ()
        return replace(tree, input=left_join_to_inner(tree.input, below))
    return tree


def _filterable_sources(tree: Operator) -> list[Source]:
    """List the tables whose rows can be dropped before the tree's joins as well as after them."""
    if isinstance(tree, LogicalJoin):
        return _filterable_sources(tree.input) + ([] if tree.outer else [tree.right.source])
    return [tree.source] if isinstance(tree, Scan) else []


def _split_local(conditions: Conditions, sources: list[Source]) -> tuple[Conditions, Conditions]:
    """Split the conditions into those that one of the sources alone decides, and the others."""
    taken = {condition for source in sources for condition in local_conditions(source, conditions)}
    return tuple(c for c in conditions if c in taken), tuple(c for c in conditions if c not in taken)


def _scan_with(scan: Scan, conditions: Conditions) -> Scan:
    """Return the scan with those of the conditions added that its table alone decides."""
    return Scan(scan.source, scan.conditions + local_conditions(scan.source, conditions))


def push_down_filters(tree: Operator, pushed: Conditions = ()) -> Operator:
    """Move each condition on one table to that table's scan, where an index can serve it.

    `pushed` has the conditions that have been taken from the operators above.
    """
    if isinstance(tree, Scan):
        return _scan_with(tree, pushed)
    if isinstance(tree, LogicalJoin):
        own, on = _split_local(tree.on, [tree.right.source] if tree.outer else _filterable_sources(tree))
        return LogicalJoin(
            push_down_filters(tree.input, own + pushed), _scan_with(tree.right, own + pushed), tree.outer, on
        )
    if isinstance(tree, LogicalFilter):
        own, rest = _split_local(tree.conditions, _filterable_sources(tree.input))
        below = push_down_filters(tree.input, own)
        return LogicalFilter(below, rest) if rest else below
    return replace(tree, input=push_down_filters(tree.input))


RULES: tuple[Callable[[Operator], Operator], ...] = (
    having_to_where,
    factor_or,
    derive_filters_from_or,
    in_to_exists,
    merge_nested_exists,
    left_join_to_inner,
    push_down_filters,
)


def rewrite(tree: Operator) -> Operator:
    """Apply each rule once, in order."""
    for rule in RULES:
        tree = rule(tree)
    return tree
