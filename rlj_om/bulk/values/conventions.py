"""How one file spells its values: as the user says, or else as its unambiguous values show."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from rlj_om.errors import QueryError
from rlj_om.schema.values.kinds import Kind

Format = Literal["csv", "jsonl"]
DecimalMark = Literal["point", "comma"]
TimeUnit = Literal["s", "ms", "us", "ns"]
BytesForm = Literal["hex", "base64"]

_CHOICES = {
    "format": get_args(Format),
    "decimal": get_args(DecimalMark),
    "time_unit": get_args(TimeUnit),
    "bytes": get_args(BytesForm),
}


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """What a file does not show by itself. These are the options of `rlj load`."""

    format: Format | None = None
    encoding: str | None = None
    decimal: DecimalMark | None = None
    date_format: str | None = None
    time_unit: TimeUnit | None = None
    bytes: BytesForm | None = None
    nulls: Collection[str] = ()
    zeros: Collection[str] = ()
    columns: str | None = None
    skip_unknown: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                raise QueryError(f"{name} is one of {', '.join(choices)}, not {getattr(self, name)!r}.")
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise QueryError(f"There is no encoding {self.encoding}. Try cp1252, cp1251 or utf-16.") from None


@dataclass
class Conventions:
    given: LoadOptions
    texts: Callable[[Collection[Kind | str]], Iterable[list[str]]]  # the values of some kinds or fields, in batches
    point_is_usual: bool = True  # as in JSON, and where commas part the cells
    _shown: dict[Any, set[str]] = field(default_factory=dict)
    _samples: dict[str, list[str]] = field(default_factory=dict)

    def shown(self, kinds: tuple[Kind, ...], evidence: Callable[[str], str | None]) -> set[str]:
        """The conventions in the first part of the file that shows any. It is read only if a value needs it."""
        if kinds not in self._shown:
            batches = ({found for text in batch if (found := evidence(text))} for batch in self.texts(kinds))
            self._shown[kinds] = next(filter(None, batches), set())
        return self._shown[kinds]

    def mostly(self, name: str, test: Callable[[str], Any]) -> bool:
        """Whether most of a column's first values pass. A stray `n/a` must not decide how the rest are read."""
        if name not in self._samples:
            self._samples[name] = next(filter(None, self.texts([name])), [])
        return 2 * sum(map(bool, map(test, self._samples[name]))) > len(self._samples[name])
