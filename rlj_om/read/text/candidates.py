"""Scores the rows that may match a search from their postings, and hands them out with the highest scores first."""

import math
from typing import Any, NamedTuple

import numpy as np

from rlj_om.backends.lookups import Part
from rlj_om.backends.text_lookups import TextIndex
from rlj_om.read.snapshot import Snapshot
from rlj_om.read.text.matches import Array, Occurrences, has_capped_figures, matches_of, occurrences_of_phrases
from rlj_om.read.text.postings import ShardPostings
from rlj_om.read.text.word_order import occurrences_in_order
from rlj_om.schema.text.phrases import Phrase
from rlj_om.schema.text.search import Statistics, TextSearch, Totals
from rlj_om.wire.effects import Op

_GROWTH = 4  # of the number of rows, from one batch to the next


def ranked_search(
    snapshot: Snapshot,
    index: TextIndex,
    search: TextSearch,
    shards: list[ShardPostings],
    unindexed: list[Totals],
    wanted: int,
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
    statistics = Statistics([*map(_totals_of_shard, shards, phrases), *unindexed])
    candidates = Candidates(index, search, statistics, shards, phrases, wanted) if wanted else None
    return TextSearch(search.alternatives, search.fields, statistics, candidates)


def _totals_of_shard(shard: ShardPostings, phrases: dict[Phrase, Occurrences]) -> Totals:
    return Totals(shard.rows, shard.words, [len(found.numbers) for found in phrases.values()])


class Batch(NamedTuple):
    """Some of a search's candidates, and how far that takes the reader."""

    parts: list[Part]  # its lookup
    bounds: list[Array]  # of its rows in each shard, in the order in which the lookup names them
    rows_so_far: int
    best_left: float | None  # the highest bound among the other rows, if there are any


class Candidates:
    """The rows that may match a search, in batches. No row's score is above the bound that the index gives for it.

    The first batch has the `wanted` rows with the highest bounds. A batch takes all the rows that tie with its last.
    """

    def __init__(
        self,
        index: TextIndex,
        search: TextSearch,
        statistics: Statistics,
        shards: list[ShardPostings],
        phrases: list[dict[Phrase, Occurrences]],  # for each shard, the rows that may have each phrase
        wanted: int,
    ) -> None:
        self._index, self._search, self._shards = index, search, shards
        matches = [matches_of(search.wanted_only, found) for found in phrases]
        self._numbers = [found.numbers for found in matches]
        self._bounds: list[Any] = [statistics.score(found.lengths, found.frequencies) for found in matches]
        # Each shard's rows, if they have all come with their postings.
        self.documents = {shard.shard: shard.documents for shard in shards}
        if None in self.documents.values():
            self.documents = {}
        self.first = self._batch(math.inf, math.inf if self.documents else wanted)
        if not all(shard.is_exact for shard in shards):  # other libraries' rows have no postings
            self.first.parts[:0] = index.store.foreign_rows()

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
        return list(self.first.bounds[0].tolist())

    def after(self, batch: Batch, least_bound: float) -> Batch:
        """Return the batch that follows this one. Rows whose bounds are below `least_bound` are of no use."""
        assert batch.best_left is not None
        return self._batch(batch.best_left, _GROWTH * batch.rows_so_far, least_bound)

    def _batch(self, highest: float, rows_wanted: float, lowest: float = 0) -> Batch:
        """Return the rows with bounds from `highest` down to `lowest`, or until `rows_wanted` are handed out."""
        everywhere = self._bounds[0] if len(self._bounds) == 1 else np.concatenate(self._bounds)
        rows_so_far, best_left = len(everywhere), None
        if rows_so_far > rows_wanted:
            lowest = max(lowest, _nth_highest(everywhere, int(rows_wanted)))
        if lowest:
            left = everywhere[everywhere < lowest]
            rows_so_far, best_left = rows_so_far - len(left), float(left.max()) if len(left) else None
        numbers, bounds = {}, []
        for shard, all_numbers, all_bounds in zip(self._shards, self._numbers, self._bounds, strict=True):
            [chosen] = ((all_bounds >= lowest) & (all_bounds <= highest)).nonzero()
            numbers[shard.shard.prefix] = all_numbers[chosen].tolist()
            bounds.append(all_bounds[chosen])
        return Batch([self._index.by_number(numbers)], bounds, rows_so_far, best_left)


def _nth_highest(values: Array, n: int) -> float:
    return float(np.partition(values, -n)[-n])
