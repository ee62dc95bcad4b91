"""Reading any database that SQLAlchemy can."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import sqlalchemy as sa

from rlj_om.importer import types
from rlj_om.importer.source import Source, SourceError, SqlColumn, SqlForeignKey, SqlIndex, SqlTable

_DECLARED: list[tuple[Any, types.ValueType]] = [
    (sa.Boolean, types.BOOL),
    (sa.Integer, types.INT),
    (sa.Float, types.FLOAT),
    (sa.Numeric, types.decimal(None)),
    (sa.DateTime, types.DATETIME),
    (sa.Date, types.DATE),
    (sa.Time, types.TIME),
    (sa.Uuid, types.UNIQUE_ID),
    (sa.JSON, types.JSON),
    (sa.String, types.STR),
    (sa.LargeBinary, types.BYTES),
]
_PAGE, _PAGE_OF_BLOBS = 500, 16  # rows
# These give one instant without locking their writers out.
_SNAPSHOTS = {"postgresql": "REPEATABLE READ", "mysql": "REPEATABLE READ", "mariadb": "REPEATABLE READ"}
_OWN_SCHEMAS = {"information_schema"}
_TRIGGERS = "select distinct trigger_name from information_schema.triggers where trigger_schema = :schema"


@contextmanager
def opened(url: str) -> Iterator[Source]:
    try:
        engine = sa.create_engine(url, poolclass=sa.NullPool)
    except ImportError as error:
        raise SourceError(f"The database's driver is not installed ({error}). Install it, or name another.") from None
    except (sa.exc.ArgumentError, ValueError):  # its message could hold the password
        raise SourceError("SQLAlchemy does not know this URL. One is postgresql+psycopg://user@host/shop.") from None
    try:
        level = _SNAPSHOTS.get(engine.dialect.name, "SERIALIZABLE")
        with engine.connect().execution_options(isolation_level=level) as connection:
            yield _Database(connection)
    except sa.exc.DBAPIError as error:
        raise SourceError(f"{engine.url.set(query={})} cannot be read: {error.orig}") from None


def _types(declared: Any) -> list[types.ValueType]:
    if isinstance(declared, sa.Enum):
        return [types.one_of(declared.enums)]
    if isinstance(declared, sa.ARRAY):
        return [*map(types.list_of, _types(declared.item_type)), types.JSON]
    if hasattr(declared, "data_type"):  # a domain
        return _types(declared.data_type)
    if "INTERVAL" in type(declared).__name__.upper():
        return [types.DURATION]
    return [found for cls, found in _DECLARED if isinstance(declared, cls)][:1]


class _Database:
    def __init__(self, connection: sa.Connection) -> None:
        self.connection, self.name = connection, connection.engine.url.database or connection.dialect.name
        self.left_out: list[str] = []
        self.metadata, inspector = sa.MetaData(), sa.inspect(connection)
        with warnings.catch_warnings(action="ignore", category=sa.exc.SAWarning):  # of types that the values settle
            self.metadata.reflect(connection, resolve_fks=False)
            copies = self._partitions()
            self.tables = [
                self._table(table, inspector)
                for name, table in sorted(self.metadata.tables.items())
                if name not in copies
            ]
        views, schema = inspector.get_view_names(), inspector.default_schema_name
        with suppress(NotImplementedError):
            views += inspector.get_materialized_view_names()
        self.left_out += [f"The view {name}." for name in views]
        if connection.dialect.name in _SNAPSHOTS:
            triggers = connection.scalars(sa.text(_TRIGGERS), {"schema": schema})
            self.left_out += [f"The trigger {name}." for name in triggers]
        if connection.dialect.name == "postgresql":
            others = sorted(set(inspector.get_schema_names()) - _OWN_SCHEMAS - {schema})
            self.left_out += [
                f"The schema {name}, with its tables." for name in others if inspector.get_table_names(name)
            ]

    def rows(self, table: str, columns: list[str]) -> Iterator[Sequence[Any]]:
        query = sa.select(*(self.metadata.tables[table].c[name] for name in columns))
        blobs = any(isinstance(column.type, sa.LargeBinary) for column in query.selected_columns)
        yield from self.connection.execute(query, execution_options={"yield_per": _PAGE_OF_BLOBS if blobs else _PAGE})

    def _partitions(self) -> set[str]:
        """PostgreSQL lists them as tables, but their rows are read through the table that they belong to."""
        if self.connection.dialect.name != "postgresql":
            return set()
        listed = "select relname from pg_class where relispartition and pg_table_is_visible(oid)"
        return set(self.connection.scalars(sa.text(listed)))

    def _table(self, table: sa.Table, inspector: sa.Inspector) -> SqlTable:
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
        for found in inspector.get_foreign_keys(name):
            parent = ".".join(filter(None, (found["referred_schema"], found["referred_table"])))
            action = found.get("options", {}).get("ondelete", "RESTRICT").upper()
            result.foreign_keys.append(
                SqlForeignKey(found["constrained_columns"], parent, found["referred_columns"], action)
            )
        for constraint in sorted(table.constraints, key=lambda constraint: str(constraint.name)):
            if isinstance(constraint, sa.UniqueConstraint):
                result.indexes.append(SqlIndex([column.name for column in constraint.columns], unique=True))
            elif isinstance(constraint, sa.CheckConstraint):
                self.left_out.append(f"{name}: the CHECK constraint {constraint.name}.")
        result.indexes += self._indexes(name, inspector)
        return result

    def _indexes(self, table: str, inspector: sa.Inspector) -> Iterator[SqlIndex]:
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
