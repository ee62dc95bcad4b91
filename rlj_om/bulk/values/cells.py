"""Converts between a field's values, as JSON holds them, and the cells or values of a file.

On export, a cell that a spreadsheet could run as a formula is guarded with an apostrophe in front, which loading takes
off again. A type is `reshaped` if the model's own serializer changes its stored form.
"""

from collections.abc import Callable
from enum import Enum
from functools import cache, partial
from typing import Any
from uuid import UUID

import msgspec

from rlj_om.bulk.values import binary, dates, numbers, spreadsheets, timestamps
from rlj_om.bulk.values.conventions import Conventions
from rlj_om.schema.evolution.stored_fields import aliases_of
from rlj_om.schema.records.document import dumps
from rlj_om.schema.records.options import is_stored
from rlj_om.schema.tables.table import Table
from rlj_om.schema.values import kinds
from rlj_om.schema.values.types import FieldType, describe

Convert = Callable[[Any], Any]
ABSENT: Any = object()  # the field takes its default, if it has one

# A number with a point keeps its text until it is known whether it is for a Decimal.
decode = msgspec.json.Decoder(float_hook=lambda text: msgspec.Raw(text.encode())).decode


class FileField:
    """A field of a model, as a column of a file.

    Its `kind` is ANY if its values are lists, dicts or models, or have a form of the model's own. A cell then has JSON.
    `options.nulls` are the texts that the user says mean no value.
    """

    def __init__(self, table: Table, name: str) -> None:
        info = table.model.model_fields[name]
        self.name = name
        self.spellings = [*filter(None, [info.alias]), *aliases_of(info)]
        self.type = table.codec.types[name]
        self.kind = kinds.ANY if self.type.reshaped else self.type.kind
        self.required = info.is_required()
        plain_text = self.type.python is str and self.required and name not in table.key.names
        self.empty = ABSENT  # what an empty cell means
        if self.type.nullable:
            self.empty = None
        elif plain_text:
            self.empty = ""
        self.marked = _nested_converter(self.type, _export_converter)  # a stored value, as `load` cannot mistake it

    def write(self, value: Any) -> str:
        """Return the CSV cell for a value of this field, in a form that a spreadsheet will not run."""
        if value is None or value == self.empty:
            return ""
        if value.__class__ is int:
            return str(value)
        # In a column of JSON, the string "12" needs its quotes, or it would load as a number.
        if not isinstance(value, str) or (self.kind is kinds.ANY and _json_or_text(value) != value):
            return dumps(value).decode()
        return value if self.kind is kinds.DECIMAL else spreadsheets.guarded(value)

    def from_cell(self, conventions: Conventions) -> Callable[[str], Any]:
        """Return a function that turns a CSV cell into this field's value, or raises ValueError."""
        empty, nulls, unguarded = self.empty, {"", *conventions.options.nulls}, spreadsheets.unguarded
        if self.kind is kinds.ANY:
            exact = self._json_converter(conventions)

            def convert_json_or_text(cell: str) -> Any:
                if cell in nulls:
                    return empty
                # The JSON of a string starts with a quote, so a cell with an apostrophe in front is plain text.
                return unguarded(cell) if cell[0] == "'" else exact(_json_or_text(cell))

            return convert_json_or_text

        def convert_text(cell: str) -> Any:
            if cell in nulls:
                return empty
            return unguarded(cell) if cell[0] == "'" else cell

        parse = self._parser(conventions)
        if parse is None:
            return convert_text
        is_number = self.kind in kinds.NUMBERS

        def convert_parsed(cell: str) -> Any:
            """Return the value of a cell that must be parsed, such as a number or a date."""
            text = cell.strip()
            if text in nulls:
                return empty
            if text == "-" and is_number and numbers.is_accounting_zero(cell):  # Excel's padded dash
                return parse("0")
            return parse(unguarded(text) if text[0] == "'" else text)

        return convert_parsed

    def from_json(self, conventions: Conventions) -> Callable[[Any], Any]:
        """Return a function that turns a value of a JSON object into this field's, or raises ValueError."""
        nulls, field_type = conventions.options.nulls, self.type
        convert_exactly = self._json_converter(conventions)
        parse = None if self.kind is kinds.ANY else self._parser(conventions)

        blank_means_empty = parse is not None and self.kind not in (kinds.TEXT, kinds.BYTES)

        def convert(value: Any) -> Any:
            """Return the field's value for a JSON value. A string is parsed as a CSV cell would be."""
            if value.__class__ is int:  # a text field, such as a postcode, takes its digits
                return str(value) if field_type.python is str else convert_exactly(value)
            if value.__class__ is bool and self.kind in kinds.NUMBERS:  # pydantic would make it 1 or 0
                raise ValueError(f"{dumps(value).decode()} is not a number.")
            if value.__class__ is not str:
                return convert_exactly(value)
            if value in nulls or (blank_means_empty and not value.strip()):
                return self.empty
            return parse(value.strip()) if parse else value

        return convert

    def _json_converter(self, conventions: Conventions) -> Convert:
        """Return a function that prepares a decoded JSON value so that pydantic neither rounds nor guesses."""
        column = "" if self.kind is kinds.ANY else self.name  # a whole cell is no guide to a value inside one
        return _nested_converter(self.type, partial(_load_converter, column, conventions))

    def _parser(self, conventions: Conventions) -> Callable[[str], Any] | None:
        """Return the function that parses this field's stripped text, or None if text is kept as it is."""
        if self.kind in kinds.NUMBERS:
            return numbers.parser(self.kind, conventions)
        if self.kind is kinds.BYTES:
            return binary.parser(self.name, conventions)
        if self.kind in timestamps.KINDS:
            return self._time_parser(conventions)
        if self.kind is kinds.BOOL:
            return lambda text: {"true": True, "false": False}.get(text.lower(), text)
        is_enum_or_uuid = isinstance(self.type.python, type) and issubclass(self.type.python, Enum | UUID)
        is_free_text = self.kind is kinds.TEXT and not is_enum_or_uuid
        return None if is_free_text else str  # with `str`, the cell is only stripped, and pydantic parses it

    def _time_parser(self, conventions: Conventions) -> Callable[[str], Any]:
        """Return a function that turns a written or numeric date, time or duration into ISO 8601."""
        parse_written: Callable[[str], str] = str
        if self.kind in (kinds.DATE, kinds.DATETIME):
            parse_written = dates.parser(conventions)
            if not conventions.options.time_unit:  # digits may then be 20260304, or a count of days
                return parse_written
        elif self.kind is kinds.TIME:
            parse_written = dates.parse_time_of_day
        parse_number = timestamps.parser(self.kind, self.name, conventions)
        return lambda text: parse_number(text) if timestamps.NUMBER.fullmatch(text) else parse_written(text)


def fields_of(table: Table) -> list[FileField]:
    """Return a column for each field that the table stores."""
    return [FileField(table, name) for name, info in table.model.model_fields.items() if is_stored(info)]


def _json_or_text(cell: str) -> Any:
    """Return what a cell decodes to as JSON, or the cell itself if it is not JSON."""
    try:
        return decode(cell)
    except (msgspec.DecodeError, RecursionError):
        return cell


def _nested_converter(declared: FieldType, convert: Callable[[FieldType], Convert | None]) -> Convert:
    """Return a function that converts the single values in a JSON value, through its lists and embedded models.

    `convert` returns the converter for a single value of some type, or None to leave such values alone.
    """
    if declared.element:
        each = _nested_converter(declared.element, convert)
        return lambda value: list(map(each, value)) if isinstance(value, list) else value
    if not declared.model:
        return convert(declared) or (lambda value: value)
    fields = declared.model.model_fields
    inner = cache(lambda name: _nested_converter(describe(fields[name].annotation, fields[name].metadata), convert))
    return lambda value: (
        {name: inner(name)(item) if name in fields else item for name, item in value.items()}
        if isinstance(value, dict)
        else value
    )


def _export_converter(declared: FieldType) -> Convert | None:
    """Return the converter that labels base64 on export, or None if the type is not bytes."""
    if declared.kind is not kinds.BYTES or declared.reshaped:
        return None
    return lambda value: binary.marked(value) if isinstance(value, str) else value


def _load_converter(name: str, conventions: Conventions, declared: FieldType) -> Convert | None:
    """Return the converter for a type that pydantic would round or read by a guess, or None for any other."""
    if declared.kind is kinds.DECIMAL:
        return lambda value: bytes(value).decode() if isinstance(value, msgspec.Raw) else value
    if declared.reshaped:
        return None
    if declared.kind is kinds.BYTES:
        from_text = binary.parser(name, conventions)
        return lambda value: from_text(value) if isinstance(value, str) else value
    if declared.kind in timestamps.KINDS:
        from_number = timestamps.parser(declared.kind, name, conventions)
        return lambda value: from_number(text) if (text := number_text(value)) else value
    return None


def number_text(value: Any) -> str | None:
    """Return the text of a decoded JSON number, or None if the value is not a number."""
    if isinstance(value, msgspec.Raw):
        return bytes(value).decode()
    return str(value) if type(value) is int else None
