"""Follows stored values into their embedded models, also into those in dicts and unions."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, RootModel

from rlj_om.compat import core_schemas
from rlj_om.owned_caches import cached_on_owner
from rlj_om.schema.records.defaults import constant_default
from rlj_om.schema.records.document import dumps
from rlj_om.schema.records.fields import type_of
from rlj_om.schema.records.options import is_stored, options_of
from rlj_om.schema.records.record import Data
from rlj_om.schema.values.types import FieldType

Model = type[BaseModel]


@cached_on_owner()
def field_types(model: Model) -> dict[str, FieldType]:
    """Return the type of each of a model's fields."""
    return {name: type_of(model, name) for name in model.model_fields}


@cached_on_owner()
def made_by_factories(model: Model) -> tuple[str, ...]:
    """Name the stored fields whose defaults are made anew each time."""
    if core_schemas.has_model_serializer(model):  # it may leave any of them out
        return ()
    names = []
    for name, info in model.model_fields.items():
        is_always_stored = is_stored(info) and not (info.exclude_if or options_of(info).primary_key)
        if is_always_stored and not (info.is_required() or constant_default(info)):
            names.append(name)
    return tuple(names)


def outermost_models(declared: FieldType) -> tuple[Model, ...]:
    """List the models that a value, or the items of its lists and dicts, can be, if they are stored field by field."""
    if declared.reshaped:
        return ()
    item = declared.element or declared.values
    if item:
        return outermost_models(item)
    return () if any(issubclass(model, RootModel) for model in declared.models) else declared.models


def models_within(declared: FieldType) -> list[Model]:
    """List the models that a value can hold, at any depth."""
    found = list(outermost_models(declared))
    for model in found:  # the list grows as it is read
        inner = {inner for kind in field_types(model).values() for inner in outermost_models(kind)}
        found += inner.difference(found)
    return found


def model_of(value: Any, declared: FieldType) -> Model | None:
    """Return the model that a stored object is. In a union, that is the one whose tags and fields fit it best."""
    if not isinstance(value, dict) or declared.element or declared.values:
        return None
    models = outermost_models(declared)
    return max(models, key=lambda model: _fitness(model, value)) if len(models) > 1 else next(iter(models), None)


def _fitness(model: Model, value: Data) -> tuple[bool, bool, int, int]:
    """Rank how well an object fits a model: by Literal tags, required fields, shared fields, then fewest fields."""
    fields = model.model_fields
    tags = {name: kind.literals for name, kind in field_types(model).items() if kind.literals and name in value}
    has_its_tags = all(dumps(value[name]) in map(dumps, literals) for name, literals in tags.items())
    has_what_it_requires = all(name in value for name, info in fields.items() if info.is_required())
    return has_its_tags, has_what_it_requires, len(fields.keys() & value.keys()), -len(fields)


def member_types(value: Any, declared: FieldType) -> dict[str, FieldType]:
    """Return the types of those members of a stored object that could hold an embedded model."""
    if declared.reshaped or not isinstance(value, dict):
        return {}
    if declared.values:
        return dict.fromkeys(value, declared.values)
    model = model_of(value, declared)
    types = field_types(model) if model else {}
    return {name: kind for name, kind in types.items() if isinstance(value.get(name), dict | list)}


def missing_factory_values(value: Any, declared: FieldType) -> Iterator[tuple[str | int, ...]]:
    """Yield the place, as keys and positions, of each value that is missing and that a factory would make."""
    parts: list[tuple[str | int, FieldType]] = list(member_types(value, declared).items())
    if declared.element and isinstance(value, list) and not declared.reshaped:
        parts = [(position, declared.element) for position in range(len(value))]
    model = model_of(value, declared)
    if model:
        yield from ((name,) for name in made_by_factories(model) if name not in value)
    for step, kind in parts:
        yield from ((step, *place) for place in missing_factory_values(value[step], kind))


def copy_factory_values(value: Any, source: Any, declared: FieldType) -> None:
    """Give a stored value, in place, the missing values of its factories that a later version of it has."""
    for *steps, name in list(missing_factory_values(value, declared)):
        holder, given = value, source
        try:
            for step in steps:
                holder, given = holder[step], given[step]
            holder[name] = given[name]
        except (LookupError, TypeError):  # that part has been removed since
            continue
