"""Replaying a feed gives exactly the table, also where rows expire and tables are converted or restored."""

import io
import time
from contextlib import closing
from datetime import timedelta

import pytest

import rlj_om
from rlj_om import Field, HashModel, JsonModel, SnapshotError, bulk, transaction
from rlj_om.write import expiry
from tests.support.changing_shop import declare

WEEK = timedelta(days=7)


def assert_replays(model, rows=()):
    """Checks that each change starts from the row that the last one left, and that they end on the table."""
    rlj_om.sweep(model)
    replayed = {row.pk: row.model_dump() for row in rows}
    for change in rlj_om.feed(model):
        assert replayed.pop(change.key, None) == (change.old and change.old.model_dump())
        if change.new:
            replayed[change.key] = change.new.model_dump()
    assert replayed == {row.pk: row.model_dump() for row in model.find()}


def holds(prefix, kind=JsonModel, **settings):
    class Hold(kind):
        id: int = Field(primary_key=True)
        total: int = Field(default=0, index=True)

        Meta = type("Meta", (), {"global_key_prefix": prefix, "exclusive": True, **settings})

    return Hold


def new_prefix(db):
    return db.base().Meta.global_key_prefix


@pytest.fixture
def only_explicit_sweeps(monkeypatch):
    sweep_shard = expiry.sweep_shard
    monkeypatch.setattr(
        expiry,
        "sweep_shard",
        lambda catalog, shard, batches: sweep_shard(catalog, shard, batches if batches > 99 else 0),
    )


@pytest.mark.usefixtures("only_explicit_sweeps")
@pytest.mark.parametrize("kind", [JsonModel, HashModel])
def test_a_key_that_is_taken_again_before_the_sweep(each_backend, kind):
    Hold = holds(new_prefix(each_backend), kind, feed=WEEK)
    for number in range(6):
        Hold.create(id=number, ttl=0.02)
    time.sleep(0.04)
    Hold.create(id=0, total=1)
    Hold.create(id=1, total=1, ttl=600)
    Hold.add([Hold(id=2), Hold(id=9)])
    with transaction():
        Hold.create(id=3, total=1)
    Hold.create(id=4).delete()
    assert_replays(Hold)
    assert rlj_om.check(Hold) == []


@pytest.mark.parametrize("start", [rlj_om.migrate, lambda model: list(rlj_om.feed(model))])
def test_a_row_from_before_the_feed_expires(search_db, start):
    prefix = new_prefix(search_db)
    row = holds(prefix).create(id=1, total=5, ttl=600)
    Hold = holds(prefix, feed=WEEK)
    start(Hold)
    with search_db.client() as client:  # as Redis does when the time has come
        client.delete(row.key())
    Hold.create(id=1)
    assert_replays(Hold, [row])


@pytest.mark.usefixtures("only_explicit_sweeps")
def test_a_row_that_is_written_again_during_a_sweep_keeps_its_deadline(search_db, monkeypatch):
    Hold = holds(new_prefix(search_db), feed=WEEK)
    Hold.create(id=1, ttl=0.02)
    time.sleep(0.04)
    run = expiry._Sweep.run

    def insert_and_run(sweep):
        Hold.create(id=1, ttl=600)
        return run(sweep)

    monkeypatch.setattr(expiry._Sweep, "run", insert_and_run)
    rlj_om.sweep(Hold)
    with search_db.client() as client:
        assert client.zcard(Hold.__table__.prefix + "rlj:expiring") == 1


@pytest.mark.usefixtures("only_explicit_sweeps")
def test_expiry_around_conversions(search_db):
    Hold = holds(new_prefix(search_db), feed=WEEK)
    Hold.create(id=1, ttl=600)
    for backend in ("buckets", "search"):
        Hold.create(id=2, ttl=0.02)
        time.sleep(0.04)
        rlj_om.convert(backend, Hold)
        Hold.delete(1)
    Hold.create(id=1)
    assert_replays(Hold)


@pytest.mark.usefixtures("only_explicit_sweeps")
def test_rows_that_a_restore_leaves_out_are_deletes(any_db):
    shop, file = declare(any_db, feed=WEEK), io.BytesIO()
    for number, ttl in enumerate([0.01, 0.3, 600, None]):
        shop.Order.create(id=number, ttl=ttl)
    time.sleep(0.02)
    bulk.dump(file, shop.Client, shop.Order)
    rlj_om.drop(shop.Client, shop.Order)
    time.sleep(0.3)
    file.seek(0)
    assert bulk.restore(file, shop.Client, shop.Order)["Order"] == 2
    assert_replays(shop.Order)


@pytest.mark.usefixtures("only_explicit_sweeps")
def test_a_dump_has_the_delete_of_an_expired_row_that_is_older_than_the_feed(each_backend):
    prefix, file = new_prefix(each_backend), io.BytesIO()
    Hold = holds(prefix, feed=WEEK)
    Hold.create(id=1, ttl=0.02)
    with each_backend.client() as client:  # leave the feed with no entry that tells of the row
        client.delete(Hold.__table__.prefix + "rlj:feed")
    time.sleep(0.04)
    bulk.dump(file, Hold)
    rlj_om.drop(Hold)
    bulk.restore(io.BytesIO(file.getvalue()), Hold)
    assert [(change.kind, change.key) for change in rlj_om.feed(Hold)] == [("delete", 1)]


def test_a_feed_moves_to_a_cluster_and_back_with_its_consumers(plain_db, shared_server):
    Hold = holds(new_prefix(plain_db), feed=WEEK, partitions=4)
    handled = {"mailer": [], "slow": []}

    def consume(name, count):
        with closing(rlj_om.consume(Hold, name, follow=False)) as changes:
            for _, change in zip(range(count), changes, strict=False):
                handled[name].append((change.kind, change.key))
                change.ack()

    def dump_and_drop():
        file = io.BytesIO()
        bulk.dump(file, Hold)
        rlj_om.drop(Hold)
        return io.BytesIO(file.getvalue())

    Hold.add(Hold(id=number) for number in range(20))
    consume("mailer", 7)
    consume("slow", 2)
    old_cursor = next(rlj_om.feed(Hold)).cursor
    file = dump_and_drop()
    with rlj_om.using(shared_server("cluster").url):
        bulk.restore(file, Hold)
        Hold.find().update(total=1, use_transaction=False)
        assert_replays(Hold)
        with pytest.raises(SnapshotError):
            list(rlj_om.feed(Hold, old_cursor))
        consume("mailer", 22)
        file = dump_and_drop()
    bulk.restore(file, Hold)
    assert_replays(Hold)
    for name, changes in handled.items():
        consume(name, 100)
        assert sorted(changes) == [(kind, number) for kind in ("insert", "update") for number in range(20)]


def test_a_busy_partition_is_not_overtaken_by_a_quiet_one(plain_db, shared_server):
    Hold = holds(new_prefix(plain_db), feed=WEEK, partitions=4, partition_by="total")
    with rlj_om.using(shared_server("cluster").url):
        for total in range(3):
            for _ in range(6):
                Hold.create(id=1, total=total).delete()
            time.sleep(0.002)
        Hold.create(id=1, total=3)
        assert [(change.new or change.old).total for change in rlj_om.feed(Hold)] == [*sorted([0, 1, 2] * 12), 3]
