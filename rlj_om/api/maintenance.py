"""Long operations on whole tables.

Given no models, all but `rewrite` and `drop` work on every model. Outside a tenant's block, they cover every tenant.
"""

import inspect
from typing import Any, get_args

from rlj_om.api.connection import catalog_of
from rlj_om.api.coverage import each_table, for_tenant, stored_tables, tables_of, tenants_tables
from rlj_om.api.description import current_tenant
from rlj_om.api.expressions.sources import table_of
from rlj_om.catalog.tables import Catalog
from rlj_om.errors import QueryError
from rlj_om.maintenance import convert as converting
from rlj_om.maintenance import drop as dropping
from rlj_om.maintenance import ownership
from rlj_om.maintenance import status as describing
from rlj_om.maintenance.checking import check as checking
from rlj_om.maintenance.migrating import migrate as migrating
from rlj_om.maintenance.migrating import rewrite as rewriting
from rlj_om.maintenance.migrating.pending import pending
from rlj_om.maintenance.migrating.rewrite import IfUnsure
from rlj_om.maintenance.status import TableStatus
from rlj_om.maintenance.steps.jobs import Problem, Progress
from rlj_om.maintenance.steps.row_transforms import RowFunction
from rlj_om.schema import tenants
from rlj_om.schema.records.record import Backend, TableRecord
from rlj_om.schema.tables.table import Table
from rlj_om.transactions.block import current
from rlj_om.wire.drivers import arun, run
from rlj_om.wire.effects import Op
from rlj_om.write import expiry


def refuse_in_transaction(call: str) -> None:
    """Raise QueryError if a transaction is open, for a job whose changes to rows a rollback would leave in place."""
    if current():
        raise QueryError(
            f"{call}() cannot be part of a transaction, which could not undo it. Call it outside the block."
        )


def _migrate(models: tuple[type[Any], ...], drop: bool, dry_run: bool, progress: Progress | None) -> Op[list[str]]:
    chosen_tenant = current_tenant()

    def job(catalog: Catalog, table: Table, report: Progress | None) -> Op[list[str]]:
        if not (yield from ownership.may_migrate(catalog, table, chosen_tenant, drop)):
            return []
        if dry_run:
            return (yield from pending(catalog, table, drop))
        steps = yield from migrating.migrate(catalog, table, drop, report)
        if catalog.tenant == chosen_tenant:  # of a tenant that was only found, the record must not repeat a guess
            yield from _note_tenant(catalog, table)
        return steps

    done = yield from each_table(models, job, progress)
    return [tenants.labelled(tenant, step) for tenant, steps in done for step in steps]


def _note_tenant(catalog: Catalog, table: Table) -> Op[None]:
    """Store in the table's record whose table it is, since keys do not tell a tenant from a global key prefix."""
    while (store := (yield from catalog.load(table.prefix))) and store.record.tenant != catalog.tenant:
        yield from catalog.change_record(store, tenant=catalog.tenant)


def _check(models: tuple[type[Any], ...], repair: bool, progress: Progress | None) -> Op[list[Problem]]:
    chosen_tenant = current_tenant()

    def job(catalog: Catalog, table: Table, report: Progress | None) -> Op[list[Problem]]:
        def is_harmless(record: TableRecord, table: Table) -> bool:
            return not repair and ownership.fills_no_rows(record, table)

        yield from ownership.refuse_unless(is_harmless, catalog, table, chosen_tenant)
        return (yield from checking.check(catalog, table, repair, report))

    return [problem for _, problems in (yield from each_table(models, job, progress)) for problem in problems]


def _convert(backend: Backend, models: tuple[type[Any], ...], progress: Progress | None) -> Op[int]:
    if backend not in get_args(Backend):
        raise QueryError(f"convert() takes the backend first, 'search' or 'buckets', not {backend!r}.")
    chosen_tenant = current_tenant()

    def job(catalog: Catalog, table: Table, report: Progress | None) -> Op[int]:
        yield from ownership.refuse_unless(lambda record, _: record.backend == backend, catalog, table, chosen_tenant)
        return (yield from converting.convert(catalog, table, backend, report))

    return sum(count for _, count in (yield from each_table(models, job, progress)))


def _rewrite(
    model: type[Any],
    function: RowFunction,
    name: str | None,
    if_unsure: IfUnsure,
    drop: bool,
    progress: Progress | None,
) -> Op[int]:
    """Check the arguments of `rewrite` or `arewrite`, and return the operation that rewrites the table."""
    refuse_in_transaction("rewrite")
    table = table_of(model)
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise QueryError("rewrite() takes a model, and a plain function from a stored row's dict to the new one.")
    if name is not None and not (isinstance(name, str) and name and name.isprintable()):
        raise QueryError(f"The name of a rewrite must be some printable text, not {name!r}.")
    if if_unsure not in get_args(IfUnsure):
        raise QueryError(f"if_unsure is 'refuse', 'apply' or 'skip', not {if_unsure!r}.")
    return rewriting.rewrite(catalog_of(table), table, function, drop, progress, name, if_unsure)


def _drop(models: tuple[type[Any], ...], progress: Progress | None) -> Op[None]:
    refuse_in_transaction("drop")
    if not models:
        raise QueryError("drop() takes the models whose tables are to be removed.")
    tables = tables_of(models)
    for catalog in dict.fromkeys(map(catalog_of, tables)):
        yield from dropping.drop(catalog, [table for table in tables if catalog_of(table) is catalog], progress)


def _sweep(models: tuple[type[Any], ...]) -> Op[int]:
    chosen_tenant = current_tenant()

    def job(catalog: Catalog, table: Table, _: Progress | None) -> Op[int]:
        yield from ownership.refuse_unless(ownership.fills_no_rows, catalog, table, chosen_tenant)
        return (yield from expiry.sweep_table(catalog, table))

    return sum(count for _, count in (yield from each_table(models, job)))


def _status(models: tuple[type[Any], ...]) -> Op[list[TableStatus]]:
    described = yield from each_table(models, lambda catalog, table, _: describing.status(catalog, table))
    return [found for _, found in described]


def _all_tenants(models: tuple[type[Any], ...]) -> Op[list[str]]:
    return list((yield from for_tenant("", tenants_tables, tables_of(models))))


def all_tenants(*models: type[Any]) -> list[str]:
    """List the tenants that have a table of these models, or of any model. It walks all of the server's keys."""
    return run(_all_tenants(models))


async def aall_tenants(*models: type[Any]) -> list[str]:
    """Do as `all_tenants` does, without blocking the event loop."""
    return await arun(_all_tenants(models))


def stored_models(*models: type[Any]) -> list[Any]:
    """List those of these models, or of all, that `migrate` and `dump` take when they are given none.

    Unlike `all_models`, it asks the server, and so has a base class that has been used as a table itself.
    """
    return [table.model for table in run(stored_tables(models))]


async def astored_models(*models: type[Any]) -> list[Any]:
    """Do as `stored_models` does, without blocking the event loop."""
    return [table.model for table in await arun(stored_tables(models))]


def migrate(
    *models: type[Any], drop: bool = False, dry_run: bool = False, progress: Progress | None = None
) -> list[str]:
    """Bring live tables up to date with their models. Return the steps, in words.

    `drop` says that no program with an older model is running. Only then is an index or a constraint that a model
    lacks removed, or a change made that would break such a program. `dry_run` names those changes.
    If stored rows break a new constraint, it is not added, and IntegrityError lists them in `problems`.
    `progress(what, rows)` is called as the work goes on.
    """
    return run(_migrate(models, drop, dry_run, progress))


async def amigrate(
    *models: type[Any], drop: bool = False, dry_run: bool = False, progress: Progress | None = None
) -> list[str]:
    """Do as `migrate` does, without blocking the event loop."""
    return await arun(_migrate(models, drop, dry_run, progress))


def check(*models: type[Any], repair: bool = False, progress: Progress | None = None) -> list[Problem]:
    """List every disagreement between rows, indexes and constraints.

    With `repair`, it mends the indexes. It never deletes a row.
    """
    return run(_check(models, repair, progress))


async def acheck(*models: type[Any], repair: bool = False, progress: Progress | None = None) -> list[Problem]:
    """Do as `check` does, without blocking the event loop."""
    return await arun(_check(models, repair, progress))


def convert(backend: Backend, *models: type[Any], progress: Progress | None = None) -> int:
    """Move tables to a backend, and return the number of rows moved. A table can be read meanwhile, not written."""
    return run(_convert(backend, models, progress))


async def aconvert(backend: Backend, *models: type[Any], progress: Progress | None = None) -> int:
    """Do as `convert` does, without blocking the event loop."""
    return await arun(_convert(backend, models, progress))


def rewrite(
    model: type[Any],
    function: RowFunction,
    *,
    name: str | None = None,
    if_unsure: IfUnsure = "refuse",
    drop: bool = False,
    progress: Progress | None = None,
) -> int:
    """Replace each stored row, as a dict, with what `function` returns, then migrate. Return the number of rows.

    The table stays in use. If it is stopped, the next call goes on from there, and no row is done twice.
    The table remembers a finished rewrite by its `name`, which defaults to one made from the function and its code.
    A second call with that name does nothing, and returns 0. So does a call for a tenant that is newer than it.
    `if_unsure` says what to do for a tenant whose rows may be older or newer, as if it came in the middle of a loop.
    With "skip", a restored tenant is also spared a rewrite that it has missed.
    """
    return run(_rewrite(model, function, name, if_unsure, drop, progress))


async def arewrite(
    model: type[Any],
    function: RowFunction,
    *,
    name: str | None = None,
    if_unsure: IfUnsure = "refuse",
    drop: bool = False,
    progress: Progress | None = None,
) -> int:
    """Do as `rewrite` does, without blocking the event loop."""
    return await arun(_rewrite(model, function, name, if_unsure, drop, progress))


def drop(*models: type[Any], progress: Progress | None = None) -> None:
    """Remove tables, with their rows and all their keys. A parent needs its children dropped with it, or empty."""
    run(_drop(models, progress))


async def adrop(*models: type[Any], progress: Progress | None = None) -> None:
    """Do as `drop` does, without blocking the event loop."""
    await arun(_drop(models, progress))


def status(*models: type[Any]) -> list[TableStatus]:
    """Describe each table's backend, size and indexes, and what `migrate` would do. This sets up no table."""
    return run(_status(models))


async def astatus(*models: type[Any]) -> list[TableStatus]:
    """Do as `status` does, without blocking the event loop."""
    return await arun(_status(models))


def sweep(*models: type[Any]) -> int:
    """Free the memory of expired rows now, as reads and writes do little by little. Return the number of rows."""
    return run(_sweep(models))


async def asweep(*models: type[Any]) -> int:
    """Do as `sweep` does, without blocking the event loop."""
    return await arun(_sweep(models))
