"""Making and inspecting pydantic's classes, where it has no public way."""

from collections import deque
from collections.abc import Callable
from itertools import repeat
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from pydantic import BaseModel
from pydantic._internal._model_construction import build_lenient_weakvaluedict
from pydantic.fields import FieldInfo

if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass as ModelMetaclass
else:
    ModelMetaclass = type(BaseModel)


def local_names(frame: FrameType) -> dict[str, Any] | None:
    """Return the local names around a class statement, or None if it is at the top of its module."""
    return None if frame.f_locals is frame.f_globals else frame.f_locals


def new_model(
    metaclass: type, name: str, bases: tuple[type, ...], body: dict[str, Any], local: Any, keywords: dict[str, Any]
) -> Any:
    """Create a class as pydantic's own metaclass would. Quoted annotations may use the names in `local`."""
    if keywords.get("__pydantic_reset_parent_namespace__", True):  # pydantic would take this frame's
        keywords = {**keywords, "__pydantic_reset_parent_namespace__": False}
        body["__pydantic_parent_namespace__"] = build_lenient_weakvaluedict(local)
    return ModelMetaclass.__new__(metaclass, name, bases, body, **keywords)


def try_to_complete(model: type[BaseModel]) -> bool:
    """Have pydantic look again for types that were not defined when the model was. Return whether all are now."""
    if not model.__pydantic_complete__:
        model.model_rebuild(raise_errors=False, _parent_namespace_depth=0)
    return model.__pydantic_complete__


def is_resolved(info: FieldInfo) -> bool:
    """Tell whether all the types that the field's annotation names are known."""
    return info._complete


def model_being_built(handler: Any) -> Any:
    """Return the model for one of whose fields pydantic is asking for a core schema."""
    return handler._generate_schema.model_type_stack.get()


def on_assignment(model: type[BaseModel], name: str, assign: Callable[[Any, Any], None]) -> None:
    """Make `row.name = value` call `assign(row, value)`, whatever the class's attribute is."""
    model.__pydantic_setattr_handlers__[name] = lambda row, _, value: assign(row, value)


def copy_state(row: BaseModel, other: BaseModel) -> None:
    """Give `row` all that `other` holds, except for private attributes."""
    row.__setstate__(other.__getstate__() | {"__pydantic_private__": row.__pydantic_private__})


_SET_VALUES, _SET_GIVEN_NAMES, _SET_EXTRA, _SET_PRIVATE = (
    vars(BaseModel)[slot].__set__
    for slot in ("__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")
)


class _SharedFieldNames(set[str]):
    """The `model_fields_set` of many models that have all their fields, until one of them is asked for its own.

    A set for each would be a third of their memory. An assignment adds its field's name, which changes nothing here.
    """

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return set, (list(self),)  # so that a copy or a pickle is an ordinary set

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError("Several models share this set. Change `model_fields_set` instead.")

    clear = discard = remove = pop = difference_update = intersection_update = symmetric_difference_update = _refuse
    __isub__ = __iand__ = __ixor__ = _refuse


def own_fields_set(row: BaseModel) -> set[str]:
    """Return the names of the fields that a model was given, as a set that it shares with no other."""
    if row.__pydantic_fields_set__.__class__ is _SharedFieldNames:
        _SET_GIVEN_NAMES(row, set(row.__pydantic_fields_set__))
    return row.__pydantic_fields_set__


def model_with_values(model: type[BaseModel], values: dict[str, Any]) -> Any:
    """Do as `models_with_values` does, for one model, which takes a third of the time."""
    row = object.__new__(model)
    _SET_VALUES(row, values)
    _SET_GIVEN_NAMES(row, set(values))
    _SET_EXTRA(row, None)
    _SET_PRIVATE(row, None)
    return row


def models_with_values(model: type[BaseModel], values: list[dict[str, Any]]) -> list[Any]:
    """Make a model of each dict, which holds all its fields in order, and becomes its own. Nothing is validated."""
    models: list[Any] = list(map(object.__new__, repeat(model, len(values))))
    # A deque of no length only drains the iterator, so that each loop runs in C.
    deque(map(_SET_VALUES, models, values), 0)
    deque(map(_SET_GIVEN_NAMES, models, repeat(_SharedFieldNames(values[0] if values else ()))), 0)
    deque(map(_SET_EXTRA, models, repeat(None)), 0)
    deque(map(_SET_PRIVATE, models, repeat(None)), 0)
    return models
