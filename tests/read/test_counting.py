"""Counting a whole table reads none of its rows."""

from rlj_om import Field, func, trace


def test_the_size_of_a_table(db):
    class Row(db.base(), index=True):
        id: int = Field(primary_key=True)

    counted = Row.find().select(func.count())
    assert counted.all() == [(0,)]
    Row.add([Row(id=n) for n in range(1200)])
    assert counted.where(Row.id < 5).all() == [(5,)]
    assert counted.offset(1).all() == []

    with trace() as calls:
        assert Row.find().count() == 1200
        assert counted.all() == list(counted.stream()) == [(1200,)]
        assert counted.count() == 1
    assert [(call.round_trips > 0, call.rows_read) for call in calls] == [(True, 0)] * 4
