"""Fields as a table's record describes them, and the changes of type that lose nothing.

A type is a kind's name, `object` for an embedded model, or `list[...]` of one of those.
"""

import base64
import ipaddress
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, time
from typing import Any

import msgspec
from pydantic import AliasChoices, BaseModel
from pydantic.fields import FieldInfo

from rlj_om.compat import core_schemas
from rlj_om.owned_caches import cached_on_owner
from rlj_om.schema.records.defaults import constant_default
from rlj_om.schema.records.domains import domain_of
from rlj_om.schema.records.fields import type_of
from rlj_om.schema.records.options import is_stored
from rlj_om.schema.records.record import EACH, WRONG_TYPE_ERRORS, Data, Domain, Names, StoredField, follow_leniently
from rlj_om.schema.tables.table import Table
from rlj_om.schema.values import kinds
from rlj_om.schema.values.types import FieldType

Convert = Callable[[Any], Any]


@dataclass(frozen=True)
class DeclaredField:
    """A stored field, as a model has it."""

    names: Names
    type: str
    default: str  # as JSON; empty if it has none that is always the same
    required: bool
    custom: bool  # a serializer of the user's decides its stored form
    computed: bool  # validators may give it a value in a row that lacks it
    was: str | None
    aliases: tuple[str, ...]
    domain: Domain
    annotated: FieldType

    @property
    def varies(self) -> bool:
        """Whether its default is made anew each time."""
        return not (self.required or self.default)

    def __str__(self) -> str:
        return ".".join(self.names)


@cached_on_owner()
def declared_fields(table: Table) -> list[DeclaredField]:
    """Each embedded model's fields come after the field that holds it."""
    owners: dict[Names, type[BaseModel]] = {(): table.completed}
    computed: dict[Names, bool] = {(): core_schemas.has_whole_row_hooks(table.model)}
    fields = []
    for column in table.columns:
        names, owner = column.names, owners.get(column.names[:-1])
        if owner is None or not is_stored(info := owner.model_fields[names[-1]]):
            continue
        if len(names) > 1 and column.options.primary_key:  # of a table's model that is embedded in this one
            continue
        if column.type.model and not column.reshaped:
            owners[names] = column.type.model
            computed[names] = computed[names[:-1]] or core_schemas.has_whole_row_hooks(column.type.model)
        leaf, is_key = _type_name(column.type), names[0] in table.key.names
        annotated = type_of(owner, names[-1])
        fields.append(
            DeclaredField(
                names,
                f"list[{leaf}]" if column.path.steps[-1] != names[-1] else leaf,
                default="" if is_key else constant_default(info),
                required=is_key or info.is_required(),
                custom=column.reshaped,
                computed=computed[names[:-1]] or bool(info.validate_default),
                was=column.options.was,
                aliases=aliases_of(info),
                domain=domain_of(info, annotated),
                annotated=annotated,
            )
        )
    return fields


def _type_name(declared: FieldType) -> str:
    if declared.element:
        return f"list[{_type_name(declared.element)}]"
    return "object" if declared.model else declared.kind.name


def aliases_of(info: FieldInfo) -> tuple[str, ...]:
    """The other names under which the model accepts a field."""
    alias = info.validation_alias
    return tuple(name for name in (alias.choices if isinstance(alias, AliasChoices) else [alias]) if type(name) is str)


# Changes of type


def leaf_of(type_name: str) -> str:
    return type_name.rpartition("[")[2].rstrip("]")


def _leaves(old: str, new: str) -> tuple[str, str]:
    """The types without the lists that they share."""
    while old.startswith("list[") and new.startswith("list["):
        old, new = old[5:-1], new[5:-1]
    return old, new


def _midnight(value: Any) -> Any:
    is_datetime = isinstance(value, str) and len(value) > len("2000-01-01")
    return datetime.combine(kinds.DATE.plain(value), time(), UTC) if type(value) is str and not is_datetime else value


# Each also takes a value that is converted already. On `search` a date is stored as its midnight in UTC.
_CONVERSIONS: dict[tuple[str, str], Convert] = {
    ("date", "datetime"): _midnight,
    ("int", "text"): lambda value: str(value) if type(value) is int else value,
    ("bool", "int"): lambda value: int(value) if type(value) is bool else value,
}
_NUMBERS = (("int", "float"), ("int", "decimal"), ("float", "decimal"))
_DISGUISED = ("date", "datetime", "timedelta", "decimal", "bytes")  # a union could take one for a number or for text


def conversion(old: str, new: str) -> Convert | None:
    """What turns a stored value into one of a wider type, where the stored forms differ."""
    convert = _CONVERSIONS.get(_leaves(old, new))
    return convert and (lambda value: _in_lists(convert, value))


def widens(old: str, new: str) -> bool:
    """Whether every value of the old type is one of the new type too."""
    old, new = pair = _leaves(old, new)
    return pair in _CONVERSIONS or pair in _NUMBERS or (new == "any" and leaf_of(old) not in _DISGUISED)


def holds_whole_numbers(stored: str, declared: str) -> bool:
    """Whether a program that still says `int` can go on: it fails on a fraction, and misreads nothing."""
    return _leaves(stored, declared) in (("float", "int"), ("decimal", "int"))


def _in_lists(convert: Convert, value: Any) -> Any:
    if isinstance(value, list):
        return [_in_lists(convert, item) for item in value]
    return None if value is None else convert(value)


# Documents without a model


def objects_at(data: Data, parent: Names) -> list[Data]:
    """The objects at these names in a document, through any lists."""
    if not parent:
        return [data]
    found = follow_leniently(data, [step for name in parent for step in (name, EACH)], lone=True)
    return [item for item in found if isinstance(item, dict)]


def lacks_field(data: Data, field: StoredField) -> bool:
    """Tells whether a document, or one of the embedded objects that should hold the field, is without it."""
    return any(field.names[-1] not in holder for holder in objects_at(data, field.names[:-1]))


def _datetime(value: Any) -> datetime:
    return msgspec.convert(value, datetime, strict=False)


_DECODERS: dict[str, Convert] = {
    "float": lambda value: float(value) if type(value) is int else value,
    "decimal": kinds.DECIMAL.plain,
    "date": kinds.DATE.plain,
    "datetime": _datetime,
    "timedelta": kinds.TIMEDELTA.plain,
    "time": time.fromisoformat,
    "bytes": lambda value: base64.b64decode(value, validate=True),
    "ip": ipaddress.ip_address,
}


def decoder(fields: tuple[StoredField, ...]) -> Callable[[Data], Data]:
    """A function that gives a document's values their recorded types, in place. An ill-typed value stays."""
    typed = [(f.names, _DECODERS[leaf_of(f.type)]) for f in fields if leaf_of(f.type) in _DECODERS and not f.custom]

    def decode(data: Data) -> Data:
        for names, convert in typed:
            for holder in objects_at(data, names[:-1]):
                try:
                    holder[names[-1]] = _in_lists(convert, holder[names[-1]])
                except (KeyError, *WRONG_TYPE_ERRORS):
                    continue
        return data

    return decode
