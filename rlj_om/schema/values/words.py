"""Stemmers and rules of case, and the stems of a `words` index, which holds the items of a separated text.

Formats 1 and 2 also used such an index for full text. Writers keep that up until a migration has replaced it.
"""

import re
import threading
import unicodedata
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import Stemmer

LANGUAGES: list[str] = Stemmer.algorithms()

_SPLIT = "split "  # an analysis that starts so has a separator after it
_WORD = re.compile(r"[^\W_]\S*")
_CYRILLIC = re.compile("[а-яё]")
_local = threading.local()  # a stemmer may not be shared between threads


class _Letters(dict[int, str]):
    """Makes a space of all but letters, digits and marks. `\\w` would split a word at each Hindi vowel sign."""

    def __missing__(self, code: int) -> str:
        self[code] = chr(code) if unicodedata.category(chr(code))[0] in "LNM" else " "
        return self[code]


_LETTERS = _Letters()


def stemmer(language: str) -> Any:
    """Return this thread's Snowball stemmer for a language."""
    if language not in _local.__dict__:
        _local.__dict__[language] = Stemmer.Stemmer(language)
    return _local.__dict__[language]


def fold_turkish(text: str) -> str:
    """Remove case by the Turkish rule, which pairs I with ı, and İ with i."""
    return text.replace("İ", "i").replace("I\N{COMBINING DOT ABOVE}", "i").replace("I", "ı").casefold()


def folding(rule: bool | str) -> Callable[[str], str]:
    """Return the function that removes case: by the rule of "turkish", or else by Unicode's default."""
    return fold_turkish if rule == "turkish" else str.casefold


def analysis_of(language: str) -> str:
    """Return the `analysis` that `stems` takes for a language. A stored `turkish` alone has Unicode's default case."""
    return "turkish turkish" if language == "turkish" else language


def splitting(separator: str) -> str:
    """Return the analysis whose stems are the items between separators, trimmed."""
    return _SPLIT + separator


@lru_cache(maxsize=64)  # a row is asked about once for each word of the query
def stems(text: str, analysis: str) -> Counter[str]:
    """Count each stem in a text. `analysis` names the stemmer, and then any rule of case of the language's own.

    In an English field, Cyrillic words are stemmed as Russian.
    """
    if analysis.startswith(_SPLIT):
        return Counter(filter(None, map(str.strip, text.split(analysis.removeprefix(_SPLIT)))))
    language, _, case = analysis.partition(" ")
    folded = folding(case)(unicodedata.normalize("NFKC", text))
    found = stemmer(language).stemWords(_WORD.findall(folded.translate(_LETTERS)))
    if language == "english" and _CYRILLIC.search(folded):
        found = stemmer("russian").stemWords(found)
    return Counter(found)
