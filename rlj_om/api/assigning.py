"""Relations in a model's constructor and in assignments. Models that have no relations pay nothing for it."""

from typing import Any

from rlj_om.api.relations import Rel
from rlj_om.api.sequences import UNNUMBERED
from rlj_om.compat.constructors import wrap_constructor
from rlj_om.errors import QueryError
from rlj_om.schema.members import replacing
from rlj_om.schema.stored_fields import aliases_of
from rlj_om.write.intents import assign, origin_of


def accept_relations(cls: Any) -> None:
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
            _relate(self, name, value)
            return
        set_attribute(self, name, value)
        if name in self.__pydantic_fields__:
            assign(self, {name: self.__dict__[name]})

    if set_attribute.__module__ != __name__:  # else a base class has both
        wrap_constructor(cls, __init__)
        cls.__setattr__ = __setattr__


def argument_for(cls: Any, field: str) -> str:
    """The name by which the constructor takes a field."""
    aliases = aliases_of(cls.model_fields[field])
    return aliases[0] if aliases and cls.model_config.get("validate_by_alias", True) else field


def _foreign_key(cls: Any, relation: Rel[Any], value: Any, values: dict[str, Any]) -> dict[str, Any]:
    """The constructor's argument that a related row stands for."""
    if not relation.own_key:
        return {}
    name, key = argument_for(cls, relation.own_key), relation.key_for(value)
    spellings = (relation.own_key, *aliases_of(cls.model_fields[relation.own_key]))
    if any(values.get(spelling) not in (None, key) for spelling in spellings):
        raise QueryError(f"{relation} and {relation.own_key} name different rows. Give one of them.")
    return {name: UNNUMBERED if key is None and value is not None else key}


def _relate(row: Any, name: str, value: Any) -> None:
    relation: Rel[Any] = row.__relations__[name]
    others = relation.rows_in(value)
    if relation.own_key:
        assign(row, {relation.own_key: relation.key_for(value)})
    elif relation.their_key and not relation.many and hasattr(value, "_origin"):
        if getattr(value, relation.their_key) != row.pk:
            raise QueryError(f"{relation} takes a new row. To move a stored one, update its {relation.their_key}.")
    elif relation.their_key and not relation.many and value is None and origin_of(row.__dict__.get(name, row)):
        raise QueryError(f"{relation} cannot be cleared from this side. Delete that row, or update its key.")
    if relation.many and value is not row.__dict__.get(name):  # as `rows += more` gives it back
        value = replacing(row.__dict__.get(name), others)
    row.__dict__[name] = value
