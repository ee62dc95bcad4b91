"""`embedded()`: start a private server and connect to it."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from rlj_om.api.connection import BackendChoice, connected
from rlj_om.errors import ServerError
from rlj_om.private_server.binary import find_server
from rlj_om.private_server.process import ServerProcess, StrPath, run_server

# Redis 7.0 and 7.2, which Linux distributions ship, are too old for current builds of the search module.
OLDEST_FOR_MODULES = (7, 4)


@contextmanager
def embedded(
    path: StrPath | None = None,
    *,
    backend: BackendChoice = "auto",
    modules: Iterable[StrPath | Sequence[StrPath]] = (),
) -> Iterator[str]:
    """Start a private server, make it the default connection, and yield its URL.

    The server listens on a unix socket that only this user can reach. It stops at the end of the block, or
    when this process dies. With `path`, a folder, every acknowledged write is on disk there for next time.
    Each of `modules` is a file to load, or a sequence of the file and its arguments.
    """
    with private_server(path, modules) as server, connected(server.url, backend):
        yield server.url


def private_server(
    path: StrPath | None = None, modules: Iterable[StrPath | Sequence[StrPath]] = (), port: int | None = None
) -> AbstractContextManager[ServerProcess]:
    """Return a context manager that runs the server of `embedded`, and connects nothing to it."""
    if sys.platform == "win32":
        raise ServerError("Redis has no Windows build. Use WSL, or pass a server's URL to rlj_om.connect().")
    options = [word for module in modules for word in _load_option(module)]
    binary = find_server(OLDEST_FOR_MODULES) if options else find_server()
    return run_server(binary, *options, path=path, port=port)


def _load_option(module: StrPath | Sequence[StrPath]) -> list[StrPath]:
    """Return the words of the server's command line that load one module."""
    file, *arguments = [module] if isinstance(module, str | os.PathLike) else module
    # The server runs in its data folder, where a relative name would mean another file.
    return ["--loadmodule", Path(file).expanduser().absolute(), *arguments]
