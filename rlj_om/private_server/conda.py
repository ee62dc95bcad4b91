"""Install programs from conda-forge into the user's cache."""

import asyncio
import os
import platform
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rlj_om.errors import ServerError
from rlj_om.private_server.locks import lock_file


def conda_program(package: str, version: str, program: str | None = None) -> Path:
    """Return the path of a package's program, by default its namesake. The first use installs it with py-rattler."""
    cache = _cache_folder()
    name = f"{package}-{version}-{platform.machine()}"
    prefix = cache / name
    # Written last, so a folder without it is what an interrupted installation left.
    complete = prefix / ".complete"
    if not complete.exists():
        try:
            cache.mkdir(parents=True, exist_ok=True)
            with lock_file(cache / f"{name}.lock"):
                if not complete.exists():
                    _install(f"{package} {version}.*", prefix)
                    complete.touch()
        except Exception as error:  # rattler's errors share no narrower base
            raise ServerError(
                f"Could not install {package} {version} from conda-forge into {prefix}: {error}"
            ) from error
    return prefix / "bin" / (program or package)


def _cache_folder() -> Path:
    """Return this library's folder in the user's cache."""
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or default).expanduser().absolute() / "rlj-om"


def _install(spec: str, prefix: Path) -> None:
    """Install a package and its dependencies into `prefix`, replacing whatever is there."""
    import rattler  # optional: the `embedded` extra

    async def solve_and_install() -> None:
        records = await rattler.solve(["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, prefix, show_progress=False)

    if prefix.exists():
        shutil.rmtree(prefix)
    # In a thread of its own, because the caller's may be running an event loop already.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, solve_and_install()).result()
