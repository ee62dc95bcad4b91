"""Changes of model, rewrites and backups for hashes, composite keys, tenants and tables from 0.1.0."""

import io
import json
import struct
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

import rlj_om
from rlj_om import Field, ForeignKeyError, KNNExpression, Rollup, SchemaError, VectorFieldOptions, bulk, func
from tests.support.maintenance import hash_base, migrate_stepwise, model, prefix_of, record_of


def round_trip(*models):
    bulk.dump(file := io.BytesIO(), *models)
    rlj_om.drop(*models)
    return bulk.restore(io.BytesIO(file.getvalue()), *models)


def test_a_hash_keeps_its_values_types_through_every_change(lone):
    lone.base()
    Base = hash_base(lone)
    Old = model(Base, flag=(bool, Field(index=True)), size=(int, ...), code=(int, ...))
    New = model(Base, on=(bool, Field(index=True, was="flag")), size=(int | str, ...), code=(int, ...))
    Old(id=1, flag=False, size=5, code=7).save(ttl=600)

    def read():
        assert New.find(New.on == False).select(New.on, New.size).all() == [(False, 5)]

    migrate_stepwise(lone, New, read)
    read()
    Last = model(Base, on=(bool, Field(index=True)), size=(int | str, ...), code=(int | str, ...))
    assert rlj_om.rewrite(Last, lambda old: {**old, "code": old["code"] + 1}) == 1
    assert round_trip(Last) == {"Thing": 1}
    assert Last.get(1) == Last(id=1, on=False, size=5, code=8) and Last.get(1).ttl() > 500
    assert rlj_om.check(Last) == []


def test_composite_and_generated_keys(place):
    Base = place.base()

    class Seat(Base, index=True):
        row: str
        number: int
        price: Decimal = Field(index=True)

        class Meta:
            composite_key, partitions = ("row", "number"), place.partitions

    class Note(Base, index=True):
        text: str

    Seat.add([Seat(row=row, number=n, price=n) for row in ("a,b", "rlj:") for n in range(20)])
    note = Note(text="a").save()
    assert rlj_om.rewrite(Seat, lambda old: {**old, "price": old["price"] + 1}) == 40
    assert rlj_om.rewrite(Note, lambda old: {**old, "text": "b"}) == 1
    assert round_trip(Seat, Note) == {"Seat": 40, "Note": 1}
    assert Seat.get(("a,b", 3)).price == 4 and Note.get(note.pk).text == "b"
    assert rlj_om.check(Seat, Note) == []


def test_one_tenant_is_migrated_restored_and_dropped_alone(lone):
    Base = lone.base()
    Team = model(Base, "Team")
    Old, New = (model(Base, team=(int, Field(foreign_key=Team.id)), a=(kind, ...)) for kind in (int, str))
    with rlj_om.using(prefix="one"):
        rlj_om.migrate(Old)
        Team(id=1).save(), Old(id=1, team=1, a=5).save()
        bulk.dump(file := io.BytesIO(), Team, Old)
    with rlj_om.using(prefix="two"):
        bulk.restore(io.BytesIO(file.getvalue()), Team, Old)
        rlj_om.migrate(New, drop=True)
        assert New.get(1).a == "5"
        with pytest.raises(ForeignKeyError):
            Team.delete(1)
        rlj_om.drop(Team, New)
    with rlj_om.using(prefix="one"):
        assert Old.get(1).a == 5 and rlj_om.check(Team, Old) == []


def test_compound_indexes_and_rollups_follow_a_renamed_and_widened_field(lone):
    Base = lone.base()

    def version(name, kind, was=None):
        meta = {"indexes": [("group", f"-{name}")], "rollups": [Rollup(by="group", sum=name)]}
        return model(Base, meta=meta, group=(int, ...), **{name: (kind, Field(was=was))})

    Old, New = version("cost", int), version("price", Decimal, "cost")
    Old.add([Old(id=n, group=n % 2, cost=n) for n in range(6)])
    sums = New.find().group_by(New.group).select(New.group, func.sum(New.price)).sort_by("group")
    top = New.find(New.group == 1).sort_by("-price").limit(2).select(New.id)

    def read():
        assert (sums.all(), top.all()) == ([(0, 6), (1, 9)], [(5,), (3,)])

    migrate_stepwise(lone, New, read)
    assert "rollup" in sums.explain() and "compound" in top.explain() and rlj_om.check(New) == []


def test_a_transaction_sees_its_own_writes_to_a_field_that_is_yet_to_be_renamed(lone):
    Base = lone.base()
    Old, New = model(Base, hits=(int, ...)), model(Base, visits=(int, Field(was="hits")))
    Old(id=1, hits=1).save()
    New.find(New.id == 1).update(visits=New.visits + 1)
    with rlj_om.transaction():
        New.get(1).update(visits=New.visits + 1)
        New(id=2, visits=3).save()
        assert New.find(New.visits == 3).count() == 2
    assert [row.hits for row in Old.find()] == [3, 3]
    assert rlj_om.sql("select sum(visits) from Thing", models=[New]) == [(6,)]


def test_a_vector_index_is_added_and_restored(modules):
    options = VectorFieldOptions.flat(
        type=VectorFieldOptions.TYPE.FLOAT32, dimension=2, distance_metric=VectorFieldOptions.DISTANCE_METRIC.L2
    )
    Base = modules.base()
    Old, New = (
        model(Base, one=(list[float], Field(vector_options=o)), several=(list[list[float]], Field(vector_options=o)))
        for o in (None, options)
    )
    Old.add([Old(id=n, one=[n, 0], several=[[n, 0], [9, 9]]) for n in range(3)])
    rlj_om.migrate(New)
    round_trip(New)
    for field in (New.one, New.several):
        knn = KNNExpression(k=1, vector_field=field, score_field=None, reference_vector=struct.pack("2f", 2, 0))
        assert New.find(knn=knn).first().id == 2
    assert rlj_om.check(New) == rlj_om.migrate(New) == []


@pytest.mark.parametrize("restored", [False, True])
def test_changes_from_before_the_fields_were_recorded(lone, restored):
    Base = lone.base()
    Old = model(Base, at=(date, Field(index=True)), day=(date, ...), town=(str, Field(unique=True)))
    Old(id=1, at=date(2026, 3, 4), day=date(2026, 3, 4), town="Oslo").save()
    record = record_of(lone, Old) | {"format": 1, "fields": []}
    lone.server.call("HSET", prefix_of(Old) + "rlj:meta", "record", json.dumps(record))
    New = model(
        Base,
        at=(datetime, Field(index=True)),
        day=(datetime, Field(index=True)),
        city=(str, Field(unique=True, was="town")),
        mark=(uuid.UUID, Field(default_factory=uuid.uuid4)),
    )
    since = datetime(2026, 1, 1, tzinfo=UTC)
    found = New.find(New.at > since, New.day > since, New.city == "Oslo")
    with rlj_om.connected(lone.url):
        assert found.count() == 1
        with pytest.raises(SchemaError, match=r"rlj_om.migrate\(\)"):
            New(id=2, at=since, day=since, city="Bergen").save()
        if restored:
            round_trip(New)
        rlj_om.migrate(New, drop=restored)
        assert [New.find(field > since).count() for field in (New.at, New.day)] == [1, 1]
        assert found.first() == New.get(1) and rlj_om.check(New) == rlj_om.migrate(New) == []
