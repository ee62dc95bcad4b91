"""Brings the row that a model remembers up to date with the migrations since it was read.

A write compares that row with the stored one to find other writers' changes. What a migration has changed is not one.
"""

from collections.abc import Sequence
from contextlib import suppress

from rlj_om.schema.evolution.stored_fields import conversion_to, objects_at
from rlj_om.schema.records import document
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import WRONG_TYPE_ERRORS, Data, Names, StoredField
from rlj_om.schema.records.table_identity import Defaults


def defaults_of(fields: Sequence[StoredField]) -> Defaults:
    """Return the JSON that stands in for each field that rows may lack."""
    return tuple((field.names, field.default) for field in fields if field.may_lack and field.default)


def as_migrated(doc: Doc, defaults_when_read: Defaults, fields: Sequence[StoredField]) -> Doc:
    """Return a document as migrations would have left it, for a table that now has these fields."""
    current_defaults = defaults_of(fields)
    replaced_defaults = [entry for entry in defaults_when_read if entry not in current_defaults]
    changed_fields = [field for field in fields if field.earlier_names or field.was_retyped_by_rewrite]
    if not (replaced_defaults or changed_fields):
        return doc
    data = Doc(doc.text).data  # parsed anew, since the document's own values must stay as they are
    for names, default in replaced_defaults:
        for holder in objects_at(data, names[:-1]):
            holder.setdefault(names[-1], document.loads(default))
    names_in_use = {field.names for field in fields}
    for field in sorted(changed_fields, key=lambda field: len(field.names)):  # an embedded model before its fields
        for holder in objects_at(data, field.names[:-1]):
            _rename_and_convert(holder, field, names_in_use)
    text = document.dumps(data)  # any backend reads this form
    return doc if text == document.dumps(doc.data) else Doc(text)


def _rename_and_convert(holder: Data, field: StoredField, names_in_use: set[Names]) -> None:
    """Give a field's value its current name and type, in the row or the embedded object that holds it."""
    parent, name = field.names[:-1], field.names[-1]
    for earlier in reversed(field.earlier_names):
        # While a renaming is under way, rows are still placed and indexed by the old name, so it must stay.
        is_found = not holder.keys().isdisjoint(field.written_as)
        if not is_found and earlier in holder and (*parent, earlier) not in names_in_use:
            holder.update(dict.fromkeys(field.written_as, holder.pop(earlier)))
    convert = conversion_to(field.type) if field.was_retyped_by_rewrite else None
    if convert and name in holder:
        with suppress(*WRONG_TYPE_ERRORS):  # the model will say what is wrong with it
            holder[name] = convert(holder[name])
