"""Dates and times as people write them, turned into ISO 8601 for pydantic."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime
from functools import lru_cache

from rlj_om.bulk.values.conventions import Conventions
from rlj_om.schema.values import kinds

_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[-+]\d\d:\d\d)?)?")
_CLOCK = re.compile(
    r"(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*(?:([ap])\.?m\.?)?\s*(?:(z|utc|gmt)|([-+]\d\d)(?::?(\d\d))?)?", re.I
)
_TIME_STARTS = re.compile(r"(?:,?\s+|(?<=\d)T)(?=\d\d?:\d\d)")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)")
_YEAR_FIRST = re.compile(r"(\d{4})(?:([-/.])(\d\d?)\2(\d\d?)|(\d\d)(\d\d))")
_WITH_NAMES = [f"{day}{form} %Y" for m in ("%b", "%B") for form in (f"%d {m}", f"{m} %d") for day in ("", "%a ", "%A ")]


def clock(text: str) -> str:
    found = _CLOCK.fullmatch(text)
    if not found or (found[4] and not 1 <= int(found[1]) <= 12):
        raise ValueError(f"{text!r} is not a time. Write it as 15:30, 15:30:00+02:00 or 3:30 PM.")
    hour, minute, second, half, utc, zone, zone_minutes = found.groups()
    hours = int(hour) % 12 + 12 * (half.lower() == "p") if half else int(hour)
    offset = "Z" if utc else f"{zone}:{zone_minutes or '00'}" if zone else ""
    return f"{hours:02}:{minute}:{(second or '00').replace(',', '.')}{offset}"


def _evidence(text: str) -> str | None:
    found = _YEAR_LAST.match(text)
    if not found or (int(found[1]) > 12) == (int(found[3]) > 12):
        return None
    return "day" if int(found[1]) > 12 else "month"


def parser(conventions: Conventions) -> Callable[[str], str]:
    given = conventions.given.date_format

    @lru_cache(maxsize=4096)
    def day(text: str) -> str:
        if not given:
            return _day(text, conventions).isoformat()
        return datetime.strptime(text, given).date().isoformat()

    def parse(text: str) -> str:
        if _ISO.fullmatch(text):
            return text
        first, *time = _TIME_STARTS.split(text, 1)
        try:
            if given and re.search("%[HIc]", given):
                return datetime.strptime(text, given).isoformat()
            start = first if _ISO.fullmatch(first) else day(first)
        except (ValueError, re.error):
            if given:
                raise ValueError(f"{text!r} is not a date in the form {given}, which --date-format gives.") from None
            raise
        return f"{start}T{clock(time[0])}" if time else start

    return parse


def _day(text: str, conventions: Conventions) -> date:
    parts = None
    if found := _YEAR_FIRST.fullmatch(text):
        parts = [found[1], found[3] or found[5], found[4] or found[6]]
    elif found := _YEAR_LAST.fullmatch(text):
        a, mark, b, year = found.groups()
        own = _evidence(text)
        orders = conventions.shown((kinds.DATE, kinds.DATETIME), _evidence)
        if not orders and (mark == "." or int(a) == int(b) or int(a) > 12):  # with dots, the day is first
            orders = {"day"}
        if len(year) == 2 or len(orders) != 1 or (own and own not in orders):
            y = "%y" if len(year) == 2 else "%Y"
            raise ValueError(
                f"{text!r} is ambiguous{', as the file has dates in both orders' if own and y == '%Y' else ''}. "
                f"Give --date-format %d{mark}%m{mark}{y} if the day is first, or %m{mark}%d{mark}{y} if the month is."
            )
        parts = [year, b, a] if "day" in orders else [year, a, b]
    if parts:
        with suppress(ValueError):
            return date(*map(int, parts))
        raise ValueError(f"{text!r} is not a day in the calendar.")
    if re.fullmatch(r"-?\d+([.,]\d+)?", text):
        raise ValueError(
            f"{text!r} is not a date; it may be a spreadsheet's count of days, or a timestamp. Format the column as "
            "dates and save it again, or for Unix time give --time-unit s or ms."
        )
    words = " ".join(re.split(r"[-\s,./]+", re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", text)))
    for form in _WITH_NAMES:
        with suppress(ValueError):
            return datetime.strptime(words, form).date()
    raise ValueError(
        f"{text!r} is not a date in a known form. Write it as 2026-03-04, or give its form, as in --date-format "
        f"%d-%b-%y. If it stands for no value, give --null {text!r}."
    )
