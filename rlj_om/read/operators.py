"""The operators that need nothing from the server. Each takes a batch of rows, and gives those that go on now."""

from itertools import islice
from typing import Any

from rlj_om.plan.steps import DistinctStep, FilterStep, GroupStep, NarrowStep, ProjectStep, SortStep
from rlj_om.read import sorting
from rlj_om.read.flow import NO_CUTOFF, Execution, Row
from rlj_om.read.snapshot import BUDGET
from rlj_om.wire.effects import YIELD_TO_LOOP, Op, truncate_in_chunks


def keep(flow: Execution, step: FilterStep, rows: list[Row]) -> Any:
    return step.keep(flow.params)(rows)


def project(flow: Execution, step: ProjectStep, rows: list[Row]) -> Any:
    return step.results(flow.params)(rows)


def narrow(flow: Execution, step: NarrowStep, rows: list[Row]) -> list[Row]:
    items = [row[step.position] for row in rows]
    return list(zip(flow.seen_keys(step).only_new(items, list(map(step.key, items)))))


def distinct(flow: Execution, step: DistinctStep, rows: list[Row]) -> list[Row]:
    seen: set[Any] = flow.held.setdefault(step, set())
    unique = dict(zip(map(step.key(flow.params), rows), rows, strict=True))
    rows = [row for key, row in unique.items() if key not in seen]
    seen.update(unique)
    flow.holding(len(seen))
    return rows


def group(flow: Execution, step: GroupStep, rows: list[Row]) -> list[Row]:
    if step.at_once and flow.from_summary:
        return step.at_once(flow.params)(rows)  # type: ignore[no-any-return]
    step.add(flow.params)(rows, flow.held.setdefault(step, {}))
    flow.holding(len(flow.held[step]))
    return []


def sort(flow: Execution, step: SortStep, rows: list[Row]) -> Op[list[Row]]:
    held, need = flow.held.setdefault(step, []), flow.need if step.paged else None
    held += rows
    if need and len(held) >= (need if step.first_key and (need < BUDGET or flow.cutoff is NO_CUTOFF) else 2 * need):
        yield from sorting.sort(held, sorting.bound(step.order, flow.params))
        yield from truncate_in_chunks(held, need, BUDGET)
        if step.first_key:
            flow.cutoff = step.first_key(flow.params)(held[-1])
    flow.holding(len(held))
    return []


def release(flow: Execution, step: GroupStep | SortStep | DistinctStep, started_from: list[Row]) -> Op[list[Row]]:
    """The rows that the step held back. It is then ready to start again."""
    held = flow.held.pop(step, None)
    if isinstance(step, GroupStep):
        groups = step.finish(flow.params)(held or {}, started_from)
        rows = list(islice(groups, BUDGET))
        while more := list(islice(groups, BUDGET)):
            rows += more
            yield YIELD_TO_LOOP
        return rows
    if not (isinstance(step, SortStep) and held):
        return []
    yield from sorting.sort(held, sorting.bound(step.order, flow.params))
    ordered: list[Row] = held[flow.offset : flow.need] if step.paged else held[:]
    yield from truncate_in_chunks(held, 0, BUDGET)
    return ordered
