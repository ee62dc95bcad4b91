"""SQLite's grammar of SELECT."""

import sqlite3
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple, TypeVar

from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import (
    CommonTable,
    Expression,
    FromSource,
    OrderingTerm,
    ResultColumn,
    Select,
    SelectCore,
    Window,
)
from rlj_om.statements.syntax.parameters import Placeholders
from rlj_om.statements.syntax.tokens import StatementRefused, TokenStream, unquoted

T = TypeVar("T")

_NOT, _EQUALITY, _COLLATE, _UNARY = 3, 4, 10, 11
_PATTERNS = ("LIKE", "GLOB", "REGEXP", "MATCH")
_LEVELS = [
    ("OR",),
    ("AND",),
    (),
    ("=", "==", "!=", "<>", "IS", "IN", "BETWEEN", "ISNULL", "NOTNULL", "NOT", *_PATTERNS),
    ("<", "<=", ">", ">="),
    ("&", "|", "<<", ">>"),
    ("+", "-"),
    ("*", "/", "%"),
    ("||", "->", "->>"),
]
PRECEDENCE = {key: level for level, keys in enumerate(_LEVELS, 1) for key in keys} | {"COLLATE": _COLLATE}
_BINARY_OPERATIONS: dict[str, type[nodes.BinaryOperation]] = {
    **dict.fromkeys(nodes.COMPARISONS, nodes.ComparisonOperation),
    **dict.fromkeys(nodes.ARITHMETIC, nodes.ArithmeticOperation),
    **dict.fromkeys(("&", "|", "<<", ">>"), nodes.BitwiseOperation),
    **dict.fromkeys(("->", "->>"), nodes.JsonExtraction),
    "%": nodes.Remainder,
    "||": nodes.Concatenation,
}
_SIGNS = {"-": nodes.UnaryMinus, "+": nodes.UnaryPlus, "~": nodes.BitwiseNot}
_JOIN_WORDS = ("NATURAL", "LEFT", "RIGHT", "FULL", "OUTER", "INNER", "CROSS")
_STARTS = ("SELECT", "WITH", "VALUES")
_WRITES = ("INSERT", "REPLACE", "UPDATE", "DELETE")
# Before this version, `IN ((SELECT ...))` is a list of one value.
_IN_IGNORES_EXTRA_BRACKETS = sqlite3.sqlite_version_info >= (3, 41)
_CLOCKS = {"CURRENT_DATE": "date", "CURRENT_TIME": "time", "CURRENT_TIMESTAMP": "datetime"}


class StatementOpening(NamedTuple):
    explain: int  # how many words EXPLAIN QUERY PLAN has, if it comes first
    body: str  # the statement without those


@lru_cache(maxsize=256)
def opening(text: str) -> StatementOpening:
    """Refuses all but one statement that starts as a SELECT does."""
    if "\0" in text:
        raise StatementRefused("A statement cannot hold a null character. Give such text as a parameter.")
    words = TokenStream(text)
    if words.take("EXPLAIN"):
        words.take("QUERY", "PLAN")
    first, rest = words.peek(), words.tokens[words.at : -1]
    count = sum(token.key != ";" and (not at or rest[at - 1].key == ";") for at, token in enumerate(rest))
    if count and first.key not in _STARTS:
        raise _only_reads(first.text.upper())
    if count != 1:
        raise StatementRefused(f"Give one SELECT statement, not {count}.")
    return StatementOpening(words.at, text[first.start : max(token.end for token in rest if token.key != ";")])


def _only_reads(word: str) -> StatementRefused:
    return StatementRefused(
        f"{word} is not supported: a statement can only read. It starts with SELECT, WITH or VALUES."
    )


class ParsedStatement(NamedTuple):
    select: Select
    placeholders: Placeholders


@lru_cache(maxsize=256)
def parse(text: str) -> ParsedStatement:
    parser = _Parser(text)
    parser.at = opening(text).explain
    select = parser.select()
    while parser.take(";"):
        pass
    if parser.peek().kind != "end":
        parser.fail()
    return ParsedStatement(select, parser.placeholders)


def _all_from(sources: list[FromSource]) -> Select:
    return Select([SelectCore([ResultColumn(nodes.Star(), "*")], sources=sources)])


class _Expressions(TokenStream):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.placeholders = Placeholders()

    def select(self) -> Select:
        raise NotImplementedError

    def table(self) -> FromSource:
        raise NotImplementedError

    def list_of(self, item: Callable[[], T]) -> list[T]:
        items = [item()]
        while self.take(","):
            items.append(item())
        return items

    def bracketed(self, inside: Callable[[], T]) -> T:
        self.expect("(")
        found = inside()
        self.expect(")")
        return found

    def expressions(self) -> list[Expression]:
        return [] if self.peek().key == ")" else self.list_of(self.expression)

    def expression(self, least: int = 1) -> Expression:
        """As far as operators of at least this precedence reach."""
        node = self._operand()
        while (level := PRECEDENCE.get(self.peek().key, 0)) >= least:
            key = self.peek().key
            if level == _EQUALITY:
                node = self._test(node)
                continue
            self.next()
            if level == _COLLATE:
                node = nodes.Collate(node, self.name())
            elif level < _NOT:
                connective = nodes.Conjunction if key == "AND" else nodes.Disjunction
                joined = node if isinstance(node, connective) else connective([node])
                joined.parts.append(self.expression(level + 1))
                node = joined
            else:
                node = _BINARY_OPERATIONS[key](key, node, self.expression(level + 1))
        return node

    def _test(self, subject: Expression) -> Expression:
        """Parse what follows the subject of `=`, IS, LIKE, BETWEEN, IN or another operator of their precedence."""

        def side() -> Expression:
            return self.expression(_EQUALITY + 1)

        if sign := self.one_of("=", "==", "!=", "<>"):
            return nodes.ComparisonOperation("=" if sign[0] == "=" else "!=", subject, side())
        node: Expression
        if self.take("IS"):
            negated = self.take("NOT") != self.take("DISTINCT", "FROM")
            node = nodes.IsOperation("IS", subject, side())
        elif self.take("ISNULL"):
            negated, node = False, nodes.IsOperation("IS", subject, nodes.LiteralValue("NULL"))
        elif self.take("NOTNULL") or self.take("NOT", "NULL"):
            negated, node = True, nodes.IsOperation("IS", subject, nodes.LiteralValue("NULL"))
        else:
            negated = self.take("NOT")
            if keyword := self.one_of(*_PATTERNS):
                node = nodes.PatternMatch(keyword, subject, side(), side() if self.take("ESCAPE") else None)
            elif self.take("BETWEEN"):
                low = self.expression(_NOT)
                self.expect("AND")
                node = nodes.Between(subject, low, side())
            else:
                self.expect("IN")
                node = nodes.Membership(subject, self._members())
        return nodes.LogicalNot(node) if negated else node

    def _members(self) -> list[Expression]:
        """Parse what follows IN."""
        if self.peek().key != "(":
            return [nodes.SubqueryRows(_all_from([self.table()]))]
        if self.peek(1).key in _STARTS:
            return [nodes.SubqueryRows(self.bracketed(self.select))]
        members = self.bracketed(self.expressions)
        match members:
            case [nodes.ScalarSubquery(select)] if _IN_IGNORES_EXTRA_BRACKETS:
                return [nodes.SubqueryRows(select)]
        return members

    def _operand(self) -> Expression:
        token, after = self.peek(), self.peek(1).key
        if token.kind == "text" and after != ".":
            return nodes.LiteralValue(self.next().text)
        if token.kind == "literal":
            return nodes.LiteralValue(self.next().text.replace("_", ""))  # only newer versions of SQLite read 1_000
        if self.take("NULL"):
            return nodes.LiteralValue("NULL")
        if token.kind == "parameter":
            return nodes.Placeholder(self.placeholders.add(self.next().text))
        if token.key == "(":
            if after in _STARTS:
                return nodes.ScalarSubquery(self.bracketed(self.select))
            items = self.bracketed(lambda: self.list_of(self.expression))
            return items[0] if len(items) == 1 else nodes.RowValue(items)
        if sign := self.one_of(*_SIGNS):
            operand = self.expression(_UNARY)
            if sign == "-" and isinstance(operand, nodes.LiteralValue) and operand.text[0] in ".0123456789":
                return nodes.LiteralValue("-" + operand.text)
            return _SIGNS[sign](operand)
        if self.take("NOT"):
            return nodes.LogicalNot(self.expression(_NOT))
        if self.take("EXISTS"):
            return nodes.ExistsSubquery(self.bracketed(self.select))
        if self.take("CASE"):
            return self._case()
        if self.take("CAST"):
            return self.bracketed(self._cast)
        if clock := self.one_of(*_CLOCKS):
            return nodes.FunctionCall(_CLOCKS[clock])
        parts = [self.name()]
        if after == "(":
            return self._call(parts[0].lower())
        while self.take("."):
            parts.append(self.name())
        return nodes.Identifier(parts, token.text[0] if token.kind == "quoted" else "")

    def _case(self) -> nodes.CaseExpression:
        case = nodes.CaseExpression(None if self.peek().key == "WHEN" else self.expression(), [], [])
        while not case.whens or self.peek().key == "WHEN":
            self.expect("WHEN")
            case.whens.append(self.expression())
            self.expect("THEN")
            case.results.append(self.expression())
        case.results.append(self.expression() if self.take("ELSE") else nodes.LiteralValue("NULL"))
        self.expect("END")
        return case

    def _cast(self) -> nodes.Cast:
        operand, words = self.expression(), []
        self.expect("AS")
        while self.peek().is_name:
            words.append(self.name())
        if words and self.peek().key == "(":
            self.bracketed(self.expressions)  # a size, which SQLite ignores
        return nodes.Cast(operand, " ".join(words).upper() or "NUMERIC")

    def _call(self, name: str) -> nodes.FunctionCall:
        self.expect("(")
        call = nodes.FunctionCall(name, distinct=self.one_of("DISTINCT", "ALL") == "DISTINCT")
        call.arguments = [] if self.take("*") else self.expressions()
        call.order = self.order()
        self.expect(")")
        if self.take("FILTER", "(", "WHERE"):
            call.filter = self.expression()
            self.expect(")")
        if self.peek().key == "OVER" and (self.peek(1).key == "(" or self.peek(1).is_name):
            self.next()
            call.window = self.bracketed(self.window) if self.peek().key == "(" else Window(self.name())
        return call

    def order(self) -> list[OrderingTerm]:
        def item() -> OrderingTerm:
            node, descending = self.expression(), self.one_of("ASC", "DESC") == "DESC"
            return OrderingTerm(
                node, descending, (self.one_of("FIRST", "LAST") or self.fail()) if self.take("NULLS") else ""
            )

        return self.list_of(item) if self.take("ORDER", "BY") else []

    def window(self) -> Window:
        units = ("ROWS", "RANGE", "GROUPS")
        window = Window(self.name() if self.peek().is_name and self.peek().key not in ("PARTITION", *units) else "")
        window.partition = self.list_of(self.expression) if self.take("PARTITION", "BY") else []
        window.order = self.order()
        if unit := self.one_of(*units):
            between = self.take("BETWEEN")
            window.frame = [unit, "BETWEEN", *self._bound(), "AND"]
            if between:
                self.expect("AND")
            window.frame += self._bound() if between else ["CURRENT ROW"]
            if self.take("EXCLUDE"):
                choices = (("NO", "OTHERS"), ("CURRENT", "ROW"), ("GROUP",), ("TIES",))
                window.frame.append(
                    "EXCLUDE " + " ".join(next((c for c in choices if self.take(*c)), ()) or self.fail())
                )
        return window

    def _bound(self) -> list[str | Expression]:
        if self.take("CURRENT", "ROW"):
            return ["CURRENT ROW"]
        return [self.one_of("UNBOUNDED") or self.expression(), self.one_of("PRECEDING", "FOLLOWING") or self.fail()]


class _Parser(_Expressions):
    def select(self) -> Select:
        commons = []
        if self.take("WITH"):
            self.take("RECURSIVE")
            commons = self.list_of(self._common)
            if self.peek().key in _WRITES:
                raise _only_reads(self.peek().key)
        select = Select([self._core()], commons=commons)
        while operator := self.one_of("UNION", "INTERSECT", "EXCEPT"):
            select.operators.append("UNION ALL" if operator == "UNION" and self.take("ALL") else operator)
            select.cores.append(self._core())
        select.order = self.order()
        if self.take("LIMIT"):
            select.limit = self.expression()
            if self.take("OFFSET"):
                select.offset = self.expression()
            elif self.take(","):
                select.offset, select.limit = select.limit, self.expression()
        return select

    def _names(self) -> list[str]:
        return self.bracketed(lambda: self.list_of(self.name))

    def _common(self) -> CommonTable:
        name = self.name()
        names = self._names() if self.peek().key == "(" else []
        self.expect("AS")
        hint = "NOT MATERIALIZED" if self.take("NOT", "MATERIALIZED") else self.one_of("MATERIALIZED")
        return CommonTable(name, names, self.bracketed(self.select), hint)

    def _core(self) -> SelectCore:
        if self.take("VALUES"):
            return SelectCore(values=self.list_of(lambda: self.bracketed(lambda: self.list_of(self.expression))))
        self.expect("SELECT")
        core = SelectCore(distinct=self.one_of("DISTINCT", "ALL") == "DISTINCT", results=self.list_of(self._result))
        core.sources = self._sources() if self.take("FROM") else []
        core.where = self.expression() if self.take("WHERE") else None
        core.group = self.list_of(self.expression) if self.take("GROUP", "BY") else []
        core.having = self.expression() if self.take("HAVING") else None
        core.windows = dict(self.list_of(self._named_window)) if self.take("WINDOW") else {}
        return core

    def _named_window(self) -> tuple[str, Window]:
        name = self.name()
        self.expect("AS")
        return name.casefold(), self.bracketed(self.window)

    def _result(self) -> ResultColumn:
        if self.take("*"):
            return ResultColumn(nodes.Star(), "*")
        if self.peek().is_name and (self.peek(1).key, self.peek(2).key) == (".", "*"):
            table = self.name()
            self.expect(".", "*")
            return ResultColumn(nodes.Star(table), "*")
        start, node = self.at, self.expression()
        text, alias = self.since(start), self._alias()
        return ResultColumn(node, text) if alias is None else ResultColumn(node, alias, aliased=True)

    def _alias(self) -> str | None:
        if self.take("AS"):
            return self.name()
        token = self.peek()
        clause = token.key in (*_JOIN_WORDS, "INDEXED") or (token.key, self.peek(2).key) == ("WINDOW", "AS")
        return unquoted(self.next().text) if token.is_name and not clause else None

    def _sources(self) -> list[FromSource]:
        sources = [self._source()]
        if sources[0].nested and not sources[0].alias:  # joins group to the left anyway
            sources = sources[0].nested
        while self.peek().key in (",", "JOIN", *_JOIN_WORDS):
            join, natural = (",", False) if self.take(",") else self._join()
            source = self._source()
            source.join, source.natural = join, natural
            if not natural and self.take("ON"):
                source.on = self.expression()
            elif not natural and self.take("USING"):
                source.using = self._names()
            sources.append(source)
        return sources

    def _join(self) -> tuple[str, bool]:
        """Return the kind of a join, and whether it is natural. SQLite takes up to three words, in any order."""
        words = {self.one_of(*_JOIN_WORDS) for _ in range(3)}
        keeps_left, keeps_right = bool(words & {"LEFT", "FULL"}), bool(words & {"RIGHT", "FULL"})
        if keeps_left or keeps_right:
            join = "FULL" if keeps_left and keeps_right else "LEFT" if keeps_left else "RIGHT"
            contradicts = words & {"INNER", "CROSS"}
        else:
            join = "CROSS" if "CROSS" in words else "INNER"
            contradicts = words & {"OUTER"}
        if contradicts:
            self.fail()
        self.expect("JOIN")
        return join, "NATURAL" in words

    def _source(self) -> FromSource:
        if self.peek().key != "(":
            source = self.table()
        elif self.peek(1).key in _STARTS:
            source = FromSource(select=self.bracketed(self.select))
        else:
            nested = self.bracketed(self._sources)
            source = nested[0] if len(nested) == 1 else FromSource(nested=nested)
        source.alias = self._alias() or source.alias
        if self.take("INDEXED", "BY"):  # a hint, which changes no answer
            self.name()
        self.take("NOT", "INDEXED")
        if source.nested and source.alias:
            return FromSource(alias=source.alias, select=_all_from(source.nested))
        return source

    def table(self) -> FromSource:
        name = self.name()
        in_main = name.lower() == "main" and self.take(".")
        if in_main:
            name = self.name()
        arguments = self.bracketed(self.expressions) if self.peek().key == "(" else None
        return FromSource(name, arguments=arguments, in_main=in_main)
