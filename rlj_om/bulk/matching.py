"""Decides where the contents of a dump go: each section to a tenant, and each of its tables to a model."""

from collections.abc import Sequence

from rlj_om.api import coverage
from rlj_om.api.registry import is_base
from rlj_om.bulk.dump_file import Section
from rlj_om.errors import SchemaError
from rlj_om.maintenance.backup.restore import DumpedTable
from rlj_om.schema import tenants
from rlj_om.schema.records.record import TableRecord
from rlj_om.schema.tables.table import Table


def destinations(sections: Sequence[Section]) -> dict[str, Section]:
    """Return the sections to restore, by the tenant that each goes to.

    Where one tenant is chosen, it gets its own section, or a copy of the dump's only one.
    """
    by_tenant = {section.tenant: section for section in sections}
    if coverage.covers_every_tenant():
        return by_tenant
    chosen = tenants.current.get()
    if chosen not in by_tenant and len(sections) > 1:
        names = coverage.abbreviated_list(list(filter(None, by_tenant)))
        raise SchemaError(f"The dump has no tenant {chosen}. Its tenants are {names}. Nothing was restored.")
    return {chosen: by_tenant.get(chosen, sections[0])}


def with_models(section: Section, tables: Sequence[Table], partial: bool) -> list[DumpedTable]:
    """Pair the section's tables with models: by key prefix or, failing that, by the model's name.

    With `partial`, a table that has no model is left out. Each pair has a `mark`, by which a restore that was stopped
    knows that it is going on with the same table of the same dump.
    """
    exact = {record.prefix for record in section.records}
    unplaced = [table for table in tables if exact.isdisjoint(_prefixes(section, table))]
    dumped: list[DumpedTable] = []
    for number, record in enumerate(section.records):
        placed = [table for table in tables if record.prefix in _prefixes(section, table)]
        # Of several classes for one table, the one that it was dumped with has the right indexes.
        placed.sort(key=lambda table: (not table.model.model_config.get("index"), table.name != record.model))
        table = placed[0] if placed else _table_with_same_name(record, unplaced, partial)
        if table is None:
            continue
        if any(item.table is table for item in dumped):
            raise SchemaError(f"The dump has several tables named {table.name}. Restore them under their own prefixes.")
        if not section.tenant:
            _refuse_unnamed_tenant(record, table)
        dumped.append(DumpedTable(number, record, section.totals[number], table, mark=f"{section.digest} {number}"))
    return dumped


def refuse_absent(sections: Sequence[Section], tables: Sequence[Table]) -> None:
    """Refuse a model that was asked for by name, if the dump has no table for it under any tenant."""
    present = {item.table for section in sections for item in with_models(section, tables, partial=True)}
    for table in tables:
        if table not in present:
            raise SchemaError(f"The dump has no {table.name}. Nothing was restored.")


def _refuse_unnamed_tenant(record: TableRecord, table: Table) -> None:
    """Refuse a table that may be a tenant's, from a dump too old to say, if the caller has not said where it goes."""
    tenant = record.prefix.partition(":")[0]
    has_further_prefix = record.prefix != table.own_prefix and record.prefix == tenants.prefixed(
        table.own_prefix, tenant
    )
    # An old dump has None for the tenant. `covers_every_tenant` holds if the caller has made no choice of tenant.
    if has_further_prefix and record.tenant is None and coverage.covers_every_tenant():
        raise SchemaError(
            f"The dump's {record.model} is from {record.prefix}*, and the dump is too old to say whether {tenant} is a "
            f"tenant. Nothing was restored. Choose it with --tenant or using(prefix={tenant!r}), or choose the tables "
            "outside any tenant with --without-tenants or without_tenants()."
        )


def _prefixes(section: Section, table: Table) -> tuple[str, str]:
    """Return the model's key prefix in the section's tenant, and in the current one, since old dumps name none."""
    return tenants.prefixed(table.own_prefix, section.tenant), table.prefix


def _table_with_same_name(record: TableRecord, tables: Sequence[Table], partial: bool) -> Table | None:
    """Return the one table whose model has the dumped table's name. Only with `partial` may there be none."""
    found = [table for table in tables if table.name == record.model]
    found = [table for table in found if not is_base(table.model)] or found
    if len(found) == 1:
        return found[0]
    if partial and not found:
        return None
    problem = "are several such models" if found else "is no such model"
    raise SchemaError(
        f"The dump has {record.model}, from {record.prefix}*, and there {problem}. Nothing was restored. "
        "Name the models to restore."
    )
