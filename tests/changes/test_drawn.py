"""Under drawn concurrent writes, cut connections and lost replies, the feed, a consumer and watchers end up right."""

import random
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import timedelta

import pytest

import rlj_om
from rlj_om import ConflictError, Field, ForeignKeyError, NotFoundError, PartitionError, Statement, func, transaction
from tests.support.changing_shop import declare, next_within
from tests.support.proxy import proxy

LAST = 1000  # the key and total of the last order
GROUPS = "select total, count(*) from [Order] group by total order by total"
JOIN = "select name, [Order].id from Client join [Order] on clientid = Client.id where total > 1 order by [Order].id"
TOP = "select id, total from [Order] where clientid = 1 order by total desc, id limit 2"
WINDOW = "select id, sum(total) over (order by id) from [Order] order by id"


def write_something(shop, draw):
    Client, Order = shop.Client, shop.Order
    key, client, total = draw.randrange(12), draw.randrange(3), draw.randrange(5)

    def swap():
        with transaction():
            Order.delete(key)
            Order(id=key + 1, clientid=client, total=total).save()

    writes = [
        *[lambda: Order(id=key, clientid=client, total=total).save()] * 4,
        *[lambda: Client(id=client, name=str(key)).save()] * 2,
        lambda: Order.get(key).update(total=Order.total + 1),
        lambda: Order.find(Order.total == total).update(use_transaction=False, clientid=client),
        lambda: Order.delete(key),
        lambda: Client.delete(client),
        swap,
    ]
    with suppress(ConflictError, ForeignKeyError, NotFoundError, PartitionError):
        draw.choice(writes)()


def in_sqlite(shop):
    database = sqlite3.connect(":memory:", check_same_thread=False)
    database.executescript("create table Client (id, name); create table [Order] (id, clientid, total)")
    database.executemany("insert into Client values (?, ?)", shop.Client.find().select("id", "name"))
    database.executemany("insert into [Order] values (?, ?, ?)", shop.Order.find().select("id", "clientid", "total"))
    return database


def check_under_load(db, disturb):
    shop = declare(db, feed=timedelta(days=1))
    Client, Order = shop.Client, shop.Order

    class Receipt(shop.Base):
        id: int | None = Field(default=None, primary_key=True, auto=True)
        change: str

    joined = Client.find().join(Order, on=Order.clientid == Client.id).where(Order.total > 1)
    queries = {
        GROUPS: Order.find().group_by(Order.total).select(Order.total, func.count()).sort_by(Order.total),
        JOIN: joined.select(Client.name, Order.id).sort_by(Order.id),
        TOP: Order.find(Order.clientid == 1).sort_by("-total", "id").limit(2).select("id", "total"),
        WINDOW: Statement(WINDOW, models=[Order]),
    }
    watched = {text: query.watch() for text, query in queries.items()}
    latest = {text: next(answers) for text, answers in watched.items()}

    def write(seed):
        draw = random.Random(seed)
        for _ in range(40):
            write_something(shop, draw)
            if draw.random() < 0.1:
                disturb()

    def consume(most):
        """Deal with some changes, and then die with one in hand."""
        with closing(rlj_om.consume(Order, "receipts", follow=False)) as changes:
            for number, change in enumerate(changes):
                if number == most:
                    return
                with transaction():
                    Receipt.create(change=repr((change.at, change.key, change.new)))
                    change.ack()

    def watch_until_the_end(text):
        for rows in watched[text]:
            latest[text] = rows
            if any(LAST in row for row in rows):
                return

    with ThreadPoolExecutor(8) as pool:
        watchers = [pool.submit(watch_until_the_end, text) for text in watched]
        try:
            for writer in [pool.submit(write, seed) for seed in range(3)]:
                consume(5)
                writer.result()
        finally:  # one commit that shows in every answer
            Client(id=1, name="last").save()
            Order(id=LAST, clientid=1, total=LAST).save()
        for watcher in watchers:
            watcher.result(20)
    with closing(in_sqlite(shop)) as database:
        for text, answers in watched.items():
            expected = database.execute(text).fetchall()
            assert latest[text] == expected or next_within(answers, expected.__eq__)
            answers.close()

    replayed, changes = {}, list(rlj_om.feed(Order))
    for change in changes:
        assert replayed.pop(change.key, None) == change.old
        if change.new:
            replayed[change.key] = change.new
    assert replayed == {order.id: order for order in Order.find()}
    consume(None)
    assert sorted(receipt.change for receipt in Receipt.find()) == sorted(repr((c.at, c.key, c.new)) for c in changes)


def test_on_every_kind_of_server(any_db):
    check_under_load(any_db, lambda: None)


@pytest.mark.parametrize("script", [b"EVALSHA", b"XREAD"])
def test_with_lost_replies(each_backend, script):
    with proxy(each_backend.server, delay=0) as lossy, rlj_om.connected(lossy.url):
        check_under_load(each_backend, lambda: lossy.drop_next_reply(script))
