"""A row that an older model puts back, or copies elsewhere, keeps the fields that only a newer model has."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from rlj_om import Field, HashModel, JsonModel, check, migrate, using
from tests.support.hash_models import base

TESTED = datetime(2026, 3, 4, 5, 6, 7, 890123, tzinfo=UTC)
NEWER_VALUES = {"grade": "A", "tested": TESTED, "price": Decimal("0.10")}


def old_and_new_model(db, kind):
    class Old(base(db, kind)):
        id: int = Field(primary_key=True)

        class Meta:
            model_key_prefix = "lot"

    class New(Old.__base__):
        id: int = Field(primary_key=True)
        grade: str = Field(default="B", index=True)
        tested: datetime | None = Field(default=None, index=True)
        price: Decimal | None = None
        code: str | None = None

        class Meta:
            model_key_prefix = "lot"

    return Old, New


@pytest.mark.parametrize("kind", [JsonModel, HashModel])
@pytest.mark.parametrize("tenant", ["here", "elsewhere"])
def test_unknown_fields_come_back_with_their_row(db, kind, tenant):
    Old, New = old_and_new_model(db, kind)
    with using(prefix="here"):
        new = New.create(id=1, code="short-lived", **NEWER_VALUES)
        if kind is HashModel:
            new.expire_field("code", timedelta(hours=1))
        as_read = Old.get(1)
        New.delete(1)
    with using(prefix=tenant):
        migrate(New)
        as_read.save(force=True)
        expected = New(id=1, code=None if kind is HashModel else "short-lived", **NEWER_VALUES)
        assert New.find(New.grade == "A", New.tested >= TESTED).all() == [expected]
        assert check(New) == []


def test_unknown_fields_are_copied_to_the_other_backend(each_backend, shared_server):
    Old, New = old_and_new_model(each_backend, JsonModel)
    new = New.create(id=1, **NEWER_VALUES)
    as_read = Old.get(1)
    with using(shared_server("redis8" if each_backend.backend == "search" else "modules").url):
        migrate(New)
        as_read.save(force=True)
        assert New.find(New.grade == "A", New.tested >= TESTED).all() == [new]
        assert check(New) == []
