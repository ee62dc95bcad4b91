"""Tells tools, such as the admin, what a model declares: `describe()` and `current_tenant()`."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from pydantic.fields import FieldInfo

from rlj_om.api.expressions.sources import table_of
from rlj_om.schema import tenants
from rlj_om.schema.records.options import is_stored, options_of
from rlj_om.schema.records.record import OnDelete
from rlj_om.schema.tables.full_text import full_text_columns
from rlj_om.schema.tables.table import Column, Table
from rlj_om.schema.values import kinds
from rlj_om.wire.generator_blocks import refuse_leaked_block


@dataclass(frozen=True, kw_only=True)
class FieldDescription:
    """One stored field of a model."""

    name: str
    value_type: Any
    """The class of its values if they are simple and of one class. It is None for a list, a model or a union."""
    nullable: bool
    choices: tuple[Any, ...]
    """All its values, if it is an Enum, a Literal or a bool."""
    automatic: bool
    """Whether the library gives it a value: a generated key, `auto_now` or `auto_now_add`."""
    indexed: bool
    """Whether the model declares an index that starts with it, which serves comparisons and sorting."""
    secret: bool
    """Whether it is to be kept from clients: it has a secret type, `exclude=True` or `exclude_if`."""


@dataclass(frozen=True, kw_only=True)
class ForeignKeyDescription:
    """A foreign key, whose `fields` hold the primary key of a row of `parent`."""

    fields: tuple[str, ...]
    parent: Any
    on_delete: OnDelete


@dataclass(frozen=True, kw_only=True)
class ModelDescription:
    """A model's stored fields by name, the names of its primary key's fields, and its foreign keys."""

    fields: Mapping[str, FieldDescription]
    primary_key: tuple[str, ...]
    foreign_keys: tuple[ForeignKeyDescription, ...]
    searchable: bool
    """Whether `search()` may be offered to clients: it has fields to look in, and none of them is secret."""


def describe(model: type[Any]) -> ModelDescription:
    """Return what a model declares, for a tool that works on any model. It asks nothing of the server."""
    table = table_of(model)
    foreign_keys = tuple(
        ForeignKeyDescription(
            fields=reference.column.fields,
            parent=reference.parent.model,
            on_delete=reference.rule.on_delete,
        )
        for reference in table.references
    )
    leading = {table.key.names[0], *(key.fields[0] for key in foreign_keys)}
    leading |= {names[0].removeprefix("-") for names in table.meta.indexes}
    leading |= {group[0] for group in table.meta.unique_together if isinstance(group, tuple | list)}
    stored = [name for name, info in table.completed.model_fields.items() if is_stored(info)]
    fields = {name: _describe_field(table, name, leads_an_index=name in leading) for name in stored}
    searched = full_text_columns(table)
    searchable = bool(searched) and not any(map(_is_inside_a_secret, searched))
    return ModelDescription(
        fields=fields, primary_key=table.key.names, foreign_keys=foreign_keys, searchable=searchable
    )


def _is_secret(info: FieldInfo, python: Any) -> bool:
    return bool(info.exclude or info.exclude_if) or (isinstance(python, type) and issubclass(python, kinds.SECRETS))


def _is_inside_a_secret(column: Column) -> bool:
    """Say whether a column, or any field that it is embedded in, is secret."""
    models: tuple[Any, ...] = (column.source.table.model,)
    for depth, name in enumerate(column.names, 1):
        declared = column.source.column(*column.names[:depth]).type
        if any(_is_secret(model.model_fields[name], declared.python) for model in models if name in model.model_fields):
            return True
        models = declared.models
    return False


def _describe_field(table: Table, name: str, leads_an_index: bool) -> FieldDescription:
    info, declared = table.model.model_fields[name], table.codec.types[name]
    options = options_of(info)
    python = declared.python if isinstance(declared.python, type) else object
    choices = declared.literals
    if not choices and issubclass(python, Enum):
        choices = tuple(python)
    elif not choices and python is bool:
        choices = (True, False)
    is_simple = declared.kind not in (kinds.ANY, kinds.GEO)
    is_generated_key = name == "pk" and table.key.names == ("pk",) and not info.is_required()
    has_plain_index = options.index and not options.full_text_search  # on search, that indexes only the words
    return FieldDescription(
        name=name,
        value_type=declared.python if is_simple else None,
        nullable=declared.nullable,
        choices=choices,
        automatic=options.auto or options.auto_now or options.auto_now_add or is_generated_key,
        indexed=leads_an_index or has_plain_index or options.sortable or options.unique,
        secret=_is_secret(info, python),
    )


def current_tenant() -> str:
    """Return the tenant that `using(prefix=...)` has chosen here, or empty text if there is none."""
    refuse_leaked_block()
    return tenants.current.get()
