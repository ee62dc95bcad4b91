"""Hands out the rows that may match a search, those with the highest possible scores first."""

import heapq
from collections.abc import Iterable, Sequence
from itertools import chain, compress, repeat
from operator import and_, ge, lt
from typing import NamedTuple

from rlj_om.backends.lookups import Part
from rlj_om.backends.text_lookups import TextIndex
from rlj_om.read.text.postings import ShardPostings
from rlj_om.schema.text.search import Statistics

_GROWTH = 4  # of the number of rows, from one batch to the next


class _Scores(dict[tuple[float, ...], float]):
    """Maps a row's length and frequencies to its score. Most rows share those with others."""

    def __init__(self, statistics: Statistics) -> None:
        self._statistics = statistics

    def __missing__(self, figures: tuple[float, ...]) -> float:
        self[figures] = score = self._statistics.score(figures[0], figures[1:])
        return score


def _bounded_rows(postings: ShardPostings, scores: _Scores) -> tuple[Sequence[int], list[float]]:
    """Return the numbers of a shard's rows that may match, and for each the highest score that it can have."""
    search, frequencies = postings.search, postings.frequencies
    found: list[Iterable[int]] = []
    rarest_phrases = set()
    for alternative in search.alternatives:
        rarest, *others = sorted(map(search.phrases.index, alternative.wanted), key=lambda n: len(frequencies[n]))
        rows: Iterable[int] = frequencies[rarest]
        for other in others:
            rows = filter(frequencies[other].__contains__, rows)
        found.append(rows)
        rarest_phrases.add(rarest)
    numbers = list(found[0] if len(found) == 1 else set(chain.from_iterable(found)))
    lengths = map(postings.lengths(rarest_phrases).__getitem__, numbers)
    figures = zip(lengths, *(map(phrase.get, numbers, repeat(0)) for phrase in frequencies), strict=True)
    return numbers, list(map(scores.__getitem__, figures))


class Batch(NamedTuple):
    """Some of a search's candidates, and how far that takes the reader."""

    part: Part
    least_bound: float  # of its rows. All rows with a higher one are in it, or in an earlier batch
    rows_so_far: int
    best_left: float | None  # the highest bound among the other rows, if there are any


class Candidates:
    """The rows that may match a search, in batches. No row's score is above the bound that the index gives for it.

    The first batch has the `wanted` rows with the highest bounds. A batch takes all the rows that tie with its last.
    """

    def __init__(self, index: TextIndex, shards: list[ShardPostings], statistics: Statistics, wanted: int) -> None:
        self._index = index
        scores = _Scores(statistics)
        self._rows = {postings.shard.prefix: _bounded_rows(postings, scores) for postings in shards}
        self.first = self._batch(wanted, None)

    def after(self, batch: Batch) -> Batch:
        """Return the batch that follows this one."""
        return self._batch(_GROWTH * batch.rows_so_far, batch)

    def _batch(self, rows_in_all: int, previous: Batch | None) -> Batch:
        """Return the batch that, with those before it, has the best `rows_in_all` rows."""
        every_bound = list(chain.from_iterable(bounds for _, bounds in self._rows.values()))
        best = heapq.nlargest(rows_in_all + 1, every_bound)
        least = best[:rows_in_all][-1] if best else 0.0
        numbers = {}
        for prefix, (rows, bounds) in self._rows.items():
            is_chosen: Iterable[bool] = map(ge, bounds, repeat(least))
            if previous:
                is_chosen = map(and_, is_chosen, map(lt, bounds, repeat(previous.least_bound)))
            numbers[prefix] = list(compress(rows, is_chosen))
        rows_so_far = sum(map(len, numbers.values())) + (previous.rows_so_far if previous else 0)
        is_next_known = bool(best) and best[-1] < least
        best_left = best[-1] if is_next_known else max(filter(least.__gt__, every_bound), default=None)
        return Batch(self._index.by_number(numbers), least, rows_so_far, best_left)
