"""Numbers in columns of dates, times and durations, whose unit a file does not state."""

import re
from collections.abc import Callable
from datetime import timedelta
from decimal import Decimal

import msgspec

from rlj_om.bulk.values.conventions import Conventions
from rlj_om.schema.values import kinds

KINDS = (kinds.DATETIME, kinds.DATE, kinds.TIME, kinds.TIMEDELTA)
NUMBER = re.compile(r"-?\d{1,25}(\.\d+)?([eE][-+]?\d\d?)?", re.ASCII)

_MICROSECONDS = {"s": Decimal(10**6), "ms": Decimal(1000), "us": Decimal(1), "ns": Decimal("0.001")}
_YEAR_1900, _YEAR_2100 = -2_208_988_800, 4_102_444_800
_DAY_MS = 86_400_000


def _is_seconds(text: str) -> bool:
    """Return whether a Unix timestamp can safely be taken for seconds.

    In any smaller unit, such a number would be within weeks of 1970, and not at midnight.
    """
    return bool(NUMBER.fullmatch(text) and _YEAR_1900 <= float(text) < _YEAR_2100 and float(text) % _DAY_MS)


def parser(kind: kinds.Kind, name: str, conventions: Conventions) -> Callable[[str], str]:
    """Return a function that turns a number's text into ISO 8601, and refuses one whose unit is not clear."""

    def parse(text: str) -> str:
        """Turn a number of time units into ISO 8601. With no unit given, it must plainly be seconds."""
        unit = conventions.options.time_unit
        if not NUMBER.fullmatch(text):
            raise ValueError(f"{text} is out of range.")
        if not unit and float(text):
            is_moment = kind in (kinds.DATETIME, kinds.DATE) and _YEAR_1900 <= float(text) < _YEAR_2100
            if not (is_moment and (_is_seconds(text) or conventions.most_values_pass(name, _is_seconds))):
                raise ValueError(f"{text} could be seconds or milliseconds. Give --time-unit s, ms, us or ns.")
        try:
            span = timedelta(microseconds=round(Decimal(text) * _MICROSECONDS[unit or "s"]))
            return _to_iso_8601(kind, span)
        except OverflowError:
            raise ValueError(f"{text} is out of range with --time-unit {unit}.") from None

    return parse


def _to_iso_8601(kind: kinds.Kind, span: timedelta) -> str:
    """Return a duration, or the date or time that lies so long after 1970 began, in ISO 8601."""
    if kind is kinds.TIMEDELTA:
        return str(msgspec.to_builtins(span))
    if kind is kinds.TIME and span.days:
        raise OverflowError
    moment = kinds.EPOCH + span
    return (moment.time() if kind is kinds.TIME else moment).isoformat()
