"""Counts the rows that match a search from its postings alone, where they are known to be exact."""

from dataclasses import replace

from rlj_om.backends.text_lookups import text_index
from rlj_om.catalog.tables import Catalog
from rlj_om.expr import full_text
from rlj_om.expr.compile import Params
from rlj_om.expr.nodes import Spec
from rlj_om.plan.planner import shards_by_slot
from rlj_om.read import unread_rows
from rlj_om.read.snapshot import Snapshot
from rlj_om.read.text.postings import ShardPostings, postings_parts, read_postings
from rlj_om.schema.text.search import TextSearch
from rlj_om.schema.text.search_box import Alternative
from rlj_om.scripts.read_protocol import SummaryReply
from rlj_om.wire.effects import Op


def is_lone_search(spec: Spec) -> bool:
    """Tell whether a query's results are just the rows of one table that match one search."""
    has_one_condition = len(spec.where) == 1 and bool(full_text.searches_in(spec.where))
    return has_one_condition and not (spec.joins or spec.distinct or spec.nearest or spec.grouped)


def _count_matches(search: TextSearch, every_word: TextSearch, postings: ShardPostings) -> int:
    """Return how many of a shard's rows match a search, given the postings of a search for all of its words."""
    from rlj_om.read.text import matches  # so that only a program that searches loads NumPy

    rows_with_word = matches.occurrences_of_phrases(every_word, postings.postings)
    return len(matches.matches_of(search.alternatives, rows_with_word).numbers)


def count_in_index(catalog: Catalog, spec: Spec, params: Params, shared: Snapshot | None = None) -> Op[int | None]:
    """Return the number of stored rows that match a lone search, or None if only reading them can tell.

    Each shard's postings are counted, unless some row may be missing from them, changed or expired. `shared` is a
    transaction's snapshot, which is shown what the count rests on.
    """
    [test] = full_text.searches_in(spec.where)
    search: TextSearch = params[full_text.parameter_of(test)]
    phrases = tuple(phrase for side in search.alternatives for phrase in (*side.wanted, *side.unwanted))
    # Postings say which rows have a word. They cannot show a phrase of several words, or a row that has none of them.
    if not (phrases and search.needs_a_word and all(map(search.is_one_word, phrases))):
        return None
    # One search that wants every word, even the excluded ones, so that all their postings are read.
    every_word = replace(search, alternatives=(Alternative(phrases),))
    store = yield from catalog.bind(spec.root.table)
    index = text_index(store, full_text.columns_of(test))
    if not (index and store.reads_as_indexed(spec.root.table)):
        return None
    snapshot = shared or Snapshot(catalog.server, shards_by_slot([store]))
    snapshot.check_covers(shards_by_slot([store]))
    # A count of the whole index is asked for only as proof. The server gives that `summary` only if the index lists
    # exactly the table's rows, and names as `unconfirmed` those that may have expired.
    whole_index = {"index": index.name, "spans": [["", "\x7f"]]}  # every member starts with a digit
    shards = yield from read_postings(snapshot, store.shards, index, every_word, whole_index)
    for postings in shards:
        if postings.summary is None or len(snapshot.changed.get(postings.shard, ())) > 0:
            return None
        if not (yield from unread_rows.are_there(postings.shard, SummaryReply._make(postings.summary).unconfirmed)):
            return None
    for postings in shards:
        packed = [word for fields in postings.postings for words in fields for word in words]
        snapshot.watch_postings(postings.shard, whole_index, postings_parts(index, every_word), packed)
    return sum(_count_matches(search, every_word, postings) for postings in shards)
