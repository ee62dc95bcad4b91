"""Clients, orders and lines with constraints, for the tests of writes."""

from types import SimpleNamespace

from rlj_om import EmbeddedJsonModel, Field


class Address(EmbeddedJsonModel):
    city: str = Field(default="", index=True)
    street: str = ""


def declare(base):
    class Client(base, index=True):
        id: int = Field(primary_key=True)
        email: str | None = Field(default=None, unique=True)
        tags: list[str] = Field(default=[], index=True)
        address: Address | None = None

    class Order(base, index=True):
        id: int = Field(primary_key=True)
        clientid: int | None = Field(default=None, foreign_key="Client.id")
        status: str = Field(default="open", index=True)
        hits: int = Field(default=0, index=True)
        note: str = ""

    class Line(base, index=True):
        id: int = Field(primary_key=True)
        orderid: int | None = Field(default=None, foreign_key="Order.id", on_delete="cascade")
        follows: int | None = Field(default=None, foreign_key="Line.id", on_delete="cascade")

    return SimpleNamespace(Client=Client, Order=Order, Line=Line, models=(Client, Order, Line))


def ids(query):
    return sorted(row.id for row in query)


def contents(server):
    with server.client() as client:
        return {key: client.dump(key) for key in client.scan_iter()}
