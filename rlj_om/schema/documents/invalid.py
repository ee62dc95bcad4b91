"""The error for a row that its model refuses."""

from typing import Any

import pydantic
from pydantic_core import InitErrorDetails, PydanticCustomError

from rlj_om.errors import StorageError


class InvalidRow(StorageError, pydantic.ValidationError):
    """A StorageError that handlers of pydantic's ValidationError catch too. Its message leaves the values out."""

    def __str__(self) -> str:
        return str(self.args[0])

    def __repr__(self) -> str:
        return f"InvalidRow({self.args[0]!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return invalid_row, (str(self), self.title, self.errors()), vars(self)


def invalid_row(message: str, title: str, problems: list[Any], **about: Any) -> InvalidRow:
    """Build an InvalidRow. `problems` are as `ValidationError.errors()` gives them, and `about` is for StorageError."""
    lines = [
        InitErrorDetails(type=PydanticCustomError(p["type"], p["msg"], p.get("ctx")), loc=p["loc"], input=p["input"])
        for p in problems
    ]
    error = InvalidRow.from_exception_data(title, lines)
    StorageError.__init__(error, **about)
    error.args = (message,)
    return error
