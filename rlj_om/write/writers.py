"""Names under which writes are numbered, so that one sent twice applies once."""

import os

from rlj_om.wire import horizon
from rlj_om.wire.forks import after_fork


class Writer:
    """A random name and a counter, by which the server recognizes a repeated write. One write uses it at a time."""

    _free: list["Writer"] = []

    def __init__(self) -> None:
        self.name = os.urandom(9).hex()
        self.number = 0

    @classmethod
    def take(cls) -> "Writer":
        """Return a free writer, or a new one."""
        try:
            return cls._free.pop()
        except IndexError:
            return cls()

    def release(self) -> None:
        """Free the writer. Call it only once its last write has been answered, and cannot still be on its way."""
        horizon.advance()
        self._free.append(self)


after_fork(Writer._free.clear)
