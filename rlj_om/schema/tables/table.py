"""A model as a table: its columns, keys, constraints and the indexes it wants."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from datetime import timedelta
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
from rlj_om.schema.records.record import EACH, Index, OnDelete, Path, Rule, Shape, prefix_for_hashes, rollup_paths
from rlj_om.schema.tables.cache import Cache
from rlj_om.schema.tables.constraints import ForeignKey
from rlj_om.schema.tables.declared_rules import no_overlap_rules, unique_rules
from rlj_om.schema.tables.foreign_key_checks import (
    check_foreign_key_part,
    check_foreign_key_partitions,
    check_foreign_key_target,
)
from rlj_om.schema.tables.triggers import Triggers
from rlj_om.schema.values import kinds
from rlj_om.schema.values.types import FieldType, describe

_Models = tuple[type[BaseModel], ...]


class Source:
    """One appearance of a table in a query: the model itself, or an alias of it."""

    def __init__(self, table: "Table", name: str) -> None:
        self.table = table
        self.name = name
        self._columns: dict[tuple[str, ...], Column] = {}
        self._composites: dict[tuple[str, ...], Column] = {}

    def column(self, *names: str) -> "Column":
        """Return the column of a field, or of one embedded in it. Raise QueryError if there is none."""
        if names not in self._columns:
            if self is self.table.source:
                column = Column(self, names)
            else:  # an alias's columns differ from the model's own only in their source
                column = copy(self.table.source.column(*names))
                column.source = self
            self._columns[names] = column
        return self._columns[names]

    def named(self, *names: str) -> "Column":
        """Return a column as a user names it: `pk` is the primary key, whatever its fields are."""
        return self.key if names == ("pk",) else self.column(*names)

    @cached_property
    def key(self) -> "Column":
        """The column of the primary key, which may be of several fields."""
        return self.column_of_fields(self.table.key.names)

    def column_of_fields(self, fields: tuple[str, ...]) -> "Column":
        """Return the one column that holds a primary or foreign key of these fields."""
        if len(fields) == 1:
            return self.column(*fields)
        if fields not in self._composites:
            self._composites[fields] = CompositeKey(self, fields)
        return self._composites[fields]

    def counterpart(self, column: "Column") -> "Column":
        """Return this source's column for one of another source of the same table."""
        return self.column_of_fields(column.fields) if isinstance(column, CompositeKey) else self.column(*column.names)


class Column:
    """A field of a source, or a field embedded in one. There is one object for each."""

    in_union = False  # it is a field of a union of embedded models, some of which may lack it

    def __init__(self, source: Source, names: tuple[str, ...]) -> None:
        self.source = source
        self.names = names
        self.fields = names[:1]  # those of the model that it reads
        self.nullable = False
        self.reshaped = False  # its stored form may not be its value, so no index can read it
        steps: list[str] = []
        defaults: list[str] = []
        models: _Models = (source.table.model,)
        for name in names:
            field = declared_in(models, name)
            if not field:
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
        self.many = self.path.many  # it is, or is inside, a list

    @property
    def separator(self) -> str | None:
        """Return what splits its text into items, if anything does."""
        return self.options.separator if self.kind is kinds.TEXT and not self.many else None

    @property
    def sql_name(self) -> str:
        """Return its name in SQL, where it also goes by its field's."""
        return self.options.column or self.names[-1]

    def __str__(self) -> str:
        return f"{self.source.name}.{self.path}"


class CompositeKey(Column):
    """A primary or foreign key of several fields, as one column of tuples. It is NULL if any of the fields is."""

    def __init__(self, source: Source, fields: tuple[str, ...]) -> None:
        is_primary = fields == source.table.key.names
        self.source = source
        self.names = ("pk" if is_primary else str(Key(*fields)),)
        self.fields = fields
        self.parts = tuple(map(source.column, self.fields))
        self.reshaped = self.many = False
        self.nullable = not is_primary and any(part.nullable for part in self.parts)
        self.options = FieldOptions(primary_key=is_primary)
        self.kind = kinds.KINDS[",".join(part.kind.name for part in self.parts)]
        self.type = FieldType(self.kind, tuple)
        has_defaults = not is_primary and any(part.path.defaults for part in self.parts)
        defaults = tuple((*part.path.defaults, "null")[0] for part in self.parts) if has_defaults else ()
        self.path = Path(self.fields, self.kind.name, fold=False, defaults=defaults)

    def __str__(self) -> str:
        return f"{self.source.name}.{self.names[0]}"


@dataclass(frozen=True)
class Reference:
    """A foreign key."""

    column: Column
    parent: "Table"
    on_delete: OnDelete

    @property
    def rule(self) -> Rule:
        """The foreign key as the table's record stores it."""
        return Rule("foreign_key", (self.column.path,), self.parent.prefix, self.on_delete)


class TableFinder(Protocol):
    """The other models, as one model sees them."""

    def find(self, name: str) -> "Table": ...

    def tables(self) -> list["Table"]: ...


class Table:
    """What one model class declares of its table. Each part is worked out, and checked, on first use."""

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
        """Return how the table's keys start outside any tenant."""
        return prefix_for_hashes(self._declared_prefix()) if self.hashes else self._declared_prefix()

    @property
    def rows_prefix(self) -> str:
        """Return how the keys start under which redis-om has the rows."""
        return tenants.prefixed(self._declared_prefix())

    @property
    def prefixes(self) -> tuple[str, ...]:
        """Return the prefixes, one of which starts each key of the table."""
        return (self.rows_prefix, prefix_for_hashes(self.rows_prefix)) if self.hashes else (self.rows_prefix,)

    @property
    def prefix(self) -> str:
        """Return how the table's keys start. It depends on the tenant, so only a catalog may keep what uses it."""
        return tenants.prefixed(self.own_prefix)

    @property
    def in_use(self) -> bool:
        """Tell whether anything has depended on where its rows are."""
        return "own_prefix" in vars(self)

    def forget_settings(self) -> None:
        """Drop what was worked out from `Meta`, which has changed."""
        for name, attribute in vars(Table).items():
            if isinstance(attribute, cached_property):
                vars(self).pop(name, None)

    @property
    def sql_name(self) -> str:
        """Return its name in SQL, where it also goes by its model's."""
        return self.meta.table_name or self.name

    @property
    def completed(self) -> type[BaseModel]:
        """Return the model, or raise SchemaError if it names a type that is not yet defined."""
        return require_complete(self.model)

    @cached_property
    def exclusive(self) -> bool:
        """Tell whether the model promises, by `Meta.exclusive`, that only this library writes its table."""
        promise: object = self.meta.exclusive
        if not isinstance(promise, bool):
            raise SchemaError(f"{self.name}.Meta.exclusive must be True or False.")
        return promise

    @cached_property
    def cache(self) -> Cache | None:
        """Return how `Meta.cache` keeps the table in memory, or None if it does not."""
        setting: object = self.meta.cache
        if setting is not None and not isinstance(setting, Cache):
            raise SchemaError(f"{self.name}.Meta.cache must be a Cache, such as Cache(max_lag=1).")
        return setting

    @cached_property
    def feed(self) -> int:
        """Return for how many milliseconds `Meta.feed` keeps each change, or 0 if it keeps none."""
        lifetime: object = self.meta.feed
        if lifetime is None:
            return 0
        seconds = lifetime.total_seconds() if isinstance(lifetime, timedelta) else lifetime
        if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0.001 <= seconds < 10**12:
            raise SchemaError(f"{self.name}.Meta.feed is how long to keep changes, such as timedelta(days=7).")
        return round(seconds * 1000)

    @cached_property
    def codec(self) -> Codec:
        """The converter between the model's instances and their stored documents."""
        return Codec(self.completed, self.key, {n: type_of(self.model, n) for n in self.model.model_fields})

    @cached_property
    def triggers(self) -> Triggers:
        """The model's hooks, and the fields that a write fills in automatically."""
        return Triggers(self.completed)

    @cached_property
    def fields(self) -> list[Column]:
        """The columns of the model's own fields, without those of embedded models."""
        return [self.source.column(name) for name in self.model.model_fields]

    @cached_property
    def columns(self) -> list[Column]:
        """List every column, with those of embedded models. A model that embeds itself is entered only once."""

        def columns_below(names: tuple[str, ...], models: _Models, within: _Models) -> list[Column]:
            found = []
            for name in dict.fromkeys(name for model in models for name in model.model_fields):
                column = self.source.column(*names, name)
                found.append(column)
                inner = tuple(model for model in column.type.models if model not in (*within, *models))
                found += columns_below(column.names, inner, (*within, *models))
            return found

        return columns_below((), (self.model,), ())

    def refuse_compound_values(self) -> None:
        """Raise SchemaError if this is a HashModel with a stored field that a hash cannot hold."""
        if not self.hashes:
            return
        for column in self.fields:
            stored = is_stored(self.model.model_fields[column.names[0]])
            is_vector = column.options.vector_options is not None
            if stored and (column.many or column.type.compound) and not is_vector:
                raise SchemaError(
                    f"{column} is a list, a set, a dict or a model, which a hash cannot hold. Use a JsonModel."
                )

    def _check_primary_key(self) -> None:
        """Raise SchemaError unless each field of the primary key is one simple value that compares exactly."""
        for name in self.key.names:
            part = self.simple_column(name, "a primary key")
            if part.path.fold or part.kind is kinds.GEO:
                raise SchemaError(f"{part} is a primary key, so it compares exactly. Use a unique field instead.")
            allows_none = part.nullable
            if part.options.foreign_key or any(name in key.fields for key in self.composite_foreign_keys):
                # its default of None stands for a parent that is saved with the row
                allows_none = describe(self.model.model_fields[part.names[0]].annotation).nullable
            if self.key.composite and allows_none:
                raise SchemaError(f"{part} is part of the primary key, so its type cannot allow None.")

    @cached_property
    def shape(self) -> Shape:
        """Check the settings that decide where a row is stored, and return them."""
        self.refuse_compound_values()
        self._check_primary_key()
        key, partitions = self.source.key, self.meta.partitions
        if type(partitions) is not int or not 1 <= partitions <= 256:
            raise SchemaError(f"{self.name}.Meta.partitions must be a whole number from 1 to 256.")
        by = self.simple_column(self.meta.partition_by, "a partition key") if self.meta.partition_by else key
        pattern = self.meta.primary_key_pattern
        if pattern.count("{pk}") != 1:
            raise SchemaError(f"{self.name}.Meta.primary_key_pattern must hold '{{pk}}' once.")
        partition_by = None if by is key or partitions == 1 else by.path
        return Shape(Path(key.path.steps, key.path.kind), pattern, partitions, partition_by, self.hashes)

    @property
    def partition_key(self) -> Column:
        """The column that decides a row's partition: `Meta.partition_by`, or else the primary key."""
        by = self.shape.partition_by
        return self.source.column(*by.steps) if by else self.source.key

    @property
    def key_names(self) -> dict[str, str]:
        """Map the values of an enum primary key to the member names that redis-om puts in the rows' keys."""
        key = self.source.key
        if isinstance(key.type.python, type) and issubclass(key.type.python, Enum):
            return {key.kind.text(key.kind.plain(member)): format(member) for member in key.type.python}
        return {}

    @cached_property
    def references(self) -> list[Reference]:
        """The model's foreign keys, of one field or of several, each with the table that it refers to."""
        simple = [self.reference(column) for column in self.columns if self.is_foreign_key(column)]
        return [*simple, *map(self._composite_reference, self.composite_foreign_keys)]

    @cached_property
    def composite_foreign_keys(self) -> Sequence[ForeignKey]:
        """Return the declarations in `Meta.foreign_keys`."""
        declared = self.meta.foreign_keys
        if not isinstance(declared, list | tuple) or not all(isinstance(key, ForeignKey) for key in declared):
            raise SchemaError(f"{self.name}.Meta.foreign_keys is a list such as [ForeignKey('a', 'b', to='Parent')].")
        return declared

    def _composite_reference(self, key: ForeignKey) -> Reference:
        """Find the table that a foreign key of several fields refers to, and check that the key can be enforced."""
        target: Any = key.to
        parent: Table = self.others.find(target) if isinstance(target, str) else target.__table__
        name = f"The foreign key {self.name}.{Key(*key.fields)}"
        if len(parent.key.names) != len(key.fields):
            raise SchemaError(f"{name} needs a field for each part of the primary key {parent.name}.{parent.key}.")
        if self.shape.partitions > 1 or parent.shape.partitions > 1:
            raise SchemaError(f"{name} cannot be checked atomically across partitions. Leave both unpartitioned.")
        for field, wanted in zip(key.fields, parent.key.names, strict=True):
            part = self.simple_column(field, "a foreign key")
            check_foreign_key_part(part, parent.source.column(wanted), key.on_delete)
        return Reference(self.source.column_of_fields(key.fields), parent, key.on_delete)

    def is_foreign_key(self, column: Column) -> bool:
        """Tell whether a column is a foreign key of this table, and not one of another table that it embeds."""
        return column.options.foreign_key is not None and not self.in_other_table(column)

    def in_other_table(self, column: Column) -> bool:
        """Tell whether a column is in another table's model, which when embedded keeps indexes but no constraints."""
        outer = (self.source.column(*column.names[:n]).type.model for n in range(1, len(column.names)))
        return any(map(core_schemas.is_table, outer))

    def reference(self, column: Column) -> Reference:
        """Find the table that a foreign key refers to, and check that the key can be enforced."""
        target = column.options.foreign_key
        if isinstance(target, Column):
            parent, field = target.source.table, str(target.path)
        else:
            model_name, _, field = str(target).rpartition(".")
            if not model_name:  # it names only the model
                model_name, field = field, "pk"
            parent = self.others.find(model_name)
        check_foreign_key_target(column, parent, field)
        self.simple_column(column.names[0], "a foreign key")
        check_foreign_key_part(column, parent.source.key, column.options.on_delete)
        check_foreign_key_partitions(column, parent)
        return Reference(column, parent, column.options.on_delete)

    @cached_property
    def own_rules(self) -> tuple[Rule, ...]:
        """List the constraints that need no other table: all but the foreign keys."""
        return tuple(dict.fromkeys((*unique_rules(self), *no_overlap_rules(self))))

    @property
    def rules(self) -> tuple[Rule, ...]:
        """All the model's constraints, including its foreign keys."""
        return (*self.own_rules, *(reference.rule for reference in self.references))

    def simple_column(self, name: str, role: str) -> Column:
        """Return the column for a role that needs one indexable value, or raise a SchemaError that names the role."""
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
        """Return the compound indexes and rollups, which are the same on every backend."""

        def path_of(name: str, role: str) -> Path:
            return self.simple_column(name, role).path

        wanted = meta_indexes.compounds(self.name, self.meta.indexes, self.shape.key, path_of)
        for rule in self.own_rules:
            # The index that guards the rule serves queries too, unless it lacks rows or misorders a field.
            # A path with `equals` is a condition that limits the rule to some rows, not one of its fields.
            paths = [path for path in rule.paths if not path.equals]
            columns = [self.source.column(*path.steps) for path in paths]
            lacks_rows = any(column.nullable for column in columns)
            misorders_text = any(column.kind is kinds.TEXT for column in columns[1:-1])
            is_conditional = len(paths) < len(rule.paths)
            if is_conditional or (rule.kind == "unique" and len(columns) > 1 and (lacks_rows or misorders_text)):
                wanted.append(meta_indexes.compound(paths, self.shape.key))
        for key in self.composite_foreign_keys:  # its own index serves only the whole key, as a join gives it
            paths = [path_of(name, "a foreign key") for name in key.fields]
            wanted.append(meta_indexes.compound(paths, self.shape.key))
        return (*wanted, *meta_indexes.rollups(self.name, self.meta.rollups, path_of))

    @property
    def rollup_fields(self) -> list[tuple[tuple[Path, ...], tuple[Path, ...]]]:
        """Return, for each rollup, the fields that it groups by and those that it sums."""
        return [rollup_paths(index) for index in self.meta_indexes if index.form == "rollup"]
