"""Plans a query: rewrites its logical plan, chooses where it may start, and builds the steps from each such place."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from rlj_om.backends.store import Shard, Store
from rlj_om.errors import QueryError, SchemaError
from rlj_om.expr.nodes import (
    Exists,
    In,
    IncludeClause,
    NearestClause,
    Or,
    Spec,
    Subquery,
    Truth,
    has_subquery,
    sources_in,
    walk,
)
from rlj_om.plan import access, logical, ordering, rules, summaries
from rlj_om.plan.access import AccessPath
from rlj_om.plan.logical import JoinGraph, Scan
from rlj_om.plan.matching import index_counter
from rlj_om.plan.physical import PlanBuilder, rewritten_join_graph
from rlj_om.plan.pipeline import Parsers, join_comparisons, lookup_rank
from rlj_om.plan.restrictions import restrictions
from rlj_om.plan.steps import ChildLookup, IncludeStep, JoinStep, PhysicalPlan, ProjectStep, QueryPlan, SortStep
from rlj_om.schema.tables.table import Column, Source, Table

MOST_CANDIDATES = 6
Stores = Mapping[Table, Store]


class ExistsExit(NamedTuple):
    """How a plan that starts inside an exists() gets out of it."""

    condition: Exists
    inner: JoinGraph
    path: list[Source]  # the tables to join in turn; the last is the enclosing query's


class StartingPoint(NamedTuple):
    scan: Scan
    access: AccessPath
    entry: ExistsExit | None = None


def plan_query(spec: Spec, stores: Stores, bare: bool) -> QueryPlan:
    """`spec` is resolved. With `bare`, results are the one selected item, not tuples."""
    tree = rules.rewrite(logical.build(spec))
    slots = shards_by_slot(stores[item.table] for item in walk(tree) if isinstance(item, Source))
    if first := list(dict.fromkeys(filter(_is_uncorrelated, walk(tree, _is_uncorrelated)))):
        return QueryPlan([], slots, first=first)
    graph, parsers = logical.join_graph(tree), _parsers(spec, stores)
    starts = [_vector_start(graph.nearest[0], graph, stores)] if graph.nearest else _starting_points(graph, stores)
    candidates = [_build(graph, PlanBuilder(stores, parsers), start, bare) for start in starts]
    root, lone = candidates[0].root, _only_scan(graph)
    if lone and isinstance(graph.above[0], logical.LogicalCount):
        return QueryPlan(
            candidates, slots, counter=index_counter(root.store, lone) if root.access.rank > access.FEW else None
        )
    children = _children(candidates[0]) if len(candidates) == 1 and not (spec.counting or spec.nearest) else None
    rest = [step for step in candidates[0].steps if not (children and children.join in (step, *step.steps))]
    simple = all(isinstance(step, SortStep | ProjectStep) and not step.steps for step in rest)
    if children and simple:
        return QueryPlan([replace(candidates[0], children=children)], slots, brief=True)
    if not (lone and simple):
        return QueryPlan(candidates, slots)
    plans, named = QueryPlan(candidates, slots), bool(root.access.equality_command)
    if root.access.ranked_parts or root.access.rank == access.ONE:
        return replace(plans, brief=True, named=named)
    listed = any(isinstance(test, In | Or) for test in root.access.serves)  # its parts may be too many for one script
    if root.access.rank <= access.RANGE and not listed and len(candidates) == 1:
        plans = replace(plans, brief=True, fallback=plans)
    # Of several conditions, another might name fewer rows.
    return replace(plans, brief=True, named=True, fallback=plans) if named and len(lone.conditions) == 1 else plans


def _children(plan: PhysicalPlan) -> ChildLookup | None:
    root, keyed = plan.root, restrictions(plan.root.access.serves, "==", on=plan.root.source.key)
    steps = [step for step in plan.steps if not isinstance(step, SortStep | ProjectStep)]
    if len(steps) == 1 and isinstance(steps[0], IncludeStep) and not steps[0].includes:
        steps = steps[0].steps
    if not (len(steps) == 1 and isinstance(join := steps[0], JoinStep) and root.access.rank == access.ONE):
        return None
    by_key = isinstance(join.by, Column) and join.by.source.table is root.source.table and join.by is join.by.source.key
    shards = [*root.store.shards, *join.store.shards]
    plain = not (join.summary or join.find or root.summary) and len(shards) == 2 and shards[0].slot == shards[1].slot
    return ChildLookup(join, keyed[0].number) if keyed and by_key and plain else None


def _only_scan(graph: JoinGraph) -> Scan | None:
    """The scan whose rows all reach the operators above, if the query reads nothing else."""
    return None if graph.tables[1:] or graph.conditions or graph.nearest else graph.tables[0].scan


def shards_by_slot(stores: Iterable[Store]) -> dict[int, list[Shard]]:
    return group_by_slot(dict.fromkeys([shard for store in stores for shard in store.shards]))


def group_by_slot(shards: Iterable[Shard]) -> dict[int, list[Shard]]:
    slots: dict[int, list[Shard]] = {}
    for shard in shards:
        slots.setdefault(shard.slot, []).append(shard)
    return slots


def _is_uncorrelated(item: Any) -> bool:
    return isinstance(item, Subquery) and not sources_in(item)


def _starting_points(graph: JoinGraph, stores: Stores) -> list[StartingPoint]:
    scans = [table.scan for table in graph.tables if not table.outer]
    if any(isinstance(condition, Truth) and not condition.value for condition in graph.conditions):
        return [
            StartingPoint(scans[0], AccessPath("nothing, since a condition is never true", access.ONE, lambda _: []))
        ]
    starts, ordered = [], None
    sort = graph.above[0] if graph.above else None
    for scan in scans:
        store = stores[scan.source.table]
        starts += [StartingPoint(scan, lookup) for lookup in access.access_paths(store, scan.conditions)]
        if isinstance(sort, logical.LogicalSort) and sort.paged and sort.keys:
            lookup = ordering.in_order(store, scan, sort.keys)
            ordered = StartingPoint(scan, lookup) if lookup else ordered
    if all(start.access.rank != access.ONE for start in starts):
        starts += _starts_in_exists(graph, stores, {scan.source for scan in scans})
    starts.sort(key=lambda start: start.access.rank)
    if starts and starts[0].access.rank <= access.FEW:
        return starts[:1]
    if exact := _exact_start(graph, stores, starts):
        return [exact]
    if ordered:  # a range of the sort key is better read in order
        starts = [
            s for s in starts if not (s.access.serves and all(n in ordered.access.serves for n in s.access.serves))
        ]
    starts = starts[: MOST_CANDIDATES - 1] + ([ordered] if ordered else [])
    shards = [shard for start in starts for shard in stores[start.scan.source.table].shards]
    if len(shards) > len(starts) or len({shard.slot for shard in shards}) > 1:
        # No one script can weigh them. A filter that names a partition is the best sign there is.
        named = [s for s in starts if access.partition_selector(stores[s.scan.source.table], s.access.serves)]
        return (named or starts)[:1]
    return starts or [StartingPoint(scans[0], access.full_scan(stores[scans[0].source.table]))]


def _exact_start(graph: JoinGraph, stores: Stores, others: list[StartingPoint]) -> StartingPoint | None:
    """One that reads only the rows of a page, or only those with the least and the greatest values."""
    if not (scan := _only_scan(graph)):
        return None
    store, lookup = stores[scan.source.table], None
    match graph.above[0]:
        case logical.LogicalSort(_, keys, True):
            lookup = ordering.page_by_rank(store, scan, keys)
        case logical.LogicalGroup(_, (), wanted):
            lookup = ordering.min_max_path(store, scan, wanted, others[0].access if others else access.full_scan(store))
    return StartingPoint(scan, lookup) if lookup else None


def _starts_in_exists(graph: JoinGraph, stores: Stores, goals: set[Source]) -> Iterator[StartingPoint]:
    for condition in graph.conditions:
        if isinstance(condition, Exists) and condition.spec.plain:
            inner = rewritten_join_graph(logical.from_and_where(rules.flattened(condition, always=True).spec))
            scans = [table.scan for table in inner.tables if not table.outer]
            for scan in scans:
                lookups = access.access_paths(stores[scan.source.table], scan.conditions)
                if path := lookups and _join_path(scan.source, {s.source for s in scans}, goals, inner, stores):
                    yield from (StartingPoint(scan, lookup, ExistsExit(condition, inner, path)) for lookup in lookups)


def _join_path(
    first: Source, through: set[Source], goals: set[Source], graph: JoinGraph, stores: Stores
) -> list[Source]:
    """The fewest tables that lead from `first` to a goal, each looked up by a key of the one before."""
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
    """Models for the sources that are returned. For the others, only the fields that the query uses."""
    items = list(walk(spec))
    whole = set() if spec.counting else {term for term in spec.select if isinstance(term, Source)}
    whole |= {item.joins[-1].source for item in items if isinstance(item, IncludeClause)}
    whole |= {spec.root} if spec.nearest else set()
    made: dict[Source, Callable[[bytes], list[Any]]] = {}

    def parser(source: Source) -> Callable[[bytes], list[Any]]:
        store = stores[source.table]
        codec = store.codec(source.table)
        if source in whole:
            return store.loader(source.table)
        if source not in made:
            names = {
                name for item in items if isinstance(item, Column) and item.source is source for name in item.fields
            }
            made[source] = codec.projection({*source.table.key.names, *names}, store.document_form)
        return made[source]

    return parser


def _build(graph: JoinGraph, builder: PlanBuilder, start: StartingPoint, bare: bool) -> PhysicalPlan:
    builder.usages = {} if start.entry or graph.nearest else summaries.usages(graph)
    root, first = builder.start(start.scan, start.access), start.scan.source
    conditions, nearest = list(graph.conditions), None
    if start.entry:
        exists, inner, path = start.entry
        tables = {table.source: table for table in (*graph.tables, *inner.tables)}
        usable = [c for c in inner.conditions if sources_in(c) <= {first, *path} and not has_subquery(c)]
        if len(usable) == len(inner.conditions) and len(path) == len(inner.tables):
            conditions.remove(exists)  # the path out has tested all of it
        builder.join_all([tables[source] for source in path], usable)
        builder.narrow(first := path[-1])
    elif graph.nearest:
        builder.filter(graph.nearest[1])
        nearest = (graph.nearest[0], builder.steps)
        builder.steps, builder.fetches = [], {}
    builder.join_all([table for table in graph.tables if table.source is not first], conditions)
    ordered, filtered = start.access.rank == access.ORDERED, builder.filtered or bool(builder.steps)
    builder.add_operators(graph.above, [], start.access if ordered else None, bare)
    grouped = any(isinstance(operator, logical.LogicalGroup) for operator in graph.above)
    return PhysicalPlan(root, nearest, builder.steps, ordered, filtered, grouped)
