"""The feed has an expired row's delete before any change that the row would have stood in the way of."""

import time
from contextlib import nullcontext
from datetime import timedelta

import pytest

import rlj_om
from rlj_om import Field, transaction
from tests.support.maintenance import hash_base, model

FEED = {"exclusive": True, "feed": timedelta(days=1)}
CONSTRAINTS = {
    "unique": {},
    "unique_together": {"unique_together": [("seat", "last")]},
    "no_overlap": {"no_overlap": [("seat", "last")]},
}


@pytest.fixture(autouse=True)
def no_sweeps_after_calls(monkeypatch):
    """Leave expired rows in place, as they are for a process that has not met them."""
    monkeypatch.setattr("rlj_om.write.expiry.sweep", lambda catalog, shards: iter(()))


def holds(base, constraint="unique"):
    seat = (int, Field(unique=constraint == "unique"))
    return model(base, meta=FEED | CONSTRAINTS[constraint], seat=seat, last=(int, ...))


def let_expire(*rows):
    with transaction():
        for row in rows:
            row.expire(0.02)
    time.sleep(0.3)  # past the tolerance of the client's clock too


def changes_of(Model):
    return [(change.kind, change.key) for change in rlj_om.feed(Model)]


@pytest.mark.parametrize("constraint", CONSTRAINTS)
@pytest.mark.parametrize("block", [nullcontext, transaction])
@pytest.mark.parametrize("kind", ["insert", "update"])
def test_a_row_is_deleted_before_another_takes_its_value(each_backend, constraint, block, kind):
    Hold = holds(each_backend.base(), constraint)
    first, other = Hold.create(id=1, seat=1, last=1), Hold.create(id=2, seat=2, last=2)
    let_expire(first)
    with block():
        taker = Hold.create(id=3, seat=1, last=1) if kind == "insert" else other.update(seat=1, last=1) or other
    expected = [("insert", 1), ("insert", 2), ("delete", 1), (kind, taker.id)]
    assert changes_of(Hold) == expected
    rlj_om.sweep(Hold)
    assert changes_of(Hold) == expected
    assert rlj_om.check(Hold) == []


def test_a_hash_row_is_too(db):
    db.base()
    Hold = holds(hash_base(db))
    let_expire(Hold.create(id=1, seat=1, last=1))
    Hold.create(id=2, seat=1, last=1)
    rlj_om.sweep(Hold)
    assert changes_of(Hold) == [("insert", 1), ("delete", 1), ("insert", 2)]


def test_a_row_that_replaces_one_expired_row_and_takes_the_value_of_another(db):
    Hold = holds(db.base())
    let_expire(Hold.create(id=1, seat=1, last=1), Hold.create(id=2, seat=2, last=2))
    Hold.create(id=1, seat=2, last=2, ttl=600)
    rlj_om.sweep(Hold)
    *deletes, last = changes_of(Hold)[2:]
    assert (sorted(deletes), last) == ([("delete", 1), ("delete", 2)], ("insert", 1))
    assert rlj_om.check(Hold) == []


def test_a_child_is_deleted_before_its_parent(db):
    Folder = model(db.base(), meta=FEED, parentid=(int | None, Field(default=None, foreign_key="Thing.id")))
    Folder.create(id=1)
    let_expire(Folder.create(id=2, parentid=1))
    Folder.delete(1)
    rlj_om.sweep(Folder)
    assert changes_of(Folder)[2:] == [("delete", 2), ("delete", 1)]


def test_more_rows_have_expired_than_one_script_reports(each_backend):
    Hold, count = holds(each_backend.base(), "unique_together"), 2100
    rows = Hold.add([Hold(id=seat, seat=seat, last=seat) for seat in range(count)])
    let_expire(*rows)
    Hold.create(id=count, seat=999, last=999)  # the last of those that tie in their deadline
    rlj_om.sweep(Hold)
    changes = changes_of(Hold)[count:]
    assert changes.index(("delete", 999)) < changes.index(("insert", count))
    assert sorted(changes) == [*(("delete", seat) for seat in range(count)), ("insert", count)]
    assert rlj_om.check(Hold) == []
