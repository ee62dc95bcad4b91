"""Tells a script how to notice that some of a table's keys were evicted; see lua/lib/evicted_keys.lua."""

from collections.abc import Iterator
from typing import Any

import msgspec

from rlj_om.backends.store import Store
from rlj_om.schema.records.record import Index
from rlj_om.scripts.constants import POSTINGS, TERMS, TOTALS


def inventory_of(store: Store) -> str:
    """Return JSON that names a table's keys and says how they must agree. As text, it costs other scripts little.

    The script describes each member.
    """
    by_key = Index("order", (store.key_path,))
    others = [index for index in store.indexes("order", "compound", "rollup", "text") if _lists_every_row(index)]
    sets = [store.set_name(index) for index in others if index != by_key]
    inventory: dict[str, Any] = {"keys": store.set_name(by_key), "keys_complete": by_key in others, "sets": sets}
    inventory["hashes"] = [store.set_name(index) + TOTALS for index in store.indexes("rollup")]
    inventory["hashes"] += [store.set_name(index) + POSTINGS for index in store.indexes("text")]
    inventory["sparse"] = list(_sparse_sets(store))
    if store.all_rows_index:
        inventory |= {"all_rows_index": store.all_rows_index, "search": store.record.search_index_name}
    return msgspec.json.encode(inventory).decode()


def _lists_every_row(index: Index) -> bool:
    """Tell whether an index has an entry for every row, even one with NULL or an empty list."""
    return index.form != "order" or (len(index.paths) == 1 and not index.paths[0].many)


def _sparse_sets(store: Store) -> Iterator[dict[str, Any]]:
    """Describe each sorted set that is rightly absent while no row has a value for it."""
    for index in store.indexes("order", "interval", "words"):
        # A path with `equals` gives an entry only to the rows that meet a condition, which the script cannot test.
        is_sparse = index.form != "order" or not _lists_every_row(index)
        if is_sparse and not any(path.equals for path in index.paths):
            needs = [part.steps for path in index.paths for part in path.parts]
            yield {"name": store.set_name(index), "needs": needs, "of_words": index.form == "words"}
    for index in store.indexes("text"):
        for path in index.paths:
            yield {"name": store.set_name(index) + TERMS, "needs": [path.steps], "of_words": True}
