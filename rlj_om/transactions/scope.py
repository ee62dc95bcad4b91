"""Decides which transaction a call belongs to, and lets the calls that share one run one at a time.

A block covers its context: its own code, the tasks that it starts, and `asyncio.to_thread`. A savepoint and a running
call each open a scope inside the block's, and hold the lock of the scope around them for as long as they last.
"""

from __future__ import annotations

import asyncio
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import Context, ContextVar
from functools import cached_property
from typing import Any, TypeVar, cast

from rlj_om.errors import QueryError
from rlj_om.wire import drivers, waiting_tasks
from rlj_om.wire.effects import Acquire, Op
from rlj_om.wire.forks import after_fork
from rlj_om.wire.generator_blocks import refuse_leaked_block
from rlj_om.wire.locks import SharedLock
from rlj_om.wire.server import MAX_WAIT_SECONDS
from rlj_om.wire.waiting_tasks import current_task

T = TypeVar("T")
Helper = asyncio.Task[Any] | Context  # a task that a block has started, or the context of a function in another thread

# The drivers pass every call through the `guard` of the scope that they find here.
innermost = cast("ContextVar[TransactionScope | None]", drivers.call_guard)
_probe: ContextVar[None] = ContextVar("rlj_om.context_probe")
# Each scope that this helper, or one that started it, has used, with that helper's id.
_uses: ContextVar[tuple[tuple[TransactionScope, int], ...]] = ContextVar("rlj_om.scopes_used", default=())
_forks = 0  # how many lie between the first process and this one


def _count_fork() -> None:
    global _forks
    _forks += 1


after_fork(_count_fork)


def _current_context() -> Context:
    """Return the running context itself. `copy_context()` gives only a copy, but a token refers to the original."""
    return next(held for held in gc.get_referents(_probe.set(None)) if isinstance(held, Context))


def _is_running(helper: Helper) -> bool:
    """Return whether a task has yet to finish, or a thread is running a function in this context."""
    if not isinstance(helper, Context):
        return not helper.done()
    try:
        helper.run(int)
    except RuntimeError:  # a context cannot be entered while a function is running in it
        return True
    return False


class TransactionScope:
    """The stretch of code that a block, a savepoint or one running call covers."""

    def __init__(self, block: Any, parent: TransactionScope | None, is_call: bool = False) -> None:
        self.block = block
        self.parent = parent
        self.is_call = is_call  # it covers the hooks and validators that the call runs, but no task that they start
        self.has_ended = False
        self._has_failed = False  # an error has ended the block or savepoint
        self._may_have_left_tasks = False  # when it failed, as a failed `gather` leaves its other tasks running
        self._task, self._thread, self._forks = current_task(), threading.get_ident(), _forks
        self._helpers: dict[int, Helper] = {}  # those that have used it; once it has ended, those that outlived it
        self._awaited_helpers: set[int] = set()  # the ids of those whose waiting tasks have been found
        self._open_savepoint: TransactionScope | None = None

    @cached_property
    def lock(self) -> SharedLock:
        """The lock of the one call or savepoint that may use the block from this scope."""
        return SharedLock()

    @property
    def innermost_lock(self) -> SharedLock:
        """The lock that a call under way is holding, even if that is inside another task's savepoint."""
        savepoint = self._open_savepoint
        return savepoint.innermost_lock if savepoint else self.lock

    @property
    def is_from_parent_process(self) -> bool:
        return self._forks != _forks

    def _calling_helper(self) -> Helper | None:
        """Return the helper whose code is running, or None if it is the code that opened the scope."""
        task = current_task()
        if task is not None:
            return None if task is self._task else task
        return None if self._task is None and self._thread == threading.get_ident() else _current_context()

    @property
    def is_abandoned(self) -> bool:
        """Whether it has ended, or is a savepoint whose block has, so that nothing written in it can be committed."""
        scope: TransactionScope | None = self
        while scope and not scope.has_ended:
            scope = None if scope.is_call else scope.parent
        return scope is not None

    def _is_outlived_by_caller(self) -> bool:
        """Whether the running code is a helper that outlived the scope, or is doing a part of such a helper's work."""
        caller = self._calling_helper()
        users = [id(caller), *(helper for scope, helper in _uses.get() if scope is self)]
        users += map(id, self._tasks_waiting_for(caller) if caller is not None else ())
        return any(helper in self._helpers for helper in users)

    def _tasks_waiting_for(self, caller: Helper) -> Iterator[asyncio.Task[Any]]:
        """Yield the tasks that are waiting for the running helper."""
        if isinstance(caller, Context):
            return waiting_tasks.waiting_for_this_thread(self._task.get_loop() if self._task else None)
        return waiting_tasks.waiting_for(caller)

    def _has_started(self, task: asyncio.Task[Any]) -> bool:
        """Tell whether a task was started in this scope, or in a savepoint of it."""
        context = waiting_tasks.context_of(task)
        scope = context.get(innermost) if context is not None and task is not self._task else None
        while scope and scope is not self:
            scope = scope.parent
        return scope is self

    def _note_waiting_tasks(self) -> None:
        """Count the tasks that wait for the running helper as helpers too, since it is doing a part of their work."""
        helper = self._calling_helper()
        if helper is None or self.is_call or self.has_ended or id(helper) in self._awaited_helpers:
            return
        for task in self._tasks_waiting_for(helper):
            self._awaited_helpers.add(id(helper))
            if self._has_started(task):
                self._helpers[id(task)] = task

    def note_failure(self) -> None:
        """Note that an error is ending the block or savepoint, and whether it leaves tasks that it was waiting for.

        If it leaves none, a `gather` that fails later belongs to a task that is on its own, and is let be.
        """
        self._has_failed = True
        # Without a task of its own, it does not know which loops it has run.
        self._may_have_left_tasks = self._task is None or any(
            self._has_started(task) and waiting_tasks.has_wait_ended_without(task)
            for task in asyncio.all_tasks(self._task.get_loop())
        )

    def _has_left_caller_behind(self) -> bool:
        """Tell whether the running code is a part of the failed scope's work, and so would commit half of that."""
        is_left_by_gather = self._may_have_left_tasks and waiting_tasks.has_wait_ended_without_caller()
        return is_left_by_gather or waiting_tasks.is_this_thread_cancelled()

    def _covers_caller(self) -> bool:
        """Return whether the running code is inside this scope. Raise if it was a part of it, and has outlived it."""
        if self.has_ended:
            if self._has_failed and self._has_left_caller_behind():
                raise scope_ended_error()
            if self._helpers and self._is_outlived_by_caller():
                raise scope_ended_error()
            return False
        return not self.is_call or self._task is None or current_task() in (None, self._task)

    def covering_caller(self) -> TransactionScope | None:
        """Return this scope, or the nearest one around it, that still covers the running code."""
        scope = None if self.is_from_parent_process else self
        while scope and not scope._covers_caller():
            scope = scope.parent
        return scope

    def note_use(self) -> None:
        """Note that the running code is using the scope, which must then not end before that code has."""
        helper = self._calling_helper()
        if helper is not None and not self.is_call and (self, id(helper)) not in _uses.get():
            self._helpers[id(helper)] = helper
            earlier = [(scope, user) for scope, user in _uses.get() if scope._helpers]
            _uses.set((*earlier, (self, id(helper))))
        self._note_waiting_tasks()
        if self.is_abandoned:
            raise scope_ended_error()

    def when_free(self, action: Callable[[], None]) -> None:
        """Run an action on the block, with no waiting: now, or as soon as another task's call or savepoint is over."""
        self.note_use()
        self.lock.when_free(action)

    def acquire(self) -> Op[None]:
        """Wait until no other call or savepoint is using the block from this scope, and take its lock."""
        self.note_use()
        while not self.lock.try_acquire():
            refuse_leaked_block()  # a generator's savepoint keeps the lock during a `yield`
            yield (waiting := Acquire(self.lock, MAX_WAIT_SECONDS))
            if waiting.acquired:
                break
            if waiting.would_block_holder:
                raise QueryError(
                    "Another task is in the middle of a call or savepoint of this transaction, and a blocking call "
                    "cannot wait for it on the event loop. Use `await` with the async call, or `async with`."
                )
            if self._open_savepoint:
                raise QueryError(
                    "Another task or thread has kept a savepoint of this transaction open for "
                    f"{MAX_WAIT_SECONDS:.0f} seconds. "
                    "If it is waiting for this one, start this one inside that savepoint."
                )
        if self.is_abandoned:
            self.lock.release()
            raise scope_ended_error()

    def open_savepoint(self) -> TransactionScope:
        """Return the scope of a new savepoint, which takes over this scope's lock from the caller."""
        self._open_savepoint = savepoint = TransactionScope(self.block, self)
        return savepoint

    def close_savepoint(self) -> None:
        self._open_savepoint = None
        self.lock.release()

    def end(self) -> bool:
        """End the scope. Return whether a task or thread that has used it is still running."""
        self.has_ended, self.block = True, None
        if self._helpers:
            ending = self._calling_helper()
            self._helpers = {
                identity: helper
                for identity, helper in list(self._helpers.items())
                if helper is not ending and _is_running(helper)
            }
        return bool(self._helpers)

    def users_block(self) -> object:
        """Return the block that covers the running code, unless the library has opened it for one call of its own."""
        scope = self.covering_caller()
        return None if scope is None or scope.block.is_implicit else scope.block

    def guard(self, op: Op[T]) -> Op[T]:
        """Return the operation as one whole call in the block that covers the caller, if any does."""
        scope = self.covering_caller()
        return op if scope is None or scope.is_call else scope._run_alone(op)

    def _run_alone(self, op: Op[T]) -> Op[T]:
        """Run an operation in a scope of its own, while holding this scope's lock."""
        with closing(op):
            block = self.block
            yield from self.acquire()
            call = TransactionScope(block, self, is_call=True)
            token = innermost.set(call)
            try:
                result = yield from op
            finally:
                call.end()
                self.lock.release()
                with suppress(ValueError):  # the collector closes an abandoned call in whatever context is running
                    innermost.reset(token)
        if self.is_abandoned:
            raise scope_ended_error()
        self._note_waiting_tasks()  # one may have begun to wait during the call
        return result


def scope_ended_error() -> QueryError:
    return QueryError(
        "The transaction or savepoint that this task or thread was using has ended, and its writes there were dropped. "
        "Wait for it inside the block, or start it under `with rlj_om.autonomous():` to keep it out of the block."
    )


def current() -> TransactionScope | None:
    """Return the innermost scope that covers the running code, if any."""
    scope = innermost.get()
    return scope and scope.covering_caller()


def run_as_one_call(block: Any, op: Op[T]) -> Op[T]:
    """Run an operation on a block as one whole call, or as part of the call that is running."""
    scope = current()
    if scope is None or scope.block is not block:
        op.close()
        raise scope_ended_error()
    return scope.guard(op)


@contextmanager
def within(scope: TransactionScope | None) -> Iterator[None]:
    """Put the code in the block into this scope, or with None into no transaction."""
    token = innermost.set(scope)
    try:
        yield
    finally:
        innermost.reset(token)
