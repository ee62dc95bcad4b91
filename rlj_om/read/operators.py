"""The operators that need nothing from the server. Each takes a batch of rows, and gives those that go on now.

An `Execution` is one run of a plan. A row is a tuple, with an item for each table joined so far. A step's compiled
fields take the query's parameters and give a function, as in `step.make_filter(params)(rows)`.

`execution.state_by_step` keeps each step's state between batches. `execution.cutoff` is the first sort keys of the last
row that is needed so far, past which a read in that order can stop.
"""

from itertools import islice
from typing import Any

from rlj_om.plan.steps import CutoffStep, DistinctStep, FilterStep, GroupStep, NarrowStep, ProjectStep, SortStep
from rlj_om.read import sorting
from rlj_om.read.execution import NO_CUTOFF, Execution, Row
from rlj_om.read.snapshot import BUDGET
from rlj_om.wire.effects import YIELD_TO_LOOP, Op, truncate_in_chunks


def keep(execution: Execution, step: FilterStep, rows: list[Row]) -> Any:
    """Return the rows that meet the step's conditions."""
    return step.make_filter(execution.params)(rows)


def project(execution: Execution, step: ProjectStep, rows: list[Row]) -> Any:
    """Return the query's results for these rows."""
    return step.results(execution.params)(rows)


def narrow(execution: Execution, step: NarrowStep, rows: list[Row]) -> list[Row]:
    """Keep one item of each row, and only if no earlier row had an item with its key."""
    items = [row[step.position] for row in rows]
    return list(zip(execution.seen_keys(step).only_new(items, list(map(step.key, items)))))


def distinct(execution: Execution, step: DistinctStep, rows: list[Row]) -> list[Row]:
    """Return one row for each key that no earlier batch had."""
    seen: set[Any] = execution.state_by_step.setdefault(step, set())
    unique = dict(zip(map(step.key(execution.params), rows), rows, strict=True))
    rows = [row for key, row in unique.items() if key not in seen]
    seen.update(unique)
    execution.check_rows_held(len(seen))
    return rows


def note_cutoff(execution: Execution, step: CutoffStep, rows: list[Row]) -> list[Row]:
    """Return the rows unchanged. Once they have enough different sort keys to fill the page, the last is the cutoff."""
    needed, key_of = execution.rows_needed, step.leading_sort_key(execution.params)
    if needed and needed < BUDGET:
        firsts = list({key_of(row): row for row in (*execution.state_by_step.get(step, ()), *rows)}.values())
        for key, descending in step.order:
            firsts.sort(key=key(execution.params), reverse=descending)
        execution.state_by_step[step] = firsts[:needed]
        if len(firsts) >= needed:
            execution.cutoff = key_of(firsts[needed - 1])
    return rows


def group(execution: Execution, step: GroupStep, rows: list[Row]) -> list[Row]:
    """Add the rows to their groups, which `release` returns. Rows that are whole groups already go on at once."""
    if step.from_whole_groups and execution.from_summary:
        return step.from_whole_groups(execution.params)(rows)  # type: ignore[no-any-return]
    step.add(execution.params)(rows, execution.state_by_step.setdefault(step, {}))
    execution.check_rows_held(len(execution.state_by_step[step]))
    return []


def sort(execution: Execution, step: SortStep, rows: list[Row]) -> Op[list[Row]]:
    """Hold the rows until `release`. If only a page is wanted, drop from time to time those that sort after it."""
    held = execution.state_by_step.setdefault(step, [])
    held += rows
    needed = 1 if step.only_first else execution.rows_needed if step.paged else None
    if needed:
        # Sorting sooner costs more, but gives the cutoff at which an ordered scan can stop.
        wants_cutoff_now = step.leading_sort_key and (needed < BUDGET or execution.cutoff is NO_CUTOFF)
        if len(held) >= (needed if wants_cutoff_now else 2 * needed):
            yield from sorting.sort(held, sorting.bind_sort_keys(step.order, execution.params))
            yield from truncate_in_chunks(held, needed, BUDGET)
            if step.leading_sort_key:
                execution.cutoff = step.leading_sort_key(execution.params)(held[-1])
    execution.check_rows_held(len(held))
    return []


def release(execution: Execution, step: GroupStep | SortStep | DistinctStep, started_from: list[Row]) -> Op[list[Row]]:
    """Return the rows that the step held back. The step is then ready to start again.

    `started_from` has the rows that the steps began with. Without GROUP BY, each of those gets a group even if it led
    to no row.
    """
    held = execution.state_by_step.pop(step, None)
    if isinstance(step, GroupStep):
        groups = step.finish(execution.params)(held or {}, started_from)
        rows = list(islice(groups, BUDGET))
        while more := list(islice(groups, BUDGET)):
            rows += more
            yield YIELD_TO_LOOP
        return rows
    if not (isinstance(step, SortStep) and held):
        return []
    yield from sorting.sort(held, sorting.bind_sort_keys(step.order, execution.params))
    skipped = execution.offset if step.skips_offset else 0
    ordered: list[Row] = held[skipped : execution.rows_needed] if step.paged else held[:]
    yield from truncate_in_chunks(held, 0, BUDGET)
    return ordered
