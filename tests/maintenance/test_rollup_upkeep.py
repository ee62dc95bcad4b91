"""Rollups are declared, built by migrate, verified by check, and removed."""

from datetime import datetime
from decimal import Decimal

import pytest

import rlj_om
from rlj_om import Coordinates, EmbeddedJsonModel, Field, Rollup, SchemaError, StorageError, func
from tests.support.lookup_tables import model
from tests.support.maintenance import check_stepwise, migrate_stepwise

BY_STATE = Rollup(by="state", sum="price")


def sale(db, base, *rollups):
    return model(db, base, meta={"rollups": list(rollups), "partitions": db.partitions}, state=str, price=Decimal)


def totals_keys(db):
    return list(filter(lambda key: key.endswith(":totals"), db.keys()))


def totals(db):
    with db.client(decode_responses=True) as client:
        return sorted(value for key in totals_keys(db) for value in client.hvals(key))


def sums(Sale):
    return dict(Sale.find().group_by(Sale.state).select(Sale.state, func.sum(Sale.price)).all())


class Address(EmbeddedJsonModel):
    city: str


@pytest.mark.parametrize(
    ("meta", "message"),
    [
        ({"indexes": ("state", "price")}, "list of tuples"),
        ({"indexes": [()]}, "list of tuples"),
        ({"indexes": [("state", "-state")]}, "twice"),
        ({"indexes": [("state", "colour")]}, "no field colour"),
        ({"indexes": [("state", "tags")]}, "cannot be in Meta.indexes"),
        ({"indexes": [("state", "at")]}, "has no order"),
        ({"rollups": BY_STATE}, "is a list"),
        ({"rollups": ["state"]}, "is a list"),
        ({"rollups": [Rollup(by=3)]}, "is a list"),
        ({"rollups": [Rollup(by="made")]}, "cannot group by"),
        ({"rollups": [Rollup(by="email")]}, "cannot group by"),
        ({"rollups": [Rollup(by="address__city")]}, "embedded"),
        ({"rollups": [Rollup(sum="state")]}, "not a number"),
    ],
)
def test_a_wrong_declaration_is_refused(meta, message):
    fields = {"state": str, "price": Decimal, "tags": list[str], "at": Coordinates, "made": datetime}
    with pytest.raises(SchemaError, match=message):
        model(None, rlj_om.JsonModel, meta=meta, email=(str, Field(case_sensitive=False)), address=Address, **fields)


def test_migrate_builds_one_beside_a_writer_and_drops_it(each_backend):
    base = each_backend.base()
    Old = sale(each_backend, base)
    prices = {n: Decimal(n) / 4 for n in range(40)}
    Old.add([Old(id=n, state="a", price=price) for n, price in prices.items()])

    def write():
        n = min(prices)
        Old.delete(n)
        del prices[n]
        prices[n + 100] = Old(id=n + 100, state="a", price="0.1").save().price

    Sale = sale(each_backend, base, BY_STATE)
    assert migrate_stepwise(each_backend, Sale, write) == ["Row: add the rollup by state that sums price"]
    assert totals(each_backend)[0].startswith(f'["a",40,{sum(prices.values())},')
    assert rlj_om.check(Sale) == []

    rlj_om.migrate(Old, drop=True)
    assert "state_" not in " ".join(each_backend.keys())


@pytest.mark.parametrize(
    "damage",
    [
        ("HSET", '"a"', '["a",2,4,2,"0:2"]'),
        ("HSET", '"a"', '["a",2,3,2,"1:2"]'),
        ("HSET", '"a"', "nonsense"),
        ("HSET", '"z"', '["z",1,1,1,"0:1"]'),
        ("HDEL", '"b"'),
    ],
)
def test_check_finds_wrong_totals_and_builds_them_again(each_backend, damage):
    Sale = sale(each_backend, each_backend.base(), BY_STATE)
    Sale.add([Sale(id=n, state=state, price=n) for n, state in enumerate("baa")])
    right = totals(each_backend)
    each_backend.server.call(damage[0], *totals_keys(each_backend), *damage[1:])

    [problem] = rlj_om.check(Sale)
    assert "wrong totals" in problem.message
    assert [problem.repaired for problem in rlj_om.check(Sale, repair=True)] == [True]
    assert totals(each_backend) == right
    assert sums(Sale) == {"a": 3, "b": 0}


def test_check_reports_nothing_beside_a_writer(each_backend, monkeypatch):
    monkeypatch.setattr("rlj_om.maintenance.checking.rollups.ITEMS_PER_STEP", 2)
    Sale = sale(each_backend, each_backend.base(), BY_STATE)
    Sale.add([Sale(id=n, state="ab"[n % 2], price=1) for n in range(30)])
    assert rlj_om.check(Sale) == []
    assert check_stepwise(each_backend, Sale, lambda: Sale.find(Sale.id == 3).update(price=Sale.price + 1)) == []


def test_a_number_too_long_to_sum_is_refused(db):
    Sale = sale(db, db.base(), BY_STATE)
    with pytest.raises(StorageError, match="price is summed by a rollup"):
        Sale(id=1, state="a", price="1E+999999").save()
    assert Sale.find().all() == []


def test_totals_of_the_wrong_type_stop_a_write_before_it_starts(each_backend):
    Sale = sale(each_backend, each_backend.base(), BY_STATE)
    Sale(id=1, state="a", price=1).save()
    each_backend.server.call("SET", *totals_keys(each_backend), "text")
    with pytest.raises(SchemaError, match="wrong type"):
        Sale(id=2, state="a", price=1).save()
    assert Sale.get_many([2]) == [None]


def test_a_conversion_carries_rollups_over(search_db):
    Sale = sale(search_db, search_db.base(), BY_STATE)
    Sale.add([Sale(id=n, state="ab"[n % 2], price="0.10") for n in range(5)])
    before = totals(search_db)
    for backend in ("buckets", "search"):
        rlj_om.convert(backend, Sale)
        assert totals(search_db) == before
        assert rlj_om.check(Sale) == []
