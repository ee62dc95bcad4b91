"""A read that is stopped, cancelled or interrupted leaves no connection or cursor behind."""

import asyncio
import gc
import os
import signal
from contextlib import aclosing

import pytest
import redis

import rlj_om
from rlj_om import UnreachableError
from tests.support import servers
from tests.support.busy_shop import Shop, connections, frozen, open_cursors, using

pytestmark = pytest.mark.usefixtures("small_pages")


@pytest.fixture
def shop(own_server):
    """Checks afterwards that nothing was left open, and that the connections still give the right replies."""
    with using(own_server) as db:
        shop = Shop(db)
        expected, before = shop.join().count(), connections(own_server)
        yield shop
        assert open_cursors(db) == 0
        assert shop.join().count() == expected
        servers.wait_until(lambda: connections(own_server) <= before, "connections to close", 5)


@pytest.mark.parametrize("rows", [0, 1, 150, 390])
def test_leaving_a_loop_early(shop, rows):
    stream = shop.join().stream()
    assert len([next(stream) for _ in range(rows)]) == rows
    del stream


def test_an_error_in_the_loop(shop):
    with pytest.raises(ZeroDivisionError):
        for _ in shop.join().stream():
            raise ZeroDivisionError


def test_a_stream_that_only_the_collector_can_free(shop):
    cycle = [shop.join().stream()]
    cycle.append(cycle)
    assert next(cycle[0])
    del cycle
    gc.collect()


def test_paused_streams_hold_no_connection(shop, own_server):
    before = connections(own_server)
    streams = [shop.join().stream() for _ in range(20)]
    assert all(map(next, streams))
    assert connections(own_server) <= before
    for stream in streams:
        stream.close()


def test_async_streams_closed_dropped_or_left_to_the_loop(shop):
    left = []

    async def main():
        async with aclosing(shop.join().astream()) as rows:
            assert await anext(rows)
        async for _ in shop.join().astream():
            break
        await shop.join().acount()  # meanwhile the loop closes the dropped one
        left.append(shop.join().astream())
        assert await anext(left[0])

    asyncio.run(main())


def test_cancelling_at_every_step(shop):
    async def main():
        await shop.Order.aget(1)
        for steps in range(40):
            task = asyncio.create_task(shop.join().aall())
            for _ in range(steps):
                await asyncio.sleep(0)
            unfinished = task.cancel()
            await asyncio.wait([task])
            assert task.cancelled() == unfinished
            assert (await shop.Order.aget(steps)).id == steps

    asyncio.run(main())


def test_cancelling_does_not_wait_for_a_server_that_hangs(shop, own_server):
    async def main():
        await shop.Order.aget(1)
        with frozen(own_server):
            task = asyncio.create_task(shop.Order.find(shop.Order.id == 2).aall())
            await asyncio.sleep(0.02)
            task.cancel()
            await asyncio.wait([task], timeout=4)  # less than the socket's timeout
            assert task.cancelled()
        assert (await shop.Order.aget(3)).id == 3

    asyncio.run(main())


def test_keyboard_interrupt_while_waiting(shop, own_server):
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with frozen(own_server), pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            shop.Order.find(shop.Order.id == 1).all()
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert shop.Order.get(2).id == 2
    assert gc.isenabled()


def test_a_late_reply_is_not_taken_for_the_next(shop, own_server, caplog):
    caplog.set_level("ERROR", "rlj_om.wire")  # pytest would keep the warning, which refers to the connection
    with rlj_om.connected(redis.Redis(port=own_server.port, host=servers.HOST, socket_timeout=0.5)):
        shop.Order.get(0)
        with frozen(own_server), pytest.raises(UnreachableError, match="Timeout"):
            shop.Order.get(1)
        assert shop.Order.get(2).id == 2
    gc.collect()  # of that client's connection


def test_a_forked_child_leaves_its_parents_stream_alone(shop):
    stream = shop.Order.find().stream()
    next(stream)
    if not (child := os.fork()):
        status = 1
        try:
            stream.close()
            status = int(shop.Order.find(shop.Order.total >= 0).count() != shop.orders)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert len(list(stream)) == shop.orders - 1
