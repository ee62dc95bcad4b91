"""A bucket keeps copies only of small rows, and joins give the same rows either way."""

import json
import random

import pytest

import rlj_om
from rlj_om import Field, exists
from rlj_om.backends.buckets import MAX_COPY_BYTES
from tests.support.lookup_tables import id_pairs, id_set, model
from tests.support.maintenance import record_of

PARENTS = 8


def tables(db, keys=1):
    Base = db.base()
    Parent = model(db, Base, "Parent", meta={})
    references = {f"parent{n}": (int, Field(foreign_key=Parent.id, on_delete="cascade")) for n in range(keys)}
    Parent.add([Parent(id=n) for n in range(PARENTS)])
    return Parent, model(db, Base, "Child", meta={}, text=str, **references)


def test_rows_grow_shrink_and_move_among_buckets(db):
    (Parent, Child), chance, rows = tables(db), random.Random(1), {}
    for _ in range(4):
        for key in chance.sample(range(40), 20):
            size = chance.choice([0, MAX_COPY_BYTES - 36, MAX_COPY_BYTES - 33, 1000])
            rows[key] = Child(id=key, text="x" * size, parent0=chance.randrange(PARENTS - 1)).save()
        Child.delete(rows.pop(chance.choice(sorted(rows))).id)
        joined = Parent.find().join(Child).all()
        assert id_pairs(joined) == sorted((row.parent0, row.id) for row in rows.values())
        assert {child.id: child for _, child in joined} == rows
        assert id_set(Parent.find(exists(Child))) == sorted({row.parent0 for row in rows.values()})
        assert rlj_om.check(Child) == []
    Parent.delete(0)
    assert id_set(Child.find()) == sorted(key for key, row in rows.items() if row.parent0 != 0)


def test_a_row_of_a_kilobyte_with_four_foreign_keys_takes_under_three(each_backend):
    if each_backend.backend != "buckets":
        pytest.skip("only buckets keep copies")
    (_, Child), rows = tables(each_backend, keys=4), 400
    Child.add([Child(id=n, text="x" * 950, **{f"parent{k}": n % PARENTS for k in range(4)}) for n in range(rows)])
    stored = each_backend.keys()
    keys = [key for key in stored if "Child" in key and not key.endswith("rlj:log")]
    used = sum(each_backend.server.call("MEMORY", "USAGE", key, "SAMPLES", 0) for key in keys)
    assert 1000 < used / rows < 2000
    assert rlj_om.status(Child)[0].memory == pytest.approx(used, rel=0.3)


def test_an_older_table_keeps_every_copy_until_it_is_migrated(each_backend):
    if each_backend.backend != "buckets":
        pytest.skip("only buckets keep copies")
    (Parent, Child), call = tables(each_backend), each_backend.server.call
    Child.find().count()
    prefix, record = Child.__table__.prefix, record_of(each_backend, Child)
    older = record | {"format": 2, "version": record["version"] + 1}
    call("HSET", prefix + "rlj:meta", "record", json.dumps(older), "version", older["version"])
    child = Child(id=1, text="x" * 1000, parent0=3).save()
    for has_copy in (True, False):
        assert (call("HSTRLEN", prefix + "child-by-parent0.3", 1) > 1000) == has_copy
        assert Parent.find().join(Child).select(Child).all() == [(child,)]
        assert rlj_om.check(Child) == []
        rlj_om.migrate(Child, drop=True)
