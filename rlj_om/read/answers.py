"""Answering a query: planning it, driving its root lookup, and shaping the result."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from rlj_om.backends.lookups import Part
from rlj_om.backends.pages import ValueNotGiven
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog.caches import CacheKind
from rlj_om.catalog.tables import MOST_CACHED, Catalog
from rlj_om.expr import wording
from rlj_om.expr.compile import Params
from rlj_om.expr.nodes import Exists, Spec, Subquery, walk
from rlj_om.plan import steps
from rlj_om.plan.access import FIRST_RADIUS
from rlj_om.plan.planner import plan_query, shards_by_slot
from rlj_om.plan.resolve import tables_in
from rlj_om.plan.steps import PhysicalPlan, QueryPlan, ReadStep
from rlj_om.plan.subqueries import substituted
from rlj_om.read import one_trip, summaries, vectors
from rlj_om.read.execution import NO_CUTOFF, Execution
from rlj_om.read.executor import Executor, TimingExecutor
from rlj_om.read.lookup import LookupReader, ShardLookup
from rlj_om.read.snapshot import BUDGET, Snapshot
from rlj_om.schema.tables.table import Column, Table
from rlj_om.schema.values import geo
from rlj_om.wire import tracing
from rlj_om.wire.effects import Emit, Op
from rlj_om.write import expiry, late_values

# How many keys a lookup remembers in memory, before it uses a temporary file.
_KEYS_IN_MEMORY_WHEN_STREAMING, _KEYS_IN_MEMORY = 150_000, 3_000_000
_SWEEPS = 3  # of expired rows that keep an index from answering, before the rows are read instead
_FIRST_PAGE = 100  # rows, where a few results will do but some rows give none

_PLANS = CacheKind[tuple[Spec, bool], QueryPlan]()  # by query, and whether its results are single items


class BoundQuery(NamedTuple):
    spec: Spec  # resolved
    params: Params
    bare: bool  # results are single items, not tuples
    offset: int = 0
    limit: int | None = None
    shape: Callable[[list[Any]], list[Any]] | None = None  # turns results into what the user asked for
    snapshot: Snapshot | None = None  # an instant that it shares with other queries; see `at_one_instant`
    most_held: int | None = None  # rows in any one sort, grouping or join; more raise TooManyRows


class _ResultCollector:
    """Takes the results that leave a plan's last step."""

    def __init__(self, bound_query: BoundQuery, streaming: bool) -> None:
        self.bound_query = bound_query
        self.streaming = streaming
        self.results: list[Any] = []
        self.count = 0

    def has_given_rows(self) -> bool:
        return self.streaming and self.count > 0

    def take(self, rows: list[Any]) -> Op[None]:
        self.count += len(rows)
        if not self.bound_query.spec.counting:
            results = self.bound_query.shape(rows) if self.bound_query.shape else rows
            if self.streaming:
                yield Emit(results)
            else:
                self.results += results


def _complete_indexes(catalog: Catalog, spec: Spec, stores: Mapping[Table, Store]) -> Op[bool]:
    """Gives rows the values that they lack in the query's indexed fields. Returns whether each run must do so."""
    columns = [item for item in walk(spec) if isinstance(item, Column)]
    is_needed = False
    for table, store in stores.items():
        used = {name for column in columns if column.source.table is table for name in column.fields}
        for field in late_values.indexed_too_early(store, table, used):
            yield from late_values.complete_index(catalog, store, table, field)
            is_needed = True
    return is_needed


def _cached_plan(catalog: Catalog, bound_query: BoundQuery) -> Op[QueryPlan]:
    cache, key = catalog.caches.of(_PLANS), (bound_query.spec, bound_query.bare)
    plans: QueryPlan | None = cache.get(key)
    if plans is None:
        stores = yield from catalog.bind_all(tables_in(bound_query.spec))
        if catalog.caches.size() > MOST_CACHED:
            catalog.caches.clear()
        plans = plan_query(bound_query.spec, stores, bound_query.bare)
        if not (yield from _complete_indexes(catalog, bound_query.spec, stores)):
            cache[key] = plans
    if bound_query.snapshot:
        bound_query.snapshot.check_covers(plans.slots)
    return plans


def _plan_and_run_subqueries(
    catalog: Catalog, bound_query: BoundQuery, first: Callable[[Subquery, BoundQuery], Op[None]] | None = None
) -> Op[tuple[BoundQuery, QueryPlan, Snapshot]]:
    """The question with its uncorrelated subqueries' results in it, its plans and its instant.

    Those results can leave other subqueries uncorrelated. `first` is shown each one before it is run.
    """
    plans = yield from _cached_plan(catalog, bound_query)
    snapshot = bound_query.snapshot or Snapshot(catalog.server, plans.slots)
    while plans.first:
        results, params = {}, list(bound_query.params)
        for query in plans.first:
            exists = isinstance(query, Exists)
            spec = query.spec._replace(counting=True) if exists else query.spec
            inner = BoundQuery(spec, bound_query.params, True, query.offset, query.limit, None, snapshot)
            yield from first(query, inner) if first else ()
            results[query] = (
                [True] * (yield from count(catalog, inner)) if exists else (yield from rows(catalog, inner))
            )
        spec = substituted(bound_query.spec, results, params)
        bound_query = bound_query._replace(spec=spec, params=params, snapshot=snapshot)
        plans = yield from _cached_plan(catalog, bound_query)
    return bound_query, plans, snapshot


def _root_parts(root: ReadStep, execution: Execution) -> list[Part]:
    if root.access.ranked_parts and not execution.snapshot.watched:
        limit = None if execution.rows_needed is None else execution.rows_needed - execution.offset
        parts = root.access.ranked_parts(
            execution.params, execution.offset, limit, len(root.shards(execution.params)) == 1
        )
        if parts is not None:
            return parts
    return root.access.parts(execution.params)


def _choose_plan(
    plans: QueryPlan, execution: Execution, counting: bool, **options: Any
) -> Op[tuple[PhysicalPlan, list[ShardLookup]]]:
    """The plan to run, and its root's tasks. Choosing among several costs no round trip of its own."""
    starts, rows_needed = [], execution.rows_needed
    for plan in plans.candidates:
        tasks = execution.tasks(plan.root, _root_parts(plan.root, execution))
        if rows_needed and (plan.ordered or (counting and not plan.grouped)):
            for task in tasks:
                task.most = min(max(rows_needed + 1, _FIRST_PAGE if counting and plan.filtered else 0), task.most)
        starts.append((plan, tasks))
    if len(starts) == 1:
        return starts[0]
    programs = [execution.lookups.next_program(plan.root, task) for plan, [task] in starts]
    for program, plan in zip(programs, plans.candidates, strict=True):
        if plan.ordered:
            program.wanted = rows_needed or 1e18
    request = yield from execution.snapshot.send(starts[0][1][0].shard.slot, programs, ahead=False, **options)
    reply = yield from execution.snapshot.receive(request)
    plan, [task] = starts[reply.chosen - 1]
    execution.lookups.store_reply(plan.root, task, reply)
    return plan, [task]


def _read_root(
    plan: PhysicalPlan, tasks: list[ShardLookup], execution: Execution, answer: _ResultCollector
) -> Op[None]:
    root, access, rows_needed = plan.root, plan.root.access, execution.rows_needed
    counting = answer.bound_query.spec.counting and not plan.grouped
    execution.keeps_results = not (answer.streaming or counting or plan.grouped or rows_needed or execution.most_held)

    def take(rows: list[Any], _last: bool) -> Op[None]:
        if access.ranked_parts and tasks and tasks[0].skipped:
            execution.skip(tasks[0].skipped)
            tasks[0].skipped = 0
        return execution.begin(root, plan.steps, root.filter_rows(execution.params, rows), answer.take)

    def old_versions() -> list[Any]:
        return execution.old_versions(root)

    def enough(task: ShardLookup) -> bool:
        if access.is_past:
            return execution.cutoff is not NO_CUTOFF and access.is_past(execution.cutoff, task.parts)
        return answer.count >= (rows_needed or 0)

    if plan.nearest:
        yield from execution.push(plan.steps, (yield from vectors.nearest(execution, plan)), answer.take)
    elif access.circle:
        radius = FIRST_RADIUS
        while True:
            yield from execution.lookups.read(root, tasks, old_versions, take, execution.seen_keys(root))
            farthest = math.inf if execution.cutoff is NO_CUTOFF else execution.cutoff[0] or 0  # of the nearest so far
            if min(farthest, geo.HALF_WAY_ROUND) <= radius:
                break
            radius = min(farthest, radius * (2.5 if execution.lookups.docs else 5))
            tasks = execution.tasks(root, access.circle(execution.params, radius))
    else:
        may_stop = rows_needed and (access.is_past or counting)
        yield from execution.lookups.read(root, tasks, old_versions, take, None, enough if may_stop else None)
    yield from execution.finish(plan.steps, [()], answer.take)


def _run_from_summary(plans: QueryPlan, execution: Execution, answer: _ResultCollector) -> Op[PhysicalPlan | None]:
    """Runs the plan from groups of its first table's rows, if it has no better start and the indexes give them."""
    plan = plans.candidates[0]
    if not plan.root.summary:
        return None
    if any(other.root.source is not plan.root.source for other in plans.candidates):
        return None
    rows = yield from summaries.fetch_all_groups(execution, plan.root)
    if rows is None:
        return None
    execution.from_summary = True
    for start in range(0, len(rows), BUDGET):
        yield from execution.begin(plan.root, plan.steps, rows[start : start + BUDGET], answer.take)
    yield from execution.finish(plan.steps, [()], answer.take)
    return plan


def _run(plans: QueryPlan, execution: Execution, answer: _ResultCollector) -> Op[PhysicalPlan]:
    bound_query = answer.bound_query
    try:
        if bound_query.limit != 0 and (plan := (yield from _run_from_summary(plans, execution, answer))):
            return plan
        plan, tasks = yield from _choose_plan(plans, execution, bound_query.spec.counting)
        if bound_query.limit != 0:
            yield from _read_root(plan, tasks, execution, answer)
    finally:
        for seen_keys in execution.seen.values():
            seen_keys.close()
    return plan


def _attempt(catalog: Catalog, answer: _ResultCollector, may_sweep: bool) -> Op[list[Shard]]:
    """Returns the shards with expired rows to clear away."""
    tracing.note_model(answer.bound_query.spec.root.table.name)
    answer.results, answer.count = [], 0
    bound_query, plans, snapshot = yield from _plan_and_run_subqueries(catalog, answer.bound_query)
    lookups = LookupReader(catalog, snapshot, _KEYS_IN_MEMORY_WHEN_STREAMING if answer.streaming else _KEYS_IN_MEMORY)
    execution = Executor(lookups, bound_query.params, bound_query.offset, bound_query.limit)
    execution.most_held = bound_query.most_held
    execution.may_sweep = may_sweep and not answer.streaming
    yield from _run(plans, execution, answer)
    return snapshot.due


def _run_with_retries(catalog: Catalog, bound_query: BoundQuery, streaming: bool) -> Op[_ResultCollector]:
    answer, sweeps = _ResultCollector(bound_query, streaming), 0
    if bound_query.snapshot:
        yield from _attempt(catalog, answer, may_sweep=False)
        return answer
    while True:
        attempt = partial(_attempt, catalog, answer, sweeps < _SWEEPS and time.monotonic() >= catalog.sweep_after)
        try:
            due = yield from catalog.with_retries(attempt, answer.has_given_rows)
        except summaries.ExpiredRowsInTheWay as obstacle:
            yield from expiry.sweep(catalog, obstacle.shards)
            sweeps += 1
        else:
            if due or catalog.expiring:
                yield from expiry.sweep(catalog, due)
            return answer


def at_one_instant(catalog: Catalog, tables: Sequence[Table], read: Callable[[Snapshot], Op[None]]) -> Op[None]:
    """Runs `read`, whose queries of these tables all take its snapshot. It starts over if a table's layout changes."""

    def attempt() -> Op[list[Shard]]:
        stores = yield from catalog.bind_all(tables)
        snapshot = Snapshot(catalog.server, shards_by_slot(stores.values()))
        yield from read(snapshot)
        return snapshot.due

    yield from expiry.sweep(catalog, (yield from catalog.with_retries(attempt)))


def plan_without_snapshot(catalog: Catalog, bound_query: BoundQuery) -> Op[QueryPlan | None]:
    """Those of a question that shares no instant, and so may be answered by one short script."""
    if bound_query.snapshot:
        return None
    tracing.note_model(bound_query.spec.root.table.name)
    cached: QueryPlan | None = catalog.caches.of(_PLANS).get((bound_query.spec, bound_query.bare))
    return cached or (yield from catalog.with_retries(partial(_cached_plan, catalog, bound_query)))


def rows(catalog: Catalog, bound_query: BoundQuery) -> Op[list[Any]]:
    plans = yield from plan_without_snapshot(catalog, bound_query)
    if plans and plans.brief:
        try:
            results = yield from one_trip.page(
                catalog, plans, bound_query.params, bound_query.offset, bound_query.limit
            )
        except ValueNotGiven:  # running the whole plan gives the row its value
            results = None
        if results is not None:
            return bound_query.shape(results) if bound_query.shape and results else results
        if (fallback := plans.fallback) and catalog.caches.of(_PLANS).get(
            key := (bound_query.spec, bound_query.bare)
        ) is plans:
            catalog.caches.of(_PLANS)[key] = fallback
    return (yield from _run_with_retries(catalog, bound_query, streaming=False)).results


def stream(catalog: Catalog, bound_query: BoundQuery) -> Op[Any]:
    return _run_with_retries(catalog, bound_query, streaming=True)


def count(catalog: Catalog, bound_query: BoundQuery) -> Op[int]:
    plans, total = (yield from plan_without_snapshot(catalog, bound_query)), None
    if plans and plans.counter:
        any_row = bound_query.limit == 1 and not bound_query.offset
        total = yield from one_trip.count(catalog, plans, bound_query.params, any_row)
    if total is None:
        total = (yield from _run_with_retries(catalog, bound_query, streaming=False)).count
    total = max(0, total - bound_query.offset)
    return total if bound_query.limit is None else min(total, bound_query.limit)


def _explain_lines(catalog: Catalog, bound_query: BoundQuery, analyze: bool) -> Op[list[str]]:
    lines: list[str] = []

    def describe(query: Subquery, inner: BoundQuery) -> Op[None]:
        own = yield from _explain_lines(catalog, inner, analyze)
        lines.extend([f"First work out {wording.term(query)}", *(f"  {line}" for line in own)])

    bound_query, plans, snapshot = yield from _plan_and_run_subqueries(catalog, bound_query, describe)
    execution = TimingExecutor(
        LookupReader(catalog, snapshot, _KEYS_IN_MEMORY), bound_query.params, bound_query.offset, bound_query.limit
    )
    if not analyze:
        plan, _ = yield from _choose_plan(plans, execution, bound_query.spec.counting, budget=0)
        return lines + steps.explain(plans, plan)
    plan = yield from _run(plans, execution, answer := _ResultCollector(bound_query, streaming=False))
    total = execution.stop(answer.count)
    return [*lines, *steps.explain(plans, plan, execution.note), f"In all{total}"]


def explain(catalog: Catalog, bound_query: BoundQuery, analyze: bool = False) -> Op[str]:
    def attempt() -> Op[list[str]]:
        catalog.forget()  # to describe the indexes as they are now
        return _explain_lines(catalog, bound_query, analyze)

    explaining = (
        _explain_lines(catalog, bound_query, analyze) if bound_query.snapshot else catalog.with_retries(attempt)
    )
    return "\n".join((yield from explaining))
