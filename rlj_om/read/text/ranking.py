"""Runs a query that is sorted by the relevance of a search.

The postings give the table's statistics, and a bound on each row's score. Rows are then fetched from the highest bound
down, until none is left that could enter the page. The evaluator decides which of them match, and what they score.
It need not analyse the texts of the first rows if their postings have told both exactly.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from rlj_om.backends.store import Store
from rlj_om.backends.text_lookups import text_index
from rlj_om.catalog.tables import Catalog
from rlj_om.expr import full_text
from rlj_om.expr.compile import Params, column_getter
from rlj_om.expr.nodes import ScalarCall, SortKey, Spec, Test
from rlj_om.owned_caches import cached_on_owner
from rlj_om.plan.planner import shards_by_slot
from rlj_om.plan.plans import PhysicalPlan
from rlj_om.plan.steps import ReadStep, SortStep
from rlj_om.read.allowance import next_page_size, rows_for_missing_results
from rlj_om.read.execution import Execution, Row
from rlj_om.read.lookup import RowConsumer, ShardLookup
from rlj_om.read.snapshot import Snapshot
from rlj_om.read.text.postings import read_postings
from rlj_om.read.text.tied_rows import can_order_ties
from rlj_om.schema.records.text_entries import texts_reader
from rlj_om.schema.tables.table import Column
from rlj_om.schema.text.search import PendingScore, RowTexts, Statistics, TextSearch, Totals
from rlj_om.wire.effects import Op

if TYPE_CHECKING:
    from rlj_om.read.text.candidates import Batch, Candidates

_FEW_ROWS = 100  # at most so many of a shard's rows are read with their postings
_ROUNDING = 1 + 1e-12  # a row's score may pass its bound by so much, since sums are taken in another order


class _Relevance(NamedTuple):
    """A relevance that a query uses."""

    term: ScalarCall
    orders_results: bool  # the results are matching rows, or joins of them, with the highest relevance first
    reads_one_table: bool
    next_key: SortKey | None  # by which results with one score are sorted


def has_search(params: Params) -> bool:
    """Tell whether a query's parameters hold a search."""
    return TextSearch in map(type, params)


@cached_on_owner()
def _relevances(spec: Spec) -> list[_Relevance]:
    """List the relevances in a resolved query."""
    keeps_rows = not (spec.grouped or spec.distinct or spec.nearest)
    first_key = spec.order[0] if spec.order and keeps_rows else None
    is_alone = not (spec.joins or spec.includes)
    return [
        _Relevance(term, first_key == SortKey(term, descending=True), is_alone, next(iter(spec.order[1:]), None))
        for term in full_text.relevances_in(spec)
    ]


def _own_writes(snapshot: Snapshot, store: Store, columns: Sequence[Column], search: TextSearch) -> list[Totals]:
    """Return how the writes of the reader's own transaction, which no index has yet, change a table's statistics."""
    changes = snapshot.own_changes(store)
    readers, totals = [texts_reader(column.path) for column in columns] if changes else [], []
    for stored, written in changes:
        for sign, doc in ((-1, stored), (1, written)):
            if doc:
                totals.append(search.totals_of_row(tuple(read(doc.data) for read in readers), sign))
    return totals


def _with_ranking(
    store: Store, relevance: _Relevance, search: TextSearch, snapshot: Snapshot, wanted: int | None
) -> Op[TextSearch]:
    """Return a search with its table's statistics and, if only the best `wanted` rows are needed, its candidates."""
    columns = full_text.columns_of(relevance.term)
    index = text_index(store, columns)
    if not (index and search.phrases):  # each word then counts as equally rare
        return replace(search, statistics=search.statistics or Statistics.of([Totals(0, 0, [0] * len(search.phrases))]))
    can_bound_scores = relevance.orders_results and search.needs_a_word and not index.has_other_fields
    best = (wanted or 0) if can_bound_scores else 0
    # The usual lookup fetches the matches of a join with its rows, and is the one that a transaction watches.
    few = min(best, _FEW_ROWS) if relevance.reads_one_table and not snapshot.is_in_transaction else 0
    shards = yield from read_postings(snapshot, store.shards, index, search, None, few)
    # Only a program that searches is to spend time on loading NumPy.
    from rlj_om.read.text.candidates import ranked_search

    own_writes = _own_writes(snapshot, store, columns, search)
    key = columns[0].source.key
    breaks_ties_by_key = relevance.next_key == SortKey(key) and can_order_ties(store, key, search)
    return (yield from ranked_search(snapshot, index, search, shards, own_writes, best, breaks_ties_by_key))


def with_rankings(catalog: Catalog, spec: Spec, params: Params, snapshot: Snapshot, wanted: int | None) -> Op[Params]:
    """Return a query's parameters with what it takes to rank its searches. The first `wanted` results will do."""
    prepared = list(params)
    for relevance in _relevances(spec):
        term = relevance.term
        place = full_text.parameter_of(term)
        store = yield from catalog.bind(full_text.columns_of(term)[0].source.table)
        snapshot.check_covers(shards_by_slot([store]))
        prepared[place] = yield from _with_ranking(store, relevance, params[place], snapshot, wanted)
        if (used := params[place].statistics_used) is not None:
            used.append(prepared[place].statistics)
        for number, value in enumerate(params):
            if isinstance(value, PendingScore) and value.search is params[place]:
                prepared[number] = prepared[place].score(value.texts)
    return prepared


def _ranked_search(root: ReadStep, params: Params) -> Test | None:
    """Return the search condition whose candidates a plan's first step is to read, or None."""
    searches = full_text.searches_in(root.access.serves)
    return next((test for test in searches if params[full_text.parameter_of(test)].candidates), None)


def candidates_of(root: ReadStep, params: Params) -> Candidates | None:
    """Return the candidates that a plan's first step is to read in place of its whole lookup, or None."""
    test = _ranked_search(root, params)
    return params[full_text.parameter_of(test)].candidates if test else None


def _texts_of(test: Test, rows: Sequence[Any]) -> Iterator[RowTexts]:
    """Return the texts of each row that a search looks in."""
    return map(full_text.row_texts, *[map(column_getter(column), rows) for column in full_text.columns_of(test)])


def _score_to_beat(test: Test, search: TextSearch, held: Sequence[Row], needed: int) -> float:
    """Return the score of the last of the `needed` best rows so far, or 0 if there are fewer."""
    if len(held) < needed:
        return 0
    scores: list[Any] = list(map(search.score, _texts_of(test, [row[0] for row in held])))
    return float(heapq.nlargest(needed, scores)[-1])


def _rows_before_ties(test: Test, search: TextSearch, root: ReadStep, held: Sequence[Row], batch: Batch) -> int:
    """Count the results so far, `held`, that sort before every row which is yet to be read.

    The next unread rows, `batch.ties_left`, share the bound `batch.lowest` and come in the order of their keys. Return
    0 if the next bound below theirs, `best_below`, is so close that rounding could put its row first.
    """
    if batch.best_below is not None and batch.best_below >= batch.lowest / _ROUNDING:
        return 0
    rows = [row[0] for row in held]
    scores: list[Any] = list(map(search.score, _texts_of(test, rows)))
    keys = map(root.store.key_kind.plain, map(root.key, rows))
    next_place = (-batch.lowest, batch.ties_left[0].key)
    return sum((-score, key) < next_place for score, key in zip(scores, keys, strict=True))


def _noting_scores(test: Test, root: ReadStep, execution: Execution, take: RowConsumer) -> RowConsumer:
    """Return a consumer of the first batch, which first gives the search any scores that the index has told exactly."""
    search, snapshot = execution.params[full_text.parameter_of(test)], execution.snapshot
    search.known_scores.clear()  # of an earlier plan that gave way
    scores = search.candidates.exact_scores()
    if not scores or snapshot.is_in_transaction or not root.store.reads_as_indexed(root.source.table):
        return take

    def note_and_take(rows: list[Any], is_last: bool) -> Op[None]:
        # Rows come in the order in which they were named, so all of them line up with their scores.
        if len(rows) == len(scores) and not (snapshot.changed or execution.lookups.foreign_rows):
            search.known_scores.update(zip(_texts_of(test, rows), scores, strict=True))
        return take(rows, is_last)

    return note_and_take


def _size_next_batch(execution: Execution, candidates: Candidates, batch: Batch, results: int) -> float:
    """Return how many more rows should fill the page, at the rate of its results so far.

    Raises PlanTooCostly if another plan would read fewer, so that the query gives way before it has read them. A plan
    that has half of its results is allowed more rows, since another would have to start from nothing.
    """
    missing, rows_read = (execution.rows_needed or 0) - results, batch.rows_so_far
    if missing <= 0:
        return math.inf
    likely_rows = min(rows_for_missing_results(missing, results, rows_read), candidates.count() - rows_read)
    if allowance := execution.lookups.allowance:
        if results >= missing:
            allowance.extend()
        allowance.check(likely_rows)
    return next_page_size(likely_rows, rows_read)


def read_best_first(
    plan: PhysicalPlan, lookups: list[ShardLookup], execution: Execution, take: RowConsumer
) -> Op[None]:
    """Read batches of a search's candidates, until no other row could be among the results that are needed."""
    root, needed = plan.root, execution.rows_needed
    test, sort = _ranked_search(root, execution.params), next(step for step in plan.steps if isinstance(step, SortStep))
    assert test and needed
    search: TextSearch = execution.params[full_text.parameter_of(test)]
    candidates: Candidates = search.candidates
    old_versions, batch = partial(execution.old_versions, root), candidates.first
    execution.snapshot.note_unrepeatable_lookup()  # a batch names its rows outright
    for lookup in lookups:
        if candidates.documents and lookup.page is None:
            lookup.page, lookup.parts = candidates.documents[lookup.shard], []
    take_batch = _noting_scores(test, root, execution, take)
    while True:
        seen_keys = None if batch is candidates.first and batch.best_left is None else execution.seen_keys(root)
        yield from execution.lookups.read(root, lookups, old_versions, take_batch, seen_keys)
        if batch.best_left is None:
            return
        held = execution.state_by_step.get(sort, ())
        if search.known_scores and batch is candidates.first and len(held) >= needed:  # each scores just its bound
            return
        least_bound = _score_to_beat(test, search, held, needed) / _ROUNDING
        if batch.best_left < least_bound:
            return
        if batch.ties_left and _rows_before_ties(test, search, root, held, batch) >= needed:
            return
        enough_rows = _size_next_batch(execution, candidates, batch, len(held))
        batch, take_batch = (yield from candidates.after(execution.snapshot, batch, least_bound, enough_rows)), take
        lookups = execution.tasks(root, batch.parts)
