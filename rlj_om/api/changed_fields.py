"""Compares a model with the row that it was read from."""

from typing import Any

from rlj_om.api.connection import catalog_of
from rlj_om.api.expressions.sources import table_of
from rlj_om.api.writes.row_state import has_changed_key
from rlj_om.backends.pages import models_of
from rlj_om.schema.evolution.remembered_rows import as_migrated
from rlj_om.schema.records import document
from rlj_om.schema.records.document import Doc
from rlj_om.write.origins import origin_of
from rlj_om.write.row_changes import differing_values


def changed_fields(row: Any) -> dict[str, tuple[Any, Any]]:
    """Return the old and the new value of each field that has changed since the model was read or saved.

    Changes inside a list or an embedded model count. For a model that is not stored yet, every field is listed, with
    None as its old value. Nothing is sent to Redis, and no validator or hook is run on the new values.

    After `order.total = 12`, it might return `{"total": (10, 12)}`.
    """
    table = table_of(type(row))
    values, origin = table.codec.values(row), origin_of(row)
    if not origin or has_changed_key(row):
        return {name: (None, value) for name, value in values.items()}
    exact = Doc(document.dumps(Doc(origin).data))  # any backend reads this form
    store = catalog_of(table).bound_stores.get(table)
    if store:  # whose codec knows of fields that were renamed or added since
        exact = as_migrated(exact, row._birth.defaults, store.record.fields)
        [stored] = models_of(store, store.codec(table).with_factory_defaults, [exact])
    else:
        [stored] = table.codec.parse(exact.text, "exact")
    return differing_values(table.codec.values(stored), values)
