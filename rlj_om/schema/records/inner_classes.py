"""Describes alike the classes whose values are stored field by field: models, dataclasses and TypedDicts."""

import dataclasses
import sys
from typing import Any, TypeVar, get_origin

from pydantic import BaseModel, RootModel
from pydantic.fields import FieldInfo
from typing_extensions import get_type_hints, is_typeddict

from rlj_om.owned_caches import cached_on_owner
from rlj_om.schema.records.fields import type_of
from rlj_om.schema.values.types import FieldType, describe


def has_fields(cls: Any) -> bool:
    """Tell whether the values of a class are stored as objects, with a member for each field."""
    if isinstance(cls, type) and issubclass(cls, BaseModel):
        return not issubclass(cls, RootModel)
    return is_typeddict(cls) or dataclasses.is_dataclass(cls)


def is_named_tuple(cls: Any) -> bool:
    """Tell whether a class is a named tuple, which has fields but is stored as a list."""
    return isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")


@cached_on_owner()
def fields_of(cls: Any) -> dict[str, FieldInfo]:
    """Return the fields of a model, a dataclass, a TypedDict or a named tuple."""
    if issubclass(cls, BaseModel) or "__pydantic_fields__" in vars(cls):
        return dict(cls.__pydantic_fields__)
    hints = _annotations_of(cls)
    if dataclasses.is_dataclass(cls):
        return {
            field.name: FieldInfo.from_annotated_attribute(hints[field.name], field)
            for field in dataclasses.fields(cls)
        }
    optional = getattr(cls, "__optional_keys__", ())
    return {
        name: FieldInfo.from_annotated_attribute(hint, None) if name in optional else FieldInfo.from_annotation(hint)
        for name, hint in hints.items()
    }


def _annotations_of(cls: type) -> dict[str, Any]:
    """Return a class's annotations. A name in quotes that is local to a function counts as `Any`."""
    names: dict[str, Any] = {**vars(sys.modules.get(cls.__module__, sys)), cls.__name__: cls}
    while True:
        try:
            return get_type_hints(cls, localns=names, include_extras=True)
        except NameError as missing:
            if not missing.name or missing.name in names:
                raise
            names[missing.name] = Any


@cached_on_owner()
def field_types(cls: type) -> dict[str, FieldType]:
    """Return the type of each of a class's fields."""
    if issubclass(cls, BaseModel):
        return {name: type_of(cls, name) for name in cls.model_fields}
    return {name: describe(info.annotation, info.metadata) for name, info in fields_of(cls).items()}


def field_types_as(declared: FieldType) -> dict[str, FieldType]:
    """Return the types of a class's fields, with the arguments of a generic class in place of its type variables."""
    cls = declared.python
    given = dict(zip(getattr(cls, "__parameters__", ()), declared.arguments, strict=False))
    if not given:
        return field_types(cls)
    return {
        name: describe(_substituted(info.annotation, given), info.metadata) for name, info in fields_of(cls).items()
    }


def _substituted(annotation: Any, given: dict[Any, Any]) -> Any:
    """Return an annotation with the given types in place of its type variables."""
    if isinstance(annotation, TypeVar):
        return given.get(annotation, Any)
    variables = getattr(annotation, "__parameters__", ()) if get_origin(annotation) else ()
    return annotation[tuple(given.get(variable, Any) for variable in variables)] if variables else annotation


def accounts_for(cls: type, name: str) -> bool:
    """Tell whether a class reads a stored member of this name, or makes it."""
    if name in fields_of(cls):
        return True
    if issubclass(cls, BaseModel):
        return name == "pk" or name in cls.model_computed_fields or cls.model_config.get("extra") == "allow"
    return any(name in vars(base) for base in cls.__mro__ if dataclasses.is_dataclass(base))  # a computed field
