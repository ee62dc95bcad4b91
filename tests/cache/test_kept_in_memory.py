"""What a copy keeps beside its documents, and how it takes in a large change."""

import asyncio
import enum
from collections import Counter
from datetime import timedelta
from decimal import Decimal
from random import Random
from typing import Literal
from uuid import UUID, uuid4

import pytest

import rlj_om
from rlj_om import Cache, Field, exists, func
from rlj_om.api.connection import catalog_of
from rlj_om.cache import groups, mirror
from rlj_om.cache.shard_copy import ShardCopy
from rlj_om.cache.snapshot import CacheSnapshot
from tests.cache.test_cached_reads import stocked
from tests.support.cached_shop import HOUR, as_another_process, traffic_of


class Kind(enum.Enum):
    RETAIL, TRADE = "retail", "trade"


VALUES = {
    "kind": list(Kind),
    "size": ["s", "m", None],
    "took": [None, timedelta(microseconds=-1), timedelta(days=3)],
    "shopid": [None, 0, 1, 2, 3],
    "state": ["new", "paid", ""],
    "amount": [None, *map(Decimal, ["0", "1.5", "-1.50", "2.125", "1E+3", "0.00"])],
    "weight": [None, 0.1, -0.1, 1e300, 2.5],
    "items": [0, 1, -7, 10**30],
}


def declare(db, setting):
    class Base(rlj_om.JsonModel):
        class Meta:
            global_key_prefix, exclusive, cache = db.prefix, True, setting

    class Shop(Base):
        id: int = Field(primary_key=True)
        name: str = "shop"
        rent: Decimal = Decimal("1.50")
        town: int = Field(default=0, index=True)

    class Sale(Base):
        id: int = Field(primary_key=True)
        shopid: int | None = Field(default=None, index=True)
        state: str = "new"
        amount: Decimal | None = None
        weight: float | None = None
        items: int = 0
        took: timedelta | None = None
        kind: Kind = Kind.RETAIL
        size: Literal["s", "m"] | None = None

        class Meta:
            partitions = db.partitions

    return Shop, Sale


def twins(db, cache):
    """The cached models, and uncached ones for the same tables."""
    db.base()
    return declare(db, cache), declare(db, None)


def reports(Shop, Sale):
    sales = Sale.find()
    totals = func.sum(Sale.amount), func.sum(Sale.items), func.count()
    return [
        sales.group_by(Sale.shopid).select(Sale.shopid, *totals),
        sales.select(func.sum(Sale.weight), func.avg(Sale.amount), func.count(Sale.amount), func.count(Sale.id)),
        sales.where(Sale.state != "new").group_by(Sale.shopid).select(func.sum(Sale.amount), func.max(Sale.state)),
        sales.select(Sale.state).distinct(),
        sales.group_by(Sale.kind, Sale.size).select(Sale.kind, Sale.size, func.sum(Sale.took)),
        sales.where(Sale.kind == Kind.TRADE).select(func.avg(Sale.took)),
        Shop.find().left_join(Sale, on=Sale.shopid == Shop.id).group_by(Shop.id).select(Shop.id, *totals),
        Shop.find(~exists(Sale.find(Sale.shopid == Shop.id))),
        Sale.find(exists(Shop.find(Shop.id == Sale.shopid))).select(Sale.state, Sale),
        Sale.find(Sale.state != "").sort_by("-amount").limit(3),
    ]


def spelt(query):
    return Counter(map(repr, query.all()))


def change_a_row(Shop, Sale, random):
    key = random.randrange(9)
    if random.random() < 0.15:
        Shop.delete(key % 5) or Shop.create(id=key % 5)
    elif random.random() < 0.4:
        Sale.delete(key)
    else:
        Sale.upsert(Sale(id=key, **{name: random.choice(values) for name, values in VALUES.items()}))


def test_drawn_changes_leave_the_servers_answers_to_the_digit(any_db, monkeypatch):
    monkeypatch.setattr(groups, "PAGE", 2)
    cached, plain = twins(any_db, Cache())
    random, pairs = Random(1), list(zip(reports(*cached), reports(*plain), strict=True))
    for _ in range(12):
        change_a_row(*plain, random)
    for _ in range(25):
        for ours, theirs in pairs:
            assert spelt(ours) == spelt(theirs), ours.explain()
        change_a_row(*plain, random)
    assert all("groups that are kept" in query.explain() for query, _ in pairs[:7])
    assert all(shard.groups for shard in copy_of(cached[1]).shards)


def test_changes_that_come_during_a_read_are_left_out(each_backend, monkeypatch):
    cached, plain = twins(each_backend, Cache())
    random, start = Random(2), CacheSnapshot.cheaper_plan
    for _ in range(12):
        change_a_row(*plain, random)

    def change_and_go_on(*arguments):
        for _ in range(3):
            change_a_row(*plain, random)
        catch_up(*cached)
        return start(*arguments)

    monkeypatch.setattr(CacheSnapshot, "cheaper_plan", change_and_go_on)
    for ours, theirs in list(zip(reports(*cached), reports(*plain), strict=True)) * 4:
        expected = spelt(theirs)
        assert spelt(ours) == expected


def copy_of(model):
    return mirror.mirror_of(catalog_of(model.__table__)).copies[model.__table__]


def catch_up(*models):
    for model in models:
        with pytest.raises(rlj_om.NotFoundError):
            model.get(-1)


def test_groups_that_are_many_or_do_not_fit_are_not_kept(each_backend):
    _, Order, _ = stocked(each_backend, orders=150)
    by_total = Order.find().group_by(Order.total).select(func.count())
    by_client = Order.find().group_by(Order.clientid).select(func.sum(Order.total))
    assert by_total.all() == [(1,)] * 150
    copy = copy_of(Order)
    room = copy.bytes_left()
    assert room == copy.max_bytes - copy.shards[0].size
    assert sorted(by_client.all()) == [(3675,), (3725,), (3775,)]
    assert copy.bytes_left() < room
    copy.max_bytes -= copy.bytes_left()  # so the next row fits only if the groups go
    Order.create(id=150, clientid=0, total=1000)
    assert sorted(by_client.all()) == [(3725,), (3775,), (4675,)]
    assert copy_of(Order) is copy and copy.bytes_left() >= 0


def test_a_model_from_shared_values_is_like_any_other(each_backend):
    (Shop, _), (Plain, _) = twins(each_backend, Cache(max_lag=HOUR))
    Shop.add([Shop(id=n, town=n // 2) for n in range(3)])
    for query in (Shop.find(Shop.id == 0), Shop.find(Shop.town == 0), Shop.find(Shop.name == "shop").limit(2)):
        query.all()[0].name = "changed here"
        row, plain = min(query.all(), key=lambda shop: shop.id), Plain.get(0)
        assert (repr(row), row.model_fields_set) == (repr(plain), plain.model_fields_set)
        row.rent += 1
        assert row.save().rent == Plain.get(0).rent == plain.rent + 1
    assert all(row.rlj_is_whole_model for row in copy_of(Shop).shards[0].shared_rows.values())


def test_a_table_whose_key_has_a_factory_keeps_groups(each_backend):
    class Visit(each_backend.base()):
        id: UUID = Field(primary_key=True, default_factory=uuid4)
        page: str

        class Meta:
            exclusive, cache = True, Cache()

    visits = Visit.add([Visit(page=page) for page in "aab"])
    query = Visit.find().group_by(Visit.page).select(Visit.page, func.count())
    assert sorted(query) == [("a", 2), ("b", 1)] and "groups that are kept" in query.explain()
    assert Visit.find(Visit.page == "b").all() == visits[2:]


def test_a_large_change_is_applied_in_steps_while_the_server_answers(each_backend, monkeypatch):
    monkeypatch.setattr(mirror, "CHANGE_STEP", 4)
    monkeypatch.setattr(mirror.Mirror, "_follow", lambda *_: iter(()))  # or the follower might do the work
    _, Order, plain = stocked(each_backend, Cache())
    total, sizes, replace = Order.find().select(func.sum(Order.total)), [], ShardCopy.replace
    assert total.all() == [(435,)]
    with as_another_process():
        plain.Order.find().update(total=1)
    held = mirror.mirror_of(catalog_of(Order.__table__))

    async def main():
        is_midway = asyncio.Event()

        def replace_and_tell(self, new, keys):
            sizes.append(len(keys))
            replace(self, new, keys)
            is_midway.set()

        monkeypatch.setattr(ShardCopy, "replace", replace_and_tell)
        monkeypatch.setattr(mirror, "_PAUSE_BETWEEN_STEPS", HOUR)
        first = asyncio.create_task(total.aall())
        await is_midway.wait()
        assert held.is_busy and await total.aall() == [(30,)] and (await Order.aget(29)).total == 1
        first.cancel()
        await asyncio.wait([first])

    asyncio.run(main())
    monkeypatch.setattr(mirror, "_PAUSE_BETWEEN_STEPS", 0)
    assert traffic_of(total.all)[::2] == ([(30,)], 0)
    assert sizes == [4] * 7 + [2]
