"""Models for timing each feature: narrow ones with integer keys, and wide ones with ULIDs."""

import random
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from benchmarks import data
from rlj_om import EmbeddedJsonModel, Field, JsonModel, Rel, relation


class Client(JsonModel, index=True):
    id: int = Field(primary_key=True)
    name: str = Field(index=True)
    orders: Rel[list["Order"]] = relation()


class Order(JsonModel, index=True):
    id: int = Field(primary_key=True)
    clientid: int = Field(foreign_key=Client.id, on_delete="cascade")
    name: str
    total: Decimal = Field(index=True)


class Line(JsonModel, index=True):
    id: int = Field(primary_key=True)
    orderid: int = Field(foreign_key=Order.id, on_delete="cascade")
    quantity: int


class Address(EmbeddedJsonModel):
    street: str
    city: str
    verified: datetime


class WideClient(JsonModel, index=True):
    name: str = Field(index=True)
    joined: datetime
    address: Address
    orders: Rel[list["WideOrder"]] = relation()


class WideOrder(JsonModel, index=True):
    clientid: str = Field(foreign_key="WideClient.pk", on_delete="cascade")
    name: str
    total: Decimal = Field(index=True)
    placed: datetime = Field(index=True)
    shipped: datetime | None
    address: Address
    tags: list[str]
    note: str


class WideLine(JsonModel, index=True):
    orderid: str = Field(foreign_key="WideOrder.pk", on_delete="cascade")
    quantity: int


NARROW, WIDE = (Client, Order, Line), (WideClient, WideOrder, WideLine)


def fill(models, orders):
    """A tenth as many clients as orders, and a line for every tenth order."""
    clients, chance = max(orders // 10, 5), random.Random(4)
    rows = [data.clients(clients), data.orders(orders, clients, seed=5)]
    rows.append({"id": n, "orderid": n, "quantity": n % 7} for n in range(1, orders + 1, 10))

    def moment():
        return datetime(2024, 1, 1, tzinfo=UTC) + timedelta(seconds=chance.uniform(0, 3e7))

    def widened(row):
        keys = {name: f"01J{row[name] * 7919:023d}" for name in ("id", "clientid", "orderid") if name in row}
        address = Address(street=f"{row['id']} High Street", city="Nizhny Novgorod", verified=moment())
        times = {"joined": moment(), "placed": moment(), "shipped": moment()}
        return row | keys | times | {"pk": keys["id"], "address": address, "tags": ["gift", "eu"], "note": "n" * 200}

    for model, some in zip(models, rows, strict=True):
        data.load(model, map(widened, some) if models is WIDE else some)
