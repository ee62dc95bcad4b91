"""A composite primary key serves the conditions and orders on its leading fields, as it does in SQLite."""

import itertools
import operator
import random
import sqlite3
from collections import Counter
from datetime import date
from decimal import Decimal

import pytest

import rlj_om
from rlj_om import Field, Rel, func, relation

TEXTS = ["", "a", "a\0", "a\1", "a\1\3", "a\1\4b", "a,b", "b", "é"]
VALUES = {
    int: [-11, -2, 0, 3, 10, 2**60],
    str: TEXTS,
    bytes: [text.encode() for text in TEXTS],
    Decimal: [Decimal(text) for text in ("-1.5", "-1", "0", "1", "1.25", "10")],
    date: [date(2030, 1, day) for day in (1, 2, 10, 11)],
    bool: [False, True],
}
COMPARISONS = {"=": operator.eq, "!=": operator.ne, "<": operator.lt, ">=": operator.ge}


def for_sqlite(value):
    """Return a value that SQLite sorts in the same way. Text goes as bytes, since it may hold NUL."""
    convert = {str: str.encode, Decimal: float, date: date.isoformat}.get(type(value))
    return convert(value) if convert else value


@pytest.mark.parametrize("types", [(int, str, int), (str, bytes, str), (Decimal, date, bool)])
def test_pages_are_those_of_sqlite(any_db, types):
    first, second, third = types

    class Cell(any_db.base()):
        a: first
        b: second
        c: third
        number: int

        class Meta:
            composite_key = ("a", "b", "c")
            partitions = any_db.partitions

    draw, values = random.Random(7), dict(zip("abc", map(VALUES.get, types), strict=True))
    keys = [key for key in itertools.product(*values.values()) if draw.random() < 0.7]
    Cell.add([Cell(a=a, b=b, c=c, number=number) for number, (a, b, c) in enumerate(keys)])
    oracle = sqlite3.connect(":memory:")
    oracle.execute("create table cell (number, a, b, c)")
    oracle.executemany("insert into cell values (?, ?, ?, ?)", [(n, *map(for_sqlite, k)) for n, k in enumerate(keys)])
    for _ in range(20):
        query, tests, parameters = Cell.find(), ["true"], []
        for name in draw.choice(["", "a", "a", "ab", "ab", "aa", "abb", "abc", "ac"]):
            sign = draw.choice(["=", "=", "=", "in", *COMPARISONS])
            given = draw.sample(values[name], 2 if sign == "in" else 1)
            field = getattr(Cell, name)
            query = query.where(field << given if sign == "in" else COMPARISONS[sign](field, *given))
            tests.append(f"{name} {sign} ({', '.join('?' * len(given))})")
            parameters += map(for_sqlite, given)
        order = draw.choice(["", "", "a", "b", "-b", "c", "a b", "-a -b -c", "b c", "b -c", "-b -c"]).split()
        unsorted, query = query, query.sort_by(*order) if order else query
        sort_keys = [f"{name[1]} desc" if name[0] == "-" else name for name in (*order, "a", "b", "c")]
        statement = f"select number from cell where {' and '.join(tests)} order by {', '.join(sort_keys)}"
        expected = [number for (number,) in oracle.execute(statement, parameters)]
        assert sorted(cell.number for cell in query) == sorted(expected), statement
        assert [cell.number for cell in query.page(offset=2, limit=3)] == expected[2:5], statement
        seconds = [keys[number][1] for number in expected]
        extremes = (min(seconds, default=None), max(seconds, default=None))
        assert unsorted.select(func.min(Cell.b), func.max(Cell.b)).all() == [extremes], statement
        assert unsorted.count() == len(expected), statement
        for fields in ([Cell.a], [Cell.a, Cell.b]):
            groups = unsorted.group_by(*fields).select(*fields, func.count())
            sizes = Counter(keys[number][: len(fields)] for number in expected)
            assert sorted(groups) == sorted((*group, size) for group, size in sizes.items()), statement
        page = query.paginate(3)
        assert [cell.number for cell in page.items] == expected[:3], statement
        if page.next:
            later = query.paginate(3, page.next)
            assert [cell.number for cell in later.items] == expected[3:6], statement
            assert query.paginate(3, later.previous).items == page.items, statement
    oracle.close()


@pytest.mark.parametrize("has_foreign_key", [False, True])
def test_pages_and_counts_of_one_parent_read_few_rows(db, has_foreign_key):
    Base = db.base()

    class Event(Base):
        id: int = Field(primary_key=True)

    class Ticket(Base):
        eventid: int = Field(foreign_key=Event.id) if has_foreign_key else Field()
        seat: int

        class Meta:
            composite_key = ("eventid", "seat")

    Event.add([Event(id=eventid) for eventid in range(4)])
    Ticket.add([Ticket(eventid=eventid, seat=seat) for eventid in range(4) for seat in range(400)])
    tickets = Ticket.find(Ticket.eventid == 2)
    for query, seats in [
        (tickets, range(400)),
        (tickets.sort_by("seat"), range(400)),
        (tickets.sort_by("-seat"), range(399, -1, -1)),
        (tickets.where(Ticket.seat >= 100).sort_by("eventid", "seat"), range(100, 400)),
    ]:
        cursor = query.paginate(200).next
        with rlj_om.trace() as calls:
            pages = [query.paginate(5), query.paginate(5, cursor)]
        assert [ticket.seat for page in pages for ticket in page.items] == [*seats[:5], *seats[200:205]]
        assert max(call.rows_read for call in calls) <= 20
    with rlj_om.trace() as calls:
        assert len(tickets.all()) == 400
    assert calls[0].rows_read == 400
    by_event = Ticket.find().group_by(Ticket.eventid).select(Ticket.eventid, func.count())
    joined = Event.find().left_join(Ticket, Ticket.eventid == Event.id).where(Ticket.seat >= 100)
    with rlj_om.trace() as calls:
        assert tickets.count() == 400
        assert sorted(by_event.all()) == [(eventid, 400) for eventid in range(4)]
        assert joined.where(Event.id == 1).group_by(Event.id).select(func.count()).all() == [(300,)]
    assert [call.rows_read for call in calls] == [0, 4, 1]
    with rlj_om.transaction():
        tickets.where(Ticket.seat < 2).delete()
        Ticket.create(eventid=2, seat=400)
        assert tickets.count() == dict(by_event.all())[2] == 399


def test_first_rows_of_each_parent_read_only_themselves(db):
    Base = db.base()

    class Meter(Base):
        id: int = Field(primary_key=True)
        billed: int
        readings: Rel[list["Reading"]] = relation()

    class Reading(Base):
        meterid: int = Field(foreign_key=Meter.id)
        hour: int

        class Meta:
            composite_key = ("meterid", "hour")

    hours = {0: range(-5, 100), 1: range(0, 200, 2), 2: range(0), 3: range(7, 198)}
    Meter.add([Meter(id=meterid, billed=195) for meterid in hours])
    Reading.add([Reading(meterid=meterid, hour=hour) for meterid in hours for hour in hours[meterid]])
    meters, own = Meter.find().sort_by("id"), Reading.find(Reading.meterid == Meter.id)

    def included(readings):
        return [[reading.hour for reading in meter.readings] for meter in meters.include(readings)]

    def for_each_meter(subquery):
        return [value for (value,) in meters.select(subquery.scalar())]

    def check():
        latest = [max(each, default=None) for each in hours.values()]
        assert included(Meter.readings.limit(2)) == [list(each[:2]) for each in hours.values()]
        assert included(Meter.readings.sort_by("-hour").limit(2)) == [list(each[:-3:-1]) for each in hours.values()]
        assert for_each_meter(own.sort_by("-hour").select(Reading.hour)) == latest
        assert for_each_meter(own.select(func.max(Reading.hour))) == latest
        grouped = meters.left_join(Reading).group_by(Meter.id).select(func.max(Reading.hour))
        assert [hour for (hour,) in grouped] == latest
        unbilled = [sum(hour > 195 for hour in each) for each in hours.values()]
        assert for_each_meter(own.where(Reading.hour > Meter.billed).select(func.count())) == unbilled
        assert len(Reading.find(Reading.meterid == 1, Reading.hour > 195).all()) == unbilled[1]
        newest = Reading.find().join(Meter).where(Meter.id > 0).sort_by("-hour").limit(4)
        in_order = sorted((-hour, meterid) for meterid in (1, 2, 3) for hour in hours[meterid])
        assert [(-reading.hour, reading.meterid) for reading, _ in newest] == in_order[:4]

    with rlj_om.trace() as calls:
        check()
    assert max(call.rows_read for call in calls) <= 20
    with rlj_om.transaction():
        Reading.find(Reading.meterid == 1, Reading.hour == 198).delete()
        Reading.create(meterid=2, hour=196)
        hours |= {1: range(0, 198, 2), 2: [196]}
        check()
