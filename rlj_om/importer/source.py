"""Describes a SQL database as the importer sees it, whatever its maker."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from rlj_om.errors import RljError
from rlj_om.importer.types import ValueType


class SourceError(RljError):
    """The database cannot be read."""


@dataclass
class SqlColumn:
    """A column as the source declares it."""

    name: str
    types: list[ValueType]  # what its declaration allows, best first; the values decide
    nullable: bool
    default: str | None = None  # as SQL
    auto: bool = False
    max_length: int | None = None
    ignores_case: bool = False
    generated: bool = False
    unsigned: bool = False
    last_number: int | None = None  # the highest that its sequence has given out, if it has a sequence
    alternatives: list[ValueType] = field(default_factory=list)  # tried after `types`, and reported if chosen


@dataclass
class SqlForeignKey:
    """A foreign key as the source declares it. Its actions are SQL's words, such as SET NULL."""

    columns: list[str]
    parent: str
    parent_columns: list[str]  # empty for its primary key
    on_delete: str
    on_update: str


@dataclass
class SqlIndex:
    """An index or a unique constraint on plain columns."""

    columns: list[str]
    unique: bool = False
    descending: Sequence[str] = ()


@dataclass
class SqlTable:
    """A table as the source declares it. `key` is empty if it has no primary key."""

    name: str
    columns: list[SqlColumn]
    key: list[str]
    foreign_keys: list[SqlForeignKey] = field(default_factory=list)
    indexes: list[SqlIndex] = field(default_factory=list)
    rowid: str | None = None  # how to read the number that the database gives each row, if it does


class SourceDatabase(Protocol):
    """A database to import. It is open in one transaction, so that every reading gives the same rows."""

    name: str
    tables: list[SqlTable]
    left_out: list[str]  # what it has that no model can say
    compares_times_as_text: bool  # so that how a time is spelt is a part of its value

    def rows(self, table: str, columns: list[str]) -> Iterator[Sequence[Any]]: ...


def note_about(table: str, columns: Sequence[str], what: str) -> str:
    """Return a line of the report, about something that these columns lose."""
    place = f".{columns[0]}" if len(columns) == 1 else f" ({', '.join(columns)})"
    return f"{table}{place}: {what}."
