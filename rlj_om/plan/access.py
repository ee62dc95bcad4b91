"""The access paths to a table's candidate rows, given the conditions on that table alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rlj_om.backends.lookups import Part
from rlj_om.backends.store import Shard, Store
from rlj_om.expr import functions
from rlj_om.expr.compile import Params
from rlj_om.expr.logic import conjuncts
from rlj_om.expr.nodes import Compare, Constant, Or, Param, Predicate, ScalarCall, Term, Test, Truth, sources_in
from rlj_om.plan.matching import Match, index_words, is_unique, match_on, matches
from rlj_om.plan.restrictions import RANGES, Restriction, by_column, restrictions
from rlj_om.schema.records.entries import SORTED_SETS
from rlj_om.schema.records.record import Index
from rlj_om.schema.tables.table import Column
from rlj_om.schema.values import geo, kinds

# How few rows a path is expected to name, where the server is not asked.
ONE, FEW, EQUAL, RANGE, ORDERED, ALL = range(6)
FIRST_RADIUS = 200.0  # metres


@dataclass(frozen=True)
class Access:
    """An access path: a lookup, with what it costs, the order that it gives, and whether it can be exact."""

    words: str
    rank: int
    parts: Callable[[Params], list[Part]]
    serves: Sequence[Predicate] = ()  # the conditions that nearly all its rows meet
    sorted_by: Sequence[Column] = ()
    # Whether all that is left of the parts sorts after these values of `sorted_by`.
    passed: Callable[[Sequence[Any], list[Part]], bool] | None = None
    # Nearest first: `parts` reaches to FIRST_RADIUS, and this to any other.
    circle: Callable[[Params, float], list[Part]] | None = None
    # From an offset, a limit and whether one shard is read, to a lookup of only the rows that the result needs.
    ranked: Callable[[Params, int, int | None, bool], list[Part] | None] | None = None
    once: bool = False  # it names no row twice, unless another library wrote that row
    # For one value, the command that names its rows in a shard, if they are few.
    naming: Callable[[Shard, Params], tuple[Any, ...] | None] | None = None


def describe(store: Store, index: Index | None) -> str:
    words = index_words(store, index)
    if index and index.form in SORTED_SETS and store.shares_rows and words != index_words(store, None):
        words += " (and a scan of rows from other writers, until migrate() indexes them)"
    return words


def _held(test: Restriction) -> Callable[[Params], Any]:
    """The values of an equality, as its column's index would hold them."""
    kind, number = test.column.kind, test.number
    if test.op == "==":
        return lambda p: (kinds.nearest(kind, p[number]),)
    return lambda p: {kinds.nearest(kind, value) for value in p[number]}


def _equal(store: Store, test: Restriction) -> Access | None:
    node, column, op, number = test
    path, values = column.path, _held(test)
    index = None if store.is_key(path) else store.equal_index(path)
    if not (index or store.is_key(path)):
        return None
    rank = EQUAL if not is_unique(store, path) else ONE if op == "==" else FEW
    access = Access(describe(store, index), rank, lambda p: store.equal(path, values(p)), [node])
    if op == "==" and (naming := store.equality_command_builder(path)):
        return replace(access, naming=lambda shard, p: naming(shard, kinds.nearest(column.kind, p[number])))
    return access


def _matched(match: Match, rank: int, part: str = "") -> Access:
    return Access(part + describe(match.index.store, match.index.index), rank, match.rows, match.serves)


def _span(store: Store, test: Restriction, rank: int, part: str) -> Access | None:
    match = match_on(store, test.column, [test.condition])
    return _matched(match, rank, part) if match else None


def _range(store: Store, column: Column, tests: list[Restriction]) -> Access | None:
    index = store.range_index(column.path)
    if not index:
        return None
    tests = tests[:1] if column.many else tests  # two bounds may be met by different items
    conditions = [test.condition for test in tests]
    match, limits = match_on(store, column, conditions), [(test.op, test.number) for test in tests]

    def parts(p: Params) -> list[Part]:
        return store.between(index, [(op, p[number]) for op, number in limits], match.rows(p) if match else [])

    # A row that another library has replaced keeps its old entry, also once it is ours again.
    once = _listed(store) and not (column.many or store.shares_rows)
    lookup = match.rows if match and match.index.index == index else parts
    return Access(f"a range of {describe(store, index)}", RANGE, lookup, conditions, once=once)


def _words(store: Store, column: Column, tests: list[Restriction]) -> Access | None:
    index = store.index("words", column.path)
    stems = {
        node: n
        for node, _, _, n in tests
        if index and isinstance(node, Test) and node.args[2] == Constant(index.options)
    }
    if not (index and stems):
        return None
    words = describe(store, index)
    return Access(words, EQUAL, lambda p: store.with_words(index, [p[n] for n in stems.values()]), list(stems))


def circles(node: Predicate) -> Iterator[tuple[Column, Term, Term]]:
    """The ways to read a condition as: this column's point is at most this radius from this centre."""
    match node:
        case (
            Test(functions.WITHIN, (a, b, radius))
            | Compare("<" | "<=", ScalarCall(functions.DISTANCE, (a, b)), radius)
            | Compare(">" | ">=", radius, ScalarCall(functions.DISTANCE, (a, b)))
        ):
            pass
        case _:
            return
    for column, centre in ((a, b), (b, a)):
        if isinstance(column, Column) and not column.reshaped:
            yield column, centre, radius


def _circle(store: Store, node: Predicate, column: Column, centre: Term, radius: Term) -> Access | None:
    index = store.index("order", column.path)
    if not (index and isinstance(centre, Param) and isinstance(radius, Param)):
        return None

    def parts(p: Params) -> list[Part]:
        return store.in_cells(column.path, geo.cover(p[centre.number], p[radius.number]))

    return Access(f"the cells round a point in {describe(store, index)}", RANGE, parts, [node])


def _compounds(store: Store, conditions: Sequence[Predicate]) -> Iterator[Access]:
    """Through the leading fields of an index on several."""
    several = any(len(index.paths) > 1 for index in store.indexes("order", "compound"))
    for source in sources_in(conditions) if several else ():
        for match in matches(store, source, conditions):
            if match.serves and len(match.index.fields) > 1:
                yield _matched(match, FEW if match.unique else EQUAL if match.fixed else RANGE)


def _overlapping(store: Store, conditions: Sequence[Predicate], index: Index) -> Access | None:
    """The intervals that start by one value and end no sooner than another."""
    start, end = (
        next((test for test in restrictions(conditions, *ops) if test.column.path == path), None)
        for path, ops in zip(index.paths, (("<", "<="), (">", ">=")), strict=True)
    )
    if not (start and end and store.index("interval", *index.paths)):
        return None

    def parts(p: Params) -> list[Part]:
        high, low = (kinds.nearest(test.column.kind, p[test.number]) for test in (start, end))
        return store.overlapping(index.paths, [(low, max(low, high))])

    return Access(describe(store, index), FEW, parts, [start.condition, end.condition])


def _union(store: Store, node: Or) -> Access | None:
    possible = [branch for branch in node.parts if not isinstance(branch, Truth) or branch.value]
    found = [next(iter(accesses(store, conjuncts([branch]))), None) for branch in possible]
    branches = [access for access in found if access]
    if not found or len(branches) < len(found):
        return None

    def parts(p: Params) -> list[Part]:
        foreign_rows = store.foreign_rows()
        every = [part for access in branches for part in access.parts(p)]
        own = [part for part in every if part not in foreign_rows]
        return own if len(own) == len(every) else foreign_rows + own

    words = " together with ".join(dict.fromkeys(access.words for access in branches))
    return Access(words, max(FEW, *(access.rank for access in branches)), parts, [node])


def accesses(store: Store, conditions: Sequence[Predicate]) -> list[Access]:
    """The indexes that could serve the conditions, the most promising first."""
    if not conditions:
        return []
    tests = partial(restrictions, conditions)
    found = [_equal(store, test) for test in tests("==", "in")]
    found += [_overlapping(store, conditions, index) for index in store.indexes("interval")]
    found += [_words(store, *group) for group in by_column(tests(functions.WORD)).items()]
    found += [_span(store, test, RANGE, "a prefix in ") for test in tests(functions.STARTSWITH)]
    found += [_circle(store, node, *circle) for node in conditions for circle in circles(node)]
    found += [_range(store, *group) for group in by_column(tests(*RANGES)).items()]
    found += [_span(store, test, EQUAL, "the NULLs in ") for test in tests("null") if not test.column.many]
    found += [_union(store, node) for node in conditions if isinstance(node, Or)]
    paths = [access for access in (*found, *_compounds(store, conditions)) if access]
    kept: list[Access] = []
    for access in sorted(paths, key=lambda access: (min(access.rank, EQUAL), -len(access.serves))):
        if not any(set(access.serves) <= set(better.serves) for better in kept):
            kept.append(access)
    return sorted(kept, key=lambda access: access.rank)


def _listed(store: Store) -> bool:
    """Whether its keys are in a sorted set. Until then a large lookup may go through SCAN, which repeats some."""
    return bool(store.index("order", store.key_path))


def everything(store: Store) -> Access:
    return Access("a scan of every row", ALL, lambda _: store.everything(), once=_listed(store))


def partitions(store: Store, conditions: Sequence[Predicate]) -> Callable[[Params], list[Shard]] | None:
    """The partitions that can hold matching rows, if the conditions name them."""
    for test in restrictions(conditions, "==", "in"):
        if store.is_partitioned_by(test.column.path):
            values = _held(test)
            return lambda p: list(dict.fromkeys(map(store.shard_for, values(p))))
    return None
