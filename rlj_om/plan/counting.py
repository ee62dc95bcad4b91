"""Finds a way to count a table's rows in its indexes, without reading any.

A `Scan` is a table with the conditions on that table alone. A plan is cached without the query's constants. Each run
supplies them as `params`, and a `Param` has the number of one.

A `Counted` is the request that the counting script takes. An empty one counts the whole table, and None means that
these constants cannot be counted in the index.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from rlj_om.backends.commands import KEYS_IN_A_PART
from rlj_om.backends.lookups import Counted
from rlj_om.backends.store import Store
from rlj_om.expr.compile import Params
from rlj_om.expr.nodes import columns_in
from rlj_om.plan.combining import combined_indexes, item_matches, spans_as_key_set
from rlj_om.plan.logical import Scan
from rlj_om.plan.matching import IndexMatch, exclusion_matches, index_label, index_matches
from rlj_om.plan.restrictions import allowed_values, restrictions
from rlj_om.schema.tables.table import Column


class IndexCounter(NamedTuple):
    """A way to count the rows that meet a table's conditions, without reading any."""

    description: str
    counted: Callable[[Params, Sequence[Any]], Counted | None]  # an item for each of a join's keys
    batch: int = KEYS_IN_A_PART


def _rows_with_items(match: IndexMatch, params: Params, _keys: Sequence[Any]) -> Counted | None:
    """Return a request to count the rows whose list has any of some items, or None if those are too many."""
    return {"set": spans_as_key_set(match, params)} if match.most_spans(params) <= KEYS_IN_A_PART else None


def index_counter(store: Store, scan: Scan, key: Column | None = None) -> IndexCounter | None:
    """Return a way to count the scan's rows in an index, in all or for each value of `key`, if there is one.

    `key` is the column by which a join looks rows up. It tries one sorted index, several combined, and then RediSearch.
    """
    if not store.reads_as_indexed(scan.source.table):
        return None
    if not (scan.conditions or key):
        return IndexCounter("the table's size", lambda _params, _keys: {})
    exclusions = () if key else exclusion_matches(store, scan.conditions)
    matches = map(IndexMatch.with_exclusion, index_matches(store, scan.source, scan.conditions, key))
    for match in (*exclusions, *matches):
        if match.serves_all_conditions:
            return IndexCounter(f"counts in {index_label(store, match.index.index)}", match.counted)
    has_one_test = len(scan.conditions) == 1 and not key
    if has_one_test and (items := next(item_matches(store, scan.conditions), None)):
        return IndexCounter(f"counts in {index_label(store, items.index.index)}", partial(_rows_with_items, items))
    ways = [] if key else combined_indexes(store, scan.source, scan.conditions)
    if whole := [way for way in ways if way.combination.is_whole]:
        return IndexCounter(
            f"a count through {whole[0].description}",
            lambda params, _keys: next(filter(None, (way.counted(params) for way in whole)), None),
        )
    # A backend's own index may count for one equality, or for a join's key.
    columns = [item for item in (key, *columns_in(scan.conditions)) if isinstance(item, Column)]
    expected_conditions = 1 if key is None else 0
    if len(columns) != 1 or columns[0].reshaped or len(scan.conditions) != expected_conditions:
        return None
    if columns[0].many and not restrictions(scan.conditions, "==", "in"):  # only those ask for an item of a list
        return None
    values, count = allowed_values(columns[0], scan.conditions, key), store.count_request_builder(columns[0].path)
    if not (values and count):
        return None
    description = f"counts in {index_label(store, store.equal_index(columns[0].path))}"
    return IndexCounter(description, lambda params, keys: count([values(params, each) for each in keys]), batch=200)
