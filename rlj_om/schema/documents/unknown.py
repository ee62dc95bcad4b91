"""Keeps the fields that a stored row has and its model lacks, as when a newer program wrote it."""

from typing import Any

from rlj_om.compat import core_schemas
from rlj_om.schema.documents.codec import Codec
from rlj_om.schema.records import document
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.inner_models import member_types, model_of
from rlj_om.schema.values.types import FieldType


def with_unknown(codec: Codec, new: Doc, old: Doc) -> Doc:
    """Return the new document with the old one's members that the model lacks, also those in embedded models."""
    embedded = [name for name in codec.embedding if _has_unknown(old.data.get(name), codec.types[name])]
    if not embedded and (codec.open or old.data.keys() <= codec.own):
        return new
    merged, stored = document.loads(new.text), document.loads(old.text)
    if not codec.open:  # a model that allows extra members holds them already
        merged |= {name: value for name, value in stored.items() if name.rstrip(document.COPY) not in codec.own}
    exact = document.exact_values(new.text)
    for name in embedded:
        declared = codec.types[name]
        merged[name] = _with_unknown_members(merged.get(name), stored[name], declared)
        if document.OURS in merged:  # in redis-om's form, so it needs an exact copy
            merged.pop(name + document.COPY, None)
            exact_value = _with_unknown_members(exact.get(name), old.data[name], declared)
            merged[name + document.TEXT_COPY] = document.dumps(exact_value).decode()
    return Doc(document.dumps(merged))


def _unknown_names(value: Any, declared: FieldType) -> list[str]:
    """Name the stored members of an embedded model that are none of its fields."""
    model = model_of(value, declared)
    if model is None or model.model_config.get("extra") == "allow":
        return []
    fields, computed = model.model_fields, model.model_computed_fields
    return [name for name in value if name not in fields and name not in computed and name != "pk"]


def _has_unknown(value: Any, declared: FieldType) -> bool:
    """Tell whether a stored value holds, at any depth, a member that its embedded model lacks."""
    if declared.element:
        return isinstance(value, list) and any(_has_unknown(item, declared.element) for item in value)
    nested = member_types(value, declared)
    return bool(_unknown_names(value, declared)) or any(_has_unknown(value[k], inner) for k, inner in nested.items())


def _with_unknown_members(new: Any, old: Any, declared: FieldType, described: bool = True) -> Any:
    """Return the new value with the old one's unknown members. The record has the fields of a `described` model."""
    described = described and bool((declared.element or declared).model)
    if declared.element and isinstance(new, list) and isinstance(old, list):
        pairs = zip(new, _matching_old_items(new, old), strict=True)
        return [_with_unknown_members(item, before, declared.element, described) for item, before in pairs]
    model = model_of(old, declared)
    if not isinstance(new, dict) or model_of(new, declared) is not model:
        return new
    if _unknown_names(new, declared):  # the model has a serializer of its own, so its members are not its fields
        return new
    nested = member_types(old, declared)
    inner = {
        name: _with_unknown_members(new[name], old[name], kind, described)
        for name, kind in nested.items()
        if name in new
    }
    # `was` does not reach such a model, so its validator may read a field from an old name, which must then go.
    if model and not described and core_schemas.validates_raw_input(model):
        return new | inner
    return new | inner | {name: old[name] for name in _unknown_names(old, declared)}


def _matching_old_items(new: list[Any], old: list[Any]) -> list[Any]:
    """Return, for each new item of a list, the old item that it was, or None.

    That is an old item with the same simple values. Failing that, and if the list has kept its length,
    it is the unmatched old item in the same position.
    """
    sample = next((item for item in new if isinstance(item, dict)), {})
    simple_names = [name for name, value in sample.items() if not isinstance(value, dict | list)]

    def fingerprint(item: Any) -> bytes:
        return document.dumps([item.get(name) for name in simple_names] if isinstance(item, dict) else None)

    old_positions: dict[bytes, list[int]] = {}  # the last first, so that `pop` takes them in order
    for position, item in reversed(list(enumerate(old))):
        old_positions.setdefault(fingerprint(item), []).append(position)

    matches = []
    for item in new:
        candidates = old_positions.get(fingerprint(item))
        matches.append(candidates.pop() if candidates else None)
    unmatched = set(range(len(old))).difference(matches) if len(new) == len(old) else set()

    paired = []
    for position, match in enumerate(matches):
        if match is not None:
            paired.append(old[match])
        else:
            paired.append(old[position] if position in unmatched else None)
    return paired
