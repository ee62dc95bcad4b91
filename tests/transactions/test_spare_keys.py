"""A transaction that keeps creating rows reserves their automatic keys in runs."""

import pytest

import rlj_om
from rlj_om import Field, transaction
from tests.support.accounts import elsewhere


@pytest.fixture
def Entry(each_backend):
    class Entry(each_backend.base()):
        id: int = Field(primary_key=True, auto=True)

    return Entry


def test_many_rows_take_few_round_trips_and_a_few_leave_no_gap(Entry):
    with transaction():
        Entry.add([Entry() for _ in range(100)])
        assert [Entry.create().id for _ in range(15)] == list(range(101, 116))
    with rlj_om.trace() as calls, transaction():
        assert [Entry.create().id for _ in range(300)] == list(range(116, 416))
    assert sum(call.round_trips for call in calls) < 60
    assert 416 <= Entry.create().id <= 416 + 150


def test_a_key_is_above_those_that_the_block_has_given_or_could_have_seen(Entry):
    def last_of_many():
        return [Entry.create().id for _ in range(40)][-1]

    with transaction():
        for step in (2, 1000):  # within the keys that are reserved, and beyond them
            given = Entry.create(id=last_of_many() + step)
            assert Entry.create().id > given.id
        for read in (Entry.get, lambda key: Entry.find(Entry.id == key).one()):
            last_of_many()
            theirs = elsewhere(Entry.create)
            read(theirs.id)
            assert Entry.create().id > theirs.id


def test_hooks_take_keys_in_runs_too(each_backend, Entry):
    class Order(each_backend.base()):
        id: int = Field(primary_key=True)

        class Meta:
            exclusive = True

        def on_write(self, change):
            Entry.create()

    with rlj_om.trace() as calls, transaction():
        Order.add([Order(id=key) for key in range(200)])
    assert sum(call.round_trips for call in calls) < 120
    assert [entry.id for entry in Entry.find().sort_by("id")] == list(range(1, 201))
