"""Queries read few rows when a list is too long for a combination of indexes, or a sort moves NULLs."""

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

    Line.add(Line(id=n, kind=1, day=n, batch=n) for n in range(1200))
    return Line


def traced(ask):
    with rlj_om.trace() as calls:
        answer = ask()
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
        found, rows_read = traced(lambda statement=statement: rlj_om.sql(statement, models=[Line]))
        assert found == expected
        assert rows_read < 200
