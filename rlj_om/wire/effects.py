"""The effects that an operation can ask of its driver.

An operation (`Op`) is a generator that does no I/O itself. It yields effects, and a blocking or an async driver carries
them out. One that is cancelled, interrupted or abandoned is closed, like any generator, and can send nothing more.
"""

import random
from collections.abc import Callable, Generator, Hashable, Sequence
from contextlib import closing
from typing import Any, NamedTuple, TypeVar

from hiredis import pack_command

from rlj_om.wire.locks import SharedLock

T = TypeVar("T")
LARGE_MESSAGE_BYTES = 16_000  # bytes in a command or a reply that mark it as part of a bulk job
_PIECE_ARGUMENTS, _PIECE_BYTES = 8000, 2**20  # packed in one call, which no other thread can interrupt
_NUMBERS = frozenset((int, float))
_pack_texts: Callable[[Any], bytes] = pack_command


def _pack(args: Sequence[Any]) -> bytes:
    """Encode a command in the Redis protocol."""
    # hiredis crashes if a signal's handler raises, as for Ctrl-C, while it is printing a number.
    return _pack_texts(tuple([repr(arg) if arg.__class__ in _NUMBERS else arg for arg in args]))


class TextCommand(tuple[Any, ...]):
    """A command with no number among its arguments, so that none need be looked for."""

    __slots__ = ()


_PACKED_MULTI, _EXEC = _pack_texts(("MULTI",)), TextCommand(("EXEC",))


class PackedArguments(NamedTuple):
    """The last arguments of a long command, encoded beforehand so that neither server nor event loop waits."""

    size: int  # their number
    pieces: list[bytes]

    @classmethod
    def of(cls, args: Sequence[str | bytes]) -> "PackedArguments":
        """Encode arguments in pieces that are small enough not to hold up other threads."""
        if len(args) > _PIECE_ARGUMENTS or (len(args) > 1 and sum(map(len, args)) > _PIECE_BYTES):
            middle = len(args) // 2
            return cls(len(args), cls.of(args[:middle]).pieces + cls.of(args[middle:]).pieces)
        # The first line of a packed command is its count of arguments, which `Exchange.pieces` writes for the whole.
        return cls(len(args), [_pack_texts(tuple(args)).partition(b"\n")[2]] if args else [])


class Exchange:
    """One command and its reply.

    When it is yielded, the driver sends it unless it has been sent, and reads the reply if `wait` is set.
    """

    __slots__ = (
        "args",
        "connection",
        "done",
        "endpoint",
        "error",
        "is_brief",
        "packed_before",
        "preceded_by",
        "reply",
        "sent",
        "size",
        "wait",
        "waiter",
    )

    def __init__(self, endpoint: Any, args: tuple[Any, ...], wait: bool = True, brief: bool = True) -> None:
        self.endpoint = endpoint  # the server that it is for
        self.args = args
        self.wait = wait
        self.is_brief = brief  # False if the server may work on it for milliseconds, though the command is short
        self.packed_before = b""  # other commands, which are sent just before a TextCommand, in one packet
        self.preceded_by: Sequence[Exchange] = ()  # what takes the reply to each of those
        self.waiter: Any = None  # the future of the task that awaits the reply
        self.connection: Any = None  # the connection that it was given to
        self.sent = False  # the server may have seen it
        self.done = False
        self.reply: Any = None
        self.error: Exception | None = None
        self.size = 0  # of the reply, roughly, in bytes

    @classmethod
    def transaction(cls, endpoint: Any, commands: Sequence[Any]) -> "Exchange":
        """Return an exchange whose reply lists those of commands that run at one instant. They hold no numbers.

        If one of them is refused before it runs, `preceded_by[0]` has that error.
        """
        exchange = cls(endpoint, _EXEC)
        exchange.packed_before = b"".join([_PACKED_MULTI, *map(_pack_texts, commands)])
        exchange.preceded_by = [cls(endpoint, ())] * (len(commands) + 1)
        return exchange

    def send_after(self, first: "Exchange") -> None:
        """Have another TextCommand sent just before this one, in the same packet."""
        self.packed_before, self.preceded_by = _pack_texts(first.args), (first,)

    def packed(self) -> bytes:
        """Return the command in the Redis protocol."""
        if self.args.__class__ is TextCommand:
            return self.packed_before + _pack_texts(self.args)
        return b"".join(self.pieces()) if self.args[-1].__class__ is PackedArguments else _pack(self.args)

    def pieces(self) -> list[bytes]:
        """Return the encoded command as a list of pieces. Its last argument must be a `PackedArguments`."""
        *head, rest = self.args
        return [b"*%d\r\n" % (len(head) + rest.size), _pack(head).partition(b"\n")[2], *rest.pieces]


def unanswered(sent_ahead: list[Exchange]) -> list[Exchange]:
    """Return the exchanges whose replies have not come yet."""
    return [exchange for exchange in sent_ahead if not exchange.done]


def connection_in_use(endpoint: Any, sent_ahead: list[Exchange]) -> Any:
    """Return the connection on which an operation still awaits replies from an endpoint, or None.

    The operation's next command must go on that connection too, so that its commands run in their order.
    """
    for earlier in sent_ahead:
        if not earlier.done and earlier.endpoint is endpoint and earlier.connection:
            return earlier.connection
    return None


class Sleep(NamedTuple):
    """An effect that pauses the operation."""

    seconds: float


def backoff(first: float, failures: int) -> Sleep:
    """Return a random pause for a caller that has lost a race. Its limit doubles with each loss, up to 50 ms."""
    return Sleep(random.random() * min(first * 2 ** min(failures, 20), 0.05))


class Emit(NamedTuple):
    """An effect that hands rows to the consumer of a stream."""

    rows: list[Any]


class Merge(NamedTuple):
    """An effect that calls `apply` on a list which holds `item`, and perhaps the items of other callers.

    A lone caller runs at once. The threads, or tasks of one loop, that come with an equal key meanwhile share the
    next run. `apply` leaves each result on its item, and what it raises is raised in all of them.
    """

    key: Hashable
    item: Any
    apply: "Callable[[list[Any]], Op[None]]"
    across_threads: bool = True  # False if an item's own thread must run it, as for a hook that reads thread-locals
    full_batch_size: int = 0  # so many waiting tasks start a run of their own at once, beside the one that is under way


class Acquire:
    """An effect that waits for a lock, and gives up once one holder has kept it for `patience` seconds."""

    __slots__ = ("acquired", "lock", "patience", "would_block_holder")

    def __init__(self, lock: SharedLock, patience: float) -> None:
        self.lock = lock
        self.patience = patience
        self.acquired = False
        self.would_block_holder = False  # the call is a blocking one, and a task of the same thread has the lock


class Compute:
    """An effect that calls a slow function off the event loop. What it raises is thrown into the operation."""

    __slots__ = ("function", "result")

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function
        self.result: Any = None


class YieldToLoop:
    """An effect that lets an event loop run other tasks, if the operation has held it for some milliseconds."""


YIELD_TO_LOOP = YieldToLoop()
Effect = Exchange | Sleep | Emit | Merge | Acquire | Compute | YieldToLoop
Op = Generator[Effect, None, T]


def truncate_in_chunks(held: list[Any], length: int, at_once: int) -> Op[None]:
    """Cut a list to a length a few items at a time, since freeing very many at once would hold an event loop."""
    while len(held) > length + at_once:
        del held[-at_once:]
        yield YIELD_TO_LOOP
    del held[length:]


def resumed_through(op: Op[T], step: Callable[..., Effect]) -> Op[T]:
    """Run an operation, resuming it each time through `step(function, argument)`, such as `Context.run`."""
    error = None
    with closing(op):
        while True:
            try:
                effect, error = step(op.throw, error) if error else step(next, op), None
            except StopIteration as stop:
                result: T = stop.value
                return result
            try:
                yield effect
            except Exception as thrown:
                error = thrown
