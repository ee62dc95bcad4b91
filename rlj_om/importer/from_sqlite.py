"""Reads a SQLite file."""

import os
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from rlj_om.importer import types
from rlj_om.importer.source import SourceDatabase, SourceError, SqlColumn, SqlForeignKey, SqlIndex, SqlTable
from rlj_om.statements.binding.scope import ROWID_NAMES
from rlj_om.statements.sqlite.names import quoted
from rlj_om.statements.syntax.tokens import tokenize, unquoted

# The first pattern that a declared type holds decides, much as in SQLite's rules of affinity.
_DECLARED = [
    ("BOOL|^BIT$", [types.BOOL]),
    ("DATETIME|TIMESTAMP", [types.DATETIME]),
    ("DATE", [types.DATE, types.DATETIME]),
    ("TIME", [types.TIME]),
    ("INT", [types.INT]),
    ("CHAR|CLOB|TEXT|UUID|JSON", [types.STR]),
    ("BLOB|BINARY", [types.BYTES]),
    ("REAL|FLOA|DOUB", [types.FLOAT]),
]
_GENERATED = (2, 3)  # the values of `hidden` in pragma_table_xinfo for a generated column
_COPY = "Copy it, with its -wal file if it has one, to a folder that you may write to"
# By SQLite's name for an error, where its own words would mislead or give no remedy.
_CAUSES = {
    "SQLITE_NOTADB": "it is not a database. Unpack or decrypt it first, or if it is SQL text, make a database of it: "
    "sqlite3 new.db < dump.sql",
    "SQLITE_CORRUPT": "it is cut short or damaged. Copy it again, or mend it with sqlite3's .recover",
    "SQLITE_BUSY": "another program has locked it. Try again when that has committed",
    "SQLITE_READONLY_ROLLBACK": "its -journal file holds a write that was interrupted. Query it once with sqlite3, "
    "which undoes that",
    "SQLITE_READONLY_DIRECTORY": f"it is in WAL mode, which needs a -shm file beside it. {_COPY}",
    "SQLITE_CANTOPEN": f"its -wal or -shm file cannot be opened. {_COPY}",
}


@contextmanager
def opened(path: Path) -> Iterator[SourceDatabase]:
    """Open a file read-only in one transaction, and turn SQLite's errors into a SourceError with a remedy."""
    if not path.is_file():
        raise SourceError(f"There is no file {path}. The source is a SQLite file, or a URL such as postgresql://...")
    if not os.access(path, os.R_OK, effective_ids=os.access in os.supports_effective_ids):
        raise _unreadable(path, "you have no permission to read it")
    if sqlite3.sqlite_version_info < (3, 37):  # for pragma_table_list
        raise _unreadable(path, f"that takes SQLite 3.37 or later, and this Python has {sqlite3.sqlite_version}")
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True, isolation_level=None)) as database:
            database.text_factory = _text_or_bytes
            database.execute("begin")
            _check_length(path, database)
            yield _SqliteFile(path.stem, database)
    except sqlite3.DatabaseError as error:
        raise _unreadable(path, _CAUSES.get(getattr(error, "sqlite_errorname", ""), str(error))) from None


def _unreadable(path: Path, cause: str) -> SourceError:
    return SourceError(f"{path} cannot be read as a SQLite database: {cause}.")


def _check_length(path: Path, database: sqlite3.Connection) -> None:
    """Refuse a file that is empty or cut short.

    SQLite notices that whole pages are missing, but reads the missing end of the last one as zeros.
    """
    [(pages, page_size, mode)] = database.execute(
        "select * from pragma_page_count, pragma_page_size, pragma_journal_mode"
    )
    length = path.stat().st_size
    if length % page_size and length < pages * page_size:
        raise _unreadable(path, _CAUSES["SQLITE_CORRUPT"])
    if not pages:
        raise SourceError(f"{path} has no tables: the file is empty.")
    if pages == 1 and mode == "wal":
        raise SourceError(f"{path} has no tables. It is in WAL mode, so if it is a copy, copy its -wal file too.")


def _text_or_bytes(stored: bytes) -> str | bytes:
    """Decode stored text, or leave it as bytes if it is not UTF-8, which SQLite does not check."""
    try:
        return stored.decode()
    except UnicodeDecodeError:
        return stored


def _types(declared: str, in_a_key: bool) -> list[types.ValueType]:
    """Return the Python types that a declared type allows, best first."""
    if number := re.match(r"(?:DEC|NUM|(?:SMALL)?MONEY)(?:.*,\s*(\d+))?", declared):
        places = int(number[1] or 0)
        is_integer = not places and (in_a_key or number[1])  # a bare NUMERIC may be a price that is whole so far
        return [types.INT, types.decimal(0)] if is_integer else [types.decimal(places)]
    return next((found for pattern, found in _DECLARED if re.search(pattern, declared)), [])


def _rules_without_pragmas(sql: str) -> Iterator[str]:
    """Describe the rules in a CREATE TABLE that no pragma reports and no model keeps."""
    tokens = tokenize(sql)
    if any(token.key == "CHECK" for token in tokens):
        yield "its CHECK constraints"
    if {unquoted(name.text).upper() for word, name in pairwise(tokens) if word.key == "COLLATE"} - {"NOCASE", "BINARY"}:
        yield "its collations, other than NOCASE"
    resolutions = {name.key for word, name in pairwise(tokens) if word.key == "CONFLICT"}
    if resolutions & {"REPLACE", "IGNORE"}:
        yield "its ON CONFLICT clauses. A write that breaks a rule is refused"


def _allow_plain_days(table: SqlTable, in_keys: set[str]) -> None:
    """Let a day in a column of datetimes stay a day. As its midnight, it would not equal what date() gives.

    A column gets the first type that fits all its values: one of its `types`, then of its `alternatives`, then a
    fallback such as text. DATETIME does not accept a day with no time, so such a value leads to the alternatives.
    """
    in_rules = in_keys.union(*(index.columns for index in table.indexes if index.unique))
    for column in table.columns:
        if types.DATETIME in column.types:
            # A union can have no rule, so there a mixture of days and times is better kept as text.
            column.alternatives = [types.DATE] if column.name in in_rules else [types.DATE, types.DATE_OR_DATETIME]


class _SqliteFile:
    """An open SQLite file as a `SourceDatabase`. Making one reads its schema."""

    compares_times_as_text = True

    def __init__(self, name: str, database: sqlite3.Connection) -> None:
        self.name, self.database = name, database
        self.tables: list[SqlTable] = []
        self.left_out: list[str] = []
        kinds = dict(self._all("select name, type from pragma_table_list where schema = 'main'"))
        for kind, item, sql in self._all(
            r"select type, name, sql from sqlite_master where name not like 'sqlite\_%' escape '\'"
        ):
            if kind in ("view", "trigger"):
                self.left_out.append(f"The {kind} {item}.")
            elif kind == "table" and kinds[item] == "virtual":
                self.left_out.append(f"The virtual table {item}, with its rows.")
            elif kind == "table" and kinds[item] == "table":
                self.tables.append(self._table(item, sql))
        self._spell_references_as_declared()

    def rows(self, table: str, columns: list[str]) -> Iterator[Sequence[Any]]:
        """Return these columns of every row, in the table's own order."""
        return self.database.execute(f"select {', '.join(map(quoted, columns))} from {quoted(table)} not indexed")

    def _all(self, statement: str, *values: str) -> list[Any]:
        return self.database.execute(statement, values).fetchall()

    def _table(self, name: str, sql: str) -> SqlTable:
        """Describe a table from the pragmas and from its CREATE TABLE, `sql`."""
        self.left_out += [f"{name}: {what}." for what in _rules_without_pragmas(sql)]
        column_rows = self._all(
            'select name, upper(type), "notnull", dflt_value, pk, hidden from pragma_table_xinfo(?)', name
        )
        key_columns = {key_position: column for column, *_, key_position, _ in column_rows if key_position}
        key = [key_columns[key_position] for key_position in sorted(key_columns)]
        table = SqlTable(name, [], key, list(self._foreign_keys(name)))
        in_keys = {*key, *(column for reference in table.foreign_keys for column in reference.columns)}
        for column_name, declared, required, default, _, hidden in column_rows:
            column = SqlColumn(column_name, _types(declared, column_name in in_keys), not required, default)
            column.auto = key == [column_name] and declared == "INTEGER"
            column.ignores_case = self._ignores_case(name, column_name)
            column.generated = hidden in _GENERATED
            if column.auto and any(token.key == "AUTOINCREMENT" for token in tokenize(sql)):
                column.last_number = self._last_number(name)
            table.columns.append(column)
        table.indexes += self._indexes(table)
        _allow_plain_days(table, in_keys)
        is_without_rowid = self._all("select wr from pragma_table_list(?)", name)[0][0]
        if not is_without_rowid:
            taken = {column.name.lower() for column in table.columns}
            table.rowid = next((word for word in ROWID_NAMES if word not in taken), None)
        return table

    def _last_number(self, table: str) -> int:
        """Return the highest key that a table's AUTOINCREMENT has given out."""
        [(number,)] = self._all("select max(cast(seq as integer)) from sqlite_sequence where name = ?", table)
        return int(number or 0)

    def _ignores_case(self, table: str, column: str) -> bool:
        """Say whether a column ignores case. No pragma tells, but a UNION compares as its first SELECT does."""
        letters = f"select {quoted(column)} from {quoted(table)} where 0 union select 'a' union select 'A'"
        try:
            return len(self._all(letters)) == 1
        except sqlite3.OperationalError:  # the collation is an application's own
            return False

    def _foreign_keys(self, table: str) -> Iterator[SqlForeignKey]:
        """Yield a table's foreign keys, in the order in which they were declared."""
        listed = 'select id, "table", on_delete, on_update, "from", "to" from pragma_foreign_key_list(?)'
        found = self._all(f"{listed} order by id desc, seq", table)
        for (_, parent, *actions), group in groupby(found, lambda row: row[:4]):
            pairs = [row[4:] for row in group]
            yield SqlForeignKey(
                [child_column for child_column, _ in pairs],
                parent,
                [parent_column for _, parent_column in pairs if parent_column],
                *actions,
            )

    def _indexes(self, table: SqlTable) -> Iterator[SqlIndex]:
        """Yield a table's plain indexes, other than its primary key, and report what the others lose."""
        listed = """select name, "unique", partial, origin from pragma_index_list(?) order by seq desc"""
        column_collations = {column.name: "NOCASE" if column.ignores_case else "BINARY" for column in table.columns}
        for name, unique, partial, origin in self._all(listed, table.name):
            parts = self._all('select name, "desc", upper(coll) from pragma_index_xinfo(?) where key', name)
            columns = [column for column, _, _ in parts]
            if partial or None in columns:
                what = "unique index" if unique else "index"
                self.left_out.append(f"{table.name}: the {what} {name}, which has a condition or an expression.")
            else:
                if unique and any(collation != column_collations[column] for column, _, collation in parts):
                    what = "primary key" if origin == "pk" else f"unique index {name}"
                    self.left_out.append(f"{table.name}: the collation of the {what}. That of its columns applies.")
                if origin != "pk":
                    yield SqlIndex(columns, bool(unique), [column for column, descends, _ in parts if descends])

    def _spell_references_as_declared(self) -> None:
        """Respell each foreign key's parent and columns as they were declared, since SQLite ignores their case."""
        tables = {table.name.lower(): table for table in self.tables}
        for reference in (reference for table in self.tables for reference in table.foreign_keys):
            if parent := tables.get(reference.parent.lower()):
                columns = {column.name.lower(): column.name for column in parent.columns}
                reference.parent = parent.name
                reference.parent_columns = [columns.get(name.lower(), name) for name in reference.parent_columns]
