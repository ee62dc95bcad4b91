"""Assembles the Lua scripts from the files in the folder lua.

`--#include folder/name` puts in another file, unless that is in scope already. A script defines its functions anew at
every call, so what few calls need is included inside the block that uses it. Comments are not sent to the server.

The protocol's classes name the fields on both sides. A request travels as JSON or, where that would cost too much, as
plain arguments: `--#arguments Name` makes each field a local, and `REST` the place in ARGV of what follows them.
A reply is an array, which `--#record Name` gives a script the function to make. A field that it leaves out is None.
`--#constants A B` gives a file those of constants.py,
schema/records/document.py, schema/values/kinds.py and wire/eviction.py.
"""

import re
from functools import cache
from importlib import resources

from rlj_om.schema.records import document
from rlj_om.schema.values import kinds
from rlj_om.scripts import constants, read_protocol, write_protocol
from rlj_om.wire import eviction
from rlj_om.wire.server import Script

_COMMENT = re.compile(r"^ *--(?: .*)?\n| -- .*", re.MULTILINE)
_INCLUDE = re.compile(r"^( *)--#include ([\w/]+)$", re.MULTILINE)
_PROTOCOL = re.compile(r"^ *--#(arguments|record) (\w+)$", re.MULTILINE)
_CONSTANTS = re.compile(r"^--#constants (.*)$", re.MULTILINE)


def _literal(value: int | str | bytes) -> str:
    """Spell a value as Lua source, whose escapes are in decimal."""
    text = repr(value.decode() if isinstance(value, bytes) else value)
    return re.sub(r"\\x(..)", lambda escape: f"\\{int(escape[1], 16):03}", text)


def _with_constants(source: str) -> str:
    """Replace each named constant with its value, which costs a script nothing. A tuple becomes a table."""
    tables = []
    for name in " ".join(_CONSTANTS.findall(source)).split():
        value = next(
            getattr(module, name) for module in (constants, document, kinds, eviction) if hasattr(module, name)
        )
        if isinstance(value, tuple):
            tables.append(f"local {name} = {{ {', '.join(map(_literal, value))} }}")
        else:
            source = f"({_literal(value)})".join(re.split(rf"\b{name}\b", source))
    return _CONSTANTS.sub(" ".join(tables), source)


def _declaration(directive: str, name: str) -> str:
    """Return the Lua that stands for `--#arguments name` or `--#record name`."""
    fields = (getattr(read_protocol, name, None) or getattr(write_protocol, name))._fields
    if directive == "arguments":
        return f"local REST, {', '.join(fields)} = {len(fields) + 1}, unpack(ARGV, 1, {len(fields)})"
    values = ", ".join(f"fields.{field} or false" for field in fields)
    return f"local function {name}(fields) return {{ {values} }} end"


@cache
def _pieces(name: str) -> list[str]:
    """Return the code up to the first include, then for each include its indent, its name and the code after it."""
    source = (resources.files("rlj_om.scripts") / "lua").joinpath(f"{name}.lua").read_text("utf-8")
    source = _COMMENT.sub("", source)
    source = _PROTOCOL.sub(lambda match: _declaration(*match.groups()), _with_constants(source))
    return _INCLUDE.split(source)


def _assemble(name: str, seen: set[str]) -> str:
    """Return a file's code with its includes put in. Files in `seen` are in scope already, and are left out."""
    if name in seen:
        return ""
    seen.add(name)
    text, *rest = _pieces(name)
    for indent, included, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        # What is included inside a block is not in scope after it.
        text += _assemble(included, seen.copy() if indent else seen) + after
    return text


def _script(name: str, flags: str = "") -> Script:
    return Script(_assemble(name, set()), flags)


READ = _script("read/read", "no-writes")
GET = _script("read/get", "no-writes")
EQUAL = _script("read/equal", "no-writes")
LISTED_ROWS = _script("read/listed_rows", "no-writes")
LOOKUP = _script("read/lookup", "no-writes")
COUNT = _script("read/count", "no-writes")
DEADLINES = _script("read/deadlines", "no-writes")
CONFIRM = _script("read/confirm", "no-writes")
# For generated.py. The server keeps a copy for each table, so it lacks what no write of one row can need.
WRITE_TEMPLATE = _assemble("write/write", {"transactions/recheck"})
WRITE = _script("write/write")  # to Lua, the lines that generated.py fills in are comments
DELETE = _script("write/write", "allow-oom")  # a full server must still let rows go
FOLLOW = _script("log/follow", "no-writes")
CONSUMER = _script("log/consumer", "allow-oom")
TRIM_LOGS = _script("log/trim", "allow-oom")
INSPECT = _script("maintenance/commands", "no-writes")
ALTER = _script("maintenance/commands", "allow-oom")
COPY = _script("maintenance/commands")
RECORD = _script("maintenance/record", "allow-oom")  # so that an index can be dropped, or a conversion called off
SEQUENCE = _script("write/sequence", "allow-oom")
TRANSACTION_READ = _script("transactions/transaction", "no-writes")
RESERVE = _script("transactions/transaction", "allow-oom")
OFFERS = _script("write/offers")
