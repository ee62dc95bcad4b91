"""Follows stored values into their embedded models, also into those in dicts and unions.

A dataclass or a TypedDict counts as a model here.
"""

from collections.abc import Iterator
from typing import Any

from pydantic import RootModel
from pydantic.fields import FieldInfo

from rlj_om.compat import core_schemas
from rlj_om.owned_caches import cached_on_owner
from rlj_om.schema.records.defaults import constant_default
from rlj_om.schema.records.document import dumps, loads
from rlj_om.schema.records.inner_classes import field_types, field_types_as, fields_of, has_fields, is_named_tuple
from rlj_om.schema.records.options import is_stored, options_of
from rlj_om.schema.records.record import Data
from rlj_om.schema.values import kinds
from rlj_om.schema.values.types import FieldType, describe, one_of

Place = tuple[str | int, ...]  # the keys and positions that lead into a stored value


def _always_stored(model: type) -> dict[str, FieldInfo]:
    """Return the fields that a stored object lacks only if another version of its model wrote it."""
    if hasattr(model, "__pydantic_decorators__") and core_schemas.has_model_serializer(model):
        return {}  # it may leave any of them out
    return {
        name: info
        for name, info in fields_of(model).items()
        if is_stored(info) and not (info.exclude_if or options_of(info).primary_key)
    }


@cached_on_owner()
def made_by_factories(model: type) -> tuple[str, ...]:
    """Name the stored fields whose defaults are made anew each time."""
    fields = _always_stored(model)
    return tuple(name for name, info in fields.items() if info.default_factory and not constant_default(info))


def constant_defaults(model: type) -> dict[str, str]:
    """Return, as JSON, the default of each stored field that has one which is always the same."""
    return {name: default for name, info in _always_stored(model).items() if (default := constant_default(info))}


def _stored_forms(declared: FieldType) -> list[FieldType]:
    """List the types that a value can be stored as, looking through unions, root models and named tuples."""
    if declared.reshaped or declared.kind is not kinds.ANY:
        return []
    if declared.alternatives:
        return [form for alternative in declared.alternatives for form in _stored_forms(alternative)]
    if declared.model and issubclass(declared.model, RootModel):
        return _stored_forms(field_types(declared.model)["root"])
    if is_named_tuple(declared.python):
        return [_as_list(declared.python)]
    return [declared]


@cached_on_owner()
def _as_list(named_tuple: type) -> FieldType:
    """Return the type of the list that a named tuple is stored as."""
    return FieldType(kinds.ANY, list, element=one_of(list(field_types(named_tuple).values())))


def item_type(declared: FieldType) -> FieldType | None:
    """Return the type of a value's items where it is stored as a list, or None if it never is."""
    items = [form.element for form in _stored_forms(declared) if form.element]
    return one_of(items) if len(items) > 1 else next(iter(items), None)


def outermost_models(declared: FieldType) -> tuple[type, ...]:
    """List the models that a value, or the items of its lists and dicts, can be, and those given to a generic one."""
    models, types = [], [declared]
    for each in types:  # the list grows as it is read
        for form in _stored_forms(each):
            item = form.element or form.values
            if item and not any(item is met for met in types):  # a root model may hold itself
                types.append(item)
            elif has_fields(form.python):
                models.append(form.python)
                types += map(describe, form.arguments)
    return tuple(dict.fromkeys(models))


def models_within(declared: FieldType) -> list[type]:
    """List the models that a value can hold, at any depth."""
    found = list(outermost_models(declared))
    for model in found:  # the list grows as it is read
        inner = {inner for kind in field_types(model).values() for inner in outermost_models(kind)}
        found += inner.difference(found)
    return found


def model_of(value: Any, declared: FieldType) -> type | None:
    """Return the model that a stored object is. In a union, that is the one whose tags and fields fit it best."""
    if not isinstance(value, dict):
        return None
    forms = _stored_forms(declared)
    models: list[type] = [form.python for form in forms if has_fields(form.python)]
    if len(forms) == 1 or not models:
        return next(iter(models), None)
    best = max(models, key=lambda model: _fitness(model, value))
    may_be_plain_dict = any(form.values or form.python in (dict, None) for form in forms)
    return None if may_be_plain_dict and not all(_fitness(best, value)[:3]) else best


def _fitness(model: type, value: Data) -> tuple[bool, bool, int, int]:
    """Rank how well an object fits a model: by Literal tags, required fields, shared fields, then fewest fields."""
    fields = fields_of(model)
    tags = {name: kind.literals for name, kind in field_types(model).items() if kind.literals and name in value}
    has_its_tags = all(dumps(value[name]) in map(dumps, literals) for name, literals in tags.items())
    has_what_it_requires = all(name in value for name, info in fields.items() if info.is_required())
    return has_its_tags, has_what_it_requires, len(fields.keys() & value.keys()), -len(fields)


def member_types(value: Any, declared: FieldType) -> dict[str, FieldType]:
    """Return the types of those members of a stored object that could hold an embedded model."""
    if not isinstance(value, dict):
        return {}
    if model := model_of(value, declared):
        types = field_types_as(next(form for form in _stored_forms(declared) if form.python is model))
    else:
        values = [form.values for form in _stored_forms(declared) if form.values]
        types = dict.fromkeys(value, one_of(values)) if values else {}
    return {name: kind for name, kind in types.items() if isinstance(value.get(name), dict | list)}


def _stored_models(value: Any, declared: FieldType, place: Place = ()) -> Iterator[tuple[Place, Data, type]]:
    """Yield each object in a stored value that is a model, with its place and its class."""
    parts: list[tuple[str | int, FieldType]] = list(member_types(value, declared).items())
    if isinstance(value, list) and (item := item_type(declared)):
        parts = [(position, item) for position in range(len(value))]
    if model := model_of(value, declared):
        yield place, value, model
    for step, kind in parts:
        yield from _stored_models(value[step], kind, (*place, step))


def missing_factory_values(value: Any, declared: FieldType) -> Iterator[Place]:
    """Yield the place of each value that is missing and that a factory would make."""
    for place, stored, model in _stored_models(value, declared):
        yield from ((*place, name) for name in made_by_factories(model) if name not in stored)


def holds_member(value: Any, declared: FieldType, member: str) -> bool:
    """Tell whether a model in a stored value has this member, which is given as `Class.field`."""
    class_name, _, name = member.rpartition(".")
    return any(model.__name__ == class_name and name in stored for _, stored, model in _stored_models(value, declared))


def give_defaults(value: Any, declared: FieldType, defaults: dict[str, str]) -> bool:
    """Give the models in a stored value, in place, those of these defaults that they lack. Return whether any did.

    `defaults` has JSON by `Class.field`.
    """
    has_given = False
    for _, stored, model in _stored_models(value, declared):
        for name in fields_of(model):
            if name not in stored and (default := defaults.get(f"{model.__name__}.{name}")):
                stored[name], has_given = loads(default), True
    return has_given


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
