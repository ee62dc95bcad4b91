"""A fair lock that threads and asyncio tasks can share."""

import asyncio
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Generator
from contextlib import suppress

Waiter = Callable[[], None]  # wakes a thread or a task that waits for the lock


class SharedLock:
    """A lock that goes to its waiters in the order in which they came. Any thread may release it.

    A wait ends without the lock once one holder has kept it for the whole of the waiter's `patience`, in seconds.
    """

    def __init__(self, time_slice: float = 0.0) -> None:
        """With a `time_slice`, newcomers may pass the waiters for that many seconds after each of those has had it.

        A caller in a loop then keeps the lock for several rounds, which saves switching threads at each.
        """
        self._time_slice = time_slice
        self._slice_ends = 0.0
        self._first_waiter_polls = False  # a newcomer has passed it, so it looks again by itself at the slice's end
        self._mutex = threading.Lock()
        self._holding_thread: int | None = None
        self._times_taken = 0
        self._waiters: OrderedDict[Waiter, None] = OrderedDict()
        self._deferred: list[Callable[[], None]] = []

    @property
    def is_idle(self) -> bool:
        """Whether nobody holds it or waits for it."""
        return self._holding_thread is None and not self._waiters

    @property
    def is_held_by_this_thread(self) -> bool:
        return self._holding_thread == threading.get_ident()

    def try_acquire(self, waiter: Waiter | None = None, was_woken: bool = False) -> bool:
        """Take the lock, if it is free and no other waiter comes first.

        A caller with no `waiter` is a newcomer, and may pass the queue during a time slice. `was_woken` says that the
        waiter was told that the lock is free, so if it is not, a newcomer has passed.
        """
        with self._mutex:
            is_first = next(iter(self._waiters), waiter) is waiter
            may_pass = waiter is None and time.monotonic() < self._slice_ends
            if self._holding_thread is not None or not (is_first or may_pass):
                self._first_waiter_polls |= was_woken and is_first and time.monotonic() < self._slice_ends
                return False
            if waiter is not None:
                self._slice_ends, self._first_waiter_polls = time.monotonic() + self._time_slice, False
            self._holding_thread = threading.get_ident()
            self._times_taken += 1
            return True

    def acquire_blocking(self, patience: float) -> bool:
        """Wait for the lock in this thread. Return False at once if a task that this thread runs is holding it."""
        woken = threading.Event()
        waiter = woken.set
        # While this thread waits, the tasks of its event loop cannot take their turns, so it goes before them.
        self._join(waiter, first=asyncio._get_running_loop() is not None)
        try:
            waits = self._waits(waiter, patience)
            timeout = next(waits)
            while not self.is_held_by_this_thread:
                was_woken = woken.wait(timeout)
                woken.clear()
                timeout = waits.send(was_woken)
            return False
        except StopIteration as end:
            return bool(end.value)
        finally:
            self._leave(waiter)

    async def acquire_awaiting(self, patience: float) -> bool:
        """Wait for the lock in this task."""
        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def waiter() -> None:
            if asyncio._get_running_loop() is loop:
                woken.set()
            else:
                with suppress(RuntimeError):  # the loop has been closed
                    loop.call_soon_threadsafe(woken.set)

        self._join(waiter, first=False)
        try:
            waits = self._waits(waiter, patience)
            timeout = next(waits)
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(timeout):
                        await woken.wait()
                was_woken = woken.is_set()
                woken.clear()
                timeout = waits.send(was_woken)
        except StopIteration as end:
            return bool(end.value)
        finally:
            self._leave(waiter)

    def _waits(self, waiter: Waiter, patience: float) -> Generator[float, bool, bool]:
        """Try for the lock until it is taken or patience runs out, and return which. Threads and tasks share this.

        Between tries it yields the most seconds to wait, and is sent whether the waiter was woken in that time.
        """
        was_woken = False
        while not self.try_acquire(waiter, was_woken):
            times_taken = self._times_taken
            # A waiter that was woken in vain looks again by itself at the end of the time slice.
            timeout = self._time_slice if was_woken and self._time_slice else patience
            was_woken = yield timeout
            has_same_holder = times_taken == self._times_taken
            if not was_woken and timeout == patience and has_same_holder:
                return self.try_acquire(waiter)
        return True

    def when_free(self, action: Callable[[], None]) -> None:
        """Run an action with the lock held, without waiting: now, or else as its holder releases it."""
        with self._mutex:
            self._deferred.append(action)
            if self._holding_thread is not None:
                return
            self._holding_thread = threading.get_ident()
        self.release()

    def release(self) -> None:
        """Run the actions that `when_free` has put off, then free the lock and wake the first waiter."""
        while True:
            with self._mutex:
                if not self._deferred:
                    self._holding_thread = None
                    self._wake_first()
                    return
                action = self._deferred.pop(0)
            try:
                action()
            except BaseException:
                self.release()
                raise

    def _join(self, waiter: Waiter, first: bool) -> None:
        """Add a waiter to the queue, at its end or, if `first`, at its head."""
        with self._mutex:
            self._waiters[waiter] = None
            self._waiters.move_to_end(waiter, last=not first)

    def _leave(self, waiter: Waiter) -> None:
        """Remove a waiter from the queue, and wake the next if the lock is free."""
        with self._mutex:
            if next(iter(self._waiters)) is waiter:
                self._first_waiter_polls = False
            del self._waiters[waiter]
            self._wake_first()

    def _wake_first(self) -> None:
        """Wake the waiter at the head of the queue, if the lock is free. The caller holds the mutex."""
        will_look_by_itself = self._first_waiter_polls and time.monotonic() < self._slice_ends
        if self._waiters and self._holding_thread is None and not will_look_by_itself:
            next(iter(self._waiters))()
