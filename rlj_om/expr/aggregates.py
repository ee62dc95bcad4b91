"""The aggregate functions. Each skips NULLs, and is a few lines of the Python that a grouping is compiled to."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from rlj_om.expr.arithmetic import divide
from rlj_om.schema.values.kinds import (
    BOOL,
    DECIMAL,
    EXACT,
    FLOAT,
    INT,
    MICROSECOND,
    NUMBERS,
    TIMEDELTA,
    Kind,
    as_double,
)

# In which the lines add. Infinities of both signs sum to NaN there, for which the result is NULL, as in SQLite.
SUM_CONTEXT = EXACT.copy()
SUM_CONTEXT.traps[InvalidOperation] = False


def _mean(total: int | Decimal, count: int) -> float:
    """Divide a total by a count, as a float. A total too large for a float gives infinity."""
    try:
        return (total if isinstance(total, int) else float(total)) / count
    except OverflowError:
        return as_double(total)


def _duration(microseconds: int, count: int = 1) -> timedelta | None:
    """Divide a total of microseconds by a count. A result too long for a timedelta gives NULL."""
    try:
        return microseconds * MICROSECOND if count == 1 else round(Fraction(microseconds, count)) * MICROSECOND
    except OverflowError:
        return None


@lru_cache(maxsize=256)
def _as_ratio(fraction_text: str) -> tuple[int, int]:
    return Decimal(fraction_text).as_integer_ratio()


def _percentile(counts: dict[Any, int], fraction_text: str) -> Any:
    """Return the value that lies a fraction of the way through some values, given how often each occurs.

    Between two values it interpolates, as SQL's PERCENTILE_CONT does.
    """
    if not counts:
        return None
    values, total = sorted(counts), sum(counts.values())
    numerator, denominator = _as_ratio(fraction_text)
    rank, remainder = divmod(numerator * (total - 1), denominator)
    places = rank, rank + bool(remainder)
    if total > len(values):  # some values repeat
        ends = list(accumulate(map(counts.__getitem__, values)))
        places = bisect_right(ends, places[0]), bisect_right(ends, places[1])
    low, high = values[places[0]], values[places[1]]
    if isinstance(low, timedelta):
        steps, rest = divmod((high - low) // MICROSECOND * remainder, denominator)
        rounds_up = 2 * rest > denominator or (2 * rest == denominator and steps % 2 == 1)  # a half goes to even
        return low + (steps + rounds_up) * MICROSECOND
    if low == high:
        return low
    share = EXACT.remainder(EXACT.multiply(Decimal(fraction_text), total - 1), 1)
    weighted_low = SUM_CONTEXT.multiply(Decimal(low), EXACT.subtract(1, share))
    between = SUM_CONTEXT.fma(Decimal(high), share, weighted_low)
    return None if between.is_nan() else between


def _as_float(number: int | float | Decimal | None) -> float | None:
    return None if number is None else as_double(number)


ACCUMULATOR_GLOBALS = {  # that the lines may use
    "Decimal": Decimal,
    "MICROSECOND": MICROSECOND,
    "as_float": _as_float,
    "divide": divide,
    "duration": _duration,
    "mean": _mean,
    "percentile": _percentile,
}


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
    ignores_repeats: bool = False  # it does not matter how many rows have a value
    fraction: Decimal | None = None  # of a percentile, which its name does not tell


def _add_to_total(kind: Kind) -> str:
    """Return the source that adds a row's value to the total {a}."""
    if kind is TIMEDELTA:
        return "{a} += {plain} // MICROSECOND{times}"
    # Floats are summed exactly too, so that the result does not depend on the order of the rows.
    return "{a} += Decimal({plain}){times}" if kind is FLOAT else "{a} += {plain}{times}"


def _sum(kind: Kind) -> Accumulator:
    """Return the accumulator of SUM: {a} is the total, and {b} is whether there was any value."""
    total = {FLOAT: "float({a})", TIMEDELTA: "duration({a})"}.get(kind, "{a}")
    return Accumulator("0, False", _add_to_total(kind) + "; {b} = True", _unless_empty_or_nan(total))


def _unless_empty_or_nan(result: str) -> str:
    """Return source that gives `result`, or None if {b} says there were no values or the total {a} is NaN."""
    return "(" + result + " if {b} and {a} == {a} else None)"


def _avg(kind: Kind) -> Accumulator:
    """Return the accumulator of AVG: {a} is the total, and {b} the number of values."""
    mean = {DECIMAL: "divide({a}, {b})", TIMEDELTA: "duration({a}, {b})"}.get(kind, "mean({a}, {b})")
    return Accumulator("0, 0", _add_to_total(kind) + "; {b} += {rows}", _unless_empty_or_nan(mean))


def _min_or_max(name: str, op: str) -> AggregateFunction:
    """Define MIN or MAX: {a} is the best value so far as it compares, and {b} that value as the model holds it."""
    add = f"w = {{plain}}\nif {{a}} is None or w {op} {{a}}: {{a}}, {{b}} = w, v"
    return AggregateFunction(
        name,
        lambda kind: kind,
        lambda _: Accumulator("None, None", add, "{b}"),
        returns_model_value=True,
        ignores_repeats=True,
    )


def _kind_of_mean(kind: Kind) -> Kind:
    """Return the kind of a value that lies between values of this kind."""
    return kind if kind in (DECIMAL, TIMEDELTA) else FLOAT


@lru_cache(maxsize=256)  # so that equal queries are made of the same objects, and share a plan
def percentile(fraction: Decimal, name: str = "percentile") -> AggregateFunction:
    """Define the aggregate for a fraction from 0 to 1: {a} has the number of rows with each value."""

    def accumulator(kind: Kind) -> Accumulator:
        found = f"percentile({{a}}, '{fraction:f}')"
        add = "w = {plain}; {a}[w] = {a}.get(w, 0) + {rows}"
        return Accumulator("dict(), 0", add, f"as_float({found})" if _kind_of_mean(kind) is FLOAT else found)

    return AggregateFunction(name, _kind_of_mean, accumulator, (*NUMBERS, TIMEDELTA), fraction=fraction)


COUNT = AggregateFunction("count", lambda _: INT, lambda _: Accumulator("0, 0", "{a} += {rows}", "{a}"), nullable=False)
COUNT_DISTINCT = AggregateFunction(
    "count_distinct",
    lambda _: INT,
    lambda _: Accumulator("set(), 0", "{a}.add({plain})", "len({a})"),
    nullable=False,
    ignores_repeats=True,
)
SUM = AggregateFunction("sum", lambda kind: INT if kind is BOOL else kind, _sum, (*NUMBERS, BOOL, TIMEDELTA))
AVG = AggregateFunction("avg", _kind_of_mean, _avg, (*NUMBERS, BOOL, TIMEDELTA))
MEDIAN = percentile(Decimal("0.5"), "median")
MIN, MAX = _min_or_max("min", "<"), _min_or_max("max", ">")
