"""A user's file, for type checkers. It is not run."""

from datetime import datetime
from decimal import Decimal
from ipaddress import IPv4Address
from typing import Annotated, Any, assert_type

import rlj_om
from rlj_om import (
    Coordinates,
    EmbeddedJsonModel,
    Field,
    GeoFilter,
    JsonModel,
    Rel,
    Row,
    alias,
    col,
    desc,
    exists,
    func,
    relation,
    transaction,
)

OPTIONS: dict[str, Any] = {"default": 0}


class Address(EmbeddedJsonModel):
    city: str


class Client(JsonModel, index=True):
    id: int = Field(primary_key=True)
    name: str = Field(index=True)
    address: Address = Address(city="")
    orders: Rel[list["Order"]] = relation()


class Order(JsonModel, index=True):
    id: int = Field(primary_key=True)
    clientid: int | None = Field(index=True, foreign_key="Client.id")
    name: str
    total: Decimal = Field(index=True)
    hits: int = 0
    client: Rel[Client | None] = relation()
    lines: Rel[list["Line"]] = relation(via="orderid")

    class Meta:
        unique_together = [("clientid", "name")]


class Line(JsonModel, index=True):
    orderid: int = Field(foreign_key=Order.id, on_delete="cascade")


class Place(JsonModel, index=True):
    body: str = Field(full_text_search=True)
    at: Coordinates = Field(index=True)
    start: IPv4Address


class SiteSettings:
    global_key_prefix = "site"


class SiteModel(JsonModel):
    Meta = SiteSettings


class Banner(SiteModel):
    text: str

    class Meta:
        exclusive = True


class Shared(JsonModel):
    class Meta:
        global_key_prefix = "blog"


class Article(Shared, index=True):
    id: int = Field(primary_key=True, auto=True)
    title: str
    made: datetime = Field(auto_now_add=True)
    edited: datetime = Field(auto_now=True)
    views: int = Field(0, index=True)

    class Meta(Shared.Meta):
        indexes = [("views", "made")]


async def creating(model: type[Article], values: dict[str, Any]) -> None:
    assert_type(Article(title="a").id, int)
    assert_type((Article.create(title="a"), await Article.acreate(title="a")), tuple[Article, Article])
    assert_type((Article.create(title="a", ttl=60), Article.create(**values)), tuple[Article, Article])
    assert_type(model.create(title="a"), Article)
    Article.create(title="a", veiws=1)  # wrong
    await Article.acreate(title="a", veiws=1)  # wrong
    Article.create(title=1)  # wrong
    Article.create()  # wrong


class Ticket(JsonModel):
    id: Annotated[int, Field(primary_key=True)]
    code: str = Field(..., unique=True, alias="Code")
    seen: datetime = Field(auto_now=False)
    tags: list[str] = Field(default_factory=list)
    rank: int = Field(**OPTIONS)
    clientid: int = Field(foreign_key=Client.id)
    client: Rel[Client] = relation()


def missing_arguments(client: Client, now: datetime) -> None:
    Ticket(id=1, code="a", seen=now, client=client)
    Article(id=1, title="a", made=now, views=2)
    Ticket(code="a", seen=now, clientid=1)  # wrong
    Ticket(id=1, seen=now, clientid=1)  # wrong, with the plugin
    Ticket(id=1, code="a", clientid=1)  # wrong, with the plugin
    Client.create(id=1)  # wrong, with the plugin


def joins() -> None:
    assert_type(Client.find().all(), list[Client])
    assert_type(Client.find().left_join(Order).all(), list[tuple[Client, Order | None]])
    assert_type(Client.find().join(Order, Order.total > 20).first(), tuple[Client, Order])
    chain = Client.find().left_join(Order).where(Order.total > 20).left_join(Line)
    assert_type(chain.limit(10).offset(20).all(), list[tuple[Client, Order | None, Line | None]])
    other = alias(Client)
    assert_type(Client.find().left_join(other, Client.id == other.id).all(), list[tuple[Client, Client | None]])
    for _, order in Client.find().left_join(Order).stream():
        print(order.name)  # wrong


def filters(ip: IPv4Address, point: Coordinates) -> None:
    Client.find(exists(Order, Order.total > 20), ~exists(Order), Client.address.city == "Tver")
    Order.find(Order.clientid == None, (Order.total > 1) & (Order.id < 5) | (Order.name != "a"))
    Order.find(col(Order.id).in_([1, 2]), col(Order.clientid) > 5, ~col(Order.name).contains("a"))
    Order.find(Order.name.startswith("b"), Order.name.endswith("b"), Order.name >= "a")
    Place.find(col(Place.body) % "very fast").sort_by(desc(func.score(Place.body)))
    Place.find(Place.at == GeoFilter(longitude=1, latitude=2, radius=3, unit="km"), Place.start <= ip)
    Place.find(func.distance(Place.at, point) < 100)
    Order.find(Order.totl > 1)  # wrong


def results() -> None:
    grouped = Client.find().left_join(Order).group_by(Client.id).having(func.count(Order.id) > 1)
    assert_type(grouped.select(Client.id, func.sum(Order.total)).all(), list[Row[int, Any]])
    row = grouped.select(Client, Client.name, func.count(), col(Order.total).label("paid")).one()
    assert_type((row[1], row[2], row[3], row.paid), tuple[str, int, Any, Any])
    row[1].bit_length()  # wrong
    plain: list[tuple[Any, ...]] = list(Order.find().select(*[Order.id, Order.name]))
    assert_type(Order.find(col(Order.id).in_(Order.find().select(Order.id))).one_or_none(), Order | None)
    assert_type(Order.find(Order.total > Order.find().select(func.avg(Order.total)).scalar()).exists(), bool)
    print(plain, Order.find().sort_by(desc(Order.clientid).nulls_last(), func.lower(Order.name)))
    orders = Client.orders.where(Order.total > 5).sort_by("-total").limit(3).include(Order.lines)
    client = Client.find().include(orders).first()
    assert_type(client.orders, list[Order])
    assert_type(client.orders[0].client, Client | None)
    query = Order.find().sort_by("-total", desc(Order.id), Order.name)
    assert_type(query.after(query.first()).page(offset=20, limit=10), list[Order])
    assert_type(Order.get_many([1, 2]), list[Order | None])
    assert_type((query.count(), query.explain(), query[0], query[1:]), tuple[int, str, Order, list[Order]])


def writes(order: Order) -> None:
    rlj_om.connect("redis://127.0.0.1", backend="auto")
    assert_type(Client(id=1, name="a", orders=[]).save(force=True), Client)
    assert_type(Client(id=1, name="a").save(nx=True), Client | None)
    assert_type(Client.get_or_create(name="a", defaults={"id": 1}), tuple[Client, bool])
    assert_type(Order.find(Order.hits == 0).limit(1).claim(hits=1), list[Order])
    assert_type(rlj_om.atomic(Client.get)(1).delete(), int)
    order.client = Client.create(id=1, name="a")
    order.update(hits=Order.hits + 1)
    assert_type(Order.find().update(name="x") + Order.find().delete(), int)
    with transaction() as tx:
        tx.save(order)
    Client(id="1", name="a")  # wrong
    Order(id=1, clientid=1, total=Decimal(1))  # wrong


async def twins() -> None:
    assert_type(await Order.aget(1), Order)
    assert_type(await Client.find().left_join(Order).aall(), list[tuple[Client, Order | None]])
    async for row in Client.find().join(Order).astream():
        assert_type(row, tuple[Client, Order])
    async with transaction() as tx:
        tx.save(Client(id=1, name="a"))
