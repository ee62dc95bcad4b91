"""Adds what SQLite lacks: exact Decimals, and comparison of values that do not sort as their text does.

A Decimal is text in SQLite. A whole one stands for an integer, as in a NUMERIC column, unless it ends in `FLOAT_MARK`.
That shows only where it is made into text: 19 * 2 is written 38, and 2.5 * 2 is written 5.0.
"""

import sqlite3
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

from rlj_om.statements import types

_add, _subtract, _divide = (types.DECIMAL_OPERATIONS[op] for op in "+-/")


FLOAT_MARK = " "  # Decimal() and SQLite's CAST both ignore it


def _is_integer(operand: int | str, value: Decimal) -> bool:
    """Say whether SQLite would hold an operand, which has this value, as an integer."""
    return value == value.to_integral_value() and not (isinstance(operand, str) and operand.endswith(FLOAT_MARK))


def _as_number(text: str | None) -> str | None:
    """Return a Decimal as text that SQLite's arithmetic reads as an integer or as a float, whichever it stands for."""
    if text is None:
        return None
    value = Decimal(text)
    if value != value.to_integral_value():
        return text
    return f"{value:.0f}" if _is_integer(text, value) else f"{value:.1f}"


@lru_cache(maxsize=256)
def _calculator(program: str) -> Callable[..., Any]:
    """Compile Decimal arithmetic that is written in postfix form, where a dot pushes the next operand.

    For example, "..+.*" with a, b and c gives (a + b) * c. A division by zero gives None.
    """
    if not set(program) <= set(".+-*/"):  # a statement can call the function with a program of its own
        raise ValueError(program)
    operands: list[str] = []
    stack: list[str] = []
    lines: list[str] = []
    for step in program:
        if step == ".":
            operands.append(f"x{len(operands)}")
            stack.append(f"Decimal({operands[-1]})")
            continue
        right, left = stack.pop(), stack.pop()
        stack.append(f"r{len(lines)}")
        lines.append(f"{stack[-1]} = operations[{step!r}]({left}, {right})")
        if step == "/":
            lines.append(f"if {stack[-1]} is None: return None")
    scope: dict[str, Any] = {"operations": types.DECIMAL_OPERATIONS, "Decimal": Decimal}
    exec("\n ".join([f"def calculate({', '.join(operands)}):", *lines, f"return {stack.pop()}"]), scope)
    calculate: Callable[..., Any] = scope["calculate"]
    return calculate


def _are_integers(operands: Sequence[Any]) -> bool:
    """Say whether SQLite would hold all of a calculation's operands as integers."""
    return all(operand.__class__ is int or _is_integer(operand, Decimal(operand)) for operand in operands)


def _calculate(program: str, *operands: Any) -> str | None:
    """Run a program of `_calculator`. A NULL operand or a division by zero gives NULL."""
    result = None if None in operands else _calculator(program)(*operands)
    if result is None:
        return None
    is_whole = result == result.to_integral_value()
    return f"{result}{FLOAT_MARK}" if is_whole and not _are_integers(operands) else str(result)


def _round(text: str | None, places: int | None) -> str | None:
    """Round a Decimal exactly. The result stands for a float, as that of SQLite's `round` does."""
    return None if text is None or places is None else f"{types.rounded(Decimal(text), places)}{FLOAT_MARK}"


def _null_if_equal_as_float(text: str | None, other: Any) -> str | None:
    """Do `nullif` for a Decimal and a value that is not exact."""
    return None if text is None or float(text) == other else text


class _Sum:
    """The exact sum of Decimals, with the methods that sqlite3 wants of an aggregate or window function."""

    def __init__(self) -> None:
        self.total: Any = 0
        self.count = 0
        self.has_float = False

    def step(self, text: str | None) -> None:
        """Add a value that enters the group or the window's frame."""
        if text is not None:
            value = Decimal(text)
            if not self.has_float and not (text.__class__ is str and text.isdigit()):
                self.has_float = not _is_integer(text, value)
            self.total = _add(self.total, value)
            self.count += 1

    def inverse(self, text: str | None) -> None:
        """Take away a value that leaves the window's frame."""
        if text is not None:
            self.total = _subtract(self.total, Decimal(text))
            self.count -= 1

    def value(self) -> str | None:
        """Return the sum so far, or NULL if there are no values."""
        if not self.count:
            return None
        return f"{self.total}{FLOAT_MARK}" if self.has_float else str(self.total)

    def finalize(self) -> str | None:
        return self.value()


class _SumOfCalculated(_Sum):
    """The sum of what `_calculate` would give, with no text made of each result."""

    def step(self, program: Any, *operands: Any) -> None:
        """Add the result for one row's operands."""
        value = None if None in operands else _calculator(program)(*operands)
        if value is not None:
            if not self.has_float:
                self.has_float = value != value.to_integral_value() or not _are_integers(operands)
            self.total = _add(self.total, value)
            self.count += 1


class _Mean(_Sum):
    """The exact mean of Decimals."""

    def value(self) -> str | None:
        return f"{_divide(self.total, self.count)}{FLOAT_MARK}" if self.count else None


def _of_list(aggregate: type[_Sum]) -> Callable[[str | None], str | None]:
    """Return a scalar function that applies an aggregate to the comma-separated Decimals from `group_concat`."""

    def apply(texts: str | None) -> str | None:
        state = aggregate()
        if texts:
            for text in texts.split(","):
                state.step(text)
        return state.value()

    return apply


def _register_order(connection: sqlite3.Connection, kind: str, key: Any) -> None:
    """Register the functions and the collation by which one kind of value is compared through its key."""

    def key_or_null(value: Any) -> Any:
        return None if value is None else key(value)

    def tagged(value: str | None) -> str | None:
        """Return text that sorts as the value's key does and still holds the value, for min and max."""
        return None if value is None else f"{key(value).encode().hex()} {value}"

    def null_if_equal(value: Any, other: Any) -> Any:
        return None if key_or_null(value) == key_or_null(other) else value

    def collate(a: str, b: str) -> int:
        """Compare two texts by their keys, giving -1, 0 or 1."""
        if a != b:
            with suppress(ArithmeticError):  # other text, to which SQLite has passed the collation on
                a, b = key(a), key(b)
        return (a > b) - (a < b)

    connection.create_function(f"rlj_{kind}_key", 1, key_or_null, deterministic=True)
    connection.create_function(f"rlj_{kind}_tag", 1, tagged, deterministic=True)
    connection.create_function(f"rlj_{kind}_nullif", 2, null_if_equal, deterministic=True)
    connection.create_collation(f"rlj_{kind}", collate)


def register(connection: sqlite3.Connection) -> None:
    """Add all our functions and collations to a connection. Their names start with `rlj_`."""
    scalars: dict[str, Any] = {
        "calculate": _calculate,
        "round": _round,
        "number": _as_number,
        "float_nullif": _null_if_equal_as_float,
        "sum_of_list": _of_list(_Sum),
        "avg_of_list": _of_list(_Mean),
        "untag": lambda tagged: tagged and tagged.partition(" ")[2],
    }
    for name, function in scalars.items():
        connection.create_function(f"rlj_{name}", -1, function, deterministic=True)
    connection.create_window_function("rlj_sum", 1, _Sum)
    connection.create_aggregate("rlj_sum_of_calculated", -1, _SumOfCalculated)  # type: ignore[arg-type]
    connection.create_window_function("rlj_avg", 1, _Mean)
    for kind, key in types.KEYS.items():
        _register_order(connection, kind, key)
