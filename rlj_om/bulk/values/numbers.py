"""Numbers as people write them: 1234.5, 1,234.50, 1.234,50, 1 234,5, $12, $(12.50), 12.50-, 12,- kr, $-."""

import math
import re
from collections.abc import Callable
from typing import Any

from rlj_om.bulk.values import currencies
from rlj_om.bulk.values.conventions import Conventions
from rlj_om.schema.values import kinds

_DASHES = ("-", "−", "–", "—")
_MINUSES = ("-", "−", "–")
_NO_CENTS = re.compile(r"(?<=\d[.,])[-−–—]{1,2}$")  # 12,- is twelve, not minus twelve
_PADDED_DASH = re.compile(r" *- {3,5}")  # Excel keeps the width of the decimals and of a bracket
_DIRECTION_MARKS = str.maketrans("", "", "\u200e\u200f\u061c")  # of right-to-left locales
_WITH_DECIMAL_POINT = ("", "$", "£")  # beside another sign, 1.234 is as likely to be over a thousand
_GAPS = " '’\u00a0\u2009\u202f"


def _pattern(mark: str, other: str) -> re.Pattern[str]:
    """Return the pattern for unsigned numbers with this decimal mark, whose digits `other` may group.

    Its groups are the whole part, the fraction and the exponent.
    """
    # Digits are grouped in threes, or as in India's 12,34,567.
    grouped = rf"[1-9]\d{{0,2}}(?:[{other}{_GAPS}]\d{{3}})+|[1-9]\d?(?:[{other}]\d\d)+[{other}]\d{{3}}"
    return re.compile(rf"(?=[{mark}]?\d)({grouped}|\d*)(?:[{mark}](\d*))?([eE][-+]?\d{{1,6}})?", re.ASCII)


_PATTERNS = {"point": _pattern(".", ","), "comma": _pattern(",", ".")}
_PLAIN = re.compile(r"-?\d+\.(?:\d\d?|\d{4,})", re.ASCII)


def is_accounting_zero(cell: str) -> bool:
    """Return whether a cell is the zero of Excel's Accounting format, a dash that only its spaces tell apart."""
    return bool(_PADDED_DASH.fullmatch(cell))


def _without_currency(text: str) -> tuple[str, str]:
    """Return the text less a currency sign that stands before or after its digits, and that sign."""
    text = text.translate(_DIRECTION_MARKS)
    found = currencies.SIGN.search(text)
    if found:
        before, after = text[: found.start()], text[found.end() :]
        if not (re.search(r"\d", before) and re.search(r"\d", after)):
            return (before + after).strip(), currencies.normalized(found[0])
    return text.strip(), ""


def _without_signs(text: str) -> tuple[str, str]:
    """Return the digits of an amount, and a + or a - for each sign or pair of brackets around them."""
    signs = ""
    if text.startswith("(") and text.endswith(")"):
        text, signs = text[1:-1].strip(), "-"
    if text.startswith(("+", *_MINUSES)):
        text, signs = text[1:].lstrip(), signs + ("+" if text[0] == "+" else "-")
    text = _NO_CENTS.sub("", text)
    if text.endswith(_MINUSES):
        text, signs = text[:-1].rstrip(), signs + "-"
    return text, signs


def _possible_readings(text: str) -> tuple[dict[str, str], str]:
    """Return the number in plain form, for each decimal mark under which the text is one, and its currency."""
    amount, currency = _without_currency(text)
    digits, signs = _without_signs("0" if currency and amount in _DASHES else amount)
    if len(signs) > 1:
        return {}, currency
    readings = {}
    for mark, pattern in _PATTERNS.items():
        if found := pattern.fullmatch(digits):
            whole, fraction = re.sub(r"\D", "", found[1]) or "0", f".{found[2]}" if found[2] else ""
            readings[mark] = signs.strip("+") + whole + fraction + (found[3] or "")
    return readings, currency


def _decimal_mark_shown_by(text: str) -> str | None:
    """Return "point" or "comma" if the text is a number under only that decimal mark, or else None."""
    readings = {} if text.isdigit() else _possible_readings(text)[0]
    return next(iter(readings)) if len(readings) == 1 else None


def parser(kind: kinds.Kind, conventions: Conventions) -> Callable[[str], Any]:
    """Return a function that parses one column's numbers, and refuses ambiguous ones and mixed currencies."""
    convert: Callable[[str], Any] = str  # a Decimal keeps its text
    if kind is kinds.INT:
        convert = _to_int
    elif kind is kinds.FLOAT:
        convert = _to_float
    digits = int if kind is kinds.INT else convert
    given: str | None = conventions.options.decimal
    zeros, column_currencies = frozenset(conventions.options.zeros), set[str]()

    def parse(text: str) -> Any:
        """Return the number that a cell's text stands for, or raise ValueError with a remedy."""
        if text in zeros:
            return digits("0")
        if text.isdigit() and text.isascii():
            return digits(text)
        if given != "comma" and _PLAIN.fullmatch(text):
            return convert(text)
        readings, currency = _possible_readings(text)
        if text in _DASHES:
            raise ValueError(f"{text!r} is not a number. Give --zero {text!r} if it is 0, or --null {text!r} if none.")
        if not readings:
            raise ValueError(f"{text!r} is not a number. Correct it, remove the row, or give --null {text!r}.")
        if currency:
            column_currencies.add(currency)
        if len(column_currencies) > 1:
            raise ValueError(f"The column mixes {' and '.join(sorted(column_currencies))}. Convert it to one currency.")
        if given and given not in readings:
            raise ValueError(f"{text!r} is not a number with a decimal {given}, as --decimal has it.")
        if given or len(set(readings.values())) == 1:
            return convert(readings[given or next(iter(readings))])
        # The text, such as 1.234, is a different number under each mark, so the rest of the file must decide.
        marks = conventions.shown_by_file(kinds.NUMBERS, _decimal_mark_shown_by)
        point_is_usual = conventions.point_is_usual and currency in _WITH_DECIMAL_POINT
        if not marks and point_is_usual and "." in text and kind is not kinds.INT:
            marks = {"point"}
        if len(marks) != 1:
            raise ValueError(
                f"{text!r} is ambiguous. Give --decimal point if it is {readings['point']}, "
                f"or --decimal comma if it is {readings['comma']}."
            )
        return convert(readings[next(iter(marks))])

    return parse


def _to_float(number: str) -> float:
    """Convert a number in plain form to a float, and refuse one that is too large."""
    if math.isinf(value := float(number)):  # JSON would make it null
        raise ValueError(f"{number} is too large for a float. Correct it, or make the field a Decimal.")
    return value


def _to_int(number: str) -> int:
    """Convert a number in plain form to an int, and refuse one that has a fraction or an exponent."""
    whole, _, fraction = number.partition(".")
    if "e" in number.lower():
        raise ValueError(f"{number} has an exponent, so a spreadsheet may have rounded it. Write all its digits.")
    if fraction.strip("0"):
        raise ValueError(f"{number} is not a whole number.")
    return int(whole)
