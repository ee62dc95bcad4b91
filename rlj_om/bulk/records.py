"""Reads a CSV, JSON Lines or Parquet file as records, each of which is a line number and the values by field."""

import codecs
import csv
import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from typing import IO, Any

import msgspec

from rlj_om.bulk import deadlines, parquet_reading
from rlj_om.bulk.errors import BadFile
from rlj_om.bulk.files import describe_archive
from rlj_om.bulk.values import cells
from rlj_om.bulk.values.conventions import Conventions, LoadOptions
from rlj_om.schema.tables.table import Table
from rlj_om.schema.values.kinds import Kind

Record = tuple[int, dict[str, Any]]
_ColumnConverters = list[tuple[int, str, cells.Convert]]  # the place, field and converter of each value that is read

_log = logging.getLogger("rlj_om.bulk")
_DELIMITERS = ",;\t|"
_JSON_STARTS = re.compile(r"""\{\s*(["'}]|$)|\[\s*([{\]]|$)""")
_HEAD = 100  # lines in which to look for the header
_LONGEST_CELL = 2**27


class TextFile:
    """A text file that can be read several times, also at once."""

    def __init__(self, path: str, encoding: str | None) -> None:
        self.path = path
        with open(path, "rb") as file:
            start = file.read(4)
        if what := describe_archive(start):
            raise BadFile(f"It is {what}. Save or unpack it as CSV or JSON Lines.")
        marked = "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
        self.encoding = codecs.lookup(encoding or marked).name

    def _open(self, errors: str) -> IO[str]:
        return open(self.path, encoding=self.encoding, errors=errors, newline="")

    def lines(self) -> Iterator[str]:
        """Yield the file's lines, or raise BadFile at the first one that is not in its encoding."""
        try:
            with self._open("strict") as file:
                yield file.readline().removeprefix("\ufeff")
                yield from file
        except UnicodeError as error:
            line = 0
            if isinstance(error, UnicodeDecodeError) and self.encoding != "utf-16":
                with self._open("replace") as file:
                    line = next((number for number, text in enumerate(file, 1) if "\ufffd" in text), 0)
            raise BadFile(
                f"The text is not {self.encoding}. Give its encoding, as in --encoding cp1252 (Western European "
                "Windows) or cp1251 (Cyrillic).",
                line,
            ) from None


def _normalized_name(name: str) -> str:
    """Return a name without case, spaces or punctuation, so that `First Name` matches `first_name`."""
    return re.sub(r"[\W_]", "", name).casefold()


class RecordReader:
    """The base of the CSV and JSON Lines readers, which matches a file's columns to a model's fields.

    A table's codec is `open` if its model allows extra fields. Its `names` include the computed fields.
    """

    def __init__(self, table: Table, text: TextFile, options: LoadOptions) -> None:
        self.table, self.text, self.options = table, text, options
        self.fields = {field.name: field for field in cells.fields_of(table)}
        self.conventions = Conventions(options, self._texts)
        # A name that several fields could have means none of them.
        self._names: dict[str, str | None] = {}
        for field in self.fields.values():
            for name in map(_normalized_name, [field.name, *field.spellings]):
                self._names[name] = field.name if self._names.get(name, field.name) == field.name else None

    def __iter__(self) -> Iterator[Record]:
        raise NotImplementedError

    def _raw_records(self) -> Iterator[Iterable[tuple[str | None, Any]]]:
        """Yield each record as pairs of a field's name and its unconverted value."""
        raise NotImplementedError

    def _texts(self, chosen: Collection[Kind | str]) -> Iterator[list[str]]:
        """Yield, in batches, the non-empty texts that the file has for the chosen kinds of value or fields.

        They are the evidence from which the file's conventions, such as its decimal mark, are inferred.
        A JSON number counts as text only in a field that was chosen by name.
        """
        rows, named = self._raw_records(), {name for name in self.fields if name in chosen}
        wanted = named | {name for name, field in self.fields.items() if field.kind in chosen}
        while batch := list(islice(rows, 1000)):
            values = ((name, value) for row in batch for name, value in row if name in wanted)
            # JSON's own numbers say nothing of how the file spells numbers in text.
            texts = (cells.number_text(value) or value if name in named else value for name, value in values)
            yield [
                text.strip()
                for text in texts
                if isinstance(text, str) and text.strip() not in ("", *self.options.nulls)
            ]

    def _converters(
        self, converter_for: Callable[[cells.FileField, Conventions], cells.Convert]
    ) -> dict[str, cells.Convert]:
        """Return the function that converts each field's values, and the one for the deadline column."""

        def deadline(value: Any) -> Any:
            return cells.ABSENT if value in (None, "", *self.options.nulls) else deadlines.parse(value)

        of_fields = {name: converter_for(field, self.conventions) for name, field in self.fields.items()}
        return {deadlines.COLUMN: deadline, **of_fields}

    def _field(self, name: str) -> str | None:
        """Return the field that a column's name stands for, or None if there is not exactly one."""
        return name if name in self.fields or name == deadlines.COLUMN else self._names.get(_normalized_name(name))

    def _match_columns(self, names: Iterable[str], line: int, keep_unknown: bool = False) -> list[str | None]:
        """Return the field for each column name, or None for a column that is to be left out.

        With `keep_unknown`, a name that is no field stays as it is.
        """
        found: list[str | None] = []
        for name in names:
            field = self._field(name)
            # An exported file may have computed fields, which are not stored.
            is_ignored = name in self.table.codec.names or not name.strip()
            if field and field in found:
                raise BadFile(f"There are two columns for {field}. Remove or rename one.", line, name.strip())
            if not (field or is_ignored or keep_unknown or self.options.skip_unknown):
                raise BadFile(
                    f"{self.table.name} has no such field. Rename it to one of {', '.join(self.fields)}, "
                    "or give --skip-unknown.",
                    line,
                    name.strip(),
                )
            found.append(field or (name if keep_unknown and not is_ignored else None))
        return found

    def _nulls_for_missing_fields(self, present: Collection[str | None], line: int) -> dict[str, None]:
        """Return a None for each required field that the file leaves out, and refuse one that allows no None."""
        lacking = [field for name, field in self.fields.items() if field.required and name not in present]
        for field in lacking:
            if not field.type.nullable:
                raise BadFile(f"It is missing, and {self.table.name}.{field.name} has no default.", line, field.name)
        return dict.fromkeys(field.name for field in lacking)


def _record(line: int, values: list[Any], used: _ColumnConverters, lacking: dict[str, None]) -> Record:
    """Convert one line's values into a record, or raise BadFile with the line and the column."""
    record: dict[str, Any] = lacking.copy()
    for position, name, convert in used:
        try:
            value = convert(values[position])
        except ValueError as error:
            raise BadFile(str(error), line, name) from None
        if value is not cells.ABSENT:
            record[name] = value
    return line, record


class CsvReader(RecordReader):
    """Reads a CSV file, whose delimiter and header it finds from the first lines.

    `start` is the header's line number, or 0 if the file has none and the user has named the columns.
    """

    def __init__(self, table: Table, text: TextFile, options: LoadOptions) -> None:
        super().__init__(table, text, options)
        csv.field_size_limit(_LONGEST_CELL)
        head = list(islice(text.lines(), _HEAD))
        if options.columns:
            self.header, self.start = options.columns.split(","), 0
            self.delimiter = max(
                _DELIMITERS, key=lambda mark: sum(_has_cells(line, mark, len(self.header)) for line in head)
            )
            self.has_space_after_delimiter = False
        else:
            self._find_header(head)
        self.conventions.point_is_usual = self.delimiter != ";"  # semicolons usually go with decimal commas
        self.columns = self._match_columns(self.header, self.start)
        self.lacking = self._nulls_for_missing_fields(self.columns, self.start)

    def _find_header(self, head: list[str]) -> None:
        """Take as the header the first line, and the delimiter, that name the most fields."""

        def count_named_fields(candidate: tuple[int, str]) -> int:
            number, delimiter = candidate
            return len({*map(self._field, _split(head[number], delimiter))} - {None})

        candidates = ((number, delimiter) for number in range(len(head)) for delimiter in _DELIMITERS)
        best = max(candidates, key=count_named_fields)
        if not count_named_fields(best):
            raise BadFile(
                f"There is no header that names fields of {self.table.name} ({', '.join(self.fields)}). Add one, "
                "or give --columns."
            )
        number, self.delimiter = best
        self.start, self.header = number + 1, _split(head[number], self.delimiter)
        delimiter_count = len(self.header) - 1
        self.has_space_after_delimiter = (
            delimiter_count > 0 and head[number].count(self.delimiter + " ") == delimiter_count
        )
        self._check_lines_above_header(head[:number])

    def _check_lines_above_header(self, lines: list[str]) -> None:
        """Refuse a line that is as full as the header, since it may be a row. Warn that any others are left out."""
        cells_in_a_row = max(3, sum(map(bool, self.header)))
        for line, text in enumerate(lines, 1):
            filled_cells = sum(map(bool, _split(text, self.delimiter)))
            if filled_cells >= cells_in_a_row:
                raise BadFile(f"It looks like a row, but the header is on line {self.start}. Move or remove it.", line)
        if any(text.strip(_DELIMITERS + " \r\n") for text in lines):
            _log.warning("The header is on line %d; what is above it is left out.", self.start)

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the line number and the cells of each row below the header that is not blank."""
        lines = islice(self.text.lines(), self.start, None)
        rows = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.has_space_after_delimiter, strict=True)
        line = self.start + 1
        try:
            for row in rows:
                if row and (row[0].strip() or "".join(row).strip()):
                    yield line, row
                line = self.start + rows.line_num + 1
        except csv.Error as error:
            cause = f'A quoted cell does not end where it should ({error}). Inside one, a quote is written "".'
            raise BadFile(cause, line) from None

    def _raw_records(self) -> Iterator[Iterable[tuple[str | None, Any]]]:
        return (zip(self.columns, row, strict=False) for _, row in self._rows())

    def __iter__(self) -> Iterator[Record]:
        """Yield each row as a record, and refuse one whose cells do not line up with the header."""
        converters = self._converters(cells.FileField.from_cell)
        used = [(position, name, converters[name]) for position, name in enumerate(self.columns) if name]
        width = max(position for position, name in enumerate(self.header) if name.strip()) + 1
        unnamed = (
            []
            if self.options.skip_unknown
            else [position for position in range(width) if not self.header[position].strip()]
        )
        for line, row in self._rows():
            if len(row) != width and (len(row) < width or any(map(str.strip, row[width:]))):
                remedy = f"Put quotes round a cell that has {self.delimiter!r} in it" if row[width:] else "Add the rest"
                noun = "cells" if len(row) > 1 else "cell"
                raise BadFile(f"It has {len(row)} {noun}, and the header {width}. {remedy}.", line)
            if row == self.header and width > 1:
                raise BadFile("It repeats the header. Remove it.", line)
            for position in unnamed:
                if row[position].strip():
                    raise BadFile("The column has no name. Name it, or give --skip-unknown.", line, str(position + 1))
            yield _record(line, row, used, self.lacking)


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _has_cells(line: str, delimiter: str, count: int) -> bool:
    """Return whether a line has exactly `count` cells, apart from empty ones after them."""
    found = _split(line, delimiter)
    return len(found) >= count and not any(map(str.strip, found[count:]))


class JsonLinesReader(RecordReader):
    """Reads a file that has one JSON object on each line."""

    def _objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield the line number and the decoded object of each line that is not blank."""
        for line, text in enumerate(self.text.lines(), 1):
            if not text.strip():
                continue
            try:
                found = cells.decode(text.removeprefix("\ufeff"))
            except (msgspec.DecodeError, RecursionError) as error:
                found = error
            if not isinstance(found, dict):
                raise BadFile(_not_an_object(text.strip(), found), line)
            yield line, found

    def _raw_records(self) -> Iterator[Iterable[tuple[str | None, Any]]]:
        for _, found in self._objects():
            yield [(self._field(name), value) for name, value in found.items()]

    def __iter__(self) -> Iterator[Record]:
        """Yield each object as a record. Keys are matched to fields once for each distinct list of keys."""
        converters = self._converters(cells.FileField.from_json)
        layouts: dict[tuple[str, ...], tuple[_ColumnConverters, dict[str, None]]] = {}
        for line, found in self._objects():
            keys = tuple(found)
            if keys not in layouts:
                if len(layouts) > 1000:
                    layouts.clear()
                names = self._match_columns(keys, line, keep_unknown=self.table.codec.allows_extra_fields)
                used = [
                    (position, name, converters.get(name, lambda value: value))
                    for position, name in enumerate(names)
                    if name
                ]
                layouts[keys] = used, self._nulls_for_missing_fields(names, line)
            yield _record(line, list(found.values()), *layouts[keys])


class ParquetReader(JsonLinesReader):
    """Reads a Parquet file, in which a row's number stands for its line."""

    def _objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        return parquet_reading.objects(self.text.path, self._columns_to_read)

    def _columns_to_read(self, names: list[str]) -> dict[str, cells.FileField | None]:
        matched = self._match_columns(names, 0, keep_unknown=self.table.codec.allows_extra_fields)
        return {name: self.fields.get(field) for name, field in zip(names, matched, strict=True) if field}


def _not_an_object(text: str, found: Any) -> str:
    """Explain why a line is not a JSON object. `found` is what it decoded to, or the decoding error."""
    if text == "{" or text.startswith("["):
        tool = "jq -c ." if text == "{" else "jq -c '.[]'"
        return f"JSON Lines has one whole object on each line. `{tool}` rewrites the file so."
    if re.search(r":\s*(NaN|-?Infinity)\b", text):
        return "JSON has no NaN or Infinity. Write null for no value."
    return f"It is not one JSON object{f' ({found})' if isinstance(found, Exception) else ''}."


def reader(table: Table, path: str, options: LoadOptions) -> Iterable[Record]:
    """Return the file's records, read in the format that the options give or else that its first line shows."""
    text = TextFile(path, options.encoding)
    if parquet_reading.is_parquet(path, options):
        return ParquetReader(table, text, options)
    lines = filter(None, map(str.strip, text.lines()))
    first, second = next(lines, ""), next(lines, "")
    if not first:
        return ()
    if "\0" in first and not options.encoding:
        raise BadFile("It has NUL characters, as UTF-16 does. If it is that, give --encoding utf-16-le.", 1)
    # A comment above JSON is refused as that, not as a CSV header.
    looks_like_json = _JSON_STARTS.match(second if first.startswith(("#", "//", "```")) else first)
    form = options.format or ("jsonl" if looks_like_json else "csv")
    return (JsonLinesReader if form == "jsonl" else CsvReader)(table, text, options)
