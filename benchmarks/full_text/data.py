"""Texts of 1 KB whose words follow Zipf's law, and the searches that are timed on them."""

from itertools import accumulate
from random import Random

TEXT_BYTES = 1000
_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprtvz" for vowel in "aiou"]


def _word(rank):
    """Make a word that no stemmer changes. As in real text, the common ones are short."""
    return "".join(Random(rank).choices(_SYLLABLES, k=2 if rank < 100 else 3)) + "k"


_WORDS = list(dict.fromkeys(map(_word, range(60_000))))
_SHARES = list(accumulate(1 / rank for rank in range(1, len(_WORDS) + 1)))

# Each search's words, and whether the last is a prefix. A third of the texts have the common word.
SEARCHES = {
    "a common word": ([_WORDS[30]], False),
    "two words": ([_WORDS[30], _WORDS[80]], False),
    "a prefix": ([_WORDS[200][:3]], True),
    "a rare word": ([_WORDS[30_000]], False),
}


def text(number):
    words = Random(number).choices(_WORDS, cum_weights=_SHARES, k=TEXT_BYTES // 4)
    return " ".join(words)[: TEXT_BYTES + 3].rpartition(" ")[0]


def batches(count):
    """Yield the numbers and the texts of `count` rows, a few hundred at a time."""
    for start in range(0, count, 250):
        yield [(number, text(number)) for number in range(start, min(start + 250, count))]
