"""Lines in which one process's @atomic calls wait after a conflict.

If all who lost ran again at once, all but one would lose again. It only saves work, so nobody waits for long.
"""

import threading
from collections.abc import Hashable
from concurrent.futures import Future

from rlj_om.wire.forks import after_fork

LONGEST_WAIT = 10.0  # seconds

_lock = threading.Lock()
_lines: dict[Hashable, dict["Place", None]] = {}


class Place:
    """A place in a line. `reached` is done once it is the first."""

    def __init__(self, line: Hashable) -> None:
        self.line = line
        self.reached: Future[None] = Future()
        with _lock:
            _lines.setdefault(line, {})[self] = None
            self._call_first()

    def leave(self) -> None:
        with _lock:
            _lines.get(self.line, {}).pop(self, None)
            self._call_first()

    def _call_first(self) -> None:
        first = next(iter(_lines.get(self.line, ())), None)
        if first is None:
            _lines.pop(self.line, None)
        elif not first.reached.done():
            first.reached.set_result(None)


def _forget_parents_lines() -> None:
    global _lock
    _lock = threading.Lock()
    _lines.clear()


after_fork(_forget_parents_lines)
