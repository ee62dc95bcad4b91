"""The file that holds a dump: JSON Lines in gzip, whose checksum shows a cut or a damaged one.

It has a section for each tenant, which is a gzip member of its own, so that it can be started over alone.
"""

import codecs
import gzip
import hashlib
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import BinaryIO

import msgspec
from msgspec import Struct

from rlj_om.bulk.errors import FileError
from rlj_om.bulk.files import GZIP, describe_archive
from rlj_om.maintenance.backup.dump import TableTotals
from rlj_om.maintenance.backup.feed_copies import page_number
from rlj_om.schema import tenants
from rlj_om.schema.records.record import FORMAT, TableRecord
from rlj_om.wire.effects import YIELD_TO_LOOP, Op

_VERSION = 2  # version 1 had one section, which named no tenant
_START = b'{"rlj_dump":'
_LONGEST_LINE = 2**29  # no value in Redis is longer


class _Header(Struct):
    """The first line of a section, which describes the section's tables."""

    rlj_dump: int
    tables: list[TableRecord]
    tenant: str = ""
    following: int = 0  # sections after this one. It shows a file that was cut between two


class _PageMarker(Struct, omit_defaults=True):
    """A line that says how many rows of which table follow. With `totals`, it ends the section instead."""

    table: int = -1
    rows: int = 0
    totals: list[TableTotals] | None = None


@dataclass
class Section:
    """The tables that a dump has for one tenant, or for no tenant."""

    tenant: str
    records: list[TableRecord]
    start: int  # where its rows begin, in the text that the gzip holds
    totals: list[TableTotals] = field(default_factory=list)
    digest: str = ""  # of its header and its rows


class SectionWriter:
    """Writes one tenant's section of a dump, as a gzip member."""

    def __init__(self, file: BinaryIO, tenant: str, following: int) -> None:
        self.file = file
        self.tenant = tenant
        self.following = following
        self.records: list[TableRecord] = []
        self._start = file.tell() if file.seekable() else None
        self._begun = False

    def begin(self, records: list[TableRecord]) -> None:
        """Write the section's header, first discarding whatever an earlier attempt wrote."""
        if self._begun and self._start is not None:
            self.file.seek(self._start)
            self.file.truncate()
        self.records, self._begun = records, True
        # Unlike a GzipFile, this writes no checksum when it is abandoned, so half a dump never looks whole.
        self._compressor = zlib.compressobj(level=2, wbits=16 + zlib.MAX_WBITS)
        self._write(msgspec.json.encode(_Header(_VERSION, records, self.tenant, self.following)))

    def add(self, table: int, rows: list[bytes]) -> None:
        """Write some rows of the table that has this position in the header."""
        self._write(msgspec.json.encode(_PageMarker(table, len(rows))), *rows)

    def is_final(self) -> bool:
        """Return whether it is too late to start over, since output has gone to a file that cannot seek."""
        return self._begun and self._start is None

    def end(self, totals: list[TableTotals]) -> None:
        """Write the section's last line and gzip's checksum."""
        self._write(msgspec.json.encode(_PageMarker(totals=totals)))
        self.file.write(self._compressor.flush())

    def _write(self, *lines: bytes) -> None:
        self.file.write(self._compressor.compress(b"\n".join([*lines, b""])))


class DumpReader:
    """Verifies a dump and reads its rows. The file must be seekable, since it is read twice."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self.file = file
        self.name = name
        self.sections: list[Section] = []
        self._start = file.tell()
        self._lines = gzip.GzipFile(fileobj=_OffsetFile(file), mode="rb")

    def verify(self) -> Op[None]:
        """Read the whole file to fill `sections`, and raise FileError if it is damaged."""
        with self._as_file_errors():
            header = self._header(self._first_line())
            for following in range(header.following, -1, -1):  # each header counts the sections after it
                if self.sections:
                    header = self._header(_line(self._lines))
                if header.following != following or (header.tenant and not tenants.is_valid(header.tenant)):
                    raise ValueError("a tenant's section is out of place")
                self.sections.append(section := Section(header.tenant, header.tables, self._lines.tell()))
                yield from self._verify_rows(section)
            if self._lines.read(1):  # which also has the checksum compared
                raise ValueError("it goes on after its last line")

    def _verify_rows(self, section: Section) -> Op[None]:
        """Check a section's rows against its stated totals, and set its digest."""
        counts: dict[int, int] = {}
        digest = hashlib.sha256(msgspec.json.encode(section.records))
        for table, rows in self.pages(section):
            page = b"[%b]" % b",".join(rows)
            if len(msgspec.json.decode(page, type=list[dict[str, msgspec.Raw]])) != len(rows):
                raise ValueError("a line holds several rows")
            counts[table] = counts.get(table, 0) + len(rows)
            digest.update(page)
            yield YIELD_TO_LOOP
        stated = {number: totals.rows for number, totals in enumerate(section.totals) if totals.rows}
        for number, totals in enumerate(section.totals):
            if totals.feed and totals.feed.entries:  # a feed's pages have a table number of their own
                stated[page_number(number)] = totals.feed.entries
        if counts != stated or len(section.totals) != len(section.records):
            raise ValueError("it has other rows than its last line says")
        section.digest = digest.hexdigest()

    def pages(self, section: Section) -> Iterator[tuple[int, list[bytes]]]:
        """Yield a section's rows in pages, as (table number, rows), and set its totals at the end.

        Sections are quickest read in the file's order.
        """
        with self._as_file_errors():
            self._lines.seek(section.start)
            while (marker := msgspec.json.decode(_line(self._lines), type=_PageMarker)).totals is None:
                if marker.rows < 1:
                    raise ValueError("a line is out of place")
                yield marker.table, [_line(self._lines) for _ in range(marker.rows)]
            section.totals = marker.totals

    def _first_line(self) -> bytes:
        """Return the dump's first line, or raise FileError if the file is not a dump."""
        start = self.file.read(len(_START))
        self.file.seek(self._start)
        if is_gzip := start.startswith(GZIP):
            start = self._lines.read(len(_START))
        if not is_gzip or start != _START:
            raise FileError(f"{self.name} is not a file as `rlj dump` writes it: {_why_not_a_dump(start, is_gzip)}.")
        return _START + _line(self._lines)

    def _header(self, line: bytes) -> _Header:
        """Decode a section's header, and refuse one that a later version wrote."""
        header = msgspec.json.decode(line)
        if header["rlj_dump"] > _VERSION or any(table["format"] > FORMAT for table in header["tables"]):
            raise FileError(f"{self.name} was written by a later version of rlj-om. Upgrade it.")
        return msgspec.json.decode(line, type=_Header)

    @contextmanager
    def _as_file_errors(self) -> Iterator[None]:
        """Turn the errors of gzip and of decoding into a FileError that names the file."""
        try:
            yield
        except FileError:
            raise
        except EOFError:
            raise FileError(f"{self.name} is cut short. Nothing was restored.") from None
        except (gzip.BadGzipFile, zlib.error, msgspec.DecodeError, ValueError, KeyError, TypeError) as error:
            raise FileError(f"{self.name} is damaged ({error}). Nothing was restored.") from None


class _OffsetFile:
    """A view of a file in which offset 0 is the file's present position.

    To go back, GzipFile seeks to 0, but the dump may begin further on.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.read = file.read
        self._file = file
        self._start = file.tell()

    def seek(self, offset: int, /) -> int:
        return self._file.seek(self._start + offset)


def _why_not_a_dump(start: bytes, in_gzip: bool) -> str:
    """Explain why a file is not a dump, from its first bytes, or from the first bytes that it holds in gzip."""
    if start == _START:
        return "it is a dump that has been unpacked. Compress it again with gzip"
    if start.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "it starts with a byte-order mark, as an editor or a shell's `>` may add. Use the file as it was written"
    if what := describe_archive(start):
        return f"it is packed twice; what it holds is {what}. Gunzip it once" if in_gzip else f"it is {what}. Unpack it"
    return "it has no dump's first line. For CSV or JSON Lines, use `rlj load`" if start else "it is empty"


def _line(lines: gzip.GzipFile) -> bytes:
    """Return the next line without its line break, or raise EOFError if the line is cut short."""
    line = lines.readline(_LONGEST_LINE)
    if not line.endswith(b"\n"):
        raise EOFError
    return line[:-1]
