"""A MariaDB server on loopback, from the system's mariadb-server package."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress

from tests.support.servers import HOST, free_port, wait_until


def _program(name):
    found = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"]))
    if not found:
        raise RuntimeError(f"{name} was not found. On Debian: apt-get install mariadb-server")
    return found


@contextmanager
def mariadb():
    """Runs a server that reads none of the system's settings, and gives its URL."""
    with tempfile.TemporaryDirectory() as folder:
        port = free_port()
        settings = ["--no-defaults", f"--datadir={folder}/data", f"--user={getpass.getuser()}"]
        settings += ["--innodb-log-file-size=8M", "--innodb-flush-log-at-trx-commit=0", "--skip-name-resolve"]
        install = [_program("mariadb-install-db"), *settings, "--auth-root-authentication-method=normal"]
        subprocess.run([*install, "--skip-test-db"], check=True, stdout=subprocess.DEVNULL)
        settings += [f"--bind-address={HOST}", f"--port={port}", f"--socket={folder}/socket"]
        settings += ["--character-set-server=utf8mb4", f"--log-error={folder}/log"]

        def listening():
            with suppress(ConnectionError), socket.create_connection((HOST, port)) as connection:
                return connection.recv(1)

        with subprocess.Popen([_program("mariadbd"), *settings]) as process:
            try:
                wait_until(listening, "MariaDB to start")
                yield f"mysql+pymysql://root@{HOST}:{port}/mysql"
            finally:
                process.kill()
