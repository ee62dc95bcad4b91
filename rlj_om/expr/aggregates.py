"""The aggregate functions. Each skips NULLs, and is a few lines of the Python that a grouping is compiled to."""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import NamedTuple

from rlj_om.expr.arithmetic import divide
from rlj_om.schema.values.kinds import BOOL, DECIMAL, EXACT, FLOAT, INT, NUMBERS, Kind, as_double

# In which the lines add. Infinities of both signs sum to NaN there, for which the result is NULL, as in SQLite.
SUM_CONTEXT = EXACT.copy()
SUM_CONTEXT.traps[InvalidOperation] = False


def _mean(total: int | Decimal, count: int) -> float:
    """Divide a total by a count, as a float. A total too large for a float gives infinity."""
    try:
        return (total if isinstance(total, int) else float(total)) / count
    except OverflowError:
        return as_double(total)


ACCUMULATOR_GLOBALS = {"Decimal": Decimal, "divide": divide, "mean": _mean}  # that the lines may use


class Accumulator(NamedTuple):
    """The templates of Python source that compute one aggregate for a group.

    {a} and {b} are the group's two variables of state. `v` is a row's value, and {plain} that value as it compares.
    A row may stand for a group of rows. It then gives {rows} values, and {times} multiplies its value into their sum.
    """

    start: str  # the first values of {a} and {b}
    add: str  # the statements that take in one row
    result: str  # the expression for the final value


@dataclass(frozen=True, eq=False)
class AggregateFunction:
    """An aggregate such as SUM. From its argument's kind, `gives` tells that of its result."""

    name: str
    gives: Callable[[Kind], Kind]
    accumulator: Callable[[Kind], Accumulator]
    takes: tuple[Kind, ...] | None = None  # None is any
    returns_model_value: bool = False  # its result is one of the values
    nullable: bool = True  # it is NULL where there are no values


def _add_to_total(kind: Kind) -> str:
    """Return the source that adds a row's value to the total {a}."""
    # Floats are summed exactly too, so that the result does not depend on the order of the rows.
    return "{a} += Decimal({plain}){times}" if kind is FLOAT else "{a} += {plain}{times}"


def _sum(kind: Kind) -> Accumulator:
    """Return the accumulator of SUM: {a} is the total, and {b} is whether there was any value."""
    total = "float({a})" if kind is FLOAT else "{a}"
    return Accumulator("0, False", _add_to_total(kind) + "; {b} = True", _unless_empty_or_nan(total))


def _unless_empty_or_nan(result: str) -> str:
    """Return source that gives `result`, or None if {b} says there were no values or the total {a} is NaN."""
    return "(" + result + " if {b} and {a} == {a} else None)"


def _avg(kind: Kind) -> Accumulator:
    """Return the accumulator of AVG: {a} is the total, and {b} the number of values."""
    mean = "divide({a}, {b})" if kind is DECIMAL else "mean({a}, {b})"
    return Accumulator("0, 0", _add_to_total(kind) + "; {b} += {rows}", _unless_empty_or_nan(mean))


def _min_or_max(name: str, op: str) -> AggregateFunction:
    """Define MIN or MAX: {a} is the best value so far as it compares, and {b} that value as the model holds it."""
    add = f"w = {{plain}}\nif {{a}} is None or w {op} {{a}}: {{a}}, {{b}} = w, v"
    return AggregateFunction(
        name, lambda kind: kind, lambda _: Accumulator("None, None", add, "{b}"), returns_model_value=True
    )


COUNT = AggregateFunction("count", lambda _: INT, lambda _: Accumulator("0, 0", "{a} += {rows}", "{a}"), nullable=False)
COUNT_DISTINCT = AggregateFunction(
    "count_distinct", lambda _: INT, lambda _: Accumulator("set(), 0", "{a}.add({plain})", "len({a})"), nullable=False
)
SUM = AggregateFunction("sum", lambda kind: INT if kind is BOOL else kind, _sum, (*NUMBERS, BOOL))
AVG = AggregateFunction("avg", lambda kind: kind if kind is DECIMAL else FLOAT, _avg, (*NUMBERS, BOOL))
MIN, MAX = _min_or_max("min", "<"), _min_or_max("max", ">")
