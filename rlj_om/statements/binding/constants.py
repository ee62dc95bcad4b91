"""Binds a statement's parameters, its current time and the literals of its conditions, each as a variable."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from rlj_om.statements.inference import constant, literal_value
from rlj_om.statements.sqlite.constants import evaluate
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import BoundValue, Expression, LiteralValue, ResultColumn, Select, SelectCore
from rlj_om.statements.syntax.tree import flatten_joins, walk
from rlj_om.statements.variables import Bindings, Computation, Variables, derived

_CONNECTIVES = (nodes.Conjunction, nodes.Disjunction, nodes.LogicalNot)
_TESTS = (nodes.ComparisonOperation, nodes.Between, nodes.Membership, nodes.PatternMatch)
_MOST_VARIABLE_LITERALS = 1000  # SQLite limits a statement's parameters, and not its literals
# For each date function, the position of the argument that may be 'now'.
_TIME_ARGUMENT = {"date": 0, "time": 0, "datetime": 0, "julianday": 0, "unixepoch": 0, "strftime": 1}


class StatementConstants:
    """Gives the binder a node for each constant that may differ in the next call of a statement."""

    def __init__(self, parsed: Select, parameters: Mapping[int, Any]) -> None:
        self.variable_literals = _variable_literals(parsed)
        texts = {literal.position or 0: literal.text for literal in self.variable_literals}
        self.variables = Variables(Bindings(parameters, texts))
        self._first_uses: dict[Any, BoundValue] = {}

    def _node(self, name: Any, compute: Computation) -> BoundValue:
        """Return a new node for the variable of this name, which is added on its first use."""
        first = self._first_uses.get(name) or self.variables.add(compute)
        assert first
        self._first_uses[name] = first
        return first.with_operands([])

    def parameter(self, number: int) -> BoundValue:
        """Return the node for the parameter with this number."""
        return self._node(number, lambda bindings: constant(bindings.parameters[number]))

    def literal(self, literal: LiteralValue) -> BoundValue:
        """Return the node for one of `variable_literals`."""
        position = literal.position or 0
        return self._node(literal, lambda bindings: constant(literal_value(bindings.literals[position])))

    def fix_current_time(self, function: str, args: list[Expression]) -> None:
        """Put the call's own time among a date function's arguments, where 'now' is given or implied.

        It is the same throughout a statement, however its parts are run.
        """
        position = _TIME_ARGUMENT.get(function)
        if position is None or position > len(args):
            return
        given = args[position] if position < len(args) else constant("now")
        if isinstance(given, LiteralValue | BoundValue) and derived(given, _if_now):
            args[position : position + 1] = [self._node("now", _current_time)]


def _if_now(node: Expression) -> BoundValue | None:
    return constant("now") if str(evaluate(node)).lower() == "now" else None


def _current_time(_: Bindings) -> BoundValue:
    return constant(f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S.%f}"[:-3] + "Z")


def _variable_literals(parsed: Select) -> set[LiteralValue]:
    """Return the integers and strings that the tests of WHERE and ON compare with.

    A result with no alias is named by its text, so the literals inside it are part of the statement.
    """
    named_by_text = {item for item in walk(parsed) if isinstance(item, ResultColumn) and not item.aliased}
    found: set[LiteralValue] = set()
    for core in (item for item in walk(parsed, named_by_text) if isinstance(item, SelectCore)):
        for condition in (core.where, *(source.on for source in flatten_joins(core.sources))):
            found.update(_compared_literals(condition))
    return found if len(found) <= _MOST_VARIABLE_LITERALS else set()


def _compared_literals(node: Expression | None) -> Iterator[LiteralValue]:
    if isinstance(node, _CONNECTIVES):
        for operand in node.operands:
            yield from _compared_literals(operand)
    elif isinstance(node, _TESTS):
        yield from (item for item in node.operands if isinstance(item, LiteralValue) and item.position is not None)
