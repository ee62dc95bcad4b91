"""Reads and writes the column of a file that says when rows expire.

A cell has the row's deadline, then `name=deadline` for each field that has one, with spaces between.
"""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from rlj_om.api.connection import with_store
from rlj_om.schema.records import document
from rlj_om.schema.tables.table import Table
from rlj_om.schema.values import kinds
from rlj_om.scripts.calls import read_server_time
from rlj_om.wire.effects import Op
from rlj_om.write import expiry
from rlj_om.write.origins import origin_of

COLUMN = document.EXPIRES
ROW = ""  # in place of a field's name


def of_rows(table: Table, rows: Sequence[Any]) -> Op[list[str]]:
    """Return the cell for each row that was read. The cell is empty if nothing in the row will expire."""
    deadlines = yield from with_store(table, lambda store: expiry.deadlines(store, rows))
    # Only the fields of a hash can expire on their own, so any other row with no deadline has an empty cell.
    return [_cell(table, row, at) if at or table.hashes else "" for row, at in zip(rows, deadlines, strict=True)]


def _cell(table: Table, row: Any, deadline: int | None) -> str:
    """Return the text that states a row's own deadline and those of its fields."""
    stored_text = origin_of(row) or b"{}"  # the document that the row was read from
    fields = document.Doc(stored_text).field_deadlines
    items = [f"{name}={_text(at)}" for name, at in fields.items() if name in table.model.model_fields]
    return " ".join([_text(deadline), *items] if deadline else items)


def _text(milliseconds: int) -> str:
    return (kinds.EPOCH + timedelta(milliseconds=milliseconds)).isoformat()


def parse(text: Any) -> dict[str, int]:
    """Return a cell's deadlines in Unix milliseconds, by field name. The row's own is under `ROW`."""
    try:
        own, *fields = re.split(r"(?:^|\s+)(\w+)=", text.strip())
        times = ({ROW: own} if own or not fields else {}) | dict(zip(fields[::2], fields[1::2], strict=True))
        return {
            name: (datetime.fromisoformat(time) - kinds.EPOCH) // timedelta(milliseconds=1)
            for name, time in times.items()
        }
    except (ValueError, TypeError, AttributeError):
        raise ValueError("A deadline is a time with its offset, as in 2026-03-04T15:30:00Z.") from None


def now(table: Table) -> Op[int]:
    """Return the time by the clock of the table's server, in Unix milliseconds."""
    return with_store(table, lambda store: read_server_time(store.server, store.home_prefix))
