"""A write of one row takes one round trip, and a second if it replaces or deletes a row that was not read."""

import random
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import pytest
import redis_om
from hypothesis import given, settings
from hypothesis import strategies as st

import rlj_om
from rlj_om import (
    ConflictError,
    Field,
    ForeignKeyError,
    Rollup,
    SchemaError,
    ServerError,
    StorageError,
    UniqueError,
    func,
)
from tests.support.orders import contents, declare, ids
from tests.support.proxy import proxy
from tests.support.servers import wait_until
from tests.support.written_sales import ROWS, sales


def test_rows_are_replaced_and_deleted_unread(each_backend):
    with proxy(each_backend.server, delay=0) as link, rlj_om.connected(link.url):
        Shop, Sale = sales(each_backend.base())
        Sale(id=-5).save()
        link.round_trips = 0
        for row in [*ROWS, *ROWS[::-2]]:
            Sale(id=10, **row).save()
        for row in ROWS:
            assert Sale(id=10, **row).save(xx=True)
            assert Sale.delete(10) == 1
            assert Sale(id=10, **row).save(ttl=None, nx=True)
        assert link.round_trips == 2 * 8 - 1 + 5 * len(ROWS)
        assert Sale.find().sort_by("id").all() == [Sale(id=-5), Sale(id=10, **ROWS[-1])]
        assert rlj_om.check(Shop, Sale) == []


def test_an_unread_row_gives_up_its_deadline_only_for_another(lone_shop):
    Order = lone_shop.Order
    with proxy(lone_shop.db.server, delay=0) as link, rlj_om.connected(link.url):
        Order(id=1).save(ttl=100)
        link.round_trips = 0
        Order(id=1, hits=1).save(ttl=500)
        Order(id=2).save(ttl=500)
        assert (Order.delete(2), link.round_trips) == (1, 5)
        assert 400 < Order(id=1, hits=2).save().ttl() <= 501
        assert Order.delete(1) == 1
    names = lone_shop.db.keys()
    assert {key.rpartition(":")[2] for key in names if ".Order:" in key} == {"meta", "log", "writers"}


@pytest.mark.parametrize("size", [50_000, 200_000])
def test_a_large_row_that_is_not_as_expected(shop, size):
    Order = shop.Order
    old = Order(id=1).save()
    Order(id=1, note="x" * size).save()
    with pytest.raises(ConflictError):
        old.save()
    old.update(hits=Order.hits + 1)
    assert Order(id=1).save(nx=True) is None
    assert Order(id=1, note="y" * size).save() == Order.get(1)
    assert Order.delete(1) == 1


def test_a_hash_is_deleted_unread(each_backend):
    class Item(rlj_om.HashModel):
        id: int = Field(primary_key=True)
        name: str = Field(index=True)
        price: Decimal = Field(index=True)

        class Meta:
            global_key_prefix = each_backend.base().Meta.global_key_prefix

    with proxy(each_backend.server, delay=0) as link, rlj_om.connected(link.url):
        Item(id=1, name="a", price="1.50").save()
        link.round_trips = 0
        assert (Item.delete(1), link.round_trips) == (1, 2)
        assert (Item.find().count(), rlj_om.check(Item)) == (0, [])


def test_a_write_that_has_nothing_to_do_or_is_out_of_date_takes_one_trip(lone_shop):
    Order = lone_shop.Order
    with proxy(lone_shop.db.server, delay=0) as link, rlj_om.connected(link.url):
        old = Order(id=1).save()
        Order.get(1).update(hits=1)
        lone_shop.Client(id=1).save()
        link.round_trips = 0
        assert (Order.delete(2), Order(id=2).save(xx=True), Order(id=1).save(nx=True)) == (0, None, None)
        with pytest.raises(ConflictError):
            old.save()
        assert lone_shop.Client.delete(1) == 1
        Order(id=3).save(ttl=100)
        assert link.round_trips == 7


@pytest.mark.parametrize("db", ["search", "redis8"], indirect=True)
def test_no_entry_is_left_whatever_the_row_held(db):
    Shop, Sale = sales(db.base())
    zones = st.sampled_from([None, UTC, timezone(timedelta(hours=5, minutes=45))])
    values = st.fixed_dictionaries(
        {},
        optional={
            "code": st.text("aAßİ\0\1/", max_size=3),
            "total": st.decimals(allow_nan=False, allow_infinity=False, min_value=-(10**50), max_value=10**50),
            "weight": st.floats(allow_nan=False, allow_infinity=False),
            "made": st.datetimes(datetime(2, 1, 1), datetime(9998, 1, 1), timezones=zones),
            "due": st.dates(),
            "tags": st.lists(st.text("éÉeE\1", max_size=2), max_size=3),
        },
    )

    @settings(max_examples=60)
    @given(values, values)
    def replace_and_delete(first, second):
        Sale(id=1, **first).save()
        Sale(id=1, **second).save()
        assert Sale.delete(1) == 1

    replace_and_delete()
    names = db.keys()
    assert {key.rpartition(":")[2] for key in names if ".Sale:" in key} == {"meta", "log", "writers"}
    assert rlj_om.check(Shop, Sale) == []


def test_drawn_unread_writes_beside_expiry_and_redis_om(each_backend):
    class Sale(each_backend.base()):
        id: int = Field(primary_key=True)
        state: str = Field(index=True)
        total: int = Field(index=True)

        class Meta:
            model_key_prefix = "sale"
            indexes = [("state", "-total")]
            rollups = [Rollup(by="state", sum="total")]

    class Stock(redis_om.JsonModel, index=True):
        id: int = redis_om.Field(primary_key=True)
        state: str
        total: int

        class Meta:
            global_key_prefix, model_key_prefix = each_backend.prefix, "sale"
            database = each_backend.client(decode_responses=True)

    draw, rows = random.Random(1), {}
    verbs = ["save", "save", "lasting", "fleeting", "delete"] + ["stock"] * (each_backend.backend == "search")
    for _ in range(150):
        row = {"id": draw.randrange(4), "state": draw.choice("ab"), "total": draw.randrange(-20, 20)}
        verb, key = draw.choice(verbs), row["id"]
        if verb == "delete":
            assert Sale.delete(key) == bool(rows.pop(key, None))
        elif verb == "fleeting":
            Sale(**row).save(ttl=0.001)
            rows.pop(key, None)
            wait_until(lambda key=key: Sale.get_many([key]) == [None], "the row to expire")
        else:
            Stock(**row).save() if verb == "stock" else Sale(**row).save(ttl=500 if verb == "lasting" else None)
            rows[key] = row
        totals = sorted((row["total"] for row in rows.values() if row["state"] == "a"), reverse=True)
        query = Sale.find(Sale.state == "a")
        assert [sale.total for sale in query.sort_by("-total").limit(9)] == totals
        assert query.select(func.count(), func.sum(Sale.total)).all() == [
            (len(totals), sum(totals) if totals else None)
        ]


def test_constraints_hold_for_rows_that_were_not_read(shop):
    Client, Order, Line = shop.Client, shop.Order, shop.Line
    Client.add([Client(id=1, email="a"), Client(id=2, email="b")])
    Order(id=1, clientid=1).save()
    Line(id=1, orderid=1).save()
    with pytest.raises(UniqueError):
        Client(id=2, email="a").save()
    for write in (Order(id=1, clientid=9).save, lambda: Client.delete(1), lambda: Client(id=1).save(ttl=9)):
        with pytest.raises(ForeignKeyError):
            write()
    assert (Order.delete(1), Client.delete(1), ids(Line.find()), ids(Client.find())) == (1, 1, [], [2])


def one_row_writes(shop):
    return [
        shop.Order(id=2, clientid=1, hits=2).save,
        shop.Order(id=1, clientid=2, hits=3).save,
        lambda: shop.Order.delete(1),
    ]


def start(server, shop):
    server.call("FLUSHALL")
    shop.Client.add([shop.Client(id=1), shop.Client(id=2)])
    shop.Order(id=1, clientid=1).save()
    shop.Line.find().count()


def rows_and_indexes(server):
    return {key: value for key, value in contents(server).items() if not key.endswith((b"logs", b"logged"))}


@pytest.mark.parametrize("number", range(3))
def test_a_key_of_the_wrong_type_changes_nothing(own_server, own_shop, number):
    start(own_server, own_shop)
    before = contents(own_server)
    one_row_writes(own_shop)[number]()
    after = rows_and_indexes(own_server)
    for key in [key for key in {*before, *after} if before.get(key) != after.get(key) and b"Order" in key]:
        start(own_server, own_shop)
        own_server.call("SET", key, "in the way")
        before = rows_and_indexes(own_server)
        with pytest.raises(SchemaError, match="wrong type"):
            one_row_writes(own_shop)[number]()
        assert rows_and_indexes(own_server) == before


@pytest.mark.parametrize("denied", ["-zadd", "-zrem", "-xadd", "-hset"])
def test_a_command_that_is_not_allowed_changes_nothing(own_server, own_shop, denied):
    own_server.call("ACL", "SETUSER", "limited", "reset", "on", ">secret", "~*", "+@all")
    with rlj_om.connected(own_server.url.replace("//", "//limited:secret@")):
        start(own_server, own_shop)
        before = contents(own_server)
        own_server.call("ACL", "SETUSER", "limited", denied)
        with pytest.raises(ServerError):
            one_row_writes(own_shop)[1]()
    assert contents(own_server) == before


def test_a_model_read_before_its_table_was_made_anew(own_server, own_shop):
    Order = own_shop.Order
    changed, same, gone = Order.add([Order(id=n, note="old") for n in (1, 2, 3)])
    own_server.call("FLUSHALL")
    Order.add([Order(id=1, note="new"), Order(id=2, note="old")])
    for write in (changed.save, lambda: changed.update(note="mine"), lambda: Order.add([changed, same])):
        with pytest.raises(ConflictError, match="note"):
            write()
    assert Order.get(1).note == "new"
    assert same.save() and gone.save() and changed.save(force=True)
    assert [order.note for order in Order.find()] == ["old"] * 3


def test_rows_are_copied_between_backends(search_db, shared_server):
    shop = declare(search_db.base())
    rows = shop.Order.add([shop.Order(id=n, hits=n) for n in range(3)])
    with rlj_om.connected(shared_server("redis8").url):
        shop.Order(id=1, hits=1).save()
        with pytest.raises(rlj_om.ConflictError, match="server in force"):
            shop.Order.add(rows)
        shop.Order.upsert(rows)
        assert shop.Order.find().sort_by("id").all() == rows


def test_a_cascade_goes_on_from_the_children_that_the_tables_script_met(lone_shop):
    Order, Line = lone_shop.Order, lone_shop.Line
    with proxy(lone_shop.db.server, delay=0) as link, rlj_om.connected(link.url):
        Order.add([Order(id=1), Order(id=2)])
        Line.add([Line(id=n, orderid=1 + n % 2) for n in range(6)])
        Order.delete(1)
        link.round_trips = 0
        assert (Order.delete(2), link.round_trips) == (1, 3)
        assert Line.find().count() == 0


def test_a_value_that_an_index_refuses_is_refused_in_a_batch_too(each_backend):
    _, Sale = sales(each_backend.base())
    with pytest.raises(StorageError, match="at most 1,500 digits"):
        Sale.add([Sale(id=1, total=1), Sale(id=2, total=Decimal("1E+2000"))])
    assert Sale.find().count() == 0
