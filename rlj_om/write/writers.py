"""Names under which writes are numbered, so that one sent twice applies once."""

import os

from rlj_om.wire.forks import after_fork


class Writer:
    """One write uses it at a time."""

    _free: list["Writer"] = []

    def __init__(self) -> None:
        self.name = os.urandom(9).hex()
        self.number = 0

    @classmethod
    def take(cls) -> "Writer":
        try:
            return cls._free.pop()
        except IndexError:
            return cls()

    def release(self) -> None:
        """Only once its last write has been answered: until then that may still be on its way."""
        self._free.append(self)


after_fork(Writer._free.clear)
