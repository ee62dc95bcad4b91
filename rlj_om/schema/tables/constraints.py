"""The constraints that a model's `Meta` declares as objects: `Unique` and `ForeignKey`."""

from collections.abc import Mapping
from typing import Any, get_args

import msgspec
import pydantic
from msgspec.structs import replace

from rlj_om.errors import SchemaError
from rlj_om.schema.records.record import WRONG_TYPE_ERRORS, OnDelete, Path, plain_converter
from rlj_om.schema.values.kinds import GEO, KINDS
from rlj_om.schema.values.types import FieldType


class Unique:
    """Declares, in `Meta.unique_together`, fields that are unique among only some of the rows.

    `Unique("team", "slug", where={"deleted": None})` applies to the rows that have all the values in `where`.
    """

    def __init__(self, *fields: str, where: Mapping[str, Any] | None = None) -> None:
        has_names = fields and all(isinstance(name, str) for name in fields)
        if not has_names or not isinstance(where, Mapping | None):
            raise SchemaError("Unique takes names of fields, as in Unique('team', 'slug', where={'deleted': None}).")
        self.fields = fields
        self.where = dict(where or {})


class ForeignKey:
    """Declares, in `Meta.foreign_keys`, fields that together refer to a model's composite primary key.

    In `ForeignKey("filmid", "actorid", to="Role")` the fields are in the order of that key. `to` is the model or its
    name. A row with None in any of the fields refers to nothing.
    """

    def __init__(self, *fields: str, to: type | str, on_delete: OnDelete = "restrict") -> None:
        if not all(isinstance(name, str) for name in fields) or not 1 < len(set(fields)) == len(fields):
            raise SchemaError("ForeignKey takes the names of two or more fields. For one, use Field(foreign_key=...).")
        if not (isinstance(to, str) or getattr(to, "__table__", None)):
            raise SchemaError(f"A ForeignKey's `to` is a model or its name, not {to!r}.")
        if on_delete not in get_args(OnDelete):
            raise SchemaError(f"on_delete is 'restrict', 'cascade' or 'set_null', not {on_delete!r}.")
        self.fields = fields
        self.to = to
        self.on_delete = on_delete


def condition_path(model_name: str, path: Path, field_type: FieldType, nullable: bool, value: Any) -> Path:
    """Return the path by which a rule applies only where a field has this value, which must be one that it can have."""
    text = None
    try:
        is_unlisted = value is not None and field_type.literals and value not in field_type.literals
        if is_unlisted or (value is None and not nullable):
            raise ValueError("the field never has this value")
        if value is not None:
            if path.kind == GEO.name:
                raise TypeError("a point has no text")
            valid = pydantic.TypeAdapter(field_type.python or Any).validate_python(value)
            text = KINDS[path.kind].text(plain_converter(path)(valid))
    except WRONG_TYPE_ERRORS:
        raise SchemaError(f"Unique(where=...) cannot compare {model_name}.{path} with {value!r}.") from None
    return replace(path, equals=msgspec.json.encode(text).decode())
