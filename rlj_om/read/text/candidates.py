"""Hands out the rows that may match a search, those with the highest possible scores first."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import chain, compress, repeat
from typing import Any, NamedTuple

from rlj_om.backends.lookups import Part
from rlj_om.backends.text_lookups import TextIndex
from rlj_om.read.text.postings import ShardPostings, length_and_count
from rlj_om.schema.text.search import Statistics

_GROWTH = 4  # of the number of rows, from one batch to the next


class _ShardCandidates:
    """A shard's rows that may match. Each has figures that bound its score, which most rows share with many others."""

    def __init__(self, numbers: Sequence[int], figures: Sequence[Hashable], bound: Callable[[Any], float]) -> None:
        self._numbers, self._figures = numbers, figures
        self._groups = [(bound(shared), shared, rows) for shared, rows in Counter(figures).items()]

    def add_sizes(self, sizes: Counter[float]) -> None:
        """Add the number of rows with each bound to `sizes`."""
        for bound, _, rows in self._groups:
            sizes[bound] += rows

    def between(self, least: float, most: float) -> list[int]:
        """Return the numbers of the rows whose bounds lie between these two, or at either."""
        chosen = {shared for bound, shared, _ in self._groups if least <= bound <= most}
        return list(compress(self._numbers, map(chosen.__contains__, self._figures))) if chosen else []


def _candidates_in(postings: ShardPostings, statistics: Statistics) -> _ShardCandidates:
    """Work out which of a shard's rows have all the wanted words of some alternative."""
    if postings.only_list:  # then each posting is a candidate, and needs no unpacking
        only, weight = postings.only_list

        def bound(packed: int) -> float:
            length, count = length_and_count(packed)
            return statistics.score(length, [weight * count])

        return _ShardCandidates(only.numbers, only.packed_figures, bound)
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
    figures = list(zip(lengths, *(map(phrase.get, numbers, repeat(0)) for phrase in frequencies), strict=True))
    return _ShardCandidates(numbers, figures, lambda shared: statistics.score(shared[0], shared[1:]))


class Batch(NamedTuple):
    """Some of a search's candidates, and how far that takes the reader."""

    part: Part
    bounds_so_far: int  # how many different bounds its rows and those of earlier batches have
    rows_so_far: int
    best_left: float | None  # the highest bound among the other rows, if there are any


class Candidates:
    """The rows that may match a search, in batches. No row's score is above the bound that the index gives for it.

    The first batch has the `wanted` rows with the highest bounds. A batch takes all the rows that tie with its last.
    """

    def __init__(self, index: TextIndex, shards: list[ShardPostings], statistics: Statistics, wanted: int) -> None:
        self._index = index
        # Each shard's rows, if they have all come with their postings. They then need no bounds.
        self.documents = {postings.shard: postings.documents for postings in shards}
        if None not in self.documents.values():
            numbers = {postings.shard.prefix: postings.row_numbers() for postings in shards}
            self.first = Batch(index.by_number(numbers), 0, 0, None)
            return
        self.documents = {}
        self._shards = {postings.shard.prefix: _candidates_in(postings, statistics) for postings in shards}
        self._sizes: Counter[float] = Counter()
        for candidates in self._shards.values():
            candidates.add_sizes(self._sizes)
        self._bounds = sorted(self._sizes, reverse=True)
        self.first = self._batch(0, 0, wanted)

    def after(self, batch: Batch) -> Batch:
        """Return the batch that follows this one."""
        return self._batch(batch.bounds_so_far, batch.rows_so_far, _GROWTH * batch.rows_so_far)

    def _batch(self, start: int, rows: int, rows_wanted: int) -> Batch:
        """Return the batch from the bound at place `start` on, which takes the `rows` so far up to `rows_wanted`."""
        bounds, end = self._bounds, start
        while rows < rows_wanted and end < len(bounds):
            rows += self._sizes[bounds[end]]
            end += 1
        shards = self._shards if end > start else {}
        numbers = {prefix: candidates.between(bounds[end - 1], bounds[start]) for prefix, candidates in shards.items()}
        return Batch(self._index.by_number(numbers), end, rows, bounds[end] if end < len(bounds) else None)
