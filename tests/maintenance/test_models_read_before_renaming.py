"""A model that was read before a renaming is written afterwards as if nothing had been renamed."""

from datetime import UTC, datetime
from decimal import Decimal

import pytest

import rlj_om
from rlj_om import ConflictError, EmbeddedJsonModel, Field, changed_fields
from tests.support.maintenance import model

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
