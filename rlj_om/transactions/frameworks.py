"""Refuses the ways of using a block in FastAPI and Starlette in which it would not do what it seems to."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from rlj_om.errors import QueryError
from rlj_om.wire.generator_frames import ENTERING, GENERATORS
from rlj_om.wire.waiting_tasks import current_task


def opening_package() -> str:
    """Return the package that has called the running `__enter__`, looking through other context managers."""
    if "anyio" not in sys.modules:  # every framework that matters here uses it
        return ""
    frame: FrameType | None = sys._getframe(1)
    while frame and (frame.f_code.co_flags & GENERATORS or frame.f_code.co_name in ENTERING):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0] if frame else ""


def refuse_pooled_generator(package: str, block: str) -> None:
    """Refuse a block in a plain generator, each of whose steps a thread pool runs in a context of its own."""
    if package in ("anyio", "starlette") and current_task() is None:
        raise QueryError(
            f"{block} cannot last in a plain generator that a thread pool runs, such as a FastAPI dependency or a "
            "streamed response: the code after its `yield` would be outside the block. Make it `async def`."
        )


def _calling_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _suspended_frames(coroutine: Any) -> Iterator[FrameType]:
    """Yield the frames of a suspended coroutine, and of each coroutine that it is awaiting."""
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await


class LateDependency:
    """A FastAPI dependency that has opened a block, and that will be ended only after the response has been sent."""

    def __init__(self, starting_frame: FrameType) -> None:
        self._starting_frame = starting_frame
        self._request_task = current_task()

    @classmethod
    def being_started(cls) -> "LateDependency | None":
        """Return the dependency that FastAPI is now starting, if it will end only after the response."""
        frame = next((frame for frame in _calling_frames() if frame.f_code.co_name == "_solve_generator"), None)
        dependant = frame.f_locals.get("dependant") if frame else None
        is_late = getattr(dependant, "scope", "function") in (None, "request")
        return cls(frame) if frame and is_late else None

    def refuse_write_after_yield(self) -> None:
        """Refuse a write once the dependency has yielded: a client could be told of it, and the commit then fail."""
        task = self._request_task
        frames = _calling_frames() if task is None or task is current_task() else _suspended_frames(task.get_coro())
        if self._starting_frame not in frames:
            raise QueryError(
                "This transaction would commit after the response has been sent, too late to report a conflict or a "
                'broken constraint. Use Depends(..., scope="function"), or put @atomic on the handler.'
            )
