"""The conditions that an index can serve: those that test one column against a given value, or for NULL.

A plan is cached without the query's constants. Each run supplies them as `params`, and a `Param` has the number of one.
A `reshaped` column's stored form may not be its value, so no index serves it.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from rlj_om.expr.compile import Params
from rlj_om.expr.functions import AMONG, Function
from rlj_om.expr.nodes import Compare, In, IsNull, Not, Param, Predicate, Test
from rlj_om.schema.tables.table import Column

AllowedValues = Callable[[Params, Any], Any]  # those that a column may have, given the parameters and a join's key

EQUALITIES = ("==", "in", "null")
RANGES = ("<", "<=", ">", ">=")
EXCLUSIONS = ("!=", "not in", "not null")


class Restriction(NamedTuple):
    """A condition that tests one column against a parameter, or for NULL."""

    condition: Predicate
    column: Column
    op: Any  # a comparison's operator, a test's function, "in", "not in", "null" or "not null"
    number: int = -1  # of its parameter, if it has one

    @property
    def is_scattered(self) -> bool:
        """Whether its rows may lie in several places of an index."""
        return self.op in ("in", "!=", "not in", AMONG)

    def values(self) -> AllowedValues:
        """Return a function that gives the values that AMONG or an equality allows. None stands for NULL."""
        number = self.number
        if self.op == "null":
            return lambda _p, _key: (None,)
        return (lambda params, _: (params[number],)) if self.op == "==" else (lambda params, _: params[number])


def _restriction(condition: Predicate) -> Restriction | None:
    """Return the condition as a Restriction, or None if it has another form."""
    match condition:
        case Compare(op, Column() as column, Param(number)):
            return Restriction(condition, column, op, number)
        case In(Column() as column, Param(number)):
            return Restriction(condition, column, "in", number)
        case Not(In(Column() as column, Param(number))):
            return Restriction(condition, column, "not in", number)
        case Test(function, (Column() as column, Param(number), *_)):
            return Restriction(condition, column, function, number)
        case IsNull(Column() as column):
            return Restriction(condition, column, "null")
        case Not(IsNull(Column() as column)):
            return Restriction(condition, column, "not null")
    return None


def restrictions(conditions: Iterable[Predicate], *ops: str | Function, on: Column | None = None) -> list[Restriction]:
    """Return the conditions that an index could serve, limited to the operators `ops` and the column `on` if given."""
    found = [test for test in map(_restriction, conditions) if test and not test.column.reshaped]
    return [test for test in found if (test.op in ops or not ops) and (on is None or test.column is on)]


def by_column(tests: Iterable[Restriction]) -> dict[Column, list[Restriction]]:
    """Group the tests by the column that each one tests."""
    found: dict[Column, list[Restriction]] = {}
    for test in tests:
        found.setdefault(test.column, []).append(test)
    return found


def join_key_values(_: Params, key: Any) -> tuple[Any]:
    """Return the one value allowed to the column by which a join looks rows up."""
    return (key,)


def allowed_values(column: Column, conditions: Iterable[Predicate], key: Column | None = None) -> AllowedValues | None:
    """Return a function that gives the values to which an equality, or being a join's key, holds the column."""
    if column is key:
        return join_key_values
    return next((test.values() for test in restrictions(conditions, *EQUALITIES, on=column)), None)
