"""The words and phrases that a search looks for, and where a text has them."""

import string
import unicodedata
from collections import Counter
from functools import lru_cache
from itertools import compress, count, repeat
from typing import NamedTuple

from msgspec import Struct

from rlj_om.schema.text.analyser import (
    AnalysedText,
    WordCache,
    analyse,
    folded_words,
    has_second_stems,
    is_unspaced,
    stem_words,
    without_accents,
)
from rlj_om.schema.text.spellings import LATEST_SLASH

_LONGEST_WITH_TYPO = 40  # letters in a word
_MAX_BLOCKS = 2  # of code points, whose letters are tried in one word
_WITHOUT_ACCENTS = WordCache(without_accents)


class Phrase(Struct, frozen=True, cache_hash=True):
    """One word, or several that must stand together, as it was typed."""

    text: str
    is_unfinished: bool = False  # its last word may go on
    shortest_with_typo: int | None = None  # a word of so many letters or more may have one typo


class WantedWord(NamedTuple):
    """The words that may stand at one place of a phrase.

    Those are the words with one of these stems and, if there is a `prefix`, those that start with it or whose stems do.
    """

    stems: frozenset[str]  # none of which starts with the prefix
    prefix: str = ""

    @property
    def is_one_stem(self) -> bool:
        return len(self.stems) == 1 and not self.prefix

    def has_one_term_for_each_word(self, analysis: str) -> bool:
        """Tell whether no word of a text can be found twice: by both of its stems, or by a stem and its spelling."""
        if self.is_one_stem:
            return True
        finds_word_twice = self.prefix and (self.stems or len(self.prefix) > LATEST_SLASH)
        return not (finds_word_twice or has_second_stems(analysis))

    def accepts(self, stem: str) -> bool:
        """Tell whether a word with this stem may stand here."""
        return stem in self.stems or (bool(self.prefix) and stem.startswith(self.prefix))

    def positions(self, text: AnalysedText) -> set[int]:
        """Return the places in a text at which the word stands."""
        found = {position for position, stem in text.second_stems.items() if self.accepts(stem)}
        if not self.stems.isdisjoint(text.stems):
            found.update(compress(count(), map(self.stems.__contains__, text.stems)))
        if self.prefix:
            for forms in (map(_WITHOUT_ACCENTS.__getitem__, text.words), text.stems):
                found.update(compress(count(), map(str.startswith, forms, repeat(self.prefix))))
        return found


@lru_cache(maxsize=64)
def _alphabet_near(block: int) -> str:
    """Return the letters, without case or accents, in one block of 128 code points."""
    characters = map(chr, range(128 * block, 128 * (block + 1)))
    letters = (letter for letter in characters if unicodedata.category(letter)[0] in "LM")
    return "".join(letter for letter in letters if letter == without_accents(letter.casefold()))


def _alphabet_of(word: str) -> str:
    """Return the letters of the scripts that most of a word is written in."""
    blocks = Counter(ord(letter) // 128 for letter in word).most_common(_MAX_BLOCKS)
    return "".join(_alphabet_near(block) for block, _ in blocks)


def _one_typo_away(word: str) -> list[str]:
    """Return the words that differ from this one by a missing, an extra or a wrong letter, or by two swapped ones."""
    alphabet = _alphabet_of(word)
    if not word.isalpha():
        alphabet += string.digits
    found: list[str] = []
    for position in range(len(word) + 1):
        head, tail = word[:position], word[position:]
        found += (head + tail[1:], head + tail[1:2] + tail[:1] + tail[2:])
        found += [head + letter + rest for rest in (tail, tail[1:]) for letter in alphabet]
    return list(filter(None, found))


@lru_cache(maxsize=256)
def wanted_words(phrase: Phrase, analysis: str) -> tuple[WantedWord, ...]:
    """Return what each word of a phrase matches in a field with this analysis."""
    text, wanted = analyse(phrase.text, analysis), []
    for position, word in enumerate(map(without_accents, folded_words(phrase.text, analysis))):
        stem, prefix = text.stems[position], ""
        stems = {stem, text.second_stems.get(position, stem)}
        shortest = phrase.shortest_with_typo
        if shortest and shortest <= len(word) <= _LONGEST_WITH_TYPO and not (word.isdigit() or is_unspaced(word)):
            stems.update(stem_words(_one_typo_away(word), analysis))
        if phrase.is_unfinished and position == len(text.stems) - 1 and not is_unspaced(word):
            prefix = word
            stems = {stem for stem in stems if not stem.startswith(prefix)}
        wanted.append(WantedWord(frozenset(stems), prefix))
    return tuple(wanted)


def starts_of(words: tuple[WantedWord, ...], text: AnalysedText) -> list[int]:
    """Return the places in a text at which these words stand one after another."""
    starts = sorted(words[0].positions(text)) if words else []
    for distance, word in enumerate(words[1:], 1):
        if not starts:
            break
        positions = word.positions(text)
        starts = [start for start in starts if start + distance in positions]
    return starts


@lru_cache(maxsize=256)  # it is asked for a row's match, and again for its score
def occurrences(text: str, phrase: Phrase, analysis: str) -> int:
    """Count how often a text has a phrase."""
    words, analysed = wanted_words(phrase, analysis), analyse(text, analysis)
    if len(words) == 1 and words[0].is_one_stem and not analysed.second_stems:
        return analysed.stems.count(*words[0].stems)
    return len(starts_of(words, analysed))
