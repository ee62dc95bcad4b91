"""Works out the type of each expression, as far as results and exact arithmetic depend on it."""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from datetime import date
from decimal import Decimal
from typing import Any

from rlj_om.errors import QueryError
from rlj_om.statements import types
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import Expression, Select, SourceColumn
from rlj_om.statements.syntax.tokens import unquoted
from rlj_om.statements.syntax.tree import walk
from rlj_om.statements.types import DECIMAL, INT, INTEGER_KINDS, SqlType
from rlj_om.statements.variables import derived

MAX_INTEGER = 2**63 - 1
_AGGREGATES = frozenset(
    """avg count group_concat json_group_array json_group_object jsonb_group_array jsonb_group_object max median min
    percentile percentile_cont percentile_disc string_agg sum total""".split()  # noqa: SIM905
)
_INTEGER_FUNCTIONS = frozenset(
    """count dense_rank instr json_array_length length ntile octet_length rank row_number sign unicode
    """.split()  # noqa: SIM905
)
_TEXT_FUNCTIONS = frozenset(
    """concat concat_ws glob group_concat hex instr length like lower ltrim octet_length quote replace rtrim string_agg
    substr substring trim typeof upper""".split()  # noqa: SIM905
)
_VOLATILE = ("random", "randomblob", "changes", "total_changes", "last_insert_rowid")
_GIVING_FIRST_ARGUMENT = ("nullif", "first_value", "last_value", "nth_value", "likely", "unlikely", "likelihood")
_COMPARING = (nodes.ComparisonOperation, nodes.IsOperation, nodes.Between, nodes.Membership)
_GIVING_INTEGERS = (
    *_COMPARING,
    nodes.Conjunction,
    nodes.Disjunction,
    nodes.LogicalNot,
    nodes.TruthTest,
    nodes.PatternMatch,
    nodes.ExistsSubquery,
    nodes.BitwiseNot,
    nodes.BitwiseOperation,
)


def constant(value: Any) -> nodes.BoundValue:
    """Return the typed node for a Python value, or raise QueryError if SQL has no type for it."""
    if isinstance(value, bytearray | memoryview):
        value = bytes(value)
    if (isinstance(value, Decimal) and value.is_nan()) or (isinstance(value, float) and math.isnan(value)):
        value = None  # as in SQLite
    if isinstance(value, int) and not -MAX_INTEGER - 1 <= value <= MAX_INTEGER:
        value = Decimal(value)
    if isinstance(value, Decimal) and not (value.is_finite() and abs(value.adjusted()) < 400):
        value = float(value)
    sql_type = types.of_value(value)
    if sql_type is types.ANY:
        raise QueryError(f"A parameter cannot be a {type(value).__name__}. Give a number, text, a date or bytes.")
    return nodes.BoundValue(value, type=sql_type)


def literal_value(text: str) -> Any:
    """Return the Python value of a literal's text.

    A number with a point becomes a Decimal, whose exactness is used only where it stands beside another Decimal.
    """
    if text[-1] == "'":
        return unquoted(text) if text[0] == "'" else bytes.fromhex(text[2:-1])
    if text == "NULL":
        return None
    digits = text.lstrip("-")
    if digits[:2].lower() == "0x":
        number = (int(digits, 16) + MAX_INTEGER + 1) % 2**64 - MAX_INTEGER - 1
        return number if digits == text else -number
    if len(digits) < 40 and digits.isdigit() and -MAX_INTEGER - 1 <= int(text) <= MAX_INTEGER:
        return int(text)
    return Decimal(text) if 1e-300 < abs(float(text)) < 1e300 or "e" not in text.lower() else float(text)


def is_aggregate(node: Expression) -> bool:
    """Say whether an expression is a call that makes one value of a group's rows."""
    if not isinstance(node, nodes.FunctionCall) or node.window or node.name not in _AGGREGATES:
        return False
    return len(node.arguments) == 1 or node.name not in ("min", "max")


def is_nullif(node: Expression) -> bool:
    """Say whether an expression is a well-formed call of `nullif`, which compares its two arguments."""
    return isinstance(node, nodes.FunctionCall) and node.name == "nullif" and len(node.arguments) == 2


def is_volatile(call: nodes.FunctionCall) -> bool:
    """Say whether a call may give another value each time."""
    return call.name in _VOLATILE


def has_volatile_call(tree: Any) -> bool:
    """Say whether a tree calls a function that may give another value each time."""
    return any(isinstance(item, nodes.FunctionCall) and is_volatile(item) for item in walk(tree))


def is_null_constant(node: Expression) -> bool:
    """Say whether an expression is NULL, written out or given as a parameter."""
    return node.type is types.NULL and is_constant(node)


def is_constant(tree: Expression, given: Collection[SourceColumn] = ()) -> bool:
    """Say whether an expression has no collation, and depends on no column but those that are `given`."""
    if isinstance(tree, nodes.LiteralValue | nodes.BoundValue):
        return True
    for item in walk(tree):
        match item:
            case nodes.ColumnReference(column) if column not in given:
                return False
            case nodes.FunctionCall() if item.window or is_volatile(item) or is_aggregate(item):
                return False
            case nodes.Collate() | nodes.RowValue() | Select():
                return False
    return True


def picked_operands(node: Expression) -> list[int]:
    """Return the positions of the operands that an expression picks its value from, as CASE and coalesce do.

    The list is empty for an expression that calculates a new value.
    """
    count = len(node.operands)
    match node:
        case nodes.UnaryPlus():
            return [0]
        case nodes.CaseExpression():
            return list(range(len(node.tests), count))
        case nodes.FunctionCall(name) if count:
            if name in ("coalesce", "ifnull", "min", "max"):
                return list(range(count))
            if name in ("iif", "if"):
                return sorted({*range(1, count, 2), count - 1})
            if name in ("lag", "lead"):
                return [0, 2] if count > 2 else [0]
            if name in _GIVING_FIRST_ARGUMENT:
                return [0]
    return []


def is_field(node: Expression) -> bool:
    """Say whether an expression's values come straight from a model's field, and are not calculated."""
    if isinstance(node, nodes.ColumnReference):
        return node.column.is_field
    operands = node.operands
    return any(is_field(operands[position]) for position in picked_operands(node))


def has_affinity(node: Expression) -> bool:
    """Say whether SQLite converts what is compared with an expression to its type, as for a table's column."""
    match node:
        case nodes.ScalarSubquery(select) | nodes.SubqueryRows(select):
            return has_affinity(select.cores[-1].results[0].node)
        case nodes.ColumnReference(column):
            return column.has_affinity
    return isinstance(node, nodes.Cast)


def reads_as_text(node: Expression) -> bool:
    """Say whether an expression's value shows how its operands are written, so that 38 and 38.0 differ."""
    match node:
        case nodes.Cast(type_name=type_name):
            return affinity_of(type_name) in ("TEXT", "BLOB")
        case nodes.FunctionCall("printf" | "format", [nodes.LiteralValue(template) | nodes.BoundValue(template), *_]):
            return bool(re.search(r"%[^a-zA-Z%]*[sqQwz]", str(template)))
        case nodes.FunctionCall(name):
            return name in _TEXT_FUNCTIONS or name in ("printf", "format") or name.startswith("json")
    return isinstance(node, nodes.Concatenation | nodes.PatternMatch)


def writes_calculated_decimal(tree: Any) -> bool:
    """Say whether a tree makes text of a Decimal that only its inputs can show to be an integer or a float."""

    def is_always_float(node: Expression) -> bool:
        if isinstance(node, nodes.FunctionCall):
            return node.name in ("round", "avg")
        return isinstance(node, nodes.BoundValue)

    readers = [item for item in walk(tree) if isinstance(item, Expression) and reads_as_text(item)]
    decimals = [operand for node in readers for operand in node.operands if operand.type.kind == "decimal"]
    return not all(is_field(node) or is_always_float(node) for node in decimals)


def as_exact(node: Expression) -> Expression | None:
    """Return the expression with its floating-point constants as Decimals, if no other float has a part in it."""
    if node.type.kind in ("decimal", *INTEGER_KINDS):
        return node
    if node.type is types.FLOAT and isinstance(node, nodes.LiteralValue | nodes.BoundValue):
        return derived(node, _float_as_decimal)
    operands = list(node.operands)
    is_arithmetic = isinstance(node, nodes.ArithmeticOperation | nodes.UnaryMinus)
    positions = range(len(operands)) if is_arithmetic else picked_operands(node)
    if is_aggregate(node) or not positions:
        return None
    for position in positions:
        found = as_exact(operands[position])
        if found is None:
            return None
        operands[position] = found
    return replace(node.with_operands(operands), type=DECIMAL)


def _float_as_decimal(node: Any) -> nodes.BoundValue | None:
    """Return a literal or a value that is a float as a Decimal, if it is finite."""
    value = literal_value(node.text) if isinstance(node, nodes.LiteralValue) else node.value
    return constant(Decimal(str(value))) if math.isfinite(value) else None


def exact_beside_decimals(operands: list[Expression]) -> list[Expression]:
    """Return one operator's operands, made exact if one is a Decimal. Beside a Decimal, 0.1 is exactly a tenth."""
    if any(node.type.kind == "decimal" for node in operands):
        found = [node for node in map(as_exact, operands) if node]
        if len(found) == len(operands):
            return found
    return operands


def with_type(node: Expression, operands: list[Expression], evaluate: Callable[[Expression], Any]) -> Expression:
    """Return a copy of the node that has a type, and these operands, which have theirs.

    Constants among them take the type of what they stand beside. `evaluate` gives the value of a constant expression.
    """
    operands = list(operands)
    if isinstance(node, _COMPARING) or is_nullif(node):
        operands = _coerce_compared(operands, evaluate)
    elif isinstance(node, nodes.CaseExpression) and node.base:
        operands[: len(node.tests)] = _coerce_compared(operands[: len(node.tests)], evaluate)
    elif isinstance(node, nodes.ArithmeticOperation):
        operands = exact_beside_decimals(operands)
    positions = picked_operands(node)
    chosen = exact_beside_decimals([operands[position] for position in positions])
    for position, operand in zip(positions, chosen, strict=True):
        operands[position] = operand

    node = node.with_operands(operands)
    if chosen:
        shared = types.common_type([operand.type for operand in chosen])
        node.type = shared if isinstance(node, nodes.UnaryPlus) else shared.uncollated
    else:
        node.type = _calculated_type(node)
        if node.type is types.ANY and any(operand.type.secret for operand in operands):
            node.type = types.SECRET
    return node


def _calculated_type(node: Expression) -> SqlType:
    """Return the type of a value that is not simply one of the node's operands."""
    operand_kinds = [operand.type.kind for operand in node.operands]
    match node:
        case nodes.LiteralValue(text):
            value = literal_value(text)
            return types.FLOAT if isinstance(value, Decimal) else types.of_value(value)
        case nodes.SubqueryRows(select):
            return select.types[0]
        case nodes.ScalarSubquery(select):
            return select.types[0].uncollated
        case nodes.Remainder() if set(operand_kinds) <= set(INTEGER_KINDS):
            return INT
        case nodes.Cast(type_name=type_name) if affinity_of(type_name) == "INTEGER":
            return INT
        case nodes.Cast(type_name=type_name) if affinity_of(type_name) == "NUMERIC" and operand_kinds == ["decimal"]:
            return DECIMAL
        case nodes.FunctionCall(name) if name in _INTEGER_FUNCTIONS:
            return INT
        case nodes.FunctionCall("substr" | "substring", [text, *_]) if text.type is types.TEXT:
            return types.TEXT
        case nodes.FunctionCall("round" | "avg") if operand_kinds[:1] == ["decimal"]:
            return DECIMAL
        case nodes.ArithmeticOperation() | nodes.UnaryMinus() | nodes.FunctionCall("abs" | "sum"):
            return types.widest_exact(operand.type for operand in node.operands) or types.ANY
    return INT if isinstance(node, _GIVING_INTEGERS) else types.ANY


def affinity_of(name: str) -> str:
    """Return the affinity that SQLite gives to the name of a type, such as TEXT for VARCHAR."""
    rules = {"INT": "INTEGER", "CHAR": "TEXT", "CLOB": "TEXT", "TEXT": "TEXT", "BLOB": "BLOB"}
    rules |= {"REAL": "REAL", "FLOA": "REAL", "DOUB": "REAL"}
    return next((affinity for part, affinity in rules.items() if part in name), "NUMERIC")


def _coerce_compared(operands: list[Expression], evaluate: Callable[[Expression], Any]) -> list[Expression]:
    """Give constants the type of what they are compared with: '2026-03-04' beside a datetime is that day's midnight."""
    rows = [node.parts for node in operands if isinstance(node, nodes.RowValue)]
    if len(rows) == len(operands) and len(set(map(len, rows))) == 1:
        columns = [_coerce_compared(list(column), evaluate) for column in zip(*rows, strict=True)]
        return [nodes.RowValue(list(row)) for row in zip(*columns, strict=True)]
    parsers = (node.type.parse for node in operands if not isinstance(node, nodes.BoundValue))
    parse = next(filter(None, parsers), None)
    if not parse:
        return exact_beside_decimals(operands)

    def parsed(node: Expression) -> nodes.BoundValue | None:
        """Return a constant as a value of the compared type, if it is a text or a date that stands for one."""
        try:
            text = evaluate(node)
            text = str(text) if type(text) is date else text
            return constant(parse(text)) if isinstance(text, str) else None
        except ValueError:
            return None

    return [(derived(node, parsed) if is_constant(node) else None) or node for node in operands]
