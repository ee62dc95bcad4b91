"""Describes lookups in a full-text index, as the parts that lua/text/lookups.lua runs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rlj_om.backends.lookups import Part, StoreLookups
from rlj_om.schema.records.entries import prefix_upper_bound
from rlj_om.schema.records.record import Index
from rlj_om.schema.records.text_entries import analyses_of, field_mark
from rlj_om.schema.tables.table import Column
from rlj_om.schema.text.outlines import phrase_pattern
from rlj_om.schema.text.phrases import Phrase, WantedWord, wanted_words
from rlj_om.schema.text.spellings import spelling_starts

_MAX_WORDS = 16  # that a lookup intersects; the evaluator checks any others


def _terms_of(words: Iterable[tuple[str, WantedWord]]) -> dict[str, list[str]]:
    """Return the terms, and the ranges of terms, that match a word in any of some fields, given by their marks."""
    terms: list[str] = []
    ranges: list[str] = []
    for mark, word in words:
        terms += [mark + stem for stem in word.stems]
        for start in (word.prefix, *spelling_starts(word.prefix)) if word.prefix else ():
            ranges += (f"[{mark}{start}", f"({prefix_upper_bound(mark + start)}")
    return {"terms": terms, "ranges": ranges}


class TextIndex(NamedTuple):
    """A complete full-text index, as seen by a search in some of its fields."""

    store: StoreLookups
    definition: Index
    name: str
    fields: Sequence[tuple[str, str]]  # the mark and the analysis of each searched field

    @property
    def has_other_fields(self) -> bool:
        """Whether it also holds fields that are not searched, whose words count towards its rows' lengths."""
        return len(self.fields) < len(self.definition.paths)

    def with_phrases(self, alternatives: Iterable[Sequence[Phrase]]) -> list[Part]:
        """Return the lookup of the rows that may have all the phrases of any alternative."""
        parts = self.store.foreign_rows()
        for phrases in alternatives:
            words = [word for phrase in phrases for word in self._words_in_any_field(phrase)][:_MAX_WORDS]
            if words:
                patterns = list(filter(None, map(self._patterns_in_any_field, phrases)))[:_MAX_WORDS]
                parts = [*parts, {"op": "text_match", "index": self.name, "words": words, "phrases": patterns}]
        return parts

    def _patterns_in_any_field(self, phrase: Phrase) -> list[str]:
        """Return the patterns of which a row's outline has one if the row has a phrase, or none for a single word."""
        by_analysis = {analysis: wanted_words(phrase, analysis) for _, analysis in self.fields}
        if any(len(words) < 2 for words in by_analysis.values()):
            return []
        return [phrase_pattern(words, analysis) for analysis, words in by_analysis.items()]

    def _words_in_any_field(self, phrase: Phrase) -> list[dict[str, list[str]]]:
        """Return, for each word of a phrase, the terms that match it in any of the searched fields."""
        by_field = [[(mark, word) for word in wanted_words(phrase, analysis)] for mark, analysis in self.fields]
        return list(map(_terms_of, zip(*by_field, strict=False)))

    def postings(self, field: int, word: WantedWord, label: int) -> Part:
        """Return the part that gives, after `label`, a word's postings in the searched field with this number."""
        terms = _terms_of([(self.fields[field][0], word)])
        return {"op": "text_postings", "index": self.name, "word": terms, "label": label}

    def phrase_counts(self, field: int, phrase: Phrase, numbers: list[int], label: int) -> Part:
        """Return the part that gives, after `label`, at most how often each of these rows has a phrase in a field."""
        _, analysis = self.fields[field]
        pattern = phrase_pattern(wanted_words(phrase, analysis), analysis)
        return {"op": "text_phrase_counts", "index": self.name, "pattern": pattern, "numbers": numbers, "label": label}

    def keys_of(self, numbers: list[int], label: int) -> Part:
        """Return the part that gives, after `label`, the key of each row with one of these numbers."""
        return {"op": "text_keys", "index": self.name, "numbers": numbers, "label": label}

    def totals(self, label: int) -> Part:
        """Return the part that gives, after `label`, how many rows and words the index holds, and if it is exact."""
        return {"op": "text_totals", "index": self.name, "label": label}

    def few_rows(self, most: int, label: int) -> Part:
        """Return the part that gives, after `label`, the rows of the postings before it, unless they pass `most`."""
        foreign = self.store.foreign_rows()
        return {"op": "text_few_rows", "index": self.name, "label": label, "most": most, "foreign": foreign}

    def by_number(self, numbers: Mapping[str, Sequence[int]]) -> Part:
        """Return the part that reads the rows with these numbers, which are listed under their shards' prefixes."""
        return {"op": "text_rows", "index": self.name, "numbers": numbers}


def text_index(store: StoreLookups, columns: Sequence[Column]) -> TextIndex | None:
    """Return the smallest complete full-text index that has all of these columns, analysed as the model has them."""
    if any(column.reshaped for column in columns):
        return None
    wanted = [(column.path, column.options.language) for column in columns]
    for index in sorted(store.indexes("text"), key=lambda index: len(index.paths)):
        held: list[Any] = list(zip(index.paths, analyses_of(index), strict=True))
        if all(field in held for field in wanted):
            fields = [(field_mark(held.index(field)), field[1]) for field in wanted]
            return TextIndex(store, index, store.set_name(index), fields)
    return None
