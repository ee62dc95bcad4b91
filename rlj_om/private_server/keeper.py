"""The server's parent process: it stops the server when the owner dies.

Run as `keeper.py OWNER_PID SCRATCH_FOLDER COMMAND...`, with the standard library only. It prints the server's
pid, sends the server's output to stderr, stops the server on SIGTERM, and exits once the server has.

It watches its parent's pid because the alternatives misfire: PR_SET_PDEATHSIG is Linux's alone and fires when
the starting *thread* ends, and a pipe stays open for as long as any forked child of the owner lives.
"""

import os
import select
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

POLL_SECONDS = 0.1
GRACE_SECONDS = 10


def keep(owner: int, scratch: str, command: list[str]) -> None:
    """Run the server until it exits, SIGTERM comes or the owner dies. A dead owner's scratch folder is removed."""
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)

    # close_fds=False hands on the lock on the data folder.
    server = subprocess.Popen(command, stdout=sys.stderr, close_fds=False)
    try:
        with suppress(BrokenPipeError):  # the owner is gone already
            os.write(sys.stdout.fileno(), b"%d\n" % server.pid)
        while server.poll() is None and os.getppid() == owner:
            if select.select([woken], [], [], POLL_SECONDS)[0] and signal.SIGTERM in os.read(woken, 64):
                break
    finally:
        stop(server)
        if os.getppid() != owner:
            shutil.rmtree(scratch)


def stop(server: subprocess.Popen[bytes]) -> None:
    """Ask the server to shut down, and kill it if it has not done so in time."""
    server.terminate()
    try:
        server.wait(GRACE_SECONDS)
    except subprocess.TimeoutExpired:  # Redis puts off SIGTERM while a script runs
        server.kill()
        server.wait()


if __name__ == "__main__":
    keep(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
