"""Automatic keys for the rows of a file that have none. They are taken only once the whole file has been checked."""

from functools import cached_property
from typing import Any

from rlj_om.api.writes import sequences
from rlj_om.schema.tables.table import Table
from rlj_om.wire.drivers import run

_FIRST_PLACEHOLDER = 2**62  # the first of the keys that such rows have until then


class AutomaticKeys:
    """Gives keyless rows placeholder keys while a file is checked, and real automatic keys when it is written."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._field = table.triggers.auto_key
        self._count = 0  # of the placeholders that have been given out
        self._highest = 0  # of the keys that the file itself gives

    def assign_placeholders(self, rows: list[Any]) -> None:
        """Give a placeholder to each row that has no key, and note the highest key among the others."""
        if not self._field:
            return
        for row in rows:
            if row.pk is None:
                row.__dict__[self._field] = _FIRST_PLACEHOLDER + self._count
                self._count += 1
            elif row.pk < _FIRST_PLACEHOLDER:
                self._highest = max(self._highest, row.pk)

    @cached_property
    def _numbers(self) -> range:
        """Reserve one real key for each placeholder, above all of the file's own keys."""
        return run(sequences.reserve(self._table, self._highest, self._count))

    def assign_real_keys(self, rows: list[Any]) -> list[Any]:
        """Replace the rows' placeholders with real keys, in place, and return the rows."""
        if not self._count:
            return rows
        for row in rows:
            position = row.pk - _FIRST_PLACEHOLDER
            if 0 <= position < self._count:
                row.__dict__[self._field] = self._numbers[position]
        return rows
