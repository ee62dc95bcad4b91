"""A compound index serves its later fields past one that the query leaves free, if that has few values."""

import random
import sqlite3
from contextlib import closing, nullcontext
from datetime import date, timedelta
from enum import Enum

import pytest

import rlj_om
from rlj_om import Field, func
from rlj_om.read import skipping
from tests.support.accounts import elsewhere

STATES = ["new", None, "paid", "new", "", "held", None]


def traced(query):
    with rlj_om.trace() as calls:
        return query.all(), calls[0]


def test_filters_pages_and_extremes_skip_a_free_field(db):
    class Bill(db.base(), index=True):
        id: int = Field(primary_key=True)
        team: int
        state: str | None
        due: int | None
        size: int

        class Meta:
            indexes = [("-state", "due"), ("team", "state", "size")]

    bills = [(n, n % 3 // 2, STATES[n % 7], n * 7 % 300 if n % 50 else None, n * 11 % 450) for n in range(900)]
    Bill.add(Bill(**dict(zip(("id", "team", "state", "due", "size"), bill, strict=True))) for bill in bills)
    oracle = sqlite3.connect(":memory:")
    oracle.execute("create table bill (id primary key, team, state, due, size)")
    oracle.executemany("insert into bill values (?, ?, ?, ?, ?)", bills)
    ids, rows = Bill.find().select(Bill.id), "select id from bill"
    newest = ids.sort_by("-due").limit(5)
    cases = [
        (newest, f"{rows} order by due desc, id limit 5"),
        (ids.sort_by("due", "state").offset(15).limit(6), f"{rows} order by due, state, id limit 6 offset 15"),
        (ids.where(Bill.due == 14).sort_by("id"), f"{rows} where due = 14 order by id"),
        (ids.where(Bill.due == None).sort_by("id"), f"{rows} where due is null order by id"),
        (ids.where(Bill.due > 292).sort_by("id"), f"{rows} where due > 292 order by id"),
        (ids.where(Bill.team == 0).sort_by("size").limit(4), f"{rows} where team = 0 order by size, id limit 4"),
        (ids.sort_by("-size").limit(4), f"{rows} order by size desc, id limit 4"),  # past two fields
        (Bill.find().select(func.min(Bill.due), func.max(Bill.due)), "select min(due), max(due) from bill"),
        (Bill.find(Bill.team == 0).select(func.max(Bill.size)), "select max(size) from bill where team = 0"),
        (Bill.find(Bill.due < 9).select(func.sum(Bill.size)), "select sum(size) from bill where due < 9"),
    ]

    def assert_right_and_cheap():
        for query, sql in cases:
            found, call = traced(query)
            assert found == oracle.execute(sql).fetchall(), sql
            assert call.rows_read <= 150, sql
            assert list(query.stream()) == found, sql

    assert_right_and_cheap()
    with rlj_om.trace() as calls:
        found = rlj_om.sql("select id from Bill order by due desc, id limit 5", models=[Bill])
    assert list(found) == newest.all()
    assert sum(call.rows_read for call in calls) <= 150
    for analyze in (False, True):
        assert newest.explain(analyze=analyze).startswith("First list the values of Bill.state")
    pages = [ids.sort_by("due").paginate(12)]
    with rlj_om.trace() as calls:
        for _ in range(3):
            pages.append(ids.sort_by("due").paginate(12, pages[-1].next))
    assert [row for page in pages for row in page.items] == oracle.execute(f"{rows} order by due, id").fetchmany(48)
    assert max(call.rows_read for call in calls) <= 100

    with rlj_om.transaction():
        Bill.create(id=2000, team=0, state="late", due=400, size=-1)  # a state that the index lacks
        Bill.get(2).update(state="void", due=299)
        oracle.execute("insert into bill values (2000, 0, 'late', 400, -1)")
        oracle.execute("update bill set state = 'void', due = 299 where id = 2")
        assert_right_and_cheap()
    with pytest.raises(rlj_om.ConflictError), rlj_om.transaction():
        newest.all()
        elsewhere(lambda: Bill.create(id=2001, team=0, state="urgent", due=900, size=0))
        Bill.create(id=2002, team=1, state=None, due=0, size=0)
    oracle.close()


def test_drawn_reads_and_writes_skip_to_rows_with_new_values(db, monkeypatch):
    class Bill(db.base(), index=True):
        id: int = Field(primary_key=True)
        state: str | None
        due: int
        tries: int = 0

        class Meta:
            indexes, exclusive = [("state", "due")], True

    draw, listings = random.Random(1), []
    dues = {n: draw.randrange(300) for n in range(600)}
    Bill.add(Bill(id=n, state=draw.choice(STATES), due=due) for n, due in dues.items())
    list_values = skipping.listed_values

    def list_and_record(*arguments):
        listings.append((yield from list_values(*arguments)))
        return listings[-1]

    def move(number, due):
        Bill.get(number).update(state=f"moved {number % 5}", due=due)
        dues[number] = due

    monkeypatch.setattr(skipping, "listed_values", list_and_record)
    for _ in range(12):
        least, offset, sign = draw.randrange(260, 285), draw.choice([0, 3]), draw.choice([1, -1])
        query = Bill.find(Bill.due >= least).sort_by("due" if sign > 0 else "-due", "id").offset(offset).limit(6)
        listings.clear()
        with draw.choice([nullcontext, rlj_om.transaction])():
            move(draw.randrange(600), draw.choice([least, 299]))
            ordered = sorted((n for n in dues if dues[n] >= least), key=lambda n: (sign * dues[n], n))
            expected = ordered[offset : offset + 6]
            assert [bill.id for bill in draw.choice([query.all, query.stream])()] == expected
            assert Bill.find(Bill.due >= least).update(tries=Bill.tries + 1) == len(ordered)
            claimed = [bill.id for bill in query.offset(0).limit(2).claim(due=0)]
            assert sorted(claimed) == sorted(ordered[:2])
            dues |= dict.fromkeys(claimed, 0)
        assert any(listings)

    listings.clear()
    with closing(Bill.find().select(Bill.id).sort_by("-due").limit(1).watch()) as answers:
        next(answers)
        assert any(listings)
        Bill.create(id=1000, state="unheard of", due=1000)
        assert next(answers) == [(1000,)]


class Shift(Enum):
    EARLY = "early"
    LATE = "late"


def test_keys_and_unique_constraints_skip_too_unless_the_values_are_many(db):
    class Slot(db.base(), index=True):
        shift: Shift
        number: int
        day: date
        desk: int
        owner: int
        made: int

        class Meta:
            composite_key = ("shift", "number")
            unique_together = [("day", "desk")]
            indexes = [("owner", "made")]

    days, shifts = [date(2024, 1, 1) + timedelta(n) for n in range(3)], list(Shift)
    Slot.add(
        Slot(shift=shifts[n % 2], number=n // 2, day=days[n % 3], desk=n // 3, owner=n // 2, made=n) for n in range(400)
    )
    made = Slot.find().select(Slot.made).sort_by("made")
    for test, expected in [(Slot.number == 7, [(14,), (15,)]), (Slot.desk == 7, [(21,), (22,), (23,)])]:
        found, call = traced(made.where(test))
        assert found == expected
        assert call.rows_read <= 10

    few = made.where(Slot.day == days[0], Slot.desk < 5)
    for query in (few, made.where(Slot.owner == 3).limit(1)):  # a first run may load its script
        assert min(traced(query)[1].round_trips for _ in range(3)) == 1
    runs = [traced(made.limit(2)) for _ in range(3)]
    assert [found for found, _ in runs] == [[(0,), (1,)]] * 3
    first, *later = (call for _, call in runs)
    assert {call.rows_read for call in (first, *later)} == {400}
    assert min(call.round_trips for call in later) < first.round_trips  # which do not list the owners again
