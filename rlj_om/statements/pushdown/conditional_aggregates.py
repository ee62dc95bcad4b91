"""Reads the several ways of writing a conditional count or sum as one: a value, or a CASE that picks among values."""

from dataclasses import replace

from rlj_om.statements import types
from rlj_om.statements.inference import constant
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import CaseExpression, Expression

_TESTS = (
    nodes.ComparisonOperation,
    nodes.IsOperation,
    nodes.Between,
    nodes.Membership,
    nodes.PatternMatch,
    nodes.Conjunction,
    nodes.Disjunction,
    nodes.LogicalNot,
)


def filtered_argument(call: nodes.FunctionCall) -> Expression:
    """Return what an aggregate takes in of each row. That is NULL where its FILTER leaves the row out."""
    value = call.arguments[0] if call.arguments else constant(1)
    return CaseExpression(None, [call.filter], [value, constant(None)], type=value.type) if call.filter else value


def as_case(node: Expression) -> CaseExpression | None:
    """Return a CASE, an `iif` or a test as a CASE whose WHENs are whole conditions. Return None for anything else."""
    match node:
        case CaseExpression(None):  # `CASE WHEN a = 1 ...`
            return node
        case CaseExpression(Expression() as base, whens):  # `CASE a WHEN 1 ...`
            tests: list[Expression] = [nodes.ComparisonOperation("=", base, when, type=types.INT) for when in whens]
            return replace(node, base=None, whens=tests)
        case nodes.FunctionCall("iif", [test, if_true, otherwise]):
            return CaseExpression(None, [test], [if_true, otherwise], type=node.type)
    if isinstance(node, _TESTS):  # it is 1, 0 or NULL
        opposite = nodes.LogicalNot(node, type=types.INT)
        return CaseExpression(None, [node, opposite], [constant(1), constant(0), constant(None)], type=types.INT)
    return None
