"""What a row's new document keeps from the stored one: its times to live, and fields that the model lacks."""

from collections.abc import Mapping

from rlj_om.schema.documents.codec import Codec
from rlj_om.schema.documents.unknown import with_unknown
from rlj_om.schema.evolution.adapted import AdaptedCodec
from rlj_om.schema.records import document
from rlj_om.schema.records.document import Doc


def deadlines_by_member(codec: Codec, deadlines: Mapping[str, int]) -> dict[str, int]:
    """Return fields' deadlines under the names of the document's members that store those fields."""
    return {member: deadline for name, deadline in deadlines.items() for member in codec.stored_names(name)}


def with_carried_over(codec: Codec, doc: Doc, current: Doc | None, unknown: bool, deadline: int | None = None) -> Doc:
    """Return `doc` with the times to live of the `current` row and its fields.

    With `unknown`, it also keeps the stored fields that this model lacks. A `deadline` replaces the row's own.
    """
    if unknown and current:  # an AdaptedCodec also allows for fields that the table has under other names
        doc = codec.with_unknown(doc, current) if isinstance(codec, AdaptedCodec) else with_unknown(codec, doc, current)
    # Without the mark in its text, neither the row nor any field has a deadline, and it need not be parsed.
    if not (deadline or (current and document.ANY_EXPIRES_MARK in current.text)):
        return doc
    if current and (deadlines := current.field_deadlines):
        doc = document.with_field_deadlines(doc, deadlines_by_member(codec, deadlines))
    expires = deadline or (current and current.deadline)
    # The deadline is spliced in before the JSON's closing brace, which spares encoding the row again.
    return Doc(doc.text[:-1] + b"," + document.dumps({document.EXPIRES: expires})[1:]) if expires else doc
