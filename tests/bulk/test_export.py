"""Export, then load, gives the same rows."""

import csv
import enum
import io
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from ipaddress import IPv6Address
from pathlib import Path
from typing import Any, Literal
from uuid import UUID

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlj_om import Coordinates, EmbeddedJsonModel, Field
from tests.support.terminal import stored

TEXTS = ["", " ", "NA", "=1+1", "'=1", "''", "'", "-5", " @x", "\tx", 'a,"b";\r\nc\r', "null", "1", "[1]", "é\0\ufeff"]


class Size(enum.IntEnum):
    SMALL = -1


class Sign(enum.Enum):
    PLUS = "+"


class Address(EmbeddedJsonModel):
    city: str | None = "Omsk"
    rent: Decimal = Decimal("0.10")
    since: datetime | None = None
    photo: bytes = b"\xff"


VALUES = {
    "text": (str, TEXTS),
    "optional": (str | None, [None, *TEXTS]),
    "whole": (int | None, [None, 0, -1, 1234, 10**30]),
    "real": (float, [1.234, -0.1, 1e300, 5e-324, 0.1 + 0.2]),
    "money": (Decimal, [Decimal(text) for text in ("1.234", "-0.10", "1E+3", "0.12345678901234567890123456789012")]),
    "flag": (bool | None, [None, True, False]),
    "day": (date, [date(1, 1, 1), date(2026, 3, 4)]),
    "moment": (
        datetime,
        [datetime(2026, 3, 4, 1, 2, 3, 4, zone) for zone in (None, UTC, timezone(timedelta(hours=-3.5)))],
    ),
    "clock": (time, [time(0), time(1, 2, 3, 4, UTC)]),
    "span": (timedelta, [timedelta(0), timedelta(-1, 1, 1)]),
    "raw": (bytes | None, [None, b"", b"\xfb\xff\0", b"abc"]),
    "uuid": (UUID, [UUID(int=5)]),
    "ip": (IPv6Address, [IPv6Address("::1")]),
    "size": (Size, [Size.SMALL]),
    "sign": (Sign, [Sign.PLUS]),
    "choice": (Literal[1, 2], [2]),
    "secret": (pydantic.SecretStr, [pydantic.SecretStr("=hush"), pydantic.SecretStr("")]),
    "place": (Coordinates | None, [None, Coordinates(longitude=-1.5, latitude=2.25)]),
    "tags": (list[str] | None, [None, [], TEXTS]),
    "prices": (list[Decimal], [[Decimal("1.10")]]),
    "pair": (tuple[int, date], [(1, date(2026, 1, 2))]),
    "address": (Address | None, [None, Address(), Address(city=None, since=datetime(2026, 1, 2))]),
    "addresses": (list[Address], [[Address(city="")]]),
    "either": (int | str, [-1, *TEXTS]),
    "anything": (Any, [None, 1.5, True, {"a": [1, 0.1, None]}, '"x"', *TEXTS]),
}


def exactly(model):
    return repr(stored(model)), stored(model)


@pytest.mark.parametrize("file", ["rows.csv", "rows.jsonl"])
def test_every_type_comes_back(each_backend, terminal, file):
    fields = {name: (kind, ...) for name, (kind, _) in VALUES.items()}
    fields["preset"] = (str | None, Field("preset", alias="Preset"))
    Row = pydantic.create_model("Row", __base__=each_backend.base(), **fields)
    Row.add(
        Row(Preset=[None, ""][n % 2], **{name: values[n % len(values)] for name, (_, values) in VALUES.items()})
        for n in range(20)
    )
    rlj, before = terminal(Row), exactly(Row)
    rlj("export", "row", file)
    Row.find().delete()
    rlj("load", "row", file)
    assert exactly(Row) == before


def test_any_text_comes_back_and_no_cell_is_a_formula(plain_db, terminal):
    class Note(plain_db.base(), index=True):
        id: str = Field(primary_key=True)
        body: str | None = None

    rlj, text = terminal(Note), st.text("'\"=+-@,;| \t\r\n\u2028\x1a\ufeffa1", max_size=4)

    @settings(max_examples=40)
    @given(st.dictionaries(text, st.none() | text, min_size=5))
    def comes_back(rows):
        Note.add([Note(id=key, body=body) for key, body in rows.items()])
        output = rlj("export", "note")
        cells = [cell for row in csv.reader(io.StringIO(output, newline="")) for cell in row]
        assert not [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))]
        Note.find().delete()
        rlj.load(Note, output)
        assert dict(stored(Note)) == rows
        Note.find().delete()

    comes_back()


def test_extra_fields_need_json_lines_and_a_failed_export_keeps_the_old_file(plain_db, terminal):
    class Open(plain_db.base(), index=True, extra="allow"):
        id: int = Field(primary_key=True)

        @pydantic.computed_field
        def twice(self) -> int:
            return self.id * 2

    Open(id=1, colour="red").save()
    rlj = terminal(Open)
    Path("open.csv").write_text("earlier")
    assert "--format jsonl" in rlj("export", "open", "open.csv", code=1)
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("open.csv", "earlier")]
    output = rlj("export", "open", "--format", "jsonl")
    Open.delete(1)
    rlj.load(Open, output)
    assert Open.get(1).model_extra == {"colour": "red"}


def test_csv_is_plain_where_it_can_be(plain_db, terminal):
    class Row(plain_db.base(), index=True):
        id: int = Field(primary_key=True)
        name: str
        total: Decimal | None

    Row(id=-1, name="", total=Decimal("-1.50")).save()
    rlj = terminal(Row)
    assert rlj("export", "row", "--bom") == "\ufeffid,name,total\n-1,,-1.50\n"
    assert "no folder" in rlj("export", "row", "absent/rows.csv", code=1)


@pytest.mark.parametrize("form", ["csv", "jsonl"])
def test_automatic_times_are_kept_where_the_file_has_them(each_backend, terminal, form):
    class Post(each_backend.base()):
        id: int = Field(primary_key=True, auto=True)
        replyto: int | None = Field(default=None, foreign_key="Post.id")
        made: datetime = Field(auto_now_add=True)
        edited: datetime = Field(auto_now=True)

    rlj, old = terminal(Post), datetime(2020, 1, 2, 3, 4, 5, 678901, UTC)
    rlj.load(Post, f"id,replyto,made,edited\n1,2,{old},{old}\n2,,{old},{old}\n")
    Post().save(ttl=600)
    before = stored(Post)
    assert before[:2] == [(1, 2, old, old), (2, None, old, old)]
    rlj.load(Post, rlj("export", "post", "--format", form))
    assert stored(Post) == before

    rlj.load(Post, "id,replyto\n1,\n")  # with no times, it is as any other write
    assert Post.get(1).made == old < Post.get(1).edited
    assert Post(id=2, edited=old).save().edited > old


@pytest.mark.parametrize("form", ["csv", "jsonl"])
def test_an_automatic_time_that_is_none_stays_none(each_backend, terminal, form):
    class Post(each_backend.base()):
        id: int = Field(primary_key=True)
        made: datetime | None = Field(auto_now_add=True)
        edited: datetime | None = Field(default=None, auto_now=True)

    rlj = terminal(Post)
    Post(id=1).save()
    Post.find().update(made=None, edited=None)
    exported = rlj("export", "post", "--format", form)
    Post.delete(1)
    rlj.load(Post, exported)
    rlj.load(Post, "id\n2\n")
    assert stored(Post)[0] == (1, None, None) and None not in stored(Post)[1]
