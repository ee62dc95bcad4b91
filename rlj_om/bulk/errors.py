"""The errors for a file that cannot be loaded, exported or restored."""

from rlj_om.errors import RljError


class FileError(RljError):
    """A file cannot be read or written as it is. The message names the place and the remedy."""


class BadFile(Exception):
    """A fault at some line and column. `load`, which knows the file's name, turns it into a FileError."""

    def __init__(self, cause: str, line: int = 0, column: str = "") -> None:
        super().__init__(cause)
        self.place = (f", line {line}" if line else "") + (f", column {column}" if column else "")
