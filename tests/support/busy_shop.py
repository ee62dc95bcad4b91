"""Clients and orders, writes that keep the orders' total as it is, and ways to watch a server."""

import itertools
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import rlj_om
from rlj_om import ConflictError, Field, NotFoundError, Rel, relation, transaction
from tests.support.databases import Database

LONG = bool(os.environ.get("RLJ_TEST_LONG"))


class Shop:
    """Client 0 starts with half of the orders, and every fifth client with none."""

    def __init__(self, db, clients=40, orders=400):
        base = db.base()

        class Client(base, index=True):
            id: int = Field(primary_key=True)
            name: str = Field(index=True)
            orders: Rel[list["Order"]] = relation()

            class Meta:
                partitions = db.partitions

        class Order(base, index=True):
            id: int = Field(primary_key=True)
            clientid: int = Field(foreign_key="Client.id", on_delete="cascade")
            payer: int = 0  # a client too, but with no index
            state: str = Field(default="open", index=True)
            total: int = Field(index=True)
            client: Rel[Client | None] = relation()

            class Meta:
                partitions = db.partitions
                partition_by = "clientid"

        self.Client, self.Order = Client, Order
        self.clients, self.orders = clients, orders
        self.total = sum(n % 97 for n in range(orders))
        self._ids = itertools.count(orders)
        owners = itertools.cycle([n for n in range(clients) if n % 5 != 4])
        Client.add([Client(id=n, name=f"c{n}") for n in range(clients)])
        Order.add(
            [Order(id=n, clientid=n % 2 and next(owners), payer=n % clients, total=n % 97) for n in range(orders)]
        )

    def join(self):
        return self.Client.find().left_join(self.Order)

    def write(self, chance):
        """Moves money, moves an order, or replaces an order with a new one. One that loses a race does nothing."""
        Order = self.Order
        found = [order for order in Order.get_many(chance.sample(range(self.orders), 6)) if order]
        if len(found) < 2:
            return
        one, other, amount, client = *found[:2], chance.randrange(1, 200), chance.randrange(self.clients)
        new = Order(id=chance.choice([1, -1]) * next(self._ids), clientid=client, payer=client, total=amount)
        with suppress(ConflictError, NotFoundError), transaction() as tx:
            match chance.randrange(5):
                case 0 | 1:
                    tx.update(one, total=Order.total - amount)
                    tx.update(other, total=Order.total + amount)
                case 2 | 3:
                    tx.update(one, clientid=client, payer=client, state=chance.choice(["open", "paid"]))
                    tx.update(self.Client.get(client), name=f"n{amount}")
                case _:
                    tx.update(one, total=Order.total - amount)
                    tx.save(new)
        if chance.random() < 0.2:
            self._merge(chance, other)

    def _merge(self, chance, heir):
        """Deletes an order, and gives its money to another."""
        Order = self.Order
        for gone in Order.find(Order.id != heir.id).sort_by(chance.choice(["id", "-id"])).limit(1).all():
            with suppress(ConflictError, NotFoundError), transaction() as tx:
                tx.update(gone, total=0)  # conflicts if the total has changed
                tx.delete(gone)
                tx.update(heir, total=Order.total + gone.total)


@contextmanager
def writers(write, count=2):
    """Calls `write(chance)` over and over in each of some threads. Gives a list that grows with each call."""
    stop, done = threading.Event(), []

    def work(seed):
        chance = random.Random(seed)
        while not stop.is_set():
            done.append(write(chance))

    with ThreadPoolExecutor(count) as pool:
        futures = [pool.submit(work, seed) for seed in range(count)]
        try:
            yield done
        finally:
            stop.set()
        for future in futures:
            future.result()


@contextmanager
def using(server, partitions=1):
    """Connects to a server or cluster that the test has started."""
    with rlj_om.connected(server.url):
        yield Database(server.url, server, hasattr(server, "nodes"), partitions)


def open_cursors(db):
    """How many RediSearch cursors are open on the indexes of the latest `base()`."""
    if db.backend != "search":
        return 0
    count = 0
    for name in db.server.call("FT._LIST"):
        if name.startswith(f"{db.prefix}:"):
            info = db.server.call("FT.INFO", name)
            statistics = info[info.index("cursor_stats") + 1]
            count += statistics[statistics.index("index_total") + 1]
    return count


def connections(server):
    """How many clients there are, apart from the one that asks."""
    return len(server.call("CLIENT", "LIST", "TYPE", "normal").splitlines()) - 1


@contextmanager
def frozen(server):
    os.kill(server.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(server.pid, signal.SIGCONT)
