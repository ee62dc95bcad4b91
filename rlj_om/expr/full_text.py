"""The functions and nodes of full-text search."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeGuard

from rlj_om.expr.functions import Function, Nulls
from rlj_om.expr.nodes import Param, Predicate, ScalarCall, Term, Test, walk
from rlj_om.schema.tables.full_text import full_text_columns
from rlj_om.schema.tables.table import Column, Source
from rlj_om.schema.text import snippets
from rlj_om.schema.text.phrases import Phrase, occurrences
from rlj_om.schema.text.search import RowTexts, TextSearch
from rlj_om.schema.values import kinds


def _texts_in(value: Any) -> tuple[str, ...]:
    """Return a field's text, or the texts in its list, without any that is NULL."""
    if value.__class__ is str:
        return (value,)
    items = value if isinstance(value, list | tuple | set | frozenset) else [value]
    return tuple(kinds.TEXT.plain(item) for item in items if item is not None)


def _phrases_in(wanted: Iterable[Phrase | TextSearch]) -> list[Phrase]:
    """Return the phrases that some searches and `%` conditions look for, each once."""
    found = (item.phrases if isinstance(item, TextSearch) else [item] for item in wanted)
    return list(dict.fromkeys(phrase for phrases in found for phrase in phrases))


def _score(value: Any, analysis: str, *wanted: Phrase | TextSearch) -> int:
    """Count how often the wanted words occur in a text, or in a list of texts."""
    return sum(occurrences(text, phrase, analysis) for phrase in _phrases_in(wanted) for text in _texts_in(value))


def _snippet(value: Any, analysis: str, size: int, *wanted: Phrase | TextSearch) -> str:
    """Return the part of a text, or of a list of texts, that has the wanted words."""
    return snippets.snippet(" ".join(_texts_in(value)), _phrases_in(wanted), analysis, size)


def row_texts(*values: Any) -> RowTexts:
    """Return the texts in each of a row's searched fields."""
    return tuple(map(_texts_in, values))


TEXTS = Function("texts", row_texts, nulls=Nulls.LENIENT, reads="value", written="its text")
SEARCH = Function("search", lambda texts, search: search.matches(texts), reads="value", written="{0} matches {1}")
RELEVANCE = Function("relevance", lambda texts, search: search.score(texts), reads="value", written="relevance")
HAS_PHRASE = Function("has_phrase", occurrences, reads="plain", written="{0} % {1}")
SCORE = Function("score", _score, nulls=Nulls.LENIENT, reads="value", written="score({0})")
SNIPPET = Function("snippet", _snippet, reads="value", written="snippet({0})")


def searched_columns(source: Source) -> list[Column]:
    """Return the columns that `search()` looks in, for one appearance of a table."""
    return [source.column(*column.names) for column in full_text_columns(source.table)]


def search_test(columns: Sequence[Column], search: Term) -> Test:
    """Return the condition that a row's columns match a search."""
    return Test(SEARCH, (ScalarCall(TEXTS, tuple(columns), kinds.ANY), search))


def searches_in(conditions: Iterable[Predicate]) -> list[Test]:
    """Return those of the conditions that `search()` has made."""
    return [test for test in conditions if isinstance(test, Test) and test.function is SEARCH]


def texts_of(call: Any) -> ScalarCall:
    """Return the term that gives a row's texts to a search, or to its relevance."""
    texts: ScalarCall = call.args[0]
    return texts


def columns_of(call: Test | ScalarCall) -> Any:
    """Return the columns that a search, or its relevance, reads."""
    return texts_of(call).args


def relevance_of(search: Test) -> ScalarCall:
    """Return the term that gives a row's BM25 score in a search."""
    return ScalarCall(RELEVANCE, search.args, kinds.FLOAT)


def parameter_of(call: Test | ScalarCall) -> int:
    """Return the number of the parameter that holds the TextSearch of a search, or of its relevance."""
    search = call.args[1]
    assert isinstance(search, Param)
    return search.number


def relevances_in(tree: Any) -> list[ScalarCall]:
    """Return the terms in a tree that give a search's relevance, each once."""
    return list(dict.fromkeys(item for item in walk(tree) if is_relevance(item)))


def is_relevance(item: Any) -> TypeGuard[ScalarCall]:
    return isinstance(item, ScalarCall) and item.function is RELEVANCE
