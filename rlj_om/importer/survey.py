"""What a source's rows really hold. A declaration is a claim: SQLite enforces no type, and often no foreign key."""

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
    rows: int = 0
    types: dict[str, list[ValueType]] = field(default_factory=dict)  # that fit every value of a column, best first
    with_nulls: set[str] = field(default_factory=set)


def batches(rows: Iterator[Sequence[Any]]) -> Iterator[list[Sequence[Any]]]:
    """Few enough rows to hold, however large they are."""
    return split_into_batches(rows, lambda row: sum(map(sys.getsizeof, row)), _BATCH_ROWS, _BATCH_BYTES)


def contents_of(source: SourceDatabase, table: SqlTable, report: ProgressReporter) -> TableContents:
    found = TableContents(
        types={column.name: [*column.types, *column.alternatives, *types.FALLBACKS] for column in table.columns}
    )
    names = list(found.types)
    for batch in batches(source.rows(table.name, names)):
        for name, values in zip(names, zip(*batch, strict=True), strict=True):
            present = [value for value in values if value is not None]
            if len(present) < len(values):
                found.with_nulls.add(name)
            # The fallbacks judge by class, but for floats, which may be infinite.
            sample = [*{type(value): value for value in present}.values(), *(v for v in present if type(v) is float)]
            found.types[name] = [t for t in found.types[name] if _fits(t, sample if t in types.FALLBACKS else present)]
        found.rows += len(batch)
        report(f"Reading {table.name}", found.rows)
    return found


def _fits(candidate: ValueType, values: list[Any]) -> bool:
    try:
        for value in values:
            candidate.convert(value)
    except ValueError:
        return False
    return True


def _comparable(value: Any) -> str:
    """Text that is equal where a table would find the values equal."""
    kind = kinds.DECIMAL if isinstance(value, Decimal) else kinds.DATETIME if isinstance(value, datetime) else None
    return kind.text(kind.plain(value)) if kind else repr(value)


class ValueSets:
    """Sets of a source's values, as the models will compare them, in a scratch database that sorts on disk."""

    def __init__(self, source: SourceDatabase, scratch: sqlite3.Connection) -> None:
        self.source, self.scratch = source, scratch
        self.sets: dict[Any, str] = {}

    def of(self, table: str, converters: dict[str, Callable[[Any], Any]]) -> str:
        """Gathers these columns, but for rows with a NULL in one. Returns the set's name."""
        wanted = (table, *converters.items())
        if wanted not in self.sets:
            name = self.sets[wanted] = f"set{len(self.sets)}"
            rows = (row for row in self.source.rows(table, list(converters)) if None not in row)
            texts = ([_comparable(f(value)) for f, value in zip(converters.values(), row, strict=True)] for row in rows)
            self.scratch.execute(f"create table {name} (value)")
            self.scratch.executemany(f"insert into {name} values (?)", ([repr(text)] for text in texts))
            self.scratch.execute(f"create index {name}_order on {name} (value)")
        return self.sets[wanted]

    def repeats(self, name: str) -> int:
        return self._number(f"select count(*) - count(distinct value) from {name}")

    def missing(self, name: str, among: str) -> int:
        return self._number(f"select count(*) from {name} where value not in {among}")

    def _number(self, statement: str) -> int:
        return int(self.scratch.execute(statement).fetchone()[0])
