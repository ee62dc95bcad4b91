"""What a row's new document keeps from the stored one: its times to live, and fields that the model lacks."""

from collections.abc import Mapping

from rlj_om.backends.store import Store
from rlj_om.schema.documents.codec import Codec
from rlj_om.schema.documents.unknown import with_unknown
from rlj_om.schema.evolution.adapted import AdaptedCodec
from rlj_om.schema.evolution.stored_fields import decoder
from rlj_om.schema.records import document
from rlj_om.schema.records.document import Doc


def deadlines_by_member(codec: Codec, deadlines: Mapping[str, int]) -> dict[str, int]:
    """Return fields' deadlines under the names of the document's members that store those fields."""
    return {member: deadline for name, deadline in deadlines.items() for member in codec.stored_names(name)}


def _with_unknown_fields(codec: Codec, doc: Doc, old: Doc) -> Doc:
    """Return `doc` with the fields of an old document that the model lacks."""
    # An AdaptedCodec also allows for fields that the table has under other names.
    return codec.with_unknown(doc, old) if isinstance(codec, AdaptedCodec) else with_unknown(codec, doc, old)


def with_unknown_as_read(store: Store, codec: Codec, doc: Doc, as_read: Doc) -> Doc:
    """Return the document for a row that is put back or copied, with the fields that its model lacks as they were read.

    A field that had a time to live is left out, since it would otherwise last for ever.
    """
    if not codec.fields_with_models and as_read.data.keys() <= codec.own:
        return doc
    values, deadlines = document.fields_in(Doc(as_read.text)), as_read.field_deadlines
    lasting = {name: value for name, value in values.items() if name not in deadlines}
    # It may have been read from the other backend, which spells values such as times in another way.
    old = document.document_in_form(decoder(store.record.fields)(lasting), store.document_form)
    return _with_unknown_fields(codec, doc, Doc(old.text))


def with_carried_over(codec: Codec, doc: Doc, current: Doc | None, unknown: bool, deadline: int | None = None) -> Doc:
    """Return `doc` with the times to live of the `current` row and its fields.

    With `unknown`, it also keeps the stored fields that this model lacks. A `deadline` replaces the row's own.
    """
    if unknown and current:
        doc = _with_unknown_fields(codec, doc, current)
    # Without the mark in its text, neither the row nor any field has a deadline, and it need not be parsed.
    if not (deadline or (current and document.ANY_EXPIRES_MARK in current.text)):
        return doc
    if current and (deadlines := current.field_deadlines):
        doc = document.with_field_deadlines(doc, deadlines_by_member(codec, deadlines))
    expires = deadline or (current and current.deadline)
    # The deadline is spliced in before the JSON's closing brace, which spares encoding the row again.
    return Doc(doc.text[:-1] + b"," + document.dumps({document.EXPIRES: expires})[1:]) if expires else doc
