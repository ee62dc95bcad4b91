"""Named tuples for the results of `select()`."""

from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from operator import itemgetter
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NoReturn, TypeVarTuple, cast

Ts = TypeVarTuple("Ts")


class Row(tuple[*Ts], Generic[*Ts]):
    """A tuple whose items are also attributes."""

    __slots__ = ()
    _fields: ClassVar[tuple[str, ...]] = ()

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, cast(Any, self), strict=True))

    def _replace(self, /, **changes: Any) -> Any:
        if unknown := changes.keys() - set(self._fields):
            raise ValueError(f"The row has no {min(unknown)}.")
        return _row(self._fields, tuple((self._asdict() | changes).values()))

    def __repr__(self) -> str:
        return f"Row({', '.join(f'{name}={value!r}' for name, value in self._asdict().items())})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _row, (self._fields, self[:])


@lru_cache(maxsize=1024)
def row_type(names: tuple[str, ...]) -> type[Row[*tuple[Any, ...]]]:
    """Return the class of rows with these names, which need not be identifiers. Its constructor takes a tuple."""
    items = {name: property(itemgetter(at)) for at, name in enumerate(names) if not name.startswith("_")}
    return type("Row", (Row,), {**items, "__slots__": (), "_fields": names})


def _row(names: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return row_type(names)(values)


class Fields:
    """An object with some of a model's fields. An embedded field is both `row.address.city` and `row.address__city`."""

    __slots__ = ("__dict__",)
    _title = "Partial"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"Field {name!r} was not loaded. If the model has it, add it to .only(...).")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fields) and (self._title, vars(self)) == (other._title, vars(other))

    def __repr__(self) -> str:
        return f"{self._title}({', '.join(f'{k}={v!r}' for k, v in vars(self).items() if '__' not in k)})"

    def _set(self, name: str, value: Any) -> None:
        """Store a value under its name and, for a name such as `address__city`, in the nested object too."""
        vars(self)[name] = value
        outer, _, rest = name.partition("__")
        # The whole embedded model may have been asked for too.
        if rest and isinstance(inner := vars(self).setdefault(outer, Fields()), Fields):
            inner._set(rest, value)


class UniqueNames:
    """Makes names unique: a call returns its name, with a number from `first` on if that name came before.

    Names are compared after `fold` is applied to them.
    """

    def __init__(self, separator: str = ":", first: int = 2, fold: Callable[[str], str] = str) -> None:
        self._separator, self._first, self._fold = separator, first, fold
        self._repeats: Counter[str] = Counter()
        self._taken: set[str] = set()

    def __call__(self, name: str) -> str:
        free = name
        while self._fold(free) in self._taken:
            free = f"{name}{self._separator}{self._first + self._repeats[name]}"
            self._repeats[name] += 1
        self._taken.add(self._fold(free))
        return free
