"""Access paths that give rows in an order, so that reading can stop early or start in the middle."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rlj_om.backends.lookups import Part
from rlj_om.backends.sorted_sets.spans import IndexOrder
from rlj_om.backends.store import Store
from rlj_om.expr import aggregates, functions
from rlj_om.expr.compile import Params
from rlj_om.expr.nodes import Aggregate, IsNull, Not, Param, ScalarCall, SortKey, Term
from rlj_om.plan import keyset
from rlj_om.plan.access import FIRST_RADIUS, ORDERED, RANGE, AccessPath, circle_tests, describe_index
from rlj_om.plan.logical import Scan
from rlj_om.plan.matching import IndexMatch, index_matches, single_column_match
from rlj_om.plan.restrictions import restrictions
from rlj_om.schema.tables.table import Column
from rlj_om.schema.values import geo

MOST_RANKED = 1000  # rows that are taken by rank in one step

OrderedMatch = tuple[IndexMatch, IndexOrder]


def _best_for_order(found: list[OrderedMatch]) -> OrderedMatch | None:
    """Choose, of the matches that help with the order, the one that serves most conditions and then most keys."""
    helping = [(match, order) for match, order in found if order.depth > match.fixed or (order.total and match.fixed)]
    return max(
        helping,
        key=lambda fit: (len(fit[0].serves), fit[1].total or fit[1].mirror, fit[1].depth - fit[0].fixed),
        default=None,
    )


def _exact_match(
    store: Store, scan: Scan, keys: Sequence[SortKey], join_key: Column | None = None
) -> OrderedMatch | None:
    """Find an index whose spans hold just the rows that the scan wants, in about their order."""
    found = (
        index_matches(store, scan.source, scan.conditions, join_key)
        if store.reads_as_indexed(scan.source.table)
        else ()
    )
    return _best_for_order([(match, match.order(keys)) for match in found if match.serves_all_conditions])


def _ordered_path(
    match: IndexMatch, order: IndexOrder, description: str, position: dict[Term, Param | None] | None = None
) -> AccessPath:
    """Return a path that reads a match's one span in order, from its start or from a keyset page's position."""
    index, sorted_by = match.index, match.columns[match.fixed : order.depth]

    def parts(params: Params) -> list[Part]:
        spans = match.spans(params)
        if position and spans:
            values = [None if (last := position[column]) is None else params[last.number] for column in sorted_by]
            spans = index.starting_at(spans, match.fixed, values, order.reverse)
        return index.in_order(spans, order.reverse)

    return AccessPath(description, ORDERED, parts, match.serves, sorted_by, partial(index.passed, match.fixed))


def in_order(store: Store, scan: Scan, keys: Sequence[SortKey]) -> AccessPath | None:
    """Return a path that reads a table in the order of the first sort keys, so that reading can stop early."""
    match keys[0]:
        case SortKey(ScalarCall(functions.DISTANCE, (Column() as column, Param(centre))), False):
            return _nearest_first(store, scan, column, centre)
        case SortKey(ScalarCall(functions.IS_NULL, (Column() as column,))) if keys[1:] and keys[1].term is column:
            return _in_order_with_nulls_moved(store, scan, column, keys[1].descending)
    scattered = [test.condition for test in restrictions(scan.conditions) if test.is_scattered]
    conditions = [condition for condition in scan.conditions if condition not in scattered]
    found = [(match, match.order(keys)) for match in index_matches(store, scan.source, conditions)]
    fit = _best_for_order([(match, order) for match, order in found if order.depth > match.fixed])
    if not fit:
        return None
    description = f"{describe_index(store, fit[0].index.index)}, in order, until there are enough rows"
    return _ordered_path(*fit, description, keyset.position_in(scan.conditions, keys))


def _in_order_with_nulls_moved(store: Store, scan: Scan, column: Column, descending: bool) -> AccessPath | None:
    """Return a path with NULLs last if ascending, or first if descending. They are a span of their own."""
    present = in_order(store, Scan(scan.source, (*scan.conditions, Not(IsNull(column)))), [SortKey(column, descending)])
    found = index_matches(store, scan.source, (IsNull(column), *scan.conditions))
    fitting = [match for match in found if IsNull(column) in match.serves and not match.has_several_spans]
    if not (present and (beyond := present.is_past) and fitting):
        return None
    absent = max(fitting, key=lambda match: len(match.serves))

    def parts(params: Params) -> list[Part]:
        (*foreign_rows, values), nulls = present.parts(params), absent.index.in_order(absent.spans(params), False)[-1]
        return [*foreign_rows, nulls, values] if descending else [*foreign_rows, values, nulls]

    def is_past(last: Sequence[Any], rest: list[Part]) -> bool:
        if len(rest) != (1 if descending else 2):
            return len(rest) == 1 and last[0] is not None  # only the NULLs are left
        return descending if last[0] is None else beyond(last, rest)

    return replace(present, parts=parts, is_past=is_past)


def page_by_rank(store: Store, scan: Scan, keys: Sequence[SortKey]) -> AccessPath | None:
    """Return a path that reads just the rows within an offset and a limit, where they are the query's results."""
    fit = _exact_match(store, scan, keys)
    if not fit:
        return None
    match, order = fit
    index, window = match.index, match.index.window(order)

    def ranked_parts(params: Params, offset: int, limit: int | None, one_shard: bool) -> list[Part] | None:
        if limit is None:
            return None
        spans = match.spans(params)
        skip = offset if one_shard and len(spans) == 2 else 0
        return window(spans, skip, offset + limit - skip) if offset + limit - skip <= MOST_RANKED else None

    description = f"{describe_index(store, index.index)}, in order, taking the page by rank"
    if match.has_several_spans or order.depth == match.fixed:
        return AccessPath(description, RANGE, match.rows, match.serves, ranked_parts=ranked_parts)
    return replace(_ordered_path(match, order, description), ranked_parts=ranked_parts)


def first_rows_per_key(
    store: Store, scan: Scan, join_key: Column, keys: Sequence[SortKey], limit: int
) -> tuple[IndexMatch, Callable[[Params, Sequence[Any]], list[Part]]] | None:
    """Return an index and a function that looks up the first `limit` rows, in order, of each of a join's keys."""
    fit = _exact_match(store, scan, keys, join_key) if 0 < limit <= MOST_RANKED else None
    if not fit:
        return None
    match, window = fit[0], fit[0].index.window(fit[1])
    return match, lambda params, values: window(
        [end for value in values for end in match.spans(params, value)], 0, limit
    )


def min_max_path(store: Store, scan: Scan, wanted: Sequence[Aggregate], otherwise: AccessPath) -> AccessPath | None:
    """Return a path that reads just the ends of indexes, if every aggregate is an indexed column's MIN or MAX."""
    ends = []
    for item in wanted:
        if item.function not in (aggregates.MIN, aggregates.MAX) or not isinstance(item.term, Column):
            return None
        present = Scan(scan.source, (*scan.conditions, Not(IsNull(item.term))))
        fit = _exact_match(store, present, [SortKey(item.term, item.function is aggregates.MAX)])
        if not fit:
            return None
        ends.append((fit[0], fit[0].index.window(fit[1])))

    def ranked_parts(params: Params, _offset: int, _match_range: int | None, _one_shard: bool) -> list[Part]:
        return [part for match, window in ends for part in window(match.spans(params), 0, 1)]

    names = " and ".join(dict.fromkeys(describe_index(store, match.index.index) for match, _ in ends))
    return replace(otherwise, description=f"the ends of {names}", ranked_parts=ranked_parts) if ends else None


def _nearest_first(store: Store, scan: Scan, column: Column, centre: int) -> AccessPath | None:
    """Return a path that reads ever wider circles round a point. `centre` is its parameter's number."""
    path, nulls = column.path, single_column_match(store, column, [IsNull(column)])
    if not nulls or column.source is not scan.source or column.many or column.reshaped:
        return None
    located = Not(IsNull(column)) in scan.conditions
    located |= any(circle[0] is column for condition in scan.conditions for circle in circle_tests(condition))

    def circle(params: Params, radius: float) -> list[Part]:
        return [
            part for part in store.in_cells(path, geo.cover(params[centre], radius)) if part not in store.foreign_rows()
        ]

    def first(params: Params) -> list[Part]:
        before = nulls.rows(params) if column.nullable and not located else store.foreign_rows()  # NULL sorts first
        return before + circle(params, FIRST_RADIUS)

    description = f"ever wider circles in {describe_index(store, nulls.index.index)}, until there are enough rows"
    return AccessPath(description, ORDERED, first, circle=circle)
