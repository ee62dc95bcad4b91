"""Keeps relations and cached computed fields in step with a model's fields, when it is built, changed or copied.

Models that have neither pay nothing for it.
"""

from collections.abc import Mapping
from functools import wraps
from typing import Any

from pydantic import BaseModel

from rlj_om.api.expressions.relations import Rel
from rlj_om.api.writes.row_state import has_changed_key, is_new, is_stored
from rlj_om.api.writes.sequences import UNNUMBERED
from rlj_om.compat.constructors import wrap_constructor
from rlj_om.errors import QueryError
from rlj_om.schema.evolution.stored_fields import aliases_of
from rlj_om.schema.members import members_after_assignment
from rlj_om.schema.tables.computed import cached_fields, forget_computed
from rlj_om.transactions import reruns
from rlj_om.write.intents import assign
from rlj_om.write.origins import origin_of


def accept_relations(cls: Any) -> None:
    """Let the model's constructor and assignments take related rows, and keep foreign keys in step."""
    initialize, set_attribute = cls.__init__, cls.__setattr__

    def __init__(self: Any, /, **values: Any) -> None:
        relations = self.__relations__
        if relations.keys().isdisjoint(values):
            initialize(self, **values)
            return
        related = {name: values.pop(name) for name in relations if name in values}
        for name, value in related.items():
            values |= _foreign_key(type(self), relations[name], value, values)
        initialize(self, **values)
        for name, value in related.items():
            _relate(self, name, value)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if name in self.__relations__ and not self.model_config.get("frozen"):
            reruns.note_assignment(self, name, value)
            _relate(self, name, value)
            return
        set_attribute(self, name, value)
        if name in self.__pydantic_fields__:
            assign(self, {name: self.__dict__[name]})

    if not getattr(set_attribute, "accepts_relations", False):  # else a base class has both
        __setattr__.accepts_relations = True  # type: ignore[attr-defined]
        wrap_constructor(cls, __init__)
        cls.__setattr__ = __setattr__
    if cls.__eq__ is BaseModel.__eq__:
        cls.__eq__ = _equal_but_for_relations


def _equal_but_for_relations(row: Any, other: Any) -> Any:
    """Compare two rows without their relations.

    Pydantic ignores relations in the end, but first compares them, for ever if rows refer to each other.
    """
    if row is not other and type(other) is type(row) and not row.__relations__.keys().isdisjoint(row.__dict__):
        row = row.__copy__()
        for name in row.__relations__:
            row.__dict__.pop(name, None)
    return BaseModel.__eq__(row, other)


def watch_cached_fields(cls: Any) -> None:
    """Have an assignment to a field drop the values that the model's computed fields have cached."""
    cls.__cached_fields__ = cached_fields(cls)
    if not cls.__cached_fields__:
        return
    set_attribute = cls.__setattr__

    @wraps(set_attribute)
    def __setattr__(self: Any, name: str, value: Any) -> None:
        set_attribute(self, name, value)
        if name not in self.__cached_fields__:
            forget_computed(self)

    cls.__setattr__ = __setattr__


def finish_copy(copied: Any, update: Mapping[str, Any]) -> None:
    """Give a copy the relations in `update`, and drops what its other new values have outdated."""
    relations = copied.__relations__
    if relations:
        assign(copied, {name: value for name, value in update.items() if name in copied.__pydantic_fields__})
    for name in relations.keys() & update.keys():
        _foreign_key(type(copied), relations[name], update[name], dict(update))  # which refuses a contradiction
        _relate(copied, name, update[name])
    forget_computed(copied)


def refuse_change_of_key(row: Any, relation: Rel[Any], new_key: Any) -> None:
    """Raise if pointing the relation at the row with this key would change a stored row's primary key."""
    assert relation.own_key
    key, values = row.__table__.key, relation.own_key.holding(new_key)
    if any(name in key.names and value != getattr(row, name) for name, value in values.items()) and is_stored(row):
        raise QueryError(
            f"{relation} cannot be changed, since {relation.own_key} is in the primary key of this stored row. "
            "Save a new row and delete this one.",
            model=type(row),
            key=row.pk,
            fields=key.names,
        )


def argument_for(cls: Any, field: str) -> str:
    """Return the name by which the constructor takes a field."""
    aliases = aliases_of(cls.model_fields[field])
    return aliases[0] if aliases and cls.model_config.get("validate_by_alias", True) else field


def _foreign_key(cls: Any, relation: Rel[Any], value: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Return the constructor's argument that a related row stands for. Refuse values that contradict it."""
    if not relation.own_key:
        return {}
    arguments = {}
    for name, part in relation.own_key.holding(relation.key_for(value)).items():
        spellings = (name, *aliases_of(cls.model_fields[name]))
        if any(values.get(spelling) not in (None, part) for spelling in spellings):
            raise QueryError(f"{relation} and {name} name different rows. Give one of them.")
        arguments[argument_for(cls, name)] = UNNUMBERED if part is None and value is not None else part
    return arguments


def _may_hold_stored_row(row: Any, name: str) -> bool:
    """Say whether a one-to-one relation holds a stored row or, if it is not loaded, might hold one."""
    return bool(origin_of(row.__dict__.get(name, row))) and not has_changed_key(row)


def _relate(row: Any, name: str, value: Any) -> None:
    """Put a value in a row's relation, and set the row's foreign key to match. Refuse what a save could not store."""
    relation: Rel[Any] = row.__relations__[name]
    others = relation.rows_in(value)
    if relation.own_key:
        refuse_change_of_key(row, relation, relation.key_for(value))
        assign(row, relation.own_key.holding(relation.key_for(value)))
    elif relation.their_key and not relation.many and value is not None and not is_new(value):
        if relation.their_key.of(value) != row.pk:
            raise QueryError(f"{relation} takes a new row. To move a stored one, update its {relation.their_key}.")
    elif relation.their_key and not relation.many and value is None and _may_hold_stored_row(row, name):
        raise QueryError(f"{relation} cannot be cleared from this side. Delete that row, or update its key.")
    if relation.many and value is not row.__dict__.get(name):  # as `rows += more` gives it back
        value = members_after_assignment(row.__dict__.get(name), others)
    row.__dict__[name] = value
    forget_computed(row)
