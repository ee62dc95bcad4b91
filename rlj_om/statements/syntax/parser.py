"""Parses SQLite's grammar of SELECT, by recursive descent."""

from functools import lru_cache
from typing import NamedTuple

from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.expression_parser import SELECT_KEYWORDS, ExpressionParser, select_all_from
from rlj_om.statements.syntax.nodes import (
    CommonTable,
    FromSource,
    ResultColumn,
    Select,
    SelectCore,
    Window,
)
from rlj_om.statements.syntax.parameters import Placeholders
from rlj_om.statements.syntax.tokens import StatementRefused, TokenStream, unquoted

_JOIN_WORDS = ("NATURAL", "LEFT", "RIGHT", "FULL", "OUTER", "INNER", "CROSS")
_WRITES = ("INSERT", "REPLACE", "UPDATE", "DELETE")


class StatementOpening(NamedTuple):
    """How a statement starts: with EXPLAIN or without."""

    explain: int  # how many words EXPLAIN QUERY PLAN has, if it comes first
    body: str  # the statement without those


@lru_cache(maxsize=256)
def opening(text: str) -> StatementOpening:
    """Split off any EXPLAIN, and refuse all but a single statement that starts as a SELECT does."""
    if "\0" in text:
        raise StatementRefused("A statement cannot hold a null character. Give such text as a parameter.")
    words = TokenStream(text)
    if words.take("EXPLAIN"):
        words.take("QUERY", "PLAN")
    first, rest = words.peek(), words.tokens[words.position : -1]
    statement_count = sum(
        token.key != ";" and (not position or rest[position - 1].key == ";") for position, token in enumerate(rest)
    )
    if statement_count and first.key not in SELECT_KEYWORDS:
        raise _only_reads(first.text.upper())
    if statement_count != 1:
        raise StatementRefused(f"Give one SELECT statement, not {statement_count}.")
    return StatementOpening(words.position, text[first.start : max(token.end for token in rest if token.key != ";")])


def _only_reads(word: str) -> StatementRefused:
    """Return the error for a statement that starts with a word which is not for reading."""
    return StatementRefused(
        f"{word} is not supported: a statement can only read. It starts with SELECT, WITH or VALUES."
    )


class ParsedStatement(NamedTuple):
    """A statement's tree, and the placeholders in it."""

    select: Select
    placeholders: Placeholders


@lru_cache(maxsize=256)
def parse(text: str) -> ParsedStatement:
    """Parse a statement, or raise QueryError. The tree is cached and shared, so callers must not change it."""
    parser = _SelectParser(text)
    parser.position = opening(text).explain
    select = parser.select()
    while parser.take(";"):
        pass
    if parser.peek().kind != "end":
        parser.fail()
    return ParsedStatement(select, parser.placeholders)


class _SelectParser(ExpressionParser):
    """Parses a SELECT and its clauses."""

    def select(self) -> Select:
        """Parse a whole SELECT: its WITH, the cores of a compound, ORDER BY and LIMIT."""
        common_tables = []
        if self.take("WITH"):
            self.take("RECURSIVE")
            common_tables = self.list_of(self._common_table)
            if self.peek().key in _WRITES:
                raise _only_reads(self.peek().key)
        select = Select([self._core()], common_tables=common_tables)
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
        """Parse a list of names in brackets."""
        return self.bracketed(lambda: self.list_of(self.name))

    def _common_table(self) -> CommonTable:
        """Parse one table of a WITH clause."""
        name = self.name()
        names = self._names() if self.peek().key == "(" else []
        self.expect("AS")
        hint = "NOT MATERIALIZED" if self.take("NOT", "MATERIALIZED") else self.one_of("MATERIALIZED")
        return CommonTable(name, names, self.bracketed(self.select), hint)

    def _core(self) -> SelectCore:
        """Parse one SELECT or VALUES of a compound."""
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
        """Parse one `name AS (...)` of a WINDOW clause."""
        name = self.name()
        self.expect("AS")
        return name.casefold(), self.bracketed(self.window)

    def _result(self) -> ResultColumn:
        """Parse one result: a star, or an expression with any alias."""
        if self.take("*"):
            return ResultColumn(nodes.Star(), "*")
        if self.peek().is_name and (self.peek(1).key, self.peek(2).key) == (".", "*"):
            table = self.name()
            self.expect(".", "*")
            return ResultColumn(nodes.Star(table), "*")
        start, node = self.position, self.expression()
        text, alias = self.text_since(start), self._alias()
        return ResultColumn(node, text) if alias is None else ResultColumn(node, alias, aliased=True)

    def _alias(self) -> str | None:
        """Parse an alias, with or without AS. Return None if none comes next."""
        if self.take("AS"):
            return self.name()
        token = self.peek()
        starts_a_clause = token.key in (*_JOIN_WORDS, "INDEXED") or (token.key, self.peek(2).key) == ("WINDOW", "AS")
        return unquoted(self.next().text) if token.is_name and not starts_a_clause else None

    def _sources(self) -> list[FromSource]:
        """Parse the items of FROM, with their joins."""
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
        """Parse one item of FROM with its alias: a table, a subquery, or a join in brackets."""
        if self.peek().key != "(":
            source = self.table()
        elif self.peek(1).key in SELECT_KEYWORDS:
            source = FromSource(select=self.bracketed(self.select))
        else:
            nested = self.bracketed(self._sources)
            source = nested[0] if len(nested) == 1 else FromSource(nested=nested)
        source.alias = self._alias() or source.alias
        if self.take("INDEXED", "BY"):  # a hint, which changes no answer
            self.name()
        self.take("NOT", "INDEXED")
        if source.nested and source.alias:
            return FromSource(alias=source.alias, select=select_all_from(source.nested))
        return source

    def table(self) -> FromSource:
        """Parse a table's name, or a call of a table-valued function."""
        name = self.name()
        in_main = name.lower() == "main" and self.take(".")
        if in_main:
            name = self.name()
        arguments = self.bracketed(self.expressions) if self.peek().key == "(" else None
        return FromSource(name, arguments=arguments, in_main=in_main)
