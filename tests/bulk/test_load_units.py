"""Values whose unit or alphabet a file does not state are read rightly, or refused with the option to give."""

import base64
import io
import json
import time as clock
from datetime import UTC, date, datetime, time, timedelta

import pydantic
import pytest

from rlj_om import EmbeddedJsonModel, Field, bulk
from tests.support.terminal import stored


class Stamp(EmbeddedJsonModel):
    at: datetime | None = None
    digest: bytes = b""


@pytest.fixture
def table(plain_db, terminal):
    def of(kind):
        Row = pydantic.create_model(
            "Row", __base__=plain_db.base(), id=(int, Field(primary_key=True)), value=(kind, ...)
        )
        return terminal(Row), Row

    return of


def lines(*values):
    return "".join(json.dumps({"id": n, "value": value}) + "\n" for n, value in enumerate(values))


def values(model):
    return [value for _, value in stored(model)]


MAY_1972 = datetime(1972, 5, 1, tzinfo=UTC)
DIGEST = bytes(range(16))
UNSTATED = {
    "milliseconds": (datetime, 73526400000, ["--time-unit", "ms"], MAY_1972),
    "with a point": (datetime, 73526400000.0, ["--time-unit", "ms"], MAY_1972),
    "nanoseconds": (datetime, 73526400 * 10**9, ["--time-unit", "ns"], MAY_1972),
    "a day in January 1970": (date, 1209600000, ["--time-unit", "ms"], date(1970, 1, 15)),
    "before 1970": (date, -31536000000, ["--time-unit", "ms"], date(1969, 1, 1)),
    "a duration": (timedelta, 1500, ["--time-unit", "ms"], timedelta(seconds=1.5)),
    "a time of day": (time, 60000, ["--time-unit", "ms"], time(0, 1)),
    "embedded time": (list[Stamp], [{"at": 73526400000}], ["--time-unit", "ms"], [Stamp(at=MAY_1972)]),
    "hex": (bytes, DIGEST.hex(), ["--bytes", "hex"], DIGEST),
    "hex with colons": (bytes, "C0:FF:EE", ["--bytes", "hex"], b"\xc0\xff\xee"),
    "hex with 0x": (bytes, "0xc0ffee", ["--bytes", "hex"], b"\xc0\xff\xee"),
    "base64 that looks like hex": (bytes, "AAAA", ["--bytes", "base64"], b"\0\0\0"),
    "embedded hex": (Stamp, {"digest": "00ff"}, ["--bytes", "hex"], Stamp(digest=b"\0\xff")),
}


@pytest.mark.parametrize("name", UNSTATED)
def test_the_option_is_named_and_settles_it(table, name):
    kind, given, option, meant = UNSTATED[name]
    rlj, Row = table(kind)
    cell = given if isinstance(given, str) else json.dumps(given)
    for content in (lines(given), 'id,value\n0,"' + cell.replace('"', '""') + '"\n'):
        assert option[0] in rlj.refuses(Row, content)
        rlj.load(Row, content, *option)
        assert values(Row) == [meant]


def test_plain_seconds_need_no_option(table):
    rlj, Row = table(datetime)
    rlj.load(Row, lines(73526400, 1209600000, 73526400.5))
    assert values(Row) == [MAY_1972, datetime(2008, 5, 1, tzinfo=UTC), MAY_1972 + timedelta(seconds=0.5)]


def test_a_column_shows_its_alphabet(table):
    rlj, Row = table(bytes)
    assert "--bytes" in rlj.refuses(Row, lines("00ff", "none", "ff00"))
    rlj.load(Row, lines("AAAA", base64.b64encode(DIGEST).decode(), "aGk="))
    assert values(Row) == [b"\0\0\0", DIGEST, b"hi"]
    rlj.load(Row, lines("\\x00ff", "\\x", "\\x01"))
    assert values(Row) == [b"\0\xff", b"", b"\1"]


@pytest.mark.parametrize("form", ["csv", "jsonl"])
@pytest.mark.parametrize(("kind", "value"), [(bytes, b"\0\0\0"), (list[Stamp], [Stamp(digest=b"\0\0\0")])])
def test_exported_bytes_are_never_ambiguous(table, form, kind, value):
    _, Row = table(kind)
    Row(id=0, value=value).save()
    bulk.export(Row, file := io.BytesIO(), format=form)
    Row.delete(0)
    assert bulk.load(Row, io.BytesIO(file.getvalue()), bulk.LoadOptions(bytes="hex")) == 1
    assert values(Row) == [value]


@pytest.mark.parametrize("content", ["1|North|\n2|South|\n", "1|North, far|\n2|South|\n", "1;North;;\n2;South;;\n"])
def test_a_separator_may_end_each_line(table, content):
    rlj, Row = table(str)
    rlj.load(Row, content, "--columns", "id,value")
    assert [value[:5] for value in values(Row)] == ["North", "South"]


@pytest.mark.parametrize("form", ["csv", "jsonl"])
def test_deadlines_are_kept(each_backend, tmp_path, form):
    def declare():
        class Code(each_backend.base(), index=True):
            id: int = Field(primary_key=True)

        return Code

    Old, New, file = declare(), declare(), tmp_path / f"codes.{form}"
    Old(id=1).save()
    Old(id=2).save(ttl=1000)
    Old(id=3).save(ttl=1000)
    if each_backend.backend == "search":  # as redis-om's expire() does
        Old.db().expire(Old(id=4).save().key(), 1000)
    count = bulk.export(Old, file)
    deadlines = [part for part in file.read_text().replace('"', ",").replace("\n", ",").split(",") if "+00:00" in part]
    assert [990 < datetime.fromisoformat(text).timestamp() - clock.time() <= 1000 for text in deadlines] == [True] * (
        count - 1
    )

    bulk.load(New, file)
    assert bulk.export(New, again := tmp_path / f"again.{form}") == count
    assert again.read_text().count("+00:00") == count - 1

    Later = declare()
    file.write_text(file.read_text().replace(deadlines[0][:4], "2001"))
    bulk.load(Later, file)
    assert [code.id for code in Later.find()] == [1]
