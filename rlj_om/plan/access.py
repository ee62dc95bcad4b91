"""Lists the access paths to the candidate rows of a table, given the conditions on that table alone.

A `Store` is a table as Redis holds it, with its indexes, and a `Shard` is one partition of that. A lookup is a list of
parts, each a dict that tells the read script one way to find rows. A plan is cached without the query's constants. Each
run supplies them as `params`, and a `Param` has the number of one. A span is a stretch of a sorted index, given by its
low and high ends. A `many` column is, or is inside, a list. Foreign rows are those that another library wrote. No
sorted set lists them, so `foreign_rows()` gives the parts that find them.

A `Restriction` is a condition that tests one `column` with an `op` against the parameter of that `number`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rlj_om.backends.lookups import Part
from rlj_om.backends.sorted_sets.spans import OrderedLookup
from rlj_om.backends.store import Shard, Store
from rlj_om.expr import functions
from rlj_om.expr.compile import Params
from rlj_om.expr.logic import conjuncts
from rlj_om.expr.nodes import Compare, Constant, Or, Param, Predicate, ScalarCall, Term, Test, Truth, sources_in
from rlj_om.plan.combining import CombinedIndexes, combined_indexes
from rlj_om.plan.matching import (
    IndexMatch,
    exclusion_matches,
    index_label,
    index_matches,
    is_unique,
    single_column_match,
)
from rlj_om.plan.restrictions import RANGES, Restriction, by_column, restrictions
from rlj_om.plan.text_paths import text_lookups
from rlj_om.schema.records.entries import SORTED_SETS
from rlj_om.schema.records.record import Index
from rlj_om.schema.tables.table import Column
from rlj_om.schema.values import geo, kinds

# A path's rank: how few rows it is expected to name, where the server is not asked. From the best: one unique value,
# a few such values, an equality, a range, a read in order that may stop early, and every row.
ONE, FEW, EQUAL, RANGE, ORDERED, ALL = range(6)
FIRST_RADIUS = 200.0  # metres


@dataclass(frozen=True)
class AccessPath:
    """An access path: a lookup, with what it costs, the order that it gives, and whether it can be exact."""

    description: str
    rank: int
    parts: Callable[[Params], list[Part]]
    serves: Sequence[Predicate] = ()  # the conditions that nearly all its rows meet
    sorted_by: Sequence[Column] = ()
    # The same rows as lookups that each give theirs in the order of `sorted_by`.
    ordered_lookups: Callable[[Params], list[OrderedLookup]] | None = None
    # Nearest first: `parts` reaches to FIRST_RADIUS, and this to any other.
    parts_within_radius: Callable[[Params, float], list[Part]] | None = None
    # From an offset, a limit and whether one shard is read, to a lookup of only the rows that the result needs.
    ranked_parts: Callable[[Params, int, int | None, bool], list[Part] | None] | None = None
    # Its index has the rows but not their order, which a script finds by looking through their primary keys.
    chooses_keys: bool = False
    names_rows_once: bool = False  # it names no row twice, unless another library wrote that row
    handicap: float = 0  # rows that are added to its plan's estimated cost, so that it is taken only for a clear gain
    # For one value, the command that names its rows in a shard, if they are few.
    equality_command: Callable[[Shard, Params], tuple[Any, ...] | None] | None = None

    @property
    def reads_every_row(self) -> bool:
        """Whether it is a scan that skips nothing."""
        return self.rank == ALL and not self.serves


def describe_index(store: Store, index: Index | None) -> str:
    """Return the index's name in `explain()`, noting any rows of other libraries that it lacks.

    None stands for the primary key. A store `shares_rows` if other libraries may write its rows too.
    """
    description = index_label(store, index)
    if index and index.form in SORTED_SETS and store.shares_rows and description != index_label(store, None):
        description += " (and a scan of rows from other writers, until migrate() indexes them)"
    return description


def _equality_values(test: Restriction) -> Callable[[Params], Any]:
    """Return a function that gives an equality's values, as its column's index would hold them.

    The function takes the parameters. `kinds.nearest` converts a number to the column's own kind of number.
    """
    kind, number = test.column.kind, test.number
    if test.op == "==":
        return lambda params: (kinds.nearest(kind, params[number]),)
    if test.op == "!=":
        return lambda params: {False, True} - {params[number]}

    def listed_values(params: Params) -> Any:
        values = params[number]
        is_held_as_given = kind is kinds.INT and set(map(type, values)) <= {int}  # as a long list of keys is
        return values if is_held_as_given else {kinds.nearest(kind, value) for value in values}

    return listed_values


def _equality_path(store: Store, test: Restriction) -> AccessPath | None:
    """Return the path for `==` or `in`, or `!=` of a bool, on the primary key or an indexed column, if there is one."""
    node, column, op, number = test
    path, values = column.path, _equality_values(test)
    index = None if store.is_key(path) else store.equal_index(path)
    if not (index or store.is_key(path)):
        return None
    rank = EQUAL if not is_unique(store, path) else ONE if op == "==" else FEW
    access = AccessPath(describe_index(store, index), rank, lambda params: store.equal(path, values(params)), [node])
    if op == "==" and (equality_command := store.equality_command_builder(path)):
        return replace(
            access,
            equality_command=lambda shard, params: equality_command(shard, kinds.nearest(column.kind, params[number])),
        )
    return access


def _is_one_bool(column: Column) -> bool:
    return column.kind is kinds.BOOL and not column.many


def _path_from_match(match: IndexMatch, rank: int, part: str = "") -> AccessPath:
    """Return the path that reads the spans of an index fitted to conditions. `part` begins its description."""
    return AccessPath(part + describe_index(match.index.store, match.index.index), rank, match.rows, match.serves)


def _span_path(store: Store, test: Restriction, rank: int, part: str) -> AccessPath | None:
    """Return the path through the one span of a sorted index that meets the test, if there is such an index.

    `part` begins the path's description, as in "a prefix in ".
    """
    match = single_column_match(store, test.column, [test.condition])
    return _path_from_match(match, rank, part) if match else None


def _range_path(store: Store, column: Column, tests: list[Restriction]) -> AccessPath | None:
    """Return the path that serves the comparisons on one column, if it has an index for ranges."""
    index = store.range_index(column.path)
    if not index:
        return None
    tests = tests[:1] if column.many else tests  # two bounds may be met by different items
    conditions = [test.condition for test in tests]
    match, limits = single_column_match(store, column, conditions), [(test.op, test.number) for test in tests]

    def parts(params: Params) -> list[Part]:
        return store.between(
            index, [(op, params[number]) for op, number in limits], match.rows(params) if match else []
        )

    once = _has_one_entry_for_each_row(store) and not column.many
    lookup = match.rows if match and match.index.index == index else parts
    return AccessPath(f"a range of {describe_index(store, index)}", RANGE, lookup, conditions, names_rows_once=once)


def _items_path(store: Store, column: Column, tests: list[Restriction]) -> AccessPath | None:
    """Return the path for the items wanted in a separated text, if its index splits the text as they do.

    Such a text is a list like "red|green". Each test's third argument, and the index's `options`, are the separator.
    """
    index = store.index("words", column.path)
    item_parameters = {
        node: n
        for node, _, _, n in tests
        if index and isinstance(node, Test) and node.args[2] == Constant(index.options)
    }
    if not (index and item_parameters):
        return None
    description = describe_index(store, index)
    return AccessPath(
        description,
        EQUAL,
        lambda params: store.with_words(index, [params[n] for n in item_parameters.values()]),
        list(item_parameters),
    )


def circle_tests(node: Predicate) -> Iterator[tuple[Column, Term, Term]]:
    """Yield each (column, centre, radius) for which the condition says that the column's point is in the circle."""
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


def _circle_path(store: Store, node: Predicate, column: Column, centre: Term, radius: Term) -> AccessPath | None:
    """Return the path through the geographic cells that cover a circle with a given centre and radius."""
    index = store.index("order", column.path)
    if not (index and isinstance(centre, Param) and isinstance(radius, Param)):
        return None

    def parts(params: Params) -> list[Part]:
        return store.in_cells(column.path, geo.cover(params[centre.number], params[radius.number]))

    return AccessPath(f"the cells round a point in {describe_index(store, index)}", RANGE, parts, [node])


def _compound_paths(store: Store, conditions: Sequence[Predicate]) -> Iterator[AccessPath]:
    """Yield the paths that go through the leading fields of an index on several fields, or of a composite key."""
    has_compound_index = any(len(index.paths) > 1 for index in store.indexes("order", "compound"))
    if not (has_compound_index or store.key_path.composite):
        return
    for source in sources_in(conditions):
        # A match is an index fitted to the conditions. `with_exclusion` has it serve a NOT IN too.
        for match in map(IndexMatch.with_exclusion, index_matches(store, source, conditions)):
            if match.serves and len(match.index.fields) > 1:
                # With `unique`, equalities hold all the fields of a unique constraint, so a span has at most one row.
                rank = FEW if match.unique else EQUAL if match.equality_count else RANGE
                yield _path_from_match(match, rank, "the leading fields of " if match.is_by_key_fields else "")


def _interval_path(store: Store, conditions: Sequence[Predicate], index: Index) -> AccessPath | None:
    """Return the path to the intervals that start by one value and end no sooner than another."""
    start, end = (
        next((test for test in restrictions(conditions, *ops) if test.column.path == path), None)
        for path, ops in zip(index.paths, (("<", "<="), (">", ">=")), strict=True)
    )
    if not (start and end and store.index("interval", *index.paths)):
        return None

    def parts(params: Params) -> list[Part]:
        high, low = (kinds.nearest(test.column.kind, params[test.number]) for test in (start, end))
        return store.overlapping(index.paths, [(low, max(low, high))])

    return AccessPath(describe_index(store, index), FEW, parts, [start.condition, end.condition])


def _union_path(store: Store, node: Or) -> AccessPath | None:
    """Return the union of the best path for each branch of an OR, or None if some branch has none."""
    possible = [branch for branch in node.parts if not isinstance(branch, Truth) or branch.value]
    found = [next(iter(access_paths(store, conjuncts([branch]))), None) for branch in possible]
    branches = [access for access in found if access]
    if not found or len(branches) < len(found):
        return None

    def parts(params: Params) -> list[Part]:
        foreign_rows = store.foreign_rows()
        every = [part for access in branches for part in access.parts(params)]
        own = [part for part in every if part not in foreign_rows]
        return own if len(own) == len(every) else foreign_rows + own

    description = " together with ".join(dict.fromkeys(access.description for access in branches))
    return AccessPath(description, max(FEW, *(access.rank for access in branches)), parts, [node])


def _combined_path(way: CombinedIndexes, singles: list[AccessPath]) -> AccessPath | None:
    """Return the path through several indexes at once. `singles` are the other paths, the most promising first.

    It is offered only if it serves all that some single path does, and no single path names just a few rows.
    `way.parts` gives None if the constants are too many, and then that single path is read.
    """
    serves = way.combination.serves
    replaced = [access for access in singles if set(access.serves) <= set(serves)]
    if not replaced or singles[0].rank <= FEW:
        return None

    def parts(params: Params) -> list[Part]:
        return way.parts(params) or replaced[0].parts(params)

    return AccessPath(way.description, replaced[0].rank, parts, serves)


def _promise(access: AccessPath) -> tuple[int, int]:
    """Return a sort key that puts the better of two paths first. Serving more conditions is usually better.

    It is not among paths that find at most one row for each value, where each further list only multiplies the lookups.
    """
    return min(access.rank, EQUAL), len(access.serves) * (1 if access.rank == FEW else -1)


def _without_needless(paths: Sequence[AccessPath]) -> list[AccessPath]:
    """Drop each path for which a better one serves all of its conditions, and sort the rest by rank."""
    kept: list[AccessPath] = []
    for access in sorted(paths, key=_promise):
        if not any(set(access.serves) <= set(better.serves) for better in kept):
            kept.append(access)
    return sorted(kept, key=lambda access: access.rank)


def access_paths(store: Store, conditions: Sequence[Predicate]) -> list[AccessPath]:
    """Return the paths through indexes that could serve the conditions, the most promising first."""
    if not conditions:
        return []
    tests = partial(restrictions, conditions)
    found: list[AccessPath | None] = [
        AccessPath(describe_index(store, index), EQUAL, parts, serves)
        for index, parts, serves in text_lookups(store, conditions)
    ]
    found += [_equality_path(store, test) for test in tests("==", "in")]
    found += [_equality_path(store, test) for test in tests("!=") if _is_one_bool(test.column)]
    found += [_interval_path(store, conditions, index) for index in store.indexes("interval")]
    found += [_items_path(store, *group) for group in by_column(tests(functions.WORD)).items()]
    found += [_span_path(store, test, RANGE, "a prefix in ") for test in tests(functions.STARTSWITH)]
    found += [_circle_path(store, node, *circle) for node in conditions for circle in circle_tests(node)]
    found += [_range_path(store, *group) for group in by_column(tests(*RANGES)).items()]
    found += [_span_path(store, test, EQUAL, "the NULLs in ") for test in tests("null") if not test.column.many]
    found += [_union_path(store, node) for node in conditions if isinstance(node, Or)]
    singles = _without_needless([access for access in (*found, *_compound_paths(store, conditions)) if access])
    ways = [way for source in sources_in(conditions) for way in combined_indexes(store, source, conditions)]
    combined = [access for way in ways if (access := _combined_path(way, singles))]
    # Of paths that serve the same conditions, one index beats a combination, and that beats reading branches in turn.
    unions = [access for access in singles if any(isinstance(node, Or) for node in access.serves)]
    kept = _without_needless([*(access for access in singles if access not in unions), *combined, *unions])
    # A combination cannot use a long list, and a plan does not know a list's length. So the list's own index stays as a
    # rival, for each run to measure.
    lists = [[test.condition] for test in tests("in")]
    rivals = [access for access in singles if access not in kept and list(access.serves) in lists]
    return sorted([*kept, *rivals], key=lambda access: access.rank)


def _has_primary_key_set(store: Store) -> bool:
    """Return whether the keys are in a sorted set. Until then a large lookup may use SCAN, which repeats some."""
    return bool(store.index("order", store.key_path))


def _has_one_entry_for_each_row(store: Store) -> bool:
    """Tell whether an index of one value names no row twice. One that another library replaced keeps its old entry."""
    return _has_primary_key_set(store) and not store.shares_rows


def full_scan(store: Store) -> AccessPath:
    """Return the path that reads every row."""
    return AccessPath(
        "a scan of every row", ALL, lambda _: store.everything(), names_rows_once=_has_primary_key_set(store)
    )


def scan_without_excluded(store: Store, conditions: Sequence[Predicate]) -> AccessPath:
    """Return the path that reads every row, less those that an index shows to fail a `!=`, NOT IN or IS NOT NULL.

    Such a test may keep few rows or nearly all, so the path has the rank of a scan.
    """
    match = next(exclusion_matches(store, conditions), None)
    if not match:
        return full_scan(store)
    path = _path_from_match(match, ALL, "all but the excluded values in ")
    return replace(path, names_rows_once=_has_one_entry_for_each_row(store))


def partition_selector(store: Store, conditions: Sequence[Predicate]) -> Callable[[Params], list[Shard]] | None:
    """Return a function that gives the partitions that can hold matching rows, if the conditions name them."""
    for test in restrictions(conditions, "==", "in"):
        if store.is_partitioned_by(test.column.path):
            values = _equality_values(test)
            return lambda params: list(dict.fromkeys(map(store.shard_for, values(params))))
    return None
