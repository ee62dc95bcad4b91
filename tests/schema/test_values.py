"""What is saved reads back equal, digit for digit, or is refused."""

import math
import os
import time as clock
from collections import deque
from contextlib import contextmanager
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, IntEnum
from ipaddress import IPv4Address, IPv4Network, IPv6Address
from pathlib import Path
from typing import Any, Literal, Optional
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlj_om import Coordinates, EmbeddedJsonModel, Field, StorageError


class Status(str, Enum):  # noqa: UP042 - its format() differs from StrEnum's
    NEW = "new"
    PAID = "paid"


class Size(Enum):
    SMALL = 1
    LARGE = 2


class Level(IntEnum):
    LOW = 0
    HIGH = 9


class Attachment(EmbeddedJsonModel):
    data: bytes
    price: Decimal = Decimal("19.90")
    at: datetime = datetime(2020, 1, 1, 9)


class Plain(pydantic.BaseModel):
    ratio: float


EAST = timezone(timedelta(hours=8))
MOMENT = datetime(2024, 2, 29, 9, 0, 0, 1)

# These have an order, so each is also found by equality and sorted. They are listed in that order.
ORDERED = {
    "str": (str, ["", "\0", "\t\n", " lead", '"', "\\", "`", "a" * 5000, "lead", "Иван", "😀"]),
    "int": (int, [-(2**70), -(2**63), 0, 2**53, 2**53 + 1, 2**63, 2**64 + 1, 10**400]),
    "none first": (None | int, [None, -1, 0]),
    "float": (float, [-1.7976931348623157e308, -0.0, 5e-324, 0.1 + 0.2, 1.0, 1e22, 1.2345678901234567e25]),
    "decimal": (
        Decimal,
        [*map(Decimal, ["-0.00", "1E-400", "0.1", "19.90", "1E+2", "101.00", "12345678901234567.89", "1E+400"])],
    ),
    "bool": (bool, [False, True]),
    "bytes": (bytes | None, [None, b"", b"\0", b"aGk=", b"hi", b"\xfb\xff"]),
    "optional bytes": (Optional[bytes], [None, b"hi"]),  # noqa: UP045
    "datetime": (
        datetime | None,
        [None, datetime.min, datetime(1969, 12, 31), MOMENT.replace(tzinfo=EAST), MOMENT, datetime.max],
    ),
    "aware": (pydantic.AwareDatetime, [MOMENT.replace(tzinfo=UTC), datetime(9999, 12, 31, tzinfo=EAST)]),
    "naive": (pydantic.NaiveDatetime, [MOMENT, datetime(9999, 12, 31)]),
    "date": (date | None, [None, date.min, date(1969, 12, 31), date(1970, 1, 1), date(2024, 2, 29), date.max]),
    "time": (time, [time(0), time(9, 30, 0, 1), time.max]),
    "timedelta": (timedelta, [timedelta(-1, 0, 1), timedelta(0), timedelta(0, 0, 1), timedelta(400), timedelta.max]),
    "str enum": (Status, list(Status)),
    "plain enum": (Size, list(Size)),
    "int enum": (Level, list(Level)),
    "int literal": (Literal[1, 2], [1, 2]),
    "str literal": (Literal["a", "b"], ["a", "b"]),
    "uuid": (UUID, [UUID(int=0), UUID(int=2**128 - 1)]),
    "path": (Path, [Path("/a b/c"), Path("x")]),
    "email": (pydantic.EmailStr, ["Bob@x.com", "bob+a.b@x.com", "bob@x.com"]),
    "url": (pydantic.HttpUrl, [pydantic.HttpUrl("https://example.com/a?b=c")]),
    "secret": (pydantic.SecretStr, [pydantic.SecretStr("hunter2")]),
    "ipv4": (IPv4Address, [IPv4Address("9.0.0.0"), IPv4Address("10.0.0.0")]),
    "ipv6": (IPv6Address, [IPv6Address("2001:db8::1"), IPv6Address("2001:db8::2")]),
    "network": (IPv4Network, [IPv4Network("10.0.0.0/8")]),
}
COMPOUND = {
    "point": (Coordinates, [Coordinates(latitude=36.121960123456, longitude=-115.17172)]),
    "texts": (list[str], [[], ["a|b", "", "A"]]),
    "tuple of texts": (tuple[str, ...], [(), ("a", "b")]),
    "list of bytes": (list[bytes], [[b"hi", b"\xff"]]),
    "dict of bytes": (dict[str, bytes], [{"a": b"hi"}]),
    "list of numbers": (list[Decimal | None], [[Decimal("19.90"), None, Decimal("12345678901234567.89")]]),
    "list of floats": (list[float], [[0.1 + 0.2, 1.2345678901234567e25]]),
    "tuple of times": (tuple[datetime, date], [(MOMENT, date.max)]),
    "set of dates": (set[date], [{date.min}]),
    "dict of times": (dict[int, datetime], [{1: MOMENT, 2: datetime.max}]),
    "deque": (deque[int], [deque([2**70])]),
    "dict": (dict, [{"_salt": 1, "_sale": 2}, {"a": 1, "a~": 2, "a~~": "3", "_rlj": None, "_rlj_expires": 1}]),
    "any": (Any, [None, 1, 1.0, "1", True, [1, {"a": None}], 2**70]),
    "union": (int | str, [1, "1"]),
    "embedded": (Attachment | None, [None, Attachment(data=b"hi")]),
    "list of embedded": (list[Attachment], [[Attachment(data=b"\xff"), Attachment(data=b"")]]),
    "plain model": (Plain, [Plain(ratio=0.1 + 0.2)]),
}


def holder(db, annotation, index=True):
    class Holder(db.base(), index=True):
        id: int = Field(primary_key=True)
        value: annotation = Field(index=index)

    return Holder


def exactly(value):
    """What `==` overlooks: a Decimal's scale, a time's offset, the type."""
    return (value, value.isoformat() if isinstance(value, datetime) else repr(value))


def assert_round_trip(Holder, values):
    Holder.add([Holder(id=number, value=value) for number, value in enumerate(values)])
    wanted, rows = list(map(exactly, values)), Holder.find().sort_by("id")
    assert [exactly(Holder.get(number).value) for number in range(len(values))] == wanted
    assert [exactly(row.value) for row in rows] == wanted
    assert [exactly(value) for (value,) in rows.select(Holder.value)] == wanted
    assert Holder.find().count() == len(values)


@pytest.mark.parametrize("name", ORDERED | COMPOUND)
def test_each_type_reads_back_as_it_was(each_backend, name):
    annotation, values = (ORDERED | COMPOUND)[name]
    assert_round_trip(holder(each_backend, annotation), values)


@pytest.mark.parametrize("name", ORDERED)
def test_each_type_is_found_and_sorted(each_backend, name):
    annotation, values = ORDERED[name]
    Holder = holder(each_backend, annotation)
    Holder.add([Holder(id=-number, value=value) for number, value in enumerate(values)])
    ids = [-number for number in range(len(values))]
    assert [row.id for row in Holder.find().sort_by("value").limit(20)] == ids
    for number, value in enumerate(values):
        assert [row.id for row in Holder.find(Holder.value == value)] == [-number]
        if value is not None:
            assert [row.id for row in Holder.find(Holder.value > value).sort_by("value")] == ids[number + 1 :]


@pytest.mark.parametrize("name", [name for name, (_, values) in ORDERED.items() if None not in values])
def test_each_type_can_be_a_primary_key(each_backend, name):
    annotation, values = ORDERED[name]

    class Keyed(each_backend.base(), index=True):
        id: annotation = Field(primary_key=True)

    Keyed.add([Keyed(id=value) for value in values])
    assert [Keyed.get(value).id for value in values] == values
    assert [row.id for row in Keyed.find().sort_by("id").limit(20)] == values
    assert Keyed.find(Keyed.id << values).count() == len(values)
    listed = Keyed.get_many(list(Keyed.all_pks()))
    assert len(listed) == len(values) and all(Keyed(id=value) in listed for value in values)


OFFSETS = st.none() | st.integers(-23 * 60, 23 * 60).map(lambda minutes: timezone(timedelta(minutes=minutes)))
DRAWN = {
    float: st.floats(allow_nan=False, allow_infinity=False) | st.integers(0, 10**15).map(lambda n: n / 1000),
    Decimal: st.builds(lambda n, e: Decimal(f"{n}E{e}"), st.integers(-(10**20), 10**20), st.integers(-20, 5)),
    datetime: st.datetimes(timezones=OFFSETS)
    | st.datetimes(datetime(1970, 1, 1), datetime(2100, 1, 1), timezones=st.just(UTC)),
    timedelta: st.timedeltas(),
    date: st.dates(),
    str: st.text(),
}


@pytest.mark.parametrize("annotation", DRAWN)
def test_drawn_values_read_back_as_they_were(each_backend, annotation):
    @settings(max_examples=int(os.environ.get("RLJ_CASES", 100)) // 20)
    @given(st.lists(DRAWN[annotation], min_size=30, max_size=30))
    def check(values):
        assert_round_trip(holder(each_backend, annotation), values)

    check()


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (float, math.nan),
        (float | None, math.inf),
        (list[float | None], [-math.inf]),
        (dict, {"pair": (1, 2)}),
        (dict, {1: "key is not text"}),
        (Any, MOMENT),
        (Any, Decimal("1.10")),
        (Any, object()),
        (bytes | str, "text"),
        (str, "\ud800"),
    ],
)
def test_what_would_come_back_changed_is_refused(each_backend, annotation, value):
    Holder = holder(each_backend, annotation)
    with pytest.raises(StorageError, match="Holder 7"):
        Holder.model_construct(id=7, value=value).save()
    assert Holder.find().all() == []


@contextmanager
def host_in(zone):
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TZ", zone)
            clock.tzset()
            yield
    finally:
        clock.tzset()


def test_the_hosts_time_zone_changes_nothing(each_backend):
    Holder = holder(each_backend, datetime)
    naive, aware = datetime(2024, 1, 1, 9), datetime(2024, 1, 1, 9, tzinfo=EAST)
    with host_in("JST-9"):
        Holder.add([Holder(id=1, value=naive), Holder(id=2, value=aware)])
    for zone in ("UTC0", "MSK-3"):
        with host_in(zone):
            assert [exactly(row.value) for row in Holder.get_many([1, 2])] == [exactly(naive), exactly(aware)]
            assert Holder.find(Holder.value == naive).first().id == 1
            assert Holder.find(Holder.value == aware.astimezone(UTC)).first().id == 2


def test_both_passes_of_a_repeated_hour_are_kept(each_backend):
    Holder = holder(each_backend, datetime)
    passes = [datetime(2024, 10, 27, 2, 30, fold=fold, tzinfo=ZoneInfo("Europe/Berlin")) for fold in (0, 1)]
    Holder.add([Holder(id=moment.fold, value=moment) for moment in passes])
    assert [Holder.find(Holder.value == moment).first().value.isoformat() for moment in passes] == [
        "2024-10-27T02:30:00+02:00",
        "2024-10-27T02:30:00+01:00",
    ]
