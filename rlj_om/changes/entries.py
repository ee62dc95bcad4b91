"""Turns the documents in a feed's entries into models, which may have changed since those were written."""

from typing import Any

from rlj_om.backends.store import Store
from rlj_om.schema.evolution.stored_fields import objects_at
from rlj_om.schema.records import document
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import Data
from rlj_om.schema.tables.table import Table


def _use_present_names(store: Store, data: Data) -> None:
    """Rename, in place, the members that stand under a field's earlier names."""
    for field in sorted(store.record.fields, key=lambda field: len(field.names)):
        for holder in objects_at(data, field.names[:-1]) if field.was else ():
            for earlier in reversed(field.was):
                if earlier in holder:
                    holder.setdefault(field.names[-1], holder[earlier])


def model_from_feed(table: Table, store: Store, text: bytes) -> Any:
    """Return the model for a document of either backend. Raise UnreadableDocument if it no longer fits.

    It does not remember the document, so it is saved as a new model would be.
    """
    if not text:
        return None
    data = Doc(text).data
    _use_present_names(store, data)
    [model] = store.codec(table).filling.parse(document.dumps(data), store.document_form)
    for field in store.record.fields:  # a factory would invent a value that the row never had
        name = field.names[0]
        if field.varies and len(field.names) == 1 and name not in data and name in vars(model):
            vars(model)[name] = None
    return model
