"""Parses a page of documents, and names the row that does not fit its model."""

from collections.abc import Callable, Iterable
from typing import Any

from rlj_om.backends.store import Store
from rlj_om.errors import SchemaError
from rlj_om.schema.documents.codec import Codec, UnreadableDocument
from rlj_om.schema.evolution.adapted import MissingGeneratedValue
from rlj_om.schema.records.document import EXPIRES_MARK, Doc, join_page, page_of, texts_of
from rlj_om.wire import tracing


class ValueNotGiven(SchemaError):
    """A row lacks a value that its model's factory can make. A read has write/late_values.py store one, and goes on."""


def _unreadable_row_error(store: Store, error: UnreadableDocument) -> SchemaError:
    """Make the error that says which stored row no longer fits its model, and what to do about it."""
    data = Doc(error.text).data
    key = store.key_of(data)
    shard = store.shard_of(data) if key and not store.partitions_ignore_key else store.shards[0]
    where = store.location(shard, key) if key else f"{store.home_prefix}*, which begins {error.text[:40]!r},"
    remedy = (
        "Run rlj_om.migrate(), which gives each row a value."
        if isinstance(error, MissingGeneratedValue)
        else "Widen the field, give it a default and run rlj_om.migrate(), use rlj_om.rewrite(), or delete the row."
    )
    kind = ValueNotGiven if isinstance(error, MissingGeneratedValue) and error.can_be_filled else SchemaError
    return kind(f"The row at {where} no longer fits {store.name}: {error}. {remedy}")


def without_expired(store: Store, page: bytes, clock: int) -> bytes:
    """Return the page less the rows that have expired by `clock`, where Redis does not remove them itself.

    A script gives no time where no row will expire.
    """
    if not clock or store.expires_natively or EXPIRES_MARK not in page:
        return page
    return join_page([text for text in texts_of(page) if not Doc(text).has_expired(clock)])


def parse_page(store: Store, page: bytes, parse: Callable[[bytes], list[Any]]) -> list[Any]:
    """Parse a page of documents with `parse`. Raise SchemaError, naming the row, if one does not fit."""
    call = tracing.running.get()  # the figures of the user's call, if it is being traced
    if call and not store.is_in_memory:
        call.model = call.model or store.name
        call.rows_read += len(texts_of(page))
    try:
        return parse(page) if page else []
    except UnreadableDocument as error:
        raise _unreadable_row_error(store, error) from None


def models_of(store: Store, codec: Codec, docs: Iterable[Doc]) -> list[Any]:
    """Return models for these documents, without the record of its document that a loaded model keeps."""
    return parse_page(store, page_of(docs), lambda text: codec.parse(text, store.document_form))
