"""The results of `values()` and `only()`, made from selected tuples."""

from typing import Any, NoReturn


def dumps(rows: list[Any]) -> list[Any]:
    return [model.model_dump() for (model,) in rows]


class Dicts:
    def __init__(self, names: list[str]) -> None:
        self.names = names

    def __call__(self, rows: list[Any]) -> list[Any]:
        return [dict(zip(self.names, row, strict=True)) for row in rows]


class Partial:
    """Some of a row's fields. An embedded one is both `row.address.city` and `row.address__city`."""

    __slots__ = ("__dict__", "_model")

    def __init__(self, model: str) -> None:
        self._model = model

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{name} was not loaded. If it is a field, add it to only().")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Partial) and (self._model, vars(self)) == (other._model, vars(other))

    def __repr__(self) -> str:
        return f"Partial{self._model}({', '.join(f'{k}={v!r}' for k, v in vars(self).items() if '__' not in k)})"


class Partials:
    def __init__(self, names: list[str], model: str) -> None:
        self.names = [name.replace(".", "__") for name in names]
        self.model = model

    def __call__(self, rows: list[Any]) -> list[Any]:
        return list(map(self._partial, rows))

    def _partial(self, row: tuple[Any, ...]) -> Partial:
        partial = Partial(self.model)
        vars(partial).update(zip(self.names, row, strict=True))
        for name, value in zip(self.names, row, strict=True):
            *outer, last = name.split("__")
            place = partial
            for step in outer:
                place = vars(place).setdefault(step, Partial("")) if isinstance(place, Partial) else place
            if isinstance(place, Partial):  # else the whole embedded model was asked for too
                vars(place)[last] = value
        return partial
