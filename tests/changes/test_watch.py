"""A watched query gives its answer, and then each changed one."""

import asyncio
import os
from contextlib import aclosing, closing, suppress

import pytest

import rlj_om
from rlj_om import Field, QueryError, Rollup, SchemaError, Statement, changed_fields, func
from rlj_om.changes import live_queries
from rlj_om.follower import following
from tests.support import servers
from tests.support.changing_shop import declare, next_within


def totals(rows):
    return sorted(order.total for order in rows)


def test_it_follows_inserts_updates_and_deletes(any_db):
    shop = declare(any_db)
    shop.Client.create(id=1)
    with closing(shop.Order.find(shop.Order.total > 5).watch()) as answers:
        assert next(answers) == []
        order = shop.Order.create(id=1, clientid=1, total=10)
        assert totals(next_within(answers)) == [10]
        order.update(total=11)
        assert totals(next_within(answers)) == [11]
        order.update(total=2)
        assert next_within(answers) == []
        order.update(total=7)
        assert totals(next_within(answers)) == [7]
        order.delete()
        assert next_within(answers) == []
    assert not live_queries._queries
    assert not live_queries._tables


def test_joins_groups_includes_and_statements(db):
    shop = declare(db)
    Client, Order = shop.Client, shop.Order
    ann = Client.create(id=1, name="Ann")
    text = "select name, sum(total) over () from Client join [Order] on clientid = Client.id"
    queries = [
        Order.find().join(Client).select(Client.name, Order.total),
        Client.find().left_join(Order).group_by(Client.name).select(Client.name, func.sum(Order.total)),
        Client.find().include(Client.orders),
        Client.find(rlj_om.exists(Order.find(Order.clientid == Client.id))).values("name"),
        Statement(text, models=[Client, Order]),
    ]
    watched = [query.watch() for query in queries]
    assert [next(answers) for answers in watched] == [query.all() for query in queries]
    for write in (lambda: Order.create(id=1, clientid=1, total=3), lambda: ann.update(name="Anna"), ann.delete):
        write()
        assert [next_within(answers) for answers in watched] == [query.all() for query in queries]
    for answers in watched:
        answers.close()


def test_writes_that_cannot_matter_run_no_query(each_backend):
    shop = declare(each_backend)
    Client, Order = shop.Client, shop.Order
    _, bob = Client.add([Client(id=1), Client(id=2)])
    Order.create(id=1, clientid=1)
    answers, clients = Order.find(Order.total < 5).join(Client).watch(), Client.find().watch()
    with closing(answers), closing(clients):
        next(answers), next(clients)
        [query] = [query for query in live_queries._queries.values() if len(query.read.tables) == 2]
        Order.create(id=2, clientid=2, total=9)
        for name in "ab":  # once the second is seen, all before it has been judged
            bob.update(name=name)
            next_within(clients)
        assert query.first_current_run() == 1


def test_totals_come_from_the_indexes_and_follow_writes(each_backend):
    shop = declare(each_backend, indexes=[("clientid", "total")], rollups=[Rollup(by="clientid", sum="total")])
    Client, Order = shop.Client, shop.Order
    Client.add(Client(id=key) for key in range(4))
    Order.add(Order(id=key, clientid=key % 2, total=key % 5) for key in range(200))
    of_client = Client.find(Client.id == 2)
    queries = [
        Order.find(Order.clientid == 2).select(func.sum(Order.total)),
        Order.find(Order.total > 2).select(func.count()),
        Order.find().group_by(Order.total).select(Order.total, func.count()).sort_by("total"),
        Order.find().group_by(Order.clientid).select(func.max(Order.total), func.count()).sort_by("clientid"),
        of_client.left_join(Order).select(func.sum(Order.total)),
        of_client.join(Order, on=(Order.clientid == Client.id) & (Order.total > Client.id)).select(func.count()),
    ]
    watched = [query.watch() for query in queries]
    with rlj_om.trace() as calls:
        assert [next(answers) for answers in watched] == [query.all() for query in queries]
    assert sum(call.rows_read for call in calls) < 30
    for write in (
        lambda: Order.create(id=900, clientid=2, total=7),
        lambda: Order.get(900).update(clientid=3, total=1),
        lambda: Order.get(0).update(clientid=2, total=3),
    ):
        write()
        assert [next_within(answers) for answers in watched] == [query.all() for query in queries]
    Order.get(0).expire(0.05)
    expected = [[(None,)], [(80,)], [(0, 39), (1, 41), (2, 40), (3, 40), (4, 40)]]
    assert [next_within(answers) for answers in watched[:3]] == expected
    for answers in watched:
        answers.close()


def test_equal_queries_share_runs_but_not_models(each_backend):
    shop = declare(each_backend)
    shop.Client.create(id=1, name="a")
    shop.Order.create(id=2)
    watched = [shop.Client.find().include(shop.Client.orders).watch() for _ in range(3)]
    for answers in watched:
        next(answers)
    [query] = live_queries._queries.values()
    shop.Order.create(id=1, clientid=1)
    [first], [second], [third] = map(next_within, watched)
    assert query.answer.number == 4
    first.name = "b"
    assert (second.name, len(second.orders)) == ("a", 1)
    third.update(name="c")
    with pytest.raises(rlj_om.ConflictError):
        first.save()
    for answers in watched:
        answers.close()


def test_expiry_is_a_change(db):
    shop = declare(db)
    order = shop.Order.create(id=1)
    with closing(shop.Order.find().select(func.count()).watch()) as answers:
        assert next(answers) == [(1,)]
        order.expire(0.1)
        assert next_within(answers) == [(0,)]


def test_it_survives_a_trimmed_log_and_a_migration(each_backend):
    shop = declare(each_backend)
    with closing(shop.Client.find().watch()) as answers, each_backend.client() as client:
        next(answers)
        with following._lock:  # which holds the follower up
            shop.Client.create(id=1)
            shop.Client.create(id=2)
            client.delete(shop.Client.__table__.prefix + "rlj:log")
        assert len(next_within(answers, lambda rows: len(rows) == 2)) == 2

        class Client(shop.Client):
            city: str = Field(default="", index=True)

            class Meta:
                model_key_prefix = shop.Client.Meta.model_key_prefix

        Client.create(id=3)
        rlj_om.migrate(Client)
        Client.create(id=4)
        assert len(next_within(answers, lambda rows: len(rows) == 4)) == 4


def test_it_survives_a_restart_that_loses_rows(plain_db):
    with servers.start("redis8") as server, rlj_om.using(server.url):
        Client = declare(plain_db).Client
        Client.create(id=1)
        with closing(Client.find().watch()) as answers:
            assert len(next(answers)) == 1
            server.kill()
            server.restart()
            Client.create(id=2)
            assert next_within(answers, lambda rows: rows and rows[-1].id == 2)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_it_goes_on_in_a_forked_child(plain_db):
    Client = declare(plain_db).Client
    with closing(Client.find().watch()) as answers:
        next(answers)
        child = os.fork()
        if not child:
            try:
                for count in (1, 2):
                    Client.create(id=count)
                    assert len(next_within(answers)) == count
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert next_within(answers, lambda rows: len(rows) == 2)


def test_a_cancelled_task_leaves_the_others_going(each_backend):
    Client = declare(each_backend).Client

    async def until_one_row():
        async with aclosing(Client.find().awatch()) as answers:
            async for rows in answers:
                if rows:
                    return rows[0].id

    async def main():
        await Client.find().acount()
        tasks = [asyncio.create_task(until_one_row()) for _ in range(3)]
        await asyncio.sleep(0)
        tasks[0].cancel()  # it is running the query for all three
        await Client.acreate(id=7)
        with suppress(asyncio.CancelledError):
            await tasks[0]
        return await asyncio.wait_for(asyncio.gather(*tasks[1:]), 20)

    assert asyncio.run(main()) == [7, 7]
    assert not live_queries._queries


def test_it_keeps_its_tenant_and_stays_out_of_transactions(each_backend):
    Client = declare(each_backend).Client
    with rlj_om.using(prefix="one"), rlj_om.transaction():
        Client.create(id=1)
        answers = Client.find().watch()
        assert next(answers) == []
    Client.create(id=2)
    assert [client.id for client in next_within(answers)] == [1]
    answers.close()


def test_a_shared_table_must_be_exclusive(search_db):
    class Note(search_db.base()):
        text: str = ""

    with pytest.raises(SchemaError, match=r"Meta\.exclusive"):
        next(Note.find().watch())
    with pytest.raises(QueryError, match="no table"):
        Statement("select 1").watch()


def test_changed_fields(each_backend):
    shop = declare(each_backend)
    client = shop.Client(id=1, name="a")
    assert changed_fields(client) == {"id": (None, 1), "name": (None, "a"), "tags": (None, [])}
    assert changed_fields(client.save()) == {}
    client = shop.Client.get(1)
    client.name = "b"
    client.tags.append("x")
    assert changed_fields(client) == {"name": ("a", "b"), "tags": ([], ["x"])}
