"""Writes a table as a Parquet file that loads back equal."""

import pickle
import tempfile
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, BinaryIO

from rlj_om.api.arrow_columns import ArrowColumn, list_array, require_pyarrow
from rlj_om.bulk import deadlines
from rlj_om.bulk.errors import FileError
from rlj_om.bulk.parquet_reading import HOLDS_JSON
from rlj_om.bulk.values import cells
from rlj_om.compat.core_schemas import has_serializer
from rlj_om.schema.records.document import dumps, loads
from rlj_om.schema.tables.table import Table
from rlj_om.schema.values import kinds
from rlj_om.schema.values.types import FieldType

_ROW_GROUP_BYTES = 32_000_000


def _is_simple(declared: FieldType) -> bool:
    """Say whether a type has single values that Arrow has a type for, and that no serializer gives another form."""
    return declared.kind not in (kinds.ANY, kinds.GEO) and declared.python is not None and not declared.reshaped


class _ExportedColumn:
    """A field as a column that loads back equal: of simple values, of lists of those, or else of JSON."""

    def __init__(self, field: cells.FileField, has_own_serializer: bool) -> None:
        self.name, declared = field.name, field.type
        self.is_list = declared.element is not None
        simple = declared.element or declared
        self.holds_json = has_own_serializer or declared.reshaped or not _is_simple(simple)
        self.column = ArrowColumn(simple.kind, reveals_secrets=True)

    def values(self, rows: Sequence[Any], documents: Sequence[dict[str, Any]]) -> tuple[list[Any], list[Any]]:
        """Take note of a batch, and return its values both as the models have them and as JSON has them."""
        stored = [document.get(self.name) for document in documents]
        if self.holds_json:
            return [], stored
        own = [getattr(row, self.name) for row in rows]
        self.column.observe(self._items(own))
        return own, stored

    def _items(self, values: list[Any]) -> list[Any]:
        return list(chain.from_iterable(filter(None, values))) if self.is_list else values

    def field_and_array(self, own: list[Any], stored: list[Any]) -> tuple[Any, Any]:
        """Return the column's description and one batch of it, once every batch has been noted."""
        arrow = require_pyarrow()
        mixes_zones = len(self.column.zoned) > 1  # a timestamp column cannot tell naive times from UTC
        if self.holds_json or (mixes_zones and self.is_list):
            texts = [None if value is None else dumps(value).decode() for value in stored]
            return arrow.field(self.name, arrow.string(), metadata=HOLDS_JSON), arrow.array(texts, arrow.string())
        if mixes_zones:
            array = arrow.array([None if value is None else value.isoformat() for value in own], arrow.string())
        else:
            array = self.column.array(self._items(own))
        if self.is_list:
            array = list_array(own, array)
        return arrow.field(self.name, array.type), array


def write(table: Table, batches: Iterable[tuple[list[Any], list[bytes], list[str]]], output: BinaryIO) -> None:
    """Write batches of rows, with their documents and deadlines.

    The rows wait on disk, since a column's type, such as a decimal's scale, depends on all of its values.
    """
    arrow = require_pyarrow()
    from pyarrow import parquet

    columns = [_ExportedColumn(field, has_serializer(table.model, field.name)) for field in cells.fields_of(table)]
    with tempfile.TemporaryFile() as waiting:
        batch_count, has_deadlines = 0, False
        for rows, texts, deadline_cells in batches:
            if extra := sorted({name for row in rows for name in row.model_extra or ()}):
                raise FileError(
                    f"A row of {table.name} has fields that Parquet has no column for ({', '.join(extra)}). "
                    "Use --format jsonl."
                )
            documents = list(map(loads, texts))
            pickle.dump(([column.values(rows, documents) for column in columns], deadline_cells), waiting)
            batch_count += 1
            has_deadlines = has_deadlines or any(deadline_cells)

        def arrow_table(values: list[tuple[list[Any], list[Any]]], deadline_cells: list[str]) -> Any:
            """Return one batch as an Arrow table, given what each column's `values` returned for it."""
            pairs = [column.field_and_array(*both) for column, both in zip(columns, values, strict=True)]
            batch = arrow.table([array for _, array in pairs], schema=arrow.schema([field for field, _ in pairs]))
            if not has_deadlines:
                return batch
            return batch.append_column(
                deadlines.COLUMN, arrow.array([cell or None for cell in deadline_cells], "string")
            )

        waiting.seek(0)
        with parquet.ParquetWriter(output, arrow_table([([], [])] * len(columns), []).schema) as writer:
            group, group_bytes = [], 0
            for number in range(1, batch_count + 1):
                group.append(arrow_table(*pickle.load(waiting)))
                group_bytes += group[-1].nbytes
                if group_bytes > _ROW_GROUP_BYTES or number == batch_count:
                    writer.write_table(arrow.concat_tables(group))
                    group, group_bytes = [], 0
