"""Fills in what a query with a full-text search leaves out: its order, and the words that a snippet shows.

A `Spec` is a query's clauses. It is `plain` if it has no grouping, paging
or vector search.
"""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from rlj_om.errors import QueryError
from rlj_om.expr import full_text
from rlj_om.expr.nodes import Constant, Not, Predicate, ScalarCall, SortKey, Spec, Subquery, Test, walk


def with_relevance_order(spec: Spec, is_subquery: bool) -> Spec:
    """Sort a search by relevance, unless it has an order already, or its results are not the rows that matched."""
    searches = full_text.searches_in(spec.where)
    order_is_unused = is_subquery and not spec.has_limit_or_offset
    if not searches or spec.order or spec.grouped or spec.distinct or spec.nearest or order_is_unused:
        return spec
    return spec._replace(order=(SortKey(full_text.relevance_of(searches[0]), descending=True),))


def needs_search_words(item: Any) -> bool:
    """Tell whether a term is a func.score() or a func.snippet()."""
    return isinstance(item, ScalarCall) and item.function in (full_text.SCORE, full_text.SNIPPET)


def with_search_words(call: ScalarCall, conditions: Sequence[Predicate]) -> ScalarCall:
    """Return a func.score() or a func.snippet() with what the conditions look for in its field.

    The new arguments are the column, the call's own constants, and then what each `%` (HAS_PHRASE) or search() wants of
    that column. Tests under a NOT or in a subquery do not count.
    """
    column, name = call.args[0], call.function.name
    tests = [item for item in walk(conditions, lambda item: isinstance(item, Not | Subquery)) if isinstance(item, Test)]
    wanted = [t.args[1] for t in tests if t.function is full_text.HAS_PHRASE and t.args[0] == column]
    searches = full_text.searches_in(tests)
    wanted += [test.args[1] for test in searches if column in full_text.columns_of(test)]
    if not wanted and not (searches and call.function is full_text.SNIPPET):
        raise QueryError(f"func.{name}({column}) needs a search. Add one, as in find({column} % 'some words').")
    return replace(call, args=(column, *(arg for arg in call.args[1:] if isinstance(arg, Constant)), *wanted))
