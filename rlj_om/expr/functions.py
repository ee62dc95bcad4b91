"""The registry of scalar functions: what each takes and gives, its rule for NULL, and its Python.

To add one, write it here under `@scalar`. It is then `func.<name>`, and queries check, plan, run and explain it.
"""

import math
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, tzinfo
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_UP, Decimal
from enum import Enum, auto
from typing import Any, Literal
from zoneinfo import ZoneInfo

from rlj_om.schema.values import geo, kinds
from rlj_om.schema.values.kinds import BYTES, DATE, DATETIME, INT, NUMBERS, TEXT, Kind
from rlj_om.schema.values.words import folding, stems

# The kinds that an argument may have; or, for an option, what checks it and raises ValueError.
ArgumentRule = Kind | tuple[Kind, ...] | Callable[[Any], Any]
# How a function is given values: as models hold them, as they compare, or as that but with their letter case.
ArgumentForm = Literal["value", "plain", "cased"]


class Nulls(Enum):
    """How a function treats NULL."""

    STRICT = auto()  # NULL exactly where an argument is; its Python never sees None
    PARTIAL = auto()  # as STRICT, but it may also return None
    LENIENT = auto()  # its Python is given None, and may return anything


@dataclass(frozen=True, eq=False)
class Function:
    """A scalar function of the query language, with the Python that computes it."""

    name: str
    python: Callable[..., Any]
    takes: tuple[ArgumentRule, ...] = ()  # a rule for each argument
    gives: Kind | None = None  # None is the kind of its first argument that is not an option
    nulls: Nulls = Nulls.STRICT
    reads: ArgumentForm = "cased"  # the form in which it is given its arguments
    returns_model_value: bool = False  # it returns a value as a model holds it, not a plain one
    written: str | None = None  # how explain() shows it, if not as a call


FUNCTIONS: dict[str, Function] = {}


def scalar(
    *takes: ArgumentRule, gives: Kind | None = None, nulls: Nulls = Nulls.STRICT
) -> Callable[[Callable[..., Any]], Function]:
    """Return a decorator that registers a function under its name, less any underscore at the end."""

    def register(python: Callable[..., Any]) -> Function:
        name = python.__name__.rstrip("_")
        FUNCTIONS[name] = Function(name, python, takes, gives, nulls)
        return FUNCTIONS[name]

    return register


# Text


@scalar(TEXT)
def lower(text: str) -> str:
    """Return the text in lower case."""
    return text.lower()


@scalar(TEXT)
def upper(text: str) -> str:
    """Return the text in upper case."""
    return text.upper()


@scalar((TEXT, BYTES), gives=INT)
def length(text: str | bytes) -> int:
    """Return the number of characters in a text, or of bytes."""
    return len(text)


@scalar((TEXT, BYTES), INT, INT)
def substr(text: str | bytes, start: int, count: int = 2**62) -> str | bytes:
    """Return part of a text. `start` counts from 1, or from the end if negative. A negative count goes backwards."""
    first = start - 1 if start >= 0 else len(text) + start
    low, high = sorted((first, first + count))
    return text[max(low, 0) : max(high, 0)]


@scalar(TEXT, TEXT)
def trim(text: str, characters: str = " ") -> str:
    """Remove any of these characters from both ends of a text."""
    return text.strip(characters)


@scalar(TEXT, TEXT)
def ltrim(text: str, characters: str = " ") -> str:
    """Remove any of these characters from the start of a text."""
    return text.lstrip(characters)


@scalar(TEXT, TEXT)
def rtrim(text: str, characters: str = " ") -> str:
    """Remove any of these characters from the end of a text."""
    return text.rstrip(characters)


@scalar(TEXT, TEXT, TEXT)
def replace(text: str, old: str, new: str) -> str:
    """Replace each occurrence of `old` in a text. An empty `old` changes nothing."""
    return text.replace(old, new) if old else text


@scalar(TEXT, TEXT, gives=INT)
def instr(text: str, part: str) -> int:
    """Return the position of `part` in a text, counting from 1, or 0 if it is not there."""
    return text.find(part) + 1


# Numbers


@scalar((*NUMBERS, kinds.TIMEDELTA))
def abs_(number: Any) -> Any:
    """Return a number or a duration without its sign."""
    return number.copy_abs() if isinstance(number, Decimal) else abs(number)


def _rounded(number: Any, digits: int, rounding: str) -> Any:
    """Round a number in decimal to this many places, keeping its type. Integers and infinities stay as they are."""
    if isinstance(number, int):
        return number
    exact = kinds.as_decimal(number)
    if not exact.is_finite():
        return number
    rounded = exact.quantize(Decimal(1).scaleb(-digits), rounding, kinds.EXACT)
    return float(rounded) if isinstance(number, float) else kinds.EXACT.plus(rounded)  # which makes -0 into 0


@scalar(NUMBERS, INT)
def round_(number: Any, digits: int = 0) -> Any:
    """Round a number, with halves going away from zero. As in SQLite, `digits` is taken to be from 0 to 30."""
    return _rounded(number, min(max(digits, 0), 30), ROUND_HALF_UP)


@scalar(NUMBERS)
def floor(number: Any) -> Any:
    """Round a number down to a whole one, of the same type."""
    return _rounded(number, 0, ROUND_FLOOR)


@scalar(NUMBERS)
def ceil(number: Any) -> Any:
    """Round a number up to a whole one, of the same type."""
    return _rounded(number, 0, ROUND_CEILING)


@scalar(INT, INT, nulls=Nulls.PARTIAL)
def mod(number: int, divisor: int) -> int | None:
    """Return the remainder of a division, with the sign of `number`. It is NULL if the divisor is zero."""
    if not divisor:
        return None
    remainder = abs(number) % abs(divisor)
    return -remainder if number < 0 else remainder


@scalar(NUMBERS, gives=kinds.FLOAT, nulls=Nulls.PARTIAL)
def sqrt(number: Any) -> float | None:
    """Return the square root of a number, or NULL if the number is negative."""
    return math.sqrt(kinds.as_double(number)) if number >= 0 else None


# Dates. A datetime with no zone counts as UTC.

_TRUNCATE_TO: dict[str, Callable[[datetime], datetime]] = {
    "year": lambda t: _TRUNCATE_TO["month"](t.replace(month=1, day=1)),
    "quarter": lambda t: _TRUNCATE_TO["month"](t.replace(month=t.month - (t.month - 1) % 3, day=1)),
    "month": lambda t: _TRUNCATE_TO["day"](t.replace(day=1)),
    "week": lambda t: _TRUNCATE_TO["day"](t - timedelta(t.weekday())),
    "day": lambda t: t.replace(hour=0, minute=0, second=0, microsecond=0, fold=0),
    "hour": lambda t: t.replace(minute=0, second=0, microsecond=0),
    "minute": lambda t: t.replace(second=0, microsecond=0),
    "second": lambda t: t.replace(microsecond=0),
}
_PARTS: dict[str, Callable[[datetime], int]] = {
    **{name: operator.attrgetter(name) for name in ("year", "month", "day", "hour", "minute", "second", "microsecond")},
    "quarter": lambda t: (t.month + 2) // 3,
    "week": lambda t: t.isocalendar().week,
    "isoyear": lambda t: t.isocalendar().year,
    "dow": lambda t: t.isoweekday() % 7,
    "isodow": datetime.isoweekday,
    "doy": lambda t: t.timetuple().tm_yday,
    "epoch": lambda t: (t - kinds.EPOCH) // timedelta(seconds=1),
}


def _one_of(names: Mapping[str, Any]) -> Callable[[Any], str]:
    """Return a check for an option that must be one of these names, in any case."""

    def check(name: Any) -> str:
        if not isinstance(name, str) or name.lower() not in names:
            raise ValueError(f"one of {', '.join(names)}")
        return name.lower()

    return check


def _zone(name: Any) -> tzinfo:
    """Check an option that is a time zone or the name of one, and return the zone."""
    try:
        return name if isinstance(name, tzinfo) else ZoneInfo(name)
    except (KeyError, ValueError, TypeError, OSError):
        raise ValueError("a time zone, such as 'Europe/Oslo'") from None


def _in_zone(moment: date, tz: tzinfo, use: Callable[[datetime], Any]) -> Any:
    """Call `use` with the time on that zone's clocks. Return NULL past the calendar's ends."""
    try:
        if isinstance(moment, datetime):
            return use(moment.astimezone(tz))
        return use(datetime(moment.year, moment.month, moment.day, tzinfo=tz))  # a date is the same in every zone
    except OverflowError:
        return None


@scalar(_one_of(_TRUNCATE_TO), (DATETIME, DATE), _zone, nulls=Nulls.PARTIAL)
def date_trunc(unit: str, moment: date, tz: tzinfo = UTC) -> Any:
    """Return the start of the year, quarter, month, week, day, hour, minute or second that holds a moment in a zone."""
    start = _in_zone(moment, tz, _TRUNCATE_TO[unit])
    return start if start is None or isinstance(moment, datetime) else start.date()


@scalar(_one_of(_PARTS), (DATETIME, DATE), _zone, gives=INT, nulls=Nulls.PARTIAL)
def extract(part: str, moment: date, tz: tzinfo = UTC) -> Any:
    """Return one part of a date or a time in a zone, such as its "year", "hour" or "dow" (0 for Sunday)."""
    return _in_zone(moment, tz, _PARTS[part])


@scalar((DATETIME, DATE), _zone, gives=DATE, nulls=Nulls.PARTIAL)
def date_(moment: date, tz: tzinfo = UTC) -> Any:
    """Return the date of a moment in a time zone."""
    return _in_zone(moment, tz, datetime.date)


# Functions that have a spelling of their own in the API, which checks their arguments.

_NUMBER = re.compile(r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,4})?)", re.ASCII | re.IGNORECASE)
_INTEGER = re.compile(r"\s*([-+]?\d{1,4000})", re.ASCII)


def _cast(value: Any, to: type) -> Any:
    """Convert a value to a type. As in SQLite, text gives the number that it starts with, or 0; int cuts a fraction."""
    value = int(value) if isinstance(value, bool) else kinds.unwrap(value)
    if isinstance(value, dict | list):  # an item of a dict field, which SQLite would hold as JSON
        value = kinds.as_json(value)
    if to is str:
        value = Decimal(value) if isinstance(value, int) else value  # str() refuses an int of many digits
        return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    if not isinstance(value, int | float | Decimal):
        number = (_INTEGER if to is int else _NUMBER).match(_cast(value, str))
        return to(number[1] if number else 0)
    if to is float:
        return kinds.as_double(value)
    if to is int:
        return int(value) if isinstance(value, int) or math.isfinite(value) else None
    exact = kinds.as_decimal(value)
    return exact if exact.is_finite() else None


def _coalesce(*values: Any) -> Any:
    for value in values:
        if value is not None:
            return value
    return None


def _item(holder: Any, key: Any) -> Any:
    """Return an item of a dict or a list, or NULL if there is none."""
    if isinstance(holder, Mapping):
        return holder.get(key)
    is_list_position = isinstance(holder, list | tuple) and isinstance(key, int)
    return holder[key] if is_list_position and -len(holder) <= key < len(holder) else None


def like_pattern(pattern: str, escape: str | None) -> re.Pattern[str]:
    """Translate a pattern of SQL's LIKE to a regular expression that ignores the case of ASCII letters."""
    pieces, characters = [""], iter(pattern)
    for character in characters:
        if character == escape:
            pieces[-1] += re.escape(next(characters, "")) or "(?!)"
        elif character == "%":
            pieces.append("")
        else:
            pieces[-1] += "." if character == "_" else re.escape(character)
    # Atomic groups take the first match of each piece, so that many % cannot make it backtrack.
    middle = "".join(f"(?>.*?{piece})" for piece in pieces[1:-1])
    regex = pieces[0] + (f"{middle}.*{pieces[-1]}" if len(pieces) > 1 else "")
    return re.compile(regex, re.ASCII | re.IGNORECASE | re.DOTALL)


CAST = Function("cast", _cast, nulls=Nulls.PARTIAL, reads="value")
COALESCE = Function("coalesce", _coalesce, nulls=Nulls.LENIENT, reads="value", returns_model_value=True)
ITEM = Function("item", _item, nulls=Nulls.PARTIAL, reads="value", returns_model_value=True, written="{0}[{1}]")
DISTANCE = Function("distance", geo.distance)
SQLITE_SUBSTR = Function(  # for a start and a count above 0. SQLite takes a text to end at its first NUL
    "substr", lambda text, start, count: text.partition("\0")[0][start - 1 : start - 1 + count]
)
IS_NULL = Function("is_null", lambda value: value is None, nulls=Nulls.LENIENT, reads="value", written="{0} is NULL")


def _appended(items: Any, *added: Any) -> Any:
    """Return a list, or a set, with more items at its end. NULL counts as an empty list."""
    return [*added] if items is None else type(items)([*items, *added])


def _without(items: Any, plain: Callable[[Any], Any], *unwanted: Any) -> Any:
    """Return a list, or a set, without the items whose plain values are among the unwanted ones."""
    if items is None:
        return None
    return type(items)(item for item in items if (None if item is None else plain(item)) not in unwanted)


# Changes to a list
APPEND = Function("append", _appended, nulls=Nulls.LENIENT, reads="value", returns_model_value=True)
REMOVE = Function(
    "remove", _without, nulls=Nulls.LENIENT, reads="value", returns_model_value=True, written="remove({0}, ?)"
)

# Conversions, which make two terms comparable
AS_FLOAT = Function("float", kinds.as_double, written="{0}")
AS_DECIMAL = Function("decimal", Decimal, written="{0}")
WHOLE = Function("whole", kinds.ANY.plain, reads="value", written="{0}")
FOLD = Function("fold", lambda text, rule: folding(rule)(text))

# Tests. Of a list, each is true if it is true of any item.
STARTSWITH = Function("startswith", str.startswith, reads="plain")
ENDSWITH = Function("endswith", str.endswith, reads="plain")
CONTAINS = Function("contains", operator.contains, reads="plain")
LIKE = Function("like", lambda text, pattern: pattern.fullmatch(text), reads="plain")
WORD = Function("word", lambda text, stem, language: stem in stems(text, language), reads="plain", written="{0} % {1}")
WITHIN = Function("within", lambda point, centre, metres: geo.distance(point, centre) <= metres)
UP_TO = Function(  # in the order of a sort, where NULL is least
    "up_to", lambda a, b: a is None or a <= b, nulls=Nulls.LENIENT, reads="plain", written="{0} is NULL or <= {1}"
)
# It tells an index all the values that a field has in a query's rows, NULL too. So it holds for each of those rows.
AMONG = Function("among", lambda _value, _values: True, nulls=Nulls.LENIENT, reads="plain", written="any listed {0}")
