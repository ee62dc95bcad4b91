"""Automatic keys for the rows of a file that have none. They are taken only once the whole file has been checked."""

from functools import cached_property
from typing import Any

from rlj_om.api.writes import sequences
from rlj_om.schema.tables.table import Table
from rlj_om.wire.drivers import run

_STAND_INS = 2**62  # the first of the keys that such rows have until then


class Numbering:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._field = table.triggers.auto_key
        self._count = self._highest = 0

    def stand_in(self, rows: list[Any]) -> None:
        for row in rows if self._field else ():
            if row.pk is None:
                row.__dict__[self._field], self._count = _STAND_INS + self._count, self._count + 1
            elif row.pk < _STAND_INS:
                self._highest = max(self._highest, row.pk)

    @cached_property
    def _numbers(self) -> range:
        return run(sequences.reserve(self._table, self._highest, self._count))

    def numbered(self, rows: list[Any]) -> list[Any]:
        for row in rows if self._count else ():
            if 0 <= row.pk - _STAND_INS < self._count:
                row.__dict__[self._field] = self._numbers[row.pk - _STAND_INS]
        return rows
