"""Times one contestant's queries, in a process of its own."""

import asyncio
import importlib
import itertools
import statistics
import time

from tests.support import forum

_SECONDS_PER_ROUND, _MOST_CALLS = 0.03, 15


class Session:
    def __init__(self, module, url):
        self.contestant = importlib.import_module(f"benchmarks.forum.{module}").Contestant(url)
        self.loop = asyncio.new_event_loop()
        self.edits = itertools.count()

    def add_tenants(self, topic_counts):
        self.contestant.add_tenants(topic_counts)

    def rows_read(self, name):
        return self.contestant.rows_read(name)

    def measure(self, name, is_async):
        """Return the median seconds of a few calls, each of which follows a write, and the answer."""
        return self.loop.run_until_complete(self._measure(name, is_async))

    async def _measure(self, name, is_async):
        times = []
        while sum(times) < _SECONDS_PER_ROUND and len(times) < _MOST_CALLS:
            self.contestant.write(f"Edit {next(self.edits)}")
            start = time.perf_counter()
            results = await self.contestant.arun(name) if is_async else self.contestant.run(name)
            times.append(time.perf_counter() - start)
        return statistics.median(times), forum.plain(results)
