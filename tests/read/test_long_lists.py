"""Queries read few rows despite a long list, a sort that moves NULLs, or a text compared with an integer."""

import sqlite3
from contextlib import closing

import pytest

import rlj_om
from rlj_om import Field, JsonModel


@pytest.fixture
def Line(each_backend):
    class Line(JsonModel, index=True):
        id: int = Field(primary_key=True)
        kind: int = Field(index=True)
        day: int = Field(index=True, sortable=True)
        batch: int = Field(index=True)
        shelf: int | None = Field(None, index=True)

    Line.add(Line(id=n, kind=1, day=n, batch=n, shelf=n % 3 or None) for n in range(1200))
    return Line


def traced(ask, *args, **options):
    with rlj_om.trace() as calls:
        answer = ask(*args, **options)
    return answer, sum(call.rows_read for call in calls)


def test_a_long_list_beside_another_condition(Line):
    few = [*range(50), *range(5000, 6000)]
    cases = [
        (Line.day >= 10, few[:50], range(10, 50)),
        (Line.kind == 1, few, range(50)),
        (Line.day < 5, list(range(900)), range(5)),
    ]
    for condition, batches, expected in cases:
        found, rows_read = traced(Line.find(condition, Line.batch << batches).all)
        assert sorted(line.id for line in found) == list(expected)
        assert rows_read < 200


def test_moving_the_nulls_of_a_required_column(Line):
    for order, expected in [("asc nulls last", [(0,), (1,)]), ("desc nulls first", [(1199,), (1198,)])]:
        statement = f"select id from line order by day {order} limit 2"
        found, rows_read = traced(rlj_om.sql, statement, models=[Line])
        assert found == expected
        assert rows_read < 200


def test_a_text_compared_with_an_integer_column(Line):
    conditions = ["batch = ?", "batch <> ?", "shelf != ?", "not shelf = ?", "shelf is not ?", "shelf = ? or kind = 1"]
    with closing(sqlite3.connect(":memory:")) as sqlite:
        sqlite.execute("create table line (id integer, kind integer, day integer, batch integer, shelf integer)")
        sqlite.executemany("insert into line values (?1, 1, ?1, ?1, nullif(?1 % 3, 0))", zip(range(1200)))
        for condition in conditions:
            statement = f"select id from line where {condition} order by day limit 3"
            for text in ["", "1", "1.0", "none"]:
                found, rows_read = traced(rlj_om.sql, statement, [text], models=[Line])
                assert found == sqlite.execute(statement, [text]).fetchall(), (condition, text)
                assert text == "1.0" or rows_read < 200, (condition, text)
