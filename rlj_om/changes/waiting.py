"""Iterates, blocking or awaiting, over a source that is asked for its next item whenever it has been woken."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Generator, Hashable
from contextlib import suppress
from contextvars import Context
from typing import Any, Generic, NamedTuple, TypeVar

from rlj_om.wire import awaiting, blocking
from rlj_om.wire.drivers import call_guard
from rlj_om.wire.effects import Op, resumed_through
from rlj_om.wire.generator_blocks import context_of_call, refuse_leaked_block
from rlj_om.wire.tracing import traced

T = TypeVar("T")


class Wait(NamedTuple):
    """A source's reply that it has no item yet. It is asked again once it is woken, or after so many seconds."""

    seconds: float | None = None


class ItemSource(ABC, Generic[T]):
    """Something that gives items over time. Its `poll` raises `Exhausted` if there will be no more."""

    wake: Callable[[], None]  # ends the present or the next wait. Any thread may call it
    driver: Hashable = None  # the event loop that iterates, if any

    @abstractmethod
    def poll(self) -> Op[T | Wait]:
        """Return the next item, or how long to wait for one."""

    def before_poll(self) -> None:
        """Refuse to go on, if need be. Unlike `poll`, this runs in the caller's context and so in its transaction."""

    @abstractmethod
    def close(self) -> None:
        """Free what the source holds, with no I/O."""


class Exhausted(Exception):
    """A source has given its last item."""


def _context_outside_transaction() -> Context:
    """Return a copy of the present context, with its server and tenant but in no transaction."""
    refuse_leaked_block()
    context = context_of_call()
    context.run(call_guard.set, None)
    return context


def _next_poll(source: ItemSource[T], context: Context) -> Op[T | Wait]:
    source.before_poll()
    return resumed_through(context.run(traced, source.poll()), context.run)


def items_of(source: ItemSource[T]) -> Generator[T, None, None]:
    """Return an iterator over a source's items, which keeps the present server and tenant."""
    context = _context_outside_transaction()

    def items() -> Generator[T, None, None]:
        """Yield each item that the source has, and between them sleep until it wakes us or its wait is over."""
        woken = threading.Event()
        source.wake = lambda: None if woken.is_set() else woken.set()
        try:
            while True:
                woken.clear()
                item = blocking.advance(_next_poll(source, context))
                if isinstance(item, Wait):
                    woken.wait(item.seconds)
                else:
                    yield item
        except Exhausted:
            return
        finally:
            source.close()

    return items()


def async_items_of(source: ItemSource[T]) -> AsyncGenerator[T, None]:
    """Return an async iterator over a source's items, which keeps the present server and tenant."""
    context = _context_outside_transaction()

    async def items() -> AsyncGenerator[T, None]:
        """Yield each item that the source has, and between them await its waking, which any thread may do."""
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        is_wake_on_its_way = False

        def wake() -> None:
            nonlocal is_wake_on_its_way
            if not is_wake_on_its_way:  # so that a reader who is busy elsewhere gathers no backlog
                is_wake_on_its_way = True
                with suppress(RuntimeError):  # the loop is closed
                    loop.call_soon_threadsafe(woken.set)

        source.wake, source.driver = wake, loop
        try:
            while True:
                woken.clear()
                is_wake_on_its_way = False
                item: Any = await awaiting.advance(_next_poll(source, context))
                if isinstance(item, Wait):
                    with suppress(TimeoutError):
                        async with asyncio.timeout(item.seconds):
                            await woken.wait()
                else:
                    yield item
        except Exhausted:
            return
        finally:
            source.close()

    return items()
