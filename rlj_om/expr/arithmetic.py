"""The kinds that +, -, * and / take and give, and how each calculates. They follow SQLite, but Decimals are exact."""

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
_NON_NUMERIC_RESULTS = {
    ("+", TEXT, TEXT): TEXT,
    **{(op, kind, TIMEDELTA): kind for op in "+-" for kind in (DATETIME, DATE, TIMEDELTA)},
    **{("+", TIMEDELTA, kind): kind for kind in (DATETIME, DATE)},
    **{("-", kind, kind): TIMEDELTA for kind in (DATETIME, DATE)},
}


def widest(*numbers: Kind) -> Kind:
    """Return the kind that a calculation on numbers of these kinds gives."""
    if FLOAT in numbers:
        return FLOAT
    return DECIMAL if DECIMAL in numbers else INT


def result_kind(op: str, a: Kind, b: Kind) -> Kind | None:
    """Return the kind of an operator's result, or None if the operator does not apply to these kinds."""
    return widest(a, b) if a in NUMBERS and b in NUMBERS else _NON_NUMERIC_RESULTS.get((op, a, b))


def divide(a: Decimal | int, b: Decimal | int) -> Decimal:
    """Return a decimal quotient with at least 28 digits beyond those of the dividend."""
    return Context(prec=len(Decimal(a).as_tuple().digits) + 28).divide(a, b)


def _elapsed(a: Any, b: Any) -> Any:
    """Subtract two dates, datetimes or durations. A datetime with no zone counts as UTC."""
    return DATETIME.plain(a) - DATETIME.plain(b) if isinstance(a, datetime) else a - b


def may_give_null(op: str, kind: Kind) -> bool:
    """Tell whether an operation can give NULL: by dividing by zero, making NaN, or passing the calendar's ends."""
    return op == "/" or kind not in (INT, DECIMAL, TEXT)


def _float_operation(apply: Binary) -> Binary:
    """Wrap an operator so that it works on floats, and gives NULL for NaN or a division by zero."""

    def calculate(a: Any, b: Any) -> float | None:
        try:
            result: float = apply(float(a), float(b))
        except OverflowError:
            return calculate(kinds.as_double(a), kinds.as_double(b))
        except ZeroDivisionError:
            return None
        return result if result == result else None  # NaN is unequal to itself

    return calculate


def _time_operation(apply: Binary) -> Binary:
    """Wrap an operator so that it gives NULL for a result that is past the calendar's ends."""

    def calculate(a: Any, b: Any) -> Any:
        try:
            return apply(a, b)
        except OverflowError:
            return None

    return calculate


def _divide_integers(dividend: int, divisor: int) -> int | None:
    """Divide as SQL does: the quotient is cut off toward zero, and dividing by zero gives NULL."""
    if not divisor:
        return None
    quotient = abs(dividend) // abs(divisor)
    return quotient if (dividend < 0) == (divisor < 0) else -quotient


def operation(op: str, kind: Kind) -> Binary:
    """Return the function of two values, neither None, for an operator whose result is of this kind."""
    if kind is FLOAT:
        return _float_operation(OPERATORS[op])
    if op == "/" and kind is INT:
        return _divide_integers
    if op == "/":
        return lambda a, b: divide(a, b) if b else None
    if kind in (DATETIME, DATE, TIMEDELTA):
        return _time_operation(_elapsed if kind is TIMEDELTA and op == "-" else OPERATORS[op])
    return _EXACT[op] if kind is DECIMAL else OPERATORS[op]
