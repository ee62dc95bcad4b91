"""The kinds of value a column can hold, and how each compares, indexes and names a key.

A value comes as a model attribute or as stored JSON. `plain` maps both to one Python value that
compares as SQL would. `token` maps that to text whose byte order is the value's order.
"""

import ast
import base64
import ipaddress
import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from enum import Enum
from typing import Any, Literal
from urllib.parse import unquote

import msgspec
import pydantic
from pydantic_core import to_jsonable_python

from rlj_om.schema.values import geo

EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)
NULL_TOKEN = "!"  # before every other token, as NULL sorts first
SEPARATOR = "\1\3"  # after a field's token. It sorts before anything that could continue one
ESCAPING = ("\1", "\1\4")  # what is replaced in such a token, and by what, for that to be so
SECRETS = (pydantic.SecretStr, pydantic.SecretBytes, pydantic.Secret)

_COMPLEMENT = str.maketrans("0123456789", "9876543210")
_POSITIVE_PREFIXES = [f"p{chr(79 + length)}" for length in range(42)]  # of a positive number's token, by its digits
_IPV6_START = 2**32  # IPv6 addresses sort after all IPv4 ones


@dataclass(frozen=True, eq=False)
class Kind:
    """A kind of value, such as text or a date, with the functions that compare, index and spell it."""

    name: str
    plain: Callable[[Any], Any]  # from an attribute or stored JSON to the value that is compared
    token: Callable[[Any], str] | None  # from that plain value to text in the same order; None if it has no index
    score: Callable[[Any], float] | None = None  # the number that redis-om stores, if it stores one
    text: Callable[[Any], str] = str  # as part of a key name
    parse: Callable[[str], Any] = str  # from that text to the plain value
    parts: tuple["Kind", ...] = ()  # of a composite key, whose values are tuples


def unwrap(value: Any) -> Any:
    """Return the value inside an enum member or a secret."""
    if isinstance(value, Enum):
        return value.value
    return value.get_secret_value() if isinstance(value, SECRETS) else value


def _exponent(exponent: int) -> str:
    """Encode a power of ten as text that sorts in its order. One from -40 to 40 takes a single character."""
    if -40 <= exponent <= 40:
        return chr(80 + exponent)
    return f"y{exponent:019d}" if exponent > 0 else f"'{10**19 + exponent}"


def number_token(number: int | float | Decimal) -> str:
    """Encode a number as text that sorts as the number does. It is exact at any size, unlike a sorted set's score.

    The first letter is m for minus infinity, n for a negative, o for zero, p for a positive and q for infinity.
    The exponent and the digits follow. Those of a negative number are inverted, so that a larger one sorts first.
    """
    if number.__class__ is int and 0 < number < 10**20:  # a shortcut for keys and times
        digits = str(number)
        return _POSITIVE_PREFIXES[len(digits)] + digits.rstrip("0")
    whole, _, fraction = str(number).partition(".")
    digits = whole + fraction
    starts_with_1_to_9 = "1" <= whole < ":"
    if starts_with_1_to_9 and len(whole) <= 41 and digits.isdigit():  # a shortcut for ordinary numbers from 1 up
        return _POSITIVE_PREFIXES[len(whole)] + digits.rstrip("0")
    if not number:
        return "o"
    if isinstance(number, int):
        digits = str(abs(number))
        exponent = len(digits) - 1
    else:
        exact = as_decimal(number)
        if exact.is_infinite():
            return "q" if exact > 0 else "m"
        digits = str(exact).partition("E")[0].replace(".", "").lstrip("-0")
        exponent = exact.adjusted()
    if number > 0:
        return f"p{_exponent(exponent)}{digits.rstrip('0')}"
    return f"n{_exponent(-exponent)}{digits.rstrip('0').translate(_COMPLEMENT)}~"


def text_token(text: str) -> str:
    """Return a text's index token. NUL ends a token, so it is escaped, in a way that keeps the order."""
    return "s" + text.replace("\1", "\1\2").replace("\0", "\1\1")


def as_decimal(number: int | float | Decimal) -> Decimal:
    """Convert a number to a Decimal. A float is taken as it was written: 0.1 is a tenth."""
    return Decimal(repr(number) if isinstance(number, float) else number)


def as_double(number: int | float | Decimal) -> float:
    """Return the nearest double, or infinity where float() would raise."""
    return float(Decimal(number)) if isinstance(number, int) else float(number)


def _int(value: Any) -> int:
    return value if value.__class__ is int else int(unwrap(value))


def _decimal(value: Any) -> Decimal:
    return value if value.__class__ is Decimal else Decimal(str(unwrap(value)))


def _text(value: Any) -> str:
    return value if value.__class__ is str else str(unwrap(value))


def _bytes(value: Any) -> bytes:
    value = unwrap(value)
    return base64.b64decode(value) if isinstance(value, str) else bytes(value)


def _datetime(value: Any) -> datetime:
    """Return a datetime with a fixed offset, from an attribute, ISO text or Unix seconds."""
    if value.__class__ is datetime:
        if value.tzinfo is None:  # this is five times as fast as `replace`
            return datetime.combine(value, value.time(), UTC)
        if value.tzinfo.__class__ is timezone:
            return value
    moment: datetime = value if isinstance(value, datetime) else msgspec.convert(value, datetime, strict=False)
    # Naive times count as UTC. A fixed offset, because a zone's repeated hour never equals anything.
    return moment.replace(tzinfo=timezone(moment.utcoffset() or timedelta(0)))


def _date(value: Any) -> date:
    """Return a date from an attribute, ISO text or Unix seconds."""
    if isinstance(value, str):
        return date.fromisoformat(value[:10])
    return value if isinstance(value, date) else (EPOCH + timedelta(seconds=value)).date()


def unix_seconds(moment: datetime) -> float:
    return (moment - EPOCH).total_seconds()


def midnight_seconds(day: date) -> float:
    return (day - EPOCH.date()).days * 86400.0


def _timedelta(value: Any) -> timedelta:
    return value if isinstance(value, timedelta) else msgspec.convert(value, timedelta, strict=False)


def _time(value: Any) -> int:
    """Return a time of day as microseconds since midnight in UTC."""
    clock = value if isinstance(value, time) else time.fromisoformat(value)
    return (_datetime(datetime.combine(EPOCH, clock)) - EPOCH) // MICROSECOND


def _timedelta_from_text(text: str) -> timedelta:
    """Parse what `str` makes of a timedelta, such as "2 days, 3:04:05"."""
    days, _, clock = text.rpartition(", ")
    hours, minutes, seconds = map(float, clock.split(":"))
    return timedelta(int(days.partition(" ")[0] or 0), hours=hours, minutes=minutes, seconds=seconds)


def _ip(value: Any) -> int:
    """Return an IP address as a number that sorts all IPv4 addresses before IPv6 ones."""
    address = ipaddress.ip_address(value) if isinstance(value, str) else value
    return int(address) + (_IPV6_START if address.version == 6 else 0)


def _ip_text(number: int) -> str:
    if number < _IPV6_START:
        return str(ipaddress.IPv4Address(number))
    return str(ipaddress.IPv6Address(number - _IPV6_START))


def as_json(value: Any, order: Literal["sorted"] | None = None) -> bytes:
    """Encode a list, a dict or a model as JSON, which is the one value that SQL takes it for."""
    return msgspec.json.encode(to_jsonable_python(value, bytes_mode="base64", fallback=str), order=order)


def _mixed_sort_key(value: Any) -> tuple[int, Any]:
    """Return a sort key in SQLite's order for a column of mixed types: numbers, then text, then the rest."""
    value = unwrap(value)
    if isinstance(value, int | float | Decimal):
        return (0, value)
    if isinstance(value, str):
        return (1, value)
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    return (2, as_json(value, "sorted"))


INT = Kind("int", _int, number_token, as_double, parse=int)
FLOAT = Kind("float", lambda v: float(unwrap(v)), number_token, float, lambda v: str(v + 0.0), float)
DECIMAL = Kind("decimal", _decimal, number_token, float, lambda v: format(EXACT.plus(v).normalize(EXACT), "f"), Decimal)
BOOL = Kind(
    "bool", lambda v: bool(unwrap(v)), lambda v: number_token(int(v)), parse=lambda t: bool(["False", "True"].index(t))
)
TEXT = Kind("text", _text, text_token)
BYTES = Kind("bytes", _bytes, lambda v: "s" + v.hex(), parse=lambda text: b"" + ast.literal_eval(text))
DATETIME = Kind(
    "datetime",
    _datetime,
    lambda v: number_token((v - EPOCH) // MICROSECOND),
    unix_seconds,
    lambda v: str(v.astimezone(UTC)),
    lambda text: _datetime(datetime.fromisoformat(text)),
)
DATE = Kind(
    "date",
    _date,
    lambda v: number_token(v.toordinal()),
    midnight_seconds,
    parse=date.fromisoformat,
)
TIMEDELTA = Kind(
    "timedelta",
    _timedelta,
    lambda v: number_token(v // MICROSECOND),
    timedelta.total_seconds,
    parse=_timedelta_from_text,
)
TIME = Kind("time", _time, number_token, parse=lambda text: _time(text) if ":" in text else int(text))
IP = Kind("ip", _ip, number_token, text=_ip_text, parse=_ip)
GEO = Kind("geo", geo.point, geo.token)
ANY = Kind("any", _mixed_sort_key, None)

NUMBERS = (INT, FLOAT, DECIMAL)
GROUPABLE_KINDS = {INT: int, BOOL: bool, TEXT: str, DATE: date}  # each value has one spelling, so it can name a group


def joined_tokens(tokens: list[str]) -> str:
    """Join tokens into one that sorts as their tuple does, by escaping whatever could sort before the separator."""
    return SEPARATOR.join([token.replace(*ESCAPING) for token in tokens])


def _composite(name: str, parts: tuple[Kind, ...]) -> Kind:
    """Make the kind of a primary key of several fields, whose values are tuples."""

    def plain(values: Any) -> tuple[Any, ...]:
        return tuple([kind.plain(value) for kind, value in zip(parts, values, strict=True)])

    def token(values: Any) -> str:
        return joined_tokens([kind.token(value) for kind, value in zip(parts, values, strict=True) if kind.token])

    def text(values: Any) -> str:
        texts = (kind.text(value) for kind, value in zip(parts, values, strict=True))
        return ",".join([part.replace("%", "%25").replace(",", "%2C") for part in texts])

    def parse(text: str) -> tuple[Any, ...]:
        return tuple([kind.parse(unquote(part)) for kind, part in zip(parts, text.split(","), strict=True)])

    return Kind(name, plain, token, None, text, parse, parts)


class _Kinds(dict[str, Kind]):
    """The kinds by name. That of a composite key lists its parts, as in `int,text`, and is made on first use."""

    def __missing__(self, name: str) -> Kind:
        if "," not in name:
            raise KeyError(name)
        return self.setdefault(name, _composite(name, tuple(self[part] for part in name.split(","))))


KINDS = _Kinds({k.name: k for k in (*NUMBERS, BOOL, TEXT, BYTES, DATETIME, DATE, TIMEDELTA, TIME, IP, GEO, ANY)})


def nearest(kind: Kind, value: Any) -> Any:
    """Convert a number of another kind to what this kind's index would hold. The rounding keeps the order."""
    if kind is FLOAT:
        return as_double(value)
    if kind is DECIMAL:
        return Decimal(value)
    # int() of 1E+999999 would take minutes, and no stored integer is that large.
    if kind is INT and not isinstance(value, int) and math.isfinite(value):
        return math.floor(value)
    return value
