"""`rlj export`."""

import codecs
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from rlj_om.api.expressions import table_of
from rlj_om.cli import cells, spreadsheets
from rlj_om.cli.failures import Failure
from rlj_om.cli.progress import Report
from rlj_om.schema.document import loads
from rlj_om.schema.table import Table

_BATCH = 1000


def export(model: Any, file: str, form: str, bom: bool, report: Report) -> int:
    table, rows, count = table_of(model), model.find().stream(), 0
    header, line = _csv(table) if form == "csv" else (b"", lambda text: text + b"\n")
    batch = list(islice(rows, _BATCH))  # so a read that fails prints no header
    with _replacing(file) as output:
        output.write(codecs.BOM_UTF8 + header if bom and header else header)
        while batch:
            # The form of `buckets` holds every value exactly.
            output.write(b"".join([line(doc.text) for doc in table.codec.encode(batch, "buckets")]))
            count += len(batch)
            report(f"Exporting {table.name}", count)
            batch = list(islice(rows, _BATCH))
    return count


def _csv(table: Table) -> tuple[bytes, Callable[[bytes], bytes]]:
    writers = {field.name: field.write for field in cells.fields_of(table)}
    known = {*writers, *table.model.model_computed_fields}

    def line(text: bytes) -> bytes:
        data = loads(text)
        if not data.keys() <= known:
            extra = ", ".join(sorted(data.keys() - known))
            raise Failure(f"A row of {table.name} has fields that CSV has no column for ({extra}). Use --format jsonl.")
        return spreadsheets.line([write(data.get(name)) for name, write in writers.items()]).encode()

    return spreadsheets.line(writers).encode(), line


@contextmanager
def _replacing(file: str) -> Iterator[BinaryIO]:
    """An export that fails leaves no half of a file, and does not spoil an earlier one."""
    if file == "-":
        yield sys.stdout.buffer
        return
    if os.path.exists(file) and not os.path.isfile(file):  # a pipe or a device
        with open(file, "wb") as output:
            yield output
        return
    target = Path(file).resolve()
    if not target.parent.is_dir():
        raise Failure(f"There is no folder {target.parent}.")
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        with draft.open("xb") as output:
            if target.exists():
                shutil.copymode(target, draft)
            yield output
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
