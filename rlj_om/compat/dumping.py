"""Puts loaded relations into `model_dump()`, and describes them in JSON Schema.

Not as computed fields: pydantic would read an unloaded one, which must raise, or know it by another name.
"""

from collections.abc import Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol

from pydantic_core import SchemaSerializer, core_schema

from rlj_om.compat.core_schemas import Schema

_dump = SchemaSerializer(core_schema.any_schema()).to_python
_OPTIONS = ("mode", "include", "exclude", "by_alias", "exclude_unset", "exclude_defaults", "exclude_none", "context")


class _Walk:
    """Keeps one dump from following rows that refer to each other in a circle."""

    def __init__(self) -> None:
        self.closed: set[int] = set()  # the ids of rows whose relations are not to be dumped again
        self.repeats = 0  # how often such a row has been met


_walk: ContextVar[_Walk | None] = ContextVar("rlj_om_dump", default=None)


class DumpedRelation(Protocol):
    @property
    def many(self) -> bool: ...

    @property
    def target(self) -> Any: ...


def add_relations(schema: Schema, relations: Mapping[str, DumpedRelation]) -> None:
    """Changes a model's core schema."""
    while schema["type"] != "model":
        schema = schema["schema"]
    metadata = schema.setdefault("metadata", {})
    if "rlj_relations" in metadata:  # pydantic reuses a finished model's schema inside others
        return
    metadata["rlj_relations"] = True
    metadata.setdefault("pydantic_js_functions", []).append(partial(_describe, relations))
    ours = {"type": "function-wrap", "function": partial(_serialize, relations), "info_arg": True}
    users = schema.setdefault("serialization", ours)
    if users is not ours and users["type"] == "function-wrap":
        users["schema"] = {**{k: v for k, v in schema.items() if k != "ref"}, "serialization": ours}


def _serialize(relations: Mapping[str, DumpedRelation], model: Any, handler: Any, info: Any) -> Any:
    data, state = handler(model), model.__dict__
    loaded = {name: state[name] for name in relations if name in state}
    if info.exclude_none:
        loaded = {name: value for name, value in loaded.items() if value is not None}
    if loaded and not info.round_trip:
        data.update(_dump_relations(model, loaded, info))
    return data


def _dump_relations(model: Any, loaded: dict[str, Any], info: Any) -> Any:
    """A row that is met again by way of its own relations is dumped without them."""
    walk = _walk.get() or _Walk()
    if id(model) in walk.closed:
        walk.repeats += 1
        return {}
    walk.closed.add(id(model))
    token, repeats = _walk.set(walk), walk.repeats
    try:
        return _dump(loaded, **{option: getattr(info, option) for option in _OPTIONS})
    finally:
        _walk.reset(token)
        if walk.repeats == repeats:  # a row on a circle stays closed, or each path through it would be followed
            walk.closed.remove(id(model))


def _describe(relations: Mapping[str, DumpedRelation], schema: Any, handler: Any) -> Any:
    """It is called when JSON Schema is asked for, by when the related models are surely defined."""
    described = handler(schema)
    properties = handler.resolve_ref_schema(described).get("properties")
    if handler.mode == "serialization" and properties is not None:
        for name, rel in relations.items():
            properties[name] = {**_related(rel, handler.generate_json_schema), "readOnly": True}
    return described


def _related(rel: DumpedRelation, generator: Any) -> Any:
    schema = rel.target.completed.__pydantic_core_schema__
    top: Any = schema["schema"] if schema["type"] == "definitions" else schema
    reference = top.get("ref") or top["schema_ref"]
    started = vars(generator).setdefault("rlj_started", set())  # models may relate to each other in a circle
    inner = core_schema.definition_reference_schema(reference) if reference in started else schema
    started.add(reference)
    return generator.generate_inner((core_schema.list_schema if rel.many else core_schema.nullable_schema)(inner))
