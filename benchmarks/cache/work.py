"""One contestant's reads, timed while another process writes."""

import asyncio
import itertools
import multiprocessing
import time
import tracemalloc
from decimal import Decimal

from benchmarks import data
from benchmarks.report import seconds

CALLS = 500  # in one round of small reads
WRITES_A_SECOND = 100
SMALL = ("get", "by_name", "one_client")


class Ours:
    def __init__(self, url, cache):
        import rlj_om
        from rlj_om import Field, JsonModel, exists, func

        class Base(JsonModel):
            Meta = type("Meta", (), {"exclusive": True, "cache": None if cache is None else rlj_om.Cache(cache)})

        class Client(Base):
            id: int = Field(primary_key=True)
            name: str = Field(index=True)

        class Order(Base):
            id: int = Field(primary_key=True)
            clientid: int = Field(foreign_key=Client.id)
            name: str = Field(unique=True)
            total: Decimal

        rlj_om.connect(url)
        self.Client, self.Order = Client, Order
        self.queries = {
            "by_name": lambda name: Order.find(Order.name == name),
            "one_client": lambda key: Client.find(Client.id == key).left_join(Order),
            "revenue": lambda: Order.find().group_by(Order.clientid).select(Order.clientid, func.sum(Order.total)),
            "idle_clients": lambda: Client.find(~exists(Order)),
            "join": lambda: Client.find().left_join(Order),
        }

    def load(self, clients, orders):
        self.Client.add(clients)
        self.Order.add(orders)

    def call(self, work, is_async):
        if work == "get":
            return self.Order.aget if is_async else self.Order.get
        query = self.queries[work]
        return (lambda *key: query(*key).aall()) if is_async else (lambda *key: query(*key).all())

    def write(self, key):
        self.Order.get(key).update(total=Decimal(time.monotonic_ns() % 1000))


class Peer:
    def __init__(self, module, url):
        self.peer = __import__(f"benchmarks.contestants.{module}", fromlist=["Contestant"]).Contestant(url)
        self.Client, self.Order, self.load = self.peer.Client, self.peer.Order, self.peer.load

    def call(self, work, _is_async):
        if work == "by_name":  # its orders have no index on the name, but its clients have
            return lambda name: self.Client.find(self.Client.name == f"Client {int(name.split()[-1]) // 10 + 1}").all()
        return getattr(self.peer, work)

    def write(self, key):
        if hasattr(self.peer, "get"):  # PostgreSQL is left in peace
            self.peer.get(key).update(total=Decimal(time.monotonic_ns() % 1000))


def _contestant(kind, url, lag):
    return Ours(url, lag) if kind == "ours" else Peer(kind, url)


def _write_steadily(kind, url, orders, started, stop):
    writer = _contestant(kind, url, None)
    started.set()
    start = time.monotonic()
    for number, key in enumerate(itertools.cycle(data.sample(10_000, orders))):
        if stop.wait(max(start + number / WRITES_A_SECOND - time.monotonic(), 0)):
            return
        writer.write(key)


class Session:
    def __init__(self, kind, url, lag, orders):
        self.kind, self.url, self.orders = kind, url, orders
        self.contestant = _contestant(kind, url, lag)
        self.names = [row["name"] for row in data.orders(orders, orders // 10)]

    def load(self):
        contestant, clients = self.contestant, self.orders // 10
        parents = [contestant.Client(**row) for row in data.clients(clients)]
        contestant.load(parents, [contestant.Order(**row) for row in data.orders(self.orders, clients)])

    def bytes_for_each_row(self):
        """What the first read of the orders leaves in memory."""
        self.contestant.Client.get(1)
        tracemalloc.start()
        self.contestant.Order.get(1)
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return held / self.orders

    def measure(self, works, modes, rounds):
        """The median seconds for one call of each work, by work and by whether it is async."""
        context = multiprocessing.get_context("spawn")
        started, stop = context.Event(), context.Event()
        writer = context.Process(target=_write_steadily, args=(self.kind, self.url, self.orders, started, stop))
        writer.start()
        try:
            started.wait(60)
            return {(work, mode): self._median(work, mode, rounds) for work in works for mode in modes}
        finally:
            stop.set()
            writer.join()

    def _median(self, work, is_async, rounds):
        call, calls = self.contestant.call(work, is_async), [()]
        if work in SMALL:
            keys = data.sample(CALLS, self.orders // 10 - 1)
            calls = [(self.names[key * 10 - 1] if work == "by_name" else key,) for key in keys]

        async def awaited():
            times = []
            for _ in range(rounds + 1):
                start = time.perf_counter()
                results = [await call(*arguments) for arguments in calls]
                times.append(time.perf_counter() - start)
                del results
            return times

        def blocking():
            return [seconds(lambda: [call(*arguments) for arguments in calls])[0] for _ in range(rounds + 1)]

        times = sorted((asyncio.run(awaited()) if is_async else blocking())[1:])
        return times[len(times) // 2] / len(calls)
