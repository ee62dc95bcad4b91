"""Loading a file: check every row and set it aside on disk, then write what was set aside."""

import io
import os
import re
import shutil
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from typing import Any, BinaryIO

import msgspec
import pydantic

from rlj_om.api.expressions.sources import table_of
from rlj_om.api.writes import saving
from rlj_om.api.writes.changes import Lifetimes
from rlj_om.bulk import deadlines, records
from rlj_om.bulk.constraints import FileConstraints
from rlj_om.bulk.errors import BadFile, FileError
from rlj_om.bulk.numbering import AutomaticKeys
from rlj_om.bulk.progress import ProgressReporter, ignore_progress
from rlj_om.bulk.values.conventions import LoadOptions
from rlj_om.catalog.scans import rows_that_fit
from rlj_om.compat import core_schemas
from rlj_om.errors import RljError, StorageError
from rlj_om.schema.evolution.field_expiry import why_field_cannot_expire
from rlj_om.schema.records.document import Doc, page_of
from rlj_om.schema.tables.table import Table
from rlj_om.scratch_file import temporary_database
from rlj_om.wire.drivers import run
from rlj_om.write.intents import before_save

_BATCH = 4000
_BATCH_BYTES = 4_000_000

_Expiring = dict[int, dict[str, int]]  # by line, as `deadlines.parse` gives them


def load(
    model: type[Any],
    file: str | os.PathLike[str] | BinaryIO,
    options: LoadOptions | None = None,
    *,
    progress: ProgressReporter = ignore_progress,
) -> int:
    """Check a whole CSV, JSON Lines or Parquet file, then write its rows to the table, and return their number.

    A bad file raises FileError, and writes nothing.
    """
    table, given = table_of(model), options or LoadOptions()
    with ExitStack() as stack:
        if isinstance(file, str | os.PathLike):
            file = stack.enter_context(open(file, "rb"))
        path = name = str(getattr(file, "name", "<stdin>"))
        if not (isinstance(file, io.BufferedReader) and os.path.isfile(name)):  # it may be readable only once
            path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "input")
            with open(path, "wb") as copy:
                shutil.copyfileobj(file, copy)
        scratch = stack.enter_context(closing(temporary_database(kilobytes=2000)))
        try:
            rows = records.reader(table, path, given)
            constraints, automatic_keys = FileConstraints(table, scratch), AutomaticKeys(table)
            count = _check(table, rows, constraints, automatic_keys, scratch, progress)
        except BadFile as error:
            raise FileError(f"{name}{error.place}: {error} Nothing was written.") from None
        except sqlite3.OperationalError as error:
            raise FileError(f"No room to check {name} ({error}). Set TMPDIR to a larger disk.") from None
        with table.triggers.keeping_given_times():
            _write(table, constraints, automatic_keys, scratch, count, progress)
    return count


def _check(
    table: Table,
    rows: Iterable[records.Record],
    constraints: FileConstraints,
    automatic_keys: AutomaticKeys,
    scratch: sqlite3.Connection,
    report: ProgressReporter,
) -> int:
    """Validate every row of the file, set the rows aside in `scratch` in batches, and return their number."""
    scratch.execute("create table batches (lines, deadlines, unstamped, page)")
    validator = core_schemas.document_validator(table.model, {})  # with no key named, a missing `pk` is made
    source, count = iter(rows), 0
    size = 20  # the first batch is small, and shows how large the rows are
    while batch := list(islice(source, size)):
        lines = [line for line, _ in batch]
        expiring = {line: record.pop(deadlines.COLUMN) for line, record in batch if deadlines.COLUMN in record}
        _check_field_deadlines(table, expiring)
        try:
            models = validator.validate_json(msgspec.json.encode([record for _, record in batch]))
        except pydantic.ValidationError as error:
            raise _first_fault(error, lines) from None
        automatic_keys.assign_placeholders(models)
        without_timestamps = _lines_without_timestamps(table, lines, models)
        docs = _documents(table, lines, models)
        page = page_of(docs)
        if table.triggers.before_save:  # what is set aside is the row before it, since writing runs it again
            models = list(map(partial(_as_saved, table), lines, models))
            docs = _documents(table, lines, models)
        constraints.add(lines, models, docs)
        packed = map(msgspec.msgpack.encode, (lines, expiring, without_timestamps))
        scratch.execute("insert into batches values (?, ?, ?, ?)", (*packed, page))
        count += len(batch)
        size = rows_that_fit(len(batch), len(page), _BATCH, _BATCH_BYTES)
        report(f"Checking {table.name}", count)
    constraints.finish()
    return count


def _check_field_deadlines(table: Table, expiring: _Expiring) -> None:
    """Raise BadFile if a line gives a deadline to a field that cannot expire."""
    for line, times in expiring.items():
        for name in times.keys() - {deadlines.ROW}:
            if reason := why_field_cannot_expire(table, name):
                raise BadFile(f"{table.name}.{name} cannot expire: {reason}", line, deadlines.COLUMN)


def _first_fault(error: pydantic.ValidationError, lines: list[int]) -> BadFile:
    """Return the first fault that pydantic found in a batch, with its line and column."""
    first = error.errors(include_url=False)[0]
    if not first["loc"]:  # too deep for pydantic's parser
        return BadFile(f"{first['msg']}, here or in the next {len(lines) - 1} rows.", lines[0])
    row, *path = first["loc"]
    cause = "It is empty, and needs a value" if first["type"] == "missing" else first["msg"]
    return BadFile(f"{cause}.", lines[int(row)], ".".join(map(str, path)))


def _lines_without_timestamps(table: Table, lines: list[int], models: list[Any]) -> dict[str, list[int]]:
    """Return, for each automatic timestamp field, the lines that give it no value.

    A row that is set aside has a value for every field, so this could not be seen later.
    """
    return {
        name: [line for line, model in zip(lines, models, strict=True) if name not in model.model_fields_set]
        for name in (*table.triggers.at_insert, *table.triggers.at_write)
    }


def _as_saved(table: Table, line: int, model: Any) -> Any:
    """Return the row as the model's `before_save` hook leaves it, or raise BadFile if the hook refuses it."""
    try:
        return before_save(table, [model])[0]
    except ValueError as error:
        raise BadFile(f"{str(error).rstrip('.')}.", line) from None


def _documents(table: Table, lines: list[int], models: list[Any]) -> list[Doc]:
    """Encode the rows for storage, or raise BadFile at the first line with a value that `add` would refuse."""
    codec = table.codec
    try:
        return codec.encode(codec.check(list(map(codec.values, models))), "exact")
    except StorageError as error:
        if len(models) > 1:  # encode them singly, to find the line
            for line, model in zip(lines, models, strict=True):
                _documents(table, [line], [model])
        raise BadFile(f"{str(error).rstrip('.')}.", lines[0]) from None


def _write(
    table: Table,
    constraints: FileConstraints,
    automatic_keys: AutomaticKeys,
    scratch: sqlite3.Connection,
    total: int,
    report: ProgressReporter,
) -> None:
    """Write the rows that were set aside. An error or an interrupt says how many had been written."""

    def batches(
        only_with_forward_references: bool,
    ) -> Iterator[tuple[dict[int, Any], _Expiring, list[tuple[int, str]]]]:
        """Yield each batch's rows and deadlines by line, and its references to rows later in the file."""
        for *packed, page in scratch.execute("select lines, deadlines, unstamped, page from batches order by rowid"):
            lines, expiring, without_timestamps = map(msgspec.msgpack.decode, packed)
            forward_references = constraints.forward_references(lines[0], lines[-1])
            if forward_references or not only_with_forward_references:
                # A field that is not in `model_fields_set` gets its automatic timestamp when the row is written.
                rows = dict(zip(lines, automatic_keys.assign_real_keys(table.codec.parse(page, "exact")), strict=True))
                for name, without_value in without_timestamps.items():
                    for line in without_value:
                        rows[line].model_fields_set.discard(name)
                yield rows, expiring, forward_references

    count, missing_parents_note = 0, ""
    try:
        for rows, expiring, forward_references in batches(only_with_forward_references=False):
            # A row whose parent comes later has none, or is its own, until every row is there.
            for line, field in forward_references:
                rows[line].__dict__.update(_stand_in_for_parent(table, rows[line], field.split(", ")))
                missing_parents_note = f" Some may lack their {field}, until the file is loaded again."
            _save(table, rows, expiring)
            count += len(rows)
            report(f"Writing {table.name}", count, total)
        for rows, expiring, forward_references in batches(only_with_forward_references=True):
            _save(table, {line: rows[line] for line, _ in forward_references}, expiring)
    except RljError as error:
        cause = re.sub(r"(?<=\.) [^.]*written[^.]*\.$", "", str(error))  # `add` ends with a count of its own batch
        error.args = (f"{cause} {_rows_written_message(count + len(error.written), total)}{missing_parents_note}",)
        raise
    except KeyboardInterrupt:
        raise KeyboardInterrupt(_rows_written_message(count, total) + missing_parents_note) from None


def _stand_in_for_parent(table: Table, row: Any, fields: list[str]) -> dict[str, Any]:
    """Return the values by which a foreign key of these fields refers to no row or, failing that, to its own."""
    nullable = [name for name in fields if table.source.column(name).nullable and name not in table.key.names]
    own_key = [getattr(row, name) for name in table.key.names]
    return dict.fromkeys(nullable) if nullable else dict(zip(fields, own_key, strict=True))


def _save(table: Table, rows: dict[int, Any], expiring: _Expiring) -> None:
    """Write a batch of rows with what is left of their times to live. A row that has expired is skipped."""
    model: Any = table.model
    if not expiring:
        model.add(iter(rows.values()))  # a list would be validated once more
        return
    now = run(deadlines.now(table))
    alive, lifetimes = [], []
    for line, row in rows.items():
        ttls = {name: (deadline - now) / 1000 for name, deadline in expiring.get(line, {}).items()}
        ttl = ttls.pop(deadlines.ROW, None)
        if ttl is not None and ttl <= 0:
            continue
        # A field that has expired takes its default. Writing to `__dict__` skips validation.
        for name in [name for name, seconds in ttls.items() if seconds <= 0]:
            row.__dict__[name] = model.model_fields[name].get_default(call_default_factory=True)
            del ttls[name]
        alive.append(row)
        lifetimes.append(Lifetimes(ttl, ttls))
    run(saving.add_expiring(table, alive, lifetimes))


def _rows_written_message(count: int, total: int) -> str:
    return f"At least {min(count, total):,} of {total:,} rows were written."
