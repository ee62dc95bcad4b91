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


def parse_time_of_day(text: str) -> str:
    """Return a time of day, such as `3:30 PM`, in ISO 8601, or raise ValueError."""
    found = _CLOCK.fullmatch(text)
    if not found or (found[4] and not 1 <= int(found[1]) <= 12):
        raise ValueError(f"{text!r} is not a time. Write it as 15:30, 15:30:00+02:00 or 3:30 PM.")
    hour, minute, second, half, utc, zone, zone_minutes = found.groups()
    hours = int(hour)
    if half:
        hours = hours % 12 + (12 if half.lower() == "p" else 0)
    offset = "Z" if utc else ""
    if zone:
        offset = f"{zone}:{zone_minutes or '00'}"
    return f"{hours:02}:{minute}:{(second or '00').replace(',', '.')}{offset}"


def _order_shown_by(text: str) -> str | None:
    """Return "day" or "month" if only that can come first in a date such as 25/12/2026, or else None."""
    found = _YEAR_LAST.match(text)
    if not found or (int(found[1]) > 12) == (int(found[3]) > 12):
        return None
    return "day" if int(found[1]) > 12 else "month"


def parser(conventions: Conventions) -> Callable[[str], str]:
    """Return a function that turns a written date, with or without a time, into ISO 8601."""
    given = conventions.options.date_format

    @lru_cache(maxsize=4096)
    def day(text: str) -> str:
        if not given:
            return _parse_day(text, conventions).isoformat()
        return datetime.strptime(text, given).date().isoformat()

    def parse(text: str) -> str:
        """Return a date in ISO 8601, parsing its day and its time apart unless the stated format covers both."""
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
        return f"{start}T{parse_time_of_day(time[0])}" if time else start

    return parse


def _parse_day(text: str, conventions: Conventions) -> date:
    """Parse a date that has no time and no stated format, or raise ValueError with a remedy."""
    if found := _YEAR_FIRST.fullmatch(text):
        return _calendar_day(text, year=found[1], month=found[3] or found[5], day=found[4] or found[6])
    if found := _YEAR_LAST.fullmatch(text):
        first, _, second, year = found.groups()
        if _is_day_first(found, conventions):
            return _calendar_day(text, year=year, month=second, day=first)
        return _calendar_day(text, year=year, month=first, day=second)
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


def _is_day_first(found: re.Match[str], conventions: Conventions) -> bool:
    """Return whether a date such as 03/04/2026 starts with its day, or raise ValueError if the file does not show."""
    text = found[0]
    first, mark, second, year = found.groups()
    own_order = _order_shown_by(text)
    file_orders = conventions.shown_by_file((kinds.DATE, kinds.DATETIME), _order_shown_by)
    if not file_orders and (mark == "." or int(first) == int(second) or int(first) > 12):
        file_orders = {"day"}  # with dots, the day is first
    has_short_year = len(year) == 2
    contradicts_file = own_order is not None and own_order not in file_orders
    if has_short_year or len(file_orders) != 1 or contradicts_file:
        year_code = "%y" if has_short_year else "%Y"
        reason = ", as the file has dates in both orders" if own_order and not has_short_year else ""
        raise ValueError(
            f"{text!r} is ambiguous{reason}. Give --date-format %d{mark}%m{mark}{year_code} if the day is first, "
            f"or %m{mark}%d{mark}{year_code} if the month is."
        )
    return "day" in file_orders


def _calendar_day(text: str, year: str, month: str, day: str) -> date:
    """Return the date with these parts, or raise a ValueError that quotes the text which they came from."""
    try:
        return date(int(year), int(month), int(day))
    except ValueError:
        raise ValueError(f"{text!r} is not a day in the calendar.") from None
