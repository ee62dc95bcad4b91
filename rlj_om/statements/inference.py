"""The type of each expression, as far as results and exact arithmetic depend on it."""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from datetime import date
from decimal import Decimal
from typing import Any

from rlj_om.errors import QueryError
from rlj_om.statements import types
from rlj_om.statements.tokens import unquoted
from rlj_om.statements.tree import ARITHMETIC, COMPARISONS, Call, Column, Node, Select, walk
from rlj_om.statements.types import DECIMAL, INT, WHOLE, Type

LARGEST = 2**63 - 1
_AGGREGATES = frozenset(
    """avg count group_concat json_group_array json_group_object jsonb_group_array jsonb_group_object max median min
    percentile percentile_cont percentile_disc string_agg sum total""".split()  # noqa: SIM905
)
_COUNTING = frozenset(
    """count dense_rank instr json_array_length length ntile octet_length rank row_number sign unicode
    """.split()  # noqa: SIM905
)
_READING_TEXT = frozenset(
    """concat concat_ws glob group_concat hex instr length like lower ltrim octet_length quote replace rtrim string_agg
    substr substring trim typeof upper""".split()  # noqa: SIM905
)
_VOLATILE = ("random", "randomblob", "changes", "total_changes", "last_insert_rowid")
_WHOLE_OPERATORS = ("and", "or", "not", "is", "truth", "between", "in", "like", "exists", "~", "&", "|", "<<", ">>")


def constant(value: Any) -> Node:
    """A parameter's value, or one that stands in for a literal."""
    if isinstance(value, bytearray | memoryview):
        value = bytes(value)
    if (isinstance(value, Decimal) and value.is_nan()) or (isinstance(value, float) and math.isnan(value)):
        value = None  # as in SQLite
    if isinstance(value, int) and not -LARGEST - 1 <= value <= LARGEST:
        value = Decimal(value)
    if isinstance(value, Decimal) and not (value.is_finite() and abs(value.adjusted()) < 400):
        value = float(value)
    own = types.of_value(value)
    if own is types.ANY:
        raise QueryError(f"A parameter cannot be a {type(value).__name__}. Give a number, text, a date or bytes.")
    return Node("constant", value=value, type=own)


def literal_value(text: str) -> Any:
    """A number with a point is a Decimal here, which only counts beside another."""
    if text[-1] == "'":
        return unquoted(text) if text[0] == "'" else bytes.fromhex(text[2:-1])
    if text == "NULL":
        return None
    digits = text.lstrip("-")
    if digits[:2].lower() == "0x":
        number = (int(digits, 16) + LARGEST + 1) % 2**64 - LARGEST - 1
        return number if digits == text else -number
    if len(digits) < 40 and digits.isdigit() and -LARGEST - 1 <= int(text) <= LARGEST:
        return int(text)
    return Decimal(text) if 1e-300 < abs(float(text)) < 1e300 or "e" not in text.lower() else float(text)


def is_aggregate(node: Node) -> bool:
    call = node.value
    if node.op != "call" or call.window or call.name not in _AGGREGATES:
        return False
    return len(node.args) == 1 or call.name not in ("min", "max")


def is_nullif(node: Node) -> bool:
    """Say whether it is a well-formed call of `nullif`, which compares its two arguments."""
    return node.op == "call" and node.value.name == "nullif" and len(node.args) == 2


def is_constant(tree: Node, given: Collection[Column] = ()) -> bool:
    """Whether it has no collation, and its value depends on nothing but these columns."""
    if tree.op in ("literal", "constant"):
        return True
    for item in walk(tree):
        op = item.op if isinstance(item, Node) else ""
        if op in ("collate", "row") or (op == "column" and item.value not in given) or (op and is_aggregate(item)):
            return False
        if isinstance(item, Select) or (isinstance(item, Call) and (item.window or item.name in _VOLATILE)):
            return False
    return True


def choices(node: Node) -> list[int]:
    """The positions of the arguments, where its value is always that of one of them or NULL."""
    count = len(node.args)
    if node.op == "case":
        return [*range(node.value + 1, count - 1, 2), count - 1]
    name = node.value.name if node.op == "call" and count else node.op
    if name in ("coalesce", "ifnull", "min", "max"):
        return list(range(count))
    if name in ("iif", "if"):
        return sorted({*range(1, count, 2), count - 1})
    if name in ("lag", "lead"):
        return [0, 2] if count > 2 else [0]
    first = ("positive", "nullif", "first_value", "last_value", "nth_value", "likely", "unlikely", "likelihood")
    return [0] if name in first else []


def is_field(node: Node) -> bool:
    """Whether its values are a field's own, and not calculated."""
    return bool(node.value.is_field) if node.op == "column" else any(is_field(node.args[n]) for n in choices(node))


def has_affinity(node: Node) -> bool:
    """Say whether SQLite would convert what is compared with it to its own type, as it does for a table's column."""
    if node.op in ("select", "rows"):
        return has_affinity(node.value.cores[-1].results[0].node)
    return bool(node.value.has_affinity) if node.op == "column" else node.op == "cast"


def reads_as_text(node: Node) -> bool:
    """Say whether its value shows how its arguments are written, so that 38 and 38.0 differ."""
    if node.op == "cast":
        return affinity_of(node.value) in ("TEXT", "BLOB")
    if node.op != "call":
        return node.op in ("||", "like")
    if node.value.name in ("printf", "format") and node.args:
        template = node.args[0]
        return template.op not in ("literal", "constant") or bool(
            re.search(r"%[^a-zA-Z%]*[sqQwz]", str(template.value))
        )
    return node.value.name in _READING_TEXT or node.value.name.startswith("json")


def writes_calculated_decimal(tree: Any) -> bool:
    """Say whether it makes text of a Decimal that only its inputs can show to be an integer or a float."""

    def is_always_float(node: Node) -> bool:
        return node.op == "constant" or (node.op == "call" and node.value.name in ("round", "avg"))

    readers = [item for item in walk(tree) if isinstance(item, Node) and reads_as_text(item)]
    decimals = [arg for node in readers for arg in node.args if arg.type.kind == "decimal"]
    return not all(is_field(node) or is_always_float(node) for node in decimals)


def exact(node: Node) -> Node | None:
    """The expression with its floating-point constants as Decimals, if no other float has a part in it."""
    if node.type.kind in ("decimal", *WHOLE):
        return node
    if node.type is types.FLOAT and node.op in ("literal", "constant"):
        value = literal_value(node.value) if node.op == "literal" else node.value
        return constant(Decimal(str(value))) if math.isfinite(value) else None
    if is_aggregate(node):
        return None
    positions = range(len(node.args)) if node.op in (*ARITHMETIC, "negative") else choices(node)
    args = list(node.args)
    for position in positions:
        found = exact(args[position])
        if found is None:
            return None
        args[position] = found
    return replace(node, args=args, type=DECIMAL) if positions else None


def beside_decimals(nodes: list[Node]) -> list[Node]:
    """Operands of one operator. Beside a Decimal, 0.1 is exactly a tenth."""
    if any(node.type.kind == "decimal" for node in nodes):
        found = [node for node in map(exact, nodes) if node]
        if len(found) == len(nodes):
            return found
    return nodes


def typed(node: Node, evaluate: Callable[[Node], Any]) -> Node:
    """Gives a type to a node whose arguments have theirs. `evaluate` gives the value of a constant expression."""
    if node.op in (*COMPARISONS, "is", "between", "in") or is_nullif(node):
        node.args = _compared(node.args, evaluate)
    elif node.op == "case" and node.value:
        tests = [0, *range(1, len(node.args) - 1, 2)]
        _put(node, tests, _compared([node.args[position] for position in tests], evaluate))
    if positions := choices(node):
        _put(node, positions, beside_decimals([node.args[position] for position in positions]))
        node.type = types.common([node.args[position].type for position in positions])
        if node.op != "positive":
            node.type = node.type.uncollated
        return node
    if node.op in ARITHMETIC:
        node.args = beside_decimals(node.args)
    node.type = _computed(node)
    if node.type is types.ANY and any(arg.type.secret for arg in node.args):
        node.type = types.SECRET
    return node


def _put(node: Node, positions: list[int], args: list[Node]) -> None:
    for position, arg in zip(positions, args, strict=True):
        node.args[position] = arg


def _computed(node: Node) -> Type:
    op, found = node.op, [arg.type.kind for arg in node.args]
    if op == "literal":
        value = literal_value(node.value)
        return types.FLOAT if isinstance(value, Decimal) else types.of_value(value)
    if op in ("select", "rows"):
        first: Type = node.value.types[0]
        return first if op == "rows" else first.uncollated
    if op in COMPARISONS or op in _WHOLE_OPERATORS or (op == "%" and set(found) <= set(WHOLE)):
        return INT
    if op == "cast":
        affinity = affinity_of(node.value)
        return INT if affinity == "INTEGER" else DECIMAL if (affinity, *found) == ("NUMERIC", "decimal") else types.ANY
    name = node.value.name if op == "call" else op
    if name in _COUNTING:
        return INT
    if name in ("round", "avg"):
        return DECIMAL if found[:1] == ["decimal"] else types.ANY
    if name in (*ARITHMETIC, "negative", "abs", "sum"):
        return types.widest_exact(arg.type for arg in node.args) or types.ANY
    return types.ANY


def affinity_of(name: str) -> str:
    """SQLite's rule for the name of a type."""
    rules = {"INT": "INTEGER", "CHAR": "TEXT", "CLOB": "TEXT", "TEXT": "TEXT", "BLOB": "BLOB"}
    rules |= {"REAL": "REAL", "FLOA": "REAL", "DOUB": "REAL"}
    return next((affinity for part, affinity in rules.items() if part in name), "NUMERIC")


def _compared(nodes: list[Node], evaluate: Callable[[Node], Any]) -> list[Node]:
    """Constants in the type of what they are compared with: '2026-03-04' beside a datetime is that day's midnight."""
    if all(node.op == "row" and len(node.args) == len(nodes[0].args) for node in nodes):
        columns = [_compared(list(column), evaluate) for column in zip(*(node.args for node in nodes), strict=True)]
        return [Node("row", list(row)) for row in zip(*columns, strict=True)]
    parse = next((node.type.parse for node in nodes if node.type.parse and node.op != "constant"), None)
    if not parse:
        return beside_decimals(nodes)

    def parsed(node: Node) -> Node:
        try:
            text = evaluate(node) if is_constant(node) else None
            text = str(text) if type(text) is date else text
            return constant(parse(text)) if isinstance(text, str) else node
        except ValueError:
            return node

    return list(map(parsed, nodes))
