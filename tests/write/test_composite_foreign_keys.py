"""Foreign keys of several fields, with SQLite as the oracle."""

import random
import sqlite3
from contextlib import nullcontext

import pytest

import rlj_om
from rlj_om import (
    Field,
    ForeignKey,
    ForeignKeyError,
    Rel,
    SchemaError,
    bulk,
    check,
    exists,
    migrate,
    relation,
    transaction,
)
from tests.support.small_shop import ids


def theatre(db, on_delete="restrict"):
    Base = db.base()

    class Seat(Base):
        row: str
        number: int
        tickets: Rel[list["Ticket"]] = relation()

        class Meta:
            composite_key = ("row", "number")

    class Ticket(Base):
        id: int = Field(primary_key=True)
        row: str | None = None
        number: int | None = None
        seat: Rel[Seat | None] = relation()

        class Meta:
            foreign_keys = [ForeignKey("row", "number", to=Seat, on_delete=on_delete)]

    return Seat, Ticket


@pytest.mark.parametrize("on_delete", ["restrict", "cascade", "set_null"])
def test_drawn_writes_and_joins(each_backend, on_delete):
    (Seat, Ticket), draw, oracle = theatre(each_backend, on_delete), random.Random(2), sqlite3.connect(":memory:")
    oracle.executescript(f"""
        pragma foreign_keys = on;
        create table Seat (row, number, primary key (row, number));
        create table Ticket (id primary key, row, number,
            foreign key (row, number) references Seat on delete {on_delete.replace("_", " ")})""")

    def seat(row, number, _):
        Seat(row=row, number=number).save()

    def ticket(row, number, key):
        Ticket(id=key, row=row, number=number).save()

    writes = [
        (seat, "insert or ignore into Seat select ?1, ?2 where ?3 not null"),
        (lambda row, number, _: Seat.delete((row, number)), "delete from Seat where (row, number, ?3) = (?1, ?2, ?3)"),
        (ticket, "replace into Ticket values (?3, ?1, ?2)"),
        (lambda row, _, key: ticket(row, None, key), "replace into Ticket values (?3, ?1, null)"),
    ]
    joined = "select id, s.row, s.number from Ticket left join Seat s using (row, number) order by id"
    for _ in range(60):
        [(write, statement)] = draw.choices(writes, [3, 2, 5, 1])
        values = (draw.choice(["a", "b,%"]), draw.randrange(2), draw.randrange(6))
        try:
            oracle.execute(statement, values)
            outcome = nullcontext()
        except sqlite3.IntegrityError:
            outcome = pytest.raises(ForeignKeyError)
        with outcome, draw.choice([nullcontext, transaction])():
            write(*values)
        expected = oracle.execute(joined).fetchall()
        query = Ticket.find().left_join(draw.choice([Seat, Ticket.seat])).sort_by("id")
        assert query.select(Ticket.id, Seat.row, Seat.number).all() == expected
        sold = sorted({row[1:] for row in expected if row[1]})
        assert sorted(seat.pk for seat in Seat.find(draw.choice([exists(Ticket), Seat.tickets.any()]))) == sold
    assert Ticket.find().sort_by("id").select("id", "row", "number").all() == sorted(
        oracle.execute("select * from Ticket")
    )
    assert check(Seat, Ticket) == []


def test_relations(db):
    Seat, Ticket = theatre(db)
    first = Seat(row="a", number=1, tickets=[Ticket(id=1), Ticket(id=2)]).save()
    third = Ticket(id=3, seat=Seat(row="a", number=2)).save()
    assert [ids(seat.tickets) for seat in Seat.find().sort_by("pk").include(Seat.tickets)] == [[1, 2], [3]]
    assert ids(Ticket.find(Ticket.seat == third.seat)) == [3]
    first.tickets.pop()
    first.tickets.append(third)
    first.save()
    tickets = Ticket.find().sort_by("id").include(Ticket.seat)
    assert [ticket.seat and ticket.seat.pk for ticket in tickets] == [("a", 1), None, ("a", 1)]
    assert ids(Ticket.find(Ticket.seat == None)) == [2]
    Ticket.find(Ticket.id == 2).update(seat=first)
    assert Ticket.find().join(Seat, Ticket.row == Seat.row, Ticket.number == Seat.number).count() == 3
    assert rlj_om.sql("select count(*) from Ticket join Seat using (row, number)", models=[Seat, Ticket]) == [(3,)]
    with rlj_om.trace() as calls:
        assert len(Seat.find(Seat.pk == ("a", 2)).join(Seat.tickets).all()) == 0
        assert len(Ticket.find(Ticket.id == 1).join(Ticket.seat).all()) == 1
    assert [call.rows_read for call in calls] == [1, 2]
    with pytest.raises(ForeignKeyError) as refusal:
        Ticket.create(id=4, row="z", number=1)
    assert (refusal.value.fields, refusal.value.value) == (("row", "number"), ("z", 1))


def test_a_key_that_is_part_of_the_childs_own_and_comes_from_a_new_row(each_backend):
    Base = each_backend.base()

    class Order(Base):
        id: int = Field(primary_key=True, auto=True)
        lines: Rel[list["Line"]] = relation()

    class Line(Base):
        orderid: int = Field(default=None, foreign_key="Order.id", on_delete="cascade")
        number: int
        parcels: Rel[list["Parcel"]] = relation()

        class Meta:
            composite_key = ("orderid", "number")

    class Parcel(Base):
        orderid: int = None
        line: int = None
        box: int

        class Meta:
            composite_key = ("orderid", "line", "box")
            foreign_keys = [ForeignKey("orderid", "line", to="Line", on_delete="cascade")]

    order = Order(lines=[Line(number=7, parcels=[Parcel(box=1), Parcel(box=2)])]).save()
    assert sorted(parcel.pk for parcel in Parcel.find()) == [(order.id, 7, 1), (order.id, 7, 2)]
    order.delete()
    assert Parcel.find().count() == 0 and check(Order, Line, Parcel) == []


def test_migrate_load_and_restore(each_backend, tmp_path):
    Seat, Ticket = theatre(each_backend, "cascade")

    class Loose(Ticket.__base__):
        id: int = Field(primary_key=True)
        row: str | None = None
        number: int | None = None

        class Meta:
            model_key_prefix = Ticket.Meta.model_key_prefix

    Loose.add([Loose(id=1, row="a", number=1), Loose(id=2, row="a", number=2), Loose(id=3, row="z")])
    Seat.create(row="a", number=1)
    with pytest.raises(ForeignKeyError, match="its row, number refers to Seat a,2"):
        migrate(Seat, Ticket)
    Seat.create(row="a", number=2)
    migrate(Seat, Ticket)
    (tmp_path / "tickets.csv").write_text("id,row,number\n4,a,2\n5,a,3\n")
    with pytest.raises(rlj_om.RljError, match="There is no Seat a,3"):
        bulk.load(Ticket, tmp_path / "tickets.csv")
    bulk.dump(tmp_path / "all.rlj", Seat, Ticket)
    rlj_om.drop(Seat, Ticket)
    bulk.restore(tmp_path / "all.rlj", Seat, Ticket)
    Seat.delete(("a", 2))
    assert sorted(ids(Ticket.find())) == [1, 3] and check(Seat, Ticket) == []


@pytest.mark.parametrize(
    ("fields", "on_delete", "message"),
    [
        (("number", "row"), "restrict", "same type"),
        (("row", "number", "id"), "restrict", "a field for each part"),
        (("row", "numbre"), "restrict", "no field numbre"),
        (("row", "number"), "set_null", "must allow None"),
    ],
)
def test_a_key_that_cannot_be_enforced_is_refused(plain_db, fields, on_delete, message):
    Seat, _ = theatre(plain_db)

    class Cushion(Seat.__base__):
        id: int = Field(primary_key=True)
        row: str
        number: int

        class Meta:
            foreign_keys = [ForeignKey(*fields, to=Seat, on_delete=on_delete)]

    with pytest.raises(SchemaError, match=message):
        Cushion.find().all()
    Cushion.__table__.others.remove(Cushion.__table__)
