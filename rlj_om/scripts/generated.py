"""Generates a table's own write script, from the template lua/write/table.lua and the names in the table's record.

A script holds no value and no key prefix, so tenants, and tables that are built alike, share one.

After the TableArguments, a call's arguments come in sections. The argument `layout` says where each ends:

1. The keys and believed texts of the rows that change, and then of those that are only confirmed.
2. Expected replies, each with its command: first those that take a key, then those that take a key and a field.
3. The arguments of each of the script's own `commands`. One that has none is not run.
4. Other commands, each after its length: first those that remove, and then the rest.
"""

import re
import struct
from functools import lru_cache
from typing import Literal, NamedTuple

from rlj_om.scripts import sources
from rlj_om.scripts.constants import ROWS
from rlj_om.wire.server import Script

RowForm = Literal["field", "expiring fields", "json", "assembled"]  # how a row is stored, and so how it is read

MOST_SORTED_SETS = 24  # Lua allows a script 200 variables. Commands for further sets are listed in each call
_PLACE = re.compile(r"--#generated (\w+)")
_ROW_KEY = "row_prefix .. key .. row_suffix"
_IS_KEY_ABSENT = f"believed == '' and try('EXISTS', {_ROW_KEY}) == 0"
_IS_AS_BELIEVED: dict[RowForm, str] = {
    "field": "(try('HGET', rows_key, key) or '') == believed",
    "expiring fields": "believed == '' and not try('HGET', rows_key, key)",
    "json": f"{_IS_KEY_ABSENT} or believed ~= '' and try('JSON.GET', {_ROW_KEY}, '.') == believed",
    "assembled": _IS_KEY_ABSENT,
}
_ARE_FIELDS_ABSENT = [
    "local found = try('HMGET', rows_key, unpack(absent))",
    "are_absent = not found.err",
    "for i = 1, #found do are_absent = are_absent and not found[i] end",
]
_ARE_KEYS_ABSENT = [
    f"for i, key in ipairs(absent) do absent[i] = {_ROW_KEY} end",
    "are_absent = try('EXISTS', unpack(absent)) == 0",
]
_SAMPLE_ARGUMENTS = {"ZADD": "'0', ''", "ZREM": "''", "HSET": "'', ''", "HDEL": "''"}  # enough to ask for permission


class GeneratedScript(NamedTuple):
    """A table's script, and what a caller must know to lay out its arguments."""

    script: Script
    commands: list[tuple[str, str]]  # each name, and its key after the shard's prefix; "" if its arguments have keys
    layout: struct.Struct  # packs the bytes of the new rows, and then the end of each section but the last


def _text(name: str) -> str:
    """Spell a name as a Lua string."""
    return (
        "'"
        + re.sub(r"[^\w:.,+ -]", lambda found: f"\\{ord(found[0]):03}", name.encode().decode("latin-1"), flags=re.ASCII)
        + "'"
    )


@lru_cache(maxsize=1024)
def table_script(row_form: RowForm, sorted_sets: tuple[str, ...], deadlines: str) -> GeneratedScript:
    """Return the script for tables with such rows and sorted sets. `deadlines` names the set of expiring rows."""
    sorted_sets = (*sorted_sets[:MOST_SORTED_SETS], deadlines)
    has_hash_of_rows = row_form in ("field", "expiring fields")
    commands = [("HDEL", ROWS) if has_hash_of_rows else ("DEL", ""), *(("ZREM", name) for name in sorted_sets)]
    commands += [("HSET", ROWS) if has_hash_of_rows else ("JSON.MSET", ""), *(("ZADD", name) for name in sorted_sets)]
    command_ends = [*(f"end_{number}" for number in range(1, len(commands))), "additions_end"]
    ends = ["changed_rows_end", "rows_end", "key_checks_end", "field_checks_end", *command_ends, "listed_removals_end"]
    layout = struct.Struct(f"<{'I' * (1 + len(ends))}")

    key_of = {ROWS: "rows_key"} | {name: f"set_{number}" for number, name in enumerate(sorted_sets, 1)}
    is_used: dict[str, list[str]] = {name: [] for name in sorted_sets}
    permissions, calls = [], []
    for (command, name), start, end in zip(commands, ["field_checks_end", *command_ends], command_ends, strict=False):
        words = f"{key_of[name]}, " if name else ""
        arguments = f"'{command}', {words}unpack(ARGV, {start} + 1, {end})"
        asked = f"'{command}', {words}{_SAMPLE_ARGUMENTS[command]}" if name else arguments
        permissions.append(f"if {end} > {start} and not is_allowed({asked}) then can_write = false end")
        calls.append(f"if {end} > {start} then redis.call({arguments}) end")
        is_used.get(name, []).append(f"{end} > {start}")
    # A size is a much cheaper reply than a type. The rows' types were seen when they were read.
    types = [
        f"local {key_of[name]} = ({' or '.join(uses)}) and prefix .. {_text(name)}\n"
        f"if {key_of[name]} and type(try('ZCARD', {key_of[name]})) ~= 'number' then can_write = false end"
        for name, uses in is_used.items()
    ]
    parts = {
        "sections": [
            f"local written, {', '.join(ends)} = struct.unpack('{layout.format}', layout)",
            f"local deadlines_name = {_text(deadlines)}",
            f"local rows_key = prefix .. {_text(ROWS)}" if has_hash_of_rows else "",
        ],
        "are_absent": _ARE_FIELDS_ABSENT if has_hash_of_rows else _ARE_KEYS_ABSENT,
        "is_as_believed": [f"local is_as_believed = are_absent and believed == '' or {_IS_AS_BELIEVED[row_form]}"],
        "checks": types + permissions,
        "commands": calls,
    }
    return GeneratedScript(
        Script(_PLACE.sub(lambda place: "\n".join(parts[place[1]]), sources.TABLE_TEMPLATE), ""), commands, layout
    )
