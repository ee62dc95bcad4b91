"""Fetches a table's summary rows, as of a snapshot.

An `Op[T]` is a generator that yields its I/O for a sync or async driver to do, and returns a T. A summary is counts and
sums by group that the indexes give, in place of the rows. Inside a transaction the snapshot is shown each summary,
which the commit asks for again.

`fetch` and `step` are the plan's step that reads the table. The snapshot's `changed` has, for each shard, the keys of
the rows that have changed since the query's instant. A transaction's own rows count as changed too. The indexes have
the stored versions of such rows, so those are taken out of the groups, and the versions that the reader should see
(`old_versions`) go beside the groups as ordinary rows.
"""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec

from rlj_om.backends.commands import chunks
from rlj_om.backends.pages import parse_page
from rlj_om.backends.store import Shard
from rlj_om.plan.steps import JoinStep, ReadStep
from rlj_om.plan.summaries.counts import SeekCountSummary
from rlj_om.read import unread_rows
from rlj_om.read.execution import Execution
from rlj_om.schema.records.document import join_page
from rlj_om.scripts.constants import MAX_CHANGED_ROWS
from rlj_om.scripts.read_protocol import SummaryReply
from rlj_om.wire.effects import Op


class ExpiredRowsInTheWay(Exception):
    """Expired rows are in the way of a summary. The query may start again once they are cleared away."""

    def __init__(self, shards: list[Shard]) -> None:
        self.shards = shards


def changes_seen(execution: Execution, fetch: ReadStep) -> int:
    """Return how many of a table's rows other writers are known to have changed since the query's instant.

    A summary can be corrected only for the changes that were known when it was asked for.
    """
    return sum(len(execution.snapshot.changed.get(shard, ())) for shard in fetch.store.shards)


def _looks_changed_keys_up(fetch: ReadStep) -> bool:
    """Tell whether a join wants only one match for each key, which is cheaper to fetch than an exact count."""
    return isinstance(fetch, JoinStep) and fetch.needs_only_one_match and bool(fetch.summary and fetch.summary.keyed)


def _without_changed_rows(
    execution: Execution, fetch: ReadStep, groups: list[Any], changed_rows: list[Any]
) -> list[Any] | None:
    """Return the groups less the changed rows that they include, or None if that cannot be worked out."""
    assert fetch.summary
    included = fetch.filter_rows(execution.params, changed_rows)
    return fetch.summary.without(groups, included) if included else groups


def fetch_summary(
    execution: Execution, fetch: ReadStep, shard: Shard, keys: Sequence[Any]
) -> Op[tuple[list[Any], list[Any]] | None]:
    """Return a shard's summary rows, or None if its indexes cannot give them exactly.

    With them come the rows that have changed since the instant, as they were when the summary was made.

    `keys` are the join keys whose groups are wanted, and are empty for all groups.
    """
    summary, snapshot = fetch.summary, execution.snapshot
    assert summary
    if fetch.store.is_in_memory:
        groups = yield from snapshot.groups_in_memory(fetch, shard, summary.request(execution.params, keys))
        return None if groups is None else (fetch.filter_rows(execution.params, groups), [])
    join_keys = set(keys) if summary.keyed and not isinstance(summary, SeekCountSummary) else None
    changed = snapshot.changed_keys_for_summary(shard, fetch, execution.params, join_keys)
    if changed is None or len(changed) > MAX_CHANGED_ROWS or not snapshot.may_summarize:
        return None
    groups_wanted = None
    if execution.rows_needed and not isinstance(fetch, JoinStep):
        groups_wanted = execution.rows_needed + len(changed)  # each changed row may empty a group
    request = summary.request(execution.params, keys, groups_wanted)
    if request is None:
        return None
    request = {**request, "shard": snapshot.slots[shard.slot].index(shard) + 1, "changed": changed}
    if changed and not _looks_changed_keys_up(
        fetch
    ):  # they are to be taken out of the counts, which must then be exact
        request["any"] = False
    if execution.most_groups:
        request["most_groups"] = execution.most_groups
    request["takes_foreign_rows"] = not (snapshot.is_in_transaction or isinstance(fetch, JoinStep))
    reply = yield from snapshot.receive((yield from snapshot.send(shard.slot, [], ahead=False, summary=request)))
    if reply.summary is None:
        if execution.may_sweep and shard in snapshot.shards_to_sweep:
            raise ExpiredRowsInTheWay(snapshot.shards_to_sweep)
        return None
    found, store = SummaryReply._make(reply.summary), fetch.store
    if not (yield from unread_rows.are_there(shard, found.unconfirmed)):
        return None
    if not snapshot.watch_summary(shard, request, found, fetch, execution.params):
        return None
    try:
        rows = summary.rows(
            join_page(found.docs or []), found.counts or [], keys, lambda page: parse_page(store, page, fetch.parse)
        )
    except msgspec.DecodeError:  # the totals are damaged, or hold a value that the model no longer allows
        return None
    if summary.needs_filtering:
        rows = fetch.filter_rows(execution.params, rows)
    if found.end_rows:
        end_rows = parse_page(store, join_page(found.end_rows), fetch.parse)
        rows += summary.end_rows(fetch.filter_rows(execution.params, end_rows))
    if found.foreign_rows:  # each stands for itself
        rows += fetch.filter_rows(execution.params, parse_page(store, join_page(found.foreign_rows), fetch.parse))
        execution.from_summary = False
    changed_rows = parse_page(store, found.unsettled, fetch.parse)
    return rows, changed_rows


def fetch_all_groups(execution: Execution, fetch: ReadStep) -> Op[list[Any] | None]:
    """Return every group that meets the table's conditions, or None if its rows must be read."""
    rows, changes_at_start, has_changed_rows = [], changes_seen(execution, fetch), False
    for shard in fetch.shards(execution.params):
        found = yield from fetch_summary(execution, fetch, shard, ())
        groups = found and _without_changed_rows(execution, fetch, *found)
        has_changed_rows |= bool(execution.snapshot.changed.get(shard))
        if groups is None or (has_changed_rows and changes_seen(execution, fetch) > changes_at_start):
            return None
        rows += groups
    if has_changed_rows:
        rows += fetch.filter_rows(execution.params, execution.old_versions(fetch))
        execution.from_summary = False  # ordinary rows are now mixed with the groups
    return rows


def fetch_groups_for_keys(
    execution: Execution, step: JoinStep, wanted: Collection[Any]
) -> Op[tuple[list[Any], set[Any]]]:
    """Return the groups of a join's keys, and the keys whose rows must be read instead."""
    assert step.summary
    rows, unsettled, keys_of = [], set[Any](), step.right_keys(execution.params)
    changes_at_start, touched = changes_seen(execution, step), set[Any]()  # the keys that a changed row has or had
    for shard, keys in step.routes(execution.params, wanted).items():
        for batch in chunks(list(keys), step.summary.batch):
            found = (
                None
                if step in execution.steps_without_summary
                else (yield from fetch_summary(execution, step, shard, batch))
            )
            groups = found and _without_changed_rows(execution, step, *found)
            if found is None or groups is None:
                execution.steps_without_summary.add(step)
                unsettled.update(batch)
                continue
            rows += groups
            if execution.snapshot.changed.get(shard):
                touched.update(set(keys_of(found[1])).intersection(batch))
                touched.update(keys_of(_old_versions_with_keys(execution, step, set(batch))))
    if _looks_changed_keys_up(step) or changes_seen(execution, step) > changes_at_start:
        unsettled |= touched
    elif touched:
        rows += _old_versions_with_keys(execution, step, touched)
    if unsettled:
        rows = [row for row, key in zip(rows, keys_of(rows), strict=True) if key not in unsettled]
    return rows, unsettled


def _old_versions_with_keys(execution: Execution, step: JoinStep, keys: set[Any]) -> list[Any]:
    """Return the changed rows, as the reader sees them, that meet a join's conditions and have one of these keys."""
    rows = step.filter_rows(execution.params, execution.old_versions(step, keys if step.method == "equal" else None))
    return [row for row, key in zip(rows, step.right_keys(execution.params)(rows), strict=True) if key in keys]
