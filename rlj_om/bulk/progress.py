"""The callback through which a load, an export or an import reports its progress."""

from typing import Protocol


class ProgressReporter(Protocol):
    """A function that is told what is being done, to how many rows so far, and of how many if that is known."""

    def __call__(self, what: str, rows: int, total: int | None = None, /) -> None: ...


def ignore_progress(what: str, rows: int, total: int | None = None, /) -> None:
    """Do nothing. This is the default for a caller that wants no reports."""
