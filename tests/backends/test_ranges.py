"""Ranges, top N, prefixes and keyset paging, against brute force."""

import operator
import sys
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from ipaddress import IPv4Address, IPv6Address
from random import Random

import pytest

from rlj_om import Field
from tests.support.lookup_tables import id_set, ids, in_pages, model, stages

OPERATORS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq]
LETTERS = ["a", "b", "B", " ", "\0", "\1", "\2", "\\", "|", "é", "ß", "я", "\ud7ff", "\ue000", "😀", "\U0010ffff"]
NOON = datetime(2024, 2, 29, 12, tzinfo=UTC)
TICK = timedelta(microseconds=1)


def text(random):
    return "".join(random.choices(LETTERS, k=random.randrange(4)))


def signed(*numbers):
    return [*numbers, *(-number for number in numbers)]


# For each type, values that stock redis-om can store too, and values that it cannot.
VALUES = {
    int: (signed(0, 1, 9, 10, 11, 100, 2**53 - 1, 2**53, 2**53 + 1, 2**63 - 1), signed(2**64 + 1, 10**41, 10**400)),
    float: (
        signed(0.0, 0.1, 0.30000000000000004, 0.3, 0.15838287025480557, 1e22, 7.71e56, 1e-300, 1e-41),
        signed(5e-324, sys.float_info.max, 1e308),
    ),
    Decimal: (
        signed(*map(Decimal, ["0", "19.9", "19.90", "19.91", "1E+3", "12345678901234567.89", "12345678901234567.88"])),
        [*map(Decimal, ["1E+400", "-1E+400", "1E-400", "-1E-400", "0." + "3" * 40, "0." + "3" * 41])],
    ),
    datetime: (
        [NOON, NOON + TICK, NOON - TICK, NOON.astimezone(timezone(timedelta(hours=9))), datetime.fromtimestamp(0, UTC)],
        [datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC), datetime(1969, 12, 31, tzinfo=UTC) + TICK],
    ),
    date: ([date(2024, 2, 28), date(2024, 2, 29), date(1970, 1, 1), date(1969, 12, 31)], [date.min, date.max]),
    timedelta: (signed(timedelta(0), TICK, timedelta(days=3), timedelta(days=3) + TICK), signed(timedelta(days=10**6))),
    time: ([time.min, time(0, 0, 0, 1), time(9), time(10), time.max], []),
    bool: ([False, True], []),
    bytes: ([b"a", b"ab", b"b"], [b"", b"\0", b"\0\0", b"a\0", b"\xff", b"\xff\xff"]),
    IPv4Address: ([*map(IPv4Address, [0, 9, 10, 255, 256, 2**31, 2**32 - 1])], []),
    IPv6Address: ([*map(IPv6Address, [0, 1, 2**64, 2**64 + 1, 2**127, 2**128 - 2, 2**128 - 1])], []),
    str: ([text(Random(seed)) for seed in range(40)], []),
}


def ordered(rows, descending=False):
    """NULL first, and ties by the primary key."""
    by_key = sorted(rows, key=lambda row: row.id)
    return sorted(by_key, key=lambda row: (row.value is not None, row.value), reverse=descending)


def check_ranges(db, kind, page_budget):
    random, (common, extreme) = Random(1), VALUES[kind]
    Row = model(db, db.base(), value=(kind | None, Field(index=True)))

    def one_of(values):
        return lambda _: {"value": None if random.random() < 0.1 else random.choice(values)}

    for rows in stages(db, Row, one_of(common + extreme), random, page_budget, stock_fields_for=one_of(common)):
        assert id_set(Row.find(Row.value == None)) == id_set(row for row in rows if row.value is None)
        present = [row for row in rows if row.value is not None]
        for value in common + extreme:
            test, other = random.choice(OPERATORS), random.choice(present).value
            assert id_set(Row.find(Row.value == value)) == id_set(row for row in present if row.value == value), value
            matching = [row for row in present if test(row.value, value)]
            assert id_set(Row.find(test(Row.value, value))) == id_set(matching), (test, value)
            descending, count = random.random() < 0.5, random.randint(1, 12)
            query = Row.find(test(Row.value, value), Row.value <= other).sort_by("-value" if descending else "value")
            expected = ordered([row for row in matching if row.value <= other], descending)
            assert ids(query.limit(count)) == ids(expected[:count]), (test, value, other)
        for order in ("value", "-value"):
            pages = in_pages(Row.find().sort_by(order), 7)
            assert [row.id for page in pages for row in page] == ids(ordered(rows, order == "-value"))


@pytest.mark.parametrize("kind", VALUES, ids=lambda kind: kind.__name__)
def test_every_ordered_type(each_backend, kind, page_budget):
    check_ranges(each_backend, kind, page_budget)


def test_every_server(any_db, page_budget):
    check_ranges(any_db, datetime, page_budget)


@pytest.mark.parametrize("kind", [int, float, Decimal])
def test_bounds_of_another_number_type(each_backend, kind):
    Row = model(each_backend, each_backend.base(), value=(kind, Field(index=True)))
    rows = Row.add([Row(id=n, value=value) for n, value in enumerate(signed(0, 1, 2, 3, 2**53, 2**53 + 2))])

    for bound in signed(2, 2.0, 2.5, Decimal("0.5"), 2**53 + 1, 10**400, Decimal("1E+400"), float("inf")):
        for test in OPERATORS:
            assert id_set(Row.find(test(Row.value, bound))) == id_set(r for r in rows if test(r.value, bound))


@pytest.mark.parametrize("exact", [True, False], ids=["exact", "folded"])
def test_prefixes(each_backend, page_budget, exact):
    random, fold = Random(2), str if exact else str.casefold
    Row = model(each_backend, each_backend.base(), value=(str, Field(index=True, case_sensitive=exact)))

    for rows in stages(each_backend, Row, lambda _: {"value": text(random)}, random, page_budget, count=120):
        for prefix in ["", "SS", *LETTERS, *(row.value[:2] for row in random.sample(rows, 10))]:
            query = Row.find(Row.value.startswith(prefix))
            expected = sorted((fold(row.value), row.id) for row in rows if fold(row.value).startswith(fold(prefix)))
            assert id_set(query) == sorted(key for _, key in expected), prefix
            assert ids(query.sort_by("value").limit(3)) == [key for _, key in expected[:3]], prefix


@pytest.mark.parametrize("kind", [int, str, Decimal, date], ids=lambda kind: kind.__name__)
def test_a_list_matches_by_any_item(each_backend, page_budget, kind):
    random, values = Random(3), VALUES[kind][0]
    Row = model(each_backend, each_backend.base(), items=(list[kind], Field(index=True)))

    def fields(_):
        return {"items": random.choices(values, k=random.randrange(4))}

    for rows in stages(each_backend, Row, fields, random, page_budget):
        for _ in range(10):
            a, b = random.choices(values, k=2)
            assert id_set(Row.find(Row.items << [a, b])) == id_set(r for r in rows if {a, b} & set(r.items))
            expected = [r for r in rows if any(x >= a for x in r.items) and any(x < b for x in r.items)]
            assert id_set(Row.find(Row.items >= a, Row.items < b)) == id_set(expected)


def test_ranges_of_a_text_primary_key(any_db):
    class Row(any_db.base(), index=True):
        id: str = Field(primary_key=True)

        class Meta:
            partitions = any_db.partitions

    keys = sorted({*VALUES[str][0], "rlj:meta", "index:hash"} - {""})
    Row.add([Row(id=key) for key in keys])

    assert [row.id for page in in_pages(Row.find(), 5) for row in page] == keys
    assert id_set(Row.find(Row.id > "a", Row.id <= "é")) == [key for key in keys if "a" < key <= "é"]
    assert id_set(Row.find(Row.id.startswith("rlj"))) == ["rlj:meta"]
