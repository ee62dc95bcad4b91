"""Describes how a query would be run, or runs it and describes each step's rows and time.

An `Op[T]` is a generator that yields its I/O for a sync or async driver to do, and returns a T. A plan has
`candidates`, each with a root, the step that reads its first table. A `Contest` has the server measure them, and
estimates how many rows each would read.

If every candidate costs more than a `Ceiling`, the query is asked in another form. A ListingFallbackPlan first runs
subqueries that list the values to look up. A SegmentsFallbackPlan has two queries whose results follow each other. A
plan's `skip` lists the values of an index's field that the query leaves free, so that the next field can serve it.
"""

from rlj_om.catalog.tables import Catalog
from rlj_om.expr import wording
from rlj_om.expr.nodes import Subquery
from rlj_om.plan.costs import reading_steps
from rlj_om.plan.plans import ListingFallbackPlan, SegmentsFallbackPlan
from rlj_om.plan.plans import explain as explain_plan
from rlj_om.read.answers import (
    KEYS_IN_MEMORY,
    BoundQuery,
    ResultCollector,
    plan_and_run_subqueries,
    run_best_candidate,
    with_listed_values,
    with_results_of,
)
from rlj_om.read.choosing import Ceiling, Contest
from rlj_om.read.executor import TimingExecutor
from rlj_om.read.lookup import LookupReader
from rlj_om.wire.effects import Op


def _explain_lines(catalog: Catalog, bound_query: BoundQuery, analyze: bool) -> Op[list[str]]:
    """Return the lines that describe the query's plan, after those of the subqueries that run first."""
    lines: list[str] = []

    def describe(query: Subquery, inner: BoundQuery) -> Op[None]:
        own = yield from _explain_lines(catalog, inner, analyze)
        lines.extend([f"First work out {wording.term(query)}", *(f"  {line}" for line in own)])

    bound_query, plans, snapshot = yield from plan_and_run_subqueries(catalog, bound_query, describe)
    execution = TimingExecutor(
        LookupReader(catalog, snapshot, KEYS_IN_MEMORY), bound_query.params, bound_query.offset, bound_query.limit
    )
    if not analyze:
        plan = plans.candidates[0]
        if any(step.store.is_in_memory for step in reading_steps([plan.root, *plan.steps])):
            return lines + explain_plan(plans, plan)
        contest = Contest(plans.candidates, bound_query.spec.wants_only_count)
        yield from contest.measure(execution, reads_first_page=False)
        if not (yield from Ceiling(plans, execution, plans.skip).is_passed(contest)):
            plan = contest.best()
            return lines + explain_plan(plans, plan, contest.estimates[plan].note)
    else:
        answer = ResultCollector(bound_query, streaming=False)
        if finished := (yield from run_best_candidate(plans, execution, answer)):
            total = execution.stop(answer.count)
            return [*lines, *explain_plan(plans, finished, execution.note), f"In all{total}"]
    if plans.skip:
        lines.append(f"First list the values of {wording.term(plans.skip.column)}, which the query leaves free")
        return lines + (yield from _explain_lines(catalog, with_listed_values(bound_query, plans, execution), analyze))
    if isinstance(plans, ListingFallbackPlan):
        listed = bound_query._replace(spec=plans.spec)
        listed = yield from with_results_of(catalog, listed, plans.subqueries, snapshot, describe)
        return lines + (yield from _explain_lines(catalog, listed, analyze))
    assert isinstance(plans, SegmentsFallbackPlan)
    for heading, spec in zip(("First take", "Then, if the page is not full, take"), plans.segments, strict=True):
        segment = bound_query._replace(spec=spec, offset=0, limit=execution.rows_needed, snapshot=snapshot)
        own = yield from _explain_lines(catalog, segment, analyze)
        lines += [f"{heading} the rows where {wording.conditions(spec.where[-1:])}", *(f"  {line}" for line in own)]
    return lines


def explain(catalog: Catalog, bound_query: BoundQuery, analyze: bool = False) -> Op[str]:
    """Describe how the query would be run. With `analyze`, run it and add each step's rows and time."""

    def attempt() -> Op[list[str]]:
        catalog.forget()  # its cached schemas and plans, to describe the indexes as they are now
        return _explain_lines(catalog, bound_query, analyze)

    if bound_query.snapshot:  # it shares an instant with other reads, as in a transaction, so cannot start again alone
        lines = yield from _explain_lines(catalog, bound_query, analyze)
    else:  # it starts again after a failure that can be mended, such as a change of schema
        lines = yield from catalog.with_retries(attempt)
    return "\n".join(lines)
