"""Designs the models that will hold the rows of SQL tables, and lists what cannot be carried over."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from rlj_om.importer import types
from rlj_om.importer.names import NameAllocator
from rlj_om.importer.source import SqlColumn, SqlForeignKey, SqlIndex, SqlTable, note_about
from rlj_om.importer.survey import TableContents, ValueSets
from rlj_om.importer.types import ValueType

_ON_DELETE = {"CASCADE": "cascade", "SET NULL": "set_null", "RESTRICT": None, "NO ACTION": None}
_LARGEST_KEY = 2**63 - 1
_CONSTANT = re.compile(r"\(*(?:'(?P<text>(?:[^']|'')*)'|(?P<word>[-+.\w]+))\)*(?:::[\w ]+)?")
_NOW = re.compile(r"\(?(current_timestamp(\(\d?\))?|now\(\)|datetime\('now'\))\)?", re.IGNORECASE)


@dataclass(eq=False)
class FieldDesign:
    """A field that will be written, and the source's column that fills it."""

    name: str
    column: str | None  # None for a key that the source lacks
    type: ValueType
    nullable: bool
    options: dict[str, Any] = field(default_factory=dict)  # of Field()
    defaults_to_now: bool = False
    ignores_case: bool = False


@dataclass(eq=False)
class ForeignKeyDesign:
    """A foreign key that will be written. Its fields are in the order of the parent's key."""

    fields: list[FieldDesign]
    parent: "ModelDesign"
    on_delete: str | None

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(item.name for item in self.fields)


@dataclass(eq=False)
class ModelDesign:
    """A model that will be written, and the source's table that fills it."""

    name: str
    table: SqlTable
    contents: TableContents
    names: NameAllocator = field(default_factory=lambda: NameAllocator(of_fields=True))
    fields: list[FieldDesign] = field(default_factory=list)
    key: list[FieldDesign] = field(default_factory=list)
    foreign_keys: list[ForeignKeyDesign] = field(default_factory=list)
    unique_together: list[tuple[str, ...]] = field(default_factory=list)
    indexes: list[tuple[str, ...]] = field(default_factory=list)
    last_number: int = 0  # new automatic keys are above it

    def fields_for(self, columns: list[str]) -> list[FieldDesign]:
        """Return the fields that hold these columns of the source."""
        return [next(item for item in self.fields if item.column == column) for column in columns]

    def foreign_key_on(self, fields: list[FieldDesign]) -> ForeignKeyDesign | None:
        """Return the foreign key that has just these fields, if there is one."""
        return next((key for key in self.foreign_keys if key.fields == fields), None)

    def is_in_foreign_key(self, item: FieldDesign) -> bool:
        return any(item in key.fields for key in self.foreign_keys)


class Designer:
    """Designs a model for each surveyed table as it is made. The results are in `models` and `left_out`.

    A rule of the source is kept only if the rows obey it as Python compares them, which `values` finds out.
    """

    def __init__(self, surveyed: list[tuple[SqlTable, TableContents]], values: ValueSets) -> None:
        self.values = values
        self.left_out: list[str] = []
        names = NameAllocator(of_fields=False).take_for_all(table.name for table, _ in surveyed)
        self.models = {table.name: ModelDesign(names[table.name], table, contents) for table, contents in surveyed}
        for model in self.models.values():
            self._add_fields(model)
            self._add_key(model)
        for model in self.models.values():
            for reference in model.table.foreign_keys:
                self._add_foreign_key(model, reference)
            self._add_sequence(model)
            self._add_collations(model)
            for index in sorted(model.table.indexes, key=lambda index: not index.unique):
                self._add_index(model, index)

    def _note(self, model: ModelDesign, columns: list[str], what: str) -> None:
        """Report something that these columns lose."""
        self.left_out.append(note_about(model.table.name, columns, what))

    def _value_set(self, model: ModelDesign, fields: list[FieldDesign]) -> str:
        """Gather the values of these fields as the model will compare them, and return the name of their set."""
        converters: dict[str, Callable[[Any], Any]] = {
            str(item.column): str.casefold if item.ignores_case else item.type.convert for item in fields
        }
        return self.values.gather(model.table.name, converters)

    def _add_fields(self, model: ModelDesign) -> None:
        """Add a field for each column, with the best type that all its values fit.

        `column.types` are those that the column's declaration allows. `fitting` starts with those of them that every
        value fits, and goes on with the fallbacks that do, such as text.
        """
        names = model.names.take_for_all(column.name for column in model.table.columns)
        for column in model.table.columns:
            fitting = model.contents.types[column.name]
            # With no declaration and no value to go by, text is the likeliest.
            chosen = types.STR if not column.types and fitting == types.FALLBACKS else fitting[0]
            if chosen not in column.types and (column.types or chosen is types.WITH_BLOBS):
                self._note(model, [column.name], f"its type, which does not suit its values. It is {chosen.annotation}")
            if column.generated:
                self._note(model, [column.name], "the expression that generates it. Its values are copied")
            nullable = column.nullable or column.name in model.contents.with_nulls
            item = FieldDesign(names[column.name], column.name, chosen, nullable)
            if column.max_length and chosen is types.STR:
                item.options["max_length"] = column.max_length
            if column.unsigned:
                item.options["ge"] = 0
            has_default = column.default and column.default.upper().partition("::")[0] != "NULL"
            if has_default and not _set_default(item, column):
                self._note(model, [column.name], f"its default, {column.default}")
            model.fields.append(item)

    def _add_key(self, model: ModelDesign) -> None:
        """Give a model its table's primary key or, if there is none that will do, a new automatic one."""
        columns = model.table.key
        fields = model.fields_for(columns)
        if model.contents.with_nulls & set(columns):
            cause = "some rows have NULL there"
        elif not all(item.type.indexable for item in fields):
            cause = "its values are not of one simple type"
        elif columns and self.values.count_repeats(self._value_set(model, fields)):
            cause = "some of its values are equal in Python"
        else:
            cause, model.key = "", fields
        if not model.key:
            added = FieldDesign(model.names.take("rowid"), None, types.INT, nullable=False, options={"auto": True})
            if "_rowid_" not in (column.name.lower() for column in model.table.columns):
                added.options["column"] = "_rowid_"  # which `SELECT *` leaves out
            model.fields.append(added)
            model.key = [added]
        if cause:
            self._note(model, columns, f"the primary key, since {cause}. The key is {model.key[0].name}")
            self._add_index(model, SqlIndex(columns, unique=True))
        for item in model.key:
            item.nullable = False
        auto_columns = {column.name for column in model.table.columns if column.auto}
        if len(model.key) == 1 and model.key[0].column in auto_columns and model.key[0].type.annotation == "int":
            model.key[0].options = {"auto": True}

    def _add_sequence(self, model: ModelDesign) -> None:
        """Carry over the position of the key's sequence, and report any other sequence."""
        for column in model.table.columns:
            if column.last_number is None:
                continue
            [item] = model.fields_for([column.name])
            if "auto" not in item.options:
                self._note(model, [column.name], "its sequence, since only a model's own key is numbered")
            elif column.last_number >= _LARGEST_KEY:
                self._note(
                    model, [column.name], f"the position of its sequence, {column.last_number:,}, which is too high"
                )
            else:
                model.last_number = column.last_number

    def _add_foreign_key(self, model: ModelDesign, reference: SqlForeignKey) -> None:
        """Add a foreign key or, if it cannot be kept, report why and index its columns instead."""
        if cause := self._foreign_key_obstacle(model, reference):
            self._note(model, reference.columns, f"the foreign key to {reference.parent}, since {cause}")
            self._add_index(model, SqlIndex(reference.columns))
            return
        parent = self.models[reference.parent]
        key = ForeignKeyDesign(_in_key_order(model, reference, parent), parent, _ON_DELETE.get(reference.on_delete))
        model.foreign_keys.append(key)
        model.foreign_keys.sort(key=lambda key: model.fields.index(key.fields[0]))
        for item in key.fields:
            item.options.pop("auto", None)
        can_be_null = all(item.nullable for item in key.fields)
        if reference.on_delete not in _ON_DELETE or (key.on_delete == "set_null" and not can_be_null):
            key.on_delete = None
            self._note(model, reference.columns, f"ON DELETE {reference.on_delete}. Such a delete is refused")
        if reference.on_update not in ("RESTRICT", "NO ACTION"):
            self._note(model, reference.columns, f"ON UPDATE {reference.on_update}. A row's key does not change")

    def _foreign_key_obstacle(self, model: ModelDesign, reference: SqlForeignKey) -> str | None:
        """Return why a foreign key cannot be kept, or None if it can.

        On the way, each field takes the type of its part of the parent's key, if all its values fit that.
        """
        parent = self.models.get(reference.parent)
        if parent is None:
            return "there is no such table"
        fields = _in_key_order(model, reference, parent)
        if not fields:
            return "it does not refer to that model's key"
        if model.foreign_key_on(fields):
            return "the column has another" if len(fields) == 1 else "the columns have another"
        for item, part in zip(fields, parent.key, strict=True):
            self._take_type_of_key(model, item, part.type)
            if item.type.annotation != part.type.annotation:
                return f"it is {item.type.annotation} and that key is {part.type.annotation}"
        orphans = self.values.count_missing(self._value_set(model, fields), self._value_set(parent, parent.key))
        return f"{orphans:,} of its rows would have no parent" if orphans else None

    def _take_type_of_key(self, model: ModelDesign, item: FieldDesign, wanted: ValueType) -> None:
        """Give a field the type of the key that it refers to, unless its values or another of its roles forbid that."""
        has_settled_type = item in model.key or "default" in item.options or model.is_in_foreign_key(item)
        if has_settled_type or wanted not in model.contents.types[str(item.column)]:
            return
        [declared] = (column.types for column in model.table.columns if column.name == item.column)
        if item.type in declared and item.type.annotation != wanted.annotation:
            self._note(model, [str(item.column)], f"its type. It is {wanted.annotation}, as its parent's key is")
        item.type = wanted

    def _add_collations(self, model: ModelDesign) -> None:
        """Make fields ignore case where their columns do, and report those that cannot."""
        for item in model.fields_for([column.name for column in model.table.columns if column.ignores_case]):
            item.ignores_case = item.type is types.STR and not (model.is_in_foreign_key(item) or item in model.key)
            holds_text = "str" in item.type.annotation or item.type is types.WITH_BLOBS
            if holds_text and not item.ignores_case:
                self._note(
                    model, [str(item.column)], "its disregard of case, since it is a key or holds more than text"
                )

    def _add_index(self, model: ModelDesign, index: SqlIndex) -> None:
        """Add an index or a unique rule: to its field if it has one column, and otherwise to the model."""
        fields, unique = model.fields_for(list(dict.fromkeys(index.columns))), index.unique
        if not all(item.type.indexable for item in fields):
            self._note(model, index.columns, f"the {'unique rule' if unique else 'index'}, which needs a simple type")
            return
        if fields == model.key:
            return
        if unique and self.values.count_repeats(self._value_set(model, fields)):
            self._note(model, index.columns, "the unique rule, since some of its values are equal in Python")
            unique = False
        names = tuple(item.name for item in fields)
        is_single = len(fields) == 1
        is_unique_already = "unique" in fields[0].options if is_single else names in model.unique_together
        # A unique rule and a foreign key each come with an index.
        if is_unique_already or (not unique and model.foreign_key_on(fields)):
            return
        ordered = tuple(f"-{item.name}" if item.column in index.descending else item.name for item in fields)
        if is_single:
            fields[0].options["unique" if unique else "index"] = True
        elif unique:
            model.unique_together.append(names)
        elif ordered not in model.indexes:
            model.indexes.append(ordered)


def _in_key_order(model: ModelDesign, reference: SqlForeignKey, parent: ModelDesign) -> list[FieldDesign]:
    """Return a foreign key's fields in the order of its parent's key, or none if it refers to something else."""
    referenced, key = reference.parent_columns or parent.table.key, [str(item.column) for item in parent.key]
    has_added_key = parent.key[0].column is None
    if has_added_key or sorted(referenced) != sorted(key) or len(set(reference.columns)) != len(key):
        return []
    return model.fields_for([reference.columns[referenced.index(column)] for column in key])


def _parse_bool(word: str) -> bool:
    """Read the word true or false, or raise ValueError."""
    return bool(["false", "true"].index(word.lower()))


def _set_default(item: FieldDesign, column: SqlColumn) -> bool:
    """Give a field its column's default, if that is a plain constant or the present time. Say whether it was."""
    sql = str(column.default)
    item.defaults_to_now = item.type in (types.DATETIME, types.DATE_OR_DATETIME) and bool(_NOW.fullmatch(sql))
    constant = _CONSTANT.fullmatch(sql)
    if constant and not item.type.annotation.startswith(("dt.", "UUID", "Any", "list", "bytes")):
        text = constant["word"] or constant["text"].replace("''", "'")
        fraction = Decimal if item.type.annotation.startswith("Decimal") else float
        readings: list[Callable[[str], Any]] = [int, fraction, _parse_bool]
        if constant["word"] is None:  # it is in quotes
            readings.insert(0, str)
        for read in readings:  # the first reading that the field's type accepts wins
            with suppress(ValueError, ArithmeticError):
                item.options["default"] = item.type.convert(read(text))
                return True
    return item.defaults_to_now
