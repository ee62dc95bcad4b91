"""Transactions: `with transaction()`, `@atomic` and `on_commit`."""

import asyncio
import inspect
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from contextlib import closing
from functools import wraps
from types import TracebackType
from typing import Any, ParamSpec, Self, TypeVar

from rlj_om.api import changes, connection, saving
from rlj_om.api.changes import Seconds
from rlj_om.api.sources import table_of
from rlj_om.errors import ConflictError, QueryError
from rlj_om.schema import tenants
from rlj_om.transactions import gates, scope
from rlj_om.transactions.block import Block, Callback, Savepoint, current
from rlj_om.wire.drivers import arun, run
from rlj_om.wire.effects import Op, backoff
from rlj_om.wire.server import PATIENCE
from rlj_om.write import limits
from rlj_om.write.intents import Intent
from rlj_om.write.turns import Turn

P = ParamSpec("P")
T = TypeVar("T")

_log = logging.getLogger("rlj_om.transactions")
_MOST_RAISED = 10  # tries, where it is the function itself that raises ConflictError


class Transaction:
    """A block whose writes are applied as one on leaving it, if its reads would still give the same answers.

    Any write in the block joins it. The methods here only add one, with no look at the row.
    """

    def __init__(self) -> None:
        self._block: Block | None = None
        self._savepoint: Savepoint | None = None  # if it is nested in another
        self._outer: Block | None = None
        self._retries: _Retries | None = None

    def _open(self) -> Block:
        if self._block is None:
            raise QueryError("A transaction takes writes only inside its block: `with transaction() as tx:`.")
        return self._block

    def _queue(self, intents: Sequence[Intent]) -> None:
        if intents:
            self._open().queue(changes.catalog_for(intents), list(map(changes.detached, intents)))

    def save(
        self,
        model: Any,
        *,
        nx: bool = False,
        xx: bool = False,
        force: bool = False,
        ttl: Seconds | None = None,
    ) -> None:
        """Saves the values that the model has now."""
        self._open()
        self._queue(run(saving.intents(model, nx, xx, force, ttl)))

    def add(self, models: Iterable[Any]) -> None:
        self._open()
        for intents in saving.each_group(list(limits.for_one_write(models))):
            self._queue(run(intents))

    def update(self, model: Any, /, **fields: Any) -> None:
        """The model takes the new values at the commit."""
        intent = changes.update(model, fields)
        self._open().queue(connection.catalog_of(intent.table), (intent,))

    def delete(self, model: Any, pk: Any = None) -> None:
        """`tx.delete(order)`, or `tx.delete(Order, 7)`."""
        by_key = isinstance(model, type)
        if by_key == (pk is None):
            raise QueryError("Give a row, as in tx.delete(order), or a model and a key, as in tx.delete(Order, 7).")
        self._queue([changes.delete(table_of(model if by_key else type(model)), pk if by_key else model)])

    def expire(self, model: Any, num_seconds: Seconds) -> None:
        self._queue([changes.expire(model, num_seconds)])

    def on_commit(self, callback: Callable[[], Any]) -> None:
        """Has it called once the outermost block has committed. After `async with`, it may be async."""
        _after(self._open(), callback)

    def _begin(self, awaits: bool, opener: str = "") -> Self:
        if self._block is not None:
            raise QueryError("This transaction is open already. Call transaction() for another.")
        scope.check_lasting(opener, "transaction()")
        self._block = current()
        self._savepoint = self._block.savepoint() if self._block else None
        if self._block is None:
            turn = self._retries.turn if self._retries else Turn()
            self._outer, self._block = scope.inherited.get(), Block(turn, scope.Owner(is_request=opener == "fastapi"))
            self._block.awaits = awaits
            scope.inherited.set(self._block)
        return self

    def _end(self, error: BaseException | None) -> Op[list[Callback]] | None:
        """What is left to do once the block has ended. It gives the callbacks."""
        block, self._block = self._open(), None
        if error is not None:
            block.roll_back(self._savepoint or Savepoint())
        if self._savepoint is not None:
            return None
        block.is_open = False
        scope.inherited.set(self._outer)
        if error is None or isinstance(error, Exception):
            return self._finish(block, error)
        block.close()
        return None

    def _finish(self, block: Block, error: Exception | None) -> Op[list[Callback]]:
        retries = self._retries
        try:
            yield from block.fail(error, bool(retries)) if error else block.commit(bool(retries))
        finally:
            block.close()
            if retries:
                retries.overtaken = block.overtaken
        if retries and error is None:
            retries.committed = True
            retries.close()  # the next in line need not wait for the callbacks
        yield from block.let_go()
        return block.callbacks

    def __enter__(self) -> Self:
        return self._begin(awaits=False, opener=scope.opener())

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        failures: list[Exception] = []
        for callback in run(op) if (op := self._end(error)) else ():
            try:
                with callback.place:
                    callback.function()
            except Exception as failure:
                failures.append(failure)
        _raise_first(failures)

    async def __aenter__(self) -> Self:
        return self._begin(awaits=True, opener=scope.opener())

    async def __aexit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        failures: list[Exception] = []
        for callback in await arun(op) if (op := self._end(error)) else ():
            try:
                with callback.place:
                    if inspect.isawaitable(result := callback.function()):
                        await result
            except Exception as failure:
                failures.append(failure)
        _raise_first(failures)


def _raise_first(failures: list[Exception]) -> None:
    for failure in failures[1:]:
        _log.error("An on_commit callback failed", exc_info=failure)
    if failures:
        failures[0].add_note("An on_commit callback raised this. The transaction was committed.")
        raise failures[0]


def _after(block: Block | None, callback: Callable[[], Any]) -> None:
    if not callable(callback):
        raise QueryError("on_commit() takes a function, as in on_commit(lambda: send(mail)).")
    if inspect.iscoroutinefunction(callback) and not (block and block.awaits):
        raise QueryError("Nothing would await this callback. It needs `async with transaction()` around it.")
    if block:
        block.callbacks.append(Callback(callback, connection.as_now()))
    else:
        callback()


def transaction() -> Transaction:
    """`with transaction() as tx:`, or `async with`. Inside another, it is a savepoint."""
    return Transaction()


def on_commit(callback: Callable[[], Any]) -> None:
    """`tx.on_commit` for the transaction that is open. If none is, the callback runs now."""
    _after(current(), callback)


class _Retries:
    """The attempts of one call of an @atomic function. They share a turn, so the oldest call wins in the end."""

    def __init__(self) -> None:
        self.turn = Turn()
        self.overtaken = self.committed = False
        self._nested = current() is not None
        self._deadline = time.monotonic() + PATIENCE
        self._failures = 0
        self._place: gates.Place | None = None

    def attempt(self) -> Transaction:
        attempt = Transaction()
        attempt._retries = self
        return attempt

    def again(self, error: ConflictError) -> Op[bool]:
        self._failures += 1
        hopeless = error.stale or (self._failures >= _MOST_RAISED and not self.overtaken)
        if self._nested or self.committed or hopeless or time.monotonic() > self._deadline:
            return False
        _log.debug("Running a transaction again after conflict %d", self._failures)
        if self._failures > 2:
            yield backoff(0.0002, self._failures)
        return True

    def line_up(self, error: ConflictError, callers: object) -> list["futures.Future[None]"]:
        """What to wait for, among the calls of this loop or process that lost the same row, or the same table."""
        if self._place or not self.overtaken or (error.key is None and self._failures < 2):
            return []
        self._place = gates.Place((callers, tenants.current.get(), error.model, error.key))
        return [self._place.reached]

    def close(self) -> None:
        if self._place:
            self._place.leave()
            self._place = None


def atomically(body: Callable[[], Op[T]]) -> Op[T]:
    """Runs an operation as `atomic` runs a function. In an open block it just joins that, beside any other calls."""
    if current():
        return (yield from body())
    retries = _Retries()
    while True:
        attempt = retries.attempt()._begin(awaits=False)
        attempt._open().is_brief = True
        try:
            try:
                result = yield from body()
            except BaseException as error:
                yield from attempt._end(error) or ()
                raise
            yield from attempt._end(None) or ()
        except ConflictError as conflict:
            if not (yield from retries.again(conflict)):
                raise
        else:
            return result


def atomic(function: Callable[P, T]) -> Callable[P, T]:
    """Runs a function, plain or async, in a transaction, and again for as long as that raises ConflictError."""
    if not callable(function) or inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise QueryError("@atomic takes a plain or async function. A generator would run after its transaction.")

    def called(*arguments: P.args, **options: P.kwargs) -> T:
        result = function(*arguments, **options)
        if inspect.iscoroutine(result):
            result.close()
            raise QueryError("@atomic got a coroutine from a plain function. Put it on the async def.")
        return result

    @wraps(function)
    def blocking(*arguments: P.args, **options: P.kwargs) -> T:
        with closing(_Retries()) as retries:
            while True:
                try:
                    with retries.attempt():
                        return called(*arguments, **options)
                except ConflictError as conflict:
                    if not run(retries.again(conflict)):
                        raise
                    futures.wait(retries.line_up(conflict, None), gates.LONGEST_WAIT)

    @wraps(function)
    async def awaiting(*arguments: P.args, **options: P.kwargs) -> Any:
        with closing(_Retries()) as retries:
            while True:
                try:
                    async with retries.attempt():
                        return await function(*arguments, **options)  # type: ignore[misc]
                except ConflictError as conflict:
                    if not await arun(retries.again(conflict)):
                        raise
                    for reached in retries.line_up(conflict, asyncio.get_running_loop()):
                        await asyncio.wait([asyncio.wrap_future(reached)], timeout=gates.LONGEST_WAIT)

    return awaiting if inspect.iscoroutinefunction(function) else blocking  # type: ignore[return-value]
