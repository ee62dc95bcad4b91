"""Decides which tables, of which tenants, a job such as `migrate` or `dump` covers, and runs it for each."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

from rlj_om.api.connection import catalog_of
from rlj_om.api.expressions.sources import table_of
from rlj_om.api.registry import every_table, is_base
from rlj_om.catalog import inventory, set_up
from rlj_om.catalog.tables import Catalog
from rlj_om.errors import RljError, SchemaError, ServerError, UnreachableError
from rlj_om.maintenance.steps.jobs import Progress
from rlj_om.schema import tenants
from rlj_om.schema.tables.table import Table
from rlj_om.wire.effects import Op, resumed_through

T = TypeVar("T")
Models = tuple[type[Any], ...]
Coverage = dict[str, list[Table]]  # by tenant; "" stands for the tables outside any tenant

_MOST_NAMED = 10  # tenants in one message

_tenants_wanted: ContextVar[bool] = ContextVar("rlj_om.tenants_wanted", default=True)


@contextmanager
def without_tenants() -> Iterator[None]:
    """Keep `migrate`, `dump` and the other jobs that cover every tenant to the tables outside any tenant.

    A `using(prefix=...)` block still chooses its own tenant.
    """
    token = _tenants_wanted.set(False)
    try:
        yield
    finally:
        _tenants_wanted.reset(token)


def covers_every_tenant() -> bool:
    """Say whether a job that starts now covers every tenant, and not just the one in force."""
    return _tenants_wanted.get() and not tenants.current.get()


def tables_of(models: Models) -> list[Table]:
    """Return the tables of these models or, given none, of every model that is defined, bases too."""
    return list(dict.fromkeys(map(table_of, models))) or _candidates(every_table())


def _candidates(tables: Sequence[Table]) -> list[Table]:
    """Leave out the classes that a job should not take unless it is asked to."""
    # A second class for a table, such as a view of some of its fields, must not undo the indexes of the main one.
    indexed = {_location(table) for table in tables if table.model.model_config.get("index")}
    tables = [table for table in tables if table.model.model_config.get("index") or _location(table) not in indexed]
    # Where every subclass names a database of its own, the base's may be a server that does not exist.
    databases = [_database(table) for table in tables if not is_base(table.model)]
    uses_default = any(database is None for database in databases)
    return [table for table in tables if uses_default or _database(table) is not None]


def _database(table: Table) -> object:
    return vars(table.meta).get("database")


def _location(table: Table) -> tuple[str, object]:
    """Return what is equal for two classes whose rows are in the same place."""
    database = _database(table)
    return table.prefixes[-1], database if isinstance(database, str) else id(database)


def stored_tables(models: Models) -> Op[list[Table]]:
    """Return the tables that a job given no models would cover, if only these models were defined."""
    tables = _candidates(tables_of(models))
    unused = []
    for table in tables:
        if is_base(table.model) and not (yield from _is_stored(table)):
            unused.append(table)
    by_tenant = (yield from tenants_tables(unused)) if covers_every_tenant() else {}
    return [table for table in tables if table not in unused or any(table in own for own in by_tenant.values())]


def covered_tables(models: Models) -> Op[Coverage]:
    """Find the tables that a job covers. Those of the tenant in force, or of no tenant, come first.

    Other tenants have only the tables that they have used. So has a base class that was not asked for by name.
    """
    candidates, own = tables_of(models), []
    for table in candidates:
        if models or not is_base(table.model) or (yield from _is_stored(table)):
            own.append(table)
    others = (yield from tenants_tables(candidates)) if covers_every_tenant() else {}
    return {tenants.current.get(): own, **others}


def _is_stored(table: Table) -> Op[bool]:
    """Ask the server whether the table has been set up, or has rows that redis-om wrote."""
    catalog = catalog_of(table)
    catalog.forget(table.prefix)
    if (yield from catalog.load(table.prefix)):
        return True
    try:
        return (yield from set_up.has_unrecorded_rows(catalog.server, table))
    except SchemaError:  # a base may name fields that only its subclasses have
        return False


def tenants_tables(tables: Sequence[Table]) -> Op[Coverage]:
    """Find the tenants that have any of these tables, in order of name, and which of the tables each has."""
    found: set[tuple[str, Table]] = set()
    for catalog in dict.fromkeys(map(catalog_of, tables)):
        try:
            found |= yield from _tenants_on(catalog, [table for table in tables if catalog_of(table) is catalog])
        except UnreachableError:
            raise
        except ServerError as refusal:
            refusal.args = (
                f"The tenants cannot be listed. {refusal} To do without that, choose one tenant with "
                "using(prefix=...) or --tenant, or none with without_tenants() or --without-tenants.",
            )
            raise
    names = sorted({tenant for tenant, _ in found})
    return {tenant: [table for table in tables if (tenant, table) in found] for tenant in names}


def _tenants_on(catalog: Catalog, tables: Sequence[Table]) -> Op[set[tuple[str, Table]]]:
    """Return a (tenant, table) pair for each tenant's copy of these tables on one server."""
    by_ending: dict[str, list[Table]] = defaultdict(list)
    for table in tables:
        by_ending[table.own_prefix.removeprefix(":")].append(table)
    prefixes = yield from inventory.table_prefixes(catalog.server, [table.own_prefix for table in tables])
    likely = [prefix for prefix in prefixes if prefix.partition(":")[2] in by_ending]
    declared = {table.prefixes[-1] for table in every_table()}
    found: set[tuple[str, Table]] = set()
    for entry in (yield from inventory.read_owners(catalog.server, likely)):
        tenant, _, ending = entry.prefix.partition(":")
        # A global key prefix looks like a tenant's. An older record does not say which it is, but a model here may.
        is_a_tenants = entry.prefix not in declared if entry.tenant is None else entry.tenant == tenant
        if is_a_tenants and tenants.is_valid(tenant):
            found.update((tenant, table) for table in by_ending[ending])
    return found


def for_tenant(tenant: str, job: Callable[..., Op[T]], *arguments: Any) -> Op[T]:
    """Run an operation as a `using(prefix=tenant)` block would. An error of the library's names the tenant."""
    if tenant == tenants.current.get():
        return (yield from job(*arguments))
    context = copy_context()
    context.run(tenants.current.set, tenant)
    try:
        return (yield from resumed_through(context.run(job, *arguments), context.run))
    except RljError as error:
        error.args = (tenants.labelled(tenant, str(error)),)
        raise


def progress_for(tenant: str, progress: Progress | None) -> Progress | None:
    """Wrap the caller's function, so that it is told the tenant and yet does not run as that tenant."""
    if progress is None or tenant == tenants.current.get():
        return progress
    context = copy_context()
    return lambda what, rows: context.run(progress, tenants.labelled(tenant, what), rows)


def each_table(
    models: Models, job: Callable[[Catalog, Table, Progress | None], Op[T]], progress: Progress | None = None
) -> Op[list[tuple[str, T]]]:
    """Run a job on each table that is covered. Return each result after its tenant, or "" for the one in force.

    An error ends the work on one tenant only. The first is raised once the other tenants have had their turn.
    """
    results: list[tuple[str, T]] = []
    failures: dict[str, RljError] = {}

    def run_on(tables: list[Table], label: str, report: Progress | None) -> Op[None]:
        for table in tables:
            results.append((label, (yield from job(catalog_of(table), table, report))))

    for tenant, tables in (yield from covered_tables(models)).items():
        label = "" if tenant == tenants.current.get() else tenant
        try:
            yield from for_tenant(tenant, run_on, tables, label, progress_for(tenant, progress))
        except UnreachableError:
            raise
        except RljError as error:
            failures[tenant] = error
    if failures:
        first, *others = failures
        if others:
            failures[first].args = (f"{failures[first]} It also failed for these tenants: {abbreviated_list(others)}.",)
        raise failures[first]
    return results


def abbreviated_list(names: Sequence[str]) -> str:
    """Join the first few names for a message, and counts the rest."""
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest:,} more" if rest > 0 else "")
