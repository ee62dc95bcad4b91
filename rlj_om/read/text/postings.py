"""Reads a search's postings from a full-text index. A posting says how often one row has one term."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rlj_om.backends.lookups import Part
from rlj_om.backends.store import Shard
from rlj_om.backends.text_lookups import TextIndex
from rlj_om.read.snapshot import Snapshot
from rlj_om.schema.text.search import TextSearch
from rlj_om.scripts.read_protocol import FoundRows, ReadProgram
from rlj_om.wire.effects import Op

_TOTALS, _ROWS = -1, -2  # labels in a page. The label of a word's postings is the number of its part
_ANY_NUMBER = 10**9  # of items in a page, which the script's budget limits

_Replies = dict[int, list[Any]]  # what a shard's pages have held, by label


class ShardPostings(NamedTuple):
    """What one shard's index holds for a search."""

    shard: Shard
    rows: int
    words: int  # in all of those rows
    is_exact: bool  # each row has one entry, and no other library has left one out or behind
    postings: list[list[list[bytes]]]  # for each phrase, for each field, the packed postings of each word
    documents: list[bytes] | None  # of every row that has a posting, if they were so few that they came too
    summary: Any  # the SummaryReply, if one was asked for and the index is exact


def postings_parts(index: TextIndex, search: TextSearch) -> list[Part]:
    """Return the read script's requests, or parts, for the postings of each word of a search, in each field.

    `search.words` has, for each phrase, each field's words. A part is labelled with its number, from 1, and the reply
    lists its postings under that label.
    """
    parts: list[Part] = []
    for fields in search.words:
        for field, words in enumerate(fields):
            for word in words:
                parts.append(index.postings(field, word, len(parts) + 1))
    return parts


def _shard_postings(shard: Shard, search: TextSearch, replies: _Replies, summary: Any) -> ShardPostings:
    """Put together what a shard's pages held under their labels."""
    rows, words, is_exact = replies[_TOTALS]
    postings: list[list[list[bytes]]] = []
    label = 1
    for fields in search.words:
        postings.append([])
        for wanted in fields:  # a term's chunks come with the newest first
            postings[-1].append([b"".join(replies[label + place][::-1]) for place in range(len(wanted))])
            label += len(wanted)
    return ShardPostings(shard, rows, words, bool(is_exact), postings, replies.get(_ROWS), summary)


def _take_page(page: FoundRows, replies: _Replies) -> bool:
    """Put what a page holds under its labels. Return whether it got past the postings, and on to their rows."""
    items: list[Any] = page.docs
    for place in range(0, len(items), 2):
        if items[place] == _ROWS:
            if not page.rest:  # or else they did not all fit, and are read in the usual way
                replies[_ROWS] = items[place + 1 :]
            return True
        replies[items[place]] += items[place + 1]
    return False


def read_labelled_parts(
    snapshot: Snapshot,
    parts_by_shard: Mapping[Shard, list[Part]],
    summary: Part | None = None,
    most_at_once: int = _ANY_NUMBER,
) -> Op[tuple[dict[Shard, _Replies], dict[Shard, Any]]]:
    """Run parts that give lists under labels, in as many pages as it takes. Return each shard's lists and summary.

    A request has at most `most_at_once` parts. The request for a `summary` goes with each shard's first page.
    """
    replies: dict[Shard, _Replies] = {shard: defaultdict(list) for shard in parts_by_shard}
    summaries: dict[Shard, Any] = {}
    waiting = dict(parts_by_shard)
    while waiting := {shard: parts for shard, parts in waiting.items() if parts}:
        requests = {}
        for shard, parts in waiting.items():
            number = snapshot.slots[shard.slot].index(shard) + 1  # the script numbers a slot's shards from 1
            program = ReadProgram(number, parts[:most_at_once], _ANY_NUMBER, [])
            asked = summary and {**summary, "shard": number}
            requests[shard] = yield from snapshot.send(shard.slot, [program], ahead=len(waiting) > 1, summary=asked)
        summary = None
        for shard, request in requests.items():
            reply = yield from snapshot.receive(request)
            summaries.setdefault(shard, reply.summary)
            page = FoundRows._make(reply.pages[0])
            has_reached_rows = _take_page(page, replies[shard])
            unfinished = [] if has_reached_rows else snapshot.parts_left(shard, page.rest)
            # The script finds the rows from the postings in its page, and a later page would lack some of those.
            waiting[shard] = [part for part in unfinished if part.get("label") != _ROWS] + waiting[shard][most_at_once:]
    return replies, summaries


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
    Where there are no more than `few` postings, their rows come with them, which saves a round trip.
    """
    last_parts = [index.few_rows(few, _ROWS)] if few else []
    parts = [index.totals(_TOTALS), *postings_parts(index, search), *last_parts]
    replies, summaries = yield from read_labelled_parts(snapshot, dict.fromkeys(shards, parts), summary)
    return [_shard_postings(shard, search, replies[shard], summaries[shard]) for shard in shards]
