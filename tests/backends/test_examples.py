"""Each pattern on a few rows with known answers."""

from ipaddress import IPv4Address, IPv6Address

import pytest

from rlj_om import Coordinates, Field, GeoFilter, IntegrityError, desc, func
from tests.support.lookup_tables import id_set, ids, in_pages, model

POPULATIONS = {
    "china": 1409517397,
    "russia": 146573899,
    "germany": 81456724,
    "usa": 333016381,
    "mars": 1,
    "afghanistan": 37290812,
    "india": 1388350202,
}


def names(rows):
    return [row.name for row in rows]


def test_numeric_ranges_and_top_n(any_db):
    Country = model(any_db, any_db.base(), name=str, population=(int, Field(index=True)))
    Country.add([Country(id=n, name=name, population=p) for n, (name, p) in enumerate(POPULATIONS.items())])

    top = Country.find().sort_by("-population").limit(5)
    assert names(top) == ["china", "india", "usa", "russia", "germany"]
    middle = Country.find(Country.population >= 10_000_000, Country.population <= 1_000_000_000)
    assert names(middle.sort_by("population")) == ["afghanistan", "germany", "russia", "usa"]
    assert "order index on population" in top.explain()
    assert "index on population" in middle.explain()


def test_text_ranges_in_pages(any_db):
    Animal = model(any_db, any_db.base(), name=(str, Field(index=True)))
    animals = ["falcon", "boa", "emu", "alligator", "dog", "bison", "chipmunk"]
    Animal.add([Animal(id=n, name=name) for n, name in enumerate(animals)])

    query = Animal.find(Animal.name >= "b", Animal.name < "f").sort_by("name")
    assert list(map(names, in_pages(query, 2))) == [["bison", "boa"], ["chipmunk", "dog"], ["emu"]]


def test_a_one_letter_prefix_has_no_cap(any_db):
    Word = model(any_db, any_db.base(), text=(str, Field(index=True)))
    Word.add([Word(id=n, text=f"{'bя'[n % 2]}{n}") for n in range(700)])

    assert id_set(Word.find(Word.text.startswith("b"))) == list(range(0, 700, 2))
    assert id_set(Word.find(Word.text.startswith("я"))) == list(range(1, 700, 2))


def test_radius_distance_and_nearest(any_db):
    Car = model(any_db, any_db.base(), at=(Coordinates, Field(index=True)))
    first, second = Car.add([Car(id=1, at="-115.17172,36.12196"), Car(id=2, at="-115.171971,36.120609")])

    [(metres,)] = Car.find(Car.id == 1).select(func.distance(Car.at, second.at))
    assert round(metres) == 152
    here = GeoFilter(longitude=-115.17258, latitude=36.11996, radius=100, unit="m")
    assert Car.find(Car.at == here).all() == [second]
    assert Car.find().sort_by(func.distance(Car.at, here)).limit(5).all() == [second, first]


def test_a_radius_across_the_date_line(any_db):
    Boat = model(any_db, any_db.base(), at=(Coordinates, Field(index=True)))
    Boat.add([Boat(id=n, at=f"{longitude},-17") for n, longitude in enumerate([179.99, -179.99, 180, -180, 179, 0])])

    def within(kilometres):
        return id_set(Boat.find(Boat.at == GeoFilter(179.995, -17, kilometres, "km")))

    assert within(5) == [0, 1, 2, 3]
    assert within(200) == [0, 1, 2, 3, 4]
    assert within(1e9) == within(float("inf")) == [0, 1, 2, 3, 4, 5]


def test_the_interval_that_holds_an_address(db):
    Block = model(db, db.base(), meta={"no_overlap": [("start", "end")]}, start=IPv4Address, end=IPv4Address, city=str)
    blocks = [(0, 40, "us:1"), (41, 41, "taiwan:1"), (42, 45, "us:2"), (46, 46, "finland:1"), (50, 50, "us:3")]
    Block.add([Block(id=a, start=f"74.125.{a}.0", end=f"74.125.{b}.255", city=city) for a, b, city in blocks])

    def cities(address):
        return [block.city for block in Block.find(Block.start <= address, Block.end >= address)]

    assert cities("74.125.43.99") == cities("74.125.42.0") == cities("74.125.45.255") == ["us:2"]
    assert cities("74.125.47.0") == cities("1.1.1.1") == cities("200.0.0.0") == []
    with pytest.raises(IntegrityError, match="overlap"):
        Block(id=99, start="74.125.46.255", end="74.125.47.9", city="x").save()
    assert cities("74.125.47.0") == []


def test_ipv6_is_exact(db):
    Block = model(db, db.base(), meta={"no_overlap": [("start", "end")]}, start=IPv6Address, end=IPv6Address)
    base = IPv6Address("2001:db8::")
    Block.add([Block(id=n, start=base + 3 * n, end=base + 3 * n + 1) for n in range(2)])

    found = [ids(Block.find(Block.start <= base + n, Block.end >= base + n)) for n in range(-1, 6)]
    assert found == [[], [0], [0], [], [1], [1], []]


def test_all_words_any_word_and_rank(any_db):
    Doc = model(any_db, any_db.base(), body=(str, Field(full_text_search=True)))
    bodies = ["Redis is very fast", "Cheetahs are very fast", "Cheetahs have spots"]
    docs = Doc.add([Doc(id=n, body=body) for n, body in enumerate(bodies, 1)])

    assert id_set(Doc.find(Doc.body % "very fast")) == [1, 2]
    assert id_set(Doc.find(Doc.body % "cheetahs redis")) == []
    assert id_set(Doc.find((Doc.body % "cheetahs") | (Doc.body % "redis"))) == [1, 2, 3]

    docs[2].update(body="Fast, fast, FAST")
    assert id_set(Doc.find(Doc.body % "spots")) == []
    assert ids(Doc.find(Doc.body % "fast").sort_by(desc(func.score(Doc.body)))) == [3, 1, 2]
    Doc.delete(2)
    assert id_set(Doc.find(Doc.body % "cheetah")) == []


@pytest.mark.parametrize(
    ("language", "body", "found", "not_found"),
    [
        ("english", "The cheetah's RUNNING, ﬁne—Straße", ["cheetahs runs", "fine", "STRASSE"], ["cheet", "", "?!"]),
        ("french", "Les chevaux mangeaient l'été", ["cheval", "manger", "ÉTÉ", "e\u0301te\u0301"], ["cheveu"]),
        ("russian", "Быстрые ГЕПАРДЫ бегают под ёлками", ["быстрый гепард", "бегать", "елка"], ["бык"]),
        ("english", "Redis и быстрые гепарды", ["redis гепард"], ["и бык"]),
        ("hindi", "किताब", ["किताब"], ["कातिब"]),
    ],
    ids=["english", "french", "russian", "mixed", "hindi"],
)
def test_case_and_endings_do_not_matter(each_backend, language, body, found, not_found):
    Doc = model(each_backend, each_backend.base(), body=(str, Field(full_text_search=True, language=language)))
    Doc(id=1, body=body).save()

    assert [words for words in found + not_found if Doc.find(Doc.body % words).count()] == found
