"""Finds the lookups in a full-text index that can serve a table's conditions.

A lookup is a list of parts, each a dict that tells the read script one way to find rows. A plan is cached without the
query's constants. Each run supplies them as `params`, and a `Param` has the number of one.

`%` tests one column for words, and `search()` takes a search text, which is parsed into a `TextSearch`. That has
`alternatives`, each with the phrases that are `wanted`. `with_phrases` takes lists of phrases, and finds the rows that
may have all of any one list.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rlj_om.backends.lookups import Part
from rlj_om.backends.store import Store
from rlj_om.backends.text_lookups import TextIndex, text_index
from rlj_om.expr import full_text
from rlj_om.expr.compile import Params
from rlj_om.expr.nodes import Predicate, Test
from rlj_om.plan.restrictions import Restriction, by_column, restrictions
from rlj_om.schema.records.record import Index
from rlj_om.schema.text.search import TextSearch


class TextLookup(NamedTuple):
    """A lookup in a full-text index, with the conditions that it serves."""

    definition: Index
    parts: Callable[[Params], list[Part]]
    serves: list[Predicate]


def _all_matches(store: Store, index: TextIndex, search: TextSearch) -> list[Part]:
    """Return the lookup of every row that may match a search."""
    if not search.needs_a_word:
        return store.everything()
    return index.with_phrases(side.wanted for side in search.alternatives) if search.alternatives else []


def _search_lookup(store: Store, index: TextIndex, test: Test) -> TextLookup:
    """Return the lookup for one call of `search()`."""
    number = full_text.parameter_of(test)
    return TextLookup(index.definition, lambda params: _all_matches(store, index, params[number]), [test])


def _words_lookup(index: TextIndex, tests: list[Restriction]) -> TextLookup:
    """Return the lookup for the words that `%` wants in one column."""

    def parts(params: Params) -> list[Part]:
        return index.with_phrases([[params[test.number] for test in tests]])

    return TextLookup(index.definition, parts, [test.condition for test in tests])


def text_lookups(store: Store, conditions: Sequence[Predicate]) -> Iterator[TextLookup]:
    """Yield the lookups for the searches and the `%` conditions among these, where an index has their fields."""
    for test in full_text.searches_in(conditions):
        if index := text_index(store, full_text.columns_of(test)):
            yield _search_lookup(store, index, test)
    for column, tests in by_column(restrictions(conditions, full_text.HAS_PHRASE)).items():
        if index := text_index(store, [column]):
            yield _words_lookup(index, tests)
