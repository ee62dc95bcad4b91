"""The public calls that back tables up to a file and restore them.

Given no models, they take every model. Outside a tenant's block, they take every tenant.
"""

import logging
import os
import tempfile
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from functools import partial as with_arguments
from typing import Any, BinaryIO

from rlj_om.api import coverage
from rlj_om.api.connection import shared_catalog
from rlj_om.api.coverage import Models, for_tenant, progress_for
from rlj_om.api.maintenance import refuse_in_transaction
from rlj_om.bulk import matching
from rlj_om.bulk.dump_file import DumpReader, Section, SectionWriter
from rlj_om.bulk.files import atomic_output
from rlj_om.catalog import inventory
from rlj_om.catalog.scans import unless_refused
from rlj_om.errors import QueryError, SchemaError, ServerError, UnreachableError
from rlj_om.maintenance.backup import dump as dumping
from rlj_om.maintenance.backup import missed_rewrites, renamings, restore_marks
from rlj_om.maintenance.backup.restore import Restore
from rlj_om.maintenance.steps.jobs import Progress
from rlj_om.maintenance.steps.violations import constraint_error
from rlj_om.schema import tenants
from rlj_om.schema.tables.table import Table
from rlj_om.wire.drivers import arun, run
from rlj_om.wire.effects import Compute, Op

File = str | os.PathLike[str] | BinaryIO

log = logging.getLogger("rlj_om.backups")


class RowCounts(dict[str, int]):
    """The number of rows that were dumped or restored, by the model's name, of all tenants together.

    `by_tenant` has the same for each tenant, with "" for no tenant. After a dump, `left_out` has the key prefixes of
    the server's other tables; it is None if the server would not list them. After a restore, `needs_migration` says
    whether a model differs from its table, or a table has missed a rewrite. `missed_rewrites` names those rewrites, by
    the table's key prefix.
    """

    def __init__(self) -> None:
        super().__init__()
        self.by_tenant: dict[str, dict[str, int]] = {}
        self.left_out: list[str] | None = []
        self.needs_migration = False
        self.missed_rewrites: dict[str, list[str]] = {}

    def _add(self, tenant: str, names: Iterable[str], counts: Iterable[int]) -> None:
        """Add one tenant's row counts, which come in the order of the models' names."""
        own = self.by_tenant.setdefault(tenant, {})
        for name, count in zip(names, counts, strict=True):
            self[name] = self.get(name, 0) + count
            own[name] = own.get(name, 0) + count


def _tables(file: object, models: Models) -> list[Table]:
    """Return the models' tables, and refuse a call that has no models or has one in the file's place."""
    if isinstance(file, type):
        raise QueryError("The file comes first, and then the models.")
    if not (tables := coverage.tables_of(models)):
        raise QueryError("There are no models. Import them first, or name them.")
    return tables


def _dump(file: File, models: Models, progress: Progress | None) -> Op[RowCounts]:
    """Write one section for each tenant, and warn of the server's tables that the dump lacks."""
    known, counts, dumped = _tables(file, models), RowCounts(), set[str]()
    covered = yield from coverage.covered_tables(models)
    # A base that has no table may be in any database.
    known = list({table: None for tables in covered.values() for table in tables}) or known
    shared_catalog(known)  # it refuses tables in several databases, before the file is opened

    def dump_section(writer: SectionWriter, tables: list[Table], report: Progress | None) -> Op[None]:
        totals = yield from dumping.dump(shared_catalog(known), tables, writer, report)
        writer.end(totals)
        counts._add(writer.tenant, (record.model for record in writer.records), (total.rows for total in totals))
        dumped.update(record.prefix for record in writer.records)

    # A dump has secrets in the clear, so a new file is for its owner alone.
    with atomic_output(file, mode=0o600) as output:
        for number, (tenant, tables) in enumerate(covered.items(), start=1):
            writer = SectionWriter(output, tenant, following=len(covered) - number)
            yield from for_tenant(tenant, dump_section, writer, tables, progress_for(tenant, progress))
        counts.left_out = yield from unless_refused(_other_tables(known, dumped))  # None if it may not list keys
    if counts.left_out is None:
        log.warning("The server would not list its tables, so it may have some that the dump lacks.")
    elif counts.left_out:
        log.warning("The dump lacks these tables of the server: %s.", coverage.abbreviated_list(counts.left_out))
    return counts


def _other_tables(known: Sequence[Table], dumped: Collection[str]) -> Op[list[str]]:
    """Return the key prefixes of the tables that were not dumped, in this tenant or else the whole server."""
    server = shared_catalog(known).server
    prefixes = yield from inventory.table_prefixes(server, [table.prefix for table in known], tenants.prefixed(""))
    others = [prefix for prefix in prefixes if prefix not in dumped]
    entries = yield from unless_refused(inventory.read_owners(server, others))
    return others if entries is None else sorted(entry.prefix for entry in entries)


def _restore(
    file: File, models: Models, partial: bool, progress: Progress | None, removed: Collection[str] = ()
) -> Op[RowCounts]:
    """Verify the whole dump, match its tables to tenants and models, and then restore them."""
    refuse_in_transaction("restore")
    tables = _tables(file, models)
    renamings.require_list(removed)
    with ExitStack() as opened:
        source: Any = opened.enter_context(open(file, "rb")) if isinstance(file, str | os.PathLike) else file
        name = str(getattr(source, "name", "The file"))
        if not source.seekable():  # it is read once to verify it, and again to restore it
            pipe, source = source, opened.enter_context(tempfile.TemporaryFile())
            yield Compute(lambda: source.writelines(iter(lambda: pipe.read(2**20), b"")))
            source.seek(0)
        reader = DumpReader(source, name)
        yield from reader.verify()

        def prepare(section: Section, report: Progress | None) -> Op[Restore | None]:
            """Return the job that restores one tenant's section, or None if none of its tables is wanted."""
            if not (dumped := matching.with_models(section, tables, partial)):
                return None
            for item in dumped:
                if item.totals.rows:
                    renamings.refuse_for_dump(item.table, item.record, removed)
            catalog = shared_catalog(item.table for item in dumped)
            job = Restore(catalog, dumped, with_arguments(reader.pages, section), report)
            # Nothing is written until every tenant is known to be clear. The first job checks that as it begins.
            if jobs:
                yield from catalog.with_retries(job.plan)
            return job

        if partial and models:
            matching.refuse_absent(reader.sections, tables)
        jobs: dict[str, Restore] = {}
        for tenant, section in matching.destinations(reader.sections).items():
            if job := (yield from for_tenant(tenant, prepare, section, progress_for(tenant, progress))):
                jobs[tenant] = job
        in_dump = (record for section in reader.sections for record in section.records)
        yield from missed_rewrites.tell_jobs(jobs.values(), in_dump)
        return (yield from _run_restores(jobs))


def _run_restores(jobs: dict[str, Restore]) -> Op[RowCounts]:
    """Run each tenant's restore. If the server or a model refuses one, remove the half-filled tables."""
    counts = RowCounts()
    try:
        # Setting up a table may walk all of the server's keys, so every table is set up before any has rows.
        for tenant, job in jobs.items():
            yield from for_tenant(tenant, job.begin)
        for tenant, job in jobs.items():
            counts._add(tenant, (item.table.name for item in job.dumped), (yield from for_tenant(tenant, job.run)))
            counts.missed_rewrites |= yield from for_tenant(tenant, job.overdue_rewrites)
            is_known = counts.needs_migration or bool(counts.missed_rewrites)
            counts.needs_migration = is_known or (yield from for_tenant(tenant, job.needs_migration))
    except UnreachableError:  # nothing can be removed now, and running the restore again goes on from here
        raise
    except (SchemaError, ServerError):  # such as a full server
        for tenant, job in jobs.items():
            yield from for_tenant(tenant, job.abandon)
        raise
    # This comes last, so that a restore that is stopped can be run again even if its open tables have been written to.
    for server in {job.catalog.server for job in jobs.values()}:
        prefixes = [prefix for job in jobs.values() if job.catalog.server is server for prefix in job.prefixes]
        yield from restore_marks.clear(server, prefixes)
    log.info("Restored %d rows", sum(counts.values()))
    if problems := [problem for job in jobs.values() for problem in job.problems]:
        what = "a constraint that the dump did not vouch for. They have been restored, but it has not been added"
        raise constraint_error(problems, what, "Fix those rows, using a model that lacks it, and migrate.")
    return counts


def dump(file: File, *models: type[Any], progress: Progress | None = None) -> RowCounts:
    """Write the tables to a path or a binary file, each tenant's from one instant, and return their row counts.

    The server's other tables are named in the result's `left_out`, and in a warning to the log.
    """
    return run(_dump(file, models, progress))


async def adump(file: File, *models: type[Any], progress: Progress | None = None) -> RowCounts:
    """Write the tables to a path or a binary file, and return their row counts. This is the async form of `dump`."""
    return await arun(_dump(file, models, progress))


def restore(
    file: File,
    *models: type[Any],
    partial: bool = False,
    removed: Collection[str] = (),
    progress: Progress | None = None,
) -> RowCounts:
    """Fill empty tables from a dump, and return the number of rows in each.

    Each table in the dump needs a model. With `partial`, only these models' tables are restored.
    Each tenant goes back to its own place. In a tenant's block, only that tenant is restored.
    A model that lacks a field of the dump and has a new one may have renamed it, and is refused. `removed` names, as
    `Model.field`, the fields that were not renamed.
    """
    return run(_restore(file, models, partial, progress, removed))


async def arestore(
    file: File,
    *models: type[Any],
    partial: bool = False,
    removed: Collection[str] = (),
    progress: Progress | None = None,
) -> RowCounts:
    """Fill empty tables from a dump, and return their row counts. This is the async form of `restore`."""
    return await arun(_restore(file, models, partial, progress, removed))
