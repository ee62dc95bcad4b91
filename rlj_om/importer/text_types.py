"""The types for values that a server sends as its own text. Each reads the text exactly, or raises ValueError.

A driver's decoding is not used, since it rounds digits, wraps times and guesses at months without a word.
"""

import json
import re
from collections.abc import Callable
from datetime import timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from rlj_om.importer import types
from rlj_om.importer.types import ValueType
from rlj_om.schema.documents.codec import MAX_NESTING

_DURATION = re.compile(r"(?:(?P<days>[-+]?\d+) days? ?)?(?:(?P<sign>[-+]?)(?P<clock>\d+:\d\d:\d\d(?:\.\d{1,6})?))?")
_ARRAY_ITEM = re.compile(r'"(?P<quoted>(?:[^"\\]|\\.)*)"|[^{},]+|[{}]', re.DOTALL)
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")


def _from_text(result: ValueType, parse: Callable[[str], Any]) -> ValueType:
    """Return a type that parses the server's text, and then checks the value as `result` does."""

    def convert(value: Any) -> Any:
        try:
            return result.convert(parse(str(value)))
        except (ArithmeticError, LookupError, RecursionError):
            raise ValueError(value) from None

    return ValueType(result.annotation, convert, result.indexable)


def _or_not_finite(number: ValueType) -> ValueType:
    """Return a number type that also keeps NaN and the infinities, as words, since a number field refuses them."""
    annotation = f"{number.annotation} | {types.one_of(_NOT_FINITE).annotation}"
    return ValueType(annotation, lambda text: text if text in _NOT_FINITE else number.convert(text), indexable=False)


def microseconds(text: str) -> int:
    """Read a span of days and a clock time as microseconds. Months have no fixed length, so they are refused."""
    found = _DURATION.fullmatch(text)
    if not found:
        raise ValueError(text)
    hours, minutes, seconds = (found["clock"] or "0:0:0").split(":")
    clock = (int(hours) * 60 + int(minutes)) * 60_000_000 + int(Decimal(seconds) * 1_000_000)
    return int(found["days"] or 0) * 86_400_000_000 + (-clock if found["sign"] == "-" else clock)


def array_items(text: str) -> list[Any]:
    """Split one of PostgreSQL's arrays into nested lists of its items' text, with None for NULL."""

    def as_json(found: re.Match[str]) -> str:
        if found["quoted"] is not None:
            return json.dumps(re.sub(r"\\(.)", r"\1", found["quoted"], flags=re.DOTALL))
        return {"{": "[", "}": "]", "NULL": "null"}.get(found[0]) or json.dumps(found[0])

    if not text.startswith("{"):  # as in [0:1]={a,b}, whose bounds a list has no place for
        raise ValueError(text)
    items: list[Any] = json.loads(_ARRAY_ITEM.sub(as_json, text))
    return items


def arrays_of(item: ValueType) -> list[ValueType]:
    """Return the types for an array, best first. PostgreSQL lets any array have NULLs and several dimensions."""
    present = ValueType(item.annotation, lambda text: item.convert(types.STR.convert(text)))
    optional = ValueType(f"{item.annotation} | None", lambda text: None if text is None else present.convert(text))
    flat = [types.list_of(present), types.list_of(optional)]
    return [_from_text(shape, array_items) for shape in (*flat, *map(types.list_of, flat))]


def _exact_float(text: str) -> float:
    """Read a JSON number as a float, or raise ValueError if that would lose digits."""
    number = float(text)
    if Decimal(repr(number)) != Decimal(text):
        raise ValueError(text)
    return number


def _distinct_members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a dict of a JSON object's members, or raise ValueError if a key is repeated."""
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("a key is repeated")
    return members


def _depth(value: Any) -> int:
    """Return how deeply lists and dicts are nested in a value."""
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _json(text: str) -> Any:
    """Decode JSON, or raise ValueError if a row could not hold it exactly."""
    value = json.loads(text, parse_float=_exact_float, object_pairs_hook=_distinct_members)
    if len(text) > MAX_NESTING and _depth(value) >= MAX_NESTING:
        raise ValueError("it is nested more deeply than a row may be")
    return value


def _hex(text: str) -> bytes:
    """Read bytes from PostgreSQL's hexadecimal form."""
    if not text.startswith("\\x"):
        raise ValueError(text)
    return bytes.fromhex(text[2:])


TRUTHS = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}

INT = _from_text(types.INT, int)
FLOAT = _from_text(types.FLOAT, float)
DECIMAL = _from_text(types.decimal(None), Decimal)
BOOL = _from_text(types.BOOL, lambda text: TRUTHS[text.lower()])
DURATION = _from_text(types.DURATION, lambda text: timedelta(microseconds=microseconds(text)))
UNIQUE_ID = _from_text(types.UNIQUE_ID, UUID)
JSON = _from_text(types.JSON, _json)
HEX_BYTES = _from_text(types.BYTES, _hex)
ANY_FLOAT = _or_not_finite(FLOAT)
ANY_DECIMAL = _or_not_finite(DECIMAL)
