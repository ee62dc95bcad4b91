"""Lets a half-typed word find the words whose stems do not show how they are spelt.

`runni` is neither the start of the stem `run`, nor a word with that stem. So `running` is also indexed under its
spelling, as `/run/ning`. The second slash stands where the word parts from its stem. A prefix that ends before there,
such as `ru`, finds only the stem, and so counts the word once.
"""

from functools import cache
from itertools import takewhile
from operator import eq

from rlj_om.schema.text.analyser import WordCache, first_stem, without_accents

LATEST_SLASH = 40  # letters before the second slash, so that a long prefix has few places to try it in
_LONGEST_ENDING = 40  # a word that goes on for longer past its stem gets a spelling without being tried


def _spelling(word: str, analysis: str) -> str:
    """Return the term for a word's spelling, or an empty text if its stem is enough to find it at each keystroke."""
    word = without_accents(word)
    stem = first_stem(word, analysis)
    shared = sum(takewhile(bool, map(eq, word, stem)))
    if len(word) - shared <= _LONGEST_ENDING and all(
        first_stem(word[:typed], analysis) == stem for typed in range(shared + 1, len(word))
    ):
        return ""
    return _with_slashes(word, min(shared, LATEST_SLASH))


def _with_slashes(word: str, place: int) -> str:
    return f"/{word[:place]}/{word[place:]}"


@cache
def spellings_in(analysis: str) -> WordCache:
    """Return the mapping from each word, without its case, to the term for its spelling or else to an empty text."""
    return WordCache(lambda word: _spelling(word, analysis))


def spelling_starts(prefix: str) -> list[str]:
    """Return the ways in which a spelling can start, if its word starts with `prefix` and its stem does not."""
    return [_with_slashes(prefix, place) for place in range(min(len(prefix), LATEST_SLASH + 1))]
