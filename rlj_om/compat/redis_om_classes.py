"""What our models need of redis-om's classes, beyond the names that it exports."""

from collections.abc import Callable
from typing import Annotated, Any, get_args, get_origin

from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined
from redis_om.model import model as stock
from redis_om.model.model import ModelMeta as ModelMeta
from redis_om.model.model import PrimaryKey as PrimaryKey
from redis_om.model.model import UlidPrimaryKey as UlidPrimaryKey

from rlj_om.compat.annotations import annotations_in

_OPTIONS = ("primary_key", "index", "sortable", "case_sensitive", "full_text_search", "vector_options", "expire")


def is_redis_om_model(cls: Any) -> bool:
    """Tell whether redis-om's own metaclass made the class."""
    return type(cls) is ModelMeta


def install_meta(model: Any, meta: type) -> None:
    """Set a model's `Meta`, also as the `_meta` that inherited methods such as `db` and `make_key` read."""
    model.Meta = model._meta = meta


def redeclare_field(value: Any, field: Callable[..., Any]) -> Any:
    """Turn a `redis_om.Field(...)`, also inside Annotated, into a call of `field`. Leave anything else as it is."""
    if get_origin(value) is Annotated and any(isinstance(arg, stock.FieldInfo) for arg in get_args(value)):
        return Annotated[tuple(redeclare_field(arg, field) for arg in get_args(value))]
    if not isinstance(value, stock.FieldInfo):
        return value
    options = {name: getattr(value, name) for name in _OPTIONS}
    given = {name: item for name, item in options.items() if item not in (None, PydanticUndefined)}
    if value.separator != stock.SINGLE_VALUE_TAG_FIELD_SEPARATOR:  # it has that one unasked
        given["separator"] = value.separator
    info = field(**{name: item for name, item in value._attributes_set.items() if name != "annotation"}, **given)
    info.metadata[:0] = value.metadata  # its constraints, such as gt=0
    return info


def redis_om_fields(mixin: type) -> dict[str, tuple[Any, FieldInfo]]:
    """Return the annotation and the declaration of each field that a class declares with redis-om's `Field`."""
    annotations = annotations_in(vars(mixin))
    declared = getattr(mixin, "__pydantic_fields__", None) or vars(mixin)
    return {
        name: (annotations.get(name, info.annotation), info)
        for name, info in declared.items()
        if isinstance(info, stock.FieldInfo) and name != "pk"
    }
