"""A snapshot whose instant is that of the cached tables, and which gives their rows from memory."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rlj_om.backends.pages import ValueNotGiven, parse_page
from rlj_om.backends.store import Shard, Store
from rlj_om.cache import mirror
from rlj_om.cache.groups import Grouping, KeptGroups, make_room
from rlj_om.cache.memory_store import MemoryStore, ModelParser, SharedFieldsParser
from rlj_om.cache.mirror import TableCopy
from rlj_om.cache.planning import MemoryPlan, plan_in_memory
from rlj_om.cache.shard_copy import CopyView, ShardCopy
from rlj_om.cache.shared_rows import documents_of
from rlj_om.catalog.caches import CacheKind
from rlj_om.catalog.tables import Catalog
from rlj_om.expr.compile import Params
from rlj_om.expr.nodes import Spec, columns_in
from rlj_om.plan.plans import PagedPlan, QueryPlan
from rlj_om.plan.resolve import tables_in
from rlj_om.plan.steps import JoinStep, ReadStep
from rlj_om.plan.summaries.base import SummaryRequest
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
        self._copies = {copy.table: copy for copy in copies}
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
        plans, key = self._catalog.caches.of(_MEMORY_PLANS), (bound_query.spec, bound_query.gives_single_items)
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
        rows: list[Any] = []
        texts: list[bytes] = []
        views = self._views[fetch.source.table]
        for task in tasks:
            view = views[task.shard.number]
            with mirror.lock:
                keys, shared = view.keys(task.parts), view.copy.shared_rows
                if shared is None:
                    texts += _values(view.copy.texts, keys)
                else:
                    rows += _values(shared, keys)
                texts += view.old_texts()
        found = len(rows) + len(texts)
        pages = self._give_pages(fetch, params, rows, texts, take, lambda: bool(enough and enough(tasks[0])))
        yield from paging(pages) if found > PAGE else pages
        return found

    def _give_pages(
        self,
        fetch: ReadStep,
        params: Params,
        shared_rows: list[Any],
        texts: list[bytes],
        take: RowConsumer,
        is_done: Callable[[], bool],
    ) -> Op[None]:
        """Give `take` the shared rows and then the documents, as the step wants them, until the end or `is_done()`."""
        left = len(shared_rows) + len(texts)
        for source in (shared_rows, texts):
            for start in range(0, len(source), PAGE):
                rows = source[start : start + PAGE]
                left -= len(rows)
                if source is texts:
                    rows = yield from self._parsed(fetch, rows)
                elif not isinstance(fetch.parse, SharedFieldsParser):
                    if len(rows) > _FEW_ROWS and _filters_on_shared_fields(fetch):
                        rows = fetch.filter_rows(params, rows)  # models are built only for the rows that pass
                    rows = yield from self._from_shared(fetch, rows)
                yield from take(rows, not left)
                if not left or is_done():
                    return
                yield YIELD_TO_LOOP
        yield from take([], True)  # no more rows will come

    def _from_shared(self, fetch: ReadStep, rows: list[Any]) -> Op[list[Any]]:
        """Return the step's own rows for some shared ones."""
        if isinstance(fetch.parse, ModelParser):
            return fetch.parse.from_shared(rows)
        return (yield from self._parsed(fetch, documents_of(rows)))

    def _parsed(self, fetch: ReadStep, texts: list[bytes]) -> Op[list[Any]]:
        """Parse some documents, after giving them any values that they lack."""
        assert isinstance(fetch.store, MemoryStore)
        try:
            return parse_page(fetch.store, join_page(texts), fetch.parse)
        except ValueNotGiven:
            texts = yield from complete_texts(self._catalog, fetch.store.stored, fetch.source.table, texts)
            return parse_page(fetch.store, join_page(texts), fetch.parse)

    def have_matches_in_memory(self, join: JoinStep, keys: list[Any]) -> list[bool]:
        with mirror.lock:
            in_each_shard = [view.have_rows(join.paths[0], keys) for view in self._views[join.source.table]]
        return in_each_shard[0] if len(in_each_shard) == 1 else list(map(any, zip(*in_each_shard, strict=True)))

    def groups_in_memory(self, fetch: ReadStep, shard: Shard, request: SummaryRequest) -> Op[list[Any] | None]:
        """Return a shard's groups as of the instant. The first query to ask for them has the copy keep them."""
        table, grouping = fetch.source.table, Grouping(**request)
        view = self._views[table][shard.number]
        kept = view.copy.groups.get(grouping)
        if kept is None or kept.deserves_another_try(len(view.copy.texts)):
            yield from _start_keeping(self._copies[table], view.copy, grouping)
        with mirror.lock:
            kept, changed = view.copy.groups.get(grouping), view.changed_rows()
            return kept.rows_before(*changed) if kept and changed else None


def _start_keeping(table_copy: TableCopy, copy: ShardCopy, grouping: Grouping) -> Op[None]:
    """Group a copy's rows in short steps, and have it keep the groups current if there is room for them."""
    with mirror.lock:
        if copy.shared_rows is None or not make_room(copy.groups):
            return
        view, rows = CopyView(copy), list(copy.shared_rows.values())
    kept = KeptGroups(grouping, table_copy.table)
    yield from kept.fill(rows)
    with mirror.lock:
        if changed := view.changed_rows():
            kept.change(*changed)
            if kept.size > table_copy.bytes_left():
                kept.give_up()
            copy.groups[grouping] = kept


def _values(by_key: Mapping[str, Any], keys: list[str] | None) -> list[Any]:
    return list(by_key.values() if keys is None else map(by_key.__getitem__, keys))


def _filters_on_shared_fields(fetch: ReadStep) -> bool:
    """Tell whether the step has conditions, all of which can be tried on the fields that a copy has parsed."""
    assert isinstance(fetch.store, MemoryStore)
    used, shareable = list(columns_in(fetch.conditions)), fetch.store.shareable
    return bool(used) and all(isinstance(column, Column) and shareable.issuperset(column.fields) for column in used)
