"""A search in several fields: whether a row matches it, and the row's BM25 score, as SQLite's FTS5 defines that."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from typing import Any, NamedTuple

from rlj_om.schema.text.analyser import analyse
from rlj_om.schema.text.phrases import Phrase, WantedWord, occurrences, wanted_words
from rlj_om.schema.text.search_box import Alternative

RowTexts = tuple[tuple[str, ...], ...]  # for each searched field, its text or the items of its list

_SATURATION, _LENGTH_EFFECT = 1.2, 0.75  # BM25's k1 and b
_LEAST_RARITY = 1e-6  # of a word that half of the rows have, or more
_ASSUMED_LENGTH = 100  # words in a row, where no index tells


class SearchedField(NamedTuple):
    """How one field takes part in a search."""

    analysis: str
    weight: float


class Totals(NamedTuple):
    """What some rows add to their table's statistics in one search. For rows that have gone, these are negative."""

    rows: int
    words: int
    rows_with_phrase: list[int]  # for each of the search's phrases


class Statistics(NamedTuple):
    """What BM25 needs to know of a whole table: how rare each phrase is, and how long a row is on average."""

    damping_by_word: float  # how much each word of a row's length lowers its score, given the average length
    rarities: tuple[float, ...]  # of each of the search's phrases

    @classmethod
    def of(cls, parts: Iterable[Totals]) -> Statistics:
        """Return the statistics of a table, from the totals of all its rows."""
        row_counts, word_counts, phrase_counts = zip(*parts, strict=True)
        rows, words = sum(row_counts), sum(word_counts)
        rows_with_phrase = [max(sum(counts), 0) for counts in zip(*phrase_counts, strict=True)]
        average_length = words / rows if words > 0 and rows > 0 else _ASSUMED_LENGTH
        odds = [(max(rows - count, 0) + 0.5) / (count + 0.5) for count in rows_with_phrase]
        rarities = tuple(max(math.log(against), _LEAST_RARITY) for against in odds)
        return cls(_SATURATION * _LENGTH_EFFECT / average_length, rarities)

    def score(self, length: Any, frequencies: Iterable[Any]) -> Any:
        """Return the score of a row of `length` words, which has each phrase so many times, counted by weight.

        Given NumPy's arrays in place of numbers, it scores many rows at once, with the very same results.
        """
        damping = _SATURATION * (1 - _LENGTH_EFFECT) + self.damping_by_word * length
        total = 0.0
        for rarity, frequency in zip(self.rarities, frequencies, strict=True):
            total += rarity * (_SATURATION + 1) * frequency / (frequency + damping)
        return total


class PendingScore(NamedTuple):
    """Stands for the score of the row that `after()` was given, until the table's statistics have been read."""

    search: TextSearch
    texts: RowTexts


@dataclass(frozen=True)
class TextSearch:
    """What one call of `search()` asks for. It is a parameter of its query."""

    alternatives: tuple[Alternative, ...]
    fields: tuple[SearchedField, ...]
    # `paginate` gives this to a copy. Each run appends the statistics by which it has ranked, for the cursors to hold.
    statistics_used: list[Statistics] | None = field(default=None, compare=False)
    # read/text/ranking.py gives these to a copy, for one run of a query that is sorted by relevance. It keeps any
    # statistics that the search has already, from a cursor.
    statistics: Statistics | None = field(default=None, compare=False)
    candidates: Any = field(default=None, compare=False)
    known_scores: dict[RowTexts, float] = field(default_factory=dict, compare=False)  # of matches, from the index

    @cached_property
    def phrases(self) -> list[Phrase]:
        """The wanted phrases of all alternatives, each once."""
        return list(dict.fromkeys(phrase for alternative in self.alternatives for phrase in alternative.wanted))

    @cached_property
    def words(self) -> list[list[tuple[WantedWord, ...]]]:
        """For each of the phrases, for each field, what its words match there."""
        return [[wanted_words(phrase, searched.analysis) for searched in self.fields] for phrase in self.phrases]

    @property
    def phrases_of_several_words(self) -> list[Phrase]:
        """The wanted phrases in which the order of the words matters."""
        return [phrase for phrase, fields in zip(self.phrases, self.words, strict=True) if len(fields[0]) > 1]

    @property
    def wanted_only(self) -> list[Alternative]:
        """The alternatives without their unwanted phrases. Each match of the search meets one of these too."""
        return [Alternative(side.wanted) for side in self.alternatives]

    @property
    def is_decided_by_counts(self) -> bool:
        """Whether the counts of a row's terms in an index tell just whether it matches, and what it scores."""
        several = len(self.alternatives) > 1
        if any(unwanted or (several and len(wanted) > 1) for wanted, unwanted in self.alternatives):
            return False
        return all(
            len(words) == 1 and words[0].has_one_term_for_each_word(searched.analysis)
            for fields in self.words
            for words, searched in zip(fields, self.fields, strict=True)
        )

    @property
    def needs_a_word(self) -> bool:
        """Whether every matching row has some wanted word, so that an index can find it."""
        return all(alternative.wanted for alternative in self.alternatives)

    def is_one_word(self, phrase: Phrase) -> bool:
        """Tell whether a phrase is a single word, so that an index says exactly which rows have it."""
        return all(len(wanted_words(phrase, searched.analysis)) == 1 for searched in self.fields)

    def _frequency(self, phrase: Phrase, texts: RowTexts) -> float:
        """Count how often a row has a phrase, each time by the weight of the field."""
        total = 0.0
        for (analysis, weight), items in zip(self.fields, texts, strict=True):
            total += weight * sum([occurrences(text, phrase, analysis) for text in items])
        return total

    def _length(self, texts: RowTexts) -> int:
        """Count a row's words."""
        fields = zip(self.fields, texts, strict=True)
        return sum([len(analyse(text, searched.analysis).stems) for searched, items in fields for text in items])

    def totals_of_row(self, texts: RowTexts, sign: int) -> Totals:
        """Return what one row adds to the statistics if `sign` is 1, or what its going does if that is -1."""
        has_phrase = [sign if self._frequency(phrase, texts) else 0 for phrase in self.phrases]
        return Totals(sign, sign * self._length(texts), has_phrase)

    def matches(self, texts: RowTexts) -> bool:
        """Tell whether a row matches any alternative."""
        return texts in self.known_scores or any(map(self._meets, self.alternatives, repeat(texts)))

    def _meets(self, alternative: Alternative, texts: RowTexts) -> bool:
        """Tell whether a row has every phrase that an alternative wants, and none that it does not."""
        frequency, same_texts = self._frequency, repeat(texts)
        has_wanted = all(map(frequency, alternative.wanted, same_texts))
        return has_wanted and not any(map(frequency, alternative.unwanted, same_texts))

    def score(self, texts: RowTexts) -> float | PendingScore:
        """Return the score of a row that matches. Only the alternatives that it meets count towards that."""
        if known := self.known_scores.get(texts):
            return known
        if self.statistics is None:
            return PendingScore(self, texts)
        counted: Any = self.phrases
        if len(self.alternatives) > 1:
            met = [side for side in self.alternatives if self._meets(side, texts)]
            counted = {phrase for side in met for phrase in side.wanted}
        frequencies = [self._frequency(phrase, texts) if phrase in counted else 0 for phrase in self.phrases]
        return float(self.statistics.score(self._length(texts), frequencies))
