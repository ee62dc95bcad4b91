"""Defines the requests and replies of the scripts that read."""

from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

Part = dict[str, Any]  # a step of a lookup; each `op` is described where the Lua defines it
ShardWire = dict[str, Any]

encode = msgspec.json.Encoder().encode


class PrefetchJoin(Struct, omit_defaults=True):
    """A join that the script runs from the rows that it has just read."""

    shard: int  # its place in the request, from 1
    source: int  # the page whose rows give the keys; the root's is 1
    field: str
    part: Part  # the script puts the keys in
    eager: bool  # run it however many rows there are
    off: bool = False
    sifted: bool = False  # one of the program's sieves makes the same lookup


class KeySieveLink(Struct):
    """A table inside an exists() that the script tests; see read/sieve.lua."""

    shard: int
    part: Part  # the script puts the keys in
    field: str  # which holds those keys
    by: str  # the field of the link before, which gives them
    tests: list[dict[str, Any]]
    any: bool  # one row for each key will do
    doubts_expiring_fields: bool = False  # it leaves to the client each row with a field that will expire


class KeySieve(Struct):
    """An exists() that the script tests on primary keys, before it fetches their rows."""

    links: list[KeySieveLink]
    negated: bool


class Screen(Struct):
    """The values that one field must have for a row to be worth sending; see read/screen.lua."""

    field: str
    values: list[str]  # as JSON
    is_text: bool


class RepeatedJoin(Struct):
    """A join of a table with itself, which the script repeats from the rows that it has just read."""

    field: str
    part: Part  # the script puts the keys in
    known: list[str]  # the keys that it need not look up
    levels: int
    most: int  # rows in all those levels


class ReadProgram(Struct, omit_defaults=True):
    """One way to start a query: a lookup, and the joins that follow from its rows."""

    shard: int
    parts: list[Part]
    most: int  # rows in the page
    joins: list[PrefetchJoin]
    wanted: float | None = None  # it reads in order, until this many rows have passed a filter
    measurement: int | None = None  # the place of its lookup in the request's `measure`, from 1
    most_matches: int | None = None  # rows in each join's page
    few_rows: float | None = None  # a page of so many is read as it is measured, since the plan has no rival below that
    cost_per_row: float = 1  # of the whole plan, for each row of its lookup
    sieves: list[KeySieve] | None = None
    most_sifted: int | None = None  # keys that the sieves test for one page
    keys_not_to_sift: list[str] | None = None  # their rows are sent untested
    lists_verdicts: bool = False  # the reply is to have what the sieves have decided for each key
    recursion: RepeatedJoin | None = None
    screen: Screen | None = None


class Measurement(Struct, omit_defaults=True):
    """A lookup whose size the script is to give."""

    shard: int
    parts: list[Part] | None = None  # None for all the shard's rows


class ReadRequest(Struct, omit_defaults=True):
    """The request of read.lua. With `measure`, only a program that looks cheap is run, and at most one."""

    shards: list[ShardWire]  # after the first page, each with `since` and how many `changes` are known
    programs: list[ReadProgram]
    budget: int
    check_eviction: bool = False  # look at the eviction policy
    summary: dict[str, Any] | None = None  # a `shard`, its `changed` keys, and what summary.lua is to give
    measure: list[Measurement] | None = None


class ShardState(NamedTuple):
    """What read.lua tells of one shard."""

    position: bytes  # of its change log
    reached: bytes  # the position to which `changes` bring the reader
    changes: bytes  # keys and old documents in turn, joined by NUL
    due: int | None  # it has expired rows to clear away
    wasted: int | None  # what looking up scattered keys has cost, in rows
    size: int | None
    health: bytes | None  # to send back with the next request


class FoundRows(NamedTuple):
    """The rows that read.lua found for a lookup or a join."""

    docs: list[bytes]  # joining them in Lua would cost more than all else that the script does
    rest: bytes | None  # the parts that are left, as JSON
    keys: bytes | None  # as JSON: those that a join looked up, or those of a lookup's rows that surely pass its sieves
    skipped: int | None  # rows that sort before these, and were not read
    sifted: int | None  # keys that the sieves tested
    followed: bytes | None  # the keys that a recursion looked up, as JSON. Their rows are among these
    verdicts: bytes | None  # as JSON: each batch of keys that the sieves tested, with a letter for each key's verdict


class SummaryReply(NamedTuple):
    """The counts or totals that the indexes gave by themselves."""

    docs: list[bytes] | None  # a rollup's totals, or a row for each count
    counts: list[int] | None
    unsettled: bytes  # the rows that have changed since the instant, as they are now
    end_rows: list[bytes] | None  # those with each group's least or greatest values
    unconfirmed: list[Any] | None  # an UnreadRows, which must be there for the figures to stand
    foreign_rows: list[bytes] | None  # those that other libraries have added, which the figures leave out


class ReadReply(NamedTuple):
    """The reply of read.lua."""

    status: bytes
    chosen: int  # the program that was run, from 1, or 0 if none was
    clock: int  # the server's time, or 0 if no row will expire
    work: int
    shards: list[Any]  # each a ShardState
    pages: list[Any]  # each a FoundRows: the root's, then each join's
    summary: list[Any] | None  # a Summary, if the indexes could give one
    sizes: list[int] | None  # for each Measurement


class GetArguments(NamedTuple):
    """The arguments of get.lua, which reads one row by its key."""

    wire: bytes  # a ShardWire as JSON
    key: str
    check_eviction: bytes  # not empty to have the eviction policy looked at


class GetReply(NamedTuple):
    """The reply of get.lua."""

    status: bytes
    doc: bytes | None
    clock: int | None  # the server's time, if the row will expire


class CountRequest(Struct, omit_defaults=True):
    """The request of count.lua, which counts rows through an index."""

    shards: list[ShardWire]
    counted: dict[str, Any]  # see count_rows in read/exact_counts.lua
    any: bool = False  # it only matters whether there is a row
    check_eviction: bool = False
    takes_foreign_rows: bool = False  # the reply may have some


class CountReply(NamedTuple):
    """The reply of count.lua."""

    status: bytes
    total: int | None  # None if only reading the rows can tell
    due: list[int]  # the shards with expired rows to clear away, from 1
    health: bytes | None
    unread: list[Any] | None  # an UnreadRows, which must be there for the total to stand
    foreign_rows: list[bytes] | None  # those that other libraries have added, which the total leaves out


class UnreadRows(NamedTuple):
    """The rows that an answer rests on without their being read, where another library may have let some expire."""

    rows: int
    table_rows: int
    unconfirmed: bytes | None  # those that the script has not shown to be there, as JSON for confirm.lua
    are_all_ours: int | None  # each of those is in the sorted set of primary keys
    clock: int  # the server's time
    server_mark: bytes  # tells this server from others


class DeadlinesArguments(NamedTuple):
    """The arguments of deadlines.lua. Without `survey_from`, members of the sorted set of keys come after them."""

    wire: bytes  # a ShardWire as JSON
    survey_from: bytes
    survey_rows: int


class DeadlinesReply(NamedTuple):
    """The reply of deadlines.lua."""

    status: bytes
    members: list[bytes]  # of the rows that will expire, or are gone
    deadlines: list[int]  # for each, the server's time or ROW_IS_GONE
    survey_from: bytes | None  # for the next step
    server_mark: bytes


class ConfirmArguments(NamedTuple):
    """The arguments of confirm.lua, which looks whether rows are still there."""

    wire: bytes  # a ShardWire as JSON
    unconfirmed: bytes


class ConfirmReply(NamedTuple):
    """The reply of confirm.lua."""

    status: bytes
    are_there: int | None
    unconfirmed: bytes | None  # for the next step


class ChildrenLookup(Struct):
    """A second lookup for lookup.lua, which it runs if the first finds a row."""

    shard: ShardWire
    parts: list[Part]
    most: int


class LookupRequest(Struct, omit_defaults=True):
    """The request of lookup.lua, which runs a lookup that fits in one page."""

    shard: ShardWire
    parts: list[Part]
    most: int
    budget: int
    check_eviction: bool = False
    children: ChildrenLookup | None = None  # to look up too, if there is a row


class EqualArguments(NamedTuple):
    """The arguments of equal.lua. After them comes a command that names the rows and ends with its limit."""

    wire: bytes  # a ShardWire as JSON
    check_eviction: bytes


class LookupReply(NamedTuple):
    """The reply of lookup.lua and equal.lua."""

    status: bytes
    docs: list[bytes] | None  # None if they take more than one page
    skipped: int  # rows that sort before these, and were not read
    sorted: int | None  # they are in the order of the query
    clock: int
    due: int | None
    health: bytes | None
    children: list[bytes] | None
    children_due: int | None
    children_health: bytes | None
    unread: list[Any] | None = None  # an UnreadRows: those that were skipped, which must be there for the page to stand
