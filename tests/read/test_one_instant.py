"""A read answers from one instant, whatever is written between its pages."""

import random

import pytest

from rlj_om import alias, desc, exists, func, sql
from rlj_om.read import answers
from rlj_om.read.snapshot import Snapshot
from rlj_om.scripts.read_protocol import ShardState
from tests.support.busy_shop import LONG, Shop, open_cursors, writers

pytestmark = pytest.mark.usefixtures("small_pages")

RECURSION = """with recursive tree(id) as (select id from [order] where id < 30
    union select o.id from [order] o, tree where o.total = tree.id) select id from tree"""


def unordered(rows):
    return sorted(map(repr, rows))


def questions(shop):
    """Calls whose answers can be compared with ==."""
    Client, Order = shop.Client, shop.Order
    twin = alias(Order)

    def families(query):
        return sorted((client.id, client.name, unordered(client.orders)) for client in query.all())

    return {
        "scan": lambda: unordered(Order.find().all()),
        "left join": lambda: unordered(shop.join().all()),
        "stream": lambda: unordered(shop.join().stream()),
        "to the parent": lambda: unordered(Order.find().join(Client).all()),
        "filtered join": lambda: unordered(Client.find().left_join(Order, Order.total > 50).all()),
        "unindexed join": lambda: unordered(Client.find().left_join(Order, on=Order.payer == Client.id).all()),
        "self join": lambda: unordered(Order.find(Order.total > 20).left_join(twin, Order.total == twin.id).all()),
        "largest client": lambda: unordered(shop.join().where(Client.id == 0).all()),
        "range": lambda: unordered(Order.find(Order.total >= 10).all()),
        "text": lambda: unordered(Order.find(Order.state == "open").all()),
        "prefix": lambda: unordered(Order.find(Order.state.startswith("op")).all()),
        "by keys": lambda: Order.get_many(range(shop.orders)),
        "count": lambda: Order.find(Order.total > 5, Order.payer >= 0).count(),
        "join count": lambda: shop.join().count(),
        "sum": lambda: Order.find().select(func.sum(Order.total), func.count(Order.id)).all(),
        "groups": lambda: sorted(shop.join().group_by(Client.id).select(Client.id, func.sum(Order.total)).all()),
        "include": lambda: families(Client.find().include(Client.orders)),
        "include top": lambda: families(Client.find().include(Client.orders.sort_by("-total").limit(2))),
        "exists": lambda: unordered(Client.find(exists(Order)).all()),
        "not exists": lambda: unordered(Client.find(~exists(Order, Order.total > 90)).all()),
        "descendants": lambda: unordered(Order.find(Order.id < 30).descendants(Order.total).all()),
        "recursion": lambda: unordered(sql(RECURSION, models=[Order])),
        "sorted limit": lambda: Order.find().sort_by("-total").limit(150).all(),
        "sorted page": lambda: Order.find(Order.state == "open").sort_by("total").page(100, 50),
        "sorted join": lambda: Order.find().join(Client).sort_by(desc(Order.total), Client.name).limit(120).all(),
    }


def disturbed(question, shop, chance):
    """The answer when there are writes after each page, and the number of pages."""
    receive, pages = Snapshot.receive, []

    def receive_then_write(self, request):
        reply = yield from receive(self, request)
        pages.append(request)
        patch.undo()
        for _ in range(3 if len(pages) < 12 else len(pages) % 4 == 0):
            shop.write(chance)
        patch.setattr(Snapshot, "receive", receive_then_write)
        return reply

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Snapshot, "receive", receive_then_write)
        return question(), len(pages)


def torn_answers(shop, names=None):
    chance, torn = random.Random(1), []
    for name, question in questions(shop).items():
        if names is None or name in names:
            expected = question()
            answer, pages = disturbed(question, shop, chance)
            assert pages > 1, name
            if answer != expected:
                torn.append(name)
    return torn


@pytest.mark.parametrize("any_db", ["search", "redis7", "cluster", "redis8-partitioned"], indirect=True)
def test_writes_between_pages_do_not_show(any_db):
    assert torn_answers(Shop(any_db)) == []
    assert open_cursors(any_db) == 0


def test_without_the_log_answers_are_torn(each_backend, monkeypatch):
    def ignore_changes(self, shards, reply):
        self.positions.update(zip(shards, (ShardState._make(state).reached for state in reply.shards), strict=True))

    monkeypatch.setattr(Snapshot, "_record_changes", ignore_changes)
    names = ["scan", "left join", "stream", "groups", "include"]
    assert torn_answers(Shop(each_backend), names) == names


def test_past_the_memory_limit_rows_still_come_once(each_backend, monkeypatch):
    monkeypatch.setattr(answers, "_KEYS_IN_MEMORY_WHEN_STREAMING", 10)
    monkeypatch.setattr(answers, "KEYS_IN_MEMORY", 10)
    assert torn_answers(Shop(each_backend), ["scan", "stream", "to the parent", "exists"]) == []


def test_the_total_holds_under_concurrent_writers(each_backend):
    shop = Shop(each_backend)
    Client, Order = shop.Client, shop.Order
    unindexed = Client.find().left_join(Order, on=Order.payer == Client.id)
    grouped = shop.join().group_by(Client.id).select(Client.id, func.sum(Order.total))
    joins = [
        shop.join().all,
        shop.join().stream,
        unindexed.all,
        lambda: [(c, o) for c in Client.find().include(Client.orders).all() for o in c.orders or [None]],
    ]
    with writers(shop.write) as writes:
        for number in range(500 if LONG else 8):
            rows = list(joins[number % len(joins)]())
            orders = [order for _, order in rows if order]
            assert sum(order.total for order in orders) == shop.total
            assert len({order.id for order in orders}) == len(orders)
            assert {client.id for client, _ in rows} == set(range(shop.clients))
            assert sum(total or 0 for _, total in grouped.all()) == shop.total
    assert len(writes) > 10
    print(f"{len(writes)} writes")


def test_a_stream_shows_nothing_that_is_written_after_its_first_row(db):
    shop = Shop(db)
    Client, Order = shop.Client, shop.Order
    expected = unordered(shop.join().all())
    stream = shop.join().stream()
    first = next(stream)
    Order.find().update(total=Order.total + 1)
    Client.find(Client.id > 10).delete()
    Client(id=99, name="new").save()
    Order.add([Order(id=1000 + n, clientid=4, total=1) for n in range(50)])
    assert unordered([first, *stream]) == expected


def test_a_stream_ends_though_its_consumer_writes_rows_ahead_of_it(each_backend):
    shop = Shop(each_backend, orders=200)
    Order, seen = shop.Order, []
    for order in Order.find(Order.total >= 0).stream():
        seen.append(order.id)
        Order(id=order.id + 1000, clientid=1, total=order.total + 50).save()
        order.update(total=order.total + 50)
        assert len(seen) <= 200
    assert sorted(seen) == list(range(200))


def test_a_row_that_is_changed_many_times_keeps_its_first_version(each_backend):
    shop = Shop(each_backend)
    Order = shop.Order
    stream = Order.find().stream()
    rows = [next(stream)]
    Order.delete(399)
    for total in (1000, 2000):
        Order(id=399, clientid=1, total=total).save()
        Order(id=777, clientid=1, total=total).save()
    rows += stream
    assert sorted((order.id, order.total) for order in rows) == [(n, n % 97) for n in range(400)]
