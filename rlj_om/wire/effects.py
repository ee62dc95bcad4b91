"""What an operation can ask of its driver."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

if TYPE_CHECKING:
    from rlj_om.wire.endpoint import Endpoint

T = TypeVar("T")


class Exchange:
    """One command and its reply. Yielded, it is sent if it has not been; if `wait`, its reply is read."""

    __slots__ = ("args", "done", "endpoint", "error", "reply", "sent", "wait")

    def __init__(self, endpoint: "Endpoint", args: tuple[Any, ...], wait: bool = True) -> None:
        self.endpoint = endpoint
        self.args = args
        self.wait = wait
        self.sent = False  # the server may have seen it
        self.done = False
        self.reply: Any = None
        self.error: Exception | None = None


class Sleep(NamedTuple):
    seconds: float


class Emit(NamedTuple):
    """Hands rows to the consumer of a stream."""

    rows: list[Any]


class Abandoned(BaseException):
    """Thrown into an operation whose consumer has stopped, so that it can still clean up."""


Effect = Exchange | Sleep | Emit
Op = Generator[Effect, None, T]
