"""Turns the values that SQLite has worked out into those of a field, for a query that must miss no matching row.

They may be of another type than the field, or of none that is known, as those of `json_each` are. Finding too many rows
does no harm, since SQLite makes the comparison again.

Of a SqlType, `declared` is its column's type in SQLite, and `restore` turns SQLite's value into the field's. It has a
`key` function if SQLite's values do not compare rightly as they are (a Decimal is text there), and a `collation` if it
is text that ignores case. The kind "any" is that of a value whose type is not known.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from typing import Any

from rlj_om.statements import types
from rlj_om.statements.inference import affinity_of, has_affinity
from rlj_om.statements.pushdown.translate import PERHAPS_NUMBER, comparable
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import Expression
from rlj_om.statements.types import SqlType

_PLAIN_NUMBERS = (types.INT, types.FLOAT)
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,18}")


def can_convert(value_type: SqlType, operator: str, field_type: SqlType) -> bool:
    """Say whether values of one type may narrow a field of another. `field_values` checks the values themselves."""
    if value_type is field_type:
        return comparable(field_type) and not field_type.collation
    if value_type.key or value_type.kind not in ("any", "null", "int", "float", "text", "date"):
        return False
    if field_type in (*_PLAIN_NUMBERS, types.TEXT, types.DATE, types.DATETIME):
        return True
    # An Enum that ignores case would be equal to text that is none of its values.
    return operator == "=" and field_type.kind == "text" and not (field_type.collation and field_type.restore)


def makes_numbers_of_text(results: Iterable[Expression]) -> bool:
    """Say whether SQLite may turn a text into a number to compare it with any of these expressions.

    It does for a column or a cast that is not of text. Both '5' and '05' then equal 5, and a lookup would miss one.
    """

    def is_text(node: Expression) -> bool:
        if isinstance(node, nodes.Cast):
            return affinity_of(node.type_name) == "TEXT"
        return node.type.kind in ("text", "date", "datetime")

    return any(has_affinity(node) and not is_text(node) for node in results)


def field_values(values: set[Any], operator: str, field_type: SqlType) -> set[Any] | None:
    """Convert SQLite's values to a field's: those to look up for `=`, or for a range just the loosest bound.

    An empty set means that no row can match. None means that the values cannot safely narrow the read.
    """
    values = values - {None}
    if operator == "=":
        values = {_with_affinity(value, field_type) for value in values} - {None}
    # SQLite has its own rules for comparing a number with a text, which the query would not follow.
    classes = set(map(type, values))
    if field_type in _PLAIN_NUMBERS and not classes <= {int, float}:
        return None
    if field_type.declared.startswith("TEXT") and not classes <= {str}:
        return None
    if operator == "=" or not values:
        return _restored(values, field_type)
    bound = (min if operator[0] == ">" else max)(values, key=field_type.key)
    return {
        value for value in _restored({bound}, field_type) if _is_written_as_stored(bound, value, field_type)
    } or None


def _with_affinity(value: Any, field_type: SqlType) -> Any:
    """Convert a value as SQLite may before comparing it with a field: '5' to 5 for an integer, and 5 to '5' for a text.

    A text that can equal no integer, such as 'abc', gives None. One that might, such as '5.0', is returned as it is.
    """
    if field_type is types.INT and type(value) is str:
        if _WHOLE_NUMBER.fullmatch(value):
            return int(value)
        return value if PERHAPS_NUMBER.fullmatch(value) else None
    return str(value) if field_type.kind == "text" and type(value) is int else value


def _restored(values: set[Any], field_type: SqlType) -> set[Any]:
    """Return SQLite's values as a field has them, without those that no row can have, such as text that is no UUID."""
    if not field_type.restore:
        return values
    restored = set()
    for value in values:
        with suppress(ValueError):
            restored.add(field_type.restore(value))
    return restored


def _is_written_as_stored(text: Any, value: Any, field_type: SqlType) -> bool:
    """Say whether a bound's text, which was parsed to `value`, is spelt as the field's values are in SQLite.

    SQLite compares dates as text, so '20260304' or '2026-03-04T09' would not sort where its value does. For a field
    that is no date or datetime, the answer is always yes.
    """
    if isinstance(value, datetime) and not value.tzinfo:
        return value.isoformat(" ", "microseconds").startswith(text)
    return field_type.kind not in ("date", "datetime") or str(value) == text
