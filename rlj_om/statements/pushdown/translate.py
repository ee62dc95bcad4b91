"""Translates parts of a statement into queries of the Python API, where those are sure to answer as SQLite would.

Arithmetic on integers and floats is left to SQLite, which has its own rules for overflow and rounding.
"""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from operator import and_, eq, ge, gt, le, lt, ne, or_
from typing import Any

from rlj_om.api.expressions.functions import func
from rlj_om.api.expressions.sources import exists
from rlj_om.api.expressions.terms import Condition, Expr, asc, desc
from rlj_om.errors import QueryError
from rlj_om.statements import queries, types
from rlj_om.statements.inference import constant, is_aggregate, is_constant, is_null_constant
from rlj_om.statements.pushdown.conditional_aggregates import as_case, filtered_argument
from rlj_om.statements.pushdown.outer_joins import is_never_null_under
from rlj_om.statements.pushdown.row_values import row_comparison
from rlj_om.statements.queries import OPERATORS, SWAPPED_OPERATORS
from rlj_om.statements.sqlite.constants import evaluate
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import Expression, FromSource, OrderingTerm, Select, SelectCore, SourceColumn
from rlj_om.statements.syntax.tree import (
    all_conditions,
    column_of,
    columns_in,
    conjuncts,
    has_subquery,
    outer_sources,
    same_expression,
)
from rlj_om.statements.tables import TableColumn
from rlj_om.statements.variables import translated

_COMPARE = dict(zip(nodes.COMPARISONS, (eq, ne, lt, le, gt, ge), strict=True))
_COMPARABLE_NUMBER_KINDS = ({"int", "float"}, {"int", "decimal"})
_NUMBER = re.compile(r" *[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)? *")  # text that an affinity makes a number
# A looser pattern: text that does not match it is sure not to become a number.
PERHAPS_NUMBER = re.compile(r"[\s+.eE-]*[0-9][\s0-9+.eE-]*(\0.*)?", re.DOTALL)
_GLOB_PREFIX = re.compile(r"[^*?\[\0]+\*")


class Untranslatable(QueryError):
    """A part of a statement has no exact translation, so it is left to SQLite.

    This is a QueryError so that it is caught together with the query API's own refusals.
    """


def require(condition: Any) -> None:
    """Give up the translation in hand unless a condition holds."""
    if not condition:
        raise Untranslatable


def comparable(sql_type: types.SqlType) -> bool:
    """Say whether the planner compares values of this type as SQLite does."""
    return sql_type.kind not in ("any", "json", "null")


class QueryTranslator:
    """Translates the parts of one query. Any method raises Untranslatable for a part that it cannot.

    `field` gives the API's expression for a column. By default that is a field of a source which this query reads.
    """

    def __init__(self, field: Callable[[SourceColumn], Expr | None] | None = None) -> None:
        self._models: dict[FromSource, Any] = {}  # each source's model, or an alias of it
        self._field = field or self._own_field
        self.stand_ins: dict[SourceColumn, SourceColumn] = {}  # for columns that it does not read, ones equal to them

    def _own_field(self, column: SourceColumn) -> Expr | None:
        """Return the model's field for a column, or None if this query does not read its source."""
        column = self.stand_ins.get(column, column)
        return (
            column.table_column.of(self._models[column.source])
            if column.table_column and column.source in self._models
            else None
        )

    def _add_source(self, source: FromSource) -> Any:
        """Add a source to the query, and return its model, or an alias if the table is there already."""
        require(source.table and source.join not in ("RIGHT", "FULL"))
        assert source.table
        if source not in self._models:
            self._models[source] = source.table.appearance(sum(other.table is source.table for other in self._models))
        return self._models[source]

    # Rows

    def rows(self, core: SelectCore, order: Sequence[OrderingTerm] = ()) -> Any:
        """Return the query for a core's FROM and WHERE. The order in which it will be sorted may guide its form."""
        require(core.sources)
        root, *models = map(self._add_source, core.sources)
        on_conditions, where = self._on_and_where(core, order)
        query = root.find()
        for source, model, on in zip(core.sources[1:], models, on_conditions[1:], strict=True):
            query = (query.left_join if source.join == "LEFT" else query.join)(model, on=_all_of(on))
        return query.where(*on_conditions[0], *where)

    def every_row(self, source: FromSource) -> Any:
        """Return the query for all the rows of a source's table, whatever its ON is."""
        return self._add_source(source).find()

    def _on_and_where(
        self, core: SelectCore, order: Sequence[OrderingTerm]
    ) -> tuple[list[list[Condition]], list[Condition]]:
        """Return each source's ON conditions, and those of WHERE.

        In `FROM a, b WHERE a.id = b.a` the join's condition is in WHERE, so it is moved to the ON of `b`.
        """
        on_conditions = [self._conditions(source.on) for source in core.sources]
        where: list[Condition] = []
        for node in conjuncts(core.where):
            if _is_best_listed_first(node, core, order):
                where.append(self._with_listed_values(node, negated=False))
                continue
            last = _last_source(node, core)
            is_join_condition = last and not core.sources[last].on and core.sources[last].join != "LEFT"
            (on_conditions[last] if is_join_condition else where).extend(self._conditions(node))
        return on_conditions, where

    def has_no_match(self, source: FromSource) -> Condition:
        """Return the condition that no row of a joined table meets its ON."""
        return ~exists(self._add_source(source), on=_all_of(self._conditions(source.on)))

    def _is_not_among(self, subject: Expression, select: Select) -> Condition:
        """Translate `subject NOT IN (SELECT ...)` into NOT EXISTS, with SQL's rules for NULL.

        It is not true if any of the subquery's results is NULL, nor if the subject is NULL and the subquery has a row.
        """
        core, result = select.cores[0], select.cores[0].results[0].node
        listed = column_of(result)
        test = ~self._exists(select, _equal_to_result(subject, select))
        has_no_null = listed and listed.source in core.sources and is_never_null_under(listed, core.where)
        if not (has_no_null or self._never_null(result)):
            # With no index, each of the two subqueries would read the whole table.
            require(listed and listed.table_column and listed.table_column.leads_an_index)
            require(result.type.kind != "float")  # SQLite takes NaN as NULL
            test &= ~self._exists(select, nodes.IsOperation("IS", result, constant(None), type=types.INT))
        if not self._never_null(subject):
            require(column_of(subject) and subject.type.kind != "float")
            test &= Expr.is_not_null(self.term(subject)) | ~self._exists(select)
        return test

    def _exists(self, select: Select, *further_tests: Expression) -> Condition:
        """Return the condition that a subquery has a row, which also passes any further tests."""
        core = select.cores[0]
        require(core.sources and not (select.operators or select.limit or core.grouped))
        require(all(source.join != "LEFT" for source in core.sources))
        require(all(isinstance(result.node, nodes.ColumnReference | nodes.LiteralValue) for result in core.results))
        models = list(map(self._add_source, core.sources))
        tests = all_conditions(core)
        levels: list[list[Condition]] = [[] for _ in models]
        for node in (*tests, *further_tests):
            levels[_last_source(node, core)] += self._conditions(node)
        while len(models) > 1:  # a joined row exists if each table has a row for those before it
            inner = exists(models.pop(), on=_all_of(levels.pop()))
            levels[-1].append(inner)
        return exists(models[0], on=_all_of(levels[0]))

    def result(self, node: Expression) -> Expr:
        """Translate one of an ungrouped statement's results, which may be a subquery for each of its rows."""
        return self._for_each_row(node.select) if isinstance(node, nodes.ScalarSubquery) else self.term(node)

    def _for_each_row(self, select: Select) -> Expr:
        """Translate a subquery that looks one table up by an indexed field, for an aggregate or for its first row."""
        core = select.cores[0]
        require(core.sources and any(_looks_up(node, core.sources[0]) for node in conjuncts(core.where)))
        return self._scalar(select)

    def _scalar(self, select: Select) -> Expr:
        """Translate a subquery of one table that gives an aggregate, or a column of its first or only row."""
        core = select.cores[0]
        require(len(core.sources) == len(core.results) == 1 and not (select.operators or select.offset))
        require(not (core.group or core.having or core.distinct))
        require(not select.limit or (is_constant(select.limit) and evaluate(select.limit) == 1))
        value = core.results[0].node
        if core.aggregates:
            require(core.aggregates == [value] and not select.order)
        else:  # with no order, SQLite's first row depends on the index that it takes
            require(column_of(value) and (select.order or (names_one_row(core) and not outer_sources(select))))
        query = self._add_source(core.sources[0]).find(*self._conditions(core.where))
        scalar: Expr = query.sort_by(*self.order(select.order)).select(self.term(value)).scalar()
        return scalar

    def order(self, order: list[OrderingTerm]) -> list[Any]:
        """Return the sort keys for ORDER BY."""
        keys = []
        for item in order:
            key = (desc if item.descending else asc)(self.key(item.node))
            if item.nulls == ("FIRST" if item.descending else "LAST"):
                require(item.node.type.kind != "float")  # SQLite takes NaN as NULL
                if not self._never_null(item.node):
                    key = key.nulls_first() if item.descending else key.nulls_last()
            keys.append(key)
        return keys

    # Values

    def key(self, node: Expression) -> Expr:
        """Translate a value that is compared, sorted or grouped by."""
        require(comparable(node.type))
        # The planner would compare max(name) without case, as it does the field. SQLite would not.
        require(node.type.kind != "text" or not any(operand.type.collation for operand in node.operands))
        return self.term(node)

    def term(self, node: Expression) -> Expr:
        """Translate a value that depends on the row: a column, an aggregate, or arithmetic on Decimals."""
        found = None
        match node:
            case nodes.ColumnReference(column):
                found = self._field(column)
            case nodes.FunctionCall() if is_aggregate(node):
                found = self._aggregate(node)
            case nodes.FunctionCall("substr" | "substring", [text, start, length]) if node.type is types.TEXT:
                require(is_constant(start) and is_constant(length))
                numbers = [evaluate(start), evaluate(length)]
                require(all(type(number) is int and 0 < number < 2**30 for number in numbers))
                found = queries.part_of_text(self.term(text), *numbers)
            case nodes.ArithmeticOperation(operator) if node.type is types.DECIMAL:
                found = OPERATORS[operator](*map(self._number, node.operands))
            case nodes.UnaryMinus(operand) if node.type is types.DECIMAL:
                found = -self.term(operand)
        if not isinstance(found, Expr):
            raise Untranslatable
        return found

    def _number(self, node: Expression) -> Any:
        """Translate an operand of Decimal arithmetic, which must be an integer or a Decimal."""
        if not is_constant(node):
            require(node.type.kind in ("int", "decimal"))
            return self.term(node)
        value = evaluate(node)
        require(type(value) is int or node.type is types.DECIMAL)
        require(value is not None)
        return value

    def _aggregate(self, call: nodes.FunctionCall) -> Any:
        """Translate count, min, max, or an exact sum or mean."""
        # The planner would hold every distinct value in memory.
        require(len(call.arguments) <= 1 and not (call.order or call.distinct))
        require(call.name == "count" or (call.arguments and call.name in ("min", "max", "sum", "avg")))
        value = filtered_argument(call)
        require(call.name not in ("sum", "avg") or value.type in (types.INT, types.BOOL, types.DECIMAL))
        # A FILTER has by now become a CASE, so this covers it as well as `sum(a > b)` and `count(case ...)`.
        if call.name not in ("min", "max") and (case := as_case(value)):
            return getattr(func, call.name)(self._case(case))
        if call.name == "count":
            counts_rows = isinstance(value, nodes.LiteralValue | nodes.BoundValue) and value.type is types.INT
            return func.count(None if counts_rows else self.term(value))
        return getattr(func, call.name)(self.key(value))

    def _case(self, node: nodes.CaseExpression) -> Any:
        """Translate a CASE that is counted or added up, and that picks among fields, exact numbers and NULL."""
        require(not has_subquery(node))

        def translate_result(result: Expression) -> Any:
            """Translate the value after a THEN or the ELSE."""
            if inner := as_case(result):  # a nested CASE, an `iif`, or a test such as `a > b`, which gives 1, 0 or NULL
                return self._case(inner)
            if is_constant(result):
                return None if result.type is types.NULL else self._number(result)
            return self.term(result)

        *results, otherwise = map(translate_result, node.results)
        return func.case(*zip(map(self.condition, node.whens), results, strict=True), else_=otherwise)

    # Conditions

    def _conditions(self, node: Expression | None) -> list[Condition]:
        """Translate each conjunct of a condition, leaving out constants that are true."""
        always_true = [
            part for part in conjuncts(node) if part.type is types.INT and is_constant(part) and evaluate(part)
        ]
        return [self.condition(part) for part in conjuncts(node) if part not in always_true]

    def condition(self, node: Expression, negated: bool = False) -> Condition:
        """Translate a condition or, with `negated`, its opposite.

        NOT is passed down, because NOT IN (SELECT ...) is more than the opposite of an EXISTS. The result is for
        filtering, and must not be negated: it may be NULL where the condition is false, as for `flag IS TRUE`.
        """
        match node:
            case nodes.LogicalNot(operand):
                return self.condition(operand, not negated)
            case nodes.Conjunction(parts) | nodes.Disjunction(parts):
                needs_all = isinstance(node, nodes.Conjunction) != negated
                translate = self.condition if needs_all else self._with_listed_values
                test = reduce(and_ if needs_all else or_, [translate(part, negated) for part in parts])
                if not negated and _is_keyset_test(node):
                    with suppress(QueryError):
                        return queries.with_bound(test, translated(node, self._keyset_bound))
                return test
            case nodes.ComparisonOperation(operator, nodes.RowValue(lefts), nodes.RowValue(rights)):
                require(len(lefts) == len(rights))
                return self.condition(row_comparison(operator, lefts, rights), negated)
            case nodes.ComparisonOperation("=", left, right) if picks_rows(node):
                test = self.result(left) == self.result(right)
            case nodes.ComparisonOperation(operator, nodes.ColumnReference() as left, nodes.ScalarSubquery(select)):
                require(not outer_sources(select) and _compare_plainly(left, node.right))
                require(all(_compare_plainly(left, result.node) for result in select.cores[0].results))
                test = _COMPARE[operator](self.key(left), self._scalar(select))
            case nodes.ComparisonOperation(operator, nodes.ScalarSubquery() as left, nodes.ColumnReference() as right):
                swapped = nodes.ComparisonOperation(SWAPPED_OPERATORS.get(operator, operator), right, left)
                return self.condition(swapped, negated)
            case nodes.Membership(subject, [nodes.SubqueryRows(select)]) if negated:
                return self._is_not_among(subject, select)
            case nodes.Membership(subject, [nodes.SubqueryRows(select)]):
                test = self._exists(select, _equal_to_result(subject, select))
            case nodes.ExistsSubquery(select):
                test = self._exists(select)
            # An index serves an equality better than its negation, so these test for the other value instead.
            case nodes.ColumnReference() if node.type is types.BOOL:
                return self.term(node) == (not negated)
            case nodes.TruthTest(nodes.ColumnReference() as flag, expected) if flag.type is types.BOOL:
                term = self.term(flag)
                return (term == (not expected)) | Expr.is_null(term) if negated else term == expected
            case _:
                test = translated(node, self._simple_condition)
        return ~test if negated else test

    def _with_listed_values(self, node: Expression, negated: bool) -> Condition:
        """Translate a condition so that an IN keeps its list of values, which an index can serve even within an OR."""
        match node:
            case nodes.Membership(subject, [nodes.SubqueryRows(select)]) if not (negated or outer_sources(select)):
                core, value = select.cores[0], select.cores[0].results[0].node
                is_plain = len(core.results) == 1 and not (select.operators or select.limit or core.grouped)
                if is_plain and column_of(subject) and column_of(value) and _compare_plainly(subject, value):
                    return Expr.in_(self.key(subject), self.rows(core).select(self.key(value)))
        return self.condition(node, negated)

    def can_test(self, node: Expression) -> bool:
        """Say whether a condition has a translation."""
        try:
            self.condition(node)
        except QueryError:
            return False
        return True

    def _keyset_bound(self, node: Expression) -> Condition:
        """Return `a >= 5` for `a > 5 or (a = 5 and ...)`, as a place from which an index can be read in order."""
        beyond, tied = node.operands[0], node.operands[1].operands[0]
        assert isinstance(beyond, nodes.ComparisonOperation)
        require(same_expression(beyond.right, tied.operands[1]))
        return self._compare(f"{beyond.operator}=", beyond.left, beyond.right)

    def _never_null(self, node: Expression) -> bool:
        """Say whether an expression is a required field that no outer join can make NULL."""
        column = column_of(node)
        return bool(
            column and column.table_column and not column.table_column.nullable and column.source.join != "LEFT"
        )

    def _simple_condition(self, node: Expression) -> Condition:
        """Translate a condition that is not made of AND, OR or NOT."""
        if node.type is types.INT and is_constant(node):
            value = evaluate(node)
            return queries.truth(None if value is None else bool(value))
        match node:
            case nodes.ComparisonOperation(operator, left, right):
                return self._compare(operator, left, right)
            case nodes.Between(subject, low, high):
                return self._compare(">=", subject, low) & self._compare("<=", subject, high)
            case nodes.Membership(subject, members):
                return self._is_listed(subject, members)
            case nodes.PatternMatch("GLOB", subject, pattern, None):
                text = evaluate(pattern) if subject.type is types.TEXT and is_constant(pattern) else None
                if not (type(text) is str and _GLOB_PREFIX.fullmatch(text)):
                    raise Untranslatable
                return Expr.startswith(self.key(subject), text[:-1])
            case nodes.IsOperation(left=left, right=right):
                return self._is(*((right, left) if is_constant(left) else (left, right)))
            case nodes.PatternMatch(keyword, subject):
                require(keyword == "LIKE" and subject.type is types.TEXT and all(map(is_constant, node.operands[1:])))
                pattern, *escape = map(evaluate, node.operands[1:])
                require(type(pattern) is str and all(type(sign) is str and len(sign) == 1 for sign in escape))
                return Expr.like(self.key(subject), pattern, *escape)
        require(node.type is types.BOOL)
        return self.term(node) == True

    def _is_listed(self, subject: Expression, members: list[Expression]) -> Condition:
        """Translate IN with a list of constants."""
        term = self.key(subject)
        possible = [member for member in members if not _is_integer_beside_a_word(subject, member)]
        if members and not possible:
            return _false_unless_null(term)
        is_null = [is_null_constant(member) for member in possible]
        values = [None if null else self._constant(subject, m) for m, null in zip(possible, is_null, strict=True)]
        return Expr.in_(term, values)

    def _is(self, subject: Expression, value: Expression) -> Condition:
        """Translate IS with a constant. Unlike `=`, it is false for a NULL subject, which matters under NOT."""
        require(is_constant(value))
        if value.type is types.NULL:
            return Expr.is_null(self.term(subject))
        return self._compare("=", subject, value) & Expr.is_not_null(self.term(subject))

    def _compare(self, operator: str, left: Expression, right: Expression) -> Condition:
        """Translate a comparison, with any constant moved to its right side."""
        left, right = _first_given(left), _first_given(right)
        if is_constant(left):
            operator, left, right = SWAPPED_OPERATORS.get(operator, operator), right, left
        term = self.key(left)
        if is_null_constant(right):
            return Expr.in_(term, [None])  # neither true nor false for any row, whereas `== None` is IS NULL
        if _is_integer_beside_a_word(left, right):  # every number is below every text
            return ~_false_unless_null(term) if operator in ("!=", "<", "<=") else _false_unless_null(term)
        if is_constant(right):
            other = self._constant(left, right)
        else:
            require(left.type.kind == right.type.kind or {left.type.kind, right.type.kind} in _COMPARABLE_NUMBER_KINDS)
            require(left.type.collation or not right.type.collation)  # the planner ignores case if either side does
            other = self.key(right)
        test: Condition = _COMPARE[operator](term, other)
        return test

    def _constant(self, subject: Expression, node: Expression) -> Any:
        """Return a constant's value for comparing with `subject`, if that needs no conversion or only a plain one."""
        require(is_constant(node))
        value, kind = evaluate(node), subject.type.kind
        value_type = types.of_value(value)
        if (
            value_type.kind == kind
            or {kind, value_type.kind} in _COMPARABLE_NUMBER_KINDS
            or (kind, value_type.kind) == ("bool", "int")
        ):
            require(not (kind == "decimal" and node.type.kind not in ("decimal", "int")))
            return value_type.to_sqlite(value) if kind == "text" else value
        # A column's affinity converts the constant.
        require(column_of(subject) and not subject.type.key and isinstance(node, nodes.LiteralValue | nodes.BoundValue))
        if kind == "text" and value_type is types.INT:
            return str(value)
        require(kind in ("int", "float") and value_type is types.TEXT and _NUMBER.fullmatch(value))
        if re.fullmatch(r"-?[0-9]{1,15}", value):
            return int(value)
        number = evaluate(nodes.Cast(node, "NUMERIC"))  # Python might round it differently
        require(math.isfinite(number))
        return number


def _equal_to_result(subject: Expression, select: Select) -> Expression:
    """Return the test that a value equals a subquery's only result."""
    require(len(select.cores[0].results) == 1)
    return nodes.ComparisonOperation("=", subject, select.cores[0].results[0].node)


def _first_given(node: Expression) -> Expression:
    """Simplify `coalesce(?, column)` to its constant, unless that is NULL. Any other node is returned as it is.

    An optional filter is often written `column = coalesce(?, column)`, and an index can then serve it.
    """
    match node:
        case nodes.FunctionCall("coalesce" | "ifnull", [given, nodes.ColumnReference()]):
            # NULL has a type of its own, so a constant of the result's type is not NULL.
            is_given = isinstance(given, nodes.BoundValue | nodes.LiteralValue) and given.type is node.type
            return given if is_given else node
    return node


def _false_unless_null(term: Expr) -> Condition:
    """Return the condition that is NULL where the term is, and otherwise false."""
    return Expr.is_null(term) & Expr.in_(term, [None])


def _is_integer_beside_a_word(subject: Expression, other: Expression) -> bool:
    """Say whether an integer column is compared with a constant text that SQLite cannot take for a number."""
    if not (column_of(subject) and subject.type is types.INT and is_constant(other) and other.type is types.TEXT):
        return False
    value = evaluate(other)
    return type(value) is str and not PERHAPS_NUMBER.fullmatch(value)


def _is_keyset_test(node: Expression) -> bool:
    """Say whether a condition has the form `a > x or (a = y and ...)`, or the same with `<`, for constants x and y."""
    match node:
        case nodes.Disjunction(
            [
                nodes.ComparisonOperation("<" | ">", nodes.ColumnReference(column), bound),
                nodes.Conjunction([nodes.ComparisonOperation("=", nodes.ColumnReference(other), tie), *_]),
            ]
        ):
            return column is other and is_constant(bound) and is_constant(tie)
    return False


def _looks_up(node: Expression, source: FromSource) -> bool:
    """Say whether a condition equates an indexed field of the source with a column of another."""
    if not (isinstance(node, nodes.ComparisonOperation) and node.operator == "="):
        return False
    columns = [column for operand in node.operands if (column := column_of(operand))]
    own = [column.table_column for column in columns if column.source is source]
    return len(columns) == 2 and len(own) == 1 and bool(own[0] and own[0].leads_an_index)


def _compare_plainly(left: Expression, right: Expression) -> bool:
    """Say whether two values are of one type, which has neither a collation nor a key function."""
    return left.type is right.type and comparable(left.type) and not (left.type.collation or left.type.key)


def picks_rows(node: Expression) -> bool:
    """Say whether a condition equates a field with a correlated subquery, as `at = (select max(at) ...)` does.

    The planner can then work the subquery out for each parent or group, and look up the rows that have its value.
    """
    if not (isinstance(node, nodes.ComparisonOperation) and node.operator == "="):
        return False
    subject, other = (
        (node.left, node.right) if isinstance(node.right, nodes.ScalarSubquery) else (node.right, node.left)
    )
    column = column_of(subject)
    if not (column and column.table_column and isinstance(other, nodes.ScalarSubquery) and outer_sources(other)):
        return False
    result = other.select.cores[0].results[0].node
    return subject.type is result.type and comparable(subject.type) and not subject.type.collation


def _fixed_fields(core: SelectCore) -> list[TableColumn]:
    """Return the fields of a core's only table that WHERE equates with constants."""
    fixed = []
    for node in conjuncts(core.where) if len(core.sources) == 1 else ():
        if isinstance(node, nodes.ComparisonOperation) and node.operator == "=" and is_constant(node.right):
            column = column_of(node.left)
            if column and column.source is core.sources[0] and column.table_column:
                fixed.append(column.table_column)
    return fixed


def names_one_row(core: SelectCore) -> bool:
    """Say whether a core reads one table, and equates a unique field or the whole key of that with constants."""
    fixed = _fixed_fields(core)
    return bool(fixed) and fixed[0].table.is_identified_by(fixed)


def _is_best_listed_first(node: Expression, core: SelectCore, order: Sequence[OrderingTerm]) -> bool:
    """Say whether an IN's subquery should run before its table is read, rather than be joined to it.

    The index can then count the listed values' rows, or merge the first rows of each. A join may do better if another
    index filters or sorts the table, since it need not read the whole subquery.
    """
    match node:
        case nodes.Membership(nodes.ColumnReference(subject), [nodes.SubqueryRows(select)]) if subject.table_column:
            listed = subject.table_column
        case _:
            return False
    # The subquery is likely to be small if an index finds its rows by a constant.
    is_looked_up = any(field.leads_an_index for field in _fixed_fields(select.cores[0]))
    if not (core.sources == [subject.source] and listed.leads_an_index and is_looked_up):
        return False
    others = [[part for part in conjuncts(core.where) if part is not node], list(order)]
    fields = [column.table_column for column in columns_in(others) if column.table_column]
    if any(field.leads_an_index for field in fields):
        return False
    sorted_by = column_of(order[0].node) if order else None
    if sorted_by and sorted_by.table_column:
        return sorted_by.table_column.is_indexed_after({field.path for field in (listed, *_fixed_fields(core))})
    return bool(core.aggregates) and not core.group


def _last_source(node: Expression, core: SelectCore) -> int:
    """Return the position of the last of a core's sources that a condition names."""
    used = {column.source for column in columns_in(node)}
    return max((n for n, source in enumerate(core.sources) if source in used), default=0)


def _all_of(conditions: list[Condition]) -> Condition | bool:
    return reduce(and_, conditions) if conditions else True
