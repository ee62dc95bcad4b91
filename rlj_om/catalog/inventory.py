"""Lists the tables that a server has, whichever program or version set them up.

It looks for the records themselves. A list kept beside them would lack the tables that an older program sets up.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import TypeVar

import msgspec

from rlj_om.backends import keys
from rlj_om.backends.commands import chunks
from rlj_om.catalog.scans import ITEMS_PER_STEP, prefix_pattern
from rlj_om.schema.records.record import TableRecord
from rlj_om.scripts.calls import run_commands
from rlj_om.wire.effects import Op
from rlj_om.wire.server import Server


class RecordOwner(msgspec.Struct):
    """The members of a table's record that say whose table it is. They can be read in any format."""

    prefix: str
    tenant: str | None = None


Record = TypeVar("Record", RecordOwner, TableRecord)


def table_prefixes(server: Server, known: Collection[str], start: str = "") -> Op[list[str]]:
    """Returns the key prefix of each table on the server that begins with `start`. It walks all of the server's keys.

    `known` has the prefixes of some models, whose keys the user is sure to have rights to.
    """
    first = next(iter(known))
    if not server.known:  # whether it is a cluster has not been found out yet
        yield from server.open(first)
    # On a cluster all records share a slot, but for those whose prefix has a hash tag of its own.
    homes = [keys.home(prefix, server.cluster) for prefix in known]
    # Where we address a cluster's nodes ourselves, tags spread over the slots reach every node.
    if server.routes_to_nodes:
        homes = [first + tag for tag in keys.partition_tags(256)] + homes
    node_of = server.owner if server.routes_to_nodes else server.slot
    ending = keys.home("", server.cluster) + keys.META
    names: set[bytes] = set()
    for home in {node_of(home): home for home in homes}.values():
        names |= yield from _hashes_matching(server, home, f"{prefix_pattern(start)}:{ending}")
    return sorted(name.decode(errors="replace").removesuffix(ending) for name in names)


def _hashes_matching(server: Server, home: str, pattern: str) -> Op[set[bytes]]:
    """Returns the names of the hashes that match a pattern, on the node that has `home`."""
    cursor, issuer, names = b"0", None, set()
    while True:
        scan = ("SCAN", cursor, "COUNT", 4 * ITEMS_PER_STEP, "MATCH", pattern, "TYPE", "hash")
        # PROCESS is our script's own command. It gives an id that changes when the server restarts.
        process, (following, found) = yield from run_commands(server, home, [("PROCESS",), scan])
        restarted = cursor != b"0" and process != issuer  # after a restart or a failover, a cursor would skip keys
        cursor, issuer = b"0" if restarted else following, process
        names.update(found)
        if cursor == b"0" and not restarted:
            return names


def read_owners(server: Server, prefixes: Iterable[str]) -> Op[list[RecordOwner]]:
    """Read whose table each of these prefixes is."""
    return read_records(server, prefixes, RecordOwner)


def read_records(server: Server, prefixes: Iterable[str], form: type[Record]) -> Op[list[Record]]:
    """Read the records at these prefixes. A key that only has a record's name, as a row may, is left out."""
    by_slot: dict[int, list[str]] = defaultdict(list)
    for prefix in prefixes:
        home = keys.home(prefix, server.cluster)
        by_slot[server.slot(home)].append(home)
    found = []
    for homes in (chunk for same_slot in by_slot.values() for chunk in chunks(same_slot, ITEMS_PER_STEP)):
        texts = yield from run_commands(server, homes[0], [("HGET", home + keys.META, "record") for home in homes])
        for home, text in zip(homes, texts, strict=True):
            with suppress(msgspec.DecodeError):
                entry = msgspec.json.decode(text or b"", type=form)
                if keys.home(entry.prefix, server.cluster) == home:
                    found.append(entry)
    return found
