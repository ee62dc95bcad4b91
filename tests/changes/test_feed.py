"""The feed keeps each committed change, and a consumer deals with each one once."""

import io
import time
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from typing import Literal
from uuid import uuid4

import pytest
from pydantic import SecretStr

import rlj_om
from rlj_om import ConflictError, Field, QueryError, SchemaError, SnapshotError, bulk, transaction
from rlj_om.api.connection import catalog_of
from rlj_om.changes import lease
from rlj_om.wire.drivers import run
from tests.support.changing_shop import declare, next_within

WEEK = timedelta(days=7)


def summary(changes):
    return [(c.kind, c.key, c.old and c.old.total, c.new and c.new.total) for c in changes]


def receipts(shop):
    class Receipt(shop.Base):
        id: int | None = Field(default=None, primary_key=True, auto=True)
        orderid: int

    return Receipt


def test_it_has_every_change_in_order(any_db):
    shop = declare(any_db, feed=WEEK)
    Order = shop.Order
    assert list(rlj_om.feed(Order)) == []
    order = Order.create(id=1, total=1)
    order.save()
    Order(id=1, total=2).save()
    Order.find().update(total=3)
    with pytest.raises(rlj_om.UniqueError):
        Order.create(id=1)
    Order.delete(1)
    changes = list(rlj_om.feed(Order))
    assert summary(changes) == [
        ("insert", 1, None, 1),
        ("update", 1, 1, 2),
        ("update", 1, 2, 3),
        ("delete", 1, 3, None),
    ]
    assert [change.fields for change in changes[:2]] == [("id", "clientid", "total"), ("total",)]
    assert abs(changes[0].at - datetime.now(UTC)) < timedelta(minutes=5)
    assert list(rlj_om.feed(Order, since=changes[1].cursor)) == changes[2:]
    with closing(rlj_om.feed(Order, changes[-1].cursor, follow=True)) as later:
        Order.add(Order(id=number) for number in range(60))
        assert sorted(next_within(later).key for _ in range(60)) == list(range(60))


def test_cascades_and_expiry_are_deletes(db):
    shop = declare(db, feed=WEEK)
    client = shop.Client.create(id=1)
    shop.Order.create(id=1, clientid=1)
    client.delete()
    shop.Order.create(id=2, total=5, ttl=0.05)
    with closing(rlj_om.feed(shop.Order, follow=True)) as changes:
        assert summary(next_within(changes) for _ in range(4))[1::2] == [("delete", 1, 0, None), ("delete", 2, 5, None)]
    rlj_om.sweep(shop.Order)
    assert rlj_om.status(shop.Order)[0].feed == 4


def test_replacing_an_expired_row_is_a_delete_and_an_insert(plain_db):
    Order = declare(plain_db, feed=WEEK).Order
    Order.create(id=1, ttl=0.02)
    time.sleep(0.03)
    Order.create(id=1, total=1)
    changes = list(rlj_om.feed(Order))
    assert [change.kind for change in changes] == ["insert", "delete", "insert"]
    assert [list(rlj_om.feed(Order, change.cursor)) for change in changes] == [changes[1:], changes[2:], []]


def test_a_row_that_changes_partition_is_one_update(plain_db):
    Order = declare(plain_db, feed=WEEK, partitions=4, partition_by="total").Order
    order = Order.create(id=1)
    for total in range(1, 6):
        order.update(total=total)
    assert [change.kind for change in rlj_om.feed(Order)] == ["insert"] + ["update"] * 5


def test_old_changes_go_and_their_cursors_are_refused(each_backend):
    Order = declare(each_backend, feed=timedelta(milliseconds=50)).Order
    with each_backend.client() as client:

        def create_and_trim(number):
            client.hdel(Order.__table__.prefix + "rlj:meta", "log_credit")  # so that the log is reviewed
            Order.create(id=number)

        Order.add([Order(id=1), Order(id=2)])
        first, second = rlj_om.feed(Order)
        time.sleep(0.06)
        create_and_trim(3)
    assert [change.key for change in rlj_om.feed(Order)] == [3]
    assert [change.key for change in rlj_om.feed(Order, second.cursor)] == [3]
    for cursor in (first.cursor, "9999999999999-0", f"{second.cursor}_{second.cursor}"):
        with pytest.raises(SnapshotError):
            list(rlj_om.feed(Order, cursor))
    with pytest.raises(QueryError, match="not a cursor"):
        rlj_om.feed(Order, "$")


def test_declaring(search_db):
    with pytest.raises(SchemaError, match="keeps no feed"):
        list(rlj_om.feed(declare(search_db).Order))
    with pytest.raises(SchemaError, match=r"Meta\.feed is how long"):
        declare(search_db, feed=True).Order.create(id=1)
    with pytest.raises(SchemaError, match=r"Meta\.exclusive"):
        declare(search_db, feed=WEEK, exclusive=False).Order.create(id=1)


def test_old_entries_are_read_by_a_changed_model(each_backend):
    Base = declare(each_backend).Base

    class Before(Base):
        id: int = Field(primary_key=True)
        name: str = ""
        password: SecretStr

        class Meta:
            model_key_prefix, feed = "user", WEEK

    class After(Base):
        id: int = Field(primary_key=True)
        login: str = Field(default="", was="name")
        token: str = Field(default_factory=lambda: uuid4().hex)
        password: SecretStr

        class Meta:
            model_key_prefix, feed = "user", WEEK

    class Stricter(Base):
        id: int = Field(primary_key=True)
        token: str

        class Meta:
            model_key_prefix = "user"

    Before.create(id=1, name="ann", password="hunter2")
    rlj_om.migrate(After, drop=True)
    insert, *later = rlj_om.feed(After)
    assert (insert.new.login, insert.new.token) == ("ann", None)
    assert [change.fields for change in later] == [("token",)]
    assert "hunter2" not in repr(insert)
    with pytest.raises(SchemaError, match="no longer fits the model") as refusal:
        list(rlj_om.feed(Stricter))
    assert refusal.value.value == insert.cursor
    assert "Stricter: drop the feed" in rlj_om.migrate(Stricter, drop=True)
    assert "rlj:feed" not in " ".join(each_backend.keys())


def version_of_sale(Shared, **fields):
    """Declare a model of one table. Each field is its type, or its type and its default."""
    pairs = {name: field if isinstance(field, tuple) else (field, ...) for name, field in fields.items()}

    class Base(Shared):
        id: int = Field(primary_key=True)

    defaults = {name: default for name, (_, default) in pairs.items() if default is not ...}
    meta = type("Meta", (), {"model_key_prefix": "sale", "feed": WEEK})
    annotations = {name: annotation for name, (annotation, _) in pairs.items()}
    return type(Base)(
        "Sale", (Base,), {"__module__": __name__, "__annotations__": annotations, "Meta": meta, **defaults}
    )


def test_old_rows_keep_the_default_that_they_had(each_backend):
    Base = declare(each_backend).Base
    First = version_of_sale(Base)
    First.create(id=1)
    rlj_om.migrate(version_of_sale(Base, channel=(str, "web")))
    Sale = version_of_sale(Base, channel=(str, "app"))
    rlj_om.migrate(Sale)
    time.sleep(0.002)  # the feed's times are whole milliseconds
    First.create(id=2)
    assert [sale.channel for sale in Sale.get_many([1, 2])] == ["web", "app"]
    assert [(change.kind, change.new.channel) for change in rlj_om.feed(Sale)] == [("insert", "web"), ("insert", "app")]


def test_old_rows_are_converted_as_a_migration_converts_the_table(each_backend):
    Base = declare(each_backend).Base
    Before = version_of_sale(Base, code=int, parts=list[int], made=date, paid=bool)
    Before.create(id=1, code=7, parts=[8], made=date(2020, 1, 2), paid=True)
    Sale = version_of_sale(Base, code=str, parts=list[str], made=datetime, paid=int)
    rlj_om.migrate(Sale, drop=True)
    assert [(change.kind, change.new) for change in rlj_om.feed(Sale)] == [("insert", Sale.get(1))]


def test_an_old_rows_none_is_the_default_that_a_migration_put_in_its_place(each_backend):
    Base = declare(each_backend).Base
    version_of_sale(Base, channel=(str | None, None)).create(id=1)
    for default in ("web", "app"):
        Sale = version_of_sale(Base, channel=(str, default))
        rlj_om.migrate(Sale, drop=True)
        assert Sale.get(1).channel == "web"
        assert [(change.kind, change.new.channel) for change in rlj_om.feed(Sale)] == [("insert", "web")]


def test_a_consumer_gets_past_a_rewrite_that_reshapes_the_rows(each_backend):
    Base = declare(each_backend).Base
    Before = version_of_sale(Base, price=int, state=Literal["new", "odd"], note=str)
    Before.create(id=1, price=5, state="odd", note="a")
    assert len(list(rlj_om.consume(Before, "mail", follow=False))) == 1
    Sale = version_of_sale(Base, cents=int, state=Literal["new"] | None, note=str)
    rlj_om.rewrite(Sale, lambda row: {"id": 1, "cents": row["price"] * 100, "state": None, "note": "b"}, name="cents")
    [change] = rlj_om.consume(Sale, "mail", follow=False)
    assert (change.kind, set(change.fields), change.new) == ("update", {"cents", "state", "note"}, Sale.get(1))
    assert (change.old.cents, change.old.state, change.old.note) == (None, None, "a")


def test_writing_a_row_from_the_feed_loses_no_later_change(db):
    Order = declare(db, feed=WEEK).Order
    Order.create(id=1, total=1).update(total=2)
    insert, update = rlj_om.feed(Order)
    for write in (insert.new.save, lambda: insert.new.update(total=insert.new.total + 10)):
        with pytest.raises(ConflictError):
            write()
    update.new.total += 1
    update.new.save()
    assert Order.get(1).total == 3
    assert rlj_om.check(Order) == []
    Order.delete(1)
    with pytest.raises(rlj_om.DeletedError):
        insert.new.save()
    insert.new.save(force=True)
    assert Order.get(1).total == 1


def test_a_consumer_goes_on_from_its_position(any_db):
    shop = declare(any_db, feed=WEEK)
    Order, Receipt = shop.Order, receipts(shop)
    Order.create(id=1).update(total=1)
    Order.delete(1)
    with closing(rlj_om.consume(Order, "mailer")) as changes:
        first = next(changes)
        with transaction():
            Receipt.create(orderid=first.key)
            first.ack()
        second = next(changes)
        with pytest.raises(ZeroDivisionError), transaction():
            second.ack()
            Receipt.create(orderid=1 // 0)
    assert rlj_om.status(Order)[0].consumers["mailer"] > 0
    assert [change.kind for change in rlj_om.consume(Order, "mailer", follow=False)] == ["update", "delete"]
    assert (rlj_om.status(Order)[0].consumers, Receipt.find().count()) == ({"mailer": 0}, 1)
    assert len(list(rlj_om.consume(Order, "other", follow=False, move_to=first.cursor))) == 2
    with pytest.raises(SnapshotError):
        list(rlj_om.consume(Order, "other", follow=False, move_to="1-1"))


def test_a_consumer_that_fails_at_its_first_change_keeps_its_start(any_db):
    Order = declare(any_db, feed=WEEK).Order
    Order.create(id=1).update(total=1)

    def fail_at_first_change(**options):
        changes = rlj_om.consume(Order, "mailer", follow=False, **options)
        with closing(changes):
            return next(changes).kind

    assert fail_at_first_change() == "insert"
    assert rlj_om.status(Order)[0].consumers["mailer"] > 0
    assert [change.kind for change in rlj_om.consume(Order, "mailer", follow=False)] == ["insert", "update"]
    assert fail_at_first_change(move_to="oldest") == "insert"
    assert [change.kind for change in rlj_om.consume(Order, "mailer", follow=False)] == ["insert", "update"]


def test_a_consumer_that_does_not_wait_gets_the_deletes_of_expired_rows(any_db):
    Order = declare(any_db, feed=WEEK).Order
    Order.create(id=1, ttl=0.02)
    time.sleep(0.03)
    assert [change.kind for change in rlj_om.consume(Order, "mailer", follow=False)] == ["insert", "delete"]


def test_a_standby_takes_over_and_the_old_consumer_is_fenced_off(each_backend, monkeypatch):
    shop = declare(each_backend, feed=WEEK)
    Order, Receipt = shop.Order, receipts(shop)
    Order.add([Order(id=1), Order(id=2)])
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.2)
    monkeypatch.setattr(lease.Lease, "_try", lambda *_: None)  # as if the processes were frozen
    with closing(rlj_om.consume(Order, "mailer")) as frozen, closing(rlj_om.consume(Order, "mailer")) as standby:
        late, change = next(frozen), next_within(standby)
        with transaction():
            change.ack()
        with pytest.raises(ConflictError, match="taken over"), transaction():
            Receipt.create(orderid=late.key)
            late.ack()
        assert (late.key, change.key, Receipt.find().count()) == (1, 1, 0)
        assert next_within(frozen).key == 2


def test_a_backup_has_the_feed_and_its_consumers(any_db):
    shop = declare(any_db, feed=WEEK)
    Order = shop.Order
    Order.add(Order(id=number) for number in range(30))
    with closing(rlj_om.consume(Order, "mailer")) as changes:
        next(changes).ack()
    before, file = list(rlj_om.feed(Order)), io.BytesIO()
    assert bulk.dump(file, shop.Client, Order)["Order"] == 30
    rlj_om.drop(shop.Client, Order)
    assert any_db.keys() == []
    file.seek(0)
    bulk.restore(file, shop.Client, Order)
    assert {change.key: change.at for change in rlj_om.feed(Order)} == {change.key: change.at for change in before}
    assert len(list(rlj_om.consume(Order, "mailer", follow=False))) == 29
    assert rlj_om.check(Order) == []


def test_a_transaction_around_a_consumers_loop_loses_no_change(db):
    shop = declare(db, feed=WEEK)
    shop.Order.add([shop.Order(id=1), shop.Order(id=2)])
    with pytest.raises(QueryError, match="inside the loop"), transaction():
        for change in rlj_om.consume(shop.Order, "mailer", follow=False):
            shop.Client.create(id=change.key)
            change.ack()
    assert [change.key for change in rlj_om.consume(shop.Order, "mailer", follow=False)] == [1, 2]


def test_two_transactions_cannot_both_deal_with_one_change(db):
    shop = declare(db, feed=WEEK)
    shop.Order.create(id=1)
    for change in rlj_om.consume(shop.Order, "mailer", follow=False):
        with transaction():
            shop.Client.create(id=1)
            change.ack()
        change.ack()
        with pytest.raises(ConflictError), transaction():
            shop.Client.create(id=2)
            change.ack()
    assert [client.id for client in shop.Client.find()] == [1]


@pytest.mark.parametrize("takes_the_next", [True, False])
def test_a_transaction_cannot_acknowledge_a_change_that_would_not_come_again(db, takes_the_next):
    shop = declare(db, feed=WEEK)
    shop.Order.add([shop.Order(id=1), shop.Order(id=2)])
    with closing(rlj_om.consume(shop.Order, "mailer")) as changes:
        first = next(changes)
        if takes_the_next:
            next(changes)
        else:
            first.ack()
        with pytest.raises(QueryError, match="acknowledged outside any transaction"), transaction():
            shop.Client.create(id=1)
            first.ack()
        first.ack()
    assert not shop.Client.find().exists()


def test_a_reader_starts_the_feed_though_another_thread_puts_an_older_record_back(each_backend, monkeypatch):
    Order = declare(each_backend, feed=timedelta(days=1)).Order
    table = Order.__table__
    catalog = catalog_of(table)
    before_the_feed, related = [run(catalog.bind(table))], catalog.related

    def then_put_back(table):
        stores = yield from related(table)
        if before_the_feed:
            catalog.bound_stores[table] = before_the_feed.pop()
        return stores

    assert not before_the_feed[0].record.feed_lifetime_ms
    monkeypatch.setattr(catalog, "related", lambda table: monkeypatch.undo() or then_put_back(table))
    assert list(rlj_om.feed(Order)) == [] and not before_the_feed
