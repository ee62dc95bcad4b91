"""The calls, and how one contestant's round of them is measured."""

import asyncio
import importlib
import random
from typing import NamedTuple

import redis

from benchmarks.everyday import data
from benchmarks.neighbours import cache_traffic
from benchmarks.report import seconds

AT_ONCE = 100


class Work(NamedTuple):
    words: str
    name: str  # of the Session's method
    goals: tuple[float, float, float]  # as multiples of redis-om's time: search, search when exclusive, buckets
    beside_cache: bool = False


WORK = [
    Work("`get`", "get", (1, 1, 0.75)),
    Work("Insert", "insert", (2, 2, 1.2)),
    Work("Read, edit and save", "edit", (1.5, 1.5, 1)),
    Work("Delete by key", "delete", (4, 4, 3)),
    Work(f"Each of {AT_ONCE} concurrent inserts", "insert_at_once", (1, 1, 0.5)),
    Work("One parent's children, beside INCR and PEXPIRE", "children", (2, 1, 0.5), beside_cache=True),
    Work("Count by a value, beside the same", "count", (4, 0.1, 0.1), beside_cache=True),
]


class Session:
    """One contestant. Each method that `WORK` names prepares `count` calls, and returns them as functions."""

    def __init__(self, module, url, shops, exclusive):
        self.shops, self.sales = shops, shops * data.SALES_PER_SHOP
        rows = data.shops(shops), data.sales(1, self.sales, shops)
        set_up = importlib.import_module(f"benchmarks.server_time.{module}").set_up
        self.model, self.insert_async = set_up(url, *rows, exclusive)
        self.client, self.loop = redis.Redis.from_url(url), asyncio.new_event_loop()
        self.chance, self.next_id = random.Random(1), self.sales + 1

    def measure(self, work, count):
        """Returns the server's seconds and the wall's for one call, and the answers of the calls that give any."""
        calls = getattr(self, work.name)(count)
        neighbour = (lambda: cache_traffic(self.client)) if work.beside_cache else (lambda: None)
        overhead, _, _ = self._spent([lambda: None] * len(calls), neighbour)
        server, wall, answers = self._spent(calls, neighbour)
        return (server - overhead) / count, wall / count, [answer for answer in answers if type(answer) is int]

    def _spent(self, calls, neighbour):
        """Returns the server's seconds for the calls with their neighbour, the calls' own seconds, and the answers."""
        before, timed = self._server_seconds(), []
        for call in calls:
            neighbour()
            timed.append(seconds(call))
        return self._server_seconds() - before, sum(spent for spent, _ in timed), [answer for _, answer in timed]

    def _server_seconds(self):
        used = self.client.info("cpu")
        return used["used_cpu_user"] + used["used_cpu_sys"]

    def _new_rows(self, count):
        self.next_id += count
        return list(data.sales(self.next_id - count, count, self.shops))

    def _keys(self, count):
        return self.chance.sample(range(1, self.sales + 1), count)

    def get(self, count):
        return [lambda key=key: self.model.get(key).shopid for key in self._keys(count)]

    def insert(self, count):
        return [lambda row=row: self.model(**row).save() for row in self._new_rows(count)]

    def edit(self, count):
        def raise_price(key):
            sale = self.model.get(key)
            sale.price += 1
            sale.save()

        return [lambda key=key: raise_price(key) for key in self._keys(count)]

    def delete(self, count):
        rows = self._new_rows(count)
        self.model.add([self.model(**row) for row in rows])
        return [lambda row=row: self.model.delete(row["id"]) for row in rows]

    def insert_at_once(self, count):
        async def insert_all(rows):
            await asyncio.gather(*map(self.insert_async, rows))

        groups = [self._new_rows(min(AT_ONCE, left)) for left in range(count, 0, -AT_ONCE)]
        return [lambda rows=rows: self.loop.run_until_complete(insert_all(rows)) for rows in groups]

    def children(self, count):
        shops = self.chance.choices(range(1, self.shops + 1), k=count)
        return [lambda shop=shop: len(self.model.find(self.model.shopid == shop).all()) for shop in shops]

    def count(self, count):
        states = self.chance.choices(data.STATES, k=count)
        return [lambda state=state: self.model.find(self.model.state == state).count() for state in states]
