"""How one contestant's piece of work is timed."""

import hashlib
import importlib
from decimal import Decimal

from benchmarks import data
from benchmarks.neighbours import Neighbours
from benchmarks.report import seconds

CALLS = 1000  # in one round of small work


class Session:
    def __init__(self, module, url, clients, orders):
        self.contestant = importlib.import_module(f"benchmarks.contestants.{module}").Contestant(url)
        self.clients, self.orders, self.saved = clients, orders, orders
        self.neighbours = Neighbours(url, self._save_an_order_again)

    def measure(self, work):
        """The seconds that it took, and a digest of its result."""
        contestant, clients, orders = self.contestant, self.clients, self.orders
        if work == "load":
            parents = [contestant.Client(**row) for row in data.clients(clients)]
            children = [contestant.Order(**row) for row in data.orders(orders, clients)]
            return seconds(lambda: contestant.load(parents, children))
        if work.startswith("save"):
            model = contestant.Invoice if work == "save_checked" else contestant.Order
            first, self.saved = self.saved, self.saved + CALLS
            rows = enumerate(data.orders(CALLS, clients), first + 1)
            new = [model(**row | {"id": n, "name": f"New {n}"}) for n, row in rows]
            return seconds(lambda: [row.save() for row in new])[0] / CALLS, None
        do = getattr(contestant, work)
        if work in ("get", "one_client"):
            keys = data.sample(CALLS, orders if work == "get" else clients)
            elapsed, results = self.neighbours.time_reads(do, keys)
            result = results if work == "get" else [row for rows in results for row in rows]
        else:
            self.neighbours.act()
            elapsed, result = seconds(do)
        return elapsed, hashlib.sha256(repr(sorted(repr(_plain(row)) for row in result)).encode()).hexdigest()

    def _save_an_order_again(self):
        """Changes an order, and changes it back. The SQL peers have no such call, and are left in peace."""
        if not hasattr(self.contestant, "get"):
            return
        order = self.contestant.get(1)
        for name in ("Changed", order.name):
            order.name = name
            order.save()


def _plain(item):
    if hasattr(item, "name"):
        return tuple(_plain(getattr(item, name, None)) for name in ("id", "clientid", "name", "total"))
    if isinstance(item, Decimal):
        return f"{item:.2f}"
    return item if isinstance(item, int | str | None) else tuple(map(_plain, item))
