"""Statements on a composite key, and on keys that are text or times, read few rows and answer as SQLite does."""

import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta, timezone
from itertools import product
from uuid import UUID

import pytest

import rlj_om
from rlj_om import Field
from tests.support.statements import same_as_sqlite

SEATS, MOST_ROWS = 300, 100
OPENING = datetime(2026, 1, 1)
TOKENS = json.dumps([str(UUID(int=7)), "no UUID", 7, None])

FEW_ROWS = [
    "select row from seat where (hall, row) in (values ('a', 5), ('b', 9))",
    "select row from seat where (hall, row) in (select value ->> 0, value ->> 1 from json_each('[[\"a\", 5]]'))",
    "select row from seat where (hall, row) > ('a', 200) order by hall, row limit 5",
    "select row from seat where (hall, row) <= ('b', 100) and row % 2 order by hall desc, row desc limit 5",
    "select row from seat where hall = 'b' and row % 2 order by row limit 5",
    f"select row from seat where token in (select value from json_each('{TOKENS}'))",
    'select row from json_each(\'["Guest7", "nobody"]\') join seat on guest = value',
    "select row from seat where sold > datetime((select max(sold) from seat), '-3 hours')",
    "with since(day) as (select '2026-01-13') select row from seat, since where sold > day",
    "select row, lag(row) over (order by sold, hall) from seat order by sold desc, hall desc limit 5",
    "select sold, count(*) from seat group by sold having sum(row) % 4 order by sold limit 3",
]


@pytest.fixture
def seats(each_backend):
    class Seat(each_backend.base(), index=True):
        hall: str
        row: int
        token: UUID = Field(index=True)
        guest: str = Field(index=True, case_sensitive=False)
        sold: datetime = Field(index=True)

        class Meta:
            composite_key = ("hall", "row")

    rows = [(hall, n, UUID(int=n), f"guest{n}", OPENING + timedelta(hours=n)) for hall in "ab" for n in range(SEATS)]
    Seat.add(Seat(**dict(zip(("hall", "row", "token", "guest", "sold"), row, strict=True))) for row in rows)
    with closing(sqlite3.connect(":memory:")) as sqlite:
        sqlite.execute("create table seat (hall text, row integer, token text, guest text collate nocase, sold text)")
        sqlite.executemany("insert into seat values (?, ?, ?, ?, ?)", [list(map(str, row)) for row in rows])
        yield [Seat], sqlite


def test_few_rows_are_read(seats):
    models, sqlite = seats
    for statement in FEW_ROWS:
        found = same_as_sqlite(statement, models, sqlite)
        with rlj_om.trace() as calls:
            assert rlj_om.sql(statement, models=models) == found != [], statement
        assert calls[0].rows_read <= MOST_ROWS, statement
        with rlj_om.transaction():
            assert rlj_om.sql(statement, models=models) == found, statement


def test_a_keyset_page_starts_at_any_values(seats):
    models, sqlite = seats
    for sign, way in product(("<", ">="), ("asc", "desc")):
        statement = f"select hall, row from seat where (hall, row) {sign} (?, ?) order by hall {way}, row {way} limit 3"
        for start in product(("a", "ab", "b"), (7, 7.5, float("inf"), None)):
            assert rlj_om.sql(statement, start, models=models) == sqlite.execute(statement, start).fetchall(), start


def test_times_with_other_offsets_are_one_group_of_a_page(seats):
    [Seat], _ = seats
    last = datetime(2027, 1, 1, tzinfo=UTC)
    spellings = [last.replace(tzinfo=None), last, last.astimezone(timezone(timedelta(hours=2)))] * 10
    Seat.add(Seat(hall="c", row=n, token=UUID(int=0), guest="", sold=sold) for n, sold in enumerate(spellings))
    assert rlj_om.sql("select sum(row >= 0) from seat group by sold order by sold desc limit 1", models=[Seat]) == [
        (30,)
    ]
    listed = "select count(*) from seat where sold in (select value from json_each(?))"
    assert rlj_om.sql(listed, [["2027-01-01 00:00:00"]], models=[Seat]) == [(30,)]
