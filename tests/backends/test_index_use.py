"""Each index is really used: a selective query fetches few rows, on either side of a join."""

from datetime import date, timedelta

import pytest

from rlj_om import Coordinates, Field, GeoFilter, func, migrate
from tests.support.lookup_tables import id_pairs, id_set, ids, model, stock_model

ROWS = 1500
DAY = date(2020, 1, 1)


def point(n):
    """On a grid, 1.1 km apart."""
    return n % 50 / 100, n // 50 / 100


def fields(n):
    return {
        "ownerid": n // 3,
        "size": n * 7,
        "day": DAY + timedelta(days=n),
        "name": f"n{n:04}",
        "at": "{},{}".format(*point(n)),
        "start": 10 * n,
        "end": 10 * n + 5,
        "body": f"word{n} {'odd' if n % 2 else 'even'} {'low' if n < 750 else 'high'} {'odd low' * (n == 800)}",
    }


@pytest.fixture
def shop(each_backend):
    Base = each_backend.base()
    Owner = model(each_backend, Base, "Owner", at=Coordinates, low=int, high=int)
    Item = model(
        each_backend,
        Base,
        "Item",
        meta={"no_overlap": [("start", "end")]},
        ownerid=(int, Field(foreign_key=Owner.id)),
        size=(int, Field(index=True)),
        day=(date, Field(index=True)),
        name=(str, Field(index=True)),
        at=(Coordinates, Field(index=True)),
        start=int,
        end=int,
        body=(str, Field(full_text_search=True)),
    )
    Owner.add([Owner(id=n, at="{},{}".format(*point(n)), low=10 * n, high=10 * n + 8) for n in range(ROWS // 3)])
    Item.add([Item(id=n, **fields(n)) for n in range(ROWS)])
    return Owner, Item


def lookups(Item):
    """Conditions, the rows that meet them, and words of their plan."""
    return [
        ([Item.size >= 700, Item.size < 714], [100, 101], "index on size"),
        ([Item.day > DAY + timedelta(days=ROWS - 2)], [ROWS - 1], "index on day"),
        ([Item.name.startswith("n012")], list(range(120, 130)), "a prefix in the order index on name"),
        ([Item.name > "n0500", Item.name <= "n0502"], [501, 502], "a range of the order index on name"),
        ([Item.at == GeoFilter(*point(777), 1.2, "km")], [727, 776, 777, 778, 827], "cells round a point"),
        ([func.distance(Item.at, Coordinates(*point(777)[::-1])) < 500], [777], "cells round a point"),
        ([Item.start <= 4003, Item.end >= 4003], [400], "interval index on start, end"),
        ([Item.body % "even word20"], [20], "text index on body"),
        ([Item.body % "odd even low high"], [800], "text index on body"),
        ([(Item.body % "odd even") | (Item.size == 7)], [1, 800], "together with"),
    ]


def test_a_selective_lookup_is_one_small_page(shop, traffic):
    Owner, Item = shop
    for conditions, expected, words in lookups(Item):
        alone = Item.find(*conditions)
        assert words in alone.explain()
        assert id_set(traffic.of(alone)) == expected
        assert (traffic.scripts, traffic.rows < 30) == (1, True), words

        assert id_pairs(traffic.of(alone.left_join(Owner))) == [(n, n // 3) for n in expected]
        assert traffic.rows < 60, words
        from_owners = Owner.find().join(Item).where(*conditions)
        assert words in from_owners.explain()
        assert id_pairs(traffic.of(from_owners)) == [(n // 3, n) for n in expected]
        assert traffic.rows < 60, words


@pytest.mark.parametrize("order", ["size", "-name", "id"])
def test_the_deepest_page_costs_what_the_first_does(shop, traffic, order):
    _, Item = shop
    query = Item.find().sort_by(order).limit(10)
    expected = sorted(range(ROWS), reverse=order.startswith("-"))
    deep = Item.get(expected[-21])

    assert ids(traffic.of(query)) == expected[:10]
    assert (traffic.scripts, traffic.rows) == (1, 10)
    assert ids(traffic.of(query.offset(ROWS - 20))) == expected[-20:-10]
    assert (traffic.scripts, traffic.rows) == (1, 10)
    assert ids(traffic.of(query.after(deep))) == expected[-20:-10]
    assert traffic.scripts == 1 and traffic.rows <= 11


def test_nearest_reads_only_the_neighbourhood(shop, traffic):
    _, Item = shop
    query = Item.find().sort_by(func.distance(Item.at, Coordinates(*point(777)[::-1]))).limit(5)

    assert "ever wider circles" in query.explain()
    assert id_set(traffic.of(query)) == [727, 776, 777, 778, 827]
    assert traffic.rows < 50


def test_a_join_with_no_equality_looks_rows_up_in_batches(shop, traffic):
    Owner, Item = shop
    owners = range(100, 150)
    joins = [
        ((Item.start <= Owner.low) & (Item.end >= Owner.low), "interval index", [(n, n) for n in owners]),
        (
            (Item.size >= Owner.low) & (Item.size <= Owner.high),
            "index on size",
            [(n, item) for n in owners for item in range(ROWS) if 10 * n <= 7 * item <= 10 * n + 8],
        ),
        (func.distance(Item.at, Owner.at) < 300, "order index on at", [(n, n) for n in owners]),
    ]
    for on, words, expected in joins:
        query = Owner.find(Owner.id << list(owners)).left_join(Item, on=on)
        assert words in query.explain()
        assert id_pairs(traffic.of(query)) == expected
        assert (traffic.scripts <= 3, traffic.rows < 130) == (True, True), words


@pytest.mark.parametrize("budget", [15, 60])
def test_a_write_between_pages_is_not_seen(shop, page_budget, budget):
    Owner, Item = shop
    few = Owner.find(Owner.id < 80)
    queries = [
        Item.find(Item.size < 700),
        Item.find(Item.name.startswith("n00")),
        Item.find(Item.at == GeoFilter(*point(60), 8, "km")),
        Item.find(Item.start <= 900, Item.end >= 0),
        Item.find(Item.body % "odd low", Item.id + 0 < 100),
        few.left_join(Item, on=(Item.start <= Owner.low) & (Item.end >= Owner.low)),
        few.left_join(Item, on=(Item.size >= Owner.low) & (Item.size <= Owner.high)),
        few.left_join(Item, on=func.distance(Item.at, Owner.at) < 300),
    ]
    before = [sorted(map(repr, query)) for query in queries]
    page_budget(budget)
    streams = [query.stream() for query in queries]
    firsts = [next(stream) for stream in streams]

    Item.delete_many([Item(id=n, **fields(n)) for n in range(0, 100, 3)])
    Item.add([Item(id=n, **fields(ROWS + n) | {"ownerid": 0}) for n in range(1, 100, 3)])
    Item.add([Item(id=1000 + n, **fields(n)) for n in range(100) if n % 3 < 2])

    assert [sorted(map(repr, [first, *rest])) for first, rest in zip(firsts, streams, strict=True)] == before


def test_rows_from_other_writers_are_scanned_until_they_are_migrated(search_db, traffic):
    Word = model(search_db, search_db.base(), text=(str, Field(index=True)))
    Stock = stock_model(search_db, Word)
    Stock.add([Stock(id=n, text=f"w{n}") for n in range(100)])
    query = Word.find(Word.text.startswith("w99"))

    assert "a scan of rows from other writers" in query.explain()
    assert (ids(traffic.of(query)), traffic.rows) == ([99], 100)
    assert (ids(traffic.of(Word.find(Word.text == "w99"))), traffic.rows) == ([99], 1)
    migrate(Word)
    assert (ids(traffic.of(query)), traffic.rows) == ([99], 1)


def test_large_rows_make_short_pages(each_backend, traffic):
    Base = each_backend.base()
    Owner = model(each_backend, Base, "Owner")
    File = model(each_backend, Base, "File", ownerid=(int, Field(foreign_key=Owner.id)), content=str)
    Owner(id=1).save()
    File.add([File(id=n, ownerid=1, content="x" * 50_000) for n in range(200)])

    for query in (File.find(), File.find(File.ownerid == 1), File.find(File.id << list(range(200)))):
        assert len(traffic.of(query)) == 200
        assert traffic.largest_page < 4_000_000
