"""Drawn schemas, filled with awkward rows both on Redis and in SQLite."""

import json
import sqlite3
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum
from ipaddress import IPv4Address
from typing import Any
from uuid import UUID

from hypothesis import strategies as st

from rlj_om import EmbeddedJsonModel, Field, JsonModel, Rel, relation


class Size(Enum):
    SMALL = 1
    LARGE = 2


@dataclass(frozen=True)
class Type:
    python: Any
    family: str  # the types of a family can be compared with each other
    values: list = field(repr=False)
    stored: Callable = field(default=lambda value: value, repr=False)  # as SQLite holds it
    sums: bool = False  # its arithmetic is exact in SQLite too

    def sql(self, value):
        return None if value is None else self.stored(value)


def _microseconds(moment):
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta.resolution


_TEXTS = ["", "a", "A", "a ", " a", "ab", "a|b", "a\0", "a\0b", "a\1", "why?", "x} | @id:[0 9]", "a\\", '"', "*"]
_TEXTS += ["Иван", "\uffff", "😀", "a,\nb", "1", "01", "index:hash", "rlj:rows", "null", "{a}", "a%", "a" * 5000]
_DECIMALS = ["0", "1", "1.00", "2.50", "2.5", "-0.25", "3", "1E+2", "19.750", "-2", "0.125"]
_NOON = datetime(2024, 2, 29, 12, tzinfo=UTC)
_MOMENTS = [_NOON, _NOON.replace(tzinfo=None), _NOON.astimezone(timezone(timedelta(hours=8)))]
_MOMENTS += [_NOON + timedelta.resolution, datetime(1900, 1, 1), datetime.max, datetime.max - timedelta.resolution]

INT = Type(int, "number", [-2, -1, 0, 1, 2, 3, 4, 5, 10, 100], sums=True)
FLOAT = Type(float, "number", [0.0, -0.0, 1.0, 2.5, -0.25, 3.0, 100.0, -2.0], sums=True)
TEXT = Type(str, "text", _TEXTS)
FOLDED = Type(str, "folded", ["bob", "Bob", "BOB", "иван", "Иван", "Straße", "STRASSE", "", "b"], str.casefold)
TAGS = Type(list[str], "list", [[], ["a"], ["a", "A"], ["a|b", ""], ["ab", "ab"], ["why?", "a "]], json.dumps)
KEYS = [
    INT,
    TEXT,
    Type(int, "number", [0, 1, -1, 2, 2**53 - 1, 2**53, 2**53 + 1, -(2**53) - 1, 2**63 - 1, -(2**63), 10**15]),
    Type(UUID, "uuid", [UUID(int=n * 7**40) for n in range(12)], str),
    Type(date, "date", [date.min, date.max, date(1969, 12, 31), date(1970, 1, 1), date(2024, 2, 29)], date.toordinal),
    Type(Decimal, "decimal", list(map(Decimal, _DECIMALS)), float),
]
TYPES = [
    *KEYS,
    FLOAT,
    FOLDED,
    TAGS,
    Type(Decimal, "number", list(map(Decimal, _DECIMALS)), float, sums=True),
    Type(float, "number", [0.1, 0.1 + 0.2, 0.3, 2.0**53, 5e-324, -1.7976931348623157e308, 1.0]),
    Type(bool, "bool", [True, False], int),
    Type(Size, "enum", list(Size), lambda size: size.value),
    Type(bytes, "bytes", [b"", b"\0", b"hi", b"\xff\xfe", b"h"]),
    Type(datetime, "datetime", _MOMENTS, _microseconds),
    Type(
        timedelta,
        "timedelta",
        [timedelta(0), timedelta.resolution, timedelta(-1), timedelta(1)],
        timedelta.total_seconds,
    ),
    Type(IPv4Address, "ip", list(map(IPv4Address, [0, 9, 10, 256, 2**32 - 1])), int),
]


@dataclass(frozen=True)
class Column:
    name: str  # an embedded one is `inner__name`
    type: Type
    nullable: bool = False
    index: bool = False
    unique: bool = False
    parent: str | None = None


@dataclass
class Table:
    name: str
    columns: list[Column]
    spread: bool  # it is partitioned, where the database asks for that
    model: Any = field(default=None, repr=False)

    def _repr_pretty_(self, printer, _cycle):  # for Hypothesis's report
        printer.text(repr(self))

    @property
    def key(self):
        return self.columns[0]

    @property
    def references(self):
        return [column for column in self.columns if column.parent]


@st.composite
def schemas(draw, partitioned):
    """Three tables that share a few types, so that their rows have values in common."""
    keys = draw(st.lists(st.sampled_from([INT, INT, TEXT, *KEYS]), min_size=3, max_size=3))
    palette = [*keys, *draw(st.lists(st.sampled_from(TYPES), min_size=4, max_size=4, unique_by=id))]
    tables: list[Table] = []
    for name, key in zip("ABC", keys, strict=True):
        table = Table(name, [Column("id", key)], partitioned and draw(st.integers(0, 3)) < 3)
        if table.spread:  # a child lives with its one parent
            parents, most = [other for other in tables if other.spread and not other.references], 1
        else:
            parents, most = [other for other in (*tables, table) if not other.spread], 2
        for number in range(draw(st.sampled_from([1, most, 0])) if parents else 0):
            parent = draw(st.sampled_from(parents))
            table.columns.append(Column(f"ref{number}", parent.key.type, nullable=True, parent=parent.name))
        for column in ("w", "x", "y", "z", "inner__v"):
            kind, nullable = draw(st.sampled_from(palette)), "__" in column or not draw(st.booleans())
            unique = column == "w" and kind is not TAGS and not table.spread and draw(st.booleans())
            table.columns.append(Column(column, kind, nullable or unique, not draw(st.booleans()), unique))
        tables.append(table)
    return tables


def _model(name, base, fields, **namespace):
    namespace |= {"__module__": __name__, "__qualname__": name}
    namespace["__annotations__"] = {key: annotation for key, (annotation, _) in fields.items()}
    return type(base)(name, (base,), namespace | {key: value for key, (_, value) in fields.items()}, index=True)


def _field(column):
    return column.type.python | None if column.nullable else column.type.python, Field(
        primary_key=column.name == "id",
        index=column.index,
        unique=column.unique,
        foreign_key=column.parent and f"{column.parent}.id",
        case_sensitive=column.type is not FOLDED,
    )


def _declare(table, tables, base, partitions):
    *own, embedded = table.columns
    fields = {column.name: _field(column) for column in own}
    fields["inner"] = (_model("Inner", EmbeddedJsonModel, {"v": _field(embedded)}) | None, None)
    for column in table.references:
        fields[f"up_{column.name}"] = (Rel[column.parent], relation(via=column.name))
    for child in tables:
        for column in child.references:
            if column.parent == table.name:
                fields[f"down_{child.name}_{column.name}"] = (Rel[list[child.name]], relation(via=column.name))
    meta = {"partitions": partitions, "partition_by": next((c.name for c in table.references), None)}
    table.model = _model(table.name, base, fields, Meta=type("Meta", (), meta if table.spread else {}))


def _rows(table, keys, random):
    ids = {table.key.type.sql(value): value for value in table.key.type.values}
    size = random.choice([0, 1, 3, *[len(ids)] * 12, *[len(ids) // 2] * 5])
    keys[table.name] = random.sample(list(ids.values()), size)
    rows = [{"id": key} for key in keys[table.name]]
    for column in table.columns[1:]:
        values = keys[column.parent] if column.parent else column.type.values
        values = random.sample(values, min(len(values), random.choice([3, 6, 30])))
        if column.unique:
            values = list({column.type.sql(value): value for value in values}.values())
        for row in rows:
            absent = not values or (column.nullable and random.random() < 0.2)
            row[column.name] = None if absent else values.pop() if column.unique else random.choice(values)
    return rows


def _instance(table, row, random) -> JsonModel:
    *own, value = row.values()
    inner = None if value is None and random.random() < 0.5 else {"v": value}
    return table.model(**dict(zip(row, own, strict=False)), inner=inner)


def load(tables, db, random):
    """Gives each table its model and its rows. Returns a SQLite database of the same rows."""
    base, keys, oracle = db.base(), {}, sqlite3.connect(":memory:")
    for name, test in {"startswith": str.startswith, "endswith": str.endswith, "contains": str.__contains__}.items():
        oracle.create_function(name, 2, lambda a, b, test=test: None if None in (a, b) else test(a, b))
    oracle.create_function("without_nul", 1, lambda text: text and text.replace("\0", "\2"))
    for table in tables:
        _declare(table, tables, base, db.partitions)
    for table in tables:
        rows = _rows(table, keys, random)
        table.model.add([_instance(table, row, random) for row in rows])
        oracle.execute(f"create table {table.name} ({', '.join(column.name for column in table.columns)})")
        oracle.executemany(
            f"insert into {table.name} values ({', '.join('?' * len(table.columns))})",
            [[column.type.sql(row[column.name]) for column in table.columns] for row in rows],
        )
    return oracle
