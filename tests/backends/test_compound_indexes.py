"""A compound index sorts every kind of value, and every kind of key, as a sort of the rows does."""

from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from ipaddress import ip_address

import pytest
from pydantic import IPvAnyAddress

from rlj_om import EmbeddedJsonModel, Field, Rollup, alias, func
from tests.support.indexed_sales import TEXTS
from tests.support.lookup_tables import ids, in_pages, model

NOON = datetime(2020, 1, 1, 12, tzinfo=UTC)
RISING = {
    int: [-(10**50), -100, -11, -10, -1, 0, 1, 10, 11, 100, 2**53, 2**53 + 1, 10**50],
    float: [-1e300, -0.5, -1e-300, 0.0, 1e-300, 0.1, 0.15, 1e300],
    Decimal: [*map(Decimal, ["-1.01", "-1", "0", "1E-60", "1", "1.001", "1E+60"])],
    str: sorted(TEXTS),
    bytes: [b"", b"\0", b"\0\0", b"a", b"\xff"],
    bool: [False, True],
    datetime: [NOON.replace(year=1900), NOON.replace(tzinfo=timezone(timedelta(hours=3))), NOON],
    date: [date(1, 1, 1), date(2020, 1, 1), date(2020, 1, 2)],
    time: [time(0), time(0, 0, 1), time(23)],
    timedelta: [timedelta(-1), timedelta(0), timedelta(microseconds=1)],
    IPvAnyAddress: [*map(ip_address, ["9.0.0.1", "10.0.0.1", "::1"])],
}


@pytest.mark.parametrize("kind", list(RISING), ids=lambda kind: kind.__name__)
def test_each_kind_in_both_directions(alone, traffic, kind):
    values = [None, *RISING[kind]]
    meta = {"indexes": [("side", "up", "twin"), ("side", "-down", "twin")]}
    Row = model(alone, alone.base(), meta=meta, side=int, up=kind | None, down=kind | None, twin=int)
    Row.add([Row(id=n, side=0, up=values[n // 2], down=values[n // 2], twin=n % 2) for n in range(2 * len(values))])
    rising, found = list(range(2 * len(values))), Row.find(Row.side == 0)
    falling = sorted(rising, key=lambda n: (-(n // 2), n))
    for keys, expected in [(("up", "twin"), rising), (("-up", "-twin"), rising[::-1]), (("-down", "twin"), falling)]:
        assert ids(traffic.of(found.sort_by(*keys).offset(1).limit(len(rising) - 2))) == expected[1:-1]
        assert traffic.rows == len(rising) - 2
        assert [row.id for page in in_pages(found.sort_by(*keys), 3) for row in page] == expected
    for column in (Row.up, Row.down):
        for rank, value in enumerate(RISING[kind]):
            above = len(values) - 2 - rank
            counts = [found.where(test).count() for test in (column < value, column == value, column > value)]
            assert counts == [2 * rank, 2, 2 * above]


def test_text_and_composite_keys_settle_ties(each_backend):
    base = each_backend.base()

    class Word(base, index=True):
        text: str = Field(primary_key=True)
        size: int

        class Meta:
            indexes = [("size",)]

    class Pair(base, index=True):
        a: str
        b: int
        size: int

        class Meta:
            composite_key = ("a", "b")
            indexes = [("size",), ("b", "-a")]

    texts = sorted({*TEXTS, "rlj:a", "z"} - {""})
    pairs = [(a, b) for a in texts for b in (9, 10)]
    Word.add([Word(text=text, size=1) for text in texts])
    Pair.add([Pair(a=a, b=b, size=1) for a, b in pairs])
    for Model, keys in ((Word, texts), (Pair, pairs)):
        for order, expected in ((["size"], keys), (["-size"], keys), (["-size", "-pk"], keys[::-1]), (["pk"], keys)):
            query = Model.find().sort_by(*order)
            assert [query.offset(n).first().pk for n in range(len(keys))] == expected
    assert [pair.a for pair in Pair.find(Pair.b == 9).sort_by("-a").page(1, 50)] == texts[-2::-1]
    assert sorted(Pair.find().group_by(Pair.b).select(Pair.b, func.count(Pair.pk))) == [
        (9, len(texts)),
        (10, len(texts)),
    ]


class Address(EmbeddedJsonModel):
    city: str = Field(case_sensitive=False)


def test_an_embedded_field_that_ignores_case(each_backend, traffic):
    Row = model(
        each_backend, each_backend.base(), meta={"indexes": [("address__city", "-age")]}, address=Address, age=int
    )
    Row.add([Row(id=n, address={"city": city}, age=n) for n, city in enumerate(["Oslo", "OSLO", "Bern", "oslo"])])
    in_oslo = Row.find(Row.address.city == "oSLo")
    assert (ids(traffic.of(in_oslo.sort_by("-age").limit(2))), traffic.rows) == ([3, 1], 2)
    assert in_oslo.count() == 3
    by_city = Row.find().group_by(Row.address.city).select(Row.address.city, func.count())
    assert sorted((city.lower(), count) for city, count in by_city) == [("bern", 1), ("oslo", 3)]


class Level(Enum):
    LOW = 1
    HIGH = 2


@pytest.mark.parametrize("as_values", [False, True])
def test_a_rollup_by_an_enum_in_a_self_join(each_backend, as_values):
    class Staff(each_backend.base(), index=True, use_enum_values=as_values):
        id: int = Field(primary_key=True)
        boss: int | None
        level: Level

        class Meta:
            rollups = [Rollup(by="level"), Rollup(by="boss")]

    Staff.add([Staff(id=n, boss=n // 3 if n else None, level=1 + (n < 2)) for n in range(7)])
    by_level = Staff.find().group_by(Staff.level).select(Staff.level, func.count())
    assert dict(by_level.all()) == {Staff.get(0).level: 2, Staff.get(6).level: 5}
    under = alias(Staff)
    teams = Staff.find().join(under, on=under.boss == Staff.id).group_by(Staff.id).select(Staff.id, func.count())
    assert "rollup by boss" in teams.explain()
    assert dict(teams.all()) == {0: 2, 1: 3, 2: 1}
    assert Staff.find().sort_by("id").offset(10**30).limit(2).all() == []
