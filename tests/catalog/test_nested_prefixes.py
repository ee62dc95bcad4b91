"""Tables whose key prefixes nest, as `trip` and `trip:leg` do, keep their rows apart."""

import pytest

import rlj_om
from rlj_om import Field, HashModel, JsonModel, NotFoundError, SchemaError, StorageError
from rlj_om.api import registry


def declare(form, prefix, name, city_type=str):
    class Place(form):
        id: str = Field(primary_key=True)
        city: city_type = Field(index=True)

        class Meta:
            global_key_prefix, model_key_prefix = prefix, name

    return Place


@pytest.fixture
def alone(monkeypatch):
    """Has each model know of no other, as if it were in a process of its own."""
    monkeypatch.setattr(registry.ModelScope, "tables", lambda self: [])


@pytest.mark.parametrize("order", [1, -1], ids=["outer first", "inner first"])
@pytest.mark.parametrize("forms", [(JsonModel, JsonModel), (HashModel, HashModel), (HashModel, JsonModel)])
def test_each_has_only_its_own_rows(each_backend, alone, forms, order):
    prefix = each_backend.base().Meta.global_key_prefix
    Trip, Leg = declare(forms[0], prefix, "trip"), declare(forms[1], prefix, 'trip:l"eg', int)
    trip, leg = Trip(id="a:1", city="5"), Leg(id="2", city=5)
    for row in [trip, leg][::order]:
        row.save()
    assert Trip.find().all() == Trip.find(Trip.city == "5").all() == [trip]
    assert (Trip.find().count(), Trip.delete('l"eg:2'), Leg.find().all()) == (1, 0, [leg])
    with pytest.raises(NotFoundError):
        Trip.get('l"eg:2')
    assert rlj_om.check(Trip, Leg) == rlj_om.migrate(Trip, Leg) == []
    rlj_om.drop(Trip)
    assert (Leg.find().all(), Trip.find().all()) == ([leg], [])
    rlj_om.drop(Trip, Leg)
    assert each_backend.keys() == []


def test_no_key_belongs_to_both(search_db, alone):
    prefix = search_db.base().Meta.global_key_prefix
    Trip, Leg = declare(JsonModel, prefix, "trip"), declare(JsonModel, prefix, "trip:leg")
    Trip(id="leg:1", city="Oslo").save()
    with pytest.raises(SchemaError, match="has rows whose keys start with"):
        Leg.find().all()
    Trip.delete("leg:1")
    Leg(id="1", city="Bergen").save()
    with pytest.raises(StorageError, match="inside another table's prefix"):
        Trip(id="leg:1", city="Oslo").save()
    assert Leg.get("1").city == "Bergen"


def test_rows_from_redis_om_are_kept_apart_before_their_table_is_set_up(search_db):
    Base = search_db.base()

    class Trip(Base):
        class Meta:
            model_key_prefix = "trip"

    class Leg(Base):
        class Meta:
            model_key_prefix = "trip:leg"

    with search_db.client() as client:
        client.json().set(Leg.make_key("1"), "$", {"pk": "1"})
    assert (Trip.find().all(), Leg.find().all()) == ([], [Leg(pk="1")])
