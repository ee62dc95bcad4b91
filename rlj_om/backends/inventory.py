"""Tells a script how to notice that some of a table's keys were evicted; see lua/lib/evicted_keys.lua."""

import msgspec

from rlj_om.backends.store import Store
from rlj_om.schema.records.record import Index


def inventory_of(store: Store) -> str:
    """Return JSON that names the keys which must be as large as each other. As text, it costs other scripts little.

    `keys` is the sorted set of primary keys, and `keys_complete` says that it has every row that this library wrote.
    `sets` are the other sorted sets with an entry for each row. On RediSearch, `all_rows_index` is the index that
    counts the rows, and `search` is the one that finds those which other libraries wrote.
    """
    by_key = Index("order", (store.key_path,))
    others = [index for index in store.indexes("order", "compound", "rollup") if _lists_every_row(index)]
    sets = [store.set_name(index) for index in others if index != by_key]
    inventory = {"keys": store.set_name(by_key), "keys_complete": by_key in others, "sets": sets}
    if store.all_rows_index:
        inventory |= {"all_rows_index": store.all_rows_index, "search": store.record.search}
    return msgspec.json.encode(inventory).decode()


def _lists_every_row(index: Index) -> bool:
    """Tell whether an index has an entry for every row, even one with NULL or an empty list."""
    return index.form != "order" or (len(index.paths) == 1 and not index.paths[0].many)
