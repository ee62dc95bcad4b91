"""The async twins of `load` and `export`. Most of their work is on files, so it runs in a thread."""

import asyncio
import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, BinaryIO

from rlj_om.bulk.exporting import export
from rlj_om.bulk.loading import load
from rlj_om.bulk.progress import ProgressReporter, ignore_progress
from rlj_om.bulk.values.conventions import Format, LoadOptions


async def aload(
    model: type[Any],
    file: str | os.PathLike[str] | BinaryIO,
    options: LoadOptions | None = None,
    *,
    progress: ProgressReporter = ignore_progress,
) -> int:
    """Load a file as `load` does, in a thread, which also calls `progress`.

    If the call is cancelled, it stops after the batch under way. Batches that were written stay.
    """
    return await _run_in_thread(partial(load, model, file, options), progress)


async def aexport(
    model: type[Any],
    file: str | os.PathLike[str] | BinaryIO,
    *,
    format: Format | None = None,
    bom: bool = False,
    progress: ProgressReporter = ignore_progress,
) -> int:
    """Export a table as `export` does, in a thread, which also calls `progress`.

    If the call is cancelled, it stops after the batch under way.
    """
    return await _run_in_thread(partial(export, model, file, format=format, bom=bom), progress)


async def _run_in_thread(job: Callable[..., int], progress: ProgressReporter) -> int:
    """Run a job that takes `progress=`. If cancelled, stop the job at its next report, and wait for it to end."""
    cancelled = threading.Event()

    def report_or_stop(*report: Any) -> None:
        if cancelled.is_set():
            raise asyncio.CancelledError
        progress(*report)

    running = asyncio.ensure_future(asyncio.to_thread(job, progress=report_or_stop))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        cancelled.set()
        await asyncio.gather(running, return_exceptions=True)
        raise
