"""File locks between processes. The kernel drops them when their holders die, so none is ever stale."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def lock_file(path: Path, *, wait: bool = True) -> Iterator[int]:
    """Lock `path` and yield the descriptor. A child that inherits it keeps the lock after the block.

    Without `wait`, a lock that is held raises BlockingIOError.
    """
    import fcntl  # absent on Windows, where the rest of the library must still import

    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield file.fileno()
