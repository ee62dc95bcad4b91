"""Reads a MariaDB or MySQL database from its own catalog, with each value as the server's text."""

import re
from collections import defaultdict
from itertools import groupby
from typing import Any

import sqlalchemy as sa

from rlj_om.importer import text_types, types
from rlj_om.importer.server_database import ServerDatabase, named_column
from rlj_om.importer.source import SourceError, SqlColumn, SqlIndex, SqlTable

_TEXTS = ("char", "varchar", "tinytext", "text", "mediumtext", "longtext")
_BLOBS = ("binary", "varbinary", "tinyblob", "blob", "mediumblob", "longblob")
_BINARY_SPATIAL_TYPES = re.compile(r"geom.*|(multi)?(point|linestring|polygon)|vector")
_DECLARED = {
    **{name: [text_types.INT] for name in ("tinyint", "smallint", "mediumint", "int", "bigint", "year", "bit")},
    **{name: [text_types.FLOAT] for name in ("float", "double")},
    **{name: [types.DATETIME] for name in ("datetime", "timestamp")},
    **{name: [types.STR] for name in _TEXTS},
    **{name: [types.BYTES] for name in _BLOBS},
    "decimal": [text_types.DECIMAL],
    "date": [types.DATE],
    "time": [types.TIME, text_types.DURATION],  # it may be negative, or longer than a day
    "uuid": [text_types.UNIQUE_ID],
    "json": [text_types.JSON],
}
_REPLACEMENT_MARK = "?"  # what the catalog shows for an emoji, or another character of four bytes
_ESCAPED = {"0": "\0", "n": "\n", "r": "\r", "Z": "\x1a", "'": "''"}
_NAME = r"`((?:[^`]|``)+)`"
_RULES = {  # what to report, and the lines of a table's definition that call for it
    "the CHECK constraint {}": rf"(?m)^ +(?:CONSTRAINT )?{_NAME}.* CHECK \(",
    "the period {}, which must start before it ends": rf"(?m)^ +PERIOD FOR {_NAME}",
    "a key's WITHOUT OVERLAPS on {}. Meta.no_overlap is like it": rf"(?m)^ +\w+ KEY .*,{_NAME} WITHOUT OVERLAPS\)",
}

_TABLES = """
select table_name as name, table_type as kind, engine as engine, auto_increment as next_number,
    create_options as options
from information_schema.tables where table_schema = database() order by table_name
"""
_COLUMNS = """
select table_name, column_name as name, data_type as type, column_type as declared, is_nullable = 'YES' as nullable,
    column_default as default_sql, extra as extra, character_maximum_length as length, collation_name as collation
from information_schema.columns where table_schema = database() order by ordinal_position
"""
_INDEXES = """
select table_name, index_name as name, not non_unique as is_unique, column_name as part, sub_part as prefix_length,
    index_type as method, collation = 'D' as descends
from information_schema.statistics where table_schema = database() order by index_name, seq_in_index
"""
_STORED_PROGRAMS = [
    "select 'trigger', trigger_name from information_schema.triggers where trigger_schema = database()",
    "select lower(routine_type), routine_name from information_schema.routines where routine_schema = database()",
    "select 'event', event_name from information_schema.events where event_schema = database()",
]
_HAS_RIGHT_TO_ALL = """
select exists (select 1 from information_schema.user_privileges where privilege_type = :right)
    or exists (select 1 from information_schema.schema_privileges
        where privilege_type = :right and database() like table_schema)
"""
_IS_IN_UTC = """
select convert_tz('2025-01-01', @@time_zone, '+00:00') = '2025-01-01'
    and convert_tz('2025-07-01', @@time_zone, '+00:00') = '2025-07-01'
"""


class MySqlDatabase(ServerDatabase):
    """A MariaDB or MySQL database. Making one starts a read-only snapshot and reads the catalog."""

    def __init__(self, connection: sa.Connection) -> None:
        super().__init__(connection)
        if not connection.engine.url.database:
            raise SourceError("The URL names no database. Add one, as in mysql+pymysql://user@host/shop.")
        self.is_mariadb = bool(getattr(connection.dialect, "is_mariadb", False))
        self.was_in_utc = connection.scalar(sa.text(_IS_IN_UTC))
        # A TIMESTAMP is an instant, and only in UTC does each instant have a text of its own.
        connection.exec_driver_sql("set time_zone = '+00:00'")
        connection.exec_driver_sql("set sql_mode = '', sql_quote_show_create = 1, sql_select_limit = ~0")
        if not self.is_mariadb:  # MySQL would report a table's next number as it was up to a day ago
            connection.exec_driver_sql("set information_schema_stats_expiry = 0")
        connection.exec_driver_sql("start transaction with consistent snapshot, read only")
        self.columns, self.indexes = self.fetch_by_table(_COLUMNS), self.fetch_by_table(_INDEXES)
        for found in self.fetch_all(_TABLES):
            if found.kind in ("BASE TABLE", "SYSTEM VERSIONED"):
                self.tables.append(self._table(found))
            else:
                self.left_out.append(f"The {found.kind.lower()} {found.name}.")
        self.left_out += [
            f"The {kind} {name}." for statement in _STORED_PROGRAMS for kind, name in self.fetch_all(statement)
        ]
        if not connection.scalar(sa.text(_HAS_RIGHT_TO_ALL), {"right": "SELECT"}):  # the catalog does not list those
            self.left_out.append("Any tables and columns that this user may not see, with their rows.")
        if not connection.scalar(sa.text(_HAS_RIGHT_TO_ALL), {"right": "TRIGGER"}):
            self.left_out.append("Any triggers, routines and events that this user may not see.")

    def _table(self, table_row: Any) -> SqlTable:
        """Describe a table from its row of the catalog, and report what it loses."""
        table = SqlTable(
            table_row.name, [self._column(table_row, column) for column in self.columns[table_row.name]], []
        )
        self._add_indexes(table)
        # These two come from the table's definition, since the catalog hides them from a user who may only read.
        table.foreign_keys = self.reflected_foreign_keys(table.name)
        lost = self._other_rules(table.name)
        self._note_collations(table.name)
        if table_row.kind == "SYSTEM VERSIONED":
            lost.append("its history. The present rows are copied")
        if "partitioned" in (table_row.options or ""):
            lost.append("its partitions and their bounds. Their rows are in the one model")
        if table_row.engine != "InnoDB":
            lost.append(f"the single instant, since {table_row.engine} shows the writes that are made during an import")
        self.left_out += [f"{table.name}: {what}." for what in lost]
        return table

    def _column(self, table: Any, column_row: Any) -> SqlColumn:
        """Describe a column from its row of the catalog, and note how its values are selected."""
        column = SqlColumn(column_row.name, self._types(table.name, column_row), bool(column_row.nullable))
        column.default = self._default(table.name, column_row)
        column.generated = bool(re.search(r"\b(VIRTUAL|STORED) GENERATED", column_row.extra))
        column.ignores_case = column_row.type in _TEXTS and column_row.collation.endswith("_ci")
        column.unsigned = column_row.type not in ("enum", "set") and "unsigned" in column_row.declared
        column.max_length = column_row.length if column_row.type in ("char", "varchar") else None
        if "auto_increment" in column_row.extra:
            column.auto, column.last_number = True, (table.next_number or 1) - 1
        if "on update" in column_row.extra.lower():
            self.note_columns(table.name, [column.name], "ON UPDATE CURRENT_TIMESTAMP. Field(auto_now=True) is like it")
        if column_row.type == "decimal":
            self.note_columns(table.name, [column.name], "the rounding of new values to its declared digits")
        if column_row.type == "timestamp" and not self.was_in_utc:
            self.note_columns(table.name, [column.name], "the server's time zone. Its times are in UTC")
        self.selected[table.name, column.name] = _as_text(column, column_row.type)
        return column

    def _types(self, table: str, column: Any) -> list[types.ValueType]:
        """Return the Python types that a column's declaration allows. An unknown type stays text or bytes."""
        if column.type in _DECLARED:
            return _DECLARED[column.type]
        if column.type == "enum" and _REPLACEMENT_MARK not in column.declared:
            quoted = re.findall(r"'((?:[^']|'')*)'", column.declared)
            labels = [_unescaped(label).replace("''", "'") for label in quoted]
            self.note_order_of_enum(table, column.name, labels)
            return [types.one_of(labels)]
        form, result = ("bytes", types.BYTES) if _BINARY_SPATIAL_TYPES.fullmatch(column.type) else ("text", types.STR)
        self.note_columns(table, [column.name], f"its type, {column.declared}. Its values are the server's {form}")
        return [result]

    def _default(self, table: str, column: Any) -> str | None:
        """Return a column's default as standard SQL would spell it, or None if it has none that is exact."""
        default: str | None = column.default_sql
        if default is None:
            return None
        may_be_rounded = column.type == "float" and len(re.sub(r"e.*|\D", "", default).lstrip("0")) >= 6
        if may_be_rounded or _REPLACEMENT_MARK in default:
            self.note_columns(table, [column.name], f"its default, which the server shows inexactly as {default}")
            return None
        if bits := re.fullmatch(r"b'([01]+)'", default):
            return str(int(bits[1], 2))
        if self.is_mariadb:
            return _unescaped(default)
        return default if "DEFAULT_GENERATED" in column.extra else "'" + default.replace("'", "''") + "'"

    def _note_collations(self, table: str) -> None:
        """Report the columns whose collation does not compare by code point."""
        by_collation = defaultdict(list)
        for column in self.columns[table]:
            if column.collation and not column.collation.endswith(("nopad_bin", "0900_bin")):
                by_collation[column.collation].append(column.name)
        for collation, names in by_collation.items():
            what = f"the collation {collation}. Accents and trailing spaces count, and text sorts by code point"
            self.note_columns(table, names, what)

    def _add_indexes(self, table: SqlTable) -> None:
        """Add a table's primary key and plain indexes, and report the others."""
        for name, group in groupby(self.indexes[table.name], lambda part: part.name):
            parts = list(group)
            columns, unique = [part.part for part in parts], bool(parts[0].is_unique)
            what = f"{'unique index' if unique else 'index'} {name}"
            if None in columns or parts[0].method not in ("BTREE", "HASH"):
                self.left_out.append(f"{table.name}: the {what}, which has an expression or a method.")
                continue
            # The indexes of a table with a history end with a hidden column.
            columns = [column for column in columns if (table.name, column) in self.selected]
            if unique and any(part.prefix_length for part in parts):
                self.left_out.append(f"{table.name}: the prefix length of the {what}. Whole values are compared.")
            if name == "PRIMARY":
                table.key = columns
            else:
                table.indexes.append(SqlIndex(columns, unique, [part.part for part in parts if part.descends]))

    def _other_rules(self, table: str) -> list[str]:
        """Describe a table's CHECK constraints and periods. A check without a name goes by that of its column."""
        quoted = self.connection.dialect.identifier_preparer.quote_identifier(table)  # it doubles % for the driver
        definition = self.connection.exec_driver_sql(f"show create table {quoted}").one()[1]
        return [what.format(name) for what, pattern in _RULES.items() for name in re.findall(pattern, definition)]


def _unescaped(sql: str) -> str:
    """Replace MySQL's backslash escapes with what standard SQL would write."""
    return re.sub(r"\\(.)", lambda found: _ESCAPED.get(found[1], found[1]), sql)


def _as_text(column: SqlColumn, type_name: str) -> sa.ColumnElement[Any]:
    """Return the expression that selects a column as exact text, or as bytes if it is binary."""
    value = named_column(column.name)
    if type_name in _TEXTS or column.types == [types.BYTES]:
        return value
    if type_name == "bit":
        value = value.op("+")(sa.literal_column("0"))
    text = sa.cast(value, sa.CHAR)
    if type_name != "float":
        return text
    # A FLOAT's own text has six digits. Where those are another number, its text as a DOUBLE is exact.
    is_exact = sa.func.convert(text, sa.literal_column("float")) == value
    return sa.case((is_exact, text), else_=sa.cast(value.op("+")(sa.literal_column("0e0")), sa.CHAR))
