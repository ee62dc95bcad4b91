"""Calls a model's overridden `save` or `asave` wherever the library saves a whole model that the user has built.

An override need not take any option, and must end in `super().save()`. So the library leaves a request in the
context, saying how that row is to be written, and calls the override. `RedisModel.save` then finds the request.

An override may await, which an operation cannot. The work is therefore described as steps, and `perform` or
`aperform` carries them out.
"""

import asyncio
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import groupby
from typing import Any, Generic, NamedTuple, TypeVar, cast

from rlj_om.api.blocks.transaction import transaction
from rlj_om.api.writes import changes, pipelines, saving
from rlj_om.api.writes.changes import TimeToLive
from rlj_om.api.writes.overridden import has_override, inserts_related_with_override, overrides
from rlj_om.errors import QueryError, UniqueError
from rlj_om.transactions import scope
from rlj_om.transactions.block import current
from rlj_om.wire.drivers import arun, run
from rlj_om.wire.effects import Op
from rlj_om.write.intents import Intent

T = TypeVar("T")


class SaveOptions(NamedTuple):
    """How a row is to be saved. With `raise_if_skipped`, it is an error for `nx` to hold it back."""

    nx: bool = False
    xx: bool = False
    force: bool = False
    ttl: TimeToLive = None
    raise_if_skipped: bool = False


@dataclass(slots=True)
class SaveRequest:
    """A row to save through its model's override, if there is one."""

    row: Any
    write: "Callable[[SaveOptions], Step[Any]]"  # given the options with which the override has called `super()`
    arguments: dict[str, Any] = field(default_factory=dict)  # for the override
    is_taken: bool = False


@dataclass(slots=True)
class Procedure(Generic[T]):
    """Steps to perform in turn. The generator is sent the result of each."""

    steps: "Generator[Step[Any], Any, T]"
    is_atomic: bool = False


Step = Op[T] | SaveRequest | Procedure[T]

_request: ContextVar[SaveRequest | None] = ContextVar("rlj_om_save_request", default=None)


# Performing steps


@contextmanager
def _requesting(request: SaveRequest) -> Iterator[None]:
    """Leave the request in the context, where `RedisModel.save` finds it, while an override runs."""
    token = _request.set(request)
    try:
        yield
    finally:
        request.is_taken = True  # a task that the override has started may outlive it
        _request.reset(token)


def perform(step: Step[T]) -> T:
    """Carry out a step, and return its result."""
    if isinstance(step, SaveRequest):
        if not overrides(type(step.row), "save"):
            return cast(T, perform(step.write(SaveOptions())))
        with _requesting(step):
            return cast(T, step.row.save(**step.arguments))
    if not isinstance(step, Procedure):
        return run(step)
    with transaction() if step.is_atomic else nullcontext():
        resume, outcome = step.steps.send, None
        while True:
            try:
                following = resume(outcome)
            except StopIteration as end:
                return cast(T, end.value)
            try:
                resume, outcome = step.steps.send, perform(following)
            except BaseException as error:
                resume, outcome = step.steps.throw, error


def _perform_in_thread(request: SaveRequest, covering: scope.TransactionScope | None) -> Any:
    """Call an overridden `save` for a task. If that is cancelled the thread goes on, and must stay in its block."""
    if covering:
        covering.note_use()
    return perform(request)


async def aperform(step: Step[T]) -> T:
    """Carry out a step as `perform` does, in async code. Where a model overrides only `save`, that runs in a thread."""
    if isinstance(step, SaveRequest):
        if not has_override(type(step.row)):
            return cast(T, await aperform(step.write(SaveOptions())))
        if not overrides(type(step.row), "asave"):
            return cast(T, await asyncio.to_thread(_perform_in_thread, step, scope.current()))
        with _requesting(step):
            return cast(T, await step.row.asave(**step.arguments))
    if not isinstance(step, Procedure):
        return await arun(step)
    async with transaction() if step.is_atomic else nullcontext():
        resume, outcome = step.steps.send, None
        while True:
            try:
                following = resume(outcome)
            except StopIteration as end:
                return cast(T, end.value)
            try:
                resume, outcome = step.steps.send, await aperform(following)
            except BaseException as error:
                resume, outcome = step.steps.throw, error


# One row


def _request_for(row: Any) -> SaveRequest | None:
    """Return the library's pending request to save this row, if there is one."""
    request = _request.get()
    return request if request and request.row is row and not request.is_taken else None


def skips_override(row: Any) -> bool:
    """Say whether `asave` has been reached without a call of the `save` that the model overrides."""
    return overrides(type(row), "save") and not overrides(type(row), "asave") and not _request_for(row)


def requested_write(row: Any, options: SaveOptions) -> Step[Any]:
    """Return the write that the library has requested for this row, or else a plain save."""
    if _request.get() and (request := _request_for(row)):
        request.is_taken = True
        return request.write(options)
    return write(row, options)


def save(row: Any, **arguments: Any) -> SaveRequest:
    """Return the step that saves a row as a call of its `save` with these arguments would."""
    return SaveRequest(row, partial(write, row), arguments)


def insert(row: Any, ttl: TimeToLive) -> SaveRequest:
    """Return the step that inserts a row, whose key must be free."""
    return SaveRequest(row, lambda options: write(row, insert_options(options, ttl)))


def insert_options(options: SaveOptions, ttl: TimeToLive = None) -> SaveOptions:
    """Return the options of an insert. The caller's time to live comes before one that the override gives."""
    return SaveOptions(nx=True, ttl=options.ttl if ttl is None else ttl, raise_if_skipped=True)


def write(row: Any, options: SaveOptions) -> Step[Any]:
    """Return the step that writes a row with the new rows in its relations. Its own override has been called by now."""
    if not (row.__relations__ and inserts_related_with_override(row)):
        return saving.save(row, *options)
    together = Procedure(write_with_related(row, options), is_atomic=True)
    return (
        Procedure(_unless_taken(row, together))
        if options.nx and not (options.raise_if_skipped or current())
        else together
    )


def _unless_taken(row: Any, step: Step[Any]) -> Generator[Step[Any], Any, Any]:
    """Perform the step, and return None if the row's key is taken.

    In a transaction a failed `nx` is an error, but this caller has opened none and expects None.
    """
    try:
        return (yield step)
    except UniqueError as error:
        if (error.model, error.key, error.fields) != (type(row), row.pk, row.__table__.key.names):
            raise
        return None


def queue(pipeline: Any, row: Any, options: SaveOptions) -> Any:
    """Add a row's save to a redis-py pipeline."""
    return pipelines.queue(pipeline, *_pipelined(row, options))


def queue_all(pipeline: Any, rows: Sequence[Any]) -> None:
    """Add the saves of many rows to a pipeline. Those that have no override are all validated first."""
    prepared = [None if overrides(type(row), "save") else _pipelined(row, SaveOptions()) for row in rows]
    for row, intents in zip(rows, prepared, strict=True):
        if intents is None:
            row.save(pipeline=pipeline)
        else:
            pipelines.queue(pipeline, *intents)


def _pipelined(row: Any, options: SaveOptions) -> list[Intent]:
    """Return the intents that save a row in a pipeline, where no related row's override can be called."""
    if inserts_related_with_override(row):
        raise QueryError(
            f"A pipeline cannot save this {type(row).__name__} with related rows whose model overrides save(). "
            "Use rlj_om.transaction()."
        )
    return run(saving.intents(row, options.nx, options.xx, options.force, options.ttl))


# Related rows


def write_with_related(row: Any, options: SaveOptions) -> Generator[Step[Any], Any, Any]:
    """Write a row and its new related rows, inside a transaction.

    A related row whose model has an override goes through that: a parent before the row, and a child after it.
    """
    graph = saving.RelatedRows(row)
    yield graph.number()
    apart = [other for other in graph.new_rows if has_override(type(other))]
    children = [other for other in apart if graph.has_new_parent(other)]

    def request(other: Any) -> SaveRequest:
        return SaveRequest(other, lambda options: changes.write_intents(graph.insert(other, options.ttl)))

    for other in apart:
        if not graph.has_new_parent(other):
            yield request(other)
    intents = yield graph.intents(options.nx, options.xx, options.force, options.ttl, apart)
    yield changes.write_intents(*intents)
    for child in children:
        yield request(child)
    return row


# Many rows


def add(models: Iterable[Any]) -> Step[list[Any]]:
    """Save rows in batches, but one at a time where an override is to be called."""
    is_overridden: Callable[[type], bool] = cache(has_override)

    def is_saved_alone(row: Any) -> bool:
        return is_overridden(type(row)) or (hasattr(type(row), "__relations__") and inserts_related_with_override(row))

    if isinstance(models, Sequence):
        doubtful = {cls for cls in set(map(type, models)) if is_overridden(cls) or getattr(cls, "__relations__", None)}
        if not (doubtful and any(map(is_saved_alone, models))):
            return saving.add(models)
    return Procedure(_add(groupby(models, is_saved_alone)))


def _add(groups: Iterable[tuple[bool, Iterable[Any]]]) -> Generator[Step[Any], Any, list[Any]]:
    """Save groups of rows in order: one at a time where a group's flag is set, and otherwise in batches."""
    done: list[Any] = []
    with changes.reporting_written_rows(done):
        for alone, rows in groups:
            if not alone:
                yield saving.add_in_batches(rows, done)
                continue
            for row in rows:
                yield save(row)
                done.append(row)
    return done
