"""Makes a new model from the keywords of `create` or `get_or_create`."""

import inspect
from typing import Any

import pydantic

from rlj_om.api.expressions import operands
from rlj_om.api.expressions.sources import table_of
from rlj_om.api.writes.assigning import argument_for
from rlj_om.owned_caches import cached_on_owner
from rlj_om.schema.documents.invalid import invalid_row
from rlj_om.write.updates import assigned_in


def take_ttl(model: Any, keywords: dict[str, Any]) -> Any:
    """Remove `ttl` from the keywords and return it, unless the model has a field of that name."""
    return keywords.pop("ttl") if "ttl" in keywords and "ttl" not in _constructor_keywords(model) else None


def new_row(model: Any, keywords: dict[str, Any]) -> Any:
    """Build a model. It refuses the names that the constructor would drop in silence."""
    if not keywords.keys() <= _constructor_keywords(model):
        keywords = constructor_arguments(model, keywords)
    try:
        return model(**keywords)
    except pydantic.ValidationError as error:
        raise _invalid(model, keywords, error) from None


def constructor_arguments(model: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords as the constructor takes them. Raise QueryError for a name that is no field."""
    table, known = table_of(model), _constructor_keywords(model)
    takes_extras = model.model_config.get("extra") == "allow"
    arguments = {name: value for name, value in keywords.items() if name in known}
    others = {name: value for name, value in keywords.items() if name not in known}
    for name, value in with_key_fields(model, others).items():
        first, *inner = name.split("__")
        if takes_extras and first not in model.model_fields:
            arguments[name] = value
            continue
        table.source.column(first, *inner)
        argument = first if first in arguments else argument_for(model, first)
        arguments[argument] = assigned_in(arguments.get(argument), inner, value)
    return arguments


def with_key_fields(model: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords with the fields of the primary key in place of `pk`."""
    if "pk" not in keywords:
        return keywords
    table, others = table_of(model), dict(keywords)
    key = others.pop("pk")
    values = operands.key_value(table, key) if table.key.composite else [key]
    return dict(zip(table.key.names, values, strict=True)) | others


@cached_on_owner()
def _constructor_keywords(model: Any) -> frozenset[str]:
    """Return the names that the constructor reads: fields, aliases, relations and `__init__` parameters."""
    config = table_of(model).completed.model_config
    names = {*model.__relations__, *model.model_computed_fields}  # model_dump() gives the computed fields too
    for name, info in model.model_fields.items():
        names.add(argument_for(model, name))
        if config.get("validate_by_name"):
            names.add(name)
        if config.get("validate_by_alias", True):
            names.update(_alias_keywords(info.validation_alias))
    for base in model.__mro__:
        constructor = inspect.unwrap(vars(base).get("__init__", object.__init__))
        if inspect.isfunction(constructor):
            _, *parameters = inspect.signature(constructor).parameters.values()
            names.update(p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    return frozenset(names)


def _alias_keywords(alias: Any) -> list[str]:
    """List the keywords that a field's validation alias accepts."""
    if isinstance(alias, pydantic.AliasChoices):
        return [name for choice in alias.choices for name in _alias_keywords(choice)]
    if isinstance(alias, pydantic.AliasPath):
        return [str(alias.path[0])]
    return [alias] if alias else []


def _invalid(model: Any, arguments: dict[str, Any], error: pydantic.ValidationError) -> Exception:
    """Return the error that `save` gives for the same values. Its message omits them, as they may be secret."""
    table, problems = table_of(model), error.errors(include_url=False)
    field_names = {argument_for(model, name): name for name in model.model_fields}
    key = table.key.from_values(
        {name: arguments.get(alias, arguments.get(name)) for alias, name in field_names.items()}
    )
    places = [str(problem["loc"][0]) for problem in problems if problem["loc"]]
    fields = tuple(dict.fromkeys(field_names.get(place, place) for place in places))
    reasons = "; ".join(f"{'.'.join(map(str, p['loc'])) or 'the row'}: {p['msg']}" for p in problems)
    message = f"{table.name} {key!r} is not valid: {reasons}"
    return invalid_row(message, table.name, problems, model=model, key=key, fields=fields)
