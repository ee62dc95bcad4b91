"""Makes the documents of saves and updates."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from rlj_om.backends.store import Store
from rlj_om.catalog.scans import rows_that_fit
from rlj_om.schema.tables.table import Table
from rlj_om.write import limits
from rlj_om.write.intents import Intent, Save
from rlj_om.write.updates import Update

_AT_ONCE = 200  # rows that are encoded in one call, which no other thread can interrupt


def with_documents(store: Store, table: Table, intents: Iterable[Intent]) -> Iterator[Intent]:
    """Yield the intents, after giving each save its document. Encoding is much faster many rows at a time."""
    source, codec, count = iter(intents), store.codec(table), 4
    while some := list(islice(source, count)):
        saves = [intent for intent in some if intent.__class__ is Save]
        docs = codec.encode([save.validated_copy for save in saves], store.document_form) if saves else []
        for save, doc in zip(saves, docs, strict=True):
            save.doc = doc
        count = rows_that_fit(len(some), sum([len(doc.text) for doc in docs]), _AT_ONCE)
        yield from some


def encode(intents: Sequence[Intent]) -> None:
    """Make the documents of the saves among the bound intents of one write."""
    by_table: dict[Table, list[Save]] = {}
    for intent in intents:
        if intent.__class__ is Save:
            by_table.setdefault(intent.table, []).append(intent)
    size = 0
    for table, saves in by_table.items():
        for save in with_documents(saves[0].store, table, saves):
            size += save.size
            if size > limits.MOST_BYTES:
                raise limits.too_many_bytes()


def compute_updates_ahead(intents: Sequence[Intent], most_bytes: int) -> None:
    """Compute many rows at a time for those bound intents of one table that update a row which has just been read."""
    if intents[0].table.triggers.before_save:  # it must not see a row that turns out to be out of date
        return
    updates = (i for i in intents if i.__class__ is Update and i.as_read and i.context is None)
    count = 4
    while most_bytes > 0 and (some := list(islice(updates, count))):
        size = Update.compute_ahead(some)
        count, most_bytes = rows_that_fit(len(some), size, _AT_ONCE), most_bytes - size
