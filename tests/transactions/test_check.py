"""`tx.check()` judges the constraints in the middle of a block."""

import asyncio
from contextlib import nullcontext, suppress

import pytest

from rlj_om import ConflictError, Field, ForeignKeyError, IntegrityError, UniqueError, transaction
from tests.support.accounts import elsewhere


@pytest.fixture
def tables(db):
    base = db.base()

    class User(base):
        id: int = Field(primary_key=True)
        email: str = Field(unique=True)

    class Booking(base):
        id: int = Field(primary_key=True)
        userid: int = Field(foreign_key=User.id)
        first: int = 0
        last: int = 0

        class Meta:
            no_overlap = [("first", "last")]

    User.add([User(id=1, email="a"), User(id=2, email="b")])
    Booking.create(id=1, userid=1, first=1, last=5)
    return User, Booking


def test_a_savepoint_catches_what_the_commit_would_raise(tables):
    User, Booking = tables
    steps = [
        (lambda: User.create(id=3, email="a"), UniqueError),
        (lambda: User.create(id=3, email="c"), None),
        (lambda: User.create(id=4, email="c"), UniqueError),
        (lambda: User.get(2).update(email="d"), None),
        (lambda: User.create(id=4, email="b"), None),
        (lambda: User.get(2).update(email="b"), UniqueError),
        (lambda: Booking.create(id=2, userid=9, first=6, last=6), ForeignKeyError),
        (lambda: Booking.create(id=2, userid=3, first=5, last=6), IntegrityError),
        (lambda: Booking.create(id=2, userid=3, first=6, last=6), None),
        (lambda: User.delete(1), ForeignKeyError),
        (lambda: User.delete(3), ForeignKeyError),
        (lambda: User.get(1).expire(60), ForeignKeyError),
        (lambda: User.delete(2), None),
    ]
    with transaction() as tx:
        for step, error in steps:
            with pytest.raises(error) if error else nullcontext(), transaction():
                step()
                tx.check()
    assert dict(User.find().select("id", "email").all()) == {1: "a", 3: "c", 4: "b"}
    assert sorted(Booking.find().select("id", "userid").all()) == [(1, 1), (2, 3)]


@pytest.mark.parametrize("email, rival", [("b", {"id": 2, "email": "free"}), ("z", {"id": 5, "email": "z"})])
def test_its_outcome_is_a_read(tables, email, rival):
    User, Booking = tables
    with pytest.raises(ConflictError), transaction() as tx:
        with suppress(UniqueError), transaction():
            tx.save(User(id=3, email=email))
            asyncio.run(tx.acheck())
        Booking.get(1).update(last=7)
        elsewhere(User(**rival).save)
