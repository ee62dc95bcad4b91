"""Answering a query: planning it, driving its root lookup, and shaping the result.

An `Op[T]` is a generator that yields its I/O for a sync or async driver to do, and returns a T. A summary is counts and
sums by group that the indexes give, in place of the rows.

The `Catalog` knows the tables and caches plans. A `Snapshot` keeps all the pages of a read to one instant. A plan has
`candidates`, each with a root, the step that reads its first table through an `access` path. To sweep is to clear
expired rows away.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from rlj_om.backends.pages import ValueNotGiven
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog.caches import CacheKind
from rlj_om.catalog.tables import MOST_CACHED, Catalog
from rlj_om.expr.compile import Params
from rlj_om.expr.nodes import Exists, Reachable, Spec, Subquery, walk
from rlj_om.plan.access import FIRST_RADIUS
from rlj_om.plan.free_fields import among_listed
from rlj_om.plan.planner import plan_query, shards_by_slot
from rlj_om.plan.plans import (
    FieldSkip,
    IndexCountPlan,
    ListingFallbackPlan,
    OrderedScanPlan,
    PagedPlan,
    PhysicalPlan,
    QueryPlan,
    RewritablePlan,
    RowByRowRival,
    SegmentsFallbackPlan,
    SinglePagePlan,
    SubqueriesFirstPlan,
    VectorSearchPlan,
)
from rlj_om.plan.resolve import tables_in
from rlj_om.plan.steps import ReadStep
from rlj_om.plan.subqueries import substituted
from rlj_om.read import fixpoint, one_trip, skipping, summaries, vectors
from rlj_om.read.allowance import Allowance, PlanTooCostly
from rlj_om.read.choosing import Ceiling, Contest, Start, adjust_to_progress, first_lookups, is_cheaper_row_by_row
from rlj_om.read.execution import NO_CUTOFF, Execution
from rlj_om.read.executor import Executor
from rlj_om.read.frontier import Frontier
from rlj_om.read.kept_rows import KeptRows
from rlj_om.read.lookup import LookupReader, RowConsumer, ShardLookup
from rlj_om.read.snapshot import BUDGET, Snapshot
from rlj_om.read.text import counting, ranking
from rlj_om.schema.tables.table import Column, Table
from rlj_om.schema.values import geo
from rlj_om.wire import tracing
from rlj_om.wire.effects import Emit, Op
from rlj_om.write import expiry, late_values

T = TypeVar("T")

# How many keys a lookup remembers in memory, before it uses a temporary file.
_KEYS_IN_MEMORY_WHEN_STREAMING, KEYS_IN_MEMORY = 150_000, 3_000_000
_SWEEPS = 3  # of expired rows that keep an index from answering, before the rows are read instead

_PLANS = CacheKind[tuple[Spec, bool], QueryPlan]()  # by query, and whether its results are single items


class BoundQuery(NamedTuple):
    """A resolved query with the values of its parameters, ready to run."""

    spec: Spec  # resolved
    params: Params
    gives_single_items: bool  # results are single items, not tuples
    offset: int = 0
    limit: int | None = None
    shape: Callable[[list[Any]], list[Any]] | None = None  # turns results into what the user asked for
    snapshot: Snapshot | None = None  # an instant that it shares with other queries; see `at_one_instant`
    most_held: int | None = None  # rows in any one sort, grouping or join; more raise TooManyRows
    frontier: Frontier | None = None  # if it reads a level of a fixpoint; one of `params` is then its `values`
    kept_rows: KeptRows | None = None  # what its fixpoints have read under its snapshot


_SubqueryObserver = Callable[[Subquery, BoundQuery], Op[None]]


class ResultCollector:
    """Takes the results that leave a plan's last step, and counts, keeps or streams them."""

    def __init__(self, bound_query: BoundQuery, streaming: bool) -> None:
        self.bound_query = bound_query
        self.streaming = streaming
        self.results: list[Any] = []
        self.count = 0

    def has_given_rows(self) -> bool:
        """Tell whether rows have been streamed to the caller, so that the query cannot start again."""
        return self.streaming and self.count > 0

    def take(self, rows: list[Any]) -> Op[None]:
        """Count a batch of results, and stream or keep them unless only their number is wanted."""
        self.count += len(rows)
        if not self.bound_query.spec.wants_only_count:
            results = self.bound_query.shape(rows) if self.bound_query.shape else rows
            if self.streaming:
                yield Emit(results)
            else:
                self.results += results


def _complete_indexes(catalog: Catalog, spec: Spec, stores: Mapping[Table, Store]) -> Op[bool]:
    """Give rows the values that they lack in the query's indexed fields. Return whether each run must do so.

    A row that was stored before a field was added may lack its value, and so be missing from that field's index.
    """
    columns = [item for item in walk(spec) if isinstance(item, Column)]
    is_needed = False
    for table, store in stores.items():
        used = {name for column in columns if column.source.table is table for name in column.fields}
        for field in late_values.indexed_too_early(store, table, used):
            yield from late_values.complete_index(catalog, store, table, field)
            is_needed = True
    return is_needed


def cached_plan(catalog: Catalog, bound_query: BoundQuery) -> Op[QueryPlan]:
    """Return the query's plan, from the catalog's cache or newly made."""
    cache, key = catalog.caches.of(_PLANS), (bound_query.spec, bound_query.gives_single_items)
    plans: QueryPlan | None = cache.get(key)
    if plans is None:
        stores = yield from catalog.bind_all(tables_in(bound_query.spec))
        if catalog.caches.size() > MOST_CACHED:
            catalog.caches.clear()
        plans = plan_query(bound_query.spec, stores, bound_query.gives_single_items)
        # A plan is not kept while its indexes have to be completed before each run.
        if not (yield from _complete_indexes(catalog, bound_query.spec, stores)):
            cache[key] = plans
    if bound_query.snapshot:
        bound_query.snapshot.check_covers(plans.slots)
        plans = bound_query.snapshot.cheaper_plan(bound_query, plans)  # as one from a cached table's memory
        assert plans
    return plans


def _links_of_frontier(
    catalog: Catalog, snapshot: Snapshot, kept_rows: KeptRows, links: Spec, frontier: Frontier | None
) -> Op[list[Any]]:
    """Read the links of a tree or graph that start at the frontier, the values just reached, or with None all links.

    A frontier's rows go into `kept_rows`, so that the outer query need not fetch them again.
    """
    query = BoundQuery(links, [], gives_single_items=False, snapshot=snapshot)
    if not frontier:  # it reads the whole table, most of which is not worth keeping
        return (yield from rows(catalog, query))
    query = query._replace(params=[frontier.values], frontier=frontier, kept_rows=kept_rows)
    with kept_rows.collecting():
        return (yield from rows(catalog, query))


def _prefers_rival(catalog: Catalog, bound_query: BoundQuery, rival: RowByRowRival, snapshot: Snapshot) -> Op[bool]:
    """Measure whether looking each row up costs less than listing the subqueries' values."""
    # Nothing says how soon a scan would come upon rows that are in a list, so its limit is not counted on.
    limit = bound_query.limit if rival.stops_as_early else None
    lookups = LookupReader(catalog, snapshot, KEYS_IN_MEMORY)
    return is_cheaper_row_by_row(rival, Executor(lookups, bound_query.params, bound_query.offset, limit))


def with_results_of(
    catalog: Catalog,
    bound_query: BoundQuery,
    subqueries: Sequence[Subquery],
    snapshot: Snapshot,
    before_each: _SubqueryObserver | None = None,
) -> Op[BoundQuery]:
    """Run some of the query's uncorrelated subqueries, and return the query with their results in their places."""
    results, params, kept_rows = {}, list(bound_query.params), bound_query.kept_rows or KeptRows()
    for subquery in subqueries:
        is_exists = isinstance(subquery, Exists)
        spec = subquery.spec._replace(wants_only_count=True) if is_exists else subquery.spec
        limit = 1 if is_exists and subquery.limit is None else subquery.limit
        inner = BoundQuery(
            spec,
            bound_query.params,
            gives_single_items=True,
            offset=subquery.offset,
            limit=limit,
            snapshot=snapshot,
        )
        if before_each:
            yield from before_each(subquery, inner)
        if is_exists:
            results[subquery] = [True] if (yield from count(catalog, inner)) else []
        else:
            results[subquery] = yield from rows(catalog, inner)
        if isinstance(subquery, Reachable):
            results[subquery] = yield from fixpoint.reachable_values(
                subquery,
                results[subquery],
                partial(_links_of_frontier, catalog, snapshot, kept_rows),
                lambda table: count(catalog, BoundQuery(table, [], gives_single_items=True)),
            )
    spec = substituted(bound_query.spec, results, params)
    return bound_query._replace(spec=spec, params=params, snapshot=snapshot, kept_rows=kept_rows)


def plan_and_run_subqueries(
    catalog: Catalog, bound_query: BoundQuery, before_each: _SubqueryObserver | None = None
) -> Op[tuple[BoundQuery, PagedPlan, Snapshot]]:
    """Run the uncorrelated subqueries. Return the query with their results in it, its plan and its snapshot.

    Those results can leave other subqueries uncorrelated. `before_each` is shown each subquery before it is run.
    """
    plan = yield from cached_plan(catalog, bound_query)
    snapshot = bound_query.snapshot or Snapshot(catalog.server, plan.slots)
    while isinstance(plan, SubqueriesFirstPlan):
        if plan.rival and (yield from _prefers_rival(catalog, bound_query, plan.rival, snapshot)):
            bound_query = bound_query._replace(spec=plan.rival.spec, snapshot=snapshot)
            plan = yield from cached_plan(catalog, bound_query)
            continue
        bound_query = yield from with_results_of(catalog, bound_query, plan.subqueries, snapshot, before_each)
        plan = yield from cached_plan(catalog, bound_query)
    assert isinstance(plan, PagedPlan)
    if ranking.has_search(bound_query.params):
        wanted = bound_query.limit and bound_query.offset + bound_query.limit
        ranked = yield from ranking.with_rankings(catalog, bound_query.spec, bound_query.params, snapshot, wanted)
        bound_query = bound_query._replace(params=ranked)
    return bound_query, plan, snapshot


def _read_root(
    plan: PhysicalPlan, lookups: list[ShardLookup], execution: Execution, answer: ResultCollector
) -> Op[None]:
    """Read the plan's first table until there are enough results, and push its rows through the steps.

    There are four ways: by nearest vectors, by full-text relevance, in widening circles, or through the `lookups` as
    they are. The rows that sorts and groups have held back are then let through.
    """
    root, access, rows_needed = plan.root, plan.root.access, plan.results_needed(execution.rows_needed)
    counts_rows = answer.bound_query.spec.wants_only_count and not plan.groups_rows
    drops_rows_early = answer.streaming or counts_rows or plan.groups_rows or rows_needed or execution.most_held
    execution.keeps_results = not drops_rows_early
    rows_read = 0

    def push_page(rows: list[Any], _last: bool) -> Op[None]:
        """Send a page of the first table's rows through the steps."""
        nonlocal rows_read
        rows_read += len(rows)
        # A lone shard's index can jump over the offset's rows by their positions. They must not be skipped again.
        if access.ranked_parts and lookups and lookups[0].skipped:
            execution.skip(lookups[0].skipped)
            lookups[0].skipped = 0
        return execution.begin(root, plan.steps, root.filter_rows(execution.params, rows), take)

    def has_enough(lookup: ShardLookup) -> bool:
        """Tell whether the lookup can end: its other rows sort too late, or enough have been counted."""
        adjust_to_progress(plan, execution, lookup, rows_read)
        return execution.is_past_cutoff(lookup) if access.ordered_lookups else answer.count >= (rows_needed or 0)

    def take(rows: list[Any]) -> Op[None]:
        if answer.streaming:  # rows that have been given out cannot be taken back
            execution.lookups.allowance = None
        return answer.take(rows)

    if isinstance(plan, VectorSearchPlan):
        neighbours = yield from vectors.nearest(execution, plan)
        yield from execution.push(plan.steps, neighbours, answer.take)
    elif ranking.candidates_of(root, execution.params):
        yield from ranking.read_best_first(plan, lookups, execution, push_page)
    elif access.parts_within_radius:
        yield from _read_widening_circles(root, lookups, execution, push_page)
    else:
        may_stop = rows_needed and (access.ordered_lookups or counts_rows)
        old_versions = partial(execution.old_versions, root)
        yield from execution.lookups.read(
            root, lookups, old_versions, push_page, enough=has_enough if may_stop else None
        )
    execution.lookups.allowance = None  # what is left to do is the same for every plan
    yield from execution.finish(plan.steps, [()], answer.take)


def _read_widening_circles(
    root: ReadStep, lookups: list[ShardLookup], execution: Execution, take: RowConsumer
) -> Op[None]:
    """Read ever wider circles round a point, until one holds all the nearest rows that are needed.

    Once the sort has enough rows, `execution.cutoff[0]` is the distance of the last one that is needed.
    """
    assert root.access.parts_within_radius
    radius, old_versions = FIRST_RADIUS, partial(execution.old_versions, root)
    while True:
        yield from execution.lookups.read(root, lookups, old_versions, take, execution.seen_keys(root))
        farthest_needed = math.inf if execution.cutoff is NO_CUTOFF else execution.cutoff[0] or 0
        if min(farthest_needed, geo.HALF_WAY_ROUND) <= radius:
            return
        growth = 2.5 if execution.lookups.docs else 5  # faster while the circles are empty
        radius = min(farthest_needed, radius * growth)
        lookups = execution.tasks(root, root.access.parts_within_radius(execution.params, radius))


def _run_from_summary(plans: PagedPlan, execution: Execution, answer: ResultCollector) -> Op[PhysicalPlan | None]:
    """Run the plan from groups of its first table's rows. Return None if it must read the rows instead."""
    plan = plans.candidates[0]
    if not plan.root.summary:
        return None
    if any(other.root.source is not plan.root.source for other in plans.candidates):
        return None  # a plan that starts from another table may read less than all of this one's groups
    execution.from_summary = True  # unless ordinary rows are found to go with the groups
    rows = yield from summaries.fetch_all_groups(execution, plan.root)
    if rows is None:
        execution.from_summary = False
        return None
    for start in range(0, len(rows), BUDGET):
        yield from execution.begin(plan.root, plan.steps, rows[start : start + BUDGET], answer.take)
    yield from execution.finish(plan.steps, [()], answer.take)
    return plan


def _run_cheapest(
    plans: PagedPlan, execution: Execution, answer: ResultCollector, ceiling: Ceiling
) -> Op[PhysicalPlan | None]:
    """Run the candidate that is expected to read least, and return it. One that proves costlier gives way.

    The `Contest` measures the candidates, and may read one's first page as it does (`start`). A plan that reads more
    rows than its allowance raises PlanTooCostly. The result is None if they all give way to another form of the query.
    """
    counting = answer.bound_query.spec.wants_only_count
    contest, is_lone = Contest(plans.candidates, counting), len(plans.candidates) == 1
    execution.lookups.allowance = Allowance()
    start = yield from contest.measure(execution, few_rows=ceiling.rows if is_lone and plans.skip else None)
    plan = contest.best(start.plan if start else None)
    while not (yield from ceiling.is_passed(contest)):
        if not start or start.plan is not plan:
            yield from execution.start_again()
            answer.results, answer.count = [], 0
            start = Start(plan, first_lookups(plan, execution, counting))
        assert execution.lookups.allowance
        execution.lookups.allowance.rows = min(contest.allowance(plan), ceiling.rows)
        if is_lone and plans.skip and ceiling.rows == math.inf:  # nothing can take its place, so it may use screens
            execution.lookups.allowance = None
        for lookup in start.lookups:  # the contest has weighed their sizes already
            lookup.is_measured = not lookup.ordered
        try:
            yield from _read_root(plan, start.lookups, execution, answer)
        except PlanTooCostly as failure:
            contest.note_failure(plan, failure.cost)
            start, plan = None, contest.best()
        else:
            return plan
    yield from execution.start_again()
    answer.results, answer.count = [], 0
    return None


def _run_in_order(
    plan: OrderedScanPlan, execution: Execution, answer: ResultCollector, ceiling: Ceiling
) -> Op[PhysicalPlan | None]:
    """Run a lone candidate unmeasured, since no size tells how soon it will stop. Return None if it gives way."""
    execution.lookups.allowance = Allowance()
    execution.lookups.allowance.rows = ceiling.rows
    counting = answer.bound_query.spec.wants_only_count
    try:
        yield from _read_root(plan, first_lookups(plan, execution, counting), execution, answer)
    except PlanTooCostly as failure:
        yield from execution.start_again()
        answer.results, answer.count, execution.lookups.allowance = [], 0, None
        if (yield from ceiling.is_below(failure.cost)):
            return None
        yield from _read_root(plan, first_lookups(plan, execution, counting), execution, answer)
    return plan


def with_listed_values(bound_query: BoundQuery, plans: PagedPlan, execution: Execution) -> BoundQuery:
    """Return the query with the values that have been listed for the field which it leaves free."""
    assert plans.skip
    spec, params = bound_query.spec, bound_query.params
    spec = spec._replace(where=(among_listed(plans.skip.column, len(params)), *spec.where))
    return bound_query._replace(spec=spec, params=[*params, execution.listed_values], snapshot=execution.snapshot)


def run_best_candidate(plans: PagedPlan, execution: Execution, answer: ResultCollector) -> Op[PhysicalPlan | None]:
    """Run the best candidate to its end, and return it. Return None if the query is to be asked in its other form."""
    bound_query = answer.bound_query
    try:
        if bound_query.limit != 0 and (plan := (yield from _run_from_summary(plans, execution, answer))):
            return plan
        plan = plans.candidates[0]
        if bound_query.limit == 0:
            return plan
        skip = plans.skip if plans.skip and plans.skip.notes.take_turn() else None
        if skip and len(plans.candidates) == 1 and isinstance(plan, OrderedScanPlan):
            return (yield from _run_in_order(plan, execution, answer, Ceiling(plans, execution, skip)))
        if len(plans.candidates) > 1 or isinstance(plans, RewritablePlan) or skip:
            return (yield from _run_cheapest(plans, execution, answer, Ceiling(plans, execution, skip)))
        yield from _read_root(
            plan, first_lookups(plan, execution, bound_query.spec.wants_only_count), execution, answer
        )
    finally:
        for seen_keys in execution.seen.values():
            seen_keys.close()
    return plan


def _attempt(catalog: Catalog, answer: ResultCollector, may_sweep: bool) -> Op[list[Shard]]:
    """Run the query once from the start. Return the shards that have expired rows to clear away.

    With `may_sweep`, it raises ExpiredRowsInTheWay where such rows keep an index from answering.
    """
    tracing.note_model(answer.bound_query.spec.root.table.name)
    answer.results, answer.count = [], 0
    return (yield from _plan_and_run(catalog, answer.bound_query, answer, may_sweep)).shards_to_sweep


def _plan_and_run(
    catalog: Catalog, bound_query: BoundQuery, answer: ResultCollector, may_sweep: bool, skip: FieldSkip | None = None
) -> Op[Snapshot]:
    """Run the query and hand its results to `answer`. Return the snapshot that it has read.

    If every candidate proves too costly, the query is run in its plan's other form. A ListingFallbackPlan first runs
    subqueries that list the values to look up. A SegmentsFallbackPlan has queries whose results follow each other.
    A FieldSkip lists the values of an index's field that the query leaves free, so that the next field can serve it.
    `skip` is the one whose values the query has just been given.
    """
    bound_query, plans, snapshot = yield from plan_and_run_subqueries(catalog, bound_query)
    lookups = LookupReader(catalog, snapshot, _KEYS_IN_MEMORY_WHEN_STREAMING if answer.streaming else KEYS_IN_MEMORY)
    execution = Executor(lookups, bound_query.params, bound_query.offset, bound_query.limit)
    execution.most_held = bound_query.most_held
    lookups.frontier, lookups.kept_rows = bound_query.frontier, bound_query.kept_rows or lookups.kept_rows
    execution.may_sweep = may_sweep and not answer.streaming
    finished = yield from run_best_candidate(plans, execution, answer)
    if skip:
        skipping.note_outcome(skip, finished)
    if finished:
        return snapshot
    if plans.skip:
        listed = with_listed_values(bound_query, plans, execution)
        return (yield from _plan_and_run(catalog, listed, answer, may_sweep, plans.skip))
    if isinstance(plans, ListingFallbackPlan):
        listed = yield from with_results_of(catalog, bound_query._replace(spec=plans.spec), plans.subqueries, snapshot)
        return (yield from _plan_and_run(catalog, listed, answer, may_sweep))
    assert isinstance(plans, SegmentsFallbackPlan)
    results: list[Any] = []
    for spec in plans.segments:
        missing = execution.rows_needed and execution.rows_needed - len(results)
        if missing != 0:
            segment = bound_query._replace(spec=spec, offset=0, limit=missing, shape=None, snapshot=snapshot)
            results += yield from rows(catalog, segment)
    if page := results[bound_query.offset :]:
        yield from answer.take(page)
    return snapshot


def _run_with_retries(catalog: Catalog, bound_query: BoundQuery, streaming: bool) -> Op[ResultCollector]:
    """Run the query page by page, starting again if a table has changed or expired rows were in the way."""
    answer, sweeps = ResultCollector(bound_query, streaming), 0
    if bound_query.snapshot:
        yield from _attempt(catalog, answer, may_sweep=False)
        return answer
    while True:
        may_sweep = sweeps < _SWEEPS and time.monotonic() >= catalog.sweep_after
        attempt = partial(_attempt, catalog, answer, may_sweep)
        try:
            due = yield from catalog.with_retries(attempt, answer.has_given_rows)
        except summaries.ExpiredRowsInTheWay as obstacle:
            yield from expiry.sweep(catalog, obstacle.shards)
            sweeps += 1
        else:
            if due or catalog.next_expiry_by_table:
                yield from expiry.sweep(catalog, due)
            return answer


def at_one_instant(catalog: Catalog, tables: Sequence[Table], read: Callable[[Snapshot], Op[T]]) -> Op[T]:
    """Call `read` with one snapshot for all its queries of these tables. Start over if a table's layout changes."""

    def attempt() -> Op[tuple[T, list[Shard]]]:
        stores = yield from catalog.bind_all(tables)
        snapshot = Snapshot(catalog.server, shards_by_slot(stores.values()))
        return (yield from read(snapshot)), snapshot.shards_to_sweep

    result, due = yield from catalog.with_retries(attempt)
    yield from expiry.sweep(catalog, due)
    return result


def plan_without_snapshot(catalog: Catalog, bound_query: BoundQuery) -> Op[QueryPlan | None]:
    """Return the query's plan, or None if it shares a snapshot or is a search, and so cannot take a shortcut."""
    if bound_query.snapshot or ranking.has_search(bound_query.params):
        return None
    tracing.note_model(bound_query.spec.root.table.name)
    cached: QueryPlan | None = catalog.caches.of(_PLANS).get((bound_query.spec, bound_query.gives_single_items))
    return cached or (yield from catalog.with_retries(partial(cached_plan, catalog, bound_query)))


def rows(catalog: Catalog, bound_query: BoundQuery) -> Op[list[Any]]:
    """Return all of the query's results, from one script where the plan allows."""
    plan = yield from plan_without_snapshot(catalog, bound_query)
    # After its rows have proved too many for one script, a plan is passed over for some runs.
    if isinstance(plan, SinglePagePlan) and plan.notes.runs_to_skip:
        plan = plan.plan_to_try()
    if isinstance(plan, SinglePagePlan):
        try:
            results = yield from one_trip.page(catalog, plan, bound_query.params, bound_query.offset, bound_query.limit)
        except ValueNotGiven:  # running the whole plan gives the row its value
            results = None
        if results is not None:
            plan.notes.last_pause = 0
            return bound_query.shape(results) if bound_query.shape and results else results
        plan.notes.note_miss()
    return (yield from _run_with_retries(catalog, bound_query, streaming=False)).results


def stream(catalog: Catalog, bound_query: BoundQuery) -> Op[Any]:
    """Run the query, emitting its results a batch at a time."""
    return _run_with_retries(catalog, bound_query, streaming=True)


def count(catalog: Catalog, bound_query: BoundQuery) -> Op[int]:
    """Return the number of results within the query's offset and limit, from an index where possible."""
    plans, total = (yield from plan_without_snapshot(catalog, bound_query)), None
    if isinstance(plans, IndexCountPlan):
        any_row = bound_query.limit == 1 and not bound_query.offset
        total = yield from one_trip.count(catalog, plans, bound_query.params, any_row, takes_foreign_rows=True)
    elif not bound_query.snapshot and counting.is_lone_search(bound_query.spec):
        total = yield from catalog.with_retries(
            partial(counting.count_in_index, catalog, bound_query.spec, bound_query.params)
        )
    if total is None:
        total = (yield from _run_with_retries(catalog, bound_query, streaming=False)).count
    total = max(0, total - bound_query.offset)
    return total if bound_query.limit is None else min(total, bound_query.limit)
