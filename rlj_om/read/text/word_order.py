"""Finds the rows that may have each of a search's phrases, once the order of their words is taken into account.

Postings say only that a row has a phrase's words. The index also has an outline of each row, with a hash of each word
in order, and the script counts a phrase in those. The count can be too high, but never too low.
"""

from typing import NamedTuple

import numpy as np

from rlj_om.backends.lookups import Part
from rlj_om.backends.store import Shard
from rlj_om.backends.text_lookups import TextIndex
from rlj_om.read.snapshot import Snapshot
from rlj_om.read.text.matches import Array, Occurrences, in_any_field, matches_of, occurrences_by_field
from rlj_om.read.text.postings import ShardPostings, read_labelled_parts
from rlj_om.schema.text.phrases import Phrase
from rlj_om.schema.text.search import TextSearch
from rlj_om.wire.effects import Op

# Up to so many of a phrase's rows are all tested, which tells how rare it is. Of more, only those that can match are.
_MOST_TESTED_FOR_RARITY = 10_000
_WORDS_IN_A_PART = 100_000  # of the outlines that one part tests
_WORDS_FOR_A_ROW = 100  # that cost as much to test as it costs to look the row up
_PARTS_IN_A_REQUEST = 16  # about what one script gets through


class _Test(NamedTuple):
    """A count of one phrase in one field of some rows."""

    phrase: Phrase
    field: int  # its number among the searched fields
    places: Array  # of the rows, in the Occurrences of the phrase in that field


def _tests(search: TextSearch, by_field: dict[Phrase, list[Occurrences]]) -> list[_Test]:
    """Return the tests of one shard's rows, each of which is small enough to be one part of a lookup."""
    tests, possible_matches = [], None
    for phrase in search.phrases_of_several_words:
        for field, found in enumerate(by_field[phrase]):
            places = np.arange(len(found.numbers))
            if len(places) > _MOST_TESTED_FOR_RARITY and len(search.phrases) > 1:
                possible_matches = possible_matches or matches_of(search.wanted_only, in_any_field(search, by_field))
                places = places[np.isin(found.numbers, possible_matches.numbers)]
            part_numbers = (found.lengths[places].astype(np.int64) + _WORDS_FOR_A_ROW).cumsum() // _WORDS_IN_A_PART
            pieces = np.split(places, np.diff(part_numbers).nonzero()[0] + 1)
            tests += [_Test(phrase, field, piece) for piece in pieces if len(piece)]
    return tests


def _without_absent(found: Occurrences) -> Occurrences:
    """Leave out the rows whose frequency has fallen to 0."""
    [kept] = found.frequencies.nonzero()
    return Occurrences(*(column[kept] for column in found))


def occurrences_in_order(
    snapshot: Snapshot, index: TextIndex, search: TextSearch, shards: list[ShardPostings]
) -> Op[list[dict[Phrase, Occurrences]]]:
    """Return for each shard the rows that may have each phrase, with frequencies that go by the fields' weights."""
    by_shard = {postings.shard: occurrences_by_field(search, postings.postings) for postings in shards}
    tests = {shard: _tests(search, by_field) for shard, by_field in by_shard.items()}
    parts: dict[Shard, list[Part]] = {shard: [] for shard in tests}
    for shard, by_field in by_shard.items():
        for label, (phrase, field, places) in enumerate(tests[shard]):
            numbers = by_field[phrase][field].numbers[places].tolist()
            parts[shard].append(index.phrase_counts(field, phrase, numbers, label))
    counts, _ = yield from read_labelled_parts(snapshot, parts, most_at_once=_PARTS_IN_A_REQUEST)
    for shard, by_field in by_shard.items():
        for label, (phrase, field, places) in enumerate(tests[shard]):
            frequencies = by_field[phrase][field].frequencies
            frequencies[places] = np.minimum(frequencies[places], counts[shard][label])
        for phrase in search.phrases_of_several_words:
            by_field[phrase] = list(map(_without_absent, by_field[phrase]))
    return [in_any_field(search, by_field) for by_field in by_shard.values()]
