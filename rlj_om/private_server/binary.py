"""Choose the server program to run."""

import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

from rlj_om.errors import ServerError
from rlj_om.private_server.conda import conda_program


def find_server(oldest: tuple[int, int] = (7, 0)) -> Path:
    """Return a redis-server or valkey-server on PATH that is recent enough, or else conda-forge's Redis 8.8."""
    passed_over = ""
    for program in filter(None, map(shutil.which, ["redis-server", "valkey-server"])):
        version = _version(program)
        if version and version >= oldest:
            return Path(program).absolute()
        reason = f"is version {version[0]}.{version[1]}" if version else "does not report a version"
        passed_over += f" ({program} {reason})"
    if find_spec("rattler") is None:
        raise ServerError(
            f"No redis-server or valkey-server {oldest[0]}.{oldest[1]} or later is on PATH{passed_over}. "
            "Install one, or install rlj-om with its `embedded` extra (rlj-om[embedded]), which fetches one."
        )
    return conda_program("redis-server", "8.8")


def _version(program: str) -> tuple[int, int] | None:
    """Return the major and minor version that a server program reports, or None if it reports none."""
    banner = subprocess.run([program, "--version"], capture_output=True).stdout
    match = re.search(rb"\bv=(\d+)\.(\d+)", banner)
    return (int(match[1]), int(match[2])) if match else None
