"""Works out, while a query runs, which rows could change its answer."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from rlj_om.backends.store import Shard, Store
from rlj_om.expr.compile import Params
from rlj_om.follower.log import ShardChanges
from rlj_om.plan.steps import JoinStep, ReadStep
from rlj_om.read.lookup import ShardLookup
from rlj_om.read.snapshot import Snapshot
from rlj_om.schema.records.document import ANY_EXPIRES_MARK, FIELD_EXPIRES_MARK, Doc, join_page, texts_of
from rlj_om.wire.server import Server

RowTest = Callable[[list[Any]], Any]  # true if any of a step's rows could matter
_MOST_JOIN_KEYS = 100_000  # that are kept for one step. With more, any row that passes its filter counts


class Dependencies(Snapshot):
    """A snapshot that notes each step's filter and join keys, and when the first row that it gave will expire."""

    is_in_transaction = True

    def __init__(self, server: Server, slots: dict[int, list[Shard]]) -> None:
        super().__init__(server, slots)
        self.deadline = 0  # in the server's milliseconds, or 0 for none
        self._params: dict[tuple[ReadStep, int], Params] = {}  # a statement may run a step with several
        self._join_keys: dict[tuple[ReadStep, int], set[Any] | None] = {}
        self._ranked_stores: set[Store] = set()  # every row of these has a say in a search's scores
        # With an entry here, every lookup asks `own_rows`, and so says which rows it wants.
        self.old_versions = {shard.store: [] for shards in slots.values() for shard in shards}

    def own_rows(self, fetch: ReadStep, params: Params, join_keys: Collection[Any] | None) -> list[Any]:
        """Note that a step wants the rows with these join keys, or with None any that pass its filter."""
        run = (fetch, id(params))
        self._params[run] = params
        known = self._join_keys.setdefault(run, set())
        if known is None or join_keys is None or len(known) > _MOST_JOIN_KEYS:
            self._join_keys[run] = None
        else:
            known.update(join_keys)
        return []

    def watch(self, task: ShardLookup, page: bytes, fetch: ReadStep, params: Params) -> None:
        """Note the step that has read a page, and the first expiry in the page."""
        self._params[fetch, id(params)] = params
        if ANY_EXPIRES_MARK not in page:
            return
        clock = self._clocks[task.shard.slot] or 0
        for doc in map(Doc, texts_of(page)):
            if not task.shard.store.expires_natively and doc.has_expired(clock):
                continue
            for deadline in filter(None, (doc.deadline, *doc.field_deadlines.values())):
                self.deadline = min(self.deadline or deadline, deadline)

    def changed_keys_for_summary(
        self, shard: Shard, fetch: ReadStep, params: Params, join_keys: Collection[Any] | None
    ) -> list[str] | None:
        """Return the keys of the rows changed since the query's instant, for which an index's totals must be corrected.

        The step's counts or sums depend on the same rows as its lookup would, so that is noted too.
        """
        self.own_rows(fetch, params, join_keys)  # called only to note the step's filter and join keys
        return self.changed_keys(shard)

    def watch_summary(self, shard: Shard, request: Any, reply: Any, fetch: ReadStep, params: Params) -> bool:
        """Refuse counts and sums if some row will expire, since only reading the rows tells when the answer changes."""
        return not self._clocks[shard.slot]

    def watch_statistics(self, shard: Shard, phrases: Any, totals: Any) -> None:
        """Note that a search scores rows by the figures of their whole table."""
        self._ranked_stores.add(shard.store)

    def tests(self) -> dict[ReadStep, RowTest]:
        """Return, for each step that has run, the test of whether changed rows of its table could matter."""
        by_step: dict[ReadStep, list[RowTest]] = {}
        for run, params in self._params.items():
            step = run[0]
            does_every_row_matter = step.store in self._ranked_stores
            test = list if does_every_row_matter else _row_test(step, params, self._join_keys.get(run))
            by_step.setdefault(step, []).append(test)
        return {step: tests[0] if len(tests) == 1 else _any_of(tests) for step, tests in by_step.items()}


def _row_test(step: ReadStep, params: Params, join_keys: set[Any] | None) -> RowTest:
    """Return the test of whether any of some rows passes a step's filter, and has one of its join keys."""
    keep: RowTest = step.make_filter(params) if step.make_filter else list
    if join_keys is None or not isinstance(step, JoinStep):
        return keep
    keys_of = step.right_keys(params)
    return lambda rows: not join_keys.isdisjoint(keys_of(keep(rows)))


def _any_of(tests: list[RowTest]) -> RowTest:
    return lambda rows: any(test(rows) for test in tests)


def changed_page(changes: Sequence[ShardChanges]) -> bytes | None:
    """Return every version of the changed rows as a page, or None if filters cannot tell what the changes mean."""
    if any(change.has_gap for change in changes):
        return None
    old = [text for change in changes for _, text in change.old_rows if text]
    page = join_page(old + [text for change in changes for text in change.rows.values() if text])
    # A query may have seen such a row without the field that has since expired.
    return None if FIELD_EXPIRES_MARK in page else page


def affected(step: ReadStep, page: bytes | None, tests: Collection[tuple[Any, RowTest]]) -> list[Any]:
    """Return the owners of those tests of a step that a page of changed rows passes."""
    if page is not None:
        try:
            rows = step.parse(page) if page else []
            return [owner for owner, test in tests if test(rows)]
        except Exception:  # such as a row that no longer fits. Running the query again will say so
            page = None
    return [owner for owner, _ in tests]
