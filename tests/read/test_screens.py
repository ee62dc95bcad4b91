"""A long scan leaves in Redis the rows that plainly fail an equality, and gives the answer that Python would."""

import itertools

import pytest
from pydantic import field_validator

import rlj_om
from rlj_om import Field, col
from rlj_om.read import snapshot

WORDS = ["a", "A", "ab", "", "é/", 'q"', "b\\", "\1", "{", '"word":"a"', None]
SIZES = [0, 1, 10, -1, 2**53 + 1, None]


class Inner(rlj_om.EmbeddedJsonModel):
    word: str
    size: int


def sum_of_rows_read(query):
    with rlj_om.trace() as calls:
        query.all()
    return sum(call.rows_read for call in calls)


@pytest.fixture
def things(each_backend, monkeypatch):
    class Thing(each_backend.base(), index=True):
        id: int = Field(primary_key=True)
        inner: Inner | None
        word: str | None
        size: int | None
        folded: str = Field(case_sensitive=False)
        lowered: str

        _lower = field_validator("lowered")(lambda text: text.lower())

    rows = [
        Thing(id=key, inner=inner, word=word, size=size, folded="Xy"[: key % 3], lowered="Xy"[: key % 3])
        for key, (inner, word, size) in enumerate(itertools.product([Inner(word="ab", size=1), None], WORDS, SIZES))
    ]
    Thing.add(rows)
    monkeypatch.setattr(snapshot, "BUDGET", 20)
    return Thing, rows


def test_every_spelling_of_a_value(things):
    Thing, rows = things
    for name, values in (("word", WORDS[:-1]), ("size", [*SIZES[:-1], 1.0])):
        for wanted in (*zip(values), *itertools.pairwise(values)):
            found = Thing.find(col(getattr(Thing, name)).in_(wanted)).sort_by("id").all()
            assert found == [row for row in rows if getattr(row, name) in wanted], wanted
    for column in (Thing.folded, Thing.lowered):
        assert Thing.find(column == "xy").count() == len(rows) // 3


def test_each_branch_of_an_or_keeps_its_rows(things):
    Thing, rows = things
    for test, wants in (
        ((Thing.word == "a") | (Thing.size == 1), lambda row: row.word == "a" or row.size == 1),
        ((Thing.word == "a") | (Thing.word == None), lambda row: row.word in ("a", None)),
        (
            (Thing.word == "a") | (Thing.word == "A") & (Thing.size == 1),
            lambda row: row.word == "a" or (row.word, row.size) == ("A", 1),
        ),
    ):
        assert Thing.find(test).sort_by("id").all() == list(filter(wants, rows))


def test_rows_that_fail_are_not_sent(things):
    Thing, rows = things
    assert sum_of_rows_read(Thing.find(Thing.size == 10)) < len(rows) == sum_of_rows_read(Thing.find(Thing.size > 9))
