"""Which values of its type a field allows, and how two such domains compare."""

import hashlib
from collections.abc import Iterable
from enum import Enum, Flag
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from rlj_om.schema.records.document import dumps, is_serializable
from rlj_om.schema.records.inner_classes import fields_of, has_fields, is_named_tuple
from rlj_om.schema.records.inner_models import constant_defaults, models_within
from rlj_om.schema.records.record import Domain
from rlj_om.schema.values import kinds
from rlj_om.schema.values.types import FieldType

_LIMITS = (
    *("gt", "ge", "lt", "le", "multiple_of", "allow_inf_nan", "max_digits", "decimal_places"),
    *("min_length", "max_length", "pattern", "uuid_version", "allowed_schemes"),
)


def domain_of(info: FieldInfo, declared: FieldType) -> Domain:
    """Describe the values that a model's field allows."""
    item = declared.element or declared
    members = () if declared.reshaped else _members(item)
    options = _describe_each(info.metadata) + _describe_annotations(info.annotation)
    is_described_by_record = members or has_fields(item.model) or (item.native and item.kind is not kinds.ANY)
    allows_anything = info.annotation is Any
    if not (is_described_by_record or allows_anything) or _is_tuple(info.annotation):
        options.append(_describe_type(info.annotation))
    elif declared.element and not item.nullable:
        options.append("no item is None")
    limits = hashlib.sha256(repr(options).encode()).hexdigest()[:8] if options else ""
    requires = {name for name, info in undescribed_fields(declared).items() if info.is_required()}
    return Domain(declared.nullable, members, limits, tuple(sorted(requires)))


def undescribed_models(declared: FieldType) -> list[type]:
    """List the models in a field whose own fields have no entries in the record, as those in a dict or a union."""
    return [] if has_fields((declared.element or declared).model) else models_within(declared)


def inner_defaults(declared: FieldType) -> tuple[tuple[str, str], ...]:
    """Pair `Class.field` with its constant default, as JSON, for each such field of the models in a dict or a union."""
    models = sorted(undescribed_models(declared), key=lambda model: (model.__module__, model.__qualname__))
    defaults = {f"{m.__name__}.{name}": default for m in models for name, default in constant_defaults(m).items()}
    return tuple(sorted(defaults.items()))


def optional_inner_fields(declared: FieldType) -> set[str]:
    """Name, as `Class.field`, the fields with any kind of default among those of the models in a dict or a union."""
    return {name for name, info in undescribed_fields(declared).items() if not info.is_required()}


def undescribed_fields(declared: FieldType) -> dict[str, FieldInfo]:
    """Return the fields of the models in a dict or a union, by `Class.field`."""
    models = sorted(undescribed_models(declared), key=lambda model: (model.__module__, model.__qualname__))
    return {f"{m.__name__}.{name}": info for m in models for name, info in fields_of(m).items()}


def required_but_lacked(old: Domain, declared: FieldType) -> list[str]:
    """Name the fields that the old domain requires of the models in a dict or a union, and that they now lack."""
    fields, classes = undescribed_fields(declared), {model.__name__ for model in undescribed_models(declared)}
    return [name for name in old.requires if name.rpartition(".")[0] in classes and name not in fields]


def _is_tuple(annotation: Any) -> bool:
    """Tell whether a type is a tuple, which the record takes for a list though its length may be fixed."""
    return any(get_origin(option) is tuple for option in (annotation, *get_args(annotation)))


def _members(declared: FieldType) -> tuple[str, ...]:
    """List an enum's or a Literal's values as JSON. A Flag has more values than members, so it gets no list."""
    python = declared.python
    is_enum = isinstance(python, type) and issubclass(python, Enum) and not issubclass(python, Flag)
    if not (declared.literals or is_enum):
        return ()
    values = [value for value in declared.literals or python if value is not None]
    return tuple(sorted({dumps(value).decode() for value in values})) if is_serializable(values) else ()


def _describe_type(annotation: Any, within: tuple[type, ...] = ()) -> str:
    """Describe a type in words that are the same in every process, leaving out whether it allows None.

    A digest of the words is stored, so they must not change. `within` holds the classes that enclose this one.
    """
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _describe_type(arguments[0], within)
    if origin is Literal:
        return repr(sorted(map(str, arguments)))
    if origin is not None:
        parts = [_describe_type(argument, within) for argument in arguments if argument is not type(None)]
        is_container = isinstance(origin, type) and origin.__name__ not in ("Union", "UnionType")
        if is_container:
            nullable = [type(None) in get_args(argument) for argument in arguments]
            return f"{origin.__name__}{parts}{nullable}"
        return "|".join(sorted(parts))
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        return repr(sorted(str(member.value) for member in annotation))
    fields = None if annotation in within else _fields_of_class(annotation)
    if fields is not None:
        return repr([_describe_field(name, info, (*within, annotation)) for name, info in fields.items()])
    return str(getattr(annotation, "__name__", ""))


def _fields_of_class(annotation: Any) -> dict[str, FieldInfo] | None:
    """Return the fields of a model, a TypedDict, a dataclass or a named tuple, or None for any other type."""
    is_model = isinstance(annotation, type) and issubclass(annotation, BaseModel)
    return fields_of(annotation) if is_model or has_fields(annotation) or is_named_tuple(annotation) else None


def _describe_field(name: str, info: FieldInfo, within: tuple[type, ...]) -> str:
    """Describe a field that has no entry in the record, as one of a model in a union or in a dict."""
    limits = _describe_each(info.metadata) + _describe_annotations(info.annotation)
    nullable = type(None) in get_args(info.annotation)
    return repr((name, _describe_type(info.annotation, within), nullable, info.is_required(), limits))


def _describe_annotations(annotation: Any) -> list[str]:
    """Describe the limits inside a type, as in `list[PositiveInt]` or `PositiveInt | None`."""
    arguments = get_args(annotation)
    if get_origin(annotation) is Annotated:
        return _describe_annotations(arguments[0]) + _describe_each(arguments[1:])
    return [words for argument in arguments for words in _describe_annotations(argument)]


def _describe_each(metadata: Iterable[Any]) -> list[str]:
    """Describe limits such as `max_length=5`. A function's code is not looked into."""
    described = []
    for item in metadata:
        if isinstance(item, FieldInfo):
            described += _describe_each(item.metadata)
        else:
            limits = {name: getattr(item, name, None) for name in _LIMITS}
            described += [f"{name}={limit!r}" for name, limit in limits.items() if limit is not None]
    return sorted(described)


def lost_values(old: Domain, new: Domain) -> list[str]:
    """Name the values that the old domain allows and the new one does not, leaving limits aside."""
    lost = ["None"] if old.nullable and not new.nullable else []
    if new.members and not old.members:
        return [*lost, f"a value other than {', '.join(new.members)}"]
    return lost + [member for member in old.members if new.members and member not in new.members]


def narrows(old: Domain, new: Domain) -> bool:
    """Tell whether the new domain might refuse a value that the old one allows."""
    return bool(lost_values(old, new)) or new.limits not in ("", old.limits)


def union(first: Domain, second: Domain) -> Domain:
    """Return a domain that allows all that either one does, and requires what the first does."""
    members = sorted({*first.members, *second.members}) if first.members and second.members else []
    limits = first.limits if first.limits == second.limits else ""
    return Domain(first.nullable or second.nullable, tuple(members), limits, first.requires)


def allows(domain: Domain, value: Any) -> bool:
    """Tell whether a field may hold this value or list, leaving limits aside."""
    if value is None:
        return domain.nullable
    items = value if isinstance(value, list | tuple | set | frozenset) else [value]
    return not domain.members or all(item is None or dumps(item).decode() in domain.members for item in items)
