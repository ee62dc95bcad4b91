"""A snapshot whose instant is that of the cached tables, and which gives their rows from memory."""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any

from rlj_om.backends.pages import ValueNotGiven, parse_page
from rlj_om.backends.store import Shard, Store
from rlj_om.cache import mirror
from rlj_om.cache.memory_store import MemoryStore, SharedFieldsParser
from rlj_om.cache.mirror import TableCopy
from rlj_om.cache.planning import MemoryPlan, plan_in_memory
from rlj_om.cache.shard_copy import CopyView
from rlj_om.catalog.caches import CacheKind
from rlj_om.catalog.tables import Catalog
from rlj_om.expr.compile import Params
from rlj_om.expr.nodes import Spec, columns_in
from rlj_om.plan.plans import PagedPlan, QueryPlan
from rlj_om.plan.resolve import tables_in
from rlj_om.plan.steps import ReadStep
from rlj_om.read.answers import BoundQuery
from rlj_om.read.lookup import RowConsumer, ShardLookup
from rlj_om.read.snapshot import Snapshot
from rlj_om.read.text.ranking import has_search
from rlj_om.schema.records.document import join_page
from rlj_om.schema.tables.table import Column, Table
from rlj_om.wire.collector import paging
from rlj_om.wire.effects import YIELD_TO_LOOP, Op
from rlj_om.write.late_values import complete_texts

PAGE = 2000  # rows that go through a plan's steps at once
_FEW_ROWS = 16  # so few are parsed without first trying the filter on their shared fields

_MEMORY_PLANS = CacheKind[tuple[Spec, bool], tuple[QueryPlan, MemoryPlan]]()  # each with the server's plan


class CacheSnapshot(Snapshot):
    """The instant that some copies show when it is made. The server's rows are read as of that instant too."""

    def __init__(
        self,
        catalog: Catalog,
        stores: Mapping[Table, Store],
        slots: dict[int, list[Shard]],
        copies: Sequence[TableCopy],
    ) -> None:
        super().__init__(catalog.server, slots)
        self._catalog, self._stores = catalog, stores
        self._views: dict[Table, list[CopyView]] = {}
        for copy in copies:
            self._views[copy.table] = list(map(CopyView, copy.shards))
            for shard, held in zip(stores[copy.table].shards, copy.shards, strict=True):
                self.start_at(shard, held.position, held.clock)

    def start_at(self, shard: Shard, position: bytes, clock: int) -> None:
        """Fix a shard's place in its change log, and the server's time there."""
        self.positions[shard], self._clocks[shard.slot] = position, clock

    def cheaper_plan(self, bound_query: BoundQuery, on_server: QueryPlan) -> QueryPlan:
        """Return the plan that reads from memory, unless the server's should cost less."""
        if has_search(bound_query.params):
            return on_server
        plans, key = self._catalog.caches.of(_MEMORY_PLANS), (bound_query.spec, bound_query.bare)
        known = plans.get(key)
        if known is None or known[0].slots != on_server.slots:
            stores = {table: self._stores[table] for table in tables_in(bound_query.spec)}
            known = plans[key] = (on_server, plan_in_memory(*key, stores, on_server))
        return self.best_start(known[1], bound_query.params) if known[1].is_cheaper(self._rows_of) else on_server

    def _rows_of(self, table: Table) -> int:
        return sum(len(view.copy.texts) for view in self._views[table])

    def best_start(self, plan: MemoryPlan, params: Params) -> PagedPlan:
        """Return the candidate whose first lookup names the fewest rows."""

        def rows_named(candidate: PagedPlan) -> int:
            root = candidate.candidates[0].root
            with mirror.lock:
                named = [(view, view.keys(root.access.parts(params))) for view in self._views[root.source.table]]
            return sum(len(view.copy.texts if keys is None else keys) for view, keys in named)

        return min(plan.candidates, key=rows_named) if len(plan.candidates) > 1 else plan.candidates[0]

    def read_from_memory(
        self,
        fetch: ReadStep,
        tasks: list[ShardLookup],
        params: Params,
        take: RowConsumer,
        enough: Callable[[ShardLookup], bool] | None,
    ) -> Op[int]:
        """Give `take` each row of the lookups once, a page at a time, and return how many there were."""
        shared_rows, texts = self._find(fetch, tasks, params)
        found = len(shared_rows) + len(texts)
        pages = self._give_pages(fetch, shared_rows, texts, take, lambda: bool(enough and enough(tasks[0])))
        yield from paging(pages) if found > PAGE else pages
        return found

    def _find(self, fetch: ReadStep, tasks: list[ShardLookup], params: Params) -> tuple[list[Any], list[bytes]]:
        """Return the rows that the lookups name: those that are parsed already, and the documents of the others."""
        views, takes_shared = self._views[fetch.source.table], isinstance(fetch.parse, SharedFieldsParser)
        shared_rows: list[Any] = []
        texts: list[bytes] = []
        for task in tasks:
            view = views[task.shard.number]
            with mirror.lock:
                keys, shared = view.keys(task.parts), view.copy.shared_rows
                if takes_shared and shared is not None:
                    shared_rows += _values(shared, keys)
                    own, filtered_by = [], None
                else:
                    own = _values(view.copy.texts, keys)
                    can_filter = shared is not None and len(own) > _FEW_ROWS and _filters_on_shared_fields(fetch)
                    filtered_by = _values(shared, keys) if shared and can_filter else None
                texts += view.old_texts()
            if filtered_by:  # models are built only for the rows that pass
                passed = set(map(id, fetch.filter_rows(params, filtered_by)))
                own = list(compress(own, map(passed.__contains__, map(id, filtered_by))))
            texts += own
        return shared_rows, texts

    def _give_pages(
        self,
        fetch: ReadStep,
        shared_rows: list[Any],
        texts: list[bytes],
        take: RowConsumer,
        is_done: Callable[[], bool],
    ) -> Op[None]:
        """Give `take` the shared rows and then the parsed documents, until they run out or `is_done()`."""
        assert isinstance(fetch.store, MemoryStore)
        store, left = fetch.store.stored, len(shared_rows) + len(texts)
        for source in (shared_rows, texts):
            for start in range(0, len(source), PAGE):
                rows = source[start : start + PAGE]
                left -= len(rows)
                if source is texts:
                    try:
                        rows = parse_page(fetch.store, join_page(rows), fetch.parse)
                    except ValueNotGiven:
                        rows = yield from complete_texts(self._catalog, store, fetch.source.table, rows)
                        rows = parse_page(fetch.store, join_page(rows), fetch.parse)
                yield from take(rows, not left)
                if not left or is_done():
                    return
                yield YIELD_TO_LOOP
        yield from take([], True)


def _values(by_key: Mapping[str, Any], keys: list[str] | None) -> list[Any]:
    return list(by_key.values() if keys is None else map(by_key.__getitem__, keys))


def _filters_on_shared_fields(fetch: ReadStep) -> bool:
    """Tell whether the step has conditions, all of which can be tried on the fields that a copy has parsed."""
    assert isinstance(fetch.store, MemoryStore)
    used, shareable = list(columns_in(fetch.conditions)), fetch.store.shareable
    return bool(used) and all(isinstance(column, Column) and shareable.issuperset(column.fields) for column in used)
