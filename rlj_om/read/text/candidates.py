"""Scores the rows that may match a search from their postings, and hands them out with the highest scores first."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rlj_om.backends.lookups import Part
from rlj_om.backends.text_lookups import TextIndex
from rlj_om.read.snapshot import Snapshot
from rlj_om.read.text.matches import Array, Occurrences, has_capped_figures, matches_of, occurrences_of_phrases
from rlj_om.read.text.postings import ShardPostings
from rlj_om.read.text.tied_rows import TiedRow, in_key_order
from rlj_om.read.text.word_order import occurrences_in_order
from rlj_om.schema.text.phrases import Phrase
from rlj_om.schema.text.search import Statistics, TextSearch, Totals
from rlj_om.wire.effects import Op

_GROWTH = 4  # of the number of rows, from one batch to the next
_MOST_SPARE_TIES = 50  # rows that a batch takes beyond those wanted, to spare a round trip for their keys


def ranked_search(
    snapshot: Snapshot,
    index: TextIndex,
    search: TextSearch,
    shards: list[ShardPostings],
    unindexed: list[Totals],
    wanted: int,
    breaks_ties_by_key: bool,
) -> Op[TextSearch]:
    """Return a search with its table's statistics and, unless `wanted` is 0, the candidates for that many best rows.

    `unindexed` is what the statistics must count besides the postings.
    """
    has_rows_to_choose = wanted and any(shard.documents is None for shard in shards)
    does_rarity_matter = len(search.phrases) > 1  # or else it scales every score alike
    if (has_rows_to_choose or does_rarity_matter) and search.phrases_of_several_words:
        phrases = yield from occurrences_in_order(snapshot, index, search, shards)
    else:
        phrases = [occurrences_of_phrases(search, shard.postings) for shard in shards]
    indexed = list(map(_totals_of_shard, shards, phrases))
    for postings, totals in zip(shards, indexed, strict=True):
        snapshot.watch_statistics(postings.shard, search.phrases, totals)
    statistics = search.statistics or Statistics.of([*indexed, *unindexed])
    candidates = Candidates(index, search, statistics, shards, phrases, breaks_ties_by_key) if wanted else None
    if candidates:
        yield from candidates.choose_first(snapshot, wanted)
    return TextSearch(search.alternatives, search.fields, statistics=statistics, candidates=candidates)


def _totals_of_shard(shard: ShardPostings, phrases: dict[Phrase, Occurrences]) -> Totals:
    return Totals(shard.rows, shard.words, [len(found.numbers) for found in phrases.values()])


class Batch(NamedTuple):
    """Some of a search's candidates, and how far that takes the reader."""

    parts: list[Part]  # its lookup
    bounds: list[Array]  # of its rows in each shard, in the lookup's order. Any that are taken by key come after
    rows_so_far: int
    lowest: float  # no bound of its rows is below this
    best_below: float | None  # the highest bound that is, if there is one
    ties_left: Sequence[TiedRow] = ()  # the rows with the bound `lowest` that are not yet handed out, by their keys

    @property
    def best_left(self) -> float | None:
        """The highest bound among the other rows, if there are any."""
        return self.lowest if self.ties_left else self.best_below


class Candidates:
    """The rows that may match a search, in batches. No row's score is above the bound that the index gives for it.

    The first batch has the `wanted` rows with the highest bounds. A batch takes all the rows that tie with its last,
    unless they are many and the query `breaks_ties_by_key`. They are then handed out in the order of their keys.
    """

    def __init__(
        self,
        index: TextIndex,
        search: TextSearch,
        statistics: Statistics,
        shards: list[ShardPostings],
        phrases: list[dict[Phrase, Occurrences]],  # for each shard, the rows that may have each phrase
        breaks_ties_by_key: bool,
    ) -> None:
        self._index, self._search, self._shards = index, search, shards
        self._breaks_ties_by_key = breaks_ties_by_key
        matches = [matches_of(search.wanted_only, found) for found in phrases]
        self._numbers = [found.numbers for found in matches]
        self._bounds: list[Any] = [statistics.score(found.lengths, found.frequencies) for found in matches]
        # Each shard's rows, if they have all come with their postings.
        self.documents = {shard.shard: shard.documents for shard in shards}
        if None in self.documents.values():
            self.documents = {}

    def choose_first(self, snapshot: Snapshot, wanted: int) -> Op[None]:
        """Set `first`, the batch to begin with."""
        # If the rows have all come with their postings, there is nothing to save by taking fewer.
        self.first: Batch = yield from self._batch(snapshot, math.inf, math.inf if self.documents else wanted)
        if not all(shard.is_exact for shard in self._shards):  # other libraries' rows have no postings
            self.first.parts[:0] = self._index.store.foreign_rows()

    def count(self) -> int:
        """Return the number of rows in all the batches."""
        return sum(map(len, self._numbers))

    def exact_scores(self) -> list[float] | None:
        """Return the scores of the first batch's rows in order, if the postings prove that they match and score so."""
        shard, *other_shards = self._shards
        if other_shards or not (shard.is_exact and self._search.is_decided_by_counts):
            return None
        # The rows that came with the postings of several words may include some that lack one of them.
        if self.documents and any(len(side.wanted) > 1 for side in self._search.alternatives):
            return None
        if any(has_capped_figures(word) for fields in shard.postings for words in fields for word in words):
            return None
        scores = self.first.bounds[0].tolist()
        return [*scores, *[self.first.lowest] * (self.first.rows_so_far - len(scores))]

    def after(self, snapshot: Snapshot, batch: Batch, least_bound: float, enough_rows: float) -> Op[Batch]:
        """Return the batch that follows this one, which need not have more than `enough_rows`.

        Rows whose bounds are below `least_bound` are of no use.
        """
        assert batch.best_left is not None
        rows_wanted = int(min(_GROWTH * max(batch.rows_so_far, 1), batch.rows_so_far + enough_rows))
        if batch.ties_left:
            return self._with_first_ties(batch, {}, rows_wanted - batch.rows_so_far)
        return (yield from self._batch(snapshot, batch.best_left, rows_wanted, least_bound))

    def _batch(self, snapshot: Snapshot, highest: float, rows_wanted: float, lowest: float = 0) -> Op[Batch]:
        """Return the rows with bounds from `highest` down to `lowest`, or until `rows_wanted` are handed out."""
        everywhere = self._bounds[0] if len(self._bounds) == 1 else np.concatenate(self._bounds)
        rows_so_far, best_below = len(everywhere), None
        if rows_so_far > rows_wanted:
            lowest = max(lowest, _nth_highest(everywhere, int(rows_wanted)))
        if lowest:
            left = everywhere[everywhere < lowest]
            rows_so_far, best_below = rows_so_far - len(left), float(left.max()) if len(left) else None
        splits_ties = self._breaks_ties_by_key and rows_so_far > rows_wanted + _MOST_SPARE_TIES
        numbers, bounds, tied = {}, [], {}
        for shard, all_numbers, all_bounds in zip(self._shards, self._numbers, self._bounds, strict=True):
            is_high_enough = all_bounds > lowest if splits_ties else all_bounds >= lowest
            [chosen] = (is_high_enough & (all_bounds <= highest)).nonzero()
            numbers[shard.shard.prefix] = all_numbers[chosen].tolist()
            bounds.append(all_bounds[chosen])
            if splits_ties:
                tied[shard.shard] = all_numbers[all_bounds == lowest].tolist()
        if not splits_ties:
            return Batch([self._index.by_number(numbers)], bounds, rows_so_far, lowest, best_below)
        rows_so_far -= sum(map(len, tied.values()))
        ties = yield from in_key_order(snapshot, self._index, tied)
        untied = Batch([], bounds, rows_so_far, lowest, best_below, ties)
        return self._with_first_ties(untied, numbers, int(rows_wanted) - rows_so_far)

    def _with_first_ties(self, batch: Batch, numbers: dict[str, list[int]], count: int) -> Batch:
        """Return the batch that has the rows with these numbers, and then the next `count` of those that tie."""
        taken = batch.ties_left[:count]
        for row in taken:
            numbers.setdefault(row.shard_prefix, []).append(row.number)
        return batch._replace(
            parts=[self._index.by_number(numbers)],
            rows_so_far=batch.rows_so_far + len(taken),
            ties_left=batch.ties_left[count:],
        )


def _nth_highest(values: Array, n: int) -> float:
    return float(np.partition(values, -n)[-n])
