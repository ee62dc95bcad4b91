"""Several writes as one: transaction() and redis-py's pipelines."""

import pytest
import redis

import rlj_om
from rlj_om import ConflictError, Field, ForeignKeyError, QueryError, UniqueError, transaction
from tests.support.orders import Address, ids


def test_constraints_are_judged_on_the_end_state(shop):
    Client, Order = shop.Client, shop.Order
    a, b = Client.add([Client(id=1, email="a"), Client(id=2, email="b")])
    with transaction() as tx:
        tx.save(order := Order(id=1, clientid=3))
        tx.save(Client(id=3))
        tx.update(a, email="b")
        tx.update(b, email="a")
    assert [client.email for client in Client.find().sort_by("id")] == [a.email, b.email, None] == ["b", "a", None]
    with pytest.raises(ForeignKeyError, match=r"Client 3 cannot be deleted.*Order\.clientid"):
        Client.delete(3)
    with transaction() as tx:
        tx.delete(Client, 3)
        tx.update(order, clientid=1)
    assert ids(Client.find()) == [1, 2]


def test_a_refusal_changes_neither_rows_nor_models(shop):
    client = shop.Client(id=1, email="a").save()
    with pytest.raises(UniqueError, match="email"), transaction() as tx:
        tx.update(client, tags=["new"])
        tx.save(shop.Order(id=1))
        tx.save(shop.Client(id=2, email="a"))
    assert (client.tags, shop.Client.find().all(), shop.Order.find().all()) == ([], [client], [])


def test_an_error_in_the_block_writes_nothing(lone_shop):
    with pytest.raises(ZeroDivisionError), transaction() as tx:
        tx.save(lone_shop.Order(id=1))
        tx.save(lone_shop.Order(id=1 // 0))
    assert lone_shop.Order.find().count() == 0
    with pytest.raises(QueryError, match="inside its block"):
        tx.save(lone_shop.Order(id=1))
    with pytest.raises(QueryError, match="a model and a key"), transaction() as tx:
        tx.delete(lone_shop.Order)


def test_one_model_may_be_written_many_times(lone_shop):
    Order = lone_shop.Order
    order = Order(id=1).save()
    with transaction() as tx:
        tx.update(order, note="")
        order.note = "saved"
        tx.save(order)
        tx.update(order, note="updated", hits=Order.hits + 1)
        tx.update(order, hits=Order.hits + 1)
    assert Order.get(1) == order == Order(id=1, note="updated", hits=2)
    with transaction() as tx:
        for order.id in (2, 3):
            tx.save(order)
    assert ids(Order.find()) == [1, 2, 3]


def test_a_save_takes_the_values_of_its_moment(lone_shop):
    client = lone_shop.Client(id=1, address=Address(city="then"))
    with transaction() as tx:
        tx.save(client)
        tx.update(client, tags=(tags := ["then"]))
        client.address.city = tags[0] = "later"
    assert lone_shop.Client.get(1) == lone_shop.Client(id=1, tags=["then"], address=Address(city="then"))


def test_a_foreign_key_that_another_process_added_is_obeyed(each_backend):
    base = each_backend.base()

    class Team(base):
        id: int = Field(primary_key=True)

    def player(**options):
        class Player(base):
            id: int = Field(primary_key=True)
            teamid: int = Field(**options)

        return Player

    Team.add([Team(id=1), Team(id=2)])
    player(foreign_key=Team.id)(id=1, teamid=1).save()
    rlj_om.migrate(player())
    Team.delete(2)
    with rlj_om.connected(each_backend.url.replace("127.0.0.1", "localhost")):  # which has a catalog of its own
        rlj_om.migrate(player(foreign_key=Team.id))
    with pytest.raises(ForeignKeyError):
        Team.delete(1)


@pytest.mark.parametrize("multi", [True, False])
def test_a_pipeline_reports_each_outcome(lone_shop, multi):
    Client, Order, key = lone_shop.Client, lone_shop.Order, f"{lone_shop.db.prefix}:counter"
    Order.add([Order(id=1, note="first"), Order(id=2), Order(id=3)])
    with Order.db().pipeline(transaction=multi) as pipeline:
        pipeline.incr(key)
        assert Order(id=1, note="second").save(pipeline=pipeline, nx=True) is None
        Order.add([Order(id=4, clientid=1)], pipeline=pipeline)
        Client(id=1).save(pipeline=pipeline)
        Order.delete(2, pipeline=pipeline)
        Order.delete_many([3, 9], pipeline=pipeline)
        pipeline.incr(key)
        assert ids(Order.find()) == [1, 2, 3]
        assert pipeline.execute() == [1, None, True, True, 1, 1, 0, 2]
        assert pipeline.incr(key).execute() == [3]
    assert (ids(Order.find()), Order.get(1).note) == ([1, 4], "first")


def test_a_refused_write_stops_the_whole_pipeline(lone_shop):
    Order, key = lone_shop.Order, f"{lone_shop.db.prefix}:counter"
    stale = Order(id=1).save()
    Order.get(1).update(note="changed")
    for row, error in [(stale, ConflictError), (Order(id=2, clientid=9), ForeignKeyError)]:
        pipeline = Order.db().pipeline()
        Order(id=3).save(pipeline=pipeline.incr(key))
        row.save(pipeline=pipeline)
        with pytest.raises(error):
            pipeline.execute()
        assert pipeline.execute() == []
    assert (ids(Order.find()), Order.db().get(key)) == ([1], None)


def test_watch_guards_the_queued_writes(lone_shop):
    Order, key = lone_shop.Order, f"{lone_shop.db.prefix}:watched"
    with Order.db().pipeline() as pipeline:
        pipeline.watch(key)
        assert Order(id=1).save(pipeline=pipeline, nx=True)  # before multi(), as any command, it runs at once
        pipeline.multi()
        (order := Order(id=2)).save(pipeline=pipeline)
        Order.db().incr(key)
        with pytest.raises(redis.WatchError):
            pipeline.execute()
        assert ids(Order.find()) == [1]
        pipeline.watch(key)
        pipeline.multi()
        order.save(pipeline=pipeline)
        assert pipeline.execute() == [True]
    assert ids(Order.find()) == [1, 2]


def test_a_discarded_pipeline_writes_nothing(lone_shop):
    pipeline = lone_shop.Order.db().pipeline()
    lone_shop.Order(id=1).save(pipeline=pipeline)
    pipeline.reset()
    assert (pipeline.execute(), lone_shop.Order.find().count()) == ([], 0)
    with pytest.raises(QueryError, match="transaction"):
        lone_shop.Order(id=1).save(pipeline=object())
