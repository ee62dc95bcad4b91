"""Writes a bound tree as the text that SQLite runs.

A Decimal is text there. Its arithmetic goes through exact functions, it compares by a key, and anything else is
given it as a number. Other types with a key (see `types`) compare in the same way. The functions whose names start
with `rlj_` are in `functions`.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rlj_om.statements import types
from rlj_om.statements.inference import (
    affinity_of,
    as_exact,
    has_affinity,
    is_field,
    is_nullif,
    picked_operands,
    reads_as_text,
)
from rlj_om.statements.sqlite.comparing import comparison_keys, folding_key, key_kind, types_of
from rlj_om.statements.sqlite.frames import may_be_empty, with_current_row
from rlj_om.statements.sqlite.functions import FLOAT_MARK
from rlj_om.statements.sqlite.names import SqliteNames, key_column, key_of, quoted, through_key
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.expression_parser import PRECEDENCE
from rlj_om.statements.syntax.nodes import (
    Expression,
    FromSource,
    OrderingTerm,
    Select,
    SelectCore,
    SourceColumn,
    Window,
)
from rlj_om.statements.syntax.tree import column_of
from rlj_om.statements.types import SqlType

_SIGNS = {nodes.LogicalNot: "NOT ", nodes.UnaryMinus: "-", nodes.UnaryPlus: "+", nodes.BitwiseNot: "~"}
_SEPARATORS = {nodes.Conjunction: " AND ", nodes.Disjunction: " OR ", nodes.RowValue: ", "}
_MAX_OPERANDS = 100  # in one call: SQLite allows 127 arguments
_PARAMETER_EDGE = "\0"  # on both sides of a parameter's number, until the text is whole. No statement holds it


class RenderedSql(NamedTuple):
    """A statement for SQLite, and the value of each `?` in it."""

    text: str
    parameters: list[Any]


class Renderer:
    """Writes the parts of one bound statement as SQL text, and collects the values of its parameters."""

    def __init__(
        self, table_names: Mapping[FromSource, str] | None = None, columns_with_keys: Collection[SourceColumn] = ()
    ) -> None:
        self.table_names = table_names or {}  # the table in SQLite that holds each source's rows
        self.columns_with_keys = columns_with_keys  # the columns that have a `key_column` beside them
        self._parameters: list[tuple[nodes.BoundValue, Callable[[Any], Any]]] = []  # each with its conversion
        self._names = SqliteNames()

    def with_parameters(self, text: str, substituted: Callable[[Any], Any] = lambda node: node) -> RenderedSql:
        """Return rendered text with plain `?` placeholders. Some versions of Python warn of numbered ones.

        `substituted` gives the node whose value is to be used in place of each parameter's own.
        """
        pieces = text.split(_PARAMETER_EDGE)
        parameters = (self._parameters[int(number)] for number in pieces[1::2])
        return RenderedSql("?".join(pieces[::2]), [convert(substituted(node).value) for node, convert in parameters])

    # Statements

    def select(self, select: Select) -> str:
        """Return the text of a whole SELECT."""
        words = [self._with_clause(select.common_tables)]
        compound = bool(select.operators)
        compares_results = compound and bool(select.order or set(select.operators) - {"UNION ALL"})
        for operator, core in zip(["", *select.operators], select.cores, strict=True):
            words += [operator, self._core(core, select.types, compares_results or core.distinct)]
        if _last_distinct_may_spread(select):
            words[-1] = f"SELECT * FROM ({words[-1]})"
        if select.order:
            results = [result.node for result in select.cores[0].results]
            words.append(self._order(select.order, results, compound))
        if select.limit:
            words += ["LIMIT", self.native_value(select.limit)]
        if select.offset:
            words += ["OFFSET", self.native_value(select.offset)]
        return " ".join(filter(None, words))

    def _with_clause(self, tables: list[nodes.CommonTable]) -> str:
        """Return the WITH that defines these tables, or nothing if there are none."""
        defined = [f"{self._names.of(t, t.name)} AS {t.hint} ({self.select(t.select)})" for t in tables]
        return "WITH RECURSIVE " + ", ".join(defined) if defined else ""

    def values(
        self,
        tables: list[nodes.CommonTable],
        values: Sequence[tuple[Expression, FromSource | None, int | None]],
        limit: int,
    ) -> str:
        """Return a SELECT with one column, which lists up to `limit` values of some expressions.

        Each of `values` is (expression, source, position). With a source, it has a value for each of that one's rows.
        With a position, it is a subquery, and gives that result of each row. `tables` go in the WITH clause.
        """

        def rows(node: Expression, source: FromSource | None, position: int | None) -> str:
            """Return the SELECT for one of the values. `select` names its results column1, column2 and so on."""
            if isinstance(node, nodes.SubqueryExpression) and position is not None:
                return f"SELECT column{position + 1} FROM ({self.select(node.select)})"
            return f"SELECT {self.stored_value(node)}" + (f" FROM {self._source(source)}" if source else "")

        return f"{self._with_clause(tables)} {' UNION ALL '.join(rows(*each) for each in values)} LIMIT {limit}"

    def distinct(self, column: SourceColumn, source: FromSource, where: Expression, limit: int) -> str:
        """Return a SELECT of a column's distinct values, in the rows of its source that meet a condition."""
        name = f"{self._alias(source)}.{quoted(column.sqlite_name)}"
        rows = f"FROM {self._source(source)} WHERE {self.native_value(where)}"
        return f"SELECT DISTINCT {name} COLLATE BINARY {rows} LIMIT {limit}"

    def count(self, source: FromSource, where: Expression) -> str:
        """Return a SELECT of the number of a source's rows that meet a condition."""
        return f"SELECT count(*) FROM {self._source(source)} WHERE {self.native_value(where)}"

    def _core(self, core: SelectCore, result_types: list[SqlType], compares_results: bool) -> str:
        """Return the text of one SELECT or VALUES. Results that will be compared get their types' collations."""

        def row(values: list[Expression]) -> list[str]:
            texts = []
            for node, sql_type in zip(values, result_types, strict=True):
                text = self._as_type(node, sql_type)
                texts.append(_collated(text, sql_type) if compares_results else text)
            return texts

        if core.values:
            return "VALUES " + ", ".join(f"({', '.join(row(values))})" for values in core.values)
        results = row([result.node for result in core.results])
        words = ["SELECT DISTINCT" if core.distinct else "SELECT"]
        words.append(", ".join(f"{text} AS column{number}" for number, text in enumerate(results, 1)))
        if core.sources:
            words += ["FROM", self._sources(core.sources)]
        if core.where:
            words += ["WHERE", self.native_value(core.where)]
        if core.group:
            words += ["GROUP BY", ", ".join(map(self._sort_key, core.group))]
        if core.having:
            words += ["HAVING", self.native_value(core.having)]
        return " ".join(words)

    def _sources(self, sources: list[FromSource]) -> str:
        """Return the items of FROM, with their joins."""
        words: list[str] = []
        for source in sources:
            if words:
                words.append("," if source.join == "," else f"{source.join} JOIN")
            words.append(f"({self._sources(source.nested)})" if source.nested else self._source(source))
            if source.on:
                words += ["ON", self.native_value(source.on)]
        return " ".join(words)

    def _source(self, source: FromSource) -> str:
        """Return one item of FROM with its alias. A subquery that is joined through keys gets columns for them."""
        if source.select:
            text = f"({self.select(source.select)})"
        elif source.common_table:
            text = self._names.of(source.common_table, source.common_table.name)
        elif source.arguments is not None:
            text = f"{source.name}({', '.join(map(self.native_value, source.arguments))})"
        else:
            return f"main.{self.table_names[source]} AS {self._alias(source)}"
        if keys := {key_column(column): key_of(column) for column in self.columns_with_keys if column.source is source}:
            listed = ", ".join(f"CAST({key} AS TEXT) AS {name}" for name, key in keys.items())
            name = self._names.of((source, "keys"), f"{source.alias or 'subquery'} with keys")
            text = f"(WITH {name} AS MATERIALIZED (SELECT *, {listed} FROM {text}) SELECT * FROM {name})"
        return f"{text} AS {self._alias(source)}"

    def _alias(self, source: FromSource) -> str:
        return self._names.of(source, source.alias or "subquery")

    def _order(self, order: list[OrderingTerm], results: list[Expression] | None = None, compound: bool = False) -> str:
        """Return an ORDER BY clause. A term that is among `results` is written as its position where it can be."""

        def key(node: Expression) -> str:
            if isinstance(node, nodes.Collate) and compound:
                return f"{key(node.operand)} COLLATE {quoted(node.collation)}"
            if results and node in results and (compound or not node.type.key):
                return str(results.index(node) + 1)
            return self._sort_key(node)

        return "ORDER BY " + ", ".join(key(item.node) + _direction(item) for item in order)

    def _sort_key(self, node: Expression) -> str:
        """Return the text by which an expression is sorted, grouped or partitioned."""
        inner = node
        while isinstance(inner, nodes.Collate | nodes.UnaryMinus | nodes.UnaryPlus):
            inner = inner.operand
        if isinstance(inner, nodes.LiteralValue):  # SQLite would take a number for a position
            return "NULL"
        return through_key(self.stored_value(node), key_kind([node.type]))

    # Expressions

    def native_value(self, node: Expression, real: bool = False) -> str:
        """Return an expression as SQLite's own operators and functions need it, so a Decimal as a number.

        A whole Decimal from a field becomes an integer, unless `real` asks for a float.
        """
        if node.type.kind != "decimal":
            return self.stored_value(node)
        if isinstance(node, nodes.BoundValue):
            return self._parameter(node, lambda value: float(node.type.to_sqlite(value)))
        number = f"CAST({self.stored_value(node)} AS {'NUMERIC' if is_field(node) and not real else 'REAL'})"
        return number if has_affinity(node) else f"(+{number})"

    def _operand(self, parent: Expression, node: Expression) -> str:
        """Return an argument as the operator or function that takes it should see it."""
        if node.type.kind != "decimal":
            return self.stored_value(node)
        is_stored = isinstance(node, nodes.ColumnReference) and node.column.table_column
        if reads_as_text(parent) and not is_stored:
            return f"(rlj_number({self.stored_value(node)}) + 0)"
        return self.native_value(node, real=isinstance(parent, nodes.ArithmeticOperation))

    def _as_type(self, node: Expression, wanted: SqlType) -> str:
        """Return an expression in the stored form of the wanted type, as one of several that give one value."""
        if wanted.kind != "decimal":
            return self.native_value(node)
        node = as_exact(node) or node
        return self.stored_value(node) if node.type.kind == "decimal" else f"CAST({self.stored_value(node)} AS TEXT)"

    def _parameter(self, node: nodes.BoundValue, convert: Callable[[Any], Any]) -> str:
        """Remember a parameter, and return the mark that stands for it until the text is whole."""
        self._parameters.append((node, convert))
        return f"{_PARAMETER_EDGE}{len(self._parameters) - 1}{_PARAMETER_EDGE}"

    def stored_value(self, node: Expression) -> str:
        """Return an expression in its type's stored form, so a Decimal as text. The result can be an operand."""
        match node:
            case nodes.ColumnReference(column):
                return f"{self._alias(column.source)}.{quoted(column.sqlite_name)}"
            case nodes.LiteralValue(text):
                return f"({text})" if text[0] == "-" else text
            case nodes.BoundValue():
                return self._parameter(node, _marked_decimal if node.type is types.DECIMAL else node.type.to_sqlite)
            case nodes.FunctionCall():
                return self._call(node)
            case nodes.ScalarSubquery(select):
                return f"(({self.select(select)}))"
            case nodes.ExistsSubquery(select):
                return f"(EXISTS ({self.select(select)}))"
            case nodes.CaseExpression():
                return self._case(node)
            case nodes.UnaryPlus(operand) | nodes.Cast(operand) if node.type.kind == "decimal":
                return f"(+{self.stored_value(operand)})"
            case nodes.ArithmeticOperation() | nodes.UnaryMinus() if node.type.kind == "decimal":
                operands: list[str] = []
                return f"rlj_calculate('{self._postfix(node, operands)}', {', '.join(operands)})"
        return f"({self._operator(node)})"

    def _operator(self, node: Expression) -> str:
        """Return the text of one of SQLite's own operators, with no brackets round it."""
        match node:
            case nodes.ComparisonOperation(operator) | nodes.IsOperation(operator):
                return f" {operator} ".join(self._compared(node.operands, folding_key(node.operands)))
            case nodes.Between():
                return "{} BETWEEN {} AND {}".format(*self._compared(node.operands, folding_key(node.operands)))
            case nodes.Membership():
                subject, *members = self._compared(node.operands)
                return f"{subject} IN ({', '.join(members)})"
            case nodes.BinaryOperation(operator, left, right) if _continues_a_chain(node):
                return f"{self._operator(left)} {operator} {self._operand(node, right)}"
        texts = [self._operand(node, operand) for operand in node.operands]
        match node:
            case nodes.BinaryOperation(operator):
                return f" {operator} ".join(texts)
            case nodes.ExpressionList():
                return _SEPARATORS[type(node)].join(texts)
            case nodes.PatternMatch(keyword):
                return f"{texts[0]} {keyword} {' ESCAPE '.join(texts[1:])}"
            case nodes.Cast(type_name=type_name):
                return f"CAST({texts[0]} AS {quoted(type_name)})"
            case nodes.Collate(collation=collation):
                return f"{texts[0]} COLLATE {quoted(collation)}"
            case nodes.TruthTest(expected=expected):
                return f"{texts[0]} IS {'TRUE' if expected else 'FALSE'}"
        assert isinstance(node, nodes.UnaryOperation)
        return _SIGNS[type(node)] + texts[0]

    def _postfix(self, node: Expression, operands: list[str], depth: int = 0) -> str:
        """Return Decimal arithmetic as a program for `rlj_calculate`, and add the text of its inputs to `operands`."""
        if node.type.kind == "decimal" and depth < _MAX_OPERANDS:
            match node:
                case nodes.UnaryMinus(operand):
                    operands.append("0")
                    return f".{self._postfix(operand, operands, depth + 1)}-"
                case nodes.ArithmeticOperation(operator, left, right):
                    program = self._postfix(left, operands, depth + 1)
                    return program + self._postfix(right, operands, depth + len(operands)) + operator
        operands.append(self.stored_value(node))
        return "."

    def _compared(self, operands: list[Expression], folding: str | None = None) -> list[str]:
        """Return the text of operands that are compared with each other: values, rows of values, or subqueries."""
        kinds: list[str | None] = [folding] if folding else comparison_keys(operands)
        may_meet_numbers = any(
            sql_type.kind in ("any", *types.NUMBER_KINDS) for node in operands for sql_type in types_of(node)
        )

        def one_value(node: Expression, kind: str | None) -> str:
            """Return one value, through the key function of this kind if it needs that."""
            column = column_of(node)
            if not kind or (kind != "decimal" and _has_numeric_affinity(node)):
                return self.native_value(node)
            if column and column in self.columns_with_keys and key_kind([node.type]) == kind:
                return f"{self._alias(column.source)}.{key_column(column)}"
            if column and may_meet_numbers and kind != "decimal" and node.type.key:
                # The cast keeps the affinity by which a text column makes text of a number.
                return f"CAST({through_key(self.stored_value(node), kind)} AS TEXT)"
            return through_key(self.stored_value(node), kind)

        def operand(node: Expression) -> str:
            """Return one whole operand, which may hold several values."""
            match node:
                case nodes.RowValue(parts):
                    return f"({', '.join(map(one_value, parts, kinds))})"
                case nodes.SubqueryRows(select):
                    return self._compared_rows(select, kinds)
                case nodes.ScalarSubquery(select) if len(select.types) > 1:
                    return f"({self._compared_rows(select, kinds)})"
            return one_value(node, kinds[0])

        return list(map(operand, operands))

    def _compared_rows(self, select: Select, kinds: list[str | None]) -> str:
        """Return a SELECT whose results are those of a subquery, in the form in which they are compared."""
        text = self.select(select)
        if not (any(kinds) or any(sql_type.kind == "decimal" for sql_type in select.types)):
            return text
        items = []
        for number, (sql_type, kind) in enumerate(zip(select.types, kinds, strict=False)):
            name = f"column{number + 1}"
            if kind or sql_type.kind != "decimal":
                items.append(through_key(name, kind))
            else:
                sign = "" if has_affinity(select.cores[-1].results[number].node) else "+"
                items.append(f"{sign}CAST({name} AS NUMERIC)")
        return f"SELECT {', '.join(items)} FROM ({text})"

    def _arguments(self, call: nodes.FunctionCall) -> list[str]:
        """Return a call's arguments. Those that may become its value take its type."""
        chosen = picked_operands(call)
        return [
            self._as_type(argument, call.type) if position in chosen else self._operand(call, argument)
            for position, argument in enumerate(call.arguments)
        ]

    def _case(self, node: nodes.CaseExpression) -> str:
        """Return the text of a CASE expression."""
        texts = self._compared(node.tests) if node.base else list(map(self.native_value, node.tests))
        *results, otherwise = (self._as_type(result, node.type) for result in node.results)
        base = texts.pop(0) if node.base else ""
        branches = " ".join(f"WHEN {test} THEN {result}" for test, result in zip(texts, results, strict=True))
        return f"CASE {base} {branches} ELSE {otherwise} END"

    def _call(self, call: nodes.FunctionCall) -> str:
        """Return a function call, with our own function in place of one that SQLite would get wrong for the type."""
        name, args = call.name, call.arguments
        first_type = args[0].type if args else types.NULL
        if name in ("min", "max") and call.type.key:
            tags = [f"rlj_{call.type.key_name}_tag({text})" for text in self._arguments(call)]
            return f"rlj_untag({self._call_with_clauses(name, tags, call)})"
        if is_nullif(call):
            kind = comparison_keys(args)[0]
            if kind:
                return f"rlj_{kind}_nullif({self.stored_value(args[0])}, {self.stored_value(args[1])})"
            if first_type.kind == "decimal":
                return f"rlj_float_nullif({self.stored_value(args[0])}, {self.native_value(args[1])})"
        if first_type.kind == "decimal" and len(args) == 1:
            if name in ("sum", "avg"):
                return self._exact_aggregate(name, call)
            if name == "total":
                return f"coalesce(CAST({self._exact_aggregate('sum', call)} AS REAL), 0.0)"
            if name == "abs":
                return f"ltrim({self.stored_value(args[0])}, '-')"
        if first_type.kind == "decimal" and name == "round" and len(args) <= 2:
            number = self.stored_value(args[0])
            places = self.native_value(args[1]) if len(args) == 2 else "0"
            return f"rlj_round({number}, CAST({places} AS INTEGER))"
        if name == "count" and call.distinct and len(args) == 1:
            return self._call_with_clauses(
                name, [through_key(self.stored_value(args[0]), key_kind([first_type]))], call
            )
        return self._call_with_clauses(quoted(name), self._arguments(call), call)

    def _exact_aggregate(self, name: str, call: nodes.FunctionCall) -> str:
        """Return the text of a sum or a mean of Decimals, over a group or a window."""
        [argument] = call.arguments
        if name == "sum" and isinstance(argument, nodes.ArithmeticOperation) and not (call.window or call.distinct):
            operands: list[str] = []
            program = self._postfix(argument, operands)
            return self._call_with_clauses("rlj_sum_of_calculated", [f"'{program}'", *operands], call)
        text = self.stored_value(argument)
        if not call.window:
            return self._call_with_clauses(
                f"rlj_{name}", [_collated(text, types.DECIMAL) if call.distinct else text], call
            )
        text = f"CASE WHEN {self.native_value(call.filter)} THEN {text} END" if call.filter else text
        window, call = call.window, replace(call, filter=None)
        # Python's sqlite3 crashes when its window function is asked for a value before it has been given a row.
        if not may_be_empty(window):
            return self._call_with_clauses(f"rlj_{name}", [text], call)
        wider = with_current_row(window) if name == "sum" else None
        if wider:  # sum one row more and take it away, since a list would grow with the partition
            total, count = (
                self._call_with_clauses(f, [text], replace(call, window=wider)) for f in ("rlj_sum", "count")
            )
            return f"CASE WHEN {count} > ({text} NOTNULL) THEN rlj_calculate('..-', {total}, coalesce({text}, 0)) END"
        return f"rlj_{name}_of_list({self._call_with_clauses('group_concat', [text], call)})"

    def _call_with_clauses(self, name: str, args: list[str], call: nodes.FunctionCall) -> str:
        """Return `name(args)` with the DISTINCT, ORDER BY, FILTER and OVER clauses of a call."""
        distinct = "DISTINCT " if call.distinct else ""
        order = f" {self._order(call.order)}" if call.order else ""
        text = f"{name}({distinct}{', '.join(args)}{order})"
        if call.filter:
            text += f" FILTER (WHERE {self.native_value(call.filter)})"
        if call.window:
            text += f" OVER ({self._window(call.window)})"
        return text

    def _window(self, window: Window) -> str:
        """Return what stands in the brackets after OVER."""
        words = ["PARTITION BY " + ", ".join(map(self._sort_key, window.partition))] if window.partition else []
        has_range_offset = window.frame[:1] == ["RANGE"] and any(isinstance(part, Expression) for part in window.frame)
        if window.order and has_range_offset:  # an offset is added to the value, which must be a number and not a key
            words.append(
                "ORDER BY " + ", ".join(self.native_value(item.node) + _direction(item) for item in window.order)
            )
        elif window.order:
            words.append(self._order(window.order))
        return " ".join(words + [part if isinstance(part, str) else self.native_value(part) for part in window.frame])


def _has_numeric_affinity(node: Expression) -> bool:
    """Say whether an expression is a column of numbers, or a cast to a number.

    SQLite turns a text that is compared with one into a number. It would not if a key function wrapped the expression.
    """
    if isinstance(node, nodes.Cast):
        return affinity_of(node.type_name) not in ("TEXT", "BLOB")
    return isinstance(node, nodes.ColumnReference) and node.type.kind in types.NUMBER_KINDS


def _marked_decimal(value: Any) -> str:
    return f"{value}{FLOAT_MARK}"


def _continues_a_chain(node: nodes.BinaryOperation) -> bool:
    """Say whether a left operand needs no brackets, as in `a + b + c`. SQLite takes only some 100 open ones."""
    left = node.left
    if not isinstance(node, nodes.ArithmeticOperation | nodes.Concatenation) or left.type.kind == "decimal":
        return False
    return isinstance(left, nodes.BinaryOperation) and PRECEDENCE[left.operator] == PRECEDENCE[node.operator]


def _direction(item: OrderingTerm) -> str:
    """Return the DESC and NULLS words that follow a term of ORDER BY."""
    direction = " DESC" if item.descending else ""
    return f"{direction} NULLS {item.nulls}" if item.nulls else direction


def _collated(text: str, sql_type: SqlType) -> str:
    """Add our collation to an expression's text, if its type does not compare rightly as it is stored."""
    return f"{text} COLLATE rlj_{sql_type.key_name}" if sql_type.uncollated.key else text


def _last_distinct_may_spread(select: Select) -> bool:
    """Say whether SQLite might apply the DISTINCT of a compound's last SELECT to the whole compound.

    It does so by mistake in `a UNION b UNION ALL SELECT DISTINCT ...`, if a sort key has a COLLATE, as ours may.
    """
    last = select.cores[-1]
    # The step of a recursive table cannot be put in a subquery.
    may_be_recursive_step = any(source.common_table and source.common_table.recursive for source in last.sources)
    keeps_repeats_only_at_end = select.operators[-1:] == ["UNION ALL"] and len(set(select.operators)) > 1
    return bool(select.order) and last.distinct and keeps_repeats_only_at_end and not may_be_recursive_step
