"""Fits a join to a sorted index, with values from each left row in the place of constants.

A comparison with the left row, such as `Message.id > Mark.seen`, becomes one with a further parameter. Every means of
reading an index for constants then serves for each left row too: its spans, their order and their sizes.

A span is a stretch of a sorted index, given by its low and high ends. An `IndexMatch` is a sorted index fitted to
conditions: it `serves` some of them, and equalities hold its first `equality_count` fields. An `IndexOrder` says
whether the index is read in `reverse`, in how many fields it then agrees with the query's order, whether that settles
the order (`is_total`), and whether it sorts the rest just the other way round (`reverses_ties`). A `reshaped` column's
stored form may not be its value, so no index serves it.

A left row is one of the rows joined so far. A column whose path has `fold` is indexed regardless of case.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rlj_om.backends.sorted_sets.spans import IndexOrder, Spans
from rlj_om.backends.store import Store
from rlj_om.expr.compile import Bind, CodeBuilder, Params, tuple_of
from rlj_om.expr.nodes import (
    SWAPPED_OPERATORS,
    Compare,
    Param,
    Predicate,
    SortKey,
    Term,
    has_subquery,
    is_list,
    kind_of,
    sources_in,
)
from rlj_om.plan.logical import Scan
from rlj_om.plan.matching import IndexMatch, index_matches
from rlj_om.schema.tables.table import Column, Source

Values = tuple[Any, ...]  # what one left row gives a seek


class JoinComparison(NamedTuple):
    """A comparison of something of one table with something of others."""

    condition: Compare
    op: str
    own: Term
    other: Term


def join_comparisons(source: Source, conditions: Iterable[Predicate]) -> list[JoinComparison]:
    """Return the conditions that compare a term of `source` with one of other tables, with `source` on the left.

    Only the other side of an equality with a column may have a subquery.
    """
    found = []
    for test in conditions:
        if isinstance(test, Compare) and not is_list(test.left):
            for op, own, other in (
                (test.op, test.left, test.right),
                (SWAPPED_OPERATORS[test.op], test.right, test.left),
            ):
                is_usable = (op == "==" and isinstance(own, Column)) or not has_subquery(test)
                if is_usable and sources_in(own) == {source} and (others := sources_in(other)) and source not in others:
                    found.append(JoinComparison(test, op, own, other))
    return found


class WantedMatches(NamedTuple):
    """All that a query wants of a join: the first few matches of each left row, or of all of them together."""

    keys: Sequence[SortKey]  # with none, any rows will do
    most: int | None  # None for as many as the query's offset and limit come to
    in_all: bool = False


@dataclass(frozen=True)
class Seek:
    """How a join finds each left row's matches in a sorted index."""

    match: IndexMatch
    comparisons: Sequence[JoinComparison]  # those that the index serves
    values: Bind  # from left rows to the Values of each
    is_exact: bool  # a left row's spans hold its matches and no other rows
    first: WantedMatches | None = None
    order: IndexOrder | None = None  # of the index against the keys of `first`
    narrower: Seek | None = None  # one without that order, which serves a condition that this does not
    only_chooses_keys: bool = False  # it beats a plain lookup only by fetching the rows with the first primary keys

    @property
    def sorted_by(self) -> Sequence[Column]:
        """The columns in whose order the index gives the rows."""
        return self.match.columns[self.match.equality_count : self.order.agreeing_fields] if self.order else ()

    def spans(self, params: Params, values: Values) -> Spans:
        """Return the spans that hold a left row's matches. No comparison with NULL is true."""
        return [] if None in values else self.match.spans((*params, *values))

    def has_exact_spans(self, params: Params) -> bool:
        """Tell whether the lists among the constants are short enough for each combination to get its own span."""
        return self.match.has_exact_spans((*params, *[None] * len(self.comparisons)))


def _can_bound_an_index(link: JoinComparison) -> bool:
    """Tell whether the left row's value sorts among the column's as it compares with them."""
    if not isinstance(link.own, Column) or link.own.reshaped or link.op == "!=":
        return False
    return link.op == "==" or (link.own.kind is kind_of(link.other) and not link.own.path.fold)


def _with_parameters(links: Sequence[JoinComparison]) -> dict[Predicate, JoinComparison]:
    """Return each comparison by its form with a parameter. These follow the query's own, so they count from the end."""
    return {Compare(link.op, link.own, Param(n - len(links))): link for n, link in enumerate(links)}


def _useful_order(match: IndexMatch, links: Iterable[JoinComparison], first: WantedMatches | None) -> IndexOrder | None:
    """Return the index's order if reading in that order lets the join stop early."""
    if not first:
        return None
    if not first.in_all:
        order = match.order_across_spans(first.keys)
        return order if order.agreeing_fields > match.equality_count or order.is_total else None
    order = match.order_across_spans(first.keys, [link.own for link in links if link.op == "=="])
    # A row can match a later batch of left rows too, so not even its primary key settles the order.
    return (
        order._replace(is_total=order.is_total and len(first.keys) == 1)
        if order.agreeing_fields > match.equality_count
        else None
    )


def choosing_keys(seek: Seek, wishes: Sequence[WantedMatches]) -> Seek | None:
    """Return the seek as one that takes each left row's first few matches by primary key. None if no wish is for that.

    `wishes` are the limits that the query would let the join apply. The index lacks the order of the primary keys, but
    a script can choose among them before it fetches any row. An order's `keys_descend` is None unless it can.
    """
    for wish in wishes:
        order = seek.match.order_across_spans(wish.keys)
        if seek.is_exact and wish.most and not wish.in_all and order.keys_descend is not None:
            return replace(seek, first=wish, order=order, only_chooses_keys=True)
    return None


def best_seek(
    store: Store, scan: Scan, on: Sequence[Predicate], wishes: Sequence[WantedMatches], left: CodeBuilder
) -> Seek | None:
    """Return the seek that serves most of a join's conditions, and the first of the `wishes` that an index allows.

    `on` has the join's conditions, and `left` compiles terms of the left rows. Indexes are preferred by the equalities
    that they serve, then by giving a wanted order, and then by all the conditions that they serve.
    """
    compared = join_comparisons(scan.source, on)
    usable = _with_parameters([link for link in compared if _can_bound_an_index(link)])

    def served(match: IndexMatch) -> list[JoinComparison]:
        return [usable[condition] for condition in match.serves if condition in usable]

    def equalities(match: IndexMatch) -> int:
        return sum(link.op == "==" for link in served(match))

    def seek_through(match: IndexMatch, first: WantedMatches | None) -> Seek:
        # Only the comparisons that it serves get parameters, so that more left rows share their spans.
        links = served(match)
        match = IndexMatch(match.index, match.columns, (*_with_parameters(links), *scan.conditions), None)
        order = _useful_order(match, usable.values(), first)
        values = left.function("rs", f"return [{tuple_of([left.plain(link.other) for link in links])} for r in rs]")
        is_exact = match.serves_all_conditions and len(links) == len(on) and store.reads_as_indexed(scan.source.table)
        return Seek(match, links, values, is_exact, first if order else None, order)

    wishes_met: dict[IndexMatch, WantedMatches | None] = {}
    has_equality = any(link.op == "==" for link in compared)
    for match in index_matches(store, scan.source, (*usable, *scan.conditions)):
        in_its_terms = (wish._replace(keys=match.with_key_spelt_out(wish.keys)) for wish in wishes)
        first = next((wish for wish in in_its_terms if _useful_order(match, usable.values(), wish)), None)
        if equalities(match) if has_equality else served(match) or (first and not on):
            wishes_met[match] = first
    if not wishes_met:
        return None
    in_order = {match for match, first in wishes_met.items() if first and first.keys}
    best = max(wishes_met, key=lambda match: (equalities(match), match in in_order, len(match.serves)))
    seek = seek_through(best, wishes_met[best])
    rivals = [match for match in wishes_met if best in in_order and not set(match.serves) <= set(best.serves)]
    narrower = max(rivals, key=lambda match: len(match.serves), default=None)
    return replace(seek, narrower=seek_through(narrower, None)) if narrower else seek
