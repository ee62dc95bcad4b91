"""The Python types that a SQL column may become. Each converts a value exactly, or raises ValueError."""

import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

_DAY = r"\d{4}-\d\d-\d\d"
_CLOCK = r"([01]\d|2[0-3]):\d\d(:\d\d(\.\d{1,6}0*)?)?(Z|[+-]\d\d(:\d\d)?)?"
_MAX_DECIMAL_PLACES = 38


@dataclass(frozen=True)
class ValueType:
    """A type that a field may have: its annotation in the written file, and the conversion of a source's value."""

    annotation: str
    convert: Callable[[Any], Any]
    indexable: bool = True


def _only(*classes: type) -> Callable[[Any], Any]:
    """Return a conversion that passes only values of exactly these classes. A float must also be finite."""

    def convert(value: Any) -> Any:
        if type(value) not in classes or (type(value) is float and not math.isfinite(value)):
            raise ValueError(value)
        return value

    return convert


def _iso(cls: Any, pattern: str) -> Callable[[Any], Any]:
    """Return a conversion to a date or time class, from an instance or from ISO text that fits the pattern."""
    # Python reads more forms than SQL means, such as 20240101, and drops digits past the sixth.
    matches, only_instances = re.compile(pattern, re.ASCII).fullmatch, _only(cls)
    return lambda value: cls.fromisoformat(value) if type(value) is str and matches(value) else only_instances(value)


_read_datetime = _iso(datetime, f"{_DAY}[ T]{_CLOCK}")


def _indexable_datetime(value: Any) -> datetime:
    """Convert a value to a datetime that can be indexed."""
    moment: datetime = _read_datetime(value)
    if moment.tzinfo and not datetime.min.replace(tzinfo=UTC) <= moment <= datetime.max.replace(tzinfo=UTC):
        raise ValueError(value)  # it has no time in UTC to be indexed by
    return moment


def _bool(value: Any) -> bool:
    """Convert 0, 1 or a bool to a bool."""
    if type(value) not in (bool, int) or value not in (0, 1):
        raise ValueError(value)
    return bool(value)


def _text(value: Any) -> str:
    """Convert any value but bytes to text. A list or a dict becomes JSON."""
    if isinstance(value, bytes):
        raise ValueError(value)
    return json.dumps(value, default=str) if isinstance(value, list | dict) else str(value)


def _text_unless_a_number(value: Any) -> str:
    """Convert a value to text, but refuse a number, which would no longer compare as one."""
    if type(value) in (int, float):
        raise ValueError(value)
    return _text(value)


def _scalar(value: Any) -> int | float | str:
    """Keep text and finite numbers as they are, and make text of any other value but a blob."""
    is_number = type(value) is int or (type(value) is float and math.isfinite(value))
    return value if is_number else _text(value)


def _date_or_datetime(value: Any) -> Any:
    """Convert text that is only a day to a date, and anything else to a datetime."""
    return DATE.convert(value) if type(value) is str and len(value) == len("2026-03-04") else DATETIME.convert(value)


def _json(value: Any) -> Any:
    """Pass a value that JSON can hold, and refuse any other."""
    try:
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # which refuses a lone surrogate
    except TypeError:
        raise ValueError(value) from None
    return value


def decimal(places: int | None) -> ValueType:
    """Return the type for a Decimal column. SQLite keeps 1.10 as 1.1, so the declared places are put back."""
    number = _only(int, float, Decimal)

    def convert(value: Any) -> Decimal:
        exact = Decimal(str(number(value)))
        if not exact.is_finite():
            raise ValueError(value)
        padded = Decimal(f"{exact:.{min(places, _MAX_DECIMAL_PLACES)}f}") if places else exact
        return padded if padded == exact else exact

    return ValueType("Decimal", convert)


def one_of(choices: Sequence[str]) -> ValueType:
    """Return the Literal type for an enum's labels, or plain text if it has none."""
    allowed = set(choices)

    def convert(value: Any) -> Any:
        if value not in allowed:  # MySQL stores '' for a value that its enum lacks
            raise ValueError(value)
        return value

    return ValueType(f"Literal[{', '.join(map(literal, choices))}]", convert) if choices else STR


def list_of(item: ValueType) -> ValueType:
    """Return the type for a list of such items, which cannot be indexed."""
    items = _only(list)
    return ValueType(f"list[{item.annotation}]", lambda value: list(map(item.convert, items(value))), indexable=False)


def literal(value: Any) -> str:
    """Return Python's spelling of a value. Text is always quoted and escaped, so a name cannot become code."""
    if isinstance(value, Decimal):
        return f'Decimal("{value}")'
    if isinstance(value, str) and not {'"', "'"} & set(value):
        return f'"{repr(value)[1:-1]}"'
    return repr(value)


INT = ValueType("int", _only(int))
FLOAT = ValueType("float", _only(float))
STR = ValueType("str", _only(str))
BYTES = ValueType("bytes", _only(bytes))
BOOL = ValueType("bool", _bool)
DATE = ValueType("dt.date", _iso(date, _DAY))
DATETIME = ValueType("dt.datetime", _indexable_datetime)
DATE_OR_DATETIME = ValueType("dt.date | dt.datetime", _date_or_datetime, indexable=False)
TIME = ValueType("dt.time", _iso(time, _CLOCK))
DURATION = ValueType("dt.timedelta", _only(timedelta))
UNIQUE_ID = ValueType("UUID", _only(UUID))
JSON = ValueType("Any", _json, indexable=False)
AS_TEXT = ValueType("str", _text_unless_a_number)
WITH_INFINITY = ValueType("int | float | str", _scalar, indexable=False)
# The written file defines this annotation.
WITH_BLOBS = ValueType("AnyValue", lambda value: value if isinstance(value, bytes) else _scalar(value), indexable=False)

# For values that do not fit their column's declaration, as SQLite allows. The last takes anything.
FALLBACKS = [
    INT,
    FLOAT,
    STR,
    BYTES,
    ValueType("int | float", _only(int, float), indexable=False),
    ValueType("int | str", _only(int, str), indexable=False),
    ValueType("int | float | str", _only(int, float, str), indexable=False),
    AS_TEXT,
    WITH_INFINITY,
    WITH_BLOBS,
]
