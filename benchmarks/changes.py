"""How soon watchers hear of a commit, and what a feed costs the server."""

import asyncio
import itertools
import multiprocessing
import random
import statistics
import threading
import time
from contextlib import aclosing, closing
from datetime import timedelta

import rlj_om
from benchmarks.report import ms, ratio, table
from rlj_om import Field, JsonModel
from rlj_om.changes import live_queries
from tests.support import servers

BACKENDS = {"search": "modules", "buckets": "redis8"}
LAST = -1.0  # in place of a time, in the rows that tell the watchers to stop
_prefixes = itertools.count()


def declare(prefix, lifetime=None):
    class Ticket(JsonModel):
        id: int = Field(primary_key=True)
        room: int = Field(index=True)
        sent: float = 0
        title: str = "A title of an ordinary length, as a row would have"

        class Meta:
            global_key_prefix, exclusive, feed = prefix, True, lifetime

    return Ticket


def write_steadily(url, prefix, rooms, rate, seconds, ready):
    """Writes at a fixed rate, to low rooms far more than to high ones."""
    rlj_om.connect(url)
    Ticket, draw = declare(prefix), random.Random(0)
    Ticket.find().count()
    ready.wait()
    start = time.monotonic()
    for number in range(int(rate * seconds)):
        time.sleep(max(0, start + number / rate - time.monotonic()))
        room = rooms[int(len(rooms) * draw.random() ** 3)]
        Ticket(id=room, room=room, sent=time.time()).save()


def in_threads(queries, note):
    def watch(query):
        with closing(query.watch()) as answers:
            next(filter(note, answers))

    threads = [threading.Thread(target=watch, args=(query,)) for query in queries]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def in_tasks(queries, note):
    async def watch(query):
        async with aclosing(query.awatch()) as answers:
            async for rows in answers:
                if note(rows):
                    return

    async def watch_all():
        await asyncio.gather(*map(watch, queries))

    asyncio.run(watch_all())


def watchers_beside_a_writer(url, run, count, rate, seconds, are_writes_watched):
    """Gives the delays from sending a write to having its answer, the queries run, and this process's load."""
    prefix = f"watch{next(_prefixes)}"
    Ticket, delays, started = declare(prefix), [], threading.Semaphore(0)
    Ticket.add(Ticket(id=room, room=room) for room in range(count))

    def note(rows):
        sent = rows[0].sent
        if sent > 0:
            delays.append(time.time() - sent)
        elif sent == 0:
            started.release()
        return sent == LAST

    def runs():
        return sum(query.answer.number for query in list(live_queries._queries.values()))

    processes = multiprocessing.get_context("spawn")
    ready, rooms = processes.Barrier(2), range(count) if are_writes_watched else range(count, 2 * count)
    writer = processes.Process(target=write_steadily, args=(url, prefix, rooms, rate, seconds, ready))
    writer.start()
    watching = threading.Thread(target=run, args=([Ticket.find(Ticket.room == room) for room in range(count)], note))
    watching.start()
    for _ in range(count):
        started.acquire()
    ready.wait()
    before, processor = runs(), time.process_time()
    writer.join()
    queries, load = runs() - before, (time.process_time() - processor) / seconds
    Ticket.find().update(sent=LAST)
    watching.join()
    return sorted(delays), queries, load


def server_seconds(server, write, calls):
    server.call("CONFIG", "RESETSTAT")
    for number in range(calls):
        write(number)
    with server.client() as client:
        stats = client.info("commandstats")
    return sum(stats.get(f"cmdstat_{name}", {}).get("usec", 0) for name in ("eval", "evalsha")) / calls / 1e6


def feed_costs(server, calls):
    """Gives each kind of write, with the server's time for it without a feed and with one."""
    times = {}
    for _, lifetime in itertools.product(range(5), (None, timedelta(days=1))):
        Ticket, rows = declare(f"feed{next(_prefixes)}", lifetime), []
        Ticket.create(id=-1, room=0)
        writes = {
            "insert": lambda n, Ticket=Ticket, rows=rows: rows.append(Ticket.create(id=n, room=n % 7)),
            "update": lambda n, rows=rows: rows[n].update(room=n % 7 + 1),
            "delete": lambda n, rows=rows: rows[n].delete(),
            "add 100 rows": lambda n, Ticket=Ticket: Ticket.add(Ticket(id=100 * n + i, room=i) for i in range(100)),
        }
        for name, write in writes.items():
            measured = server_seconds(server, write, calls // 20 if name.startswith("add") else calls)
            times.setdefault(name, {}).setdefault(bool(lifetime), []).append(measured)
    return [(name, statistics.median(both[False]), statistics.median(both[True])) for name, both in times.items()]


def main(watchers, rate, seconds, calls):
    delay_rows, feed_rows = [], []
    for backend, kind in BACKENDS.items():
        with servers.start(kind) as server, rlj_om.connected(server.url):
            for name, run in (("awatch", in_tasks), ("watch", in_threads)):
                delays, queries, load = watchers_beside_a_writer(server.url, run, watchers, rate, seconds, True)
                _, needless, _ = watchers_beside_a_writer(server.url, run, watchers, rate, min(seconds, 1), False)
                median, slow = statistics.median(delays), delays[len(delays) * 99 // 100]
                delay_rows.append([backend, name, ms(median), ms(slow), queries, f"{load:.0%}", needless])
            for name, plain, fed in feed_costs(server, calls):
                feed_rows.append([backend, name, f"{plain * 1e6:.0f}", f"{fed * 1e6:.0f}", ratio(fed / plain)])
    table(
        f"{watchers:,} watchers of different filters, beside {rate} skewed writes a second",
        ["Backend", "Call", "Median, ms", "p99, ms", "Queries", "Processor", "Queries for unwatched writes"],
        delay_rows,
    )
    table("A write's time in the server", ["Backend", "Write", "No feed, µs", "Feed, µs", "Ratio"], feed_rows)
