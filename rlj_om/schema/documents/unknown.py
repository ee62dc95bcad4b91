"""Keeps the fields that a stored row has and its model lacks, as when a newer program wrote it."""

from typing import Any

from rlj_om.compat import core_schemas
from rlj_om.schema.documents.codec import Codec
from rlj_om.schema.records import document
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.inner_models import member_types, model_of
from rlj_om.schema.values.types import FieldType


def with_unknown(codec: Codec, new: Doc, old: Doc) -> Doc:
    embedded = [name for name in codec.embedding if _has_unknown(old.data.get(name), codec.types[name])]
    if not embedded and (codec.open or old.data.keys() <= codec.own):
        return new
    raw, stored = document.loads(new.text), document.loads(old.text)
    if not codec.open:
        raw |= {name: value for name, value in stored.items() if name.rstrip(document.COPY) not in codec.own}
    exact = document.exact_values(new.text)
    for name in embedded:
        raw[name] = _merged(raw.get(name), stored[name], codec.types[name])
        if document.OURS in raw:  # in redis-om's form, so it needs an exact copy
            raw.pop(name + document.COPY, None)
            raw[name + document.TEXT_COPY] = document.dumps(
                _merged(exact.get(name), old.data[name], codec.types[name])
            ).decode()
    return Doc(document.dumps(raw))


def _unknown_names(value: Any, declared: FieldType) -> list[str]:
    """Names the stored members of an embedded model that are none of its fields."""
    model = model_of(value, declared)
    if model is None or model.model_config.get("extra") == "allow":
        return []
    fields, computed = model.model_fields, model.model_computed_fields
    return [name for name in value if name not in fields and name not in computed and name != "pk"]


def _has_unknown(value: Any, declared: FieldType) -> bool:
    if declared.element:
        return isinstance(value, list) and any(_has_unknown(item, declared.element) for item in value)
    nested = member_types(value, declared)
    return bool(_unknown_names(value, declared)) or any(_has_unknown(value[k], inner) for k, inner in nested.items())


def _merged(new: Any, old: Any, declared: FieldType, described: bool = True) -> Any:
    """Returns the new value with the old one's unknown members. The record has the fields of a `described` model."""
    described = described and bool((declared.element or declared).model)
    if declared.element and isinstance(new, list) and isinstance(old, list):
        pairs = zip(new, _paired(new, old), strict=True)
        return [_merged(item, before, declared.element, described) for item, before in pairs]
    model = model_of(old, declared)
    if not isinstance(new, dict) or model_of(new, declared) is not model:
        return new
    if _unknown_names(new, declared):  # the model has a serializer of its own, so its members are not its fields
        return new
    nested = member_types(old, declared)
    inner = {name: _merged(new[name], old[name], kind, described) for name, kind in nested.items() if name in new}
    # `was` does not reach such a model, so its validator may read a field from an old name, which must then go.
    if model and not described and core_schemas.validates_raw_input(model):
        return new | inner
    return new | inner | {name: old[name] for name in _unknown_names(old, declared)}


def _paired(new: list[Any], old: list[Any]) -> list[Any]:
    """For each new item the old one that it was: one that agrees with it, or else the one in its place."""
    names = next(([k for k, v in i.items() if not isinstance(v, dict | list)] for i in new if isinstance(i, dict)), [])

    def likeness(item: Any) -> bytes:
        return document.dumps([item.get(name) for name in names] if isinstance(item, dict) else None)

    places: dict[bytes, list[int]] = {}
    for place, item in reversed(list(enumerate(old))):
        places.setdefault(likeness(item), []).append(place)
    found = [alike.pop() if (alike := places.get(likeness(item))) else None for item in new]
    free = set(range(len(old))).difference(found) if len(new) == len(old) else set()
    return [old[own] if own is not None else old[place] if place in free else None for place, own in enumerate(found)]
