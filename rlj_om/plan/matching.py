"""Fits a table's conditions and sort keys to an index: equality on its leading fields, then a range or an order.

A span is a stretch of a sorted index, given by its low and high ends. A plan is cached without the query's constants.
Each run supplies them as `params`, and a `Param` has the number of one. An `IndexOrder` says whether the index is read
in `reverse`, in how many fields it then agrees with the query's order, whether that settles the order (`is_total`), and
whether it sorts the rest just the other way round (`reverses_ties`). A `reshaped` column's stored form may not be its
value, so no index serves it.

An entry of an index begins with a token for each field: its value, spelt so that it sorts. The head of a field is the
tokens before it. A `Restriction` tests one column against a parameter, and `is_scattered` if it is `in` or `!=`.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from rlj_om.backends.lookups import Counted, Part
from rlj_om.backends.sorted_sets.spans import (
    EMPTY,
    WHOLE,
    IndexOrder,
    SortedField,
    SortedIndex,
    Span,
    Spans,
    overlap,
    pairs_of,
    sorted_indexes,
)
from rlj_om.backends.store import Store
from rlj_om.expr.compile import Params
from rlj_om.expr.functions import AMONG, STARTSWITH, UP_TO
from rlj_om.expr.nodes import Predicate, SortKey, Term
from rlj_om.plan.restrictions import (
    EQUALITIES,
    RANGES,
    AllowedValues,
    Restriction,
    by_column,
    join_key_values,
    restrictions,
)
from rlj_om.schema.records.record import Index, Path
from rlj_om.schema.tables.table import Column, CompositeKey, Source
from rlj_om.schema.values import kinds

Bound = Callable[[str, Params], list[Span]]  # the spans that pass a test, given the head of a field

_BOUNDS = (*RANGES, "!=", "not null", STARTSWITH, UP_TO)
_MOST_ENDS = 10_000  # of the spans that one script counts
_MOST_COMBINATIONS = 5000  # of the values in several lists, that each get a span

_MOST_EXCLUDING_SPANS = 200  # beside other conditions, whose rows may be far fewer than a NOT IN's values


def index_label(store: Store, index: Index | None) -> str:
    """Return what `explain()` calls the index. None stands for the primary key."""
    if index is None or (index.form == "order" and len(index.paths) == 1 and store.is_key(index.paths[0])):
        return "the primary key"
    names = {"search": "RediSearch index", "vector": "RediSearch vector index", "bucket": "buckets"}
    return f"the {names.get(index.form, f'{index.form} index')} on {index.fields}"


def is_unique(store: Store, *paths: Path) -> bool:
    """Return whether no two rows can have the same values, none NULL, in all of these fields."""
    rules = (rule for rule in store.record.rules if rule.kind == "unique")
    return any(map(store.is_key, paths)) or any(set(rule.paths) <= set(paths) for rule in rules)


def _bound_for(test: Restriction, field: SortedField) -> Bound:
    """Return a function that gives the spans of an index field that pass the test."""
    op, number = test.op, test.number
    if op == "!=":
        return lambda head, params: [field.compared(head, side, params[number]) for side in "<>"]
    if op == "not null":
        return lambda head, _: [field.compared(head, ">", None)]
    if op in RANGES:
        return lambda head, params: [field.compared(head, op, params[number])]
    span = field.starting if op is STARTSWITH else field.up_to
    return lambda head, params: [span(head, params[number])]


class IndexMatch:
    """A sorted index fitted to some conditions. Its spans hold exactly the rows that meet the ones in `serves`."""

    def __init__(
        self, index: SortedIndex, columns: list[Column], conditions: Sequence[Predicate], key: Column | None
    ) -> None:
        self.index = index
        self.columns = columns  # of the index's fields, as far as the model has them
        self.conditions = conditions
        self.serves: list[Predicate] = []
        self.has_several_spans = False  # there may be more than one span
        self.keyed = False  # one of its equalities is with a join's key
        self._equal: list[tuple[SortedField, AllowedValues]] = []
        self._lists: dict[Column, Restriction] = {}  # the equalities that allow several values
        self._second_list = 0  # its place among the fields
        self._bounds: list[Bound] = []
        self._exclusion: Restriction | None = None  # the NOT IN that it serves
        self._most_excluding_spans = math.inf
        for column, field in zip(columns, index.fields, strict=False):
            if not self._match_equality(column, field, key):
                self._match_range(column, field)
                break
        self.equality_count = len(self._equal)  # how many of the leading fields are held by equalities

    def _match_equality(self, column: Column, field: SortedField, key: Column | None) -> bool:
        """Hold the field to the join's key or to an equality's values. Return whether there was one."""
        if column is key:
            self.keyed = True
            self._equal.append((field, join_key_values))
            return True
        tests = restrictions(self.conditions, *EQUALITIES, AMONG, on=column)
        for test in sorted(tests, key=lambda test: test.is_scattered):
            self._serve(test)
            self._equal.append((field, test.values()))
            if test.is_scattered:
                self._lists[column] = test
                if len(self._lists) == 2:
                    self._second_list = len(self._equal) - 1
            return True
        return False

    def _match_range(self, column: Column, field: SortedField) -> None:
        """Narrow the spans by each test of the field's order, such as a comparison or a prefix."""
        if not field.ordered:
            return
        for test in restrictions(self.conditions, *_BOUNDS, on=column):
            self._serve(test)
            self._bounds.append(_bound_for(test, field))

    def _serve(self, test: Restriction) -> None:
        """Note that the spans answer the test, so that its rows need no further check of it."""
        self.has_several_spans |= test.is_scattered
        self.serves.append(test.condition)

    def with_exclusion(self, most_spans: float = _MOST_EXCLUDING_SPANS) -> IndexMatch:
        """Have the spans also answer a NOT IN on the field after the equalities, if there is one. Return this match.

        Where its list would make over `most_spans`, the spans keep the listed values, and so are not exact.
        """
        # The one field after the equalities, or none if they hold them all.
        following = list(zip(self.columns, self.index.fields, strict=False))[self.equality_count :][:1]
        for column, field in following:
            for test in restrictions(self.conditions, "not in", on=column)[:1] if field.ordered else ():
                self._serve(test)
                self._exclusion, self._most_excluding_spans = test, most_spans
                self._bounds.append(partial(self._spans_without_listed, field, test.number))
        return self

    def _spans_without_listed(self, field: SortedField, number: int, head: str, params: Params) -> list[Span]:
        return field.other_than(head, () if self._excludes_too_many(params) else params[number])

    def _excludes_too_many(self, params: Params) -> bool:
        excluded = params[self._exclusion.number] if self._exclusion else ()
        return bool(excluded) and self.most_spans(params) * len(excluded) > self._most_excluding_spans

    def narrow_to(self, other: IndexMatch) -> None:
        """Keep only what is in the spans of another match with the same sorted set."""
        self._bounds.append(lambda _head, params: pairs_of(other.spans(params)))
        self.serves += other.serves

    def with_list_as_ranges(self) -> IndexMatch:
        """Return a match with the same spans, whose order begins at the field that has a list of values.

        The spans of `a in (1, 5)` are two ranges of `a`, as those of `a != 3` are. So merging them by that field gives
        the order `a, b`, where merging them past it gives only `b`. Without exactly one list, this match is returned.
        """
        if len(self._lists) != 1:
            return self
        ranged, [listed_column] = copy.copy(self), self._lists
        ranged.equality_count = self.columns.index(listed_column)
        ranged._equal, ranged._lists = self._equal[: ranged.equality_count], {}
        ranged._bounds = [lambda _head, params: pairs_of(self.spans(params))]
        return ranged

    @property
    def serves_all_conditions(self) -> bool:
        """Whether no condition is left to test on the rows."""
        return all(condition in self.serves for condition in self.conditions)

    @property
    def unique(self) -> bool:
        """Whether each span has at most one row."""
        paths = [column.path for column in self.columns[: self.equality_count]]
        return is_unique(self.index.store, *paths) and not restrictions(self.serves, "null", AMONG)

    @property
    def is_by_key_fields(self) -> bool:
        """Whether it reads a composite primary key's sorted set, field by field."""
        return len(self.index.fields) > len(self.index.index.paths)

    def with_key_spelt_out(self, keys: Sequence[SortKey]) -> Sequence[SortKey]:
        """Return the sort keys with a composite primary key replaced by its fields, if the match is by those fields.

        The order is the same, and can then be compared with the index's, field by field.
        """
        if not self.is_by_key_fields:
            return keys
        whole = self.columns[0].source.key
        return [
            SortKey(term, key.descending)
            for key in keys
            for term in (self.columns if key.term is whole else [key.term])
        ]

    def most_spans(self, params: Params) -> int:
        """Return how many combinations its lists of values have."""
        return math.prod(len(params[test.number]) for test in self._lists.values())

    def has_exact_spans(self, params: Params) -> bool:
        """Tell whether the lists among the constants are short enough for the spans to hold no other rows."""
        return self._has_span_for_each_combination(params) and not self._excludes_too_many(params)

    def _has_span_for_each_combination(self, params: Params) -> bool:
        """Tell whether each combination of the lists' values gets a span. If not, `spans` serves only one list."""
        return len(self._lists) < 2 or self.most_spans(params) <= _MOST_COMBINATIONS

    def spans(self, params: Params, key: Any = None) -> Spans:
        """Return the low and high end of each span to read, in one flat list. `key` is a join's key.

        Each equality splits the spans by its values, and then the bounds on the next field narrow each one. If the
        lists have too many combinations, it stops before the second list, and the spans hold other rows too.
        """
        spans, is_exact = [WHOLE], self._has_span_for_each_combination(params)
        for field, values in self._equal if is_exact else self._equal[: self._second_list]:
            spans = [
                field.equal(span.low, value) for span in spans if span is not EMPTY for value in values(params, key)
            ]
        ends: Spans = []
        for span in spans:
            if span is EMPTY:
                continue
            if not (self._bounds and is_exact):
                ends += span
                continue
            pieces = [span]
            for bound in self._bounds:
                pieces = [overlap(piece, other) for piece in pieces for other in bound(span.low, params)]
                pieces = [piece for piece in pieces if piece.low < piece.high]
            for piece in pieces:
                ends += piece
        return ends

    def rows(self, params: Params) -> list[Part]:
        """Return the lookup for all the rows in the spans."""
        return self.index.rows(self.spans(params))

    def counted(self, params: Params, keys: Sequence[Any]) -> Counted | None:
        """Return a request to count the rows of each key, or None if that needs too many spans."""
        return self.count_request([self.spans(params, key) for key in keys]) if self.has_exact_spans(params) else None

    def count_request(self, spans: list[Spans]) -> Counted | None:
        """Return a request to count the rows in each list of spans, or None if they are too many."""
        return {"index": self.index.name, "spans": spans} if sum(map(len, spans)) <= _MOST_ENDS else None

    def varying_sort_keys(self, keys: Sequence[SortKey]) -> list[SortKey]:
        """Return the sort keys whose values can differ within one span."""
        left: list[SortKey] = []
        held = [test.column for test in restrictions(self.conditions, "==", "null") if not test.column.many]
        for key in keys:
            if key.term not in (*self.columns[: self.equality_count], *held, *(sort.term for sort in left)):
                left.append(key)
                if key.term is self.columns[0].source.key:  # no two rows tie in that
                    break
        return left

    def order(self, keys: Sequence[SortKey]) -> IndexOrder:
        """Return how far, and in which direction, the index's order within a span agrees with the sort keys.

        The result's `keys_descend` is set only if the next sort key is a primary key that a script can sort the ties
        by, and gives its direction.
        """
        left, rest = (
            self.varying_sort_keys(keys),
            list(zip(self.columns, self.index.fields, strict=False))[self.equality_count :],
        )
        flips = []  # for each key that is the index's next field, whether it runs the other way
        for key, (column, field) in zip(left, rest, strict=False):
            if key.term is not column or not field.ordered:
                break
            flips.append(key.descending != field.descending)
        reverse = bool(flips) and flips[0]  # the first key decides which way the index is read
        agreeing = next((n for n, flip in enumerate(flips) if flip != reverse), len(flips))
        # Whether the keys after those that agree all run against the direction of reading.
        mirror = len(flips) == len(left) and all(flip != reverse for flip in flips[agreeing:])
        # Whether the index decides the whole order: it has all the keys, or one that no two rows share.
        total = agreeing == len(left) or any(map(self.index.store.is_key, (c.path for c, _ in rest[:agreeing])))
        if total:
            return IndexOrder(reverse, self.equality_count + agreeing, is_total=True)
        following, fields = left[agreeing], self.equality_count + agreeing
        is_by_key = following.term is self.columns[0].source.key and self._can_sort_keys(fields)
        return IndexOrder(
            reverse,
            fields,
            is_total=False,
            reversed_fields=len(left) - agreeing if mirror else 0,
            keys_descend=following.descending if is_by_key else None,
        )

    def _can_sort_keys(self, fields: int) -> bool:
        """Tell whether a script can put in order the primary keys of the rows that tie in this many leading fields.

        It can compare whole numbers. Text keys end the index's entries, so they are in order already where the rows tie
        in every field. Neither holds if keys are stored as an enum's names (`key_names`), or ignore case (`fold`).
        """
        store = self.index.store
        are_texts_in_order = store.key_kind is kinds.TEXT and fields == len(self.index.fields)
        return (store.key_kind is kinds.INT or are_texts_in_order) and not (
            store.record.key_names or store.key_path.fold
        )

    def tie_breakers(self, order: IndexOrder) -> list[Column]:
        """Return the columns that sort the rows which tie in the index, if an ordered read can go by them."""
        if order.reverses_ties:
            return self.columns[order.agreeing_fields :][: order.reversed_fields]
        return [] if order.keys_descend is None else [self.columns[0].source.key]

    def window(self, order: IndexOrder) -> Callable[[Spans, int, int], list[Part]]:
        """Return a function that makes the lookup for `take` rows of each span in this order, after `skip` rows."""
        return self.index.window(self.equality_count, order)

    def order_across_spans(self, keys: Sequence[SortKey], varying: Collection[Term] = ()) -> IndexOrder:
        """Return how far the sort keys agree with the order that merging the spans gives.

        That ends at a key which differs between spans: one with a list of values, or one of `varying`.
        """
        differing = {*self._lists, *varying}
        shared = list(takewhile(lambda key: key.term not in differing, keys))
        order = self.order(shared)
        return order if len(shared) == len(keys) else IndexOrder(order.reverse, order.agreeing_fields, is_total=False)


def _usable_columns(
    index: SortedIndex, source: Source, known: dict[Path, tuple[str, ...]], conditions: Sequence[Predicate]
) -> list[Column]:
    """Return the model's columns for the index's leading fields, or none if the index may lack wanted rows.

    `known` maps each stored path to the model's names for that field.
    """
    columns = []
    for path in index.index.paths:
        if index.store.is_key(path):
            columns.append(source.key)
        elif path in known:
            columns.append(source.column(*known[path]))
        else:
            break
    if index.index.form == "order" and len(index.fields) > 1:  # it lacks the rows that have a NULL
        present = not any(c.nullable for c in columns) or all(restrictions(conditions, "==", on=c) for c in columns)
        return columns if present and len(columns) == len(index.fields) else []
    return columns


def _composite_key_by_fields(store: Store, source: Source) -> list[tuple[SortedIndex, list[Column]]]:
    """Return the sorted set of a composite primary key as an index on the key's fields, with those columns.

    Its entries are spelt as a compound index's would be, so conditions on the leading fields can use it. The list has
    that one item, or none if the table has no such set, or if the model does not read the values just as it has them.
    """
    key, index = source.key, store.index("order", store.key_path)
    if not (isinstance(key, CompositeKey) and index and key.path == store.key_path):
        return []
    are_fields_spelt_alike = all(part.kind.token and not (part.reshaped or part.path.fold) for part in key.parts)
    if not (are_fields_spelt_alike and store.reads_as_indexed(source.table)):
        return []
    as_compound = Index("compound", tuple(part.path for part in key.parts), "+" * len(key.parts))  # all ascending
    return [(SortedIndex(store, index, as_compound), list(key.parts))]


def index_matches(
    store: Store, source: Source, conditions: Sequence[Predicate], key: Column | None = None
) -> Iterator[IndexMatch]:
    """Yield a match for each index that has every row, the shortest first, and last a composite primary key's fields.

    With `key`, yield only those that can look up a join's key in that column.
    """
    known = {column.path: column.names for column in source.table.columns if not column.reshaped}
    shortest_first = sorted(sorted_indexes(store), key=lambda index: len(index.fields))
    declared = [(index, _usable_columns(index, source, known, conditions)) for index in shortest_first]
    for index, columns in (*declared, *_composite_key_by_fields(store, source)):
        if columns and ((found := IndexMatch(index, columns, conditions, key)).keyed or key is None):
            yield found


def whole_key_matches(store: Store, source: Source, conditions: Sequence[Predicate]) -> Iterator[IndexMatch]:
    """Yield a match that reads rows in the order of a composite primary key, within conditions on its leading fields.

    A page is sorted by the key as one column, but the conditions name its fields. So this match has the one column, and
    takes its span from a match by the fields. There is one only if those conditions leave the rows in one span.
    """
    for index, columns in _composite_key_by_fields(store, source):
        by_fields = IndexMatch(index, columns, conditions, None)
        if by_fields.serves and not by_fields.has_several_spans:
            by_key = IndexMatch(SortedIndex(store, index.index), [source.key], conditions, None)
            by_key.narrow_to(by_fields)
            yield by_key


def single_column_match(store: Store, column: Column, conditions: Sequence[Predicate]) -> IndexMatch | None:
    """Return the match with the index on this column alone. A list's index has an entry for each item."""
    index = store.index("order", column.path)
    return IndexMatch(SortedIndex(store, index), [column], conditions, None) if index else None


def exclusion_matches(store: Store, conditions: Sequence[Predicate]) -> Iterator[IndexMatch]:
    """Yield a match for each indexed column with a `!=`, NOT IN or IS NOT NULL, whose spans skip what that rules out.

    Those that rule out only NULL come last. A column that an equality holds is left to the ordinary matches.
    Other matches serve NOT IN only if asked to, since a list may cut an ordered read into too many spans to merge.
    These are only counted or read in no order, so their lists may be of any length.
    """
    tests = sorted(restrictions(conditions, "!=", "not in", "not null"), key=lambda test: test.op == "not null")
    for column, own in by_column(tests).items():
        # A value of a unique column rules out only one row, but many may be NULL. Any "not null" test is sorted last.
        may_exclude_many_rows = own[-1].op == "not null" or not is_unique(store, column.path)
        # A `many` column is a list. Its index has an entry for each item, so skipping a value would not skip its rows.
        match = None if column.many else single_column_match(store, column, conditions)
        if match and may_exclude_many_rows and match.index.fields[0].ordered and not match.equality_count:
            yield match.with_exclusion(most_spans=math.inf)
