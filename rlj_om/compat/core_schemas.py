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
_USER_FACING_OPTIONS = ("validation_alias", "serialization_alias", "alias", "serialization_exclude_if")
# The values of these options are not schemas, so they are not copied.
_NOT_SCHEMAS = ("default", "metadata", "expected", "members", "cls", "config")
_ENCODED = (pydantic.EncodedBytes, pydantic.EncodedStr)
STOCK_CONSTRUCTORS = (redis_om.JsonModel.__init__, redis_om.RedisModel.__init__)  # they ask the server for RedisJSON
_SIMPLE_TYPES = ("int", "str", "bool", "float", "decimal", "date", "datetime", "timedelta")
_IMMUTABLE_TYPES = (*_SIMPLE_TYPES, "time", "uuid", "enum", "literal")
_HARMLESS_OPTIONS = {"type", "metadata", "serialization"}
_STORED_CONFIG = {"strict": False, "val_temporal_unit": "seconds", "val_json_bytes": "base64"}


def is_table(model: Any) -> bool:
    """Tell whether a model class is stored as a table, and not only embedded in one."""
    return getattr(model, "__table__", None) is not None


class _StorageSchemaCopier:
    """Copies a core schema so that it goes by field names, and knows nothing of relations."""

    def __init__(
        self,
        reading: bool = False,
        per_field_errors: bool = False,
        runs_init: bool = True,
        is_stored: IsStored | None = None,
    ) -> None:
        self.reading = reading  # the input is a stored document, not attribute values
        self.per_field_errors = per_field_errors  # whatever a field's validator raises becomes that field's error
        self.runs_init = runs_init  # models are passed through a user's own `__init__`
        self.is_stored = is_stored
        self.classes: set[type] = set()  # the models and dataclasses that it has met

    def copy_schema(self, model: type[pydantic.BaseModel]) -> Schema:
        """Return a copy of the model's core schema, changed for storage."""
        schema: Schema = self._copy(model.__pydantic_core_schema__)
        return schema

    def _copy(self, node: Any) -> Any:
        """Copy one part of a core schema and all below it, without the options that are only for users."""
        if isinstance(node, list | tuple):
            return type(node)(map(self._copy, node))
        if not isinstance(node, dict):
            return node
        if not isinstance(node.get("type"), str):  # fields by name, or a union's choices by tag
            return {name: self._copy(item) for name, item in node.items()}
        if _decodes_input(node):  # the attribute holds what was decoded, so that is what is stored
            inner = self._copy(node.get("schema", {"type": "any"}))
            return {**inner, "ref": node["ref"]} if "ref" in node else inner

        # `now_op` goes because a date that was in the future when saved must stay readable.
        dropped = (*_USER_FACING_OPTIONS, "strict", "now_op") if self.reading else _USER_FACING_OPTIONS
        copy = {
            option: value if option in _NOT_SCHEMAS else self._copy(value)
            for option, value in node.items()
            if option not in dropped
        }
        if copy["type"] in ("model", "dataclass"):
            self.classes.add(copy["cls"])
        if self.reading and copy["type"] in ("typed-dict", "dataclass"):
            _ignore_unknown_members(copy)
        if copy["type"] == "model-field" and self.per_field_errors:
            holder = copy["schema"] if copy["schema"]["type"] == "default" else copy
            holder["schema"] = core_schema.no_info_wrap_validator_function(_validate_as_field_error, holder["schema"])
        return self._adjust_model(copy) if copy["type"] == "model" else copy

    def _adjust_model(self, schema: Schema) -> Schema:
        """Give the copied schema of one model the settings for storage, and route it through any custom `__init__`."""
        cls = schema["cls"]
        is_root_model = schema.get("root_model")
        if is_table(cls):  # a row is its fields, whatever model_dump() makes of them
            schema.pop("serialization", None)

        config = schema["config"] = dict(schema.get("config", {}))
        if self.reading:
            config.update(_STORED_CONFIG)
        config["ser_json_bytes"] = "base64"
        if config.get("extra_fields_behavior") == "forbid":
            config["extra_fields_behavior"] = "ignore"

        if self.is_stored and not is_root_model:
            fields_schema, _ = _fields_of(schema)
            for name, field in fields_schema["fields"].items():
                field["serialization_exclude"] = not self.is_stored(cls.model_fields[name])

        has_custom_init = schema.pop("custom_init", False) and cls.__init__ not in STOCK_CONSTRUCTORS
        if not has_custom_init or not self.runs_init or is_root_model:
            return schema
        # Pydantic would hand `__init__` the raw document, and validate that by the users' rules.
        reference = schema.pop("ref", None)
        rebuild = partial(_rebuild_through_init, self.reading)
        return dict(core_schema.no_info_after_validator_function(rebuild, schema, ref=reference))


def _ignore_unknown_members(schema: Schema) -> None:
    """Have a TypedDict or a dataclass that forbids extra members pass over those that a newer program has stored."""
    if schema.get("extra_behavior") == "forbid":
        schema["extra_behavior"] = "ignore"
    if schema.get("config", {}).get("extra_fields_behavior") == "forbid":
        schema["config"] = {**schema["config"], "extra_fields_behavior": "ignore"}


def _decodes_input(node: Schema) -> bool:
    """Tell whether a schema decodes its input, as those of `Json` and `Base64Bytes` do."""
    function = node["function"]["function"] if node["type"] == "function-after" else None
    return node["type"] == "json" or isinstance(getattr(function, "__self__", None), _ENCODED)


def _validate_as_field_error(value: Any, validate: Callable[[Any], Any]) -> Any:
    """Validate one field, and report any exception of its validator as that field's validation error."""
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


def _rebuild_through_init(reading: bool, model: Any) -> Any:
    """Build a validated model again through its class's own `__init__`, from its values."""
    cls: Any = type(model)
    made = cls.__new__(cls)
    # BaseModel.__init__ calls it, and so clears it.
    vars(made)["__pydantic_validator__"] = _validator_for_init(cls, reading)
    made.__init__(**{**(model.model_extra or {}), **vars(model)})
    return made


@cached_on_owner()
def _validator_for_init(model: type[pydantic.BaseModel], reading: bool) -> SchemaValidator:
    """Return the validator that `BaseModel.__init__` is to use while a stored model is built again."""
    storage = _StorageSchemaCopier(reading, runs_init=False)
    schema = storage.copy_schema(model)
    return build_without_prebuilt(SchemaValidator, storage.classes, schema)


def _fields_of(schema: Schema) -> tuple[Schema, bool]:
    """Return the schema of the top model's fields, and whether hooks or options of the whole model can change them."""
    definitions = {item["ref"]: item for item in schema.get("definitions", [])}
    has_hooks = False
    while schema["type"] != "model-fields":
        runs_user_code = schema["type"].startswith("function") or schema.get("post_init")
        has_text_options = any(option.startswith("str_") for option in schema.get("config", {}))
        if runs_user_code or has_text_options:
            has_hooks = True
        schema = definitions[schema["schema_ref"]] if schema["type"] == "definition-ref" else schema["schema"]
    return schema, has_hooks


def _list_of(schema: Schema) -> Any:
    return core_schema.list_schema(schema)


@cached_on_owner()
def attribute_validator(model: type[pydantic.BaseModel], per_field_errors: bool = False) -> SchemaValidator:
    """Return a validator that makes a list of models from a list of dicts of attribute values."""
    storage = _StorageSchemaCopier(per_field_errors=per_field_errors)
    schema = storage.copy_schema(model)
    return build_without_prebuilt(SchemaValidator, storage.classes, _list_of(schema))


def storage_serializer(
    model: type[pydantic.BaseModel], is_stored: IsStored, left_out: Collection[str] = ()
) -> SchemaSerializer:
    """Return a serializer that dumps a list of models into dicts, without the computed fields in `left_out`."""
    storage = _StorageSchemaCopier(runs_init=False, is_stored=is_stored)
    schema = storage.copy_schema(model)
    top, _ = _fields_of(schema)
    top["computed_fields"] = [f for f in top.get("computed_fields", ()) if f["property_name"] not in left_out]
    return build_without_prebuilt(SchemaSerializer, storage.classes, _list_of(schema))


def document_validator(
    model: type[pydantic.BaseModel],
    key: Collection[str] = (),
    copies: Mapping[str, str] = {},
    per_field_errors: bool = False,
) -> SchemaValidator:
    """Return a validator that builds models from a JSON array of stored documents.

    `key` names the fields of the primary key. `copies` gives, for some fields, a member to read in preference.
    """
    storage = _StorageSchemaCopier(reading=True, per_field_errors=per_field_errors)
    schema = storage.copy_schema(model)
    fields = _fields_of(schema)[0]["fields"]
    for name, copy in copies.items():
        fields[name]["validation_alias"] = [[copy], [name]]
    if "pk" in key:  # a stored row has its key; making one would cost a Python call a row
        fields["pk"]["schema"] = _unwrapped(fields["pk"]["schema"], ("default", "function-after", "nullable"))
    return build_without_prebuilt(SchemaValidator, storage.classes, _list_of(schema), {"cache_strings": "keys"})


def _unwrapped(schema: Schema, wrappers: tuple[str, ...]) -> Schema:
    """Return the schema that is inside any wrappers of these types."""
    while schema["type"] in wrappers:
        schema = schema["schema"]
    return schema


def has_whole_row_hooks(model: type[pydantic.BaseModel]) -> bool:
    """Tell whether the user's code sees the whole row as it is read, and so could make one field from others."""
    return issubclass(model, pydantic.RootModel) or _fields_of(_StorageSchemaCopier(reading=True).copy_schema(model))[1]


def simple_fields(model: type[pydantic.BaseModel]) -> set[str]:
    """Name the fields that hold a number, text, a date or a duration which no validator can change."""
    fields_schema, has_hooks = _fields_of(_StorageSchemaCopier(reading=True).copy_schema(model))
    if has_hooks:
        return set()
    fields = fields_schema["fields"]
    simple: set[str] = {"pk"} & fields.keys()
    for name, field in fields.items():
        inner = _unwrapped(field["schema"], ("default", "nullable"))
        needs_pydantic = inner.keys() & {"strip_whitespace", "to_lower", "to_upper", "tz_constraint", "now_op"}
        has_factory = "default_factory" in field["schema"]
        if inner["type"] in _SIMPLE_TYPES and not needs_pydantic and not has_factory:
            simple.add(name)
    return simple


def immutable_fields(model: type[pydantic.BaseModel]) -> set[str]:
    """Name the fields whose values cannot be changed in place, and are read with none of the user's validators."""
    fields_schema, has_hooks = _fields_of(_StorageSchemaCopier(reading=True).copy_schema(model))
    fields = {} if has_hooks else fields_schema["fields"]
    inner = {name: _unwrapped(field["schema"], ("default", "nullable")) for name, field in fields.items()}
    return {name for name, schema in inner.items() if name == "pk" or schema["type"] in _IMMUTABLE_TYPES}


def only_converts_types(model: type[pydantic.BaseModel], key: Collection[str]) -> bool:
    """Tell whether reading a stored row only gives each field a plain type, with no limit, option or user's code.

    A datetime is not plain, since pydantic gives it a time zone of its own class.
    """
    fields_schema, has_hooks = _fields_of(_StorageSchemaCopier(reading=True).copy_schema(model))
    if has_hooks or model.__new__ is not object.__new__ or "allow_inf_nan" in model.model_config:
        return False
    for name, field in fields_schema["fields"].items():
        is_generated_key = name == "pk" and name in key  # see `document_validator`
        inner = _unwrapped(field["schema"], ("default", "nullable", *(["function-after"] if is_generated_key else [])))
        if inner["type"] not in _SIMPLE_TYPES or inner["type"] == "datetime" or inner.keys() - _HARMLESS_OPTIONS:
            return False
    return True


def has_serializer(model: type[pydantic.BaseModel], name: str) -> bool:
    """Tell whether a decorated method of the user's decides the field's stored form."""
    decorators = model.__pydantic_decorators__
    named = any({name, "*"} & set(d.info.fields) for d in decorators.field_serializers.values())
    return named or (has_model_serializer(model) and not is_table(model))


def has_model_serializer(model: Any) -> bool:
    """Tell whether a decorated method of the user's decides the form of the whole model."""
    return bool(model.__pydantic_decorators__.model_serializers)


def validates_raw_input(model: type[pydantic.BaseModel]) -> bool:
    """Tell whether a validator sees the model's stored members first, and so may read some that are no fields."""
    return any(found.info.mode != "after" for found in model.__pydantic_decorators__.model_validators.values())


@cached_on_owner()
def partial_validator(model: type[pydantic.BaseModel], names: frozenset[str]) -> SchemaValidator:
    """Return a validator for a dict of just these fields, which skips the validators of the whole model.

    Its result is a triple: the values, any extra members, and the names that were given.
    """
    schema = _StorageSchemaCopier().copy_schema(model)
    top, _ = _fields_of(schema)
    some: Any = {"type": "model-fields", "fields": {n: field for n, field in top["fields"].items() if n in names}}
    text_options: Any = {option: value for option, value in model.model_config.items() if option.startswith("str_")}
    return SchemaValidator(core_schema.definitions_schema(some, schema.get("definitions", [])), text_options)
