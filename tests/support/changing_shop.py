"""Two related tables whose changes can be followed, and a way to wait for those that cannot hang a test."""

from concurrent.futures import Future
from threading import Thread
from types import SimpleNamespace

from rlj_om import Field, Rel, relation


def declare(db, **order_settings):
    """Its models, on empty tables."""
    Base = db.base()
    Base.Meta.exclusive = True

    class Client(Base):
        id: int = Field(primary_key=True)
        name: str = ""
        tags: list[str] = []
        orders: Rel[list["Order"]] = relation()

    settings = {"partitions": db.partitions, **order_settings}
    reference = {"index": True} if settings["partitions"] > 1 else {"foreign_key": Client.id, "on_delete": "cascade"}

    class Order(Base):
        id: int = Field(primary_key=True)
        clientid: int | None = Field(default=None, **reference)
        total: int = Field(default=0, index=True)

        Meta = type("Meta", (), settings)

    return SimpleNamespace(Base=Base, Client=Client, Order=Order)


def next_within(items, is_wanted=lambda _: True, seconds=20):
    """The next item that is wanted, or TimeoutError."""
    outcome = Future()

    def take():
        try:
            outcome.set_result(next(filter(is_wanted, items)))
        except BaseException as error:
            outcome.set_exception(error)

    Thread(target=take, daemon=True).start()
    return outcome.result(seconds)
