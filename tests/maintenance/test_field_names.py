"""A removed field's name can be used again, and the fields of a primary key can be renamed."""

import itertools
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from decimal import Decimal

import pytest

import rlj_om
from rlj_om import ConflictError, Field, ForeignKeyError, SchemaError, UniqueError
from tests.support.maintenance import Stopped, at_step, hash_base, migrate_stepwise, model, record_of, stop


@pytest.mark.parametrize("indexed", [False, True])
def test_a_renamed_field_takes_the_name_of_one_that_a_rewrite_removed(lone, indexed):
    Base = lone.base()
    model(Base, size=(str, Field(index=indexed, unique=indexed)))(id=1, size="12").save()
    rlj_om.rewrite(model(Base, number=(int, ...)), lambda old: {"id": old["id"], "number": int(old["size"])})
    New = model(Base, size=(int, Field(was="number", index=True)))
    assert rlj_om.migrate(New, dry_run=True) == rlj_om.migrate(New)
    assert New.find(New.size == 12).one().id == 1 and rlj_om.check(New) == rlj_om.migrate(New) == []


def test_a_new_field_takes_the_name_of_one_that_a_rewrite_removed(lone):
    Base = lone.base()
    model(Base, size=(str, "small"))(id=1).save()
    rlj_om.rewrite(model(Base), lambda old: {"id": old["id"]})
    New = model(Base, size=(int, 5))
    assert New.get(1).size == New(id=2).save().size == 5 and rlj_om.migrate(New) == []


def test_a_name_whose_values_rows_still_hold_is_not_taken(lone):
    Base = lone.base()
    Old = model(Base, size=(str, ""), number=(int, 0))
    Old(id=1, size="large", number=1).save()
    with pytest.raises(SchemaError, match=r"take its values out of the rows with rlj_om.rewrite"):
        rlj_om.migrate(model(Base, size=(int, Field(0, was="number"))), drop=True)
    assert Old.get(1).size == "large"


@pytest.mark.parametrize("name", ["size", "earlier"])
def test_a_new_field_does_not_read_a_removed_fields_values(lone, name):
    Base = lone.base()
    model(Base, earlier=(str, ""))(id=1, earlier="large").save()
    rlj_om.migrate(model(Base, size=(str, Field("", was="earlier"))))
    assert "Thing: mark size as removed" in rlj_om.migrate(model(Base), drop=True)
    New = model(Base, **{name: (str, "new")})
    for call in (New.find().all, New(id=2).save, lambda: rlj_om.migrate(New, drop=True)):
        with pytest.raises(SchemaError, match=r"removed.*was='size'"):
            call()
    rlj_om.rewrite(model(Base), lambda old: {"id": old["id"]})
    assert getattr(New.get(1), name) == "new"


@pytest.mark.parametrize(
    "fields",
    [{"size": (int, 5)}, {"size": (str, "0")}, {"size": (int, ...)}],
    ids=["another default", "another type", "no default"],
)
def test_nor_does_it_while_the_older_release_may_be_running(lone, fields):
    Base = lone.base()
    Old, New = model(Base, size=(int, 0)), model(Base, **fields)
    Old(id=1, size=7).save()
    assert rlj_om.migrate(model(Base)) == []
    before = record_of(lone, Old)
    for call in (New.find().all, lambda: rlj_om.migrate(New), lambda: rlj_om.migrate(New, drop=True)):
        with pytest.raises(SchemaError, match=r"removed.*was='size'"):
            call()
    assert record_of(lone, Old) == before and Old.get(1).size == Old(id=2, size=7).save().size == 7
    assert model(Base, size=(int, Field(5, was="size"))).get(1).size == 7


def test_a_migration_by_a_rollback_or_a_partial_model_does_not_stop_the_next_release(lone):
    Base = lone.base()
    model(Base, size=(int, 0))(id=1, size=7).save()
    rlj_om.migrate(model(Base))
    Next = model(Base, size=(int, 0), colour=(str, ""))
    assert Next.get(1).size == 7 and rlj_om.migrate(Next) == [] and Next.get(1).size == 7


def test_the_older_releases_go_on_and_can_be_rolled_back_to(lone):
    Base = lone.base()
    First, Unmigrated = model(Base, size=(int, 0), gone=(int, 0)), model(Base, size=(int, 1))
    First(id=1, size=7).save()
    Unmigrated.get(1)
    rlj_om.rewrite(model(Base), lambda old: {"id": old["id"], "size": old["size"]})
    assert Unmigrated.get(1).size == First.get(1).size == 7
    rlj_om.migrate(First)
    assert model(Base, size=(int, 2), added=(int, 0)).get(1).size == 7


def test_a_removed_field_can_be_brought_back_or_forgotten_if_no_row_has_it(lone):
    Base = lone.base()
    model(Base, size=(str, ""))(id=1, size="large").save()
    model(Base, size=(str, ""), unused=(str, "old")).get(1)
    rlj_om.migrate(model(Base), drop=True)
    New = model(Base, size=(str, Field("", was="size")), unused=(int, 5))
    assert "Thing: forget the removed field unused" in rlj_om.migrate(New)
    assert (New.get(1).size, New.get(1).unused, model(Base, size=(str, "")).get(1).size) == ("large", 5, "large")


def lines(Base, Order, partitions, order, line, **was):
    def key(name, **options):
        return Field(was=was.get(name), **options)

    meta = {"partitions": partitions, "partition_by": order, "indexes": [("amount", line)]}
    meta["composite_key"] = (order, line)
    body = {order: key(order, foreign_key=Order.id, on_delete="cascade"), line: key(line), "amount": 0}
    body |= {"__annotations__": dict.fromkeys(body, int), "Meta": type("Meta", (), meta), "__module__": __name__}
    return type(Base)("Line", (Base,), body, index=True)


def renamed_lines(db, hashes=False):
    Base = db.base()
    Base = hash_base(db) if hashes else Base
    Order = model(Base, "Order", {"partitions": db.partitions})
    Old = lines(Base, Order, db.partitions, "order", "line")
    New = lines(Base, Order, db.partitions, "orderid", "number", orderid="order", number="line")
    Order.add([Order(id=n) for n in range(3)])
    Old.add([Old(order=n % 3, line=n) for n in range(6)])
    return Order, Old, New


def assert_both_programs_work_at_every_step(db, hashes):
    Order, Old, New = renamed_lines(db, hashes)
    rows, turns = {(n % 3, n): 0 for n in range(6)}, itertools.count(6)
    from_the_start = Old.get((1, 1))

    def use():
        n = next(turns)
        writer, names = (Old, ("order", "line")) if n % 2 else (New, ("orderid", "number"))
        writer.create(**dict(zip(names, (n % 3, n), strict=True)))
        writer.get((1, 1)).update(amount=n)
        rows.update({(n % 3, n): 0, (1, 1): n})
        if n > 6:
            gone = ((n - 1) % 3, n - 1)
            assert writer.delete(gone) == 1
            del rows[gone]
        for each in (Old, New):
            assert {row.pk: row.amount for row in each.find()} == rows
        assert New.find(New.orderid == 1).count() == Old.find(Old.order == 1).join(Order).count() >= 2
        with pytest.raises(UniqueError):
            writer.create(**dict.fromkeys(names, 1))
        with pytest.raises(ForeignKeyError):
            writer.create(**dict.fromkeys(names, 9))
        with pytest.raises(ConflictError):
            from_the_start.save()

    use(), use()
    migrate_stepwise(db, New, use)
    use(), use()
    assert record_of(db, New)["shape"]["key"]["steps"] == ["orderid", "number"]
    assert rlj_om.check(New) == rlj_om.migrate(New) == rlj_om.migrate(Old) == []
    assert "scan" not in Old.find(Old.pk == (1, 1)).explain() + New.find(New.pk == (1, 1)).explain()
    Order.delete(1)
    assert {row.orderid for row in New.find()} == {0, 2}


def test_both_programs_work_while_a_composite_key_is_renamed(place):
    assert_both_programs_work_at_every_step(place, hashes=False)


def test_so_they_do_in_hashes(modules):
    assert_both_programs_work_at_every_step(modules, hashes=True)


def test_a_renaming_of_a_key_that_is_stopped_at_any_step_goes_on(lone):
    for step in itertools.count(1, 4):
        (_, _, New), between = renamed_lines(lone), at_step(step, stop)
        with suppress(Stopped):
            migrate_stepwise(lone, New, between)
        rlj_om.migrate(New)
        assert New.find().count() == 6 and New.get((1, 4)).number == 4 and rlj_om.check(New) == []
        if not between.reached:
            break


def test_an_automatic_key_is_renamed(lone):
    Base = lone.base()

    class Thing(Base):
        id: int = Field(primary_key=True, auto=True)

    Old = Thing
    Old().save()

    class Thing(Base):
        number: int = Field(primary_key=True, auto=True, was="id")

    rlj_om.migrate(Thing)
    assert (Old().save().id, Thing().save().number) == (2, 3)
    assert [row.id for row in Old.find().sort_by("id")] == [1, 2, 3] and rlj_om.check(Thing) == []


def test_a_row_stays_in_its_other_indexes_when_it_is_written_under_an_old_name(lone):
    Base, at = lone.base(), datetime(2026, 1, 1, tzinfo=timezone(timedelta(hours=3)))
    others = {"total": (Decimal, Field(index=True)), "at": (datetime, Field(index=True))}
    Old, New = model(Base, a=(int, 0), **others), model(Base, b=(int, Field(0, was="a")), **others)
    Old(id=1, total="19.90", at=at).save()

    def use():
        Old.get(1).update(a=Old.a + 1)
        assert New.find(New.total == Decimal("19.9"), New.at == at).one().at.utcoffset() == at.utcoffset()

    migrate_stepwise(lone, New, use)
    use()
    assert rlj_om.check(New) == []
