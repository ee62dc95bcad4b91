"""Keeps track of how a plan depends on a statement's constants, so that it can be used again with others.

A variable is a parameter, a literal in a condition, the current time, or a value that is worked out from those.
Planning may use one in three ways:

- It computes another variable or a query's condition from it, through this module. That is done again for each run,
  and the plan fits if the outcome has the same type or shape.
- It hands it to SQLite, as a parameter.
- It reads its value in any other way. That pins the variable, and the plan then fits only that value.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rlj_om.api.expressions.terms import Condition
from rlj_om.errors import QueryError
from rlj_om.statements import queries
from rlj_om.statements.syntax.nodes import BoundValue, Expression, Variable

Computation = Callable[["Bindings"], BoundValue | None]
Translation = Callable[[Expression], Condition]


class Bindings:
    """The values of a statement's variables, for one call."""

    def __init__(self, parameters: Mapping[int, Any], literals: Mapping[int, str]) -> None:
        self.parameters = parameters  # by number
        self.literals = literals  # their text, by their tokens' positions
        self.values: list[BoundValue | None] = []
        self.query_constants: dict[int, Any] = {}  # for each in the plan's queries, by its id, the one in its place

    def substituted(self, node: Expression) -> Expression:
        """Return a copy of an expression, with these values in place of the variables among its operands."""
        if isinstance(node, BoundValue):
            return (node.variable and self.values[node.variable.number]) or node
        return node.with_operands([self.substituted(operand) for operand in node.operands])

    def query(self, query: Any) -> Any:
        """Return one of the plan's queries, with the constants that these values give its conditions."""
        return queries.with_constants(query, self.query_constants) if self.query_constants else query


class _TranslatedTest(NamedTuple):
    """A test that has variables, and what it first became in a query. The shape is None if it had no translation."""

    node: Expression
    translate: Translation
    shape: Any
    constants: list[Any]


class Variables:
    """The variables of one statement's plan. `first` has the values with which the plan is made."""

    def __init__(self, first: Bindings) -> None:
        self.first = first
        self._computations: list[tuple[Variable, Computation]] = []
        self._tests: list[_TranslatedTest] = []

    def add(self, compute: Computation) -> BoundValue | None:
        """Add a variable, which is computed from a call's inputs or from earlier variables, and return its node."""
        value = compute(self.first)
        variable = Variable(self, len(self._computations))
        self._computations.append((variable, compute))
        self.first.values.append(value)
        return value and BoundValue(value.given, variable, type=value.type)

    def translated(self, node: Expression, translate: Translation) -> Condition:
        """Translate a test, and remember to do so again for each call."""
        as_it_is_now = _copied(node)  # planning goes on to change the tree
        try:
            condition = translate(self.first.substituted(node))
        except QueryError:
            self._tests.append(_TranslatedTest(as_it_is_now, translate, None, []))
            raise
        self._tests.append(_TranslatedTest(as_it_is_now, translate, *queries.shape_and_constants(condition)))
        return condition

    def forget_unused_tests(self, planned_queries: Sequence[Any]) -> None:
        """Drop the translations that planning tried and that are in none of the plan's queries."""
        used = {id(constant) for query in planned_queries for constant in queries.constants_in(query)}
        self._tests = [test for test in self._tests if not test.constants or used.intersection(map(id, test.constants))]

    def fit(self, bindings: Bindings) -> bool:
        """Work out the variables from another call's inputs, and say whether the plan is right for them."""
        for (variable, compute), first in zip(self._computations, self.first.values, strict=True):
            value = compute(bindings)
            if (value and value.type) is not (first and first.type):
                return False
            if variable.is_pinned and first and value and not _is_identical(first, value):
                return False
            bindings.values.append(value)
        for test in self._tests:
            try:
                shape, constants = queries.shape_and_constants(test.translate(bindings.substituted(test.node)))
            except QueryError:
                shape, constants = None, []
            if shape != test.shape:
                return False
            bindings.query_constants.update(zip(map(id, test.constants), constants, strict=True))
        return True


def derived(node: Expression, convert: Callable[[Expression], BoundValue | None]) -> BoundValue | None:
    """Return what `convert` makes of a constant expression. If that has variables, the result is one too."""
    variables = _variables_of(node)
    return variables.add(lambda bindings: convert(bindings.substituted(node))) if variables else convert(node)


def translated(node: Expression, translate: Translation) -> Condition:
    """Return a test as a query's condition, in such a way that its variables may take other values later."""
    variables = _variables_of(node)
    return variables.translated(node, translate) if variables else translate(node)


def with_first_values(node: Expression) -> Expression:
    """Return an expression that can be evaluated without pinning its variables. Each call must evaluate it again."""
    variables = _variables_of(node)
    return variables.first.substituted(node) if variables else node


def _variables_of(node: Expression) -> Variables | None:
    """Return the statement's variables if any of them is among an expression's operands."""
    if isinstance(node, BoundValue):
        return node.variable.owner if node.variable else None
    return next(filter(None, map(_variables_of, node.operands)), None)


def _copied(node: Expression) -> Expression:
    return node.with_operands(list(map(_copied, node.operands)))


def _is_identical(first: BoundValue, other: BoundValue) -> bool:
    """Say whether a value is surely the one that a plan was made for, and written alike, as 1.0 and 1.00 are not."""
    may_have_been_changed = first.type.kind == "json"  # the caller still has that list or dict
    return not may_have_been_changed and bool(first.given == other.given) and repr(first.given) == repr(other.given)
