"""What a migration has to do: a model's differences from its table, and the records that lead from one to the other."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, TypeVar

from msgspec.structs import replace

from rlj_om.backends.choice import indexes_for
from rlj_om.backends.store import Store
from rlj_om.errors import SchemaError
from rlj_om.maintenance.jobs import refuse_converting
from rlj_om.schema.fit import Fields, Fit, Part, agrees, covers, misses_older_rows, same_default
from rlj_om.schema.record import FORMAT, Index, Names, Rule, StoredField, TableRecord
from rlj_om.schema.stored_fields import DeclaredField, conversion, widens
from rlj_om.schema.table import Table

T = TypeVar("T")


def without(items: Iterable[T], others: Iterable[T]) -> tuple[T, ...]:
    unwanted = set(others)
    return tuple(item for item in items if item not in unwanted)


def removing(record: TableRecord, indexes: Sequence[Index] = (), rules: Sequence[Rule] = ()) -> dict[str, Any]:
    """The changes to a record that take these out of it."""
    return {
        "indexes": without(record.indexes, indexes),
        "building": without(record.building, indexes),
        "dropped": (*record.dropped, *indexes),
        "rules": without(record.rules, rules),
        "unproven": without(record.unproven, rules),
    }


def _needs_new_values(field: DeclaredField, stored: StoredField) -> bool:
    """Whether the rows must be rewritten to have the field's type."""
    changed = field.type != stored.type
    return bool(
        stored.becoming or (changed and (conversion(stored.type, field.type) or not widens(stored.type, field.type)))
    )


class Differences:
    def __init__(self, table: Table, store: Store, drop: bool, others_write: bool) -> None:
        self.table = table
        self.store = store
        self.record = record = store.record
        self.fit = fit = Fit(table, record)
        self.drop = drop
        self.rules = self._wanted(table.rules, record.rules)
        self.indexes = self._wanted(indexes_for(table, record.backend), record.indexes)
        if not others_write:
            self.indexes = without(self.indexes, store.deferrable(self.indexes, self.rules))
        # The text in a hash is read by its recorded type, so a union needs each value to say what it is.
        self.converted = [
            (field, stored)
            for field, stored in fit.retyped
            if _needs_new_values(field, stored) or (record.shape.hashes and field.type == "any")
        ]

    @cached_property
    def unfilled(self) -> list[tuple[DeclaredField, StoredField]]:
        """The fields to write into the rows that lack them. A new index knows no default that a factory makes."""
        fit, record = self.fit, self.record
        new: list[Index | Rule] = [*without(self.indexes, record.indexes), *without(self.rules, record.rules)]
        blind, unfilled = [item for item in new if misses_older_rows(item, fit.fields)], fit.unfilled
        return [pair for pair in fit.lacked if pair in unfilled or any(covers(item, pair[1]) for item in blind)]

    def _wanted(self, declared: tuple[Part, ...], recorded: tuple[Part, ...]) -> tuple[Part, ...]:
        """What the model lacks stays unless `drop`, as it may be a newer program's."""
        roles = set(map(self.fit.role, declared))
        kept = [item for item in recorded if not self.drop and self.fit.role(item) not in roles]
        return tuple(dict.fromkeys([self.fit.stored(item) for item in declared] + kept))

    def refuse_impossible(self, job: str) -> None:
        table, record, fit = self.table, self.record, self.fit
        refuse_converting(self.store)
        if reason := fit.name_refusal():
            raise SchemaError(reason)
        for stored in without(fit.fields, (stored for _, stored in fit.pairs)):
            if stored.becoming or stored.moving:
                raise SchemaError(
                    f"A change of {table.name}.{stored}, which this model lacks, is unfinished. "
                    "Finish it with the model that began it."
                )
        declared = {*map(fit.role, indexes_for(table, record.backend)), *map(fit.role, table.rules)}
        changing = [stored for _, stored in (*fit.retyped, *fit.renamed)]
        items: tuple[Index | Rule, ...] = () if self.drop else (*record.indexes, *record.rules)
        for item in items:
            moved = any(fit.stored_path(path) != path for path in item.paths)
            if fit.role(item) not in declared and (moved or any(covers(item, stored) for stored in changing)):
                raise SchemaError(
                    f"The table of {table.name} has the {item}, which the model lacks, and that field is to change. "
                    f"Declare it, or call rlj_om.{job}() with drop=True."
                )

    @property
    def has_row_work(self) -> bool:
        return bool(self.converted or self.fit.renamed or self.unfilled or self.record.job)

    def begun(self, rewriting: bool = False) -> Fields:
        """The fields while the rows are being brought up to date. A rewrite leaves renaming until it is done."""
        fit = self.fit
        types = {stored.names: field.type for field, stored in (fit.retyped if rewriting else self.converted)}
        filled = {stored.names for _, stored in (fit.pairs if rewriting else self.unfilled) if stored.may_lack}
        names = (
            {} if rewriting else {stored.names: field.names[-1] for field, stored in fit.renamed if not stored.moving}
        )
        moved: dict[Names, Names] = {(): ()}
        fields = []
        for field in fit.fields:
            own, fills = field.names, field.names in filled
            moved[own] = (*moved[own[:-1]], names.get(own, own[-1]))
            field = replace(field, names=moved[own], becoming=types.get(own, ""))
            field = replace(field, sparse=field.may_lack and not fills, filling=fills)
            if own in names:
                field = replace(field, was=(*without(field.was, [names[own]]), own[-1]), moving="copying")
            fields.append(field)
        return tuple(fields)

    def retired(self, fields: Fields) -> dict[str, Any]:
        """The changes to the record that take away what could not index the new values."""
        record, changing = self.record, [stored for stored in self.fit.fields if stored.becoming]
        changing += [old for old, new in zip(self.fit.fields, fields, strict=True) if new.becoming]
        indexes = [index for index in record.indexes if any(covers(self.fit.stored(index), s) for s in changing)]
        rules = [rule for rule in record.rules if any(covers(self.fit.stored(rule), s) for s in changing)]
        return removing(record, indexes, rules)

    def walked(self, derived: set[Names]) -> Fields:
        """The fields once every row has been brought up to date."""
        following = {"copying": "copied", "clearing": ""}
        fields = []
        for field in self.fit.fields:
            changes = {"filling": False, "becoming": "", "moving": following.get(field.moving, field.moving)}
            if field.becoming:
                changes |= {"type": field.becoming, "default": self.fit.declared[field.names].default, "narrowed": True}
            fields.append(replace(field, derived=field.derived or field.names in derived, **changes))
        return tuple(fields)

    def settled(self, types: bool = True) -> Fields:
        """The fields with the model's types, and with its defaults where no row depends on the old ones."""
        fields = []
        for stored in self.fit.fields:
            if field := self.fit.declared.get(stored.names):
                relied_on = stored.may_lack and not (types and same_default(field, stored))
                stored = stored if relied_on else replace(stored, default=field.default, varies=field.varies)
                stored = replace(stored, type=field.type if types else stored.type)
            fields.append(stored)
        return tuple(fields)

    def refuse_disagreeing(self, items: Iterable[Index | Rule]) -> None:
        fields = self.settled()
        for item in items:
            if not agrees(item, fields):
                raise SchemaError(
                    f"The {item} of {self.table.name} cannot be added while a program whose model lacks that field "
                    "is writing rows. Update that program, and migrate again."
                )

    def in_words(self) -> list[str]:
        record, fit = self.record, self.fit
        steps = [f"raise the table to format {FORMAT}"] if not record.fields else []
        steps += [f"change {field} from {stored.type} to {field.type}" for field, stored in fit.retyped]
        steps += [f"move {stored} to {field}" for field, stored in fit.renamed]
        steps += [f"move {stored.was[-1]} to {stored}" for stored in fit.fields if stored.moving]
        steps += [f"give the older rows their {field}" for field, _ in self.unfilled if record.fields]
        steps += ["compare the rows with the model"] if record.unverified else []
        steps += [f"add the {index}" for index in without(self.indexes, without(record.indexes, record.building))]
        steps += [f"add {rule}" for rule in without(self.rules, without(record.rules, record.unproven))]
        steps += [f"drop {rule}" for rule in without(record.rules, self.rules)]
        steps += [f"drop the {index}" for index in (*without(record.indexes, self.indexes), *record.dropped)]
        return steps
