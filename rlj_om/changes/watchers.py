"""One caller's view of a live query: the answer now, and again whenever it has changed."""

import logging
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

from rlj_om.changes.live_queries import LiveQuery, WatchedRead
from rlj_om.changes.waiting import ItemSource, Wait
from rlj_om.errors import SnapshotError, UnreachableError
from rlj_om.transactions.answers import is_long
from rlj_om.wire.collector import run_in_thread
from rlj_om.wire.effects import Op

_PAUSE_AFTER_FAILURE = 0.25  # seconds

log = logging.getLogger("rlj_om.changes")


class Watcher(ItemSource[list[Any]]):
    """The source of a query's answers.

    `describe` is called again after a fork or an outage, since the server in use may then be another.
    `shape` turns the read's rows into the caller's results.
    """

    def __init__(self, describe: Callable[[], WatchedRead], shape: Callable[[list[Any]], list[Any]] | None) -> None:
        self._describe = describe
        self._shape = shape or list
        self._query: LiveQuery | None = None
        self._run_taken = 0  # the number of the last run whose answer it has looked at
        self._run_needed = 0
        self._summary: Any = None  # of the last answer that it gave

    def close(self) -> None:
        query, self._query = self._query, None
        if query:
            query.leave(self.wake)

    def poll(self) -> Op[list[Any] | Wait]:
        """Return the latest answer if it differs from the last one given, or else how long to wait."""
        try:
            return (yield from self._changed_answer())
        except (UnreachableError, SnapshotError) as error:
            if self._summary is None:  # a caller that has had no answer yet should hear that there is no server
                raise
            log.info("A watched query failed, and will be run again: %s", type(error).__name__)
            if self._query and self._describe().catalog is not self._query.read.catalog:
                self.close()
            return Wait(_PAUSE_AFTER_FAILURE)

    def _changed_answer(self) -> Op[list[Any] | Wait]:
        """Run the query if it is stale and nobody else is running it, and return a changed answer or a wait."""
        if self._query is None or self._query.is_from_parent_process:
            self._query = LiveQuery.join(self._describe(), self.driver, self.wake)
            self._run_taken = self._run_needed = 0
        query = self._query
        if self._run_needed <= self._run_taken:  # fixed until it is met, or steady writes could starve the watcher
            self._run_needed = query.first_current_run()
        if query.answer.number < self._run_needed:
            yield from query.run_unless_running()
        answer = query.answer
        if answer.number < self._run_needed:
            return Wait()
        is_new, self._run_taken = answer.number > self._run_taken, answer.number
        if not is_new or answer.summary == self._summary:
            return Wait(0 if query.first_current_run() > answer.number else query.seconds_until_expiry())
        rows = answer.rows
        if answer.is_shared:
            rows = yield from run_in_thread(partial(deepcopy, rows), is_long(rows))
        self._summary = answer.summary
        return self._shape(rows)
