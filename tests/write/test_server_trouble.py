"""A write is applied once and whole, or not at all, whatever the server does."""

import asyncio

import pytest

import rlj_om
from rlj_om import Field, SchemaError, ServerError, UniqueError, transaction
from tests.support.orders import contents, ids
from tests.support.proxy import proxy


def move(shop):
    """A write to several tables, indexes and buckets."""
    with transaction() as tx:
        tx.save(shop.Client(id=2, email="b"))
        tx.save(shop.Order(id=1, clientid=2, hits=5), ttl=100)
        tx.delete(shop.Client, 1)


def fill(shop):
    shop.Client(id=1, email="a").save()
    shop.Order(id=1, clientid=1).save()
    shop.Line.find().count()


def test_a_lost_reply_is_applied_once_with_its_true_result(lone_shop):
    Order = lone_shop.Order
    with proxy(lone_shop.db.server, delay=0) as link, rlj_om.connected(link.url):
        order = Order(id=1).save()
        writes = [
            (lambda: order.update(hits=Order.hits + 1), None),
            (lambda: asyncio.run(order.aupdate(hits=Order.hits + 1)), None),
            (lambda: Order.find().update(hits=Order.hits + 1), 1),
            (lambda: Order(id=2).save(nx=True), Order(id=2)),
            (lambda: Order.delete(2), 1),
            (lambda: len(Order.add([Order(id=n) for n in range(2, 400)])), 398),
            (lambda: Order.find(Order.id > 1).delete(), 398),
        ]
        for count, (write, result) in enumerate(writes, 1):
            link.drop_next_reply(b"places")
            assert (write(), link.dropped) == (result, count)
    assert Order.find().all() == [Order(id=1, hits=3)]


def test_a_checked_save_is_one_round_trip(lone_shop):
    Client, Order = lone_shop.Client, lone_shop.Order
    with proxy(lone_shop.db.server) as link, rlj_om.connected(link.url):
        fill(lone_shop)
        Client(id=3).save(), Order(id=3).save()
        link.round_trips = 0
        Client(id=2, email="b").save()
        order = Order(id=2, clientid=2).save()
        order.update(hits=Order.hits + 1)
        order.save()
        Order.delete(order)
        assert link.round_trips == 5


def test_refusals_do_not_pile_up_writers(lone_shop):
    Client = lone_shop.Client
    for n in range(10):
        Client(id=n, email=str(n)).save()
        with pytest.raises(UniqueError):
            Client(id=-1, email=str(n)).save()
    names = lone_shop.db.keys()
    [writers] = [key for key in names if key.endswith("rlj:writers")]
    assert Client.db().hlen(writers) == 1


def test_a_flushed_script_cache_is_refilled(own_server, own_shop):
    def orders():
        for n in range(1200):
            if n % 400 == 0:
                own_server.call("SCRIPT", "FLUSH")
            yield own_shop.Order(id=n)

    assert len(own_shop.Order.add(orders())) == 1200
    own_server.call("SCRIPT", "FLUSH")
    assert own_shop.Order.find().delete() == 1200


def test_writes_go_on_after_a_restart_that_lost_everything(own_server, own_shop):
    fill(own_shop)
    own_server.restart()
    with pytest.raises(rlj_om.ForeignKeyError):
        own_shop.Order(id=2, clientid=1).save()
    fill(own_shop)
    assert own_shop.Client.find().join(own_shop.Order).count() == 1


def test_a_key_of_the_wrong_type_leaves_nothing_half_written(own_server, own_shop):
    fill(own_shop)
    before = contents(own_server)
    move(own_shop)
    touched = [key for key, value in contents(own_server).items() if before.get(key) != value]
    assert len(touched) > 8
    for key in touched:
        own_server.call("FLUSHALL")
        fill(own_shop)
        own_server.call("SET", key, "in the way")
        before = contents(own_server)
        try:
            move(own_shop)
        except SchemaError as error:
            assert key.decode() in str(error)
            assert contents(own_server) == before
        else:  # a write keeps its number with one of its tables only
            assert key.endswith(b"rlj:writers")


@pytest.mark.parametrize("denied", ["-zadd", "-zrem", "-xadd", "-hset", "-pexpireat", "resetkeys ~own:*Client*"])
def test_an_acl_refusal_leaves_nothing_half_written(own_server, own_shop, denied):
    own_server.call("ACL", "SETUSER", "limited", "reset", "on", ">secret", "~*", "+@all")
    with rlj_om.connected(own_server.url.replace("//", "//limited:secret@")):
        fill(own_shop)
        before = contents(own_server)
        own_server.call("ACL", "SETUSER", "limited", *denied.split())
        with pytest.raises(ServerError):
            move(own_shop)
    assert contents(own_server) == before


def test_a_full_server_refuses_saves_but_lets_rows_go(own_server, own_shop):
    Order, Line = own_shop.Order, own_shop.Line
    orders = Order.add([Order(id=n) for n in range(5)])
    Line(id=1, orderid=1).save()
    own_server.call("CONFIG", "SET", "maxmemory", 1)
    for write in (Order(id=9).save, lambda: orders[0].update(note="x"), lambda: Order.add([Order(id=9)])):
        with pytest.raises(ServerError, match="out of memory"):
            write()
    orders[0].expire(0)
    assert (Order.delete(1), Order.delete_many([2]), Order.find(Order.id == 3).delete()) == (1, 1, 1)
    own_server.call("CONFIG", "SET", "maxmemory", 0)
    assert (ids(Order.find()), ids(Line.find()), rlj_om.check(*own_shop.models)) == ([4], [], [])


def test_deleting_on_a_full_server_makes_room_at_once(own_server, own_shop):
    Order = own_shop.Order
    Order.add(Order(id=n, note=str(n) * 500) for n in range(4000))
    reader = Order.find().stream()
    next(reader)
    with own_server.client() as client:
        own_server.call("CONFIG", "SET", "maxmemory", client.info("memory")["used_memory"] - 2_000_000)
    assert Order.find(Order.id >= 400).delete() == 3600
    assert Order(id=-1).save()
    with pytest.raises(rlj_om.SnapshotError):  # the old rows that it would need were not kept
        list(reader)


def test_a_row_under_the_wrong_key_is_named_not_retried_for_ever(search_db):
    class User(search_db.base(), index=True):
        id: int = Field(primary_key=True)
        email: str = Field(unique=True)

    user = User(id=1, email="a").save()
    User.db().rename(user.key(), User(id=2, email="").key())
    with pytest.raises(SchemaError, match="check"):
        User(id=3, email="a").save()


def test_a_model_writes_to_its_own_server_from_any_event_loop(each_backend, own_server):
    class Row(each_backend.base()):
        id: int = Field(primary_key=True)

        class Meta:
            database = own_server.client()

    for n in (1, 2):
        asyncio.run(Row(id=n).asave())
    assert (ids(Row.find()), each_backend.keys()) == ([1, 2], [])
