"""Limits the time, memory and temporary space that a statement may use."""

import math
import os
import shutil
import sys
import tempfile
from contextlib import closing, suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any, TypeVar

from rlj_om.errors import LimitError, QueryError
from rlj_om.wire.effects import Emit, Op

T = TypeVar("T")

MAX_VALUE_BYTES = 100_000_000  # in one value, or one stored row, inside SQLite
MAX_RESULT_BYTES = 1_000_000_000  # in the results that are held at once
MAX_REPEATED_TERMS = 250_000  # that a statement gains when its aliases are written out
DEFAULT_TEMP_BYTES = 4_000_000_000
_SAMPLE_EVERY = 50  # rows, when results are weighed


@dataclass(frozen=True)
class StatementLimits:
    """The limits that a caller can set."""

    timeout: float | None = None
    max_temp_bytes: int = DEFAULT_TEMP_BYTES

    def __post_init__(self) -> None:
        if self.timeout is not None and not _is_positive_number(self.timeout):
            raise QueryError(f"timeout is a number of seconds above 0, or None, not {self.timeout!r}.")
        if not _is_positive_number(self.max_temp_bytes):
            raise QueryError(f"max_temp_bytes is a number above 0, not {self.max_temp_bytes!r}.")


def _is_positive_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value > 0


class StatementBudget:
    """What one run of a statement has left of its limits. Each check raises LimitError when its limit is passed."""

    def __init__(self, limits: StatementLimits) -> None:
        self._limits = limits
        self._deadline = monotonic() + (limits.timeout or math.inf)
        self._result_bytes = 0
        self._temp_folder = ""
        self._free_at_start = 0

    def check_time(self) -> None:
        """Check that the timeout has not run out."""
        if monotonic() > self._deadline:
            raise LimitError(f"The statement was stopped at its timeout of {self._limits.timeout:g} seconds.")

    def check_temp_space(self) -> None:
        """Check the size of SQLite's temporary files, which it does not report and which have no names.

        The fall in the disk's free space is quick to ask for. Other programs cause it too, so it is then confirmed.
        """
        folder = self._temp_folder or _sqlite_temp_folder()
        free = shutil.disk_usage(folder).free
        if not self._temp_folder:
            self._free_at_start, self._temp_folder = free, folder
        allowed = min(self._limits.max_temp_bytes, self._free_at_start // 2)
        if self._free_at_start - free > allowed and _bytes_in_unnamed_files() > allowed:
            raise LimitError(
                f"The statement needs over {allowed:,.0f} bytes of temporary space in {folder}. It may use "
                "max_temp_bytes, and at most half of what is free. Raise that, or set TMPDIR to a larger disk."
            )

    def hold_results(self, rows: list[Any]) -> list[Any]:
        """Count these rows among the results that are held in memory, and return them."""
        sample = rows[::_SAMPLE_EVERY]
        sample_bytes = sum(sys.getsizeof(row) + sum(map(sys.getsizeof, row)) for row in sample)
        self._result_bytes += sample_bytes * len(rows) // max(len(sample), 1)
        if self._result_bytes > MAX_RESULT_BYTES:
            raise LimitError(
                f"The results take over {MAX_RESULT_BYTES:,} bytes of memory. "
                "Add a LIMIT, or use Statement.stream() outside a transaction."
            )
        return rows

    def timed(self, operation: Op[T]) -> Op[T]:
        """Return the same operation, which now checks the time before each of its steps."""
        return operation if self._limits.timeout is None else self._checking_time(operation)

    def _checking_time(self, operation: Op[T]) -> Op[T]:
        """Pass on an operation's effects and errors, and check the time between them."""
        error: Exception | None = None
        with closing(operation):
            while True:
                try:
                    effect = operation.throw(error) if error else next(operation)
                except StopIteration as stop:
                    result: T = stop.value
                    return result
                self.check_time()
                error, paused_at = None, monotonic()
                try:
                    yield effect
                except Exception as thrown:
                    error = thrown
                if isinstance(effect, Emit):  # the time that a stream's consumer takes is not the statement's
                    self._deadline += monotonic() - paused_at


def _bytes_in_unnamed_files() -> float:
    """Return the size of the deleted files that this process has open, or infinity if the system cannot list them."""
    if not os.path.isdir("/dev/fd"):
        return math.inf
    total = 0
    for descriptor in os.listdir("/dev/fd"):
        with suppress(OSError):  # it has been closed since
            status = os.fstat(int(descriptor))
            if status.st_nlink == 0:
                total += status.st_size
    return total


def _sqlite_temp_folder() -> str:
    """Return the folder that SQLite puts its files in, by the order that its manual gives."""
    if sys.platform == "win32":
        return tempfile.gettempdir()
    folders = (os.environ.get("SQLITE_TMPDIR"), os.environ.get("TMPDIR"), "/var/tmp", "/usr/tmp", "/tmp")
    return next((name for name in folders if name and os.path.isdir(name) and os.access(name, os.W_OK)), ".")
