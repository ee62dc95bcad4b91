"""Chooses the class of store for a table's record, and the indexes that a model needs on a backend."""

from typing import Any

from msgspec.structs import replace

from rlj_om.backends.buckets import BucketStore
from rlj_om.backends.expiring_fields import BucketStoreWithExpiringFields
from rlj_om.backends.inventory import inventory_of
from rlj_om.backends.search.fields import searchable
from rlj_om.backends.search.hash_rows import HashStore
from rlj_om.backends.search.json_rows import SearchStore
from rlj_om.backends.store import Store
from rlj_om.schema.records.entries import is_led_by
from rlj_om.schema.records.record import Backend, Index, Rule, TableRecord
from rlj_om.schema.tables.full_text import full_text_columns
from rlj_om.schema.tables.table import Column, Table
from rlj_om.schema.values import kinds
from rlj_om.schema.values.words import splitting
from rlj_om.wire.server import Server


def class_of(backend: Backend, hashes: bool) -> type[Store]:
    """Return the class of store for a backend, for a HashModel (`hashes`) or a JsonModel."""
    if backend == "buckets":
        return BucketStoreWithExpiringFields if hashes else BucketStore
    return HashStore if hashes else SearchStore


def store_of(record: TableRecord, server: Server) -> Store:
    """Make the store for a table's record on this server."""
    store = class_of(record.backend, record.shape.hashes)(record, server)
    inventory = inventory_of(store)
    for shard in store.shards:
        # `wire` is what every script is told of the shard.
        shard.wire["inventory"] = inventory
    return store


def revised(record: TableRecord, **changes: Any) -> TableRecord:
    """Return the record with these changes, and with the name of the RediSearch index that it then needs."""
    record = replace(record, **changes)
    return replace(record, search_index_name=class_of(record.backend, record.shape.hashes).index_name(record))


def indexes_for(table: Table, backend: Backend) -> tuple[Index, ...]:
    """Return all the indexes that a model has on a backend."""
    return (*_required_indexes(table, backend), *optional_indexes(table, backend))


def optional_indexes(table: Table, backend: Backend) -> list[Index]:
    """Return the sorted sets of foreign keys and bools that only RediSearch would index. Older tables may lack them.

    RediSearch takes a query for each parent to tell which have children, where a sorted set takes a seek. Nor can it
    give the first rows in the order of a bool.
    """
    required = _required_indexes(table, backend)
    return [
        order
        for column in table.columns
        if table.is_foreign_key(column) or (column.kind is kinds.BOOL and _asks_for_order(table, column))
        if not column.many and Index("search", (column.path,)) in required
        if (order := Index("order", (column.path,))) not in required and not _leads_a_sorted_set(table, column)
    ]


def _required_indexes(table: Table, backend: Backend) -> tuple[Index, ...]:
    """Return the indexes that a model needs on a backend, for its key, fields, constraints and Meta."""
    store = class_of(backend, table.hashes)
    constrained = {rule.paths[0] for rule in table.rules if len(rule.paths) == 1}
    wanted = [Index("order", (table.shape.key,))]
    for column in table.columns:
        wanted += _indexes_for_column(store, table, column, column.path in constrained)
    # No index can serve a `reshaped` column, whose stored form is not its plain value.
    searched = [column for column in full_text_columns(table) if not column.reshaped]
    if searched:
        analyses = ",".join(column.options.language for column in searched)
        wanted.append(Index("text", tuple(column.path for column in searched), analyses))
    for rule in table.rules:
        if len(rule.paths) > 1 or rule.paths[0].composite:
            wanted.append(Index("interval" if rule.kind == "no_overlap" else "order", rule.paths))
    return tuple(dict.fromkeys([*wanted, *table.meta_indexes]))


def guards_for(table: Table, backend: Backend, rule: Rule, older: Rule) -> list[Index]:
    """Return the indexes by which a constraint finds rows, for its fields' `older` names and types."""
    forms = [i.form for i in _required_indexes(table, backend) if i.paths == rule.paths]
    return [
        Index("order" if form == "search" and not searchable(older.paths[0]) else form, older.paths)
        for form in forms
        if form in ("order", "interval", "search")
    ]


def _indexes_for_column(store: type[Store], table: Table, column: Column, constrained: bool) -> list[Index]:
    """Return the indexes that one column needs. It is `constrained` if a constraint looks it up."""
    # `own` is the index that only this backend has: a bucket, or a field of the RediSearch index.
    options, own = column.options, store.own_index(table, column)
    if options.vector_options is not None:
        return [own] if own else []
    # A kind with no `token` has no spelling that sorts. The primary key has its index already.
    if column.kind.token is None or column.reshaped or column is table.source.key:
        return []  # such a column is scanned
    wanted: list[Index] = []
    if column.separator and options.index and not options.full_text_search:
        wanted.append(Index("words", (column.path,), splitting(column.separator)))
    needs_order = _asks_for_order(table, column)
    if not (needs_order or options.index or constrained):
        return wanted
    order = Index("order", (column.path,))
    if own is None:
        return [*wanted, order]
    if own.form != "search":
        return [*wanted, order, own]
    # RediSearch serves equality by itself, so a sorted set is worth keeping only for values that can be sorted by.
    is_sortable = not column.many and column.kind is not kinds.BOOL  # that of a bool is among the optional ones
    return [*wanted, own, order] if needs_order and is_sortable else [*wanted, own]


def _asks_for_order(table: Table, column: Column) -> bool:
    """Tell whether a column's options ask for an index that has its order."""
    # `index=True` asks for it too, except on a foreign key, which is looked up by value, and on full text, which is
    # looked up by its words.
    is_only_looked_up = table.is_foreign_key(column) or column.options.full_text_search
    return bool(column.options.sortable or (column.options.index and not is_only_looked_up))


def _leads_a_sorted_set(table: Table, column: Column) -> bool:
    """Tell whether a composite key or a compound index has each value's rows side by side already."""
    key = table.shape.key
    leads_key = key.composite and key.steps[:1] == column.path.steps
    return leads_key or any(is_led_by(index, column.path) for index in table.meta_indexes)
