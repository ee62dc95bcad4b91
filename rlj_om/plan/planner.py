"""Plans a query: rewrites its logical plan, chooses where it may start, and builds the steps from each such place.

A `Spec` is a query's clauses. It is `plain` if it has no grouping, paging
or vector search. A `Scan` is a table with the conditions on that table alone. An access path is a way to find a table's
rows. Its rank says how few it should name: from the best, ONE, FEW, EQUAL, RANGE, ORDERED and ALL. A summary is counts
and sums by group that the indexes give, in place of the rows.

A `JoinGraph` has the query's `tables`, the `conditions` that are left between them, any vector search (`nearest`), and
the operators `above` the joins, lowest first. A path's `ranked_parts` picks just a page's rows by their ranks, and its
`equality_command` names one value's rows in one Redis command.

A plan with a fallback also holds another form of the query, to which a run turns unless the first form proves cheap.
A listing is an uncorrelated subquery of such a form, which is run first. A plan has a candidate for each start, whose
`root` reads the first table. A seek finds a left row's matches in a sorted index, and `is_exact` if it finds no others.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from rlj_om.backends.store import Shard, Store
from rlj_om.errors import QueryError, SchemaError
from rlj_om.expr import full_text
from rlj_om.expr.compile import CodeBuilder
from rlj_om.expr.nodes import (
    Exists,
    In,
    IncludeClause,
    InQuery,
    NearestClause,
    Not,
    Or,
    Spec,
    Subquery,
    Term,
    Truth,
    has_subquery,
    sources_in,
    walk,
)
from rlj_om.plan import access, group_lookups, logical, ordering, rewritings, rules
from rlj_om.plan.access import AccessPath
from rlj_om.plan.costs import reading_steps
from rlj_om.plan.counting import index_counter
from rlj_om.plan.free_fields import FreeField, free_fields
from rlj_om.plan.logical import JoinGraph, Scan
from rlj_om.plan.physical import PlanBuilder, rewritten_join_graph, without_nulls
from rlj_om.plan.pipeline import Parsers, lookup_rank
from rlj_om.plan.plans import (
    EqualityPlan,
    FieldSkip,
    GroupsFallbackPlan,
    IndexCountPlan,
    ListingFallbackPlan,
    OrderedScanPlan,
    PagedPlan,
    ParentAndChildrenPlan,
    PhysicalPlan,
    QueryPlan,
    RowByRowRival,
    SegmentsFallbackPlan,
    SinglePagePlan,
    SubqueriesFirstPlan,
    VectorSearchPlan,
)
from rlj_om.plan.restrictions import restrictions
from rlj_om.plan.screens import screening_tests
from rlj_om.plan.seeks import WantedMatches, join_comparisons
from rlj_om.plan.sieves import add_sieves
from rlj_om.plan.steps import GroupStep, IncludeStep, JoinStep, ProjectStep, ReadStep, SortStep, Step
from rlj_om.plan.summaries.distinct_values import DistinctValuesSummary
from rlj_om.plan.table_usage import TableUsage
from rlj_om.schema.tables.table import Column, Source, Table

MOST_CANDIDATES = 6
# The rows that a query may read before it skips a free field: where that is sure to read fewer, and where it is not.
_ROWS_BEFORE_SURE_SKIP, _ROWS_BEFORE_DOUBTFUL_SKIP = 200, 1000
# Reading a table in its join key's order takes more round trips than reading the one that the sort key names.
_JOIN_KEY_HANDICAP = 50  # rows that could be read in that time
Stores = Mapping[Table, Store]


class ExistsExit(NamedTuple):
    """The joins by which a plan that starts inside an exists() reaches the enclosing query."""

    condition: Exists
    inner: JoinGraph
    path: list[Source]  # the tables to join in turn; the last is the enclosing query's


class StartingPoint(NamedTuple):
    """A table to read first, and the access path to read it by."""

    scan: Scan
    access: AccessPath
    exit: ExistsExit | None = None
    is_spare: bool = False  # it reads a whole table, in case that is small


def plan_query(spec: Spec, stores: Stores, bare: bool) -> QueryPlan:
    """Return the plan for a resolved query. With `bare`, each result is the one selected item, not a tuple."""
    written = group_lookups.with_extremes(spec)
    spec = rewritings.with_absent_children(group_lookups.with_subqueries_on_parents(written))
    tree = rules.rewrite(logical.build(spec))
    slots = shards_by_slot(stores[item.table] for item in walk(tree) if isinstance(item, Source))
    uncorrelated = list(dict.fromkeys(filter(_is_uncorrelated, walk(tree, _is_uncorrelated))))
    if uncorrelated:
        return SubqueriesFirstPlan(slots, uncorrelated, _row_by_row_rival(written, uncorrelated, stores, bare))
    graph, parsers = logical.join_graph(tree), _parsers(spec, stores)
    starts = [_vector_start(graph.nearest[0], graph, stores)] if graph.nearest else _starting_points(graph, stores)
    candidates: list[PhysicalPlan] = []
    for start in starts:
        if not (start.is_spare and candidates[0].root.summary):  # no plan that reads rows would beat the summary
            candidates.append(_build(graph, PlanBuilder(stores, parsers), start, bare))
    general = PagedPlan(slots, candidates)
    only_scan = _only_scan(graph)
    if only_scan and isinstance(graph.above[0], logical.LogicalCount):
        return _as_index_count(general, only_scan) or general
    if not (spec.wants_only_count or spec.nearest) and (with_children := _as_parent_and_children(general)):
        return with_children
    has_small_start = starts[0].access.rank <= access.FEW and not starts[0].exit
    may_give_way = not (has_small_start or starts[0].access.ranked_parts) and _can_be_measured(spec, stores)
    for with_fallback in (_with_groups, _with_listing, _with_segments) if may_give_way else ():
        if plan := with_fallback(general, written, stores):
            return plan
    if may_give_way:
        general = replace(general, skip=_field_skip(general, graph, stores))
    if only_scan and (_only_sort_and_project(general.candidates[0].steps) or _groups_one_lookup(general)):
        return _as_single_page(general, only_scan) or general
    return general


def _can_be_measured(spec: Spec, stores: Stores) -> bool:
    """Tell whether the sizes of the server's indexes say what a query costs."""
    return not (spec.nearest or any(table.cache for table in stores) or full_text.searches_in(walk(spec)))


def _with_groups(general: PagedPlan, spec: Spec, stores: Stores) -> GroupsFallbackPlan | None:
    """Return the plan with a fallback for a test such as `at == (select max(at) ...)`, or None if none would help.

    The fallback lists the groups, and looks up the rows picked in each. It is offered only if an index gives the groups
    without reading rows, and the lookup fetches no row but the picked ones.
    """
    joins = [step for step in general.candidates[0].steps if isinstance(step, JoinStep)]
    if any(has_subquery(link.other) for step in joins if step.seek for link in step.seek.comparisons):
        return None  # a join looks the picked rows up already
    for listed, keys, groups in group_lookups.with_listed_picks(spec):
        listing, counting = (plan_query(each, stores, bare=False) for each in (keys.spec, groups))
        if not (isinstance(listing, PagedPlan) and isinstance(counting, PagedPlan)):
            continue
        root, [join] = listing.candidates[0].root, [s for s in listing.candidates[0].steps if isinstance(s, JoinStep)]
        finds_only_picked_rows = join.is_to_one or (join.seek and join.seek.is_exact)
        if root.summary and counting.candidates[0].root.summary and finds_only_picked_rows:
            return GroupsFallbackPlan(
                general.slots, general.candidates, listed, [keys], [], counting.candidates[0].root
            )
    return None


def _with_listing(general: PagedPlan, spec: Spec, stores: Stores) -> ListingFallbackPlan | None:
    """Return the plan with a fallback that first lists some values, and then finds rows by `x in (those values)`.

    That serves an OR across tables (the `unions`), an exists() or an exclusion. The first form whose listings may be
    cheap is taken: each needs an index, unless the form `is_worth_a_scan`. Return None if there is no such form.
    """
    unions = list(rewritings.with_listed_branches(spec, stores))
    forms = unions or [
        *rewritings.with_listed_ranges(spec, stores),
        *rewritings.with_listed_totals(spec, partial(_needs_no_rows, stores)),
        *rewritings.with_listed_exclusions(spec),
        *rewritings.with_listed_values(spec, stores),
    ]
    for listed, subqueries, other_lookups, is_worth_a_scan in forms:
        plans = [plan_query(each, stores, bare=True) for each in (*(q.spec for q in subqueries), *other_lookups)]
        listing = [plan.candidates for plan in plans if isinstance(plan, PagedPlan)]
        needs_a_scan = any(first.root.access.rank > access.RANGE for first, *_ in listing)
        if len(listing) < len(plans) or (needs_a_scan and not is_worth_a_scan):
            continue
        # An exists() does well enough as it is, so its listing must be sure to be as short as it is measured to be.
        joins = [step for first, *_ in listing for step in first.steps if isinstance(step, JoinStep)]
        if unions or all(join.is_to_one for join in joins):
            reading_rows = [candidates for candidates in listing if not candidates[0].root.summary]
            return ListingFallbackPlan(general.slots, general.candidates, listed, subqueries, reading_rows)
    return None


def _field_skip(general: PagedPlan, graph: JoinGraph, stores: Stores) -> FieldSkip | None:
    """Return the way to skip an index's field that the query leaves free, or None if no index would then serve more.

    With an index on (state, due), a query by `due` alone can first list the states, and then read a range for each.
    A run does so only if it would otherwise read more than the skip's `least_rows`.
    """
    root, is_only_candidate = general.candidates[0].root, len(general.candidates) == 1
    # A skip has each run measure its lookup. Over several slots or partitions, that takes a round trip of its own.
    measuring_adds_a_trip = is_only_candidate and (len(general.slots) > 1 or len(root.store.shards) > 1)
    is_narrowed_already = root.access.rank <= access.RANGE
    if root.summary or (measuring_adds_a_trip and is_narrowed_already):
        return None
    free = max(free_fields(graph, general.candidates, stores), key=_merit_of_skipping, default=None)
    if not free:
        return None
    code = CodeBuilder({free.column.source: "row"})
    # The code has no constants of the query, so it is made with no parameters.
    values_of = code.function("rows", f"return frozenset([{code.plain(free.column)} for row in rows])")(())
    reads_whole_table = is_only_candidate and root.access.rank == access.ALL
    is_sure_to_read_fewer = free.gains_order or reads_whole_table
    least_rows = _ROWS_BEFORE_SURE_SKIP if is_sure_to_read_fewer else _ROWS_BEFORE_DOUBTFUL_SKIP
    return FieldSkip(free.column, _step_listing_values(free, stores), values_of, least_rows)


def _merit_of_skipping(free: FreeField) -> tuple[bool, bool, int]:
    """Return a sort key that is greatest for the free field which is likeliest to repay listing its values.

    Best is a field outside the table's `rules`, its constraints, since keys and foreign keys tend to have many values.
    Next is one past which the index has a page's order, and then one whose rows more equalities have narrowed.
    """
    table_rules = free.match.index.store.record.rules
    is_in_a_constraint = any(free.column.path in rule.paths for rule in table_rules)
    return not is_in_a_constraint, free.gains_order, free.match.equality_count


def _step_listing_values(free: FreeField, stores: Stores) -> ReadStep:
    """Return a step whose summary gives one row for each value of a free field, from the field's index.

    The field's `match` is that index, fitted to the query. Only the rows that pass the tests which it `serves`, those
    on the fields before the free one, have their values listed.
    """
    match, column = free.match, free.column
    scan = Scan(column.source, tuple(match.serves))
    parsers = _parsers(Spec(column.source, where=scan.conditions, select=(column,)), stores)
    # A step must have an access path. This one's is never read: without the summary, nothing is skipped.
    step = PlanBuilder(stores, parsers).start(scan, access.full_scan(match.index.store))
    only_values = TableUsage({column}, summed=set(), counted=set(), extremes={}, any_row=True, one_row=False)
    fields_to_group_by = match.equality_count + 1  # those that equalities hold, and the free one
    step.summary = DistinctValuesSummary(scan, only_values, match, fields_to_group_by, set(match.serves))
    return step


def _needs_no_rows(stores: Stores, spec: Spec, source: Source) -> bool:
    """Tell whether an index or a rollup gives all that a query wants of one of its tables."""
    plan = plan_query(spec, stores, bare=False)
    candidates = plan.candidates if isinstance(plan, PagedPlan) else []
    steps = [step for candidate in candidates for step in reading_steps([candidate.root, *candidate.steps])]
    return isinstance(plan, IndexCountPlan) or any(step.summary and step.source is source for step in steps)


def _with_segments(general: PagedPlan, spec: Spec, stores: Stores) -> SegmentsFallbackPlan | None:
    """Return the plan with a fallback for a page that is sorted by a left-joined column, if an index has that order.

    The fallback is two queries, the segments: for the rows where the column is NULL, and for those where it has a
    value. In the second the join is an inner one, so reading can start from that index.
    """
    segments = rewritings.split_at_padding(spec)
    if segments and _ordered_starts(rewritten_join_graph(logical.build(segments.with_value)), stores):
        return SegmentsFallbackPlan(general.slots, general.candidates, segments.in_order())
    return None


def _row_by_row_rival(spec: Spec, subqueries: list[Subquery], stores: Stores, bare: bool) -> RowByRowRival | None:
    """Return the query with exists() for its uncorrelated subqueries, if that is worth a round trip to measure."""
    tested = rules.without_value_sets(spec)
    if tested == spec or not _can_be_measured(spec, stores) or any(map(_is_uncorrelated, walk(tested))):
        return None
    plans = [plan_query(each, stores, bare) for each in (tested, *(subquery.spec for subquery in subqueries))]
    own, *listing = [plan.candidates for plan in plans if isinstance(plan, PagedPlan)]
    if len(listing) < len(subqueries):
        return None
    widest_rank = max(candidates[0].root.access.rank for candidates in listing)
    has_own_index = any(plan.root.access.serves and plan.root.source in spec.sources for plan in own)
    only_excludes = all(Not(test) in spec.where for test in walk(spec.where) if isinstance(test, InQuery))
    may_be_cheaper = widest_rank == access.ALL or (widest_rank > access.FEW and (has_own_index or only_excludes))
    return RowByRowRival(tested, own, listing, only_excludes) if may_be_cheaper else None


def _only_sort_and_project(steps: Iterable[Step]) -> bool:
    """Tell whether the steps do nothing but sort the rows and pick out the selected terms."""
    return all(isinstance(step, SortStep | ProjectStep) for step in steps)


def _groups_one_lookup(general: PagedPlan) -> bool:
    """Tell whether the plan only groups the rows of an equality, for which the indexes have no totals."""
    root, steps = general.candidates[0].root, general.candidates[0].steps
    is_plain_equality = root.access.rank <= access.EQUAL and not (root.summary or root.access.ranked_parts)
    is_grouped_first = bool(steps) and isinstance(steps[0], GroupStep)
    return len(general.candidates) == 1 and is_plain_equality and is_grouped_first and _only_sort_and_project(steps[1:])


def _as_index_count(general: PagedPlan, scan: Scan) -> IndexCountPlan | None:
    """Return a plan that counts the scan's rows in an index, if one can and they are too many just to read."""
    root = general.candidates[0].root
    counter = index_counter(root.store, scan) if root.access.rank > access.FEW else None
    return IndexCountPlan(general.slots, general.candidates, counter) if counter else None


def _as_single_page(general: PagedPlan, scan: Scan) -> SinglePagePlan | None:
    """Return a plan that reads the scan's rows in one script, if they are certain or likely to be few.

    A plan's `fallback` takes its place for a while if the rows prove too many.
    """
    slots, candidates = general.slots, general.candidates
    path = candidates[0].root.access
    if path.ranked_parts or path.rank == access.ONE:
        return EqualityPlan(slots, candidates) if path.equality_command else SinglePagePlan(slots, candidates)
    single_page = None
    may_have_many_parts = any(isinstance(test, In | Or) for test in path.serves)  # too many for one script
    if path.rank <= access.RANGE and not may_have_many_parts and len(candidates) == 1:
        single_page = SinglePagePlan(slots, candidates, fallback=general, skip=general.skip)
    if path.equality_command and len(scan.conditions) == 1:  # of several conditions, another might name fewer rows
        return EqualityPlan(slots, candidates, fallback=single_page or general, skip=general.skip)
    return single_page


def _as_parent_and_children(general: PagedPlan) -> ParentAndChildrenPlan | None:
    """Return a one-script plan if the query reads one row by its key, and joins or includes only its children."""
    root = general.candidates[0].root
    if len(general.candidates) > 1 or root.access.rank != access.ONE:
        return None
    steps = [step for step in general.candidates[0].steps if not isinstance(step, SortStep | ProjectStep)]
    if len(steps) == 1 and isinstance(steps[0], IncludeStep) and not steps[0].includes:
        steps = steps[0].steps
    join = steps[0] if len(steps) == 1 else None
    if not isinstance(join, JoinStep) or not isinstance(join.looked_up_term, Column):
        return None
    key_tests = restrictions(root.access.serves, "==", on=root.source.key)
    joins_on_parent_key = (
        join.looked_up_term.source.table is root.source.table and join.looked_up_term is join.looked_up_term.source.key
    )
    chooses_keys = bool(join.seek and join.seek.only_chooses_keys)  # which pays only if the children prove many
    is_plain_lookup = (chooses_keys or not join.seek) and not (join.summary or root.summary)
    shards = [*root.store.shards, *join.store.shards]
    is_in_one_slot = len(shards) == 2 and shards[0].slot == shards[1].slot
    if not (key_tests and joins_on_parent_key and is_plain_lookup and is_in_one_slot):
        return None
    fallback, key_parameter = general if chooses_keys else None, key_tests[0].number
    return ParentAndChildrenPlan(general.slots, general.candidates, fallback, join=join, key_parameter=key_parameter)


def _only_scan(graph: JoinGraph) -> Scan | None:
    """Return the scan whose rows all reach the operators above, if the query reads nothing else."""
    return None if graph.tables[1:] or graph.conditions or graph.nearest else graph.tables[0].scan


def shards_by_slot(stores: Iterable[Store]) -> dict[int, list[Shard]]:
    """Return all the shards of these tables, by cluster slot."""
    return group_by_slot(dict.fromkeys([shard for store in stores for shard in store.shards]))


def group_by_slot(shards: Iterable[Shard]) -> dict[int, list[Shard]]:
    """Return the shards by cluster slot. One script can read all those of a slot."""
    slots: dict[int, list[Shard]] = {}
    for shard in shards:
        slots.setdefault(shard.slot, []).append(shard)
    return slots


def _is_uncorrelated(item: Any) -> bool:
    """Tell whether the item is a subquery that names no table of the query round it."""
    return isinstance(item, Subquery) and not sources_in(item)


def _starting_points(graph: JoinGraph, stores: Stores) -> list[StartingPoint]:
    """Return the tables and access paths that the query could start from. Each run picks the cheapest."""
    scans = [table.scan for table in graph.tables if not table.outer]
    if any(isinstance(condition, Truth) and not condition.value for condition in graph.conditions):
        no_rows = AccessPath("nothing, since a condition is never true", access.ONE, lambda _: [])
        return [StartingPoint(scans[0], no_rows)]
    starts = [
        StartingPoint(scan, path)
        for scan in scans
        for path in access.access_paths(stores[scan.source.table], scan.conditions)
    ]
    if all(start.access.rank != access.ONE for start in starts):
        starts += _starts_in_exists(graph, stores, {scan.source for scan in scans})
    starts.sort(key=lambda start: start.access.rank)
    if starts and starts[0].access.rank <= access.FEW and not _has_rival_outside(graph, stores, starts):
        return starts[:1]
    if exact := _exact_start(graph, stores, starts):
        return [exact]
    starts = _shortlist(starts, _ordered_starts(graph, stores))
    if not starts:
        starts.append(_scanning_start(stores, scans[0]))
    further = _spare_starts(stores, scans, starts) + _starts_in_order_of_join_key(graph, stores)
    return starts + further[: MOST_CANDIDATES - len(starts)]


def _has_rival_outside(graph: JoinGraph, stores: Stores, starts: list[StartingPoint]) -> bool:
    """Tell whether the best start is inside an exists(), and the query could also start outside that exists().

    The few rows inside may lead to many, so the other starts are then kept to be measured. A start's `exit` is its way
    out of an exists(), and is None for a table of the query itself.
    """
    if not (way_out := starts[0].exit):
        return False
    is_elsewhere = [not start.exit or start.exit.condition != way_out.condition for start in starts]
    return any(is_elsewhere) or bool(_ordered_starts(graph, stores))


def _spare_starts(stores: Stores, scans: list[Scan], starts: list[StartingPoint]) -> list[StartingPoint]:
    """Return further starts that read a whole table, in case it proves smaller than what the indexed `starts` lead to.

    A table gets one if it has a filter but no start. It also does if its scan skips values, as for `!=`, that no start
    skips, unless the query has just one plain lookup. Failing those, the first table gets one if all the starts are
    inside an exists().
    """
    started, served = {start.scan.source for start in starts}, {test for s in starts for test in s.access.serves}
    has_one_lookup = len(starts) == 1 and starts[0].access.rank < access.ORDERED
    spares = [_scanning_start(stores, scan)._replace(is_spare=True) for scan in scans]

    def may_beat_other_starts(spare: StartingPoint) -> bool:
        """Tell whether a scan has a filter that no other start uses, and that may leave few rows."""
        if spare.scan.source not in started:
            return bool(spare.scan.conditions)
        skips_rows_that_others_read = not served.issuperset(spare.access.serves)
        return skips_rows_that_others_read and not has_one_lookup

    return list(filter(may_beat_other_starts, spares)) or (spares[:1] if all(start.exit for start in starts) else [])


def _scanning_start(stores: Stores, scan: Scan) -> StartingPoint:
    """Return the start that reads a whole table, or all of it that the conditions do not exclude."""
    return StartingPoint(scan, access.scan_without_excluded(stores[scan.source.table], scan.conditions))


def _with_sort_for_extreme(graph: JoinGraph) -> JoinGraph:
    """Return the graph with a sort that keeps one row below a lone MIN or MAX, so that an ordered read can serve it."""
    match graph.above[0]:
        case logical.LogicalGroup(below, (), wanted) if extreme := ordering.extreme_of(wanted):
            column, key = extreme
            if any(table.source is column.source and not table.outer for table in graph.tables):
                sort = logical.LogicalSort(below, (key,), paged=False, only_first=True)
                return without_nulls(graph, column)._replace(above=[sort, *graph.above])
    return graph


def _first_rows_wanted(graph: JoinGraph) -> WantedMatches | None:
    """Return the order and the number of the joined rows that the query uses, if it uses only the first few."""
    sort = graph.above[0]
    if isinstance(sort, logical.LogicalSort) and (sort.paged or sort.only_first) and sort.keys and not graph.nearest:
        return WantedMatches(sort.keys, 1 if sort.only_first else None, in_all=True)
    return None


def _ordered_starts(graph: JoinGraph, stores: Stores) -> list[StartingPoint]:
    """Return the starts that read a table in the query's order, if only its first rows are wanted."""
    graph = _with_sort_for_extreme(graph)
    wanted = _first_rows_wanted(graph) or ordering.first_parents_wanted(graph) or ordering.first_groups_wanted(graph)
    # A left-joined table cannot be read first, since its index lacks the rows that have no match.
    inner = [table.scan for table in reversed(graph.tables) if not table.outer] if wanted else []
    for scan in inner:
        if paths := list(ordering.in_order(stores[scan.source.table], scan, wanted.keys if wanted else ())):
            return [StartingPoint(scan, path) for path in paths]
    return []


def _starts_in_order_of_join_key(graph: JoinGraph, stores: Stores) -> list[StartingPoint]:
    """Return the starts that read a filtered parent by its key, if a page's order begins with the child's side of it.

    A page by `line.order` is also one by `order.id`. Reading the orders then skips all the lines of those that fail the
    filter. Without a filter, reading the lines does as well.
    """
    wanted = _first_rows_wanted(graph)
    for scan in (table.scan for table in graph.tables if table.scan.conditions and not table.outer):
        keys = rewritings.sort_keys_on(scan.source, wanted.keys, graph.conditions) if wanted else []
        begins_with_join_key = wanted and keys[0].term is scan.source.key and keys[0] != wanted.keys[0]
        if begins_with_join_key and (paths := list(ordering.in_order(stores[scan.source.table], scan, keys))):
            return [StartingPoint(scan, replace(path, handicap=_JOIN_KEY_HANDICAP)) for path in paths]
    return []


def _shortlist(starts: list[StartingPoint], ordered: list[StartingPoint]) -> list[StartingPoint]:
    """Keep the first few starts, and the ordered ones in place of any whose conditions they serve too."""

    def is_better_read_in_order(start: StartingPoint) -> bool:
        """Tell whether an ordered start serves all the conditions that this one does, and so makes it needless."""
        served = set(start.access.serves)
        # A path that `chooses_keys` has a script look through a value's entries for the first primary keys. If those
        # are few, just reading their rows is faster, so such a path displaces no lookup.
        rivals = [other.access for other in ordered if not other.access.chooses_keys]
        return bool(served) and any(served <= set(rival.serves) for rival in rivals)

    others = [start for start in starts if not is_better_read_in_order(start)]
    return [*others[: MOST_CANDIDATES - max(len(ordered), 1)], *ordered]


def _exact_start(graph: JoinGraph, stores: Stores, others: list[StartingPoint]) -> StartingPoint | None:
    """Return a start that reads only the rows of a page, or only those with the least and the greatest values."""
    if not (scan := _only_scan(graph)):
        return None
    store, lookup = stores[scan.source.table], None
    match graph.above[0]:
        case logical.LogicalSort(keys=keys, paged=True):
            lookup = ordering.page_by_rank(store, scan, keys)
        case logical.LogicalGroup(_, (), wanted):
            lookup = ordering.min_max_path(store, scan, wanted, others[0].access if others else access.full_scan(store))
    return StartingPoint(scan, lookup) if lookup else None


def _starts_in_exists(graph: JoinGraph, stores: Stores, goals: set[Source]) -> Iterator[StartingPoint]:
    """Yield the starts at an indexed table inside an exists(), from which joins lead out to one of `goals`."""
    for condition in graph.conditions:
        if not (isinstance(condition, Exists) and condition.spec.plain):
            continue
        inner = rewritten_join_graph(logical.from_and_where(rules.flattened(condition, always=True).spec))
        scans = [table.scan for table in inner.tables if not table.outer]
        inner_sources = {scan.source for scan in scans}
        for scan in scans:
            paths = access.access_paths(stores[scan.source.table], scan.conditions)
            way_out = _join_path(scan.source, inner_sources, goals, inner, stores) if paths else []
            if way_out:
                for path in paths:
                    yield StartingPoint(scan, path, ExistsExit(condition, inner, way_out))


def _join_path(
    first: Source, through: set[Source], goals: set[Source], graph: JoinGraph, stores: Stores
) -> list[Source]:
    """Find the fewest tables that lead from `first` to a goal, each looked up by a key of the one before.

    The way may pass only the tables in `through`. The result leaves out `first`, and is empty if there is no way.
    """
    paths, left = [[first]], (through | goals) - {first}
    for path in paths:
        for link in join_comparisons(path[-1], graph.conditions):
            if link.op == "==" and isinstance(link.other, Column) and (source := link.other.source) in left:
                if lookup_rank(stores[source.table], link.other) == access.ALL:
                    continue
                if source in goals:
                    return [*path[1:], source]
                left.remove(source)
                paths.append([*path, source])
    return []


def _vector_start(nearest: NearestClause, graph: JoinGraph, stores: Stores) -> StartingPoint:
    """Return the start for a nearest-neighbour search, or raise if the table cannot serve one."""
    column = nearest.column
    store = stores[column.source.table]
    if column.source.table.hashes:  # it has no vector index, so each row is measured
        return StartingPoint(graph.tables[0].scan, access.full_scan(store))
    if not store.has_vectors:
        raise QueryError(
            f"knn= needs RediSearch, but {column.source.name} is on the {store.record.backend} backend. "
            "Move it to a server with the modules, and convert it to 'search'."
        )
    if not store.index("vector", column.path):
        raise SchemaError(f"{column} has no vector index yet. Run rlj_om.migrate().")
    description = access.describe_index(store, store.index("vector", column.path))
    return StartingPoint(graph.tables[0].scan, AccessPath(description, access.FEW, lambda _: store.everything()))


def _parsers(spec: Spec, stores: Stores) -> Parsers:
    """Return a function that gives each source's parser: of models if they are returned, or else of the used fields."""
    items = list(walk(spec))
    whole = set() if spec.wants_only_count else {term for term in spec.select if isinstance(term, Source)}
    whole |= {item.joins[-1].source for item in items if isinstance(item, IncludeClause)}
    whole |= {spec.root} if spec.nearest else set()
    made: dict[Source, Callable[[bytes], list[Any]]] = {}

    def parser(source: Source) -> Callable[[bytes], list[Any]]:
        """Return what parses a table's pages: into models if they are wanted whole, or else just the used fields."""
        store = stores[source.table]
        if source in whole:
            return store.loader(source.table)
        if source not in made:
            names = {
                name for item in items if isinstance(item, Column) and item.source is source for name in item.fields
            }
            made[source] = store.projector(source.table, {*source.table.key.names, *names})
        return made[source]

    return parser


def _build(graph: JoinGraph, builder: PlanBuilder, start: StartingPoint, bare: bool) -> PhysicalPlan:
    """Lay out all the steps of the query, from one starting point.

    With `bare`, each result is the one selected item, and not a tuple.
    """
    is_ordered = start.access.rank == access.ORDERED
    if is_ordered or len(graph.tables) > 1:
        graph = _with_sort_for_extreme(graph)
    if not (start.exit or graph.nearest):
        builder.allow_summaries(graph)
    if not start.exit:
        start = start._replace(scan=next(table.scan for table in graph.tables if table.source is start.scan.source))
    parents, store = ordering.first_parents_wanted(graph), builder.stores[start.scan.source.table]
    if parents or (is_ordered and ordering.has_one_row_in_each_group(store, start.scan, graph)):
        # A summary would have an entry for each row, and could not stop at the end of the page.
        builder.usages.pop(start.scan.source, None)
    root, first = builder.start(start.scan, start.access), start.scan.source
    conditions = list(graph.conditions)
    neighbour_filters: list[Step] = []
    if start.exit:
        if _join_out_of_exists(graph, builder, first, start.exit):
            conditions.remove(start.exit.condition)
        first = start.exit.path[-1]
    elif graph.nearest:
        builder.filter(graph.nearest[1])
        neighbour_filters, builder.steps, builder.fetches = builder.steps, [], {}
    wanted = _first_rows_wanted(graph)
    if wanted and is_ordered:
        wanted = wanted._replace(in_all=False)
    if parents:
        builder.filter(conditions)
        builder.keep_first_rows(parents.keys, (start.access.sorted_by or [parents.keys[0].term]) if is_ordered else ())
    others = [table for table in graph.tables if table.source is not first]
    builder.join_all(others, [] if parents else conditions, wanted)
    if not (start.exit or graph.nearest):
        add_sieves(root, builder.steps, conditions)
    if not graph.nearest:
        root.screening_tests = screening_tests(root)
    may_drop_rows = builder.filtered or bool(builder.steps)
    ordered_by: Sequence[Term] = builder.merged_by
    if wanted and is_ordered:
        ordered_by = start.access.sorted_by or [wanted.keys[0].term]
    place, code = len(builder.steps), builder.code()
    builder.add_operators(graph.above, [], ordered_by, bare)
    if is_ordered and not (wanted or parents):
        builder.steps.insert(place, ordering.cutoff_of_groups(graph, start.access, code))
    if graph.nearest:
        return VectorSearchPlan(root, builder.steps, may_drop_rows, graph.nearest[0], neighbour_filters)
    plan_type = OrderedScanPlan if is_ordered else PhysicalPlan
    return plan_type(root, builder.steps, may_drop_rows)


def _join_out_of_exists(graph: JoinGraph, builder: PlanBuilder, first: Source, way_out: ExistsExit) -> bool:
    """Add the joins from a table inside an exists() to the enclosing query. Return whether they test all of it."""
    _, inner, path = way_out
    tables = {table.source: table for table in (*graph.tables, *inner.tables)}
    testable = [test for test in inner.conditions if sources_in(test) <= {first, *path} and not has_subquery(test)]
    builder.join_all([tables[source] for source in path], testable)
    builder.narrow(path[-1])
    return len(testable) == len(inner.conditions) and len(path) == len(inner.tables)
