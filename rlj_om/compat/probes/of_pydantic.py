"""Tries what is used of pydantic's internals, on one small model."""

from typing import Annotated, Any

import pydantic

from rlj_om.compat import core_schemas, pydantic_classes
from rlj_om.compat.probes import expect


class _ModelRecorder:
    """Field metadata that notes which model was being built when its schema was asked for."""

    model: Any = None

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        self.model = pydantic_classes.model_being_built(handler)
        return handler(source)


def probe() -> None:
    """Raise an error if a private part of pydantic no longer works as this package expects."""
    marker = _ModelRecorder()
    body = {"__module__": __name__, "__annotations__": {"number": "Number"}, "number": pydantic.Field(alias="n")}
    local = {"Number": Annotated[int, marker]}
    model = pydantic_classes.new_model(pydantic_classes.ModelMetaclass, "Probe", (pydantic.BaseModel,), body, local, {})
    expect(pydantic_classes.is_resolved(model.model_fields["number"]), "a model can be given its enclosing names")
    expect(marker.model is model, "a field's metadata can learn its model")
    expect(getattr(model.__init__, "__pydantic_base_init__", False), "pydantic marks its own constructor")
    expect(not core_schemas.has_serializer(model, "number"), "a model lists its serializers")

    [row] = core_schemas.document_validator(model).validate_json('[{"number": 1}]')
    dumped = core_schemas.storage_serializer(model, lambda _: False).to_python([row])
    expect(row.number == 1 and dumped == [{}], "a changed copy of a core schema is followed")

    [made] = pydantic_classes.models_with_values(model, [{"number": 1}])
    expect(made.__getstate__() == row.__getstate__(), "a model's state is four attributes")

    assigned: list[int] = []
    pydantic_classes.on_assignment(model, "number", lambda _, value: assigned.append(value))
    row.number = 2
    expect(assigned == [2], "assignment goes through a table of handlers")
    pydantic_classes.copy_state(row, model(n=3))
    expect(row.number == 3, "a model can take another's state")
