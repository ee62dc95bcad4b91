"""What a model declares of one field: its options, its type, and its value in rows that lack it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args, get_origin, get_type_hints

from pydantic import BaseModel
from pydantic_core import PydanticUndefined

from rlj_om.compat import core_schemas, pydantic_classes
from rlj_om.errors import SchemaError
from rlj_om.schema.records.defaults import path_default
from rlj_om.schema.records.options import FieldOptions, is_stored, options_of
from rlj_om.schema.values.kinds import SECRETS
from rlj_om.schema.values.types import FieldType, describe, one_of


@dataclass(frozen=True)
class FieldDeclaration:
    """The options, the type and the indexed default of one field."""

    options: FieldOptions
    type: FieldType
    default: str = "null"  # as JSON


def require_complete(model: type[BaseModel]) -> type[BaseModel]:
    """Return the model, or raise SchemaError if one of its annotations names a type that is not defined."""
    if not pydantic_classes.try_to_complete(model):
        raise SchemaError(
            f"{model.__name__} names a type that is not defined. Define or import it, "
            f"and if that is in a function, call {model.__name__}.model_rebuild()."
        )
    return model


def type_of(model: type[BaseModel], name: str) -> FieldType:
    """Return the type of a model's field, allowing for its default, its serializers and its options."""
    info = model.model_fields[name]
    found = describe(info.annotation, info.metadata)
    if options_of(info).auto or (options_of(info).primary_key and name == "pk"):  # None only until it is saved
        return replace(found, nullable=False)
    reshaped = found.reshaped or core_schemas.has_serializer(model, name) or not is_stored(info)
    return replace(found, nullable=found.nullable or info.default is None, reshaped=reshaped)


def declared_in(models: Sequence[type[BaseModel]], name: str) -> FieldDeclaration | None:
    """Describe a field of a model, or of the models of a union. Return None if none of them has it."""
    found = list(filter(None, (_declared(model, name) for model in models)))
    if not found:
        return None
    if len(models) == 1:
        return found[0]
    merged = one_of([field.type for field in found])
    options = next((field.options for field in found if field.options.unique), found[0].options)
    nullable = merged.nullable or len(found) < len(models)
    # It counts as reshaped because no index can follow a field that differs from row to row.
    return FieldDeclaration(options, replace(merged, reshaped=True, nullable=nullable))


def _declared(model: type[BaseModel], name: str) -> FieldDeclaration | None:
    """Describe one model's field or computed field, or return None if it has none of that name."""
    if name in model.model_computed_fields:  # it is computed on reading, so what is stored may be out of date
        return FieldDeclaration(
            FieldOptions(computed=True), replace(describe(_return_type(model, name)), reshaped=True)
        )
    if name not in model.model_fields:
        return None
    if not pydantic_classes.is_resolved(model.model_fields[name]):
        require_complete(model)
    info = model.model_fields[name]
    return FieldDeclaration(options_of(info), type_of(model, name), path_default(info))


def _return_type(model: type[BaseModel], name: str) -> Any:
    """Return the annotation of a computed field's value."""
    info = model.model_computed_fields[name]
    if info.return_type is not PydanticUndefined:
        return info.return_type
    getter: Any = info.wrapped_property
    try:
        return get_type_hints(getattr(getter, "fget", None) or getter.func)["return"]
    except NameError:  # it names, in quotes, a class that is local to a function
        return Any


def is_concealed(model: type[BaseModel], names: Sequence[str]) -> bool:
    """Tell whether a field, or one on the way to it or inside it, is excluded from dumps or is a secret."""
    info = model.model_fields.get(names[0])
    if info is None:
        return False
    parts = list(_types_in(info.annotation))
    if info.exclude or info.exclude_if or any(issubclass(part, SECRETS) for part in parts):
        return True
    inner_models = [part for part in parts if issubclass(part, BaseModel)]
    if len(names) == 1:  # a whole embedded model counts, since it may hold such a field at any depth
        return bool(inner_models)
    return any(is_concealed(inner, names[1:]) for inner in inner_models)


def _types_in(annotation: Any, entered: tuple[Any, ...] = ()) -> Iterator[type]:
    """Yield the classes that an annotation names, at any depth, and through each NewType and type alias."""
    outer = get_origin(annotation) or annotation
    if isinstance(outer, type):
        yield outer
    elif outer not in entered:  # an alias may name itself
        meaning = getattr(outer, "__supertype__", None) or getattr(outer, "__value__", None)
        if meaning is not None:
            yield from _types_in(meaning, (*entered, outer))
    for argument in get_args(annotation):
        yield from _types_in(argument, entered)
