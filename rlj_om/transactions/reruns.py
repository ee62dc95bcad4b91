"""Keeps a run of an @atomic function from building on what an earlier, failed run did to the caller's models."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from copy import copy
from dataclasses import fields
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

from pydantic import BaseModel

from rlj_om.compat.pydantic_classes import copy_state
from rlj_om.errors import ConflictError
from rlj_om.schema.documents.codec import UnreadableDocument
from rlj_om.schema.members import Members, added_to, removed_from
from rlj_om.schema.records.document import Doc, dumps
from rlj_om.transactions import scope
from rlj_om.transactions.answers import SCALARS, comparable_copy
from rlj_om.transactions.used_arguments import ExhaustibleArguments
from rlj_om.write.intents import Intent, Save
from rlj_om.write.origins import origin_of
from rlj_om.write.updates import Update

_CONTAINERS = (list, tuple, set, frozenset, deque)
_UNSET: Any = object()

running: ContextVar[ModelChanges | None] = ContextVar("rlj_om.model_changes", default=None)


def note_assignment(model: Any, name: str, value: Any) -> None:
    """Tell the @atomic call that is running, if any, that a model is about to be given a value."""
    if model_changes := running.get():
        model_changes.note_assignment(model, name, value)


class _Checkpoint:
    """The state of the models among some values, with their relations and all that they hold."""

    def __init__(self, values: Iterable[Any]) -> None:
        self.objects: dict[int, Any] = {}
        self.outside_models: list[Any] = []  # the values and their parts that no model holds, and are not put back
        self._restorers: list[Callable[[], Any]] = []
        self._walk(values)

    def _walk(self, values: Iterable[Any]) -> None:
        """Remember every model that can be reached from the values, and every object inside those models."""
        # A list that is itself an argument is the function's to change. One that a model holds is part of the model.
        unvisited, visited = [(value, False) for value in values], set()
        while unvisited:
            value, is_in_model = unvisited.pop()
            if value.__class__ in SCALARS or (id(value), is_in_model) in visited:
                continue
            visited.add((id(value), is_in_model))
            is_in_model = is_in_model or hasattr(type(value), "__relations__")
            if not is_in_model:
                self.outside_models.append(value)
            elif id(value) not in self.objects:
                self._remember(value)
            unvisited += [(part, is_in_model) for part in _parts(value, is_in_model)]

    def _remember(self, value: Any) -> None:
        """Keep a shallow copy of one mutable object, with the function that puts it back."""
        self.objects[id(value)] = value
        if isinstance(value, BaseModel):
            self._restorers.append(partial(_restore_model, value, copy(value)))
        elif isinstance(value, list | deque | bytearray):
            self._restorers.append(partial(_refill, value, value.extend, list(value)))
        elif isinstance(value, dict | set):
            self._restorers.append(partial(_refill, value, value.update, value.copy()))
        elif _is_dataclass(value):
            self._restorers.append(partial(_restore_attributes, value, _attributes(value)))

    def restore(self) -> None:
        """Put each object back in place, so that every reference to it sees the old state."""
        for restore in self._restorers:
            restore()


def _is_dataclass(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def _attributes(instance: Any) -> dict[str, Any]:
    """Return the attributes of a dataclass, which may keep them in slots."""
    declared = {
        field.name: getattr(instance, field.name) for field in fields(instance) if hasattr(instance, field.name)
    }
    return declared | getattr(instance, "__dict__", {})


def _restore_attributes(instance: Any, attributes: dict[str, Any]) -> None:
    getattr(instance, "__dict__", {}).clear()
    for name, value in attributes.items():
        object.__setattr__(instance, name, value)  # it may be frozen


def _parts(value: Any, is_in_model: bool) -> Iterable[Any]:
    """Return the objects that a value holds directly, among which there may be models."""
    if isinstance(value, BaseModel):
        return [*vars(value).values(), *(value.model_extra or {}).values()]
    if isinstance(value, dict):
        return value.values()
    if _is_dataclass(value):
        return _attributes(value).values()
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return [value.__self__]
    return value if isinstance(value, _CONTAINERS) else ()


def _restore_model(model: BaseModel, before: BaseModel) -> None:
    copy_state(model, copy(before))


def _refill(container: Any, fill: Callable[[Any], Any], items: Any) -> None:
    container.clear()
    fill(items)


def _comparable(model: Any, name: str, value: Any) -> Any:
    """Return the value of a field or a relation in a form that can be compared after it has been changed in place."""
    if name in model.__relations__:
        return list(map(id, value)) if isinstance(value, list) else id(value)
    return comparable_copy(value)


class _AccessedValue(NamedTuple):
    """A list, a dict or another mutable value of a model, with its state when a run first took it from the model."""

    model: Any
    name: str
    value: Any
    state: Any

    def has_changed(self) -> bool:
        """Tell whether the value has been changed in place since, and is still the model's."""
        is_held = vars(self.model).get(self.name) is self.value
        return is_held and _comparable(self.model, self.name, self.value) != self.state


def _inner_state(model: Any, with_relations: bool = True) -> dict[str, Any]:
    """Return, in a form that can be compared, all of a model that can change with no assignment to it."""
    state = {}
    for name, value in vars(model).items():
        if name in model.__relations__:
            if with_relations:
                state[name] = _comparable(model, name, value)
        elif isinstance(value, BaseModel | dict | bytearray | list | tuple | set | deque) or _is_dataclass(value):
            state[name] = comparable_copy(value)
    return state


def _changed_by_lost_run(model: Any) -> ConflictError:
    return ConflictError(
        f"This {type(model).__name__} comes from outside the @atomic function, and a run that lost a conflict "
        "has changed it, so nothing was written. Pass it as an argument, or read it inside the function.",
        model=type(model),
        key=model.pk,
        stale=True,
    )


class ModelChanges:
    """What the runs of one @atomic call have done to models that outlive a run.

    Its arguments are put back before each new run. Another model from outside cannot be, since its first state is not
    known, so writing one that an earlier run has changed is refused.
    """

    def __init__(self, arguments: Sequence[Any]) -> None:
        self._arguments = _Checkpoint(arguments)
        self._exhaustible = ExhaustibleArguments(self._arguments.outside_models)
        self._is_rerun = self._is_closed = False
        # These are by a model's id, and keep the model so that the id stays its own.
        self._assigned: dict[int, Any] = {}
        self._assigned_earlier: dict[int, Any] = {}
        self._assigned_again: dict[int, Any] = {}  # outside rows whose values may now hold a change twice
        # These are by the id of the value. The second has those of outside models that an earlier run has changed.
        self._accessed: dict[int, _AccessedValue] = {}
        self._accessed_again: dict[int, _AccessedValue] = {}
        self._first_written: dict[int, tuple[Any, dict[str, Any]]] = {}  # its inner state when it was first written
        self._cleared: dict[int, Any] = {}  # the models that this run may write
        self._rows_read: dict[int, bytes] = {}  # the texts from which this run's models were made

    def refuse_if_arguments_are_used_up(self, conflict: ConflictError) -> None:
        """Raise ConflictError if another run would lack items that the lost run took from an argument."""
        argument = self._exhaustible.used_up()
        if argument is not None:
            raise ConflictError(
                f"This @atomic function lost a conflict, and cannot run again, since it may have used up the "
                f"{type(argument).__name__} that it was given. Nothing was written. Pass a list in place of an "
                "iterator or a file, and copy a list or a dict before you take items out of it.",
                model=conflict.model,
                key=conflict.key,
                stale=True,
            ) from conflict

    def start_rerun(self) -> None:
        """Put the arguments back as they were, and treat all changes so far as those of earlier runs."""
        self._arguments.restore()
        self._is_rerun = True
        self._assigned_earlier |= self._assigned
        self._assigned_earlier |= {id(held.model): held.model for held in self._accessed.values() if held.has_changed()}
        self._accessed, self._accessed_again = {}, {}
        self._assigned, self._assigned_again, self._cleared, self._rows_read = {}, {}, {}, {}

    def close(self) -> None:
        """Stop keeping models, since a task that the function started may go on in its context for good."""
        self._is_closed, self._assigned, self._accessed = True, {}, {}

    def note_assignment(self, model: Any, name: str, value: Any) -> None:
        """Note that a model is being changed, and whether an earlier run has already changed this stored row."""
        old = vars(model).get(name, _UNSET)
        is_same = old is value or (value.__class__ in SCALARS and old.__class__ is value.__class__ and old == value)
        if is_same or self._is_closed or name.startswith("_"):
            return
        self._assigned[id(model)] = model
        if self._could_repeat_change(model):
            self._assigned_again[id(model)] = model

    def note_access(self, model: Any, name: str, value: Any) -> None:
        """Note the state of a value that the function has taken from a model, and may now change in place."""
        if id(value) in self._accessed or value.__class__ in SCALARS or self._is_closed:
            return
        if id(model) in self._arguments.objects:  # it will be put back
            return
        accessed = self._accessed[id(value)] = _AccessedValue(model, name, value, _comparable(model, name, value))
        if self._could_repeat_change(model):
            self._accessed_again[id(value)] = accessed

    def _could_repeat_change(self, model: Any) -> bool:
        """Tell whether a table's model still holds an earlier run's change, and is now being used in the block."""
        holds_change = id(model) in self._assigned_earlier and not self._may_be_written(id(model))
        is_autonomous = scope.innermost.get() is None
        return holds_change and model.__table__ is not None and not is_autonomous

    def _may_be_written(self, identity: int) -> bool:
        """Tell whether the model with this id is known to hold no change from an earlier run."""
        return identity in self._cleared or identity in self._arguments.objects

    def note_read(self, result: Any) -> None:
        """Note the models in a read's result, which no earlier run can have changed."""
        unvisited = [result] if self._is_rerun else []
        while unvisited:
            value = unvisited.pop()
            if isinstance(value, BaseModel):
                text = origin_of(value)
                if text and id(text) not in self._rows_read:
                    self._rows_read[id(text)] = text
                unvisited += [vars(value).get(name) for name in getattr(value, "__relations__", ())]
            elif isinstance(value, list | tuple | dict):
                unvisited += value.values() if isinstance(value, dict) else value

    def note_refresh(self, model: Any) -> None:
        """Note that a model has been read again, so that this run may write it."""
        self._cleared[id(model)] = model
        self._assigned_again.pop(id(model), None)

    def check_write(self, intent: Intent) -> None:
        """Raise ConflictError if the write could repeat a change that an earlier run made to its model."""
        model, identity = intent.model, id(intent.model)
        if not isinstance(intent, Save | Update):
            return
        if self._assigned_again:  # its values can reach any write, as through a copy or an update by query
            raise _changed_by_lost_run(next(iter(self._assigned_again.values())))
        for accessed in self._accessed_again.values():
            if accessed.has_changed():
                raise _changed_by_lost_run(accessed.model)
        if self._may_be_written(identity):
            return
        if id(origin_of(model)) not in self._rows_read:
            state = _inner_state(model)
            if self._is_rerun and (identity in self._assigned_earlier or self._has_changed_inside(intent, state)):
                raise _changed_by_lost_run(model)
            self._first_written.setdefault(identity, (model, state))
        self._cleared[identity] = model

    def _has_changed_inside(self, intent: Intent, state: dict[str, Any]) -> bool:
        """Whether its lists or embedded models differ from those that an earlier run wrote, or else from its row's."""
        model = intent.model
        if id(model) in self._first_written:
            return state != self._first_written[id(model)][1]
        # This is the stored document that the model was read from, or None for a new model.
        text = origin_of(model)
        if not (text and state):
            return False
        if any(isinstance(rows, Members) and (added_to(rows) or removed_from(rows)) for rows in vars(model).values()):
            return True
        try:
            [as_read] = intent.table.codec.parse(dumps(Doc(text).data), "exact")
        except UnreadableDocument:
            return True
        return _inner_state(model, with_relations=False) != _inner_state(as_read)
