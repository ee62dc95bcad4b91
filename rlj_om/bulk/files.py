"""Writes a file whole or not at all, and recognizes compressed files and workbooks."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from rlj_om.bulk.errors import FileError

GZIP = b"\x1f\x8b"
_ARCHIVE_SIGNATURES = {
    GZIP: "compressed with gzip",
    b"BZh9": "compressed with bzip2",
    b"\xfd7zX": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
}


def describe_archive(start: bytes) -> str | None:
    """Describe the compression or archive format that starts with these bytes, or return None if none does."""
    return next((what for mark, what in _ARCHIVE_SIGNATURES.items() if start.startswith(mark)), None)


@contextmanager
def atomic_output(file: str | os.PathLike[str] | BinaryIO, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Open a file for writing, through a draft that replaces it only if the block succeeds.

    So a job that fails leaves no half of a file, and does not spoil an earlier one. An open file, a pipe or a device
    is written directly. A new file gets the permissions in `mode` that the umask allows, and a replaced one
    keeps its own.
    """
    if not isinstance(file, str | os.PathLike):
        yield file
        return
    if os.path.exists(file) and not os.path.isfile(file):  # a pipe or a device
        with open(file, "wb") as output:
            yield output
        return
    target = Path(file).resolve()
    if not target.parent.is_dir():
        raise FileError(f"There is no folder {target.parent}.")
    # A killed job leaves its draft behind, and in a container the next one may have the same process id.
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
    try:
        with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as output:
            if target.exists():
                shutil.copymode(target, draft)
            yield output
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
