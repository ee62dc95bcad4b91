"""Which transaction a call belongs to: the one that its own thread or task has open."""

import asyncio
import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any

from rlj_om.errors import QueryError

_GENERATORS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_ENTERING = {"__enter__", "__aenter__", "enter_context", "enter_async_context"}

inherited: ContextVar[Any] = ContextVar("rlj_om.transaction", default=None)  # the tasks that a block starts see it too


def _task() -> "asyncio.Task[Any] | None":
    return asyncio.current_task() if asyncio._get_running_loop() else None


def opener() -> str:
    """For an `__enter__`: the package whose code is to run inside the block, looking through context managers."""
    if "anyio" not in sys.modules:  # then it is none of those that matter, which all use that
        return ""
    frame: FrameType | None = sys._getframe(1)
    while frame and (frame.f_code.co_flags & _GENERATORS or frame.f_code.co_name in _ENTERING):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0] if frame else ""


def check_lasting(opener: str, block: str) -> None:
    """These run each step of a plain generator in a context of its own, so a block would end at the first `yield`."""
    if opener in ("anyio", "starlette") and _task() is None:
        raise QueryError(
            f"{block} cannot last in a plain generator that a thread pool runs, such as a FastAPI dependency or a "
            "streamed response: the code after its `yield` would be outside the block. Make it `async def`."
        )


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _late_dependency() -> FrameType | None:
    """The frame in which FastAPI is starting a dependency that it will end only after the response, if it is."""
    frame = next((frame for frame in _callers() if frame.f_code.co_name == "_solve_generator"), None)
    dependant = frame.f_locals.get("dependant") if frame else None
    return frame if getattr(dependant, "scope", "function") in (None, "request") else None


class Owner:
    """The thread or task that opened a block."""

    def __init__(self, is_request: bool) -> None:
        self._task, self._thread = _task(), threading.get_ident()
        self._is_request = is_request  # the task hands a plain handler to a thread, and waits for it
        self._late = _late_dependency() if is_request else None

    def check_may_write(self) -> None:
        """Once such a dependency has yielded, a client could be told of a write that then fails."""
        if self._late and _task() in (None, self._task) and self._late not in _callers():
            raise QueryError(
                "This transaction would commit after the response has been sent, too late to report a conflict or a "
                'broken constraint. Use Depends(..., scope="function"), or put @atomic on the handler.'
            )

    def is_calling(self) -> bool:
        task = _task()
        if self._task is None:  # plain code can call async code only through a task
            return task is not None or self._thread == threading.get_ident()
        return self._is_request if task is None else task is self._task or _is_one_call(task)


def _is_one_call(task: "asyncio.Task[Any]") -> bool:
    """Whether the task is just one of our calls, as `gather(a.asave(), b.asave())` and `wait_for` make them."""
    frame = getattr(task.get_coro(), "cr_frame", None)
    if frame is None or not frame.f_globals.get("__name__", "").startswith("rlj_om."):
        return False
    return bool(frame.f_globals["__name__"] != "rlj_om.api.transaction")  # an @atomic function is the user's code


@contextmanager
def within(block: Any) -> Iterator[None]:
    token = inherited.set(block)
    try:
        yield
    finally:
        inherited.reset(token)
