"""Fetches a table's summary rows, as of a snapshot.

An `Op[T]` is a generator that yields its I/O for a sync or async driver to do, and returns a T. A summary is counts and
sums by group that the indexes give, in place of the rows. Inside a transaction the snapshot is shown each summary,
which the commit asks for again.

`fetch` and `step` are the plan's step that reads the table. The snapshot's `changed` has, for each shard, the keys of
the rows that have changed since the query's instant.
"""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec

from rlj_om.backends.commands import chunks
from rlj_om.backends.pages import parse_page
from rlj_om.backends.store import Shard
from rlj_om.plan.steps import JoinStep, ReadStep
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
    changed = snapshot.changed_keys(shard)
    if changed is None or len(changed) > MAX_CHANGED_ROWS or not snapshot.may_summarize:
        return None
    groups_wanted = None
    if execution.rows_needed and not isinstance(fetch, JoinStep):
        groups_wanted = execution.rows_needed + len(changed)  # each changed row may empty a group
    request = summary.request(execution.params, keys, groups_wanted)
    if request is None:
        return None
    request = {**request, "shard": snapshot.slots[shard.slot].index(shard) + 1, "changed": changed}
    if changed and not summary.keyed:  # they are to be taken out of the counts, which must then be exact
        request["any"] = False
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
    rows, snapshot, shards = [], execution.snapshot, fetch.shards(execution.params)
    assert fetch.summary
    for shard in shards:
        known_changes = len(snapshot.changed.get(shard, ()))
        found = yield from fetch_summary(execution, fetch, shard, ())
        if found is None:
            return None
        groups, changed_rows = found
        if snapshot.changed.get(shard):
            # The request has allowed for the changes that were known. Those rows are counted as they were instead.
            if len(fetch.store.shards) > 1 or len(snapshot.changed[shard]) > known_changes:
                return None
            unchanged = fetch.summary.without(groups, fetch.filter_rows(execution.params, changed_rows))
            if unchanged is None:
                return None
            groups = unchanged + fetch.filter_rows(execution.params, execution.old_versions(fetch))
            execution.from_summary = False
        rows += groups
    return rows


def fetch_groups_for_keys(
    execution: Execution, step: JoinStep, wanted: Collection[Any]
) -> Op[tuple[list[Any], set[Any]]]:
    """Return the groups of a join's keys, and the keys whose rows must be read instead."""
    assert step.summary
    rows, unsettled, keys_of = [], set[Any](), step.right_keys(execution.params)
    for shard, keys in step.routes(execution.params, wanted).items():
        for batch in chunks(list(keys), step.summary.batch):
            found = (
                None
                if step in execution.steps_without_summary
                else (yield from fetch_summary(execution, step, shard, batch))
            )
            if found is None:
                execution.steps_without_summary.add(step)
                unsettled.update(batch)
                continue
            groups, changed_rows = found
            rows += groups
            if execution.snapshot.changed.get(shard):  # a changed row has left one group and entered another
                unsettled.update(set(keys_of(changed_rows + execution.old_versions(step))).intersection(batch))
    if unsettled:
        rows = [row for row, key in zip(rows, keys_of(rows), strict=True) if key not in unsettled]
    return rows, unsettled
