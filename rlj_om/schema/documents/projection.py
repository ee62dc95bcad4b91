"""Parsing only some fields of a page of documents, which is several times faster than building models."""

from collections import deque
from collections.abc import Callable, Mapping
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache, partial
from itertools import repeat
from operator import attrgetter
from typing import Any

import msgspec

from rlj_om.schema.records.document import COPY_MARK
from rlj_om.schema.values import kinds


@lru_cache(maxsize=20_000)
def _day(seconds: float) -> date:
    """Return the date whose midnight in UTC is at these Unix seconds."""
    if seconds % 86_400:
        raise ValueError("it is not a midnight")
    day: date = kinds.DATE.plain(seconds)
    return day


def _duration(seconds: float) -> timedelta:
    """Return a duration of whole seconds. The rounding of any other is left to pydantic."""
    if seconds % 1:
        raise ValueError("it has a fraction of a second")
    return timedelta(0, seconds)


# redis-om's form has seconds for these.
_FROM_SECONDS: dict[type, Callable[[float], Any]] = {
    date: _day,
    datetime: partial(datetime.fromtimestamp, tz=UTC),
    timedelta: _duration,
}


def _convert_seconds(rows: list[Any], name: str, convert: Callable[[float], Any]) -> None:
    """Convert, in place, those of a field's values that are Unix seconds."""
    values = list(map(attrgetter(name), rows))
    if set(map(type, values)) == {float}:  # as is usual, so that no loop need run in Python
        deque(map(setattr, rows, repeat(name), map(convert, values)), maxlen=0)
        return
    for row, value in zip(rows, values, strict=True):
        if value.__class__ is float:
            setattr(row, name, convert(value))


def parser(
    fields: Mapping[str, tuple[Any, bool, Any]], copied: list[str], shared: bool
) -> Callable[[bytes], list[Any]]:
    """Return a function that parses a page of documents into light objects with only these fields.

    `fields` has each one's class, whether it may be None, and its default or NODEFAULT. The fields in `copied` may
    have exact copies, and `shared` is whether the documents are in redis-om's form.
    The function raises ValueError, OverflowError or OSError for a page that it cannot read as the model would.
    """
    time_converters = {
        name: _FROM_SECONDS[cls] for name, (cls, _, _) in fields.items() if shared and cls in _FROM_SECONDS
    }
    declared = []
    for name, (cls, nullable, default) in fields.items():
        annotation = cls | float if name in time_converters else cls
        declared.append((name, annotation | None if nullable else annotation, msgspec.field(default=default)))
    row = msgspec.defstruct("Row", declared, kw_only=True, gc=False)
    decode = msgspec.json.Decoder(list[row]).decode  # type: ignore[valid-type]
    # A copy follows its field, and of two equal keys the last wins.
    renames = [(b',"%b%b' % (name, COPY_MARK), b',"%b":' % name) for name in map(str.encode, copied)]

    def parse(page: bytes) -> list[Any]:
        for copy, field in renames if renames and COPY_MARK in page else ():
            page = page.replace(copy, field)
        rows: list[Any] = decode(b"[%b]" % page)
        for name, convert in time_converters.items():
            _convert_seconds(rows, name, convert)
        return rows

    return parse
