"""Keeps track of whether the answers to this process's watched queries still stand.

Equal queries share a `LiveQuery`, and all that read one table share a `_WatchedTable` with its subscription. The
follower only marks a query stale. It is run again by whichever of its watchers next asks for an answer.
"""

import threading
import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from rlj_om.backends.store import Store
from rlj_om.catalog.tables import Catalog
from rlj_om.changes.dependencies import Dependencies, RowTest, affected, changed_page
from rlj_om.follower.following import Subscription, subscribe
from rlj_om.follower.log import ShardChanges
from rlj_om.plan.planner import shards_by_slot
from rlj_om.plan.steps import ReadStep
from rlj_om.read.snapshot import Snapshot
from rlj_om.schema.tables.table import Table
from rlj_om.transactions.answers import as_multiset, comparable_copy, is_long
from rlj_om.wire.collector import run_in_thread
from rlj_om.wire.effects import Op
from rlj_om.wire.forks import after_fork
from rlj_om.write import expiry

Wake = Callable[[], None]
_MOST_PAGES_DURING_RUN = 200  # of changed rows, which are kept to be tested. After more, the answer counts as stale
_SHORTEST_EXPIRY_WAIT = 0.005  # seconds


class WatchedRead(NamedTuple):
    """A query or statement, as `watch` needs to know it."""

    catalog: Catalog
    tables: Sequence[Table]
    read: Callable[[Snapshot], Op[list[Any]]]
    is_ordered: bool
    identity: Hashable  # equal for reads with the same answer, or None


class Answer(NamedTuple):
    """The outcome of one run of a live query."""

    number: int  # of the run
    rows: list[Any]
    summary: Any  # equal for runs with the same results
    is_shared: bool  # several watchers may take it, so each must copy the rows


class _WatchedTable:
    """The live queries that read one version of a table, and the subscription that tells them of its changes."""

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.subscription: Subscription
        self.queries: set[LiveQuery] = set()
        self.running: set[LiveQuery] = set()  # those whose tests are not known yet
        self.tests: dict[ReadStep, dict[LiveQuery, RowTest]] = {}

    def take_changes(self, changes: list[ShardChanges]) -> None:
        """Mark as stale the queries whose answers these changes could alter."""
        page = changed_page(changes)
        with _lock:
            for query in list(self.running):
                query.note_changes_during_run(self, page)
            stale = list(self.queries) if page is None else []
            tests = [(step, list(by_query.items())) for step, by_query in list(self.tests.items())]
        for step, step_tests in tests:
            stale += affected(step, page, step_tests)
        for query in stale:
            query.mark_stale()

    def remove_tests(self, query: "LiveQuery") -> None:
        for step in query.steps:
            if step in self.tests:
                self.tests[step].pop(query, None)
                if not self.tests[step]:
                    del self.tests[step]

    def leave(self, query: "LiveQuery") -> None:
        """Forget a query, and end the subscription if it was the last."""
        self.remove_tests(query)
        self.running.discard(query)
        self.queries.discard(query)
        if not self.queries:
            self.subscription.close()
            if _tables.get(self.key) is self:
                del _tables[self.key]


class LiveQuery:
    """A query that some watchers share, with its latest answer and whether that may be out of date."""

    def __init__(self, read: WatchedRead, key: Hashable) -> None:
        self.read = read
        self.answer = Answer(number=0, rows=[], summary=None, is_shared=False)
        self.steps: list[ReadStep] = []  # those of the last run
        self._key = key
        self._watchers: set[Wake] = set()
        self._tables: dict[str, _WatchedTable] = {}  # by key prefix
        self._runs = 0  # that have been started
        self._is_running = False
        self._is_stale = True
        self._expires_at: float | None = None  # by the monotonic clock: when a row of the answer does
        self._changed_during_run: list[tuple[_WatchedTable, bytes | None]] = []

    @classmethod
    def join(cls, read: WatchedRead, driver: Hashable, wake: Wake) -> "LiveQuery":
        """Add a watcher to the live query for a read. `wake` is called whenever it should look again.

        Only watchers with the same `driver` share, since a blocking one must never wait for a task's run.
        """
        key = (read.catalog, driver, object() if read.identity is None else read.identity)
        with _lock:
            query = _queries.get(key) or _queries.setdefault(key, cls(read, key))
            query._watchers.add(wake)
            query._is_stale = True  # the new watcher must see its own writes, which the follower may not have yet
        return query

    def leave(self, wake: Wake) -> None:
        """Remove a watcher, and free the query if it was the last."""
        with _lock:
            self._watchers.discard(wake)
            if not self._watchers and not self.is_from_parent_process:
                del _queries[self._key]
                for table in self._tables.values():
                    table.leave(self)

    @property
    def is_from_parent_process(self) -> bool:
        return _queries.get(self._key) is not self

    def seconds_until_expiry(self) -> float | None:
        """Return how long it is until a row that the last run read expires, or None if none will."""
        expires_at = self._expires_at
        return None if expires_at is None else max(expires_at - time.monotonic(), 0)

    def first_current_run(self) -> int:
        """Return the number of the first run, past or future, that reflects every change known so far."""
        with _lock:
            return self._runs + (self._is_stale or self.seconds_until_expiry() == 0)

    def mark_stale(self) -> None:
        self._is_stale = True
        self._wake_watchers()

    def _wake_watchers(self) -> None:
        for wake in list(self._watchers):
            wake()

    def note_changes_during_run(self, table: _WatchedTable, page: bytes | None) -> None:
        if len(self._changed_during_run) < _MOST_PAGES_DURING_RUN:
            self._changed_during_run.append((table, page))
        else:
            self._is_stale = True

    def run_unless_running(self) -> Op[None]:
        """Work the answer out afresh. If another watcher is doing so, return at once: its end wakes the others."""
        with _lock:
            if self._is_running:
                return
            self._is_running, self._is_stale, self._expires_at = True, False, None
            self._runs += 1
        try:
            rows, dependencies = yield from self.read.catalog.with_retries(self._attempt)
            summarize = comparable_copy if self.read.is_ordered else as_multiset
            summary = yield from run_in_thread(partial(summarize, rows), is_long(rows))
            self._depend_on(dependencies)
            with _lock:
                self.answer = Answer(self._runs, rows, summary, len(self._watchers) > 1)
        except BaseException:  # also a cancellation, after which another watcher takes over
            self._is_stale = True
            raise
        finally:
            self._is_running = False
            if self._is_stale or len(self._watchers) > 1:
                self._wake_watchers()
        if dependencies.shards_to_sweep:
            yield from expiry.sweep(self.read.catalog, dependencies.shards_to_sweep)

    def _attempt(self) -> Op[tuple[list[Any], Dependencies]]:
        """Follow the query's tables, and then run it once."""
        catalog = self.read.catalog
        stores = yield from catalog.bind_all(self.read.tables)
        for table, store in stores.items():
            store.require_exclusive(table, "watch()")
            yield from self._follow(store)
        dependencies = Dependencies(catalog.server, shards_by_slot(stores.values()))
        return (yield from self.read.read(dependencies)), dependencies

    def _follow(self, store: Store) -> Op[None]:
        """Join the queries that hear of a table's changes, and keep those that come until this run has ended."""
        key = (store.server, store.record.prefix, store.record.version)
        while not self._join_table(store, key):
            table = _WatchedTable(key)
            table.subscription = yield from subscribe(store.server, store.shards, table.take_changes)
            with _lock:
                if key in _tables and _tables[key].subscription.is_active:  # another watcher was quicker
                    table.subscription.close()
                else:
                    _tables[key] = table

    def _join_table(self, store: Store, key: Hashable) -> bool:
        """Enter the query among a table's running ones. Return False if nobody follows that table."""
        with _lock:
            table, earlier = _tables.get(key), self._tables.get(store.record.prefix)
            if not (table and table.subscription.is_active):
                return False
            if earlier and earlier is not table:
                earlier.leave(self)
            self._tables[store.record.prefix] = table
            table.queries.add(self)
            table.running.add(self)
            table.remove_tests(self)
            return True

    def _depend_on(self, dependencies: Dependencies) -> None:
        """Put the tests of a finished run in force, and try them on the changes that came during it."""
        tests = {step: (self._tables[step.store.record.prefix], test) for step, test in dependencies.tests().items()}
        with _lock:
            self.steps = list(tests)
            for step, (table, test) in tests.items():
                table.tests.setdefault(step, {})[self] = test
            for table in self._tables.values():
                table.running.discard(self)
            changed, self._changed_during_run = self._changed_during_run, []
        for changed_table, page in changed:
            for step, (table, test) in tests.items():
                if table is changed_table and affected(step, page, [(self, test)]):
                    self._is_stale = True
        if dependencies.deadline:
            now = dependencies.server.now() or time.time() * 1000
            seconds = (dependencies.deadline + 2 - now) / 1000  # Redis keeps a key to its last moment
            self._expires_at = time.monotonic() + max(seconds, _SHORTEST_EXPIRY_WAIT)


_lock = threading.RLock()  # the garbage collector may close a watcher while its thread holds this
_queries: dict[Hashable, LiveQuery] = {}
_tables: dict[Hashable, _WatchedTable] = {}


def _forget_parents_queries() -> None:
    global _lock
    _lock = threading.RLock()
    _queries.clear()
    _tables.clear()


after_fork(_forget_parents_queries)
