"""Works out from a search's postings which of a shard's rows may match, and how often they have each phrase.

A common word has a posting for a good part of the table, so all of this is done on NumPy's arrays.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from operator import and_, or_
from typing import Any, NamedTuple

import numpy as np

from rlj_om.schema.text.phrases import Phrase
from rlj_om.schema.text.search import SearchedField, TextSearch
from rlj_om.schema.text.search_box import Alternative

Array = np.ndarray[Any, np.dtype[Any]]

_POSTING = np.dtype([("number", "<u4"), ("count", "u1"), ("length", "<u2")])  # see lua/text/layout.lua
_HIGHEST_COUNT = 255  # in a posting, where it stands for any higher count too
_UNKNOWN_COUNT = 1e9


class Occurrences(NamedTuple):
    """The rows that may have a word or a phrase, each once and in the order of their numbers in the index."""

    numbers: Array
    frequencies: Array  # at most how often each row has it
    lengths: Array  # at least how many words each row has

    def frequencies_at(self, numbers: Array) -> Array:
        """Return the frequency in each of the rows with these numbers, which is 0 in a row that is not listed."""
        if numbers is self.numbers:
            return self.frequencies
        if not len(self.numbers):
            return np.zeros(len(numbers))
        places = self.numbers.searchsorted(numbers)
        is_listed = self.numbers.take(places, mode="clip") == numbers
        frequencies: Array = self.frequencies.take(places, mode="clip") * is_listed
        return frequencies


_NOWHERE = Occurrences(np.empty(0, np.uint32), np.empty(0), np.empty(0, np.uint16))


def _summed_by_row(numbers: Array, frequencies: Array, lengths: Array) -> Occurrences:
    """Sort entries by their rows' numbers, and add up each row's frequencies in the order in which they are given."""
    # Sorting each number together with its place is several times as fast as a stable argsort.
    pairs = numbers.astype(np.uint64) << 32 | np.arange(len(numbers), dtype=np.uint64)
    pairs.sort()
    order = (pairs & 0xFFFFFFFF).view(np.int64)
    numbers = numbers[order]
    starts_row = np.concatenate(([True], numbers[1:] != numbers[:-1]))
    sums = np.bincount(starts_row.cumsum(), frequencies[order])[1:]
    return Occurrences(numbers[starts_row], sums, lengths[order[starts_row]])


def _in_any(lists: Iterable[Occurrences]) -> Occurrences:
    """Return the rows that are in any of the lists, with the sums of their frequencies."""
    filled = [found for found in lists if len(found.numbers)] or [_NOWHERE]
    return filled[0] if len(filled) == 1 else _summed_by_row(*map(np.concatenate, zip(*filled, strict=True)))


def has_capped_figures(packed: bytes) -> bool:
    """Tell whether the count or the length in some posting may have been too large to store."""
    return 255 in packed[4 :: _POSTING.itemsize] or 255 in packed[6 :: _POSTING.itemsize]


def _of_word(packed: bytes) -> Occurrences:
    """Unpack a word's postings in one field. A row has several if the word has several terms, as a prefix does."""
    if not packed:
        return _NOWHERE
    postings = np.frombuffer(packed, _POSTING)
    numbers, counts = postings["number"].astype(np.uint32), postings["count"].astype(float)
    if _HIGHEST_COUNT in packed[4 :: _POSTING.itemsize]:
        counts[counts == _HIGHEST_COUNT] = _UNKNOWN_COUNT
    is_out_of_order = np.count_nonzero(numbers[1:] <= numbers[:-1])
    return (_summed_by_row if is_out_of_order else Occurrences)(numbers, counts, postings["length"])


def _in_one_field(words: Sequence[bytes]) -> Occurrences:
    """Return the rows that have all of a phrase's words in one field. It is there no more often than its rarest."""
    rarest, *others = map(_of_word, sorted(words, key=len) or [b""])
    numbers, frequencies, lengths = rarest
    for other in others:
        frequencies = np.minimum(frequencies, other.frequencies_at(numbers))
        [kept] = frequencies.nonzero()
        numbers, frequencies, lengths = numbers[kept], frequencies[kept], lengths[kept]
    return Occurrences(numbers, frequencies, lengths)


def occurrences_by_field(search: TextSearch, postings: list[list[list[bytes]]]) -> dict[Phrase, list[Occurrences]]:
    """Return the rows that may have each of a search's phrases, in each of its fields.

    `postings` has for each phrase, for each field, the packed postings of each word.
    """
    return {phrase: list(map(_in_one_field, fields)) for phrase, fields in zip(search.phrases, postings, strict=True)}


def _weighted(found: Occurrences, field: SearchedField) -> Occurrences:
    """Count each occurrence as many times as its field's weight says."""
    return found if field.weight == 1 else Occurrences(found.numbers, field.weight * found.frequencies, found.lengths)


def in_any_field(search: TextSearch, by_field: Mapping[Phrase, list[Occurrences]]) -> dict[Phrase, Occurrences]:
    """Return the rows that may have each of a search's phrases, with frequencies that go by the fields' weights."""
    return {phrase: _in_any(map(_weighted, fields, search.fields)) for phrase, fields in by_field.items()}


def occurrences_of_phrases(search: TextSearch, postings: list[list[list[bytes]]]) -> dict[Phrase, Occurrences]:
    """Return the rows that have the words of each of a search's phrases in some one field, in whatever order."""
    return in_any_field(search, occurrences_by_field(search, postings))


class Matches(NamedTuple):
    """The rows that may match a search, in the order of their numbers."""

    numbers: Array
    lengths: Array
    frequencies: list[Array]  # for each phrase


def matches_of(alternatives: Sequence[Alternative], phrases: Mapping[Phrase, Occurrences]) -> Matches:
    """Return the rows that are listed for every wanted phrase of some alternative, and for no unwanted one."""
    rarest = {min(side.wanted, key=lambda phrase: len(phrases[phrase].numbers)) for side in alternatives}
    numbers, _, lengths = _in_any(map(phrases.__getitem__, rarest))
    frequencies = {phrase: found.frequencies_at(numbers) for phrase, found in phrases.items()}
    if all(len(wanted) == 1 and not unwanted for wanted, unwanted in alternatives):
        return Matches(numbers, lengths, list(frequencies.values()))

    def meets(side: Alternative) -> Any:
        tests = [frequencies[phrase] > 0 for phrase in side.wanted]
        return reduce(and_, tests + [frequencies[phrase] == 0 for phrase in side.unwanted])

    [kept] = reduce(or_, map(meets, alternatives)).nonzero()
    return Matches(numbers[kept], lengths[kept], [column[kept] for column in frequencies.values()])
