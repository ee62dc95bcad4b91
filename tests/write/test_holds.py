"""A model whose row has expired cannot change the row that has taken its key."""

import asyncio
import time

import pytest

from rlj_om import ConflictError, DeletedError, Field, HashModel, trace, transaction
from tests.support.hash_models import base

WRITES = {
    "expire": lambda hold: hold.expire(300),
    "expire at once": lambda hold: hold.expire(0),
    "persist": lambda hold: hold.persist(),
    "apersist": lambda hold: asyncio.run(hold.apersist()),
    "delete": lambda hold: hold.delete(),
    "delete_many": lambda hold: type(hold).delete_many([hold]),
    "save": lambda hold: hold.save(ttl=300),
    "update": lambda hold: hold.update(note="late"),
    "expire_field": lambda hold: hold.expire_field("note", 0),
    "persist_field": lambda hold: hold.persist_field("note"),
}


@pytest.fixture
def Hold(each_backend):
    class Hold(base(each_backend, HashModel)):
        seat: int = Field(primary_key=True)
        holder: str = ""
        note: str | None = "note"
        hits: int = 0

    return Hold


def assert_refused(write, hold, successor):
    for attempt in (write, lambda hold: in_transaction(write, hold)):
        with pytest.raises(ConflictError):
            attempt(hold)
    assert type(hold).get(1) == successor and successor.ttl() > 500


def in_transaction(write, hold):
    with transaction():
        write(hold)


@pytest.mark.parametrize("successor", ["Bob", "Ann"])
def test_a_lapsed_hold_leaves_its_successor_alone(Hold, successor):
    anns = Hold.create(seat=1, holder="Ann")
    anns.expire(0.02)
    time.sleep(0.03)
    with pytest.raises(DeletedError):
        anns.persist()
    later = Hold.create(seat=1, holder=successor, ttl=600)
    for write in (*WRITES.values(), Hold.ttl):
        assert_refused(write, anns, later)


@pytest.mark.parametrize("name", ["expire", "persist", "expire_field"])
def test_a_live_row_is_renewed_beside_other_writers_whose_changes_stay(Hold, name):
    session = Hold.create(seat=1, ttl=600)
    Hold.get(1).update(hits=1)
    WRITES[name](session)
    with pytest.raises(ConflictError):
        session.save()
    assert Hold.get(1).hits == 1
    assert session.delete() == 1


def test_a_computed_update_does_not_make_the_successor_the_models_own(Hold):
    anns = Hold.create(seat=1, ttl=0.02)
    time.sleep(0.03)
    Hold.create(seat=1, ttl=600)
    anns.update(hits=Hold.hits + 1)
    assert_refused(WRITES["persist"], anns, Hold.get(1))


def test_a_holder_renews_and_releases_in_one_round_trip_each(Hold):
    anns = Hold.create(seat=1, holder="Ann", ttl=600)
    anns.expire(700)
    with trace() as calls:
        anns.persist()
        anns.update(note="paid")
        assert anns.delete() == 1
    assert [call.round_trips for call in calls] == [1, 1, 1]


def test_a_renewal_by_another_model_is_no_conflict_before_the_old_deadline(Hold):
    anns = Hold.create(seat=1, holder="Ann", ttl=600)
    for name in ("expire", "update", "save", "persist", "delete"):
        Hold.get(1).expire(900)
        WRITES[name](anns)
    assert not Hold.find().exists()
