"""Takes tests of row values, such as `(a, b) = (1, 2)`, apart into the tests of single values that indexes serve."""

from rlj_om.statements import types
from rlj_om.statements.inference import is_constant
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import Expression
from rlj_om.statements.syntax.tree import walk


def row_comparison(operator: str, lefts: list[Expression], rights: list[Expression]) -> Expression:
    """Write a comparison of two rows of values as comparisons of single values.

    For example, `(a, b) <= (x, y)` gives `a < x or (a = x and b <= y)`.
    """

    def compared(sign: str, place: int = 0) -> Expression:
        return nodes.ComparisonOperation(sign, lefts[place], rights[place], type=types.INT)

    if operator in ("=", "!="):
        tests = [compared(operator, place) for place in range(len(lefts))]
        return nodes.Conjunction(tests) if operator == "=" else nodes.Disjunction(tests)
    if len(lefts) == 1:
        return compared(operator)
    rest = row_comparison(operator, lefts[1:], rights[1:])
    return nodes.Disjunction([compared(operator[0]), nodes.Conjunction([compared("="), rest])])


def implied_tests(node: Expression) -> list[Expression]:
    """Return simpler tests that hold wherever a test of row values does. Any other condition is returned as it is.

    They may let more rows through: `(a, b) in ((1, 2), (3, 4))` gives `a in (1, 3)` and `b in (2, 4)`.
    """
    rows = [operand.parts for operand in node.operands if isinstance(operand, nodes.RowValue)]
    has_only_equally_long_rows = len(rows) == len(node.operands) and len(set(map(len, rows))) == 1
    if not has_only_equally_long_rows or any(isinstance(item, nodes.Collate) for item in walk(rows)):
        return [node]
    match node:
        case nodes.ComparisonOperation("="):
            return row_comparison("=", *rows).operands
        case nodes.Between(subject, low, high):
            bounds = ((">=", low), ("<=", high))
            return [nodes.ComparisonOperation(sign, subject, bound, type=types.INT) for sign, bound in bounds]
        case nodes.Membership() if all(is_constant(value) for row in rows[1:] for value in row):
            return [nodes.Membership(subject, listed, type=types.INT) for subject, *listed in zip(*rows, strict=True)]
    return [node]
