"""`to_arrow()` on queries and statements."""

import asyncio
import enum
import sys
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from types import SimpleNamespace
from typing import Any
from uuid import UUID

import pyarrow as pa
import pydantic
import pytest

import rlj_om
from rlj_om import EmbeddedJsonModel, Field, QueryError, Statement, alias, col, func
from tests.support import chinook
from tests.support.chinook import Album, Invoice, Track


class State(enum.Enum):
    NEW = "new"


class Address(EmbeddedJsonModel):
    city: str
    code: pydantic.SecretStr = pydantic.SecretStr("hush")
    note: str = Field(default="hush", exclude=True, stored=True)


@pytest.fixture
def shop(db):
    Base = db.base()

    class Client(Base, index=True):
        id: int = Field(primary_key=True)
        name: str

    class Order(Base, index=True):
        id: int = Field(primary_key=True)
        clientid: int = Field(foreign_key="Client.id")
        total: Decimal

    Client.add([Client(id=1, name="Ann"), Client(id=2, name="Bob")])
    Order.add([Order(id=1, clientid=1, total="0.1"), Order(id=2, clientid=1, total="12345678901234567890.125")])
    return SimpleNamespace(Client=Client, Order=Order)


def test_a_later_page_can_change_a_columns_type(each_backend, monkeypatch):
    class Reading(each_backend.base()):
        id: int = Field(primary_key=True)
        price: Decimal | None
        count: int
        anything: Any
        state: State | None

    rows = [(None, 1, "a", None), ("1.5", 2, "b", None), ("0.125", 2**70, 3, State.NEW)]
    Reading.add(Reading(id=n, price=a, count=b, anything=c, state=d) for n, (a, b, c, d) in enumerate(rows))
    with rlj_om.transaction():
        at_once = Reading.find().sort_by("id").to_arrow()
    monkeypatch.setattr("rlj_om.read.executor.BUDGET", 1)
    assert Reading.find().sort_by("id").to_arrow() == at_once
    assert at_once.schema.types[1:3] == [pa.decimal128(38, 3), pa.decimal128(38, 0)]
    assert at_once["anything"].to_pylist() == ['"a"', '"b"', "3"]


def test_each_type_has_its_arrow_type(each_backend):
    noon = datetime(2026, 3, 4, 12, 0, 0, 1)
    columns = {
        "number": (int, -(2**63), pa.int64(), ...),
        "large": (int, 2**63, pa.decimal128(38, 0), ...),
        "ratio": (float, 0.1, pa.float64(), ...),
        "price": (Decimal, Decimal("19.90"), pa.decimal128(38, 2), ...),
        "wide": (Decimal, Decimal("1" * 40 + ".5"), pa.decimal256(76, 1), ...),
        "vast": (Decimal, Decimal("1E+100"), pa.string(), "1E+100"),
        "flag": (bool, False, pa.bool_(), ...),
        "blob": (bytes, b"\xff", pa.binary(), ...),
        "naive": (datetime, noon, pa.timestamp("us"), ...),
        "zoned": (datetime, noon.replace(tzinfo=timezone(timedelta(hours=3))), pa.timestamp("us", "UTC"), ...),
        "day": (date, noon.date(), pa.date32(), ...),
        "clock": (time, noon.time(), pa.time64("us"), ...),
        "zoned_clock": (time, time(1, tzinfo=UTC), pa.string(), "01:00:00+00:00"),
        "wait": (timedelta, timedelta(microseconds=-1), pa.duration("us"), ...),
        "state": (State, State.NEW, pa.string(), "new"),
        "uuid": (UUID, UUID(int=1), pa.string(), str(UUID(int=1))),
        "token": (pydantic.SecretBytes, b"hush", pa.string(), "**********"),
        "prices": (list[Decimal], [Decimal("0.5")], pa.list_(pa.decimal128(38, 1)), ...),
        "address": (
            Address,
            Address(city="Omsk"),
            pa.struct({"city": pa.string(), "code": pa.string()}),
            {"city": "Omsk", "code": "**********"},
        ),
        "extra": (dict[str, Any], {"a": [1]}, pa.string(), '{"a":[1]}'),
    }
    fields = {name: (annotation | None, None) for name, (annotation, *_) in columns.items()}
    fields["digest"] = (str, Field(default="hush", exclude=True, stored=True))
    Thing = pydantic.create_model("Thing", __base__=each_backend.base(), __module__=__name__, **fields)
    empty = Thing.find().to_arrow()
    assert (empty.num_rows, empty["day"].type, empty["prices"].type) == (0, pa.date32(), pa.list_(pa.decimal128(38, 0)))

    Thing.add([Thing(pk="1", **{name: column[1] for name, column in columns.items()}), Thing(pk="2")])
    table = Thing.find().sort_by("pk").to_arrow()
    table.validate(full=True)
    assert table.column_names == ["pk", *columns]
    for name, (_, value, arrow_type, expected) in columns.items():
        assert (table[name].type, table[name].to_pylist()) == (
            arrow_type,
            [value if expected is ... else expected, None],
        )
    assert Thing.find(Thing.pk == "1").values("address__city").to_arrow().to_pylist() == [{"address__city": "Omsk"}]


def test_columns_are_named_as_the_results_are(shop):
    Client, Order = shop.Client, shop.Order
    joined = Client.find().left_join(Order).sort_by(Client.id, Order.id)
    assert joined.offset(2).to_arrow().to_pylist() == [
        {"client.id": 2, "name": "Bob", "order.id": None, "clientid": None, "total": None}
    ]
    totals = Client.find().join(Order).group_by(Client).select(Client, col(func.sum(Order.total)).label("paid"))
    assert totals.to_arrow().to_pylist() == [{"id": 1, "name": "Ann", "paid": Decimal("12345678901234567890.225")}]
    assert Order.find().group_by(Order.clientid).to_arrow().to_pydict() == {"clientid": [1]}
    assert Client.find().only("name").to_arrow().column_names == ["name", "id"]
    assert Client.find().values().to_arrow().column_names == ["id", "name"]
    assert len(set(Client.find().join(alias(Client), on=True).to_arrow().column_names)) == 4
    ordered = Client.find().sort_by("name")
    assert asyncio.run(ordered.after(ordered.first()).ato_arrow()).to_pydict() == {"id": [2], "name": ["Bob"]}


def test_a_transaction_sees_its_own_writes(shop):
    with rlj_om.transaction():
        shop.Client.create(id=3, name="Cy")
        assert shop.Client.find().to_arrow().num_rows == 3
        assert Statement("select * from client", models=[shop.Client]).to_arrow().num_rows == 3


def test_no_model_is_built(shop, monkeypatch):
    monkeypatch.setattr(type(shop.Order.__table__.codec), "parse", None)
    assert shop.Client.find().join(shop.Order).to_arrow().num_rows == 2


def test_a_statements_columns_have_their_types(shop):
    def run(text):
        return Statement(text, models=[shop.Client, shop.Order]).to_arrow()

    ranked = run("select total, rank() over (order by id) n, iif(id = 1, 'a', 2) mixed from [order] order by id")
    assert ranked.schema == pa.schema({"total": pa.decimal128(38, 3), "n": pa.int64(), "mixed": pa.string()})
    assert ranked["total"][1].as_py() == Decimal("12345678901234567890.125")
    assert run("select id, total from [order] where id > 5").schema.types == [pa.int64(), pa.decimal128(38, 0)]
    assert run("explain select * from client").column_names == ["plan"]


def test_chinook_as_sqlite_has_it(each_backend):
    original = chinook.load()
    by_album = Album.find().join(Track).group_by(Album.AlbumId).sort_by(Album.AlbumId)
    for query, text in [
        (Invoice.find().sort_by("pk"), f"select {', '.join(Invoice.model_fields)} from Invoice order by InvoiceId"),
        (
            by_album.select(Album.Title, func.count(), func.max(Track.UnitPrice)),
            "select Title, count(*), max(UnitPrice) from Album join Track using (AlbumId) "
            "group by AlbumId order by AlbumId",
        ),
    ]:
        for table in (query.to_arrow(), Statement(text, models=chinook.MODELS).to_arrow()):
            rows = [tuple(map(chinook.as_in_sqlite, row.values())) for row in table.to_pylist()]
            assert rows == original.execute(text).fetchall()


def test_the_missing_extra_is_named(shop, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(QueryError, match=r"rlj-om\[arrow\]"):
        shop.Client.find().to_arrow()
