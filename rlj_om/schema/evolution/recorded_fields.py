"""Describes a model's fields for its table's record, and works out what the record learns from a model that uses it."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from decimal import Decimal, InvalidOperation

from msgspec.structs import replace

from rlj_om.schema.evolution import reused_names
from rlj_om.schema.evolution.indexed_fields import expects_type, type_at
from rlj_om.schema.evolution.stored_fields import DeclaredField, declared_fields
from rlj_om.schema.records import domains
from rlj_om.schema.records.record import (
    FORMAT,
    Domain,
    Fields,
    Index,
    Names,
    StoredField,
)
from rlj_om.schema.tables.table import Table


def as_stored_field(field: DeclaredField, names: Names, sparse: bool) -> StoredField:
    """Describe a model's field for the record, under these names. It is `sparse` if some rows may lack it."""
    stored = StoredField(
        names,
        field.type,
        field.default,
        field.has_default_factory,
        missing_from_some_rows=sparse,
        has_custom_serializer=field.has_custom_serializer,
        domain=field.domain,
        inner_defaults=field.inner_defaults,
    )
    # This lists the model's defaults, by which a later field that reuses the name is told from this one.
    return reused_names.with_declaration(field, stored)


def initial_fields(table: Table, has_rows: bool, indexes: Iterable[Index] = ()) -> Fields:
    """Describe the fields of a table whose record lists none, going by its model.

    If the table has rows, only its `indexes` can tell that they use another name or type than the model.
    """
    indexed = {path.names: path for index in indexes for path in index.paths if not path.composite}
    declared = declared_fields(table)
    model_names = {field.names for field in declared}
    stored_names: dict[Names, Names] = {(): ()}  # by the model's names
    fields = []
    for field in declared:
        parent = stored_names[field.names[:-1]]
        # An index on one of the field's aliases, which is no other field's name, shows that the rows use that alias.
        indexed_aliases = (
            alias
            for alias in field.aliases
            if (*parent, alias) in indexed and (*field.names[:-1], alias) not in model_names
        )
        # `was` is the name that the model says the field had before.
        old_name = field.was or next(indexed_aliases, None)
        names = stored_names[field.names] = (*parent, old_name if old_name and has_rows else field.names[-1])
        stored = as_stored_field(field, names, sparse=has_rows and not field.required)
        if field.required:
            # "enforced" bars any program from storing a row without the field. Rows that are there already may lack it.
            stored = replace(stored, required="declared" if has_rows else "enforced")
        if old_name and not has_rows:
            stored = replace(stored, earlier_names=(old_name,))
        path = indexed.get(names)
        if path and not expects_type(path, field.type):
            stored = replace(stored, type=type_at(path))
        fields.append(stored)
    return tuple(fields)


def with_sparse(fields: Fields, lacked: Collection[StoredField]) -> Fields:
    """Return the fields, with those in `lacked` marked as missing from some rows."""
    return tuple(replace(field, missing_from_some_rows=True) if field in lacked else field for field in fields)


def same_default(field: DeclaredField, stored: StoredField) -> bool:
    """Tell whether the model's default is the value of the rows that lack the field, if perhaps as a wider number."""
    # Each is JSON, in which a decimal has quotes. It is empty if there is no default that is always the same.
    defaults = (field.default, stored.default)
    if field.type != stored.type and {field.type, stored.type} <= {"int", "float", "decimal"}:
        with suppress(InvalidOperation):
            return len({Decimal(default.strip('"')) for default in defaults}) == 1
    return bool(field.default) and field.default == stored.default


def replaced_inner_defaults(field: DeclaredField, stored: StoredField) -> dict[str, str]:
    """Return the recorded defaults, by `Class.field`, for which the models in a dict or a union now have others."""
    replaced = dict(set(stored.inner_defaults) - set(field.inner_defaults))
    # A field that has been removed or made required has lost its default, and not had it replaced.
    optional = domains.optional_inner_fields(field.annotated) if replaced else ()
    return {name: default for name, default in replaced.items() if name in optional}


def as_used_by(field: DeclaredField, stored: StoredField) -> StoredField:
    """Return a stored field with what the record must learn from any model that uses it, even to read."""
    inner_defaults = dict(field.inner_defaults) | dict(stored.inner_defaults)  # the first stays
    return reused_names.with_declaration(field, replace(stored, inner_defaults=tuple(sorted(inner_defaults.items()))))


def in_format(fields: Fields, format_number: int) -> Fields:
    """Return the fields as a record of this format holds them. Below the newest, FORMAT, that clears what it added.

    A table stays in its older format until it is migrated, so that programs on older releases can still use it.
    """
    if format_number == FORMAT:
        return fields
    fields = tuple(replace(stored, is_removed=False, is_left_out=False, other_defaults=()) for stored in fields)
    return tuple(replace(stored, domain=None, inner_defaults=(), inner_fields=()) for stored in fields)


def was_required_in_format_2(stored: StoredField) -> bool:
    """Tell whether a field from before format 3 has no default, and no program has yet written without it."""
    # Only format 3 records a `domain`.
    return stored.domain is None and not (stored.default or stored.has_default_factory or stored.may_lack)


def domain_after_writes(field: DeclaredField, stored: StoredField) -> Domain | None:
    """Return what the rows may hold once this model has written some, or None if the record does not know.

    A domain describes the values that a field allows within its type, such as None or an enum's members.
    """
    if stored.domain is None:
        return None
    wider = domains.union(stored.domain, field.domain)
    if not stored.was_narrowed_by_migration:
        return wider
    # The members and the None that a migration has ruled out may be allowed again only by a migration.
    # With `replaces_none`, models that allow no None read their default instead, so a None does no harm.
    nullable = wider.nullable if stored.replaces_none else stored.domain.nullable
    return replace(wider, nullable=nullable, members=stored.domain.members)
