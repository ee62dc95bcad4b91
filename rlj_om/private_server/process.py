"""Run a server process that cannot outlive this one."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO
from urllib.parse import quote

from rlj_om.errors import ServerError
from rlj_om.private_server.locks import lock_file

StrPath = str | os.PathLike[str]

KEEPER = Path(__file__).with_name("keeper.py")
START_SECONDS = 30
# A server whose owner has just been killed needs a moment to let go of its folder.
HANDOVER_SECONDS = 2
POLL_SECONDS = 0.005
# A socket's path holds 103 bytes on macOS and 107 on Linux, and we add 24 to the folder's.
LONGEST_TEMP_FOLDER = 79


@contextmanager
def run_server(
    binary: StrPath, *options: StrPath, path: StrPath | None = None, port: int | None = None
) -> Iterator["ServerProcess"]:
    """Run a server, without connecting to it, until the block ends or this process dies.

    `options` are the server's own command line words, and override ours. With `path`, every acknowledged
    write is on disk in that folder. The server listens on a unix socket that only this user can reach; `port`
    adds TCP on 127.0.0.1, which every local user can.
    """
    owner = os.getpid()
    short = len(os.fsencode(tempfile.gettempdir())) <= LONGEST_TEMP_FOLDER
    scratch = Path(tempfile.mkdtemp(prefix="rlj-", dir=None if short else "/tmp"))
    server = ServerProcess(binary, options, scratch, path, port)
    try:
        server.start()
        yield server
    finally:
        # A forked child that exits unwinds through this block too, and the server is not its to stop.
        if os.getpid() == owner:
            server.stop()
            shutil.rmtree(scratch)


class ServerProcess:
    """A server that `run_server` started. After `stop` or `kill`, `start` brings it back at the same URL."""

    pid: int

    def __init__(
        self,
        binary: StrPath,
        options: Sequence[StrPath],
        scratch: Path,
        path: StrPath | None,
        port: int | None,
    ) -> None:
        self.port = port
        self.folder = scratch if path is None else Path(path).expanduser().absolute()
        self.socket = scratch / "redis.sock"
        self.url = f"redis://127.0.0.1:{port}" if port else f"unix://{quote(str(self.socket))}"
        settings: dict[str, StrPath] = {
            "--bind": "127.0.0.1",
            "--port": str(port or 0),
            "--unixsocket": self.socket,
            "--unixsocketperm": "600",
            "--dir": self.folder,
            "--save": "",
            "--appendonly": "no" if path is None else "yes",
            "--appendfsync": "always",
        }
        self._command = [binary, *(word for setting in settings.items() for word in setting), *options]
        self._keeper: subprocess.Popen[bytes] | None = None

    @property
    def running(self) -> bool:
        """Whether the server has been started and has not exited."""
        return self._keeper is not None and self._keeper.poll() is None

    def start(self) -> None:
        """Start the server, and return when it has loaded its data and answers."""
        with tempfile.TemporaryFile() as log:
            with self._claim_folder() as lock:
                self._keeper = subprocess.Popen(
                    [
                        sys.executable,
                        "-I",
                        "-S",
                        KEEPER,
                        str(os.getpid()),
                        self.socket.parent,
                        *self._command,
                    ],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    pass_fds=[lock],
                    umask=0o077,
                    # Ctrl-C is for the owner, which may still need the server while it cleans up.
                    start_new_session=True,
                )
            assert self._keeper.stdout is not None
            with self._keeper.stdout as report:
                pid = report.readline()
            if not self._becomes_ready():
                self.stop()
                raise ServerError(f"{self._command[0]} did not start. Its last output:\n{_tail(log)}")
            self.pid = int(pid)

    def stop(self) -> None:
        """Shut the server down cleanly, if it is running."""
        if self._keeper is not None:
            self._keeper.terminate()
            self.wait()

    def kill(self) -> None:
        """End the server with SIGKILL, as a crash would."""
        if self.running:
            os.kill(self.pid, signal.SIGKILL)
            self.wait()

    def wait(self) -> None:
        """Block until the server has exited."""
        if self._keeper is not None:
            self._keeper.wait()

    @contextmanager
    def _claim_folder(self) -> Iterator[int]:
        """Lock the data folder, waiting briefly for an earlier server to leave it, and yield the lock's descriptor."""
        deadline = time.monotonic() + HANDOVER_SECONDS
        with ExitStack() as held:
            while True:
                try:
                    self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                    lock = held.enter_context(lock_file(self.folder / "server.lock", wait=False))
                    break
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        raise ServerError(
                            f"Another server is already using {self.folder}. "
                            "Stop it, connect to its URL, or choose another folder."
                        ) from None
                    time.sleep(POLL_SECONDS)
                except OSError as error:
                    raise ServerError(f"Cannot use {self.folder} as the data folder: {error}") from error
            yield lock

    def _becomes_ready(self) -> bool:
        """Wait for the server to answer. Return False if it exits or stays silent for too long."""
        deadline = time.monotonic() + START_SECONDS
        while self.running and time.monotonic() < deadline:
            reply = self._ping()
            if reply.startswith(b"-LOADING"):  # takes as long as the data is large
                deadline = time.monotonic() + START_SECONDS
            elif reply:
                return True
            time.sleep(POLL_SECONDS)
        return False

    def _ping(self) -> bytes:
        """Return the server's reply to PING, or nothing if it cannot be reached."""
        # Never over TCP: if the port is taken, whoever holds it would answer.
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(START_SECONDS)
            try:
                connection.connect(str(self.socket))
                connection.sendall(b"PING\r\n")
                return connection.recv(256)
            except OSError:
                return b""


def _tail(log: IO[bytes]) -> str:
    """Return the last lines of the server's output."""
    log.seek(0)
    return "\n".join(log.read().decode(errors="replace").strip().splitlines()[-8:])
