"""Keeps a new field from reading the values of a removed one whose name it has.

A migration marks each field that its model lacks. With `drop` the mark is `is_removed`, and any model that has the name
is refused. Without `drop` it is `is_left_out`. The migration may then have been that of a rollback, or of a service
that uses only some fields, so a model is refused only if it declares the field as no other has. The fields of the
models in dicts and unions, the inner fields, get the same marks. Each is named as `Class.field`.

A `field` is as the model declares it, and `stored` is as the table's record has it. A field is brought back if its
`was` is its own name, by which the model says that it wants the old values.
"""

from collections.abc import Iterator
from typing import TypeVar

from msgspec.structs import replace

from rlj_om.schema.evolution.stored_fields import DeclaredField, widens
from rlj_om.schema.records.domains import undescribed_models
from rlj_om.schema.records.record import InnerField, StoredField

Marked = TypeVar("Marked", StoredField, InnerField)


def claims_values_of(field: DeclaredField, stored: StoredField) -> bool:
    """Tell whether the model's field says, with `was`, that it is the stored one."""
    return (field.names[-1] if field.is_brought_back else field.was) == stored.names[-1]


def reuses_name(field: DeclaredField, stored: StoredField) -> bool:
    """Tell whether a model's field may be a new one that only shares its name with a removed one.

    One that was merely left out is taken for new if it has a wider type, or a default that no model has had for it.
    """
    if claims_values_of(field, stored):
        return False
    has_new_default = field.type == stored.type and field.default not in (stored.default, *stored.other_defaults)
    return _is_barred_by_mark(stored, is_declared_anew=has_new_default or widens(stored.type, field.type))


def _is_barred_by_mark(marks: StoredField | InnerField, *, is_declared_anew: bool) -> bool:
    """Tell whether a name is closed: to any field once it is removed, and to one declared anew if it is left out."""
    return marks.is_removed or (marks.is_left_out and is_declared_anew)


def reused_inner_fields(field: DeclaredField, stored: StoredField) -> Iterator[str]:
    """Do as `reuses_name` does for the models in a field's dicts and unions, and yield each such `Class.field`."""
    for inner in stored.inner_fields:
        if inner.name in field.inner_fields and inner.name not in field.inner_brought_back:
            has_new_default = field.inner_fields[inner.name] not in inner.defaults
            if _is_barred_by_mark(inner, is_declared_anew=has_new_default):
                yield inner.name


def added_inner_fields(field: DeclaredField, stored: StoredField) -> list[str]:
    """Name the fields of the models in a field's dicts and unions that the record lacks, if it lists any."""
    recorded = {inner.name for inner in stored.inner_fields}
    return [name for name in field.inner_fields if recorded and name not in recorded]


def lacked_inner_fields(field: DeclaredField, stored: StoredField) -> list[InnerField]:
    """Return the recorded fields that the models in a field's dicts and unions no longer have."""
    lacked = [inner for inner in stored.inner_fields if inner.name not in field.inner_fields]
    # A field counts only if its class is still there. A class that has gone may just have been renamed.
    classes = {model.__name__ for model in undescribed_models(field.annotated)} if lacked else set()
    return [inner for inner in lacked if class_of_inner_field(inner.name) in classes]


def class_of_inner_field(name: str) -> str:
    """Return the class in `Class.field`, the name of a field of a model in a dict or a union."""
    return name.rpartition(".")[0]


def with_declaration(field: DeclaredField, stored: StoredField) -> StoredField:
    """Return a stored field with this model's defaults among those that it lists, and no mark if the model claims it.

    The list lets `reuses_name` tell a new default from that of a release which has used the table. The fields of the
    models in its dicts and unions each have such a list too.
    """
    inner_fields = {inner.name: inner for inner in stored.inner_fields}
    # `inner_defaults` has the first default of each, which an older record may list nowhere else.
    for name, default in (*stored.inner_defaults, *field.inner_fields.items()):
        inner = inner_fields.get(name, InnerField(name))
        inner = replace(inner, defaults=tuple(sorted({*inner.defaults, default})))
        inner_fields[name] = _unmarked(inner) if name in field.inner_brought_back else inner
    defaults = {*stored.other_defaults, field.default if field.type == stored.type else stored.default}
    stored = replace(
        stored,
        other_defaults=tuple(sorted(defaults - {stored.default})),
        inner_fields=tuple(inner for _, inner in sorted(inner_fields.items())),
    )
    return _unmarked(stored) if claims_values_of(field, stored) else stored


def kept_by_migration(field: DeclaredField, stored: StoredField, drop: bool) -> StoredField:
    """Return the record's entry, after a migration, for a field that the model has.

    It and the inner fields that the model has are no longer left out. The inner fields that the model lacks are marked.
    """
    lacked = lacked_inner_fields(field, stored)
    inner_fields = [
        marked(inner, drop) if inner in lacked else replace(inner, is_left_out=False) for inner in stored.inner_fields
    ]
    return replace(stored, is_left_out=False, inner_fields=tuple(inner_fields))


def marked(field: Marked, drop: bool) -> Marked:
    """Return a field that a migration's model lacks, with the mark for that."""
    is_removed = field.is_removed or drop
    return replace(field, is_removed=is_removed, is_left_out=not is_removed)


def _unmarked(field: Marked) -> Marked:
    return replace(field, is_removed=False, is_left_out=False)
