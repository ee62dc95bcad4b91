"""drop() removes a table's keys and no others, and status() only looks."""

import asyncio
import itertools
from contextlib import suppress

import pytest

import rlj_om
from rlj_om import Field, ForeignKeyError, QueryError, Rollup, SchemaError
from rlj_om.api import maintenance
from tests.support.maintenance import Stopped, at_step, dump, model, prefix_of, put_json, stepwise, stop


def shop(db):
    Base, meta = db.base(), {"partitions": db.partitions}
    Client = model(Base, "Client", meta)
    meta |= {"partition_by": "clientid", "rollups": [Rollup(by="name")]}
    Order = model(Base, "Order", meta, clientid=(int, Field(foreign_key=Client.id)), name=(str, Field(index=True)))
    Client.add([Client(id=n) for n in range(4)])
    Order.add([Order(id=n, clientid=n % 4, name="a") for n in range(8)])
    Order.get(1).expire(600)
    return Client, Order


def keys_of(db, *models):
    return [key for key in db.keys() if key.startswith(tuple(map(prefix_of, models)))]  # noqa: SIM118


def test_a_dropped_table_leaves_no_key_and_starts_empty(place):
    Client, Order = shop(place)
    with place.client() as client:
        client.set(other := prefix_of(Order) + "index:hash", "redis-om's")
    with pytest.raises(ForeignKeyError, match=r"Order\.clientid refers to it"):
        rlj_om.drop(Client)
    assert Client.find().count() == 4
    asyncio.run(rlj_om.adrop(Client, Order))
    assert keys_of(place, Client, Order) == [other]
    assert place.backend == "buckets" or place.server.call("FT._LIST") == []
    assert Client.find().left_join(Order).all() == []
    with pytest.raises(ForeignKeyError):
        Order(id=1, clientid=1, name="a").save()


def test_a_child_that_is_dropped_no_longer_holds_its_parents(lone):
    Client, Order = shop(lone)
    rlj_om.drop(Order)
    assert Client.delete(1) == 1
    Order(id=1, clientid=2, name="a").save()
    with pytest.raises(ForeignKeyError):
        Client.delete(2)


def test_a_drop_that_is_stopped_shows_no_half_table(lone):
    for step in itertools.count(1, 2):
        (_, Order), between = shop(lone), at_step(step, stop)
        with suppress(Stopped):
            stepwise(maintenance._drop((Order,), None), between)
        try:
            assert Order.find().count() in (0, 8)
        except SchemaError as error:
            assert "closed until rlj_om.drop()" in str(error)
        rlj_om.drop(Order)
        assert keys_of(lone, Order) == []
        if not between.reached:
            break


def test_a_table_is_dropped_whatever_its_model_now_says(lone):
    Base = lone.base()
    model(Base, size=(str, Field(index=True)))(id=1, size="a").save()
    Changed = model(Base, meta={"partitions": 2}, size=(int, ...))
    rlj_om.drop(Changed)
    assert Changed(id=1, size=1).save() == Changed.get(1)
    with pytest.raises(QueryError, match="takes the models"):
        rlj_om.drop()


def test_rows_from_redis_om_count_as_a_table(modules):
    Thing = model(modules.base())
    put_json(modules, Thing, 1, {"id": 1})
    assert rlj_om.status(Thing)[0].exists
    rlj_om.drop(Thing)
    assert keys_of(modules, Thing) == []


def test_status_tells_what_is_there_and_changes_nothing(lone):
    _, Order = shop(lone)
    Base = Order.__base__
    Newer, Narrower = model(Base, "Order", size=(int, Field(0, unique=True))), model(Base, "Order", name=(int, ...))
    before = dump(lone)
    order, newer, narrower, unused = rlj_om.status(Order, Newer, Narrower, model(Base, "Unused"))
    assert dump(lone) == before
    assert (order.backend, order.rows, order.steps, order.problem) == (lone.backend, 8, [], None)
    assert 1000 < order.memory < 1_000_000
    assert "order index on name" in order.indexes and order.constraints == ["foreign_key on clientid"]
    assert "add unique on size" in newer.steps
    assert "drop=True" in narrower.problem
    assert (unused.exists, unused.steps) == (False, ["set up the table"])


def test_the_estimate_of_memory_is_near_what_the_rows_take_on_search(database):
    # An option gives it a server that no test has used, whose modules have nothing left to free or to grow.
    db = database("modules", "--latency-tracking", "no")
    Member = model(db.base(), email=(str, Field(unique=True)), team=(int, Field(index=True)))
    members = [Member(id=n, email=f"member{n * 7919}@example.com", team=n % 50) for n in range(8000)]

    def used():
        with db.client() as client:
            client.delete(prefix_of(Member) + "rlj:log")
            figures = client.info("memory")
        return figures["used_memory"] - figures["mem_clients_normal"], rlj_om.status(Member)[0].memory

    Member.add(members[:1000])
    real_before, estimate_before = used()
    Member.add(members[1000:])
    real, estimate = used()
    assert 0.85 < (estimate - estimate_before) / (real - real_before) < 1.3


def test_the_estimate_of_memory_counts_the_rows_of_redis_om(modules):
    Thing = model(modules.base(), text=(str, ""))
    put_json(modules, Thing, 1, {"id": 1, "text": "x" * 100_000})
    assert Thing.find().count() == 1 and rlj_om.status(Thing)[0].memory > 100_000
