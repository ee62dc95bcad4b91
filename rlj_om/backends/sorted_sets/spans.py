"""Turns conditions into spans: runs of members in an index that sorts rows by one field or several.

A span is exact: it holds the entries of the rows that meet its tests, and no others.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from rlj_om.backends.commands import KEYS_IN_A_PART, chunks
from rlj_om.backends.keys import ESCAPE
from rlj_om.backends.lookups import Part
from rlj_om.backends.store import Store
from rlj_om.schema.records import entries
from rlj_om.schema.records.entries import SEPARATOR, prefix_upper_bound
from rlj_om.schema.records.record import Index, Path, tokenizer
from rlj_om.schema.values import kinds

_AFTER_ALL = "\x7f"  # no token begins with it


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
        low, high = self.compared(head, ">", None)  # all but the NULLs
        excluded = sorted({self.equal(head, value) for value in values} - {EMPTY})
        # The wanted spans are the gaps: from `low` to the first excluded span, from its end to the next, and so on.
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

    def head_of(self, span: Span, fixed: int) -> str:
        """Return the tokens of the span's first `fixed` fields, which must not be all of them."""
        return "".join([token + SEPARATOR for token in span.low.split(SEPARATOR)[:fixed]])

    def _token_within(self, span: Span, fixed: int, values: Sequence[Any]) -> str:
        """Join the tokens of the span's first `fixed` fields and of these values of the next ones."""
        return self.head_of(span, fixed) + self.token(fixed, values)

    def is_beyond(self, fixed: int, order: "IndexOrder", bound: str, token: str) -> bool:
        """Tell whether no member from a bound on is wanted before a row with this token in the fields after `fixed`."""
        # A bound is in ZRANGEBYLEX's form, so it starts with "[" or "(".
        reached = bound[1:].split(SEPARATOR, fixed)[-1]
        if reached.startswith(token):  # rows with those very values are left
            return order.is_total
        return (reached < token) == order.reverse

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

    def several_ranges(self, ranges: Sequence[Part]) -> Part:
        """Return the fields by which a part names all of these range parts."""
        starts, stops = [part["start"] for part in ranges], [part["stop"] for part in ranges]
        return {"index": self.name, "reverse": ranges[0]["reverse"], "starts": starts, "stops": stops}

    def seek_part(self, ranges: Sequence[Part], take: int) -> Part:
        """Return the part that reads the first `take` rows of each of these range parts, and then pauses."""
        return {"op": "seek", **self.several_ranges(ranges), "take": take}

    def window(self, fixed: int, order: "IndexOrder") -> Callable[[Spans, int, int], list[Part]]:
        """Return a function that makes the lookup for `take` rows of each span, after the first `skip`.

        The rows of a span agree in the first `fixed` fields.
        """
        part: Part = {"op": "window", "index": self.name, "reverse": order.reverse, "mirror": order.reverses_ties}
        if not order.is_total:
            part["depth"] = self.tie_depth(order.agreeing_fields)
        if order.keys_descend is not None and not order.reverses_ties:
            part["by_key"] = {"reverse": order.keys_descend, "all_tie": order.agreeing_fields == fixed}
            if self.store.key_kind is kinds.TEXT:
                part["by_key"]["escape"] = ESCAPE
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
    reversed_fields: int = 0  # the query sorts such rows by this many further fields, each the other way round
    keys_descend: bool | None = None  # None unless it sorts them next by primary keys that a script can put in order

    @property
    def reverses_ties(self) -> bool:
        """Whether the index sorts the rows that tie just the other way round."""
        return self.reversed_fields > 0


def sorted_indexes(store: Store) -> list[SortedIndex]:
    """Return a store's complete sorted indexes, except those on lists, where a row has several entries."""
    found = store.indexes("order", "compound")
    return [SortedIndex(store, index) for index in found if not any(path.many for path in index.paths)]
