"""Reads the rows of a Parquet file as the JSON objects that have the same values."""

import base64
import math
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from rlj_om.api.arrow_columns import require_pyarrow
from rlj_om.bulk.errors import BadFile
from rlj_om.bulk.values import cells
from rlj_om.bulk.values.conventions import LoadOptions
from rlj_om.schema.values import kinds

HOLDS_JSON = {b"rlj_om": b"json"}  # the metadata of a text column whose values are JSON
_SIGNATURE = b"PAR1"
_PANDAS_INDEX = "__index_level_"
_ROWS_READ_AT_ONCE = 2000
_encode = msgspec.json.Encoder(decimal_format="number").encode


def is_parquet(path: str, options: LoadOptions) -> bool:
    """Say whether the options, or else the file's first bytes, call it Parquet."""
    if options.format:
        return options.format == "parquet"
    with open(path, "rb") as file:
        start = file.read(len(_SIGNATURE) + 1)
    # A CSV header may start with the signature too, but goes on in printable text.
    return start.startswith(_SIGNATURE) and start[-1] < ord(" ") and start[-1:] not in b"\t\r\n"


def objects(
    path: str, choose: Callable[[list[str]], dict[str, cells.FileField | None]]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row of the file as a dict by column name, after its number, which counts from 1.

    `choose` is given the columns' names, and maps each one to read to the model's field that it fills. It maps to None
    a column that is kept though the model has no field for it, such as an extra one that the model allows.
    """
    arrow = require_pyarrow()
    from pyarrow import parquet

    first_line = 1
    try:
        with parquet.ParquetFile(path) as file:
            schema = file.schema_arrow
            chosen = choose([name for name in schema.names if not name.startswith(_PANDAS_INDEX)])
            for batch in file.iter_batches(_ROWS_READ_AT_ONCE):
                rows: list[dict[str, Any]] = [{} for _ in range(batch.num_rows)]
                for name, field in chosen.items():
                    _add_column(rows, field, schema.field(name), batch.column(name), first_line)
                yield from enumerate(rows, first_line)
                first_line += len(rows)
    except (arrow.ArrowException, OSError) as error:
        raise BadFile(f"It is not a whole Parquet file ({str(error).strip()}).") from None


def _add_column(
    rows: list[dict[str, Any]], field: cells.FileField | None, described: Any, array: Any, first_line: int
) -> None:
    """Put a column's values in their rows, as JSON would have them."""
    arrow, name = require_pyarrow(), described.name
    holds_json = described.metadata == HOLDS_JSON
    # A file has no other way than a null to leave a value out, so that the field takes its default.
    keeps_nulls = field is None or field.type.nullable
    try:
        values = array.cast(_readable_type(array.type)).to_pylist(maps_as_pydicts="strict")
    except (arrow.ArrowException, ValueError, OverflowError, KeyError) as error:
        raise BadFile(f"It has a value that Python cannot hold exactly ({error}).", 0, name) from None
    is_compound = field is not None and (field.type.compound or field.kind is kinds.GEO)
    is_text = field is not None and field.kind is kinds.TEXT
    for position, value in enumerate(values):
        try:
            if isinstance(value, str) and (holds_json or is_compound):
                value = cells.decode(value)
            elif isinstance(value, bytes) and is_text:  # some programs do not mark their text as such
                value = value.decode()
            elif not isinstance(value, str | int | None):
                value = cells.decode(_encode(_for_json(value)))
        except (ValueError, TypeError, RecursionError) as error:
            raise BadFile(f"{str(error).rstrip('.')}.", first_line + position, name) from None
        if value is not None or keeps_nulls:
            rows[position][name] = value


def _readable_type(arrow_type: Any) -> Any:
    """Return the type with microseconds in place of nanoseconds, which Python's times do not have."""
    arrow = require_pyarrow()
    if arrow.types.is_timestamp(arrow_type):
        return arrow.timestamp("us", arrow_type.tz)
    if arrow.types.is_duration(arrow_type):
        return arrow.duration("us")
    if arrow.types.is_time64(arrow_type):
        return arrow.time64("us")
    if arrow.types.is_list(arrow_type) or arrow.types.is_large_list(arrow_type):
        return arrow.large_list(_readable_type(arrow_type.value_type))
    if arrow.types.is_struct(arrow_type):
        return arrow.struct([member.with_type(_readable_type(member.type)) for member in arrow_type])
    return arrow_type


def _for_json(value: Any) -> Any:
    """Label the bytes in a value as base64, and refuse the floats that JSON would turn into null."""
    if isinstance(value, list):
        return list(map(_for_json, value))
    if isinstance(value, dict):
        return {key: _for_json(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{value} cannot be stored. Write null for no value")
    return f"base64:{base64.b64encode(value).decode()}" if isinstance(value, bytes) else value
