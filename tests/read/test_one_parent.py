"""One row with its children takes a short script, which answers as the whole plan does."""

import time

from rlj_om import Field, Rel, relation, trace
from rlj_om.read import one_trip, without_script
from tests.support.small_shop import declare, ids


def test_the_short_script_answers_as_a_stream_does(db, monkeypatch):
    base = db.base()

    class Farm(base, index=True):
        id: str = Field(primary_key=True)
        most: int = 5
        goats: Rel[list["Goat"]] = relation()

    class Goat(base, index=True):
        id: int = Field(primary_key=True)
        farmid: str = Field(foreign_key=Farm.id)
        kg: int

    monkeypatch.setattr(one_trip, "_MOST_ROWS_WITH_ONE_VALUE", 35)
    herds = {"a": 3, "a\0b": 2, "none": 0, "large": 600}
    Farm.add([Farm(id=name) for name in herds])
    farms = [name for name, size in herds.items() for _ in range(size)]
    Goat.add([Goat(id=number, farmid=name, kg=number * 3 % 7) for number, name in enumerate(farms)])
    Goat(id=-1, farmid="a", kg=0).save(ttl=0.01)
    time.sleep(0.02)
    for name in (*herds, "missing"):
        farm = Farm.find(Farm.id == name)
        assert len(farm.join(Goat).all()) == herds.get(name, 0)
        queries = [
            farm.left_join(Goat).sort_by(Goat.id),
            farm.left_join(Goat, Goat.kg > Farm.most).sort_by(-Goat.id),
            farm.left_join(Goat, Goat.kg > 99),
            farm.where(Farm.most == 0).left_join(Goat),
            farm.join(Goat).select(Goat.kg, Farm.id).sort_by(Goat.kg).offset(1).limit(2),
            farm.include(Farm.goats.where(Goat.kg > 0).sort_by("-kg").limit(2)),
            farm.include(Farm.goats).offset(1),
        ]
        for query in queries:
            found, expected = query.all(), list(query.stream())
            assert found == expected
            assert [getattr(row, "goats", None) for row in found] == [getattr(row, "goats", None) for row in expected]


def test_an_equality_leaves_the_short_script_while_it_names_too_many_rows(each_backend, monkeypatch):
    monkeypatch.setattr(without_script, "SECONDS_BETWEEN_SCRIPTS", 0)
    monkeypatch.setattr(one_trip, "_MOST_ROWS_WITH_ONE_VALUE", 3)
    shop = declare(each_backend)
    shop.Order.add([shop.Order(id=n, total=1 + (n > 1)) for n in range(99)])

    def read(total):
        with trace() as calls:
            orders = shop.Order.find(shop.Order.total == total).all()
        return sorted(ids(orders)), calls[0].round_trips

    read(1), list(shop.Order.find().stream())  # so that the server has both scripts
    trips = [2, 1, 1] if each_backend.backend == "search" else [2, 2, 1]  # a sorted set has two short scripts
    assert [read(1), read(2), read(2), read(2)] == [([0, 1], 1), *(([*range(2, 99)], count) for count in trips)]
    for _ in range(5):
        read(1)
    assert read(2)[1] == 2  # it is being tried again


def test_a_range_or_a_prefix_has_all_its_rows_however_many_they_are(each_backend, monkeypatch):
    class Word(each_backend.base(), index=True):
        id: int = Field(primary_key=True)
        rank: int | None = Field(index=True)
        text: str = Field(index=True)

    monkeypatch.setattr(one_trip, "_MOST_ROWS_WITH_ONE_VALUE", 5)
    Word.add([Word(id=n, rank=n or None, text=f"{n:02}") for n in range(60)])
    for high, count in ((3, 2), (0, 0), (3.5, 3), (50, 49), (3, 2)):
        assert sorted(ids(Word.find(Word.rank < high))) == list(range(1, count + 1))
    for prefix, expected in (("07", [7]), ("x", []), ("", range(60)), ("1", range(10, 20))):
        assert sorted(ids(Word.find(Word.text.startswith(prefix)))) == list(expected)
