"""The join operator: finds the matches of a batch of rows, by a lookup or in a table that it has read once."""

from collections.abc import Collection, Iterator
from typing import Any

from rlj_om.backends.lookups import by_key_text
from rlj_om.expr.compile import Params
from rlj_om.plan.bands import RowsByKey
from rlj_om.plan.steps import JoinStep
from rlj_om.read import summaries
from rlj_om.read.execution import Execution, Row, Sink, group_by_key
from rlj_om.read.local_index import LocalIndex
from rlj_om.read.lookup import FIRST_PAGE, ShardLookup
from rlj_om.schema.values import kinds
from rlj_om.wire.effects import YIELD_TO_LOOP, Compute, Op

_NO_MATCH = (None,)
_MOST_PAIRS = 20_000  # in one batch, so that a join where every row has many matches takes bounded memory


def _batches(candidates: list[Any]) -> Iterator[slice]:
    """Runs of left rows that have about that many candidates between them."""
    start = pairs = 0
    for end, rows in enumerate(candidates if sum(map(len, candidates)) > _MOST_PAIRS else (), 1):
        pairs += len(rows)
        if pairs >= _MOST_PAIRS:
            yield slice(start, end)
            start, pairs = end, 0
    yield slice(start, None)


def pair_rows(
    step: JoinStep, params: Params, left: list[Row], matches: list[Any], had: list[bool], last: bool
) -> list[Row]:
    """Each left row with those of its candidates that match. `had` is whether it has had any, and is kept up."""
    if step.on:
        on = step.on(params)
        matches = [rows and on(row, rows) for row, rows in zip(left, matches, strict=True)]
    if step.outer or step.one:
        had[:] = [a or bool(b) for a, b in zip(had, matches, strict=True)]
        if last and step.outer:
            matches = [rows if matched else _NO_MATCH for matched, rows in zip(had, matches, strict=True)]
    return [row + (match,) for row, rows in zip(left, matches, strict=True) for match in rows]  # noqa: RUF005


def join(execution: Execution, step: JoinStep, left: list[Row], sink: Sink) -> Op[None]:
    params = execution.params
    keys = step.left_keys(params)(left)
    wanted = dict.fromkeys(keys)
    wanted.pop(None, None)
    probe = step.band(wanted) if step.band else None
    found = [False] * len(left)  # for each left row, whether an earlier page had a match

    def pair(groups: RowsByKey, last: bool) -> Op[None]:
        candidates: list[Any] = [groups.get(key, ()) for key in keys]
        for part in _batches(candidates):
            had = found[part]
            joined = pair_rows(step, params, left[part], candidates[part], had, last)
            found[part] = had
            if joined:
                yield from sink(joined)
            if part.stop:
                yield YIELD_TO_LOOP

    def take(rows: list[Any], last: bool) -> Op[None]:
        rows, right = _rows_with_join_keys(execution, step, rows)
        return pair(probe.group(rows, right) if probe else group_by_key(rows, right, {}), last)

    summarized = step.summary and step not in execution.steps_without_summary
    if step.summary and summarized and step.summary.keyed:
        rows, unsettled = yield from summaries.fetch_groups_for_keys(execution, step, wanted)
        yield from pair(group_by_key(rows, step.right_keys(params)(rows), {}), not unsettled)
        if not unsettled:
            return
        # The rows of the other keys must not be paired again.
        wanted, keys = dict.fromkeys(unsettled), [key if key in unsettled else None for key in keys]
    elif summarized and step not in execution.held:
        yield from _load_summary(execution, step)
    if step.prefers_full_read and execution.keeps_results and len(left) >= FIRST_PAGE:
        execution.lookups.loaded.add(step)
    loads = (
        step.how != "load"
        and bool(execution.snapshot.lookup_overhead or execution.lookups.loaded)
        and execution.lookups.should_load(step)
    )
    if loads and not (step in execution.held or execution.lookups.can_hold(step)):
        loads = False
        if step not in execution.local_indexes and step.how == "equal" and step.paths[0].kind == "int":
            yield from _build_local_index(execution, step)
    if loads or step in execution.held or step.how == "load":
        rows, spans, groups = execution.held.get(step) or (yield from _load_table(execution, step))
        yield from pair(probe.group(rows, spans) if probe else groups, True)
        return
    if probe:
        tasks = execution.tasks(step, probe.parts(step.store, step.paths) if wanted else [])
    else:
        tasks = _lookups_for_keys(execution, step, wanted, step.one)
    yield from execution.lookups.read(
        step, tasks, lambda: execution.old_versions(step, None if step.band else wanted), take
    )
    if step.one:
        # One row was fetched for each key. If any of those did not count, there may be others.
        hits = {key for key, had in zip(keys, found, strict=True) if had}
        if execution.snapshot.changed or execution.lookups.docs != len(hits):
            tasks = _lookups_for_keys(execution, step, wanted.keys() - hits, one=False)
            yield from execution.lookups.read(step, tasks, lambda: execution.old_versions(step, wanted), take)


def _rows_with_join_keys(execution: Execution, step: JoinStep, page: list[Any]) -> tuple[list[Any], list[Any]]:
    """The rows of a page that may match, and their join keys."""
    rows, keys_of = step.filter_rows(execution.params, page), step.right_keys(execution.params)
    keys = keys_of(rows)
    if step.how == "load" or not step.store.foreign_rows() or step.store.is_key(step.paths[0]):
        return rows, keys
    # Other libraries' writes are not logged, so a row could turn up under a second key.
    known_consistent = not (execution.lookups.foreign_rows or execution.snapshot.old_versions)
    steady = execution.seen_keys(step).only_consistent(rows, list(map(step.key, rows)), keys, known_consistent)
    return steady, keys if steady is rows else keys_of(steady)


def _load_table(execution: Execution, step: JoinStep) -> Op[tuple[list[Any], list[Any], RowsByKey]]:
    rows: list[Any] = []
    keys: list[Any] = []
    groups: RowsByKey = {}

    def take(page: list[Any], _last: bool) -> Op[None]:
        kept, their_keys = _rows_with_join_keys(execution, step, page)
        rows.extend(kept)
        keys.extend(their_keys)
        if not step.band:
            group_by_key(kept, their_keys, groups)
        execution.check_rows_held(len(rows))
        yield from ()

    yield from execution.read(step, step.access.parts(execution.params), take)
    loaded = execution.held[step] = (rows, keys, groups)
    return loaded


def _build_local_index(execution: Execution, step: JoinStep) -> Op[None]:
    index, store = LocalIndex(), step.store

    def take(page: list[Any], _last: bool) -> Op[None]:
        rows = step.filter_rows(execution.params, page)
        values = step.right_keys(execution.params)(rows)
        keys = map(store.key_text, map(store.key_kind.plain, map(step.key, rows)))
        index.add([value and value[0] for value in values] if step.compound else values, keys)
        yield from ()

    yield from execution.read(step, step.access.parts(execution.params), take)
    yield Compute(index.finish)
    execution.local_indexes[step] = index


def _load_summary(execution: Execution, step: JoinStep) -> Op[None]:
    rows = yield from summaries.fetch_all_groups(execution, step)
    if rows is None:
        execution.steps_without_summary.add(step)
    else:
        keys = step.right_keys(execution.params)(rows)
        execution.held[step] = (rows, keys, {} if step.band else group_by_key(rows, keys, {}))


def _lookups_for_keys(execution: Execution, step: JoinStep, keys: Collection[Any], one: bool) -> list[ShardLookup]:
    """Tasks for the rows with these keys, starting with what the server fetched already."""
    store, path, tasks = step.store, step.paths[0], []
    values = dict.fromkeys(key[0] for key in keys) if step.compound else keys
    if step.convert:
        values = {kinds.nearest(kinds.KINDS[path.kind], value) for value in values}
    if prefetch := execution.lookups.prefetched.pop(step, None):
        tasks.append(prefetch.task)
        values = [value for value in values if str(value) not in prefetch.keys]
    if index := execution.local_indexes.get(step):
        return execution.tasks(step, by_key_text(index.keys(values)))
    find = step.find if execution.snapshot.watched else step.find_first or step.find
    for shard, routed in step.routes(execution.params, values).items():
        parts = find(execution.params, list(routed)) if find else store.equal(path, routed, one)
        tasks.append(execution.lookups.task(step, shard, parts))
    return tasks
