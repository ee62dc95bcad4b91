"""The ways to run an operation: for its result or as a stream, blocking or awaiting."""

from collections.abc import AsyncGenerator, Coroutine, Generator
from contextvars import ContextVar, copy_context
from typing import Any, Protocol, TypeVar

from rlj_om.wire import awaiting, blocking
from rlj_om.wire.effects import Op, resumed_through
from rlj_om.wire.tracing import traced

T = TypeVar("T")


class CallGuard(Protocol):
    """An object that wraps operations so that they run one at a time, as an open transaction does."""

    def guard(self, op: Op[T]) -> Op[T]: ...


# While a transaction is open, this makes each call in it wait for the one before.
call_guard: ContextVar[CallGuard | None] = ContextVar("rlj_om.transaction", default=None)


def run(op: Op[T]) -> T:
    """Run an operation in this thread, and return its result."""
    guard = call_guard.get()
    result: T = blocking.advance(traced(guard.guard(op) if guard else op))
    return result


def run_unguarded(op: Op[T]) -> T:
    """Run an operation that need not wait for the other calls in a transaction."""
    result: T = blocking.advance(traced(op))
    return result


def arun(op: Op[T]) -> Coroutine[Any, Any, T]:
    """Return a coroutine that runs an operation and gives its result."""
    guard = call_guard.get()
    return awaiting.advance(traced(guard.guard(op) if guard else op))


def _pinned(op: Op[Any]) -> Op[Any]:
    """Bind a stream to the present context, so that it keeps its server and tenant wherever it is consumed."""
    return resumed_through(traced(op), copy_context().run)


def iterate(op: Op[Any]) -> Generator[Any, None, None]:
    """Return an iterator over the rows that an operation emits."""
    return blocking.rows_of(_pinned(op))


def aiterate(op: Op[Any]) -> AsyncGenerator[Any, None]:
    """Return an async iterator over the rows that an operation emits."""
    return awaiting.rows_of(_pinned(op))
