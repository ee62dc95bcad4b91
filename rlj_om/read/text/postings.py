"""Reads a search's postings from a full-text index, and works out from them which rows may have each phrase."""

import sys
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import repeat
from operator import mul
from typing import Any

from rlj_om.backends.lookups import Part
from rlj_om.backends.store import Shard
from rlj_om.backends.text_lookups import TextIndex
from rlj_om.read.snapshot import Snapshot
from rlj_om.schema.text.phrases import wanted_words
from rlj_om.schema.text.search import TextSearch
from rlj_om.scripts.read_protocol import FoundRows, ReadProgram
from rlj_om.wire.effects import Op

Frequencies = dict[int, float]  # by a row's number: at most how often it has a phrase, by the weights of the fields

_POSTING_BYTES = 7  # see lua/text/layout.lua
_COUNTS = [*range(255), 10**9]  # by the stored count, whose highest value stands for any higher one too
_TOTALS, _ROWS = "totals", "rows"  # labels in a page
_ANY_NUMBER = 10**9  # of items in a page, which the script's budget limits


def length_and_count(packed_figures: int) -> tuple[int, int]:
    """Return at least how many words a posting's row has, and at most how often it has the term."""
    return packed_figures >> 8, _COUNTS[packed_figures & 255]


class Postings:
    """The postings of one word in one field of a shard, as columns. A row has several if the word has several terms."""

    def __init__(self, packed: bytes) -> None:
        self.packed = packed
        self.stored_counts = packed[4::_POSTING_BYTES]

    def __len__(self) -> int:
        return len(self.stored_counts)

    def _column(self, offset: int, width: int) -> "array[int]":
        """Return the little-endian integers of `width` bytes that stand at this offset of each posting."""
        column = array("I")
        gathered = bytearray(column.itemsize * len(self))
        for byte in range(width):
            gathered[byte :: column.itemsize] = self.packed[offset + byte :: _POSTING_BYTES]
        column.frombytes(gathered)
        if sys.byteorder == "big":
            column.byteswap()
        return column

    @cached_property
    def numbers(self) -> "array[int]":
        """The number of each posting's row."""
        return self._column(0, 4)

    @cached_property
    def lengths(self) -> "array[int]":
        """At least how many words each posting's row has."""
        return self._column(5, 2)

    @cached_property
    def packed_figures(self) -> "array[int]":
        """Each posting's count and length as one number, which `length_and_count` takes apart."""
        return self._column(4, 3)

    def frequencies(self, weight: float) -> Frequencies:
        """Return at most how often each row has the word, times the weight."""
        counts: Iterable[float] = self.stored_counts
        if 255 in self.stored_counts:
            counts = list(map(_COUNTS.__getitem__, self.stored_counts))
        found: Frequencies = dict(zip(self.numbers, counts, strict=True))
        if len(found) < len(self):
            found = dict.fromkeys(found, 0)
            for number, count in zip(self.numbers, counts, strict=True):
                found[number] += count
        return found if weight == 1 else dict(zip(found, map(mul, found.values(), repeat(weight)), strict=True))


class ShardPostings:
    """What one shard's index holds for a search."""

    def __init__(self, shard: Shard, search: TextSearch, replies: dict[str, list[bytes]], summary: Any) -> None:
        self.shard = shard
        self.documents = replies.get(_ROWS)  # of every row that may match, if they were so few that they came too
        self.summary = summary  # the SummaryReply, if one was asked for and the index is exact
        self.search = search
        self.rows, self.words = map(int, replies[_TOTALS][0].split())
        # For each phrase, for each field, the postings of each of its words.
        self.postings = [
            [[Postings(b"".join(replies[label])) for label in labels] for labels in fields]
            for fields in _labels(search)
        ]

    @cached_property
    def frequencies(self) -> list[Frequencies]:
        """For each of the search's phrases, the rows that may have it."""
        weights = [searched.weight for searched in self.search.fields]
        return [_summed(list(map(_together, fields, weights))) for fields in self.postings]

    @cached_property
    def only_list(self) -> tuple[Postings, float] | None:
        """The postings and their field's weight, if the search is for one stem and only one field has that."""
        if len(self.postings) != 1:
            return None
        fields = zip(self.postings[0], self.search.fields, strict=True)
        found = [(words, searched) for words, searched in fields if any(words)]
        if len(found) != 1:
            return None
        [(words, (analysis, weight))] = found
        wanted = wanted_words(self.search.phrases[0], analysis)
        return (words[0], weight) if len(wanted) == 1 and wanted[0].is_one_stem else None

    def row_numbers(self) -> list[int]:
        """Return the numbers of the rows that have any posting."""
        lists = (word for fields in self.postings for words in fields for word in words)
        return list({number for word in filter(None, lists) for number in word.numbers})

    def rows_with_phrases(self) -> list[int]:
        """Return how many rows may have each of the search's phrases."""
        return [len(self.only_list[0])] if self.only_list else list(map(len, self.frequencies))

    def lengths(self, phrases: Iterable[int]) -> dict[int, int]:
        """Return at least how many words each row has, of those that may have one of these phrases."""
        lengths: dict[int, int] = {}
        for phrase in phrases:
            for words in filter(None, self.postings[phrase]):
                rarest = min(words, key=len)
                lengths.update(zip(rarest.numbers, rarest.lengths, strict=True))
        return lengths


def _together(words: list[Postings], weight: float) -> Frequencies:
    """Return the rows that have all of a phrase's words in one field. It is there no more often than its rarest."""
    found = words[0].frequencies(weight) if words else {}
    for word in words[1:]:
        others = word.frequencies(weight) if found else {}
        found = {number: min(found[number], others[number]) for number in found.keys() & others.keys()}
    return found


def _summed(fields: list[Frequencies]) -> Frequencies:
    """Add up each row's frequencies in several fields."""
    total, *others = sorted(fields, key=len, reverse=True)
    for frequencies in others:
        for number, frequency in frequencies.items():
            total[number] = total.get(number, 0) + frequency
    return total


def _labels(search: TextSearch) -> list[list[list[str]]]:
    """Return a label for each word, in each field, of each phrase."""
    return [
        [
            [f"{number} {field} {place}" for place in range(len(wanted_words(phrase, searched.analysis)))]
            for field, searched in enumerate(search.fields)
        ]
        for number, phrase in enumerate(search.phrases)
    ]


def _parts(index: TextIndex, search: TextSearch) -> list[Part]:
    """Return the parts that read the index's totals, and the postings of each wanted word."""
    parts = [index.totals(_TOTALS)]
    for phrase, fields in zip(search.phrases, _labels(search), strict=True):
        for field, labels in enumerate(fields):
            words = wanted_words(phrase, search.fields[field].analysis)
            parts += [index.postings(field, word, label) for word, label in zip(words, labels, strict=True)]
    return parts


def _take_page(page: FoundRows, replies: dict[str, list[bytes]]) -> bool:
    """Put what a page holds under its labels. Return whether it got past the postings, and on to their rows."""
    for place in range(0, len(page.docs), 2):
        label = page.docs[place].decode()
        if label == _ROWS:
            if not page.rest:  # or else they did not all fit, and are read in the usual way
                replies[_ROWS] = page.docs[place + 1 :]
            return True
        replies[label].append(page.docs[place + 1])
    return False


def read_postings(
    snapshot: Snapshot,
    shards: Sequence[Shard],
    index: TextIndex,
    search: TextSearch,
    summary: Part | None = None,
    few: int = 0,
) -> Op[list[ShardPostings]]:
    """Read a search's postings in each shard.

    They are read at the snapshot's instant or later, so they are right for every row that has not changed since.
    A request for a `summary` goes with each shard's first page. Where there are no more than `few` postings, their
    rows come with them, which saves a round trip.
    """
    replies: dict[Shard, dict[str, list[bytes]]] = {shard: defaultdict(list) for shard in shards}
    summaries: dict[Shard, Any] = {}
    last_parts = [index.few_rows(few, _ROWS)] if few else []
    waiting = dict.fromkeys(shards, _parts(index, search) + last_parts)
    while waiting:
        requests = []
        for shard, parts in waiting.items():
            number = snapshot.slots[shard.slot].index(shard) + 1
            program, asked = ReadProgram(number, parts, _ANY_NUMBER, []), summary and {**summary, "shard": number}
            request = yield from snapshot.send(shard.slot, [program], ahead=len(waiting) > 1, summary=asked)
            requests.append((shard, request))
        waiting, summary = {}, None
        for shard, request in requests:
            reply = yield from snapshot.receive(request)
            summaries.setdefault(shard, reply.summary)
            page = FoundRows._make(reply.pages[0])
            has_all_postings = _take_page(page, replies[shard])
            rest = [] if has_all_postings else snapshot.parts_left(shard, page.rest)
            if parts := [part for part in rest if part.get("label") != _ROWS]:  # a later page lacks some postings
                waiting[shard] = parts
    return [ShardPostings(shard, search, replies[shard], summaries[shard]) for shard in shards]
