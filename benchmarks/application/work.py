"""The calls that are timed, and the session in which one contestant makes them."""

import asyncio
import importlib
import random
import time
from itertools import count

from benchmarks.application import data
from benchmarks.neighbours import Neighbours

CALLS = {
    "page": f"paginate: the next {data.PAGE} rows",
    "hit": "upsert: one row, of a few that are busy",
    "hit_unseen": "upsert: one row that another process wrote last",
    "hits": f"upsert: {data.BATCH:,} rows, half of them new",
    "any": "any, through a link table",
    "has": "has",
    "join": "join, through a link table",
    "percentiles": "median, percentile and sum of a person's durations",
    "append": "append to a list",
    "login": "insert with Meta.ttl",
    "project": "insert under Unique(where=)",
    "note": "insert under a composite foreign key",
}


class Session:
    """One contestant. Each draws the same arguments, so their answers can be compared."""

    def __init__(self, contestant, url, issues):
        self.contestant = importlib.import_module(f"benchmarks.application.{contestant}").Contestant(url)
        self.tables, self.chance, self.numbers = data.tables(issues), random.Random(2), count(1)
        self.neighbours = Neighbours(url, lambda: self.contestant.write(next(self.numbers)))
        self.loop = asyncio.new_event_loop()

    def load(self):
        for name, rows in self.tables.items():
            self.contestant.load(name, rows)

    def _new_buckets(self, how_many):
        return [f"bucket {next(self.numbers)}" for _ in range(how_many)]

    def _stored_buckets(self, how_many):
        buckets = self._new_buckets(how_many)
        self.contestant.run(self.contestant.hits([*buckets, *self._new_buckets(1)]))
        return buckets

    def _argument(self, name):
        if name == "hit":
            return f"busy {data.skewed(self.chance, 100)}"
        if name == "hit_unseen":
            return self._stored_buckets(1)[0]
        if name == "hits":
            return self._stored_buckets(data.BATCH // 2) + self._new_buckets(data.BATCH // 2)
        if name == "note":
            return {"id": next(self.numbers), **self.chance.choice(self.tables["Tagging"])}
        if name in ("login", "project"):
            return next(self.numbers)
        return self.chance.randrange(1, len(self.tables["Issue" if name == "append" else "Person"]))

    async def _timed(self, name, calls, is_async):
        build = getattr(self.contestant, name.removesuffix("_unseen"))
        elapsed, answers, cursor = 0, [], None
        for _ in range(calls):
            argument = cursor if name == "page" else self._argument(name)
            self.neighbours.act()
            start = time.perf_counter()
            answer = await self.contestant.arun(build(argument)) if is_async else self.contestant.run(build(argument))
            elapsed += time.perf_counter() - start
            if name == "page":
                answer, cursor = answer
            answers.append(answer)
        return elapsed / calls, answers

    def measure(self, name, is_async):
        """Return the seconds for one call, and the answers. Another write comes before each call."""
        calls = 1 if name == "hits" else min(20, len(self.tables["Issue"]) // data.PAGE - 1)
        return self.loop.run_until_complete(self._timed(name, calls, is_async))
