"""Keeps the fields that a stored row has and its model lacks, as when a newer program wrote it."""

from typing import Any

from rlj_om.schema import document
from rlj_om.schema.codec import Codec
from rlj_om.schema.document import Doc
from rlj_om.schema.types import FieldType, describe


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


def _inside(value: Any, declared: FieldType) -> tuple[dict[str, FieldType], list[str]]:
    """Of an embedded model's stored fields, the types of those that could hold more, and the unknown ones."""
    model = declared.model
    if not (model and isinstance(value, dict)) or declared.reshaped:
        return {}, []
    fields = model.model_fields
    nested = {k: describe(fields[k].annotation) for k, v in value.items() if k in fields and isinstance(v, dict | list)}
    if model.model_config.get("extra") == "allow":
        return nested, []
    return nested, [k for k in value if k not in fields and k not in model.model_computed_fields and k != "pk"]


def _has_unknown(value: Any, declared: FieldType) -> bool:
    if declared.element:
        return isinstance(value, list) and any(_has_unknown(item, declared.element) for item in value)
    nested, unknown = _inside(value, declared)
    return bool(unknown) or any(_has_unknown(value[name], inner) for name, inner in nested.items())


def _merged(new: Any, old: Any, declared: FieldType) -> Any:
    if declared.element and isinstance(new, list) and isinstance(old, list):
        return [_merged(item, before, declared.element) for item, before in zip(new, _paired(new, old), strict=True)]
    if not isinstance(new, dict):
        return new
    nested, unknown = _inside(old, declared)
    inner = {name: _merged(new[name], old[name], kind) for name, kind in nested.items() if name in new}
    return new | inner | {name: old[name] for name in unknown}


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
