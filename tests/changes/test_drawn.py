"""Under drawn concurrent writes, cut connections and lost replies, the feed, a consumer and watchers end up right.

So do hooks under several tenants, and a feed whose model goes through drawn changes.
"""

import asyncio
import random
import sqlite3
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from datetime import timedelta
from itertools import count

import pytest

import rlj_om
from rlj_om import ConflictError, Field, ForeignKeyError, NotFoundError, PartitionError, Statement, func, transaction
from tests.support.changing_shop import declare, next_within
from tests.support.maintenance import LONG, Stopped, at_step, migrate_stepwise, model, stop
from tests.support.proxy import proxy

SEEDS = range(20 if LONG else 1)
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
        writers = [pool.submit(write, seed) for seed in range(3)]
        try:
            for writer in writers:
                consume(5)
                writer.result()
        finally:  # one commit that shows in every answer, and that no writer is left to undo
            wait(writers)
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


@pytest.mark.parametrize("seed", SEEDS)
def test_each_tenants_hooks_see_and_write_only_its_own(each_backend, seed):
    Base, draw = each_backend.base(), random.Random(f"{seed} {each_backend.backend}")
    names = {"a": range(100, 200), "b": range(200, 300)}  # the totals that each tenant writes

    class Audit(Base):
        id: int | None = Field(default=None, primary_key=True, auto=True)
        entry: tuple[str, int, int | None, int | None]

    class Client(Base):
        id: int = Field(primary_key=True)

    class Order(Base):
        id: int = Field(primary_key=True)
        clientid: int = Field(default=1, foreign_key=Client.id, on_delete="cascade")
        total: int

        def on_write(self, change):
            totals = [row and row.total for row in (change.old, change.new)]
            Audit.create(entry=(rlj_om.current_tenant(), change.key, *totals))

    async def write(tenant, kind, key, total):
        with suppress(ConflictError, ForeignKeyError, NotFoundError):
            if kind == "transaction":
                async with transaction():
                    with rlj_om.using(prefix=tenant):  # it ends before the hook runs
                        await Order(id=key, total=total).asave()
                return
            with rlj_om.using(prefix=tenant):
                if kind == "update":
                    await (await Order.aget(key)).aupdate(total=total)
                elif kind == "query":
                    await Order.find(Order.id == key).aupdate(total=total)
                elif kind == "cascade":
                    await Client.adelete(1)
                    await Client(id=1).asave()
                else:
                    await Order.aupsert(Order(id=key, total=total))

    async def main():
        kinds = ["transaction", "update", "query", "upsert"] * 2 + ["cascade"]
        for _ in range(6):
            tenants = draw.choices(list(names), k=6)
            await asyncio.gather(
                *(write(t, draw.choice(kinds), draw.randrange(2), draw.choice(names[t])) for t in tenants)
            )

    for tenant, totals in names.items():
        with rlj_om.using(prefix=tenant):
            Order.create(id=Client.create(id=1).id, total=totals[0])
    asyncio.run(main())
    for tenant, totals in names.items():
        with rlj_om.using(prefix=tenant):
            entries = [audit.entry for audit in Audit.find()]
            stored = [(order.id, order.total) for order in Order.find()]
        assert {seen for seen, *_ in entries} == {tenant}
        # Each state that a row has had is either replaced by a change or stored, whatever their order was.
        made = [(key, new) for _, key, _, new in entries if new]
        assert sorted(made) == sorted([(key, old) for _, key, old, _ in entries if old] + stored)
        assert all(total in totals for _, total in made)
    assert each_backend.keys() == []


@pytest.mark.parametrize("seed", SEEDS)
def test_the_feed_follows_each_value_through_drawn_migrations(each_backend, seed):
    Base, draw, numbers = each_backend.base(), random.Random(f"{seed} {each_backend.backend}"), count(1)
    fields, rows = {"a": next(numbers)}, []  # a field's first default also tells it from others of its name

    def declared(**was):
        columns = {name: (int, Field(default, was=was.get(name))) for name, default in fields.items()}
        return model(Base, meta={"feed": timedelta(days=1), "exclusive": True}, **columns)

    def insert_and_compare(Thing):
        rows.append({field: next(numbers) for field in fields.values()})
        Thing.create(id=len(rows), **{name: rows[-1][field] for name, field in fields.items()})
        expected = [[row.get(field, field) for field in fields.values()] for row in rows]
        assert [[getattr(change.new, name) for name in fields] for change in rlj_om.feed(Thing)] == expected

    insert_and_compare(declared())
    for _ in range(10):
        old, free = draw.choice(list(fields)), sorted(set("abc") - set(fields))
        if not free:
            del fields[old]
            rlj_om.rewrite(declared(), lambda row: {n: row[n] for n in ("id", *fields)}, name=str(next(numbers)))
        elif draw.random() < 0.4:
            fields[draw.choice(free)] = next(numbers)
        else:
            fields[new := draw.choice(free)] = fields.pop(old)
            Renamed = declared(**{new: old})
            with suppress(Stopped):
                migrate_stepwise(each_backend, Renamed, at_step(draw.randrange(1, 9), stop))
            insert_and_compare(Renamed)
            rlj_om.migrate(Renamed)
        insert_and_compare(declared())
