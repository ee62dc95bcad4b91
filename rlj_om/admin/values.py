"""Converts between a field's values and the text that the pages show and the forms send."""

import base64
import dataclasses
import re
from collections import deque
from collections.abc import Mapping
from datetime import date, datetime, time, timedelta
from enum import Enum
from functools import cached_property
from typing import Any, get_args

import pydantic
from pydantic_core import to_json, to_jsonable_python

from rlj_om import FieldDescription

MASK = "**********"
_SECRET_TYPES = (pydantic.SecretStr, pydantic.SecretBytes, pydantic.Secret)
_EXAMPLES = {
    datetime: "As in 2026-03-04 15:30:00+00:00",
    date: "As in 2026-03-04",
    time: "As in 15:30:00",
    timedelta: "As in PT1H30M or 01:30:00",
    bytes: "Base64",
}
_JSON_CONFIG = pydantic.ConfigDict(val_json_bytes="base64", arbitrary_types_allowed=True)


def as_browser_sends(text: str) -> str:
    """Return text in a form that survives a form, which changes line breaks and NUL characters."""
    return re.sub(r"\r\n?", "\n", text).replace("\0", "\ufffd")


def _without_secrets(value: Any) -> Any:
    """Return a value as plain containers, with its secrets masked and its excluded fields left out.

    The models' own serializers are not used, since one may reveal a secret.
    """
    if isinstance(value, _SECRET_TYPES):
        return MASK
    if isinstance(value, pydantic.RootModel):
        return _without_secrets(value.root)
    if isinstance(value, pydantic.BaseModel) or dataclasses.is_dataclass(value):
        declared = getattr(type(value), "__pydantic_fields__", None) or getattr(value, "__dataclass_fields__", {})
        shown = [name for name, field in declared.items() if not _is_excluded(field)]
        extra = getattr(value, "model_extra", None) or {}
        return _without_secrets({name: getattr(value, name) for name in shown} | extra)
    if isinstance(value, Mapping):
        return {key: _without_secrets(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):  # sorted, so that every process shows the same text
        return sorted(map(_without_secrets, value), key=repr)
    if isinstance(value, list | tuple | deque):
        return list(map(_without_secrets, value))
    return value


def _markers_in(annotation: Any) -> list[Any]:
    """List the metadata of an annotation such as `Json[dict] | None`."""
    return [marker for option in get_args(annotation) for marker in getattr(option, "__metadata__", ())]


def _is_json_marker(marker: Any) -> bool:
    return type(marker).__name__ == "Json"  # to a type checker, pydantic.Json is not a class


class FieldText:
    """The text form of one field. A simple value is written as people write it, and any other as JSON."""

    def __init__(self, model: Any, description: FieldDescription) -> None:
        self.description = description
        self.name = description.name
        self.info = model.model_fields[self.name]
        value_type = description.value_type
        self.is_json = value_type is None and not description.choices
        self.is_text = value_type in (str, pydantic.EmailStr) and not description.choices
        self.is_bytes = value_type in (bytes, pydantic.SecretBytes)
        self.example = _EXAMPLES.get(value_type)
        # A constructor decodes what it is given for these types, and an assignment does not.
        inner_markers = _markers_in(self.info.annotation) if description.nullable else []
        self._markers = [*self.info.metadata, *inner_markers]
        self._annotation_decodes_json = any(map(_is_json_marker, inner_markers))
        self.is_comparable = not (self.is_json or description.secret)
        self.choices = {self.format(choice): choice for choice in description.choices if choice is not None}

    def format(self, value: Any) -> str:
        """Return a value's text, which is empty for None."""
        if value is None:
            return ""
        if self.is_json:
            plain = _without_secrets(value)
            return to_json(plain, bytes_mode="base64", fallback=str).decode()
        if isinstance(value, Enum):
            value = value.value
        if isinstance(value, bytes):
            return base64.b64encode(value).decode()
        if isinstance(value, bool):
            return "true" if value else "false"
        return str(value if isinstance(value, datetime) else to_jsonable_python(value, fallback=str))

    def parse(self, text: str) -> Any:
        """Return the value that text stands for, or raise ValueError with a message for the user."""
        if self.is_text:
            return text
        if self.choices:
            if text not in self.choices:
                raise ValueError(f"Choose one of {', '.join(self.choices)}.")
            return self.choices[text]
        try:
            if self.is_json:
                text = to_json(text).decode() if self._annotation_decodes_json else text
                return self._adapter.validate_json(f"[{text}]", by_name=True)[0]
            if self.is_bytes:
                return self.description.value_type(base64.b64decode(text, validate=True))
            return self._adapter.validate_strings(text)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"][1:]))
            raise ValueError(f"{place}: {problem['msg']}" if place else problem["msg"]) from None

    def for_constructor(self, value: Any) -> Any:
        """Return a value as the model's constructor takes it, which is encoded for a Json or Base64 field."""
        for marker in self._markers if value is not None else ():
            if _is_json_marker(marker):
                return to_json(value)
            if isinstance(marker, pydantic.EncodedStr):
                return marker.encode_str(value)
            if isinstance(marker, pydantic.EncodedBytes):
                return marker.encode(value)
        return value

    def survives_editing(self, value: Any) -> bool:
        """Say whether a value's text holds all of it. It does not if a secret inside it is masked, for example."""
        try:
            return value is None or not self.is_json or bool(self.parse(self.format(value)) == value)
        except ValueError:
            return False

    @cached_property
    def _adapter(self) -> pydantic.TypeAdapter[Any]:
        if self.is_json:  # in a tuple, since an adapter of a model takes no configuration
            return pydantic.TypeAdapter(tuple[self.info.annotation], config=_JSON_CONFIG)  # type: ignore[name-defined]
        return pydantic.TypeAdapter(self.description.value_type)


def _is_excluded(field: Any) -> bool:
    """Tell whether pydantic leaves a field out of dumps, always or for some values. A dataclass's field never is."""
    return bool(getattr(field, "exclude", False) or getattr(field, "exclude_if", None))
