"""Finds the changes that would make requests fail in a program that still has the older model."""

from collections.abc import Collection, Iterator

from msgspec.structs import replace

from rlj_om.errors import SchemaError
from rlj_om.maintenance.migrating.differences import Differences, without
from rlj_om.schema.evolution.indexed_fields import matches_fields, reads_field
from rlj_om.schema.evolution.stored_fields import DeclaredField, holds_whole_numbers
from rlj_om.schema.records.domains import lost_values, required_but_lacked
from rlj_om.schema.records.record import FORMAT, Names, StoredField

BREAKS, MAY_BREAK = "breaks running programs", "may break running programs"
NEEDS_DROP = " (needs drop=True)"
_SHUTS_OUT_OLDER_VERSIONS = f"rlj-om 0.2.0 and earlier cannot use a table of format {FORMAT}"


def indexed_if_derived(differences: Differences) -> list[StoredField]:
    """List the newly indexed fields that a validator may make from other fields, which older programs cannot do."""
    new_indexes = without(differences.indexes, differences.record.indexes)
    return [
        stored
        for field, stored in differences.comparison.missing_from_some_rows
        if field.computed and not field.has_default_factory and any(reads_field(index, stored) for index in new_indexes)
    ]


def _filled_for_new_index(differences: Differences) -> list[DeclaredField]:
    """List the fields that older programs have left out of rows, and that a new index needs written into them."""
    if differences.has_foreign_rows:  # those lack every field, so that is no sign of an older program of ours
        return []
    items = differences.new_items_without_default
    return [
        field
        for field, stored in differences.comparison.missing_from_some_rows
        if not stored.is_being_filled and any(reads_field(item, stored) for item in items)
    ]


def _indexes_know_new_default(differences: Differences, field: DeclaredField) -> bool:
    """Tell whether the field's new indexes will find a row that lacks it, once the table has the model's default."""
    pairs = differences.comparison.field_pairs
    fields = tuple(replace(stored, default=declared.default) for declared, stored in pairs)
    stored = next(stored for declared, stored in pairs if declared is field)
    return all(
        matches_fields(item, fields) for item in differences.new_items_without_default if reads_field(item, stored)
    )


def removed_values(differences: Differences) -> list[str]:
    """Describe, for each field, the values that the table allows and the model does not."""
    removed = []
    for field, stored in differences.comparison.field_pairs:
        # A `domain` is the set of values that a field allows. A default stands in for a None that is no longer allowed.
        lost = lost_values(stored.domain, field.domain) if stored.domain else []
        if lost := [value for value in lost if value != "None" or field.required]:
            removed.append(f"{' or '.join(lost)} in {field}")
    return removed


def breaking_changes(differences: Differences, derived: Collection[Names]) -> list[str]:
    """Describe the changes by which a migration would make an older program fail. Each needs `drop=True`.

    `derived` has the fields that validators were seen to make from other fields.
    """
    record, comparison = differences.record, differences.comparison
    if not record.fields:  # format 1 does not say what its programs need
        return []
    # In each pair, `field` is as the new model declares it, and `stored` is as the record, and so the older model,
    # has it. A `domain` is the set of values that a field allows.
    changes = [f"they require {stored}, which new rows will lack" for stored in comparison.required_but_lacked]
    changes += [f"they can no longer store {values}" for values in removed_values(differences)]
    if differences.raises_format:
        changes.append(_SHUTS_OUT_OLDER_VERSIONS)
    for field, stored in comparison.field_pairs:
        if not stored.domain:
            continue
        for name in required_but_lacked(stored.domain, field.annotated):
            changes.append(f"they require {name} in {field}, which new rows will lack")
    for field, stored in comparison.retyped:
        if not (stored.changing_to_type or holds_whole_numbers(field.type, stored.type)):
            changes.append(f"they read {field} as {stored.type}, and it becomes {field.type}")
    kept = {(comparison.role(rule), rule.on_delete) for rule in differences.rules}
    for rule in without(record.rules, record.unproven_rules):
        if (comparison.role(rule), rule.on_delete) not in kept:
            changes.append(f"they cannot write while they declare {rule} as it was")
    for field in _filled_for_new_index(differences):
        if not _indexes_know_new_default(differences, field):
            changes.append(f"they cannot write without {field}, whose index does not know its default")
    for stored in indexed_if_derived(differences):
        if stored.made_by_validators or stored.names in derived:
            changes.append(f"they cannot write without {stored}, which is indexed and made by a validator")
    return changes


def _risks(differences: Differences) -> Iterator[str]:
    """Describe what may fail in a running program, such as reading a value that the new model has written."""
    for field in _filled_for_new_index(differences):
        if _indexes_know_new_default(differences, field):  # this troubles only a release from before the field
            yield f"any that lack {field} may be unable to write until its index has the new default"
    for field, stored in differences.comparison.field_pairs:
        if holds_whole_numbers(field.type, stored.type):  # the older model says int, and this one float or Decimal
            yield f"they cannot read a row once its {field} has a fraction"
        if field.required and stored.may_lack and not (field.computed or differences.has_foreign_rows):
            yield f"they insert rows without {field}, which this model cannot read"
        if stored.domain is None:
            continue
        # `lost_values(a, b)` lists what the domain `a` allows and `b` does not.
        if gained := lost_values(field.domain, stored.domain):
            yield f"they cannot read a row once its {field} is {' or '.join(gained)}"


def warnings(differences: Differences, derived: Collection[Names]) -> list[str]:
    """Return the lines, for a migration's list of steps, that say how it would affect running programs."""
    advice = "" if differences.drop else NEEDS_DROP
    lines = [f"{BREAKS}: {change}{advice}" for change in breaking_changes(differences, derived)]
    lines += [f"{MAY_BREAK}: {risk}" for risk in _risks(differences)]
    if not differences.record.fields:  # format 1 cannot be migrated as it is
        lines.append(f"{MAY_BREAK}: {_SHUTS_OUT_OLDER_VERSIONS}")
    return lines


def refuse_unasked(differences: Differences, derived: Collection[Names]) -> None:
    """Raise SchemaError if the migration would break the running programs, and was not given `drop=True`."""
    if not differences.drop and (changes := breaking_changes(differences, derived)):
        raise SchemaError(
            f"Migrating {differences.table.name} would break the programs that have its older model: "
            f"{'; '.join(changes)}. Once none of them is running, call rlj_om.migrate(drop=True). To keep them "
            "running, make the change in steps, as docs/guides/deploying.md shows."
        )
