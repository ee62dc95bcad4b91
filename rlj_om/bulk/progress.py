"""How a long job says where it is."""

from typing import Protocol


class ProgressReporter(Protocol):
    def __call__(self, what: str, rows: int, total: int | None = None, /) -> None: ...


def ignore_progress(what: str, rows: int, total: int | None = None, /) -> None:
    """For a caller that does not want to know."""
