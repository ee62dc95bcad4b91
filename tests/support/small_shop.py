"""A small shop, for the tests that spell a query out."""

from decimal import Decimal
from enum import Enum
from types import SimpleNamespace

from rlj_om import EmbeddedJsonModel, Field, Rel, relation


class Status(str, Enum):  # noqa: UP042 - its format() differs from StrEnum's
    NEW = "new"
    PAID = "paid"


class Address(EmbeddedJsonModel):
    city: str = Field(index=True)


def declare(db):
    """Its models, on empty tables."""
    Base = db.base()

    class Client(Base, index=True):
        id: int = Field(primary_key=True)
        name: str | None = Field(default=None, index=True)
        tags: list[str] = Field(default=[], index=True)
        bill: Address | None = None
        ship: Address | None = None
        orders: Rel[list["Order"]] = relation()

    class Order(Base, index=True):
        id: int = Field(primary_key=True)
        clientid: int | None = Field(default=None, foreign_key="Client.id")
        name: str = ""
        total: Decimal = Field(default=Decimal(0), index=True)
        status: Status = Field(default=Status.NEW, index=True)
        rush: bool | None = Field(default=False, index=True)
        client: Rel[Client | None] = relation()
        lines: Rel[list["Line"]] = relation()

    class Line(Base, index=True):
        id: int = Field(primary_key=True)
        orderid: int = Field(foreign_key=Order.id)
        quantity: int = 1

    return SimpleNamespace(Client=Client, Order=Order, Line=Line)


def stocked(db):
    """Vasya has one order, Маша two and Petya none. One order has no client."""
    shop = declare(db)
    Client, Order, Line = shop.Client, shop.Order, shop.Line
    Client.add(
        [
            Client(id=1, name="Vasya", tags=["a", "b"], bill=Address(city="Tver"), ship=Address(city="Oslo")),
            Client(id=2, name="Маша", tags=["b"], bill=Address(city="Oslo")),
            Client(id=3, name="Petya"),
        ]
    )
    Order.add(
        [
            Order(id=10, clientid=1, name="Car", total="100.00", status=Status.PAID, rush=True),
            Order(id=11, clientid=2, name="Dress", total="50.00", status=Status.PAID),
            Order(id=12, clientid=2, name="Маша", total="50.10", status=Status.PAID, rush=None),
            Order(id=13, name="Gift", total="0.20"),
        ]
    )
    Line.add([Line(id=100, orderid=11), Line(id=101, orderid=11, quantity=5), Line(id=102, orderid=12)])
    return shop


def ids(rows):
    """The keys of models, or of tuples of them."""
    return [tuple(model and model.id for model in row) if isinstance(row, tuple) else row.id for row in rows]
