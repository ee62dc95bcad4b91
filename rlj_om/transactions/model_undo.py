"""Gives models the values of a transaction's writes before it commits, and takes them back on a rollback."""

from collections.abc import Callable
from typing import Any

from rlj_om.schema.members import Members, added_to, removed_from
from rlj_om.schema.tables.computed import forget_computed
from rlj_om.write.intents import Intent

Undo = Callable[[], None]


def show_with_undo(intent: Intent) -> list[Undo]:
    """Give the intent's model its new values. Return what takes them back."""
    # An intent is one queued write. `changes` has the values that it gives its model, which `show` assigns.
    model, changes = intent.model, intent.changes or {}
    old = {name: vars(model)[name] for name in changes if name in vars(model)}
    unset = changes.keys() - model.__pydantic_fields_set__
    parents = {name: vars(model)[name] for name in model.__relations__ if name in vars(model)} if changes else {}
    intent.show()
    shown = {name: vars(model).get(name) for name in changes}
    unloaded = {name: parent for name, parent in parents.items() if name not in vars(model)}  # by a new foreign key

    def undo() -> None:
        """Put the model's old values and relations back, except those that the caller has assigned since."""
        for name, parent in unloaded.items():
            foreign_key = model.__relations__[name].own_key
            if all(vars(model).get(field) is shown[field] for field in foreign_key.names if field in shown):
                vars(model)[name] = parent
        for name in changes:
            value = vars(model).get(name)
            if isinstance(value, Members) and isinstance(old.get(name), list):
                _repeat_edits(value, old[name])
            elif value is not shown[name]:  # the caller has assigned it since
                continue
            if name in old:
                vars(model)[name] = old[name]
            if name in unset:
                model.__pydantic_fields_set__.discard(name)
        forget_computed(model)

    return [undo] if changes else []


def _repeat_edits(edited: Members, earlier: list[Any]) -> None:
    """Make in a relation's earlier list the changes that the caller has made to the list that took its place."""
    added = added_to(edited)
    left_out = set(map(id, [*removed_from(edited), *added]))
    earlier[:] = [row for row in earlier if id(row) not in left_out] + added


def forget_dropped_parent_keys(model: Any) -> None:
    """Clear each foreign key that the model took from a parent whose automatic key has been rolled back."""
    for name, relation in model.__relations__.items():
        parent = vars(model).get(name)
        # `own_key` is the foreign key in this model, if it has one. `holding(None)` maps its fields to None.
        if parent is not None and relation.own_key and parent.pk is None:
            vars(model).update(relation.own_key.holding(None))
