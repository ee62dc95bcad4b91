"""The models and rows of the stored tables. This module runs on 0.2.0 too."""

from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum
from ipaddress import IPv4Address
from types import SimpleNamespace

from rlj_om import Coordinates, EmbeddedJsonModel, Field, HashModel, JsonModel, Rollup

CENTURY = 100 * 365 * 86400


class State(Enum):
    NEW = "new"
    PAID = "paid"


class Address(EmbeddedJsonModel):
    town: str = Field(index=True)
    floor: int | None = None


def declare(count):
    """Returns the models, for this number of partitions."""

    class Client(JsonModel, index=True):
        id: str = Field(primary_key=True)
        name: str = Field(index=True, case_sensitive=False)
        about: str | None = Field(default=None, full_text_search=True)
        at: Coordinates | None = Field(default=None, index=True)
        tags: list[str] = Field(default=[], index=True)
        address: Address | None = None

        class Meta:
            global_key_prefix, model_key_prefix, partitions = "shop", "client", count

    class Order(JsonModel, index=True):
        id: int = Field(primary_key=True)
        clientid: str = Field(foreign_key=Client.id)
        state: State = State.NEW
        total: Decimal = Field(index=True)
        made: datetime = Field(index=True)
        due: date
        weight: float
        first: IPv4Address
        last: IPv4Address

        class Meta:
            global_key_prefix, model_key_prefix, partitions = "shop", "order", count
            partition_by = "clientid"
            unique_together = [("clientid", "due")]
            no_overlap = [("first", "last")] if count == 1 else []
            indexes = [("state", "-made")]
            rollups = [Rollup(by="state", sum="total")]

    class Stock(JsonModel, index=True):
        store: str
        item: int
        left: int | None = Field(default=None, index=True)

        class Meta:
            global_key_prefix, model_key_prefix, partitions = "shop", "stock", count
            composite_key = ("store", "item")

    class Visit(HashModel, index=True):
        id: int = Field(primary_key=True, auto=True)
        page: str = Field(index=True)
        paid: Decimal | None = None
        code: str | None = None

        class Meta:
            global_key_prefix, model_key_prefix = "shop", "visit"

    class Price(JsonModel, index=True):
        id: int = Field(primary_key=True)
        amount: int = Field(index=True)

        class Meta:
            global_key_prefix, model_key_prefix = "shop", "price"

    return SimpleNamespace(Client=Client, Order=Order, Stock=Stock, Visit=Visit, Price=Price)


def rows(shop):
    """Returns each model's rows, in key order."""
    place, address = Coordinates(latitude=55.75, longitude=37.62), Address(town="Москва")
    made = datetime(2020, 1, 2, 9, tzinfo=timezone(timedelta(hours=3)))

    def order(key, **values):
        span = {"first": f"10.0.{key}.0", "last": f"10.0.{key}.9"}
        return shop.Order(id=key, due=date(2020, 2, key), weight=0.15838287025480557, **span, **values)

    return {
        shop.Client: [
            shop.Client(id="a", name="Маша", about="Buys dresses at the café", at=place, tags=["x"], address=address),
            shop.Client(id="rlj:x", name="Vasya"),
        ],
        shop.Order: [
            order(1, clientid="a", total="19.90", made=made),
            order(2, clientid="a", total="0.10", made=made + timedelta(1)),
            order(20, clientid="rlj:x", total=-5, made=datetime(1960, 1, 1), state="paid"),
        ],
        shop.Stock: [shop.Stock(store="a:b", item=1, left=3), shop.Stock(store="c", item=2)],
        shop.Visit: [shop.Visit(id=1, page="/", paid="1.50", code="x"), shop.Visit(id=2, page="/cart")],
        shop.Price: [shop.Price(id=key, amount=5) for key in range(10, 40)],
    }


def fill(shop):
    for row in (row for own in rows(shop).values() for row in own):
        row.save()
    shop.Order.get(20).expire(CENTURY)
    shop.Visit.get(2).expire(CENTURY)
    shop.Visit.get(1).expire_field("code", CENTURY)


def in_cents(old):
    """The function of a rewrite that was stopped after its first batch. The dump is from before it began."""
    return {**old, "amount": old["amount"] * 100}
