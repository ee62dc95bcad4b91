"""Tells which rewrites a model's tenants have had, without reading every tenant's record each time.

A hash outside the tenants names a few of their tables as samples: for each rewrite, one that has had it and one that
awaits it. Each is noted with its rewrites, and when one has changed or gone, all the tenants are listed again.
"""

from collections.abc import Collection, Iterable

import msgspec

from rlj_om.backends import keys
from rlj_om.catalog import inventory
from rlj_om.catalog.scans import run_unless_refused, unless_refused
from rlj_om.schema import tenants
from rlj_om.schema.records.record import TableRecord
from rlj_om.schema.tables.table import Table
from rlj_om.wire.effects import Op
from rlj_om.wire.server import Server


def awaits(record: TableRecord, rewrite: str) -> bool:
    """Tell whether the table's rows are known to be from before a rewrite, and are in use in that form."""
    return rewrite not in (*record.rewrites, *record.unsure_rewrites, *record.missed_rewrites)


def sample_tenants(server: Server, table: Table, finished: Collection[str] = ()) -> Op[list[TableRecord]]:
    """Return the records of the samples, after choosing them again if they are out of date.

    They are also out of date if `finished` names a rewrite that none of them has had. A user who may not read other
    tenants' keys gets no samples.
    """
    noted = msgspec.json.decode((yield from _run_on_samples(server, table, "HGET")) or b"{}")
    samples = yield from unless_refused(inventory.read_records(server, noted, TableRecord))
    if samples is None:
        return []
    if _rewrites_by_prefix(samples) == noted and set(finished) <= set(rewrites_of(samples)):
        return samples
    known = list(dict.fromkeys((*noted, table.prefix)))  # all that a user who may not run SCAN can go by
    listed = yield from unless_refused(inventory.table_prefixes(server, [table.own_prefix]))
    records = yield from unless_refused(tenants_records(server, table, listed or known))
    if records is None:
        return samples
    samples = _choose_samples(records, dict.fromkeys((*rewrites_of(records), *finished)))
    if samples:
        yield from _run_on_samples(server, table, "HSET", msgspec.json.encode(_rewrites_by_prefix(samples)))
    elif noted:
        yield from _run_on_samples(server, table, "HDEL")
    return samples


def rewrites_of(records: Iterable[TableRecord]) -> list[str]:
    """Name the rewrites that any of these tables has had."""
    return list(dict.fromkeys(name for record in records for name in record.rewrites))


def _rewrites_by_prefix(records: Iterable[TableRecord]) -> dict[str, list[str]]:
    return {record.prefix: list(record.rewrites) for record in records}


def _choose_samples(records: Iterable[TableRecord], rewrites: Iterable[str]) -> list[TableRecord]:
    """Return, for each rewrite, a table that has had it and one that awaits it, where there are such."""
    # Prefer the tenants whose names, which start their prefixes, sort last. A loop over `all_tenants()` comes to those
    # last, so they stay good samples until it ends.
    last_first = sorted(records, key=lambda record: record.prefix.partition(":")[0], reverse=True)
    chosen = []
    for name in rewrites:
        chosen.append(next((record for record in last_first if name in record.rewrites), None))
        chosen.append(next((record for record in last_first if awaits(record, name)), None))
    return list({record.prefix: record for record in chosen if record}.values())


def tenants_records(server: Server, table: Table, prefixes: Iterable[str]) -> Op[list[TableRecord]]:
    """Read the records of those tables, among these, that are tenants' copies of the model's."""
    tenant_of = {prefix: prefix.partition(":")[0] for prefix in prefixes if prefix != table.own_prefix}
    likely = [prefix for prefix, tenant in tenant_of.items() if prefix == tenants.prefixed(table.own_prefix, tenant)]
    records = yield from inventory.read_records(server, likely, TableRecord)
    # Another model's prefix may only look like a tenant's. A record from release 0.2.0 does not say, and has None.
    return [record for record in records if record.tenant in (tenant_of[record.prefix], None)]


def _run_on_samples(server: Server, table: Table, verb: str, *values: bytes) -> Op[bytes | None]:
    """Run a command on the model's field of the hash of samples. Return None if the user has no right to that key."""
    home = keys.home(table.meta.global_key_prefix.strip(":") + ":", server.cluster)
    command = (verb, home + "rlj:rewritten", table.own_prefix, *values)
    return run_unless_refused(server, home, command, write=verb != "HGET")
