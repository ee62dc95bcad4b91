"""How a model's fields compare with those in its table's record, and what the model may therefore do."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import TypeVar

from msgspec.structs import replace

from rlj_om.schema.evolution.stored_fields import DeclaredField, declared_fields, holds_whole_numbers, widens
from rlj_om.schema.records import domains
from rlj_om.schema.records.defaults import indexed_default
from rlj_om.schema.records.record import EACH, FORMAT, Domain, Index, Names, Path, Rule, Shape, StoredField, TableRecord
from rlj_om.schema.tables.table import Table

IndexOrRule = TypeVar("IndexOrRule", Index, Rule)
Fields = tuple[StoredField, ...]

_OLDER = "or update this program if its models are the older ones."


def _type_at(path: Path) -> str:
    return f"list[{path.kind}]" if path.steps[-1] == EACH else path.kind


def _reads(path: Path, type_name: str) -> bool:
    """Whether the path takes its field for one of this type. It goes into one list, and sees no kind in another."""
    return _type_at(path) == ("list[any]" if type_name.startswith("list[list[") else type_name)


def _described(field: DeclaredField, names: Names, sparse: bool) -> StoredField:
    return StoredField(
        names, field.type, field.default, field.varies, sparse=sparse, custom=field.custom, domain=field.domain
    )


def initial_fields(table: Table, has_rows: bool, indexes: Iterable[Index] = ()) -> Fields:
    """The fields of a table whose record has none. Of rows that it has, only their `indexes` tell anything."""
    indexed = {path.names: path for index in indexes for path in index.paths if not path.composite}
    stored: dict[Names, Names] = {(): ()}
    fields, declared = [], declared_fields(table)
    own = {field.names for field in declared}
    for field in declared:
        parent, name = stored[field.names[:-1]], field.names[-1]
        aliases = (a for a in field.aliases if (*parent, a) in indexed and (*field.names[:-1], a) not in own)
        was = field.was or next(aliases, None)
        names = stored[field.names] = (*parent, was if was and has_rows else name)
        described = _described(field, names, sparse=has_rows and not field.required)
        if field.required:
            described = replace(described, required="declared" if has_rows else "enforced")
        if was and not has_rows:
            described = replace(described, was=(was,))
        if (path := indexed.get(names)) and not _reads(path, field.type):
            described = replace(described, type=_type_at(path))
        fields.append(described)
    return tuple(fields)


def with_sparse(fields: Fields, lacked: Collection[StoredField]) -> Fields:
    """The fields, once it is known that rows may lack some of them."""
    return tuple(replace(field, sparse=True) if field in lacked else field for field in fields)


def same_default(field: DeclaredField, stored: StoredField) -> bool:
    """Whether the model gives the rows that lack the field the value that they have, if perhaps as a wider number."""
    defaults = (field.default, stored.default)
    if field.type != stored.type and {field.type, stored.type} <= {"int", "float", "decimal"}:
        with suppress(InvalidOperation):
            return len({Decimal(default.strip('"')) for default in defaults}) == 1
    return bool(field.default) and field.default == stored.default


def matches_fields(item: Index | Rule, fields: Fields, defaults: bool = True) -> bool:
    """Whether an index or a constraint reads the stored rows as these fields say that they are."""
    by_names = {field.names: field for field in fields}
    for path in (path for path in item.paths if not path.composite):
        names: Names = ()
        for step, default in zip(path.steps, path.defaults or ("null",) * len(path.steps), strict=True):
            names += (step,) * (step != EACH)
            if (field := by_names.get(names)) is None:
                return False
            if defaults and step != EACH and field.may_lack and default != indexed_default(field):
                return False
        wanted = by_names[names].becoming or by_names[names].type
        if not _reads(path, wanted):
            return False
    return True


def misses_older_rows(item: Index | Rule, fields: Fields) -> bool:
    """Whether it agrees with the fields in all but the value that it gives the rows which lack one."""
    return matches_fields(item, fields, defaults=False) and not matches_fields(item, fields)


def reads_field(item: Index | Rule, field: StoredField) -> bool:
    """Tells whether an index or a constraint reads the field, or one that is embedded in it."""
    read = [(step,) for path in item.paths if path.composite for step in path.steps]
    return any(names[: len(field.names)] == field.names for names in (*read, *(path.names for path in item.paths)))


def _was_required_in_format_2(stored: StoredField) -> bool:
    """Tells whether a field from before format 3 has no default, and no program has yet written without it."""
    return stored.domain is None and not (stored.default or stored.varies or stored.may_lack)


def _domain_after_writes(field: DeclaredField, stored: StoredField) -> Domain | None:
    """Returns what the rows may hold once this model has written some."""
    if stored.domain is None:
        return None
    wider = domains.union(stored.domain, field.domain)
    if not stored.restricted:
        return wider
    nullable = wider.nullable if stored.replaces_none else stored.domain.nullable
    return replace(wider, nullable=nullable, members=stored.domain.members)


class SchemaComparison:
    """A model beside a record. `fields` is the record's, with those that only the model has."""

    def __init__(self, table: Table, record: TableRecord) -> None:
        self.table = table
        self.record = record
        self.recorded = record.fields or initial_fields(table, True, record.indexes)
        self.pairs: list[tuple[DeclaredField, StoredField]] = []
        self._stored: dict[Names, Names] = {(): ()}  # the model's names as the record's
        self._by_names = {field.names: field for field in self.recorded}
        self._clash: DeclaredField | None = None
        self.displaced: list[StoredField] = []  # fields that the model has removed, and whose names it gives to others
        declared = declared_fields(table)
        self._own = {field.names for field in declared}
        added: dict[Names, StoredField] = {}
        for field in declared:
            if (parent := self._stored.get(field.names[:-1])) is None:
                continue
            stored = self._counterpart(field, parent)
            if stored is None:  # an embedded model that is new itself has had all its fields from the start
                stored = _described(field, (*parent, field.names[-1]), sparse=parent not in added)
                added[stored.names] = stored
            self._stored[field.names] = stored.names
            self.pairs.append((field, stored))
        self.fields = (*self.recorded, *added.values())
        self.declared = {stored.names: field for field, stored in self.pairs}  # by the record's names
        self.lacked = [(field, stored) for field, stored in self.pairs if stored.may_lack]

    def _counterpart(self, field: DeclaredField, parent: Names) -> StoredField | None:
        name = field.names[-1]

        def is_free(other: str) -> bool:
            return (*field.names[:-1], other) not in self._own

        if same := self._by_names.get((*parent, name)):
            if field.was and field.was not in same.was and (*parent, field.was) in self._by_names:
                self._clash = field
                self.displaced.append(same)
            return same
        for stored in self.recorded:  # it was renamed after this model was written
            if stored.names[:-1] == parent and name in stored.was:
                if is_free(stored.names[-1]):
                    return stored
                self._clash = field if stored.moving else self._clash
        for earlier in (field.was, *field.aliases):
            if earlier and (found := self._by_names.get((*parent, earlier))):
                if is_free(earlier):
                    return found
                self._clash = field if earlier == field.was else self._clash
        return None

    @property
    def renamed(self) -> list[tuple[DeclaredField, StoredField]]:
        """The fields that the model gives a name which they are yet to get in the table."""
        unlike = [(field, stored) for field, stored in self.pairs if field.names[-1] != stored.names[-1]]
        return [(f, s) for f, s in unlike if f.was == s.names[-1] or f.names[-1] not in s.was]

    @property
    def retyped(self) -> list[tuple[DeclaredField, StoredField]]:
        return [(field, stored) for field, stored in self.pairs if field.type != stored.type or stored.becoming]

    @property
    def unfilled(self) -> list[tuple[DeclaredField, StoredField]]:
        """The fields that some rows may lack, where the model would not read them as the record's default."""
        return [(f, s) for f, s in self.lacked if s.filling or f.computed or not same_default(f, s)]

    @property
    def narrowed(self) -> list[tuple[DeclaredField, StoredField]]:
        """The fields in which rows might hold a value of the right type that the model refuses."""
        if self.record.format < FORMAT:
            return []
        return [(f, s) for f, s in self.pairs if s.checking or not s.domain or domains.narrows(s.domain, f.domain)]

    @property
    def removed(self) -> list[StoredField]:
        """The fields that the model lacks, without those that are embedded in one of them."""
        return [stored for stored in self.recorded if stored.names not in self.declared and self._writes_into(stored)]

    @property
    def required_but_lacked(self) -> list[StoredField]:
        """The fields that the model lacks, and that another program cannot do without."""
        return [stored for stored in self.removed if stored.required or _was_required_in_format_2(stored)]

    @property
    def has_same_shape(self) -> bool:
        """Whether the model and the table place rows alike, though they may have other names for the key's fields."""
        return self.stored_shape(self.table.shape) == self.stored_shape(self.record.shape)

    def stored_shape(self, shape: Shape) -> Shape:
        """Returns the shape under the record's names for its fields."""
        partition_by = shape.partition_by and self.stored_path(shape.partition_by)
        return replace(shape, key=self.stored_path(shape.key), partition_by=partition_by)

    def usable(self, items: Iterable[IndexOrRule]) -> tuple[IndexOrRule, ...]:
        """Those of the model's indexes or constraints that the table can have before it is migrated."""
        return tuple(item for item in items if self.stored(item) == item and matches_fields(item, self.fields))

    def stored(self, item: IndexOrRule) -> IndexOrRule:
        """An index or a constraint of the model's, or one from before a renaming, under the record's names."""
        return replace(item, paths=tuple(map(self.stored_path, item.paths)))

    def stored_path(self, path: Path) -> Path:
        names = path.names
        if path.composite:
            return replace(path, steps=tuple((self._stored.get((n,)) or self._current((n,)))[0] for n in path.steps))
        found = self._stored.get(names) or self._current(names)
        renamed = iter(found)
        return replace(path, steps=tuple(step if step == EACH else next(renamed) for step in path.steps))

    def _current(self, names: Names) -> Names:
        current: Names = ()
        for name in names:
            moved = (f.names for f in self.recorded if f.moving and (*f.names[:-1], f.was[-1]) == (*current, name))
            current = next(moved, (*current, name))
        return current

    def role(self, item: Index | Rule) -> tuple[object, ...]:
        """What stays the same when an index or a constraint is only redefined, as for a wider type."""
        fields = [(self.stored_path(path).names, bool(path.fold)) for path in item.paths]
        if isinstance(item, Rule):
            return (item.kind, item.parent, *fields)
        return (item.form, item.options if item.form in ("compound", "rollup") else "", *fields)

    def rules_missing_from(self, recorded: Iterable[Rule]) -> list[Rule]:
        """The model's constraints that none of these enforces."""
        enforced = {(self.role(rule), rule.on_delete) for rule in recorded}
        return [rule for rule in self.table.rules if (self.role(rule), rule.on_delete) not in enforced]

    # What the record must learn

    def fields_to_record(self, writing: bool) -> Fields:
        """The fields as they must be recorded before this model reads, or writes."""
        noted = []
        for stored in self.fields:
            field = self.declared.get(stored.names)
            if field is None:
                if writing and self._writes_into(stored) and stored.required != "enforced":
                    stored = replace(stored, sparse=True)
            elif writing:
                unindexed = not any(reads_field(item, stored) for item in self._items())
                free = (
                    unindexed
                    and not (stored.becoming or stored.narrowed)
                    and holds_whole_numbers(field.type, stored.type)
                )
                stored = replace(stored, type=field.type if free else stored.type, custom=stored.custom or field.custom)
                stored = replace(stored, domain=_domain_after_writes(field, stored))
            noted.append(stored if self.record.format == FORMAT else replace(stored, domain=None))
        return tuple(noted)

    def _writes_into(self, stored: StoredField) -> bool:
        return len(stored.names) == 1 or stored.names[:-1] in self.declared

    def _items(self) -> tuple[Index | Rule, ...]:
        return (*self.record.indexes, *self.record.rules)

    # What is refused

    def refusal(self, writing: bool) -> str | None:
        """Why the model may not read, or write, and what settles that."""
        if reason := self.name_refusal():
            return reason
        # A table of format 1 does not say enough to refuse by, and its programs must go on.
        for field, stored in self.retyped if self.record.fields else ():
            if reason := self._type_refusal(field, stored, writing):
                return f"{self.table.name}.{field} is {field.type}, {reason}"
        return self._write_refusal() if writing else None

    def name_refusal(self) -> str | None:
        if not self._clash:
            return None
        return (
            f"{self.table.name}.{self._clash} cannot be told from another field of the table at {self.record.prefix}* "
            "that has, or had, its name or the one in its `was`. Finish any renaming with rlj_om.migrate() before "
            "the old name is used again; to merge two fields, remove `was` and use rlj_om.rewrite(). If the other "
            "field has been removed, take its values out of the rows with rlj_om.rewrite() and a model that lacks it."
        )

    def _type_refusal(self, field: DeclaredField, stored: StoredField, writing: bool) -> str | None:
        types = [stored.type, stored.becoming or stored.type]
        reads = all(t == field.type or widens(t, field.type) or holds_whole_numbers(t, field.type) for t in types)
        if stored.becoming:
            if reads and not (writing and (self.record.rewriting or field.type != stored.becoming)):
                return None
            job = "rewrite()" if self.record.rewriting else "migrate()"
            return (
                f"and the table at {self.record.prefix}* is being changed from {stored.type} to {stored.becoming}. "
                f"Wait for rlj_om.{job}, or run it again if it was stopped."
            )
        if reads and (not writing or not widens(stored.type, field.type)):
            return None
        job = "migrate()" if reads else f"rewrite({self.table.name}, function)"
        return f"but the table at {self.record.prefix}* holds {stored.type}. Run rlj_om.{job}, {_OLDER}"

    def _write_refusal(self) -> str | None:
        name, place = self.table.name, f"the table at {self.record.prefix}*"
        if self.renamed and not self.record.fields:
            return f"{name}.{self.renamed[0][0]} has another name in {place}. Run rlj_om.migrate()."
        for rule in self.rules_missing_from(self.record.rules) if self.record.fields else self.table.rules:
            if rule not in self.record.rules:
                return f"{name} declares {rule}, which {place} does not have. Run rlj_om.migrate(), {_OLDER}"
        for stored in self.record.fields:
            if stored.names in self.declared or not self._writes_into(stored):
                continue
            for item in (self.stored(item) for item in self.record.indexes):
                if reads_field(item, stored) and (stored.derived or misses_older_rows(item, self.fields)):
                    return (
                        f"{name} lacks {'.'.join(stored.names)}, and the {item} would not find its new rows. "
                        f"Run rlj_om.migrate(drop=True), {_OLDER}"
                    )
        return None
