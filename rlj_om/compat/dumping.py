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


class _CycleGuard:
    """Keeps one dump from following rows that refer to each other in a circle."""

    def __init__(self) -> None:
        self.closed: set[int] = set()  # the ids of rows whose relations are not to be dumped again
        self.repeats = 0  # how often such a row has been met


_cycle_guard: ContextVar[_CycleGuard | None] = ContextVar("rlj_om_dump", default=None)


class DumpedRelation(Protocol):
    """What dumping needs to know of a relation: whether it holds a list, and the related table."""

    @property
    def many(self) -> bool: ...

    @property
    def target(self) -> Any: ...


def add_relations(schema: Schema, relations: Mapping[str, DumpedRelation]) -> None:
    """Change a model's core schema, in place, so that its dumps and its JSON Schema include these relations."""
    while schema["type"] != "model":
        schema = schema["schema"]
    metadata = schema.setdefault("metadata", {})
    if "rlj_relations" in metadata:  # pydantic reuses a finished model's schema inside others
        return
    metadata["rlj_relations"] = True
    metadata.setdefault("pydantic_js_functions", []).append(partial(_add_to_json_schema, relations))

    with_relations = {"type": "function-wrap", "function": partial(_serialize, relations), "info_arg": True}
    custom_serializer = schema.get("serialization")
    if custom_serializer is None:
        schema["serialization"] = with_relations
    elif custom_serializer["type"] == "function-wrap":  # the handler that it is given will add the relations
        inner = {option: value for option, value in schema.items() if option != "ref"}
        custom_serializer["schema"] = {**inner, "serialization": with_relations}


def _serialize(relations: Mapping[str, DumpedRelation], model: Any, handler: Any, info: Any) -> Any:
    """Dump a model's fields through pydantic's `handler`, and add the relations that are loaded."""
    data, state = handler(model), model.__dict__
    loaded = {name: state[name] for name in relations if name in state}
    if info.exclude_none:
        loaded = {name: value for name, value in loaded.items() if value is not None}
    if loaded and not info.round_trip:
        data.update(_dump_relations(model, loaded, info))
    return data


def _dump_relations(model: Any, loaded: dict[str, Any], info: Any) -> Any:
    """Dump a row's loaded relations. A row that is met again by way of its own relations is dumped without them."""
    walk = _cycle_guard.get() or _CycleGuard()
    if id(model) in walk.closed:
        walk.repeats += 1
        return {}
    walk.closed.add(id(model))
    token, repeats = _cycle_guard.set(walk), walk.repeats
    try:
        return _dump(loaded, **{option: getattr(info, option) for option in _OPTIONS})
    finally:
        _cycle_guard.reset(token)
        if walk.repeats == repeats:  # a row on a circle stays closed, or each path through it would be followed
            walk.closed.remove(id(model))


def _add_to_json_schema(relations: Mapping[str, DumpedRelation], schema: Any, handler: Any) -> Any:
    """Add the relations to a model's JSON Schema. By the time that this is asked for, their models are defined."""
    described = handler(schema)
    properties = handler.resolve_ref_schema(described).get("properties")
    if handler.mode == "serialization" and properties is not None:
        for name, rel in relations.items():
            properties[name] = {**_json_schema_of_relation(rel, handler.generate_json_schema), "readOnly": True}
    return described


def _json_schema_of_relation(rel: DumpedRelation, generator: Any) -> Any:
    """Return the JSON Schema of one relation: a list of the related model, or that model or null."""
    schema = rel.target.completed.__pydantic_core_schema__
    top: Any = schema["schema"] if schema["type"] == "definitions" else schema
    reference = top.get("ref") or top["schema_ref"]
    started = vars(generator).setdefault("rlj_started", set())  # models may relate to each other in a circle
    inner = core_schema.definition_reference_schema(reference) if reference in started else schema
    started.add(reference)
    return generator.generate_inner((core_schema.list_schema if rel.many else core_schema.nullable_schema)(inner))
