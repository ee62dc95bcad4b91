"""`dump` and `restore`. Given no models, they take all that have `index=True`."""

import os
import tempfile
from contextlib import ExitStack
from typing import Any, BinaryIO

from rlj_om.api.connection import shared_catalog
from rlj_om.api.coverage import tables_of
from rlj_om.bulk.dump_file import DumpReader, DumpWriter
from rlj_om.bulk.files import replacing
from rlj_om.errors import QueryError, SchemaError
from rlj_om.maintenance import dump as dumping
from rlj_om.maintenance import restore as restoring
from rlj_om.maintenance.jobs import Progress
from rlj_om.schema.record import TableRecord
from rlj_om.schema.table import Table
from rlj_om.wire.drivers import arun, run
from rlj_om.wire.effects import Compute, Op

File = str | os.PathLike[str] | BinaryIO


def _tables(file: object, models: tuple[type[Any], ...]) -> list[Table]:
    if isinstance(file, type):
        raise QueryError("The file comes first, and then the models.")
    if not (tables := tables_of(models)):
        raise QueryError("There are no models. Import them first, or name them.")
    return tables


def _dump(file: File, models: tuple[type[Any], ...], progress: Progress | None) -> Op[dict[str, int]]:
    tables = _tables(file, models)
    with replacing(file) as output:
        writer = DumpWriter(output)
        totals = yield from dumping.dump(shared_catalog(tables), tables, writer, progress)
        writer.end(totals)
    return {record.model: total.rows for record, total in zip(writer.records, totals, strict=True)}


def _model_for(record: TableRecord, tables: list[Table], partial: bool) -> Table | None:
    """The one with the table's key prefix, or else with its name."""
    found = [t for t in tables if t.prefix == record.prefix][:1] or [t for t in tables if t.name == record.model]
    if len(found) > 1 or not (found or partial):
        raise SchemaError(
            f"The dump has {record.model}, from {record.prefix}*, and there {'are several' if found else 'is no'} such "
            f"model{'s' * bool(found)}. Nothing was restored. Name the models to restore."
        )
    return found[0] if found else None


def _matched(reader: DumpReader, tables: list[Table], partial: bool) -> list[restoring.Dumped]:
    exact = {record.prefix for record in reader.records}
    dumped: list[restoring.Dumped] = []
    for number, record in enumerate(reader.records):
        free = [table for table in tables if table.prefix == record.prefix or table.prefix not in exact]
        if table := _model_for(record, free, partial):
            if any(item.table is table for item in dumped):
                raise SchemaError(
                    f"The dump has several tables named {table.name}. Restore them under their own prefixes."
                )
            dumped.append(restoring.Dumped(number, record, reader.totals[number], table))
    for table in tables if partial else ():
        if all(item.table is not table for item in dumped):
            raise SchemaError(f"The dump has no {table.name}. Nothing was restored.")
    return dumped


def _restore(file: File, models: tuple[type[Any], ...], partial: bool, progress: Progress | None) -> Op[dict[str, int]]:
    tables = _tables(file, models)
    with ExitStack() as opened:
        source: Any = opened.enter_context(open(file, "rb")) if isinstance(file, str | os.PathLike) else file
        name = str(getattr(source, "name", "The file"))
        if not source.seekable():  # it is read once to verify it, and again to restore it
            pipe, source = source, opened.enter_context(tempfile.TemporaryFile())
            yield Compute(lambda: source.writelines(iter(lambda: pipe.read(2**20), b"")))
            source.seek(0)
        reader = DumpReader(source, name)
        yield from reader.verify()
        dumped = _matched(reader, tables, partial)
        catalog = shared_catalog([item.table for item in dumped] or tables)
        return (yield from restoring.restore(catalog, dumped, reader.pages, progress))


def dump(file: File, *models: type[Any], progress: Progress | None = None) -> dict[str, int]:
    """Writes the tables, from one instant, to a path or a binary file. Returns the number of rows in each."""
    return run(_dump(file, models, progress))


async def adump(file: File, *models: type[Any], progress: Progress | None = None) -> dict[str, int]:
    return await arun(_dump(file, models, progress))


def restore(file: File, *models: type[Any], partial: bool = False, progress: Progress | None = None) -> dict[str, int]:
    """Fills empty tables from a dump, and returns the number of rows in each.

    Each table in the dump needs a model. With `partial`, only these models' tables are restored.
    """
    return run(_restore(file, models, partial, progress))


async def arestore(
    file: File, *models: type[Any], partial: bool = False, progress: Progress | None = None
) -> dict[str, int]:
    return await arun(_restore(file, models, partial, progress))
