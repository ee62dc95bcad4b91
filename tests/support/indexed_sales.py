"""Shops and their sales, with compound indexes and rollups, beside the same rows in SQLite."""

import sqlite3
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import StrEnum

from rlj_om import Field, Rel, Rollup, relation

START = datetime(2020, 1, 1, tzinfo=UTC)
TEXTS = ["", "a", "a\0", "a\1", "a\1\3", "a\2", "ab", "b", 'q"', "é", "\U0010ffff"]
SHOPS = 6
FIELDS = ("id", "shopid", "state", "kind", "price", "units", "made", "paid")


class Kind(StrEnum):
    CASH = "cash"
    CARD = "card"


def declare(db):
    base = db.base()

    class Shop(base, index=True):
        id: int = Field(primary_key=True)
        city: str
        sales: Rel[list["Sale"]] = relation()

        class Meta:
            partitions = db.partitions

    class Sale(base, index=True):
        id: int = Field(primary_key=True)
        shopid: int | None = Field(foreign_key="Shop.id", on_delete="cascade")
        state: str | None = Field(index=True)
        kind: Kind
        price: Decimal | None = Field(index=True)
        units: int
        made: datetime = Field(index=True)
        paid: bool = Field(default=False, index=True)

        class Meta:
            partitions = db.partitions
            partition_by = "shopid"
            indexes = [("state", "made"), ("shopid", "-made"), ("kind", "-state", "-price"), ("units", "price")]
            rollups = [
                Rollup(by="state"),
                Rollup(by="shopid", sum=("price", "units")),
                Rollup(by=("kind", "shopid"), sum="price"),
            ]

    return Shop, Sale


def drawn_value(chance, field):
    """Few enough of each that rows tie."""
    return chance.choice(
        {
            "id": range(-5, 120),
            "shopid": [None, *range(SHOPS - 1)],
            "state": [None, *TEXTS],
            "kind": list(Kind),
            "price": [None, *map(Decimal, ["-12.5", "-1", "0", "0.25", "1", "1.5", "10", "100.75"])],
            "units": [-10, -1, 0, 2, 9, 10],
            "made": [START + timedelta(days=days) for days in range(12)],
            "paid": [False, True],
        }[field]
    )


def drawn_sale(chance, key):
    return {field: drawn_value(chance, field) for field in FIELDS} | {"id": key}


def in_sql(value):
    """Every price and sum of prices is exact as a double."""
    if isinstance(value, datetime):
        return value.timestamp()
    if isinstance(value, str):  # as bytes, since SQLite's text ends at NUL
        return value.encode()
    return float(value) if isinstance(value, Decimal) else value


def oracle(shops, sales):
    connection = sqlite3.connect(":memory:")
    connection.execute("create table shop (id, city)")
    connection.execute(f"create table sale ({', '.join(FIELDS)})")
    connection.executemany("insert into shop values (?, ?)", [(key, in_sql(city)) for key, city in shops.items()])
    rows = [[in_sql(sale[field]) for field in FIELDS] for sale in sales.values()]
    connection.executemany(f"insert into sale values ({', '.join('?' * len(FIELDS))})", rows)
    return connection
