from decimal import Decimal
from types import SimpleNamespace

import pydantic
import pytest

from rlj_om import Field
from tests.support.admin import AdminClient


@pytest.fixture
def shop(each_backend):
    """Clients, orders, lines and notes, with a client of their admin as `web`."""
    Base = each_backend.base()

    class Client(Base, index=True):
        id: int = Field(primary_key=True, auto=True)
        name: str = Field(index=True)
        email: str | None = Field(default=None, unique=True)

        @pydantic.field_validator("name")
        @classmethod
        def is_not_shouted(cls, name):
            if name.isupper():
                raise ValueError("Do not shout.")
            return name

        def before_save(self):
            if self.name == "nobody":
                raise ValueError("Nobody is no client.")

    class Order(Base, index=True):
        id: int = Field(primary_key=True)
        clientid: int = Field(foreign_key="Client.id", on_delete="cascade")
        total: Decimal = Field(ge=0)

    class Line(Base, index=True):
        orderid: int = Field(foreign_key="Order.id", on_delete="cascade")
        sku: str

        class Meta:
            composite_key = ("orderid", "sku")

    class Note(Base, index=True):
        orderid: int | None = Field(default=None, foreign_key="Order.id", on_delete="set_null")
        clientid: int | None = Field(default=None, foreign_key="Client.id")

    Client.add([Client(id=1, name="Vasya", email="v@example.com"), Client(id=2, name="Маша, Jr")])
    Order.add(Order(id=number, clientid=1 + number % 2, total=100 - number) for number in range(1, 31))
    Line.add([Line(orderid=2, sku="a,b/c"), Line(orderid=2, sku=""), Line(orderid=4, sku="x")])
    Note.add([Note(pk="n1", orderid=2), Note(pk="n2", clientid=2)])
    with AdminClient(Client, Order, Line, Note) as web:
        yield SimpleNamespace(web=web, Client=Client, Order=Order, Line=Line, Note=Note)
