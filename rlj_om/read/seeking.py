"""Reads a join's matches through a seek: all of each left row's, only the first few, or just their number.

A seek finds a left row's matches in a sorted index, between bounds made from that row's values. A span is a stretch of
a sorted index, given by its low and high ends. An `IndexOrder` says whether the index is read in `reverse`, in how many
fields it then agrees with the query's order, whether that settles the order (`is_total`), and whether it sorts the rest
just the other way round (`reverses_ties`). If a snapshot `is_in_transaction`, the commit must repeat each lookup.

The left rows are those that reach the join. `seek.first` is set if only the first `most` matches in an order are
wanted: of each left row, or `in_all`. A seek `is_exact` if its spans hold only matches. A token is a row's values,
spelt as the index sorts them. `execution.lookups.task` makes a lookup of some parts in one shard.
"""

from collections.abc import Collection, Mapping
from typing import Any

from rlj_om.backends.commands import chunks
from rlj_om.backends.lookups import Part
from rlj_om.backends.sorted_sets.ordered_reads import ordered_lookups
from rlj_om.backends.sorted_sets.spans import Span, pairs_of, without_overlaps
from rlj_om.backends.store import Shard
from rlj_om.plan.bands import RowsByKey
from rlj_om.plan.ordering import MOST_RANKED
from rlj_om.plan.seeks import Seek, Values
from rlj_om.plan.steps import JoinStep
from rlj_om.plan.summaries.counts import SeekCountSummary
from rlj_om.read import summaries
from rlj_om.read.execution import Execution, Row, group_by_key
from rlj_om.read.lookup import ShardLookup
from rlj_om.read.measuring import Measuring
from rlj_om.schema.values import kinds
from rlj_om.wire.effects import Op

SOUGHT_AT_ONCE = 500  # spans in one lookup, and different left rows in one batch
_BIAS_TO_CERTAINTY = 2  # conditions often go with the order, and then reading in order costs more than it seems
_SAMPLE_ROWS = 40
_SMALL_BUCKET_ROWS = 6  # that are read whole in the time that it takes to seek the first
_GROWTH = 4  # of the rows that are taken from a span, each time that they prove too few


def _routes(execution: Execution, step: JoinStep, seek: Seek, wanted: Collection[Values]) -> Mapping[Shard, Any]:
    """Group the left rows' values by the shards that can hold their matches."""
    store, wanted = step.store, [values for values in wanted if None not in values]
    for place, link in enumerate(seek.comparisons):
        column: Any = link.own
        if link.op == "==" and store.is_partitioned_by(column.path):
            routed: dict[Shard, list[Values]] = {}
            for values in wanted:
                routed.setdefault(store.shard_for(kinds.nearest(column.kind, values[place])), []).append(values)
            return routed
    return dict.fromkeys(step.shards(execution.params) if wanted else (), wanted)


def _spans_by_shard(execution: Execution, step: JoinStep, seek: Seek, left: list[Row]) -> dict[Shard, list[Span]]:
    """Return the distinct spans that the left rows want from each shard."""
    params = execution.params
    routes = _routes(execution, step, seek, dict.fromkeys(seek.values(params)(left)))
    return {
        shard: list(dict.fromkeys(span for values in routed for span in pairs_of(seek.spans(params, values))))
        for shard, routed in routes.items()
    }


def rows_wanted(execution: Execution, seek: Seek) -> int | None:
    """Return how many rows in the index's order settle a left row, or all of them. None if every match is wanted."""
    if not (seek.first and seek.has_exact_spans(execution.params)):
        return None
    return seek.first.most or execution.rows_needed


def lookups_of_all(execution: Execution, step: JoinStep, seek: Seek, left: list[Row]) -> list[ShardLookup]:
    """Return the lookups of every match of the left rows."""
    return [
        execution.lookups.task(step, shard, seek.match.index.rows(without_overlaps(spans)))
        for shard, spans in _spans_by_shard(execution, step, seek, left).items()
    ]


def has_small_buckets(execution: Execution, step: JoinStep, seek: Seek, left: list[Row]) -> Op[bool]:
    """Tell from a sample whether many left rows have so few matches that whole buckets cost less than the seek."""
    has_buckets = step.method == "equal" and step.store.has_fast_single_row_lookup(step.paths[0])
    wants_first_of_each = seek.first and not seek.first.in_all and len(seek.match.serves) == 1
    if not (has_buckets and wants_first_of_each) or len(left) <= SOUGHT_AT_ONCE:
        return False
    sample, measuring = left[:: len(left) // _SAMPLE_ROWS], Measuring(execution.snapshot)
    numbers = [measuring.add(lookup.shard, lookup.parts) for lookup in lookups_of_all(execution, step, seek, sample)]
    yield from measuring.run([])
    return sum(map(measuring.size, numbers)) <= _SMALL_BUCKET_ROWS * len(sample)


def cheaper_seek(execution: Execution, step: JoinStep, seek: Seek, left: list[Row]) -> Op[Seek]:
    """Return the seek, or its narrower rival if that has fewer rows than reading in order is likely to go through."""
    if not (seek.narrower and seek.first):
        return seek
    measuring = Measuring(execution.snapshot)
    numbers = [
        [measuring.add(lookup.shard, lookup.parts) for lookup in lookups_of_all(execution, step, rival, left)]
        for rival in (seek, seek.narrower)
    ]
    yield from measuring.run([])
    ordered_rows, narrower_rows = (sum(map(measuring.size, of_shards)) for of_shards in numbers)
    wanted = (rows_wanted(execution, seek) or ordered_rows) * (1 if seek.first.in_all else len(left))
    # About `narrower_rows` of the ordered rows pass the conditions, so that share of them must be read.
    rows_in_order = ordered_rows * min(1, wanted / max(narrower_rows, 1))
    return seek.narrower if narrower_rows <= _BIAS_TO_CERTAINTY * rows_in_order else seek


def merged_lookups(execution: Execution, step: JoinStep, seek: Seek, left: list[Row], count: int) -> list[ShardLookup]:
    """Return lookups that give the matches of all the left rows in one order, and can end at the run's cutoff."""
    assert seek.order
    lookups = [
        execution.lookups.ordered_task(step, shard, ordered)
        for shard, spans in _spans_by_shard(execution, step, seek, left).items()
        for ordered in ordered_lookups(seek.match.index, without_overlaps(spans), seek.match.equality_count, seek.order)
    ]
    for lookup in lookups:
        lookup.most = min(count, lookup.most)
    return lookups


def can_take_by_rank(execution: Execution, seek: Seek, count: int) -> bool:
    """Tell whether ranks should pick each span's first rows. They spare reading the rows that tie with the last."""
    assert seek.order
    return (
        seek.is_exact and not seek.order.is_total and count <= MOST_RANKED and not execution.snapshot.is_in_transaction
    )


def is_of_use(execution: Execution, seek: Seek) -> bool:
    """Tell whether a seek can do what it is for. One that only chooses among primary keys needs ranks for that."""
    count = rows_wanted(execution, seek)
    return not seek.only_chooses_keys or bool(count and can_take_by_rank(execution, seek, count))


def ranked_lookups(execution: Execution, step: JoinStep, seek: Seek, left: list[Row], count: int) -> list[ShardLookup]:
    """Return the lookups that take the first rows of each span by rank."""
    assert seek.first
    window = seek.match.window(seek.match.order(seek.first.keys))
    return [
        execution.lookups.task(step, shard, window([end for span in spans for end in span], 0, count))
        for shard, spans in _spans_by_shard(execution, step, seek, left).items()
    ]


class FirstMatches:
    """Reads a few more rows of each span at a time, until each left row's first matches are known."""

    def __init__(self, execution: Execution, step: JoinStep, seek: Seek, left: list[Row], count: int) -> None:
        assert seek.order
        self._step, self._seek, self._order, self._count, self._params = step, seek, seek.order, count, execution.params
        all_values = seek.values(execution.params)(left)
        keys = step.left_keys(execution.params)(left)
        distinct: Any = zip(all_values, keys, left, strict=True)
        if not step.make_match_filter:  # rows that agree in their values and their key have the same matches
            distinct = {(values, key): (values, key, row) for values, key, row in distinct}.values()
        self._left: list[tuple[Any, Row, list[str]]] = []  # each with its key, and the tokens of its best matches
        self._waiting: dict[Span, list[list[str]]] = {}  # those lists, by the spans that can add to them
        spans_of: dict[Values, list[Span]] = {}
        for values, key, row in distinct:
            tokens: list[str] = []
            self._left.append((key, row, tokens))
            if key is not None:
                spans_of[values] = spans_of.get(values) or pairs_of(seek.spans(execution.params, values))
                for span in spans_of[values]:
                    self._waiting.setdefault(span, []).append(tokens)
        self._open: dict[ShardLookup, list[Span]] = {}  # the spans of each lookup's present part
        self._read: dict[ShardLookup, dict[Span, Part]] = {}  # each span as far as it has been read, or will be
        index, reverse = seek.match.index, seek.order.reverse
        for shard, routed in _routes(execution, step, seek, spans_of).items():
            spans = dict.fromkeys(span for values in routed for span in spans_of[values])
            for some in chunks(list(spans), SOUGHT_AT_ONCE):
                ranges = [index.range_part(span, reverse) for span in some]
                lookup = ShardLookup(shard, [*step.store.foreign_rows(), index.seek_part(ranges, count)])
                # A transaction rechecks `lookup`, which is to name just the rows that were read.
                lookup.lookup = [*step.store.foreign_rows(), *ranges]
                self._open[lookup], self._read[lookup] = list(some), dict(zip(some, ranges, strict=True))

    def lookups(self) -> list[ShardLookup]:
        """Return the lookups to read, each of which covers some spans of one shard."""
        return list(self._open)

    def note(self, right: RowsByKey) -> None:
        """Keep the place in the index of each left row's best matches among these rows."""
        step, match = self._step, self._seek.match
        on = step.make_match_filter(self._params) if step.make_match_filter else None
        assert step.sort_values
        sort_values = step.sort_values(self._params)
        for key, row, tokens in self._left:
            found = right.get(key)
            if found:
                matches = on(row, found) if on else found
                tokens += [match.index.token(match.equality_count, values) for values in sort_values(matches)]
                tokens.sort(reverse=self._order.reverse)
                del tokens[self._count :]

    def _is_settled(self, span: Span, following: str) -> bool:
        """Tell whether no row of the span from the bound `following` on can be among any left row's first."""
        match = self._seek.match
        return all(
            len(tokens) == self._count
            and match.index.is_beyond(match.equality_count, self._order, following, tokens[-1])
            for tokens in self._waiting[span]
        )

    def has_enough(self, lookup: ShardLookup) -> bool:
        """Leave in a paused lookup only the spans of which more is needed. Return whether there is none.

        The script pauses once it has read `take` rows of each span. `starts` then has the bound at which each goes on,
        which is empty for a span that has no more.
        """
        part = lookup.parts[0]
        if not part.get("paused"):
            return False
        unsettled = {}
        for span, following in zip(self._open[lookup], part["starts"], strict=True):
            whole = self._read[lookup][span]
            if following and self._is_settled(span, following):
                whole["stop"] = f"({following[1:]}"
            elif following:
                unsettled[span] = {**whole, "start": following}
        self._open[lookup] = list(unsettled)
        ranges = list(unsettled.values())
        lookup.parts = [self._seek.match.index.seek_part(ranges, _GROWTH * part["take"])] if ranges else []
        return not ranges


class MatchesUntilFound(FirstMatches):
    """Reads a few more rows of each span at a time, until one has passed the later steps of an exists().

    Each left row ends with its number, which the exists() notes as soon as it is found to hold.
    """

    def __init__(self, execution: Execution, step: JoinStep, seek: Seek, left: list[Row], count: int) -> None:
        super().__init__(execution, step, seek, left, count)
        self._found = execution.found_by_probes[step]  # the numbers of the left rows for which the exists() holds
        self._numbers: dict[Span, list[int]] = {}  # those of the left rows that each span may have matches for
        for values, row in zip(seek.values(execution.params)(left), left, strict=True):
            for span in pairs_of(seek.spans(execution.params, values)):
                self._numbers.setdefault(span, []).append(row[-1])

    def note(self, right: RowsByKey) -> None:
        """Do nothing, since a match settles nothing by itself."""

    def _is_settled(self, span: Span, following: str) -> bool:
        return self._found.issuperset(self._numbers[span])


def count_matches(execution: Execution, step: JoinStep, seek: Seek, left: list[Row]) -> Op[tuple[list[Row], list[Row]]]:
    """Return the left rows joined with their matches' counts, and the left rows whose matches must be read instead.

    Each count is a summary row from the index, whose `rlj_values` are the left row's values that it is for.
    """
    assert isinstance(step.summary, SeekCountSummary)
    params, all_values = execution.params, seek.values(execution.params)(left)
    groups: dict[Values, list[Any]] = {}
    # The changed rows that a left row's counts may include: for each shard that has any, those rows by join key.
    counted: dict[Values, list[RowsByKey]] = {}
    changes_at_start = summaries.changes_seen(execution, step)
    for shard, routed in _routes(execution, step, seek, dict.fromkeys(all_values)).items():
        for batch in chunks(routed, step.summary.batch):
            found = yield from summaries.fetch_summary(execution, step, shard, batch)
            if found is None:
                execution.steps_without_summary.add(step)
                return [], left
            counts, changed_rows = found
            for group in counts:
                groups.setdefault(group.rlj_values, []).append(group)
            if execution.snapshot.changed.get(shard):
                changed_by_key = _by_join_key(execution, step, changed_rows)
                for values in batch:
                    counted.setdefault(values, []).append(changed_by_key)
    # The index counts rows as they are now. So a changed row's stored version must leave its count, and the version
    # that the query should see must enter. That works only if no more changes came to light while counting.
    as_seen = _by_join_key(execution, step, execution.old_versions(step)) if counted else {}
    can_correct = summaries.changes_seen(execution, step) == changes_at_start
    matches: Any = step.make_match_filter(params) if step.make_match_filter else lambda _left_row, rows: rows
    joined, unsettled, no_match = [], [], [None] if step.outer else []
    for row, values, key in zip(left, all_values, step.left_keys(params)(left), strict=True):
        own_groups = groups.get(values, [])
        if values in counted:
            leaving = matches(row, [changed for by_key in counted[values] for changed in by_key.get(key, ())])
            entering = matches(row, as_seen.get(key, []))
            if (leaving or entering) and not can_correct:
                unsettled.append(row)
                continue
            own_groups = step.summary.merged(values, own_groups, len(entering) - len(leaving))
        joined += [(*row, group) for group in own_groups or no_match]
    return joined, unsettled


def _by_join_key(execution: Execution, step: JoinStep, rows: list[Any]) -> RowsByKey:
    """Group those of the rows that meet the conditions on the join's own table by their join keys."""
    rows = step.filter_rows(execution.params, rows)
    return group_by_key(rows, step.right_keys(execution.params)(rows), {})
