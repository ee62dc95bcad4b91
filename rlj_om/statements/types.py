"""Says how each type of value is held in SQLite, how it compares there, and how it comes back.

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
    """A type of value, with its conversions to and from SQLite. None of its functions is ever given NULL."""

    kind: str
    declared: str = ""  # the type of its column in SQLite
    store: Convert | None = None  # from a field's value to SQLite's, where they differ
    restore: Convert | None = None  # and back
    key: Convert | None = None  # from SQLite's value to one that compares rightly, where it does not itself
    parse: Convert | None = None  # from text in a statement to a field's value. It raises ValueError
    loses_field_type: bool = False  # `restore` does not give the field's own type
    secret: bool = False
    # Text that ignores case has a collation. Its column declares that in SQLite, whose own rules then decide when it
    # applies. Its key gives the same order, and is the quicker way where the collation is sure to apply.
    collation: str = ""
    with_case: SqlType | None = None  # the same type without the collation

    @property
    def key_name(self) -> str:
        """The name of the type's key function in `KEYS`, which is also part of its names in SQLite."""
        return self.collation or self.kind

    @property
    def uncollated(self) -> SqlType:
        """The type of what a function or a subquery makes of such a value."""
        return self.with_case or self

    def to_sqlite(self, value: Any) -> Any:
        """Return a Python value as SQLite holds it."""
        return self.store(value) if self.store else value


@lru_cache(maxsize=16_384, typed=True)
def _decimal_key(value: Any) -> str:
    """Return text that sorts as a number does. A Decimal comes as text, and any other number as itself."""
    return kinds.number_token(Decimal(value) if value.__class__ is str else value)


def _datetime_key(value: Any) -> Any:
    """Return a datetime that has an offset as text in UTC without it, which is how SQLite writes a time."""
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


def _strict_parser(start: str, parse: Convert) -> Convert:
    """Return `parse`, kept to text that starts as SQLite writes it. Python also reads '09', '20260304' or '24:00'."""
    pattern = re.compile(start)

    def parse_if_usual(text: str) -> Any:
        if not pattern.match(text):
            raise ValueError(text)
        return parse(text)

    return parse_if_usual


def _index_order_key(kind: kinds.Kind) -> Convert:
    """Return the key function that sorts text as an index of this kind does. Other values stay as they are."""

    def key(value: Any) -> Any:
        try:
            return kind.token(kind.plain(value)) if kind.token and isinstance(value, str) else value
        except ValueError:
            return value

    return key


def _folded_case_key(rule: bool | str) -> Convert:
    """Return the key function that folds the case of text by this rule. Other values stay as they are."""
    fold = folding(rule)
    return lambda value: fold(value) if value.__class__ is str else value


def _json(value: Any) -> str:
    return kinds.as_json(value).decode()


def _store_any(value: Any) -> Any:
    """Convert a value of a field that has no single type, by the value's own type."""
    sql_type = of_value(value)
    if sql_type is DECIMAL:
        return float(value)
    return _json(value) if sql_type is ANY else sql_type.to_sqlite(value)


def _masked(value: Any) -> Any:
    """Wrap a value that was computed from a secret, so that it is not shown either."""
    return pydantic.SecretBytes(value) if isinstance(value, bytes) else pydantic.SecretStr(str(value))


_DAY, _CLOCK = "[0-9]{4}-[0-9]{2}-[0-9]{2}", "([01][0-9]|2[0-3]):"

NULL = SqlType("null")
ANY = SqlType("any", store=_store_any, loses_field_type=True)
INT = SqlType("int", "INTEGER")
FLOAT = SqlType("float", "REAL")
BOOL = SqlType("bool", "INTEGER", restore=bool)
TEXT = SqlType("text", "TEXT")
BYTES = SqlType("bytes", "BLOB")
DECIMAL = SqlType("decimal", "TEXT", str, Decimal, _decimal_key)
DATE = SqlType(
    "date", "TEXT", lru_cache(4096)(date.isoformat), date.fromisoformat, parse=_strict_parser(_DAY, date.fromisoformat)
)
DATETIME = SqlType(
    "datetime", "TEXT", str, datetime.fromisoformat, _datetime_key, _strict_parser(_DAY, datetime.fromisoformat)
)
TIME = SqlType("time", "TEXT", str, time.fromisoformat, _time_key, _strict_parser(_CLOCK, time.fromisoformat))
TIMEDELTA = SqlType("timedelta", "REAL", timedelta.total_seconds, lambda seconds: timedelta(seconds=seconds))
IP = SqlType("ip", "TEXT", str, ipaddress.ip_address, _index_order_key(kinds.IP), ipaddress.ip_address)
UUID = SqlType("text", "TEXT", str, uuid.UUID, parse=uuid.UUID)
JSON = SqlType("json", "TEXT", _json, msgspec.json.decode, loses_field_type=True)
SECRET = SqlType("any", restore=_masked, secret=True)  # whatever is computed from a secret

KEYS = {"decimal": _decimal_key, "datetime": _datetime_key, "time": TIME.key, "ip": IP.key}
KEYS |= {"text": _folded_case_key(rule=True), "turkish": _folded_case_key("turkish")}
NUMBER_KINDS = ("int", "bool", "float", "decimal")
INTEGER_KINDS = ("int", "bool", "null")
DECIMAL_OPERATIONS = {op: operation(op, kinds.DECIMAL) for op in "+-*/"}
rounded = round_.python

_BY_KIND = {
    sql_type.kind: sql_type
    for sql_type in (INT, FLOAT, BOOL, TEXT, BYTES, DECIMAL, DATE, DATETIME, TIME, TIMEDELTA, IP)
}
_BY_CLASS = {type(None): NULL, uuid.UUID: UUID}


def of_value(value: Any) -> SqlType:
    """Return the type of a Python value."""
    python: type = type(value)
    return of_class(python)


@cache
def of_class(python: type | None, kind: str = "", folded: bool | str = False) -> SqlType:
    """Return the type of a class's values. A field gives its `kind`, since it may allow several classes.

    `folded` is true, or the name of a language's rule, for text that ignores case.
    """
    if folded:
        plain, collation = of_class(python, kind), "text" if folded is True else folded
        declared = f"{plain.declared} COLLATE rlj_{collation}"
        return replace(plain, declared=declared, key=_folded_case_key(folded), collation=collation, with_case=plain)
    if python in _BY_CLASS:
        return _BY_CLASS[python]
    kind = kind or (kind_of(python).name if python else "any")
    found = _BY_KIND.get(kind)
    if not found:
        structured = python and (kind == "geo" or issubclass(python, list | tuple | dict | pydantic.BaseModel))
        return JSON if structured else ANY
    if python and issubclass(python, (Enum, *kinds.SECRETS)):
        return _wrapped(found, python)
    return (
        replace(found, store=kinds.TEXT.plain, loses_field_type=True) if found is TEXT and python is not str else found
    )


def _wrapped(inner: SqlType, wrapper: Any) -> SqlType:
    """Return the type of an Enum or a secret, which is stored as the value inside it."""
    store, restore = composed(kinds.unwrap, inner.store), composed(inner.restore, wrapper)
    return replace(inner, store=store, restore=restore, secret=not issubclass(wrapper, Enum))


def composed(first: Convert | None, then: Convert | None) -> Convert | None:
    """Return the function that applies two conversions in turn. None stands for no conversion."""
    if first and then:
        return lambda value: then(first(value))
    return first or then


def convert_column(function: Convert | None, values: Sequence[Any]) -> Sequence[Any]:
    """Pass a column's values through one of its type's conversions, if it has that. NULL stays NULL."""
    return [None if value is None else function(value) for value in values] if function else values


def common_type(sql_types: list[SqlType]) -> SqlType:
    """Return the type of a value that may have any of these types."""
    distinct = set(sql_types) - {NULL}
    if len(distinct) <= 1:
        return next(iter(distinct), NULL)
    if any(sql_type.collation for sql_type in distinct):
        return common_type([sql_type.uncollated for sql_type in distinct])
    if any(sql_type.secret for sql_type in distinct):
        return SECRET
    return widest_exact(distinct) or ANY


def widest_exact(sql_types: Iterable[SqlType]) -> SqlType | None:
    """Return the type that holds all these, if all are whole numbers or Decimals, and otherwise None."""
    kind_names = {sql_type.kind for sql_type in sql_types}
    if kind_names - {"decimal", *INTEGER_KINDS}:
        return None
    return DECIMAL if "decimal" in kind_names else INT
