"""The ways to run an operation: for its result or as a stream, blocking or awaiting."""

from collections.abc import AsyncGenerator, Coroutine, Generator
from contextlib import aclosing, closing
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

from rlj_om.errors import QueryError
from rlj_om.wire import awaiting, blocking
from rlj_om.wire.effects import Op, resumed_through
from rlj_om.wire.generator_blocks import context_of_call, refuse_leaked_block
from rlj_om.wire.tracing import traced

T = TypeVar("T")


class CallGuard(Protocol):
    """An object that wraps operations so that they run one at a time, as an open transaction does."""

    def guard(self, op: Op[T]) -> Op[T]: ...

    def users_block(self) -> object: ...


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


class _Stream:
    """An operation that emits rows. It keeps the server and tenant that it was made for, wherever it is consumed.

    Its rows are a read of the transaction, if any, that takes the first of them.
    """

    def __init__(self, op: Op[Any]) -> None:
        refuse_leaked_block()
        self._context = context_of_call()
        self._block: object = None
        self._op = resumed_through(traced(op), self._context.run)

    def _join_callers_block(self) -> None:
        """Put the stream into the transaction that is taking its first row, if any."""
        guard = call_guard.get()
        self._block = guard and guard.users_block()
        if self._block:
            self._context.run(call_guard.set, guard)

    def _refuse_other_block(self, guard: CallGuard) -> None:
        """Raise if a row is being taken in a transaction whose commit could not recheck it."""
        if guard.users_block() not in (None, self._block):
            raise QueryError(
                "This stream began before the transaction, so the commit could not recheck its rows. "
                "Run the query inside the block, or take the rows from the stream before you open it."
            )

    def rows(self) -> Generator[Any, None, None]:
        self._join_callers_block()
        with closing(blocking.pages_of(self._op)) as pages:
            for page in pages:
                for row in page:
                    if guard := call_guard.get():
                        self._refuse_other_block(guard)
                    yield row
                del page  # so that the rows are freed while the server fetches the next page

    async def async_rows(self) -> AsyncGenerator[Any, None]:
        self._join_callers_block()
        async with aclosing(awaiting.pages_of(self._op)) as pages:
            async for page in pages:
                for row in page:
                    if guard := call_guard.get():
                        self._refuse_other_block(guard)
                    yield row
                del page


def iterate(op: Op[Any]) -> Generator[Any, None, None]:
    """Return an iterator over the rows that an operation emits."""
    return _Stream(op).rows()


def aiterate(op: Op[Any]) -> AsyncGenerator[Any, None]:
    """Return an async iterator over the rows that an operation emits."""
    return _Stream(op).async_rows()
