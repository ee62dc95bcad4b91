"""Finds the LEFT JOINs whose padded rows a WHERE drops, and those of which it keeps no others.

A padded row has NULLs in the place of a source for which the join found no match.
"""

from rlj_om.statements.inference import is_null_constant
from rlj_om.statements.pushdown.origins import has_simple_joins
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import Expression, FromSource, Select, SelectCore, SourceColumn
from rlj_om.statements.syntax.tree import column_of, conjuncts, walk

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
    """Make an inner join, in place, of each whose padded rows are dropped, so that either side can be read first."""
    for core in (item for item in walk(select) if isinstance(item, SelectCore) and has_simple_joins(item)):
        for source in core.sources:
            if source.join == "LEFT" and core.where and _drops_padded_rows(core.where, source):
                source.join = "INNER"


def keeps_only_padded_rows(core: SelectCore, source: FromSource) -> bool:
    """Say whether a SELECT keeps only the rows for which a LEFT JOIN found no match in this source.

    That is so in `a left join b on b.a = a.id where b.id is null`: WHERE wants NULL where no match can have it.
    """
    if source.join != "LEFT" or not has_simple_joins(core):
        return False
    for node in conjuncts(core.where):
        match node:
            case nodes.IsOperation(_, nodes.ColumnReference(column), other) if is_null_constant(other):
                if column.source is source and is_never_null_under(column, source.on):
                    return True
    return False


def is_never_null_under(column: SourceColumn, condition: Expression | None) -> bool:
    """Say whether a field has a value in each of its table's rows that meets a condition."""
    # Only a model's field has a `table_column`. A float or an untyped value may be NaN, which SQLite takes as NULL.
    if not column.table_column or column.type.kind in ("float", "any"):
        return False
    for node in conjuncts(condition):
        match node:
            case nodes.ComparisonOperation() if column in map(column_of, node.operands):
                return True
            case nodes.LogicalNot(nodes.IsOperation(_, subject, other)) if column_of(subject) is column:
                if is_null_constant(other):
                    return True
    return not column.table_column.nullable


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
