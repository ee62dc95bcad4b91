"""A bound tree as the text that SQLite runs.

A Decimal is text there. Its arithmetic goes through exact functions, it compares by a key, and anything else is
given it as a number. Other types with a key (see `types`) compare in the same way.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from rlj_om.api.rows import UniqueNames
from rlj_om.statements import types
from rlj_om.statements.functions import FLOAT_MARK
from rlj_om.statements.inference import choices, exact, has_affinity, is_aggregate, is_field, is_nullif, reads_as_text
from rlj_om.statements.parser import PRECEDENCE
from rlj_om.statements.tree import (
    ARITHMETIC,
    COMPARISONS,
    Call,
    Column,
    Core,
    Node,
    Order,
    Select,
    Source,
    Window,
    walk,
)
from rlj_om.statements.types import Type

_SIGNS = {"not": "NOT ", "negative": "-", "positive": "+", "~": "~"}
_MOST_OPERANDS = 100  # in one call: SQLite allows 127 arguments


_PARAMETER_EDGE = "\0"  # on both sides of a parameter's number, until the text is whole. No statement holds it


class Sql(NamedTuple):
    """A statement for SQLite, and the value of each `?` in it."""

    text: str
    parameters: list[Any]


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def keyed(text: str, kind: str | None) -> str:
    return f"rlj_{kind}_key({text})" if kind else text


def key_column(column: Column) -> str:
    """Holds a column's keys, to be indexed. SQLite 3.40 joins wrongly through an index on an expression."""
    return quoted(f"{column.stored} (key)")


def key_of(column: Column) -> str:
    """What its `key_column` holds."""
    return keyed(quoted(column.stored), key_kind([column.type]))


def key_kind(found: Iterable[Type]) -> str | None:
    """The key by which values of these types are compared, if they need one."""
    present = list(found)
    if any(own.kind == "decimal" for own in present):
        return "decimal" if types.widest_exact(present) else None
    return next((own.key_name for own in present if own.key), None)


def _folding_key(operands: list[Node]) -> str | None:
    """Return the key that stands in for a comparison's collation, in the plain cases where one is sure to apply.

    The first operand's collation counts if it is a column, and else the second's. SQLite settles the other cases.
    """
    for node in operands:
        is_text_column = node.op == "column" and node.type.kind == "text"
        if not (is_text_column or node.op in ("literal", "constant", "call", "||")):
            return None
    subject, *others = operands
    deciding = others[0] if subject.op != "column" and len(others) == 1 else subject
    if not deciding.type.collation or any(isinstance(item, Node) and item.op == "collate" for item in walk(operands)):
        return None
    return deciding.type.collation


def _comparison_keys(operands: list[Node]) -> list[str | None]:
    """Return the key by which operands are compared, for each of the values that one of them holds."""
    shapes = [_types_of(node) for node in operands]
    if any(node.op == "collate" for node in operands) or len(set(map(len, shapes))) > 1:
        return [None] * max(map(len, shapes))
    kinds = [key_kind(own.uncollated for own in column) for column in zip(*shapes, strict=True)]
    has_other_text = any(node.op in ("literal", "constant") and node.type is types.TEXT for node in operands)
    return [None] if kinds == ["ip"] and has_other_text else kinds  # what is no address has no place in their order


class Names:
    """Gives each thing a name of its own, as near as can be to the one it asks for."""

    def __init__(self) -> None:
        self._given: dict[Any, str] = {}
        self._free = UniqueNames(" ", fold=str.casefold)

    def of(self, thing: Any, wanted: str) -> str:
        if thing not in self._given:
            self._given[thing] = quoted(self._free(re.sub(r"(?i)^sqlite_", r"_\g<0>", wanted)))
        return self._given[thing]


class Renderer:
    def __init__(self, staged: Mapping[Source, str] | None = None, with_keys: Collection[Column] = ()) -> None:
        self.staged = staged or {}  # the table in SQLite that holds each source's rows
        self.with_keys = with_keys  # the columns that have a `key_column` beside them
        self._parameters: list[Any] = []
        self._names = Names()

    def finished(self, text: str) -> Sql:
        """Return rendered text with plain `?` placeholders. Some versions of Python warn of numbered ones."""
        pieces = text.split(_PARAMETER_EDGE)
        return Sql("?".join(pieces[::2]), [self._parameters[int(number)] for number in pieces[1::2]])

    # Statements

    def select(self, select: Select) -> str:
        commons = [
            f"{self._names.of(common, common.name)} AS {common.hint} ({self.select(common.select)})"
            for common in select.commons
        ]
        words = ["WITH RECURSIVE " + ", ".join(commons)] if commons else []
        compound = bool(select.operators)
        compares = compound and bool(select.order or set(select.operators) - {"UNION ALL"})
        for operator, core in zip(["", *select.operators], select.cores, strict=True):
            words += [operator, self._core(core, select.types, compares or core.distinct)]
        if select.order:
            results = [result.node for result in select.cores[0].results]
            words.append(self._order(select.order, results, compound))
        for word, node in (("LIMIT", select.limit), ("OFFSET", select.offset)):
            words += [word, self.plain(node)] if node else []
        return " ".join(filter(None, words))

    def distinct(self, column: Column, source: Source, where: Node, limit: int) -> str:
        """The values of a column, in the rows of its source that meet a condition."""
        name = f"{self._alias(source)}.{quoted(column.stored)}"
        return (
            f"SELECT DISTINCT {name} COLLATE BINARY FROM {self._source(source)} WHERE {self.plain(where)} LIMIT {limit}"
        )

    def _core(self, core: Core, wanted: list[Type], compares: bool) -> str:
        def row(nodes: list[Node]) -> list[str]:
            texts = [self._as_type(node, own) for node, own in zip(nodes, wanted, strict=True)]
            return [_collated(text, own) if compares else text for text, own in zip(texts, wanted, strict=True)]

        if core.values:
            return "VALUES " + ", ".join(f"({', '.join(row(nodes))})" for nodes in core.values)
        results = row([result.node for result in core.results])
        words = ["SELECT DISTINCT" if core.distinct else "SELECT"]
        words.append(", ".join(f"{text} AS column{number}" for number, text in enumerate(results, 1)))
        words += ["FROM", self._sources(core.sources)] if core.sources else []
        words += ["WHERE", self.plain(core.where)] if core.where else []
        words += ["GROUP BY", ", ".join(map(self._sort_key, core.group))] if core.group else []
        words += ["HAVING", self.plain(core.having)] if core.having else []
        return " ".join(words)

    def _sources(self, sources: list[Source]) -> str:
        words: list[str] = []
        for source in sources:
            words += ["," if source.join == "," else f"{source.join} JOIN"] if words else []
            words.append(f"({self._sources(source.nested)})" if source.nested else self._source(source))
            words += ["ON", self.plain(source.on)] if source.on else []
        return " ".join(words)

    def _source(self, source: Source) -> str:
        if source.select:
            text = f"({self.select(source.select)})"
        elif source.common:
            text = self._names.of(source.common, source.common.name)
        elif source.arguments is not None:
            text = f"{source.name}({', '.join(map(self.plain, source.arguments))})"
        else:
            return f"main.{self.staged[source]} AS {self._alias(source)}"
        if keys := {key_column(column): key_of(column) for column in self.with_keys if column.source is source}:
            listed = ", ".join(f"CAST({key} AS TEXT) AS {name}" for name, key in keys.items())
            name = self._names.of((source, "keys"), f"{source.alias or 'subquery'} with keys")
            text = f"(WITH {name} AS MATERIALIZED (SELECT *, {listed} FROM {text}) SELECT * FROM {name})"
        return f"{text} AS {self._alias(source)}"

    def _alias(self, source: Source) -> str:
        return self._names.of(source, source.alias or "subquery")

    def _order(self, order: list[Order], results: list[Node] | None = None, compound: bool = False) -> str:
        def key(node: Node) -> str:
            if node.op == "collate" and compound:
                return f"{key(node.args[0])} COLLATE {quoted(node.value)}"
            if results and node in results and (compound or not node.type.key):
                return str(results.index(node) + 1)
            return self._sort_key(node)

        return "ORDER BY " + ", ".join(key(item.node) + _direction(item) for item in order)

    def _sort_key(self, node: Node) -> str:
        inner = node
        while inner.op in ("collate", "negative", "positive"):
            inner = inner.args[0]
        if inner.op == "literal":  # SQLite would take a number for a position
            return "NULL"
        return keyed(self.value(node), key_kind([node.type]))

    # Expressions

    def plain(self, node: Node, real: bool = False) -> str:
        """Its value for SQLite's own operators and functions. A whole Decimal in a field is an integer, or `real`."""
        if node.type.kind != "decimal":
            return self.value(node)
        if node.op == "constant":
            return self._parameter(float(node.type.stored(node.value)))
        number = f"CAST({self.value(node)} AS {'NUMERIC' if is_field(node) and not real else 'REAL'})"
        return number if has_affinity(node) else f"(+{number})"

    def _operand(self, parent: Node, node: Node) -> str:
        """Return an argument as the operator or function that takes it should see it."""
        if node.type.kind != "decimal":
            return self.value(node)
        is_stored = node.op == "column" and node.value.own
        if reads_as_text(parent) and not is_stored:
            return f"(rlj_number({self.value(node)}) + 0)"
        return self.plain(node, real=parent.op in ARITHMETIC)

    def _as_type(self, node: Node, wanted: Type) -> str:
        if wanted.kind != "decimal":
            return self.plain(node)
        node = exact(node) or node
        return self.value(node) if node.type.kind == "decimal" else f"CAST({self.value(node)} AS TEXT)"

    def _parameter(self, value: Any) -> str:
        self._parameters.append(value)
        return f"{_PARAMETER_EDGE}{len(self._parameters) - 1}{_PARAMETER_EDGE}"

    def value(self, node: Node) -> str:
        """Its value as its type is stored. The text can stand as an operand."""
        op, args = node.op, node.args
        if op == "column":
            return f"{self._alias(node.value.source)}.{quoted(node.value.stored)}"
        if op == "literal":
            return f"({node.value})" if node.value[0] == "-" else str(node.value)
        if op == "constant":
            stored = node.type.stored(node.value)
            return self._parameter(stored + FLOAT_MARK if node.type is types.DECIMAL else stored)
        if op == "call":
            return self._call(node)
        if op in ("select", "exists"):
            return f"({'EXISTS ' * (op == 'exists')}({self.select(node.value)}))"
        if op == "case":
            return self._case(node)
        if node.type.kind == "decimal":
            if op in ("positive", "cast"):
                return f"(+{self.value(args[0])})"
            operands: list[str] = []
            return f"rlj_calculate('{self._postfix(node, operands)}', {', '.join(operands)})"
        return f"({self._operator(node)})"

    def _operator(self, node: Node) -> str:
        op, args = node.op, node.args
        if op in COMPARISONS or op == "is":
            return f" {op.upper()} ".join(self._compared(args, _folding_key(args)))
        if op == "between":
            return "{} BETWEEN {} AND {}".format(*self._compared(args, _folding_key(args)))
        if op == "in":
            subject, *items = self._compared(args)
            return f"{subject} IN ({', '.join(items)})"
        chained = op in (*ARITHMETIC, "||") and PRECEDENCE.get(args[0].op) == PRECEDENCE[op]
        if chained and args[0].type.kind != "decimal":  # SQLite's parser takes only some 100 open brackets
            return f"{self._operator(args[0])} {op} {self._operand(node, args[1])}"
        texts = [self._operand(node, arg) for arg in args]
        if op in _SIGNS:
            return _SIGNS[op] + texts[0]
        if op == "like":
            return f"{texts[0]} {node.value} {' ESCAPE '.join(texts[1:])}"
        if op == "cast":
            return f"CAST({texts[0]} AS {quoted(node.value)})"
        if op == "collate":
            return f"{texts[0]} COLLATE {quoted(node.value)}"
        if op == "truth":
            return f"{texts[0]} IS {node.value}"
        return (", " if op == "row" else f" {op.upper()} ").join(texts)

    def _postfix(self, node: Node, operands: list[str], depth: int = 0) -> str:
        if node.type.kind == "decimal" and node.op in (*ARITHMETIC, "negative") and depth < _MOST_OPERANDS:
            if node.op == "negative":
                operands.append("0")
                return f".{self._postfix(node.args[0], operands, depth + 1)}-"
            left = self._postfix(node.args[0], operands, depth + 1)
            return left + self._postfix(node.args[1], operands, depth + len(operands)) + node.op
        operands.append(self.value(node))
        return "."

    def _compared(self, nodes: list[Node], folding: str | None = None) -> list[str]:
        """Operands that are compared with each other: values, rows of values, or subqueries."""
        kinds = [folding] if folding else _comparison_keys(nodes)
        numbers = any(own.kind in ("any", *types.NUMBERS) for node in nodes for own in _types_of(node))

        def operand(node: Node, kind: str | None) -> str:
            if not kind or (kind != "decimal" and node.op == "column" and node.type.kind in types.NUMBERS):
                return self.plain(node)
            if node.op == "column" and node.value in self.with_keys and key_kind([node.type]) == kind:
                return f"{self._alias(node.value.source)}.{key_column(node.value)}"
            if node.op == "column" and numbers and kind != "decimal" and node.type.key:
                return f"CAST({keyed(self.value(node), kind)} AS TEXT)"  # a text column makes text of a number
            return keyed(self.value(node), kind)

        def whole(node: Node) -> str:
            if node.op == "row":
                return f"({', '.join(map(operand, node.args, kinds))})"
            if node.op != "rows" and len(_types_of(node)) == 1:
                return operand(node, kinds[0])
            text = self.select(node.value)
            if any(kinds) or any(own.kind == "decimal" for own in node.value.types):
                items = []
                for number, (own, kind) in enumerate(zip(node.value.types, kinds, strict=False)):
                    name = f"column{number + 1}"
                    if kind or own.kind != "decimal":
                        items.append(keyed(name, kind))
                    else:
                        sign = "" if has_affinity(node.value.cores[-1].results[number].node) else "+"
                        items.append(f"{sign}CAST({name} AS NUMERIC)")
                text = f"SELECT {', '.join(items)} FROM ({text})"
            return text if node.op == "rows" else f"({text})"

        return list(map(whole, nodes))

    def _arguments(self, node: Node) -> list[str]:
        chosen = choices(node)
        return [
            self._as_type(arg, node.type) if n in chosen else self._operand(node, arg)
            for n, arg in enumerate(node.args)
        ]

    def _case(self, node: Node) -> str:
        tests = [node.args[n] for n in range(len(node.args)) if n not in choices(node)]
        texts = self._compared(tests) if node.value else list(map(self.plain, tests))
        *results, otherwise = (self._as_type(node.args[n], node.type) for n in choices(node))
        base = texts.pop(0) if node.value else ""
        branches = " ".join(f"WHEN {test} THEN {result}" for test, result in zip(texts, results, strict=True))
        return f"CASE {base} {branches} ELSE {otherwise} END"

    def _call(self, node: Node) -> str:
        call, args = node.value, node.args
        name, first = call.name, args[0].type if args else types.NULL
        if name in ("min", "max") and node.type.key:
            tags = [f"rlj_{node.type.key_name}_tag({text})" for text in self._arguments(node)]
            return f"rlj_untag({self._applied(name, tags, call)})"
        if is_nullif(node) and (kind := _comparison_keys(args)[0]):
            return f"rlj_{kind}_nullif({self.value(args[0])}, {self.value(args[1])})"
        if is_nullif(node) and first.kind == "decimal":
            return f"rlj_float_nullif({self.value(args[0])}, {self.plain(args[1])})"
        if first.kind == "decimal" and len(args) == 1:
            if name in ("sum", "avg"):
                return self._exact_aggregate(name, node)
            if name == "total":
                return f"coalesce(CAST({self._exact_aggregate('sum', node)} AS REAL), 0.0)"
            if name == "abs":
                return f"ltrim({self.value(args[0])}, '-')"
        if first.kind == "decimal" and name == "round" and len(args) <= 2:
            return f"rlj_round({self.value(args[0])}, CAST({self.plain(args[1]) if args[1:] else 0} AS INTEGER))"
        if name == "count" and call.distinct and len(args) == 1:
            return self._applied(name, [keyed(self.value(args[0]), key_kind([first]))], call)
        return self._applied(quoted(name), self._arguments(node), call)

    def _exact_aggregate(self, name: str, node: Node) -> str:
        call, text = node.value, self.value(node.args[0])
        if is_aggregate(node):
            return self._applied(f"rlj_{name}", [_collated(text, types.DECIMAL) if call.distinct else text], call)
        text = f"CASE WHEN {self.plain(call.filter)} THEN {text} END" if call.filter else text
        call = replace(call, filter=None)
        # Python's sqlite3 crashes when its window function is asked for a value before it has been given a row.
        if not _may_be_empty(call.window):
            return self._applied(f"rlj_{name}", [text], call)
        if name == "sum" and (wider := _with_current_row(call.window)):  # a list would grow with the partition
            total, count = (self._applied(f, [text], replace(call, window=wider)) for f in ("rlj_sum", "count"))
            return f"CASE WHEN {count} > ({text} NOTNULL) THEN rlj_calculate('..-', {total}, coalesce({text}, 0)) END"
        return f"rlj_{name}_of_list({self._applied('group_concat', [text], call)})"

    def _applied(self, name: str, args: list[str], call: Call) -> str:
        order = f" {self._order(call.order)}" if call.order else ""
        text = f"{name}({'DISTINCT ' * call.distinct}{', '.join(args)}{order})"
        text += f" FILTER (WHERE {self.plain(call.filter)})" if call.filter else ""
        return f"{text} OVER ({self._window(call.window)})" if call.window else text

    def _window(self, window: Window) -> str:
        words = ["PARTITION BY " + ", ".join(map(self._sort_key, window.partition))] if window.partition else []
        if window.order and window.frame[:1] == ["RANGE"] and any(isinstance(part, Node) for part in window.frame):
            words.append("ORDER BY " + ", ".join(self.plain(item.node) + _direction(item) for item in window.order))
        elif window.order:
            words.append(self._order(window.order))
        return " ".join(words + [part if isinstance(part, str) else self.plain(part) for part in window.frame])


def _direction(item: Order) -> str:
    return " DESC" * item.descending + (f" NULLS {item.nulls}" if item.nulls else "")


def _collated(text: str, own: Type) -> str:
    return f"{text} COLLATE rlj_{own.key_name}" if own.uncollated.key else text


def _types_of(node: Node) -> list[Type]:
    if node.op in ("select", "rows"):
        return list(node.value.types)
    return [arg.type for arg in node.args] if node.op == "row" else [node.type]


def _may_be_empty(window: Window) -> bool:
    """Whether its frame can lack the current row."""
    words = [part for part in window.frame if isinstance(part, str)]
    if not words:
        return False
    middle = words.index("AND")
    return "FOLLOWING" in words[:middle] or "PRECEDING" in words[middle:] or words[-1].startswith("EXCLUDE")


def _with_current_row(window: Window) -> Window | None:
    """For a frame of all the rows before the current one, or all those after it."""
    words = " ".join(part if isinstance(part, str) else str(part.value) for part in window.frame)
    wider = {
        "ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING": "ROWS UNBOUNDED PRECEDING",
        "ROWS BETWEEN 1 FOLLOWING AND UNBOUNDED FOLLOWING": "ROWS BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING",
    }
    return replace(window, frame=[wider[words]]) if words in wider else None
