"""Prints a query's results as a table, CSV or JSON Lines."""

import base64
import re
import sys
from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal
from enum import Enum
from itertools import chain, islice
from typing import Any

import msgspec
from pydantic_core import to_jsonable_python

from rlj_om.cli.progress import counted

_json = msgspec.json.Encoder(decimal_format="number").encode
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_NUMBERS = (int, float, Decimal)
_ROWS_MEASURED = 1000  # rows that decide a table's widths
_MAX_COLUMN_WIDTH = 60  # a longer cell is shown whole, but does not widen its column

Row = tuple[Any, ...]


def show(names: list[str], rows: Iterator[Row], output_format: str) -> None:
    """Write rows to standard output as they come, in the format "table", "csv" or "jsonl"."""
    # So a query that fails prints no header.
    first = list(islice(rows, _ROWS_MEASURED if output_format == "table" else 1))
    if output_format == "table":
        lines = _table(names, first, rows)
        sys.stdout.buffer.writelines(line.encode(sys.stdout.encoding, "backslashreplace") for line in lines)
    elif output_format == "csv":
        from rlj_om.bulk.values import spreadsheets

        def cell(value: Any) -> str:
            text = "" if value is None else _text(value)
            return spreadsheets.guarded(text) if text and not isinstance(value, _NUMBERS) else text

        cells = (list(map(cell, row)) for row in chain([tuple(names)], first, rows))
        sys.stdout.buffer.writelines(spreadsheets.line(row).encode() for row in cells)
    else:
        objects = (dict(zip(names, map(_jsonable, row), strict=True)) for row in chain(first, rows))
        sys.stdout.buffer.writelines(_json(item) + b"\n" for item in objects)


def _jsonable(value: Any) -> Any:
    """Return a value in a form that JSON can hold. A secret stays masked."""
    if isinstance(value, Enum):
        return _jsonable(value.value)
    if value is None or isinstance(value, (str, *_NUMBERS)):
        return value
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return to_jsonable_python(value, bytes_mode="base64", fallback=str)


def _text(value: Any) -> str:
    """Return the text of a value for a cell. A list, a dict or a bool is written as JSON."""
    if isinstance(value, datetime):
        return str(value)
    plain = _jsonable(value)
    if isinstance(plain, str):
        return plain
    return str(plain) if type(plain) in _NUMBERS else _json(plain).decode()


def terminal_text(value: Any) -> str:
    """Return a value as text with its control characters escaped, so that stored text cannot steer the terminal."""
    return "NULL" if value is None else _CONTROL.sub(lambda found: repr(found[0])[1:-1], _text(value))


def _table(names: list[str], first: list[Row], rest: Iterator[Row]) -> Iterator[str]:
    """Yield the lines of a table. The `first` rows decide each column's width, and whether it aligns right."""
    from rich.cells import cell_len

    columns = list(zip(names, *first, strict=True))
    widths = [min(_MAX_COLUMN_WIDTH, max(cell_len(terminal_text(value)) for value in column)) for column in columns]
    numeric = [any(type(value) in _NUMBERS for value in column) for column in columns]

    def line(row: Row) -> str:
        cells = []
        for text, width, right in zip(map(terminal_text, row), widths, numeric, strict=True):
            padding = " " * (width - cell_len(text))
            cells.append(padding + text if right else text + padding)
        return "  ".join(cells).rstrip() + "\n"

    yield line(tuple(names))
    yield line(tuple("-" * width for width in widths))
    count = 0
    for row in chain(first, rest):
        count += 1
        yield line(row)
    yield f"({counted(count, 'row')})\n"
