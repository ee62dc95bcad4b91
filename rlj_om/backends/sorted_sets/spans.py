"""Turns conditions into spans: runs of members in an index that sorts rows by one field or several.

A span is exact: it holds the entries of the rows that meet its tests, and no others.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from rlj_om.backends.commands import KEYS_IN_A_PART, chunks
from rlj_om.backends.lookups import Part
from rlj_om.backends.store import Store
from rlj_om.schema.records import entries
from rlj_om.schema.records.entries import SEPARATOR, prefix_upper_bound
from rlj_om.schema.records.record import Index, Path, tokenizer
from rlj_om.schema.values import kinds

_AFTER_ALL = "\x7f"  # no token begins with it
_MERGED_AT_ONCE = 500  # spans in one part, each of which costs a command for every page


class Span(NamedTuple):
    """A run of members in a sorted set."""

    low: str  # included
    high: str  # left out


EMPTY, WHOLE = Span("", ""), Span("", _AFTER_ALL)
Spans = list[str]  # the two ends of each in turn, as the scripts take them


class OrderedLookup(NamedTuple):
    """A lookup that gives its rows in an order, and so can be ended early."""

    parts: list[Part]
    # From the first sort keys' values in the last row that is needed, and the parts that are left, to whether all
    # their rows come after it. None if the lookup must be read to its end.
    is_past: Callable[[Sequence[Any], list[Part]], bool] | None
    # From the same, to parts that leave out some of the rows which come after it.
    narrowed: Callable[[Sequence[Any], list[Part]], list[Part]] | None = None


class SortedField:
    """One field of an index. A `head` is the joined tokens of the fields that come before it."""

    def __init__(self, index: Index, position: int) -> None:
        self.path: Path = index.paths[position]
        self.kind = kinds.KINDS[self.path.kind]
        compound, last = index.form == "compound", position == len(index.paths) - 1
        self.descending = compound and entries.directions(index)[position]
        # In an order index, the separator sorts after a text that goes on with NUL or \1.
        self.ordered = self.kind is not kinds.GEO and (compound or last or self.kind is not kinds.TEXT)
        self._prefix_token = entries.prefix_tokenizer(self.path, self.descending) if compound else tokenizer(self.path)
        token, null = (
            entries.compound_tokenizer(self.path, self.descending)
            if compound
            else (self._prefix_token, kinds.NULL_TOKEN)
        )
        self.token: Callable[[Any], str] = lambda value: null if value is None else token(value)
        self.end, self._past = ("\0", "\1") if last else (SEPARATOR, prefix_upper_bound(SEPARATOR))

    def equal(self, head: str, value: Any) -> Span:
        """Return the span of the rows with this value. None stands for NULL."""
        nearest = None if value is None else kinds.nearest(self.kind, value)
        token = head + self.token(nearest)
        return Span(token + self.end, token + self._past) if nearest == value else EMPTY

    def compared(self, head: str, operator: str, value: Any) -> Span:
        """Return the span of the rows whose value is <, <=, > or >= this one. `>` None gives all but the NULLs."""
        nearest = None if value is None else kinds.nearest(self.kind, value)
        above = operator[0] == ">"
        # If the field cannot hold the value, the nearest that it can hold lies on one side of it.
        nearest_is_on_wanted_side = nearest != value and (nearest > value) == above
        included = operator[-1] == "=" if nearest == value else nearest_is_on_wanted_side
        token = head + self.token(nearest)
        if above != self.descending:
            span = Span(token + (self.end if included else self._past), head + _AFTER_ALL)
        else:
            span = Span(head, token + (self._past if included else self.end))
        # NULL sorts below every value, but meets no comparison.
        return span if above else overlap(span, self.compared(head, ">", None))

    def up_to(self, head: str, value: Any) -> Span:
        """Return the span of the rows whose value is at most this one, or is NULL."""
        span = self.compared(head, "<=", value)
        return Span(span.low, head + _AFTER_ALL) if self.descending else Span(head, span.high)

    def other_than(self, head: str, values: Iterable[Any]) -> list[Span]:
        """Return the spans of the rows whose value is none of these, and is not NULL."""
        low, high = self.compared(head, ">", None)
        excluded = sorted({self.equal(head, value) for value in values} - {EMPTY})
        return pairs_of([low, *(end for span in excluded for end in span), high])

    def starting(self, head: str, prefix: str) -> Span:
        """Return the span of the rows whose text starts with `prefix`."""
        start = head + self._prefix_token(prefix)
        return Span(start, prefix_upper_bound(start))


def overlap(a: Span, b: Span) -> Span:
    """Return the part that two spans have in common."""
    return Span(max(a.low, b.low), min(a.high, b.high))


def pairs_of(spans: Spans) -> list[Span]:
    """Return each span in a flat list of ends."""
    return [Span(*spans)] if len(spans) == 2 else list(map(Span, spans[::2], spans[1::2]))


def without_overlaps(spans: Iterable[Span]) -> Spans:
    """Return the ends of spans that hold the same members as these, each member once."""
    ends: Spans = []
    for low, high in sorted(spans):
        if ends and low < ends[-1]:
            ends[-1] = max(ends[-1], high)
        else:
            ends += (low, high)
    return ends


def _among_ties(part: Part, tie: str, last_key: int, order: "IndexOrder") -> Part:
    """Return a range part that skips the members which start with `tie`, if their keys sort after `last_key`."""
    return {**part, "op": "ties", "tie": tie, "last_key": str(last_key), "descending": order.keys_descend}


class SortedIndex:
    """A complete `order` or `compound` index, and the lookups through it.

    `read_as` is another index whose members would be the same, and whose fields are to be used.
    """

    def __init__(self, store: Store, index: Index, read_as: Index | None = None) -> None:
        self.store = store
        self.index = index
        self.name = store.set_name(index)
        layout = read_as or index
        self.fields = [SortedField(layout, position) for position in range(len(layout.paths))]

    def token(self, first: int, values: Sequence[Any]) -> str:
        """Join the tokens for these values of the fields from position `first` on."""
        fields = zip(self.fields[first:], values, strict=False)
        return "".join([field.token(value) + field.end for field, value in fields])

    def starting_at(self, spans: Spans, fixed: int, values: Sequence[Any], reverse: bool) -> Spans:
        """Narrow each span to begin at the rows with these values, in the fields after the first `fixed`."""
        ends: Spans = []
        for span in pairs_of(spans):
            token = self._token_within(span, fixed, values)
            ends += overlap(span, Span("", prefix_upper_bound(token)) if reverse else Span(token, _AFTER_ALL))
        return ends

    def starting_after(self, spans: Spans, fixed: int, values: Sequence[Any], reverse: bool) -> Spans | None:
        """Narrow each span to the rows that come after these values of all the fields after the first `fixed`.

        Return None if a field cannot hold its value, so that no token marks the place exactly.
        """
        for field, value in zip(self.fields[fixed:], values, strict=True):
            if value is not None and kinds.nearest(field.kind, value) != value:
                return None
        ends: Spans = []
        for span in pairs_of(spans):
            token = self._token_within(span, fixed, values)
            rest = overlap(span, Span("", token) if reverse else Span(prefix_upper_bound(token), _AFTER_ALL))
            if rest.low < rest.high:
                ends += rest
        return ends

    def _token_within(self, span: Span, fixed: int, values: Sequence[Any]) -> str:
        """Join the tokens of the span's first `fixed` fields and of these values of the next ones."""
        head = "".join([token + SEPARATOR for token in span.low.split(SEPARATOR)[:fixed]])
        return head + self.token(fixed, values)

    def is_beyond(self, fixed: int, order: "IndexOrder", bound: str, token: str) -> bool:
        """Tell whether no member from a bound on is wanted before a row with this token in the fields after `fixed`."""
        # A bound is in ZRANGEBYLEX's form, so it starts with "[" or "(".
        reached = bound[1:].split(SEPARATOR, fixed)[-1]
        if reached.startswith(token):  # rows with those very values are left
            return order.is_total
        return (reached < token) == order.reverse

    def passed(self, fixed: int, order: "IndexOrder", values: Sequence[Any], rest: list[Part]) -> bool:
        """Tell whether an ordered read has gone beyond these values, in the fields after the first `fixed`.

        `rest` is what a script has left of the lookup that `in_order` or `merged` gave.
        """
        part = rest[0]
        token = self.token(fixed, values[: order.agreeing_fields - fixed])
        return bool(part.get("fixed")) and self.is_beyond(fixed, order, part["start"], token)

    def without_later_ties(
        self, fixed: int, order: "IndexOrder", values: Sequence[Any], rest: list[Part]
    ) -> list[Part]:
        """Return the rest of an ordered read, less the rows that tie with `values` but come after the key in those."""
        # `values` has `count` values of the index's fields, and may end with a primary key. The script has moved the
        # part's `start` up to the place that it has reached.
        part, count = rest[0], order.agreeing_fields - fixed
        if not part.get("fixed") or len(values) == count:
            return rest
        *head, reached = part["start"][1:].split(SEPARATOR, fixed)
        token = self.token(fixed, values[:count])
        if not reached.startswith(token):
            return rest
        return [_among_ties(part, SEPARATOR.join([*head, token]), values[-1], order), *rest[1:]]

    def tie_depth(self, fields: int) -> int:
        """Return a number of leading fields as the scripts take it, where 0 means all of them."""
        return fields % len(self.fields)

    def rows(self, spans: Spans) -> list[Part]:
        """Return the lookup of the rows in these spans, in any order."""
        if len(spans) == 2:
            return self.in_order(spans, reverse=False)
        return self.store.in_spans(self.index, spans)

    def range_part(self, span: Span, reverse: bool) -> Part:
        """Return the part that reads our own rows in one span, in order."""
        start, stop = (f"({span.high}", f"[{span.low}") if reverse else (f"[{span.low}", f"({span.high}")
        return {"op": "range", "index": self.name, "start": start, "stop": stop, "reverse": reverse}

    def in_order(self, spans: Spans, reverse: bool) -> list[Part]:
        """Return the lookup that reads one span, or none, in order."""
        return [*self.store.foreign_rows(), self.range_part(Span(*spans or EMPTY), reverse)]

    def _several_ranges(self, ranges: Sequence[Part]) -> Part:
        starts, stops = [part["start"] for part in ranges], [part["stop"] for part in ranges]
        return {"index": self.name, "reverse": ranges[0]["reverse"], "starts": starts, "stops": stops}

    def seek_part(self, ranges: Sequence[Part], take: int) -> Part:
        """Return the part that reads the first `take` rows of each of these range parts, and then pauses."""
        return {"op": "seek", **self._several_ranges(ranges), "take": take}

    def merged(self, spans: Spans, fixed: int, order: "IndexOrder") -> list[OrderedLookup]:
        """Return lookups that read the spans together, in the order of the fields after the first `fixed`."""
        if len(spans) <= 2:
            narrowed = None if order.keys_descend is None else partial(self.without_later_ties, fixed, order)
            return [OrderedLookup(self.in_order(spans, order.reverse), partial(self.passed, fixed, order), narrowed)]
        first, *others = (self._merge(list(some), fixed, order) for some in chunks(pairs_of(spans), _MERGED_AT_ONCE))
        return [first._replace(parts=[*self.store.foreign_rows(), *first.parts]), *others]

    def _merge(self, spans: list[Span], fixed: int, order: "IndexOrder") -> OrderedLookup:
        """Return the lookup that merges a few spans. What is left of it may also be parts that read one span each."""

        def is_past(values: Sequence[Any], rest: list[Part]) -> bool:
            return len(rest) == 1 and self.passed(fixed, order, values, rest)

        def narrowed(values: Sequence[Any], rest: list[Part]) -> list[Part]:
            if self.passed(fixed, order, values, rest):
                return rest[1:]
            fewer = rest if order.keys_descend is None else self.without_later_ties(fixed, order, values, rest)
            if fewer is rest or rest[0]["op"] != "merge":
                return fewer
            # Only rows that tie with the last needed one are still wanted, and each span has one run of those.
            runs = []
            for span in spans:
                tie = self._token_within(span, fixed, values[: order.agreeing_fields - fixed])
                run = overlap(span, Span(tie, prefix_upper_bound(tie)))
                if run.low < run.high:
                    runs.append(_among_ties(self.range_part(run, order.reverse), tie, values[-1], order))
            return runs

        ranges = [self.range_part(span, order.reverse) for span in spans]
        return OrderedLookup([{"op": "merge", **self._several_ranges(ranges), "depth": fixed}], is_past, narrowed)

    def window(self, order: "IndexOrder") -> Callable[[Spans, int, int], list[Part]]:
        """Return a function that makes the lookup for `take` rows of each span, after the first `skip`."""
        part: Part = {"op": "window", "index": self.name, "reverse": order.reverse, "mirror": order.reverses_ties}
        if not order.is_total:
            part["depth"] = self.tie_depth(order.agreeing_fields)
        for foreign_rows in self.store.foreign_rows():
            part["foreign_rows"] = foreign_rows

        def parts(spans: Spans, skip: int, take: int) -> list[Part]:
            runs = [spans] if len(spans) == 2 else chunks(spans, 2 * KEYS_IN_A_PART)
            return [{**part, "spans": run, "skip": skip, "take": take} for run in runs]

        return parts


class IndexOrder(NamedTuple):
    """How the order of an index relates to that of a query."""

    reverse: bool  # it is read backwards
    agreeing_fields: int  # the two then agree in this many of the index's fields
    is_total: bool  # rows that tie in those need no order
    reverses_ties: bool = False  # the index sorts such rows just the other way round
    keys_descend: bool | None = None  # None unless the query sorts such rows next by whole-number primary keys


def sorted_indexes(store: Store) -> list[SortedIndex]:
    """Return a store's complete sorted indexes, except those on lists, where a row has several entries."""
    found = store.indexes("order", "compound")
    return [SortedIndex(store, index) for index in found if not any(path.many for path in index.paths)]
