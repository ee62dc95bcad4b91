"""Keeps the fields that a stored row has and its model lacks, as when a newer program wrote it."""

from collections.abc import Iterator
from itertools import groupby, takewhile
from typing import Any

from rlj_om.compat import core_schemas
from rlj_om.schema.documents.codec import Codec, UnreadableDocument
from rlj_om.schema.documents.reasons import same
from rlj_om.schema.records import document
from rlj_om.schema.records.document import Doc, DocumentForm
from rlj_om.schema.records.inner_classes import accounts_for
from rlj_om.schema.records.inner_models import item_type, member_types, model_of
from rlj_om.schema.values.types import FieldType

Member = tuple[type | None, str]  # an embedded model, or None for the row, and the name of a member that it lacks


def with_unknown(codec: Codec, new: Doc, old: Doc) -> Doc:
    """Return the new document with the old one's members that the model lacks, also those in embedded models.

    A member is left out if it would change what the model reads, as an old name that a validator looks for would.
    """
    if not codec.fields_with_models and old.data.keys() <= codec.own:
        return new
    unknown = [
        found for name in codec.fields_with_models for found in _unknown_within(old.data.get(name), codec.types[name])
    ]
    may_be_read = bool(unknown)
    # A model that allows extra members holds them already.
    if not (codec.allows_extra_fields or old.data.keys() <= codec.own):
        unknown += [(None, name) for name in old.data if name not in codec.own]
        may_be_read = may_be_read or core_schemas.validates_raw_input(codec.model)
    if not unknown:
        return new
    merged = _merged(codec, new, old, set(unknown))
    if not may_be_read or _read_alike(codec, new, merged):
        return merged
    harmless: set[Member] = set()
    for member in dict.fromkeys(unknown):
        if _read_alike(codec, new, _merged(codec, new, old, {*harmless, member})):
            harmless.add(member)
    return _merged(codec, new, old, harmless)


def _merged(codec: Codec, new: Doc, old: Doc, kept: set[Member]) -> Doc:
    """Return the new document with these members of the old one."""
    merged, stored = document.loads(new.text), document.loads(old.text)
    merged |= {name: value for name, value in stored.items() if (None, name.rstrip(document.COPY)) in kept}
    exact = document.exact_values(new.text)
    for name in codec.fields_with_models:
        declared = codec.types[name]
        if kept.isdisjoint(_unknown_within(old.data.get(name), declared)):
            continue
        merged[name] = _with_unknown_members(merged.get(name), stored[name], declared, kept)
        if document.OURS in merged:  # in redis-om's form, so it needs an exact copy
            merged.pop(name + document.COPY, None)
            exact_value = _with_unknown_members(exact.get(name), old.data[name], declared, kept)
            merged[name + document.TEXT_COPY] = document.dumps(exact_value).decode()
    return Doc(document.dumps(merged))


def _read_alike(codec: Codec, first: Doc, second: Doc) -> bool:
    """Tell whether the model reads the same values from two documents of one form."""
    form: DocumentForm = "shared" if document.OURS_MARK in first.text else "exact"
    try:
        return same(*codec.parse(document.page_of([first, second]), form))
    except UnreadableDocument:
        return False


def _unknown_here(value: Any, declared: FieldType) -> list[Member]:
    """List the stored members of an embedded model that are none of its fields."""
    model = model_of(value, declared)
    return [(model, name) for name in value if not accounts_for(model, name)] if model else []


def _unknown_within(value: Any, declared: FieldType) -> Iterator[Member]:
    """Yield the members that a stored value holds, at any depth, and that their embedded models lack."""
    if isinstance(value, list) and (of_items := item_type(declared)):
        for item in value:
            yield from _unknown_within(item, of_items)
    elif isinstance(value, dict):
        yield from _unknown_here(value, declared)
        for name, inner in member_types(value, declared).items():
            yield from _unknown_within(value[name], inner)


def _with_unknown_members(new: Any, old: Any, declared: FieldType, kept: set[Member]) -> Any:
    """Return the new value with those unknown members of the old one that are to be kept."""
    if isinstance(new, list) and isinstance(old, list) and (of_items := item_type(declared)):
        pairs = zip(new, _matching_old_items(new, old), strict=True)
        return [_with_unknown_members(item, before, of_items, kept) for item, before in pairs]
    if not isinstance(new, dict) or model_of(new, declared) is not model_of(old, declared):
        return new
    if _unknown_here(new, declared):  # the model has a serializer of its own, so its members are not its fields
        return new
    inner = {
        name: _with_unknown_members(new[name], old[name], kind, kept)
        for name, kind in member_types(old, declared).items()
        if name in new
    }
    return new | inner | {name: old[name] for model, name in _unknown_here(old, declared) if (model, name) in kept}


def _matching_old_items(new: list[Any], old: list[Any]) -> list[Any]:
    """Return, for each new item of a list, the old item that it was, or None.

    That is an old item with the same simple values. Failing that, and if the list has kept its length,
    it is the unmatched old item in the same position. Otherwise it is that in the same place after the last match.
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
    unmatched = set(range(len(old))).difference(matches)

    paired: list[Any] = []
    following = 0  # the old position after that of the last item that was matched
    for is_matched, run in groupby(matches, lambda match: match is not None):
        positions = list(run)
        if is_matched:
            following = (positions[-1] or 0) + 1
        elif len(new) == len(old):
            positions = [at if at in unmatched else None for at in range(len(paired), len(paired) + len(positions))]
        else:
            replaced = list(takewhile(unmatched.__contains__, range(following, len(old))))
            positions = [*replaced] if len(replaced) == len(positions) else positions
        paired += [None if at is None else old[at] for at in positions]
    return paired
