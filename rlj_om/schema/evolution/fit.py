"""Compares a model's fields with those in its table's record, and decides whether the model may read and write."""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from rlj_om.schema.evolution import reused_names
from rlj_om.schema.evolution.indexed_fields import matches_fields, misses_older_rows, reads_field
from rlj_om.schema.evolution.recorded_fields import (
    as_stored_field,
    as_used_by,
    domain_after_writes,
    in_format,
    initial_fields,
    same_default,
    was_required_in_format_2,
)
from rlj_om.schema.evolution.stored_fields import DeclaredField, declared_fields, holds_whole_numbers, widens
from rlj_om.schema.records import domains
from rlj_om.schema.records.record import (
    EACH,
    FORMAT,
    Fields,
    Index,
    InnerField,
    Names,
    Path,
    Rule,
    Shape,
    StoredField,
    TableRecord,
)
from rlj_om.schema.tables.table import Table

IndexOrRule = TypeVar("IndexOrRule", Index, Rule)

_OR_UPDATE_PROGRAM = "or update this program if its models are the older ones."


class RemovedField(NamedTuple):
    """A recorded field that a model lacks or takes for another: `stored`, or the `Class.field` inside it."""

    stored: StoredField
    inner: str = ""

    @property
    def marks(self) -> StoredField | InnerField:
        """Return the field's own entry in the record, which says whether a migration has marked it."""
        return next((inner for inner in self.stored.inner_fields if inner.name == self.inner), self.stored)

    def __str__(self) -> str:
        return f"{self.stored}.{self.inner}" if self.inner else str(self.stored)


class SchemaComparison:
    """A model's fields, paired with those in its table's record.

    `recorded` is the record's fields, and `fields` adds those that only the model has.
    A field's `names` are its own, after those of the fields that it is embedded in.
    """

    def __init__(self, table: Table, record: TableRecord) -> None:
        self.table = table
        self.record = record
        self.recorded = record.fields or initial_fields(table, has_rows=True, indexes=record.indexes)
        self.field_pairs: list[tuple[DeclaredField, StoredField]] = []  # each field of the model, and its stored form
        self.displaced: list[RemovedField] = []  # removed fields whose names the model gives to others
        declared = declared_fields(table)
        self._model_names = {field.names for field in declared}
        self._stored_names: dict[Names, Names] = {(): ()}  # by the model's names
        self._by_names = {field.names: field for field in self.recorded}
        self._ambiguous_field: DeclaredField | None = None  # one that could be either of two recorded fields

        added: dict[Names, StoredField] = {}
        for field in declared:
            parent = self._stored_names.get(field.names[:-1])
            if parent is None:
                continue
            stored = self._counterpart(field, parent)
            if stored is None:  # an embedded model that is new itself has had all its fields from the start
                stored = as_stored_field(field, (*parent, field.names[-1]), sparse=parent not in added)
                added[stored.names] = stored
            self._stored_names[field.names] = stored.names
            self.field_pairs.append((field, stored))
        self.fields = (*self.recorded, *added.values())
        self.declared = {stored.names: field for field, stored in self.field_pairs}  # by the record's names
        self.missing_from_some_rows = [(field, stored) for field, stored in self.field_pairs if stored.may_lack]
        self._reused = self._fields_with_reused_names()
        self.displaced += self._reused

    def _fields_with_reused_names(self) -> list[RemovedField]:
        """List the former fields whose names the model gives to what may be new ones, which would read the old values.

        A former field is one that a migration has marked as removed, or as left out of its model. One that was only
        left out is listed if the model declares it in a new way, as with another default.
        """
        reused = []
        for field, stored in self.field_pairs:
            if reused_names.reuses_name(field, stored):
                reused.append(RemovedField(stored))
            reused += [RemovedField(stored, name) for name in reused_names.reused_inner_fields(field, stored)]
        return reused

    def _counterpart(self, field: DeclaredField, parent: Names) -> StoredField | None:
        """Find the recorded field that a model's field is, by its name or an earlier one. Note any ambiguity."""
        name = field.names[-1]

        def is_used_by_model(other_name: str) -> bool:
            return (*field.names[:-1], other_name) in self._model_names

        # A model field's `was` is the old name that it declares.
        namesake = self._by_names.get((*parent, name))
        if namesake:
            claims_another = (
                field.was and field.was not in namesake.earlier_names and (*parent, field.was) in self._by_names
            )
            if claims_another:
                self._ambiguous_field = field
                self.displaced.append(RemovedField(namesake))
            return namesake

        for stored in self.recorded:  # the table's field was renamed after this model was written
            if stored.names[:-1] == parent and name in stored.earlier_names:
                if not is_used_by_model(stored.names[-1]):
                    return stored
                if stored.rename_stage:  # that renaming is unfinished
                    self._ambiguous_field = field

        for old_name in (field.was, *field.aliases):  # the model's field is renamed, and the table's not yet
            if old_name and (*parent, old_name) in self._by_names:
                if not is_used_by_model(old_name):
                    return self._by_names[(*parent, old_name)]
                if old_name == field.was:
                    self._ambiguous_field = field
        return None

    @property
    def renamed(self) -> list[tuple[DeclaredField, StoredField]]:
        """List the fields that the model gives a name which they are yet to get in the table."""
        found = []
        for field, stored in self.field_pairs:
            model_name, stored_name = field.names[-1], stored.names[-1]
            model_is_older = model_name in stored.earlier_names and field.was != stored_name
            if model_name != stored_name and not model_is_older:
                found.append((field, stored))
        return found

    @property
    def retyped(self) -> list[tuple[DeclaredField, StoredField]]:
        """List the fields whose type differs between the model and the table, or is being changed."""
        return [
            (field, stored)
            for field, stored in self.field_pairs
            if field.type != stored.type or stored.changing_to_type
        ]

    @property
    def unfilled(self) -> list[tuple[DeclaredField, StoredField]]:
        """List the fields that some rows may lack, where the model would not read them as the record's default."""
        return [
            (field, stored)
            for field, stored in self.missing_from_some_rows
            if stored.is_being_filled or field.computed or not same_default(field, stored)
        ]

    @property
    def narrowed(self) -> list[tuple[DeclaredField, StoredField]]:
        """List the fields in which rows might hold a value of the right type that the model refuses."""
        # A `domain` is the set of values that a field allows, which older formats do not record.
        if self.record.format < FORMAT:
            return []
        return [
            (field, stored)
            for field, stored in self.field_pairs
            if stored.is_being_checked or not stored.domain or domains.narrows(stored.domain, field.domain)
        ]

    @property
    def removed(self) -> list[StoredField]:
        """Return the fields that the model lacks, without those that are embedded in one of them."""
        return [
            stored for stored in self.recorded if stored.names not in self.declared and self._writes_parent_of(stored)
        ]

    @property
    def lacked(self) -> list[RemovedField]:
        """Return the record's fields that the model lacks, also those of the models in its dicts and unions."""
        return [RemovedField(stored) for stored in self.removed] + [
            RemovedField(stored, inner.name)
            for field, stored in self.field_pairs
            for inner in reused_names.lacked_inner_fields(field, stored)
        ]

    @property
    def added(self) -> list[str]:
        """Name the model's fields that the record lacks, also those of the models in dicts and unions."""
        found = [str(field) for field, stored in self.field_pairs if stored.names not in self._by_names]
        return found + [
            f"{field}.{name}"
            for field, stored in self.field_pairs
            for name in reused_names.added_inner_fields(field, stored)
        ]

    @property
    def required_but_lacked(self) -> list[StoredField]:
        """Return the fields that the model lacks, and that another program cannot do without."""
        return [stored for stored in self.removed if stored.required or was_required_in_format_2(stored)]

    @property
    def has_same_shape(self) -> bool:
        """Tell whether the model and the table place rows alike, though their names for the key may differ."""
        return self.stored_shape(self.table.shape) == self.stored_shape(self.record.shape)

    def stored_shape(self, shape: Shape) -> Shape:
        """Return the shape under the record's names for its fields."""
        partition_by = shape.partition_by and self.stored_path(shape.partition_by)
        return replace(shape, key=self.stored_path(shape.key), partition_by=partition_by)

    def usable(self, items: Iterable[IndexOrRule]) -> tuple[IndexOrRule, ...]:
        """Return those of the model's indexes or constraints that the table can have before it is migrated."""
        return tuple(item for item in items if self.stored(item) == item and matches_fields(item, self.fields))

    def stored(self, item: IndexOrRule) -> IndexOrRule:
        """Return an index or a constraint, the model's or one from before a renaming, under the record's names."""
        return replace(item, paths=tuple(map(self.stored_path, item.paths)))

    def stored_path(self, path: Path) -> Path:
        """Return the path under the record's names for its fields."""
        # The steps of a composite path are several top-level fields, not a way into one field.
        if path.composite:
            return replace(path, steps=tuple(self._names_in_record((name,))[0] for name in path.steps))
        renamed = iter(self._names_in_record(path.names))
        return replace(path, steps=tuple(step if step == EACH else next(renamed) for step in path.steps))

    def _names_in_record(self, names: Names) -> Names:
        """Translate the model's names for a field, or those from before an unfinished renaming, to the record's."""
        if names in self._stored_names:
            return self._stored_names[names]
        being_renamed = [field for field in self.recorded if field.rename_stage]
        current: Names = ()
        for name in names:
            current = (*current, name)
            for field in being_renamed:
                if (*field.names[:-1], field.earlier_names[-1]) == current:
                    current = field.names
                    break
        return current

    def role(self, item: Index | Rule) -> tuple[object, ...]:
        """Return what stays the same when an index or a constraint is only redefined, as for a wider type."""
        # `fold` is set where text is compared without regard to case.
        fields = [(self.stored_path(path).names, bool(path.fold), path.equals) for path in item.paths]
        if isinstance(item, Rule):
            return (item.kind, item.parent, *fields)
        return (item.form, item.options if item.form in ("compound", "rollup") else "", *fields)

    def rules_missing_from(self, recorded: Iterable[Rule]) -> list[Rule]:
        """List the model's constraints that none of the recorded ones enforces."""
        enforced = {(self.role(rule), rule.on_delete) for rule in recorded}
        return [rule for rule in self.table.rules if (self.role(rule), rule.on_delete) not in enforced]

    # What the record must learn

    def fields_to_record(self, writing: bool) -> Fields:
        """Return the fields as the record must list them before this model reads, or writes."""
        fields = tuple(map(self._after_writes, self.fields)) if writing else self.fields
        declared = self.declared
        used = [as_used_by(declared[stored.names], stored) if stored.names in declared else stored for stored in fields]
        return in_format(tuple(used), self.record.format)

    def _after_writes(self, stored: StoredField) -> StoredField:
        """Describe a stored field as it will be once this model has written rows."""
        field = self.declared.get(stored.names)
        if field is None:
            is_left_out = self._writes_parent_of(stored) and stored.required != "enforced"
            return replace(stored, missing_from_some_rows=True) if is_left_out else stored
        items: tuple[Index | Rule, ...] = (*self.record.indexes, *self.record.rules)
        is_indexed = any(reads_field(item, stored) for item in items)
        type_is_fixed = is_indexed or stored.changing_to_type or stored.was_retyped_by_rewrite
        takes_wider_type = not type_is_fixed and holds_whole_numbers(field.type, stored.type)
        return replace(
            stored,
            type=field.type if takes_wider_type else stored.type,
            has_custom_serializer=stored.has_custom_serializer or field.has_custom_serializer,
            domain=domain_after_writes(field, stored),
        )

    def _writes_parent_of(self, stored: StoredField) -> bool:
        """Tell whether the model writes the object that holds a field: the row, or an embedded model that it has."""
        return len(stored.names) == 1 or stored.names[:-1] in self.declared

    # What is refused

    def refusal(self, writing: bool) -> str | None:
        """Return why the model may not read, or write, and how to settle that. Return None if it may."""
        reason = self.name_refusal()
        if reason:
            return reason
        if self.record.fields:  # a table of format 1 does not say enough to refuse by, and its programs must go on
            for field, stored in self.retyped:
                reason = self._type_refusal(field, stored, writing)
                if reason:
                    return f"{self.table.name}.{field} is {field.type}, {reason}"
        return self._write_refusal() if writing else None

    def name_refusal(self) -> str | None:
        """Return the message for a field that could be either of two in the table, or None if there is none."""
        if self._reused:
            stored, inner = self._reused[0]
            field = f"{self.declared[stored.names]}.{inner}".removesuffix(".")
            return (
                f"{self.table.name}.{field} has the name of a field that a migration found to be removed, and rows of "
                f"the table at {self.record.prefix}* may still hold its values. For a new field, take them out with "
                "rlj_om.rewrite() and a model that lacks it, or run rlj_om.migrate() if no row has one. To have them "
                f"back, declare Field(was={inner.rpartition('.')[2] or stored.names[-1]!r}). Update this program if "
                "its models are the older ones."
            )
        if not self._ambiguous_field:
            return None
        return (
            f"{self.table.name}.{self._ambiguous_field} cannot be told from another field "
            f"of the table at {self.record.prefix}* "
            "that has, or had, its name or the one in its `was`. Finish any renaming with rlj_om.migrate() before "
            "the old name is used again; to merge two fields, remove `was` and use rlj_om.rewrite(). If the other "
            "field has been removed, take its values out of the rows with rlj_om.rewrite() and a model that lacks it."
        )

    def _type_refusal(self, field: DeclaredField, stored: StoredField, writing: bool) -> str | None:
        """Return the end of the message that refuses a field for its type, or None if the type will do."""
        can_read = all(
            held == field.type or widens(held, field.type) or holds_whole_numbers(held, field.type)
            for held in (stored.type, stored.changing_to_type or stored.type)
        )
        if stored.changing_to_type:
            can_write = not self.record.unfinished_rewrite_id and field.type == stored.changing_to_type
            if can_read and (can_write or not writing):
                return None
            job = "rewrite()" if self.record.unfinished_rewrite_id else "migrate()"
            return (
                f"and the table at {self.record.prefix}* is being changed from {stored.type} to "
                f"{stored.changing_to_type}. Wait for rlj_om.{job}, or run it again if it was stopped."
            )
        would_write_wider_values = writing and widens(stored.type, field.type)
        if can_read and not would_write_wider_values:
            return None
        job = "migrate()" if can_read else f"rewrite({self.table.name}, function)"
        return f"but the table at {self.record.prefix}* holds {stored.type}. Run rlj_om.{job}, {_OR_UPDATE_PROGRAM}"

    def _write_refusal(self) -> str | None:
        """Return why the model may not write: a new name, a new constraint, or an indexed field that it lacks."""
        name, place = self.table.name, f"the table at {self.record.prefix}*"
        is_format_1 = not self.record.fields
        if is_format_1 and self.renamed:
            field, _ = self.renamed[0]
            return f"{name}.{field} has another name in {place}. Run rlj_om.migrate()."

        rules = self.table.rules if is_format_1 else self.rules_missing_from(self.record.rules)
        for rule in rules:
            if rule not in self.record.rules:
                return (
                    f"{name} declares {rule}, which {place} does not have. Run rlj_om.migrate(), {_OR_UPDATE_PROGRAM}"
                )

        for stored in self.record.fields:
            is_left_out = stored.names not in self.declared and self._writes_parent_of(stored)
            if not is_left_out:
                continue
            for index in map(self.stored, self.record.indexes):
                if reads_field(index, stored) and (stored.made_by_validators or misses_older_rows(index, self.fields)):
                    return (
                        f"{name} lacks {stored}, and the {index} would not find its new rows. "
                        f"Run rlj_om.migrate(drop=True), {_OR_UPDATE_PROGRAM}"
                    )
        return None
