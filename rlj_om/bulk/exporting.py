"""Exporting a table as a file that `load` reads back the same."""

import codecs
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, BinaryIO, get_args

from rlj_om.api.expressions.sources import table_of
from rlj_om.bulk import deadlines, parquet_writing
from rlj_om.bulk.errors import FileError
from rlj_om.bulk.files import atomic_output
from rlj_om.bulk.progress import ProgressReporter, ignore_progress
from rlj_om.bulk.values import cells, spreadsheets
from rlj_om.bulk.values.conventions import Format
from rlj_om.schema.records.document import dumps, loads
from rlj_om.schema.tables.table import Table
from rlj_om.schema.values import kinds
from rlj_om.wire.drivers import run

_BATCH = 1000
_FORMATS_BY_SUFFIX = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".parquet": "parquet"}

Batch = tuple[list[Any], list[bytes], list[str]]  # rows, with the document and the deadline of each
Write = Callable[[bytes], object]


def export(
    model: type[Any],
    file: str | os.PathLike[str] | BinaryIO,
    *,
    format: Format | None = None,
    bom: bool = False,
    progress: ProgressReporter = ignore_progress,
) -> int:
    """Write a table's rows, from one instant, to a path or a binary file, and return their number.

    Without `format`, a path that ends in .jsonl, .ndjson or .json gets JSON Lines, one that ends in .parquet gets
    Parquet, and any other file gets CSV. `bom` starts a CSV file with a byte-order mark.
    `progress` is called with a description and the rows so far.
    """
    table, count = table_of(model), 0
    if format not in (None, *get_args(Format)):
        raise FileError(f"The format is 'csv', 'jsonl' or 'parquet', not {format!r}.")
    suffix = os.path.splitext(file)[1].lower() if isinstance(file, str | os.PathLike) else ""
    chosen = format or _FORMATS_BY_SUFFIX.get(suffix, "csv")

    def batches() -> Iterator[Batch]:
        nonlocal count
        rows, documents = model.find().stream(), _documents(table)
        while batch := list(islice(rows, _BATCH)):
            yield batch, documents(batch), run(deadlines.of_rows(table, batch))
            count += len(batch)
            progress(f"Exporting {table.name}", count)

    with atomic_output(file) as output:
        if chosen == "parquet":
            parquet_writing.write(table, batches(), output)
        elif chosen == "jsonl":
            _write_json_lines(batches(), output.write)
        else:
            _write_csv(table, batches(), bom, output.write)
    return count


def _documents(table: Table) -> Callable[[list[Any]], list[bytes]]:
    """Return a function that encodes rows as JSON, with a label on any base64 that could be taken for hex."""
    binary = {column.names[0] for column in table.columns if column.kind is kinds.BYTES}
    fields = [field for field in cells.fields_of(table) if field.name in binary]

    def marked(text: bytes) -> bytes:
        data = loads(text)
        return dumps(data | {field.name: field.marked(data[field.name]) for field in fields if field.name in data})

    def documents(rows: list[Any]) -> list[bytes]:
        texts = table.codec.exact_documents(rows)
        return list(map(marked, texts)) if fields else texts

    return documents


def _write_json_lines(batches: Iterator[Batch], write: Write) -> None:
    """Write each row as a line of JSON, with its deadlines if it has any."""
    for _, texts, deadline_cells in batches:
        lines = [
            dumps(loads(text) | {deadlines.COLUMN: deadline}) if deadline else text
            for text, deadline in zip(texts, deadline_cells, strict=True)
        ]
        write(b"\n".join(lines) + b"\n")


def _write_csv(table: Table, batches: Iterator[Batch], bom: bool, write: Write) -> None:
    """Write a header and then the rows, as CSV.

    The rows wait on disk, since the header has a column for deadlines only if some row has one.
    """
    writers = {field.name: field.write for field in cells.fields_of(table)}
    known = {*writers, *table.model.model_computed_fields}

    def line(text: bytes) -> str:
        data = loads(text)
        if not data.keys() <= known:
            extra = ", ".join(sorted(data.keys() - known))
            raise FileError(
                f"A row of {table.name} has fields that CSV has no column for ({extra}). Use --format jsonl."
            )
        return spreadsheets.line([written(data.get(name)) for name, written in writers.items()])

    with tempfile.TemporaryFile() as waiting:
        batch_count, has_deadlines = 0, False
        for _, texts, deadline_cells in batches:
            pickle.dump((list(map(line, texts)), deadline_cells), waiting)
            batch_count += 1
            has_deadlines = has_deadlines or any(deadline_cells)
        header = [*writers, deadlines.COLUMN] if has_deadlines else list(writers)
        if bom:
            write(codecs.BOM_UTF8)
        write(spreadsheets.line(header).encode())
        waiting.seek(0)
        for _ in range(batch_count):
            lines, deadline_cells = pickle.load(waiting)
            if has_deadlines:  # the new cell goes before the line break
                lines = [f"{text[:-1]},{deadline}\n" for text, deadline in zip(lines, deadline_cells, strict=True)]
            write("".join(lines).encode())
