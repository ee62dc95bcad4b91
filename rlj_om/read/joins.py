"""The join operator: finds the matches of a batch of rows, by a lookup or in a table that it has read once."""

from collections.abc import Collection, Iterator
from typing import Any

from rlj_om.backends.lookups import by_key_text
from rlj_om.expr.compile import Params
from rlj_om.plan.bands import Groups
from rlj_om.plan.steps import JoinStep
from rlj_om.read import summaries
from rlj_om.read.flow import Execution, Row, Sink, by_key
from rlj_om.read.local_index import LocalIndex
from rlj_om.read.lookup import FIRST_PAGE, ShardLookup
from rlj_om.schema.values import kinds
from rlj_om.wire.effects import YIELD_TO_LOOP, Compute, Op

_NO_MATCH = (None,)
_MOST_PAIRS = 20_000  # in one batch, so that a join where every row has many matches takes bounded memory


def _parts(candidates: list[Any]) -> Iterator[slice]:
    """Runs of left rows that have about that many candidates between them."""
    start = pairs = 0
    for end, rows in enumerate(candidates if sum(map(len, candidates)) > _MOST_PAIRS else (), 1):
        pairs += len(rows)
        if pairs >= _MOST_PAIRS:
            yield slice(start, end)
            start, pairs = end, 0
    yield slice(start, None)


def paired(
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


def join(flow: Execution, step: JoinStep, left: list[Row], sink: Sink) -> Op[None]:
    params = flow.params
    keys = step.left_keys(params)(left)
    wanted = dict.fromkeys(keys)
    wanted.pop(None, None)
    probe = step.band(wanted) if step.band else None
    found = [False] * len(left)  # for each left row, whether an earlier page had a match

    def pair(groups: Groups, last: bool) -> Op[None]:
        candidates: list[Any] = [groups.get(key, ()) for key in keys]
        for part in _parts(candidates):
            had = found[part]
            joined = paired(step, params, left[part], candidates[part], had, last)
            found[part] = had
            if joined:
                yield from sink(joined)
            if part.stop:
                yield YIELD_TO_LOOP

    def take(rows: list[Any], last: bool) -> Op[None]:
        rows, right = _keyed(flow, step, rows)
        return pair(probe.group(rows, right) if probe else by_key(rows, right, {}), last)

    summarized = step.summary and step not in flow.unsummarized
    if step.summary and summarized and step.summary.keyed:
        rows, unsettled = yield from summaries.of_keys(flow, step, wanted)
        yield from pair(by_key(rows, step.right_keys(params)(rows), {}), not unsettled)
        if not unsettled:
            return
        # The rows of the other keys must not be paired again.
        wanted, keys = dict.fromkeys(unsettled), [key if key in unsettled else None for key in keys]
    elif summarized and step not in flow.held:
        yield from _load_summary(flow, step)
    if step.reaches_all and flow.keeps_results and len(left) >= FIRST_PAGE:
        flow.lookups.loaded.add(step)
    loads = step.how != "load" and bool(flow.snapshot.waste or flow.lookups.loaded) and flow.lookups.should_load(step)
    if loads and not (step in flow.held or flow.lookups.can_hold(step)):
        loads = False
        if step not in flow.local_indexes and step.how == "equal" and step.paths[0].kind == "int":
            yield from _build_index(flow, step)
    if loads or step in flow.held or step.how == "load":
        rows, spans, groups = flow.held.get(step) or (yield from _load(flow, step))
        yield from pair(probe.group(rows, spans) if probe else groups, True)
        return
    if probe:
        tasks = flow.tasks(step, probe.parts(step.store, step.paths) if wanted else [])
    else:
        tasks = _lookup(flow, step, wanted, step.one)
    yield from flow.lookups.read(step, tasks, lambda: flow.old_versions(step, None if step.band else wanted), take)
    if step.one:
        # One row was fetched for each key. If any of those did not count, there may be others.
        hits = {key for key, had in zip(keys, found, strict=True) if had}
        if flow.snapshot.changed or flow.lookups.docs != len(hits):
            tasks = _lookup(flow, step, wanted.keys() - hits, one=False)
            yield from flow.lookups.read(step, tasks, lambda: flow.old_versions(step, wanted), take)


def _keyed(flow: Execution, step: JoinStep, page: list[Any]) -> tuple[list[Any], list[Any]]:
    """The rows of a page that may match, and their join keys."""
    rows, keys_of = step.kept(flow.params, page), step.right_keys(flow.params)
    keys = keys_of(rows)
    if step.how == "load" or not step.store.foreign_rows() or step.store.is_key(step.paths[0]):
        return rows, keys
    # Other libraries' writes are not logged, so a row could turn up under a second key.
    sure = not (flow.lookups.foreign_rows or flow.snapshot.old_versions)
    steady = flow.seen_keys(step).consistent(rows, list(map(step.key, rows)), keys, sure)
    return steady, keys if steady is rows else keys_of(steady)


def _load(flow: Execution, step: JoinStep) -> Op[tuple[list[Any], list[Any], Groups]]:
    rows: list[Any] = []
    keys: list[Any] = []
    groups: Groups = {}

    def take(page: list[Any], _last: bool) -> Op[None]:
        kept, their_keys = _keyed(flow, step, page)
        rows.extend(kept)
        keys.extend(their_keys)
        if not step.band:
            by_key(kept, their_keys, groups)
        flow.holding(len(rows))
        yield from ()

    yield from flow.read(step, step.access.parts(flow.params), take)
    loaded = flow.held[step] = (rows, keys, groups)
    return loaded


def _build_index(flow: Execution, step: JoinStep) -> Op[None]:
    index, store = LocalIndex(), step.store

    def take(page: list[Any], _last: bool) -> Op[None]:
        rows = step.kept(flow.params, page)
        values = step.right_keys(flow.params)(rows)
        keys = map(store.key_text, map(store.key_kind.plain, map(step.key, rows)))
        index.add([value and value[0] for value in values] if step.compound else values, keys)
        yield from ()

    yield from flow.read(step, step.access.parts(flow.params), take)
    yield Compute(index.finish)
    flow.local_indexes[step] = index


def _load_summary(flow: Execution, step: JoinStep) -> Op[None]:
    rows = yield from summaries.whole(flow, step)
    if rows is None:
        flow.unsummarized.add(step)
    else:
        keys = step.right_keys(flow.params)(rows)
        flow.held[step] = (rows, keys, {} if step.band else by_key(rows, keys, {}))


def _lookup(flow: Execution, step: JoinStep, keys: Collection[Any], one: bool) -> list[ShardLookup]:
    """Tasks for the rows with these keys, starting with what the server fetched already."""
    store, path, tasks = step.store, step.paths[0], []
    values = dict.fromkeys(key[0] for key in keys) if step.compound else keys
    if step.convert:
        values = {kinds.nearest(kinds.KINDS[path.kind], value) for value in values}
    if prefetch := flow.lookups.prefetched.pop(step, None):
        tasks.append(prefetch.task)
        values = [value for value in values if str(value) not in prefetch.keys]
    if index := flow.local_indexes.get(step):
        return flow.tasks(step, by_key_text(index.keys(values)))
    find = step.find if flow.snapshot.watched else step.find_first or step.find
    for shard, routed in step.routes(flow.params, values).items():
        parts = find(flow.params, list(routed)) if find else store.equal(path, routed, one)
        tasks.append(flow.lookups.task(step, shard, parts))
    return tasks
