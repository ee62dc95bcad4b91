"""A model as a table: its columns, keys, constraints and the indexes it wants."""

from copy import copy
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, Protocol

from pydantic import BaseModel

from rlj_om.compat import core_schemas
from rlj_om.errors import QueryError, SchemaError
from rlj_om.schema import tenants
from rlj_om.schema.documents.codec import Codec
from rlj_om.schema.documents.keys import Key
from rlj_om.schema.records import meta_indexes
from rlj_om.schema.records.fields import declared_in, require_complete, type_of
from rlj_om.schema.records.options import FieldOptions, is_stored
from rlj_om.schema.records.record import EACH, Index, Path, Rule, Shape, prefix_for_hashes
from rlj_om.schema.tables.triggers import Triggers
from rlj_om.schema.values import kinds
from rlj_om.schema.values.types import FieldType, describe

_Models = tuple[type[BaseModel], ...]
_INTERVAL_KINDS = (*kinds.NUMBERS, kinds.DATE, kinds.DATETIME, kinds.TIME, kinds.TIMEDELTA, kinds.IP)


class Source:
    """One appearance of a table in a query: the model itself, or an alias of it."""

    def __init__(self, table: "Table", name: str) -> None:
        self.table = table
        self.name = name
        self._columns: dict[tuple[str, ...], Column] = {}

    def column(self, *names: str) -> "Column":
        if names not in self._columns:
            own = self.table.source  # an alias's columns differ from the model's own only in their source
            column = self._columns[names] = Column(self, names) if self is own else copy(own.column(*names))
            column.source = self
        return self._columns[names]

    def named(self, *names: str) -> "Column":
        """As a user names a column: `pk` is the primary key, whatever its fields are."""
        return self.key if names == ("pk",) else self.column(*names)

    @cached_property
    def key(self) -> "Column":
        key = self.table.key
        return CompositeKey(self) if key.composite else self.column(*key.names)


class Column:
    """A field of a source, or a field embedded in one. There is one object for each."""

    in_union = False  # of embedded models

    def __init__(self, source: Source, names: tuple[str, ...]) -> None:
        self.source = source
        self.names = names
        self.fields = names[:1]  # those of the model that it reads
        self.nullable = False
        self.reshaped = False
        steps: list[str] = []
        defaults: list[str] = []
        models: _Models = (source.table.model,)
        for name in names:
            if not (field := declared_in(models, name)):
                raise QueryError(f"{source.name} has no field {'.'.join(names)}. Check its spelling.")
            self.options, self.type = field.options, field.type
            self.in_union |= len(models) > 1
            self.nullable |= self.type.nullable
            self.reshaped |= self.type.reshaped
            steps.append(name)
            defaults.append(field.default)
            if self.type.element:
                self.type = self.type.element
                self.reshaped |= self.type.reshaped
                steps.append(EACH)
                defaults.append("null")
            models = self.type.models
        self.kind = self.type.kind
        fold = self.kind is kinds.TEXT and self.options.fold
        self.path = Path(tuple(steps), self.kind.name, fold, () if set(defaults) == {"null"} else tuple(defaults))
        self.many = self.path.many

    @property
    def separator(self) -> str | None:
        """What splits its text into items, if anything does."""
        return self.options.separator if self.kind is kinds.TEXT and not self.many else None

    @property
    def sql_name(self) -> str:
        """Its name in SQL, where it also goes by its field's."""
        return self.options.column or self.names[-1]

    def __str__(self) -> str:
        return f"{self.source.name}.{self.path}"


class CompositeKey(Column):
    """A primary key of several fields, as one column of tuples. On a model it is `pk`."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.names = ("pk",)
        self.fields = source.table.key.names
        self.parts = tuple(map(source.column, self.fields))
        self.nullable = self.reshaped = self.many = False
        self.options = FieldOptions(primary_key=True)
        self.kind = kinds.KINDS[",".join(part.kind.name for part in self.parts)]
        self.type = FieldType(self.kind, tuple)
        self.path = Path(self.fields, self.kind.name)

    def __str__(self) -> str:
        return f"{self.source.name}.pk"


@dataclass(frozen=True)
class Reference:
    """A foreign key."""

    column: Column
    parent: "Table"

    @property
    def rule(self) -> Rule:
        return Rule("foreign_key", (self.column.path,), self.parent.prefix, self.column.options.on_delete)


class TableFinder(Protocol):
    """The other models, as one model sees them."""

    def find(self, name: str) -> "Table": ...

    def tables(self) -> list["Table"]: ...


class Table:
    def __init__(self, model: type[BaseModel], key: Key, meta: Any, others: TableFinder) -> None:
        self.model = model
        self.name = model.__name__
        self.key = key
        self.meta = meta
        self.others = others
        self.hashes: bool = getattr(model, "__hashes__", False)
        self.source = Source(self, self.name)

    def _declared_prefix(self) -> str:
        return f"{self.meta.global_key_prefix.strip(':')}:{self.meta.model_key_prefix.strip(':')}:"

    @cached_property
    def own_prefix(self) -> str:
        return prefix_for_hashes(self._declared_prefix()) if self.hashes else self._declared_prefix()

    @property
    def rows_prefix(self) -> str:
        """How the keys start under which redis-om has the rows."""
        return tenants.prefixed(self._declared_prefix())

    @property
    def prefixes(self) -> tuple[str, ...]:
        """Each key of the table starts with one of these."""
        return (self.rows_prefix, prefix_for_hashes(self.rows_prefix)) if self.hashes else (self.rows_prefix,)

    @property
    def prefix(self) -> str:
        """How its keys start. It depends on the tenant, so only a catalog may keep what is made from it."""
        return tenants.prefixed(self.own_prefix)

    @property
    def in_use(self) -> bool:
        """Whether anything has depended on where its rows are."""
        return "own_prefix" in vars(self)

    def forget_settings(self) -> None:
        """Drops what was worked out from `Meta`, which has changed."""
        for name, attribute in vars(Table).items():
            if isinstance(attribute, cached_property):
                vars(self).pop(name, None)

    @property
    def sql_name(self) -> str:
        """Its name in SQL, where it also goes by its model's."""
        return self.meta.table_name or self.name

    @property
    def completed(self) -> type[BaseModel]:
        return require_complete(self.model)

    @cached_property
    def codec(self) -> Codec:
        return Codec(self.completed, self.key, {n: type_of(self.model, n) for n in self.model.model_fields})

    @cached_property
    def triggers(self) -> Triggers:
        return Triggers(self.completed)

    @cached_property
    def fields(self) -> list[Column]:
        return [self.source.column(name) for name in self.model.model_fields]

    @cached_property
    def columns(self) -> list[Column]:
        """Every column, those of embedded models too."""

        def below(names: tuple[str, ...], models: _Models, within: _Models) -> list[Column]:
            found = []
            for name in dict.fromkeys(name for model in models for name in model.model_fields):
                column = self.source.column(*names, name)
                found.append(column)
                inner = tuple(model for model in column.type.models if model not in (*within, *models))
                found += below(column.names, inner, (*within, *models))
            return found

        return below((), (self.model,), ())

    def refuse_compound_values(self) -> None:
        for column in self.fields if self.hashes else ():
            stored = is_stored(self.model.model_fields[column.names[0]])
            if stored and (column.many or column.type.compound) and column.options.vector_options is None:
                raise SchemaError(
                    f"{column} is a list, a set, a dict or a model, which a hash cannot hold. Use a JsonModel."
                )

    @cached_property
    def shape(self) -> Shape:
        self.refuse_compound_values()
        for part in (self._single(name, "a primary key") for name in self.key.names):
            if part.path.fold or part.kind is kinds.GEO:
                raise SchemaError(f"{part} is a primary key, so it compares exactly. Use a unique field instead.")
            declared = describe(self.model.model_fields[part.names[0]].annotation)
            # A foreign key's default of None stands for a parent that is saved with the row.
            if self.key.composite and (declared if part.options.foreign_key else part).nullable:
                raise SchemaError(f"{part} is part of the primary key, so its type cannot allow None.")
        key, named = self.source.key, self.meta.partition_by
        count = self.meta.partitions
        if type(count) is not int or not 1 <= count <= 256:
            raise SchemaError(f"{self.name}.Meta.partitions must be a whole number from 1 to 256.")
        by = self._single(named, "a partition key") if named else key
        pattern = self.meta.primary_key_pattern
        if pattern.count("{pk}") != 1:
            raise SchemaError(f"{self.name}.Meta.primary_key_pattern must hold '{{pk}}' once.")
        key_path = Path(key.path.steps, key.path.kind)
        return Shape(key_path, pattern, count, None if by is key or count == 1 else by.path, self.hashes)

    @property
    def partition_key(self) -> Column:
        by = self.shape.partition_by
        return self.source.column(*by.steps) if by else self.source.key

    @property
    def key_names(self) -> dict[str, str]:
        key = self.source.key
        if isinstance(key.type.python, type) and issubclass(key.type.python, Enum):
            return {key.kind.text(key.kind.plain(member)): format(member) for member in key.type.python}
        return {}

    @cached_property
    def references(self) -> list[Reference]:
        return [self.reference(column) for column in self.columns if self.is_foreign_key(column)]

    def is_foreign_key(self, column: Column) -> bool:
        return column.options.foreign_key is not None and not self._in_other_table(column)

    def _in_other_table(self, column: Column) -> bool:
        """A table's model used as an embedded one keeps its indexes, but not its constraints."""
        outer = (self.source.column(*column.names[:n]).type.model for n in range(1, len(column.names)))
        return any(map(core_schemas.is_table, outer))

    def reference(self, column: Column) -> Reference:
        target = column.options.foreign_key
        if isinstance(target, Column):
            parent, field = target.source.table, str(target.path)
        else:
            model, _, field = str(target).rpartition(".")
            parent, field = (self.others.find(model), field) if model else (self.others.find(field), "pk")
        if parent.key.composite:
            raise SchemaError(
                f"{column} cannot refer to {parent.name}, whose primary key has several fields. "
                "Use index=True, and give the equalities in the query."
            )
        if field not in (*parent.key.names, "pk"):
            raise SchemaError(
                f"{column} must refer to the primary key, '{parent.name}.{parent.key}'. "
                "To join on another field, give the equality in the query."
            )
        if len(column.names) > 1:
            raise SchemaError(f"{column} is embedded, so it cannot be a foreign key. Move it to {self.name}.")
        self._single(column.names[0], "a foreign key")
        if column.kind is not parent.source.key.kind or column.path.fold:
            raise SchemaError(f"{column} must have the same type as {parent.source.key}, and compare exactly.")
        if column.options.on_delete == "set_null" and (not column.nullable or column is self.source.key):
            raise SchemaError(f"{column} has on_delete='set_null', so its type must allow None.")
        self._check_together(column, parent)
        return Reference(column, parent)

    def _check_together(self, column: Column, parent: "Table") -> None:
        ours, theirs = self.shape, parent.shape
        if ours.partitions == theirs.partitions == 1:
            return
        if ours.partitions != theirs.partitions or theirs.partition_by or column is not self.partition_key:
            raise SchemaError(
                f"The foreign key {column} would cross partitions, where it cannot be checked atomically. "
                f"Partition {parent.name} by its primary key and {self.name} by '{column.path}', with the same "
                f"count; or use index=True in place of foreign_key, and join on {column} == {parent.source.key}."
            )
        if column.options.on_delete == "set_null":
            raise SchemaError(
                f"{column} is the partition key, so set_null would move rows between partitions. "
                "Use on_delete='cascade' or 'restrict'."
            )

    @cached_property
    def own_rules(self) -> tuple[Rule, ...]:
        """The constraints that need no other table."""
        unique = [c for c in self.columns if c.options.unique and not self._in_other_table(c)]
        groups: list[tuple[tuple[str, ...], ...]] = [
            (column.names,) for column in unique if column is not self.source.key
        ]
        groups += self._groups("unique_together")
        rules = [Rule("unique", self._rule_paths(group, "unique")) for group in groups]
        for group in self._groups("no_overlap"):
            found = {self.source.column(*names).kind for names in group}
            if len(group) != 2 or len(found) != 1 or found.pop() not in _INTERVAL_KINDS:
                raise SchemaError(
                    f"{self.name}.Meta.no_overlap takes pairs of fields of one type: numbers, dates or addresses."
                )
            if self.shape.partitions > 1:
                raise SchemaError(
                    f"{self.name}.Meta.no_overlap cannot be checked atomically across partitions. "
                    "Leave the table unpartitioned."
                )
            rules.append(Rule("no_overlap", self._rule_paths(group, "no_overlap")))
        return tuple(dict.fromkeys(rules))

    @property
    def rules(self) -> tuple[Rule, ...]:
        return (*self.own_rules, *(reference.rule for reference in self.references))

    def _groups(self, option: str) -> list[tuple[tuple[str, ...], ...]]:
        groups = getattr(self.meta, option)
        if any(isinstance(group, str) or not group for group in groups):
            raise SchemaError(f"{self.name}.Meta.{option} is a list of tuples, as in [('a', 'b')].")
        return [tuple(self._single(name, f"in {option}").names for name in group) for group in groups]

    def _rule_paths(self, group: tuple[tuple[str, ...], ...], rule: str) -> tuple[Path, ...]:
        columns = [self._single("__".join(names), rule) for names in group]
        if self.shape.partitions > 1 and self.partition_key not in columns:
            names = (str(self.partition_key.path), *(str(column.path) for column in columns))
            raise SchemaError(
                f"{columns[0]} cannot be kept unique atomically across partitions. Partition by it, use "
                f"Meta.unique_together = [{names}], or leave the table unpartitioned."
            )
        return tuple(column.path for column in columns)

    def _single(self, name: str, role: str) -> Column:
        try:
            column = self.source.column(*name.split("__"))
        except QueryError as error:
            raise SchemaError(str(error)) from None
        if column.many or column.reshaped or column.kind.token is None:
            raise SchemaError(
                f"{column} cannot be {role}. That needs one value of one simple type, stored as it is: "
                "no list, union, embedded model, custom serializer, computed field or exclude=True."
            )
        return column

    @cached_property
    def meta_indexes(self) -> tuple[Index, ...]:
        """The compound indexes and rollups, which are the same on every backend."""

        def path_of(name: str, role: str) -> Path:
            return self._single(name, role).path

        wanted = meta_indexes.compounds(self.name, self.meta.indexes, self.shape.key, path_of)
        for rule in self.own_rules:
            # The index that guards the rule serves queries too, unless it lacks rows or misorders a field.
            columns = [self.source.column(*path.steps) for path in rule.paths]
            lacking = any(c.nullable for c in columns) or any(c.kind is kinds.TEXT for c in columns[1:-1])
            if rule.kind == "unique" and len(columns) > 1 and lacking:
                wanted.append(meta_indexes.compound(rule.paths, self.shape.key))
        return (*wanted, *meta_indexes.rollups(self.name, self.meta.rollups, path_of))
