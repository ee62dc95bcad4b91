"""The transaction blocks that users open: `transaction()`, `on_commit` and `autonomous`."""

import asyncio
import inspect
import logging
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import groupby
from types import FrameType, TracebackType
from typing import Any, Self

from rlj_om.api import connection
from rlj_om.api.expressions.sources import table_of
from rlj_om.api.writes import changes, saving
from rlj_om.api.writes.changes import Seconds
from rlj_om.api.writes.overridden import given_options, needs_blocking_override
from rlj_om.catalog.tables import Catalog
from rlj_om.errors import QueryError
from rlj_om.transactions import frameworks, scope
from rlj_om.transactions.block import Block, Callback, Savepoint
from rlj_om.transactions.contention import Contender
from rlj_om.transactions.ending import Ending
from rlj_om.transactions.scope import TransactionScope
from rlj_om.wire import awaiting, blocking
from rlj_om.wire.drivers import arun, run, run_unguarded
from rlj_om.wire.effects import Acquire, Op
from rlj_om.wire.generator_blocks import OpenBlock, refuse_leaked_block
from rlj_om.wire.server import MAX_WAIT_SECONDS
from rlj_om.write import limits
from rlj_om.write.intents import Intent

_log = logging.getLogger("rlj_om.transactions")


class Transaction:
    """A block whose writes are applied as one on leaving it, if its reads would still give the same answers.

    Any write in the block joins it. The methods here only add one, with no look at the row.
    """

    def __init__(self) -> None:
        self._scope: TransactionScope | None = None
        self._opened: OpenBlock | None = None
        self._savepoint = Savepoint()  # where the block stood when this was opened

    def _callers_scope(self) -> TransactionScope:
        """Return the innermost scope of this transaction that covers the caller. A plain thread gets the outermost."""
        own = self._scope
        if own is None or own.is_from_parent_process:
            raise QueryError("A transaction takes writes only inside its block: `with transaction() as tx:`.")
        covering = scope.current()
        return covering if covering and covering.block is own.block else own

    def _queue(self, intents: Sequence[Intent], catalog: Catalog | None = None) -> None:
        """Add writes to the block without reading anything, as soon as no other task is using it."""
        covering = self._callers_scope()
        if intents:
            covering.note_use()
            with_copied_values = list(map(changes.with_copied_values, intents))
            covering.when_free(covering.block.admit(catalog or changes.catalog_for(intents), with_copied_values))

    def save(
        self,
        model: Any,
        *,
        nx: bool = False,
        xx: bool = False,
        force: bool = False,
        ttl: Seconds | None = None,
    ) -> None:
        """Save the values that the model has now."""
        covering = self._callers_scope()
        if not needs_blocking_override(model):
            self._queue(run_unguarded(saving.intents(model, nx, xx, force, ttl)))
            return
        with scope.within(covering):
            model.save(**given_options(nx=nx, xx=xx, force=force, ttl=ttl))

    def add(self, models: Iterable[Any]) -> None:
        """Save many models."""
        self._callers_scope()
        for is_overridden, rows in groupby(list(limits.for_one_write(models)), needs_blocking_override):
            if is_overridden:
                for row in rows:
                    self.save(row)
                continue
            for intents in saving.saves_in_groups(rows):
                self._queue(run_unguarded(intents))

    def update(self, model: Any, /, **fields: Any) -> None:
        """Write only these fields. The model takes the new values at the commit.

        A computed value, as in `hits=Page.hits + 1`, is worked out at the commit and never conflicts. With
        `row.update` it can conflict, because the model gets the result at once.
        """
        intent = changes.update(model, fields)
        self._queue([intent], connection.catalog_of(intent.table))

    def delete(self, model: Any, pk: Any = None) -> None:
        """Delete a row: `tx.delete(order)`, or `tx.delete(Order, 7)`."""
        by_key = isinstance(model, type)
        if by_key == (pk is None):
            raise QueryError("Give a row, as in tx.delete(order), or a model and a key, as in tx.delete(Order, 7).")
        self._queue([changes.delete(table_of(model if by_key else type(model)), pk if by_key else model)])

    def expire(self, model: Any, num_seconds: Seconds) -> None:
        """Have the row vanish after this long."""
        self._queue([changes.expire(model, num_seconds)])

    def on_commit(self, callback: Callable[[], Any]) -> None:
        """Have a function called once the outermost block has committed. After `async with`, it may be async."""
        _call_after_commit(self._callers_scope(), callback)

    def check(self) -> None:
        """Check the constraints now, and raise what the commit would, so that a savepoint can catch a UniqueError."""
        covering = self._callers_scope()
        with scope.within(covering):
            run(covering.block.check_constraints())

    async def acheck(self) -> None:
        """Check the constraints now, as `check` does."""
        covering = self._callers_scope()
        with scope.within(covering):
            await arun(covering.block.check_constraints())

    def _scope_around(self, opener: str) -> TransactionScope | None:
        """Return the scope in which this is to be a savepoint, if a transaction is open."""
        if self._scope is not None:
            raise QueryError("This transaction is open already. Call transaction() for another.")
        frameworks.refuse_pooled_generator(opener, "transaction()")
        refuse_leaked_block()
        return scope.current()

    def _begin_savepoint(self, around: TransactionScope, entering: FrameType) -> Self:
        """Open this as a savepoint inside a transaction that is already open."""
        self._scope = around.open_savepoint()
        self._savepoint = self._scope.block.savepoint()
        self._opened = OpenBlock({scope.innermost: self._scope}, entering)
        return self

    def _begin_block(self, block: Block, opener: str = "", entering: FrameType | None = None) -> Self:
        """Open this as an outermost transaction. `opener` names the package whose code opens it.

        `entering` is the frame of `__enter__` or `__aenter__`, if a `with` is opening it.
        """
        # A FastAPI dependency may end only after the response has been sent, too late to report a failed commit.
        # The block is told of such a dependency, so that it can refuse the writes that come after its `yield`.
        if opener == "fastapi":
            block.late_dependency = frameworks.LateDependency.being_started()
        # An implicit block is one that the library opens around a single call of its own. With `is_call`, its scope
        # covers the hooks and validators which that call runs, but not the tasks that they start.
        self._scope = TransactionScope(block, None, is_call=block.is_implicit)
        self._savepoint, self._opened = Savepoint(), OpenBlock({scope.innermost: self._scope}, entering)
        return self

    def _new_block(self) -> Block:
        return Block(Contender())

    def _end(self, error: BaseException | None) -> Op[list[Callback]] | None:
        """Leave the block, and roll it back if there was an error or a task is still using it.

        For an outermost block, return the operation that finishes it and gives its callbacks. Otherwise return None.
        """
        ending, opened, self._scope, self._opened = self._scope, self._opened, None, None
        assert ending and opened
        # If it ends in another context than it began in, its scope is ignored there from now on.
        has_moved = not opened.close() and opened.is_generators
        if ending.is_from_parent_process:  # the parent commits it
            return None
        if error is not None and not ending.is_call:
            ending.note_failure()  # before it ends, which other threads may see
        block, is_outlived = ending.block, ending.end() or has_moved
        is_abandoned = ending.parent is not None and ending.parent.is_abandoned  # that rollback covers this one
        if (error is not None or is_outlived) and not is_abandoned:
            roll_back = partial(block.roll_back, self._savepoint)
            if ending.parent is None and ending.innermost_lock is not ending.lock:
                ending.innermost_lock.when_free(roll_back)  # a task may keep its savepoint open for long
            ending.lock.when_free(roll_back)  # a task's call may be under way, and is let finish first
        if ending.parent:
            ending.lock.when_free(ending.parent.close_savepoint)
            if error is None and is_abandoned:
                raise scope.scope_ended_error()
        elif isinstance(error, Exception) or not (error or is_outlived):
            return self._finish(ending, block, error if isinstance(error, Exception) else None)
        else:
            block.close()
        if has_moved and error is None:
            raise QueryError(
                "This generator went on in another task or thread after a `yield`, where its transaction did not cover "
                "it, so the block's writes were dropped. End the block before the `yield`."
            )
        if is_outlived and error is None:
            raise QueryError(
                "A task or thread that has used this block is still running at its end, so the block's writes were "
                "dropped. Wait for it inside the block, or start it under `with rlj_om.autonomous():`."
            )
        return None

    def _finish(self, ended: TransactionScope, block: Block, error: Exception | None) -> Op[list[Callback]]:
        """Commit the block, or report the error to it, then close it and return its callbacks."""
        lock = ended.innermost_lock
        try:
            if error is None:
                yield from Ending(block).commit()
                self._committed()
            elif lock.is_idle:
                yield from Ending(block).fail(error)
            else:
                yield (waiting := Acquire(lock, MAX_WAIT_SECONDS))
                if not waiting.acquired:
                    return []
                lock.release()
                yield from Ending(block).fail(error)
        finally:
            block.close()
        yield from block.free_in_chunks()
        return block.callbacks

    def _committed(self) -> None:
        """React to the commit, before its callbacks run."""

    def __enter__(self) -> Self:
        opener = frameworks.opening_package()
        around = self._scope_around(opener)
        if around is None:
            return self._begin_block(self._new_block(), opener, sys._getframe())
        blocking.advance(around.acquire())
        return self._begin_savepoint(around, sys._getframe())

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        rest = self._end(error)
        run_callbacks(run_unguarded(rest) if rest else ())

    async def __aenter__(self) -> Self:
        """Begin a transaction, or a savepoint if one is open, once no other task is using that."""
        opener = frameworks.opening_package()
        around = self._scope_around(opener)
        if around is None:
            block = self._new_block()
            block.may_await_callbacks = True
            return self._begin_block(block, opener, sys._getframe())
        await awaiting.advance(around.acquire())
        return self._begin_savepoint(around, sys._getframe())

    async def __aexit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        """Commit or roll back, then run every callback that is due, and raise the first one's failure."""
        failures: list[Exception] = []
        rest = self._end(error)
        with scope.within(None):
            callbacks = await arun(rest) if rest else []
        for callback in callbacks:
            try:
                with callback.place:
                    if inspect.isawaitable(result := callback.function()):
                        await result
            except Exception as failure:
                failures.append(failure)
        _raise_first(failures)


def run_callbacks(callbacks: Iterable[Callback]) -> None:
    """Call a committed block's callbacks from plain code, and raise the first error once all have run."""
    failures: list[Exception] = []
    for callback in callbacks:
        try:
            with callback.place:
                _call_without_awaiting(callback.function)
        except Exception as failure:
            failures.append(failure)
    _raise_first(failures)


def _raise_first(failures: list[Exception]) -> None:
    """Raise the first error of the on_commit callbacks, if there is one, and log the others."""
    for failure in failures[1:]:
        _log.error("An on_commit callback failed", exc_info=failure)
    if failures:
        failures[0].add_note("An on_commit callback raised this. The transaction was committed.")
        raise failures[0]


def _nothing_awaits() -> QueryError:
    return QueryError("Nothing would await this callback. It needs `async with transaction()` around it.")


def _call_without_awaiting(callback: Callable[[], Any]) -> None:
    """Call a callback from plain code. Raise QueryError if its result would need to be awaited."""
    result = callback()
    if inspect.isawaitable(result) and not asyncio.isfuture(result):  # a task runs whether it is awaited or not
        if inspect.iscoroutine(result):
            result.close()
        raise _nothing_awaits()


def _call_after_commit(covering: TransactionScope | None, callback: Callable[[], Any]) -> None:
    """Add a callback to the scope's transaction or, if there is none, call it now."""
    if not callable(callback):
        raise QueryError("on_commit() takes a function, as in on_commit(lambda: send(mail)).")
    refuse_leaked_block()
    if inspect.iscoroutinefunction(callback) and not (covering and covering.block.may_await_callbacks):
        raise _nothing_awaits()
    if covering:
        covering.when_free(partial(covering.block.callbacks.append, Callback(callback, connection.capture_choices())))
    else:
        _call_without_awaiting(callback)


def transaction() -> Transaction:
    """Open a transaction: `with transaction() as tx:`, or `async with`. Inside another, it is a savepoint."""
    return Transaction()


def on_commit(callback: Callable[[], Any]) -> None:
    """Have a function called once the open transaction has committed. If none is open, it is called now."""
    _call_after_commit(scope.current(), callback)


class _Autonomous:
    """A block whose calls are outside any transaction.

    It is no decorator, since on an `async def` or a generator the block would end before the code has run.
    """

    def __enter__(self) -> None:
        self._outside = OpenBlock({scope.innermost: None}, sys._getframe())

    def __exit__(self, *failure: object) -> None:
        self._outside.close()


def autonomous() -> AbstractContextManager[None]:
    """Leave the open transaction for the calls in this block, and for the tasks that it starts.

    They commit by themselves, so their writes survive a rollback, and they do not see the transaction's own writes.
    """
    return _Autonomous()
