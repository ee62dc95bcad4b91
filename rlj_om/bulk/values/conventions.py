"""How one file spells its values: as the user says, or else as its unambiguous values show."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from rlj_om.errors import QueryError
from rlj_om.schema.values.kinds import Kind

Format = Literal["csv", "jsonl", "parquet"]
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
    """What `load` cannot learn from a file by itself. These are the options of `rlj load`.

    `format` and `encoding` say how to read the file. `decimal` is its decimal mark, `date_format` a `strptime` pattern,
    `time_unit` the unit of numbers that stand for times, and `bytes` the form of binary values. `nulls` and `zeros`
    are texts that mean no value and 0. `columns` names, with commas between, the columns of a CSV file that has no
    header. `skip_unknown` leaves out the columns that the model has no field for.
    """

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
    """The user's options for one file, and what has been inferred from the file's own values."""

    options: LoadOptions
    texts: Callable[[Collection[Kind | str]], Iterable[list[str]]]  # the values of some kinds or fields, in batches
    point_is_usual: bool = True  # as in JSON, and where commas part the cells
    _shown: dict[Any, set[str]] = field(default_factory=dict)
    _samples: dict[str, list[str]] = field(default_factory=dict)

    def shown_by_file(self, kinds: tuple[Kind, ...], evidence: Callable[[str], str | None]) -> set[str]:
        """Return the conventions that `evidence` finds in the first batch of values that shows any.

        The file is read for this only when a value is ambiguous, and the answer is remembered.
        """
        if kinds not in self._shown:
            batches = ({found for text in batch if (found := evidence(text))} for batch in self.texts(kinds))
            self._shown[kinds] = next(filter(None, batches), set())
        return self._shown[kinds]

    def most_values_pass(self, name: str, test: Callable[[str], Any]) -> bool:
        """Return whether most of a column's first values pass a test.

        A majority is asked for, since a stray `n/a` must not decide how the rest are read.
        """
        if name not in self._samples:
            self._samples[name] = next(filter(None, self.texts([name])), [])
        return 2 * sum(map(bool, map(test, self._samples[name]))) > len(self._samples[name])
