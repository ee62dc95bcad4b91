"""Generates a table's own write script, from the template lua/write/write.lua and the names in the table's record.

Such a script decodes no JSON for an ordinary write, and is not sent the names of the table's keys. It holds no value
and no key prefix, so tenants, and tables that are built alike, share one.

Its arguments come in this order:

1. The WriteArguments and the TableArguments.
2. The rows and the expectations of its own shard.
3. The arguments of each of the script's own `commands`. One that has none is not run.
4. Other commands, each after its length.

The argument `layout` packs the place in ARGV at which item 2 ends, and the same for each command of item 3. After those
it has the part's `rows`, `changed` and `written`.
"""

import re
import struct
from functools import lru_cache
from itertools import pairwise
from typing import Literal, NamedTuple

from rlj_om.scripts import sources
from rlj_om.scripts.constants import ROWS
from rlj_om.scripts.write_protocol import TableArguments, WriteArguments
from rlj_om.wire.server import Script

RowForm = Literal["field", "expiring fields", "json", "assembled"]  # how a row is stored, and so how it is read

MOST_SORTED_SETS = 24  # Lua allows a function 200 variables. Commands for further sets are listed in each call
FIXED_ARGUMENTS = len(WriteArguments._fields) + len(TableArguments._fields)
_PLACE = re.compile(r"--#generated (\w+)")
_ROW_KEY = "row_prefix .. ARGV[first] .. row_suffix"
_IS_KEY_ABSENT = f"believed == '' and try('EXISTS', {_ROW_KEY}) == 0"
_IS_AS_BELIEVED: dict[RowForm, str] = {
    "field": "(try('HGET', rows_key, ARGV[first]) or '') == believed",
    "expiring fields": "believed == '' and not try('HGET', rows_key, ARGV[first])",
    "json": f"{_IS_KEY_ABSENT} or believed ~= '' and try('JSON.GET', {_ROW_KEY}, '.') == believed",
    "assembled": _IS_KEY_ABSENT,
}


class GeneratedScript(NamedTuple):
    """A table's script, and what a caller must know to lay out its arguments."""

    script: Script
    commands: list[tuple[str, str]]  # each name, and its key after the shard's prefix; "" if its arguments have keys
    layout: struct.Struct


def _literal(name: str) -> str:
    """Spell a name as a Lua string."""
    as_bytes = name.encode().decode("latin-1")
    return "'" + re.sub(r"[^\w:.,+ -]", lambda found: f"\\{ord(found[0]):03}", as_bytes, flags=re.ASCII) + "'"


def _own_part(has_hash_of_rows: bool, layout: struct.Struct, ends: list[str]) -> list[str]:
    """Return the lines that make the script's first part from plain arguments."""
    shard = "prefix = prefix, version = version" + ("" if has_hash_of_rows else ", row_prefix = row_prefix")
    return [
        f"local {', '.join(TableArguments._fields)} = unpack(ARGV, REST, {FIXED_ARGUMENTS})",
        f"local {', '.join(ends)}, rows, changed, written = struct.unpack('{layout.format}', layout)",
        f"local rows_key = prefix .. {_literal(ROWS)}" if has_hash_of_rows else "",
        # The request has parts only for guards, which need the whole shard. Most writes need only these fields of it.
        "local whole_shard = parts and parts[1].shard",
        f"own = {{ shard = whole_shard or {{ {shard} }}, budget = budget,",
        "  expected = expected, rows = rows, changed = changed, written = written, meta = false, first = false }",
        "if parts then own.guards, parts[1] = parts[1].guards, own else parts = { own } end",
        f"at = {FIXED_ARGUMENTS + 1}",
    ]


def _moving_entries(commands: list[tuple[str, str]], ends: list[str]) -> tuple[list[str], list[str]]:
    """Return the lines that run the sorted sets' commands until one fails, and the lines that undo those that ran."""
    moves, undoing = ["local moved, can_undo = 0, false"], list[str]()
    for number, ((command, name), (start, end)) in enumerate(zip(commands, pairwise(ends), strict=False), 1):
        key, opposite = f"prefix .. {_literal(name)}", "ZREM" if command == "ZADD" else "ZADD"
        moves += [
            f"if can_write and {end} > {start} then",
            # The first command shows that one of the two is allowed, so only the other need be asked about.
            f"  can_undo = can_undo or is_allowed('{opposite}', {key}, '0', '')",
            f"  can_write = can_undo and type(try('{command}', {key}, unpack(ARGV, {start} + 1, {end}))) == 'number'",
            f"  moved = can_write and {number} or moved",
            "end",
        ]
        step, score = (2, "") if command == "ZADD" else (1, "'0', ")  # ZADD has a score before each member
        undo = f"for i = {start} + {step}, {end}, {step} do try('{opposite}', {key}, {score}ARGV[i]) end"
        undoing.insert(0, f"if moved >= {number} then {undo} end")
    return moves, undoing


@lru_cache(maxsize=1024)
def table_script(row_form: RowForm, sorted_sets: tuple[str, ...]) -> GeneratedScript:
    """Return the script for the tables that have such rows, and these sorted sets in which every score is 0."""
    has_hash_of_rows = row_form in ("field", "expiring fields")
    set_commands = [(command, name) for name in sorted_sets[:MOST_SORTED_SETS] for command in ("ZREM", "ZADD")]
    row_commands = [("HDEL", ROWS), ("HSET", ROWS)] if has_hash_of_rows else [("DEL", ""), ("JSON.MSET", "")]
    ends = [f"end_{number}" for number in range(1 + len(set_commands) + len(row_commands))]
    layout = struct.Struct(f"<{'I' * (len(ends) + 3)}")

    permissions, calls = [], []  # the rows' types were seen when they were read
    for (command, name), (start, end) in zip(row_commands, pairwise(ends[len(set_commands) :]), strict=True):
        words = f"'{command}', {'rows_key, ' if name else ''}unpack(ARGV, {start} + 1, {end})"
        asked = f"'{command}', rows_key, '', ''" if name else words
        permissions.append(f"if {end} > {start} and not is_allowed({asked}) then can_write = false end")
        calls.append(f"if {end} > {start} then redis.call({words}) end")
    moves, undoing = _moving_entries(set_commands, ends)
    lines = {
        "own_part": _own_part(has_hash_of_rows, layout, ends),
        "is_as_believed": [
            "if part.rows == 1 then",
            "  local believed = ARGV[last]",
            f"  is_as_believed = {_IS_AS_BELIEVED[row_form]}",
            "end",
            "if not (is_as_believed or whole_shard) then shard = cjson.decode(packed_shard) end",
        ],
        "check_rows": [*permissions, f"at = {ends[-1]} + 1"],
        "move_entries": moves,
        "restore_entries": undoing,
        "write_rows": calls,
    }
    body = _PLACE.sub(lambda place: "\n".join(lines[place[1]]), sources.WRITE_TEMPLATE)
    return GeneratedScript(Script(body, ""), set_commands + row_commands, layout)
