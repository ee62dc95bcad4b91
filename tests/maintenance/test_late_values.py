"""A row that an older program inserts without a `default_factory` field reads, and keeps the value that it gets."""

import asyncio
import itertools
from uuid import UUID, uuid4

import pydantic
import pytest

import rlj_om
from rlj_om import EmbeddedJsonModel, Field, SchemaError, func
from tests.support.maintenance import hash_base, model, stored_row


def versions(db, base=None, **options):
    Base, meta, numbers = base or db.base(), {"partitions": db.partitions}, itertools.count(100)
    Old = model(Base, meta=meta, hits=(int, 0))
    New = model(Base, meta=meta, hits=(int, 0), serial=(int, Field(default_factory=lambda: next(numbers), **options)))
    Old(id=0).save()
    rlj_om.migrate(New)
    return Old, New


def in_transaction(New, key):
    with rlj_om.transaction():
        New.get(0).update(hits=New.hits + 1)
        row = New.get(key)
        row.update(hits=1)
    return row.serial


def found_in_transaction(New, key):
    with rlj_om.transaction():
        [row] = New.find(New.id >= key).all()
        row.hits = 1
        row.save()
    return row.serial


def found_after_a_write(New, key):
    with rlj_om.transaction():
        New.find(New.id == key).update(hits=3)
        return New.find(New.hits == 3).one().serial


def updated_by_query(New, key):
    New.find(New.id == key).update(hits=2)
    return New.get(key).serial


def joined(New, key):
    other = rlj_om.alias(New)
    return New.find(New.id == 0).join(other, on=other.id == New.id + key).one()[1].serial


READS = [
    lambda New, key: New.get(key).serial,
    lambda New, key: New.get(key).save().serial,
    lambda New, key: New.get_many([key])[0].serial,
    lambda New, key: New.find(New.id == key).one().serial,
    lambda New, key: next(row.serial for row in New.find() if row.id == key),
    lambda New, key: dict(New.find().select(New.id, New.serial).all())[key],
    lambda New, key: New.find().select(func.max(New.serial)).one()[0],
    lambda New, key: asyncio.run(New.aget(key)).serial,
    joined,
    updated_by_query,
    in_transaction,
    found_in_transaction,
    found_after_a_write,
]


def assert_each_read_gives_a_lasting_value(Old, New):
    seen = {0: New.get(0).serial}
    for key, read in enumerate(READS, 1):
        Old(id=key).save(ttl=600)
        seen[key] = read(New, key)
        Old.get(key).update(hits=5)
        assert New.get(key).serial == seen[key] and 500 < New.get(key).ttl() <= 600
    assert rlj_om.check(New) == []
    rlj_om.migrate(New)
    assert {row.id: row.serial for row in New.find()} == seen and len(set(seen.values())) == len(seen)


def test_every_way_of_reading_gives_the_row_a_value_that_lasts(lone):
    assert_each_read_gives_a_lasting_value(*versions(lone))


def test_so_it_does_with_an_index_and_partitions(place):
    Old, New = versions(place, index=True)
    Old.add([Old(id=key) for key in range(1, 30)])
    rows = New.find().sort_by("id").all()
    assert rows == New.get_many(range(30)) and rlj_om.check(New) == []


def test_so_it_does_in_a_hash(lone):
    lone.base()
    assert_each_read_gives_a_lasting_value(*versions(lone, hash_base(lone), index=True))


def test_a_query_through_the_fields_index_misses_no_row(lone):
    Old, New = versions(lone, index=True)
    for key in (1, 2):  # the second run must not rest on the first one's plan
        Old(id=key).save()
        assert New.find(New.serial >= 100).count() == key + 1
    Old(id=3).save()
    assert New.find().sort_by("-serial").first().id == 3
    assert "index on serial" in New.find(New.serial >= 100).explain()


def test_a_long_read_keeps_its_instant_while_it_gives_values(lone):
    Old, New = versions(lone)
    Old.add([Old(id=key) for key in range(1, 12_000)])
    rows = iter(New.find())
    seen = [next(rows)]
    Old.find(Old.id >= 11_000).update(hits=1)
    Old.find(Old.id.between(10_000, 10_099)).delete()
    seen += rows
    assert sorted(row.id for row in seen) == list(range(12_000)) and {row.hits for row in seen} == {0}
    assert set(New.find().select(New.id, New.serial).all()) <= {(row.id, row.serial) for row in seen}


def test_two_readers_of_one_row_agree(lone):
    Base, rivals = lone.base(), []

    def make():
        if not rivals:  # another reader gets there between this one's read and its write
            rivals.append(None)
            rivals[0] = asyncio.run(New.aget(1)).token
        return uuid4()

    Old, New = model(Base), model(Base, token=(UUID, Field(default_factory=make, unique=True)))
    rlj_om.migrate(New)
    Old(id=1).save()
    assert New.get(1).token == rivals[0] and New.find(New.token == rivals[0]).count() == 1


def test_each_embedded_item_gets_its_own_value(lone):
    Base = lone.base()

    def orders(**fields):
        Line = pydantic.create_model("Line", __base__=EmbeddedJsonModel, sku=(int, ...), **fields)
        return model(Base, lines=(list[Line], ...))

    Old, New = orders(), orders(mark=(UUID, Field(default_factory=uuid4)))
    rlj_om.migrate(New)
    Old(id=1, lines=[{"sku": 1}, {"sku": 2}]).save()
    first = New.get(1)
    assert first == New.find().one() and first.lines[0].mark != first.lines[1].mark


def test_a_user_who_may_only_read_is_told_why_the_row_has_no_value(lone):
    Old, New = versions(lone)
    Old(id=1).save()
    lone.server.call("ACL", "SETUSER", "reader", "on", ">secret", "~*", "+@all", "-@write")
    with rlj_om.connected(lone.url.replace("://", "://reader:secret@")), pytest.raises(SchemaError, match="may not"):
        New.get(1)


def test_a_read_does_not_store_a_type_that_the_table_lacks(lone):
    Base = lone.base()
    Old, New = model(Base, a=(int, ...)), model(Base, a=(str, ...), token=(UUID, Field(default_factory=uuid4)))
    Old(id=1, a=1).save()
    with pytest.raises(SchemaError, match=r"Run rlj_om.migrate"):
        New.get(1)
    assert stored_row(lone, Old, 1)["a"] == 1
