"""Fields as a table's record describes them, and the changes of type that lose nothing.

A type is a kind's name, `object` for an embedded model, or `list[...]` of one of those.
"""

import base64
import ipaddress
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, time
from typing import Any

import msgspec
from pydantic import AliasChoices, BaseModel
from pydantic.fields import FieldInfo

from rlj_om.compat import core_schemas
from rlj_om.errors import SchemaError
from rlj_om.owned_caches import cached_on_owner
from rlj_om.schema.records.defaults import constant_default
from rlj_om.schema.records.domains import domain_of, inner_defaults, undescribed_fields
from rlj_om.schema.records.fields import type_of
from rlj_om.schema.records.options import is_stored, options_of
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
    has_custom_serializer: bool  # a serializer of the user's decides its stored form
    computed: bool  # validators may give it a value in a row that lacks it
    was: str | None
    is_brought_back: bool  # its `was` is its own name, which claims the values of a removed field
    aliases: tuple[str, ...]
    domain: Domain
    annotated: FieldType
    inner_defaults: tuple[tuple[str, str], ...]  # as a StoredField has them
    inner_fields: dict[str, str] = field(hash=False)  # each `Class.field` in its dicts and unions, with its `default`
    inner_brought_back: frozenset[str]  # those of them whose `was` is their own name

    @property
    def has_default_factory(self) -> bool:
        """Tell whether its default is made anew each time."""
        return not (self.required or self.default)

    def __str__(self) -> str:
        return ".".join(self.names)


@cached_on_owner()
def declared_fields(table: Table) -> list[DeclaredField]:
    """List the fields that a model stores. Each embedded model's fields come after the field that holds it."""
    owners: dict[Names, type[BaseModel]] = {(): table.completed}
    has_hooks: dict[Names, bool] = {(): core_schemas.has_whole_row_hooks(table.model)}  # it, or a model round it
    fields = []
    for column in table.columns:
        names, parent, name = column.names, column.names[:-1], column.names[-1]
        owner = owners.get(parent)
        if owner is None:
            continue
        info = owner.model_fields[name]
        is_key_of_embedded_table = parent and column.options.primary_key
        if not is_stored(info) or is_key_of_embedded_table:
            continue
        if column.type.model and not column.reshaped:
            owners[names] = column.type.model
            has_hooks[names] = has_hooks[parent] or core_schemas.has_whole_row_hooks(column.type.model)
        item_type = _type_name(column.type)
        is_list = column.path.steps[-1] == EACH
        is_key = names[0] in table.key.names
        annotated = type_of(owner, name)
        inner, defaults = undescribed_fields(annotated), inner_defaults(annotated)
        _refuse_renaming_within(table, names, inner)
        fields.append(
            DeclaredField(
                names,
                f"list[{item_type}]" if is_list else item_type,
                default="" if is_key else constant_default(info),
                required=is_key or info.is_required(),
                has_custom_serializer=column.reshaped,
                computed=has_hooks[parent] or bool(info.validate_default),
                was=None if column.options.was == name else column.options.was,
                is_brought_back=column.options.was == name,
                aliases=aliases_of(info),
                domain=domain_of(info, annotated),
                annotated=annotated,
                inner_defaults=defaults,
                inner_fields=dict.fromkeys(inner, "") | dict(defaults),
                inner_brought_back=frozenset(member for member, own in inner.items() if options_of(own).was),
            )
        )
    return fields


def _refuse_renaming_within(table: Table, names: Names, inner: dict[str, FieldInfo]) -> None:
    """Raise SchemaError if a model inside the field at `names`, as in a dict or a union, renames a field with `was`.

    No migration could follow that, so the old values would be passed over. `inner` has those models' fields, by
    `Class.field`. A `was` that is the field's own name renames nothing, and is allowed.
    """
    for member, info in inner.items():
        if (was := options_of(info).was) and was != member.rpartition(".")[2]:
            raise SchemaError(
                f"{member} has was={was!r}, but a field cannot be renamed like that inside "
                f"{table.name}.{'.'.join(names)}. Remove `was`, and move the values with rlj_om.rewrite()."
            )


def _type_name(declared: FieldType) -> str:
    """Return the name under which a record lists a type."""
    if declared.element:
        return f"list[{_type_name(declared.element)}]"
    return "object" if declared.model else declared.kind.name


def aliases_of(info: FieldInfo) -> tuple[str, ...]:
    """Return the other names under which the model accepts a field."""
    alias = info.validation_alias
    return tuple(name for name in (alias.choices if isinstance(alias, AliasChoices) else [alias]) if type(name) is str)


# Changes of type


def leaf_of(type_name: str) -> str:
    """Return a type's name without any `list[...]` around it."""
    return type_name.rpartition("[")[2].rstrip("]")


def _without_shared_lists(old: str, new: str) -> tuple[str, str]:
    """Return two types without the levels of `list[...]` that they share."""
    while old.startswith("list[") and new.startswith("list["):
        old, new = old[len("list[") : -1], new[len("list[") : -1]
    return old, new


def _midnight(value: Any) -> Any:
    """Turn the text of a date into its midnight in UTC. Leave any other value as it is."""
    is_date = type(value) is str and len(value) <= len("2000-01-01")
    return datetime.combine(kinds.DATE.plain(value), time(), UTC) if is_date else value


# Each also takes a value that is converted already. On `search` a date is stored as its midnight in UTC.
_CONVERSIONS: dict[tuple[str, str], Convert] = {
    ("date", "datetime"): _midnight,
    ("int", "text"): lambda value: str(value) if type(value) is int else value,
    ("bool", "int"): lambda value: int(value) if type(value) is bool else value,
}
_NUMBERS = (("int", "float"), ("int", "decimal"), ("float", "decimal"))
# A union could take one for a number or for text.
_AMBIGUOUS_IN_UNION = (
    "date",
    "datetime",
    "timedelta",
    "decimal",
    "bytes",
)


def conversion(old: str, new: str) -> Convert | None:
    """Return the function that turns a stored value into one of a wider type, or None if they are stored alike."""
    convert = _CONVERSIONS.get(_without_shared_lists(old, new))
    return convert and (lambda value: _in_lists(convert, value))


def conversion_to(new: str) -> Convert | None:
    """Return the function that gives this type to a value from before a migration widened it, if there is any."""
    leaf = leaf_of(new)
    return next((conversion(old, leaf) for old, wider in _CONVERSIONS if wider == leaf), None)


def widens(old: str, new: str) -> bool:
    """Tell whether every value of the old type is one of the new type too."""
    old, new = pair = _without_shared_lists(old, new)
    return pair in _CONVERSIONS or pair in _NUMBERS or (new == "any" and leaf_of(old) not in _AMBIGUOUS_IN_UNION)


def holds_whole_numbers(stored: str, declared: str) -> bool:
    """Tell whether a model says `int` for stored floats or decimals. It fails on a fraction, and misreads nothing."""
    return _without_shared_lists(stored, declared) in (("float", "int"), ("decimal", "int"))


def _in_lists(convert: Convert, value: Any) -> Any:
    """Convert a value, or each item of its lists at any depth. None stays None."""
    if isinstance(value, list):
        return [_in_lists(convert, item) for item in value]
    return None if value is None else convert(value)


# Documents without a model


def objects_at(data: Data, parent: Names) -> list[Data]:
    """Return the objects at these names in a document, through any lists."""
    if not parent:
        return [data]
    found = follow_leniently(data, [step for name in parent for step in (name, EACH)], lone=True)
    return [item for item in found if isinstance(item, dict)]


def lacks_field(data: Data, field: StoredField) -> bool:
    """Tell whether a document, or one of the embedded objects that should hold the field, is without it."""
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
    """Return a function that gives a document's values their recorded types, in place. An ill-typed value stays."""
    typed = [
        (f.names, _DECODERS[leaf_of(f.type)])
        for f in fields
        if leaf_of(f.type) in _DECODERS and not f.has_custom_serializer
    ]

    def decode(data: Data) -> Data:
        for names, convert in typed:
            for holder in objects_at(data, names[:-1]):
                try:
                    holder[names[-1]] = _in_lists(convert, holder[names[-1]])
                except (KeyError, *WRONG_TYPE_ERRORS):
                    continue
        return data

    return decode
