"""A model's `Meta`: the settings that there are, and how they are inherited and changed."""

from collections.abc import Iterator
from typing import Any

from rlj_om.api.connection import default_client
from rlj_om.api.expressions.spelling import refuse_unknown
from rlj_om.compat.redis_om_classes import UlidPrimaryKey, install_meta
from rlj_om.errors import SchemaError


class _DefaultDatabase:
    """Gives the default client as the `Meta.database` of a model that names none."""

    def __get__(self, instance: object, owner: type) -> Any:
        return default_client()


DEFAULTS: dict[str, Any] = {
    "global_key_prefix": "",
    "model_key_prefix": None,  # the module's and the class's name
    "table_name": None,
    "database": None,
    "composite_key": None,
    "primary_key_pattern": "{pk}",
    "primary_key_creator_cls": UlidPrimaryKey,
    "unique_together": (),
    "foreign_keys": (),
    "no_overlap": (),
    "indexes": (),
    "rollups": (),
    "ttl": None,
    "partitions": 1,
    "partition_by": None,
    "exclusive": False,
    "feed": None,
    "cache": None,
    "embedded": False,
    # Only redis-om's own code reads these.
    "index_name": None,
    "primary_key": None,
    "encoding": "utf-8",
}
_NOT_INHERITED = ("model_key_prefix", "table_name", "index_name", "primary_key")
_FREE_TO_CHANGE = ("database", "primary_key_creator_cls", "primary_key", "index_name", "encoding")
_FIXED = ("composite_key", "embedded")  # the class is built from them


class _SettingsType(type):
    """The metaclass of each model's `Meta`, which checks and applies an assignment to a setting."""

    _model: Any
    _declared: dict[str, Any]

    def __setattr__(cls, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            _change_setting(cls._model, name, value)


class Settings(metaclass=_SettingsType):
    """The base of each model's `Meta`, which has every setting as an attribute."""

    database = _DefaultDatabase()


def _stated_settings(meta: type | None, model: type = object) -> dict[str, Any]:
    """Return the settings that a `class Meta` states, itself or through the classes that it derives from."""
    values: dict[str, Any] = {}
    for layer in reversed(meta.__mro__ if meta else ()):
        owner = vars(layer).get("_model")  # as in `class Meta(Other.Meta)`
        if owner and owner not in model.__mro__:
            values |= _merged_settings(owner.__mro__)
        elif not owner and layer is not Settings:
            values |= {k: v for k, v in vars(layer).items() if not k.startswith("_") and v is not None}
    return values


def _heritable(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in _NOT_INHERITED}


def _merged_settings(classes: tuple[type, ...]) -> dict[str, Any]:
    """Merge the settings of models and plain mixins. Those of earlier classes win."""
    values: dict[str, Any] = {}
    for cls in reversed(classes):
        meta = vars(cls).get("Meta")
        if isinstance(meta, _SettingsType):
            values = _heritable(values | meta._declared)
        elif not cls.__module__.startswith("redis_om."):
            values |= _stated_settings(meta)
    return values


def declared_settings(name: str, bases: tuple[type, ...], meta: type | None) -> dict[str, Any]:
    """Return every setting of a class that is yet to be made, with the inherited ones and the defaults."""
    oldest_first = dict.fromkeys(cls for base in reversed(bases) for cls in reversed(base.__mro__))
    values = _merged_settings(tuple(reversed(oldest_first))) | _stated_settings(meta)
    _refuse_unknown(name, values)
    return DEFAULTS | values


def install_settings(model: Any, meta: type | None) -> None:
    """Give a new model its own `Meta`, which has every setting and the private names of the one declared."""
    private = {name: getattr(meta, name) for name in dir(meta) if name[0] == "_" and name[:2] != "__"}
    own = {**private, "_model": model, "_declared": _stated_settings(meta, model), "__module__": model.__module__}
    install_meta(model, _SettingsType("Meta", (Settings,), own))
    _recompute_settings(model)


def _refuse_unknown(model_name: str, names: Any) -> None:
    advice = "Start the name of a setting of your own with an underscore."
    refuse_unknown(names, DEFAULTS, f"{model_name}.Meta has no setting", advice)


def _recompute_settings(model: Any) -> None:
    """Work out each of the model's settings afresh, and set it on the model's `Meta`."""
    values = DEFAULTS | _merged_settings(model.__mro__[1:]) | model.Meta._declared
    values["model_key_prefix"] = values["model_key_prefix"] or f"{model.__module__}.{model.__name__}"
    values["primary_key_pattern"] = values["primary_key_pattern"] or "{pk}"
    values["index_name"] = values["index_name"] or "{global_key_prefix}:{model_key_prefix}:index".format_map(values)
    for name, value in values.items():
        type.__setattr__(model.Meta, name, value)
    if values["database"] is None:
        del model.Meta.database


def _inheriting_models(model: Any, name: str) -> Iterator[Any]:
    """Yield a model, and the subclasses that take this setting from it."""
    yield model
    if name in _NOT_INHERITED:
        return
    for subclass in model.__subclasses__():
        if "Meta" in vars(subclass) and name not in subclass.Meta._declared:
            yield from _inheriting_models(subclass, name)


def _change_setting(model: Any, name: str, value: Any) -> None:
    """Change a setting of a model and of its heirs. Raise SchemaError if a table already depends on the old value."""
    _refuse_unknown(model.__name__, [name])
    heirs = list(_inheriting_models(model, name))
    changed = [heir for heir in heirs if name not in _FREE_TO_CHANGE and getattr(heir.Meta, name) != value]
    for heir in changed:
        if name in _FIXED or (heir.__table__ and heir.__table__.in_use):
            raise SchemaError(
                f"{heir.__name__}.Meta.{name} can no longer be changed. Set it in the class's Meta; "
                "for a key prefix that varies, use `with rlj_om.using(prefix=...)`."
            )
    model.Meta._declared[name] = value
    if value is None:
        del model.Meta._declared[name]
    for heir in heirs:
        _recompute_settings(heir)
    for heir in changed:
        if heir.__table__:
            heir.__table__.forget_settings()
