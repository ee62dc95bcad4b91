"""Compares the rows that were stored with what the source holds, so that no value is changed unreported.

The comparison goes by the value that Redis gave back, and never through the conversion that made it.
"""

import json
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from rlj_om.importer import text_types
from rlj_om.importer.design import FieldDesign, ModelDesign
from rlj_om.importer.source import SourceError

Comparison = Callable[[Any, Any], bool]  # of a value in the source with the one that was stored
_DATE_OR_TIME = re.compile(
    r"(?P<day>\d{4}-\d\d-\d\d)?[ T]?(?:(?P<minute>\d\d:\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?(?P<offset>Z|[-+].+)?)?"
)


class CopyVerifier:
    """Counts, for each column of one table, the values that were not stored as the source has them."""

    def __init__(self, design: ModelDesign, compares_times_as_text: bool) -> None:
        self.design, self.compares_times_as_text = design, compares_times_as_text
        self.counts: Counter[FieldDesign] = Counter()
        self.examples: dict[FieldDesign, str] = {}

    def compare(self, source_rows: Sequence[Sequence[Any]], stored_rows: Sequence[Any]) -> None:
        """Compare a batch of the source's rows with the models that were read back for them."""
        if any(row is None for row in stored_rows):
            raise self._lost_rows()
        for item, source_values in zip(self.design.fields, zip(*source_rows, strict=True), strict=True):
            agrees = _comparison_for(item.type.annotation)
            for source, row in zip(source_values, stored_rows, strict=True):
                stored = getattr(row, item.name)
                if self.compares_times_as_text and isinstance(stored, date | time):
                    stored = str(stored)  # as a statement sees it
                if not agrees(source, stored):
                    self.counts[item] += 1
                    self.examples.setdefault(item, f"{reprlib.repr(source)} is now {reprlib.repr(stored)}")

    def compare_count(self, stored: int) -> None:
        """Raise SourceError unless Redis holds as many rows as the source."""
        if stored != self.design.contents.rows:
            raise self._lost_rows()

    def differences(self) -> list[str]:
        """Return a line of the report for each column that has changed values."""
        return [
            f"{self.design.table.name}.{item.column}: the exact form of {count:,} of its values. {self.examples[item]}."
            for item, count in self.counts.items()
        ]

    def _lost_rows(self) -> SourceError:
        """Return the error for a table that has more or fewer rows in Redis than in the source."""
        return SourceError(
            f"Redis does not hold the {self.design.contents.rows:,} rows that {self.design.table.name} had, so the "
            "import is undone. Check that nothing else changes either of them, and that Redis evicts no keys."
        )


def _comparison_for(annotation: str) -> Comparison:
    """Return the function that compares values for a field with this annotation."""
    agrees = _same_json if re.match(r"(list\[)*Any\b", annotation) else _same
    if annotation.startswith("list["):
        return lambda text, stored: _same_items(agrees, text and text_types.array_items(text), stored)
    return agrees


def _same(source: Any, stored: Any) -> bool:
    """Say whether a single value from the source equals the stored one, which may be of another type."""
    if type(source) is type(stored):
        return bool(source == stored)
    if isinstance(source, str):
        return _text_matches(stored, source)
    if isinstance(source, float) and isinstance(stored, Decimal):
        return Decimal(repr(source)) == stored
    return bool(source == stored)


def _text_matches(stored: Any, text: str) -> bool:
    """Say whether the source's text stands for exactly the stored value."""
    match stored:
        case bool():
            return text_types.TRUTHS.get(text) is stored
        case int() | Decimal():
            return Decimal(text) == stored
        case float():
            return float(text) == stored
        case datetime() | date() | time():
            return _time_parts(text) == _time_parts(stored.isoformat())
        case timedelta():
            return text_types.microseconds(text) == stored // timedelta(microseconds=1)
        case UUID():
            return text.lower() == str(stored)
        case bytes():
            return text == f"\\x{stored.hex()}"
    return False


def _same_items(agrees: Comparison, texts: Any, stored: Any) -> bool:
    """Say whether nested lists have the same shape, and each pair of their items agrees."""
    if not isinstance(texts, list):
        return agrees(texts, stored)
    is_as_long = isinstance(stored, list) and len(texts) == len(stored)
    return is_as_long and all(_same_items(agrees, *pair) for pair in zip(texts, stored, strict=True))


def _time_parts(text: str) -> tuple[Any, ...] | None:
    """Split a date or a time into day, minute, second and offset, in one spelling. Return None for other text."""
    found = _DATE_OR_TIME.fullmatch(text)
    if not found:
        return None
    offset = found["offset"] and found["offset"].replace("Z", "+00").replace(":", "").ljust(7, "0")
    return found["day"], found["minute"], Decimal(found["second"] or 0), offset


def _same_json(source: Any, stored: Any) -> bool:
    """Say whether JSON from the source, as text or decoded, equals the stored value to the last digit."""
    if stored is None or source is None:  # JSON's null is not SQL's NULL, but a field has only None for both
        return source is stored
    if source == stored and not isinstance(source, str):  # a driver decoded it
        return True
    try:
        return bool(json.loads(source, parse_float=Decimal) == json.loads(json.dumps(stored), parse_float=Decimal))
    except (ValueError, TypeError):
        return bool(source == stored)
