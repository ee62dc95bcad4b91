"""Answers reads outside transactions from cached tables, where they have any and that costs less."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from rlj_om.backends.pages import ValueNotGiven
from rlj_om.backends.store import Shard, Store
from rlj_om.cache import few_rows, mirror
from rlj_om.cache.mirror import Mirror, TableCopy, mirror_of
from rlj_om.cache.planning import MemoryPlan, plan_in_memory
from rlj_om.cache.snapshot import CacheSnapshot
from rlj_om.catalog.caches import CacheKind
from rlj_om.catalog.tables import Catalog
from rlj_om.expr.nodes import Spec
from rlj_om.plan.planner import shards_by_slot
from rlj_om.plan.plans import SubqueriesFirstPlan
from rlj_om.plan.resolve import tables_in
from rlj_om.read import answers, one_trip
from rlj_om.read.answers import BoundQuery
from rlj_om.read.snapshot import Snapshot
from rlj_om.read.text.ranking import has_search
from rlj_om.schema.documents.codec import UnreadableDocument
from rlj_om.schema.tables.cache import Cache
from rlj_om.schema.tables.table import Table
from rlj_om.wire import horizon
from rlj_om.wire.collector import paging
from rlj_om.wire.effects import Op

T = TypeVar("T")
Answer = Callable[[Catalog, BoundQuery], Op[T]]
_ATTEMPTS = 3  # at finding an instant that the copies share with the other tables. Then the server answers


class _Tables(NamedTuple):
    """The tables of a read."""

    stores: Mapping[Table, Store]
    slots: dict[int, list[Shard]]
    cached: list[Table]
    other_shards: list[Shard]

    @classmethod
    def of(cls, stores: Mapping[Table, Store]) -> "_Tables":
        others = [shard for table, store in stores.items() if not table.cache for shard in store.shards]
        return cls(stores, shards_by_slot(stores.values()), [table for table in stores if table.cache], others)


class _Route(NamedTuple):
    """What is known of a query before its constants are."""

    tables: _Tables
    plan: MemoryPlan | None  # None if it has subqueries, each of which is weighed by itself


_ROUTES = CacheKind[tuple[Spec, bool], _Route | None]()  # None for a query with no cached table
_NOT_ROUTED = object()


def _fresh_copies(held: Mirror, tables: _Tables) -> list[TableCopy] | None:
    """Return the copies, if they are all that the read needs and none has to catch up. The lock must be held."""
    copies = []
    for table in tables.cached:
        copy = held.fresh_copy(table, tables.stores[table].record.version)
        if copy is None:
            return None
        copies.append(copy)
    return None if tables.other_shards else copies


def _caught_up(catalog: Catalog, tables: _Tables) -> Op[CacheSnapshot | None]:
    """Load the copies and bring them up to date. Return their instant, or None if the server must answer."""
    held = mirror_of(catalog)
    for _ in range(_ATTEMPTS):
        if held.is_busy:
            return None
        copies = []
        for table in tables.cached:
            copy = yield from held.loaded_copy(tables.stores[table], table)
            if copy is None:
                return None
            copies.append(copy)
        changes = yield from held.catch_up(catalog, tables.other_shards)
        if any(catalog.bound_stores.get(table) is not store for table, store in tables.stores.items()):
            return None  # a record has changed, or may have
        with mirror.lock:
            if changes is None or held.has_backlog or any(held.copies.get(copy.table) is not copy for copy in copies):
                continue
            reached = {change.shard.prefix: change.position for change in changes}
            shards = [shard for copy in copies for shard in copy.shards]
            if tables.other_shards and any(reached[shard.shard.prefix] != shard.position for shard in shards):
                continue  # another thread has taken the copies past the instant of the other tables
            snapshot = CacheSnapshot(catalog, tables.stores, tables.slots, copies)
        for change in changes[: len(tables.other_shards)]:
            snapshot.start_at(change.shard, change.position, change.clock)
        return snapshot
    return None


def _snapshot(catalog: Catalog, tables: _Tables, may_lag: bool) -> Op[CacheSnapshot | None]:
    """Return an instant of the copies that is recent enough, or None if the server must answer."""
    with mirror.lock:
        copies = _fresh_copies(mirror_of(catalog), tables) if may_lag else None
        if copies:
            return CacheSnapshot(catalog, tables.stores, tables.slots, copies)
    return (yield from _caught_up(catalog, tables))


def from_server(tables: Sequence[Table], read: Op[T]) -> Op[T]:
    """Run a read on the server, and see to it that no later read from memory shows these tables as they were before."""
    try:
        return (yield from read)
    finally:
        if any(table.cache and table.cache.max_lag for table in tables):
            horizon.advance()


def _route(catalog: Catalog, query: BoundQuery) -> Op[_Route | None]:
    """Work out, and remember, how a query could use cached tables."""
    routes, tables, route = catalog.caches.of(_ROUTES), tables_in(query.spec), None
    if any(table.cache for table in tables):
        on_server = yield from answers.cached_plan(catalog, query)
        stores = yield from catalog.bind_all(tables)
        has_subqueries = isinstance(on_server, SubqueriesFirstPlan)
        plan = None if has_subqueries else plan_in_memory(query.spec, query.gives_single_items, stores, on_server)
        route = _Route(_Tables.of(stores), plan._replace(shortcut=None) if plan and has_search(query.params) else plan)
    routes[query.spec, query.gives_single_items] = route
    return route


def rows_held(catalog: Catalog, table: Table) -> int | None:
    """Return how many rows a table's copy last had, or None if it is not loaded."""
    copy = mirror_of(catalog).copies.get(table) if table.cache else None
    return sum(len(shard.texts) for shard in copy.shards) if copy and copy.is_loaded else None


def _may_be_cheaper(catalog: Catalog, plan: MemoryPlan) -> bool:
    """Weigh a plan by the sizes that the copies last had. One that is not loaded yet is taken to be small."""
    return plan.is_cheaper(lambda table: rows_held(catalog, table) or 0)


def answer_with(answer: Answer[T], catalog: Catalog, query: BoundQuery) -> Op[T]:
    """Return the operation that answers a query with the function given, from cached tables where that is better."""
    return _answer_with(answer, catalog, query) if Cache._is_used and not query.snapshot else answer(catalog, query)


def _answer_with(answer: Answer[T], catalog: Catalog, query: BoundQuery) -> Op[T]:
    """Answer a small query straight from fresh copies, and any other in the general way."""
    route = catalog.caches.of(_ROUTES).get((query.spec, query.gives_single_items), _NOT_ROUTED)
    if route is _NOT_ROUTED:
        return (yield from _answer_by_snapshot(answer, catalog, query, None, is_known=False))
    if route and route.plan and route.plan.shortcut and answer is answers.rows:
        try:
            results: Any = yield from few_rows.results(mirror_of(catalog), route.plan.shortcut, query)
        except ValueNotGiven:  # running the whole plan gives the row its value
            results = None
        if results is not None:
            return results  # type: ignore[no-any-return]
    return (yield from _answer_by_snapshot(answer, catalog, query, route, is_known=True))


def _answer_by_snapshot(
    answer: Answer[T], catalog: Catalog, query: BoundQuery, route: _Route | None, is_known: bool
) -> Op[T]:
    """Run the query on an instant of the copies, or else on the server. `is_known` says that it has been routed."""
    is_first_attempt, has_given_rows, is_on_server = True, False, False

    def shape_streamed(rows: list[Any]) -> list[Any]:
        nonlocal has_given_rows
        has_given_rows = True
        return query.shape(rows) if query.shape else rows

    def attempt() -> Op[Any]:
        nonlocal is_first_attempt, is_on_server, route
        may_lag, is_first_attempt = is_first_attempt, False
        if not (route and may_lag):
            route = yield from _route(catalog, query)
        is_worthwhile = route and (route.plan is None or _may_be_cheaper(catalog, route.plan))
        snapshot = None
        if route and is_worthwhile and not has_search(query.params):
            snapshot = yield from _snapshot(catalog, route.tables, may_lag)
        if snapshot is None:
            is_on_server = True
            return None
        shape = shape_streamed if answer is answers.stream else query.shape
        return (yield from paging(answer(catalog, query._replace(snapshot=snapshot, shape=shape))))

    if route or not is_known:
        result: T = yield from catalog.with_retries(attempt, lambda: has_given_rows)
        if not is_on_server:
            return result
    return (yield from from_server(route.tables.cached if route else (), answer(catalog, query)))


def at_one_instant(catalog: Catalog, tables: Sequence[Table], read: Callable[[Snapshot], Op[None]]) -> Op[None]:
    """Call `read` with one snapshot for all its queries of these tables, from which cached ones are read in memory."""
    is_first_attempt = True

    def attempt() -> Op[bool]:
        nonlocal is_first_attempt
        may_lag, is_first_attempt = is_first_attempt, False
        snapshot = yield from _snapshot(catalog, _Tables.of((yield from catalog.bind_all(tables))), may_lag)
        if snapshot:
            yield from read(snapshot)
        return snapshot is not None

    if not (any(table.cache for table in tables) and (yield from catalog.with_retries(attempt))):
        yield from answers.at_one_instant(catalog, tables, read)


def _row_by_key(copy: TableCopy, key: Any) -> list[bytes]:
    """Return the document with this primary key, as a list of at most one. The lock must be held."""
    key_text = copy.store.key_text(key)
    for shard in copy.shards:
        if text := shard.texts.get(key_text):
            return [text]
    return []


def get(catalog: Catalog, table: Table, key: Any) -> Op[Sequence[Any] | None]:
    """Do as `one_trip.get` does, for a cached table."""
    held, texts = mirror_of(catalog), None
    with mirror.lock:
        copy = held.copies.get(table)
        if copy and copy.is_fresh():
            texts = _row_by_key(copy, key)

    if texts is None:

        def attempt() -> Op[CacheSnapshot | None]:
            return (yield from _caught_up(catalog, _Tables.of((yield from catalog.bind_all([table])))))

        if (yield from catalog.with_retries(attempt)):
            with mirror.lock:
                copy = held.copies.get(table)
                texts = _row_by_key(copy, key) if copy and copy.horizon and not held.has_backlog else None
    if copy and texts is not None:
        try:
            return copy.load_models(texts[0]) if texts else []
        except UnreadableDocument:  # the read from the server says what is wrong, or gives the row a missing value
            pass
    return (yield from from_server([table], catalog.with_retries(lambda: one_trip.get(catalog, table, key))))
