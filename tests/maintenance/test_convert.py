"""Moving tables between the backends."""

import asyncio
import itertools
import time
from contextlib import suppress
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal

import pytest

import rlj_om
from rlj_om import EmbeddedJsonModel, Field, ForeignKeyError, QueryError, SchemaError, ServerError
from tests.support.maintenance import (
    LONG,
    Stopped,
    at_step,
    convert_stepwise,
    dump,
    model,
    prefix_of,
    put_json,
    record_of,
    stop,
)
from tests.support.servers import wait_until

OTHER = {"search": "buckets", "buckets": "search"}


@pytest.fixture(params=["search", "buckets"])
def source(request):
    return request.param


@pytest.fixture
def db(database, source):
    return database("modules", backend=source)


def shop(db, count=1):
    Base = db.base()

    class Client(Base, index=True):
        id: int = Field(primary_key=True)

        class Meta:
            partitions = count

    class Order(Base, index=True):
        id: int = Field(primary_key=True)
        clientid: int = Field(foreign_key=Client.id, on_delete="cascade")
        name: str = Field(index=True)

        class Meta:
            partitions = count
            partition_by = "clientid"

    Client.add([Client(id=n) for n in range(4)])
    Order.add([Order(id=n, clientid=n % 3, name=f"n{n}") for n in range(6)])
    return Client, Order


def joined(Client, Order):
    return [(c.id, o and o.name) for c, o in Client.find().left_join(Order).sort_by(Client.id, Order.id)]


def assert_only_on(db, backend, model):
    """Nothing is left of the other backend, or of the conversion."""
    record = record_of(db, model)
    assert (record["backend"], record["converting"], record["leaving"]) == (backend, None, None)
    names = [key.removeprefix(prefix_of(model)) for key in db.keys() if key.startswith(prefix_of(model))]  # noqa: SIM118
    marks = ("rlj:rows", "rlj:index:", "-by-", "rlj:expiry") if backend == "search" else ("rlj:sorted:", "rlj:expiring")
    assert [name for name in names if any(mark in name for mark in (*marks, "rlj:copied"))] == []
    assert any(name.isdigit() for name in names) == (backend == "search")
    indexes = [name for name in db.server.call("FT._LIST") if name.startswith(prefix_of(model) + "rlj:search")]
    assert indexes == ([record["search"]] if backend == "search" else [])
    assert rlj_om.check(model) == []


def test_values_stay_exact_there_and_back(db, source):
    class Part(EmbeddedJsonModel):
        made: datetime
        cost: Decimal

    class Thing(db.base(), index=True):
        id: str = Field(primary_key=True)
        money: Decimal = Field(index=True)
        big: int = Field(index=True)
        ratio: float
        when: datetime = Field(index=True)
        day: date
        raw: bytes
        parts: list[Part]

    rows = [
        Thing(
            id=id,
            money=Decimal(money),
            big=2**70 + 1,
            ratio=0.15838287025480557,
            when=when,
            day=date(1900, 1, 2),
            raw=b"\0\xff",
            parts=[Part(made=when, cost=Decimal(money))],
        )
        for id, money, when in [
            ("1", "12345678901234567.89", datetime(2020, 1, 1, 9)),
            ("rlj:meta", "19.90", datetime(2020, 1, 1, 9, tzinfo=timezone(timedelta(hours=8)))),
            ("a\0b*", "-0", datetime.max),
        ]
    ]
    Thing.add(rows)
    stored = [str(Thing.get(row.id).model_dump()) for row in rows]  # as text, 19.90 is not 19.9
    assert Thing.get_many(row.id for row in rows) == rows
    for backend in (OTHER[source], source):
        assert asyncio.run(rlj_om.aconvert(backend, Thing)) == 3
        assert [str(row.model_dump()) for row in Thing.get_many(row.id for row in rows)] == stored
        assert Thing.find(Thing.money == Decimal("19.9")).first().id == "rlj:meta"
        assert_only_on(db, backend, Thing)
    assert rlj_om.convert(source, Thing) == 0


def test_fields_that_the_converting_model_lacks_are_kept(db, source):
    Base = db.base()

    class Short(EmbeddedJsonModel):
        city: str

    class Long(Short):
        rent: Decimal

    class Old(Base, index=True):
        id: int = Field(primary_key=True)
        home: Short
        former: list[Short]

        class Meta:
            model_key_prefix = "person"

    class New(Base, index=True):
        id: int = Field(primary_key=True)
        home: Long
        former: list[Long]
        born: datetime
        ratio: float

        class Meta:
            model_key_prefix = "person"

    home = Long(city="Omsk", rent=Decimal("19.90"))
    row = New(id=1, home=home, former=[home], born=datetime(1990, 1, 1, 9), ratio=0.15838287025480557).save()
    for backend in (OTHER[source], source):
        rlj_om.convert(backend, Old)
        assert repr(New.get(1)) == repr(row)


def test_a_time_to_live_is_kept(db, source):
    _, Order = shop(db)
    Order.get(0).expire(0.001)
    Order.get(1).expire(600)
    if source == "search":
        db.server.call("EXPIRE", prefix_of(Order) + "2", 600)  # as redis-om sets it
    time.sleep(0.005)
    for backend in (OTHER[source], source, "search"):
        rlj_om.convert(backend, Order)
        assert Order.find().count() == 5
    lives = [db.server.call("TTL", f"{prefix_of(Order)}{n}") for n in range(4)]
    assert [life > 500 or life for life in lives] == [-2, True, source == "search" or -1, -1]
    Order.get(3).expire(0.3)
    rlj_om.convert("buckets", Order)
    wait_until(lambda: Order.find().count() == 4, "the row to expire")


def test_a_row_that_expires_at_any_step_does_not_come_back(database):
    db = database("modules")
    for step in itertools.count(1, 2):
        _, Order = shop(db)
        key = prefix_of(Order) + "0"

        def expire(key=key):
            db.server.call("DEL", key)  # as its time to live, or eviction, would

        Order.get(0).expire(0.9)
        between = at_step(step, expire)
        convert_stepwise(db, "buckets", Order, between, writes_only=False)
        row = db.server.call("HGET", prefix_of(Order) + "rlj:rows", 0)
        assert row is None or "_rlj_expires" in row
        if not between.reached:
            break


def test_foreign_keys_hold_across_backends(db, source):
    Client, Order = shop(db)
    before = joined(Client, Order)
    rlj_om.convert(OTHER[source], Order)
    assert joined(Client, Order) == before
    with pytest.raises(ForeignKeyError):
        Order(id=9, clientid=77, name="orphan").save()
    Order(id=9, clientid=3, name="new").save()
    assert Client.delete(3) == Client.delete(0) == 1
    assert sorted(order.id for order in Order.find()) == [1, 2, 4, 5]
    assert rlj_om.check(Client, Order) == []


@pytest.mark.parametrize("count", [1, 3])
def test_readers_are_right_and_writes_are_kept_or_refused_at_every_step(db, source, count):
    Client, Order = shop(db, count)
    expected, outcomes = joined(Client, Order), []

    def between():
        assert joined(Client, Order) == expected
        try:
            Order.get(0).update(name=f"step {len(outcomes)}")
            expected[0] = (0, f"step {len(outcomes)}")
            outcomes.append("kept")
        except SchemaError as error:
            assert "is being converted" in str(error)
            outcomes.append("refused")

    assert convert_stepwise(db, OTHER[source], Order, between) == 6
    assert outcomes[-1] == "kept" and "refused" in outcomes
    assert joined(Client, Order) == expected
    assert_only_on(db, OTHER[source], Order)


@pytest.mark.parametrize("count", [1, 3])
def test_a_process_that_slept_through_the_switch_finds_the_rows(db, source, count):
    _, Order = shop(db, count)

    def read_only_while_closed():
        if record_of(db, Order)["converting"]:
            assert Order.find().count() == 6

    convert_stepwise(db, OTHER[source], Order, read_only_while_closed)
    assert Order.find().count() == 6


@pytest.mark.parametrize("then", ["resumed", "called off"])
def test_a_conversion_stopped_at_any_step(db, source, then):
    for step in itertools.count(1) if LONG else itertools.count(1 + (then == "resumed"), 2):
        (Client, Order), between = shop(db, 2), at_step(step, stop)
        before = joined(Client, Order)
        with suppress(Stopped):
            convert_stepwise(db, OTHER[source], Order, between)
        assert joined(Client, Order) == before
        backend = OTHER[source] if then == "resumed" else source
        rlj_om.convert(backend, Order)
        assert joined(Client, Order) == before
        assert_only_on(db, backend, Order)
        db.server.call("FLUSHALL")  # the server is this test's own
        if not between.reached:
            break
    assert step > 8


def test_a_conversion_that_another_overtakes_undoes_nothing(db, source):
    for step in itertools.count(1, 3):
        _, Order = shop(db)

        def overtake(Order=Order):
            rlj_om.convert(OTHER[source], Order)
            Order.get(0).update(name="later")
            Order.delete(1)

        between = at_step(step, overtake)
        convert_stepwise(db, OTHER[source], Order, between, writes_only=False)
        if not between.reached:
            break
        assert [order.name for order in Order.find().sort_by("id")] == ["later", "n2", "n3", "n4", "n5"]
        assert_only_on(db, OTHER[source], Order)


@pytest.mark.parametrize("key", [0, 50, None], ids=["changes", "adds", "deletes"])
def test_what_another_library_writes_at_any_step_is_moved_or_kept_and_reported(modules, key):
    outcomes = set()
    for step in itertools.count(1, 1 if LONG else 3):
        _, Order = shop(modules)
        name = f"{prefix_of(Order)}{key or 0}"

        def write(Order=Order, name=name, done=(done := [])):
            if key is None:
                done += [True] * modules.server.call("DEL", name)
            else:
                put_json(modules, Order, key, {"id": key, "clientid": 1, "name": "theirs"})
                done.append(True)

        between = at_step(step, write)
        try:
            convert_stepwise(modules, "buckets", Order, between, writes_only=False)
            outcomes.add("moved")
            [row], kept = Order.get_many([key or 0]), modules.server.call("EXISTS", name)
            assert not done or kept or (row is None if key is None else row.name == "theirs")
        except SchemaError as error:
            outcomes.add(outcome := "called off" if "left as it was" in str(error) else "reported")
            assert record_of(modules, Order)["backend"] == ("search" if outcome == "called off" else "buckets")
            assert outcome == "called off" or name in str(error)
            assert key is None or "theirs" in modules.server.call("JSON.GET", name)
        Order(id=60, clientid=1, name="writes go on").save()
        assert all(Order.get_many(range(1, 6)))
        modules.server.call("FLUSHALL")  # the server is this test's own
        if not between.reached:
            break
    assert outcomes == {"moved", "called off", "reported"}


def test_a_copy_that_is_damaged_before_it_is_verified_calls_the_conversion_off(db, source):
    Client, Order = shop(db)
    before = joined(Client, Order)

    def damage(what, _rows):
        if what == "Copying Order" and source == "search":
            db.server.call("HDEL", prefix_of(Order) + "rlj:rows", 1)
        elif what == "Copying Order":
            db.server.call("JSON.SET", prefix_of(Order) + "1", "$.name", '"damaged"')

    with pytest.raises(SchemaError, match="Order 1 differs from its copy"):
        rlj_om.convert(OTHER[source], Order, progress=damage)
    assert joined(Client, Order) == before
    assert_only_on(db, source, Order)


def test_keys_that_are_not_the_models_own_stay(db, source):
    _, Order = shop(db)
    prefix = prefix_of(Order)
    db.server.call("SET", prefix + "index:hash", "redis-om's")
    db.server.call("HSET", prefix + "notes", "a", "b")
    db.server.call("JSON.SET", prefix[:-1] + "Line:1", "$", "{}")
    for backend in (OTHER[source], source):
        rlj_om.convert(backend, Order)
        assert db.server.call("EXISTS", prefix + "index:hash", prefix + "notes", prefix[:-1] + "Line:1") == 3


def test_a_json_key_that_is_not_a_row_of_the_table_is_refused_by_name(db, source):
    _, Order = shop(db)
    put_json(db, Order, "archive:1", {"id": 1, "clientid": 1, "name": "archived"})
    with pytest.raises(SchemaError, match=f"{prefix_of(Order)}archive:1 holds something that is not"):
        rlj_om.convert(OTHER[source], Order)
    assert db.server.call("EXISTS", prefix_of(Order) + "archive:1") == 1
    Order.get(1).update(name="writes go on")


def test_a_key_of_another_type_is_not_overwritten(database):
    db = database("modules", backend="buckets")
    _, Order = shop(db)
    db.server.call("SET", prefix_of(Order) + "3", "someone else's")
    with pytest.raises(SchemaError, match=f"{prefix_of(Order)}3 holds something"):
        rlj_om.convert("search", Order)
    assert db.server.call("GET", prefix_of(Order) + "3") == "someone else's"


def test_a_row_that_does_not_fit_calls_the_conversion_off(modules):
    _, Order = shop(modules)
    put_json(modules, Order, 9, {"id": 9, "clientid": 1})
    with pytest.raises(SchemaError, match=f"{prefix_of(Order)}9 no longer fits"):
        rlj_om.convert("buckets", Order)
    assert Order.delete(9) == 1
    assert rlj_om.convert("buckets", Order) == 6


def test_another_librarys_overlapping_rows_call_the_conversion_off(modules):
    class Block(modules.base(), index=True):
        id: int = Field(primary_key=True)
        low: int
        high: int

        class Meta:
            no_overlap = [("low", "high")]

    Block(id=1, low=0, high=9).save()
    put_json(modules, Block, 2, {"id": 2, "low": 3, "high": 4})
    with pytest.raises(SchemaError, match="Block 2: it overlaps Block 1"):
        rlj_om.convert("buckets", Block)
    assert Block.find(Block.low <= 3, Block.high >= 3).count() == 2


def test_a_conversion_that_fills_the_memory_is_called_off(db, source):
    _, Order = shop(db)

    def fill():
        if record_of(db, Order)["converting"]:
            db.server.call("CONFIG", "SET", "maxmemory", 1)

    with pytest.raises(ServerError, match="out of memory"):
        convert_stepwise(db, OTHER[source], Order, fill)
    assert Order.delete(0) == 1
    assert_only_on(db, source, Order)


def test_what_cannot_be_converted_is_refused_and_changes_nothing(database):
    db = database("redis8")
    _, Order = shop(db)

    class Newer(Order, index=True):
        size: int = Field(default=0, index=True)

        class Meta:
            model_key_prefix = Order.Meta.model_key_prefix

    before = dump(db)
    with pytest.raises(SchemaError, match="search backend cannot be used"):
        rlj_om.convert("search", Order)
    with pytest.raises(SchemaError, match=r"rlj_om.migrate\(\) first"):
        rlj_om.convert("search", Newer)
    with pytest.raises(QueryError, match="takes the backend first"):
        rlj_om.convert(Order)
    assert dump(db) == before


def test_a_model_from_before_a_renaming_cannot_convert_the_table(modules):
    Base = modules.base()
    Old, New = model(Base, town=(str, Field(index=True))), model(Base, city=(str, Field(index=True, was="town")))
    Old(id=1, town="Oslo").save()
    rlj_om.migrate(New)
    with pytest.raises(SchemaError, match="update this program"):
        rlj_om.convert("buckets", Old)
    assert rlj_om.convert("buckets", New) == Old.find(Old.town == "Oslo").count() == 1
