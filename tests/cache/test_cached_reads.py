"""What a cached table costs to read, and how it meets writes, expiry, tenants and upheavals."""

import asyncio
import os
import time
from uuid import UUID, uuid4

import pytest

import rlj_om
from rlj_om import Cache, Field, NotFoundError, SchemaError, Statement, UnreachableError, exists, func
from rlj_om.api.connection import catalog_of
from rlj_om.bulk import dump, restore
from rlj_om.cache.mirror import mirror_of
from tests.support.cached_shop import HOUR, as_another_process, declare, traffic_of
from tests.support.maintenance import model

LAGGING = Cache(max_lag=HOUR)


def stocked(db, cache=LAGGING, orders=30):
    shop, plain = declare(db, cache, cache)
    shop.Client.add([shop.Client(id=n, tags=["a"]) for n in range(4)])
    shop.Order.add([shop.Order(id=n, clientid=n % 3, total=n) for n in range(orders)])
    return shop.Client, shop.Order, plain


@pytest.mark.parametrize("lag", [0, HOUR])
def test_no_row_comes_from_the_server(db, lag):
    Client, Order, _ = stocked(db, Cache(max_lag=lag))
    text = "select sum(total) over () from Client join [Order] on clientid = Client.id where Client.id = 1 limit 1"
    reads = [
        (lambda: Order.get(7).total, 7),
        (lambda: len(Order.find(Order.clientid == 1).all()), 10),
        (lambda: Order.find(Order.total > 24).count(), 5),
        (lambda: [row.id for row in Client.find(~exists(Order.find(Order.clientid == Client.id)))], [3]),
        (lambda: Order.find().select(func.sum(Order.total)).all(), [(435,)]),
        (lambda: Statement(text, models=[Client, Order]).all(), [(145,)]),
    ]
    for read, expected in reads:
        assert read() == read() == expected
    for read, expected in reads:
        read()
        result, trips, rows = traffic_of(read)
        assert (result, rows) == (expected, 0)
        assert trips == 0 if lag else trips in (1, 2)  # on a cluster, the tables have a slot each
    assert "cached in this process" in Order.find(Order.clientid == 1).explain()


def test_a_large_table_leaves_ordered_pages_to_the_servers_index(each_backend):
    _, Order, _ = stocked(each_backend, orders=2100)
    Order.get(1)
    assert "cached" not in Order.find().sort_by("-id").limit(3).explain()
    assert [order.id for order in Order.find().sort_by("-id").limit(3)] == [2099, 2098, 2097]


def test_it_sees_its_own_writes_of_every_kind(any_db):
    _, Order, _ = stocked(any_db)
    Order.get(1).update(total=100, clientid=3)
    assert [order.total for order in Order.find(Order.clientid == 3)] == [100]
    Order.find(Order.id == 1).update(total=101)
    assert Order.get(1).total == 101
    with rlj_om.transaction():
        Order.get(1).update(total=102)
        assert Order.get(1).total == 102
    assert Order.get(1).total == 102
    Order.get(1).delete()
    assert Order.find(Order.clientid == 3).all() == []


def test_what_was_seen_on_the_server_is_not_unseen(each_backend):
    Client, _, plain = stocked(each_backend)
    row = Client.get(1)
    for credit, read in enumerate([rlj_om.atomic(lambda: Client.get(1)), lambda: row.refresh() or row], 1):
        with as_another_process():
            plain.Client.get(1).update(credit=credit)
        assert read().credit == Client.get(1).credit == credit
    with as_another_process():
        plain.Client.get(1).delete()
    assert Client.get_or_create(id=1)[1]


def test_the_follower_brings_changes_unasked(any_db):
    _, Order, plain = stocked(any_db)
    Order.get(1), Order.get(1)
    with as_another_process():
        plain.Order.get(1).update(total=100)
    deadline = time.monotonic() + 20
    while traffic_of(lambda: Order.get(1).total) != (100, 0, 0):
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_each_caller_has_its_own_models_and_values(each_backend):
    Client, _, _ = stocked(each_backend)
    Client.get(1).tags.append("b")
    Client.find().all()[1].tags.append("c")
    for (tags,) in Client.find().select(Client.tags):
        tags.append("d")
    assert [client.tags for client in Client.find()] == [["a"]] * 4
    assert Client.find().select(Client.tags).all() == [(["a"],)] * 4


def test_a_stream_keeps_its_instant(each_backend, monkeypatch):
    monkeypatch.setattr("rlj_om.cache.snapshot.PAGE", 1)
    Client, Order, _ = stocked(each_backend)
    query = Client.find().join(Order, on=Order.clientid == Client.id).select(Client.id, Order.id, Order.total)
    before, rows = query.all(), query.stream()
    first = next(rows)
    Order.find(Order.id < 9).update(clientid=2, total=-1)
    Order.find(Order.id > 20).delete()
    assert Order.create(id=99, clientid=2) == Order.get(99)
    assert sorted([first, *rows]) == sorted(before)


def test_rows_and_fields_expire_on_time(db):
    _, Order, plain = stocked(db)
    Order.get(1).expire(0.15)
    Order.get(2).expire(HOUR)
    Order.get(2)
    while plain.Order.get_many([1]) != [None]:
        time.sleep(0.005)
    assert Order.find(Order.clientid == 1).count() == 9
    assert [order and order.id for order in Order.get_many([1, 2])] == [None, 2]


def test_a_hash_models_field_expires(each_backend):
    each_backend.base()

    class Token(rlj_om.HashModel):
        id: int = Field(primary_key=True)
        code: str | None = None

        class Meta:
            global_key_prefix, exclusive, cache = each_backend.prefix, True, LAGGING

    Token.create(id=1, code="x").expire_field("code", 1)
    Token.get(1)
    time.sleep(1.01)
    assert Token.get(1).code is None


def test_max_bytes_covers_all_tenants(each_backend, caplog):
    shop, _ = declare(each_backend, Cache(max_lag=HOUR, max_bytes=20_000), None)
    trips = []
    for tenant in ("one", "two"):
        with rlj_om.using(prefix=each_backend.prefix + tenant):
            shop.Client.add([shop.Client(id=n, tags=[tenant]) for n in range(40)])
            assert shop.Client.get(1).tags == shop.Client.get(2).tags == [tenant]
            trips.append(traffic_of(lambda: shop.Client.get(1))[1])
    assert trips[0] == 0 < trips[1]
    assert caplog.text.count("does not fit in its Cache(max_bytes=20000)") == 1


def test_a_table_that_outgrew_its_cache_is_loaded_again_only_once_it_fits(each_backend, monkeypatch, caplog):
    monkeypatch.setattr("rlj_om.cache.mirror._PAUSE_WHEN_TOO_LARGE", 0)
    _, Order, _ = stocked(each_backend, Cache(max_lag=HOUR, max_bytes=20_000))
    Order.get(1)
    Order.add([Order(id=n) for n in range(30, 100)])
    assert len(Order.find().all()) == 100
    assert traffic_of(lambda: Order.get(99))[1:] <= (3, 1)
    assert caplog.text.count("does not fit") == 1
    Order.find(Order.id >= 10).delete()
    Order.get(1)
    assert traffic_of(lambda: len(Order.find().all())) == (10, 0, 0)


def test_a_migration_that_changes_the_fields(lone):
    Client, _, _ = stocked(lone, Cache())
    Client.get(1)
    settings = {"global_key_prefix": lone.prefix, "model_key_prefix": Client.Meta.model_key_prefix}

    class Newer(rlj_om.JsonModel):
        id: int = Field(primary_key=True)
        credit: int = Field(default=0, index=True)
        tags: list[str] = []
        level: int = Field(default=3, index=True)

        Meta = type("Meta", (), settings | {"exclusive": True, "cache": LAGGING})

    assert len(Newer.find(Newer.level == 3).all()) == 4
    rlj_om.migrate(Newer)
    Newer.get(1).update(level=4, credit=7)
    assert [row.id for row in Newer.find(Newer.level == 4)] == [1]
    assert len(Newer.find(Newer.level == 3).all()) == 3
    assert [row.id for row in Client.find(Client.credit == 7)] == [1]


def test_a_trimmed_log_a_migration_a_restore_and_a_flush(lone, tmp_path):
    Client, Order, plain = stocked(lone, Cache())
    assert Order.get(1).total == 1
    dump(tmp_path / "backup.rlj", Client, Order)
    for subscription in mirror_of(catalog_of(Order.__table__))._subscriptions:
        subscription.close()  # or it would take the change before the log is trimmed
    plain.Order.get(1).update(total=100)
    for key in lone.server.call("KEYS", "*rlj:log"):
        lone.server.call("XTRIM", key, "MAXLEN", 0)
    assert Order.get(1).total == 100
    rlj_om.migrate(Client, Order)
    assert Order.get(1).total == 100
    lone.server.call("FLUSHALL")
    assert Order.find().all() == []
    with pytest.raises(NotFoundError):
        Order.get(1)
    restore(tmp_path / "backup.rlj", Client, Order)
    assert Order.get(1).total == 1
    assert traffic_of(lambda: len(Order.find().all())) == (30, 1, 0)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_loads_its_own(each_backend):
    Client, _, _ = stocked(each_backend, Cache())
    Client.get(1)
    if (child := os.fork()) == 0:
        try:
            Client.get(1).update(credit=5)
            os._exit(Client.get(1).credit)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == Client.get(1).credit == 5


def test_a_server_that_is_gone_is_missed_after_the_lag(database):
    db = database("redis8", "--save", "")
    shop, _ = declare(db, LAGGING, Cache(max_lag=0.01))
    shop.Client.create(id=1), shop.Order.create(id=1)
    shop.Order.get(1), shop.Client.get(1)
    db.server.kill()
    time.sleep(0.01)
    assert shop.Client.get(1).id == 1
    with pytest.raises(UnreachableError):
        shop.Order.get(1)


def test_other_tasks_do_not_wait_for_a_load_and_take_up_a_cancelled_one(each_backend, monkeypatch):
    monkeypatch.setattr("rlj_om.cache.mirror.LOAD_PAGE", 2)
    _, Order, _ = stocked(each_backend, orders=200)

    async def main():
        loader = asyncio.create_task(Order.aget(1))
        await asyncio.sleep(0)
        assert (await Order.aget(2)).total == 2
        assert loader.cancel()
        await asyncio.wait([loader])
        assert len(await Order.find().aall()) == 200

    asyncio.run(main())
    assert traffic_of(lambda: Order.get(199).total) == (199, 0, 0)


def test_bad_settings(search_db):
    for bad in ({"max_lag": -1}, {"max_lag": "1"}, {"max_lag": float("nan")}, {"max_bytes": 0}, {"max_bytes": 1.5}):
        with pytest.raises(SchemaError, match=next(iter(bad))):
            Cache(**bad)
    for setting, message in ((True, "must be a Cache"), (Cache(), "Meta.exclusive = True")):

        class Plan(search_db.base()):
            class Meta:
                cache = setting

        with pytest.raises(SchemaError, match=message):
            Plan.find().all()


CACHED = {"exclusive": True, "cache": LAGGING}


def test_an_older_programs_row_gets_its_factorys_value_from_any_read(db):
    Base = db.base()
    Old, New = model(Base, meta=CACHED), model(Base, meta=CACHED, token=(UUID, Field(default_factory=uuid4)))
    reads = [
        lambda: [row.token for row in New.find()],
        lambda: [token for (token,) in New.find().select(New.token)],
        lambda: [row.token for row in New.find(New.token != uuid4())],
        lambda: [token for (token,) in Statement("select token from thing", models=[New]).all()],
    ]
    for key, read in enumerate(reads):
        Old.create(id=key)
        assert sorted(read()) == sorted(New.get(stored).token for stored in range(key + 1))


def test_a_row_that_does_not_fit_is_named_as_it_is_without_a_cache(db):
    Base = db.base()
    Old, New = model(Base, meta=CACHED, size=(int, 0)), model(Base, meta=CACHED, size=(int | None, 0))
    Old.create(id=1)
    New.create(id=77, size=None)
    for query in (Old.find(), Old.find().select(Old.size), Old.find(Old.size > 0)):
        with pytest.raises(SchemaError, match=r"77.* no longer fits"):
            query.all()
