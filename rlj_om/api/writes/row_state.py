"""Tells whether a model stands for a stored row, or for one that is yet to be inserted."""

from typing import Any

from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import read_or_none, value_reader
from rlj_om.transactions.block import current
from rlj_om.write.origins import origin_of


def is_new(row: Any) -> bool:
    """Say whether the model was never read or saved, or has been given another key since. A deleted one is not new."""
    if _is_written_in_block(row):
        return row.pk is None
    return not hasattr(row, "_origin") or has_changed_key(row)


def is_stored(row: Any) -> bool:
    """Say whether the model was read or saved under the key that it has now, and not deleted since."""
    return (bool(origin_of(row)) or _is_written_in_block(row)) and not has_changed_key(row)


def has_changed_key(row: Any) -> bool:
    """Say whether the model's key differs from the one under which it was read or saved, as a clone's does."""
    origin, table = origin_of(row), row.__table__
    if row.pk is None:
        return bool(origin) or _is_written_in_block(row)
    former = read_or_none(value_reader(table.shape.key), Doc(origin).data) if origin else None
    return former is not None and former != read_or_none(table.source.key.kind.plain, row.pk)


def _is_written_in_block(row: Any) -> bool:
    block = current()
    return block is not None and block.has_written(row)
