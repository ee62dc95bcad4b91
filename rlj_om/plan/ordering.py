"""Access paths that give rows in an order, so that reading can stop early or start in the middle.

A `Scan` is a table with the conditions on that table alone. A span is a stretch of a sorted index, given by its low and
high ends. An `IndexMatch` is a sorted index fitted to conditions: it `serves` some of them, and equalities hold its
first `equality_count` fields. An `IndexOrder` says whether the index is read in `reverse`, in how many fields it then
agrees with the query's order, whether that settles the order (`is_total`), and whether it sorts the rest just the other
way round (`reverses_ties`). A lookup is a list of parts, each a dict that tells the read script one way to find rows. A
plan is cached without the query's constants. Each run supplies them as `params`, and a `Param` has the number of one.
Foreign rows are those that another library wrote. No sorted set lists them, so `foreign_rows()` gives the parts that
find them.

An `OrderedLookup` is parts that give rows in order, with a test of whether all that is left of them sorts after the
last row needed. A path's `ranked_parts` picks rows by their ranks instead, or gives None if it cannot.
`match.window(order)` makes the function for that, which takes the spans, the rows to skip and the rows to take. A
keyset position is the sort keys' values in the last row of the previous page.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from rlj_om.backends.lookups import Part
from rlj_om.backends.sorted_sets.ordered_reads import ordered_lookups
from rlj_om.backends.sorted_sets.spans import IndexOrder, OrderedLookup
from rlj_om.backends.store import Store
from rlj_om.expr import aggregates, functions
from rlj_om.expr.compile import CodeBuilder, Params
from rlj_om.expr.logic import conjuncts
from rlj_om.expr.nodes import (
    NULL,
    Aggregate,
    IsNull,
    Not,
    Or,
    Param,
    ScalarCall,
    SortKey,
    Term,
    aggregates_in,
    sources_in,
)
from rlj_om.plan import keyset
from rlj_om.plan.access import FIRST_RADIUS, ORDERED, RANGE, AccessPath, circle_tests, describe_index
from rlj_om.plan.logical import JoinGraph, LogicalDistinct, LogicalGroup, LogicalSort, Scan
from rlj_om.plan.matching import IndexMatch, index_matches, is_unique, single_column_match, whole_key_matches
from rlj_om.plan.output import compile_row_key, compile_sort
from rlj_om.plan.restrictions import restrictions
from rlj_om.plan.seeks import WantedMatches
from rlj_om.plan.steps import CutoffStep
from rlj_om.schema.tables.table import Column, Source
from rlj_om.schema.values import geo, kinds

MOST_RANKED = 1000  # rows that are taken by rank in one step
_MOST_UNMERGED = 60  # rows that are taken by rank from several spans, where a merge would read fewer
_MOST_BRANCHES = 8  # of an OR, that are each read in order

OrderedMatch = tuple[IndexMatch, IndexOrder]


def _best_for_order(found: list[OrderedMatch]) -> OrderedMatch | None:
    """Choose, of the matches that help with the order, the one that serves most conditions and then most keys."""
    helping = [
        (match, order)
        for match, order in found
        if order.agreeing_fields > match.equality_count or (order.is_total and match.equality_count)
    ]

    def merit(candidate: OrderedMatch) -> tuple[int, bool, int]:
        match, order = candidate
        settles_ties = order.is_total or order.reverses_ties
        return len(match.serves), settles_ties, order.agreeing_fields - match.equality_count

    return max(helping, key=merit, default=None)


def _matches(store: Store, scan: Scan) -> list[IndexMatch]:
    """Return a match for each sorted set from which the scan's rows could be read in an order."""
    source, conditions = scan.source, scan.conditions
    return [*index_matches(store, source, conditions), *whole_key_matches(store, source, conditions)]


def _exact_match(store: Store, scan: Scan, keys: Sequence[SortKey]) -> OrderedMatch | None:
    """Find an index whose spans hold just the rows that the scan wants, in about their order."""
    found = _matches(store, scan) if store.reads_as_indexed(scan.source.table) else ()
    return _best_for_order([(match, match.order(keys)) for match in found if match.serves_all_conditions])


def _merged_in_order(match: IndexMatch, keys: Sequence[SortKey]) -> OrderedMatch:
    """Return the match by which to merge the spans, and how far the sort keys agree with the order that this gives.

    The spans of a list are merged by the fields after the list's, unless the sort keys begin with that field itself.
    """
    ranged = match.with_list_as_ranges()
    order = ranged.order_across_spans(keys)
    return (ranged, order) if order.agreeing_fields > ranged.equality_count else (match, match.order_across_spans(keys))


def _ordered_path(
    match: IndexMatch,
    order: IndexOrder,
    description: str,
    position: dict[Term, Param | None] | None = None,
    written_start: Sequence[tuple[Param, Param]] = (),
) -> AccessPath:
    """Return a path that reads a match's spans in one order, from their start or from a keyset page's position.

    `position` has the parameter for each sort key's value there, or None for NULL. `written_start` is a position that
    the query's own conditions spell out, as in `a > x or (a = x and b > y)`. It has a pair of parameters for each
    key: that of the `>`, and that of the `=`.
    """
    index, sorted_by = match.index, match.columns[match.equality_count : order.agreeing_fields]
    columns = [*sorted_by, *match.tie_breakers(order)]

    def lookups(params: Params) -> list[OrderedLookup]:
        """Return the lookups for one run's constants, with the spans cut to begin at the position if there is one."""
        if not match.has_exact_spans(params):  # the lists of values are too long, so wider spans are read to their end
            return [OrderedLookup(match.rows(params), None)]
        spans, start = match.spans(params), []
        if position:
            start = [None if (last := position[column]) is None else params[last.number] for column in columns]
            spans = index.starting_at(spans, match.equality_count, start[: len(sorted_by)], order.reverse)
        elif len(values := _start_values(written_start, sorted_by, params)) > 1:  # one alone bounds the spans already
            spans = index.starting_at(spans, match.equality_count, values, order.reverse)
        return ordered_lookups(index, spans, match.equality_count, order, start)

    return AccessPath(description, ORDERED, match.rows, match.serves, columns, lookups)


def _start_values(start: Sequence[tuple[Param, Param]], columns: Sequence[Column], params: Params) -> list[Any]:
    """Return the leading columns' values at which reading may start, for `a > x or (a = x and b > y)`.

    `start` has each column's two parameters: that of the `>`, and that of the `=`. The values end where those differ,
    or are NULL, or are one that the column cannot hold, such as 1.5 for an integer. No entry marks such a place.
    """
    values = []
    for (bound, tie), column in zip(start, columns, strict=False):
        value = params[bound.number]
        if value is None or value != params[tie.number] or kinds.nearest(column.kind, value) != value:
            break
        values.append(value)
    return values


def _in_index_order(store: Store, scan: Scan, keys: Sequence[SortKey]) -> AccessPath | None:
    """Return the path through the index that has the order of the first sort keys and serves most conditions."""
    found = [_merged_in_order(match, keys) for match in _matches(store, scan)]
    fit = _best_for_order([(match, order) for match, order in found if order.agreeing_fields > match.equality_count])
    if not fit:
        return None
    manner = "merging its ranges in order" if fit[0].has_several_spans else "in order"
    description = f"{describe_index(store, fit[0].index.index)}, {manner}, until there are enough rows"
    sorted_by = fit[0].columns[fit[0].equality_count : fit[1].agreeing_fields]
    start = keyset.written_start(
        scan.conditions, [next(key for key in keys if key.term is column) for column in sorted_by]
    )
    return _ordered_path(*fit, description, keyset.position_in(scan.conditions, keys), start)


def _by_choosing_keys(store: Store, scan: Scan, keys: Sequence[SortKey]) -> AccessPath | None:
    """Return a path for a query such as `WHERE state = ? ORDER BY id`, whose index does not have the keys in order.

    A script looks through the value's entries and chooses the first primary keys, so only those rows are fetched.
    An order's `keys_descend` is None unless the query sorts next by primary keys that a script can put in order.
    """
    found = [(match, match.order(keys)) for match in _matches(store, scan) if match.equality_count]
    fitting = [
        (match, order)
        for match, order in found
        if order.keys_descend is not None and order.agreeing_fields == match.equality_count
        if not match.has_several_spans
    ]
    if not fitting:
        return None
    match, order = max(fitting, key=lambda fit: len(fit[0].serves))
    # These tests of the key say where the order starts. UP_TO is "NULL or at most".
    operators = ("<", "<=", functions.UP_TO) if order.keys_descend else (">", ">=")
    bounds = restrictions(scan.conditions, *operators, on=scan.source.key)
    key_class = int if store.key_kind is kinds.INT else str

    def lookups(params: Params) -> list[OrderedLookup]:
        # Any one bound will do, since the rows are still tested against them all.
        start = [params[test.number] for test in bounds if params[test.number].__class__ is key_class][-1:]
        return ordered_lookups(match.index, match.spans(params), match.equality_count, order, start)

    description = f"{describe_index(store, match.index.index)}, choosing the first primary keys inside Redis"
    return AccessPath(description, ORDERED, match.rows, match.serves, [scan.source.key], lookups, chooses_keys=True)


def _branches_in_order(store: Store, scan: Scan, node: Or, keys: Sequence[SortKey]) -> AccessPath | None:
    """Return a path that reads each branch of an OR in order, if an index serves each one."""
    others = tuple(condition for condition in scan.conditions if condition is not node)
    branches = []
    for branch in node.parts:
        own = conjuncts([branch])
        path = _in_index_order(store, Scan(scan.source, (*own, *others)), keys)
        if not (path and any(condition in path.serves for condition in own)):
            return None
        branches.append(path)
    if len({tuple(path.sorted_by) for path in branches}) > 1:
        return None
    functions_of_branches = [path.ordered_lookups for path in branches if path.ordered_lookups]
    return AccessPath(
        " together with ".join(dict.fromkeys(path.description for path in branches)),
        ORDERED,
        lambda params: [part for path in branches for part in path.parts(params)],
        [node, *(condition for condition in others if all(condition in path.serves for path in branches))],
        branches[0].sorted_by,
        lambda params: [lookup for lookups in functions_of_branches for lookup in lookups(params)],
    )


def in_order(store: Store, scan: Scan, keys: Sequence[SortKey]) -> Iterator[AccessPath]:
    """Yield the paths that read a table in the order of the first sort keys, so that reading can stop early."""
    match keys[0]:
        case SortKey(ScalarCall(functions.DISTANCE, (Column() as column, Param(centre))), descending=False):
            paths = [_nearest_first(store, scan, column, centre)]
        case SortKey(ScalarCall(functions.IS_NULL, (Column() as column,))) if keys[1:] and keys[1].term is column:
            paths = [_in_order_with_nulls_moved(store, scan, column, keys[1:])]
        case _:
            choices = [node for node in scan.conditions if isinstance(node, Or) and len(node.parts) <= _MOST_BRANCHES]
            paths = [_branches_in_order(store, scan, node, keys) for node in choices[:1]]
            paths = [path for path in paths if path] or [_in_index_order(store, scan, keys)]
            by_keys = _by_choosing_keys(store, scan, keys)
            if by_keys and not (paths[0] and set(by_keys.serves) <= set(paths[0].serves)):
                paths.append(by_keys)
    return filter(None, paths)


def first_groups_wanted(graph: JoinGraph) -> WantedMatches | None:
    """Return the order in which rows give a query's groups, if it wants a page of those and sorts by their keys.

    A table's primary key among those stands for all its fields.
    """
    match graph.above:
        case [LogicalGroup(keys=terms) | LogicalDistinct(terms=terms), LogicalSort(keys=keys, paged=True), *_]:
            leading = list(takewhile(lambda key: _is_fixed_by(terms, key.term), keys))
            # A further key keeps the path from stopping among rows that tie, which are all of one group.
            return WantedMatches([*leading, SortKey(NULL)], None, in_all=True) if leading else None
    return None


def _is_fixed_by(group_keys: Sequence[Term | Source], term: Term) -> bool:
    """Tell whether a term is a column that has one value in each group."""
    return isinstance(term, Column) and any(key in group_keys for key in (term, term.source, term.source.key))


def first_parents_wanted(graph: JoinGraph) -> WantedMatches | None:
    """Return the order of the first table's rows, if the query wants a page of groups that are those rows one for one.

    The page can then be picked before the other tables are read. They must be left-joined, and so drop no row.
    """
    match graph.above:
        case [LogicalGroup(keys=terms), LogicalSort(keys=keys, paged=True), *_] if len(graph.tables) > 1:
            parent = graph.tables[0].scan
            is_grouped_by_key = _settles_key(parent, terms) and not _settles_key(parent, ())  # one row needs no picking
            if graph.nearest or not is_grouped_by_key or not all(table.outer for table in graph.tables[1:]):
                return None
            # The fewest sort keys that tell the parents apart decide the order. There always are such, since every key
            # of the groups is a sort key too. They must be known before the join, as must the groups and the filters.
            prefixes = (keys[: count + 1] for count in range(len(keys)))
            deciding = next(prefix for prefix in prefixes if _settles_key(parent, [key.term for key in prefix]))
            if sources_in((terms, deciding, graph.conditions)) == {parent.source} and not aggregates_in(deciding):
                return WantedMatches(deciding, None, in_all=True)
    return None


def _settled_columns(scan: Scan, terms: Sequence[Term]) -> set[Column]:
    """Return the scan's columns that are among the terms, or that an equality holds to one value."""
    own = {term for term in terms if isinstance(term, Column) and term.source is scan.source}
    return own | {test.column for test in restrictions(scan.conditions, "==")}


def _settles_key(scan: Scan, terms: Sequence[Term]) -> bool:
    """Tell whether those of the scan's rows that agree in the terms have the same primary key."""
    settled, key = _settled_columns(scan, terms), scan.source.key
    return key in settled or settled.issuperset(map(scan.source.column, key.fields))


def has_one_row_in_each_group(store: Store, scan: Scan, graph: JoinGraph) -> bool:
    """Tell whether the query is grouped by the scan's primary key, or by fields that are declared unique.

    Each group then has one row of the scan's table, so counting its rows by group in an index would save nothing.
    NULLs and rows from other libraries can repeat a unique value, so only a choice of plan may rest on this.
    """
    match graph.above[0]:
        case LogicalGroup(keys=terms):
            paths = [column.path for column in _settled_columns(scan, terms)]
            return _settles_key(scan, terms) or is_unique(store, *paths)
    return False


def cutoff_of_groups(graph: JoinGraph, path: AccessPath, code: CodeBuilder) -> CutoffStep:
    """Build the step that ends the reading of a path in the order of `first_groups_wanted`, once a page is whole."""
    wanted = first_groups_wanted(graph)
    assert wanted
    keys = [key for key in wanted.keys if key.term in path.sorted_by]
    return CutoffStep(order=compile_sort(code, keys), leading_sort_key=compile_row_key(code, path.sorted_by))


def _in_order_with_nulls_moved(store: Store, scan: Scan, column: Column, keys: Sequence[SortKey]) -> AccessPath | None:
    """Return a path with NULLs last if the first key ascends, and otherwise first. They are a span of their own."""
    descending = keys[0].descending
    scattered = [test.condition for test in restrictions(scan.conditions) if test.is_scattered]
    conditions = [condition for condition in scan.conditions if condition not in scattered]
    present = _in_index_order(store, Scan(scan.source, (*conditions, Not(IsNull(column)))), keys)
    found = index_matches(store, scan.source, (IsNull(column), *scan.conditions))
    fitting = [match for match in found if IsNull(column) in match.serves and not match.has_several_spans]
    if not (present and (present_lookups := present.ordered_lookups) and fitting):
        return None
    absent = max(fitting, key=lambda match: len(match.serves))

    def lookups(params: Params) -> list[OrderedLookup]:
        """Return one lookup that has a part for the values and a part for the NULLs, in the query's order."""
        [((*foreign_rows, values), beyond, narrowed)] = present_lookups(params)
        nulls = absent.index.in_order(absent.spans(params), reverse=False)[-1]
        parts_left_among_values = 1 if descending else 2  # that are unread, while the values are being read

        def is_past(last: Sequence[Any], rest: list[Part]) -> bool:
            """Tell whether the unread parts, `rest`, all sort after the row whose sort keys are `last`."""
            if len(rest) != parts_left_among_values:
                return len(rest) == 1 and last[0] is not None  # only the NULLs are left
            return descending if last[0] is None else bool(beyond and beyond(last, rest))

        def without_later_ties(last: Sequence[Any], rest: list[Part]) -> list[Part]:
            is_among_values = len(rest) == parts_left_among_values and last[0] is not None
            return narrowed(last, rest) if narrowed and is_among_values else rest

        parts = [*foreign_rows, *((nulls, values) if descending else (values, nulls))]
        return [OrderedLookup(parts, is_past, without_later_ties)]

    return replace(present, parts=lambda params: lookups(params)[0].parts, ordered_lookups=lookups)


def page_by_rank(store: Store, scan: Scan, keys: Sequence[SortKey]) -> AccessPath | None:
    """Return a path that reads just the rows within an offset and a limit, where they are the query's results."""
    fit = _exact_match(store, scan, keys)
    if not fit:
        return _keyset_page_by_rank(store, scan, keys)
    match, order = fit
    index, window = match.index, match.window(order)
    merged, merged_order = _merged_in_order(match, keys)
    can_merge = merged_order.agreeing_fields > match.equality_count

    def ranked_parts(params: Params, offset: int, limit: int | None, one_shard: bool) -> list[Part] | None:
        """Return the lookup of just the page's rows, or None if it is too long or a merge would read fewer."""
        if limit is None or not match.has_exact_spans(params):
            return None
        spans = match.spans(params)
        is_one_span = len(spans) == 2  # the list has both ends of each
        skip = offset if one_shard and is_one_span else 0  # otherwise any span may have the rows before the page
        take = offset + limit - skip
        is_better_merged = can_merge and len(spans) > 2 and take * len(spans) // 2 > _MOST_UNMERGED
        return None if take > MOST_RANKED or is_better_merged else window(spans, skip, take)

    description = f"{describe_index(store, index.index)}, in order, taking the page by rank"
    if not can_merge:
        return AccessPath(description, RANGE, match.rows, match.serves, ranked_parts=ranked_parts)
    return replace(_ordered_path(merged, merged_order, description), ranked_parts=ranked_parts)


def _keyset_page_by_rank(store: Store, scan: Scan, keys: Sequence[SortKey]) -> AccessPath | None:
    """Return a path that reads just the page after a keyset position, if one span of an index has the whole order."""
    position = keyset.position_in(scan.conditions, keys)
    if not position:
        return None
    others = tuple(condition for condition in scan.conditions if keyset.position_of(condition, keys) != position)
    fit = _exact_match(store, Scan(scan.source, others), keys)
    if not fit:
        return None
    match, order = fit
    index, window = match.index, match.window(order)
    sorted_by = match.columns[match.equality_count :]
    has_whole_order = order.agreeing_fields == len(index.fields) and sorted_by == [key.term for key in keys]
    if match.has_several_spans or not (order.is_total and has_whole_order):
        return None

    def ranked_parts(params: Params, offset: int, limit: int | None, one_shard: bool) -> list[Part] | None:
        if limit is None or offset or limit > MOST_RANKED:
            return None
        values = [None if last is None else params[last.number] for last in position.values()]
        spans = index.starting_after(match.spans(params), match.equality_count, values, order.reverse)
        return None if spans is None else window(spans, 0, limit)

    description = f"{describe_index(store, index.index)}, in order, taking the page by rank"
    return replace(_ordered_path(match, order, description, position), ranked_parts=ranked_parts)


def extreme_of(wanted: Sequence[Aggregate]) -> tuple[Column, SortKey] | None:
    """Return a column and the order whose first row, NULLs apart, gives all the aggregates: one MIN or one MAX."""
    match wanted:
        case [Aggregate(function=aggregates.MIN | aggregates.MAX as function, term=Column() as column)]:
            return column, SortKey(column, function is aggregates.MAX)
    return None


def without_nulls(scan: Scan, column: Column) -> Scan:
    """Return the scan without the rows where the column is NULL, if it is one of that table's."""
    if column.source is not scan.source or not column.nullable:
        return scan
    return Scan(scan.source, (*scan.conditions, Not(IsNull(column))))


def min_max_path(store: Store, scan: Scan, wanted: Sequence[Aggregate], otherwise: AccessPath) -> AccessPath | None:
    """Return a path that reads just the ends of indexes, if every aggregate is an indexed column's MIN or MAX.

    `otherwise` is the path to read where the ranks cannot be used.
    """
    ends = []
    for item in wanted:
        if item.function not in (aggregates.MIN, aggregates.MAX) or not isinstance(item.term, Column):
            return None
        present = Scan(scan.source, (*scan.conditions, Not(IsNull(item.term))))
        fit = _exact_match(store, present, [SortKey(item.term, item.function is aggregates.MAX)])
        if not fit:
            return None
        ends.append((fit[0], fit[0].window(fit[1])))

    def ranked_parts(params: Params, _offset: int, _limit: int | None, _one_shard: bool) -> list[Part] | None:
        if not all(match.has_exact_spans(params) for match, _ in ends):
            return None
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
    return AccessPath(description, ORDERED, first, parts_within_radius=circle)
