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
    try:
        return (total if isinstance(total, int) else float(total)) / count
    except OverflowError:
        return as_double(total)


ACCUMULATOR_GLOBALS = {"Decimal": Decimal, "divide": divide, "mean": _mean}  # that the lines may use


class Accumulator(NamedTuple):
    """{a} and {b} are a group's state. `v` is a row's value, and {plain} that value as it compares.

    A row may stand for a group of rows. It then gives {rows} values, and {times} multiplies its value into their sum.
    """

    start: str
    add: str
    result: str


@dataclass(frozen=True, eq=False)
class AggregateFunction:
    name: str
    gives: Callable[[Kind], Kind]
    accumulator: Callable[[Kind], Accumulator]
    takes: tuple[Kind, ...] | None = None  # None is any
    returns_model_value: bool = False  # its result is one of the values
    nullable: bool = True  # it is NULL where there are no values


def _adding(kind: Kind) -> str:
    # Floats are summed exactly too, so that the result does not depend on the order of the rows.
    return "{a} += Decimal({plain}){times}" if kind is FLOAT else "{a} += {plain}{times}"


def _sum(kind: Kind) -> Accumulator:
    total = "float({a})" if kind is FLOAT else "{a}"
    return Accumulator("0, False", _adding(kind) + "; {b} = True", f"({total} if {{b}} and {{a}} == {{a}} else None)")


def _avg(kind: Kind) -> Accumulator:
    mean = "divide({a}, {b})" if kind is DECIMAL else "mean({a}, {b})"
    return Accumulator("0, 0", _adding(kind) + "; {b} += {rows}", f"({mean} if {{b}} and {{a}} == {{a}} else None)")


def _extreme(name: str, op: str) -> AggregateFunction:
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
MIN, MAX = _extreme("min", "<"), _extreme("max", ">")
