"""Spares a new tenant the rewrites that were finished before it existed.

Its rows are written in the form that those rewrites left. A script of rewrites that is run at every deploy would
otherwise convert them a second time. Two things tell which form that is: what the model's other tables have had, and
which of them the model that sets this one up could write to. Where they leave it open, the record says so, and
`rewrite()` asks its caller.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from rlj_om.catalog import inventory
from rlj_om.catalog.rewrite_history import awaits, rewrites_of, sample_tenants
from rlj_om.catalog.scans import unless_refused
from rlj_om.catalog.set_up import has_unrecorded_rows
from rlj_om.schema.evolution.fit import SchemaComparison
from rlj_om.schema.records.record import TableRecord
from rlj_om.schema.tables.table import Table
from rlj_om.wire.effects import Op
from rlj_om.wire.server import Server


def with_inherited_rewrites(server: Server, table: Table, record: TableRecord) -> Op[TableRecord]:
    """Return a table's first record, with the rewrites that it counts as having had, and those that it may have."""
    if table.prefix == table.own_prefix:  # it is no tenant's
        return record
    outside = (yield from unless_refused(inventory.read_records(server, [table.own_prefix], TableRecord))) or []
    samples = yield from sample_tenants(server, table)
    others = [*outside, *samples]
    if not rewrites_of(others) or (yield from has_unrecorded_rows(server, table)):  # redis-om's rows have had none
        return record
    alike = {other.prefix for other in others if _writes_rows_like(table, other)}
    finished: list[str] = []
    unsure: list[str] = []
    for name in rewrites_of(others):
        rewritten = [other for other in others if name in other.rewrites]
        # Whether the model fits the rows of a table that has had the rewrite, and those of one that has not.
        fits_after = any(other.prefix in alike for other in rewritten)
        # The table outside the tenants is no sign of an unfinished loop, since a script may leave it out for good.
        fits_before = any(other.prefix in alike for other in samples if awaits(other, name))
        if fits_after:
            (unsure if fits_before else finished).append(name)
        elif not (fits_before or _is_older_than(table, name, rewritten)):
            unsure.append(name)
    return replace(record, rewrites=tuple(finished), unsure_rewrites=tuple(unsure))


def _writes_rows_like(table: Table, other: TableRecord) -> bool:
    """Tell whether the model's fields have the types that another table has, and include all that it requires."""
    comparison = SchemaComparison(table, other)
    return not (comparison.retyped or comparison.required_but_lacked or comparison.name_refusal())


def _is_older_than(table: Table, rewrite: str, rewritten: Sequence[TableRecord]) -> bool:
    """Tell whether the model is from before a rewrite, going by the tables that have had it.

    A model that they have outgrown is older than their latest rewrite. It may or may not be older than the others.
    """
    for other in rewritten:
        comparison = SchemaComparison(table, other)
        # `retyped` pairs the fields whose types differ. `required_but_lacked` are those that only the table has,
        # and that its rows must have.
        has_former_type = any(stored.was_retyped_by_rewrite for _, stored in comparison.retyped)
        # A rewrite that was given no name may be listed twice, the second time with `~` and a digest of its inputs.
        is_latest = rewrite in (other.rewrites[-1], other.rewrites[-1].rpartition("~")[0])
        if is_latest and (has_former_type or comparison.required_but_lacked):
            return True
    return False
