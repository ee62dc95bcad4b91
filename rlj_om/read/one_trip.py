"""Reads that one short script answers. They need no snapshot, since a script is one instant by itself."""

from collections.abc import Sequence
from typing import Any

from rlj_om.backends.pages import ValueNotGiven, parse_page, without_expired
from rlj_om.backends.store import Shard
from rlj_om.catalog.tables import Catalog
from rlj_om.expr.compile import Params
from rlj_om.plan.planner import group_by_slot
from rlj_om.plan.steps import IncludeStep, JoinStep, ProjectStep, QueryPlan, SortStep
from rlj_om.read import snapshot, sorting
from rlj_om.read.execution import group_by_key
from rlj_om.read.joins import pair_rows
from rlj_om.read.nested import attach
from rlj_om.schema.records.document import Doc, join_page
from rlj_om.schema.tables.table import Table
from rlj_om.schema.values import kinds
from rlj_om.scripts import sources
from rlj_om.scripts.calls import Retryable, run_script
from rlj_om.scripts.read_protocol import (
    ChildrenLookup,
    CountReply,
    CountRequest,
    EqualArguments,
    GetArguments,
    GetReply,
    LookupReply,
    LookupRequest,
    encode,
)
from rlj_om.wire.effects import Op
from rlj_om.wire.server import ScriptCall
from rlj_om.write import expiry, late_values

_MOST_ROWS_WITH_ONE_VALUE = 1000  # rows with one value, such as a row's children
_MOST_ROWS_BY_KEY = 8  # rows that a brief lookup may name, besides those that it takes by rank


def get(catalog: Catalog, table: Table, key: Any) -> Op[Sequence[Any] | None]:
    """The row with this key, as a list of at most one. None if a query is needed."""
    store = catalog.bound.get(table) or (yield from catalog.bind(table))
    if store.scattered:
        return None
    server, shard = catalog.server, store.shard_for(key)
    audits = server.begin_eviction_check(shard.slot)
    args = GetArguments(shard.packed, store.key_text(key), b"1" if audits else b"")
    found = GetReply._make((yield from run_script(server, ScriptCall(sources.GET, shard.prefix, args, True, audits))))
    text = found.doc
    if text and found.clock:
        catalog.expect_expiry(store, ((Doc(text).deadline or 0) - found.clock) / 1000)
        text = without_expired(store, text, found.clock)
    if catalog.expiring:
        yield from expiry.sweep(catalog, [])
    try:
        return parse_page(store, text or b"", store.loader(table))
    except ValueNotGiven:
        [text] = yield from late_values.complete_texts(catalog, store, table, [text or b""])
        return parse_page(store, text, store.loader(table))


def count(catalog: Catalog, plans: QueryPlan, params: Params, any_row: bool) -> Op[int | None]:
    """The number of a query's rows, or None if the whole plan must be run to tell."""
    root, counted = plans.candidates[0].root, plans.counter and plans.counter.counted(params, (None,))
    if counted is None:
        return None
    server, slots, calls = root.store.server, plans.slots, []
    if root.partitions:
        slots = group_by_slot(root.partitions(params))
    for slot, together in slots.items():
        request = CountRequest(
            [shard.wire_for_reading() for shard in together], counted, any_row, server.is_eviction_check_due(slot)
        )
        calls.append(
            ScriptCall(sources.COUNT, together[0].prefix, [encode(request)], checks_eviction=request.check_eviction)
        )
    yield from server.start_several(calls)
    total: int | None = 0
    due = []
    for together, call in zip(slots.values(), calls, strict=True):
        try:
            reply = CountReply._make((yield from run_script(server, call)))
        except Retryable:  # running the plan mends it
            total = None
            continue
        together[-1].remember_index_health(reply.health)
        due += [together[number - 1] for number in reply.due]
        total = None if total is None or reply.total is None else total + reply.total
    if total is not None and (due or catalog.expiring):
        yield from expiry.sweep(catalog, due)
    return total


def _call(
    plans: QueryPlan, shard: Shard, params: Params, offset: int, limit: int | None, audit: bool
) -> ScriptCall | None:
    plan = plans.candidates[0]
    access = plan.root.access
    if plans.named and access.equality_command and (command := access.equality_command(shard, params)):
        args = EqualArguments(encode(shard.wire_for_reading()), b"1" if audit else b"")
        return ScriptCall(sources.EQUAL, shard.prefix, [*args, *command], checks_eviction=audit)
    parts = access.ranked_parts(params, offset, limit, True) if access.ranked_parts else access.parts(params)
    if parts is None:
        return None
    request = LookupRequest(
        shard.wire_for_reading(),
        parts,
        _MOST_ROWS_WITH_ONE_VALUE if plans.fallback else _MOST_ROWS_BY_KEY,
        snapshot.BUDGET,
        audit,
    )
    if plan.children:
        store, [path] = plan.children.join.store, plan.children.join.paths
        key = kinds.nearest(plan.root.store.key_kind, params[plan.children.key])
        request.children = ChildrenLookup(
            store.shards[0].wire_for_reading(), store.equal(path, [key]), _MOST_ROWS_WITH_ONE_VALUE
        )
    return ScriptCall(sources.LOOKUP, shard.prefix, [encode(request)], brief=not plans.fallback, checks_eviction=audit)


def page(catalog: Catalog, plans: QueryPlan, params: Params, offset: int, limit: int | None) -> Op[list[Any] | None]:
    """The results of a brief plan, or None if the whole plan must be run to get them."""
    plan = plans.candidates[0]
    root, store = plan.root, plan.root.store
    shards = root.shards(params)
    if len(shards) != 1:
        return None
    [shard], server = shards, store.server
    call = _call(plans, shard, params, offset, limit, server.is_eviction_check_due(shard.slot))
    if call is None:
        return None
    try:
        found = LookupReply._make((yield from run_script(server, call)))
    except Retryable:  # running the plan mends it
        return None
    shard.remember_index_health(found.health)
    due = [shard] if found.due else []
    for other in plan.children.join.store.shards if plan.children else ():
        other.remember_index_health(found.children_health)
        due += [other] if found.children_due and other not in due else []
    if due or catalog.expiring:
        yield from expiry.sweep(catalog, due)
    if found.docs is None:
        return None
    rows = parse_page(store, without_expired(store, found.docs, found.clock), root.parse)
    in_order = found.sorted or len(rows) < 2
    if not in_order:  # a stale entry names a row again
        rows = list(dict(zip(map(root.key, rows), rows, strict=True)).values())
    rows = list(zip(root.filter_rows(params, rows)))
    for step in plan.steps if rows else ():
        if isinstance(step, ProjectStep):
            rows = step.results(params)(rows)
        elif isinstance(step, JoinStep):
            rows, in_order = _joined(step, params, rows[0], found), False
        elif isinstance(step, IncludeStep):
            assert plan.children
            for row in rows:  # unless a page has left it out
                yield from attach(step, params, [row], _joined(plan.children.join, params, row, found))
        elif isinstance(step, SortStep):
            if not in_order:
                yield from sorting.sort(rows, sorting.bind_sort_keys(step.order, params))
            rows = rows[offset - found.skipped :][:limit]
    return rows


def _joined(step: JoinStep, params: Params, left: tuple[Any, ...], found: LookupReply) -> list[Any]:
    """One row with each of its children."""
    docs = join_page(list(dict.fromkeys(found.children or ())))  # a stale entry names a row again
    rows = parse_page(step.store, without_expired(step.store, docs, found.clock), step.parse)
    rows = step.filter_rows(params, rows)
    groups, [key] = group_by_key(rows, step.right_keys(params)(rows), {}), step.left_keys(params)([left])
    return pair_rows(step, params, [left], [groups.get(key, ())], [False], last=True)
