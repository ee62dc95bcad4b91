"""Reads any other database that SQLAlchemy can, by its reflection and with its driver's values."""

import warnings
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from rlj_om.importer import types
from rlj_om.importer.server_database import ServerDatabase, named_column
from rlj_om.importer.source import SqlColumn, SqlIndex, SqlTable

_DECLARED: list[tuple[Any, types.ValueType]] = [
    (sa.Boolean, types.BOOL),
    (sa.Integer, types.INT),
    (sa.Float, types.FLOAT),
    (sa.Numeric, types.decimal(None)),
    (sa.DateTime, types.DATETIME),
    (sa.Date, types.DATE),
    (sa.Time, types.TIME),
    (sa.Interval, types.DURATION),
    (sa.Uuid, types.UNIQUE_ID),
    (sa.JSON, types.JSON),
    (sa.String, types.STR),
    (sa.LargeBinary, types.BYTES),
]


def _types(declared: Any) -> list[types.ValueType]:
    """Return the Python type for one of SQLAlchemy's, in a list that is empty if there is none."""
    if isinstance(declared, sa.Enum):
        return [types.one_of(declared.enums)]
    return [found for cls, found in _DECLARED if isinstance(declared, cls)][:1]


class ReflectedDatabase(ServerDatabase):
    """A database that has no reader of its own, as SQLAlchemy's reflection describes it."""

    def __init__(self, connection: sa.Connection) -> None:
        super().__init__(connection)
        metadata, inspector = sa.MetaData(), sa.inspect(connection)
        with warnings.catch_warnings(action="ignore", category=sa.exc.SAWarning):  # of types that the values settle
            metadata.reflect(connection, resolve_fks=False)
            self.tables = [self._table(table, inspector) for _, table in sorted(metadata.tables.items())]
        self.left_out += [f"The view {name}." for name in inspector.get_view_names()]
        self.left_out.append(
            f"Any sequences' positions, triggers and collations, which are not read from {connection.dialect.name}."
        )

    def _table(self, table: sa.Table, inspector: sa.Inspector) -> SqlTable:
        """Describe a reflected table, and note how each of its columns is selected."""
        name = str(table.name)
        result = SqlTable(name, [], [column.name for column in table.primary_key])
        for column in inspector.get_columns(name):
            declared, auto = column["type"], column.get("autoincrement") is True
            length = getattr(declared, "length", None) if _types(declared) == [types.STR] else None
            default = None if auto and result.key == [column["name"]] else column["default"]
            generated = bool(column.get("computed"))
            result.columns.append(
                SqlColumn(
                    column["name"], _types(declared), column["nullable"], default, auto, length, generated=generated
                )
            )
            value = named_column(column["name"])
            would_be_rounded = isinstance(declared, sa.Float | sa.Numeric)
            self.selected[name, column["name"]] = value if would_be_rounded else sa.type_coerce(value, declared)
        result.foreign_keys = self.reflected_foreign_keys(name)
        for constraint in sorted(table.constraints, key=lambda constraint: str(constraint.name)):
            if isinstance(constraint, sa.UniqueConstraint):
                result.indexes.append(SqlIndex([column.name for column in constraint.columns], unique=True))
            elif isinstance(constraint, sa.CheckConstraint):
                self.left_out.append(f"{name}: the CHECK constraint {constraint.name}.")
        result.indexes += self._indexes(name, inspector)
        return result

    def _indexes(self, table: str, inspector: sa.Inspector) -> Iterator[SqlIndex]:
        """Yield a table's plain indexes, and report the others."""
        for index in inspector.get_indexes(table):
            columns = [column for column in index["column_names"] if column is not None]
            options = index.get("dialect_options", {})
            if columns != index["column_names"] or any(option.endswith(("_where", "_using")) for option in options):
                what = "unique index" if index["unique"] else "index"
                self.left_out.append(
                    f"{table}: the {what} {index['name']}, which has a condition, an expression or a method."
                )
            else:
                descending = [column for column, order in index.get("column_sorting", {}).items() if "desc" in order]
                yield SqlIndex(columns, bool(index["unique"]), descending)
