"""A PostgreSQL server with its default settings, on loopback."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from rlj_om.private_server import conda_program
from tests.support.servers import HOST, free_port


@contextmanager
def postgres():
    with tempfile.TemporaryDirectory() as name:
        folder, data, port = Path(name), Path(name) / "data", free_port()
        data.mkdir(mode=0o700)
        # PostgreSQL refuses to run as root, and another user cannot read root's cache.
        user = "nobody" if os.geteuid() == 0 else None
        if user:
            folder.chmod(0o755)
            shutil.chown(data, user)
        with mock.patch.dict(os.environ, {"XDG_CACHE_HOME": name} if user else {}):
            programs = conda_program("postgresql", "18", "initdb").parent

        def run(program, *arguments):
            command = [programs / program, "-D", data, *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        run("initdb", "--username=bench", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync")
        run("pg_ctl", "start", "--wait", "-l", data / "log", "-o", f"-h {HOST} -p {port} -k ''")
        try:
            yield f"postgresql+psycopg://bench@{HOST}:{port}/postgres"
        finally:
            run("pg_ctl", "stop", "--mode=immediate")
