"""Runs a function in a transaction, and again for as long as it loses to other writers: `@atomic`."""

import inspect
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

from rlj_om.api.blocks import hooked_writes  # noqa: F401 - it gives the write package its transactions
from rlj_om.api.blocks.transaction import Transaction, run_callbacks
from rlj_om.errors import ConflictError, QueryError
from rlj_om.transactions import reruns
from rlj_om.transactions.block import Block, current
from rlj_om.transactions.contention import Contender
from rlj_om.transactions.reruns import ModelChanges
from rlj_om.wire import awaiting, blocking
from rlj_om.wire.effects import Compute, Op, backoff
from rlj_om.wire.server import MAX_WAIT_SECONDS
from rlj_om.write import reservations

P = ParamSpec("P")
T = TypeVar("T")

_log = logging.getLogger("rlj_om.transactions")
_MAX_OWN_CONFLICTS = 10  # tries, where it is the function itself that raises ConflictError
_FEWEST_RUNS = 5  # however slow the function is. By then it has had all that it reads reserved


class _RerunnableTransaction(Transaction):
    """The transaction of one `@atomic` call, which opens a new block for each run.

    The runs share one reservation of rows, so the oldest call wins in the end.
    """

    def __init__(self, model_changes: ModelChanges | None = None) -> None:
        super().__init__()
        self.contender = Contender()
        self._model_changes = model_changes
        self._deadline = time.monotonic() + MAX_WAIT_SECONDS
        self._failures = 0
        self._has_committed = False

    def _new_block(self) -> Block:
        self._latest, self._began = Block(self.contender, self._model_changes), time.monotonic()
        return self._latest

    def _committed(self) -> None:
        self._has_committed = True
        self.contender.leave()  # the next in the queue need not wait for the callbacks

    def prepare_rerun(self, error: ConflictError) -> Op[bool]:
        """Return whether to run again, once that is likely to succeed."""
        self._failures += 1
        loss = self._latest.loss
        is_hopeless = error.stale or (self._failures >= _MAX_OWN_CONFLICTS and not loss)
        is_out_of_time = time.monotonic() > self._deadline and self._failures >= _FEWEST_RUNS
        if self._has_committed or is_hopeless or is_out_of_time:
            return False
        if self._model_changes:
            self._model_changes.refuse_if_arguments_are_used_up(error)
        _log.debug("Running a transaction again after conflict %d", self._failures)
        if loss:
            yield from self.contender.after_loss(loss, time.monotonic() - self._began)
        elif self._failures > 2:
            yield backoff(0.0002, self._failures)
        if self._model_changes:
            self._model_changes.start_rerun()
        return True


@contextmanager
def _runs_of_function(arguments: Sequence[Any]) -> Iterator[_RerunnableTransaction]:
    """Set up the reruns of one call, and track changes to the models among its arguments."""
    model_changes = ModelChanges(arguments)
    runs = _RerunnableTransaction(model_changes)
    watching, lending = (
        reruns.running.set(model_changes),
        reservations.enclosing_reservation.set(runs.contender.reservation),
    )
    try:
        yield runs
    finally:
        runs.contender.leave()
        model_changes.close()
        reruns.running.reset(watching)
        reservations.enclosing_reservation.reset(lending)


def atomically(body: Callable[[], Op[T]]) -> Op[T]:
    """Run one of the library's operations as `atomic` runs a function. In an open block, just join that block."""
    if current():
        return (yield from body())
    runs = _RerunnableTransaction()
    try:
        while True:
            block = runs._new_block()
            block.is_implicit = True
            runs._begin_block(block)
            try:
                try:
                    result = yield from body()
                except BaseException as error:
                    yield from runs._end(error) or ()
                    raise
                yield from runs._end(None) or ()
                if block.callbacks:  # from an `on_write` hook
                    yield Compute(partial(run_callbacks, block.callbacks))
            except ConflictError as conflict:
                if not (yield from runs.prepare_rerun(conflict)):
                    raise
            else:
                return result
    finally:
        runs.contender.leave()


def atomic(function: Callable[P, T]) -> Callable[P, T]:
    """Run a function, plain or async, in a transaction, and again for as long as that raises ConflictError.

    Before it runs again, the models among its arguments are put back as they were. In an open transaction it is a
    savepoint, and runs once.
    """
    if not callable(function) or inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise QueryError("@atomic takes a plain or async function. A generator would run after its transaction.")

    def call_plain_function(*arguments: P.args, **options: P.kwargs) -> T:
        result = function(*arguments, **options)
        if inspect.iscoroutine(result):
            result.close()
            raise QueryError("@atomic got a coroutine from a plain function. Put it on the async def.")
        return result

    @wraps(function)
    def run_blocking(*arguments: P.args, **options: P.kwargs) -> T:
        """Call the function in a transaction, and again after each conflict. Inside a block it is only a savepoint."""
        if current():
            with Transaction():
                return call_plain_function(*arguments, **options)
        with _runs_of_function([function, *arguments, *options.values()]) as runs:
            while True:
                try:
                    with runs:
                        return call_plain_function(*arguments, **options)
                except ConflictError as conflict:
                    if not blocking.advance(runs.prepare_rerun(conflict)):
                        raise

    @wraps(function)
    async def run_awaiting(*arguments: P.args, **options: P.kwargs) -> Any:
        """Do as `run_blocking` does, for an async function."""
        if current():
            async with Transaction():
                return await function(*arguments, **options)  # type: ignore[misc]
        with _runs_of_function([function, *arguments, *options.values()]) as runs:
            while True:
                try:
                    async with runs:
                        return await function(*arguments, **options)  # type: ignore[misc]
                except ConflictError as conflict:
                    if not await awaiting.advance(runs.prepare_rerun(conflict)):
                        raise

    return run_awaiting if inspect.iscoroutinefunction(function) else run_blocking  # type: ignore[return-value]
