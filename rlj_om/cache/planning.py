"""Plans a query over cached tables, and weighs that plan against the server's."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from rlj_om.backends.store import Store
from rlj_om.cache.memory_store import MemoryStore, ModelParser, SharedFieldsParser
from rlj_om.expr.nodes import NearestClause, Spec, walk
from rlj_om.plan import access
from rlj_om.plan.costs import reading_steps
from rlj_om.plan.planner import plan_query
from rlj_om.plan.plans import IndexCountPlan, PagedPlan, PhysicalPlan, QueryPlan, SinglePagePlan
from rlj_om.plan.steps import JoinStep, NestedLeftJoinStep, ProjectStep, ReadStep
from rlj_om.schema.tables.table import Column, Table

_ROWS_PER_ROUND_TRIP = 2000  # going through this many rows in memory takes about as long as a small query


class MemoryPlan(NamedTuple):
    """The ways to answer a query from memory, and what they are to be weighed by."""

    candidates: list[PagedPlan]  # each has one start. There are none if only the server can answer
    scanned: list[Table]  # those that the first candidate reads whole
    server_scans: bool  # the server, too, has no better way than to read a whole table
    shortcut: SinglePagePlan | None = None  # if it is one lookup, or a row and its children

    def is_cheaper(self, rows_of: Callable[[Table], int]) -> bool:
        """Tell whether reading from memory should cost less than the server's plan, given the tables' sizes."""
        if not self.candidates:
            return False
        return self.server_scans or not self.scanned or sum(map(rows_of, self.scanned)) <= _ROWS_PER_ROUND_TRIP


def _reads_whole_table(step: ReadStep) -> bool:
    is_looked_up = isinstance(step, JoinStep) and step.method != "load"
    return step.access.rank == access.ALL and not (is_looked_up or step.access.ranked_parts)


def plan_in_memory(spec: Spec, bare: bool, stores: Mapping[Table, Store], on_server: QueryPlan) -> MemoryPlan:
    """Plan a query again, with each cached table's copy in place of its store."""
    if not isinstance(on_server, PagedPlan) or any(isinstance(item, NearestClause) for item in walk(spec)):
        return MemoryPlan(candidates=[], scanned=[], server_scans=False)
    roots = [plan.root for plan in on_server.candidates]
    is_answered_by_index = isinstance(on_server, IndexCountPlan) or bool(roots[0].summary)
    server_scans = all(map(_reads_whole_table, roots)) and not is_answered_by_index
    if not (server_scans or all(table.cache for table in stores)):
        # The script that reads the other tables' few rows also brings their matches.
        return MemoryPlan(candidates=[], scanned=[], server_scans=False)
    in_memory = {table: MemoryStore(store, table) if table.cache else store for table, store in stores.items()}
    plan = plan_query(spec, in_memory, bare)
    assert isinstance(plan, PagedPlan)
    first = plan.candidates[0]
    scanned = [step.source.table for step in reading_steps([first.root, *first.steps]) if _reads_whole_table(step)]
    rivals = [other for other in plan.candidates[1:] if first.root.store.is_in_memory and other.root.store.is_in_memory]
    is_one_lookup = not (scanned or rivals) and all(table.cache for table in stores)
    shortcut = plan if isinstance(plan, SinglePagePlan) and is_one_lookup else None
    candidates = [each if shortcut else _with_models_built_last(each, spec, bare) for each in (first, *rivals)]
    return MemoryPlan([PagedPlan(plan.slots, [each]) for each in candidates], scanned, server_scans, shortcut)


def _with_models_built_last(plan: PhysicalPlan, spec: Spec, bare: bool) -> PhysicalPlan:
    """Have the first table's shared rows go through the steps, and build models only of those that come out.

    That needs the steps to read only shared fields. A plan that can repeat a row is left alone, since the repeats of a
    row share one model.
    """
    root, parser = plan.root, plan.root.parse
    repeats_rows = any(
        isinstance(step, NestedLeftJoinStep) or (isinstance(step, JoinStep) and not step.is_to_one)
        for step in plan.steps
    )
    if (
        not isinstance(parser, ModelParser)
        or spec.includes
        or repeats_rows
        or not (plan.may_drop_rows or spec.has_limit_or_offset)
    ):
        return plan
    assert isinstance(root.store, MemoryStore)
    used = {
        name for item in walk(spec) if isinstance(item, Column) and item.source is root.source for name in item.fields
    }
    places = [place for place, item in enumerate(spec.select) if item is root.source]
    if len(places) != 1 or not root.store.shareable >= {*used, *root.source.table.key.names}:
        return plan
    [place] = places

    def build_models(results: list[Any]) -> list[Any]:
        if bare:
            return parser.in_place_of_shared(results)
        columns: list[Any] = list(zip(*results, strict=True))
        columns[place] = parser.in_place_of_shared(list(columns[place]))
        return list(zip(*columns, strict=True))

    root = replace(root, parse=SharedFieldsParser(parser))
    return replace(plan, root=root, steps=[*plan.steps, ProjectStep(results=lambda _: build_models)])
