"""Ends a command with a message and an exit code when something is wrong."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

import rlj_om

REFUSED, UNREACHABLE, INTERRUPTED, PIPE_CLOSED = 1, 3, 130, 141


class Failure(click.ClickException):
    """A message and an exit code, with no traceback."""

    def __init__(self, message: str, code: int = REFUSED) -> None:
        super().__init__(message)
        self.exit_code = code  # type: ignore[misc]


@contextmanager
def errors_as_messages() -> Iterator[None]:
    """Turn the errors that a user can cause into messages. Any other error keeps its traceback."""
    try:
        yield
        sys.stdout.flush()
    except (click.ClickException, click.exceptions.Exit):
        raise
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush would fail too
        raise click.exceptions.Exit(PIPE_CLOSED) from None
    except KeyboardInterrupt as how_far:
        raise Failure(f"Interrupted. {how_far}".strip(), INTERRUPTED) from None
    except OSError as error:
        raise Failure(f"{error.filename}: {error.strerror}." if error.filename else str(error)) from None
    except Exception as error:
        if isinstance(error, rlj_om.UnreachableError):
            remedy = "--url gives the URL too, and `rlj serve` starts a server."
            raise Failure(f"{error}\n{remedy}", UNREACHABLE) from None
        if isinstance(error, rlj_om.RljError):
            raise Failure(str(error)) from None
        raise
