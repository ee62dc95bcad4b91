"""How one file spells numbers and dates: as the user says, or else as its unambiguous values show."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from rlj_om.schema.kinds import Kind


@dataclass
class Conventions:
    decimal: str | None  # "point" or "comma"
    date_format: str | None
    nulls: Collection[str]
    point_is_usual: bool  # as in JSON, and where commas part the cells
    texts: Callable[[Collection[Kind]], Iterable[Iterable[str]]]  # the file's values of some kinds, in batches
    _shown: dict[Any, set[str]] = field(default_factory=dict)

    def shown(self, kinds: tuple[Kind, ...], evidence: Callable[[str], str | None]) -> set[str]:
        """The conventions in the first part of the file that shows any. It is read only if a value needs it."""
        if kinds not in self._shown:
            batches = ({found for text in batch if (found := evidence(text))} for batch in self.texts(kinds))
            self._shown[kinds] = next(filter(None, batches), set())
        return self._shown[kinds]
