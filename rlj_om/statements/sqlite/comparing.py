"""Decides which key, if any, SQLite has to compare values by.

A key is a function whose results sort as the values should, for a type whose stored text does not.
"""

from collections.abc import Iterable

from rlj_om.statements import types
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import Expression
from rlj_om.statements.syntax.tree import walk
from rlj_om.statements.types import SqlType

_WITHOUT_COLLATION = (nodes.LiteralValue, nodes.BoundValue, nodes.FunctionCall, nodes.Concatenation)


def types_of(node: Expression) -> list[SqlType]:
    """Return the type of each value that an operand holds. A row or a subquery may hold several."""
    match node:
        case nodes.ScalarSubquery(select) | nodes.SubqueryRows(select):
            return list(select.types)
        case nodes.RowValue(parts):
            return [part.type for part in parts]
    return [node.type]


def key_kind(sql_types: Iterable[SqlType]) -> str | None:
    """Return the key by which values of these types are compared, if they need one."""
    present = list(sql_types)
    if any(sql_type.kind == "decimal" for sql_type in present):
        return "decimal" if types.widest_exact(present) else None
    return next((sql_type.key_name for sql_type in present if sql_type.key), None)


def folding_key(operands: list[Expression]) -> str | None:
    """Return the key that stands in for a comparison's collation, in the plain cases where one is sure to apply.

    The first operand's collation counts if it is a column, and else the second's. SQLite settles the other cases.
    """
    for node in operands:
        is_text_column = isinstance(node, nodes.ColumnReference) and node.type.kind == "text"
        if not (is_text_column or isinstance(node, _WITHOUT_COLLATION)):
            return None
    subject, *others = operands
    deciding = others[0] if len(others) == 1 and not isinstance(subject, nodes.ColumnReference) else subject
    if not deciding.type.collation or any(isinstance(item, nodes.Collate) for item in walk(operands)):
        return None
    return deciding.type.collation


def comparison_keys(operands: list[Expression]) -> list[str | None]:
    """Return the key by which operands are compared, for each of the values that one of them holds."""
    shapes = [types_of(node) for node in operands]
    if any(isinstance(node, nodes.Collate) for node in operands) or len(set(map(len, shapes))) > 1:
        return [None] * max(map(len, shapes))
    kinds = [key_kind(sql_type.uncollated for sql_type in column) for column in zip(*shapes, strict=True)]
    constants = [node for node in operands if isinstance(node, nodes.LiteralValue | nodes.BoundValue)]
    if kinds == ["ip"] and any(node.type is types.TEXT for node in constants):
        return [None]  # text that is no address has no place in the order of addresses
    return kinds
