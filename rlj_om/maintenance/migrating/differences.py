"""Works out how a model differs from its table, and the records that lead from the one to the other.

A table's record is its stored schema: its fields, its indexes, its `rules` (constraints) and the state of any job.
A pair `(field, stored)` is one field, as the model declares it and as the record has it. A field's `names` are its path
from the row, and its `domain` is the set of values that it allows. A pass is one walk over all the rows, which stores
again each one that has to change. `drop` says that no older program is running, so what only they use may be removed.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Literal, TypeVar

from msgspec.structs import replace

from rlj_om.backends.choice import indexes_for, optional_indexes
from rlj_om.backends.store import Store
from rlj_om.errors import SchemaError
from rlj_om.maintenance.steps.jobs import refuse_converting
from rlj_om.schema.evolution import reused_names
from rlj_om.schema.evolution.fit import IndexOrRule, RemovedField, SchemaComparison
from rlj_om.schema.evolution.indexed_fields import matches_fields, misses_older_rows, reads_field
from rlj_om.schema.evolution.recorded_fields import as_used_by, in_format, replaced_inner_defaults, same_default
from rlj_om.schema.evolution.stored_fields import DeclaredField, conversion, widens
from rlj_om.schema.records import domains
from rlj_om.schema.records.record import FORMAT, Fields, Index, Names, Rule, StoredField, TableRecord
from rlj_om.schema.records.text_entries import is_full_text
from rlj_om.schema.tables.table import Table

T = TypeVar("T")

_FORMAT_OF_0_2 = 2  # the stored format of rlj-om 0.2.0
_INDEX_FORMS_OF_0_2 = ("order", "compound", "rollup", "words", "interval", "bucket", "search", "vector")


def without(items: Iterable[T], others: Iterable[T]) -> tuple[T, ...]:
    """Return the items that are not among `others`, in their order."""
    unwanted = set(others)
    return tuple(item for item in items if item not in unwanted)


def changes_to_remove(record: TableRecord, indexes: Sequence[Index] = (), rules: Sequence[Rule] = ()) -> dict[str, Any]:
    """Return the changes to a record that take these indexes and constraints out of it."""
    return {
        "indexes": without(record.indexes, indexes),
        "indexes_being_built": without(record.indexes_being_built, indexes),
        "dropped_indexes": (*record.dropped_indexes, *indexes),
        "rules": without(record.rules, rules),
        "unproven_rules": without(record.unproven_rules, rules),
    }


def _needs_new_values(field: DeclaredField, stored: StoredField) -> bool:
    """Return whether the rows must be rewritten to have the field's type."""
    # Some wider types, which have no `conversion`, can read the old values as they are.
    changed = field.type != stored.type
    return bool(
        stored.changing_to_type
        or (changed and (conversion(stored.type, field.type) or not widens(stored.type, field.type)))
    )


def _with_domain(field: DeclaredField, stored: StoredField) -> StoredField:
    """Return the stored field with the model's allowed values. Values thereby taken out of use may not come back."""
    # `lost_values(a, b)` lists what the domain `a` allows and `b` does not. A field that a migration narrowed can be
    # widened only by a migration. With `replaces_none`, a stored None is read as the model's default.
    old, new = stored.domain or field.domain, field.domain
    if domains.lost_values(old, new):
        replaces_none = (stored.replaces_none or old.nullable) and not (new.nullable or field.required)
        return replace(stored, domain=new, was_narrowed_by_migration=True, replaces_none=replaces_none)
    if domains.lost_values(new, old) or (stored.replaces_none and new.nullable):
        return replace(
            stored, domain=new, was_narrowed_by_migration=False, replaces_none=stored.replaces_none and not new.nullable
        )
    return replace(stored, domain=new)


class Differences:
    """A comparison of a model with its table's record, from which a migration chooses its next step.

    `indexes` and `rules` are what the table should end up with. `converted` pairs the declared and the stored form of
    each field whose values must be rewritten. `has_foreign_rows` says whether another library has rows in the table.
    """

    def __init__(self, table: Table, store: Store, drop: bool, has_foreign_rows: bool) -> None:
        self.table = table
        self.store = store
        self.record = record = store.record
        self.comparison = comparison = SchemaComparison(table, record)
        self.drop = drop
        self.has_foreign_rows = has_foreign_rows
        self.keeps_format = record.format == _FORMAT_OF_0_2 and not drop  # since that version may still be running
        self.rules = self._wanted(table.rules, record.rules)
        declared = indexes_for(table, record.backend)
        if self.keeps_format:  # queries give the same answers without the indexes that have to wait
            declared = tuple(index for index in declared if index.form in _INDEX_FORMS_OF_0_2)
            declared = without(declared, without(optional_indexes(table, record.backend), record.indexes))
        self.indexes = self._wanted(declared, record.indexes)
        if not has_foreign_rows:
            self.indexes = without(self.indexes, store.deferrable_indexes(self.indexes, self.rules))
        # The text in a hash is read by its recorded type, so a union needs each value to say what it is.
        self.converted = [
            (field, stored)
            for field, stored in comparison.retyped
            if _needs_new_values(field, stored) or (record.shape.hashes and field.type == "any")
        ]

    @property
    def raises_format(self) -> bool:
        """Tell whether the migration is to give the table the current stored format, which older versions refuse."""
        return self.record.format < FORMAT and (self.needs_current_format or not self.keeps_format)

    @property
    def needs_current_format(self) -> bool:
        """Tell whether the model asks for a feed, a constraint or a renaming that an older format cannot record."""
        shape = self.record.shape
        placement = Index("order", tuple(filter(None, (shape.key, shape.partition_by))))
        renames_key = any(reads_field(placement, stored) for _, stored in self.comparison.renamed)
        # A path has `equals` in a conditional unique constraint, and is composite in a foreign key of several fields.
        has_newer_rule = any(path.equals or path.composite for rule in self.rules for path in rule.paths)
        return bool(self.table.feed or renames_key or has_newer_rule)

    @cached_property
    def new_items_without_default(self) -> list[Index | Rule]:
        """Return the new indexes and constraints that do not know a default, as when a factory makes it."""
        record = self.record
        new: list[Index | Rule] = [*without(self.indexes, record.indexes), *without(self.rules, record.rules)]
        return [item for item in new if misses_older_rows(item, self.comparison.fields)]

    @cached_property
    def unfilled(self) -> list[tuple[DeclaredField, StoredField]]:
        """Return the fields that must be written into the rows that lack them."""
        return [
            (field, stored)
            for field, stored in self.comparison.missing_from_some_rows
            if (field, stored) in self.comparison.unfilled
            or any(reads_field(item, stored) for item in self.new_items_without_default)
        ]

    @cached_property
    def with_new_inner_defaults(self) -> list[DeclaredField]:
        """Return the fields in whose dicts and unions the old defaults are to be stored, so that new ones can apply.

        That waits until no older program can leave a value out. A feed's old entries rely on the old defaults for good.
        """
        pairs = self.comparison.field_pairs if self.drop and not self.record.feed_lifetime_ms else []
        return [field for field, stored in pairs if replaced_inner_defaults(field, stored)]

    @cached_property
    def newly_removed(self) -> list[RemovedField]:
        """Return the fields that are to be marked as removed, so that no later field reads their values."""
        return [field for field in self.comparison.lacked if self.drop and not field.marks.is_removed]

    def _wanted(self, declared: tuple[IndexOrRule, ...], recorded: tuple[IndexOrRule, ...]) -> tuple[IndexOrRule, ...]:
        """Return the indexes or constraints that the table should have.

        One that the model lacks stays unless `drop` is set, as it may be a newer program's.
        """
        # Two items have the same role if one only redefines the other, as for a renamed or widened field.
        roles = set(map(self.comparison.role, declared))
        kept = [item for item in recorded if not self.drop and self.comparison.role(item) not in roles]
        kept = [item for item in kept if not self._is_superseded(item, declared)]
        return tuple(dict.fromkeys([self.comparison.stored(item) for item in declared] + kept))

    def _is_superseded(self, item: Index | Rule, declared: Iterable[Index | Rule]) -> bool:
        """Tell whether an index is an earlier full-text index, all of whose fields are in the model's own."""
        if not (isinstance(item, Index) and is_full_text(item)):
            return False
        own = [index for index in declared if isinstance(index, Index) and index.form == "text"]
        searched = {self.comparison.stored_path(path).names for index in own for path in index.paths}
        return all(self.comparison.stored_path(path).names in searched for path in item.paths)

    def refuse_impossible(self, job: str) -> None:
        """Raise SchemaError if the table cannot be changed to this model. `job` names the user's call."""
        table, record, comparison = self.table, self.record, self.comparison
        refuse_converting(self.store)
        if reason := comparison.name_refusal():
            raise SchemaError(reason)
        for stored in without(comparison.fields, (stored for _, stored in comparison.field_pairs)):
            if stored.changing_to_type or stored.rename_stage:  # a change of its type, or of its name, is under way
                raise SchemaError(
                    f"A change of {table.name}.{stored}, which this model lacks, is unfinished. "
                    "Finish it with the model that began it."
                )
        declared = {*map(comparison.role, indexes_for(table, record.backend)), *map(comparison.role, table.rules)}
        changing = [stored for _, stored in (*comparison.retyped, *comparison.renamed)]
        items: tuple[Index | Rule, ...] = () if self.drop else (*record.indexes, *record.rules)
        for item in items:
            if self._is_superseded(item, self.indexes):
                continue
            moved = any(comparison.stored_path(path) != path for path in item.paths)
            if comparison.role(item) not in declared and (
                moved or any(reads_field(item, stored) for stored in changing)
            ):
                raise SchemaError(
                    f"The table of {table.name} has the {item}, which the model lacks, and that field is to change. "
                    f"Declare it, or call rlj_om.{job}() with drop=True."
                )

    @property
    def has_row_work(self) -> bool:
        """Return whether the migration has to pass over the rows."""
        return bool(
            self.converted
            or self.comparison.renamed
            or self.unfilled
            or self.with_new_inner_defaults
            or self.comparison.narrowed
            or self.record.row_pass_id
        )

    def fields_during_pass(self, rewriting: bool = False) -> Fields:
        """Return the fields to record while the rows are being brought up to date.

        A rewrite leaves renaming until it is done.
        """
        comparison = self.comparison
        retyped = comparison.retyped if rewriting else self.converted
        to_fill = comparison.field_pairs if rewriting else self.unfilled
        renamed = [] if rewriting else comparison.renamed
        # Each of these is keyed by the field's present path.
        new_types = {stored.names: field.type for field, stored in retyped}
        filled = {stored.names for _, stored in to_fill if stored.may_lack}
        new_names = {stored.names: field.names[-1] for field, stored in renamed if not stored.rename_stage}
        narrowed = {stored.names: field for field, stored in comparison.narrowed}
        removed = comparison.removed if rewriting else []  # the function may leave these out
        new_paths: dict[Names, Names] = {(): ()}  # a field inside a renamed one moves with it
        fields = []
        for field in comparison.fields:
            path = field.names
            if field in removed:
                field = replace(field, required="", missing_from_some_rows=True)
            if path in narrowed:
                field = replace(_with_domain(narrowed[path], field), is_being_checked=True)
            new_paths[path] = (*new_paths[path[:-1]], new_names.get(path, path[-1]))
            field = replace(field, names=new_paths[path], changing_to_type=new_types.get(path, ""))
            field = replace(
                field, missing_from_some_rows=field.may_lack and path not in filled, is_being_filled=path in filled
            )
            if path in new_names:
                field = replace(
                    field,
                    earlier_names=(*without(field.earlier_names, [new_names[path]]), path[-1]),
                    rename_stage="copying",
                )
            fields.append(field)
        return tuple(fields)

    def without_retyped_indexes(self, fields: Fields) -> dict[str, Any]:
        """Return the changes to the record that drop the indexes and constraints on fields whose type changes."""
        # The change of type may be in the record already, or in the `fields` that are about to be recorded.
        record, changing = self.record, [stored for stored in self.comparison.fields if stored.changing_to_type]
        changing += [old for old, new in zip(self.comparison.fields, fields, strict=True) if new.changing_to_type]
        indexes = [
            index for index in record.indexes if any(reads_field(self.comparison.stored(index), s) for s in changing)
        ]
        rules = [rule for rule in record.rules if any(reads_field(self.comparison.stored(rule), s) for s in changing)]
        return changes_to_remove(record, indexes, rules)

    def fields_after_pass(self, derived: set[Names]) -> Fields:
        """Return the fields to record once every row has been brought up to date."""
        # Each pass takes a renaming to its next stage. `derived` has the fields that validators made.
        following = {"copying": "copied", "clearing": ""}
        fields = []
        for field in self.comparison.fields:
            changes = {
                "is_being_filled": False,
                "changing_to_type": "",
                "rename_stage": following.get(field.rename_stage, field.rename_stage),
            }
            changes["is_being_checked"] = field.is_being_checked and field.names not in self.comparison.declared
            if field.changing_to_type:
                # A field's `narrowed` flag means that a rewrite set its type, so only a migration may widen it again.
                # It is unrelated to `fit.narrowed`, which lists the fields whose rows may hold a refused value.
                changes |= {
                    "type": field.changing_to_type,
                    "default": self.comparison.declared[field.names].default,
                    "was_retyped_by_rewrite": True,
                }
            declared = self.comparison.declared.get(field.names)
            if declared and declared in self.with_new_inner_defaults:
                changes["inner_defaults"] = declared.inner_defaults
            fields.append(
                replace(field, made_by_validators=field.made_by_validators or field.names in derived, **changes)
            )
        return tuple(fields)

    def final_fields(self, types: bool = True) -> Fields:
        """Return the fields with the model's types, and with its defaults where no row depends on the old ones.

        Without `types`, each keeps its recorded type, as it must until the indexes have been rebuilt.
        """
        fields = []
        for stored in self.comparison.fields:
            if field := self.comparison.declared.get(stored.names):
                # Rows that lack the field are read as having its recorded default, which must then stay.
                relied_on = stored.may_lack and not (types and same_default(field, stored))
                stored = (
                    stored
                    if relied_on
                    else replace(stored, default=field.default, has_default_factory=field.has_default_factory)
                )
                stored = replace(stored, type=field.type if types else stored.type)
                stored = stored if self.keeps_format else replace(stored, required=self._requirement(field, stored))
                if stored.domain and not domains.narrows(stored.domain, field.domain):
                    stored = _with_domain(field, stored)
                stored = reused_names.kept_by_migration(field, as_used_by(field, stored), self.drop)
            elif stored in self.comparison.removed:
                if self.drop and stored in self.comparison.required_but_lacked:
                    stored = replace(stored, required="", missing_from_some_rows=True)
                stored = reused_names.marked(stored, self.drop)
            fields.append(stored)
        return in_format(tuple(fields), self.record.format)

    def _requirement(self, field: DeclaredField, stored: StoredField) -> Literal["", "declared", "enforced"]:
        """Return how strictly the record should require a field.

        A newly required field is enforced only with `drop`, since until then programs may run that lack it.
        """
        if not field.required:
            return ""
        return "enforced" if stored.required == "enforced" or (self.drop and not stored.may_lack) else "declared"

    def raised_to_current_format(self) -> Fields:
        """Return the fields of a table from an earlier format, as the current one records them.

        Its rows are yet to be compared with the values that the fields allow.
        """
        # Format 1 lists no fields. A `domain` of None says that the values in the rows are not known.
        if not self.record.fields:
            return tuple(replace(field, domain=None) for field in self.comparison.fields)
        required = {
            stored.names for field, stored in self.comparison.field_pairs if field.required and not stored.may_lack
        }
        return tuple(replace(f, required="enforced") if f.names in required else f for f in self.comparison.fields)

    def refuse_disagreeing(self, items: Iterable[Index | Rule]) -> None:
        """Raise SchemaError if a new index or constraint would not agree with the recorded fields."""
        fields = self.final_fields()
        for item in items:
            if not matches_fields(item, fields):
                raise SchemaError(
                    f"The {item} of {self.table.name} cannot be added while a program whose model lacks that field "
                    "is writing rows. Update that program, and migrate again."
                )

    def describe_steps(self) -> list[str]:
        """Describe each step that the migration would take."""
        record, comparison = self.record, self.comparison
        steps = [f"raise the table to format {FORMAT}"] if self.raises_format else []
        steps += [f"change {field} from {stored.type} to {field.type}" for field, stored in comparison.retyped]
        steps += [f"move {stored} to {field}" for field, stored in comparison.renamed]
        steps += [f"move {stored.earlier_names[-1]} to {stored}" for stored in comparison.fields if stored.rename_stage]
        steps += [f"give the older rows their {field}" for field, _ in self.unfilled if record.fields]
        is_unknown = record.has_unverified_fields or any(stored.domain is None for _, stored in comparison.narrowed)
        steps += ["compare the rows with the model"] if is_unknown else []
        steps += [
            f"check that each {field} is one that the model allows" for field, s in comparison.narrowed if s.domain
        ]
        for field, stored in comparison.field_pairs:
            if stored.domain and (gained := domains.lost_values(field.domain, stored.domain)):
                steps.append(f"allow {' and '.join(gained)} in {field}")
        optional = [stored for field, stored in comparison.field_pairs if stored.required and not field.required]
        steps += [
            f"stop requiring {stored}" for stored in (*optional, *comparison.required_but_lacked) if record.fields
        ]
        steps += [f"store the earlier defaults in each {field}" for field in self.with_new_inner_defaults]
        steps += [f"mark {field} as removed" for field in self.newly_removed]
        steps += [
            f"add the {index}" for index in without(self.indexes, without(record.indexes, record.indexes_being_built))
        ]
        steps += [f"add {rule}" for rule in without(self.rules, without(record.rules, record.unproven_rules))]
        steps += [f"drop {rule}" for rule in without(record.rules, self.rules)]
        steps += [f"drop the {index}" for index in (*without(record.indexes, self.indexes), *record.dropped_indexes)]
        return steps
