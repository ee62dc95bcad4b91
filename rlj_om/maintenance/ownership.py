"""Protects a table that was found as a tenant's, but whose record is too old to confirm that.

Its first prefix may as well be the `global_key_prefix` of another application, whose model has the same key prefix.
"""

from collections.abc import Callable

from rlj_om.catalog import set_up
from rlj_om.catalog.tables import Catalog
from rlj_om.errors import SchemaError
from rlj_om.maintenance.migrating.pending import pending
from rlj_om.schema.records.record import TableRecord
from rlj_om.schema.tables.table import Table
from rlj_om.wire.effects import Op


def refuse_unless(
    is_harmless: Callable[[TableRecord, Table], bool], catalog: Catalog, table: Table, chosen_tenant: str
) -> Op[None]:
    """Refuse a job that could harm the table, unless its record or the caller says that it is this tenant's."""
    record = yield from _unconfirmed_record(catalog, table, chosen_tenant)
    if record and not is_harmless(record, table):
        raise _refusal(table)


def may_migrate(catalog: Catalog, table: Table, chosen_tenant: str, drop: bool) -> Op[bool]:
    """Return whether the table is known to be ours. If it is not, and differs from the model, raise SchemaError.

    `chosen_tenant` is the tenant that the caller named, as opposed to one that was found on the server.
    A matching model proves nothing, since another copy of this application may run under a longer global prefix.
    """
    record = yield from _unconfirmed_record(catalog, table, chosen_tenant)
    if record and not (fills_no_rows(record, table) and (yield from pending(catalog, table, drop)) == []):
        raise _refusal(table)
    return record is None


def fills_no_rows(record: TableRecord, table: Table) -> bool:
    """Return whether each field that the model adds has a fixed default. Even a read would record any other."""
    # A field's `names` are its path from the row, so `names[:-1]` is the field that it is embedded in, or ().
    stored = {field.names for field in record.fields}
    declared = set_up.new_record(table, record.backend).fields
    new = [field for field in declared if field.names not in stored and field.names[:-1] in {(), *stored}]
    # A field with `was` is only renamed. A record of the oldest format lists no fields.
    return not record.fields or all(field.default or field.earlier_names for field in new)


def _unconfirmed_record(catalog: Catalog, table: Table, chosen_tenant: str) -> Op[TableRecord | None]:
    """Return the table's record if it names no tenant and the caller did not choose this one, or else None."""
    if catalog.tenant == chosen_tenant:
        return None
    catalog.forget(table.prefix)
    store = yield from catalog.load(table.prefix)
    return store.record if store and store.record.tenant is None else None


def _refusal(table: Table) -> SchemaError:
    return SchemaError(
        f"The table at {table.prefix}* was left as it is, since its record is too old to tell a tenant from another "
        "application's global_key_prefix. If it is this tenant's, migrate it once with --tenant or using(prefix=...). "
        "If not, run migrate() in the other application, or leave tenants out with --without-tenants."
    )
