"""Finds the tasks that are waiting for the running task or thread, for which asyncio has no public way."""

import asyncio
import concurrent.futures
import gc
import sys
from collections.abc import Iterator
from contextvars import Context
from functools import partial
from types import CellType, FrameType, FunctionType
from typing import Any

Task = asyncio.Task[Any]

_THREAD_POOLS = ("concurrent.futures.thread", "anyio._backends._asyncio")
# The attributes by which a task group leads to the task that opened it, in asyncio and in anyio,
# and by which `as_completed` leads to the futures that its reader awaits.
_LINKS = ("_parent_task", "cancel_scope", "_host_task", "_done")
# As those, but a task group leads to its task only while that is waiting for the group's end.
_LINKS_OF_PRESENT_WAITS = ("_on_completed_fut", "_done")


def current_task() -> Task | None:
    return asyncio.current_task() if asyncio._get_running_loop() else None


def is_awaited_by(waiter: Task) -> bool:
    """Tell whether a task is at this moment waiting for the running task or thread."""
    if task := current_task():
        return waiter in waiting_for(task, _LINKS_OF_PRESENT_WAITS)
    return waiter in waiting_for_this_thread(waiter.get_loop(), _LINKS_OF_PRESENT_WAITS)


def context_of(task: Task) -> Context | None:
    """Return the context that a task runs in. `Task.get_context` needs Python 3.12."""
    if hasattr(task, "get_context"):
        return task.get_context()  # type: ignore[no-any-return]
    return next((held for held in gc.get_referents(task) if isinstance(held, Context)), None)


def waiting_for_this_thread(loop: asyncio.AbstractEventLoop | None, links: tuple[str, ...] = _LINKS) -> Iterator[Task]:
    """Yield each task of a loop that is waiting for the function which a thread pool is running in this thread."""
    result = _future_of_this_thread()
    if result is None:
        return
    running = asyncio.current_task(loop) if loop else None
    waiting = list(waiting_for(result, links))
    if running and not waiting:  # it has handed the function to the pool, and has yet to reach its `await`
        waiting = [running, *waiting_for(running, links)]
    yield from waiting


def _future_of_this_thread() -> Any:
    """Return the future that will get the result of this thread's function, if a known thread pool is running it."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_globals.get("__name__") in _THREAD_POOLS:
            names = frame.f_locals
            if future := names.get("future") or getattr(names.get("self"), "future", None):
                return future
        frame = frame.f_back
    return None


def waiting_for(future: Any, links: tuple[str, ...] = _LINKS) -> Iterator[Task]:
    """Yield each task that is waiting for a future or a task, directly or through others."""
    return (found for found in _all_led_to(future, links) if isinstance(found, asyncio.Task))


def has_wait_ended_without(future: Any) -> bool:
    """Tell whether a wait for a future or a task has ended without it, as that of a failed `gather` does."""
    return any(isinstance(found, asyncio.Future) and found.done() for found in _all_led_to(future, _LINKS))


def has_wait_ended_without_caller() -> bool:
    """Tell whether a wait for the running task or thread has ended without it."""
    return has_wait_ended_without(current_task()) or has_wait_ended_without(_future_of_this_thread())


def is_this_thread_cancelled() -> bool:
    """Tell whether the `to_thread` that runs in this thread has been cancelled, which cannot stop the thread."""
    awaited = _all_led_to(_future_of_this_thread(), _LINKS)
    return any(isinstance(found, asyncio.Future) and found.cancelled() for found in awaited)


def _all_led_to(future: Any, links: tuple[str, ...]) -> Iterator[Any]:
    """Yield every object that can be reached from a future or a task by `_leads_to`."""
    unvisited, visited = [future], {id(future): future}
    while unvisited:
        for found in _leads_to(unvisited.pop(), links):
            if found is not None and id(found) not in visited:
                visited[id(found)] = found
                unvisited.append(found)
                yield found


def _leads_to(value: Any, links: tuple[str, ...]) -> list[Any]:
    """Return the next objects on the way from a future, through its callbacks, to the futures that those complete."""
    if isinstance(value, asyncio.Future):
        return [callback for callback, _context in getattr(value, "_callbacks", None) or ()]
    if isinstance(value, concurrent.futures.Future):
        return list(getattr(value, "_done_callbacks", ()))
    if isinstance(value, asyncio.Queue):
        return list(getattr(value, "_getters", ()))
    if isinstance(value, FunctionType):  # as `gather`, `wait` and `shield` add
        return list(value.__closure__ or ())
    if isinstance(value, CellType):
        return gc.get_referents(value)  # its content, unless it is empty
    if isinstance(value, partial):
        return list(value.args)
    if type(value).__module__.partition(".")[0] in ("asyncio", "anyio"):
        return [getattr(value, name, None) for name in links]
    return [getattr(value, "__self__", None)] if callable(value) else []  # a method, such as a task's wake-up
