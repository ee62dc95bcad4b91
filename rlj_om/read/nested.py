"""The operators that run steps of their own from each row: correlated subqueries, and includes.

An `Op[T]` is a generator that yields its I/O for a sync or async driver to do, and returns a T. An `Execution` is one
run of a plan. A row is a tuple, with an item for each table joined so far. A step's compiled fields take the query's
parameters and give a function, as in `step.make_filter(params)(rows)`.

`execution.push(steps, rows, sink)` runs rows through steps, and gives the sink what comes out. `finish` lets through
what sorts and groups have held back. `execution.state_by_step` keeps each step's state between batches.
"""

from operator import add
from typing import Any

from rlj_om.expr.compile import Params
from rlj_om.plan.steps import IncludeStep, JoinStep, NestedLeftJoinStep, SemiJoinStep, SubqueryStep
from rlj_om.read import sorting
from rlj_om.read.execution import Execution, Row, collector, group_by_key
from rlj_om.schema.members import stored_members
from rlj_om.wire.effects import YIELD_TO_LOOP, Op

_REMEMBERED = 50_000  # results of one subquery


def _numbered(rows: list[Row]) -> list[Row]:
    """Return the rows with each one's number added, by which nested steps' results are traced back to it."""
    return [(*row, number) for number, row in enumerate(rows)]


def semi_join(execution: Execution, step: SemiJoinStep, rows: list[Row]) -> Op[list[Row]]:
    """Add to each row whether the step's nested steps give any row from it."""
    join = step.steps[0]
    if (
        isinstance(join, JoinStep)
        and join.needs_only_one_match
        and join.store.is_in_memory
        and not join.converts_left_keys
    ):
        answers = execution.snapshot.have_matches_in_memory(join, join.left_keys(execution.params)(rows))
        return list(map(add, rows, zip(answers)))
    width, found, numbered = len(rows[0]), set[int](), _numbered(rows)
    if step in execution.lookups.settled_by_sieves:  # the script has tested these rows' keys
        assert isinstance(step.steps[0], JoinStep)
        keys, has_row = execution.lookups.settled_by_sieves[step]
        own_keys = step.steps[0].left_keys(execution.params)(rows)
        numbered = [row for row, key in zip(numbered, own_keys, strict=True) if str(key) not in keys]
        if has_row:
            found = set(range(len(rows))) - {row[width] for row in numbered}

    def note(batch: list[Row]) -> Op[None]:
        found.update([row[width] for row in batch])
        yield from ()

    execution.found_by_probes[join] = found
    yield from execution.push(step.steps, numbered, note)
    return [(*row, number in found) for number, row in enumerate(rows)]


def left_join(execution: Execution, step: NestedLeftJoinStep, rows: list[Row]) -> Op[list[Row]]:
    """Return what the nested steps give from the rows, and then each row that gave nothing, padded with NULLs."""
    matched: list[Row] = []
    yield from execution.push(step.steps, _numbered(rows), collector(matched))
    found = {row[len(rows[0])] for row in matched}
    return matched + [row + (None,) * step.padding for number, row in enumerate(rows) if number not in found]


def subselect(execution: Execution, step: SubqueryStep, rows: list[Row]) -> Op[list[Row]]:
    """Add the subquery's result to each row. Rows that give it the same values share one result.

    The nested steps give pairs of a row's number and a value. `step.window` applies the offset and the limit to a row's
    values, and `step.result` makes the result from them.
    """
    known: dict[Any, Any] = execution.state_by_step.setdefault(step, {})
    if len(known) > _REMEMBERED:
        known.clear()
    keys = list(map(step.key(execution.params), rows))
    if new := {key: row for key, row in zip(keys, rows, strict=True) if key not in known}:
        pairs: list[Row] = []
        numbered = _numbered(list(new.values()))
        yield from execution.push(step.steps, numbered, collector(pairs))
        yield from execution.finish(step.steps, numbered, collector(pairs))
        values = group_by_key([value for _, value in pairs], [number for number, _ in pairs], {})
        known.update({key: step.result(values.get(number, [])[step.window]) for number, key in enumerate(new)})
    return [(*row, known[key]) for row, key in zip(rows, keys, strict=True)]


def include(execution: Execution, step: IncludeStep, rows: list[Row]) -> Op[list[Row]]:
    """Load a relation, and those nested in it, into the rows' models. The rows go on unchanged."""
    owners = {id(row[step.owner]): row[step.owner] for row in rows}.values()
    parents = [(owner,) for owner in owners if owner is not None]
    found: list[Row] = []
    yield from execution.push(step.steps, parents, collector(found))
    if kept := (yield from attach(step, execution.params, parents, found)):
        yield from execution.push(step.includes, kept, collector([]))
    return rows


def attach(step: IncludeStep, params: Params, parents: list[Row], found: list[Row]) -> Op[list[Row]]:
    """Gives each parent its related rows, and returns those that have includes of their own to load.

    Each of `parents` is a tuple of one model. Each row in `found` begins with its parent, and has the related model at
    `step.target`.
    """
    groups = group_by_key(found, [id(row[0]) for row in found], {})
    target, kept, done = step.target, [], 0
    passes = sorting.bind_sort_keys(step.order, params)
    for (parent,) in parents:
        own = groups.get(id(parent), [])
        if len(own) > 1:
            yield from sorting.sort(own, passes)
        done += len(own)
        if done > sorting.RUN_LENGTH:
            done = 0
            yield YIELD_TO_LOOP
        related = [row[target] for row in own[: step.limit]]
        parent.__dict__[step.name] = stored_members(related) if step.many else next(iter(related), None)
        if step.includes:
            kept += own[: step.limit]
    return kept
