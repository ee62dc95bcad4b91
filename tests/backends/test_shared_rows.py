"""On the search backend, rows are shared both ways with stock redis-om."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from types import SimpleNamespace
from uuid import UUID

import pytest
import redis_om

import rlj_om
from rlj_om import exists, func


class Status(str, Enum):  # noqa: UP042 - its format() differs from StrEnum's
    NEW = "new"
    PAID = "paid"


def shop(library, prefix, **settings):
    """The same declarations for either library, but for the foreign key."""
    Field, linked = library.Field, {"foreign_key": "Client.id"} if library is rlj_om else {}

    def meta(name):
        return type("Meta", (), {"global_key_prefix": prefix, "model_key_prefix": name, **settings})

    class Address(library.EmbeddedJsonModel, index=True):
        city: str = Field(index=True)
        Meta = type("Meta", (), {"embedded": True, **settings})

    class Client(library.JsonModel, index=True):
        id: int = Field(primary_key=True, index=True)
        name: str = Field(index=True)
        tags: list[str] = Field(default=[], index=True)
        address: Address | None = None
        Meta = meta("client")

    class Order(library.JsonModel, index=True):
        clientid: int | None = Field(default=None, index=True, **linked)
        total: Decimal = Field(index=True)
        status: Status = Field(default=Status.NEW, index=True)
        rush: bool = Field(default=False, index=True)
        created: datetime = Field(default=datetime(2024, 2, 29, 9, 0, 0, 1, tzinfo=UTC), index=True)
        due: date = Field(default=date(2024, 3, 1), index=True)
        opens: time = time(9, 30)
        wait: timedelta = timedelta(hours=1.5)
        token: UUID = UUID(int=7)
        scan: bytes = b"\xfb\xff"
        Meta = meta("order")

    class Queue(library.JsonModel, index=True):
        status: Status = Field(primary_key=True)
        Meta = meta("queue")

    return SimpleNamespace(Client=Client, Order=Order, Queue=Queue)


@pytest.fixture
def shops(search_db):
    search_db.base()
    with search_db.client(decode_responses=True) as client:
        yield shop(redis_om, search_db.prefix, database=client), shop(rlj_om, search_db.prefix)


def fill(models):
    models.Client(id=1, name="Vasya", tags=["a", "b"], address={"city": "Tver"}).save()
    models.Client(id=2, name="Маша").save()
    models.Order(pk="x", clientid=1, total="19.90", status=Status.PAID, rush=True).save()
    models.Order(pk="y", total=100).save()


def fields(model):
    return {name: value for name, value in model.model_dump().items() if name not in ("pk", "address")}


@pytest.mark.parametrize("first_use", ["before", "after"])
def test_stock_rows_are_found_and_joined(shops, first_use):
    stock, ours = shops
    Client, Order = ours.Client, ours.Order
    if first_use == "before":
        assert Client.find().left_join(Order).all() == []
    fill(stock)
    for _ in ("as they were written", "once they are in every index"):
        joined = Client.find().left_join(Order).sort_by("name").limit(5)
        assert [(client.id, order and order.pk) for client, order in joined] == [(1, "x"), (2, None)]
        assert fields(Order.get("x")) == fields(stock.Order.get("x"))
        assert Client.find(Client.tags << ["b"], Client.address.city == "Tver").first().id == 1
        assert Client.find(Client.name.startswith("М"), ~exists(Order)).first().id == 2
        assert Order.find(Order.clientid == None).first().pk == "y"
        for found in (Order.total == Decimal("19.9"), Order.status << [Status.PAID], Order.rush):
            assert [order.pk for order in Order.find(found, Order.due == date(2024, 3, 1))] == ["x"]
        assert Order.find().select(func.sum(Order.total)).all() == [(Decimal("119.9"),)]
        assert (Client.find().count(), sorted(Order.all_pks())) == (2, ["x", "y"])
        rlj_om.migrate(Client, Order)


def test_stock_reads_and_finds_our_rows(shops):
    stock, ours = shops
    for model in (stock.Client, stock.Order):
        model.db().execute_command("FT.CREATE", model.Meta.index_name, *model.redisearch_schema().split())
    fill(ours)
    assert fields(stock.Order.get("x")) == fields(ours.Order.get("x"))
    assert stock.Client.get(1).address.city == "Tver"
    assert [client.id for client in stock.Client.find(stock.Client.name == "Vasya")] == [1]
    assert [order.pk for order in stock.Order.find(stock.Order.total < 20, stock.Order.due == date(2024, 3, 1))] == [
        "x"
    ]
    assert sorted(stock.Order.all_pks()) == ["x", "y"]


def test_a_stock_write_over_our_row_is_seen(shops):
    stock, ours = shops
    Order = ours.Order
    fill(ours)
    stock.Order.get("x").update(total=Decimal("500.5"), clientid=2)
    assert [order.total for order in Order.find().sort_by("-total").limit(1)] == [Decimal("500.5")]
    assert Order.find(Order.total < 50).all() == []
    assert ours.Client.find().join(Order).select(ours.Client.id).all() == [(2,)]
    stock.Order.delete("x")
    assert [order.pk for order in Order.find().sort_by("total").limit(1)] == ["y"]


def test_an_enum_key_has_stocks_name(shops):
    stock, ours = shops
    stock.Queue(status=Status.NEW).save()
    ours.Queue(status=Status.PAID).save()
    assert (ours.Queue.get(Status.NEW).status, stock.Queue.get(Status.PAID).status) == (Status.NEW, Status.PAID)
