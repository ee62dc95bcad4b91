"""Parses SQLite's expressions, by the precedence of their operators."""

import sqlite3
from collections.abc import Callable
from typing import TypeVar

from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import (
    Expression,
    FromSource,
    OrderingTerm,
    ResultColumn,
    Select,
    SelectCore,
    Window,
)
from rlj_om.statements.syntax.parameters import Placeholders
from rlj_om.statements.syntax.tokens import TokenStream

T = TypeVar("T")
# Levels of precedence. A higher one binds more tightly, and `_LEVELS` lists the binary operators from level 1.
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
SELECT_KEYWORDS = ("SELECT", "WITH", "VALUES")
# Before this version, `IN ((SELECT ...))` is a list of one value.
_IN_IGNORES_EXTRA_BRACKETS = sqlite3.sqlite_version_info >= (3, 41)
_CURRENT_TIME_FUNCTIONS = {"CURRENT_DATE": "date", "CURRENT_TIME": "time", "CURRENT_TIMESTAMP": "datetime"}


def select_all_from(sources: list[FromSource]) -> Select:
    """Return the tree of `SELECT * FROM sources`."""
    return Select([SelectCore([ResultColumn(nodes.Star(), "*")], sources=sources)])


class ExpressionParser(TokenStream):
    """Parses expressions. The subclass supplies `select` and `table`, for the subqueries inside them."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.placeholders = Placeholders()

    def select(self) -> Select:
        raise NotImplementedError

    def table(self) -> FromSource:
        raise NotImplementedError

    def list_of(self, item: Callable[[], T]) -> list[T]:
        """Parse one or more items with commas between them."""
        items = [item()]
        while self.take(","):
            items.append(item())
        return items

    def bracketed(self, inside: Callable[[], T]) -> T:
        """Parse something in round brackets."""
        self.expect("(")
        found = inside()
        self.expect(")")
        return found

    def expressions(self) -> list[Expression]:
        """Parse a list of expressions, which may be empty, up to a closing bracket."""
        return [] if self.peek().key == ")" else self.list_of(self.expression)

    def expression(self, min_precedence: int = 1) -> Expression:
        """Parse an expression, as far as operators of at least this precedence reach."""
        node = self._operand()
        while (level := PRECEDENCE.get(self.peek().key, 0)) >= min_precedence:
            key = self.peek().key
            if level == _EQUALITY:
                node = self._comparison(node)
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

    def _comparison(self, subject: Expression) -> Expression:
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
            return [nodes.SubqueryRows(select_all_from([self.table()]))]
        if self.peek(1).key in SELECT_KEYWORDS:
            return [nodes.SubqueryRows(self.bracketed(self.select))]
        members = self.bracketed(self.expressions)
        match members:
            case [nodes.ScalarSubquery(select)] if _IN_IGNORES_EXTRA_BRACKETS:
                return [nodes.SubqueryRows(select)]
        return members

    def _operand(self) -> Expression:
        """Parse what a binary operator can take: a literal, a name, a call, brackets, or a prefix operator."""
        token, after = self.peek(), self.peek(1).key
        if token.is_plain_literal and after != ".":
            return nodes.LiteralValue(self.next().text, self.position - 1)
        if token.kind == "literal":
            return nodes.LiteralValue(self.next().text.replace("_", ""))  # only newer versions of SQLite read 1_000
        if self.take("NULL"):
            return nodes.LiteralValue("NULL")
        if token.kind == "parameter":
            return nodes.Placeholder(self.placeholders.add(self.next().text))
        if token.key == "(":
            if after in SELECT_KEYWORDS:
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
        if clock := self.one_of(*_CURRENT_TIME_FUNCTIONS):
            return nodes.FunctionCall(_CURRENT_TIME_FUNCTIONS[clock])
        parts = [self.name()]
        if after == "(":
            return self._call(parts[0].lower())
        while self.take("."):
            parts.append(self.name())
        return nodes.Identifier(parts, token.text[0] if token.kind == "quoted" else "")

    def _case(self) -> nodes.CaseExpression:
        """Parse what follows CASE."""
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
        """Parse what stands in the brackets of CAST."""
        operand, words = self.expression(), []
        self.expect("AS")
        while self.peek().is_name:
            words.append(self.name())
        if words and self.peek().key == "(":
            self.bracketed(self.expressions)  # a size, which SQLite ignores
        return nodes.Cast(operand, " ".join(words).upper() or "NUMERIC")

    def _call(self, name: str) -> nodes.FunctionCall:
        """Parse what follows a function's name: its arguments, FILTER and OVER."""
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
        """Parse an ORDER BY clause, if one comes next."""
        return self.list_of(self._ordering_term) if self.take("ORDER", "BY") else []

    def _ordering_term(self) -> OrderingTerm:
        """Parse one term of ORDER BY, with its direction and its place for NULL."""
        term = OrderingTerm(self.expression(), self.one_of("ASC", "DESC") == "DESC")
        if self.take("NULLS"):
            term.nulls = self.one_of("FIRST", "LAST") or self.fail()
        return term

    def window(self) -> Window:
        """Parse a window's definition. Its frame is always given in the long form, with BETWEEN."""
        units = ("ROWS", "RANGE", "GROUPS")
        has_base = self.peek().is_name and self.peek().key not in ("PARTITION", *units)
        window = Window(self.name() if has_base else "")
        window.partition = self.list_of(self.expression) if self.take("PARTITION", "BY") else []
        window.order = self.order()
        if unit := self.one_of(*units):
            has_both_bounds = self.take("BETWEEN")
            window.frame = [unit, "BETWEEN", *self._frame_bound(), "AND"]
            if has_both_bounds:
                self.expect("AND")
                window.frame += self._frame_bound()
            else:
                window.frame.append("CURRENT ROW")
            if self.take("EXCLUDE"):
                window.frame.append(f"EXCLUDE {self._exclusion()}")
        return window

    def _exclusion(self) -> str:
        """Parse what follows EXCLUDE in a window's frame."""
        for words in ("NO OTHERS", "CURRENT ROW", "GROUP", "TIES"):
            if self.take(*words.split()):
                return words
        self.fail()

    def _frame_bound(self) -> list[str | Expression]:
        """Parse one end of a window's frame."""
        if self.take("CURRENT", "ROW"):
            return ["CURRENT ROW"]
        return [self.one_of("UNBOUNDED") or self.expression(), self.one_of("PRECEDING", "FOLLOWING") or self.fail()]
