"""Defines the requests and replies of the scripts that write."""

from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

# The reply that is wanted, as text ("" for none), a command's name, and its subjects: the command is run for each.
# They are keys for TYPE and PTTL. Any other command has one key, and then fields or members of it as its subjects.
Expectation = tuple[Any, ...]
MOST_SUBJECTS = 64  # in one Expectation, so that its length is one ASCII character

encode = msgspec.json.Encoder().encode


class LogBudget(Struct, omit_defaults=True):
    """Where the change logs' one budget is kept."""

    places: list[str]  # how its keys may start, the widest first
    sharers: int  # how many slots of a cluster have a budget like it
    feed_prefix: str = ""  # if the table has a feed, which is trimmed when the log is reviewed
    feed_ms: int = 0  # how long that keeps a change


class Recheck(Struct, omit_defaults=True):
    """Something that a transaction has read: a lookup's rows, a count or a summary, or else a whole shard."""

    lookup: list[Any] | None = None
    digests: list[str] | None = None  # the SHA-1 of each live row that it must give, or of the whole summary
    most: int | None = None  # rows, after which it stops
    following: str | None = None  # where it must then stand, unless it has ended
    skipped: int = 0  # rows that it must pass over by their ranks
    sifted_out: list[str] | None = None  # keys whose rows count towards `most`, but are of no interest
    sifted: dict[str, Any] | None = None  # batches of keys, with the verdicts that some sieves must give them
    counted: dict[str, Any] | None = None  # as a CountRequest has it, or with `digests` as a ReadRequest's `summary`
    count: int | None = None  # what that must give
    postings: list[Any] | None = None  # parts whose postings must have the `digests`, in the index that is `counted`
    position: str | None = None  # where the shard's log must stand
    before: int = 0  # when a row that was read there expires


class ShardPart(Struct):
    """A shard's part of a write. The script also confirms that the shard's record is current."""

    shard: Any  # as the read script takes it
    rows: int = 0  # whose stored text the client believes it knows. They are sent as plain arguments
    changed: int = 0  # how many of those, from the first, are being changed
    written: int = 0  # the bytes of their new texts
    expected: str = ""  # for each Expectation, its length as one character. They too are sent as plain arguments
    guards: list[Any] | msgspec.UnsetType = msgspec.UNSET  # a lookup that may find only those rows
    rechecks: list[Recheck] | msgspec.UnsetType = msgspec.UNSET
    turns: list[str] | msgspec.UnsetType = msgspec.UNSET  # keys to reserve if the write must be tried again
    budget: str | msgspec.UnsetType = msgspec.UNSET  # a LogBudget as JSON, if the write is to be logged


class Ticket(Struct, omit_defaults=True):
    """A write's place among those that want the same rows."""

    ticket: str  # a number; the least goes first
    lasts: int  # milliseconds for which rows are reserved
    borrowed: bool = False  # it lets a write past another's turn, which the write neither ends nor extends


class TimeSlot(Struct):
    """A stretch of time for one process at some contended rows, after those that others have booked."""

    rows: str  # a name for them
    process: str
    lasts: int  # milliseconds


class WriteRequest(Struct, omit_defaults=True):
    """The request of write.lua: what it is to confirm before it runs the commands."""

    parts: list[ShardPart] = []
    most_rows: int = 0  # how many unknown rows a guard returns, if more than one
    most_bytes: int | None = None  # of rows that the script may read, past which it stops as `large`
    after: int = 0  # the beliefs hold from this time, by the server's clock
    before: int = 0  # and until this one
    turn: Ticket | None = None
    check_eviction: bool = False  # look at the eviction policy
    full: bool = False  # the server is out of memory, so every change log gives way


class TransactionPart(Struct, omit_defaults=True):
    """One thing that transaction.lua is to do in a shard, which gives one result.

    At most one of the optional fields is set. With none and no ticket, it gives the log's position.
    """

    shard: Any
    lookup: list[Any] | None = None  # gives its live rows
    rechecks: list[Recheck] | None = None  # gives the numbers of those that fail
    hold: list[str] | None = None  # keys to reserve. It gives 1, or 0 if another hold has any of them
    renew: bool = False  # extends what the ticket has reserved, and gives how many keys those are
    slot: TimeSlot | None = None  # books it, and gives the milliseconds until it begins


class TransactionRequest(Struct, omit_defaults=True):
    """The request of transaction.lua."""

    parts: list[TransactionPart]
    most_bytes: int | None = None  # of a lookup's rows, roughly
    turn: Ticket | None = None  # unless it renews or books, what it has reserved in each shard is released first
    holds: int | None = None  # a hold waits for the tickets up to this


class ShardFinding(Struct):
    """What write.lua has found in a shard. Anything but `due` always stops the write."""

    wrong: list[bytes] = []  # keys and their true texts, in turn
    unknown: list[bytes] = []  # rows that guards found
    unmet: list[int] = []  # the places of subjects among the arguments of the part's expectations, from 0
    moved: list[int] = []  # the numbers of rechecks that fail, from 1
    waits: Any = None  # an older write has the turn at one of the rows
    mistimed: Any = None  # the server's time is not between `after` and `before`
    due: Any = None  # it has expired rows to clear away


class Outcome(NamedTuple):
    """The reply of write.lua and transaction.lua."""

    status: bytes
    clock: int  # the server's time
    results: list[Any]  # a write's findings, or one for each part of a transaction's request


class WriteArguments(NamedTuple):
    """The first arguments of write.lua."""

    encoded_request: bytes  # a WriteRequest as JSON. A table's own script often needs none
    writer: str  # with `number`, tells a write that is sent again. Empty if repeating it does no harm
    number: bytes


class TableArguments(NamedTuple):
    """The arguments of a table's own script that follow the WriteArguments. They describe its first ShardPart."""

    prefix: bytes  # the shard's
    version: bytes  # of the table's record
    budget: bytes  # a LogBudget as JSON
    row_prefix: bytes  # with the next, what stands round a primary key where each row has a Redis key
    row_suffix: bytes
    packed_shard: bytes  # as JSON, for fetching rows
    expected: bytes
    layout: bytes  # packed numbers; see generated.py


class RecordArguments(NamedTuple):
    """The arguments of record.lua, which stores a table's record."""

    prefix: str
    version: int
    layout: int
    expected: int | str = ""  # the version that must be stored; empty for none
    record: bytes = b""  # a partition gets only the numbers, and never older ones than it has


class DoneReply(NamedTuple):
    """The reply of record.lua and log/trim.lua."""

    status: bytes
    done: int | None


class SequenceArguments(NamedTuple):
    """The arguments of sequence.lua, which gives out automatic keys."""

    prefix: str
    version: int  # of the table's record
    floor: int  # the sequence is first raised to this
    wanted: int  # how many numbers to take


class SequenceReply(NamedTuple):
    """The reply of sequence.lua."""

    status: bytes
    last: bytes  # of the numbers given out


class RoomArguments(NamedTuple):
    """The arguments of log/trim.lua, which empties the change logs of a full server."""

    budget: str  # a LogBudget as JSON


class OfferArguments(NamedTuple):
    """After them come a refill's rows, which replace those on offer."""

    prefix: str
    caller: str
    wanted: int  # rows
    stretch: int  # how many a refill reads
    refills: int


class OffersReply(NamedTuple):
    """From offers.lua."""

    status: bytes
    rows: list[bytes]
    refill: int | None  # the caller is to read the next stretch of the queue
    waits: int | None  # there is no row until another caller has done so
    rivals: int | None  # another caller came last
