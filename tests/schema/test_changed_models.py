"""A model that differs from its table gets right answers, or is told what to run."""

import itertools
import sys
import types
import uuid
from contextlib import suppress
from datetime import UTC, date, datetime
from decimal import Decimal

import pydantic
import pytest

import rlj_om
from rlj_om import ConflictError, EmbeddedJsonModel, Field, ForeignKeyError, SchemaError, UniqueError
from tests.support.maintenance import Stopped, at_step, migrate_stepwise, model, prefix_of, put_json, stop, stored_row

WIDENINGS = [
    (date, date(2026, 3, 4), datetime, datetime(2026, 3, 4, tzinfo=UTC)),
    (int, 1010, str, "1010"),
    (bool, True, int, 1),
    (int, 5, float, 5.0),
    (int, 2**70, Decimal, Decimal(2**70)),
    (float, 0.1, Decimal, Decimal("0.1")),
]


@pytest.mark.parametrize(("old", "value", "new", "widened"), WIDENINGS, ids=lambda item: getattr(item, "__name__", ""))
def test_a_wider_type_reads_and_finds_the_rows_at_every_step(lone, old, value, new, widened):
    Base = lone.base()
    Old, New = (
        model(Base, a=(t, Field(unique=True, sortable=True)), b=(list[t], Field(index=True))) for t in (old, new)
    )
    Old(id=1, a=value, b=[value]).save()

    def read():
        [row] = New.find(New.a == widened, New.b << [widened]).all()
        assert row == New(id=1, a=widened, b=[widened]) and type(row.a) is type(row.b[0]) is new
        assert New.find(New.a >= widened).select(New.a).all() == [(widened,)]
        with suppress(SchemaError):
            assert Old.find(Old.a == value).select(Old.a).all() == [(value,)]
        with pytest.raises((SchemaError, UniqueError)):
            Old(id=2, a=value, b=[]).save()

    read()
    with pytest.raises(SchemaError, match=r"Run rlj_om.migrate\(\)"):
        New(id=2, a=widened, b=[]).save()
    migrate_stepwise(lone, New, read)
    assert rlj_om.check(New) == rlj_om.migrate(New) == []
    assert "index on a" in New.find(New.a >= widened).explain()
    with pytest.raises(UniqueError):
        New(id=2, a=widened, b=[]).save()


def test_a_program_that_still_says_int_goes_on_and_never_misreads_a_fraction(lone):
    Base = lone.base()
    Old, New = model(Base, a=(int, ...)), model(Base, a=(Decimal, ...))
    Old(id=1, a=1).save()
    New(id=2, a=Decimal("2.5")).save()
    Old.get(1).update(a=3)
    assert New.find().sort_by("a").select(New.a).all() == [(Decimal("2.5"),), (3,)]
    with pytest.raises(SchemaError, match="no longer fits"):
        Old.find(Old.a > 2).count()


@pytest.mark.parametrize(("old", "value", "new"), [(str, "007", int), (Decimal, "0.1", float), (str, "abcd", bytes)])
def test_a_type_that_could_lose_something_needs_a_rewrite_unless_no_row_has_it(lone, old, value, new):
    Base = lone.base()
    Old, New = model(Base, a=(old | None, ...)), model(Base, a=(new | None, ...))
    Old.add([Old(id=1, a=value), Old(id=2, a=None)])
    for use in (lambda: New.get(1), New.find().count, New(id=3, a=None).save, lambda: rlj_om.migrate(New)):
        with pytest.raises(SchemaError, match=r"rlj_om.rewrite\(Thing, function\)"):
            use()
    assert Old.delete(1) == 1
    rlj_om.migrate(New, drop=True)
    assert New.find().all() == [New(id=2, a=None)]


def test_a_conversion_that_could_not_finish_does_not_begin(lone):
    Base = lone.base()
    Old, New = model(Base, a=(int, Field(index=True))), model(Base, a=(str, Field(index=True, min_length=4)))
    Old.add([Old(id=1, a=1010), Old(id=2, a=7)])
    with pytest.raises(SchemaError, match="Thing 2 does not fit the new model"):
        rlj_om.migrate(New, drop=True)
    assert Old.get(2).update(a=8) or Old.find(Old.a == 8).count() == 1


def test_an_older_program_selects_a_widened_field_beside_a_renamed_one(lone):
    Base = lone.base()
    Old = model(Base, code=(str, ...), grams=(int, ...))
    New = model(Base, ref=(str, Field(was="code")), grams=(Decimal, ...))
    Old(id=1, code="a", grams=1).save()
    rlj_om.migrate(New)
    New(id=2, ref="b", grams=Decimal("2.0")).save()  # only a whole model can read this as an int
    assert Old.find().sort_by("id").select(Old.grams).all() == [(1,), (2,)]


def renaming(db):
    Base = db.base()
    Owner = model(Base, "Owner")
    keyed = {"default": None, "foreign_key": Owner.id, "on_delete": "set_null"}
    Old = model(Base, town=(str, Field(unique=True)), boss=(int | None, Field(**keyed)))
    New = model(Base, city=(str, Field(unique=True, was="town")), owner=(int | None, Field(**keyed, was="boss")))
    rlj_om.migrate(Old)
    return Owner, Old, New


def test_both_programs_read_and_write_a_renamed_field_at_every_step(lone):
    Owner, Old, New = renaming(lone)
    Owner.add([Owner(id=n) for n in range(99)])
    Old.add([Old(id=n, town=f"t{n}", boss=n) for n in range(3)])
    rows, turns = {n: (f"t{n}", n) for n in range(3)}, itertools.count(3)

    def use():
        n = next(turns)
        writer, town, boss = (Old, "town", "boss") if n % 2 else (New, "city", "owner")
        stale, rows[n % 3] = New.get(n % 3), (f"t{n}", n)
        writer.get(n % 3).update(**{town: f"t{n}", boss: n})
        with pytest.raises(ConflictError):
            stale.save()
        Owner.delete(n - 2)
        rows[(n - 2) % 3] = (rows[(n - 2) % 3][0], None)
        assert {row.id: (row.town, row.boss) for row in Old.find()} == rows
        assert {id: (city, owner) for id, city, owner in New.find().select(New.id, New.city, New.owner)} == rows
        assert New.find(New.city == f"t{n}").count() == Old.find(Old.boss == n).join(Owner).count() == 1
        with pytest.raises(UniqueError):
            writer(id=9, **{town: rows[0][0]}).save()
        with pytest.raises(ForeignKeyError):
            writer(id=9, **{town: "new", boss: 100}).save()

    use(), use()
    migrate_stepwise(lone, New, use)
    use(), use()
    assert all({"town", "boss"}.isdisjoint(stored_row(lone, New, n)) for n in range(3))
    assert rlj_om.check(New) == rlj_om.migrate(New) == rlj_om.migrate(Old) == []
    assert "index on city" in New.find(New.city == "a").explain()


def test_a_renaming_that_is_stopped_at_any_step_goes_on(lone):
    for step in itertools.count(1, 3):
        (_, Old, New), between = renaming(lone), at_step(step, stop)
        Old(id=1, town="Oslo").save()
        with suppress(Stopped):
            migrate_stepwise(lone, New, between)
        rlj_om.migrate(New)
        assert New.find(New.city == "Oslo").count() == 1 and "town" not in stored_row(lone, New, 1)
        assert rlj_om.check(New) == []
        if not between.reached:
            break


def test_changes_inside_embedded_models(lone):
    Base = lone.base()

    def orders(name, was=None, **fields):
        Line = pydantic.create_model("Line", __base__=EmbeddedJsonModel, **fields)
        return model(Base, **{name: (list[Line], Field(was=was))})

    Old = orders("items", sku=(int, Field(index=True)), price=(Decimal, ...))
    Old(id=1, items=[{"sku": 5, "price": "19.90"}, {"sku": 6, "price": "1"}]).save()
    code, mark = Field(index=True, was="sku"), Field(default_factory=uuid.uuid4)
    New = orders("lines", "items", code=(str, code), mark=(uuid.UUID, mark))
    rlj_om.migrate(New, drop=True)
    [row] = New.find(New.lines.code == "6").all()
    assert row == New.get(1) and row.lines[0].mark != row.lines[1].mark
    assert [(line["code"], str(line["price"])) for line in stored_row(lone, New, 1)["lines"]] == [
        ("5", "19.90"),
        ("6", "1"),
    ]
    assert rlj_om.check(New) == []


def test_an_alias_that_names_a_stored_field_renames_it(lone):
    Base = lone.base()
    model(Base, town=(str, Field("", index=True)))(id=1, town="Oslo").save()
    New = model(Base, city=(str, Field("", index=True, validation_alias=pydantic.AliasChoices("city", "town"))))
    assert New.get(1).city == "Oslo"
    assert "Thing: move town to city" in rlj_om.migrate(New)
    assert New.find(New.city == "Oslo").count() == 1


def test_a_field_that_a_validator_makes_is_stored_before_it_is_indexed(lone):
    Base = lone.base()
    Old = model(Base, town=(str, ...))
    Old(id=1, town="Oslo").save()

    class New(model(Base, city=(str, Field("", index=True))), index=True):
        class Meta:
            model_key_prefix = Old.Meta.model_key_prefix

        @pydantic.model_validator(mode="before")
        @classmethod
        def renamed(cls, data):
            return {"city": data["town"], **data} if "town" in data else data

    rlj_om.migrate(New, drop=True)
    assert New.find(New.city == "Oslo").count() == 1 and rlj_om.check(New) == []
    with pytest.raises(SchemaError, match="removed"):
        Old(id=2, town="Bergen").save()
    with pytest.raises(SchemaError, match="lacks city"):
        model(Base, town=(str, Field(was="town")))(id=2, town="Bergen").save()


def test_a_factory_runs_once_for_each_old_row(place):
    Base, meta = place.base(), {"partitions": place.partitions}
    Old, New = model(Base, meta=meta), model(Base, meta=meta, mark=(uuid.UUID, Field(default_factory=uuid.uuid4)))
    for first in (0, 10):  # the older program may go on inserting
        Old.add([Old(id=first + n) for n in range(10)])
        before = New.get_many(range(first + 1))
        assert rlj_om.migrate(New) == ["Thing: give the older rows their mark"]
        assert New.get_many(range(first + 1)) == before
    marks = {row.mark for row in New.find()}
    assert len(marks) == 20 and marks == {row.mark for row in New.find()}


@pytest.mark.parametrize("migrated", [False, True])
def test_a_new_default_leaves_old_rows_as_they_were(lone, migrated):
    Base = lone.base()
    First = model(Base)
    Free, Pro = (model(Base, plan=(str, Field(plan, index=True))) for plan in ("free", "pro"))
    First(id=1).save()
    assert rlj_om.migrate(Free) if migrated else Free.get(1)
    Pro(id=2).save()

    def read():
        for each in (Free, Pro):
            assert [each.find(each.plan == plan).select(each.id).all() for plan in ("free", "pro")] == [[(1,)], [(2,)]]

    read()
    migrate_stepwise(lone, Pro, read)
    First(id=3).save()
    assert Free.get(3).plan == Pro.get(3).plan == "pro"
    assert Free.find(Free.plan == "pro").count() == 2 and rlj_om.check(Pro) == []


def test_a_row_that_awaits_a_factory_does_not_show_an_older_default(lone):
    Base = lone.base()
    First, Fixed = model(Base), model(Base, mark=(str, "none"))
    Made = model(Base, mark=(str, Field(default_factory=lambda: uuid.uuid4().hex)))
    rlj_om.migrate(Fixed), rlj_om.migrate(Made)
    First(id=1).save()
    with pytest.raises(SchemaError, match="older than mark"):
        Fixed.get(1)
    rlj_om.migrate(Made)
    assert Fixed.get(1).mark == Made.get(1).mark != "none"


def test_constant_factories_need_no_migration_and_a_required_field_needs_a_rewrite(lone):
    Base = lone.base()
    model(Base)(id=1).save()
    New = model(Base, a=(list[int], Field(default_factory=list)), b=(list[int], Field(default_factory=lambda: [1])))
    assert (New.get(1).a, New.get(1).b) == ([], [1]) and rlj_om.migrate(New) == []
    with pytest.raises(SchemaError, match=r"c: Field required.*rlj_om.rewrite"):
        rlj_om.migrate(model(Base, c=(int, ...)))
    assert rlj_om.migrate(New) == [] and New.get(1).b == [1]


def test_a_new_indexed_field_with_a_constant_factory_is_written_into_the_older_rows(lone):
    class Part(rlj_om.EmbeddedJsonModel):
        size: int = Field(1, index=True)

    Base = lone.base()
    Old = model(Base)
    New = model(
        Base,
        a=(int, Field(default_factory=int, index=True)),
        b=(list[int], Field(default_factory=lambda: [1], index=True)),
        c=(Part, Field(default_factory=Part)),
        d=(list[Part], Field([Part()])),
    )
    Old(id=1).save()
    with pytest.raises(SchemaError, match="they cannot write without a,"):
        rlj_om.migrate(New)
    assert "Thing: give the older rows their a" in rlj_om.migrate(New, drop=True)
    for query in map(New.find, (New.a == 0, New.b == 1, New.c.size == 1, New.d.size == 1)):
        assert [row.id for row in query] == [1] and "scan of every row" not in query.explain()
    assert rlj_om.migrate(New) == [] and rlj_om.check(New) == []
    with pytest.raises(SchemaError, match="would not find its new rows"):
        Old(id=2).save()


def test_another_writers_row_is_found_by_the_default_that_a_constant_factory_makes(modules):
    Thing = model(
        modules.base(),
        n=(int, Field(default_factory=lambda: 5, index=True)),
        code=(str, Field(default_factory=lambda: "a", unique=True)),
    )
    Thing(id=1, code="b").save()
    put_json(modules, Thing, 2, {"id": 2})
    put_json(modules, Thing, 3, {"id": 3, "n": 5, "code": "c"})
    put_json(modules, Thing, 4, {"id": 4, "n": 1, "code": "d"})
    for query in map(Thing.find, (Thing.n == 5, Thing.n > 4, Thing.n << [5, 6])):
        assert sorted(row.id for row in query) == [1, 2, 3] and query.count() == 3
    assert Thing.find(Thing.code == "a").one().id == 2
    other = rlj_om.alias(Thing)
    joined = Thing.find(Thing.id == 1).join(other, on=other.n == Thing.n)
    assert sorted(row.id for _, row in joined) == [1, 2, 3]


def test_rows_from_redis_om_are_older_than_every_field(modules):
    Thing = model(
        modules.base(),
        city=(str, Field(unique=True, was="town")),
        mark=(str, Field(default_factory=lambda: uuid.uuid4().hex)),
    )
    put_json(modules, Thing, 1, {"id": 1, "town": "Oslo"})
    mark = Thing.get(1).mark
    rlj_om.migrate(Thing)
    assert Thing.get(1).mark == mark
    assert Thing.find(Thing.city == "Oslo").count() == 1 and rlj_om.check(Thing) == []


def test_check_finds_and_mends_a_row_that_a_new_validator_reads_otherwise(lone):
    Base = lone.base()
    Old = model(Base, email=(str, Field(index=True)))
    Old.add([Old(id=1, email="A@b.c"), Old(id=2, email="d@e.f")])
    New = model(Base, email=(pydantic.constr(to_lower=True), Field(index=True)))
    assert [(p.key, p.kind, p.repaired) for p in rlj_om.check(New, repair=True)] == [("1", "row", True)]
    assert rlj_om.check(New) == [] and New.find(New.email == "a@b.c").count() == 1


@pytest.mark.parametrize("listed", [True, False])
def test_a_class_that_has_moved_is_told_where_its_rows_are(place, listed, monkeypatch):
    Base = place.base()
    Old = model(Base, "Customer", module="shop.models")
    Old(id=1).save()
    if not listed:  # as with a table from 0.1.0
        with place.client() as client:
            client.delete(*(key for key in place.keys() if key.endswith("rlj:tables")))  # noqa: SIM118
    Moved = model(Base, "Customer", module="shop.customers")
    for use in (Moved.find().count, Moved(id=2).save, lambda: rlj_om.migrate(Moved)):
        with pytest.raises(SchemaError, match=r"model_key_prefix = 'shop\.models\.Customer'"):
            use()
    for name, count in [("shop.models.Customer", 1), ("shop.other.Customer", 0)]:
        assert model(Base, "Customer", {"model_key_prefix": name}, module="shop.other").find().count() == count
    monkeypatch.setitem(sys.modules, "shop.models", types.ModuleType("shop.models"))  # so both classes are in use
    assert Moved.find().count() == 0 and prefix_of(Moved) != prefix_of(Old)


def test_a_class_that_has_moved_is_told_of_rows_that_redis_om_wrote(modules):
    Base = modules.base()
    Old = model(Base, "Customer", module="shop.models")
    assert Old.find().count() == 0
    put_json(modules, Old, 1, {"id": 1})
    with pytest.raises(SchemaError, match="If the class has moved"):
        model(Base, "Customer", module="shop.customers").find().count()
