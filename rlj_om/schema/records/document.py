"""Rows as JSON text.

In the `exact` form a document holds each value as it is. The `shared` form is redis-om's, which rounds;
where that loses something, the exact value stands beside it as `name~`, or as JSON text in `name~~`.
"""

import ipaddress
import os
import struct
import sys
from collections import deque
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from itertools import compress, repeat
from math import isfinite
from operator import attrgetter, ne
from typing import Any, Literal

import msgspec
import pydantic

from rlj_om.schema.records.record import Data
from rlj_om.schema.values import kinds

DocumentForm = Literal["exact", "shared"]

OURS = "_rlj"  # on search: the row was written here, so it is in the sorted-set indexes
EXPIRES = "_rlj_expires"  # the server time, in milliseconds, at which the row is gone
FIELD_EXPIRES = "_rlj_expires:"  # before the name of a HashModel's field: when that is gone
# A mark is how such a member looks in a document's text, where it can be found without parsing.
OURS_MARK = b'"_rlj":null'
EXPIRES_MARK = b'"_rlj_expires":'
FIELD_EXPIRES_MARK = b'"_rlj_expires:'
ANY_EXPIRES_MARK = b'"_rlj_expires'
COPY, TEXT_COPY = "~", "~~"  # after a field's name
COPY_MARK, TEXT_COPY_MARK = (f'{ending}":'.encode() for ending in (COPY, TEXT_COPY))

_SMALL_PAGE = 32  # documents. A page of more keeps them, since splitting it would copy each
_AS_TEXT = (
    os.PathLike,
    pydantic.AnyUrl,
    ipaddress.IPv4Address,
    ipaddress.IPv6Address,
    ipaddress.IPv4Network,
    ipaddress.IPv6Network,
)
_LISTS = (list, tuple, set, frozenset, deque)
_CONTAINERS = (dict, *_LISTS)
_STORED_AS_NUMBERS = (Decimal, date, timedelta)
_TEXT_OF = attrgetter("text")
_ABSENT = repeat(object())
_FLOAT32 = struct.Struct("f")
_LARGEST_FLOAT32 = 3.4028235e38
_NO_OFFSET = timedelta(0)
_YEAR_2100 = 4_102_444_800  # until then, a double holds a timestamp's microseconds


def _to_encodable(value: Any) -> Any:
    """Turn a value that msgspec cannot encode into one that it can, or raise TypeError."""
    if isinstance(value, kinds.SECRETS):
        return value.get_secret_value()
    if isinstance(value, _AS_TEXT):
        return str(value)
    if isinstance(value, deque):
        return list(value)
    if isinstance(value, datetime):  # a subclass, such as pendulum's
        return value.isoformat()
    for base in (str, int, float, Decimal):
        if isinstance(value, base):
            return base(value)
    raise TypeError(f"JSON has no form for a {type(value).__name__}")


dumps = msgspec.json.Encoder(enc_hook=_to_encodable).encode
loads = msgspec.json.Decoder().decode


def is_serializable(value: Any) -> bool:
    """Tell whether `dumps` can write a value."""
    try:
        dumps(value)
    except (TypeError, ValueError):
        return False
    return True


def make_serializable(value: Any, as_json: Any) -> Any:
    """Return a value with each part that `dumps` cannot write taken from `as_json`, pydantic's JSON form of it."""
    if is_serializable(value):
        return value
    if isinstance(value, dict) and isinstance(as_json, dict):
        return dict(zip(as_json, map(make_serializable, value.values(), as_json.values()), strict=True))
    if isinstance(value, list | tuple | deque) and isinstance(as_json, list):
        return list(map(make_serializable, value, as_json))
    return as_json


class Doc:
    """A stored row: its text and, on demand, its exact values."""

    __slots__ = ("_data", "clears_ttl", "text")

    def __init__(self, text: bytes, data: Data | None = None) -> None:
        self.text = text
        self.clears_ttl = False  # writing it must also clear the key's time to live, whoever set that
        self._data = data

    @property
    def data(self) -> Data:
        """Return the row's exact values, which are parsed on first use."""
        if self._data is None:
            try:
                self._data = exact_values(self.text)
            except ValueError:  # a damaged row can still be replaced or deleted
                self._data = {}
        return self._data

    @property
    def deadline(self) -> int | None:
        """Return the server time, in milliseconds, at which the row expires, or None if it does not."""
        return self.data.get(EXPIRES) if EXPIRES_MARK in self.text else None

    def has_expired(self, now: int) -> bool:
        """Tell whether the row's time to live has run out. `now` is the server's time, in milliseconds."""
        deadline = self.deadline
        if not deadline:
            return False
        return deadline <= now

    @property
    def field_deadlines(self) -> dict[str, int]:
        """Return the server time, in milliseconds, at which each expiring field is gone."""
        if FIELD_EXPIRES_MARK not in self.text:
            return {}
        members = self.data.items()
        return {name.removeprefix(FIELD_EXPIRES): at for name, at in members if name.startswith(FIELD_EXPIRES)}


class _Page(bytes):
    """A page that keeps its separate documents, so that it need not be split again."""

    texts: list[bytes]


def join_page(texts: list[bytes]) -> bytes:
    """Join documents into a page: one a line, with commas between, so that in brackets they are a JSON array."""
    page = b",\n".join(texts)
    if len(texts) > _SMALL_PAGE:
        page = _Page(page)
        page.texts = texts
    return page


def texts_of(page: bytes) -> list[bytes]:
    """Split a page into its documents. This undoes `join_page`."""
    if isinstance(page, _Page):
        return page.texts
    return page.split(b",\n") if page else []


def page_of(docs: Iterable[Doc]) -> bytes:
    return join_page([*map(_TEXT_OF, docs)])


def with_field_deadlines(doc: Doc, deadlines: Mapping[str, int]) -> Doc:
    """Return the document with only these fields' times of expiry, leaving out fields that have no value."""
    raw = {name: value for name, value in loads(doc.text).items() if not name.startswith(FIELD_EXPIRES)}
    last = {EXPIRES: raw.pop(EXPIRES)} if EXPIRES in raw else {}  # the order in which lua/search/hashes.lua gives them
    timed = {FIELD_EXPIRES + name: deadlines[name] for name in raw if name in deadlines and raw[name] is not None}
    return Doc(dumps(raw | timed | last))


def field_of(member: str) -> str:
    """Return the field that a member is, or is the copy or the deadline of."""
    return member.removeprefix(FIELD_EXPIRES).rstrip(COPY)


def without_fields(doc: Doc, names: Collection[str]) -> Doc:
    """Return the document as it is once these fields have expired."""
    members = loads(doc.text).items()
    return Doc(dumps({member: value for member, value in members if field_of(member) not in names}))


def without_expiring_fields(doc: Doc) -> Doc:
    """Return the document less the fields that will expire, for comparing two readings of a row."""
    return without_fields(doc, doc.field_deadlines) if doc.data else doc


def exact_values(text: bytes) -> Data:
    """Parse a document, putting each exact copy in place of its rounded value. Raise ValueError if it is damaged."""
    data = loads(text)
    if not isinstance(data, dict):
        raise ValueError("it is not a JSON object")
    if COPY_MARK in text:
        for name in [name for name in data if name.endswith(COPY) and name.rstrip(COPY) in data]:
            copy = data.pop(name)
            data[name.rstrip(COPY)] = loads(copy) if name.endswith(TEXT_COPY) else copy
    return data


def changed_members(old: Doc, new: Doc) -> set[str]:
    """Name the members whose exact values differ, or that only one of the documents has."""
    before, after = old.data, exact_values(new.text)
    old_values = map(before.get, after, _ABSENT)  # iterators, so that the loop runs in C
    is_changed = map(ne, old_values, after.values())
    changed = set(compress(after, is_changed))
    return changed if before.keys() == after.keys() else changed | (before.keys() - after.keys())


def has_copy(raw: Data, name: str) -> bool:
    return name + COPY in raw or name + TEXT_COPY in raw


def is_bookkeeping(name: str) -> bool:
    """Tell whether a member of a document is the library's own, and not a field."""
    return name in (OURS, EXPIRES) or name.endswith(COPY) or name.startswith(FIELD_EXPIRES)


def fields_in(doc: Doc) -> Data:
    """Return a row's values, without those that say who wrote it and when it expires."""
    return {name: value for name, value in exact_values(doc.text).items() if not is_bookkeeping(name)}


def shared_form(data: Data, names: list[str], untyped: Container[str] = ()) -> Data:
    """Return `data` in redis-om's form, with exact copies of what that rounds. Only fields in `names` can need one.

    In an `untyped` field a number alone would not tell that it was a Decimal or a date.
    """
    shared = data.copy()
    for name in names:
        value = data.get(name)
        cls = value.__class__
        if (cls is int and -(2**63) <= value < 2**63) or value is None:  # type: ignore[operator]
            continue
        rounding = _ROUNDINGS.get(cls)
        if not rounding and isinstance(value, _CONTAINERS):
            lost: set[str] = set()
            shared[name] = _rounded_tree(value, lost)
            if "number" in lost:
                shared[name + TEXT_COPY] = dumps(value).decode()
            elif lost:
                shared[name + COPY] = value
        else:
            shared[name], exact = (rounding or _rounded)(value)
            if exact and name not in untyped:
                continue
            if isinstance(value, _STORED_AS_NUMBERS):
                shared[name + COPY] = value
            elif not exact:  # a number, which RedisJSON would change in the copy too
                shared[name + TEXT_COPY] = dumps(value).decode()
    shared[OURS] = None
    return shared


def document_in_form(data: Data, form: DocumentForm) -> Doc:
    """Return the document that holds these exact values in a form."""
    return Doc(dumps(data if form == "exact" else shared_form(data, list(data))), data)


def _rounded_tree(value: Any, lost: set[str]) -> Any:
    """Return a list or a dict as redis-om stores it. Add "number" to `lost` if digits go, and "type" if a type does."""
    if isinstance(value, dict):
        return {key: _rounded_tree(item, lost) for key, item in value.items()}
    if isinstance(value, _LISTS):
        if _may_be_packed(value):
            lost.add("number")
        return [_rounded_tree(item, lost) for item in value]
    rounded, exact = _rounded(value)
    if isinstance(value, _STORED_AS_NUMBERS):
        lost.add("type")  # in a union, the number might be read as another member
    elif not exact:
        lost.add("number")
    return rounded


def _may_be_packed(items: Any) -> bool:
    """Tell whether RedisJSON might store a list of numbers in a narrow type, and so print them inexactly.

    RedisJSON 8.8 keeps an array of floats in 16 or 32 bits where they fit, and prints 299.75 as 299.8.
    """
    may_lose_digits = False
    for item in map(kinds.unwrap, items):
        if not isinstance(item, int | float) or not abs(item) < _LARGEST_FLOAT32:
            return False
        if isinstance(item, float):
            if _FLOAT32.unpack(_FLOAT32.pack(item))[0] != item:
                return False
            may_lose_digits = may_lose_digits or float(f"{item:.2g}") != item  # the narrowest type keeps two digits
    return may_lose_digits


def _rounded_decimal(value: Decimal) -> tuple[Any, bool]:
    text = str(value)
    if "." in text and _is_parsed_exactly(text):
        return float(text), text[-1] != "0"
    if "." not in text and "E" not in text and len(text) < 19 and value.is_finite():
        return int(text), text != "-0"
    return _finite(float(value)), _is_parsed_exactly(text) and text[-1] != "0"


def _rounded_int(value: int) -> tuple[Any, bool]:
    return (value, True) if -(2**63) <= value < 2**63 else (_finite(kinds.as_double(value)), False)


def _rounded_datetime(value: datetime) -> tuple[Any, bool]:
    if value.utcoffset() == _NO_OFFSET:
        seconds = kinds.unix_seconds(value if value.__class__ is datetime else kinds.DATETIME.plain(value))
        return seconds, 0 <= seconds < _YEAR_2100
    return kinds.unix_seconds(kinds.DATETIME.plain(value)), False


# What `_rounded` does for each type. A datetime is a date too, so it comes first.
_ROUNDINGS: dict[type, Callable[[Any], tuple[Any, bool]]] = {
    Decimal: _rounded_decimal,
    int: _rounded_int,
    float: lambda value: (value, _is_parsed_exactly(repr(value))),
    str: lambda value: (value if value.__class__ is str else kinds.unwrap(value), True),
    datetime: _rounded_datetime,
    date: lambda value: (kinds.midnight_seconds(value), value.year >= 1970),
    timedelta: lambda value: (value.total_seconds(), not value.microseconds and 0 <= value.days < 10_000),
}


def _rounded(value: Any) -> tuple[Any, bool]:
    """Return the value as redis-om stores it, and whether RedisJSON gives that back with nothing lost."""
    if rounding := _ROUNDINGS.get(value.__class__):
        return rounding(value)
    for base, rounding in _ROUNDINGS.items():
        if isinstance(value, base):
            return rounding(value)
    bare = kinds.unwrap(value)
    return (value, True) if bare is value else _rounded(bare)


def _is_parsed_exactly(number: str) -> bool:
    """Tell whether RedisJSON parses a number exactly. It can be a digit off beyond fifteen, or with an exponent."""
    return len(number) <= 16 and "e" not in number and "E" not in number


def _finite(number: float) -> float:
    """Return the number, or the largest float of its sign in place of an infinity."""
    return number if isfinite(number) else max(-sys.float_info.max, min(number, sys.float_info.max))
