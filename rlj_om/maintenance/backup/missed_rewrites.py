"""Finds the rewrites that a restored tenant has missed: the model's other tables have all had them since the dump.

Its rows are in the old form, though their types may not show it. Serving them would give wrong values, and the rows
that were written meanwhile would be converted a second time. So the table is refused until it has caught up.

A rewrite is a call of `rewrite()`, which passes every row through a function. A table's record lists in `rewrites`
those that it has had. It `awaits` any other, unless it is marked as having missed that one, or as unsure of it.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from rlj_om.catalog import inventory
from rlj_om.catalog.rewrite_history import awaits, rewrites_of, tenants_records
from rlj_om.catalog.scans import unless_refused
from rlj_om.maintenance.backup.restore import Restore
from rlj_om.schema.records.record import TableRecord
from rlj_om.schema.tables.table import Table
from rlj_om.wire.effects import Op
from rlj_om.wire.server import Server

# Beside its name, an unnamed rewrite is recorded as `file#source_digest` and as `name~inputs_digest`. Those are
# left out, so that it is named once.
_SECOND_NAME = re.compile(r"[#~][0-9a-f]{8}$")


def tell_jobs(jobs: Collection[Restore], in_dump: Iterable[TableRecord]) -> Op[None]:
    """Set `missed_rewrites` on each tenant's restore job, by the numbers that its tables have in the dump.

    `in_dump` has the record, or stored schema, of every table in the dump, whether or not it is being restored.
    """
    had_when_dumped = {record.prefix: record.rewrites for record in in_dump}
    being_restored = {prefix for job in jobs for prefix in job.prefixes}
    for server in {job.catalog.server for job in jobs if job.catalog.tenant}:
        # The table outside the tenants is never counted as behind, since a script of rewrites may always skip it.
        tenant_jobs = [job for job in jobs if job.catalog.tenant and job.catalog.server is server]
        tables = {item.table for job in tenant_jobs for item in job.dumped}
        # A user who may not list or read the other tables learns nothing from them.
        listed = yield from unless_refused(inventory.table_prefixes(server, [table.own_prefix for table in tables]))
        others = set(listed or ()) - being_restored
        finished = {}
        for table in tables:
            finished[table] = yield from unless_refused(_finished_since_dump(server, table, others, had_when_dumped))
        for job in tenant_jobs:
            for item in job.dumped:
                names = finished[item.table] or ()
                job.missed_rewrites[item.number] = [name for name in names if awaits(item.record, name)]


def _finished_since_dump(
    server: Server, table: Table, prefixes: Collection[str], had_when_dumped: Mapping[str, Sequence[str]]
) -> Op[list[str]]:
    """Name the rewrites that one of the model's tables at these prefixes has had since the dump, and none awaits.

    One that a tenant still awaits is not finished, so the restored table is no further behind than that tenant.
    What a table had already in the dump shows only that the dump is from the middle of a loop over the tenants.
    """
    # The model's `own_prefix` is that of its table outside the tenants.
    outside = yield from inventory.read_records(server, {table.own_prefix}.intersection(prefixes), TableRecord)
    of_tenants = yield from tenants_records(server, table, sorted(prefixes))
    records = [*outside, *of_tenants]

    def is_newer_than_dump(name: str) -> bool:
        return any(name in record.rewrites and name not in had_when_dumped.get(record.prefix, ()) for record in records)

    return [
        name
        for name in rewrites_of(records)
        if not _SECOND_NAME.search(name)
        and is_newer_than_dump(name)
        and not any(awaits(record, name) for record in of_tenants)
    ]
