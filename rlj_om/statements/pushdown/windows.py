"""Tells whether a window function gives the same values over a table's first rows as over all of them.

The first rows are those up to some value of the statement's first sort keys, which are the `order` here.

`lead` needs a later row, which may lie beyond those that were read. A marker is an extra result, `lead(1, n)` over the
same window. It is NULL just where that row is missing, which tells the caller that it must read more.
"""

from dataclasses import replace

from rlj_om.statements import types
from rlj_om.statements.inference import is_constant
from rlj_om.statements.sqlite.constants import evaluate
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import Expression, FunctionCall, OrderingTerm, Select
from rlj_om.statements.syntax.tree import column_of, same_expression, walk

_NEIGHBOURS = ("lag", "lead")
_OF_THE_WHOLE_PARTITION = ("ntile", "percent_rank", "cume_dist")  # whatever their frame
_RANKINGS = ("rank", "dense_rank", "row_number")


def sort_by_ranked_columns(select: Select) -> None:
    """Rewrite `order by rank() over (order by x) limit n` to sort by `x` first, in place.

    A rank rises in its window's order, so the results keep their order. An index may then give the first rows.
    """
    core = select.cores[0]
    if not (select.limit and select.order) or select.operators or core.distinct or core.grouped:
        return
    match select.order[0]:
        case OrderingTerm(node=FunctionCall(name=name, window=nodes.Window() as window), descending=False):
            if name in _RANKINGS and not window.partition and all(column_of(term.node) for term in window.order):
                select.order = [*window.order, *select.order]


def are_settled_by_first_rows(select: Select, order: list[OrderingTerm]) -> bool:
    """Say whether each of a SELECT's windows looks only at earlier rows, or at a later one that a marker confirms."""
    # An extra result would change what a compound or DISTINCT gives, and no marker can vouch for a sort key.
    may_have_markers = not (select.operators or select.cores[0].distinct or _window_calls(select.order))
    return all(
        _looks_only_back(call, order) or (may_have_markers and _looks_at_one_later_row(call, order))
        for call in _window_calls([select.cores[0].results, select.order])
    )


def markers(select: Select, order: list[OrderingTerm]) -> list[Expression]:
    """Return a result for each window that looks at a later row. It is NULL where that row has not been read."""
    one = nodes.LiteralValue("1", type=types.INT)
    calls = [call for call in _window_calls(select.cores[0].results) if _looks_at_one_later_row(call, order)]
    return [replace(call, arguments=[one, *call.arguments[1:2]], type=types.INT) for call in calls]


def _window_calls(tree: object) -> list[FunctionCall]:
    """Return the calls of window functions in a tree, without those of its subqueries."""
    subqueries = {item for item in walk(tree) if isinstance(item, Select)}
    return [item for item in walk(tree, subqueries) if isinstance(item, FunctionCall) and item.window]


def _looks_only_back(call: FunctionCall, order: list[OrderingTerm]) -> bool:
    """Say whether a window function uses no row that comes after the current one's ties in an order."""
    assert call.window
    if call.name in _NEIGHBOURS:
        return _has_forward_distance(call) and _runs_in(call, order if call.name == "lag" else _reversed(order))
    return call.name not in _OF_THE_WHOLE_PARTITION and "FOLLOWING" not in call.window.frame and _runs_in(call, order)


def _looks_at_one_later_row(call: FunctionCall, order: list[OrderingTerm]) -> bool:
    """Say whether a call is `lead` in an order or `lag` in its reverse. In a partition, that row might be anywhere."""
    assert call.window
    if call.name not in _NEIGHBOURS or call.window.partition:
        return False
    return _has_forward_distance(call) and _runs_in(call, order if call.name == "lead" else _reversed(order))


def _has_forward_distance(call: FunctionCall) -> bool:
    """Say whether `lag` or `lead` goes a constant number of rows in the direction of its name."""
    distances = [evaluate(node) if is_constant(node) else None for node in call.arguments[1:2]]
    return all(type(distance) is int and distance >= 0 for distance in distances)


def _runs_in(call: FunctionCall, order: list[OrderingTerm]) -> bool:
    """Say whether the ORDER BY of a call's window begins with these terms."""
    assert call.window
    return same_expression(call.window.order[: len(order)], order)


def _reversed(order: list[OrderingTerm]) -> list[OrderingTerm]:
    opposite = {"": "", "FIRST": "LAST", "LAST": "FIRST"}
    return [OrderingTerm(term.node, not term.descending, opposite[term.nulls]) for term in order]
