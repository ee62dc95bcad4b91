"""Combining, negating and reasoning about predicates, in SQL's logic of true, false and unknown."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from rlj_om.expr.functions import Nulls
from rlj_om.expr.nodes import (
    FALSE,
    NULL,
    UNKNOWN,
    And,
    Arithmetic,
    Case,
    Compare,
    Constant,
    In,
    InQuery,
    IsNull,
    Not,
    Or,
    Param,
    Predicate,
    ScalarCall,
    Term,
    Test,
    Truth,
    Value,
    is_list,
)
from rlj_om.schema.tables.table import Column, Source
from rlj_om.schema.values import kinds

OPPOSITE = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}


def rejects_null(item: Any, absent: Source | Column) -> bool:
    """Tell whether a predicate cannot be true, or a term must be NULL, if that row is missing or that column NULL."""
    match item:
        case Column():
            return absent in (item, item.source)
        case And(parts):
            return any(rejects_null(part, absent) for part in parts)
        case Or(parts):
            return all(rejects_null(part, absent) for part in parts)
        case Not(InQuery()) | IsNull():  # nothing is in an empty set, not even NULL
            return False
        case Not(IsNull(term) | term) | InQuery(term) | In(term):
            return rejects_null(term, absent)
        case ScalarCall(function, args) | Test(function, args):
            return function.nulls is not Nulls.LENIENT and any(rejects_null(arg, absent) for arg in args)
        case Compare(_, left, right):
            return rejects_null(left, absent) or rejects_null(right, absent)
        case Arithmetic(first, steps):
            return any(rejects_null(term, absent) for term in (first, *(step.term for step in steps)))
    return False


def combine(kind: type[And | Or], predicates: Iterable[Predicate]) -> Predicate:
    """Join predicates with AND or OR. The result is flat, so that a long chain is not a deep tree."""
    flat: list[Predicate] = []
    for predicate in predicates:
        flat += predicate.parts if isinstance(predicate, kind) else (predicate,)
    return flat[0] if len(flat) == 1 else kind(tuple(flat))


def hide_from_planner(predicate: Predicate) -> Predicate:
    """Wrap a predicate so that the planner neither takes it apart nor looks for an index for it."""
    return And((predicate,))


def _has_several_parts(predicate: And | Or) -> bool:
    """Tell a real AND or OR from the wrapper of one part that `hide_from_planner` makes."""
    return len(predicate.parts) > 1


def conjuncts(predicates: Iterable[Predicate]) -> list[Predicate]:
    """List the predicates, with each AND replaced by its parts."""
    found: list[Predicate] = []
    for predicate in predicates:
        if isinstance(predicate, And) and _has_several_parts(predicate):
            found += predicate.parts
        else:
            found.append(predicate)
    return found


def common_conjuncts(predicate: Predicate, alike: Callable[[Any, Any], bool]) -> list[Predicate]:
    """List the conditions that every branch of an OR has. `alike` tells whether two conditions are the same."""
    if not isinstance(predicate, Or):
        return []
    first, *others = [conjuncts([branch]) for branch in predicate.parts]

    def is_in(branch: list[Predicate], test: Predicate) -> bool:
        return any(alike(test, other) for other in branch)

    return [test for test in first if all(is_in(branch, test) for branch in others)]


def implied_predicate(predicate: Predicate, usable: Callable[[Any], Predicate | None]) -> Predicate | None:
    """Return a predicate that holds wherever this one does, made only of what `usable` gives for its tests.

    An AND can do without some of its parts, but an OR needs them all. Return None if nothing is left.
    """
    if not (isinstance(predicate, And | Or) and _has_several_parts(predicate)):
        return usable(predicate)
    implied = [implied_predicate(part, usable) for part in predicate.parts]
    parts = [part for part in implied if part is not None]
    has_lost_a_branch = isinstance(predicate, Or) and len(parts) < len(predicate.parts)
    if not parts or has_lost_a_branch:
        return None
    return combine(type(predicate), parts)


def negate(predicate: Predicate) -> Predicate:
    """Return NOT of a predicate, pushed down to the leaves. Then only TRUE matters, and UNKNOWN can count as FALSE."""
    match predicate:
        case And(parts):
            return combine(Or, map(negate, parts))
        case Or(parts):
            return combine(And, map(negate, parts))
        case Not(part):
            return part
        case Compare(op, left, right) if not is_list(left):
            return Compare(OPPOSITE[op], left, right)
        case Truth(value):
            return predicate if value is None else Truth(not value)
    return Not(predicate)


def truth_value(predicate: Predicate) -> Case:
    """Return the predicate as a term: True, False or NULL."""
    return Case(((predicate, Constant(True)), (negate(predicate), Constant(False))), NULL, kinds.BOOL)


def membership(term: Term, values: Collection[Any], given: Callable[[Any], Value | Param] = Value) -> Predicate:
    """Build SQL's IN, for plain values that may include None."""
    test = In(term, given(frozenset(values) - {None}))
    if not values:  # false even of NULL
        return And((test, FALSE))
    return Or((test, UNKNOWN)) if None in values else test
