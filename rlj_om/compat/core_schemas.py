"""Validators and serializers for storage, made from pydantic's core schema.

A model's own are for its users: they follow aliases, may be strict, and dump loaded relations.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import pydantic
import redis_om
from pydantic.fields import FieldInfo
from pydantic_core import PydanticCustomError, SchemaSerializer, SchemaValidator, core_schema

from rlj_om.compat.prebuilt import build_without_prebuilt
from rlj_om.owned_caches import cached_on_owner

Schema = dict[str, Any]
IsStored = Callable[[FieldInfo], bool]
_FOR_USERS = ("validation_alias", "serialization_alias", "alias", "serialization_exclude_if")
_OPAQUE = ("default", "metadata", "expected", "members", "cls", "config")
_ENCODED = (pydantic.EncodedBytes, pydantic.EncodedStr)
STOCK_CONSTRUCTORS = (redis_om.JsonModel.__init__, redis_om.RedisModel.__init__)  # they ask the server for RedisJSON
_SIMPLE = ("int", "str", "bool", "float", "decimal", "date", "datetime")
_STORED_CONFIG = {"strict": False, "val_temporal_unit": "seconds", "val_json_bytes": "base64"}


def is_table(model: Any) -> bool:
    return getattr(model, "__table__", None) is not None


class _Storage:
    """Copies a core schema so that it goes by field names, and knows nothing of relations."""

    def __init__(
        self, reading: bool = False, blaming: bool = False, runs_init: bool = True, is_stored: IsStored | None = None
    ) -> None:
        self.reading = reading
        self.blaming = blaming  # whatever a field's validator raises becomes that field's error
        self.runs_init = runs_init
        self.is_stored = is_stored
        self.classes: set[type] = set()  # the models and dataclasses that it has met

    def of(self, model: type[pydantic.BaseModel]) -> Schema:
        schema: Schema = self._copy(model.__pydantic_core_schema__)
        return schema

    def _copy(self, node: Any) -> Any:
        if isinstance(node, list | tuple):
            return type(node)(map(self._copy, node))
        if not isinstance(node, dict):
            return node
        if not isinstance(node.get("type"), str):  # fields by name, or a union's choices by tag
            return {name: self._copy(item) for name, item in node.items()}
        if _decodes(node):  # the attribute holds what was decoded, so that is what is stored
            inner = self._copy(node.get("schema", {"type": "any"}))
            return {**inner, "ref": node["ref"]} if "ref" in node else inner
        # A date that was in the future when saved must stay readable.
        dropped = (*_FOR_USERS, "strict", "now_op") if self.reading else _FOR_USERS
        copy = {k: v if k in _OPAQUE else self._copy(v) for k, v in node.items() if k not in dropped}
        if copy["type"] in ("model", "dataclass"):
            self.classes.add(copy["cls"])
        if copy["type"] == "model-field" and self.blaming:
            holder = copy["schema"] if copy["schema"]["type"] == "default" else copy
            holder["schema"] = core_schema.no_info_wrap_validator_function(_blame, holder["schema"])
        return self._model(copy) if copy["type"] == "model" else copy

    def _model(self, schema: Schema) -> Schema:
        cls = schema["cls"]
        if is_table(cls):  # a row is its fields, whatever model_dump() makes of them
            schema.pop("serialization", None)
        config = schema["config"] = {**schema.get("config", {}), **(_STORED_CONFIG if self.reading else {})}
        config["ser_json_bytes"] = "base64"
        if config.get("extra_fields_behavior") == "forbid":
            config["extra_fields_behavior"] = "ignore"
        if self.is_stored and not schema.get("root_model"):
            for name, field in _fields_of(schema)[0]["fields"].items():
                field["serialization_exclude"] = not self.is_stored(cls.model_fields[name])
        own_init = schema.pop("custom_init", False) and cls.__init__ not in STOCK_CONSTRUCTORS
        if not (own_init and self.runs_init) or schema.get("root_model"):
            return schema
        # Pydantic would hand `__init__` the raw document, and validate that by the users' rules.
        reference = schema.pop("ref", None)
        return dict(
            core_schema.no_info_after_validator_function(partial(_through_init, self.reading), schema, ref=reference)
        )


def _decodes(node: Schema) -> bool:
    """Whether it is that of `Json`, `Base64Bytes` or their kin."""
    function = node["function"]["function"] if node["type"] == "function-after" else None
    return node["type"] == "json" or isinstance(getattr(function, "__self__", None), _ENCODED)


def _blame(value: Any, validate: Callable[[Any], Any]) -> Any:
    try:
        return validate(value)
    except (ValueError, AssertionError):
        raise
    except Exception as failure:
        message = (
            "its validator raised {failure}. A validator is also given the field's own value on saving, and the "
            "stored one on reading, so let it pass those through"
        )
        raise PydanticCustomError("validator_failed", message, {"failure": type(failure).__name__}) from failure


def _through_init(reading: bool, model: Any) -> Any:
    """The model as its own `__init__` makes it from its values."""
    cls: Any = type(model)
    made = cls.__new__(cls)
    vars(made)["__pydantic_validator__"] = _for_init(cls, reading)  # BaseModel.__init__ calls it, and so clears it
    made.__init__(**{**(model.model_extra or {}), **vars(model)})
    return made


@cached_on_owner()
def _for_init(model: type[pydantic.BaseModel], reading: bool) -> SchemaValidator:
    storage = _Storage(reading, runs_init=False)
    schema = storage.of(model)
    return build_without_prebuilt(SchemaValidator, storage.classes, schema)


def _fields_of(schema: Schema) -> tuple[Schema, bool]:
    """The schema of the top model's fields, and whether user code runs around them."""
    definitions = {item["ref"]: item for item in schema.get("definitions", [])}
    hooked = False
    while schema["type"] != "model-fields":
        hooked |= schema["type"].startswith("function")
        hooked |= bool(schema.get("post_init")) or any(k.startswith("str_") for k in schema.get("config", {}))
        schema = definitions[schema["schema_ref"]] if schema["type"] == "definition-ref" else schema["schema"]
    return schema, hooked


def _listed(schema: Schema) -> Any:
    return core_schema.list_schema(schema)


@cached_on_owner()
def attribute_validator(model: type[pydantic.BaseModel], blaming: bool = False) -> SchemaValidator:
    """Validates a list of dicts of attribute values into models."""
    storage = _Storage(blaming=blaming)
    schema = storage.of(model)
    return build_without_prebuilt(SchemaValidator, storage.classes, _listed(schema))


def storage_serializer(
    model: type[pydantic.BaseModel], is_stored: IsStored, left_out: Collection[str] = ()
) -> SchemaSerializer:
    """Dumps a list of models into dicts. `left_out` are computed fields."""
    storage = _Storage(runs_init=False, is_stored=is_stored)
    schema = storage.of(model)
    top, _ = _fields_of(schema)
    top["computed_fields"] = [f for f in top.get("computed_fields", ()) if f["property_name"] not in left_out]
    return build_without_prebuilt(SchemaSerializer, storage.classes, _listed(schema))


def document_validator(
    model: type[pydantic.BaseModel], key: Collection[str] = (), copies: Mapping[str, str] = {}, blaming: bool = False
) -> SchemaValidator:
    """Builds models from a JSON array of documents, preferring the members that `copies` gives for some fields."""
    storage = _Storage(reading=True, blaming=blaming)
    schema = storage.of(model)
    fields = _fields_of(schema)[0]["fields"]
    for name, copy in copies.items():
        fields[name]["validation_alias"] = [[copy], [name]]
    if "pk" in key:  # a stored row has its key; making one would cost a Python call a row
        fields["pk"]["schema"] = _unwrapped(fields["pk"]["schema"], ("default", "function-after", "nullable"))
    return build_without_prebuilt(SchemaValidator, storage.classes, _listed(schema), {"cache_strings": "keys"})


def _unwrapped(schema: Schema, wrappers: tuple[str, ...]) -> Schema:
    while schema["type"] in wrappers:
        schema = schema["schema"]
    return schema


def has_whole_row_hooks(model: type[pydantic.BaseModel]) -> bool:
    """Whether code of the user's sees the whole row as it is read, and so could make one field from others."""
    return issubclass(model, pydantic.RootModel) or _fields_of(_Storage(reading=True).of(model))[1]


def simple_fields(model: type[pydantic.BaseModel]) -> set[str]:
    """The fields that hold a number, text or a date which no validator can change."""
    top, hooked = _fields_of(_Storage(reading=True).of(model))
    fields = top["fields"]
    simple = {"pk"} & fields.keys()
    for name, field in fields.items():
        inner = _unwrapped(field["schema"], ("default", "nullable"))
        special = inner.keys() & {"strip_whitespace", "to_lower", "to_upper"}
        special |= inner.keys() & {"tz_constraint", "now_op"}
        if inner["type"] in _SIMPLE and not special and "default_factory" not in field["schema"]:
            simple.add(name)
    return set() if hooked else simple


def has_serializer(model: type[pydantic.BaseModel], name: str) -> bool:
    """Whether a decorated method of the user's decides the field's stored form."""
    decorators = model.__pydantic_decorators__
    named = any({name, "*"} & set(d.info.fields) for d in decorators.field_serializers.values())
    return named or (has_model_serializer(model) and not is_table(model))


def has_model_serializer(model: type[pydantic.BaseModel]) -> bool:
    """Tells whether a decorated method of the user's decides the form of the whole model."""
    return bool(model.__pydantic_decorators__.model_serializers)


def validates_raw_input(model: type[pydantic.BaseModel]) -> bool:
    """Tells whether a validator sees the model's stored members first, and so may read some that are no fields."""
    return any(found.info.mode != "after" for found in model.__pydantic_decorators__.model_validators.values())


@cached_on_owner()
def partial_validator(model: type[pydantic.BaseModel], names: frozenset[str]) -> SchemaValidator:
    """Validates a dict of just these fields, without the validators of the whole model. It gives a triple."""
    schema = _Storage().of(model)
    top, _ = _fields_of(schema)
    some: Any = {"type": "model-fields", "fields": {n: field for n, field in top["fields"].items() if n in names}}
    text_options: Any = {option: value for option, value in model.model_config.items() if option.startswith("str_")}
    return SchemaValidator(core_schema.definitions_schema(some, schema.get("definitions", [])), text_options)
