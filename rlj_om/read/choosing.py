"""Chooses among a query's candidate plans by their costs, and says how much the chosen one may read.

An `Op[T]` is a generator that yields its I/O for a sync or async driver to do, and returns a T. If a snapshot
`is_in_transaction`, the commit must repeat each lookup.

A plan's root is the step that reads its first table, through an `access` path. A path may have `ordered_lookups`, which
give rows in the query's order, and `ranked_parts`, which picks just a page's rows by their ranks. `candidates_of` gives
a full-text search's best rows, if the root has one. Costs are in rows read.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rlj_om.backends.lookups import Part
from rlj_om.plan.costs import CHOSEN_KEY_COST, Estimate, Sizes, looks_at_every_key, reading_steps
from rlj_om.plan.plans import (
    FieldSkip,
    GroupsFallbackPlan,
    ListingFallbackPlan,
    OrderedScanPlan,
    PagedPlan,
    PhysicalPlan,
    RowByRowRival,
    SegmentsFallbackPlan,
)
from rlj_om.plan.steps import ReadStep, SortStep
from rlj_om.read import skipping, summaries
from rlj_om.read.allowance import FIRST_PAGE, TRIAL_ROWS, next_page_size, rows_for_missing_results
from rlj_om.read.execution import Execution
from rlj_om.read.executor import Executor
from rlj_om.read.lookup import ShardLookup
from rlj_om.read.measuring import Measuring
from rlj_om.read.text.ranking import candidates_of
from rlj_om.scripts.read_protocol import ReadProgram
from rlj_om.wire.effects import Op

_ROWS_FOR_A_RESULT = 8  # that a plan may read before another form of its query is worth its round trips
_ROWS_FOR_A_GROUP = 32  # that could be read and tested in the time that it takes to look its picked rows up


def _may_read_in_order(plan: PhysicalPlan, execution: Execution) -> bool:
    """Tell whether the root's ordered lookups may be used. A commit could not repeat one that chooses among keys."""
    return not (plan.root.access.chooses_keys and execution.snapshot.is_in_transaction)


def stops_early(plan: PhysicalPlan, execution: Execution, counting: bool) -> bool:
    """Tell whether the plan's root is read only until there are enough results."""
    is_read_in_order = isinstance(plan, OrderedScanPlan) and _may_read_in_order(plan, execution)
    return is_read_in_order or (counting and not plan.groups_rows)


def _may_skip_offset(root: ReadStep, execution: Execution) -> bool:
    """Tell whether an index's ranks can show where the offset's rows end."""
    snapshot, params = execution.snapshot, execution.params
    is_one_shard = len(root.shards(params)) == 1
    return (
        execution.offset > 0
        and is_one_shard
        and snapshot.may_pass_over_rows
        and not snapshot.has_replaced_rows(root, params)
    )


def _ranked_parts(root: ReadStep, execution: Execution, may_skip_offset: bool) -> list[Part] | None:
    """Return the lookup that picks the needed rows by their ranks in an index, or None if that cannot be done.

    With `may_skip_offset` it starts at the page, and otherwise it also takes the rows before that. In a transaction it
    takes spare rows at both ends, since the index does not have the changed rows as the transaction sees them. Those
    are the rows that it has written, and those that others have changed since its instant.
    """
    assert root.access.ranked_parts
    snapshot, shards = execution.snapshot, root.shards(execution.params)
    changed_rows = 0  # in the shard that has the most
    if snapshot.is_in_transaction:
        changed = [keys for shard in shards if (keys := snapshot.changed_keys(shard)) is not None]
        if len(changed) < len(shards):  # a shard has too many to list
            return None
        changed_rows = max(map(len, changed), default=0)
    # Each changed row may sort before the page, which then starts earlier in the index.
    offset = max(execution.offset - changed_rows, 0) if may_skip_offset else execution.offset
    limit = None if execution.rows_needed is None else execution.rows_needed - offset
    parts = root.access.ranked_parts(execution.params, offset, limit, may_skip_offset)
    # The index has the stored versions of those rows, and each of them may take a place.
    return [{**part, "take": part["take"] + changed_rows} for part in parts] if parts and changed_rows else parts


def first_lookups(plan: PhysicalPlan, execution: Execution, counting: bool) -> list[ShardLookup]:
    """Return the lookups of the plan's root, with a small first page where a few rows may be enough."""
    root, path, params = plan.root, plan.root.access, execution.params
    shards = root.shards(params)
    ordered = path.ordered_lookups(params) if path.ordered_lookups and _may_read_in_order(plan, execution) else []
    ranked = None
    if candidates := candidates_of(root, params):
        ranked = candidates.first.parts
    elif path.ranked_parts:
        may_skip_offset = _may_skip_offset(root, execution)
        if may_skip_offset or not (execution.snapshot.is_in_transaction and ordered):
            ranked = _ranked_parts(root, execution, may_skip_offset)
    if ranked is not None:
        lookups = execution.tasks(root, ranked)
        if len(ordered) == 1 and ordered[0].is_past:  # it is read in order if the ranks fail
            for lookup in lookups:
                lookup.ordered = ordered[0]
    elif ordered:
        lookups = [execution.lookups.ordered_task(root, shard, each) for shard in shards for each in ordered]
    else:
        lookups = execution.tasks(root, path.parts(params))
    needed = plan.results_needed(execution.rows_needed)
    if needed and stops_early(plan, execution, counting):
        page_size = max(needed + 1, FIRST_PAGE if counting and plan.may_drop_rows else 0)
        if path.chooses_keys and not set(root.conditions) <= set(path.serves):
            page_size = max(page_size, TRIAL_ROWS)  # so that a value's few rows take one round trip, whichever pass
        for lookup in lookups:
            lookup.most = min(page_size, lookup.most)
    return lookups


def adjust_to_progress(plan: PhysicalPlan, execution: Execution, lookup: ShardLookup, rows_read: int) -> None:
    """Keep an ordered read's next page to the rows that should fill the limit, at the rate of its results so far.

    A plan that has half of its results is also allowed more rows, since another would have to start from nothing.
    """
    sorts = [step for step in plan.steps if isinstance(step, SortStep) and step.paged]
    results = len(execution.state_by_step.get(sorts[0], ())) if sorts else 0
    missing = (execution.rows_needed or 0) - results
    if results and missing > 0:
        likely_rows = rows_for_missing_results(missing, results, rows_read)
        lookup.most = min(lookup.most, next_page_size(likely_rows, rows_read))
        if results >= missing and execution.lookups.allowance:
            execution.lookups.allowance.extend()


class Start(NamedTuple):
    """A plan to run, with its root's lookups."""

    plan: PhysicalPlan
    lookups: list[ShardLookup]


class Contest:
    """The candidate plans of one run of a query, and what each is now believed to cost."""

    def __init__(self, candidates: Sequence[PhysicalPlan], counting: bool) -> None:
        self._candidates, self._counting = candidates, counting
        self.estimates: dict[PhysicalPlan, Estimate] = {}
        self._costs: dict[PhysicalPlan, float] = {}
        self._small_starts: list[PhysicalPlan] = []  # those that are cheap to try, and have not been
        self._tries_left = len(candidates)

    def measure(
        self, execution: Execution, reads_first_page: bool = True, few_rows: float | None = None
    ) -> Op[Start | None]:
        """Estimate every candidate. Return the start whose first page the server has read meanwhile, if any.

        The script that measures also reads from the likeliest start, so a small query is still one round trip.
        `few_rows` says how small, where no other plan could be better for so few.
        """
        params, measuring = execution.params, Measuring(execution.snapshot)
        stores = {step.store for plan in self._candidates for step in reading_steps([plan.root, *plan.steps])}
        tables = {store: [measuring.add(shard, None) for shard in store.shards] for store in stores}
        roots, offers = {}, []
        for plan in self._candidates:
            roots[plan.root] = measuring.add_root(plan.root, params)
            may_begin = reads_first_page and not plan.root.access.handicap  # the script knows nothing of handicaps
            lookups = first_lookups(plan, execution, self._counting) if may_begin else []
            if len(lookups) == 1 and len(execution.snapshot.slots) == 1:
                offers.append((Start(plan, lookups), self._program(execution, plan, lookups[0], roots[plan.root][0])))
                offers[-1][1].few_rows = few_rows
        reply = yield from measuring.run([program for _, program in offers])
        sizes = Sizes(
            {store: sum(map(measuring.size, numbers)) for store, numbers in tables.items()},
            {root: sum(map(measuring.size, numbers)) for root, numbers in roots.items()},
        )
        for plan in self._candidates:
            may_stop = stops_early(plan, execution, self._counting) or bool(candidates_of(plan.root, params))
            self.estimates[plan] = Estimate(
                plan, sizes, execution.rows_needed, may_stop, execution.snapshot.may_pass_over_rows
            )
            self._costs[plan] = self.estimates[plan].cost
            plan.root.cost_per_row = max(self._costs[plan], 1) / max(sizes.roots[plan.root], 1)
        self._small_starts = [plan for plan in self._candidates if sizes.roots[plan.root] <= TRIAL_ROWS]
        if not (reply and reply.chosen and offers):
            return None
        begun, _ = offers[reply.chosen - 1]
        execution.lookups.store_reply(begun.plan.root, begun.lookups[0], reply)
        return begun

    def _program(self, execution: Execution, plan: PhysicalPlan, lookup: ShardLookup, measurement: int) -> ReadProgram:
        """Return the script's request for a plan's first page, with the number of its root's measurement."""
        program = execution.lookups.next_program(plan.root, lookup)
        program.measurement, program.most_matches = measurement + 1, TRIAL_ROWS
        program.cost_per_row = plan.root.cost_per_row
        if lookup.ordered and looks_at_every_key(plan.root):
            program.cost_per_row = CHOSEN_KEY_COST
        elif stops_early(plan, execution, counting=False) or candidates_of(plan.root, execution.params):
            program.wanted = plan.results_needed(execution.rows_needed) or 1e18
        return program

    def best(self, begun: PhysicalPlan | None = None) -> PhysicalPlan:
        """Return the plan to run next. One that has `begun` is kept unless it is clearly worse."""
        cheapest = min(self._costs, key=self._costs.__getitem__)
        if self._costs[cheapest] > 3 * TRIAL_ROWS and self._small_starts:
            # The matches of a few rows may be far fewer than the average, and it costs little to find out.
            return min(self._small_starts, key=self._costs.__getitem__)
        is_near_enough = begun and self._costs[begun] <= 1.5 * self._costs[cheapest] + TRIAL_ROWS / 4
        return begun if begun and is_near_enough else cheapest

    def allowance(self, plan: PhysicalPlan) -> float:
        """Return how many rows the plan may read before another is likely to be the better."""
        if self._tries_left <= 0:
            return math.inf
        rival = min((cost for other, cost in self._costs.items() if other is not plan), default=math.inf)
        return max(rival, 2 * min(rival, self._costs[plan])) + TRIAL_ROWS / 2

    def least_cost(self, candidates: Sequence[PhysicalPlan]) -> float:
        """Return what the cheapest of these candidates is now believed to cost."""
        return min(map(self._costs.__getitem__, candidates))

    def note_failure(self, plan: PhysicalPlan, cost: float) -> None:
        """Note that the plan has proved to cost at least this much."""
        self._costs[plan] = max(cost, self._costs[plan])
        self._small_starts = [other for other in self._small_starts if other is not plan]
        self._tries_left -= 1


def is_cheaper_row_by_row(rival: RowByRowRival, execution: Execution) -> Op[bool]:
    """Tell whether the rival should read fewer rows in all than the subqueries that it spares would by themselves."""
    listing_plans = [plan for candidates in rival.subquery_candidates for plan in candidates]
    contest = Contest([*rival.candidates, *listing_plans], counting=False)
    yield from contest.measure(execution, reads_first_page=False)
    listing_cost = sum(map(contest.least_cost, rival.subquery_candidates))
    return max(contest.least_cost(rival.candidates), TRIAL_ROWS) < listing_cost


class Ceiling:
    """The most that a query's candidates may cost, in `rows`, before it is better to ask the query in another form.

    The plan's class, or its `skip`, says which other form there is. With none, the ceiling is infinite.

    - ListingFallbackPlan: first list the values that an OR across tables, an exists() or an exclusion allows, and then
      look those up. Its `lookup_candidates` are the plans for that listing.
    - GroupsFallbackPlan, a kind of that: go through the `groups`, and look up the rows that a subquery picks in each.
    - SegmentsFallbackPlan: for a page sorted by a left-joined column, ask separately for the rows where that is NULL.
    - FieldSkip: list the values of an index's field that the query leaves free, so that the next field can serve it.
    """

    def __init__(self, plans: PagedPlan, execution: Execution, skip: FieldSkip | None) -> None:
        """Set the first ceiling, `rows`, which measuring may raise.

        `skip` lists the values of an index's field that the query leaves free, so that the next field can serve it.
        It is the plan's own, or None if this run is not to try it.
        """
        self._skip = skip
        self._candidates, self._execution = plans.candidates, execution
        self._unmeasured = plans.lookup_candidates if isinstance(plans, ListingFallbackPlan) else []
        self._groups = plans.groups if isinstance(plans, GroupsFallbackPlan) else None
        few_rows = TRIAL_ROWS + _ROWS_FOR_A_RESULT * (execution.rows_needed or 0)
        has_use = isinstance(plans, ListingFallbackPlan) or (
            isinstance(plans, SegmentsFallbackPlan) and execution.rows_needed
        )
        self.rows = few_rows if has_use else math.inf
        if skip:
            self.rows = max(few_rows, skip.least_rows)

    def is_passed(self, contest: Contest) -> Op[bool]:
        """Tell whether every candidate costs more."""
        return self.is_below(contest.least_cost(self._candidates))

    def is_below(self, cost: float) -> Op[bool]:
        """Tell whether the other form beats a plan of this cost. If it may, its lookups are first measured, once."""
        if cost > self.rows and self._unmeasured:
            listing = Contest([plan for candidates in self._unmeasured for plan in candidates], counting=False)
            yield from listing.measure(self._execution, reads_first_page=False)
            # What those find has still to be looked up and joined, which is taken to cost as much again.
            self.rows, self._unmeasured = max(self.rows, 2 * sum(map(listing.least_cost, self._unmeasured))), []
        if cost > self.rows and self._groups:
            self.rows = yield from self._least_cost_of_groups(self._groups, cost)
        if cost > self.rows and self._skip:
            self._execution.listed_values = yield from skipping.listed_values(self._skip, self._execution, cost)
            if self._execution.listed_values is None:  # there is no other form after all
                self.rows = math.inf
        return cost > self.rows

    def _least_cost_of_groups(self, groups: ReadStep, rival_cost: float) -> Op[float]:
        """Return what it would cost at least to go through the groups. Counting stops at twice the rival's cost."""
        most = math.ceil(2 * rival_cost / _ROWS_FOR_A_GROUP)
        counting = Executor(self._execution.lookups, self._execution.params, limit=most)
        found = yield from summaries.fetch_all_groups(counting, groups)
        return math.inf if found is None else _ROWS_FOR_A_GROUP * len(found)
