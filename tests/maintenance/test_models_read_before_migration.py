"""A model that was read before a migration conflicts with other writers' changes, and not with the migration's."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

import rlj_om
from rlj_om import ConflictError, EmbeddedJsonModel, Field, changed_fields
from tests.support.maintenance import migrate_stepwise, model

TAKEN = datetime(2026, 3, 4, 5, 6, 7, 891, tzinfo=UTC)


class OldPlace(EmbeddedJsonModel):
    town: str = ""


class NewPlace(EmbeddedJsonModel):
    city: str = Field("", was="town")


@pytest.fixture(params=["older", "newer"])
def held(request, db):
    """Return a model of either release that was read before the migration, and its name for the renamed count."""
    Base = db.base()
    unrenamed = {"hits": (int, 0), "taken": (datetime, TAKEN)}
    Old = model(Base, cost=(Decimal, ...), n=(int | None, 0), place=(OldPlace, ...), **unrenamed)
    Old.create(id=1, cost="19.90", n=3, place=OldPlace(town="Oslo"))
    renamed = {"price": (Decimal, Field(was="cost")), "count": (int | None, Field(0, was="n"))}
    New = model(Base, site=(NewPlace, Field(was="place")), **renamed, **unrenamed)
    row = Old.get(1) if request.param == "older" else New.get(1)
    rlj_om.migrate(New)
    type(row).get(1)
    return row, "n" if request.param == "older" else "count"


def test_it_can_be_updated_and_saved(held):
    row, count = held
    assert changed_fields(row) == {}
    row.update(hits=type(row).hits + 1)
    row.update(**{count: 4})
    row.hits = 7
    assert row.save() == type(row).get(1)


def test_it_can_be_saved_at_once(held):
    row, _ = held
    row.hits = 7
    assert row.save() == type(row).get(1)


@pytest.mark.parametrize("theirs", [0, None, 9], ids=["the default", "None", "another value"])
def test_it_does_not_overwrite_another_writers_change(held, theirs):
    row, count = held
    type(row).get(1).update(**{count: theirs})
    for write in (row.save, lambda: row.update(**{count: 4})):
        with pytest.raises(ConflictError, match=f": {count} has changed"):
            write()
    assert getattr(type(row).get(1), count) == theirs


@pytest.mark.parametrize(("old", "value", "new"), [(int, 3, str), (date, TAKEN.date(), datetime), (bool, True, int)])
def test_a_change_of_type_is_no_conflict(db, old, value, new):
    Base = db.base()
    model(Base, value=(old, ...), hits=(int, 0)).create(id=1, value=value)
    New = model(Base, value=(new, ...), hits=(int, 0))
    row = New.get(1)
    rlj_om.migrate(New, drop=True)
    New.get(1)
    row.hits = 7
    assert changed_fields(row) == {"hits": (0, 7)}
    assert row.save() == New.get(1)


def test_it_keeps_the_default_that_it_was_read_with(db):
    Base = db.base()
    model(Base).create(id=1)
    model(Base, limit=(int, 1)).get(1)
    New = model(Base, limit=(int, 2))
    saved, outdated = New.get(1), New.get(1)
    rlj_om.migrate(New, drop=True)
    assert saved.save().limit == 1
    New.get(1).update(limit=2)
    with pytest.raises(ConflictError, match="limit has changed"):
        outdated.update(limit=outdated.limit + 5)
    assert New.get(1).limit == 2


@pytest.mark.parametrize(("old", "new", "value"), [(int, str, "007"), (date, datetime, TAKEN), (int, str, None)])
def test_a_value_that_had_its_new_type_already_is_not_converted_again(db, old, new, value):
    Base = db.base()
    model(Base, value=(old | None, None)).create(id=1)
    New = model(Base, value=(new | None, None), hits=(int, 0))
    rlj_om.migrate(New, drop=True)
    row = New.create(id=2, value=value)
    migrate_stepwise(db, model(Base, value=(new | None, None), hits=(int, Field(0, index=True))), lambda: None)
    row.hits = 7
    assert row.save() == New.get(2) and row.value == value
