"""How large a row and one atomic write may be. The server does nothing else while a write runs."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import BaseModel

from rlj_om.errors import LimitError

MIB = 2**20
ROW_BYTES = 32 * MIB
MOST_ROWS = 100_000  # cascades included
MOST_BYTES = 128 * MIB  # of those rows, before the write and after it
BATCH_BYTES = 4 * MIB  # past these, a batch is split

_IN_BATCHES = (
    "those that a cascade reaches included. Nothing was written. Write in batches: add(rows), "
    "update(use_transaction=False), or delete(use_transaction=False)."
)


def minimum_size(value: Any) -> int:
    """Return a quick lower bound on the size of a model's row, or of a value in it, before it is encoded."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, BaseModel):
        relations = getattr(value, "__relations__", ())
        value = [item for name, item in value.__dict__.items() if name not in relations and item.__class__ is not int]
    elif isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, list | tuple | set | frozenset | deque):
        return 0
    elif isinstance(next(iter(value), 0), int | float):
        return 2 * len(value)
    return sum([len(item) if item.__class__ is str else minimum_size(item) for item in value])


def for_one_write(models: Iterable[Any]) -> Iterator[Any]:
    """Yield the models, and raise LimitError once they are too many for one write. They may be endless."""
    size = 0
    for count, model in enumerate(models, 1):
        check_size(count)
        size += minimum_size(model)
        if size > MOST_BYTES:
            raise too_many_bytes()
        yield model


def smaller_batch_size(rows: int, refusal: LimitError) -> int:
    """Return how many rows to try after so many were too large. Raise the refusal if it was for one row."""
    if rows == 1:
        raise refusal
    return max(rows // 4, 1)


def check_size(rows: int) -> None:
    """Raise LimitError if one atomic write may not touch this many rows."""
    if rows > MOST_ROWS:
        raise LimitError(f"One atomic write may touch at most {MOST_ROWS:,} rows, {_IN_BATCHES}")


def too_many_bytes() -> LimitError:
    return LimitError(f"One atomic write may touch at most {MOST_BYTES / MIB:g} MiB of rows, {_IN_BATCHES}")


def check_row(name: str, key: str, size: int, stored: int) -> None:
    """Raise LimitError if a row is too large. One that is already stored so may be changed, if it hardly grows."""
    if size > max(ROW_BYTES, stored + 1024):
        raise LimitError(
            f"{name} {key} would take {size / MIB:.1f} MiB, and a row may take at most {ROW_BYTES / MIB:g} MiB. "
            "Nothing was written. Keep large values in rows of their own, or in files."
        )


def check_consulted(rows: int) -> None:
    """Raise LimitError if checking a write's constraints has read too many rows, changed or not."""
    if rows > 3 * MOST_ROWS:
        raise LimitError(
            f"Checking this write's constraints would read over {3 * MOST_ROWS:,} rows. Nothing was written. "
            "If another library stored them, rlj_om.migrate() indexes them; otherwise write in batches."
        )
