"""What large and contended writes cost others: the server's longest step, an event loop's longest wait, and retries."""

import asyncio
import multiprocessing
import time
from decimal import Decimal

import rlj_om
from benchmarks import report
from benchmarks.runner import forget_steps
from rlj_om import Field, JsonModel, transaction
from tests.support import servers

INCREMENTS = 2000


class Shop(JsonModel, index=True):
    id: int = Field(primary_key=True)


class Sale(JsonModel, index=True):
    id: int = Field(primary_key=True)
    shopid: int = Field(foreign_key="Shop.id")
    total: Decimal = Field(index=True)
    hits: int = 0
    note: str = ""


def sales(count, first=0, note=""):
    return [Sale(id=n, shopid=n % 100, total=Decimal(n) / 100, note=note) for n in range(first, first + count)]


async def _longest_wait(work):
    """By the processor time that passes between two turns of another task, so that a busy machine does not count."""
    task, longest = asyncio.ensure_future(work()), 0
    while not task.done():
        before = time.process_time()
        await asyncio.sleep(0.001)
        longest = max(longest, time.process_time() - before)
    await task
    return longest


def _measure(server, work):
    forget_steps(server)
    elapsed, wait = report.seconds(lambda: asyncio.run(_longest_wait(work)))
    step = max((entry[2] for entry in server.call("SLOWLOG", "GET", -1)), default=0)
    return [report.ms(elapsed), report.ms(step / 1e6), report.ms(wait)]


def _large_writes(server, rows):
    small, large = sales(rows), sales(100, rows, "x" * 2**20)

    async def in_a_transaction():
        async with transaction():
            for start in range(0, rows, 1000):
                await Sale.aadd(small[start : start + 1000])

    work = {
        f"add of {rows:,} rows": lambda: Sale.aadd(small),
        "one update of them all": lambda: Sale.find().aupdate(hits=Sale.hits + 1),
        "the same in batches": lambda: Sale.find().aupdate(use_transaction=False, hits=Sale.hits + 1),
        "one delete of them all": lambda: Sale.find().adelete(),
        "add of 100 rows of 1 MiB": lambda: Sale.aadd(large),
        "reading those": lambda: Sale.find().aall(),
        "delete_many of their keys": lambda: Sale.adelete_many([row.id for row in large]),
    }
    found = [[name, *_measure(server, call)] for name, call in work.items()]
    small = sales(rows)
    return [*found, [f"a transaction that adds {rows:,} rows", *_measure(server, in_a_transaction)]]


def _increment(url, count):
    rlj_om.connect(url)
    row = Sale.get(1)
    for _ in range(count):
        row.update(hits=Sale.hits + 1)


def _rivals(server, processes):
    Sale(id=1, shopid=1, total=0).save()
    server.call("CONFIG", "RESETSTAT")
    each = INCREMENTS // processes
    workers = [multiprocessing.Process(target=_increment, args=(server.url, each)) for _ in range(processes)]
    elapsed, _ = report.seconds(
        lambda: [act(worker) for act in (type(workers[0]).start, type(workers[0]).join) for worker in workers]
    )
    with server.client() as client:
        scripts = client.info("commandstats")["cmdstat_evalsha"]["calls"]
    assert Sale.get(1).hits == each * processes
    return [processes, report.ms(elapsed / (each * processes)), f"{scripts / (each * processes):.1f}"]


def main(rows):
    for backend, kind in (("search", "modules"), ("buckets", "redis8")):
        with servers.start(kind, "--slowlog-log-slower-than", "1000") as server, rlj_om.connected(server.url):
            server.call("CONFIG", "SET", "slowlog-max-len", 100_000)
            Shop.add([Shop(id=n) for n in range(100)])
            header = ["Async call", "Time, ms", "Longest server step, ms", "Longest wait of the event loop, ms"]
            report.table(f"Large writes on {backend}", header, _large_writes(server, rows))
            header = ["Processes", "Time for an increment, ms", "Scripts for an increment"]
            report.table(f"One hot row on {backend}", header, [_rivals(server, count) for count in (1, 4, 16)])
