"""Reads that one round trip answers. They need no snapshot, since a script is one instant by itself.

An `Op[T]` is a generator that yields its I/O for a sync or async driver to do, and returns a T. A `Store` is a table as
Redis holds it, with its indexes, and a `Shard` is one partition of that.

A plan's root is the step that reads its table. A plan has a `fallback` if its rows may prove too many for one script.
In a reply, `due` says that there are expired rows for `expiry.sweep` to clear away, and `health` is news of the
RediSearch index. Now and then a call also checks that the server's eviction policy is safe.
"""

from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Any

from msgspec import structs

from rlj_om.backends.pages import ValueNotGiven, parse_page, without_expired
from rlj_om.backends.store import Shard
from rlj_om.catalog import direct_reads
from rlj_om.catalog.tables import Catalog
from rlj_om.expr.compile import Params
from rlj_om.plan.planner import group_by_slot
from rlj_om.plan.plans import EqualityPlan, IndexCountPlan, ParentAndChildrenPlan, SinglePagePlan
from rlj_om.plan.steps import GroupStep, IncludeStep, JoinStep, ProjectStep, SortStep
from rlj_om.read import index_checks, snapshot, sorting, unread_rows
from rlj_om.read.execution import group_by_key
from rlj_om.read.joins import pair_rows
from rlj_om.read.nested import attach
from rlj_om.read.without_script import scriptless_read
from rlj_om.schema.records.document import ANY_EXPIRES_MARK, Doc, join_page
from rlj_om.schema.tables.table import Table
from rlj_om.schema.values import kinds
from rlj_om.scripts import sources
from rlj_om.scripts.calls import Retryable, run_script
from rlj_om.scripts.constants import FEW_CHILDREN
from rlj_om.scripts.read_protocol import (
    ChildrenLookup,
    CountReply,
    CountRequest,
    EqualArguments,
    GetArguments,
    GetReply,
    LookupReply,
    LookupRequest,
    ShardWire,
    encode,
)
from rlj_om.wire.effects import Op
from rlj_om.wire.server import ScriptCall
from rlj_om.write import expiry, late_values

_MOST_ROWS_WITH_ONE_VALUE = 1000  # rows with one value, such as a row's children
_MOST_ROWS_BY_KEY = 8  # rows that a brief lookup may name, besides those that it takes by rank


def get(catalog: Catalog, table: Table, key: Any) -> Op[Sequence[Any] | None]:
    """Return the row with this key, as a list of at most one, or None if the key does not tell its partition.

    It tries a plain Redis command first, and a script where that cannot tell. Parsing raises ValueNotGiven for a row
    that was stored before a field was added, which is then given its value.
    """
    store = catalog.bound_stores.get(table) or (yield from catalog.bind(table))
    if store.partitions_ignore_key:
        return None
    shard, key_text, text = store.shard_for(key), store.key_text(key), None
    if not catalog.server.is_eviction_check_due(shard.slot):
        text = yield from direct_reads.read_row(shard, key_text)
    if text and ANY_EXPIRES_MARK in text:  # only the server's clock can tell what is left of it
        direct_reads.leave_to_scripts(shard)
        text = None
    if text is None:
        text = yield from _get_by_script(catalog, shard, key_text)
    if catalog.next_expiry_by_table:
        yield from expiry.sweep(catalog, [])
    try:
        return parse_page(store, text or b"", store.loader(table))
    except ValueNotGiven:
        [text] = yield from late_values.complete_texts(catalog, store, table, [text or b""])
        return parse_page(store, text, store.loader(table))


def _get_by_script(catalog: Catalog, shard: Shard, key: str) -> Op[bytes | None]:
    """Return a row's text, or nothing if it is absent or has expired. It also checks the eviction policy when due."""
    server = catalog.server
    checks_eviction = server.begin_eviction_check(shard.slot)
    args = GetArguments(shard.packed, key, b"1" if checks_eviction else b"")
    call = ScriptCall(sources.GET, shard.prefix, args, brief=True, checks_eviction=checks_eviction)
    found = GetReply._make((yield from run_script(server, call)))
    if not (found.doc and found.clock):  # the script gives its clock only with a row that has a deadline
        return found.doc
    catalog.expect_expiry(shard.store, ((Doc(found.doc).deadline or 0) - found.clock) / 1000)
    return without_expired(shard.store, found.doc, found.clock)


def count(
    catalog: Catalog, plans: IndexCountPlan, params: Params, any_row: bool, takes_foreign_rows: bool = False
) -> Op[int | None]:
    """Return the number of a query's rows from the indexes, or None if the whole plan must be run to tell.

    With `any_row`, it only matters whether there is a row. A reply's `unread` rows must still be shown not to have
    expired. With `takes_foreign_rows`, a few rows that other libraries have added are read and tested beside the index.
    """
    root, counted = plans.candidates[0].root, plans.counter.counted(params, (None,))
    if counted is None:
        return None
    server, calls = root.store.server, []
    slots = group_by_slot(root.partitions(params)) if root.partitions else plans.slots
    for slot, (first, *others) in slots.items():
        check_eviction = server.is_eviction_check_due(slot)
        other_wires = [shard.wire_for_one_script(check_eviction) for shard in others]
        request = CountRequest(other_wires, counted, any_row, check_eviction, takes_foreign_rows)
        calls.append((yield from index_checks.call_for(first, partial(_count_call, request), check_eviction)))
    yield from server.start_several(calls)
    total: int | None = 0
    due = []
    for together, call in zip(slots.values(), calls, strict=True):
        try:
            reply = CountReply._make((yield from run_script(server, call)))
            if reply.unread and not (yield from unread_rows.are_there(together[-1], reply.unread)):
                total = None
            if reply.foreign_rows and total is not None:
                rows = parse_page(root.store, join_page(reply.foreign_rows), root.parse)
                total += len(root.filter_rows(params, rows))
        except (Retryable, ValueNotGiven):  # running the plan mends it
            total = None
            continue
        together[-1].remember_index_health(reply.health)
        due += [together[number - 1] for number in reply.due]
        total = None if total is None or reply.total is None else total + reply.total
    if total is not None and (due or catalog.next_expiry_by_table):
        yield from expiry.sweep(catalog, due)
    return total


def _count_call(request: CountRequest, wire: ShardWire) -> ScriptCall:
    """Return the script call for a request, with one more shard before those that it has."""
    argument = encode(structs.replace(request, shards=[wire, *request.shards]))
    return ScriptCall(sources.COUNT, wire["prefix"], [argument], checks_eviction=request.check_eviction)


def _page_call(
    plan: SinglePagePlan, shard: Shard, params: Params, offset: int, limit: int | None, check_eviction: bool
) -> Op[ScriptCall | None]:
    """Return the script call that reads the plan's rows, or None if the page is too large to take by rank."""
    root = plan.candidates[0].root
    access, children = root.access, None
    if isinstance(plan, EqualityPlan) and access.equality_command:
        command = access.equality_command(shard, params)
        if command:
            args = EqualArguments(encode(shard.wire_for_one_script(check_eviction)), b"1" if check_eviction else b"")
            return ScriptCall(sources.EQUAL, shard.prefix, [*args, *command], checks_eviction=check_eviction)
    # A path with `ranked_parts` picks just the page's rows, by their positions in an index.
    is_one_shard = True  # so the script itself can skip the offset
    parts = access.ranked_parts(params, offset, limit, is_one_shard) if access.ranked_parts else access.parts(params)
    if parts is None:
        return None
    if isinstance(plan, ParentAndChildrenPlan):
        store, [path] = plan.join.store, plan.join.paths
        key = kinds.nearest(root.store.key_kind, params[plan.key_parameter])
        children_wire = store.shards[0].wire_for_one_script(check_eviction)
        most_children = FEW_CHILDREN if plan.fallback else _MOST_ROWS_WITH_ONE_VALUE
        children = ChildrenLookup(children_wire, store.equal(path, [key]), most_children)

    def make_call(wire: ShardWire) -> ScriptCall:
        most_rows = _MOST_ROWS_WITH_ONE_VALUE if plan.fallback else _MOST_ROWS_BY_KEY
        if plan.skip and not plan.skip.notes.runs_to_skip:  # for more rows, a free field is better skipped
            most_rows = min(most_rows, plan.skip.least_rows)
        request = encode(LookupRequest(wire, parts, most_rows, snapshot.BUDGET, check_eviction, children))
        return ScriptCall(sources.LOOKUP, shard.prefix, [request], not plan.fallback, check_eviction)

    if not parts or parts[0]["op"] == "get":  # rows by their keys need no index
        return make_call(shard.wire_for_one_script(check_eviction))
    return (yield from index_checks.call_for(shard, make_call, check_eviction))


def _page_by_script(catalog: Catalog, plan: SinglePagePlan, shard: Shard, call: ScriptCall) -> Op[LookupReply | None]:
    """Run a page's script and act on its news. Return its reply, or None if that lacks the rows."""
    try:
        reply = LookupReply._make((yield from run_script(shard.store.server, call)))
        if reply.unread and not (yield from unread_rows.are_there(shard, reply.unread)):
            return None
    except Retryable:  # running the plan page by page mends it
        return None
    shard.remember_index_health(reply.health)
    with_expired_rows = [shard] if reply.due else []
    if isinstance(plan, ParentAndChildrenPlan):
        [children_shard] = plan.join.store.shards
        children_shard.remember_index_health(reply.children_health)
        if reply.children_due and children_shard not in with_expired_rows:
            with_expired_rows.append(children_shard)
    if with_expired_rows:
        yield from expiry.sweep(catalog, with_expired_rows)
    return None if reply.docs is None else reply


def page(
    catalog: Catalog, plan: SinglePagePlan, params: Params, offset: int, limit: int | None
) -> Op[list[Any] | None]:
    """Return the plan's results from plain commands or one script, or None if it must be run page by page.

    The general executor would give the same results from these rows, but takes 1.2 to 1.45 times as long.
    """
    root = plan.candidates[0].root
    shards = root.shards(params)
    if len(shards) != 1:
        return None
    [shard], scriptless, now = shards, scriptless_read(plan), monotonic()
    check_eviction = root.store.server.is_eviction_check_due(shard.slot)
    found = (
        (yield from scriptless.run(shard, params)) if now < scriptless.allowed_until and not check_eviction else None
    )
    if found:
        texts, child_texts, clock, is_sorted = found[0], found[-1], 0, False
    else:
        call = yield from _page_call(plan, shard, params, offset, limit, check_eviction)
        reply = (yield from _page_by_script(catalog, plan, shard, call)) if call else None
        if reply is None:
            return None
        texts, child_texts, clock, is_sorted = reply.docs or [], reply.children or [], reply.clock, bool(reply.sorted)
        offset -= reply.skipped
        if texts or not isinstance(plan, ParentAndChildrenPlan):  # or else it has not looked at the children's table
            scriptless.note_script(shard, now)
    if catalog.next_expiry_by_table:
        yield from expiry.sweep(catalog, [])
    rows = parse_page(root.store, without_expired(root.store, join_page(texts), clock), root.parse)
    children = []
    if rows and child_texts and isinstance(plan, ParentAndChildrenPlan):
        docs, store = join_page(list(dict.fromkeys(child_texts))), plan.join.store  # a stale entry names a row again
        children = parse_page(store, without_expired(store, docs, clock), plan.join.parse)
    return (yield from run_steps(plan, params, rows, children, limit, offset, is_sorted))


def run_steps(
    plan: SinglePagePlan,
    params: Params,
    rows: list[Any],
    children: list[Any],
    limit: int | None,
    offset: int,
    are_sorted: bool = False,
) -> Op[list[Any]]:
    """Filter, join, group, sort and project the root's rows. `children` are the rows that the plan joins, if any."""
    physical = plan.candidates[0]
    root, in_order = physical.root, are_sorted or len(rows) < 2
    if not in_order:  # a stale index entry names a row again
        rows = list(dict(zip(map(root.key, rows), rows, strict=True)).values())
    rows = list(zip(root.filter_rows(params, rows)))
    if not (rows or physical.groups_rows):
        return rows
    for step in physical.steps:
        if isinstance(step, ProjectStep):
            rows = step.results(params)(rows)
        elif isinstance(step, JoinStep):
            rows, in_order = _with_children(step, params, rows[0], children), False
        elif isinstance(step, GroupStep):
            step.add(params)(rows, groups := dict[Any, Any]())
            rows, in_order = list(step.finish(params)(groups, [()])), False
        elif isinstance(step, IncludeStep):
            assert isinstance(plan, ParentAndChildrenPlan)
            for row in rows:  # the one parent, unless the offset or the limit has left it out
                yield from attach(step, params, [row], _with_children(plan.join, params, row, children))
        elif isinstance(step, SortStep):
            if not in_order:
                yield from sorting.sort(rows, sorting.bind_sort_keys(step.order, params))
            rows = rows[offset:][:limit]
    return rows


def _with_children(step: JoinStep, params: Params, left: tuple[Any, ...], children: list[Any]) -> list[Any]:
    """Return the parent's row joined with each of its children."""
    rows = step.filter_rows(params, children)
    groups, [key] = group_by_key(rows, step.right_keys(params)(rows), {}), step.left_keys(params)([left])
    return pair_rows(step, params, [left], [groups.get(key, ())], [False], last=True)
