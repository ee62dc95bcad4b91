"""Makes an inner join of each LEFT JOIN whose padded rows a WHERE drops anyway, so that either side can be read first.

A padded row has NULLs in the place of a source for which the join found no match.
"""

from rlj_om.statements.pushdown.origins import has_simple_joins
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import Expression, FromSource, Select, SelectCore
from rlj_om.statements.syntax.tree import walk

# The operations whose result is NULL if any operand is.
_KEEPING_NULL = (
    nodes.ArithmeticOperation,
    nodes.Remainder,
    nodes.Concatenation,
    nodes.UnaryMinus,
    nodes.JsonExtraction,
    nodes.Cast,
)


def make_left_joins_inner(select: Select) -> None:
    """Change those joins in place, in the statement and its subqueries."""
    for core in (item for item in walk(select) if isinstance(item, SelectCore) and has_simple_joins(item)):
        for source in core.sources:
            if source.join == "LEFT" and core.where and _drops_padded_rows(core.where, source):
                source.join = "INNER"


def _drops_padded_rows(condition: Expression, source: FromSource) -> bool:
    """Say whether a condition cannot be true where all of a source's columns are NULL."""
    match condition:
        case nodes.Conjunction(parts):
            return any(_drops_padded_rows(part, source) for part in parts)
        case nodes.Disjunction(parts):
            return all(_drops_padded_rows(part, source) for part in parts)
        case nodes.ComparisonOperation(_, left, right):
            return is_null_when_padded(left, source) or is_null_when_padded(right, source)
        case nodes.Between(subject) | nodes.Membership(subject):
            return is_null_when_padded(subject, source)
    return False


def is_null_when_padded(value: Expression, source: FromSource) -> bool:
    """Say whether an expression is sure to be NULL where an outer join has found no row for a source."""
    if isinstance(value, _KEEPING_NULL):
        return any(is_null_when_padded(operand, source) for operand in value.operands)
    return isinstance(value, nodes.ColumnReference) and value.column.source is source
