"""Spares a new tenant the rewrites that were finished before it existed.

Its rows are written in the form that those rewrites left. A script of rewrites that is run at every deploy would
otherwise convert them a second time. The table outside any tenant says which rewrites those are.
"""

import msgspec

from rlj_om.backends import keys
from rlj_om.catalog.scans import run_unless_refused
from rlj_om.catalog.set_up import has_unrecorded_rows
from rlj_om.schema.evolution.fit import SchemaComparison
from rlj_om.schema.records.record import TableRecord
from rlj_om.schema.tables.table import Table
from rlj_om.wire.effects import Op
from rlj_om.wire.server import Server


def inherited_rewrites(server: Server, table: Table) -> Op[tuple[str, ...]]:
    """Return the names of the rewrites that a table which is about to be set up is to count as finished."""
    is_a_tenants = table.prefix != table.own_prefix
    outside = (yield from _record_outside_tenants(server, table)) if is_a_tenants else None
    if outside is None or not outside.rewrites:
        return ()
    if _is_outgrown(table, outside) or (yield from has_unrecorded_rows(server, table)):
        return ()  # its rows have the form from before the rewrites
    return outside.rewrites


def _is_outgrown(table: Table, rewritten: TableRecord) -> bool:
    """Tell whether the model makes rows that would not fit the rewritten table, as an older program's may."""
    comparison = SchemaComparison(table, rewritten)
    return bool(comparison.refusal(writing=True)) or any(field.required for field in comparison.removed)


def _record_outside_tenants(server: Server, table: Table) -> Op[TableRecord | None]:
    """Return the record of the model's table outside any tenant, or None if it has none that this user can read."""
    home = keys.home(table.own_prefix, server.cluster)
    text = yield from run_unless_refused(server, home, ("HGET", home + keys.META, "record"))
    try:
        return msgspec.json.decode(text, type=TableRecord) if text else None
    except msgspec.DecodeError:  # that is for the table's own users to report
        return None
