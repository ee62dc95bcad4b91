"""check() finds each kind of damage and nothing else, and repair mends indexes without losing a row."""

import asyncio
import json
import random
import time
from contextlib import suppress
from datetime import datetime
from decimal import Decimal

import pytest

import rlj_om
from rlj_om import Field, IntegrityError, SchemaError
from tests.support.maintenance import LONG, at_step, check_stepwise, dump, prefix_of, put_json, record_of


def shop(db):
    Base = db.base()

    class Client(Base, index=True):
        id: int = Field(primary_key=True)

        class Meta:
            partitions = db.partitions

    class Order(Base, index=True):
        id: int = Field(primary_key=True)
        clientid: int = Field(foreign_key=Client.id)
        code: str = Field(index=True)
        total: Decimal = Field(default=Decimal("1.50"), index=True)

        class Meta:
            partitions = db.partitions
            partition_by = "clientid"
            unique_together = [("clientid", "code")]

    Client.add([Client(id=n) for n in range(4)])
    Order.add([Order(id=n, clientid=n % 4, code=f"c{n}") for n in range(8)])
    return Client, Order


def keys_with(db, *words):
    return [key for key in db.keys() if all(word in key for word in words)]  # noqa: SIM118


def found(model, **options):
    return sorted({(problem.key, problem.kind, problem.repaired) for problem in rlj_om.check(model, **options)})


def put_row(db, model, key, row):
    """Stores a row and nothing else, on either backend."""
    if db.backend == "search":
        put_json(db, model, key, row)
    else:
        db.server.call("HSET", prefix_of(model) + "rlj:rows", key, row if isinstance(row, str) else json.dumps(row))


def assert_mends(Order, keys):
    rows = Order.get_many(range(8))
    assert found(Order) == [(key, "index", False) for key in keys]
    assert found(Order, repair=True) == [(key, "index", True) for key in keys]
    assert found(Order) == []
    assert Order.get_many(range(8)) == rows
    assert Order.find(Order.code.startswith("c")).sort_by("id").all() == [row for row in rows if row]


def test_a_sound_table_is_clean_and_is_left_as_it_is(lone):
    Client, Order = shop(lone)
    before = dump(lone)
    assert rlj_om.check(Client, Order) == asyncio.run(rlj_om.acheck(Client, Order, repair=True)) == []
    assert dump(lone) == before


def test_values_that_compare_otherwise_than_they_are_stored_are_no_alarm(lone):
    class Word(lone.base(), index=True):
        text: str = Field(index=True, case_sensitive=False, language="turkish")
        tags: set[str] = Field(index=True, case_sensitive=False)
        at: datetime = Field(index=True)

    Word(text="ILIK İz", tags={"B", "a", "ß"}, at=datetime(2026, 1, 1, 9)).save()
    assert rlj_om.check(Word) == []


def test_lost_sorted_sets_are_rebuilt(place):
    _, Order = shop(place)
    with place.client() as client:
        for key in keys_with(place, "Order:", "rlj:index:") + keys_with(place, "Order:", "rlj:sorted:"):
            client.delete(key)
    assert_mends(Order, list("01234567"))


def test_stray_entries_are_removed(place):
    _, Order = shop(place)
    with place.client() as client:
        for key in keys_with(place, "Order:", ":code_"):
            client.zadd(key, {"swrong\0" + "3": 0, "sghost\0" + "99": 0})
    assert_mends(Order, ["3", "99"])


def test_an_entry_with_a_score_is_put_back_in_order(lone):
    _, Order = shop(lone)
    lone.server.call("ZADD", keys_with(lone, ":code_")[0], 5, "sc2\0" + "2")
    assert_mends(Order, ["2"])


@pytest.mark.parametrize("partitions", [1, 3])
def test_damaged_buckets_are_rebuilt(database, partitions):
    db = database("redis8", partitions=partitions)
    Client, Order = shop(db)
    [zero], [one], [two] = (keys_with(db, f"order-by-clientid.{n}") for n in range(3))
    db.server.call("DEL", zero)
    db.server.call("HSET", one, "1", '{"id":1,"clientid":1,"code":"stale"}')
    db.server.call("HSET", two, "3", '{"id":3,"clientid":2,"code":"moved"}')
    assert_mends(Order, list("0134"))
    assert [order for _, order in Client.find().join(Order).sort_by(Order.id)] == Order.get_many(range(8))


def test_a_lost_expiry_entry_is_put_back(database):
    db = database("redis8")
    _, Order = shop(db)
    Order.get(1).expire(600)
    db.server.call("DEL", prefix_of(Order) + "rlj:expiry")
    assert_mends(Order, ["1"])


def test_a_row_that_another_writer_deleted(lone):
    _, Order = shop(lone)
    lone.server.call("DEL", prefix_of(Order) + "5")
    lone.server.call("HDEL", prefix_of(Order) + "rlj:rows", "5")
    assert_mends(Order, ["5"])


def test_a_field_that_another_writer_changed_in_place(modules):
    _, Order = shop(modules)
    modules.server.call("JSON.SET", prefix_of(Order) + "5", "$.code", '"changed"')
    assert_mends(Order, ["5"])
    assert Order.find(Order.code.startswith("cha")).first().id == 5


def test_a_value_that_another_writer_changed_without_its_exact_copy(modules):
    _, Order = shop(modules)
    modules.server.call("JSON.SET", prefix_of(Order) + "5", "$.total", "7.25")
    assert found(Order) == [("5", "row", False)]
    assert found(Order, repair=True) == [("5", "row", True)]
    assert found(Order) == []
    assert [(order.id, order.total) for order in Order.find(Order.total > 2)] == [(5, Decimal("7.25"))]


def test_broken_constraints_and_unfit_rows_are_reported_and_never_deleted(lone):
    _, Order = shop(lone)
    put_row(lone, Order, 20, {"id": 20, "clientid": 77, "code": "orphan"})
    put_row(lone, Order, 21, {"id": 21, "clientid": 1, "code": "twin"})
    put_row(lone, Order, 22, {"id": 22, "clientid": 1, "code": "twin"})
    put_row(lone, Order, 23, {"id": 23, "clientid": 1})
    put_row(lone, Order, 24, {"id": 99, "clientid": 1, "code": "misplaced"})
    put_row(lone, Order, 25, "not an object")
    rlj_om.check(Order, repair=True)
    left = found(Order)
    assert [(key, kind) for key, kind, _ in left if kind != "unique"] == [
        ("20", "foreign_key"),
        ("23", "row"),
        ("24", "row"),
        ("25", "row"),
    ]
    assert [key in ("21", "22") for key, kind, _ in left if kind == "unique"] == [True]
    if lone.backend == "search":
        assert lone.server.call("EXISTS", *(f"{prefix_of(Order)}{n}" for n in range(20, 26))) == 6
    else:
        assert lone.server.call("HLEN", prefix_of(Order) + "rlj:rows") == 14


def test_a_row_in_two_partitions(database):
    db = database("redis8", partitions=3)
    _, Order = shop(db)
    first, second, *_ = keys_with(db, "Order:", "rlj:rows")
    key, text = db.server.call("HRANDFIELD", first, 1, "WITHVALUES")
    db.server.call("HSET", second, key, text)
    assert (key, "row", False) in found(Order, repair=True)
    assert db.server.call("HGET", first, key) == db.server.call("HGET", second, key) == text


def test_a_redisearch_index_that_is_gone_or_has_lost_a_row_is_rebuilt(modules):
    _, Order = shop(modules)
    modules.server.call("FT.DROPINDEX", record_of(modules, Order)["search"])
    assert found(Order) == [("*", "index", False)]
    assert found(Order, repair=True) == [("*", "index", True)]
    with modules.client(db=1) as other:  # RediSearch takes this for a delete in database 0
        other.set(prefix_of(Order) + "5", "x")
        other.delete(prefix_of(Order) + "5")
    assert found(Order, repair=True) == [("*", "index", True)]
    assert found(Order) == [] and Order.find().count() == 8


def test_a_parent_whose_record_has_lost_its_child(database):
    db = database("redis8")
    Client, Order = shop(db)
    db.server.call("DEL", prefix_of(Client) + "rlj:meta")
    rlj_om.migrate(Client)
    assert found(Order) == [("*", "index", False)]
    assert found(Order, repair=True) == [("*", "index", True)]
    with pytest.raises(IntegrityError):
        Client.delete(1)


def test_parents_that_only_redis_om_has_stored_are_seen(modules):
    Base = modules.base()

    class Team(Base, index=True):
        id: int = Field(primary_key=True)

    class Player(Base, index=True):
        id: int = Field(primary_key=True)
        team: int = Field(foreign_key=Team.id)

    put_json(modules, Team, 1, {"id": 1})
    put_json(modules, Player, 1, {"id": 1, "team": 1})
    put_json(modules, Player, 2, {"id": 2, "team": 2})
    assert found(Player) == [("2", "foreign_key", False)]


@pytest.mark.parametrize("repair", [False, True])
def test_no_false_alarm_while_rows_are_written_and_expire(place, repair):
    Client, Order = shop(place)
    draw = random.Random(3)

    def write():
        for _ in range(2):
            id, client = draw.randrange(12), draw.randrange(5)
            order = Order(id=id, clientid=client, code=draw.choice("abcdef"))
            if place.cluster:  # a row cannot move between slots in one write
                Order.delete(id)
            with suppress(IntegrityError):
                draw.choice(
                    [
                        order.save,
                        order.save,
                        lambda order=order: order.save(ttl=draw.choice([0.002, 0.01, 0.03])),
                        lambda id=id: Order.delete(id),
                        lambda client=client: Client.delete(client),
                        Client(id=client).save,
                    ]
                )()

    for _ in range((1 if place.partitions > 1 else 3) * (3 if LONG else 1)):
        assert check_stepwise(place, Order, write, repair) == []
    assert rlj_om.check(Client, Order) == []


def test_no_false_alarm_for_a_row_that_comes_and_expires_at_any_step(modules):
    _, Order = shop(modules)
    for step in range(1, 20):

        def flicker():
            Order(id=50, clientid=1, code="brief").save(ttl=0.002)
            time.sleep(0.004)

        assert check_stepwise(modules, Order, at_step(step, flicker)) == []
        rlj_om.check(Order, repair=True)


def test_no_false_alarm_when_the_table_is_converted_meanwhile(modules):
    Client, Order = shop(modules)
    for step in range(2, 20, 3):
        other = "buckets" if record_of(modules, Order)["backend"] == "search" else "search"
        between = at_step(step, lambda other=other: rlj_om.convert(other, Client, Order))
        assert check_stepwise(modules, Order, between) == []


@pytest.mark.parametrize("kind", ["modules", "redis8"])
@pytest.mark.parametrize("info", ["+info", "-info"])
def test_no_row_is_skipped_when_the_server_restarts_during_the_walk(database, kind, info, tmp_path):
    db = database(kind, "--user", "default", "on", "nopass", "~*", "&*", "+@all", info, path=tmp_path)
    _, Order = shop(db)
    with db.client().pipeline() as pipeline:
        for n in range(100, 1300):
            if db.backend == "search":
                pipeline.execute_command("JSON.SET", f"{prefix_of(Order)}{n}", "$", "{}")
            else:
                pipeline.hset(prefix_of(Order) + "rlj:rows", n, "{}")
        pipeline.execute()
    restart = at_step(1, db.server.restart)
    problems = rlj_om.check(Order, progress=lambda *_: restart())
    assert sum(problem.kind == "row" for problem in problems) == 1200


def test_an_index_key_of_the_wrong_type_is_named(lone):
    _, Order = shop(lone)
    [key] = keys_with(lone, ":code_")
    lone.server.call("SET", key, "someone else's")
    with pytest.raises(SchemaError, match=f"{key} holds a string"):
        rlj_om.check(Order, repair=True)
    assert lone.server.call("GET", key) == "someone else's"
