"""The file that holds a dump: JSON Lines in gzip, whose checksum shows a cut or a damaged one."""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import msgspec
from msgspec import Struct

from rlj_om.bulk.errors import FileError
from rlj_om.bulk.files import GZIP, packing
from rlj_om.maintenance.dump import Totals
from rlj_om.schema.record import FORMAT, TableRecord
from rlj_om.wire.effects import TURN, Op

_VERSION = 1
_START = b'{"rlj_dump":'
_LONGEST_LINE = 2**29  # no value in Redis is longer


class _Header(Struct):
    rlj_dump: int
    tables: list[TableRecord]


class _Marker(Struct, omit_defaults=True):
    """Comes before some rows of a table, or with `totals` ends the file."""

    table: int = -1
    rows: int = 0
    totals: list[Totals] | None = None


class DumpWriter:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.records: list[TableRecord] = []
        self._start = file.tell() if file.seekable() else None
        self._begun = False

    def begin(self, records: list[TableRecord]) -> None:
        if self._begun and self._start is not None:
            self.file.seek(self._start)
            self.file.truncate()
        self.records, self._begun = records, True
        # Unlike a GzipFile, this writes no checksum when it is abandoned, so half a dump never looks whole.
        self._compressor = zlib.compressobj(level=2, wbits=16 + zlib.MAX_WBITS)
        self._write(msgspec.json.encode(_Header(_VERSION, records)))

    def add(self, table: int, rows: list[bytes]) -> None:
        self._write(msgspec.json.encode(_Marker(table, len(rows))), *rows)

    def is_final(self) -> bool:
        return self._begun and self._start is None

    def end(self, totals: list[Totals]) -> None:
        self._write(msgspec.json.encode(_Marker(totals=totals)))
        self.file.write(self._compressor.flush())

    def _write(self, *lines: bytes) -> None:
        self.file.write(self._compressor.compress(b"\n".join([*lines, b""])))


class DumpReader:
    """The file must be one that can be read twice."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self.file = file
        self.name = name
        self.records: list[TableRecord] = []
        self.totals: list[Totals] = []
        self._start = file.tell()

    def verify(self) -> Op[None]:
        counts: dict[int, int] = {}
        for table, rows in self.pages():
            with self._explained():
                if len(msgspec.json.decode(b"[%b]" % b",".join(rows), type=list[dict[str, msgspec.Raw]])) != len(rows):
                    raise ValueError("a line holds several rows")
            counts[table] = counts.get(table, 0) + len(rows)
            yield TURN
        with self._explained():
            stated = {number: totals.rows for number, totals in enumerate(self.totals) if totals.rows}
            if counts != stated or len(self.totals) != len(self.records):
                raise ValueError("it has other rows than its last line says")

    def pages(self) -> Iterator[tuple[int, list[bytes]]]:
        self.file.seek(self._start)
        with self._explained(), gzip.GzipFile(fileobj=self.file, mode="rb") as lines:
            self._read_header(lines)
            while (marker := msgspec.json.decode(_line(lines), type=_Marker)).totals is None:
                if marker.rows < 1:
                    raise ValueError("a line is out of place")
                yield marker.table, [_line(lines) for _ in range(marker.rows)]
            if lines.read(1):  # which also has the checksum compared
                raise ValueError("it goes on after its last line")
            self.totals = marker.totals

    def _read_header(self, lines: gzip.GzipFile) -> None:
        start = self.file.read(len(_START))
        self.file.seek(self._start)
        if is_gzip := start.startswith(GZIP):
            start = lines.read(len(_START))
        if not is_gzip or start != _START:
            raise FileError(f"{self.name} is not a file as `rlj dump` writes it: {_cause(start, is_gzip)}.")
        text = _START + _line(lines)
        header = msgspec.json.decode(text)
        if header["rlj_dump"] != _VERSION or any(table["format"] > FORMAT for table in header["tables"]):
            raise FileError(f"{self.name} was written by a later version of rlj-om. Upgrade it.")
        self.records = msgspec.json.decode(text, type=_Header).tables

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except FileError:
            raise
        except EOFError:
            raise FileError(f"{self.name} is cut short. Nothing was restored.") from None
        except (gzip.BadGzipFile, zlib.error, msgspec.DecodeError, ValueError, KeyError, TypeError) as error:
            raise FileError(f"{self.name} is damaged ({error}). Nothing was restored.") from None


def _cause(start: bytes, in_gzip: bool) -> str:
    """From how a file starts, or what it holds in gzip."""
    if start == _START:
        return "it is a dump that has been unpacked. Compress it again with gzip"
    if start.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "it starts with a byte-order mark, as an editor or a shell's `>` may add. Use the file as it was written"
    if what := packing(start):
        return f"it is packed twice; what it holds is {what}. Gunzip it once" if in_gzip else f"it is {what}. Unpack it"
    return "it has no dump's first line. For CSV or JSON Lines, use `rlj load`" if start else "it is empty"


def _line(lines: gzip.GzipFile) -> bytes:
    line = lines.readline(_LONGEST_LINE)
    if not line.endswith(b"\n"):
        raise EOFError
    return line[:-1]
