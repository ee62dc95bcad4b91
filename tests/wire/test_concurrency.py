"""Event loops, tasks and threads."""

import asyncio
import gc
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis.asyncio

import rlj_om
from rlj_om import NotFoundError
from tests.support import servers
from tests.support.busy_shop import Shop, connections, using


def test_one_query_in_each_of_two_event_loops(db):
    shop = Shop(db, orders=20)
    query = shop.join().sort_by(shop.Client.id)
    assert asyncio.run(query.aall()) == asyncio.run(query.aall()) == query.all()


def test_a_thousand_tasks(each_backend):
    shop, server = Shop(each_backend, orders=100), each_backend.server
    Order, before = shop.Order, connections(server)

    async def visit(number):
        [(client, order)] = await shop.join().where(Order.id == number % 100).aall()
        await order.aupdate(total=Order.total + 1)
        return order.id, client.id == order.clientid

    async def main():
        answers = await asyncio.gather(*map(visit, range(1000)))
        assert connections(server) <= before + 3
        return answers

    assert asyncio.run(main()) == [(number % 100, True) for number in range(1000)]
    assert sum(order.total for order in Order.find().all()) == shop.total + 1000
    servers.wait_until(lambda: connections(server) <= before, "the loop's connections to close", 5)


def test_threads_with_and_without_event_loops(each_backend, small_pages):
    shop = Shop(each_backend)

    def orders_of(client):
        query = shop.Order.find(shop.Order.clientid == client).sort_by("id")
        return asyncio.run(query.aall()) if client % 2 else query.all()

    expected = [orders_of(client) for client in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(orders_of, list(range(8)) * 8)) == expected * 8
    assert gc.isenabled()


def test_a_loop_that_is_held_up_does_not_time_a_reply_out(each_backend):
    shop = Shop(each_backend, orders=10)

    async def main():
        await shop.Order.aget(1)
        task = asyncio.create_task(shop.Order.aget(2))
        for _ in range(3):
            await asyncio.sleep(0)
            time.sleep(0.4)
        return await task

    with rlj_om.connected(redis.asyncio.Redis.from_url(each_backend.url, socket_timeout=0.3)):
        assert asyncio.run(main()).id == 2


def test_connecting_again_closes_a_loops_old_connections():
    async def main(shop):
        for _ in range(10):
            rlj_om.connect(server.url)
            gc.collect()
            await shop.Order.aget(1)
        servers.wait_until(lambda: connections(server) <= 3, "old connections to close", 5)

    with servers.start("redis8") as server, using(server) as db:
        asyncio.run(main(Shop(db, orders=10)))


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_left_as_it_was(each_backend, small_pages, enabled):
    shop = Shop(each_backend)
    try:
        (gc.enable if enabled else gc.disable)()
        assert {gc.isenabled() for _ in shop.join().stream()} == {enabled}
        with pytest.raises(NotFoundError):
            shop.Order.get(-1)
        asyncio.run(shop.join().aall())
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
