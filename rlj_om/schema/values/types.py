"""What a field's annotation says about its values."""

import ipaddress
import pathlib
import types
import typing
import uuid
from collections import abc, deque
from dataclasses import dataclass, field, is_dataclass, replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any, Literal, get_args, get_origin
from weakref import WeakKeyDictionary

import pydantic
from pydantic_extra_types.coordinate import Coordinate

from rlj_om.schema.values import kinds
from rlj_om.schema.values.kinds import Kind

# Order matters: bool is an int, and datetime is a date.
_CLASSES: list[tuple[tuple[Any, ...], Kind]] = [
    ((bool,), kinds.BOOL),
    ((int,), kinds.INT),
    ((float,), kinds.FLOAT),
    ((Decimal,), kinds.DECIMAL),
    ((bytes, pydantic.SecretBytes), kinds.BYTES),
    ((datetime, pydantic.AwareDatetime, pydantic.NaiveDatetime), kinds.DATETIME),
    ((pydantic.PastDatetime, pydantic.FutureDatetime), kinds.DATETIME),
    ((date, pydantic.PastDate, pydantic.FutureDate), kinds.DATE),
    ((timedelta,), kinds.TIMEDELTA),
    ((time,), kinds.TIME),
    ((ipaddress.IPv4Interface, ipaddress.IPv6Interface), kinds.TEXT),
    ((ipaddress.IPv4Address, ipaddress.IPv6Address, pydantic.IPvAnyAddress), kinds.IP),
    ((str, uuid.UUID, pathlib.PurePath, pydantic.EmailStr, pydantic.AnyUrl, pydantic.SecretStr), kinds.TEXT),
    ((ipaddress.IPv4Network, ipaddress.IPv6Network, pydantic.IPvAnyNetwork), kinds.TEXT),
    ((Coordinate,), kinds.GEO),
]
_LISTS = (list, set, frozenset, deque, abc.Sequence, abc.Set, abc.MutableSequence, abc.MutableSet)
_NATIVE = (int, float, Decimal, bool, str, bytes, date, timedelta)


@dataclass(frozen=True)
class FieldType:
    """A field's type, reduced to what storing and comparing its values depends on."""

    kind: Kind
    python: Any = None  # the class of the values, where there is just one
    nullable: bool = False
    element: "FieldType | None" = None  # of a list
    values: "FieldType | None" = None  # of a dict
    reshaped: bool = False  # a serializer of the user's decides the stored form
    choices: tuple[type[pydantic.BaseModel], ...] = ()  # of a union of models
    alternatives: tuple["FieldType", ...] = field(default=(), compare=False)  # of any union of unlike types
    arguments: tuple[Any, ...] = field(default=(), compare=False)  # of a generic class, as annotations
    literals: tuple[Any, ...] = field(default=(), compare=False)  # all its values, if they are listed

    @property
    def native(self) -> bool:
        """Tell whether attribute values can be compared as they are, with no conversion."""
        return self.python in _NATIVE

    @property
    def model(self) -> type[pydantic.BaseModel] | None:
        """Return the embedded model that each value is, if there is just one."""
        embedded = isinstance(self.python, type) and issubclass(self.python, pydantic.BaseModel)
        return self.python if embedded else None

    @property
    def models(self) -> tuple[type[pydantic.BaseModel], ...]:
        """Return the embedded models that a value can be."""
        return (self.model,) if self.model else self.choices

    @property
    def compound(self) -> bool:
        """Tell whether each value is made of others."""
        structured = isinstance(self.python, type) and (
            issubclass(self.python, abc.Mapping | tuple) or is_dataclass(self.python)
        )
        return bool(self.element or self.models or (structured and self.kind is not kinds.GEO))

    @property
    def field_names(self) -> list[str]:
        """Name the fields of its embedded models, computed ones too."""
        names = (name for model in self.models for name in (*model.model_fields, *model.model_computed_fields))
        return list(dict.fromkeys(names))


_kinds_by_class: WeakKeyDictionary[type, Kind] = WeakKeyDictionary()  # weak, since a class may be a model


def kind_of(cls: type) -> Kind:
    """Return the kind of a class's values."""
    return _kinds_by_class.get(cls) or _kinds_by_class.setdefault(cls, _find_kind(cls))


def _find_kind(cls: type) -> Kind:
    if issubclass(cls, Enum):
        return one_of([describe(type(member.value)) for member in cls]).kind
    return next((kind for classes, kind in _CLASSES if issubclass(cls, classes)), kinds.ANY)


def describe(annotation: Any, metadata: abc.Iterable[Any] = ()) -> FieldType:
    """Work out the FieldType of an annotation. A serializer in `metadata` marks it as reshaped."""
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        found = describe(args[0], args[1:])
    elif origin in (typing.Union, types.UnionType):
        found = one_of([describe(arg) for arg in args])
    elif origin is Literal:
        found = replace(one_of([describe(type(arg)) for arg in args]), literals=args)
    elif origin in _LISTS or annotation in _LISTS:
        found = FieldType(kinds.ANY, list, element=describe(args[0] if args else Any))
    elif origin in (dict, abc.Mapping, abc.MutableMapping) and args:
        found = FieldType(kinds.ANY, origin, values=describe(args[1]))
    elif origin is tuple:
        found = FieldType(kinds.ANY, list, element=one_of([describe(a) for a in args if a is not ...]))
    elif hasattr(annotation, "__supertype__"):  # a NewType
        found = describe(annotation.__supertype__)
    elif type(annotation).__name__ == "TypeAliasType" and not _mentions_itself(annotation):
        found = describe(annotation.__value__)
    elif annotation is type(None):
        found = FieldType(kinds.ANY, annotation, nullable=True)
    elif isinstance(origin or annotation, type) and annotation not in (Any, object):
        found = FieldType(kind_of(origin or annotation), origin or annotation, arguments=args)
    else:
        found = FieldType(kinds.ANY, nullable=True)
    custom = any(isinstance(m, pydantic.PlainSerializer | pydantic.WrapSerializer) for m in metadata)
    return replace(found, reshaped=True) if custom and found.kind is not kinds.GEO else found


def _mentions_itself(alias: Any) -> bool:
    """Tell whether a type alias is recursive, so that following it would never end."""
    return bool(alias.__name__ in repr(alias.__value__))


def one_of(options: list[FieldType]) -> FieldType:
    """Describe a union of types, keeping what all of them have in common."""
    nullable = any(option.nullable for option in options)
    not_none = [option for option in options if option.python is not type(None)]
    distinct = {replace(option, nullable=nullable) for option in not_none}
    if len(distinct) == 1:
        literals = [option.literals for option in not_none]
        return replace(distinct.pop(), literals=sum(literals, ()) if all(literals) else ())
    distinct_kinds = {option.kind for option in distinct}
    kind = distinct_kinds.pop() if len(distinct_kinds) == 1 else kinds.ANY
    reshaped = any(option.reshaped for option in options)
    are_all_models = all(option.models for option in distinct)
    models = [model for option in options for model in option.models] if are_all_models else []
    choices = tuple(dict.fromkeys(models))
    return FieldType(kind, None, nullable, reshaped=reshaped, choices=choices, alternatives=tuple(not_none))
