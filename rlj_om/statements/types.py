"""How each type of value is held in SQLite, how it compares there, and how it comes back.

The rest of the package reaches the library's kinds of value, and its exact arithmetic, only through this module.
"""

from __future__ import annotations

import ipaddress
import re
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cache, lru_cache
from typing import Any

import msgspec
import pydantic

from rlj_om.expr.arithmetic import operation
from rlj_om.expr.functions import round_
from rlj_om.schema.values import kinds
from rlj_om.schema.values.types import kind_of
from rlj_om.schema.values.words import folding

Convert = Callable[[Any], Any]


@dataclass(frozen=True, eq=False)
class SqlType:
    """None of its functions is given NULL."""

    kind: str
    declared: str = ""  # the type of its column in SQLite
    store: Convert | None = None  # from a field's value to SQLite's, where they differ
    restore: Convert | None = None  # and back
    key: Convert | None = None  # from SQLite's value to one that compares rightly, where it does not itself
    parse: Convert | None = None  # from text in a statement to a field's value. It raises ValueError
    lossy: bool = False  # `restore` does not give the field's own type
    secret: bool = False
    # Text that ignores case has a collation. Its column declares that in SQLite, whose own rules then decide when it
    # applies. Its key gives the same order, and is the quicker way where the collation is sure to apply.
    collation: str = ""
    with_case: SqlType | None = None  # the same type without the collation

    @property
    def key_name(self) -> str:
        return self.collation or self.kind

    @property
    def uncollated(self) -> SqlType:
        """The type of what a function or a subquery makes of such a value."""
        return self.with_case or self

    def stored(self, value: Any) -> Any:
        return self.store(value) if self.store else value


@lru_cache(maxsize=16_384, typed=True)
def _decimal_key(value: Any) -> str:
    return kinds.number_token(Decimal(value) if value.__class__ is str else value)


def _datetime_key(value: Any) -> Any:
    """In UTC and without its offset, as SQLite's own functions write a time."""
    if value.__class__ is not str or len(value) < 25 or value[-6] not in "+-" or value[-3] != ":":
        return value
    try:
        return str(datetime.fromisoformat(value).astimezone(UTC))[:-6]
    except (ValueError, OverflowError):
        return value


def _time_key(value: Any) -> Any:
    """Return a time that has an offset as text in UTC, so that any other text can be compared with it.

    A time that falls on the next day counts its hours on from 24, and one on the day before starts with a minus.
    """
    if value.__class__ is not str or not ("+" in value or "-" in value):
        return value
    try:
        since_midnight = timedelta(microseconds=kinds.TIME.plain(value))
    except ValueError:
        return value
    clock = (datetime.min + since_midnight % timedelta(days=1)).time()
    if since_midnight.days < 0:
        return f"-{clock}"
    return f"{clock.hour + 24 * since_midnight.days:02}{str(clock)[2:]}"


def _parser(start: str, parse: Convert) -> Convert:
    """Return `parse`, kept to text that starts as SQLite writes it. Python also reads '09', '20260304' or '24:00'."""
    pattern = re.compile(start)

    def parse_if_usual(text: str) -> Any:
        if not pattern.match(text):
            raise ValueError(text)
        return parse(text)

    return parse_if_usual


def _token(kind: kinds.Kind) -> Convert:
    def key(value: Any) -> Any:
        try:
            return kind.token(kind.plain(value)) if kind.token and isinstance(value, str) else value
        except ValueError:
            return value

    return key


def _fold(rule: bool | str) -> Convert:
    fold = folding(rule)
    return lambda value: fold(value) if value.__class__ is str else value


def _json(value: Any) -> str:
    return kinds.as_json(value).decode()


def _anything(value: Any) -> Any:
    own = of_value(value)
    if own is DECIMAL:
        return float(value)
    return _json(value) if own is ANY else own.stored(value)


def _masked(value: Any) -> Any:
    return pydantic.SecretBytes(value) if isinstance(value, bytes) else pydantic.SecretStr(str(value))


_DAY, _CLOCK = "[0-9]{4}-[0-9]{2}-[0-9]{2}", "([01][0-9]|2[0-3]):"

NULL = SqlType("null")
ANY = SqlType("any", store=_anything, lossy=True)
INT = SqlType("int", "INTEGER")
FLOAT = SqlType("float", "REAL")
BOOL = SqlType("bool", "INTEGER", restore=bool)
TEXT = SqlType("text", "TEXT")
BYTES = SqlType("bytes", "BLOB")
DECIMAL = SqlType("decimal", "TEXT", str, Decimal, _decimal_key)
DATE = SqlType(
    "date", "TEXT", lru_cache(4096)(date.isoformat), date.fromisoformat, parse=_parser(_DAY, date.fromisoformat)
)
DATETIME = SqlType(
    "datetime", "TEXT", str, datetime.fromisoformat, _datetime_key, _parser(_DAY, datetime.fromisoformat)
)
TIME = SqlType("time", "TEXT", str, time.fromisoformat, _time_key, _parser(_CLOCK, time.fromisoformat))
TIMEDELTA = SqlType("timedelta", "REAL", timedelta.total_seconds, lambda seconds: timedelta(seconds=seconds))
IP = SqlType("ip", "TEXT", str, ipaddress.ip_address, _token(kinds.IP), ipaddress.ip_address)
UUID = SqlType("text", "TEXT", str, uuid.UUID, parse=uuid.UUID)
JSON = SqlType("json", "TEXT", _json, msgspec.json.decode, lossy=True)
SECRET = SqlType("any", restore=_masked, secret=True)  # whatever is computed from a secret

KEYS = {"decimal": _decimal_key, "datetime": _datetime_key, "time": TIME.key, "ip": IP.key}
KEYS |= {"text": _fold(True), "turkish": _fold("turkish")}
NUMBERS = ("int", "bool", "float", "decimal")
WHOLE = ("int", "bool", "null")
DECIMAL_OPERATIONS = {op: operation(op, kinds.DECIMAL) for op in "+-*/"}
rounded = round_.python

_BY_KIND = {own.kind: own for own in (INT, FLOAT, BOOL, TEXT, BYTES, DECIMAL, DATE, DATETIME, TIME, TIMEDELTA, IP)}
_BY_CLASS = {type(None): NULL, uuid.UUID: UUID}


def of_value(value: Any) -> SqlType:
    python: type = type(value)
    return of_class(python)


@cache
def of_class(python: type | None, kind: str = "", folded: bool | str = False) -> SqlType:
    """The type of a class's values. A field gives its `kind`, since it may allow several classes."""
    if folded:
        plain, collation = of_class(python, kind), "text" if folded is True else folded
        declared = f"{plain.declared} COLLATE rlj_{collation}"
        return replace(plain, declared=declared, key=_fold(folded), collation=collation, with_case=plain)
    if python in _BY_CLASS:
        return _BY_CLASS[python]
    kind = kind or (kind_of(python).name if python else "any")
    found = _BY_KIND.get(kind)
    if not found:
        structured = python and (kind == "geo" or issubclass(python, list | tuple | dict | pydantic.BaseModel))
        return JSON if structured else ANY
    if python and issubclass(python, (Enum, *kinds.SECRETS)):
        return _wrapped(found, python)
    return replace(found, store=kinds.TEXT.plain, lossy=True) if found is TEXT and python is not str else found


def _wrapped(inner: SqlType, wrapper: Any) -> SqlType:
    store, restore = chained(kinds.unwrap, inner.store), chained(inner.restore, wrapper)
    return replace(inner, store=store, restore=restore, secret=not issubclass(wrapper, Enum))


def chained(first: Convert | None, then: Convert | None) -> Convert | None:
    return (lambda value: then(first(value))) if first and then else first or then


def each(function: Convert | None, values: Sequence[Any]) -> Sequence[Any]:
    """A column's values through one of its type's functions."""
    return [None if value is None else function(value) for value in values] if function else values


def common(found: list[SqlType]) -> SqlType:
    """The type of a value that may have any of these."""
    distinct = set(found) - {NULL}
    if len(distinct) <= 1:
        return next(iter(distinct), NULL)
    if any(own.collation for own in distinct):
        return common([own.uncollated for own in distinct])
    if any(own.secret for own in distinct):
        return SECRET
    return widest_exact(distinct) or ANY


def widest_exact(found: Iterable[SqlType]) -> SqlType | None:
    """Where all are whole numbers or Decimals, the type that holds them all."""
    names = {own.kind for own in found}
    return None if names - {"decimal", *WHOLE} else DECIMAL if "decimal" in names else INT
