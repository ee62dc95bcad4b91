"""The calls, their arguments, and how one contestant's round of them is timed."""

import asyncio
import hashlib
import importlib
import random
from collections.abc import Callable
from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

from benchmarks.everyday import data
from benchmarks.neighbours import Neighbours
from benchmarks.report import seconds

FIELDS = ("id", "name", "email", "shopid", "state", "price", "made", "hits")
WRITES = ("insert", "edit", "delete", "increment", "note")  # how their names end
PASSING_ID = 2_000_000_000  # of the row that comes and goes between reads


class Work(NamedTuple):
    words: str
    name: str  # of the contestants' method
    calls: int  # in a round
    argument: Callable  # from the Session


class Session:
    """One contestant. Every session of a size draws the same arguments, so their answers can be compared."""

    def __init__(self, module, url, shops, *options):
        self.contestant = importlib.import_module(f"benchmarks.everyday.{module}").Contestant(url, *options)
        self.neighbours = Neighbours(url, self._insert_and_delete)
        self.shops, self.sales = shops, shops * data.SALES_PER_SHOP
        self.loop = asyncio.new_event_loop()

    def load(self):
        self.contestant.load("Shop", data.shops(self.shops))
        self.contestant.load("Sale", data.sales(1, self.sales, self.shops))
        self.contestant.load("Note", data.sales(1, self.shops, self.shops))

    def measure(self, name, round_):
        """The seconds for one call, and a digest of the answers. None if the contestant has no such call."""
        if not (call := getattr(self.contestant, name, None)):
            return None
        work = next(work for work in WORK if work.name == name)
        self.chance, self.next_id = random.Random(f"{name} {round_}"), self.sales + 1 + 1000 * round_
        arguments = [work.argument(self) for _ in range(work.calls)]
        is_write = name.endswith(WRITES)
        if asyncio.iscoroutinefunction(call):
            self.neighbours.act()

            async def at_once():
                return await asyncio.gather(*map(call, arguments))

            elapsed, answers = seconds(lambda: self.loop.run_until_complete(at_once()))
        elif is_write:
            elapsed, answers = seconds(lambda: list(map(call, arguments)))
            elapsed /= work.calls
        else:
            elapsed, answers = self.neighbours.time_reads(call, arguments)
        if is_write:  # what a write left is its answer
            keys = [argument["id"] if isinstance(argument, dict) else argument for argument in arguments[:20]]
            answers = [self.contestant.stored("Note" if "note" in name else "Sale", key) for key in keys]
        return elapsed, hashlib.sha256(repr(_plain(answers)).encode()).hexdigest()

    def _insert_and_delete(self):
        self.contestant.insert(next(data.sales(PASSING_ID, 1, self.shops)))
        self.contestant.delete(PASSING_ID)

    def shop(self):
        return self.chance.randint(1, self.shops)

    def sale(self):
        return self.chance.randint(2, self.sales)

    def state(self):
        return self.chance.choice(data.STATES)

    def prices(self):
        low = self.chance.randrange(1, 700)
        return Decimal(low), Decimal(low + 250)

    def new_id(self, block=0):
        self.next_id += 1
        return self.next_id + block * 1_000_000

    def new_sale(self, block=0):
        return next(data.sales(self.new_id(block), 1, self.shops))


WORK = [
    Work("`get`", "get", 500, Session.sale),
    Work("One row by a unique field", "by_email", 500, lambda s: data.email(s.shop())),
    Work("Count by a value", "count_state", 20, Session.state),
    Work("Count by a range", "count_prices", 20, Session.prices),
    Work("Count by both", "count_both", 20, lambda s: (s.state(), *s.prices())),
    Work("The newest 20 of a state", "newest_of_state", 50, Session.state),
    Work("The newest 20 of one parent", "newest_of_shop", 100, Session.shop),
    Work("20 rows at offset 9,000", "deep_page", 20, lambda s: 9000 + s.chance.randrange(20)),
    Work("Count by state", "count_by_state", 10, lambda s: None),
    Work("Exact sum by parent", "sum_by_shop", 3, lambda s: None),
    Work("1,000 async gets at once", "aget", 1000, Session.sale),
    Work("Insert, with a foreign key and two indexes", "insert_note", 300, Session.new_sale),
    Work("Read, edit and save, likewise", "edit_note", 300, Session.shop),
    Work("Insert, with every index and rollup", "insert", 300, Session.new_sale),
    Work("Read, edit and save, likewise", "edit", 300, Session.sale),
    Work("Delete by key", "delete", 300, Session.new_id),
    Work("200 async inserts at once", "ainsert", 200, lambda s: s.new_sale(block=1)),
    Work("200 async increments of one row at once", "aincrement", 200, lambda s: 1),
]


def _plain(item):
    if hasattr(item, "id"):
        return [_plain(getattr(item, name, None)) for name in FIELDS]
    if isinstance(item, Decimal | datetime):
        return f"{item:.2f}" if isinstance(item, Decimal) else item.timestamp()
    if isinstance(item, dict):
        return _plain(sorted(item.items()))
    return item if isinstance(item, int | str | None) else list(map(_plain, item))
