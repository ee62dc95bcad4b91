"""The base class for the readers of databases on a server."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from rlj_om.importer import types
from rlj_om.importer.source import SqlForeignKey, SqlTable, note_about

_PAGE, _PAGE_OF_BLOBS = 500, 16  # rows


class ServerDatabase:
    """A source that is read through one SQLAlchemy connection. A subclass fills in `tables` and `selected`."""

    compares_times_as_text = False

    def __init__(self, connection: sa.Connection) -> None:
        self.connection = connection
        self.name = connection.engine.url.database or connection.dialect.name
        self.tables: list[SqlTable] = []
        self.left_out: list[str] = []
        self.selected: dict[tuple[str, str], sa.ColumnElement[Any]] = {}  # what reads a column, by table and name

    def rows(self, table: str, columns: list[str]) -> Iterator[Sequence[Any]]:
        """Yield these columns of every row, fetching a page at a time."""
        [declared] = (found.columns for found in self.tables if found.name == table)
        blobs = any(types.BYTES in column.types for column in declared if column.name in columns)
        query = self.select(table, *(self.selected[table, name] for name in columns))
        options = {"yield_per": _PAGE_OF_BLOBS if blobs else _PAGE}
        with self.connection.execute(query, execution_options=options) as result:
            yield from result

    def select(self, table: str, *columns: sa.ColumnElement[Any]) -> sa.Select[Any]:
        """Return a query of a table's own rows, without those of the tables that inherit from it."""
        source = sa.table(sa.quoted_name(table, quote=True))
        query: sa.Select[Any] = sa.select(*(column.label(None) for column in columns)).select_from(source)
        return query.with_hint(source, "ONLY", "postgresql") if self.is_inherited_from(table) else query

    def is_inherited_from(self, table: str) -> bool:
        """Say whether other tables inherit from this one, which only PostgreSQL allows."""
        return False

    def fetch_all(self, statement: str, **values: Any) -> Sequence[Any]:
        """Run a statement, and return all its rows."""
        return self.connection.execute(sa.text(statement), values).all()

    def fetch_by_table(self, statement: str) -> dict[Any, list[Any]]:
        """Run a statement, and group its rows by their first column, which identifies a table."""
        grouped = defaultdict(list)
        for row in self.fetch_all(statement):
            grouped[row[0]].append(row)
        return grouped

    def reflected_foreign_keys(self, table: str) -> list[SqlForeignKey]:
        """Return a table's foreign keys, as SQLAlchemy's reflection finds them."""
        with warnings.catch_warnings(action="ignore", category=sa.exc.SAWarning):  # of types that it does not know
            reflected = sa.inspect(self.connection).get_foreign_keys(table)
        keys = []
        for found in reflected:
            parent = ".".join(filter(None, (found["referred_schema"], found["referred_table"])))
            actions = [found.get("options", {}).get(event, "RESTRICT").upper() for event in ("ondelete", "onupdate")]
            keys.append(SqlForeignKey(found["constrained_columns"], parent, found["referred_columns"], *actions))
        return keys

    def note_columns(self, table: str, columns: Sequence[str], what: str) -> None:
        """Report something that these columns lose, if there are any columns."""
        if columns:
            self.left_out.append(note_about(table, columns, what))

    def note_order_of_enum(self, table: str, column: str, labels: list[str]) -> None:
        """Report an enum whose labels will sort in another order as text."""
        if labels != sorted(labels):
            self.note_columns(table, [column], "the order of its enum. It sorts as text")


def named_column(name: str) -> sa.ColumnElement[Any]:
    """Return a column with no type, so that SQLAlchemy leaves its values as the driver gives them."""
    return sa.column(sa.quoted_name(name, quote=True))
