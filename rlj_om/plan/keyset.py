"""Keyset paging: the conditions that a row sorts after another, and where an index can start for them."""

from collections.abc import Sequence

from rlj_om.expr import functions, nodes
from rlj_om.expr.logic import combine, hide_from_planner, negate
from rlj_om.expr.nodes import FALSE, And, Compare, IsNull, Or, Param, Predicate, SortKey, Term

Position = Sequence[Param | None]  # a row's value of each sort key


def after(order: Sequence[SortKey], position: Position) -> tuple[Predicate, ...]:
    """Return the conditions that a row sorts after `position` in this order. NULL sorts first.

    The last is the exact condition. Any before it is a looser bound on the first key, for an index to start from. In
    `position`, None stands for NULL. The test UP_TO means "at most this value, or NULL".
    """
    ties: list[Predicate] = []  # that the row equals the position in each key so far
    branches: list[Predicate] = []  # for each key, that the row ties in the earlier ones and is later in this
    bound: list[Predicate] = []
    for (key, descending), last in zip(order, position, strict=True):
        term = nodes.as_single_value(key) if nodes.is_list(key) else key
        null = IsNull(term)
        same: Predicate = null
        if last is None:
            later = FALSE if descending else negate(null)
            start: list[Predicate] = [null] if descending else []
        else:
            same = Compare("==", term, last)
            later = Or((Compare("<", term, last), null)) if descending else Compare(">", term, last)
            start = [nodes.Test(functions.UP_TO, (term, last)) if descending else Compare(">=", term, last)]
        if not ties:  # the first key's bound is implied by the rest, but in a form that any index can start from
            bound = start
        branches.append(combine(And, [*ties, later]))
        ties.append(same)
    return (*bound, hide_from_planner(combine(Or, branches or [FALSE])))  # or it would be a union of lookups


def position_in(conditions: Sequence[Predicate], order: Sequence[SortKey]) -> dict[Term, Param | None] | None:
    """Return the position that `after` was given, if it made one of these conditions for this order."""
    return next(filter(None, (position_of(condition, order) for condition in conditions)), None)


def written_start(conditions: Sequence[Predicate], order: Sequence[SortKey]) -> list[tuple[Param, Param]]:
    """Return the position from which a condition such as SQL's `(a, b) > (x, y)` lets an index be read in this order.

    That condition comes as `a > x or (a = x and b > y)`, in which each `x` is a parameter of its own. So the result has
    a pair of parameters for each leading sort key: that of the `>`, and that of the `=`. A pair marks a start only if
    the query is run with the same value for both. A plain bound, such as `b > y`, gives its one parameter twice.
    """
    if not order:
        return []
    (term, descending), start = order[0], []
    beyond = "<" if descending else ">"
    for condition in conditions:
        match condition:
            # The AND of one part is the wrapper that `hide_from_planner` puts round the OR.
            case And((Or((Compare(op, left, Param() as bound), And((Compare("==", tied, Param() as tie), *rest)))),)):
                if op == beyond and left == tied == term:
                    return [(bound, tie), *written_start(rest, order[1:])]
            case Compare(op, left, Param() as bound) if op.startswith(beyond) and left == term:
                start = [(bound, bound)]
    return start


def position_of(condition: Predicate, order: Sequence[SortKey]) -> dict[Term, Param | None] | None:
    """Return the position that `after` was given, if this is the exact condition that it made for this order.

    The result maps each sort key's term to its parameter, or to None for NULL. The patterns pick out the last branch of
    the OR, which has one test for each key, and the condition is then rebuilt to confirm the guess.
    """
    match condition:
        case And((Or((*_, And(tests))),)) if len(tests) == len(order):
            pass
        case And(tests) if len(tests) == len(order) == 1:
            pass
        case _:
            return None
    position = [next((item for item in nodes.walk(test) if isinstance(item, Param)), None) for test in tests]
    if after(order, position)[-1] != condition:
        return None
    return {key.term: last for key, last in zip(order, position, strict=True)}
