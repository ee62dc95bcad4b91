"""Finds what a source's rows really hold, since SQLite enforces no declared type, and often no foreign key."""

import sqlite3
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import Any

from rlj_om.bulk.progress import ProgressReporter
from rlj_om.importer import types
from rlj_om.importer.source import SourceDatabase, SqlTable
from rlj_om.importer.types import ValueType
from rlj_om.schema.values import kinds
from rlj_om.write.batches import split_into_batches

_BATCH_ROWS = 2000
_BATCH_BYTES = 4_000_000


@dataclass
class TableContents:
    """What a pass over a table's rows found: their number, the types that fit, and the columns with NULLs."""

    rows: int = 0
    types: dict[str, list[ValueType]] = field(default_factory=dict)  # that fit every value of a column, best first
    with_nulls: set[str] = field(default_factory=set)


def batches(rows: Iterator[Sequence[Any]]) -> Iterator[list[Sequence[Any]]]:
    """Split rows into lists that are small enough to hold, however large each row is."""
    return split_into_batches(rows, lambda row: sum(map(sys.getsizeof, row)), _BATCH_ROWS, _BATCH_BYTES)


def contents_of(source: SourceDatabase, table: SqlTable, report: ProgressReporter) -> TableContents:
    """Read a whole table, and rule out each column's candidate types that some value does not fit."""
    contents = TableContents(
        types={column.name: [*column.types, *column.alternatives, *types.FALLBACKS] for column in table.columns}
    )
    names = list(contents.types)
    for batch in batches(source.rows(table.name, names)):
        for name, values in zip(names, zip(*batch, strict=True), strict=True):
            present = [value for value in values if value is not None]
            if len(present) < len(values):
                contents.with_nulls.add(name)
            contents.types[name] = _fitting_types(contents.types[name], present)
        contents.rows += len(batch)
        report(f"Reading {table.name}", contents.rows)
    return contents


def _fitting_types(candidates: list[ValueType], values: list[Any]) -> list[ValueType]:
    """Return the candidates that every value fits."""
    # The fallbacks judge by class, so one value of each will do, but for floats, which may be infinite.
    one_of_each_class = {type(value): value for value in values}.values()
    sample = [*one_of_each_class, *(value for value in values if type(value) is float)]
    return [item for item in candidates if _fits(item, sample if item in types.FALLBACKS else values)]


def _fits(candidate: ValueType, values: list[Any]) -> bool:
    """Say whether a type can hold every one of these values exactly."""
    try:
        for value in values:
            candidate.convert(value)
    except ValueError:
        return False
    return True


def _comparable(value: Any) -> str:
    """Return text that is equal for two values where a model's table would find them equal."""
    kind = kinds.DECIMAL if isinstance(value, Decimal) else kinds.DATETIME if isinstance(value, datetime) else None
    return kind.text(kind.plain(value)) if kind else repr(value)


class ValueSets:
    """Sets of a source's values, as the models will compare them, in a scratch database that sorts on disk."""

    def __init__(self, source: SourceDatabase, scratch: sqlite3.Connection) -> None:
        self.source, self.scratch = source, scratch
        self.sets: dict[Any, str] = {}

    def gather(self, table: str, converters: dict[str, Callable[[Any], Any]]) -> str:
        """Gather these columns' converted values, leaving out rows with a NULL. Return the name of the set."""
        wanted = (table, *converters.items())
        if wanted not in self.sets:
            name = self.sets[wanted] = f"set{len(self.sets)}"
            rows = (row for row in self.source.rows(table, list(converters)) if None not in row)
            texts = (
                [_comparable(convert(value)) for convert, value in zip(converters.values(), row, strict=True)]
                for row in rows
            )
            self.scratch.execute(f"create table {name} (value)")
            self.scratch.executemany(f"insert into {name} values (?)", ([repr(text)] for text in texts))
            self.scratch.execute(f"create index {name}_order on {name} (value)")
        return self.sets[wanted]

    def count_repeats(self, name: str) -> int:
        """Count the values in a set that repeat an earlier one."""
        return self._number(f"select count(*) - count(distinct value) from {name}")

    def count_missing(self, name: str, among: str) -> int:
        """Count the values in one set that another lacks."""
        return self._number(f"select count(*) from {name} where value not in {among}")

    def _number(self, statement: str) -> int:
        return int(self.scratch.execute(statement).fetchone()[0])
