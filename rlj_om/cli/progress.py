"""Progress bars, on standard error when that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def progress(wanted: bool = True) -> Iterator[Callable[..., None]]:
    """Yield a function to call with what is being done, to how many rows so far, and of how many."""
    if not (wanted and sys.stderr.isatty()):
        yield lambda *_: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.completed:,} rows"),
        TimeElapsedColumn(),
    )
    tasks: dict[str, Any] = {}
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:

        def report(what: str, rows: int, total: int | None = None, /) -> None:
            """Update the bar, or replace it when a new piece of work starts."""
            if what not in tasks:
                if tasks:
                    bars.remove_task(tasks.popitem()[1])
                tasks[what] = bars.add_task(what, total=total)
            bars.update(tasks[what], completed=rows)

        yield report


def counted(number: int, noun: str) -> str:
    """Return a number with its noun: "1 row" or "2,000 rows"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
