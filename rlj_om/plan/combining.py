"""Serves several conditions at once, by intersecting and uniting indexes on their keys before any row is fetched.

A `Store` is a table as Redis holds it, with its indexes, and a `Shard` is one partition of that. A lookup is a list of
parts, each a dict that tells the read script one way to find rows. A plan is cached without the query's constants. Each
run supplies them as `params`, and a `Param` has the number of one. An `IndexMatch` is a sorted index fitted to
conditions: it `serves` some of them, and equalities hold its first `equality_count` fields. Foreign rows are those that
another library wrote. No sorted set lists them, so `foreign_rows()` gives the parts that find them.

The backend's own index is RediSearch. A `Counted` is a request to count rows in an index without reading them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from rlj_om.backends.commands import KEYS_IN_A_PART
from rlj_om.backends.lookups import Counted, FieldTest, FieldTests, Part
from rlj_om.backends.store import Store
from rlj_om.expr.compile import Params
from rlj_om.expr.logic import conjuncts
from rlj_om.expr.nodes import Or, Predicate
from rlj_om.plan.matching import IndexMatch, index_label, index_matches, single_column_match
from rlj_om.plan.restrictions import RANGES, Restriction, restrictions
from rlj_om.schema.tables.table import Source

_MOST_BRANCHES = 16  # of an OR whose branches are combined


class Combination(NamedTuple):
    """The rows that are in all, or in any, of some members. A member is what one index serves, or a combination."""

    needs_all: bool
    members: Sequence[Any]
    serves: Sequence[Predicate]  # the conditions that its rows meet
    is_whole: bool  # it serves every condition that it was made for, with all their parts

    def leaves(self) -> Iterator[Any]:
        """Yield the members, at any depth, that one index serves."""
        for member in self.members:
            yield from member.leaves() if isinstance(member, Combination) else [member]


Leaves = Callable[[Sequence[Predicate]], list[tuple[Any, Sequence[Predicate]]]]  # each with the conditions it serves


def _combination(conditions: Sequence[Predicate], leaves_for: Leaves) -> Combination | None:
    """Return the intersection of what indexes serve of the conditions, with a union for each OR.

    `leaves_for` gives the members that single indexes serve of some conditions. An OR is used only if every branch has
    one.
    """
    leaves = leaves_for(conditions)
    members, serves = [leaf for leaf, _ in leaves], [test for _, served in leaves for test in served]
    are_unions_whole = True
    for node in conditions:
        if isinstance(node, Or) and len(node.parts) <= _MOST_BRANCHES:
            branches = [found for part in node.parts if (found := _combination(conjuncts([part]), leaves_for))]
            if len(branches) == len(node.parts):
                is_whole = all(branch.is_whole for branch in branches)
                members.append(Combination(needs_all=False, members=branches, serves=[node], is_whole=is_whole))
                serves.append(node)
                are_unions_whole &= is_whole
    is_whole = are_unions_whole and set(serves) >= set(conditions)
    if not members:
        return None
    return Combination(needs_all=True, members=members, serves=list(dict.fromkeys(serves)), is_whole=is_whole)


class CombinedIndexes(NamedTuple):
    """A way to find or count rows through several indexes at once."""

    description: str
    combination: Combination
    parts: Callable[[Params], list[Part] | None]  # None if the constants are too many for it
    counted: Callable[[Params], Counted | None]


def _through_own_index(store: Store, conditions: Sequence[Predicate]) -> CombinedIndexes | None:
    """Return the way that gives all the conditions it can to the backend's own index, as one query."""

    def leaves_for(some: Sequence[Predicate]) -> list[tuple[Restriction, Sequence[Predicate]]]:
        tests = restrictions(some, "==", "in", *RANGES)
        return [(test, [test.condition]) for test in tests if store.can_combine(test.column.path, test.op in RANGES)]

    combination = _combination(conditions, leaves_for)
    fields = dict.fromkeys(".".join(test.column.names) for test in combination.leaves()) if combination else {}
    if not combination or len(fields) < 2:
        return None

    def bound(member: Combination | Restriction, params: Params) -> FieldTests | FieldTest:
        """Return the member as the store takes it, with values in place of the parameters' numbers."""
        if isinstance(member, Combination):
            return FieldTests(member.needs_all, [bound(inner, params) for inner in member.members])
        return FieldTest(member.column.path, member.op, params[member.number])

    return CombinedIndexes(
        f"one query of the RediSearch index on {' and '.join(fields)}",
        combination,
        lambda params: store.combined_lookup(bound(combination, params)),
        lambda params: store.combined_count(bound(combination, params)),
    )


def item_matches(store: Store, conditions: Sequence[Predicate]) -> Iterator[IndexMatch]:
    """Yield a match for each test that asks an indexed list for an item. A row may have several entries in its spans.

    There are none if other libraries may write the rows (`shares_rows`). With any number of entries for each row, the
    size of a list's index cannot show that such a write has left it wrong.
    """
    for test in [] if store.shares_rows else restrictions(conditions, "==", "in"):
        if test.column.many and (match := single_column_match(store, test.column, [test.condition])):
            yield match


def spans_as_key_set(match: IndexMatch, params: Params) -> dict[str, Any]:
    """Return the key set of the rows in one match's spans."""
    of_items = {"is_of_items": True} if match.columns[0].many else {}
    return {"index": match.index.name, "spans": match.spans(params), **of_items}


def _key_set(member: Combination | IndexMatch, params: Params) -> dict[str, Any]:
    """Return a key set as lua/lookups/key_sets.lua takes it.

    That is {index, spans} for one index, or {all} or {any} with a list of key sets to intersect or unite.
    """
    if isinstance(member, IndexMatch):
        return spans_as_key_set(member, params)
    sets = [_key_set(inner, params) for inner in member.members]
    return sets[0] if len(sets) == 1 else {"all" if member.needs_all else "any": sets}


def _through_sorted_sets(store: Store, source: Source, conditions: Sequence[Predicate]) -> CombinedIndexes | None:
    """Return the way that combines the fewest sorted indexes which between them serve all that any can."""

    def leaves_for(some: Sequence[Predicate]) -> list[tuple[IndexMatch, Sequence[Predicate]]]:
        chosen: list[tuple[IndexMatch, Sequence[Predicate]]] = []
        matches = (*map(IndexMatch.with_exclusion, index_matches(store, source, some)), *item_matches(store, some))
        for match in sorted(matches, key=lambda match: -len(match.serves)):
            if set(match.serves) - {test for _, served in chosen for test in served}:
                chosen.append((match, match.serves))
        return chosen

    combination = _combination(conditions, leaves_for)
    matches: list[IndexMatch] = list(combination.leaves()) if combination else []
    by_key = store.index("order", store.key_path)  # the others may lack the rows that have a NULL
    if not (combination and by_key) or len(matches) < 2:
        return None

    def key_set(params: Params) -> dict[str, Any] | None:
        is_small = sum(match.most_spans(params) for match in matches) <= KEYS_IN_A_PART
        return _key_set(combination, params) if is_small else None

    def parts(params: Params) -> list[Part] | None:
        keys = key_set(params)
        part = {"op": "combined", "set": keys, "every_row": store.set_name(by_key)}
        return [*store.foreign_rows(), part] if keys else None

    def counted(params: Params) -> Counted | None:
        keys = key_set(params)
        return {"set": keys} if keys and all(match.has_exact_spans(params) for match in matches) else None

    names = dict.fromkeys(index_label(store, match.index.index) for match in matches)
    return CombinedIndexes(f"{' and '.join(names)}, combined on their keys", combination, parts, counted)


def combined_indexes(store: Store, source: Source, conditions: Sequence[Predicate]) -> list[CombinedIndexes]:
    """Return the ways to serve the conditions through several indexes at once, the backend's own first."""
    if len(conditions) < 2 and not any(isinstance(node, Or) for node in conditions):
        return []
    return [
        way for way in (_through_own_index(store, conditions), _through_sorted_sets(store, source, conditions)) if way
    ]
