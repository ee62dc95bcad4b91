"""A search in several fields: whether a row matches it, and the row's BM25 score, as SQLite's FTS5 defines that."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from typing import Any, NamedTuple

from rlj_om.schema.text.analyser import analyse
from rlj_om.schema.text.phrases import Phrase, occurrences, wanted_words
from rlj_om.schema.text.search_box import Alternative

RowTexts = Sequence[Sequence[str]]  # for each searched field, its text or the items of its list

_SATURATION, _LENGTH_EFFECT = 1.2, 0.75  # BM25's k1 and b
_LEAST_RARITY = 1e-6  # of a word that half of the rows have, or more
_ASSUMED_LENGTH = 100  # words in a row, where no index tells


class SearchedField(NamedTuple):
    """How one field takes part in a search."""

    analysis: str
    weight: float


class Statistics:
    """What BM25 needs to know of a whole table: how rare each phrase is, and how long a row is on average."""

    def __init__(self, rows: int, words: int, rows_with_phrase: Iterable[int]) -> None:
        self._average_length = words / rows if words else _ASSUMED_LENGTH
        odds = [(max(rows - count, 0) + 0.5) / (count + 0.5) for count in rows_with_phrase]
        self._rarities = [max(math.log(against), _LEAST_RARITY) for against in odds]

    def score(self, length: float, frequencies: Iterable[float]) -> float:
        """Return the score of a row of `length` words, which has each phrase so many times, counted by weight."""
        damping = _SATURATION * (1 - _LENGTH_EFFECT + _LENGTH_EFFECT * length / self._average_length)
        total = 0.0
        for rarity, frequency in zip(self._rarities, frequencies, strict=True):
            total += rarity * frequency * (_SATURATION + 1) / (frequency + damping)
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
    # read/text/ranking.py gives these to a copy, for one run of a query that is sorted by relevance.
    statistics: Statistics | None = field(default=None, compare=False)
    candidates: Any = field(default=None, compare=False)

    @cached_property
    def phrases(self) -> list[Phrase]:
        """The wanted phrases of all alternatives, each once."""
        return list(dict.fromkeys(phrase for alternative in self.alternatives for phrase in alternative.wanted))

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
            for text in items:
                total += weight * occurrences(text, phrase, analysis)
        return total

    def matches(self, texts: RowTexts) -> bool:
        """Tell whether a row matches any alternative."""
        return any(map(self._meets, self.alternatives, repeat(texts)))

    def _meets(self, alternative: Alternative, texts: RowTexts) -> bool:
        """Tell whether a row has every phrase that an alternative wants, and none that it does not."""
        frequency, same_texts = self._frequency, repeat(texts)
        has_wanted = all(map(frequency, alternative.wanted, same_texts))
        return has_wanted and not any(map(frequency, alternative.unwanted, same_texts))

    def score(self, texts: RowTexts) -> float | PendingScore:
        """Return the score of a row that matches. Only the alternatives that it meets count towards that."""
        if self.statistics is None:
            return PendingScore(self, texts)
        counted: Any = self.phrases
        if len(self.alternatives) > 1:
            met = [side for side in self.alternatives if self._meets(side, texts)]
            counted = {phrase for side in met for phrase in side.wanted}
        length = 0
        for searched, items in zip(self.fields, texts, strict=True):
            for text in items:
                length += len(analyse(text, searched.analysis).stems)
        return self.statistics.score(
            length, [self._frequency(phrase, texts) if phrase in counted else 0 for phrase in self.phrases]
        )
