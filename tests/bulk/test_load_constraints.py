"""A file that would break a constraint, however late, writes nothing."""

import tracemalloc
from datetime import date
from pathlib import Path

import pydantic
import pytest

import rlj_om
from rlj_om import Field
from rlj_om.bulk import loading
from tests.support.terminal import stored

HEADER = "id,email,teamid,bossid\n"
MANY = HEADER + "".join(f"{n},p{n}@x,1,\n" for n in range(1, 601))


@pytest.fixture
def staff(each_backend, terminal):
    Base = each_backend.base()

    class Team(Base, index=True):
        id: int = Field(primary_key=True)

    class Person(Base, index=True):
        id: int = Field(primary_key=True)
        email: str | None = Field(unique=True, case_sensitive=False, max_length=20)
        teamid: int | None = Field(foreign_key="Team.id")
        bossid: int | None = Field(foreign_key="Person.id")

    Team(id=1).save()
    Person(id=900, email="old@x", teamid=None, bossid=None).save()
    return terminal(Team, Person), Person


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        ("7,new@x,1,", "column id: It has the same primary key as line 8"),
        ("601,P7@X,1,", "column email: It has the same value as line 8"),
        ("601,OLD@x,1,", "column email: It has the same value as the stored Person 900"),
        ("601,new@x,2,", "column teamid: There is no Team 2"),
        ("601,new@x,1,602", "column bossid: There is no Person 602"),
        ("601,much-too-long-an-address@x,1,", "column email: String should have at most 20"),
    ],
)
def test_a_bad_last_line(staff, last, cause):
    rlj, Person = staff
    assert f"file, line 602, {cause}" in rlj.refuses(Person, MANY + last)


def test_rows_replace_stored_ones_and_may_take_a_value_that_an_earlier_line_gave_up(staff):
    rlj, Person = staff
    rlj.load(Person, HEADER + "900,old@x,1,\n1,,,900\n2,,,\n")
    assert "the stored Person 900" in rlj.refuses(Person, HEADER + "1,old@x,,\n900,new@x,,\n")
    rlj.load(Person, HEADER + "900,new@x,,\n1,old@x,,\n")
    assert stored(Person) == [(1, "old@x", None, None), (2, None, None, None), (900, "new@x", None, None)]


def test_a_parent_may_come_later_in_the_file(staff):
    rlj, Person = staff
    bosses = {n: (n + 450) % 600 for n in range(600)}
    rlj.load(Person, HEADER + "".join(f"{n},,,{boss}\n" for n, boss in bosses.items()))
    assert dict(Person.find(Person.id < 900).select(Person.id, Person.bossid).all()) == bosses
    assert rlj_om.check(Person) == []


def test_a_required_parent_may_come_later_too(db, terminal):
    class Part(db.base(), index=True):
        id: str = Field(primary_key=True)
        within: str = Field(foreign_key="Part.id")

    terminal(Part).load(Part, "id,within\n" + "".join(f"p{n},root\n" for n in range(30)) + "root,root\n")
    assert Part.find(Part.within == "root").count() == 31


def test_intervals_and_pairs(each_backend, terminal):
    class Block(each_backend.base(), index=True):
        start: int = Field(primary_key=True)
        end: int
        a: str | None = None
        b: date | None = None

        class Meta:
            no_overlap = [("start", "end")]
            unique_together = [("a", "b")]

    rlj = terminal(Block)
    rlj.load(Block, "start,end,a,b\n100,200,x,2026-01-01\n300,400,y,2026-01-02\n")
    for rows, cause in {
        "1,9,,\n20,30,,\n9,10,,": "line 4, column start, end: It overlaps line 2",
        "1,9,,\n50,100,,": "line 3, column start, end: It overlaps the stored Block 100",
        "150,160,,": "the stored Block 100",
        "100,300,,": "the stored Block 300",
        "9,1,,": "starts after it ends",
        "1,2,x,2026-01-01": "column a, b: It has the same value as the stored Block 100",
    }.items():
        assert cause in rlj.refuses(Block, f"start,end,a,b\n{rows}\n")
    rlj.load(Block, "start,end,a,b\n100,110,x,2026-01-02\n150,299,y,2026-01-01\n")
    assert Block.find().count() == 3


def test_validators_and_made_keys(plain_db, terminal):
    class Trip(plain_db.base(), index=True):
        start: int
        end: int = 10

        @pydantic.model_validator(mode="after")
        def forwards(self):
            if self.end < self.start:
                raise ValueError("it goes backwards")
            return self

    rlj = terminal(Trip)
    assert "line 3: Value error, it goes backwards" in rlj.refuses(Trip, "start,end\n1,2\n2,1\n")
    rlj.load(Trip, "pk,start,end\n,1,\n,1,\nmine,2,3\n")
    assert sorted(Trip.find().select(Trip.start, Trip.end).all()) == [(1, 10), (1, 10), (2, 3)]
    assert Trip.get("mine").end == 3


def test_a_write_that_fails_after_the_check_says_how_far_it_got(staff, monkeypatch):
    rlj, Person = staff
    write = loading._write

    def after_another_writer(*arguments):
        Person(id=901, email="p600@x", teamid=None, bossid=None).save()
        write(*arguments)

    monkeypatch.setattr(loading, "_write", after_another_writer)
    message = rlj.load(Person, MANY, code=1)
    assert f"{Person.find(Person.id < 900).count()} of 600 rows were written" in message
    assert message.count("written") == 1


def test_memory_does_not_grow_with_the_file(plain_db, terminal, monkeypatch):
    monkeypatch.setattr(loading, "_BATCH", 200)

    def peak(count):
        class Row(plain_db.base(), index=True):
            id: int = Field(primary_key=True)
            code: str = Field(unique=True)

        Path("rows").write_text("id,code\n" + "".join(f"{n},{n:0100}\n" for n in range(count)))
        tracemalloc.start()
        try:
            terminal(Row)("load", "row", "rows")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1000) * 1.5 > peak(6000)
