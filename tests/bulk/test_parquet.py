"""Exporting and loading Parquet."""

import enum
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any
from uuid import UUID

import pyarrow as pa
import pydantic
import pytest
from pyarrow import parquet

from rlj_om import Coordinates, EmbeddedJsonModel, Field
from rlj_om.bulk import exporting
from tests.support.terminal import stored


class State(enum.Enum):
    NEW = 1
    PAID = 2


class Address(EmbeddedJsonModel):
    city: str
    photo: bytes = b""
    rent: Decimal = Decimal(0)


def parquet_bytes(**columns):
    output = pa.BufferOutputStream()
    parquet.write_table(pa.table(columns), output)
    return output.getvalue().to_pybytes()


NOON = datetime(2026, 3, 4, 12, 0, 0, 1)
COLUMNS = {
    "text": (str, "", "=1\r\n", pa.string()),
    "large": (int, 1, -(2**70), pa.decimal128(38, 0)),
    "ratio": (float, 0.1, 1e300, pa.float64()),
    "price": (Decimal, Decimal("1234"), Decimal("1.234"), pa.decimal128(38, 3)),
    "vast": (Decimal, Decimal("1E+100"), Decimal("1.234"), pa.string()),
    "blob": (bytes, b"sG\x9f}\xe7", b"\xff", pa.binary()),
    "naive": (datetime, NOON, datetime(1, 1, 1), pa.timestamp("us")),
    "zoned": (
        datetime,
        NOON.replace(tzinfo=UTC),
        NOON.replace(tzinfo=timezone(timedelta(hours=3))),
        pa.timestamp("us", "UTC"),
    ),
    "either": (datetime, NOON, NOON.replace(tzinfo=UTC), pa.string()),
    "day": (date, date(2026, 3, 4), date(9999, 1, 2), pa.date32()),
    "clock": (time, time(1, 2, 3, 4), time(0), pa.time64("us")),
    "wait": (timedelta, timedelta(microseconds=-1), timedelta(days=400), pa.duration("us")),
    "state": (State, State.NEW, State.PAID, pa.int64()),
    "uuid": (UUID, UUID(int=1), UUID(int=2), pa.string()),
    "ip": (IPv4Address, "10.0.0.1", "10.0.0.2", pa.string()),
    "token": (pydantic.SecretStr, "hush", "quiet", pa.string()),
    "days": (set[date], {date(2026, 3, 4)}, set(), pa.list_(pa.date32())),
    "blobs": (list[bytes], [b"sG\x9f}\xe7"], [b""], pa.list_(pa.binary())),
    "place": (Coordinates, Coordinates(1, 2), Coordinates(3, 4), pa.string()),
    "address": (Address, Address(city="Omsk", photo=b"sG\x9f}\xe7"), Address(city="", rent="0.10"), pa.string()),
    "anything": (Any, "1", {"a": [1.5, None]}, pa.string()),
}


def test_an_export_has_real_types_and_loads_back_equal(each_backend, terminal, monkeypatch):
    monkeypatch.setattr(exporting, "_BATCH", 1)  # so that no one batch shows a column's type
    fields = {name: (annotation | None, None) for name, (annotation, *_) in COLUMNS.items()}
    Thing = pydantic.create_model("Thing", __base__=each_backend.base(), __module__=__name__, **fields)
    rlj = terminal(Thing)
    rlj("export", "thing", "empty.parquet")
    assert rlj("load", "thing", "empty.parquet") == "Loaded 0 rows into Thing.\n"

    Thing.add(Thing(pk=str(at), **{name: column[at] for name, column in COLUMNS.items()}) for at in (1, 2))
    Thing.create(pk="3", ttl=500)
    before = stored(Thing)
    rlj("export", "thing", "things.parquet")
    schema = parquet.read_schema("things.parquet")
    assert {name: schema.field(name).type for name in COLUMNS} == {name: COLUMNS[name][3] for name in COLUMNS}
    Thing.find().delete()
    rlj("load", "thing", "-", input=Path("things.parquet").read_bytes())
    assert (stored(Thing), Thing.get("1").ttl(), 400 < Thing.get("3").ttl() <= 501) == (before, None, True)


@pytest.fixture
def Order(plain_db):
    class Order(plain_db.base(), index=True):
        id: int = Field(primary_key=True)
        name: str = "unnamed"
        total: Decimal = Decimal(0)
        placed: datetime | None = None
        address: Address | None = None
        counts: dict[str, int] = {}

    return Order


def test_another_programs_file(Order, terminal):
    columns = {
        "ID": pa.array([1, 2], pa.uint8()),
        "Name": pa.array([b"Hat", None]).dictionary_encode(),
        "total": [1.234, 0.1],
        "placed": pa.array([NOON, None], pa.timestamp("ns")),
        "address": [{"city": "Omsk", "photo": b"sG\x9f}\xe7"}, None],
        "counts": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int32())),
        "__index_level_0__": [7, 8],
    }
    terminal(Order).load(Order, parquet_bytes(**columns))
    assert stored(Order) == [
        (1, "Hat", Decimal("1.234"), NOON, Address(city="Omsk", photo=b"sG\x9f}\xe7"), {"a": 1}),
        (2, "unnamed", Decimal("0.1"), None, None, {}),
    ]


def test_a_bad_file_writes_nothing(Order, terminal):
    rlj, good = terminal(Order), parquet_bytes(id=[1, 2])
    for content, message in [
        (good[:-20], "not a whole Parquet file"),
        (parquet_bytes(id=[1, None]), "line 2, column id"),
        (parquet_bytes(id=[1, 1]), "line 2"),
        (parquet_bytes(id=[1.5]), "line 1, column id"),
        (parquet_bytes(id=[1, 2], total=[1.0, float("nan")]), "line 2, column total: nan cannot be stored"),
        (parquet_bytes(id=[1], placed=pa.array([1], pa.timestamp("ns"))), "column placed"),
        (parquet_bytes(id=[1], name=[b"\xff"]), "line 1, column name"),
        (parquet_bytes(id=[1], colour=["red"]), "--skip-unknown"),
    ]:
        assert message in rlj.refuses(Order, content)
    assert "not a whole Parquet file" in rlj.refuses(Order, "id\n1\n", "--format", "parquet")
    rlj.load(Order, parquet_bytes(id=[1], colour=["red"]), "--skip-unknown")
    rlj.load(Order, "PAR1,id\nx,2\n", "--skip-unknown")
    assert Order.find().count() == 2
