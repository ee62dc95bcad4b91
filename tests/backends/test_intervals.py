"""Intervals and `no_overlap`, against brute force."""

import time
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from ipaddress import IPv4Address, IPv6Address
from random import Random

import pytest

from rlj_om import Field, IntegrityError, exists, migrate, transaction
from tests.support.lookup_tables import id_pairs, id_set, ids, model, stages, stock_model

NO_OVERLAP = {"no_overlap": [("start", "end")]}
SCALES = {  # each type's nth value
    int: lambda n: n - 100,
    float: lambda n: (n - 100) / 8,
    Decimal: lambda n: Decimal(n - 100) / 100,
    date: lambda n: date(2024, 1, 1) + timedelta(days=n),
    datetime: lambda n: datetime(2024, 1, 1, tzinfo=UTC) + timedelta(microseconds=n),
    IPv4Address: lambda n: IPv4Address(2**31 + n),
    IPv6Address: lambda n: IPv6Address(2**127 + n),
}


def left_joined(left, right, match):
    return id_pairs((a, b) for a in left for b in [b for b in right if match(a, b)] or [None])


def holds(block, point):
    return None not in (block.start, block.end, point) and block.start <= point <= block.end


def check_intervals(db, kind, page_budget, meta=NO_OVERLAP, indexed=True):
    random, Base, nth = Random(1), db.base(), SCALES[kind]
    Block = model(db, Base, "Block", meta=meta, start=kind | None, end=kind | None)
    Visit = model(db, Base, "Visit", at=(kind | None, Field(index=indexed)))
    visits = Visit.add([Visit(id=n, at=nth(random.randrange(-5, 240)) if n else None) for n in range(60)])

    def fields(n):
        start, end = sorted(6 * n + random.randrange(6 if meta else 30) for _ in range(2))
        return {"start": nth(start) if n != 7 else None, "end": nth(end) if n != 9 else None}

    on = (Block.start <= Visit.at, Block.end >= Visit.at)
    for blocks in stages(db, Block, fields, random, page_budget, count=32):
        whole = [block for block in blocks if None not in (block.start, block.end)]
        for _ in range(8):
            a, b = nth(n := random.randrange(-5, 240)), nth(n + random.randrange(-3, 20))
            assert id_set(Block.find(Block.start <= a, Block.end >= a)) == id_set(x for x in whole if holds(x, a))
            assert id_set(Block.find(Block.start < b, Block.end > a)) == id_set(
                x for x in whole if x.start < b and x.end > a
            )
        assert id_pairs(Visit.find().left_join(Block, *on)) == left_joined(visits, blocks, lambda v, b: holds(b, v.at))
        assert id_pairs(Block.find().left_join(Visit, *on)) == left_joined(blocks, visits, lambda b, v: holds(b, v.at))
        strictly = Visit.find().left_join(Block, Visit.at > Block.start, Visit.at < Block.end)
        assert id_pairs(strictly) == left_joined(visits, whole, lambda v, b: v.id and b.start < v.at < b.end)
        unvisited = [block for block in blocks if not any(holds(block, visit.at) for visit in visits)]
        assert id_set(Block.find(~exists(Visit, *on))) == id_set(unvisited)


@pytest.mark.parametrize("kind", SCALES, ids=lambda kind: kind.__name__)
def test_every_type(each_backend, kind, page_budget):
    check_intervals(each_backend, kind, page_budget)


def test_every_server(any_db, page_budget):
    check_intervals(any_db, int, page_budget)


def test_intervals_that_overlap_and_points_with_no_index(each_backend, page_budget):
    check_intervals(each_backend, int, page_budget, meta={}, indexed=False)


def test_points_of_another_number_type(each_backend):
    Base = each_backend.base()
    for number, (ends, points) in enumerate([(int, float), (float, int), (Decimal, int), (int, Decimal)]):
        Block = model(each_backend, Base, f"Block{number}", meta=NO_OVERLAP, start=ends, end=ends)
        Visit = model(each_backend, Base, f"Visit{number}", at=(points, Field(index=True)))
        half = 0 if ends is int else 0.5
        blocks = Block.add([Block(id=n, start=3 * n - 9 + half, end=3 * n - 7) for n in range(6)])
        visits = Visit.add([Visit(id=n, at=n - 20 if points is int else n / 2 - 10) for n in range(40)])

        on = (Block.start <= Visit.at, Block.end >= Visit.at)
        assert id_pairs(Visit.find().left_join(Block, *on)) == left_joined(visits, blocks, lambda v, b: holds(b, v.at))
        assert id_pairs(Block.find().left_join(Visit, *on)) == left_joined(blocks, visits, lambda b, v: holds(b, v.at))


def test_a_write_is_refused_exactly_when_it_would_overlap(db):
    random, spans = Random(2), {}
    Block = model(db, db.base(), meta=NO_OVERLAP, start=int, end=int)
    Stock = stock_model(db, Block) if db.backend == "search" else None

    for _ in range(200):
        key, start, chance = random.randrange(12), random.randrange(60), random.random()
        end = start + random.choice([0, 1, 3, 15])
        if chance < 0.15:
            (Stock or Block).delete(key)
            spans.pop(key, None)
        elif any(a <= end and start <= b for other, (a, b) in spans.items() if other != key):
            with pytest.raises(IntegrityError, match="overlap"):
                Block(id=key, start=start, end=end).save()
        else:
            (Stock if Stock and chance < 0.4 else Block)(id=key, start=start, end=end).save()
            spans[key] = (start, end)
        point = random.randrange(60)
        found = Block.find(Block.start <= point, Block.end >= point)
        assert ids(found) == [key for key, (a, b) in spans.items() if a <= point <= b]


def test_intervals_can_trade_places_in_a_transaction(db):
    Block = model(db, db.base(), meta=NO_OVERLAP, start=int, end=int)
    first, second = Block.add([Block(id=1, start=0, end=9), Block(id=2, start=10, end=19)])

    with transaction() as tx:
        tx.update(first, start=8, end=19)
        tx.update(second, start=0, end=7)
    assert [ids(Block.find(Block.start <= n, Block.end >= n)) for n in (7, 8, 19)] == [[2], [1], [1]]
    with pytest.raises(IntegrityError, match="start after its end"):
        Block(id=3, start=31, end=30).save()


@pytest.mark.parametrize("how", ["expired", "deleted-by-redis-om", "replaced-by-redis-om"])
def test_a_vanished_interval_does_not_hide_the_one_round_it(search_db, how):
    Base = search_db.base()
    Block = model(search_db, Base, "Block", meta=NO_OVERLAP, start=int, end=int)
    Visit = model(search_db, Base, "Visit", at=int)
    Stock = stock_model(search_db, Block)
    Visit(id=1, at=2).save()
    Block(id=1, start=4, end=5).save(ttl=0.01 if how == "expired" else None)
    time.sleep(0.02)
    if how != "expired":
        Stock.delete(1)
    (Stock if how == "replaced-by-redis-om" else Block)(id=2, start=0, end=9).save()

    query = Visit.find().left_join(Block, Block.start <= Visit.at, Block.end >= Visit.at)
    assert id_pairs(query) == [(1, 2)]
    migrate(Block)
    assert id_pairs(query) == [(1, 2)]
