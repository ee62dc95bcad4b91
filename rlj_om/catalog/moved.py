"""Notices a class that has moved to another module, and so would get a new, empty table under another prefix.

Tables that are named after their modules are listed in a hash, one for each global key prefix.
On a server that may be evicting keys every table is listed, which shows when one has been lost whole.
"""

import sys
from collections.abc import Callable
from typing import Any

from rlj_om.backends import keys
from rlj_om.backends.store import Store
from rlj_om.catalog.row_counts import has_rows
from rlj_om.catalog.scans import find_keys, pairs_to_dict, prefix_pattern, run_unless_refused, unless_refused
from rlj_om.catalog.set_up import has_unrecorded_rows
from rlj_om.errors import SchemaError, ServerError
from rlj_om.schema.records.record import rows_prefix_of
from rlj_om.schema.tables.table import Table
from rlj_om.wire.effects import Op
from rlj_om.wire.eviction import POLICY_UNKNOWN
from rlj_om.wire.server import Server

_MOST_KEYS_SEARCHED = 100_000  # keys, for tables from before there was a list


def _is_named_after_module(table: Table) -> bool:
    # `_declared` has the options that the user set in Meta. The default prefix is the module's and the class's name.
    return "model_key_prefix" not in table.meta._declared


def _global_prefix(table: Table) -> str:
    """Return the part of the table's key prefix that comes before the model's own."""
    return table.rows_prefix.removesuffix(table.meta.model_key_prefix.strip(":") + ":")


def _run_on_table_list(server: Server, table: Table, verb: str, *arguments: str) -> Op[Any]:
    """Run a command on the hash that lists the tables. Return None if the user has no right to that key."""
    home = keys.home(_global_prefix(table), server.cluster)
    return run_unless_refused(server, home, (verb, home + "rlj:tables", *arguments), write=verb in ("HSET", "HDEL"))


def register(server: Server, table: Table) -> Op[None]:
    """Add the table to the list if it belongs there. Its class's name goes with it if its prefix comes from that."""
    if _is_named_after_module(table):
        yield from _run_on_table_list(server, table, "HSET", table.prefix, table.name)
    elif server.eviction.state == POLICY_UNKNOWN:
        yield from _run_on_table_list(server, table, "HSET", table.prefix, "")


def unregister(server: Server, table: Table) -> Op[bool]:
    """Remove the table from the list, and return whether it was there."""
    return bool((yield from _run_on_table_list(server, table, "HDEL", table.prefix)))


def refuse_if_lost(server: Server, table: Table, load: Callable[[str], Op[Store | None]]) -> Op[None]:
    """Raise ServerError if a table about to be set up was never dropped, on a server that may be evicting keys."""
    if server.eviction.state != POLICY_UNKNOWN:
        return
    is_listed = yield from _run_on_table_list(server, table, "HEXISTS", table.prefix)
    # Another process may have just set it up. Rows that are left are taken in, and compared with their indexes.
    if is_listed and not ((yield from load(table.prefix)) or (yield from has_unrecorded_rows(server, table))):
        raise ServerError(
            f"The table at {table.prefix}* has lost its record and all of its rows, so Redis at {server} may be "
            "evicting keys. It does not tell this user its policy. Set maxmemory-policy to noeviction or a volatile-* "
            f"policy, and restore a backup. To start afresh, call rlj_om.drop({table.name})."
        )


def _prefixes_with_same_class_name(server: Server, table: Table) -> Op[list[str]]:
    """Return the prefixes of the tables whose classes had this one's name. Without a list, search the keys."""
    listed = yield from _run_on_table_list(server, table, "HGETALL")
    if listed is None or listed:  # the user may not read the list, or it has entries
        return [prefix for prefix, name in pairs_to_dict(listed or []).items() if name.decode() == table.name]
    ending = keys.home(f".{table.name}:", server.cluster) + keys.META
    home, pattern = keys.home(_global_prefix(table), server.cluster), prefix_pattern(_global_prefix(table)) + ending
    names = yield from unless_refused(find_keys(server, home, pattern, "hash", among=_MOST_KEYS_SEARCHED))
    found = [name.removesuffix(ending) + f".{table.name}:" for name in names or ()]
    return [prefix for prefix in found if prefix.removeprefix(_global_prefix(table)).count(":") == 1]


def refuse_if_moved(server: Server, table: Table, load: Callable[[str], Op[Store | None]]) -> Op[None]:
    """Raise SchemaError if a table about to be set up seems to have rows under its old module's name.

    A table of the same name that this program has a class for, or that has no rows, is no obstacle.
    """
    if not _is_named_after_module(table):
        return
    for prefix in (yield from _prefixes_with_same_class_name(server, table)):
        old = rows_prefix_of(prefix).removeprefix(_global_prefix(table)).rstrip(":")
        module = sys.modules.get(old.rpartition(".")[0])
        has_class = module and any(other.meta.model_key_prefix == old for other in table.others.tables())
        store = None if prefix == table.prefix or has_class else (yield from load(prefix))
        if store and store.record.shape.key == table.shape.key and (yield from has_rows(store)):
            raise SchemaError(
                f"{table.meta.model_key_prefix} has no table, but {old} has one with rows, at {prefix}*. If the class "
                f"has moved, set Meta.model_key_prefix = {old!r}. If this is another table, set it to a name of its "
                f"own, such as {table.meta.model_key_prefix!r}."
            )
