"""Numbers a statement's parameters, and finds the value of each."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlj_om.errors import QueryError
from rlj_om.statements.syntax.tokens import StatementRefused


class Placeholders:
    """Numbers a statement's placeholders as SQLite does, in the order in which they are written."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}  # by number; "" for one that has no name
        self._numbers: dict[str, int] = {}
        self._highest = 0

    def add(self, text: str) -> int:
        """Return the number of the next placeholder, such as `?`, `?2` or `:name`."""
        if text[0] == "?":
            name, number = "", int(text[1:] or self._highest + 1)
        else:
            name, number = text[1:], self._numbers.setdefault(text, self._highest + 1)
        if not number:
            raise QueryError("Parameters are numbered from ?1.")
        self._highest = max(self._highest, number)
        self._names[number] = name or self._names.get(number, "")
        return number

    def values(self, given: Sequence[Any] | Mapping[str, Any]) -> dict[int, Any]:
        """Return the value for each number, and refuse parameters that do not fit."""
        if isinstance(given, Mapping):
            for name in self._names.values():
                if name not in given:
                    raise StatementRefused(
                        f"There is no value for :{name}." if name else "Give a list of values for ?."
                    )
            return {number: given[name] for number, name in self._names.items()}
        if isinstance(given, str | bytes) or not isinstance(given, Sequence):
            raise StatementRefused(
                f"Parameters are a list or a dict, not a {type(given).__name__}. For one, write [value]."
            )
        if len(given) != self._highest:
            noun = "parameter" if self._highest == 1 else "parameters"
            raise StatementRefused(f"The statement takes {self._highest} {noun}, and was given {len(given)}.")
        return dict(enumerate(given, 1))
