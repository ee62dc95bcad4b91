"""One thread that checks the budgets of all running statements by the clock. It ends when there are none."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from rlj_om.wire.forks import after_fork

_INTERVAL = 0.02  # seconds


class _Watchdog:
    """Calls some functions at intervals. Statements share it, since starting a thread costs as much as a small one."""

    def __init__(self) -> None:
        self._reset()
        after_fork(self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()  # a collection may close a database while this thread holds it
        self._checks: set[Callable[[], None]] = set()
        self._is_running = self._was_wanted = False

    def add(self, check: Callable[[], None]) -> None:
        """Call the function from now on, in another thread."""
        with self._lock:
            self._checks.add(check)
            self._was_wanted = True
            if not self._is_running:
                with suppress(RuntimeError):  # no thread can start while Python exits
                    threading.Thread(target=self._run, name="rlj-om SQL watchdog", daemon=True).start()
                    self._is_running = True

    def remove(self, check: Callable[[], None]) -> None:
        """Stop calling the function. One more call may be under way."""
        with self._lock:
            self._checks.discard(check)

    def _run(self) -> None:
        """Call the functions at each interval. End after a whole interval in which there was none."""
        while True:
            time.sleep(_INTERVAL)
            with self._lock:
                checks = list(self._checks)
                if not (checks or self._was_wanted):
                    self._is_running = False
                    return
                self._was_wanted = False
            for check in checks:
                with suppress(OSError):  # the statement's own thread meets it too, and the others must still be watched
                    check()


WATCHDOG = _Watchdog()
