"""Gives a value to a row that was stored without one, as by an older program that lacks a `default_factory` field.

The first program that reads such a row calls the factory and stores the result, so every later read agrees with it.
"""

from collections.abc import Collection, Sequence
from typing import Any

from rlj_om.backends.commands import chunks
from rlj_om.backends.store import Store
from rlj_om.catalog.scans import fetch_rows, run_on_shard, scan_rows
from rlj_om.catalog.set_up import forbids_writing
from rlj_om.catalog.tables import Catalog, RelatedStores
from rlj_om.errors import SchemaError, ServerError, UnreachableError
from rlj_om.schema.evolution.adapted import AdaptedCodec
from rlj_om.schema.evolution.fit import SchemaComparison
from rlj_om.schema.evolution.indexed_fields import reads_field
from rlj_om.schema.records import document
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.entries import key_in
from rlj_om.schema.records.record import Rule, StoredField
from rlj_om.schema.tables.table import Table
from rlj_om.schema.values import kinds
from rlj_om.wire.effects import Op
from rlj_om.write.carried_over import with_carried_over
from rlj_om.write.commit import Write
from rlj_om.write.draft import Draft

_ROWS_IN_A_WRITE = 100


def _adapted_codec(store: Store, table: Table) -> AdaptedCodec:
    """Return the codec of a model that differs from its stored table."""
    codec = store.codec(table)
    assert isinstance(codec, AdaptedCodec), "only a model that differs from its table finds values missing"
    return codec


def _with_values(codec: AdaptedCodec, store: Store, doc: Doc) -> Doc:
    """Return the document with what its model's defaults give for the values that it lacks."""
    form = store.document_form
    [new] = codec.encode(codec.with_factory_defaults.parse(doc.text, form), form)
    return with_carried_over(codec, new, doc, unknown=True)


class _GiveValues(Write):
    """Stores the missing values of some rows. A row that another process has completed meanwhile stays as it is."""

    def __init__(self, catalog: Catalog, related: RelatedStores, table: Table, rows: dict[str, Doc]) -> None:
        super().__init__(catalog, related)
        self.store = related[table.prefix]
        self.codec = _adapted_codec(self.store, table)
        self.keys = list(rows)
        self.known[self.store].update(rows)
        self.stored: dict[str, Doc] = {}  # the rows that exist, as the write leaves them

    def fill_draft(self, draft: Draft) -> None:
        """Complete each row that still lacks values, and note every row as the write will leave it."""
        self.stored = {}
        for key in self.keys:
            doc = draft.get(self.store, key)
            if doc and self.codec.lacks_values(doc.text):
                doc = _with_values(self.codec, self.store, doc)
                draft.put(self.store, key, doc)
            if doc:
                self.stored[key] = doc


def _store_values(catalog: Catalog, store: Store, table: Table, rows: dict[str, Doc]) -> Op[dict[str, Doc]]:
    """Complete those of the rows that lack values, and return them as they are then stored."""
    codec = _adapted_codec(store, table)
    stored: dict[str, Doc] = {}
    lacking = [(key, doc) for key, doc in rows.items() if codec.lacks_values(doc.text)]
    if not lacking:
        return stored
    comparison = SchemaComparison(table, store.record)
    # A model with other types would store those in the rows' other fields.
    reason = comparison.refusal(writing=True) if comparison.retyped else None
    if reason:
        raise SchemaError(reason)
    related = yield from catalog.with_parents(store)
    for batch in chunks(lacking, _ROWS_IN_A_WRITE):
        write = _GiveValues(catalog, related, table, dict(batch))
        try:
            yield from write.run()
        except ServerError as refusal:
            if isinstance(refusal, UnreachableError) or not forbids_writing(refusal):
                raise
            raise SchemaError(
                f"{table.name} {batch[0][0]} lacks a value that its model gives it, and this connection may not store "
                "that. Read the row through one that may write, or run rlj_om.migrate()."
            ) from refusal
        stored |= write.stored
    return stored


def complete_texts(catalog: Catalog, store: Store, table: Table, texts: Sequence[bytes]) -> Op[list[bytes]]:
    """Return the documents that a read has found, each with the values that its row now keeps for good."""
    codec, docs = _adapted_codec(store, table), list(map(Doc, texts))
    lacking = {doc: key for doc in docs if codec.lacks_values(doc.text) and (key := store.key_of(doc.data))}
    stored = yield from _store_values(catalog, store, table, {key: doc for doc, key in lacking.items()})

    def completed(doc: Doc) -> bytes:
        """Return one document's text with its missing values, taken from the stored row if there is one."""
        current = stored.get(lacking[doc])
        if current is None:  # it has been deleted, so nobody will read another value
            return _with_values(codec, store, doc).text
        # The read keeps its instant: it takes from the stored row only the members that its own version lacks.
        earlier = document.document_in_form(codec.with_values_from(doc, current), store.document_form)
        merged = _with_values(codec, store, earlier)
        return (
            current.text if document.exact_values(merged.text) == document.exact_values(current.text) else merged.text
        )

    return [completed(doc) if doc in lacking else doc.text for doc in docs]


def complete_row(catalog: Catalog, table: Table, key: Any) -> Op[None]:
    """Store the values that a row lacks, if older programs write the table. A transaction does so before it reads."""
    store = yield from catalog.bind(table)
    codec = store.codec(table)
    if isinstance(codec, AdaptedCodec) and codec.unfilled_fields:
        for shard in store.shards if store.partitions_ignore_key else [store.shard_for(key)]:
            yield from _store_values(catalog, store, table, (yield from fetch_rows(shard, [store.key_text(key)])))


def indexed_too_early(store: Store, table: Table, used: Collection[str]) -> list[StoredField]:
    """List those of the named fields whose indexes may hold NULL for rows in which the model would read a value."""
    codec = store.codec(table)
    awaited = (
        [stored for name, stored in codec.unfilled_fields if name in used] if isinstance(codec, AdaptedCodec) else []
    )
    return [stored for stored in awaited if any(reads_field(index, stored) for index in store.record.indexes)]


def complete_index(catalog: Catalog, store: Store, table: Table, field: StoredField) -> Op[None]:
    """Store the values that rows lack in a field, so that a query through its indexes misses none of them."""
    paths = {path for index in store.record.indexes for path in index.paths if path.names == field.names}
    order = next((store.index("order", path) for path in paths if not path.many), None)
    if order is None:
        # Such an index serves only equality, and nobody can ask for a unique value that has not been made yet.
        if not any(Rule("unique", (path,)) in store.record.rules for path in paths):
            yield from scan_rows(store, lambda _, rows: _store_values(catalog, store, table, rows))
        return
    for shard in store.shards:
        name, start = shard.prefix + store.set_name(order), f"[{kinds.NULL_TOKEN}".encode()
        while start:
            command = ("ZRANGEBYLEX", name, start, f"({kinds.NULL_TOKEN}\1", "LIMIT", 0, _ROWS_IN_A_WRITE)
            [members] = yield from run_on_shard(shard, [command])
            if members:
                rows = yield from fetch_rows(shard, [key_in(member.decode()) for member in members])
                yield from _store_values(catalog, store, table, rows)
            start = b"(" + members[-1] if len(members) == _ROWS_IN_A_WRITE else b""
