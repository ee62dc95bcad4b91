"""Parts of a statement as queries of the Python API, where the planner is sure to answer as SQLite would.

Arithmetic on integers and floats is left to SQLite, which has its own rules for overflow and rounding.
"""

import re
from collections.abc import Callable
from functools import reduce
from operator import and_, eq, ge, gt, le, lt, ne, or_
from typing import Any

from rlj_om.api.expressions.functions import func
from rlj_om.api.expressions.sources import exists
from rlj_om.api.expressions.terms import Condition, Expr, asc, desc
from rlj_om.errors import QueryError
from rlj_om.statements import types
from rlj_om.statements.inference import is_aggregate, is_constant
from rlj_om.statements.queries import OPERATORS, SWAPPED_OPERATORS
from rlj_om.statements.sqlite.constants import evaluate
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import Expression, FromSource, OrderingTerm, Select, SelectCore, SourceColumn
from rlj_om.statements.syntax.tree import column_of, columns_in, conjuncts

_COMPARE = dict(zip(nodes.COMPARISONS, (eq, ne, lt, le, gt, ge), strict=True))
_MIXED = ({"int", "float"}, {"int", "decimal"})


class Untranslatable(QueryError):
    """It is caught together with the query API's own refusals, and the part is left to SQLite."""


def require(condition: Any) -> None:
    if not condition:
        raise Untranslatable


def comparable(own: types.SqlType) -> bool:
    return own.kind not in ("any", "json", "null")


class QueryTranslator:
    """For one query."""

    def __init__(self, field: Callable[[SourceColumn], Expr | None] | None = None) -> None:
        self._models: dict[FromSource, Any] = {}  # each source's model, or an alias of it
        self._field = field or self._own_field

    def _own_field(self, column: SourceColumn) -> Expr | None:
        return column.own.of(self._models[column.source]) if column.own and column.source in self._models else None

    def _add(self, source: FromSource) -> Any:
        require(source.table and source.join not in ("RIGHT", "FULL"))
        assert source.table
        if source not in self._models:
            self._models[source] = source.table.appearance(sum(other.table is source.table for other in self._models))
        return self._models[source]

    # Rows

    def rows(self, core: SelectCore) -> Any:
        """The query for FROM and WHERE."""
        require(core.sources)
        root, *models = map(self._add, core.sources)
        ons, where = self._placed(core)
        query = root.find()
        for source, model, on in zip(core.sources[1:], models, ons[1:], strict=True):
            query = (query.left_join if source.join == "LEFT" else query.join)(model, on=_all_of(on))
        return query.where(*ons[0], *where)

    def _placed(self, core: SelectCore) -> tuple[list[list[Condition]], list[Condition]]:
        """Each source's ON, and WHERE. In `FROM a, b WHERE a.id = b.a`, the join's condition is in WHERE."""
        ons = [self._conditions(source.on) for source in core.sources]
        where: list[Condition] = []
        for node in conjuncts(core.where):
            last = _last_source(node, core)
            unlinked = last and not core.sources[last].on and core.sources[last].join != "LEFT"
            (ons[last] if unlinked else where).extend(self._conditions(node))
        return ons, where

    def _exists(self, select: Select, subject: Expression | None = None) -> Condition:
        """Whether the subquery has a row; or, with `subject`, one whose result equals that."""
        core = select.cores[0]
        require(core.sources and not (select.operators or select.limit or core.grouped))
        require(all(source.join != "LEFT" for source in core.sources))
        require(all(isinstance(result.node, nodes.ColumnReference | nodes.LiteralValue) for result in core.results))
        models = list(map(self._add, core.sources))
        tests = [*conjuncts(core.where), *(part for source in core.sources for part in conjuncts(source.on))]
        if subject:
            require(len(core.results) == 1)
            tests.append(nodes.ComparisonOperation("=", subject, core.results[0].node))
        levels: list[list[Condition]] = [[] for _ in models]
        for node in tests:
            levels[_last_source(node, core)] += self._conditions(node)
        while len(models) > 1:  # a joined row exists if each table has a row for those before it
            inner = exists(models.pop(), on=_all_of(levels.pop()))
            levels[-1].append(inner)
        return exists(models[0], on=_all_of(levels[0]))

    def order(self, order: list[OrderingTerm]) -> list[Any]:
        require(all(item.nulls != ("FIRST" if item.descending else "LAST") for item in order))
        return [(desc if item.descending else asc)(self.key(item.node)) for item in order]

    # Values

    def key(self, node: Expression) -> Expr:
        """A value to compare, sort or group by."""
        require(comparable(node.type))
        # The planner would compare max(name) without case, as it does the field. SQLite would not.
        require(node.type.kind != "text" or not any(operand.type.collation for operand in node.operands))
        return self.term(node)

    def term(self, node: Expression) -> Expr:
        """A value that depends on the row."""
        found = None
        match node:
            case nodes.ColumnReference(column):
                found = self._field(column)
            case nodes.FunctionCall() if is_aggregate(node):
                found = self._aggregate(node)
            case nodes.ArithmeticOperation(operator) if node.type is types.DECIMAL:
                found = OPERATORS[operator](*map(self._number, node.operands))
            case nodes.UnaryMinus(operand) if node.type is types.DECIMAL:
                found = -self.term(operand)
        if not isinstance(found, Expr):
            raise Untranslatable
        return found

    def _number(self, node: Expression) -> Any:
        if not is_constant(node):
            require(node.type.kind in ("int", "decimal"))
            return self.term(node)
        value = evaluate(node)
        require(type(value) is int or node.type is types.DECIMAL)
        require(value is not None)
        return value

    def _aggregate(self, call: nodes.FunctionCall) -> Any:
        args = call.arguments
        # The planner would hold every distinct value in memory.
        require(len(args) <= 1 and not (call.filter or call.order or call.distinct))
        if call.name == "count":
            counts_rows = not args or (isinstance(args[0], nodes.LiteralValue) and args[0].type is types.INT)
            return func.count(None if counts_rows else self.term(args[0]))
        require(args and call.name in ("min", "max", "sum", "avg"))
        require(call.name in ("min", "max") or args[0].type in (types.INT, types.BOOL, types.DECIMAL))
        return getattr(func, call.name)(self.key(args[0]))

    # Conditions

    def _conditions(self, node: Expression | None) -> list[Condition]:
        always = [part for part in conjuncts(node) if part.type is types.INT and is_constant(part) and evaluate(part)]
        return [self.condition(part) for part in conjuncts(node) if part not in always]

    def condition(self, node: Expression, negated: bool = False) -> Condition:
        """NOT is passed down, because NOT IN (SELECT ...) is more than the opposite of an EXISTS."""
        match node:
            case nodes.LogicalNot(operand):
                return self.condition(operand, not negated)
            case nodes.Conjunction(parts) | nodes.Disjunction(parts):
                needs_all = isinstance(node, nodes.Conjunction) != negated
                return reduce(and_ if needs_all else or_, [self.condition(part, negated) for part in parts])
            case nodes.Membership(subject, [nodes.SubqueryRows(select)]):
                require(not negated or all(map(self._never_null, [subject, select.cores[0].results[0].node])))
                test = self._exists(select, subject)
            case _:
                test = self._test(node)
        return ~test if negated else test

    def _never_null(self, node: Expression) -> bool:
        column = column_of(node)
        return bool(column and column.own and not column.own.nullable and column.source.join != "LEFT")

    def _test(self, node: Expression) -> Condition:
        match node:
            case nodes.ComparisonOperation(operator, left, right):
                return self._compare(operator, left, right)
            case nodes.Between(subject, low, high):
                return self._compare(">=", subject, low) & self._compare("<=", subject, high)
            case nodes.Membership(subject, members):
                require(members)
                return Expr.in_(self.key(subject), [self._constant(subject, member) for member in members])
            case nodes.IsOperation(left=left, right=right):
                require(right.type is types.NULL and is_constant(right))
                return Expr.is_null(self.term(left))
            case nodes.PatternMatch(keyword, subject):
                require(keyword == "LIKE" and subject.type is types.TEXT and all(map(is_constant, node.operands[1:])))
                pattern, *escape = map(evaluate, node.operands[1:])
                require(type(pattern) is str and all(type(sign) is str and len(sign) == 1 for sign in escape))
                return Expr.like(self.key(subject), pattern, *escape)
            case nodes.ExistsSubquery(select):
                return self._exists(select)
        require(node.type is types.BOOL)
        return self.term(node) == True

    def _compare(self, op: str, a: Expression, b: Expression) -> Condition:
        if is_constant(a):
            op, a, b = SWAPPED_OPERATORS.get(op, op), b, a
        term = self.key(a)
        if is_constant(b):
            other = self._constant(a, b)
        else:
            require(a.type.kind == b.type.kind or {a.type.kind, b.type.kind} in _MIXED)
            require(a.type.collation or not b.type.collation)  # the planner ignores case if either side does
            other = self.key(b)
        test: Condition = _COMPARE[op](term, other)
        return test

    def _constant(self, subject: Expression, node: Expression) -> Any:
        """The value of `node`, where comparing the subject with it needs no conversion, or only a plain one."""
        require(is_constant(node))
        value, kind = evaluate(node), subject.type.kind
        own = types.of_value(value)
        if own.kind == kind or {kind, own.kind} in _MIXED or (kind, own.kind) == ("bool", "int"):
            require(not (kind == "decimal" and node.type.kind not in ("decimal", "int")))
            return own.stored(value) if kind == "text" else value
        # A column's affinity converts the constant.
        require(column_of(subject) and not subject.type.key and isinstance(node, nodes.LiteralValue | nodes.BoundValue))
        if kind == "text" and own is types.INT:
            return str(value)
        require(kind in ("int", "float") and own is types.TEXT and re.fullmatch(r"-?[0-9]{1,15}", value))
        return int(value)


def _last_source(node: Expression, core: SelectCore) -> int:
    """The position of the last of the core's sources that a condition names."""
    used = {column.source for column in columns_in(node)}
    return max((n for n, source in enumerate(core.sources) if source in used), default=0)


def _all_of(conditions: list[Condition]) -> Condition | bool:
    return reduce(and_, conditions) if conditions else True
