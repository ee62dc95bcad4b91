"""Two small tables and every kind of call on them, for the tests of restricted servers."""

import asyncio

from rlj_om import Field


def shop(db):
    Base = db.base()

    class Client(Base, index=True):
        id: int = Field(primary_key=True)
        name: str = Field(index=True, unique=True)

    class Order(Base, index=True):
        id: int = Field(primary_key=True)
        clientid: int = Field(foreign_key=Client.id)
        note: str = ""

    return Client, Order


def uses(Client):
    return [
        lambda: Client.get(1),
        Client.find().all,
        lambda: asyncio.run(Client.find().aall()),
        Client(id=2, name="b").save,
        lambda: Client.delete(1),
    ]
