"""However a read is cut off, and however often, it leaves nothing open and the next call gets its own reply."""

import asyncio
import gc
import random
import signal
import subprocess
import sys

import anyio
import pytest
from starlette.responses import StreamingResponse

from tests.support import servers
from tests.support.bank import LONG
from tests.support.busy_shop import Shop, connections, open_cursors

TIMES = 1000 if LONG else 200  # an index has 128 cursors


@pytest.fixture
def shop(search_db, small_pages):
    shop = Shop(search_db, clients=10, orders=300)
    before = connections(search_db.server)
    yield shop
    assert open_cursors(search_db) == 0
    assert [order.id for order in shop.Order.find(shop.Order.total == 96).sort_by("id")] == [96, 193, 290]
    gc.collect()  # of a connection that redis-py was interrupted in opening
    servers.wait_until(lambda: connections(search_db.server) <= before, "connections to close", 5)


def orders(shop):
    return shop.Order.find(shop.Order.state == "open")


def test_clients_that_hang_up_on_a_streaming_response(shop):
    async def request():
        started = asyncio.Event()

        async def receive():
            await started.wait()
            return {"type": "http.disconnect"}

        async def send(message):
            sent.append(message)
            if message.get("body"):
                started.set()

        sent = []
        await StreamingResponse(f"{order.id}\n" async for order in orders(shop).astream())(
            {"type": "http"}, receive, send
        )
        return len(sent)

    async def main():
        return await asyncio.gather(*(request() for _ in range(TIMES)))

    assert all(1 < sent < shop.orders for sent in asyncio.run(main()))


def test_cancel_scopes_and_cancelled_tasks(shop):
    async def in_scope(steps):
        with anyio.CancelScope() as scope:
            asyncio.get_running_loop().call_later(steps / 20_000, scope.cancel)
            await orders(shop).aall()
            await anyio.sleep_forever()
        return scope.cancelled_caught

    async def in_task(steps):
        task = asyncio.create_task(orders(shop).aall())
        for _ in range(steps):
            await asyncio.sleep(0)
        unfinished = task.cancel()
        await asyncio.wait([task])
        return task.cancelled() == unfinished

    async def main():
        for number in range(TIMES // 10):
            assert all(await asyncio.gather(*(cut(steps) for steps in range(10) for cut in (in_scope, in_task))))
            assert (await shop.Order.aget(number)).id == number

    asyncio.run(main())


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # one that lands in a __del__
def test_keyboard_interrupts(shop):
    chance, interrupted = random.Random(1), 0
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        while interrupted < TIMES:
            try:
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.00001, 0.001))
                orders(shop).all()
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupted += 1
            assert shop.Order.get(interrupted % 300).id == interrupted % 300
    finally:
        signal.signal(signal.SIGALRM, previous)


GREENLETS = """
from gevent import monkey

monkey.patch_all()
import sys

import gevent
import redis

import rlj_om

rlj_om.connect(redis.Redis.from_url(sys.argv[1], max_connections=5))


class Row(rlj_om.JsonModel, index=True):
    id: int = rlj_om.Field(primary_key=True)
    kind: str = rlj_om.Field(default="a", index=True)

    class Meta:
        global_key_prefix = sys.argv[2]


def work(number):
    for step in range(int(sys.argv[3]) // 20):
        with gevent.Timeout((step + 1) / 10_000, False):
            Row.find(Row.kind == "a").all()
            gevent.sleep(60)
        assert Row.get(number + step).id == number + step


Row.add([Row(id=n) for n in range(300)])
gevent.joinall([gevent.spawn(work, number) for number in range(20)], raise_error=True)
print(len(Row.find(Row.kind == "a").all()))
"""


def test_gevent_timeouts(shop, search_db):
    command = [sys.executable, "-c", GREENLETS, search_db.url, search_db.prefix, str(TIMES)]
    assert subprocess.check_output(command, text=True, timeout=100) == "300\n"


MERGING_GREENLETS = """
from gevent import monkey

monkey.patch_all()
import sys

import gevent

import rlj_om

rlj_om.connect(sys.argv[1])


class Row(rlj_om.JsonModel):
    id: int = rlj_om.Field(primary_key=True)
    patient: int = 0
    hasty: int = 0

    class Meta:
        global_key_prefix = sys.argv[2]


def patient():
    for _ in range(30):
        Row(id=1).update(patient=Row.patient + 1)


def hasty():
    for step in range(30):
        with gevent.Timeout((step + 1) / 20_000, False):
            Row(id=1).update(hasty=Row.hasty + 1)


Row(id=1).save()
gevent.joinall([gevent.spawn(work) for work in [hasty, patient] * 5], raise_error=True)
print(Row.get(1).patient)
"""


def test_one_greenlets_timeout_fails_no_other_update_of_the_row(search_db):
    search_db.base()
    command = [sys.executable, "-c", MERGING_GREENLETS, search_db.url, search_db.prefix]
    assert subprocess.check_output(command, text=True, timeout=100) == "150\n"


def test_many_streams_at_once_hold_up_no_write(search_db, small_pages):
    shop = Shop(search_db, clients=5, orders=50)

    async def main():
        streams = [orders(shop).astream() for _ in range(TIMES)]
        firsts = await asyncio.gather(*map(anext, streams))
        await shop.Order(id=-1, clientid=0, total=1).asave()
        return await asyncio.gather(*map(finish, firsts, streams))

    async def finish(first, stream):
        return sorted([first.id] + [order.id async for order in stream])

    assert asyncio.run(main()) == [list(range(50))] * TIMES
    assert open_cursors(search_db) == 0
