"""Measuring calls, for `trace()` and for OpenTelemetry. Nothing here sees a stored value, a row's key or a password."""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from time import perf_counter
from types import FrameType
from typing import Any, TypeVar

from rlj_om.wire import failures, spans
from rlj_om.wire.effects import Effect, Emit, Exchange, Merge, Op, resumed_through

T = TypeVar("T")

_ALIASES = {"__exit__": "commit", "__aexit__": "commit", "__iter__": "all", "__aiter__": "all"}


@dataclass(slots=True)
class TracedCall:
    """One call to the library, as `trace()` reports it."""

    operation: str
    """The method or function that was called, as `get` or `asave`; `commit` for the end of a transaction."""
    model: str | None = None
    """The name of the first model that it used."""
    round_trips: int = 0
    """The commands that it sent. A script that several concurrent writes share counts for one of them."""
    rows_read: int = 0
    """The rows that came from the server, also those that a condition then left out."""
    seconds: float = 0.0
    """The time that it took. For a stream, that leaves out the time that its consumer took."""
    error: str | None = None
    """The name of the class of the error that it raised."""


_traces: ContextVar[tuple[list[TracedCall], ...]] = ContextVar("rlj_om.traces", default=())
running: ContextVar[TracedCall | None] = ContextVar("rlj_om.call", default=None)  # while a watched call computes


@contextmanager
def trace() -> Iterator[list[TracedCall]]:
    """Record the calls that are made in a `with` block, by this thread or task and the tasks that it starts.

    The block gets a list, which gains a `TracedCall` for each call, with its round trips, rows read and seconds.
    """
    calls: list[TracedCall] = []
    token = _traces.set((*_traces.get(), calls))
    try:
        yield calls
    finally:
        _traces.reset(token)


def traced(op: Op[T]) -> Op[T]:
    """Return the operation wrapped so that it is measured, or unchanged if nothing is tracing."""
    if not (_traces.get() or spans.is_wanted()):
        return op
    call = TracedCall(_entry_point(sys._getframe(1)))
    return _measured(op, call, _traces.get())


def note_model(name: str) -> None:
    """Name the model of the call that is being traced, unless it has one already."""
    if call := running.get():
        call.model = call.model or name


def note_rows_read(count: int) -> None:
    """Count, for the call that is being traced, some rows that came from the server and were dropped unparsed."""
    if call := running.get():
        call.rows_read += count


def _entry_point(frame: FrameType | None) -> str:
    """Return the name of the library's function that the user's code has called, by walking up the stack."""
    name = ""
    while frame and _is_library(module := frame.f_globals.get("__name__", "")):
        outer, is_nested, _ = frame.f_code.co_qualname.partition(".<locals>")
        is_decorators_wrapper = is_nested and name  # it should not replace the name of what it wraps
        if module not in ("contextlib", "rlj_om.wire.drivers") and not is_decorators_wrapper:
            name = outer.rpartition(".")[2]
        frame = frame.f_back
    return _ALIASES.get(name, name.strip("_"))


def _is_library(module: str) -> bool:
    return module.startswith(("rlj_om.", "contextlib")) and not module.startswith("rlj_om.cli")


def _measured(op: Op[T], call: TracedCall, traces: tuple[list[TracedCall], ...]) -> Op[T]:
    """Run an operation, and record its cost and outcome in `call`, in each open trace and in a span."""
    meter, span = _Meter(call), spans.start(call.operation)
    status_code = ""
    for calls in traces:
        calls.append(call)
    try:
        with closing(op):
            return (yield from resumed_through(op, meter.step))
    except Exception as error:
        call.error, status_code = type(error).__name__, failures.code_behind(error)
        raise
    finally:
        meter.stop()
        if span:
            spans.end(span, call, meter.endpoint, status_code)


class _Meter:
    """A stopwatch and a counter of round trips for one traced call."""

    def __init__(self, call: TracedCall) -> None:
        self.call = call
        self.endpoint: Any = None  # the first that it used
        self._since: float | None = perf_counter()

    def stop(self) -> None:
        """Add the time since the stopwatch started to the call, and pause it."""
        if self._since is not None:
            self.call.seconds, self._since = self.call.seconds + perf_counter() - self._since, None

    def step(self, resume: Callable[[Any], Effect], argument: Any) -> Effect:
        """Resume the operation once, and count the effect that it yields."""
        self._since = self._since or perf_counter()
        token = running.set(self.call)
        try:
            effect = resume(argument)
        finally:
            running.reset(token)
        if type(effect) is Exchange and not effect.connection:
            self.call.round_trips += 1
            self.endpoint = self.endpoint or effect.endpoint
        elif type(effect) is Emit:
            self.stop()
        elif type(effect) is Merge:  # the trips of a shared write count for the caller whose `apply` is run
            apply = effect.apply
            return effect._replace(apply=lambda items: resumed_through(apply(items), self.step))
        return effect
