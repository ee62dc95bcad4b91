"""Reads spans of a sorted index in a query's order, and ends as soon as the rest can no longer be among its first rows.

A span is a stretch of a sorted index, whose members are a token for each field and then a primary key. A lookup is a
list of parts, each a dict that tells the read script one way to find rows. The script moves a part's `start` up to the
next unread member, and then marks the part as `fixed`.

Rows "tie" if they agree in the fields in which the index sorts as the query does, and a "run" is the rows of a span
that tie. The index's order within a run is not the query's. So the run in which a page ends is read in another way:

- backwards, if the index sorts it just the other way round;
- by lua/lookups/ties.lua, if the query sorts it by whole-number primary keys, which the index has in text order;
- in the direction of the primary keys, if those are text and follow the last field.

Such a part has the run's token in `tie`. A "position" is a row's values in the fields that the order agrees in, and
then in its tie-breakers, which are the columns that sort a run.

An `IndexOrder` says whether the index is read in `reverse`, and in how many `agreeing_fields` it then sorts as the
query does. That count includes the first `fixed` fields, which have one value in each span. The order `reverses_ties`
in the first case above. In the other two, `keys_descend` is the direction of the keys, and otherwise it is None.
"""

from collections.abc import Sequence
from typing import Any

from rlj_om.backends.commands import chunks
from rlj_om.backends.keys import ESCAPE
from rlj_om.backends.lookups import Part
from rlj_om.backends.sorted_sets.spans import (
    EMPTY,
    WHOLE,
    IndexOrder,
    OrderedLookup,
    SortedIndex,
    Span,
    Spans,
    overlap,
    pairs_of,
)
from rlj_om.schema.records.entries import SEPARATOR, prefix_upper_bound
from rlj_om.schema.values import kinds

_MERGED_AT_ONCE = 500  # spans in one part, each of which costs a command for every page
_EXACT_IN_LUA = 2**53  # whole numbers below this are told apart by a script, whose numbers are doubles

Position = Sequence[Any]


def ordered_lookups(
    index: SortedIndex, spans: Spans, fixed: int, order: IndexOrder, start: Position = ()
) -> list[OrderedLookup]:
    """Return lookups that read the spans together, in the order of the fields after the first `fixed`.

    No row that sorts before the position `start` is wanted. The first lookup also finds the "foreign" rows, which other
    libraries wrote and no sorted index lists. So there is one even if there are no spans.
    """
    groups = chunks(pairs_of(spans), _MERGED_AT_ONCE) or [[]]
    first, *others = (_OrderedRead(index, list(some), fixed, order, start).lookup() for some in groups)
    return [first._replace(parts=[*index.store.foreign_rows(), *first.parts]), *others]


def _starting_with(prefix: str) -> Span:
    return Span(prefix, prefix_upper_bound(prefix))


def _from_on(prefix: str, reverse: bool) -> Span:
    """Return the members that start with the prefix, and those that are read after them."""
    return Span(WHOLE.low, prefix_upper_bound(prefix)) if reverse else Span(prefix, WHOLE.high)


class _OrderedRead:
    """One lookup of a few spans in order."""

    def __init__(self, index: SortedIndex, spans: list[Span], fixed: int, order: IndexOrder, start: Position) -> None:
        """Work out how the runs are to be read. The arguments are as for `ordered_lookups`."""
        self._index, self._spans, self._fixed, self._order, self._start = index, spans, fixed, order, start
        self._agreeing = order.agreeing_fields - fixed  # how many of a position's values come before its tie-breakers
        self._breaks_ties = order.reverses_ties or order.keys_descend is not None  # a run can be read in order
        self._ties_by_number = not order.reverses_ties and index.store.key_kind is kinds.INT
        self._ties_in_reverse = not order.reverse if order.reverses_ties else bool(order.keys_descend)

    def lookup(self) -> OrderedLookup:
        """Return the lookup, with the functions by which its reader ends it early or narrows it."""
        part = self._in_index_order(self._spans, self._order.reverse)
        if self._breaks_ties and not self._agreeing:  # all the rows tie, so each span is one run
            part = self._among_ties({span: span.low for span in self._spans}, (), otherwise=part)
        return OrderedLookup([part], self._is_past, self._narrowed)

    def _in_index_order(self, spans: Sequence[Span], reverse: bool) -> Part:
        """Return the part that reads one span, or merges several by what follows their first `depth` fields."""
        ranges = [self._index.range_part(span, reverse) for span in spans or [EMPTY]]
        if len(ranges) == 1:
            return ranges[0]
        return {"op": "merge", **self._index.several_ranges(ranges), "depth": self._fixed}

    def _tie_of(self, position: Position) -> str:
        """Return the token that the rows which tie with a position have after the fixed fields."""
        return self._index.token(self._fixed, position[: self._agreeing])

    def _place_in_run(self, position: Position) -> str:
        """Return the text that follows the run's token in a position's member: further tokens, or a text primary key.

        It is not for runs that are sorted by whole-number keys, whose text is in another order.
        """
        tie_breakers = position[self._agreeing :]
        if self._order.reverses_ties:
            return self._index.token(self._order.agreeing_fields, tie_breakers)
        return str(tie_breakers[0])

    def _reached(self, part: Part) -> str:
        """Return a part's next unread member, without the fixed fields."""
        member: str = part["start"][1:]  # a bound is in ZRANGEBYLEX's form, so it starts with "[" or "("
        if self._fixed == len(self._index.fields):  # only the primary key is left, which comes after a NUL
            return member.partition("\0")[2]
        return member.split(SEPARATOR, self._fixed)[-1]

    def _is_past(self, last: Position, rest: list[Part]) -> bool:
        """Tell whether reading can stop, because the unfinished parts in `rest` all sort after the last row needed."""
        # A lookup that takes a page by its ranks in the index uses this test too. Where ranks cannot be relied on, it
        # falls back to a part for each span, and the first part then says nothing of the rows in the others.
        may_have_other_spans = len(self._spans) > 1 and len(rest) > 1
        return not may_have_other_spans and self._is_part_past(last, rest[0])

    def _is_part_past(self, last: Position, part: Part) -> bool:
        """Tell whether the unread rows of one part sort after the last row that is needed."""
        tie = self._tie_of(last)
        if "tie" not in part:  # it reads in the index's order, and has got nowhere until it is marked as `fixed`
            return bool(part.get("fixed")) and self._index.is_beyond(self._fixed, self._order, part["start"], tie)
        if part["tie"] != tie:  # rows from elsewhere have moved the end of the page to an earlier run
            return True
        if self._ties_by_number:
            if "after_key" not in part:  # the key after which the script goes on
                return False
            return bool(int(part["after_key"]) <= last[-1] if part["reverse"] else int(part["after_key"]) >= last[-1])
        if not part.get("fixed"):
            return False
        reached, token = self._reached(part), tie + self._place_in_run(last)
        # The next member is not the last needed row's, and lies beyond it in the direction of reading.
        return not reached.startswith(token) and (reached < token) == self._ties_in_reverse

    def _narrowed(self, last: Position, rest: list[Part]) -> list[Part]:
        """Return the rest of the lookup, without the rows that tie with the last needed one but sort after it.

        Once reading has come to the run of the position `last`, the first part gives way to one that reads just that
        run, in the query's order and up to `last`. In any other case there is less to leave out, or nothing.
        """
        part, tie = rest[0], self._tie_of(last)
        if len(self._spans) > 1 and self._is_part_past(last, part):  # later parts may be of other spans
            return rest[1:]
        has_tie_breakers = self._breaks_ties and len(last) != self._agreeing
        if not has_tie_breakers or part.get("reads_every_tie"):
            return rest
        # A `ties` part only needs its new end. It may not be first, since it puts a fetch of its chosen keys before it.
        if any(other["op"] == "ties" for other in rest):
            return [{**other, "last_key": str(last[-1])} if other.get("tie") == tie else other for other in rest]
        has_come_to_run = "tie" not in part and part.get("fixed") and self._reached(part).startswith(tie)
        if not has_come_to_run:
            return rest
        runs, member = {}, part["start"][1:]
        # A merge reads all the spans. Any other part reads the one that holds its next member.
        own_spans = [span for span in self._spans if part["op"] == "merge" or span.low <= member < span.high]
        for span in own_spans:
            head = self._index.head_of(span, self._fixed)  # the tokens of its fixed fields
            unread = _from_on(head + self._reached(part), self._order.reverse)
            runs[overlap(overlap(span, unread), _starting_with(head + tie))] = head + tie
        return [self._among_ties(runs, last, otherwise=part), *rest[1:]]

    def _among_ties(self, runs: dict[Span, str], last: Position, otherwise: Part) -> Part:
        """Return the part that reads runs in the order of the tie-breakers, up to the position `last` if there is one.

        Each run comes with the token that begins its members. `otherwise` reads the same rows in the index's order.
        """
        tie, reverse = self._tie_of(last), self._ties_in_reverse
        # The position at which the page starts bounds these runs only if it lies in them.
        has_start = len(self._start) > self._agreeing and self._start[-1] is not None
        first = self._start if has_start and self._tie_of(self._start) == tie else ()
        runs = {run: token for run, token in runs.items() if run.low < run.high}
        if self._ties_by_number:
            return {**self._by_number(list(runs), first, last), "tie": tie}
        wanted = []
        for run, token in runs.items():
            from_first = _from_on(token + self._place_in_run(first), reverse) if first else WHOLE
            up_to_last = _from_on(token + self._place_in_run(last), not reverse) if last else WHOLE
            wanted.append(overlap(run, overlap(from_first, up_to_last)))
        part = {**self._in_index_order([run for run in wanted if run.low < run.high], reverse), "tie": tie}
        if self._order.reverses_ties:
            return part
        # A few text keys are stored under another spelling, which begins with ESCAPE, and so are out of order. The
        # script uses `part` only if the runs have no such key, and otherwise reads every row of them.
        escaped = [end for token in runs.values() for end in _starting_with(token + ESCAPE)]
        whole = {**otherwise, "reads_every_tie": True}
        return {"op": "if_empty", "index": self._index.name, "spans": escaped, "part": part, "otherwise": whole}

    def _by_number(self, runs: list[Span], first: Position, last: Position) -> Part:
        """Return the part that reads runs in the order of their whole-number keys, between any positions given."""
        reverse = self._ties_in_reverse
        ranges = [self._index.range_part(run, reverse) for run in runs or [EMPTY]]
        part = {"op": "ties", **self._index.several_ranges(ranges)}
        if first and abs(first[-1]) < _EXACT_IN_LUA:  # `after_key` is itself left out, so it is one before the first
            part["after_key"] = str(first[-1] + 1 if reverse else first[-1] - 1)
        if last:
            part["last_key"] = str(last[-1])
        return part
