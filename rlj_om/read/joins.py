"""The join operator: finds the matches of a batch of rows, by a lookup or in a table that it has read once.

An `Op[T]` is a generator that yields its I/O for a sync or async driver to do, and returns a T. An `Execution` is one
run of a plan. A row is a tuple, with an item for each table joined so far. A step's compiled fields take the query's
parameters and give a function, as in `step.make_filter(params)(rows)`. A summary is counts and sums by group that the
indexes give, in place of the rows. A seek finds a left row's matches in a sorted index, between bounds made from that
row's values.

The left rows are those that reach the join, and the right table is the one being joined. `step.method` is "equal",
"band" (an interval or a distance) or "seek" for lookups, and "load" to read the table once. `step.make_match_filter`
tests the conditions that the keys do not, and `step.needs_only_one_match` says that one match is enough.
`execution.state_by_step` keeps a table that has been read whole. `old_versions` gives the rows that have changed since
the query's instant, as they were then.
"""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

from rlj_om.backends.commands import chunks
from rlj_om.backends.lookups import by_key_text
from rlj_om.expr.compile import Params
from rlj_om.plan.bands import RowsByKey
from rlj_om.plan.seeks import Seek
from rlj_om.plan.steps import JoinStep
from rlj_om.plan.summaries.counts import SeekCountSummary
from rlj_om.read import seeking, sorting, summaries
from rlj_om.read.execution import Execution, Row, Sink, group_by_key
from rlj_om.read.local_index import LocalIndex
from rlj_om.read.lookup import FIRST_PAGE, ShardLookup
from rlj_om.schema.values import kinds
from rlj_om.wire.effects import YIELD_TO_LOOP, Compute, Op
from rlj_om.wire.tracing import note_rows_read

_NO_MATCH = (None,)
_MOST_PAIRS = 20_000  # in one batch, so that a join where every row has many matches takes bounded memory


def _batches(candidates: list[Any]) -> Iterator[slice]:
    """Cut the left rows into runs that each have about `_MOST_PAIRS` candidates. The last slice has no end."""
    start = pairs = 0
    if sum(map(len, candidates)) > _MOST_PAIRS:
        for end, rows in enumerate(candidates, 1):
            pairs += len(rows)
            if pairs >= _MOST_PAIRS:
                yield slice(start, end)
                start, pairs = end, 0
    yield slice(start, None)


def pair_rows(
    step: JoinStep, params: Params, left: list[Row], matches: list[Any], had: list[bool], last: bool
) -> list[Row]:
    """Return each left row with each of its candidates that matches.

    `had` says whether each left row has had a match, and is updated. On the `last` page, a left join pads the others.
    """
    if step.make_match_filter:
        on = step.make_match_filter(params)
        matches = [rows and on(row, rows) for row, rows in zip(left, matches, strict=True)]
    if step.outer or step.needs_only_one_match:
        had[:] = [a or bool(b) for a, b in zip(had, matches, strict=True)]
        if last and step.outer:
            matches = [rows if matched else _NO_MATCH for matched, rows in zip(had, matches, strict=True)]
    return [row + (match,) for row, rows in zip(left, matches, strict=True) for match in rows]  # noqa: RUF005


class _BatchJoin:
    """Pairs one batch of left rows with the right table's rows, which may come in several pages."""

    def __init__(self, execution: Execution, step: JoinStep, left: list[Row], sink: Sink) -> None:
        self.execution, self.step, self.left, self.sink = execution, step, left, sink
        self.keys = step.left_keys(execution.params)(left)  # one for each left row
        self.wanted = dict.fromkeys(self.keys)  # the distinct keys to look up
        self.wanted.pop(None, None)
        self.probe = step.band(self.wanted) if step.band else None
        self.has_matched = [False] * len(left)  # for each left row, whether an earlier page had a match
        self.first_matches: seeking.FirstMatches | None = None

    def pair(self, right: RowsByKey, last: bool) -> Op[None]:
        """Send each left row on with its matches among these right rows. `last` says that no more will come."""
        candidates: list[Any] = [right.get(key, ()) for key in self.keys]
        for part in _batches(candidates):
            has_matched = self.has_matched[part]
            joined = pair_rows(self.step, self.execution.params, self.left[part], candidates[part], has_matched, last)
            self.has_matched[part] = has_matched
            if joined:
                yield from self.sink(joined)
            if part.stop:
                yield YIELD_TO_LOOP

    def _pair_page(self, page: list[Any], last: bool) -> Op[None]:
        """Group one page of right rows by the keys that they may match, and pair the left rows with them."""
        rows, keys = _rows_with_join_keys(self.execution, self.step, page)
        groups = self.probe.group(rows, keys) if self.probe else group_by_key(rows, keys, {})
        if self.first_matches and not last:
            self.first_matches.note(groups)
        return self.pair(groups, last)

    def pair_with_summary(self) -> Op[bool]:
        """Pair the left rows with groups from the indexes. Return whether that has settled every key."""
        groups, unsettled = yield from summaries.fetch_groups_for_keys(self.execution, self.step, self.wanted)
        group_keys = self.step.right_keys(self.execution.params)(groups)
        yield from self.pair(group_by_key(groups, group_keys, {}), last=not unsettled)
        if unsettled:  # the rows of the other keys must not be paired again
            self.wanted = dict.fromkeys(unsettled)
            self.keys = [key if key in unsettled else None for key in self.keys]
        return not unsettled

    def divided(self, seek: Seek) -> Iterator["_BatchJoin"]:
        """Cut the batch into ones that each want few spans, since every row found is tried against its whole batch."""
        sharing: dict[Any, list[int]] = {}
        for place, values in enumerate(seek.values(self.execution.params)(self.left)):
            sharing.setdefault(values, []).append(place)
        for groups in chunks(list(sharing.values()), seeking.SOUGHT_AT_ONCE):
            places = [place for group in groups for place in group]
            part = _BatchJoin(self.execution, self.step, [self.left[place] for place in places], self.sink)
            # A summary may have settled some of the rows already.
            part.keys = [self.keys[place] for place in places]
            part.has_matched = [self.has_matched[place] for place in places]
            yield part

    def pair_by_seek(self, seek: Seek) -> Op[None]:
        """Pair the left rows with the rows in their spans of a sorted index, as far as those are needed.

        `seek.first` is set if only the first matches in an order are wanted: of each left row, or `in_all`.
        """
        execution, step = self.execution, self.step
        left = [row for row, key in zip(self.left, self.keys, strict=True) if key is not None]
        seek = yield from seeking.cheaper_seek(execution, step, seek, left)
        count, enough = seeking.rows_wanted(execution, seek), None
        if not (count and seek.first):
            tasks = seeking.lookups_of_all(execution, step, seek, left)
        elif seek.first.in_all:
            tasks, enough = seeking.merged_lookups(execution, step, seek, left, count + 1), execution.is_past_cutoff
        elif seeking.can_take_by_rank(execution, seek, count):
            tasks = seeking.ranked_lookups(execution, step, seek, left, count)
        else:
            reader = seeking.MatchesUntilFound if seek is step.probe else seeking.FirstMatches
            self.first_matches = reader(execution, step, seek, left, count)
            tasks, enough = self.first_matches.lookups(), self.first_matches.has_enough
        old_versions = partial(execution.old_versions, step, self.wanted if step.method == "equal" else None)
        yield from execution.lookups.read(step, tasks, old_versions, self._pair_page, enough=enough)

    def pair_by_lookup(self) -> Op[None]:
        """Look the wanted keys up in the right table's index, and pair the left rows with each page."""
        execution, step, wanted = self.execution, self.step, self.wanted
        if self.probe:
            tasks = execution.tasks(step, self.probe.parts(step.store, step.paths) if wanted else [])
        else:
            tasks = _lookups_for_keys(execution, step, wanted, step.needs_only_one_match)
        old_versions = partial(execution.old_versions, step, None if step.band else wanted)
        yield from execution.lookups.read(step, tasks, old_versions, self._pair_page)
        if step.needs_only_one_match:
            # One row was fetched for each key. If any of those did not count, there may be others.
            matched = {key for key, has_matched in zip(self.keys, self.has_matched, strict=True) if has_matched}
            if execution.snapshot.changed or execution.lookups.docs != len(matched):
                tasks = _lookups_for_keys(execution, step, wanted.keys() - matched, one=False)
                yield from execution.lookups.read(step, tasks, old_versions, self._pair_page)


def join(execution: Execution, step: JoinStep, left: list[Row], sink: Sink) -> Op[None]:
    """Send the sink each left row with its matches, from a summary, from the whole right table or from a lookup."""
    # A summary may be a count for each left row's seek, groups for some keys (`keyed`), or all the table's groups.
    has_summary = step.summary and step not in execution.steps_without_summary
    if step.seek and has_summary and isinstance(step.summary, SeekCountSummary):
        counted, left = yield from seeking.count_matches(execution, step, step.seek, left)
        if counted:
            yield from sink(counted)
        has_summary = False
    batch = _BatchJoin(execution, step, left, sink)
    if step.summary and has_summary:
        if step.summary.keyed:
            if (yield from batch.pair_with_summary()):
                return
        elif step not in execution.state_by_step:
            yield from _load_summary(execution, step)
    seek = None if step in execution.state_by_step else _seek_for(execution, step)
    if seek and not (yield from seeking.has_small_buckets(execution, step, seek, left)):
        is_too_wide = seek.first and not seek.first.in_all and len(left) > seeking.SOUGHT_AT_ONCE
        for part in batch.divided(seek) if is_too_wide else [batch]:
            yield from part.pair_by_seek(seek)
        return
    if _lookups_cost_more_than_reading_all(execution, step, len(left)):
        # A table that is too large to hold gets an index in a local file, which turns join keys into primary keys.
        holds_table = step in execution.state_by_step or execution.lookups.can_hold(step)
        has_integer_key = step.method == "equal" and step.paths[0].kind == "int"
        if not holds_table and has_integer_key and step not in execution.local_indexes:
            yield from _build_local_index(execution, step)
    else:
        holds_table = step in execution.state_by_step or step.method == "load"
    if holds_table:
        rows, keys, groups = execution.state_by_step.get(step) or (yield from _load_table(execution, step))
        yield from batch.pair(batch.probe.group(rows, keys) if batch.probe else groups, last=True)
    else:
        yield from batch.pair_by_lookup()


def _seek_for(execution: Execution, step: JoinStep) -> Seek | None:
    """Return the seek by which a join is to find its matches, or None if it is to use an ordinary lookup.

    `step.probe` is a seek for an exists(), which takes a few matches at a time until one passes. It is preferred,
    unless the script has sent every match ahead already, with the left rows. An incomplete prefetch is dropped.
    """
    prefetch = execution.lookups.prefetched.get(step)  # its `task.parts` is what the script has left unread
    if not step.probe or (prefetch and not prefetch.task.parts):
        return step.seek if step.seek and seeking.is_of_use(execution, step.seek) else None
    if prefetch:
        note_rows_read(len(execution.lookups.prefetched.pop(step).task.page or ()))
    return step.probe


def _lookups_cost_more_than_reading_all(execution: Execution, step: JoinStep, left_rows: int) -> bool:
    """Decide whether a join that was planned as lookups should now read its whole table once instead.

    `reader.joins_loaded_whole` has the joins that have changed to doing so. `lookup_overhead` is the work that the
    server reports to have wasted on scattered keys.
    """
    reader = execution.lookups
    if step.prefers_full_read and execution.keeps_results and left_rows >= FIRST_PAGE:
        reader.joins_loaded_whole.add(step)
    has_evidence = bool(execution.snapshot.lookup_overhead or reader.joins_loaded_whole)
    return step.method != "load" and has_evidence and reader.should_load(step)


def _rows_with_join_keys(execution: Execution, step: JoinStep, page: list[Any]) -> tuple[list[Any], list[Any]]:
    """Return the rows of a page that may match, and their join keys.

    Where other libraries may write the table, a row that has come before under another join key is dropped.
    """
    rows, keys_of = step.filter_rows(execution.params, page), step.right_keys(execution.params)
    keys = keys_of(rows)
    if step.method in ("load", "seek") or not step.store.foreign_rows() or step.store.is_key(step.paths[0]):
        return rows, keys
    # Other libraries' writes are not logged, so a row could turn up under a second key.
    known_consistent = not (execution.lookups.foreign_rows or execution.snapshot.old_versions)
    steady = execution.seen_keys(step).only_consistent(rows, list(map(step.key, rows)), keys, known_consistent)
    return steady, keys if steady is rows else keys_of(steady)


def _load_table(execution: Execution, step: JoinStep) -> Op[tuple[list[Any], list[Any], RowsByKey]]:
    """Read the right table once, and hold its rows, their join keys, and the rows by key for the rest of the run."""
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
    if step.loaded_order is not None and execution.rows_needed:
        for group in groups.values():
            yield from sorting.sort(group, sorting.bind_sort_keys(step.loaded_order, execution.params))
            del group[execution.rows_needed :]
    loaded = execution.state_by_step[step] = (rows, keys, groups)
    return loaded


def _build_local_index(execution: Execution, step: JoinStep) -> Op[None]:
    """Read the right table once, and keep only an index from join key to primary key, in a temporary file."""
    index, store = LocalIndex(), step.store

    def take(page: list[Any], _last: bool) -> Op[None]:
        rows = step.filter_rows(execution.params, page)
        values = step.right_keys(execution.params)(rows)
        keys = map(store.key_text, map(store.key_kind.plain, map(step.key, rows)))
        index.add([value and value[0] for value in values] if step.has_tuple_keys else values, keys)
        yield from ()

    yield from execution.read(step, step.access.parts(execution.params), take)
    yield Compute(index.finish)
    execution.local_indexes[step] = index


def _load_summary(execution: Execution, step: JoinStep) -> Op[None]:
    """Hold all the right table's groups in place of its rows, or note that the indexes cannot give them."""
    rows = yield from summaries.fetch_all_groups(execution, step)
    if rows is None:
        execution.steps_without_summary.add(step)
    else:
        keys = step.right_keys(execution.params)(rows)
        execution.state_by_step[step] = (rows, keys, {} if step.band else group_by_key(rows, keys, {}))


def _lookups_for_keys(execution: Execution, step: JoinStep, keys: Collection[Any], one: bool) -> list[ShardLookup]:
    """Return the lookups for the rows with these keys, starting with what the server has prefetched.

    The script that read the left rows may have looked up some keys already. With `one`, one row for each key will do.
    """
    store, path, tasks = step.store, step.paths[0], []
    # Of a key that is a tuple, only the first item is looked up. Keys are converted if they are numbers
    # of another kind than the index holds, as when a float is joined to an int.
    values = dict.fromkeys(key[0] for key in keys) if step.has_tuple_keys else keys
    if step.converts_left_keys:
        values = {kinds.nearest(kinds.KINDS[path.kind], value) for value in values}
    prefetch = execution.lookups.prefetched.pop(step, None)
    if prefetch and prefetch.task.parts and not prefetch.keys <= set(map(str, values)):
        note_rows_read(len(prefetch.task.page or ()))  # to go on would read the matches of rows that were dropped
    elif prefetch:
        tasks.append(prefetch.task)
        values = [value for value in values if str(value) not in prefetch.keys]
    if index := execution.local_indexes.get(step):
        return execution.tasks(step, by_key_text(index.keys(values)))
    for shard, routed in step.routes(execution.params, values).items():
        tasks.append(execution.lookups.task(step, shard, store.equal(path, routed, one)))
    return tasks
