"""What +, -, * and / take and give. As in SQLite, but that Decimals are exact."""

import operator
from collections.abc import Callable
from datetime import datetime
from decimal import Context, Decimal
from typing import Any

from rlj_om.schema.values import kinds
from rlj_om.schema.values.kinds import DATE, DATETIME, DECIMAL, FLOAT, INT, NUMBERS, TEXT, TIMEDELTA, Kind

Binary = Callable[[Any, Any], Any]

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_EXACT = {"+": kinds.EXACT.add, "-": kinds.EXACT.subtract, "*": kinds.EXACT.multiply}
_OTHERS = {
    ("+", TEXT, TEXT): TEXT,
    **{(op, kind, TIMEDELTA): kind for op in "+-" for kind in (DATETIME, DATE, TIMEDELTA)},
    **{("+", TIMEDELTA, kind): kind for kind in (DATETIME, DATE)},
    **{("-", kind, kind): TIMEDELTA for kind in (DATETIME, DATE)},
}


def widest(*numbers: Kind) -> Kind:
    return FLOAT if FLOAT in numbers else DECIMAL if DECIMAL in numbers else INT


def result_kind(op: str, a: Kind, b: Kind) -> Kind | None:
    """None if the operator does not apply."""
    return widest(a, b) if a in NUMBERS and b in NUMBERS else _OTHERS.get((op, a, b))


def divide(a: Decimal | int, b: Decimal | int) -> Decimal:
    """A quotient with at least 28 digits beyond those of the dividend."""
    return Context(prec=len(Decimal(a).as_tuple().digits) + 28).divide(a, b)


def _elapsed(a: Any, b: Any) -> Any:
    return DATETIME.plain(a) - DATETIME.plain(b) if isinstance(a, datetime) else a - b


def may_give_null(op: str, kind: Kind) -> bool:
    """Dividing by zero does, and so does a result that is not a number, or is past the calendar's ends."""
    return op == "/" or kind not in (INT, DECIMAL, TEXT)


def _of_floats(apply: Binary) -> Binary:
    def calculate(a: Any, b: Any) -> float | None:
        try:
            result: float = apply(float(a), float(b))
        except OverflowError:
            return calculate(kinds.as_double(a), kinds.as_double(b))
        except ZeroDivisionError:
            return None
        return result if result == result else None

    return calculate


def _of_times(apply: Binary) -> Binary:
    def calculate(a: Any, b: Any) -> Any:
        try:
            return apply(a, b)
        except OverflowError:
            return None

    return calculate


def operation(op: str, kind: Kind) -> Binary:
    """The function of two values, neither None, for an operator whose result is of this kind."""
    if kind is FLOAT:
        return _of_floats(OPERATORS[op])
    if op == "/" and kind is INT:  # whole numbers give a whole number
        return lambda a, b: (abs(a) // abs(b)) * (1 if (a < 0) == (b < 0) else -1) if b else None
    if op == "/":
        return lambda a, b: divide(a, b) if b else None
    if kind in (DATETIME, DATE, TIMEDELTA):
        return _of_times(_elapsed if kind is TIMEDELTA and op == "-" else OPERATORS[op])
    return _EXACT[op] if kind is DECIMAL else OPERATORS[op]
